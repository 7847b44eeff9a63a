"""Text-to-SQL on SQLite, DuckDB and PostgreSQL, scored by running the query."""

import warnings

from aupair_domains.sql.domain import TextToSQL
from aupair_domains.sql.engines.base import Limits, QueryError
from aupair_domains.sql.loaders import load_bird, load_spider

__all__ = ["Limits", "QueryError", "TextToSQL", "load_bird", "load_spider"]

# The input `schema` hides a deprecated pydantic method, harmlessly, in every signature that takes it.
warnings.filterwarnings("ignore", 'Field name "schema"', UserWarning)
