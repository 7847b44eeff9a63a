"""Text-to-SQL on SQLite, DuckDB and PostgreSQL, scored by running the query."""

from aupair_domains.sql.domain import TextToSQL
from aupair_domains.sql.engines.base import Limits, QueryError

__all__ = ["Limits", "QueryError", "TextToSQL"]
