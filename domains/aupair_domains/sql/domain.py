"""The text-to-SQL domain."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aupair_domains.sql.compare import Group, credit, fits
from aupair_domains.sql.database import Databases, Snapshot
from aupair_domains.sql.engines.base import Limits, QueryError, Result, Row
from aupair_domains.sql.ordering import find_ties, outer_order
from aupair_domains.sql.replies import extract_sql
from aupair_domains.sql.schema import Schema, narrow
from aupair_domains.sql.values import fingerprint, plain_rows
from aupair_dspy import DataError, Domain, SetupError, Verdict

if TYPE_CHECKING:
    import dspy

Location = str | os.PathLike[str]


class TextToSQL(Domain):
    """Questions answered by a query, which is judged by running it on SQLite, DuckDB or PostgreSQL.

    An example has the input `question`, optionally `database` and `evidence` (notes on this question), and the label
    `sql`. `prepare` adds the input `schema`.

    Args:
        database: The path or URL of the database for examples that name none.
        examples: The training set to use when `compile` is given none.
        timeout: Seconds for one query.
        tables: The only tables and views that the schema shows. It does not limit what a query may read.
        notes: Text that goes with every schema, such as what a term means.
        schema_tokens: About how long a schema may be. A longer one is cut to what is relevant to the question.
        sample_rows: How many rows of each table the schema shows. By default no row value reaches a prompt.
        limits: Caps on a query's rows, bytes and memory.
    """

    outputs = ("sql",)

    def __init__(
        self,
        database: Location | None = None,
        examples: Sequence[dspy.Example] | None = None,
        timeout: float = 30.0,
        *,
        tables: Iterable[str] | None = None,
        notes: str = "",
        schema_tokens: int = 4000,
        sample_rows: int = 0,
        limits: Limits = Limits(),  # noqa: B008 - frozen
    ) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout <= 86400:
            raise SetupError(f"timeout must be a number of seconds above 0 and up to a day, not {timeout!r}.")
        for name, value, least in (("schema_tokens", schema_tokens, 50), ("sample_rows", sample_rows, 0)):
            if not isinstance(value, int) or value < least:
                raise SetupError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        self.tables = None if tables is None else (tables,) if isinstance(tables, str) else tuple(tables)
        if self.tables == ():
            raise SetupError("tables= is empty. Name at least one table, or leave it out to show them all.")
        self.timeout, self.limits = timeout, limits
        self.notes, self.schema_tokens, self.sample_rows = notes, schema_tokens, sample_rows
        self._databases = Databases(timeout, limits)
        self.database = None if database is None else self._databases.hide(database)
        self.examples = examples and [self._without_password(example) for example in examples]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(database={self.database!r})"

    def prepare(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return `schema`, and `database` without its password if it has one. A given `schema` is kept."""
        return {"schema": _text(inputs.get("schema")) or self._render(inputs), **self._hidden(inputs)}

    def condense(self, inputs: Mapping[str, Any], answers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return `schema` with only the tables that the answers use. A schema of the user's own is kept whole."""
        given = _text(inputs.get("schema"))
        if given and given != self._render(inputs):
            return {"schema": given, **self._hidden(inputs)}
        queries = [extract_sql(answer.get("sql")) for answer in answers]
        return {"schema": self._schema(inputs).render_for(queries, self._notes(inputs)), **self._hidden(inputs)}

    def extract(self, prediction: dspy.Prediction) -> dict[str, Any]:
        """Return the query without fences, prose or its closing semicolon."""
        return {"sql": extract_sql(prediction.get("sql"))}

    def check(self, example: dspy.Example) -> None:
        """Raise `DataError` if a field or the database is missing, or the reference fails, writes or times out."""
        if not _text(example.get("question")):
            raise _missing("question", example)
        self._reference(self._open(example), example)

    def score(self, example: dspy.Example, prediction: dspy.Prediction) -> Verdict:
        """Give 1 if the query's result matches the reference's, at most 0.3 if it only runs, and otherwise 0."""
        database = self._open(example)
        reference, expected = self._reference(database, example)
        sql = self.extract(prediction)["sql"]
        try:
            answer = expected if sql == reference else database.run(sql)
        except QueryError as error:
            return Verdict(0.0, str(error))
        if difference := _difference(database, reference, expected, answer):
            return Verdict(credit(expected, answer), difference)
        return Verdict(1.0)

    def verify(self, inputs: Mapping[str, Any], prediction: dspy.Prediction) -> Verdict:
        """Give 0 for an error, 0.5 for no rows and 1 for rows. Equal results vote together, and none is accepted."""
        try:
            result = self._open(inputs).run(self.extract(prediction)["sql"])
        except QueryError as error:
            return Verdict(0.0, str(error))
        if not result.rows:
            return Verdict(0.5, "The query ran but returned no rows.", vote=fingerprint(result))
        shape = f"{_count(len(result.rows), 'row')} of {_count(result.width, 'column')}"
        return Verdict(1.0, f"The query ran and returned {shape}.", vote=fingerprint(result))

    def rows(self, sql: str, database: Location | None = None) -> list[Row]:
        """Run a query, such as the winning one, under the same rules and limits as every answer.

        Raises:
            QueryError: The query failed, was refused or went over a limit.
        """
        return copy.deepcopy(list(self._open({"database": database}).run(extract_sql(sql)).rows))

    def _open(self, fields: Mapping[str, Any] | dspy.Example) -> Snapshot:
        database = _text(fields.get("database")) or self.database
        if database is None:
            raise DataError(
                "There is no database. Give TextToSQL(database=...), or an input `database` to each example."
            )
        return self._databases.open(database)

    def _reference(self, database: Snapshot, example: dspy.Example) -> tuple[str, Result]:
        sql = extract_sql(_text(example.get("sql")))
        if not sql:
            raise _missing("sql", example)
        try:
            return sql, database.run(sql, lasting=True)
        except QueryError as error:
            raise DataError(
                f"The reference query fails: {str(error).rstrip('.')}. Fix it or drop the example."
            ) from None

    def _schema(self, inputs: Mapping[str, Any]) -> Schema:
        database = self._open(inputs)
        # Where examples bring their own databases, each has only some of the tables.
        strict = not _text(inputs.get("database"))

        def read() -> Schema:
            tables = narrow(database.engine.tables(), self.tables, strict=strict)
            return Schema(database.engine, tables, self.schema_tokens, self.sample_rows)

        return database.remember((self.tables, strict, self.schema_tokens, self.sample_rows), read)

    def _render(self, inputs: Mapping[str, Any]) -> str:
        return self._schema(inputs).render(_text(inputs.get("question")), self._notes(inputs))

    def _notes(self, inputs: Mapping[str, Any]) -> list[str]:
        return [_text(self.notes), _text(inputs.get("evidence"))]

    def _hidden(self, fields: Mapping[str, Any] | dspy.Example) -> dict[str, str]:
        """Return `database` without its password, or nothing if it has none."""
        given = _text(fields.get("database"))
        return {"database": public} if given and (public := self._databases.hide(given)) != given else {}

    def _without_password(self, example: dspy.Example) -> dspy.Example:
        if not hasattr(example, "with_inputs") or not (hidden := self._hidden(example)):
            return example
        clean = copy.deepcopy(example)
        clean["database"] = hidden["database"]
        return clean


def _difference(database: Snapshot, reference: str, expected: Result, answer: Result) -> str | None:
    """Say how an answer differs from the reference's result, doing the cheap checks first."""
    if answer.width != expected.width:
        return f"The query returned {_count(answer.width, 'column')}, not {expected.width}."
    if len(answer.rows) != len(expected.rows):
        return f"The query returned {_count(len(answer.rows), 'row')}, not {len(expected.rows):,}."
    if answer.rows == expected.rows:
        return None
    rows = plain_rows(answer.rows)
    same_rows = fits([Group(plain_rows(expected.rows), len(rows))], rows)
    order = outer_order(reference, database.engine.dialect)
    if order is None or not (same_rows or order.cut):
        return None if same_rows else "The query returned other rows than the reference."
    ties = database.remember(order, lambda: find_ties(database.engine, order, expected), about=reference)
    if fits(ties.groups, rows):
        return None
    return "The rows are in the wrong order." if same_rows else "The query returned other rows than the reference."


def _text(value: object) -> str:
    """Return a field as text. An empty cell of a spreadsheet, which may be NaN, is empty text."""
    if type(value) is str:
        return value if value.strip() else ""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, list | tuple):
        return "\n".join(map(str, value))
    return str(value) if str(value).strip() else ""


def _missing(field: str, example: dspy.Example) -> DataError:
    return DataError(
        f"The field `{field}` is missing or empty; the example has {', '.join(example.keys()) or 'no fields'}. "
        f"Text-to-SQL needs the input `question` and the label `sql`, so fill or rename the field."
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
