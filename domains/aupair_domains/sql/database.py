"""The databases that one domain has met, with their recent results and schemas."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from aupair_domains.sql.address import Address
from aupair_domains.sql.engines import worker
from aupair_domains.sql.engines.base import Engine, Limits, QueryError, Result, Stamp
from aupair_domains.sql.engines.duckdb import DuckDB
from aupair_domains.sql.engines.files import is_duckdb, stamp
from aupair_domains.sql.engines.pool import Pool
from aupair_domains.sql.engines.sqlite import SQLite
from aupair_domains.sql.memory import Memory
from aupair_domains.sql.replies import is_one_query
from aupair_dspy import SetupError

if TYPE_CHECKING:
    from aupair_domains.sql.engines.postgres import Postgres

T = TypeVar("T")

MAX_QUERY_LENGTH = 200_000
_CACHE_BYTES = 32 * 2**20  # As `Limits.bytes` counts them. Python's objects take several times that.
_RECENT_ANSWERS = 256
_OPEN_FILES = 32
_SERVER_CONNECTIONS = 8
_UNSTEADY = re.compile(r"now\b|current_time|localtime|timestamp\(|random|uuid|age\((?<!\wage\()|time\(\)|epoch\(\)")
_UNSTEADY_PARTS = ("now", "time", "random", "uuid", "age(", "epoch(")  # Far quicker to look for.

# A pickled domain holds no password. Restored in the process that made it, it finds the password here.
_KNOWN_SECRETS: dict[str, dict[str, str]] = {}


class Databases:
    """Opens databases on demand and remembers work done on them. Copies share it, and a pickle starts empty."""

    def __init__(self, seconds: float, limits: Limits) -> None:
        self._seconds, self._limits = seconds, limits
        self._secrets: dict[str, dict[str, str]] = {}
        self._paths: dict[str, Path] = {}
        self._engines: dict[str, tuple[int, Engine]] = {}
        self._lock = threading.Lock()
        self._files: Pool[Any] = Pool(_OPEN_FILES)
        self._servers: Pool[Any] = Pool(_SERVER_CONNECTIONS)
        # Answers come without end and are soon forgotten, so they must neither pile up nor push out a reference.
        self._lasting, self._recent = Memory(_CACHE_BYTES, 512), Memory(_CACHE_BYTES, _CACHE_BYTES // _RECENT_ANSWERS)

    def __reduce__(self) -> tuple[Any, ...]:
        return Databases, (self._seconds, self._limits)

    def __deepcopy__(self, memo: object) -> Databases:
        return self

    def hide(self, database: object) -> str:
        """Return the path or URL without its password, in a form that `open` still takes."""
        address = Address.of(database)
        if address.secrets and address.secrets != self._secrets.get(address.public):
            self._secrets[address.public] = _KNOWN_SECRETS[address.public] = address.secrets
            with self._lock:
                self._engines.pop(address.public, None)
        return address.public

    def open(self, database: str) -> Snapshot:
        """Return the database as it is now. Raises `DataError` if there is none; nothing is ever created."""
        name = database if database in self._paths else self.hide(database)
        engine, file = self._engine(name)
        # Queries and views may depend on today's date, which in every time zone changes on a quarter of an hour.
        return Snapshot(engine, (engine, engine.version(file), time.time() // 900), self._lasting, self._recent)

    def _engine(self, name: str) -> tuple[Engine, Stamp]:
        path, url = self._paths.get(name), None
        if path is None:
            address = Address(name, self._secrets.get(name) or _KNOWN_SECRETS.get(name, {}))
            url = address.server()
            path = Path() if url else address.file()
        file = (0, 0, 0) if url else stamp(path)
        with self._lock:
            # A path may come to name another file, as when a link is moved to a new export.
            if name not in self._engines or self._engines[name][0] != file[0]:
                engine: Engine
                if url:
                    engine = _postgres()(url, address.secrets, self._seconds, self._limits, self._servers)
                elif is_duckdb(self._paths.setdefault(name, path), self._limits):
                    engine = DuckDB(path.resolve(), self._seconds, self._limits)
                else:
                    engine = SQLite(path.resolve(), self._seconds, self._limits, self._files)
                self._engines[name] = (file[0], engine)
            return self._engines[name][1], file


def _postgres() -> type[Postgres]:
    try:
        from aupair_domains.sql.engines.postgres import Postgres
    except ImportError as error:
        raise SetupError("PostgreSQL needs its driver: pip install 'psycopg[binary]'") from error
    return Postgres


class Snapshot:
    """A database in one state of its data. What is worked out from it is reused until the data changes."""

    def __init__(self, engine: Engine, state: object, lasting: Memory, recent: Memory) -> None:
        self.engine, self._state, self._lasting, self._recent = engine, state, lasting, recent

    def remember(self, key: Hashable, compute: Callable[[], T], *, about: str = "") -> T:
        """Return what `compute` gave for this key before, unless the query that it is `about` reads the clock."""
        return compute() if _is_unsteady(about) else cast(T, self._lasting.once((self._state, key), compute))

    def run(self, sql: str, *, lasting: bool = False) -> Result:
        """Return the result of an untrusted query, or raise `QueryError`. A reference's is to be `lasting`."""
        key = (self._state, sql)
        if key in self._lasting:
            outcome = self._lasting.once(key, lambda: self._outcome(sql))
        elif _is_unsteady(sql):
            outcome = self._outcome(sql)
        elif lasting:
            outcome = self._lasting.once(key, lambda: self._recent.once(key, lambda: self._outcome(sql)))
        else:
            outcome = self._recent.once(key, lambda: self._outcome(sql))
        if isinstance(outcome, str):
            raise QueryError(outcome)
        return cast(Result, outcome)

    def _outcome(self, sql: str) -> Result | str:
        """Return the result or the error, so that a runaway query, too, is waited for only once."""
        try:
            result = self._run(sql)
        except QueryError as error:
            return str(error)
        return result if result.width else "The query selects no columns."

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


def _is_unsteady(sql: str) -> bool:
    text = sql.lower()
    return any(map(text.__contains__, _UNSTEADY_PARTS)) and bool(_UNSTEADY.search(text))
