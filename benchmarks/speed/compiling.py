"""Compiles and an evaluation on 16 threads, against the time that their model calls alone would take.

The time includes checking the examples and writing the journal.
"""

import asyncio
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import dspy

from aupair_dspy import AuPair, Portfolio, Recipe
from benchmarks.speed.row import Row
from benchmarks.speed.simulated import SIGNATURE, Engine, Quiz, questions

THREADS, TARGET = 16, 1.25
TRAIN, TEST = questions(range(200)), questions(range(1000, 1050))


def compiled(
    max_calls: int, domain: Quiz, method: Literal["auto", "paper"] = "auto", *, awaited: bool = False
) -> Portfolio:
    """Compile on 200 questions with a journal, and make sure that examples were found to help."""
    program, recipe = dspy.Predict(SIGNATURE), Recipe(method=method, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        optimizer = AuPair(domain, recipe=recipe, max_calls=max_calls, run_dir=folder, num_threads=THREADS)
        if awaited:
            portfolio = asyncio.run(optimizer.acompile(program, trainset=TRAIN))
        else:
            portfolio = optimizer.compile(program, trainset=TRAIN)
    if not portfolio.candidates or (max_calls > 1000 and not portfolio.pairs):
        raise RuntimeError(f"The compile learnt nothing: {portfolio}")
    portfolio.run_dir = None
    return portfolio


def timed(name: str, work: Callable[[], object], engine: Engine, *, aimed: bool = True) -> Row:
    """Time `work` on the engine."""
    with dspy.context(lm=engine.lm()):
        started = time.perf_counter()
        work()
        seconds = time.perf_counter() - started
    ideal = engine.waited / THREADS
    peer = f"{engine.calls:,} calls over {THREADS} threads: {ideal:.2f} s"
    target, met = (f"within {TARGET}x", seconds <= TARGET * ideal) if aimed else ("", None)
    return Row(name, f"{seconds:.2f} s", peer, f"{seconds / ideal:.2f}x", target, met)


def measure(data: Path) -> list[Row]:
    """Return a row for each recipe and budget, for the evaluation, and for uneven calls and tests."""
    logging.disable(logging.WARNING)
    with dspy.context(lm=Engine(lambda _: 0.0).lm()):  # This also pays for the imports.
        portfolio = compiled(300, Quiz())
    steady = {
        "A compile of 2,000 calls at 100 ms a call": lambda: compiled(2000, Quiz()),
        "The same, by the paper's recipe with `acompile`": lambda: compiled(2000, Quiz(), "paper", awaited=True),
        "A compile of 300 calls": lambda: compiled(300, Quiz()),
        "The same with `acompile`": lambda: compiled(300, Quiz(), awaited=True),
        "The same by the paper's recipe": lambda: compiled(300, Quiz(), "paper"),
        "`evaluate` on 50 problems": lambda: portfolio.evaluate(TEST, num_threads=THREADS),
    }
    uneven = Quiz(lambda luck: 1.0 if luck.random() < 0.01 else 0.05)
    return [
        *(timed(name, work, Engine()) for name, work in steady.items()),
        timed(
            "A compile of 2,000 calls at 50 to 150 ms a call, with tests that take 50 ms, or 1 s one time in 100",
            lambda: compiled(2000, uneven),
            Engine(lambda luck: luck.uniform(0.05, 0.15)),
            aimed=False,
        ),
    ]
