"""PostgreSQL. Every query runs alone in a read-only transaction, which is then rolled back."""

from __future__ import annotations

import json
import os
import re
import socket
import threading
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.generators import execute

from aupair_domains.sql.engines import worker
from aupair_domains.sql.engines.base import Limits, QueryError, Result, Stamp, Table, tables_from
from aupair_domains.sql.engines.files import error_for, too_slow
from aupair_domains.sql.engines.pool import Pool
from aupair_domains.sql.engines.postgres_rights import Rules, vet
from aupair_dspy import AuPairError, DataError, OutageError, SetupError

_TABLES = """
WITH named AS (
    SELECT c.oid, relkind, relispartition, relnamespace,
        CASE WHEN pg_table_is_visible(c.oid) THEN ARRAY[relname] ELSE ARRAY[nspname, relname] END AS path
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm') AND nspname !~ '^pg_' AND nspname <> 'information_schema'
), keys AS (
    SELECT conrelid, contype, confrelid,
        ARRAY(SELECT attname FROM unnest(conkey) WITH ORDINALITY k(num, place)
              JOIN pg_attribute ON attrelid = conrelid AND attnum = num ORDER BY place) AS sources,
        ARRAY(SELECT attname FROM unnest(confkey) WITH ORDINALITY k(num, place)
              JOIN pg_attribute ON attrelid = confrelid AND attnum = num ORDER BY place) AS targets
    FROM pg_constraint WHERE contype IN ('p', 'f') AND conparentid = 0
)
SELECT to_json(path), obj_description(t.oid, 'pg_class'), relkind IN ('v', 'm'),
    (SELECT json_agg(json_build_array(attname, coalesce(
        (SELECT 'ENUM(' || string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder) || ')'
         FROM pg_enum WHERE enumtypid = atttypid),
        format_type(atttypid, atttypmod)), col_description(t.oid, attnum)) ORDER BY attnum)
     FROM pg_attribute
     WHERE attrelid = t.oid AND attnum > 0 AND NOT attisdropped AND has_column_privilege(t.oid, attnum, 'SELECT')),
    (SELECT to_json(sources) FROM keys WHERE conrelid = t.oid AND contype = 'p'),
    (SELECT json_agg(json_build_array(sources, parent.path, targets))
     FROM keys JOIN named parent ON parent.oid = confrelid WHERE conrelid = t.oid)
FROM named t
WHERE NOT relispartition AND has_schema_privilege(relnamespace, 'USAGE') AND has_any_column_privilege(t.oid, 'SELECT')
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = t.oid AND deptype = 'e')
ORDER BY path
"""

# The driver holds a whole row before it can be counted, so the server drops an oversized one by failing on it.
_GUARDED = """SELECT * FROM (SELECT * FROM ({sql}
) AS answer OFFSET 0) AS answer
WHERE CASE WHEN octet_length((answer.*)::text) > {limit}
    THEN ('{mark}' || pg_column_size(answer.*))::bool ELSE true END"""
_TOO_BIG = "aupair: oversized row "

_OWN_SECONDS = 60.0
_GRACE_SECONDS = 20.0  # A server that builds a huge value notices its timeout late, which is no outage.
_OUTAGES = ("08", "40", "53300", "55P03", "57", "58")
_REFUSED_LOGIN = re.compile(r"password|authentication|pg_hba|does not exist|not permitted|permission denied|invalid")


class Connection:
    """A session whose every wait ends, even if the server stops answering."""

    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.raw = raw
        for name in ("date", "time", "timetz", "timestamp", "timestamptz", "interval"):
            loader = raw.adapters.get_loader(raw.adapters.types[name].oid, psycopg.pq.Format.TEXT)
            raw.adapters.register_loader(name, _or_text(loader))

    @contextmanager
    def transaction(self, seconds: float) -> Iterator[str]:
        """Run a read-only transaction, and give its snapshot, which changes with every commit on the server."""
        watchdog = threading.Timer(2 * seconds + _GRACE_SECONDS, self._cut)
        watchdog.daemon = True
        watchdog.start()
        try:
            limit = max(2, round(seconds * 1000))
            cursor = self.raw.execute(
                f"BEGIN READ ONLY; SET LOCAL statement_timeout = {limit}; SET LOCAL lock_timeout = {limit // 2};"
                "SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres; SET LOCAL jit = off;"
                "SET LOCAL standard_conforming_strings = on; SELECT txid_current_snapshot()::text"
            )
            while cursor.nextset():
                pass
            yield cursor.fetchall()[0][0]
        finally:
            try:
                self.raw.execute("ROLLBACK; SELECT pg_advisory_unlock_all()")
            except psycopg.Error:
                self.close()
            watchdog.cancel()

    def _cut(self) -> None:
        with suppress(OSError, psycopg.Error), socket.socket(fileno=socket.dup(self.raw.fileno())) as link:
            link.shutdown(socket.SHUT_RDWR)

    def alive(self) -> bool:
        """Tell whether the session is still there. One that the server has ended has its farewell waiting."""
        with suppress(psycopg.Error):
            self.raw.pgconn.consume_input()
            self.raw.pgconn.consume_input()
            return not self.raw.closed
        return False

    def close(self) -> None:
        """End the session."""
        self.raw.close()


def _or_text(strict: Any) -> type[Loader]:
    """Return a loader that gives text for what Python's types cannot hold, such as the date `infinity`."""

    class Lenient(Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            self._load = strict(oid, context).load

        def load(self, data: Any) -> Any:
            try:
                return self._load(data)
            except psycopg.DataError:
                return bytes(data).decode()

    return Lenient


class Postgres:
    """A PostgreSQL database. The URL has no password in it; that comes in `secrets`."""

    title = "PostgreSQL"
    dialect = "postgres"

    def __init__(
        self, url: str, secrets: Mapping[str, str], seconds: float, limits: Limits, pool: Pool[Connection]
    ) -> None:
        self._url, self._secrets, self._seconds, self._limits, self._pool = url, secrets, seconds, limits, pool
        self._vetted: tuple[str, Rules] | None = None
        self._key = object()

    def run(self, sql: str) -> Result:
        """Run one untrusted statement."""
        rules = self._vet()[1]
        rules.enforce(sql)
        with self._transaction(self._seconds) as (connection, _):
            started = time.monotonic()
            try:
                return self._run(connection, sql, rules)
            except worker.Failure as failure:
                raise error_for(failure) from None
            except psycopg.Error as error:
                if error.sqlstate == "57014" and time.monotonic() - started >= 0.95 * self._seconds:
                    raise too_slow(self._seconds) from None
                if _is_outage(error):
                    raise
                if _TOO_BIG in str(error):
                    raise QueryError(
                        f"The query returned more than the limit of {self._limits.bytes:,} bytes."
                    ) from None
                # A write inside WITH cannot stand in the guard's subquery.
                if error.sqlstate == "25006" or "data-modifying" in str(error):
                    raise QueryError(worker.READ_ONLY) from None
                kind = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(error).__name__).lower()
                raise QueryError(worker.withheld(kind)) from None

    def _run(self, connection: psycopg.Connection[Any], sql: str, rules: Rules) -> Result:
        width = _parse(connection, sql)
        guarded = _GUARDED.format(sql=sql, limit=2 * self._limits.bytes + 64, mark=_TOO_BIG)
        if rules.has_foreign_tables:
            plan = connection.execute(f"EXPLAIN (FORMAT JSON) {guarded}".encode()).fetchall()
            if '"Node Type": "Foreign Scan"' in json.dumps(plan):
                raise QueryError(f"{worker.NO_FILES} That rules out foreign tables.")
        with closing(connection.cursor().stream(guarded.encode())) as rows:  # type: ignore[type-var]
            return Result(width, *worker.collect(rows, self._limits.rows, self._limits.bytes))

    def tables(self) -> list[Table]:
        """Return the tables, views and columns that the role may read, in every schema."""
        with self._transaction(_OWN_SECONDS) as (connection, _):
            return tables_from(connection.execute(_TABLES))

    def version(self, file: Stamp) -> Hashable:
        """Return a value that changes with every commit on the server."""
        return self._vet()[0]

    def _vet(self) -> tuple[str, Rules]:
        """Return the server's state and the rules for queries. Rights can change with any commit."""
        with self._transaction(max(self._seconds, 10)) as (connection, snapshot):
            if (vetted := self._vetted) is None or vetted[0] != snapshot:
                # Objects of the user's must not shadow the catalog.
                connection.execute("SET LOCAL search_path = pg_catalog")
                vetted = self._vetted = (snapshot, vet(connection))
            return vetted

    @contextmanager
    def _transaction(self, seconds: float) -> Iterator[tuple[psycopg.Connection[Any], str]]:
        try:
            with self._pool.lend(self._key, self._connect) as connection, connection.transaction(seconds) as snapshot:
                yield connection.raw, snapshot
        except psycopg.Error as error:
            reason = error.diag.message_primary or str(error).partition("\n")[0]
            kind = OutageError if _is_outage(error) else SetupError
            raise kind(f"The connection to {self._url} failed: {reason}") from None

    def _connect(self) -> Connection:
        defaults = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", 10), "application_name": "aupair"}
        try:
            given = conninfo_to_dict(self._url)
        except psycopg.Error as error:
            raise SetupError(f"{self._url} is not a valid PostgreSQL URL: {error}") from None
        # Without a password of ours, libpq looks in PGPASSWORD and ~/.pgpass.
        options: dict[str, Any] = {name: value for name, value in given.items() if "password" not in name}
        options = defaults | options | dict(self._secrets) | {"client_encoding": "utf8"}
        try:
            return Connection(psycopg.connect(autocommit=True, prepare_threshold=None, **options))
        except psycopg.Error as error:
            reason = " ".join(str(error).split())
            kind: type[AuPairError] = SetupError if _REFUSED_LOGIN.search(reason) else OutageError
            kind = DataError if re.search(r'database ".*" does not exist', reason) else kind
            raise kind(f"Cannot connect to {self._url}: {reason}") from None


def _parse(connection: psycopg.Connection[Any], sql: str) -> int:
    """Return the number of columns of one statement. Parsing reads no rows, so its errors are given in full."""
    # The blocking forms of these calls would hold the interpreter lock, and so stop the watchdog too.
    connection.pgconn.send_prepare(b"", sql.encode())
    reply = connection.wait(execute(connection.pgconn))[0]
    if reply.status == psycopg.pq.ExecStatus.COMMAND_OK:
        connection.pgconn.send_describe_prepared(b"")
        reply = connection.wait(execute(connection.pgconn))[0]
    if reply.status == psycopg.pq.ExecStatus.COMMAND_OK:
        return int(reply.nfields)
    error = psycopg.errors.error_from_result(reply)
    if _is_outage(error):
        raise error
    raise QueryError(" ".join(filter(None, [f"{error.diag.message_primary}.", error.diag.message_hint])))


def _is_outage(error: psycopg.Error) -> bool:
    if error.sqlstate is None:
        return not isinstance(error, psycopg.DataError)
    return error.sqlstate.startswith(_OUTAGES)
