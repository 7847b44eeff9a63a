"""Whether rows can be paired one to one with equal rows, when floats need only be close."""

from __future__ import annotations

from bisect import bisect, bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from aupair_domains.sql.engines.base import Row
from aupair_domains.sql.values import NUMBERS, equal, reach

_COMPARISONS = 2_000_000


def contained(rows: Sequence[Row], pool: Sequence[Row], bucket: Callable[[Row], Row]) -> bool:
    """Tell whether each row has an equal row of its own in the pool. `bucket` is from `values.bucketing`."""
    if rows == pool or _within(rows, pool):
        return True
    sides = [list(map(bucket, side)) for side in (rows, pool)]
    if not _within(*sides):
        return False
    buckets: defaultdict[Row, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for side, members in enumerate((rows, pool)):
        for key, row in zip(sides[side], members, strict=True):
            buckets[key][side].append(row)
    return all(_can_pair(ours, theirs) for ours, theirs in buckets.values())


def _within(rows: Sequence[Row], pool: Sequence[Row]) -> bool:
    have = Counter(pool)
    return all(have.get(row, 0) >= count for row, count in Counter(rows).items())


def _can_pair(rows: list[Row], pool: list[Row]) -> bool:
    # Within a bucket, rows differ only in numbers, so they can be sorted.
    rows, pool = sorted(rows), sorted(pool)
    if all(map(equal, rows, pool)):
        return True
    return _Matching(rows, pool).is_complete()


class _Matching:
    """Bipartite matching. Closeness is not transitive, so a first choice of partner may have to be undone."""

    def __init__(self, rows: list[Row], pool: list[Row]) -> None:
        self._free = Counter(pool)
        self._taken: defaultdict[Row, list[Row]] = defaultdict(list)
        self._budget = _COMPARISONS + 20 * len(pool)
        # Partners are looked up by the column whose numbers are spread the widest.
        numeric = [place for place, value in enumerate(rows[0]) if type(value) in NUMBERS]
        self._place = max(numeric, key=lambda place: _spread([row[place] for row in pool]), default=None)
        self._rows, self._pool = (sorted(side, key=self._key) for side in (rows, pool))
        self._partners = list(dict.fromkeys(self._pool))

    def _key(self, row: Row) -> Any:
        return 0 if self._place is None else row[self._place]

    def is_complete(self) -> bool:
        """Tell whether every row gets a partner, within a fixed amount of work."""
        waiting = []
        for row, neighbour in zip(self._rows, self._pool, strict=False):
            partner = row if self._free[row] else neighbour
            if self._free[partner] and equal(row, partner):
                self._free[partner] -= 1
                self._taken[partner].append(row)
            else:
                waiting.append(row)
        return all(map(self._seat, waiting))

    def _seat(self, row: Row) -> bool:
        """Find a partner for a row, moving other rows to new partners along the shortest chain."""
        came_from: dict[Row, tuple[Row, Row | None]] = {}
        queue: list[tuple[Row, Row | None]] = [(row, None)]
        for mover, old in queue:
            low, high = reach(self._key(mover))
            start, end = bisect_left(self._partners, low, key=self._key), bisect(self._partners, high, key=self._key)
            self._budget -= end - start
            if self._budget < 0:
                break
            for partner in self._partners[start:end]:
                if partner in came_from or not equal(mover, partner):
                    continue
                came_from[partner] = (mover, old)
                if self._free[partner]:
                    self._shift(partner, came_from)
                    return True
                queue += [(other, partner) for other in dict.fromkeys(self._taken[partner])]
        return False

    def _shift(self, last: Row, came_from: dict[Row, tuple[Row, Row | None]]) -> None:
        self._free[last] -= 1
        partner: Row | None = last
        while partner is not None:
            moved, left = came_from[partner]
            self._taken[partner].append(moved)
            if left is not None:
                self._taken[left].remove(moved)
            partner = left


def _spread(numbers: list[Any]) -> float:
    low, high = float(min(numbers)), float(max(numbers))
    return (high - low) / (max(abs(low), abs(high)) or 1)
