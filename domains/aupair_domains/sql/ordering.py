"""Finds which rows of a reference are tied under its outermost ORDER BY.

The engine itself is asked. The query is run with every output column added to its sort key, once ascending and once
descending. That reverses each tie and moves nothing else, so a tie ends wherever both runs have given the same rows so
far. It needs no sort key to be understood, and holds for aliases, collations, DISTINCT and UNION alike.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from aupair_domains.sql.compare import Group, fits
from aupair_domains.sql.engines.base import Engine, QueryError, Result, Row
from aupair_domains.sql.replies import masked
from aupair_domains.sql.values import plain_rows

logger = logging.getLogger(__name__)

_WORD = re.compile(
    r"[()]|(?<![\w.$])(?:order\s+by|select|values|from|union|intersect|except|limit|offset|fetch)\b", re.I
)


@dataclass(frozen=True)
class Sorted:
    """A query cut where its outermost ORDER BY ends: `head`, then any LIMIT or OFFSET, then closing brackets."""

    head: str
    cut: str
    closing: str


@dataclass(frozen=True)
class Ties:
    """The groups that a right answer fills in turn, and their size for the cache."""

    groups: Sequence[Group]
    size: int


def outer_order(sql: str, dialect: str) -> Sorted | None:
    """Return the query cut at the end of its outermost ORDER BY, or `None` if it has none."""
    if "order" not in sql.lower():
        return None
    code = masked(sql)
    start, end = 0, len(code.rstrip())
    while True:
        words, inner = _top_level(code, start, end)
        names = [word[0][:5].lower() for word in words]
        if "order" in names:
            break
        if inner is None or words:
            return None
        start, end = inner  # The whole query is in brackets.
    # In SQLite OFFSET follows LIMIT, and is otherwise a name.
    cuts = ("limit",) if dialect == "sqlite" else ("limit", "offse", "fetch")
    after = names.index("order")
    stop = next((word.start() for word, name in zip(words[after:], names[after:], strict=True) if name in cuts), end)
    return Sorted(sql[:stop], sql[stop:end], ")" * code[end:].count(")"))


def _top_level(code: str, start: int, end: int) -> tuple[list[re.Match[str]], tuple[int, int] | None]:
    """Return the clause words outside brackets, and the inside of the last pair of brackets."""
    words, inner, depth, opened = [], None, 0, start
    for found in _WORD.finditer(code, start, end):
        if found[0] == "(":
            opened = opened if depth else found.end()
            depth += 1
        elif found[0] == ")":
            depth -= 1
            inner = inner if depth else (opened, found.start())
        elif not depth:
            words.append(found)
    return words, inner


def find_ties(engine: Engine, query: Sorted, reference: Result) -> Ties:
    """Return the reference's ties. Where they cannot be found, every row must keep its place."""
    rows = plain_rows(reference.rows)
    try:
        groups = _groups(engine, query, reference.width, rows)
    except QueryError as error:
        logger.info("Ties in a reference could not be found, so its order counts in full: %s", error)
        groups = []
    if not fits(groups, rows):  # As with DISTINCT ON or a random order, where the added keys change the rows.
        groups = [Group([row], 1) for row in rows]
    return Ties(groups, reference.size * sum(len(group.pool) for group in groups) // max(1, len(rows)))


def _groups(engine: Engine, query: Sorted, width: int, rows: Sequence[Row]) -> list[Group]:
    columns = list(range(1, width + 1))
    if engine.dialect == "postgres":  # Types such as json have no order.
        columns = [column for column in columns if _is_sortable(engine, query, column)]
    first = _offset(engine, query.cut)
    last = first + len(rows)
    limit = last + 64 if query.cut else None
    groups: list[Group] = []
    while True:
        try:
            up, down = (_run(engine, query, columns, way, limit) for way in ("ASC NULLS FIRST", "DESC NULLS LAST"))
        except QueryError:
            if limit in (None, last + 64):
                raise
            # The tie at the cut is too large to fetch, so only the reference's own rows from it count.
            rest = rows[sum(group.count for group in groups) :]
            return [*groups, Group(rest, len(rest))]
        ends = _ends(up, down)
        if len(up) == limit and ends and ends[-1] == limit:
            ends.pop()  # The tie may go on past what was fetched.
        spans = [(start, end) for start, end in zip([0, *ends], ends, strict=False) if start < last and end > first]
        groups = [Group(up[start:end], min(end, last) - max(start, first)) for start, end in spans]
        is_whole = limit is None or len(up) < limit
        if is_whole and len(ends) == 1:
            # All rows tie, so any row would pass. The LIMIT counts as one with no ORDER BY.
            return [Group(rows, len(rows))]
        if limit is None or is_whole or (ends and ends[-1] >= last):
            return groups
        limit *= 16


def _run(engine: Engine, query: Sorted, columns: list[int], way: str, limit: int | None) -> Sequence[Row]:
    collation = " COLLATE BINARY" if engine.dialect == "sqlite" else ""
    keys = "".join(f", {column}{collation} {way}" for column in columns)
    cut = "" if limit is None else f" LIMIT {limit}"
    return plain_rows(engine.run(f"{query.head}\n{keys}{cut}{query.closing}").rows)


def _is_sortable(engine: Engine, query: Sorted, column: int) -> bool:
    try:
        _run(engine, query, [column], "ASC", 0)
    except QueryError:
        return False
    return True


def _ends(up: Sequence[Row], down: Sequence[Row]) -> list[int]:
    """Return each length at which both runs have given the same rows."""
    ends = []
    balance: Counter[Row] = Counter()
    for length, pair in enumerate(zip(up, down, strict=False), 1):
        for row, change in zip(pair, (1, -1), strict=True):
            balance[row] += change
            if not balance[row]:
                del balance[row]
        if not balance:
            ends.append(length)
    return ends


def _offset(engine: Engine, cut: str) -> int:
    if not re.search("offset|,", cut, re.I):
        return 0
    import sqlglot

    try:
        offset = sqlglot.parse_one(f"SELECT 1 {cut}", read=engine.dialect).args.get("offset")
    except sqlglot.errors.SqlglotError as error:
        raise QueryError(str(error)) from None
    if offset is None:
        return 0
    return max(0, int(engine.run(f"SELECT {offset.expression.sql(engine.dialect)}").rows[0][0] or 0))
