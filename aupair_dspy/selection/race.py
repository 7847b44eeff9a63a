"""Chooses the arm for one position, spending calls on promising arms and on problems that tell arms apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from aupair_dspy.selection.position import Position
from aupair_dspy.selection.proof import CERTAIN, Proof
from aupair_dspy.selection.table import Arm, Table

Measure = Callable[[Sequence[tuple[Arm, int]]], int]
"""Puts cells, each an arm and a problem, into the table, and returns how many it could afford."""

OPTIMISM = 1.2
"""Standard errors added to an arm's strength when choosing what to measure."""
LAST_HOPE, WORTHWHILE = 3.0, 0.004
"""A race ends when no arm, with so many standard errors added, would beat the leader by so much in delivered score."""
EDGE = 0.3
"""Standard errors by which an arm must beat resampling to take a position."""
BATCH = 2
"""Cells that an arm gets in one round."""
_PROOF_ROUND = 32
_LEADERS = 3
_UNSEAT = 1.5
_CHECKS = 3
_FIRST_LOOK = 8
THRIFT = 0.1
"""The strength that a move must gain for each doubling of its examples, so that ties go to the shorter prompt."""


@dataclass(frozen=True)
class Choice:
    """The result of a race.

    Attributes:
        ranking: Every candidate that was measured, the strongest first.
        earned: Those of them that beat resampling.
        finished: Whether the race ended because more calls would change nothing.
    """

    arm: Arm
    ranking: tuple[Arm, ...]
    earned: frozenset[Arm]
    finished: bool


class Race:
    """Runs the races of one portfolio.

    Attributes:
        proof: The evidence so far that examples help at all.
    """

    def __init__(self, table: Table, measure: Measure, seed: int) -> None:
        self.table, self._measure = table, measure
        self.proof = Proof()
        self._fresh: list[tuple[Arm, int]] = []
        self._random = np.random.default_rng(abs(seed))

    def choose(self, position: Position, left: Callable[[], int], incumbent: Arm | None = None) -> Choice:
        """Race the position's arms, of which the first is resampling, and measure the winner on every open problem.

        Args:
            left: Says how many more cells the race may ask for.
            incumbent: An arm that is costly to replace, so keeps the position unless it is clearly behind.
        """
        if not position.open:
            return Choice(position.arms[0], (), frozenset(), finished=True)
        size = int(np.clip(16 * round(left() / 128), 16, 1024))
        held = None if incumbent not in position.arms else position.arms.index(incumbent)
        while True:
            pick, cells = self._pick(position, held), self._next_round(position, size)
            spare = left() - position.unmeasured[pick] // 2
            if not cells or spare <= 0 or not self._ask(position, cells[:spare]):
                break
        finished = not cells
        # The leader of many is partly lucky. The cells that it has not met are needed anyway, and check it afresh.
        for _ in range(_CHECKS):
            self._ask(position, self._cells(position, pick, len(position.open)))
            self._prove(position)
            pick, checked = self._pick(position, held), pick
            if pick == checked:
                break
        self._ask(position, self._cells(position, pick, len(position.open)))
        self._fresh = []
        ranked = [row for row in self._by_merit(position) if position.unmeasured[row] < len(position.open)]
        earned = frozenset(position.arms[row] for row in ranked if self._earns(position, row))
        return Choice(position.arms[pick], tuple(position.arms[row] for row in ranked), earned, finished)

    def _prove(self, position: Position) -> None:
        """Compare the fresh cells with resampling, for as long as there is doubt."""
        # One cell for each problem: many against the same draw of resampling would only magnify that draw's luck.
        latest = {problem: arm for arm, problem in self._fresh}
        floor, fresh, self._fresh = position.arms[0], [(arm, problem) for problem, arm in latest.items()][::-1], []
        for start in range(0, len(fresh), _PROOF_ROUND):
            if self.proof.lead >= CERTAIN:
                return
            cells = fresh[start : start + _PROOF_ROUND]
            self._ask(position, [(floor, p) for _, p in cells if floor not in self.table.columns[p]])
            gains = [(problem, arm, position.gains(problem)) for arm, problem in cells]
            self.proof.add((p, found[arm] - found[floor]) for p, arm, found in gains if arm in found and floor in found)

    def _earns(self, position: Position, row: int) -> bool:
        return row > 0 and position.belief.lead(row, 0) >= EDGE

    def _ranked(self, position: Position, values: np.ndarray) -> list[int]:
        order = np.argsort(-values, kind="stable").tolist()
        return [row for row in order if position.arms[row].move not in self.table.dropped]

    def _by_merit(self, position: Position) -> list[int]:
        return self._ranked(position, position.belief.mean - THRIFT * np.log2(np.maximum(position.examples, 1)))

    def _pick(self, position: Position, held: int | None) -> int:
        leader = self._by_merit(position)[0]
        if held and position.belief.lead(leader, held) < _UNSEAT:
            leader = held
        return leader if self._earns(position, leader) else 0

    def _next_round(self, position: Position, size: int) -> list[tuple[Arm, int]]:
        """Return cells for the arms with the best hopes, or none if no hope is worth a call."""
        belief, leader = position.belief, self._by_merit(position)[0]
        # Gains are skewed: an arm that already looks strong has more room above it than a weak one.
        room = belief.error * np.sqrt(np.maximum(1 + belief.mean - np.median(belief.mean), 0.2))
        hope = belief.mean + OPTIMISM * room + self._random.random(len(room)) * 1e-6
        rows = [row for row in self._ranked(position, hope) if position.unmeasured[row]]
        # Where nothing has gained yet, nothing seems able to; so every kind gets a look, whatever the model expects.
        needed = position.neglected(rows, _FIRST_LOOK)
        rivals = [row for row in rows if row != leader]
        best_hope = (belief.mean + LAST_HOPE * room)[rivals].max(initial=-np.inf) - belief.mean[leader]
        untried = (position.unmeasured[rivals] == len(position.open)).any()
        if position.headroom(leader) < WORTHWHILE or not (needed or untried or position.worth(best_hope) > WORTHWHILE):
            return []
        chosen = list(dict.fromkeys(needed + rows))[: size // BATCH]
        return [cell for row in chosen for cell in self._cells(position, row, size // len(chosen))]

    def _cells(self, position: Position, row: int, count: int) -> list[tuple[Arm, int]]:
        """Draw open problems that the arm has not met, each in proportion to how well it tells arms apart."""
        arm, cells = position.arms[row], list[tuple[Arm, int]]()
        for place in np.argsort(self._random.exponential(size=len(position.open)) / position.evidence.variances):
            if len(cells) == count:
                break
            if arm not in self.table.columns[position.open[place]]:
                cells.append((arm, position.open[place]))
        return cells

    def _ask(self, position: Position, cells: Sequence[tuple[Arm, int]]) -> bool:
        leaders = {position.arms[row] for row in self._by_merit(position)[:_LEADERS] if row}
        if not cells or not self._measure(cells):
            return False
        self._fresh += [cell for cell in cells if cell[0] in leaders]
        position.refresh({problem for _, problem in cells})
        return True
