"""The time and memory of a whole compile at 2,000 moves x 2,000 problems and 50,000 calls, on a simulated model.

python benchmarks/selection_scale.py

The figures include DSPy and the simulated model, so they bound selection's own from above.
"""

import resource
import time

import dspy
from worlds import Checked, World

from aupair_dspy import AuPair, Recipe

world = World("topics", seed=100, size=3100)
optimizer = AuPair(Checked(), max_calls=53_000, recipe=Recipe(progress=False))
start = time.process_time()
with dspy.context(lm=world.lm(), disable_history=True):
    compiled = optimizer.compile(
        dspy.Predict("question -> answer"),
        trainset=world.examples(range(1100)),
        valset=world.examples(range(1100, 3100)),
    )
seconds, calls = time.process_time() - start, sum(compiled.summary.calls.values())
print(f"{2 * len(compiled.candidates)} moves, {compiled.summary.problems} problems, {calls} calls")
print(f"{seconds:.0f} s of CPU, {seconds / (calls / 16):.1%} of a run at 16 threads and 1 s a call")
print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB at the peak")
