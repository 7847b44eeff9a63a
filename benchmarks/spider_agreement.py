"""Compare TextToSQL's verdicts on C3's predictions for Spider dev with those of Spider's own evaluator.

    python benchmarks/spider_agreement.py DATA

DATA holds data/spider (dev.json and database/), data/spider_predictions/c3_predicted_sql.txt and
cases/spider_c3_verdicts.jsonl. Each difference is printed, then the time taken beside that of a plain scorer.
"""

from __future__ import annotations

import argparse
import json
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import dspy

from aupair_domains.sql import TextToSQL


@dataclass(frozen=True)
class Case:
    """A prediction with the verdict of Spider's evaluator."""

    index: int
    example: dspy.Example
    prediction: dspy.Prediction
    spider: bool


def load(folder: Path) -> list[Case]:
    """Return the predictions that have a verdict."""
    spider = folder / "data" / "spider"
    questions = json.loads((spider / "dev.json").read_text(encoding="utf-8"))
    answers = (folder / "data/spider_predictions/c3_predicted_sql.txt").read_text(encoding="utf-8").splitlines()
    cases = []
    for line in (folder / "cases/spider_c3_verdicts.jsonl").read_text(encoding="utf-8").splitlines():
        verdict = json.loads(line)
        index, item = verdict["index"], questions[verdict["index"]]
        database = spider / "database" / item["db_id"] / f"{item['db_id']}.sqlite"
        example = dspy.Example(question=item["question"], database=str(database), sql=item["query"])
        cases.append(Case(index, example, dspy.Prediction(sql=answers[index]), verdict["spider"]))
    return cases


def matches(domain: TextToSQL, cases: list[Case]) -> list[bool]:
    """Return TextToSQL's verdicts."""
    return [domain.score(case.example, case.prediction).score == 1 for case in cases]


def plain_match(case: Case) -> bool:
    """Connect, run both queries and compare sets of rows, as BIRD's scorer does."""
    with closing(sqlite3.connect(f"{Path(case.example.database).as_uri()}?mode=ro", uri=True)) as connection:
        try:
            return set(connection.execute(case.prediction.sql)) == set(connection.execute(case.example.sql))
        except sqlite3.Error:
            return False


def seconds(work: Callable[[], object]) -> float:
    """Return how long the work takes."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def time_round(cases: list[Case]) -> tuple[float, float, float]:
    """Return the time of the plain scorer, of a new domain, and of that domain on answers it has not seen."""
    # More blanks make each answer new text, so only the references' results can be reused.
    others = [
        replace(case, prediction=dspy.Prediction(sql=case.prediction.sql.replace(" ", "   ", 1))) for case in cases
    ]
    domain = TextToSQL()
    return (
        seconds(lambda: [plain_match(case) for case in cases]),
        seconds(lambda: matches(domain, cases)),
        seconds(lambda: matches(domain, others)),
    )


def main() -> None:
    """Print the differences and the times."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    cases = load(parser.parse_args().data.resolve())
    verdicts = matches(TextToSQL(), cases)
    differences = [case for case, ours in zip(cases, verdicts, strict=True) if ours != case.spider]
    for case in differences:
        print(f"{case.index}: Spider says {'right' if case.spider else 'wrong'}")
        print(f"  reference:  {case.example.sql}\n  prediction: {case.prediction.sql}")
    print(f"{len(cases) - len(differences)} of {len(cases)} verdicts agree; {sum(verdicts)} predictions match.")
    plain, cold, warm = map(min, zip(*(time_round(cases) for _ in range(5)), strict=True))
    print(f"Best of 5: plain scorer {plain:.2f} s, from cold {cold:.2f} s ({cold / plain:.2f}x), ", end="")
    print(f"new answers {warm:.2f} s ({warm / plain:.2f}x).")


if __name__ == "__main__":
    main()
