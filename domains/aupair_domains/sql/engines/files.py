"""What the engines that read a file share: the worker processes, and noticing that the file has changed."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any, cast

from aupair_domains.sql.engines import worker
from aupair_domains.sql.engines.base import Limits, QueryError, Result, Stamp
from aupair_domains.sql.engines.pool import Pool
from aupair_dspy import AuPairError, DataError, OutageError, SetupError

_ERRORS = {"query": QueryError, "outage": OutageError, "data": DataError, "setup": SetupError}


def error_for(failure: worker.Failure) -> AuPairError:
    """Return the package's error for a failure."""
    fault, message = failure.args
    return _ERRORS[fault](message)


def too_slow(seconds: float) -> QueryError:
    """Return the error for a query that ran out of time."""
    return QueryError(f"The query timed out: it ran past the time limit of {seconds:g} seconds.")


class _Process:
    def __init__(self, memory: int) -> None:
        # A query can see no secret of the environment, and numerical libraries start no threads.
        kept = ("PYTHON", "LD_", "DYLD_", "PATH", "HOME", "APPDATA", "SYSTEMROOT", "TZ")
        environment = {name: value for name, value in os.environ.items() if name.startswith(kept)}
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", worker.__file__, str(memory)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        except OSError as error:
            raise OutageError(f"The process that runs queries could not be started: {error}") from error
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        if not self._replies.peek():  # type: ignore[attr-defined]
            self.close()
            raise OutageError(f"The process that runs queries ended at its start: {sys.executable} {worker.__file__}")
        pickle.load(self._replies)

    def ask(self, request: tuple[Any, ...], seconds: float) -> Any:
        try:
            pickle.dump(request, self._requests)
            self._requests.flush()
            outcome, value = pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._process.wait()
            if status == 1:
                raise too_slow(seconds) from None
            if status in (-signal.SIGABRT, -signal.SIGSEGV):
                raise QueryError("The query is too large or too deeply nested for the engine.") from None
            raise OutageError(f"The process that runs queries was ended from outside (status {status}).") from None
        except BaseException:
            self.close()  # Its late reply must not answer the next request.
            raise
        if outcome != "ok":
            raise error_for(worker.Failure(outcome, value))
        return value

    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._replies.close()
        with contextlib.suppress(OSError):
            self._requests.close()


# A query's clock starts once it has a process, so a crowd of slow queries cannot make a right one time out.
_PROCESSES: Pool[_Process] = Pool(min(16, max(4, os.cpu_count() or 1)))


def run_apart(dialect: str, path: Path, sql: str, seconds: float, limits: Limits) -> Result:
    """Run a query in a worker process, which has the file open for that long only."""
    with _PROCESSES.lend(limits.memory, lambda: _Process(limits.memory)) as process:
        request = (dialect, str(path), sql, seconds, limits.rows, limits.bytes, limits.memory)
        return Result(*process.ask(request, seconds))


def is_duckdb(path: Path, limits: Limits) -> bool:
    """Tell a DuckDB file from an SQLite one, by its first bytes unless its name says SQLite."""
    if path.suffix in (".sqlite", ".sqlite3"):
        return False
    # Closing the file in this process would drop the locks of any connection that the user has to it.
    with _PROCESSES.lend(limits.memory, lambda: _Process(limits.memory)) as process:
        return bool(process.ask(("header", str(path)), 0)[8:12] == b"DUCK")


def stamp(path: Path) -> Stamp:
    """Return a file's stamp, or raise `DataError` if it is not there."""
    try:
        status = path.stat()
    except OSError as error:
        raise DataError(
            f"Cannot open the database {path}: {error.strerror}. Give the path of an existing file."
        ) from None
    return status.st_ino, status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)


def file_version(main: Stamp, log_path: str) -> tuple[object, object]:
    """Return values for a database file and its write-ahead log (`None` if empty) that every later write changes."""
    log = None
    if os.access(log_path, os.F_OK):  # Mostly there is none, and this runs for every query.
        with contextlib.suppress(OSError):
            status = Path(log_path).stat()
            log = (status.st_size, status.st_mtime_ns) if status.st_size else None
    # Two writes within one tick of the file system's clock get the same time, so the tick has to pass first.
    tick = 0.02 if main[2] % 10**9 else 2.0
    if 0 <= (age := time.time() - main[2] / 1e9) < tick:
        time.sleep(tick - age)
    return main, log
