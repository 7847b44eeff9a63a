"""SQLite. A query first gets a moment in this process, which is enough for most, and moves to a worker if not."""

from __future__ import annotations

import logging
import sqlite3
import time
from collections.abc import Callable, Hashable
from contextlib import closing
from functools import lru_cache
from itertools import chain, groupby, pairwise
from operator import length_hint
from pathlib import Path
from typing import TypeVar

from aupair_domains.sql.engines import worker
from aupair_domains.sql.engines.base import Column, ForeignKey, Limits, Result, Row, Stamp, Table
from aupair_domains.sql.engines.files import error_for, file_version, run_apart, stamp
from aupair_domains.sql.engines.pool import Pool

logger = logging.getLogger(__name__)

T = TypeVar("T")

# SQLite cannot be interrupted inside a function, so values are kept short enough here for every function to be quick.
_QUICK_SECONDS = 0.1
_QUICK_VALUE_BYTES = 4096
_VALUES_A_FETCH = 2048  # A row has at most 2,000.
_LOCK_SECONDS = 5.0

_TABLES = r"""
SELECT name, type = 'view', sql FROM sqlite_master AS t
WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\'
AND NOT (sql LIKE 'CREATE TABLE ''%' AND EXISTS (  -- The storage of a full-text index
    SELECT 1 FROM sqlite_master AS v WHERE v.sql LIKE 'CREATE VIRTUAL%' AND instr(t.name, v.name || '_') = 1))
ORDER BY name
"""


class Connection:
    """A connection in this process, for quick queries."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self.raw = worker.open_sqlite(self._path, _LOCK_SECONDS)
        self.raw.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _QUICK_VALUE_BYTES)
        self.raw.set_authorizer(_authorize_quick)
        self.raw.text_factory = str  # Text that is not UTF-8 is then an error, and so left to the worker.
        self._seen: int | None = None

    def run(self, sql: str, seconds: float, limits: Limits) -> Result | None:
        """Run one untrusted statement, or return `None` if the tighter limits here may be why it failed."""
        deadline = time.monotonic() + seconds
        self.raw.set_progress_handler(lambda: time.monotonic() > deadline, 2000)
        cursor = self.raw.cursor()
        try:
            return _fetch(cursor.execute(sql), limits)
        except (sqlite3.Error, UnicodeError) as error:
            if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_ERROR and "authorized" not in str(error):
                self.raw.set_progress_handler(None, 0)
                raise worker.sqlite_failure(self.raw, self._path, sql, error) from None
            return None
        finally:
            cursor.close()
            self.raw.set_progress_handler(None, 0)

    def saw_a_commit(self) -> bool:
        """Tell whether the data may have changed since this was last asked."""
        before = self._seen
        try:
            self._seen = self.raw.execute("PRAGMA data_version").fetchone()[0]
        except sqlite3.Error:
            return True
        return bool(self._seen != before)

    def alive(self) -> bool:
        """A connection to a file is never lost."""
        return True

    def close(self) -> None:
        """Close the file."""
        self.raw.close()


def _fetch(cursor: sqlite3.Cursor, limits: Limits) -> Result:
    """Do as `worker.collect`, many rows at a time, as values here are short and flat."""
    width, rows, size = len(cursor.description or ()), list[Row](), 0
    while batch := cursor.fetchmany(max(1, _VALUES_A_FETCH // max(1, width))):
        rows += batch
        size += 8 * width * len(batch) + sum(map(length_hint, chain.from_iterable(batch)))
        worker.require_within(len(rows), size, limits.rows, limits.bytes)
    return Result(width, rows, size)


# A query asks for leave for each column that it reads, so the answers are kept.
@lru_cache(maxsize=4096)
def _authorize_quick(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    # Where other functions report a value that is too long, these return NULL.
    if action == sqlite3.SQLITE_FUNCTION and second in ("printf", "format"):
        return sqlite3.SQLITE_DENY
    return worker.authorize(action, first, second)


class SQLite:
    """An SQLite file."""

    title = "SQLite"
    dialect = "sqlite"

    def __init__(self, path: Path, seconds: float, limits: Limits, pool: Pool[Connection]) -> None:
        self._path, self._seconds, self._limits, self._pool = path, seconds, limits, pool
        self._log, self._file = f"{path}-wal", stamp(path)
        self._last_commit = object()

    def run(self, sql: str) -> Result:
        """Run one untrusted statement."""
        result = self._connected(Connection.run, sql, min(_QUICK_SECONDS, self._seconds), self._limits)
        return result or run_apart(self.dialect, self._path, sql, self._seconds, self._limits)

    def version(self, file: Stamp) -> Hashable:
        """Return a value that changes with the data."""
        self._file = file
        main, log = file_version(file, self._log)
        if log is None:
            return main
        # A commit becomes visible some time after the log was last written, so only SQLite can tell.
        if self._connected(Connection.saw_a_commit):
            self._last_commit = object()
        return main, log, self._last_commit

    def tables(self) -> list[Table]:
        """Return the tables and views, with the comments in their CREATE statements."""
        try:
            with closing(worker.open_sqlite(str(self._path), _LOCK_SECONDS)) as connection:
                connection.text_factory = lambda raw: raw.decode(errors="replace")
                found = [_table(connection, *row) for row in connection.execute(_TABLES).fetchall()]
        except worker.Failure as failure:
            raise error_for(failure) from None
        return [table for table in found if table]

    def _connected(self, work: Callable[..., T], *arguments: object) -> T:
        # SQLite does not always notice that another file was copied over its own, so a changed file is opened anew.
        key = (self._path, self._file)
        try:
            connection = self._pool.take(key, lambda: Connection(self._path))
            try:
                return work(connection, *arguments)
            finally:
                self._pool.give_back(key, connection)
        except worker.Failure as failure:
            raise error_for(failure) from None


def _table(connection: sqlite3.Connection, name: str, is_view: int, definition: str) -> Table | None:
    try:
        columns = connection.execute("SELECT name, type, pk FROM pragma_table_xinfo(?) WHERE hidden <> 1", [name])
        described = columns.fetchall()
        links = connection.execute("SELECT * FROM pragma_foreign_key_list(?) ORDER BY id DESC, seq", [name]).fetchall()
    except sqlite3.Error as error:
        if trouble := worker.sqlite_trouble(error, name):
            raise trouble from None
        logger.warning("%s is left out of the schema, as it cannot be read: %s", name, error)
        return None
    foreign_keys = []
    for _, group in groupby(links, key=lambda link: link[0]):
        _, _, parents, sources, targets, *_ = zip(*group, strict=True)
        foreign_keys.append(ForeignKey(sources, parents[:1], tuple(filter(None, targets))))
    comments = {} if is_view else _comments(definition)
    return Table(
        (name,),
        tuple(Column(column, kind, comments.get(column, "")) for column, kind, _ in described),
        tuple(column for column, _, place in sorted(described, key=lambda column: column[2]) if place),
        tuple(foreign_keys),
        comments.get(None, ""),
        bool(is_view),
    )


def _comments(definition: str) -> dict[str | None, str]:
    """Return the comments of a CREATE TABLE by column, with the table's own under `None`."""
    if "--" not in definition and "/*" not in definition:
        return {}
    import sqlglot
    from sqlglot import TokenType

    try:
        tokens = sqlglot.tokenize(definition, read="sqlite")
    except sqlglot.errors.TokenError:
        return {}
    comments: dict[str | None, str] = {}
    column, depth = None, 0
    for before, token in pairwise(tokens):
        if depth == 1 and before.token_type in (TokenType.L_PAREN, TokenType.COMMA):
            column = token.text
        depth += (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)
        comments[column] = " ".join([comments.get(column, ""), *token.comments]).strip()
    return comments
