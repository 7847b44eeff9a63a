import copy
import gc
import logging
import pickle
import select
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import dspy
import psycopg
import pytest

from aupair_domains.sql import TextToSQL
from aupair_dspy import DataError, OutageError, SetupError


@pytest.fixture(scope="module")
def garden(create, server):
    database = create("postgres")
    (server.folder / "private.csv").write_text("hunter2\n")
    database.execute(f"""
        CREATE EXTENSION file_fdw; CREATE EXTENSION dblink; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
        CREATE FOREIGN TABLE outside(word text) SERVER files OPTIONS (filename '{server.folder}/private.csv');
        CREATE VIEW inside AS SELECT * FROM outside;
        CREATE VIEW links AS SELECT dblink_get_connections(); CREATE VIEW more_links AS SELECT * FROM links;
        CREATE FUNCTION peek() RETURNS text SECURITY DEFINER LANGUAGE sql
            AS $$SELECT pg_read_file('{server.folder}/private.csv')$$;
        CREATE FUNCTION twice(n int) RETURNS int LANGUAGE sql AS 'SELECT 2 * n';
        CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'DELETE FROM plant';
        CREATE SEQUENCE counter; GRANT ALL ON plant, counter TO reader;
    """)
    return database


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM outside",
        "SELECT * FROM inside",
        "SELECT table_to_xml('outside', true, true, '')",
        "SELECT query_to_xml('SELECT 1', true, true, '')",
        "SELECT peek()",
        "SELECT wipe()",
        "SELECT dblink_get_connections()",
        "SELECT * FROM more_links",
        "SELECT nextval('counter')",
        "SELECT lo_create(0)",
        "SELECT pg_advisory_lock(1)",
        "SELECT set_config('statement_timeout', '0', false)",
        "SELECT pg_terminate_backend(pg_backend_pid())",
        'SELECT pg_catalog."pg_cancel_backend" /* c */ (pg_backend_pid())',
        "SELECT (pg_backend_pid()).pg_cancel_backend",
        'SELECT U&"pg_cancel_backen\\0064"(pg_backend_pid())',
        "SELECT query FROM pg_stat_activity",
        "SELECT * FROM plant FOR UPDATE",
    ],
)
def test_reaching_beyond_the_data_is_refused(garden, verify, sql):
    verdict = verify(TextToSQL(garden.location), sql)
    assert verdict.score == 0
    assert any(words in verdict.feedback for words in ("may not", "read only the database", "read-only"))
    assert garden.execute("SELECT count(*), bool_or(is_called) FROM plant, counter") == [(6, False)]


def test_harmless_queries_run(garden):
    domain = TextToSQL(garden.location)
    assert domain.rows("SELECT twice(id) AS peek, random() < 2, 1 AS a, 2 AS a FROM plant WHERE id = 1") == [
        (2, True, 1, 2)
    ]
    assert domain.rows("SELECT 1 AS answer, '%s {}' -- the end") == [(1, "%s {}")]


@pytest.mark.parametrize(
    "grant",
    [
        "ALTER ROLE {0} SUPERUSER",
        "ALTER ROLE {0} NOINHERIT; GRANT boss TO {0}",
        "ALTER ROLE {0} SUPERUSER; ALTER ROLE {0} SET role = reader",
        "ALTER ROLE {0} REPLICATION",
        "GRANT pg_read_server_files TO {0}",
        "GRANT pg_write_server_files TO {0}",
        "GRANT pg_execute_server_program TO {0}",
        "CREATE ROLE {0}_team; GRANT pg_signal_backend TO {0}_team; GRANT {0}_team TO {0}",
        "GRANT EXECUTE ON FUNCTION pg_read_file(text) TO {0}",
    ],
)
def test_strong_roles_are_refused(garden, server, verify, grant):
    role = f"role{next(server.numbers)}"
    garden.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{server.password}'")
    domain = TextToSQL(server.url(garden.name, role))
    assert verify(domain, "SELECT 1").score == 1
    garden.execute(grant.format(role))
    with pytest.raises(SetupError, match="CREATE ROLE"):
        verify(domain, "SELECT 1")


def test_the_printed_role_works(garden, server):
    with pytest.raises(SetupError, match="superuser") as refusal:
        TextToSQL(server.url(garden.name, "boss")).prepare({"question": "?"})
    garden.execute(str(refusal.value).partition("\n\n")[2])
    domain = TextToSQL(server.url(garden.name, "aupair_reader", "choose-a-password"))
    assert domain.rows("SELECT count(*) FROM plant") == [(6,)]


def test_a_stopped_server_is_an_outage_and_a_restart_is_survived(garden, server, judge, verify):
    domain = TextToSQL(garden.location)
    assert judge(domain, "SELECT 1", "SELECT 1").score == 1
    server.stop()
    try:
        with pytest.raises(OutageError):
            judge(domain, "SELECT 1", "SELECT 1")
    finally:
        server.start()
    assert verify(domain, "SELECT 2").score == 1
    server.stop()
    server.start()
    assert verify(domain, "SELECT 3").score == 1


@pytest.mark.parametrize("signal", ["pg_terminate_backend", "pg_cancel_backend"])
def test_a_query_ended_by_an_administrator_is_an_outage(garden, verify, signal):
    end = f"SELECT {signal}(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(verify, TextToSQL(garden.location), "SELECT pg_sleep(20)")
        while not running.done() and not garden.execute(end):
            time.sleep(0.02)
        with pytest.raises(OutageError):
            running.result()


def test_a_server_that_falls_silent_is_an_outage(garden, server, verify, monkeypatch):
    monkeypatch.setattr("aupair_domains.sql.engines.postgres._GRACE_SECONDS", 1)

    def relay(listener):
        client = listener.accept()[0]
        with client, socket.create_connection(("127.0.0.1", server.port)) as upstream:
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                if b"unanswered" not in data:
                    (upstream if source is client else client).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        url = garden.location.replace(f":{server.port}/", f":{listener.getsockname()[1]}/")
        domain = TextToSQL(f"{url}?sslmode=disable", timeout=0.5)
        assert verify(domain, "SELECT 'answered'").score == 1
        with pytest.raises(OutageError):
            verify(domain, "SELECT 'unanswered'")


def test_waiting_for_a_lock_is_an_outage(garden, server, verify):
    with psycopg.connect(server.url(garden.name, "boss")) as writer:
        writer.execute("LOCK plant")
        with pytest.raises(OutageError):
            verify(TextToSQL(garden.location, timeout=0.4), "SELECT * FROM plant")


def test_connections_are_bounded_and_closed(create, verify):
    database = create("postgres")
    domain = TextToSQL(database.location)
    count = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'reader' AND datname = current_database()"
    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(lambda n, domain=domain: verify(domain, f"SELECT {n}").score, range(100))) == {1}
    assert 1 <= database.execute(count)[0][0] <= 8
    del domain
    gc.collect()
    assert any(database.execute(count) == [(0,)] or time.sleep(0.05) for _ in range(100))


@pytest.mark.parametrize("form", ["escaped", "raw", "option", "sqlalchemy"])
def test_a_password_goes_nowhere(garden, server, verify, caplog, form):
    caplog.set_level(logging.DEBUG)
    role, password = f"role{next(server.numbers)}", "zq9@x/y#w?Kk7"
    garden.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{password}' IN ROLE pg_read_all_data")
    escaped = server.url(garden.name, role, quote(password, safe=""))
    url = {
        "escaped": escaped,
        "raw": server.url(garden.name, role, password),
        "option": f"postgres://{role}@127.0.0.1:{server.port}/{garden.name}?password={quote(password, safe='')}",
        "sqlalchemy": escaped.replace("postgresql:", "postgresql+psycopg2:"),
    }[form]
    example = dspy.Example(question="?", database=url, sql="SELECT 1").with_inputs("question", "database")
    for domain in (TextToSQL(url, [example]), TextToSQL()):
        inputs = {**example.inputs(), **domain.prepare(example.inputs())}
        for each in (domain, copy.deepcopy(domain), pickle.loads(pickle.dumps(domain))):
            assert verify(each, "SELECT * FROM plant", **inputs).score == 1
        seen = [inputs, domain, vars(domain), pickle.dumps(domain), domain.condense(inputs, [example]), caplog.text]
        assert "zq9" not in repr(seen) and "Kk7" not in repr(seen)
    assert example.database == url


def test_errors_hold_no_password(server):
    secret = "zq9Kk7"
    for url, error in [
        (server.url(password=secret), SetupError),
        (server.url(password=secret) + "?nonsense=1", SetupError),
        (server.url(password=f"{secret}%zz"), SetupError),
        (server.url("absent"), DataError),
        (server.url(password=secret).replace("postgresql", "mysql"), DataError),
        (f"dbname=postgres password={secret}", DataError),
    ]:
        with pytest.raises(error) as raised:
            TextToSQL(url).rows("SELECT 1")
        text = "".join(traceback.format_exception(raised.value))
        assert secret not in text and server.password not in text
