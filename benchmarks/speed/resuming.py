"""Resuming a journal of 50,000 calls and building its report, against ten times the case of 5,000.

Each journal is that of a real compile on a simulated model. Making the large one takes a minute or two.
"""

import itertools
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import dspy

from aupair_dspy import AuPair, Recipe
from aupair_dspy.report import Report
from benchmarks.speed.row import Row
from benchmarks.worlds import Checked, World

SMALL, LARGE = 5000, 50_000
SECONDS, MEGABYTES = 10, 1000


class Taken(NamedTuple):
    """What some work took, its process's peak of memory, and what it gave."""

    seconds: float
    megabytes: float
    result: object


def timed(work: Callable[[], object]) -> Taken:
    """Do the work."""
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Taken(seconds, peak / 1e6, result)


def compile_in(folder: Path, calls: int) -> Taken:
    """Compile, with data in proportion to the calls. The result is the moves, the calls in all, and the new calls."""
    world = World("topics", seed=100, size=calls * 62 // 1000)
    examples, cut = world.examples(range(world.size)), calls * 22 // 1000
    optimizer = AuPair(Checked(), max_calls=calls * 107 // 100, recipe=Recipe(progress=False), run_dir=folder)
    program, lm = dspy.Predict("question -> answer"), world.lm()

    def work() -> object:
        compiled = optimizer.compile(program, trainset=examples[:cut], valset=examples[cut:])
        return [move.id for move in compiled.moves], sum(compiled.summary.calls.values()), lm.engine.asked.total()

    with dspy.context(lm=lm, disable_history=True):
        return timed(work)


def report_on(folder: Path) -> Taken:
    """Build the report."""
    return timed(lambda: Report(folder).save().stat().st_size)


def apart(work: Callable[..., Taken], *arguments: object) -> Taken:
    """Do the work in a process of its own, so that its memory is its own."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work, arguments)


def interrupt(finished: Path, folder: Path) -> None:
    """Copy a run as it stood just after its last answer, which leaves the most to retrace."""
    folder.mkdir()
    with (finished / "journal.jsonl").open("rb") as source, (folder / "journal.jsonl").open("wb") as copy:
        copy.writelines(itertools.takewhile(lambda line: b'"type": "matrix"' not in line[:50], source))


def measure_at(calls: int, scratch: Path) -> tuple[int, dict[str, Taken]]:
    """Return the calls in the journal, and what each piece of work took."""
    finished, interrupted = scratch / "finished", scratch / "interrupted"
    moves, made, _ = apart(compile_in, finished, calls).result
    interrupt(finished, interrupted)
    resumed = {
        "Resuming an interrupted compile": apart(compile_in, interrupted, calls),
        "Compiling again on a finished run": apart(compile_in, finished, calls),
    }
    if any(taken.result != (moves, made, 0) for taken in resumed.values()):
        raise RuntimeError("A resume called the model, or gave another portfolio.")
    reported = apart(report_on, finished)
    for folder in (finished, interrupted):
        shutil.rmtree(folder)
    return made, resumed | {"Building the report": reported}


def measure(data: Path) -> list[Row]:
    """Return a row for each piece of work. Imports are left out of the times, and count towards the memory."""
    with tempfile.TemporaryDirectory() as scratch:
        (few, small), (many, large) = (measure_at(calls, Path(scratch)) for calls in (SMALL, LARGE))
    rows = []
    for work, taken in large.items():
        linear = small[work].seconds * many / few
        rows.append(
            Row(
                f"{work}, {many:,} calls",
                f"{taken.seconds:.1f} s, {taken.megabytes:.0f} MB",
                f"{many / few:.1f} times the case of {few:,} calls: {linear:.1f} s",
                f"{taken.seconds / linear:.2f} of linear",
                f"no worse than linear; under {SECONDS} s and 1 GB",
                taken.seconds <= linear and taken.seconds < SECONDS and taken.megabytes < MEGABYTES,
            )
        )
    return rows
