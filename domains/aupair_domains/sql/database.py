"""The databases that one domain has met, with their recent results and schemas."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from cachetools import LRUCache, cached

from aupair_domains.sql.address import Address
from aupair_domains.sql.engines import worker
from aupair_domains.sql.engines.base import Engine, Limits, QueryError, Result
from aupair_domains.sql.engines.duckdb import DuckDB
from aupair_domains.sql.engines.files import is_duckdb
from aupair_domains.sql.engines.pool import Pool
from aupair_domains.sql.engines.sqlite import SQLite
from aupair_domains.sql.replies import is_one_query

T = TypeVar("T")

MAX_QUERY_LENGTH = 200_000
_CACHE_BYTES = 64 * 2**20
_OPEN_FILES = 32
_SERVER_CONNECTIONS = 8
_UNSTEADY = re.compile(r"\bnow\b|\b(?:current_|local)time|_timestamp\s*\(|random|uuid|\b(?:age|\w*time)\(\)", re.I)

# A pickled domain holds no password. Restored in the process that made it, it finds the password here.
_KNOWN_SECRETS: dict[str, dict[str, str]] = {}


class Databases:
    """Opens databases on demand and remembers work done on them. Copies share it, and a pickle starts empty."""

    def __init__(self, seconds: float, limits: Limits) -> None:
        self._seconds, self._limits = seconds, limits
        self._secrets: dict[str, dict[str, str]] = {}
        self._engines: dict[str, Engine] = {}
        self._files: Pool[Any] = Pool(_OPEN_FILES)
        self._servers: Pool[Any] = Pool(_SERVER_CONNECTIONS)
        memory: LRUCache[Hashable, Any] = LRUCache(_CACHE_BYTES, getsizeof=_weight)
        # With a condition, threads that want the same thing wait for the first of them.
        remember = cached(memory, key=lambda key, _: key, condition=threading.Condition())
        self._once = remember(lambda _, compute: compute())

    def __reduce__(self) -> tuple[Any, ...]:
        return Databases, (self._seconds, self._limits)

    def __deepcopy__(self, memo: object) -> Databases:
        return self

    def hide(self, database: object) -> str:
        """Return the path or URL without its password, in a form that `open` still takes."""
        address = Address.of(database)
        if address.secrets and address.secrets != self._secrets.get(address.public):
            self._secrets[address.public] = _KNOWN_SECRETS[address.public] = address.secrets
            self._engines.pop(address.public, None)
        return address.public

    def open(self, database: object) -> Snapshot:
        """Return the database as it is now. Raises `DataError` if there is none; nothing is ever created."""
        name = self.hide(database)
        engine = self._engines.get(name) or self._engines.setdefault(name, self._engine(name))
        # Queries and views may depend on today's date, which in every time zone changes on a quarter of an hour.
        return Snapshot(engine, (engine, engine.version(), time.time() // 900), self._once)

    def _engine(self, name: str) -> Engine:
        address = Address(name, self._secrets.get(name) or _KNOWN_SECRETS.get(name, {}))
        path = address.file()
        if is_duckdb(path, self._limits):
            return DuckDB(path, self._seconds, self._limits)
        return SQLite(path, self._seconds, self._limits, self._files)


class Snapshot:
    """A database in one state of its data. What is worked out from it is reused until the data changes."""

    def __init__(self, engine: Engine, state: Hashable, once: Callable[..., Any]) -> None:
        self.engine, self._state, self._once = engine, state, once

    def remember(self, key: Hashable, compute: Callable[[], T], *, about: str = "") -> T:
        """Return what `compute` gave for this key before, unless the query that it is `about` reads the clock."""
        return compute() if _UNSTEADY.search(about) else cast(T, self._once((self._state, key), compute))

    def run(self, sql: str) -> Result:
        """Return the result of an untrusted query, or raise `QueryError`."""
        return self.remember(sql, lambda: self._run(sql), about=sql)

    def _run(self, sql: str) -> Result:
        if not sql:
            raise QueryError("The answer holds no SQL query.")
        if len(sql) > MAX_QUERY_LENGTH:
            raise QueryError(f"The query is longer than the limit of {MAX_QUERY_LENGTH:,} characters.")
        if re.search("[\0\ud800-\udfff]", sql):
            raise QueryError("The query holds a character that is not text.")
        if not is_one_query(sql):
            raise QueryError(worker.READ_ONLY)
        return self.engine.run(sql)


def _weight(value: Any) -> int:
    return 512 + int(value.size)
