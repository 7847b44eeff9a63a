"""Runs seeded schedules of faults and kills against a local server, and counts those that end as a calm run does.

python benchmarks/fault_schedules.py [SCHEDULES]
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import faults
from servers import KEY


def ending(seed):
    with tempfile.TemporaryDirectory() as folder:
        return faults.run(folder, seed), any(KEY in file.read_text() for file in Path(folder).iterdir())


calm, _ = ending(None)
with ThreadPoolExecutor(4) as pool:
    endings, leaks = zip(*pool.map(ending, range(int(sys.argv[1]) if sys.argv[1:] else 100)), strict=True)
same = [(rough.portfolio, rough.table) == (calm.portfolio, calm.table) for rough in endings]
extra = [rough.answered - calm.answered for rough in endings]
print(
    f"{sum(same)} of {len(same)} gave the calm run's portfolio and held-out table; {sum(leaks)} left the key in a file."
)
print(
    f"Kills: {sum(rough.kills for rough in endings)}. Seeds that differ: {[s for s, ok in enumerate(same) if not ok]}"
)
print(f"Answers paid for again, beside {calm.answered}: mean {sum(extra) / len(extra):.1f}, most {max(extra)}.")
