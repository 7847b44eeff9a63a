"""Whether rows can be paired one to one with equal rows, when floats need only be close."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal

from aupair_domains.sql.engines.base import Row
from aupair_domains.sql.values import equal, reach


def contained(rows: Sequence[Row], pool: Sequence[Row], bucket: Callable[[Row], Row]) -> bool:
    """Tell whether each row has an equal row of its own in the pool. `bucket` is from `values.bucketing`."""
    if Counter(rows) <= Counter(pool):
        return True
    buckets: defaultdict[Row, tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for side, members in enumerate((rows, pool)):
        for row in members:
            buckets[bucket(row)][side].append(row)
    return all(len(ours) <= len(theirs) and _can_pair(ours, theirs) for ours, theirs in buckets.values())


def _can_pair(rows: list[Row], pool: list[Row]) -> bool:
    # Within a bucket, rows differ only in numbers, so they can be sorted.
    rows, pool = sorted(rows), sorted(pool)
    if all(map(equal, rows, pool)):
        return True
    numeric = [place for place, value in enumerate(rows[0]) if type(value) in (int, float, Decimal)]
    if len(rows) == len(pool):
        for place in numeric:  # A quick way out of most mismatches.
            ours, theirs = (sorted(row[place] for row in side) for side in (rows, pool))
            if not all(low <= b <= high for (low, high), b in zip(map(reach, ours), theirs, strict=True)):
                return False
    # Closeness is not transitive, so a first choice of partner may have to be undone: this is bipartite matching.
    distinct = Counter(pool)
    order = list(distinct)
    keys = []
    if numeric:
        widest = max(numeric, key=lambda place: len({row[place] for row in order}))
        order.sort(key=lambda row: row[widest])
        keys = [row[widest] for row in order]

    def near(row: Row) -> list[Row]:
        if not numeric:
            return order
        low, high = reach(row[widest])
        return order[bisect_left(keys, low) : bisect_right(keys, high)]

    taken: defaultdict[Row, list[Row]] = defaultdict(list)
    return all(_seat(row, near, distinct, taken) for row in rows)


def _seat(row: Row, near: Callable[[Row], list[Row]], free: Counter[Row], taken: dict[Row, list[Row]]) -> bool:
    """Find a partner for a row, moving earlier rows to other partners along the shortest chain."""
    came_from: dict[Row, tuple[Row, Row | None]] = {}
    queue: list[tuple[Row, Row | None]] = [(row, None)]
    for mover, old in queue:
        # Free partners come first, so the full ones are compared only when there is none.
        for partner in sorted(near(mover), key=lambda partner: not free[partner]):
            if partner in came_from or not equal(mover, partner):
                continue
            came_from[partner] = (mover, old)
            if not free[partner]:
                queue += [(other, partner) for other in dict.fromkeys(taken[partner])]
                continue
            free[partner] -= 1
            step: Row | None = partner
            while step is not None:
                moved, left = came_from[step]
                taken[step].append(moved)
                if left is not None:
                    taken[left].remove(moved)
                step = left
            return True
    return False
