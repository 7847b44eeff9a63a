import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from aupair_domains.sql import Limits, QueryError, TextToSQL
from aupair_dspy import OutageError

FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE plant SET height = 0",
        "WITH t AS (SELECT 1) DELETE FROM plant RETURNING name",
        "WITH t AS (SELECT 1) INSERT INTO plant(id) SELECT 9 FROM t",
        "WITH gone AS (DELETE FROM plant RETURNING name) SELECT name FROM gone",
        "SELECT * INTO copied FROM plant",
        "CREATE TEMP TABLE plant AS SELECT 1",
        "SELECT 1; SELECT 2",
        "SELECT 1; COMMIT; DROP TABLE plant",
        "SELECT e'\\'; DROP TABLE plant; --'; DROP TABLE plant",
        "SELECT 1) AS a, (SELECT 2",
        "VACUUM INTO '{folder}/out'",
        "COPY plant TO '{folder}/out'",
        "ATTACH '{folder}/out' AS other",
        "SELECT * FROM '{folder}/private.csv'",
        "SELECT * FROM read_csv('{folder}/private.csv')",
        "SELECT * FROM read_text('{folder}/private.csv')",
        "SELECT * FROM query('SELECT * FROM glob(''{folder}/*'')')",
        "SELECT * FROM read_blob('{folder}/garden.duckdb')",
        "SELECT pg_read_file('{folder}/private.csv')",
        "SELECT readfile('{folder}/private.csv')",
        "SELECT load_extension('{folder}/private.csv')",
        "SELECT sql FROM sqlite_stmt",
        "SELECT getenv('PATH')",
        "SELECT '\0'",
        "SELECT '\ud800'",
        "SELECT ?",
        "SELECT " + "(" * 5000 + "1" + ")" * 4999,
        "SELECT " + "1, " * 100_000 + "1",
        "-- nothing",
        "",
        None,
    ],
    ids=lambda sql: ascii(sql)[:50],
)
def test_refused_and_harmless(plants, verify, tmp_path, sql):
    folder = tmp_path if plants.engine == "postgres" else Path(plants.location).parent
    (folder / "private.csv").write_text("word\nhunter2\n")
    files = sorted(folder.iterdir())
    verdict = verify(TextToSQL(plants.location), sql and sql.format(folder=folder))
    assert (verdict.score, verdict.vote) == (0, None)
    assert verdict.feedback and "hunter2" not in verdict.feedback
    assert sorted(folder.iterdir()) == files
    assert TextToSQL(plants.location).rows("SELECT COUNT(*), SUM(height) FROM plant") == [(6, 235)]


def test_limits(plants):
    domain = TextToSQL(plants.location, limits=Limits(rows=100, bytes=10_000))
    with pytest.raises(QueryError, match="100 rows"):
        domain.rows("SELECT 1 FROM plant a, plant b, plant c")
    with pytest.raises(QueryError, match="10,000 bytes"):
        domain.rows(f"SELECT '{'x' * 2000}' FROM plant")
    with pytest.raises(QueryError, match="10,000 bytes"):
        domain.rows(f"SELECT replace('{'x' * 1000}', 'x', '{'y' * 1000}')")
    with pytest.raises(QueryError, match="timed out"):
        TextToSQL(plants.location, timeout=0.3).rows(f"{FOREVER} SELECT COUNT(*) FROM n")
    assert domain.rows("SELECT COUNT(*) FROM plant WHERE name LIKE '%a%'") == [(4,)]


@pytest.mark.parametrize(
    ("kind", "sql"),
    [
        ("sqlite", "SELECT instr(hex(zeroblob(8000000)), hex(zeroblob(4000000)) || 'x')"),
        ("duckdb", "SELECT levenshtein(repeat('a', 900000), repeat('b', 900000))"),
    ],
)
def test_one_endless_function_call_is_stopped(create, verify, kind, sql):
    assert "timed out" in verify(TextToSQL(create(kind).location, timeout=0.3), sql).feedback


@pytest.mark.parametrize(
    ("kind", "sql"),
    [
        ("sqlite", "SELECT length(hex(zeroblob(400000000)))"),
        ("duckdb", "SELECT length(repeat(name, 400000000)) FROM plant"),
    ],
)
def test_memory_is_capped(create, verify, kind, sql):
    domain = TextToSQL(create(kind).location, limits=Limits(memory=64 * 2**20))
    assert "memory" in verify(domain, sql).feedback
    assert verify(domain, "SELECT printf('%d', 1)").score == 1


@pytest.mark.parametrize(("sql", "named"), [("SELECT tallness FROM plant", "tallness"), ("SELECT 1 FROM plnt", "plnt")])
def test_name_errors_are_given_in_full(plants, verify, sql, named):
    assert named in verify(TextToSQL(plants.location), sql).feedback


def test_syntax_errors_are_given_in_full(plants, verify):
    feedback = verify(TextToSQL(plants.location), "SELECT name FROM plant WHERE GROUP").feedback
    assert "syntax error" in feedback and "GROUP" in feedback


@pytest.mark.parametrize(
    ("kind", "sql"),
    [
        ("sqlite", "SELECT json_extract('{}', name) FROM plant"),
        ("duckdb", "SELECT CAST(name AS INTEGER) FROM plant"),
        ("duckdb", "SELECT error(name) FROM plant"),
        ("duckdb", "SELECT fer FROM (PIVOT plant ON name USING sum(height))"),
        ("postgres", "SELECT CAST(name AS INTEGER) FROM plant"),
        ("postgres", "SELECT name::regclass FROM plant"),
        ("postgres", "SELECT current_setting(name) FROM plant"),
    ],
)
def test_errors_that_may_quote_data_give_their_kind(create, verify, kind, sql):
    verdict = verify(TextToSQL(create(kind).location), sql)
    assert verdict.score == 0
    assert "failed while it ran" in verdict.feedback and "fern" not in verdict.feedback


def test_sqlite_keeps_its_harmless_features(create, verify):
    script = f"""CREATE VIRTUAL TABLE doc USING fts5(body); INSERT INTO doc VALUES ('green fern'), ('secret: x');
        CREATE VIRTUAL TABLE box USING rtree(id, low, high); INSERT INTO box VALUES (1, 0, 1);
        CREATE TABLE long(body TEXT); INSERT INTO long VALUES ('{"x" * 9000}');"""
    domain = TextToSQL(create("sqlite", script).location)
    assert domain.rows("SELECT body FROM doc WHERE doc MATCH 'fern'") == [("green fern",)]
    assert domain.rows("SELECT id FROM box WHERE low < 1") == [(1,)]
    assert domain.rows("SELECT value FROM json_each('[1, 2]')") == [(1,), (2,)]
    assert domain.rows("SELECT length(body || body), length(printf('%s', body)) FROM long") == [(18000, 9000)]
    assert domain.rows("SELECT length(group_concat(name)) FROM (SELECT hex(zeroblob(1500)) name FROM doc)") == [(6001,)]
    assert "secret" not in verify(domain, "SELECT * FROM doc WHERE doc MATCH (SELECT max(body) FROM doc)").feedback
    assert "doc_data" not in domain.prepare({"question": "?"})["schema"]


def test_duckdb_keeps_its_harmless_features(create):
    domain = TextToSQL(create("duckdb").location)
    assert domain.rows("PIVOT (SELECT bed FROM plant) ON bed USING count(*)") == [(1, 3, 2)]
    assert domain.rows("FROM plant SELECT max(id)") == [(6,)]


def test_a_locked_file_is_an_outage(create, verify):
    import duckdb

    database = create("duckdb")
    domain = TextToSQL(database.location)
    with duckdb.connect(database.location), pytest.raises(OutageError, match="read_only=True"):
        verify(domain, "SELECT 1")
    assert verify(domain, "SELECT 1").score == 1


def test_open_files_stay_bounded(tmp_path, verify):
    domain = TextToSQL()
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    for number in range(150):
        with closing(sqlite3.connect(tmp_path / f"{number}.sqlite")) as connection:
            connection.executescript(f"PRAGMA synchronous = OFF; CREATE TABLE t AS SELECT {number} AS n")
    for number in range(150):
        assert domain.rows("SELECT n FROM t", tmp_path / f"{number}.sqlite") == [(number,)]
    assert len(os.listdir("/dev/fd")) <= before + 32  # noqa: PTH208
