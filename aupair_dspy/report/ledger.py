"""One pass over a journal, keeping only what a report shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from aupair_dspy.report.text import clip, worded
from aupair_dspy.run.journal import Record


@dataclass
class Spend:
    """What some requests took. Cache hits count as `cached` and as nothing else.

    Attributes:
        calls: Requests sent, as `max_calls` counts them.
        failed: How many of them ended in an error.
        paid: Dollars for the answers with a known price.
        unpriced: Answers with no known price.
        held: The worst case of requests that may have been billed without an answer.
    """

    calls: int = 0
    failed: int = 0
    cached: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    paid: float = 0.0
    unpriced: int = 0
    held: float = 0.0

    @classmethod
    def total(cls, parts: Iterable[Spend]) -> Spend:
        """Add up."""
        return cls(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))


class Judged(NamedTuple):
    """Both verdicts on an answer: `feedback` is the verifier's, and `reason` the scorer's."""

    score: float
    accepted: bool = False
    feedback: str = ""
    reason: str = ""


class Made(NamedTuple):
    """An attempt. Its problem, move and verdict are ids."""

    phase: str
    problem: str
    move: str
    take: int
    answer: str
    verdict: str | None
    error: str | None


class Ledger:
    """What a journal says.

    Attributes:
        fingerprint: The header's; empty if that is not written yet.
        phases: What each phase spent, in order.
        stages: Each stage's record, by number, with the `calls` that had been sent when it began.
        finished: The numbers of the stages that ended.
        attempts: The attempts, without a teacher's.
        texts: How each problem begins, by id.
        mined: The latest saved state of the mined pairs.
        evaluations: The evaluation records, each with the problems that were answered wrongly and no others.
    """

    def __init__(self, records: Iterable[Record]) -> None:
        self.fingerprint: dict[str, str] = {}
        self.phases: dict[str, Spend] = defaultdict(Spend)
        self.stages: dict[int, Record] = {}
        self.finished: set[int] = set()
        self.attempts: dict[str, Made] = {}
        self.texts: dict[str, str] = {}
        self.mined: Record | None = None
        self.matrices: list[Record] = []
        self.evaluations: list[Record] = []
        self._verdicts: dict[str, Judged] = {}
        self._open: dict[int, Record] = {}
        for record in records:
            self._take(record)
        for sent in self._open.values():
            self.phases[sent["phase"]].held += sent["worst"]

    @property
    def spend(self) -> Spend:
        """What all phases spent."""
        return Spend.total(self.phases.values())

    def judged(self, made: Made) -> Judged | None:
        """Return an attempt's verdicts, or `None` if their line has been deleted."""
        if made.verdict is None:
            return Judged(0.0, feedback=f"The reply could not be used ({made.error}).")
        return self._verdicts.get(made.verdict)

    def _take(self, record: Record) -> None:
        key = record["id"]
        match record["type"]:
            case "sent":
                self._open[key] = record
                self.phases[record["phase"]].calls += 1
            case "ended" if key in self._open:
                self._end(self._open.pop(key), record)
            case "attempt" if not key.startswith("teacher-"):
                where = record["phase"], record["problem"], record["move"], record["take"]
                self.attempts[key] = Made(*where, worded(record["answer"]), record["verdict"], record.get("error"))
            case "verdict":
                verdict = record["verdict"]
                said = clip(verdict["feedback"]), clip(record["feedback"])
                self._verdicts[key] = Judged(record["score"], verdict["accepted"], *said)
            case "header":
                self.fingerprint = record["fingerprint"]
            case "stage":
                self.stages[key] = record | {"calls": self.spend.calls}
            case "finished":
                self.finished.add(key)
            case "problems":
                self.texts |= record["state"]
            case "mined":
                self.mined = record["state"]
            case "matrix":
                self.matrices.append(record["state"])
            case "evaluation":
                wrong = [p for p in record["problems"] if p["attempts"][p["winner"]]["score"] < 1]
                self.evaluations.append(record | {"problems": wrong})

    def _end(self, sent: Record, ended: Record) -> None:
        spend = self.phases[sent["phase"]]
        if "error" in ended:
            spend.failed += 1
            spend.held += sent["worst"] * ended["unsure"]
        elif ended["cached"]:
            spend.calls -= 1
            spend.cached += 1
        else:
            usage: dict[str, Any] = ended["usage"]
            spend.input_tokens += usage["input_tokens"]
            spend.output_tokens += usage["output_tokens"]
            spend.paid += ended["cost"] or 0.0
            spend.unpriced += ended["cost"] is None
