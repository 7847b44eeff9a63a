"""Runs queries on database files in a process of their own, where time and memory can be capped for certain.

This file is started as a script, so it imports nothing of the package and starts quickly. Requests and replies are
pickled built-in values.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib.util
import os
import pickle
import re
import signal
import sqlite3
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Rows = list[tuple[Any, ...]]

READ_ONLY = "Only a single read-only query, such as SELECT, may run."
NO_FILES = "A query may read only the database, not files or URLs."
_NO_DRIVER = "DuckDB needs its driver and pytz: pip install duckdb pytz"
NO_MEMORY = "The query needed more memory than its limit."

# Virtual tables prepare writes to their own storage when they open, so writes are left to the read-only connection.
_ACTIONS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE}
_ACTIONS |= {sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE}
_PRAGMAS = {"data_version", "table_info", "table_xinfo", "foreign_key_list", "index_list", "index_info"}
_BARRED_TABLES = {"sqlite_stmt", "sqlite_dbpage"}
_BARRED_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
_SQLITE_KINDS = re.compile("malformed JSON|JSON path|integer overflow|datatype mismatch|too big|fts5|ESCAPE", re.I)


class Failure(Exception):
    """Carries whose fault it was ("query", "outage", "data" or "setup") and a message without row values."""


def withheld(kind: str) -> str:
    """Return the message for an error whose own text may quote data."""
    return f"The query failed while it ran: {kind}."


def collect(rows: Iterable[tuple[Any, ...]], max_rows: int, max_bytes: int) -> tuple[Rows, int]:
    """Return the rows and their size, stopping at the first row that is over a limit."""
    kept: Rows = []
    size = 0
    for row in rows:
        kept.append(row)
        size += _size(row)
        require_within(len(kept), size, max_rows, max_bytes)
    return kept, size


def require_within(rows: int, size: int, max_rows: int, max_bytes: int) -> None:
    """Fail if a result is over a limit."""
    if rows > max_rows:
        raise Failure("query", f"The query returned more than the limit of {max_rows:,} rows.")
    if size > max_bytes:
        raise Failure("query", f"The query returned more than the limit of {max_bytes:,} bytes.")


def _size(values: Any) -> int:
    size = 8 * len(values)
    for value in values:
        kind = type(value)
        if kind is str or kind is bytes:
            size += len(value)
        elif kind is list or kind is tuple or kind is dict:
            size += _size(value.items() if kind is dict else value)
    return size


def authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    """Tell SQLite whether a statement may do something: it may read this database, and nothing else."""
    if action == sqlite3.SQLITE_READ:
        allowed = (first or "").lower() not in _BARRED_TABLES
    elif action == sqlite3.SQLITE_FUNCTION:
        allowed = second not in _BARRED_FUNCTIONS
    elif action == sqlite3.SQLITE_PRAGMA:
        allowed = first in _PRAGMAS or (first == "page_size" and second is None)
    else:
        allowed = action in _ACTIONS
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def open_sqlite(path: str, wait: float) -> sqlite3.Connection:
    """Open an existing file read-only, waiting up to `wait` seconds for a writer. The caller sets the authorizer."""
    # No statement runs twice, and one that is kept holds on to the quick memory that the next is prepared in.
    uri = f"{Path(path).as_uri()}?mode=ro"
    connection = sqlite3.connect(
        uri, uri=True, timeout=wait, isolation_level=None, check_same_thread=False, cached_statements=0
    )
    connection.text_factory = lambda raw: raw.decode(errors="surrogateescape")
    try:
        connection.executescript("PRAGMA query_only = ON; PRAGMA temp_store = MEMORY; SELECT 1 FROM sqlite_master")
    except sqlite3.Error as error:
        connection.close()
        raise sqlite_trouble(error, path) or Failure("data", f"SQLite cannot read {path}: {error}.") from None
    return connection


def sqlite_trouble(error: Exception, path: str) -> Failure | None:
    """Return the failure for an error that is the database's fault and not the query's."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL):
        return Failure("outage", f"SQLite cannot read {path} at the moment: {error}.")
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN):
        return Failure("data", f"{path} is not a readable SQLite or DuckDB database ({error}). Check the file.")
    return None


def sqlite_failure(connection: sqlite3.Connection, path: str, sql: str, error: Exception) -> Failure:
    """Word an error of a query: in full if it came before any row was read, otherwise by its kind."""
    if trouble := sqlite_trouble(error, path):
        return trouble
    if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_AUTH):
        return Failure("query", READ_ONLY)
    try:
        connection.execute(f"EXPLAIN {sql}").close()
    except sqlite3.Error as early:
        return Failure("query", str(early))
    kind = _SQLITE_KINDS.search(str(error))
    return Failure("query", withheld(f"{kind[0]} error" if kind else "a value could not be used"))


def _query_sqlite(path: str, sql: str, seconds: float, rows: int, size: int, memory: int) -> tuple[int, Rows, int]:
    with contextlib.closing(open_sqlite(path, seconds)) as connection:
        connection.execute(f"PRAGMA hard_heap_limit = {memory}")
        try:
            # Taking the read lock first keeps a wait for a writer off the query's clock.
            connection.executescript("BEGIN; SELECT 1 FROM sqlite_master")
            connection.set_authorizer(authorize)
            _exit_after(seconds)
            cursor = connection.execute(sql)
            return len(cursor.description or ()), *collect(cursor, rows, size)
        except sqlite3.Error as error:
            raise sqlite_failure(connection, path, sql, error) from None


def _query_duckdb(path: str, sql: str, seconds: float, rows: int, size: int, memory: int) -> tuple[int, Rows, int]:
    try:
        import duckdb
    except ImportError:
        raise Failure("setup", _NO_DRIVER) from None

    # One thread gives the same rows every time, and no temporary folder means nothing is written beside the file.
    config: dict[str, Any] = {"threads": 1, "temp_directory": "", "memory_limit": f"{memory}B"}
    config |= {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    try:
        connection = duckdb.connect(path, read_only=True, config=config)
    except duckdb.Error as error:
        if "lock" in str(error).replace(path, "") or "another process" in str(error):
            advice = "Close the connection that writes to it, or open that one with read_only=True."
            raise Failure("outage", f"{path} is locked. {advice}") from None
        raise Failure("data", f"DuckDB cannot read {path}: {error}") from None
    with connection:
        connection.execute(
            "SET enable_progress_bar = false; SET python_enable_replacements = false;"
            "SET enable_external_access = false; SET disabled_filesystems = 'LocalFileSystem';"
            "SET lock_configuration = true"
        )
        _exit_after(seconds)
        try:
            # A PIVOT that finds its own columns is one statement of the kind MULTI.
            if [each.type.name for each in connection.extract_statements(sql)] not in (["SELECT"], ["MULTI"]):
                raise Failure("query", READ_ONLY)
            width = len(connection.execute(sql).description or ())
            return width, *collect(iter(connection.fetchone, None), rows, size)  # type: ignore[arg-type,unused-ignore]
        except duckdb.Error as error:
            if isinstance(error, duckdb.IOException) and path in str(error):
                raise Failure("outage", f"DuckDB cannot read {path} at the moment.") from None
            if "pytz" in str(error) and importlib.util.find_spec("pytz") is None:
                raise Failure("setup", _NO_DRIVER) from None
            raise Failure("query", _duckdb_message(connection, sql, error)) from None


def _duckdb_message(connection: Any, sql: str, error: Exception) -> str:
    import duckdb

    if isinstance(error, duckdb.PermissionException):
        return NO_FILES
    if isinstance(error, duckdb.OutOfMemoryException):
        return NO_MEMORY
    try:
        for statement in connection.extract_statements(sql):
            # Binding reads no rows, except that PIVOT makes column names of them.
            if statement.type.name == "SELECT":
                connection.sql(sql)
    except duckdb.Error as early:
        return str(early)
    if isinstance(error, duckdb.CatalogException) and "pivot" in sql.lower():
        return str(error)
    return withheld(f"{type(error).__name__.removesuffix('Exception')} error")


def _header(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(16)
    except OSError as error:
        raise Failure("data", f"Cannot read the database {path}: {error.strerror}.") from None


def _exit_after(seconds: float) -> None:
    """End this process with status 1 from a thread that needs no interpreter lock, wherever the engine is stuck."""
    faulthandler.dump_traceback_later(seconds, exit=True)


def _serve(memory: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        import resource

        # DuckDB's own limit leaves out strings and lists. The margin is for the interpreter and the libraries.
        with contextlib.suppress(ValueError):  # A lower limit is already in force.
            resource.setrlimit(resource.RLIMIT_DATA, (memory + 2**29,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    jobs: dict[str, Any] = {"sqlite": _query_sqlite, "duckdb": _query_duckdb, "header": _header}
    reply = pickle.dumps(("ok", None))
    while True:
        replies.write(reply)
        replies.flush()
        job, *arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = pickle.dumps(("ok", jobs[job](*arguments)))
        except Failure as failure:
            reply = pickle.dumps(failure.args)
        except MemoryError:
            reply = pickle.dumps(("query", NO_MEMORY))
        except Exception as error:  # The driver cannot turn a value into a Python object.
            reply = pickle.dumps(("query", withheld(type(error).__name__)))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError):
        _serve(int(sys.argv[1]))
