"""The problems that are still answered wrongly, with their attempts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from aupair_dspy.moves import shorten
from aupair_dspy.report.folder import Evaluated, Run
from aupair_dspy.report.ledger import Judged, Made
from aupair_dspy.report.text import clip, worded

MOST_ATTEMPTS = 32


class Try(NamedTuple):
    """An attempt. If an earlier one gave the same answer and got the same verdicts, `repeats` is its number."""

    move: str
    answer: str
    judged: Judged
    repeats: int | None


class Failure(NamedTuple):
    """A problem with its first attempts.

    Attributes:
        made: How many attempts there were in all.
        winner: The number of the attempt that was delivered, if one was.
        missed: Whether some attempt was right, so that the verifier is what failed.
    """

    title: str
    text: str
    tries: list[Try]
    made: int
    winner: int | None = None
    missed: bool = False


class Failures(NamedTuple):
    """The `wrong` problems among `out_of`, of which `missed` had a right attempt."""

    wrong: int
    out_of: int
    missed: int
    problems: Iterator[Failure]


def in_evaluation(found: Evaluated) -> Failures:
    """Return the problems on which the portfolio delivered a wrong answer."""
    ledger = found.ledger
    reasons = {(m.problem, m.answer): judged.reason for m in ledger.attempts.values() if (judged := ledger.judged(m))}
    missed = [any(attempt["score"] == 1 for attempt in problem["attempts"]) for problem in found.wrong]

    def problems() -> Iterator[Failure]:
        for problem, was_missed in zip(found.wrong, missed, strict=True):
            tries = []
            for attempt in problem["attempts"]:
                answer, verdict = worded(attempt["answer"]), attempt["verdict"]
                reason = reasons.get((problem["id"], answer), "")
                judged = Judged(attempt["score"], verdict["accepted"], clip(verdict["feedback"]), reason)
                tries.append((attempt["move"], answer, judged))
            text = clip(problem["text"])
            yield Failure(_title(text), text, _tries(tries), len(tries), problem["winner"] + 1, was_missed)

    return Failures(len(found.wrong), found.size, sum(missed), problems())


def in_compile(run: Run) -> Failures:
    """Return the problems that no attempt of the compile got right, those that were tried most first."""
    tried: dict[str, list[tuple[Made, Judged]]] = defaultdict(list)
    for made in run.ledger.attempts.values():
        if judged := run.ledger.judged(made):
            tried[made.problem].append((made, judged))
    wrong = [problem for problem, found in tried.items() if all(judged.score < 1 for _, judged in found)]

    def problems() -> Iterator[Failure]:
        for problem in sorted(wrong, key=lambda problem: (-len(tried[problem]), problem)):
            text = run.ledger.texts.get(problem, problem)
            tries = _tries((run.title(made.move), made.answer, judged) for made, judged in tried[problem])
            yield Failure(_title(text), text, tries, len(tried[problem]))

    return Failures(len(wrong), len(tried), 0, problems())


def _title(text: str) -> str:
    return shorten(text, 110)


def _tries(attempts: Iterable[tuple[str, str, Judged]]) -> list[Try]:
    tries, first = [], dict[tuple[str, Judged], int]()
    for number, (move, answer, judged) in zip(range(1, MOST_ATTEMPTS + 1), attempts, strict=False):
        earlier = first.setdefault((answer, judged), number)
        tries.append(Try(move, answer, judged, earlier if earlier < number else None))
    return tries
