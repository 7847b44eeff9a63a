"""Renders a database's tables for a prompt."""

from __future__ import annotations

import difflib
import logging
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache, cached_property

from aupair_domains.sql.engines.base import Column, Engine, QueryError, Table
from aupair_domains.sql.relevance import Index, words
from aupair_dspy import DataError, SetupError

logger = logging.getLogger(__name__)

# Tokenizers give about 3.5 bytes a token on schemas, so this errs on the safe side.
_BYTES_PER_TOKEN = 3
_SAMPLE_CHARACTERS = 60


class Schema:
    """The tables of one database that a prompt may show, within a budget of tokens."""

    def __init__(self, engine: Engine, tables: Sequence[Table], tokens: int, sample_rows: int) -> None:
        self._engine, self._budget, self._sample_rows = engine, tokens * _BYTES_PER_TOKEN, sample_rows
        self._tables = tables
        self._header = f"-- {engine.title} database"
        self._lines = [self._create(table, table.columns) for table in self._tables]
        self._samples: dict[int, str] = {}
        self.size = 4 * sum(map(len, self._lines))

    @cached_property
    def _index(self) -> Index:
        return Index(self._tables)

    def render(self, question: str, notes: Sequence[str]) -> str:
        """Return the tables as CREATE statements, then the notes. Only the most relevant are shown if not all fit."""
        everything = range(len(self._tables))
        room = max(self._budget - _length(self._text([], notes)), self._budget // 4)
        if sum(map(_length, self._lines)) <= room:
            lines = [self._lines[place] + self._sample(place) for place in everything]
            if sum(map(_length, lines)) <= room:
                return self._text(lines, notes)
        topic = " ".join([question, *notes])
        line = cache(lambda place: self._fitted(place, topic, room if len(everything) == 1 else room // 2))
        chosen = self._index.choose(topic, lambda place: _length(line(place)), room)
        return self._text(map(line, sorted(chosen)), notes)

    def render_for(self, queries: Sequence[str], notes: Sequence[str]) -> str:
        """Return the same text with only the tables that these queries use."""
        used = {name for query in queries for name in _tables_in(query, self._engine.dialect)}
        places = [place for place, table in enumerate(self._tables) if _names(table) & used]
        return self._text((self._fitted(place, " ".join(queries), self._budget // 2) for place in places), notes)

    def _text(self, lines: Iterable[str], notes: Sequence[str]) -> str:
        remarks = [f"-- Note: {line.strip()}" for note in notes for line in note.splitlines() if line.strip()]
        return "\n".join([self._header, *lines, *remarks])

    def _fitted(self, place: int, topic: str, room: int) -> str:
        """Return a table's text. One too wide for the room keeps its keys and its most relevant columns."""
        text = self._lines[place] + self._sample(place)
        if _length(text) <= room:
            return text
        table, asked = self._tables[place], words(topic)
        keys = {*table.primary_key, *(name for key in table.foreign_keys for name in key.columns)}
        ranked = sorted(
            table.columns, key=lambda each: (each.name not in keys, -len(asked & words(f"{each.name} {each.comment}")))
        )
        count = len(ranked)
        while True:
            kept = set(ranked[:count])
            text = self._create(table, [column for column in table.columns if column in kept])
            if _length(text) <= room or count <= 1:
                return text
            count = min(count - 1, max(1, count * room // _length(text)))

    def _create(self, table: Table, columns: Sequence[Column]) -> str:
        def names(each: Iterable[str], between: str = ", ") -> str:
            return between.join(_quoted(name, self._engine.dialect) for name in each)

        keys = [(table.primary_key, "", "PRIMARY KEY")] if table.primary_key else []
        for key in table.foreign_keys:
            target = f"REFERENCES {names(key.table, '.')}" + (f"({names(key.targets)})" if key.targets else "")
            keys.append((key.columns, "FOREIGN KEY", target))
        parts = []
        for column in columns:
            rules = [rule for members, _, rule in keys if members == (column.name,)]
            comment = f"/* {_one_line(column.comment).replace('*/', '* /')} */" if column.comment else ""
            parts.append(" ".join(filter(None, [names([column.name]), column.type, *rules, comment])))
        for members, kind, rule in keys:
            if len(members) > 1:
                parts.append(f"{kind} ({names(members)}) {rule}" if kind else f"{rule} ({names(members)})")
        hidden = len(table.columns) - len(columns)
        remark = "; ".join(filter(None, [_one_line(table.comment), f"{hidden} more columns" if hidden else ""]))
        text = f"CREATE {'VIEW' if table.is_view else 'TABLE'} {names(table.path, '.')} ({', '.join(parts)});"
        return f"{text} -- {remark}" if remark else text

    def _sample(self, place: int) -> str:
        if not self._sample_rows:
            return ""
        if place not in self._samples:
            table = self._tables[place]
            columns = ", ".join(_in_quotes(column.name) for column in table.columns)
            source = ".".join(map(_in_quotes, table.path))
            try:
                rows = self._engine.run(f"SELECT {columns} FROM {source} LIMIT {self._sample_rows}").rows
            except QueryError as error:
                logger.warning("No rows of %s are shown: %s", source, error)
                rows = []
            self._samples[place] = "".join(f"\n-- Row: {', '.join(map(_literal, row))}" for row in rows)
        return self._samples[place]


def narrow(tables: list[Table], only: Sequence[str] | None, *, strict: bool) -> list[Table]:
    """Return the tables named in `only`, in any case. Every name must exist if `strict`, and otherwise at least one."""
    if not tables:
        raise DataError("The database has no table that can be read. Check its path or URL, and the role's grants.")
    if only is None:
        return tables
    spellings = [_names(table) | {table.path[-1].lower()} for table in tables]
    wanted = {name.lower() for name in only}
    unknown = [name for name in only if not any(name.lower() in names for names in spellings)]
    if unknown and (strict or len(unknown) == len(only)):
        known = [".".join(table.path).lower() for table in tables]
        near = ", ".join(difflib.get_close_matches(unknown[0].lower(), known, n=5, cutoff=0))
        raise SetupError(f"tables= names {unknown[0]!r}, which the database lacks. The nearest are: {near}.")
    return [table for table, names in zip(tables, spellings, strict=True) if names & wanted]


def _names(table: Table) -> set[str]:
    """Return the names by which a query may mean this table, in lower case."""
    name = ".".join(table.path).lower()
    return {name} if len(table.path) > 1 else {name, f"main.{name}", f"public.{name}"}


def _tables_in(query: str, dialect: str) -> set[str]:
    import sqlglot
    from sqlglot import exp

    try:
        tree = sqlglot.Dialect.get_or_raise(dialect).parse(query) if re.match(r"\W*(select|with)", query, re.I) else []
    except (sqlglot.errors.SqlglotError, RecursionError):
        tree = []
    tables = [table for statement in tree if statement for table in statement.find_all(exp.Table)]
    if tree:
        return {f"{table.db}.{table.name}".lstrip(".").lower() for table in tables}
    # A broken query uses whatever it names.
    return {name.lower() for found in re.findall(r'"([^"]+)"|`([^`]+)`|\[([^]]+)\]|([\w.]+)', query) for name in found}


@cache
def _reserved() -> Collection[str]:
    from sqlglot.dialects import DuckDB

    in_sqlite = "add alter between commit delete drop escape exists index insert nothing set transaction update values"
    return {*DuckDB.generator_class.RESERVED_KEYWORDS, *in_sqlite.split()}


def _quoted(name: str, dialect: str) -> str:
    """Return a name as a query has to spell it."""
    is_plain = re.fullmatch(r"[a-z_][a-z0-9_]*", name if dialect == "postgres" else name.lower())
    return name if is_plain and name.lower() not in _reserved() else _in_quotes(name)


def _in_quotes(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(value: object) -> str:
    if value is None or isinstance(value, bytes):
        return "NULL" if value is None else "<bytes>"
    text = _one_line(str(value)).encode(errors="replace").decode()
    text = text if len(text) <= _SAMPLE_CHARACTERS else f"{text[:_SAMPLE_CHARACTERS]}..."
    return f"'{text}'" if isinstance(value, str) else text


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _length(line: str) -> int:
    return len(line.encode(errors="replace")) + 1
