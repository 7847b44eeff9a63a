"""Compare TextToSQL's verdicts on C3's predictions for Spider dev with those of Spider's own evaluator.

    python benchmarks/spider_agreement.py DATA

DATA holds data/spider (dev.json and database/), data/spider_predictions/c3_predicted_sql.txt and
cases/spider_c3_verdicts.jsonl. Each difference is printed.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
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


def main() -> None:
    """Print the differences."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    cases = load(parser.parse_args().data.resolve())
    verdicts = matches(TextToSQL(), cases)
    differences = [case for case, ours in zip(cases, verdicts, strict=True) if ours != case.spider]
    for case in differences:
        print(f"{case.index}: Spider says {'right' if case.spider else 'wrong'}")
        print(f"  reference:  {case.example.sql}\n  prediction: {case.prediction.sql}")
    print(f"{len(cases) - len(differences)} of {len(cases)} verdicts agree; {sum(verdicts)} predictions match.")


if __name__ == "__main__":
    main()
