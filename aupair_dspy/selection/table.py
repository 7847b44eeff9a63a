"""What has been measured: a sparse table of moves against problems."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aupair_dspy.domain import Verdict, winner

RESAMPLE = 0
"""The number of the move that shows no example. Every table has it."""


class Cell(NamedTuple):
    """One attempt. It keeps both verdicts, because an attempt can do harm: a false accept, a flipped vote."""

    verdict: Verdict
    score: float


class Arm(NamedTuple):
    """A row of the table: one draw of a move. A move that is picked again is picked with its next take."""

    move: int
    take: int = 0


@dataclass(frozen=True)
class Option:
    """A move, as far as selection knows it.

    Attributes:
        kind: Moves of one kind are expected to do about equally well.
        source: Equal for moves that show the same example, which are expected to help on the same problems.
        repairs: Whether it works on the first attempt, so cannot be the first itself.
        examples: How many examples it shows, each of which is paid for on every call.
        individuality: How much it may differ from others of its kind, where a move with one fixed example has 1.
    """

    kind: str
    source: str
    repairs: bool = False
    examples: int = 0
    individuality: float = 0.1


class Table:
    """The cells measured so far.

    Args:
        given: For each problem, the guess that came with it, if any.

    Attributes:
        columns: For each problem, its cells by arm.
        first: The first attempt that the repairs in the table worked on.
        dropped: Moves that may not be picked.
    """

    def __init__(self, given: Sequence[Cell | None]) -> None:
        self.given = list(given)
        self.options = [Option("resample", "resample")]
        self.columns: list[dict[Arm, Cell]] = [{} for _ in given]
        self.first = Arm(RESAMPLE)
        self.dropped: set[int] = set()

    def open_with(self, first: Arm) -> None:
        """Make `first` the attempt that repairs work on, and forget those that worked on another."""
        if first != self.first:
            self.first = first
            self.columns = [
                {arm: cell for arm, cell in column.items() if given or not self.options[arm.move].repairs}
                for given, column in zip(self.given, self.columns, strict=True)
            ]

    def attempts(self, problem: int, arms: Sequence[Arm]) -> list[Cell]:
        """Return the attempts that a portfolio of `arms` makes on a problem, as far as they were measured."""
        cells = [self.given[problem], *map(self.columns[problem].get, arms)]
        return [cell for cell in cells if cell is not None]

    def candidates(self, picked: Sequence[Arm], *, repairs: bool) -> list[Arm]:
        """Return the next arm of each move that may follow `picked`, resampling first."""
        takes = Counter(arm.move for arm in picked)
        takes[RESAMPLE] += bool(picked) and picked[0].move != RESAMPLE
        return [
            Arm(move, takes[move])
            for move, option in enumerate(self.options)
            if move not in self.dropped and (repairs or not option.repairs)
        ]


def delivered(cells: Sequence[Cell]) -> float:
    """Return the score of the attempt that the winner rule picks."""
    return cells[winner([cell.verdict for cell in cells])].score if cells else 0.0
