"""Text-to-SQL on SQLite, DuckDB and PostgreSQL, scored by running the query."""

from aupair_domains.sql.domain import TextToSQL
from aupair_domains.sql.engines.base import Limits, QueryError
from aupair_domains.sql.loaders import load_bird, load_spider

__all__ = ["Limits", "QueryError", "TextToSQL", "load_bird", "load_spider"]
