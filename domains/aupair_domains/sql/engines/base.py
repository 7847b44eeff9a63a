"""What every engine offers: a query's rows, the tables, and a way to tell that the data has changed."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from aupair_dspy import AuPairError, SetupError

Row = tuple[Any, ...]
Stamp = tuple[int, int, int]
"""A file's identity, size and time of last change."""


class QueryError(AuPairError):
    """A query failed, was refused or went over a limit. The message holds no row values, so a model may see it."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How much one query may take. A query that takes more fails.

    Attributes:
        rows: Rows in the result.
        bytes: Size of the result: the length of each text or blob, and 8 for each value.
        memory: Bytes of working memory for SQLite and DuckDB. A PostgreSQL server has settings of its own.
    """

    rows: int = 1_000_000
    bytes: int = 128 * 2**20
    memory: int = 2 * 2**30

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int) or value < 1:
                raise SetupError(f"The limit on {name} must be a whole number above 0, not {value!r}.")


@dataclass(frozen=True)
class Result:
    """The rows of a query, with their number of columns and their size as `Limits.bytes` counts it."""

    width: int
    rows: Sequence[Row]
    size: int = 0


@dataclass(frozen=True)
class Column:
    """A column of a table or view."""

    name: str
    type: str
    comment: str = ""


@dataclass(frozen=True)
class ForeignKey:
    """Columns that refer to another table, which is named by its `Table.path`."""

    columns: tuple[str, ...]
    table: tuple[str, ...]
    targets: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    """A table or view. Its `path` is its name, after that of its schema where a query needs both."""

    path: tuple[str, ...]
    columns: tuple[Column, ...]
    primary_key: tuple[str, ...] = ()
    foreign_keys: tuple[ForeignKey, ...] = ()
    comment: str = ""
    is_view: bool = False


class Engine(Protocol):
    """One database. Every method is safe in threads, and raises `OutageError` if the database cannot be reached.

    Attributes:
        title: The name that people and models know the engine by.
        dialect: Its name in sqlglot.
    """

    title: str
    dialect: str

    def run(self, sql: str) -> Result:
        """Run one untrusted statement, which can change nothing and read only the database, or raise `QueryError`."""

    def tables(self) -> list[Table]:
        """Return the tables and views that a query can read."""

    def version(self, file: Stamp) -> Hashable:
        """Return a value that changes whenever the data or the schema does, given a fresh stamp of the file, if any."""


def tables_from(rows: Iterable[Row]) -> list[Table]:
    """Build tables from catalog rows of path, comment, whether a view, columns, primary key and foreign keys."""
    return [
        Table(
            tuple(path),
            tuple(Column(name, kind, note or "") for name, kind, note in columns or ()),
            tuple(primary or ()),
            tuple(ForeignKey(*map(tuple, key)) for key in sorted(foreign or ())),
            comment or "",
            is_view,
        )
        for path, comment, is_view, columns, primary, foreign in rows
    ]
