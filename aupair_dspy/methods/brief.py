"""What both methods work from, and what they both report."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from aupair_dspy.attempt import Problem, Program
from aupair_dspy.mining import Mine
from aupair_dspy.moves import Move, Resample, shorten
from aupair_dspy.plain import digest
from aupair_dspy.plan import Plan
from aupair_dspy.recipe import Recipe
from aupair_dspy.summary import Summary

_OPENING = 600
"""Characters of each problem that the journal keeps, for a reader to know it by."""


@dataclass(frozen=True)
class Brief:
    """A compile's task.

    Attributes:
        validation: The problems to select on, in a seeded order.
        given_pairs: Whether the mine was stocked from an earlier run, so that nothing is mined.
    """

    mine: Mine
    validation: Sequence[Problem]
    n: int
    recipe: Recipe
    teacher: Program | None
    given_pairs: bool

    def __post_init__(self) -> None:
        # Attempts name their problem by id, and the report of an interrupted run has nothing else to go by.
        self._record("problems", {p.id: p.text[:_OPENING] for p in (*self.mine.problems, *self.validation)})

    def resampling(self, note: str, *, capped: bool) -> Plan:
        """Return best-of-n, with the reason."""
        return Plan([Resample()] * self.n, self.n, summary=Summary(notes=(note,), capped=capped))

    def cut_short(self) -> bool:
        """Whether the budget left training problems without a first guess."""
        return any(problem.id not in self.mine.guesses for problem in self.mine.problems)

    def why_no_pairs(self, pooled: str) -> str:
        """Say why mining found nothing, given which scores it `pooled`."""
        scores = [trial.score for trial in self.mine.guesses.values()]
        if not scores:
            cause = (
                "the cap did not allow one first guess. Raise max_calls or max_cost, or lower the model's max_tokens"
            )
        elif min(scores) == 1:
            cause = f"all {len(scores)} first guesses were right. Add harder examples, or try a cheaper model"
        elif not self.mine.pool:
            cause = f"no first guess scored {pooled}. Try recipe='auto', which pools every imperfect guess"
        else:
            cause = "the model never improved on a wrong guess. Add labels, a teacher or easier examples"
        return f"No pairs were mined, so the portfolio resamples: {cause}."

    def record_mined(self) -> None:
        """Put the pairs in the journal, so that even an unfinished run can serve as `pairs=`."""
        self._record("mined", Plan(candidates=self.mine.pairs, solved=list(self.mine.solved.values())).dump_state())

    def record_matrix(
        self, moves: Sequence[Move], problems: Sequence[Problem], cells: Iterable[tuple[int, int, float]], chosen: int
    ) -> None:
        """Put the measured cells in the journal, each as a move's place, a problem's place and the score.

        The first `chosen` moves are those that were picked, in order.
        """
        rows = [{"id": move.id, "title": str(move)} for move in moves]
        columns = [{"id": problem.id, "title": shorten(problem.text)} for problem in problems]
        self._record("matrix", {"moves": rows, "problems": columns, "cells": list(cells), "chosen": chosen})

    def _record(self, kind: str, state: dict[str, object]) -> None:
        journal = self.mine.runner.account.journal
        if journal.recording and (key := digest(state)) not in journal.past(kind):
            journal.append(kind, key, state=state)
