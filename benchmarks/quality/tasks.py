"""Which problems are trained on and which are tested. No choice here looks at a result."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import dspy

from aupair_domains.code import CodeRepair, load_humanevalfix, load_mbpp
from aupair_domains.sql import TextToSQL, load_spider
from aupair_dspy import Domain, Verdict

# Spider's databases under 500 kB and of at most 40 columns, by most questions and then by name, until they hold out 200
# questions. Development has flight_1, on which the method was first tried, and the next in that order. The one with the
# shortest schema comes first, because the costly methods run on it alone.
DATABASES = {"sql": ("soccer_2", "hr_1", "world_1", "dorm_1"), "dev-sql": ("flight_1", "music_1")}
TASKS = ("sql", "code", "dev-sql", "dev-code")
HELD_OUT = 0.45
CODE_PROBLEMS = 100
CODE_TIMEOUT = 3.0
"""Seconds for one test. Every reference takes under one, and many wrong answers never end."""

Examples = list[dspy.Example]


class _AllOrNothing(Domain):
    """Scores without partial credit, so that a mean score is an accuracy, and so is the ceiling."""

    def score(self, example: dspy.Example, prediction: dspy.Prediction) -> Verdict:
        verdict = super().score(example, prediction)
        return replace(verdict, score=float(verdict.score == 1))


class _ExactSQL(_AllOrNothing, TextToSQL):
    pass


class _ExactCode(_AllOrNothing, CodeRepair):
    pass


@dataclass(frozen=True)
class Case:
    """What one compile is given, and what it is tested on.

    Attributes:
        kind: The judged output, "sql" or "code".
        domain: Judges in a compile, with partial credit.
        exact: Judges in a test: the same verifier, and a score of 0 or 1.
        tests: Each test set by name, as groups of paraphrases.
        elsewhere: The training examples of the task's other databases.
    """

    name: str
    kind: str
    domain: Domain
    exact: Domain
    train: Examples
    tests: dict[str, list[Examples]]
    elsewhere: Sequence[dspy.Example] = ()

    def program(self) -> dspy.Predict:
        """Return the program that every method starts from."""
        return dspy.Predict("question, schema -> sql" if self.kind == "sql" else "problem -> code")


def load(task: str, data: Path, limit: int | None = None) -> list[Case]:
    """Return a task's cases, with at most about `limit` problems in each set."""
    # A database's path is part of a problem, and so of the name under which its draws are cached.
    data = data.resolve()
    return _sql(DATABASES[task], data, limit) if task in DATABASES else [_code(task == "dev-code", data, limit)]


def split(questions: Examples, share: float) -> tuple[Examples, list[Examples]]:
    """Hold out at least `share` of the questions, in seeded groups of one query. Return the rest, and those groups."""
    groups: dict[tuple[str, ...], Examples] = {}
    for example in questions:
        groups.setdefault(_words(example.sql), []).append(example)
    kept, held = random.Random(0).sample(list(groups.values()), len(groups)), []
    while sum(map(len, held)) < share * len(questions):
        held.append(kept.pop())
    return _shuffled(flat(kept)), held


def flat(groups: Sequence[Examples]) -> Examples:
    """Return the examples of all groups, in order."""
    return [example for group in groups for example in group]


def _sql(databases: Sequence[str], data: Path, limit: int | None) -> list[Case]:
    domain, exact, sides = TextToSQL(), _ExactSQL(), {}
    for name in databases:
        found = load_spider(data / "spider", split="dev" if name == "world_1" else "train", databases=[name])
        # A question that is asked twice could otherwise fall on both sides, with two spellings of its query.
        distinct = list({_words(example.question): example for example in found}.values())
        train, test = split(distinct, HELD_OUT)
        sides[name] = train[:limit], test[: limit and max(1, limit // 2)]
    return [
        Case(name, "sql", domain, exact, train, {name: test}, flat([sides[n][0] for n in sides if n != name]))
        for name, (train, test) in sides.items()
    ]


def _code(development: bool, data: Path, limit: int | None) -> Case:
    sets = {"MBPP": load_mbpp(data / "mbpp", split="validation" if development else "test")}
    if not development:
        sets["HumanEvalFix"] = [example for example in load_humanevalfix(data / "humanevalfix") if example.public_tests]
    tests = {name: _shuffled(found)[:CODE_PROBLEMS] for name, found in sets.items()}
    # MBPP repeats a few tasks across its splits.
    tested = {_words(example.problem.splitlines()[0]) for example in tests["MBPP"]}
    train = [e for e in load_mbpp(data / "mbpp", split="train") if _words(e.problem.splitlines()[0]) not in tested]
    groups = {name: [[example] for example in found[:limit]] for name, found in tests.items()}
    domain, exact = CodeRepair(timeout=CODE_TIMEOUT), _ExactCode(timeout=CODE_TIMEOUT)
    return Case("MBPP", "code", domain, exact, _shuffled(train)[:limit], groups)


def _words(text: str) -> tuple[str, ...]:
    """Return a query or a question without its case, spacing, quotes and closing mark."""
    return tuple(re.findall(r"""\w+|[^\w\s;?.'"]""", text.casefold()))


def _shuffled(examples: Examples) -> Examples:
    return random.Random(0).sample(examples, len(examples))
