"""What a PostgreSQL role must not be able to do, and what a query must not call.

A read-only transaction stops writes to tables. It does not stop a function from reading a file, signalling a session
or opening a connection of its own, and a SELECT can undo SET ROLE. So the role that logs in must lack such rights, and
the functions that every role has are refused by name, as the server's own catalog lists them.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aupair_domains.sql.engines.base import QueryError
from aupair_dspy import SetupError

if TYPE_CHECKING:
    from psycopg import Connection

_EXCESS_RIGHTS = """
WITH mine AS (SELECT * FROM pg_roles WHERE pg_has_role(session_user, oid, 'MEMBER'))
SELECT 1, 'is a superuser or can become one' FROM mine WHERE rolsuper
UNION SELECT 2, 'has replication rights' FROM mine WHERE rolreplication
UNION SELECT 3, 'is a member of ' || rolname FROM mine
    WHERE rolname ~ '^pg_(read_server_files|write_server_files|execute_server_program|signal_.*)$'
UNION SELECT 4, 'may call ' || proname FROM pg_proc p
    WHERE proname ~ '^(pg_read_(binary_)?file|pg_stat_file|pg_ls_dir|lo_(im|ex)port|pg_reload_conf|pg_promote)$'
    AND EXISTS (SELECT FROM mine WHERE has_function_privilege(mine.oid, p.oid, 'EXECUTE'))
ORDER BY 1, 2 LIMIT 1
"""

# SQL and PL/pgSQL functions that run as the caller are bound by the transaction and the role. Others are not.
_UNSAFE_FUNCTIONS = """
SELECT DISTINCT proname FROM pg_proc p JOIN pg_language l ON l.oid = prolang
WHERE prosecdef
    OR (provolatile = 'v' AND NOT lanpltrusted AND prorettype <> 'internal'::regtype
        AND proname !~ '^(random.*|clock_timestamp|timeofday|.*uuid.*|pg_sleep.*|pg_.*_size|system|bernoulli)$')
    OR (NOT lanpltrusted AND lanname NOT IN ('c', 'internal'))
    OR proname ~ '_to_xml|^(dblink|crosstab|connectby|xpath_table|pg_stat_get_(activity|backend_activity)$)'
"""

# Views run their functions as the caller too. Other sessions' queries and stored logins are no part of the data.
_UNSAFE_VIEWS = """
WITH RECURSIVE unsafe(oid) AS (
    SELECT ev_class FROM pg_rewrite r JOIN pg_depend d ON d.objid = r.oid AND d.classid = 'pg_rewrite'::regclass
    JOIN pg_proc p ON p.oid = d.refobjid AND d.refclassid = 'pg_proc'::regclass
    JOIN pg_class c ON c.oid = ev_class AND relkind = 'v'
    WHERE proname = ANY(%s) AND NOT prosecdef
    UNION SELECT ev_class FROM unsafe u JOIN pg_depend d ON d.refobjid = u.oid AND d.refclassid = 'pg_class'::regclass
    JOIN pg_rewrite r ON r.oid = d.objid AND d.classid = 'pg_rewrite'::regclass
    JOIN pg_class c ON c.oid = ev_class AND relkind = 'v'
)
SELECT relname FROM pg_class
WHERE oid IN (SELECT oid FROM unsafe) OR relname IN ('pg_stat_activity', 'pg_stat_statements', 'pg_user_mappings')
"""

_NEW_ROLE = """\
CREATE ROLE aupair_reader LOGIN PASSWORD 'choose-a-password';
ALTER ROLE aupair_reader SET default_transaction_read_only = on;
GRANT CONNECT ON DATABASE {database} TO aupair_reader;
GRANT USAGE ON SCHEMA {schemas} TO aupair_reader;
GRANT SELECT ON ALL TABLES IN SCHEMA {schemas} TO aupair_reader;"""

_PLACES = """
SELECT quote_ident(current_database()), coalesce(string_agg(quote_ident(nspname), ', ' ORDER BY nspname), 'public')
FROM pg_namespace WHERE nspname !~ '^pg_' AND nspname <> 'information_schema'
"""


@dataclass(frozen=True)
class Rules:
    """What queries on one database may not name, and whether their plans must be searched for foreign tables."""

    functions: frozenset[str]
    views: frozenset[str]
    has_foreign_tables: bool

    def enforce(self, sql: str) -> None:
        """Raise `QueryError` if the text may call one of the functions or read one of the views.

        Strings and comments are searched too, so that nothing rests on reading the text as the server does.
        """
        if re.search(r'[uU]&"', sql):
            raise QueryError("A name may not be written with Unicode escapes.")
        lowered = sql.lower()
        for name in sorted(name for name in self.functions | self.views if name.lower() in lowered):
            word = rf'(?<![\w$]){re.escape(name)}(?![\w$])"?'
            # A function is called as name(...) or as (...).name, with comments anywhere between.
            call = rf"{word}\s*(?:\(|--|/\*)|(?:[])]|\*/|\n|\r)\s*\.\s*\"?{word}|\.\s*(?:--|/\*).*{word}"
            if re.search(word if name in self.views else call, sql, re.I | re.S):
                raise QueryError(f"A query may not use {name}, which can reach beyond reading the database.")


def vet(connection: Connection[Any]) -> Rules:
    """Return the rules for queries, or raise `SetupError`, with the SQL for a safe role, if the role is too strong."""
    if excess := connection.execute(_EXCESS_RIGHTS).fetchone():
        database, schemas = connection.execute(_PLACES).fetchall()[0]
        raise SetupError(
            f"The PostgreSQL role {connection.info.user!r} {excess[1]}, so a query written by a model could reach "
            f"the server's files, programs or sessions. As an administrator, run this in the database, and connect "
            f"as the new role:\n\n{_NEW_ROLE.format(database=database, schemas=schemas)}"
        )
    functions = [name for (name,) in connection.execute(_UNSAFE_FUNCTIONS)]
    views = [name for (name,) in connection.execute(_UNSAFE_VIEWS, [functions])]
    foreign = connection.execute("SELECT 1 FROM pg_foreign_table LIMIT 1").fetchone()
    return Rules(frozenset(functions), frozenset(views), foreign is not None)
