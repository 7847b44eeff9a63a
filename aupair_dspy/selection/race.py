"""Chooses the arm for one position, spending calls on promising arms and on problems that tell arms apart."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from aupair_dspy.selection.position import Position
from aupair_dspy.selection.proof import CERTAIN, Proof
from aupair_dspy.selection.table import Arm, Table

Cells = Sequence[tuple[Arm, int]]
"""Each an arm and a problem."""
Measure = Callable[[Cells], Callable[[], int]]
"""Starts on cells. Calling the result waits for them, puts them in the table, and says how many could be afforded."""

WAVE = 16
"""Rounds come in multiples of this, the default number of threads: a smaller one would take just as long."""
OPTIMISM = 1.2
"""Standard errors added to an arm's strength when choosing what to measure."""
LAST_HOPE, WORTHWHILE = 3.0, 0.004
"""A race ends when no arm, with so many standard errors added, would beat the leader by so much in delivered score."""
EDGE = 0.3
"""Standard errors by which an arm must beat resampling to take a position."""
BATCH = 2
"""Cells that an arm gets in one round."""
_OVERLAP, _MOST_AHEAD = 48, 3
"""For each so many cells that a race has to go, it decides without waiting for one more round, up to so many."""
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
        self._pending: deque[tuple[Cells, Callable[[], int]]] = deque()
        self._random = np.random.default_rng(abs(seed))

    def choose(self, position: Position, left: Callable[[], int], incumbent: Arm | None = None) -> Choice:
        """Race the position's arms, of which the first is resampling, and measure the winner on every open problem.

        Args:
            left: Says how many more cells the race may ask for.
            incumbent: An arm that is costly to replace, so keeps the position unless it is clearly behind.
        """
        if not position.open:
            return Choice(position.arms[0], (), frozenset(), finished=True)
        held = None if incumbent not in position.arms else position.arms.index(incumbent)
        finished = self._run(position, left, held)
        filling = not (finished and position.is_last)
        pick = self._pick(position, held)
        # The leader of many is partly lucky. The cells that it has not met are needed anyway, and check it afresh.
        for _ in range(_CHECKS):
            self._check(position, pick, filling)
            pick, checked = self._pick(position, held), pick
            if pick == checked:
                break
        self._ask(position, self._cells(position, pick, len(position.open)), filling)
        # Where nothing gains, the arm with the fewest cells looks best. That is no reason to replace the incumbent.
        if held is not None and not any(position.gains(p).get(position.arms[pick], 0) > 0 for p in position.open):
            pick = held
            self._ask(position, self._cells(position, pick, len(position.open)), filling)
        self._fresh = []
        ranked = [row for row in self._by_merit(position) if position.unmeasured[row] < len(position.open)]
        earned = frozenset(position.arms[row] for row in ranked if self._earns(position, row))
        return Choice(position.arms[pick], tuple(position.arms[row] for row in ranked), earned, finished)

    def put_to_proof(self, position: Position) -> None:
        """Compare the second of the position's two arms with resampling, on the open problems that it has not met."""
        self._check(position, 1, filling=False)

    def _run(self, position: Position, left: Callable[[], int], held: int | None) -> bool:
        """Race until only the leader's cells are left to pay for. Return whether it ended for want of hope instead."""
        size = WAVE * int(np.clip(round(left() / 16 / WAVE), 1, 32))
        while True:
            hopeful = self._has_hope(position)
            spare = WAVE * round((left() - position.unmeasured[self._pick(position, held)] // 2) / WAVE)
            cells = self._hopes(position, min(size, spare)) if hopeful else []
            if not cells and not self._pending:
                return not hopeful
            self._send(position, cells)
            ahead = min((spare - len(cells)) // _OVERLAP, _MOST_AHEAD) if cells else 0
            if not self._receive(position, keep=ahead):
                self._receive(position)
                return False

    def _check(self, position: Position, pick: int, filling: bool) -> None:
        """Measure `pick` on every open problem, and compare fresh cells with resampling as long as there is doubt."""
        cells, floor = self._cells(position, pick, len(position.open)), position.arms[0]
        # One cell for each problem: many against the same draw of resampling would only magnify that draw's luck.
        latest = {problem: arm for arm, problem in [*self._fresh, *self._of_leaders(position, cells)]}
        fresh = [(arm, problem) for problem, arm in latest.items()][::-1]
        for start in range(0, max(1, len(fresh)), _PROOF_ROUND):
            compared = fresh[start : start + _PROOF_ROUND] if self.proof.lead < CERTAIN else []
            cells += [(floor, p) for _, p in compared if floor not in self.table.columns[p]]
            self._ask(position, list(dict.fromkeys(cells)), filling)
            gains = [(problem, arm, position.gains(problem)) for arm, problem in compared]
            self.proof.add((p, found[arm] - found[floor]) for p, arm, found in gains if arm in found and floor in found)
            cells = []
        self._fresh = []

    def _earns(self, position: Position, row: int) -> bool:
        return row > 0 and position.belief.lead(row, 0) >= EDGE

    def _ranked(self, position: Position, values: np.ndarray) -> list[int]:
        order: list[int] = np.argsort(-values, kind="stable").tolist()
        if not self.table.dropped:
            return order
        return [row for row in order if position.arms[row].move not in self.table.dropped]

    def _by_merit(self, position: Position) -> list[int]:
        return self._ranked(position, position.belief.mean - THRIFT * np.log2(np.maximum(position.examples, 1)))

    def _pick(self, position: Position, held: int | None) -> int:
        leader = self._by_merit(position)[0]
        if held and position.belief.lead(leader, held) < _UNSEAT:
            leader = held
        return leader if self._earns(position, leader) else 0

    def _room(self, position: Position) -> np.ndarray:
        # Gains are skewed: an arm that already looks strong has more room above it than a weak one.
        belief = position.belief
        return np.asarray(belief.error * np.sqrt(np.maximum(1 + belief.mean - np.median(belief.mean), 0.2)))

    def _has_hope(self, position: Position) -> bool:
        """Whether any hope is worth a call."""
        mean, merits = position.belief.mean, self._by_merit(position)
        leader, rows = merits[0], [row for row in merits if position.unmeasured[row]]
        rivals = [row for row in rows if row != leader]
        best_hope = (mean + LAST_HOPE * self._room(position))[rivals].max(initial=-np.inf) - mean[leader]
        untried = (position.unmeasured[rivals] == len(position.open)).any()
        promising = untried or position.worth(best_hope) > WORTHWHILE or position.neglected(rows, _FIRST_LOOK)
        return position.headroom(leader) >= WORTHWHILE and bool(promising)

    def _hopes(self, position: Position, size: int, beside: Cells = ()) -> list[tuple[Arm, int]]:
        """Return up to `size` cells for the arms with the best hopes, other than those under way or `beside` them."""
        room = self._room(position)
        hope = position.belief.mean + OPTIMISM * room + self._random.random(len(room)) * 1e-6
        rows = [row for row in self._ranked(position, hope) if position.unmeasured[row]]
        taken = {*beside, *(cell for cells, _ in self._pending for cell in cells)}
        busy = {arm for arm, _ in taken}
        # Where nothing has gained yet, nothing seems able to; so every kind gets a look, whatever the model expects.
        chosen = dict.fromkeys(position.neglected(rows, _FIRST_LOOK) + rows)
        each, cells = max(BATCH, -(-size // max(1, len(chosen)))), list[tuple[Arm, int]]()
        for row in sorted(chosen, key=lambda row: position.arms[row] in busy):
            if len(cells) >= size:
                break
            cells += self._cells(position, row, min(each, size - len(cells)), taken)
        return cells

    def _cells(
        self, position: Position, row: int, count: int, taken: Collection[tuple[Arm, int]] = ()
    ) -> list[tuple[Arm, int]]:
        """Draw open problems that the arm has not met, each in proportion to how well it tells arms apart."""
        arm, cells = position.arms[row], list[tuple[Arm, int]]()
        for place in _ascending(self._random.exponential(size=len(position.open)) / position.evidence.variances):
            if len(cells) == count:
                break
            if arm not in self.table.columns[position.open[place]] and (arm, position.open[place]) not in taken:
                cells.append((arm, position.open[place]))
        return cells

    def _of_leaders(self, position: Position, cells: Cells) -> Cells:
        leaders = {position.arms[row] for row in self._by_merit(position)[:_LEADERS] if row}
        return [cell for cell in cells if cell[0] in leaders]

    def _ask(self, position: Position, cells: Cells, filling: bool) -> None:
        """Measure cells that are needed. If `filling`, the race goes on in the rest of their last wave."""
        if cells:
            self._send(position, [*cells, *self._hopes(position, -len(cells) % WAVE * filling, cells)])
            self._receive(position)

    def _send(self, position: Position, cells: Cells) -> None:
        if cells:
            self._pending.append((cells, self._measure(cells)))
            self._fresh += self._of_leaders(position, cells)

    def _receive(self, position: Position, keep: int = 0) -> bool:
        """Take in all rounds but the latest `keep`. Return whether something of each could be afforded."""
        rounds = [self._pending.popleft() for _ in range(len(self._pending) - keep)]
        counts = [wait() for _, wait in rounds]
        if any(counts):
            position.refresh({problem for cells, _ in rounds for _, problem in cells})
        return all(counts)


def _ascending(values: np.ndarray) -> Iterator[int]:
    """Yield the places of the values, the least first. Mostly only the first few are wanted, so the rest wait."""
    for _ in range(few := min(len(values), 2 * BATCH + 2)):
        yield (place := int(values.argmin()))
        values[place] = np.inf
    yield from np.argsort(values)[: len(values) - few].tolist()
