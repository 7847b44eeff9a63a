"""Scoring programs in the sandbox, against human-eval, evalplus and a subprocess for each test.

No answer is timed twice on the same domain or the same text of a test, so nothing comes from a cache.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import dspy

from aupair_domains.code import CodeRepair, loaders
from aupair_dspy.run.lane import cores
from benchmarks.speed.row import Row

ROUNDS = 3
CORES = cores()
CONTEST_PROBLEMS, CONTEST_CASES = 40, 10
LARGE_SUITE = 200
HEAVY = "amicable_numbers_sum"  # This MBPP reference computes for seconds, far longer than all the others together.


def measure(data: Path) -> list[Row]:
    """Return the rows for HumanEval, MBPP, CodeContests and one large suite."""
    for test in ("assert f() == 1", {"input": "", "output": ""}):  # Starts the sandbox's servers.
        examples = [dspy.Example(code=f"def f(): return 1  # {n}", tests=[test]) for n in range(20 * CORES)]
        _timed(partial(_ours, CodeRepair()), examples, CORES)
    mbpp = loaders.load_mbpp(data / "mbpp", sanitized=True)
    light = [one.copy(tests=[f"{test}\n#" for test in one.tests]) for one in mbpp[::2] if HEAVY not in one.code]
    contests = loaders.load_codecontests(data / "codecontests", limit=CONTEST_PROBLEMS)
    contests = [one.copy(tests=one.tests[:CONTEST_CASES]) for one in contests]
    return [
        *_humaneval(data / "humaneval" / "HumanEval.jsonl"),
        _on_all_cores("Sanitized MBPP's asserts", mbpp, turns=1, target=4),
        _on_all_cores(
            "Every other MBPP task, without the one that computes for seconds", light, turns=ROUNDS, target=4
        ),
        _on_all_cores(f"Cases of {len(contests)} CodeContests problems", contests, turns=ROUNDS, target=None),
        _large_suite(),
    ]


def _humaneval(file: Path) -> list[Row]:
    examples = loaders.load_humaneval(file)
    times: dict[str, list[float]] = {"ours": [], "human-eval": [], "evalplus": []}
    for number in range(ROUNDS):
        unseen = [one.copy(tests=[f"{one.tests[0]}\n# round {number}"]) for one in examples]
        seconds, passed = _timed(partial(_ours, CodeRepair()), unseen, 1)
        if sum(passed) != len(examples):
            raise RuntimeError(f"Only {sum(passed)} of HumanEval's references passed.")
        times["ours"].append(seconds)
        for peer in ("human-eval", "evalplus"):
            command = [sys.executable, "-m", "benchmarks.speed.code_peers", peer, file]
            times[peer].append(float(subprocess.check_output(command, cwd=Path(__file__).parents[2])))
    work = f"HumanEval's {len(examples)} references, one at a time, sandbox on"
    return [
        _row(work, len(examples), median(times["ours"]), peer, median(times[peer]), target)
        for peer, target in (("human-eval", 3), ("evalplus", 2))
    ]


def _on_all_cores(name: str, examples: list[dspy.Example], *, turns: int, target: int | None) -> Row:
    """Take turns on parts of the data set, so that each side runs every test once."""
    ours = theirs = 0.0
    for part in (examples[start::turns] for start in range(turns)):
        seconds, passed = _timed(partial(_ours, CodeRepair()), part, 2 * CORES)
        ours += seconds
        seconds, plain = _timed(_in_subprocess, [(one.code, test) for one in part for test in one.tests], CORES)
        theirs += seconds
        # A subprocess's output is compared word by word, which fails a float that is printed another way.
        if sum(passed) < sum(plain) or (target and sum(passed) != len(plain)):
            raise RuntimeError(f"{name}: {sum(passed)} tests passed here, but {sum(plain)} in subprocesses.")
    count = sum(len(one.tests) for one in examples)
    work = f"{name} ({count:,} tests), each from a fresh program, {CORES} cores"
    return _row(work, count, ours, "a subprocess for each", theirs, target)


def _large_suite() -> Row:
    code, ours, theirs = "def square(n): return n * n", [], []
    for number in range(ROUNDS):
        tests = [f"assert square({n}) == {n * n}" for n in range(number * LARGE_SUITE, (number + 1) * LARGE_SUITE)]
        seconds, passed = _timed(partial(_ours, CodeRepair()), [dspy.Example(code=code, tests=tests)], 1)
        ours.append(seconds)
        seconds, plain = _timed(_in_subprocess, [(code, test) for test in tests], CORES)
        theirs.append(seconds)
        if not sum(passed) == sum(plain) == len(tests):
            raise RuntimeError("A right answer failed a test of the large suite.")
    work = f"One caller, one answer with {LARGE_SUITE} asserts, {CORES} cores"
    return _row(work, LARGE_SUITE, median(ours), "a subprocess for each", median(theirs), None)


def _ours(domain: CodeRepair, example: dspy.Example) -> int:
    return round(domain.score(example, dspy.Prediction(code=example.code)).score * len(example.tests))


def _in_subprocess(job: tuple[str, Any]) -> bool:
    code, test = job
    with contextlib.ExitStack() as stack:
        stdin: Any = subprocess.DEVNULL
        if isinstance(test, str):
            code += f"\n{test}"
        else:  # A file, as in contests: some programs ask for its size.
            stdin = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            os.pwrite(stdin.fileno(), test["input"].replace("\r\n", "\n").encode(), 0)
        command = [sys.executable, "-I", "-c", code]
        done = subprocess.run(command, stdin=stdin, capture_output=True, text=True, check=False)
    return not done.returncode and (isinstance(test, str) or done.stdout.split() == test["output"].split())


def _timed(function: Callable[[Any], int], items: Sequence[Any], threads: int) -> tuple[float, list[int]]:
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        results = list((pool.map if threads > 1 else map)(function, items))
        return time.perf_counter() - started, results


def _row(work: str, count: int, ours: float, peer: str, theirs: float, target: int | None) -> Row:
    ratio = theirs / ours
    return Row(
        work=work,
        ours=f"{count / ours:.0f} a second",
        peer=f"{peer}: {count / theirs:.0f} a second",
        result=f"{ratio:.1f}x as fast",
        target=f"{target}x" if target else "none",
        met=ratio >= target if target else None,
    )
