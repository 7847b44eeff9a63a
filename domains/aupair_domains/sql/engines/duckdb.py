"""DuckDB. Every query opens the file anew in a worker, so no lock or setting outlives it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

from aupair_domains.sql.engines.base import Limits, Result, Stamp, Table, tables_from
from aupair_domains.sql.engines.files import file_version, run_apart

_TABLES = """
WITH relations AS (
    SELECT table_oid AS oid, schema_name, table_name AS name, comment, false AS is_view FROM duckdb_tables()
    UNION ALL SELECT view_oid, schema_name, view_name, comment, true FROM duckdb_views() WHERE NOT internal
), named AS (SELECT *, CASE schema_name WHEN 'main' THEN [] ELSE [schema_name] END AS prefix FROM relations)
SELECT list_append(prefix, name), comment, is_view,
    (SELECT list([column_name, data_type, c.comment] ORDER BY column_index)
     FROM duckdb_columns() c WHERE table_oid = oid AND NOT internal),
    (SELECT first(constraint_column_names)
     FROM duckdb_constraints() WHERE table_oid = oid AND constraint_type = 'PRIMARY KEY'),
    (SELECT list([constraint_column_names, list_append(prefix, referenced_table), referenced_column_names])
     FROM duckdb_constraints() WHERE table_oid = oid AND constraint_type = 'FOREIGN KEY')
FROM named ORDER BY 1
"""
_CATALOG_SECONDS = 120


class DuckDB:
    """A DuckDB file."""

    title = "DuckDB"
    dialect = "duckdb"

    def __init__(self, path: Path, seconds: float, limits: Limits) -> None:
        self._path, self._seconds, self._limits = path, seconds, limits

    def run(self, sql: str) -> Result:
        """Run one untrusted statement."""
        return run_apart(self.dialect, self._path, sql, self._seconds, self._limits)

    def tables(self) -> list[Table]:
        """Return the tables and views of every schema."""
        limits = replace(Limits(), memory=self._limits.memory)
        return tables_from(run_apart(self.dialect, self._path, _TABLES, _CATALOG_SECONDS, limits).rows)

    def version(self, file: Stamp) -> Hashable:
        """Return a value that changes with the data."""
        return file_version(file, f"{self._path}.wal")
