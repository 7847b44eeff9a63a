"""The map of moves against problems."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aupair_dspy.moves import shorten
from aupair_dspy.recipe import SELECTION
from aupair_dspy.report.folder import Run

MOST_COLUMNS, MOST_CHOSEN, MOST_OTHERS = 240, 32, 12


class Row(NamedTuple):
    """A move as it is drawn.

    Attributes:
        place: Its attempt's number, if it was chosen.
        spans: Each run of like cells, as its kind, first column and length. Unmeasured cells have none.
    """

    title: str
    place: int | None
    right: int
    measured: int
    spans: list[tuple[str, int, int]]


@dataclass(frozen=True)
class Grid:
    """Measured scores.

    Attributes:
        moves: The rows' titles. The first `chosen` are the portfolio's, in order.
        problems: The columns' titles.
        scores: For each row, its scores by column.
        first_place: The number of the attempt that the first row stands for.
    """

    moves: Sequence[str]
    problems: Sequence[str]
    scores: Sequence[Mapping[int, float]]
    chosen: int = 0
    first_place: int = 1

    @classmethod
    def of(cls, run: Run) -> Grid:
        """Return the cells that the portfolio was chosen on, or else those that selection has measured so far."""
        if (matrix := run.matrix) is None:
            return cls._so_far(run)
        scores: list[dict[int, float]] = [{} for _ in matrix["moves"]]
        for row, column, score in matrix["cells"]:
            scores[row][column] = score
        moves, problems = ([entry["title"] for entry in matrix[side]] for side in ("moves", "problems"))
        return cls(moves, problems, scores, matrix["chosen"], 1 + run.unmeasured_opening)

    @classmethod
    def _so_far(cls, run: Run) -> Grid:
        rows: dict[tuple[str, int], dict[int, float]] = {}
        columns: dict[str, int] = {}
        for made in run.ledger.attempts.values():
            if made.phase == SELECTION and (judged := run.ledger.judged(made)):
                column = columns.setdefault(made.problem, len(columns))
                rows.setdefault((made.move, made.take), {})[column] = judged.score
        problems = [shorten(run.ledger.texts.get(problem, problem)) for problem in columns]
        return cls([run.title(move) for move, _ in rows], problems, list(rows.values()))

    def alone(self, row: int) -> tuple[Counter[str], Counter[str]]:
        """Return the problems that no other chosen row got right: those that all were tried on, and the rest."""
        rivals = [scores for other, scores in enumerate(self.scores[: self.chosen]) if other != row]
        tried, untried = Counter[str](), Counter[str]()
        for column, score in self.scores[row].items():
            if score == 1 and all(rival.get(column) != 1 for rival in rivals):
                (tried if all(column in rival for rival in rivals) else untried)[self.problems[column]] += 1
        return tried, untried

    def drawn(self) -> tuple[list[Row], list[str]]:
        """Return the rows and the columns' titles to draw.

        Columns are ordered by the first row that gets them right, so moves that complement each other form a
        staircase. Too many are thinned evenly.
        """
        others = sorted(range(self.chosen, len(self.moves)), key=lambda row: -len(self.scores[row]))
        rows = [*range(min(self.chosen, MOST_CHOSEN)), *(row for row in others[:MOST_OTHERS] if self.scores[row])]

        def rank(column: int) -> tuple[int, list[float]]:
            scores = [self.scores[row].get(column, -1.0) for row in rows]
            return [*scores, 1].index(1), [-score for score in scores]

        order = sorted(range(len(self.problems)), key=rank)
        count = min(len(order), MOST_COLUMNS)
        columns = [order[place * len(order) // count] for place in range(count)]
        return [self._row(row, columns) for row in rows], [self.problems[column] for column in columns]

    def _row(self, row: int, columns: Sequence[int]) -> Row:
        scores, spans, start = self.scores[row], [], 0
        for kind, cells in itertools.groupby(self._kind(row, column) for column in columns):
            length = len(list(cells))
            if kind:
                spans.append((kind, start, length))
            start += length
        place = row + self.first_place if row < self.chosen else None
        return Row(self.moves[row], place, sum(score == 1 for score in scores.values()), len(scores), spans)

    def _kind(self, row: int, column: int) -> str | None:
        score = self.scores[row].get(column)
        if score is None:
            return None
        if score < 1:
            return "part" if score > 0 else "zero"
        return "first" if row < self.chosen and all(s.get(column) != 1 for s in self.scores[:row]) else "right"
