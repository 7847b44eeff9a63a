"""Chooses the arm for one position, spending calls on promising arms and on problems that tell arms apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from aupair_dspy.selection.position import Position
from aupair_dspy.selection.table import Arm, Table

Measure = Callable[[Sequence[tuple[Arm, int]]], int]
"""Puts cells, each an arm and a problem, into the table, and returns how many it could afford."""

OPTIMISM = 1.3
"""Standard errors added to an arm's strength when choosing what to measure."""
WORTHWHILE = 0.004
"""A race ends when no arm can be hoped to beat the leader by this much in mean delivered score."""
FIRST_PROOF, LATER_PROOF = 2.3, 0.3
"""Standard errors by which an arm must beat the fallback. Once one has, examples are known to matter."""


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
        proven: Whether any arm has clearly beaten resampling.
    """

    def __init__(self, table: Table, measure: Measure, seed: int) -> None:
        self.table, self._measure = table, measure
        self.proven = False
        self._random = np.random.default_rng(abs(seed))

    def choose(self, position: Position, left: Callable[[], int], incumbent: Arm | None = None) -> Choice:
        """Race the position's arms, of which the first is resampling, and measure the winner on every open problem.

        Args:
            left: Says how many more cells the race may ask for.
            incumbent: An arm that is costly to replace, so keeps the position unless it is a standard error behind.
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
        for _ in range(3):
            self._ask(position, self._cells(position, pick, len(position.open)))
            pick, checked = self._pick(position, held), pick
            if pick == checked:
                break
        self._ask(position, self._cells(position, pick, len(position.open)))
        self.proven |= position.belief.lead(pick, 0) >= FIRST_PROOF
        ranked = [row for row in self._ranked(position, position.belief.mean) if position.evidence.information[row]]
        earned = frozenset(position.arms[row] for row in ranked if self._earns(position, row))
        return Choice(position.arms[pick], tuple(position.arms[row] for row in ranked), earned, finished)

    def _earns(self, position: Position, row: int) -> bool:
        return row > 0 and position.belief.lead(row, 0) >= (LATER_PROOF if self.proven else FIRST_PROOF)

    def _ranked(self, position: Position, values: np.ndarray) -> list[int]:
        order = np.argsort(-values, kind="stable").tolist()
        return [row for row in order if position.arms[row].move not in self.table.dropped]

    def _pick(self, position: Position, held: int | None) -> int:
        leader = self._ranked(position, position.belief.mean)[0]
        if held and position.belief.lead(leader, held) < 1:
            leader = held
        return leader if self._earns(position, leader) else 0

    def _next_round(self, position: Position, size: int) -> list[tuple[Arm, int]]:
        """Return cells for the arms with the best hopes, or none if no hope is worth a call."""
        belief = position.belief
        leader = self._ranked(position, belief.mean)[0]
        # Gains are skewed: an arm that already looks strong has more room above it than a weak one.
        room = belief.error * np.sqrt(np.maximum(1 + belief.mean - np.median(belief.mean), 0.2))
        hope = belief.mean + OPTIMISM * room + self._random.random(len(room)) * 1e-6
        rows = [row for row in self._ranked(position, hope) if position.unmeasured[row]]
        bar = belief.mean[leader] - (belief.error[leader] if position.unmeasured[leader] else 0.0) / 2
        rivals = [
            row for row in rows[: size // 4 + 1] if row != leader and position.worth(hope[row] - bar) > WORTHWHILE
        ]
        unproven = (
            [row for row in (leader, 0) if position.unmeasured[row]]
            if leader and not self._earns(position, leader)
            else []
        )
        if not rivals and not unproven:
            return []
        contenders = [row for row in rows[: size // 4] if row in rivals or row == leader]
        contenders = list(dict.fromkeys(unproven + contenders))[: size // 4]
        return [cell for row in contenders for cell in self._cells(position, row, size // len(contenders))]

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
        if not cells or not self._measure(cells):
            return False
        position.refresh({problem for _, problem in cells})
        return True
