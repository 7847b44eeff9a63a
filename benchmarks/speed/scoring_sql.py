"""Scoring C3's predictions for Spider dev, against a loop that connects, runs both queries and compares sets."""

import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median

import dspy

from aupair_domains.sql import TextToSQL
from benchmarks.speed.row import Row
from benchmarks.spider_agreement import Case, load, matches

ROUNDS = 9
MOST_DIFFERENCES = 5
"""From Spider's own verdicts. docs/sql.md explains each."""


def plain_match(case: Case) -> bool:
    """Score as BIRD's scorer does."""
    with closing(sqlite3.connect(f"file:{case.example.database}?mode=ro", uri=True)) as connection:
        try:
            found = connection.execute(case.prediction.sql).fetchall()
            return set(found) == set(connection.execute(case.example.sql).fetchall())
        except sqlite3.Error:
            return False


def reworded(cases: list[Case]) -> list[Case]:
    """Add blanks to each answer until no other answer or reference has its text, so that every one has to run."""
    seen = Counter(text for case in cases for text in (case.example.sql.strip(), case.prediction.sql.strip()))
    others = []
    for case in cases:
        sql = case.prediction.sql.strip()
        while seen[sql]:
            sql = sql.replace(" ", "  ", 1)
        seen[sql] += 1
        others.append(replace(case, prediction=dspy.Prediction(sql=sql)))
    return others


def timed(work: Callable[[], list[bool]]) -> tuple[float, list[bool]]:
    """Return how long the work takes, and its verdicts."""
    started = time.perf_counter()
    verdicts = work()
    return time.perf_counter() - started, verdicts


def time_round(cases: list[Case], others: list[Case]) -> tuple[float, float, float]:
    """Return the time of the plain loop, of a new domain, and of that domain on the other answers."""
    plain, _ = timed(lambda: [plain_match(case) for case in cases])
    domain = TextToSQL()
    cold, verdicts = timed(lambda: matches(domain, cases))
    warm, again = timed(lambda: matches(domain, others))
    if again != verdicts or sum(v != case.spider for v, case in zip(verdicts, cases, strict=True)) > MOST_DIFFERENCES:
        raise RuntimeError("The verdicts are not the expected ones.")
    return plain, cold, warm


def measure(data: Path) -> list[Row]:
    """Return the rows from cold, and for new answers to the same problems."""
    cases = load(data.resolve().parent)
    others = reworded(cases)
    plain, cold, warm = map(median, zip(*(time_round(cases, others) for _ in range(ROUNDS)), strict=True))
    work, peer = f"Scoring the {len(cases)} C3 predictions on Spider dev", f"the plain loop: {plain:.2f} s"
    return [
        Row(
            f"{work}, from cold", f"{cold:.2f} s", peer, f"{cold / plain:.2f}x its time", "within 2x", cold <= 2 * plain
        ),
        Row(
            "The same problems with new answers",
            f"{warm:.2f} s",
            peer,
            f"{plain / warm:.2f}x faster",
            "2x",
            2 * warm <= plain,
        ),
    ]
