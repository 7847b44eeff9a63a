"""The attempts on one problem: which move comes next, when to stop, and who wins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aupair_dspy.attempt import Guess
from aupair_dspy.domain import UNANSWERED, Verdict, group_sizes, settled, winner
from aupair_dspy.moves import Move, Resample, takes
from aupair_dspy.run.account import Usage

NO_ANSWER = Verdict(0.0, "The reply could not be used.")


@dataclass(frozen=True)
class Attempt:
    """One answer to a problem.

    Attributes:
        move: What the attempt did, or `None` for a guess that came with the problem.
        answer: The judged fields; empty if the attempt failed.
        verdict: What the verifier said.
        error: The kind of error, if the attempt failed.
        usage: What the attempt and its verification took.
    """

    move: Move | None
    answer: Mapping[str, Any]
    verdict: Verdict
    error: str | None = None
    usage: Usage = field(default=Usage(), repr=False)

    @property
    def standing(self) -> Verdict:
        """The verdict that enters the winner rule."""
        return UNANSWERED if self.error else self.verdict

    @property
    def as_guess(self) -> Guess:
        """This attempt as the answer to repair."""
        return Guess(self.answer, self.verdict)


@dataclass(frozen=True)
class Outcome:
    """How a problem was answered: `prediction.aupair`.

    Attributes:
        attempts: Every attempt that was made, in order.
        winner: The place of the winning attempt, from 0.
        accepted: Whether the verifier accepted it.
        agreement: The share of attempts that voted with the winner, of those it took to settle the matter.
        calls: Requests sent to a model, retries included and cache hits not.
        cost: Dollars paid, or `None` if the price is not known.
    """

    attempts: tuple[Attempt, ...]
    winner: int
    accepted: bool
    agreement: float
    calls: int
    cost: float | None


class Series:
    """Hands out the moves for one problem, and is given their attempts. Resampling fills in for missing moves."""

    def __init__(self, moves: Sequence[Move], n: int, given: Attempt | None) -> None:
        opening = [Resample()] if given is None and moves and moves[0].repairs else []
        planned = [*opening, *moves, *[Resample()] * n][:n]
        self._waiting = list(zip(planned, takes(planned), strict=True))
        self.attempts: list[Attempt] = []
        self._considered: list[Verdict] = []
        self._remaining = n + (given is not None)
        self.add([] if given is None else [given])

    @property
    def guess(self) -> Guess | None:
        """What repairs work on: the first attempt."""
        return self.attempts[0].as_guess if self.attempts else None

    def wave(self, width: int) -> list[tuple[Move, int]]:
        """Return up to `width` moves to run at once, each with its take; none once the winner is settled."""
        count = 0 if self._settled else width if self.attempts else 1
        wave, self._waiting = self._waiting[:count], self._waiting[count:]
        return wave

    def add(self, attempts: Sequence[Attempt]) -> None:
        """Consider a wave's attempts one by one, so that the winner does not depend on the wave's width."""
        self.attempts += attempts
        self._settled = settled(self._considered, self._remaining)
        for attempt in attempts:
            if not self._settled:
                self._considered.append(attempt.standing)
                self._remaining -= 1
                self._settled = settled(self._considered, self._remaining)

    def outcome(self) -> Outcome:
        """Return the winner and what it took."""
        place = winner(self._considered)
        usage = Usage.total(attempt.usage for attempt in self.attempts)
        agreement = group_sizes(self._considered)[place] / len(self._considered)
        accepted = self._considered[place].accepted
        return Outcome(tuple(self.attempts), place, accepted, agreement, usage.calls, usage.dollars)
