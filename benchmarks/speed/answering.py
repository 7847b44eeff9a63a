"""A portfolio at inference: the wait, our own CPU time for an attempt, and serving many questions at once."""

import asyncio
import gc
import logging
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import dspy

from aupair_dspy import Afresh, AuPair, Pair, Portfolio, Recipe
from benchmarks.speed.row import Row
from benchmarks.speed.simulated import SIGNATURE, Engine, Quiz, number, questions

N, REPEATS = 8, 5
CONCURRENT, QUESTIONS = 200, 10_000


def portfolio() -> Portfolio:
    """Return a portfolio whose every attempt shows one example."""
    pairs = [
        Pair(
            key=e.answer,
            text=e.question,
            inputs={"question": e.question},
            fix={"answer": e.answer},
            guess={"answer": "wrong"},
            feedback="That is not it.",
            scores=(0.0, 1.0),
            origin="label",
        )
        for e in questions(range(N))
    ]
    return Portfolio(dspy.Predict(SIGNATURE), Quiz(), moves=[Afresh([pair]) for pair in pairs])


def each_call(works: dict[str, Callable[[], object]], engine: Engine, clock: Callable[[], float]) -> dict[str, float]:
    """Run the works by turns, and return the median time of each for one model call. The first turn warms up."""
    times: dict[str, list[float]] = {name: [] for name in works}
    with dspy.context(lm=engine.lm()):
        for _ in range(1 + REPEATS):
            for name, work in works.items():
                calls, started = engine.calls, clock()
                work()
                times[name].append((clock() - started) / (engine.calls - calls))
    return {name: median(found[1:]) for name, found in times.items()}


def waiting() -> list[Row]:
    """Time eight attempts that all fail."""
    ours, question, engine = portfolio(), questions([100])[0].question, Engine(chances=(0, 0))
    ours.parallel = N - 1
    peer = dspy.BestOfN(dspy.Predict(SIGNATURE), N, lambda inputs, prediction: 0.0, threshold=1.0)
    works: dict[str, Callable[[], object]] = {
        "peer": lambda: peer(question=question),
        "sync": lambda: ours(question=question),
        "async": lambda: asyncio.run(ours.acall(question=question)),
    }
    seconds = {name: N * found for name, found in each_call(works, engine, time.perf_counter).items()}
    if engine.calls != N * len(works) * (1 + REPEATS):
        raise RuntimeError("Not every question got eight attempts.")
    slow = seconds.pop("peer")
    return [
        Row(
            f"Eight attempts that all fail, 100 ms a call, `parallel=7`, {name}",
            f"{ours:.3f} s",
            f"`dspy.BestOfN`: {slow:.3f} s",
            f"{slow / ours:.1f}x faster",
            "3.5x",
            slow / ours >= 3.5,
        )
        for name, ours in seconds.items()
    ]


def computing() -> list[Row]:
    """Compare CPU time for each model call, on a model that answers at once. Ours includes a trivial verifier's."""
    ours, unthreaded, bare = portfolio(), portfolio(), dspy.Predict(SIGNATURE)
    unthreaded.parallel = 1
    bare.demos, asked = questions([0]), [e.question for e in questions(range(100, 340))]
    train, recipe = questions(range(100)), Recipe(progress=False)

    async def in_turn(program: dspy.Module, some: list[str]) -> None:
        for question in some:
            await program.acall(question=question)

    def compile_() -> None:
        with tempfile.TemporaryDirectory() as folder:
            AuPair(Quiz(), recipe=recipe, max_calls=600, run_dir=folder).compile(bare.reset_copy(), trainset=train)

    works: dict[str, Callable[[], object]] = {
        "sync peer": lambda: [bare(question=question) for question in asked],
        "sync": lambda: [ours(question=question) for question in asked[:: N // 2]],
        "unthreaded": lambda: [unthreaded(question=question) for question in asked[:: N // 2]],
        "async peer": lambda: asyncio.run(in_turn(bare, asked)),
        "async": lambda: asyncio.run(in_turn(ours, asked[:: N // 2])),
        "compile": compile_,
    }
    cpu = each_call(works, Engine(lambda _: 0.0), time.process_time)
    cases = {
        "Our CPU time for an attempt, sync": (cpu["sync"], cpu["sync peer"]),
        "The same with `parallel=1`, so on one thread like the peer": (cpu["unthreaded"], cpu["sync peer"]),
        "The same, async": (cpu["async"], cpu["async peer"]),
        "The same in a compile, with its checks, selection and journal": (cpu["compile"], cpu["sync peer"]),
    }
    return [
        Row(work, f"{1e3 * own:.2f} ms", f"`dspy.Predict`: {1e3 * peer:.2f} ms", f"{own / peer:.1f}x", "within 2x", met)
        for work, (own, peer) in cases.items()
        for met in [own <= 2 * peer]
    ]


def held() -> tuple[int, int, int]:
    """Return the threads, open files and blocks of memory that this process holds."""
    time.sleep(1.5)  # Idle threads end.
    gc.collect()
    return threading.active_count(), len(list(Path("/dev/fd").iterdir())), sys.getallocatedblocks()


async def serve(program: dspy.Module, numbers: range) -> float:
    """Answer questions, 200 at a time, and return the longest that the event loop kept a timer waiting."""
    waiting, lags = iter(numbers), [0.0]

    async def client() -> None:
        for asked in waiting:
            prediction = await program.acall(question=questions([asked])[0].question)
            if number(prediction.answer) != asked:
                raise RuntimeError(f"Question {asked} got the answer {prediction.answer!r}.")

    clients = asyncio.gather(*(client() for _ in range(CONCURRENT)))
    while not clients.done():
        before = time.perf_counter()
        await asyncio.sleep(0.005)
        lags = [max(lags[0], time.perf_counter() - before - 0.005)]
    await clients
    return lags[0]


def serving() -> Row:
    """Serve 10,000 questions. DSPy's history and trace, which by default grow to 10,000 entries, are turned off."""
    ours, engine = portfolio(), Engine(chances=(0.85, 0.85))
    with dspy.context(lm=engine.lm(), disable_history=True, trace=None):
        asyncio.run(serve(ours, range(100, 600)))
        before = held()
        lag = asyncio.run(serve(ours, range(1000, 1000 + QUESTIONS)))
        threads, files, blocks = (now - then for now, then in zip(held(), before, strict=True))
        bare_lag = asyncio.run(serve(dspy.Predict(SIGNATURE), range(2000)))
    return Row(
        f"{QUESTIONS:,} questions, {CONCURRENT} `acall`s at a time, DSPy's history and trace off",
        f"the event loop stalls up to {1e3 * lag:.0f} ms",
        f"`dspy.Predict`: {1e3 * bare_lag:.0f} ms",
        f"no answer mixed up; {threads:+} threads, {files:+} open files, {blocks:+,} blocks of memory",
        "no growth",
        threads <= 0 and files <= 0 and blocks < QUESTIONS / 10,
    )


def measure(data: Path) -> list[Row]:
    """Return the rows."""
    logging.disable(logging.WARNING)
    return [*waiting(), *computing(), serving()]
