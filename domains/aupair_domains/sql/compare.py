"""Whether a result is the expected one under some order of its columns, and how near it comes if not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter

from aupair_domains.sql.engines.base import Result, Row
from aupair_domains.sql.rows import contained
from aupair_domains.sql.values import bucketing, plain_rows

MAX_CREDIT = 0.3
_SEARCH_CELLS = 3_000_000
_CREDIT_ROWS = 2000


@dataclass(frozen=True)
class Group:
    """A stretch of `count` rows in any order. The pool holds more than that where a LIMIT cuts through a tie."""

    pool: Sequence[Row]
    count: int


Colours = list[int]
Part = tuple[Sequence[Row], Sequence[Row]]  # A group's pool, and the rows of the answer that must come from it.


def fits(groups: Sequence[Group], rows: Sequence[Row]) -> bool:
    """Tell whether, under one order of the columns, the rows fill each group in turn. All are plain and as wide."""
    if sum(group.count for group in groups) != len(rows):
        return False
    if not rows:
        return True
    parts, start = [], 0
    for group in groups:
        parts.append((group.pool, rows[start : start + group.count]))
        start += group.count
    # Most right answers have the very same values, which tell at once where each column belongs.
    ours, theirs = (_contents(side) for side in ([row for group in groups for row in group.pool], rows))
    if sorted(ours) == sorted(theirs) and _accepts(parts, _order(ours, theirs), tuple):
        return True
    return _Search(parts, rows).run()


def _contents(rows: Sequence[Row]) -> Colours:
    return [sum(map(hash, column)) for column in zip(*rows, strict=True)]


def _accepts(parts: Sequence[Part], order: Sequence[int], bucket: Callable[[Row], Row]) -> bool:
    """Tell whether the answer is right with its columns in this order."""
    arrange = itemgetter(*order) if len(order) > 1 else tuple
    return all(contained(list(map(arrange, rows)), pool, bucket) for pool, rows in parts)


class _Search:
    """Looks for an order of columns by colour refinement, as tests of graph isomorphism do.

    A column's colour sums up its values and the rows that they lie in, so only columns of one colour can correspond.
    Where several share a colour, one pair is singled out and the colours are refined again.
    """

    def __init__(self, parts: Sequence[Part], rows: Sequence[Row]) -> None:
        self._parts = parts
        self._bucket = bucketing(chain(rows, *(pool for pool, _ in parts)))
        whole = [part for part in parts if len(part[0]) == len(part[1])]
        self._cut = [part for part in parts if len(part[0]) != len(part[1])]
        self._sides = [
            [(place, self._bucket(row)) for place, part in enumerate(whole) for row in part[side]] for side in (0, 1)
        ]
        self._columns = list(zip(*rows, strict=True))
        self._cells = len(self._columns) * sum(len(pool) + len(answer) for pool, answer in parts)
        self._budget = max(_SEARCH_CELLS, 8 * len(self._columns) * self._cells)

    def run(self) -> bool:
        """Try the orders that the colours leave open, within a fixed amount of work."""
        first, second = (_contents([row for _, row in side]) or [0] * len(self._columns) for side in self._sides)
        stack = [iter([(first, second)])]
        while stack and self._budget > 0:
            if (colouring := next(stack[-1], None)) is None:
                stack.pop()
            elif (refined := self._refine(*colouring)) is not None:
                ours, theirs = refined
                if _accepts(self._parts, _order(ours, theirs), self._bucket):
                    return True
                stack.append(self._choices(ours, theirs))
        return False

    def _refine(self, ours: Colours, theirs: Colours) -> tuple[Colours, Colours] | None:
        distinct = 0
        while Counter(ours) == Counter(theirs) and distinct < len(set(ours)) < len(ours):
            distinct = len(set(ours))
            ours, theirs = _recolour(self._sides[0], ours), _recolour(self._sides[1], theirs)
            self._budget -= self._cells
        self._budget -= self._cells
        if Counter(ours) != Counter(theirs):
            return None
        # Rows from a tie that is cut need only be some of the pool, which colours cannot express.
        sizes = Counter(ours)
        settled = [(ours.index(colour), theirs.index(colour)) for colour in sizes if sizes[colour] == 1]
        for pool, rows in self._cut:
            have = Counter(self._bucket(tuple(row[place] for place, _ in settled)) for row in pool)
            if not Counter(self._bucket(tuple(row[place] for _, place in settled)) for row in rows) <= have:
                return None
        return ours, theirs

    def _choices(self, ours: Colours, theirs: Colours) -> Iterator[tuple[Colours, Colours]]:
        shared = [(size, colour) for colour, size in Counter(ours).items() if size > 1]
        if not shared:
            return
        colour = min(shared, key=lambda each: each[0])[1]
        place, mark = ours.index(colour), hash((colour, len(set(ours))))
        expected = [([(row[place],) for row in pool], rows) for pool, rows in self._parts]
        # Identical columns are interchangeable, so one of them stands for all.
        for other in {self._columns[other]: other for other, each in enumerate(theirs) if each == colour}.values():
            self._budget -= self._cells // len(ours)
            if all(contained([(row[other],) for row in rows], pool, self._bucket) for pool, rows in expected):
                yield [*ours[:place], mark, *ours[place + 1 :]], [*theirs[:other], mark, *theirs[other + 1 :]]


def _recolour(rows: list[tuple[int, Row]], colours: Colours) -> Colours:
    """Return finer colours. A sum of hashes stands for a multiset; a collision only makes the search longer."""
    totals = [0] * len(colours)
    for group, row in rows:
        cells = list(map(_scramble, zip(colours, row, strict=True)))
        whole = hash((group, sum(cells)))
        totals = [total + _scramble((whole, cell)) for total, cell in zip(totals, cells, strict=True)]
    return list(map(hash, zip(colours, totals, strict=True)))


def _scramble(pair: object) -> int:
    # Hashes of tuples of small numbers are nearly linear, so their plain sums collide.
    value = hash(pair)
    return value * value >> 32


def _order(ours: Colours, theirs: Colours) -> list[int]:
    """Return an order of the answer's columns that respects the colours."""
    places: dict[int, list[int]] = {}
    for place in reversed(range(len(theirs))):
        places.setdefault(theirs[place], []).append(place)
    return [places[colour].pop() for colour in ours]


def credit(expected: Result, answer: Result) -> float:
    """Return up to `MAX_CREDIT` for a wrong result: mostly for the values it shares, and a little for its width."""
    if not expected.rows or not answer.rows:
        return 0.0
    ours, theirs = (Counter(chain(*plain_rows(result.rows[:_CREDIT_ROWS]))) for result in (expected, answer))
    shared = sum(min(ours[value], theirs[value]) for value in ours.keys() & theirs.keys())
    overlap = 2 * shared / (ours.total() + theirs.total())
    return round(MAX_CREDIT * (0.85 * overlap + 0.15 * (expected.width == answer.width)), 4)
