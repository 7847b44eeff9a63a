"""What each arm would add at one position of a portfolio."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from aupair_dspy.domain import settled
from aupair_dspy.selection.belief import Belief, Evidence
from aupair_dspy.selection.table import Arm, Cell, Table, delivered

_LOOKAHEAD = 2
_FUTURES = 6
_BACKING = 0.3
_LATER_WEIGHT = 0.85
"""The weight of the whole portfolio against the prefix that ends here, in the cost of a false accept."""
_KIND_SPREAD, _SIZE_SPREAD = 0.7, 0.3
"""How much strengths are expected to differ between kinds, and with each doubling of the examples."""

_Block = tuple[list[int], list[tuple[float, float]]]
"""A problem's cells: their rows, and for each its gain and how far it was accepted falsely."""
_Outcome = tuple[float, bool, float]
"""A cell without its vote: the verifier's score, whether it accepted, and the true score."""


class Position:
    """The choice of the arm that follows `picked`.

    Args:
        arms: The candidates.
        size: How many of the table's problems are in use.
        remaining: Attempts from this one on. With none, the position only serves to find complementary examples, so
            an arm gains whatever it scores above the best attempt so far.

    Attributes:
        open: The problems on which this attempt would be made.
        examples: How many examples each arm shows.
        is_last: Whether no position follows, so that its cells serve no other.
    """

    def __init__(self, table: Table, picked: Sequence[Arm], arms: Sequence[Arm], size: int, remaining: int) -> None:
        self.table, self.arms, self._remaining = table, list(arms), remaining
        self.examples = np.array([table.options[arm.move].examples for arm in arms])
        self.is_last = remaining == 1
        self._kinds = np.unique([table.options[arm.move].kind for arm in arms], return_inverse=True)[1]
        self._individuality = np.array([table.options[arm.move].individuality for arm in arms])
        self._row = {arm: row for row, arm in enumerate(arms)}
        self._before = [table.attempts(problem, picked) for problem in range(size)]
        self.open = [problem for problem, cells in enumerate(self._before) if self._is_open(cells, bool(picked))]
        self._gains: dict[int, _Block] = {}
        self._known: dict[tuple[_Outcome, ...], dict[_Outcome, tuple[float, float]]] = {}
        self._features = self._describe(size)
        self.refresh(self.open)

    def refresh(self, problems: Collection[int]) -> None:
        """Take in new cells on these problems."""
        self._gains |= {problem: self._gains_on(problem) for problem in problems}
        self._stake = self._forfeit()
        blocks = [self._gains[problem] for problem in self.open]
        rows = np.array([row for block in blocks for row in block[0]], dtype=int)
        gains = np.array([gain - self._stake * lost for block in blocks for gain, lost in block[1]], dtype=float)
        columns = np.repeat(np.arange(len(blocks)), [len(block[0]) for block in blocks]).astype(int)
        self.evidence = Evidence.of(rows, columns, gains, (len(self.arms), len(self.open)))
        self.belief = Belief.of(self.evidence, self._features, self._individuality)
        self.unmeasured = len(self.open) - np.bincount(rows, minlength=len(self.arms))

    def worth(self, strength: float) -> float:
        """Turn a difference in strength into one in mean delivered score."""
        return float(strength * self.evidence.unit * self.evidence.variances.sum() / len(self._before))

    def gains(self, problem: int) -> dict[Arm, float]:
        """Return what each arm that has met an open problem gained there."""
        rows, gains = self._gains[problem]
        return {self.arms[row]: gain - self._stake * lost for row, (gain, lost) in zip(rows, gains, strict=True)}

    def headroom(self, row: int) -> float:
        """Return the most that any arm could add over this one, which is what it has not yet been seen to solve."""
        cells = (self.table.columns[problem].get(self.arms[row]) for problem in self.open)
        return sum(1 - cell.score if cell else 1 for cell in cells) / len(self._before)

    def neglected(self, rows: Sequence[int], least: int) -> list[int]:
        """Return the first of `rows` in each kind, with one example or several, that has under `least` cells."""
        groups = 2 * self._kinds + (self.examples > 1)
        measured = np.bincount(groups, len(self.open) - self.unmeasured)
        return list({groups[row]: row for row in reversed(rows) if measured[groups[row]] < least}.values())

    def _forfeit(self) -> float:
        """Return what a false accept costs, where a right answer gains 1.

        It ends the attempts, so it loses what resampling would still have got, while a right answer only adds the rest.
        """
        cells = [cell for problem in self.open if (cell := self.table.columns[problem].get(self.arms[0]))]
        chance = (sum(cell.score for cell in cells) + 0.5) / (len(cells) + 2)
        later = _LATER_WEIGHT * (1 - (1 - chance) ** max(0, self._remaining - 1))
        return later / (1 - later)

    def _is_open(self, cells: Sequence[Cell], follows: bool) -> bool:
        if not cells:
            return not follows
        if self._remaining <= 0:
            return max(cell.score for cell in cells) < 1
        return not settled([cell.verdict for cell in cells], self._remaining)

    def _gains_on(self, problem: int) -> _Block:
        before, column = self._before[problem], self.table.columns[problem]
        met = {row: cell for arm, cell in column.items() if (row := self._row.get(arm)) is not None}
        rows, cells = list(met), list(met.values())
        if self._remaining <= 0:
            best = max((cell.score for cell in before), default=0.0)
            return rows, [(max(0.0, cell.score - best), 0.0) for cell in cells]
        cast = [vote for cell in before + cells if (vote := cell.verdict.vote) is not None]
        if len(set(cast)) < len(cast):
            found = self._work_out(problem, before, cells, Counter(cast))
        else:  # Where no votes agree, most problems and cells are alike, and each kind is worked out once.
            known, outcomes = self._known.setdefault(tuple(_outcomes(before)), {}), _outcomes(cells)
            if not known.keys() >= set(outcomes):
                known.update(zip(outcomes, self._work_out(problem, before, cells, Counter(cast)), strict=True))
            found = [known[outcome] for outcome in outcomes]
        paired = zip(rows, cells, found, strict=True)
        return rows, [(gain + _BACKING * self._backs(row, cell, before), lost) for row, cell, (gain, lost) in paired]

    def _backs(self, row: int, cell: Cell, before: Sequence[Cell]) -> bool:
        """Whether it is a right vote, which guards the lead and settles it sooner even if it changes no winner.

        A repair that votes as the answer that it was shown is no second opinion, so it backs nothing.
        """
        if cell.verdict.accepted or not cell.score == cell.verdict.score == 1:
            return False
        echoes = any(first.verdict.vote == cell.verdict.vote is not None for first in before[:1])
        return not (echoes and self.table.options[self.arms[row].move].repairs)

    def _work_out(
        self, problem: int, before: list[Cell], cells: list[Cell], votes: Counter[str]
    ) -> list[tuple[float, float]]:
        # A vote that nobody shares is no vote. Without it most cells are alike, and each kind is worked out once.
        cells = [c if c.verdict.vote is None or votes[c.verdict.vote] > 1 else _unvoted(c) for c in cells]
        # Under voting an attempt may only pay once later ones agree with it. So half of the weight goes to the result
        # after two more attempts, for which other arms' answers to this problem stand in.
        matters = any(votes[vote] > 1 for vote in votes if vote)
        ahead, draw = min(_LOOKAHEAD, self._remaining - 1), random.Random(problem)
        futures = [draw.choices(cells, k=ahead) for _ in range(_FUTURES)] if cells and ahead and matters else [[]]

        def value(attempts: list[Cell]) -> float:
            return (delivered(attempts) + sum(delivered(attempts + future) for future in futures) / len(futures)) / 2

        without = value(before)
        gains = {cell: value([*before, cell]) - without for cell in set(cells)}
        return [(gains[cell], (1 - cell.score) * cell.verdict.accepted) for cell in cells]

    def _describe(self, size: int) -> np.ndarray:
        """Return each arm's kind and size, whether it is a repeat, and its example's record on other cells.

        That record speaks for an example when examples differ in quality, and against it when they differ in what they
        help with, since those problems are settled. The fit finds out which.
        """
        options = self.table.options
        sources = {source: place for place, source in enumerate(dict.fromkeys(option.source for option in options))}
        still_open = set(self.open)
        cells = [
            (sources[options[arm.move].source], problem, cell.score, problem not in still_open or arm not in self._row)
            for problem, column in enumerate(self.table.columns[:size])
            for arm, cell in column.items()
        ]
        rows, columns, scores, elsewhere = np.array(cells, dtype=float).reshape(-1, 4).T
        past = Evidence.of(rows.astype(int), columns.astype(int), scores, (len(sources), size), elsewhere)
        record = past.surplus / (past.information + 1.5)
        chosen = [options[arm.move] for arm in self.arms]
        repeats = [arm.take > 0 and option.kind != "resample" for arm, option in zip(self.arms, chosen, strict=True)]
        by_kind = _KIND_SPREAD * (self._kinds[:, None] == np.unique(self._kinds))
        return np.column_stack(
            [
                by_kind,
                _SIZE_SPREAD * np.log2(np.maximum(self.examples, 1)),
                repeats,
                record[[sources[option.source] for option in chosen]],
            ]
        )


def _outcomes(cells: Sequence[Cell]) -> list[_Outcome]:
    return [(cell.verdict.score, cell.verdict.accepted, cell.score) for cell in cells]


def _unvoted(cell: Cell) -> Cell:
    return Cell(replace(cell.verdict, vote=None), cell.score)
