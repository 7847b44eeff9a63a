import copy
import gc
import pickle
import shutil
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import dspy
import pytest

from aupair_domains.sql import Limits, QueryError, TextToSQL
from aupair_dspy import DataError, SetupError

COUNT = "SELECT COUNT(*) FROM plant"


def test_verify_ranks_errors_below_no_rows_below_rows(plants, verify):
    domain = TextToSQL(plants.location)
    queries = [
        "SELECT tallness FROM plant",
        "SELECT name FROM plant WHERE id > 9",
        "```sql\nSELECT name FROM plant\n```",
    ]
    verdicts = [verify(domain, sql) for sql in queries]
    assert [verdict.score for verdict in verdicts] == [0, 0.5, 1]
    assert not any(verdict.accepted for verdict in verdicts)
    assert "fern" not in repr(verdicts)


def test_equal_results_vote_together(plants, verify):
    domain = TextToSQL(plants.location)
    queries = [COUNT, "SELECT 6.0", "SELECT (CAST(0.1 AS DOUBLE PRECISION) + 0.2) * 20", "SELECT '6'", "SELECT 6.001"]
    votes = [verify(domain, sql).vote for sql in queries]
    assert votes[0] == votes[1] == votes[2]
    assert len(set(votes)) == 3


def test_rows(plants):
    domain = TextToSQL()
    domain.rows(COUNT, plants.location).clear()
    assert domain.rows(COUNT, plants.location) == [(6,)]
    with pytest.raises(QueryError, match="read-only"):
        domain.rows("DELETE FROM plant", plants.location)


def test_threads_and_copies(plants, judge):
    domain = TextToSQL(plants.location)
    copies = [domain, copy.deepcopy(domain), pickle.loads(pickle.dumps(domain))]
    with ThreadPoolExecutor(16) as pool:
        scores = pool.map(lambda n: judge(copies[n % 3], COUNT, f"SELECT {n % 8} + 0 * {n}").score, range(48))
        assert [score == 1 for score in scores] == [n % 8 == 6 for n in range(48)]


def test_changes_to_data_and_schema_are_seen(create, engine, judge):
    database = create(engine)
    domain = TextToSQL(database.location)
    for height in range(3):
        database.execute(f"UPDATE plant SET height = {height}; CREATE TABLE extra{height}(id INTEGER)")
        assert judge(domain, "SELECT MAX(height) FROM plant", f"SELECT {height}").score == 1
        assert f"extra{height}" in domain.prepare({"question": "?"})["schema"]


@pytest.mark.parametrize("journal", ["WAL", "DELETE"])
def test_quick_commits_by_an_open_writer_are_seen(create, journal):
    database = create("sqlite")
    domain = TextToSQL(database.location)
    with closing(sqlite3.connect(database.location, isolation_level=None)) as writer:
        writer.executescript(f"PRAGMA journal_mode = {journal}; PRAGMA synchronous = OFF")
        for height in range(20):
            writer.execute("UPDATE plant SET height = ?", [height])
            assert domain.rows("SELECT MAX(height) FROM plant") == [(height,)]


def test_a_moved_link_is_followed(create, tmp_path):
    link = tmp_path / "latest"
    domain = TextToSQL(link)
    for number, kind in enumerate(["sqlite", "duckdb", "sqlite"]):
        link.unlink(missing_ok=True)
        link.symlink_to(create(kind, f"CREATE TABLE t AS SELECT {number} AS n").location)
        assert domain.rows("SELECT n FROM t") == [(number,)]


def test_a_reference_runs_once(create, judge):
    # The view hides that it is random, so a second run would give another number.
    domain = TextToSQL(create("sqlite", "CREATE VIEW v AS SELECT random() AS n").location)
    with ThreadPoolExecutor(16) as pool:
        (number,) = set(pool.map(lambda _: domain.rows("SELECT n FROM v")[0][0], range(32)))
    assert judge(domain, "SELECT n FROM v", f"SELECT {number}").score == 1
    for other in range(300):
        domain.rows(f"SELECT {other}")
    assert judge(domain, "SELECT n FROM v", f"SELECT {number}").score == 1
    assert domain.rows("SELECT random()") != domain.rows("SELECT random()")


def test_a_crowd_of_callers_leaves_nothing_behind(create):
    location = create("sqlite").location
    gc.collect()
    before = open_files()
    domain = TextToSQL(location)

    def serve(numbers):
        with ThreadPoolExecutor(200) as pool:
            rows = pool.map(lambda n: domain.rows(f"SELECT {n}, name FROM plant")[0][0], numbers)
            assert list(rows) == list(numbers)
        gc.collect()
        return sys.getallocatedblocks()

    early = serve(range(1000))
    assert serve(range(1000, 10_000)) - early < 9000  # Keeping each result would take twenty times that.
    assert open_files() - before <= 32 + 2  # The connections, and the pipes to the worker that read the header.
    domain = None
    gc.collect()
    assert open_files() - before <= 2


def open_files():
    return len(list(Path("/dev/fd").iterdir()))


@pytest.mark.parametrize("kind", ["sqlite", "duckdb"])
def test_paths_and_urls(create, kind, tmp_path, monkeypatch):
    odd = Path(shutil.copy(create(kind).location, tmp_path / "my #1 50%.db"))
    plain = Path(shutil.copy(odd, tmp_path / "plain.db"))
    monkeypatch.chdir(tmp_path)
    for location in [odd, odd.name, odd.as_uri(), f"{kind}:///plain.db", f"{kind}:///{plain}", f"{kind}://{plain}"]:
        assert TextToSQL(location).rows(COUNT) == [(6,)]


def test_an_examples_database_comes_before_the_domains(create):
    domain = TextToSQL(create("sqlite").location)
    other = create("duckdb", "CREATE TABLE plant AS SELECT 1 AS id").location
    for database, answer in [(Path(other), "SELECT 1"), (None, "SELECT 6"), (float("nan"), "SELECT 6")]:
        example = dspy.Example(question="?", database=database, sql=COUNT)
        assert domain.score(example, dspy.Prediction(sql=answer)).score == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"Question": "?", "sql": COUNT}, "`question`.*Question"),
        ({"question": "?", "query": COUNT}, "`sql`.*query"),
        ({"question": "?", "sql": "SELECT tallness FROM plant"}, "tallness"),
        ({"question": "?", "sql": "DELETE FROM plant"}, "read-only"),
        (
            {
                "question": "?",
                "sql": "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n) SELECT MAX(i) FROM n",
            },
            "timed out",
        ),
    ],
)
def test_check_names_the_fault(plants, fields, message):
    domain = TextToSQL(plants.location, timeout=0.3 if message == "timed out" else 30)
    with pytest.raises(DataError, match=message):
        domain.check(dspy.Example(**fields))


@pytest.mark.parametrize("name", ["absent.db", "absent.sqlite", "absent.duckdb", "text.db", "text.sqlite", "."])
def test_a_missing_database_is_reported_and_not_created(tmp_path, name):
    for each in ("text.db", "text.sqlite"):
        (tmp_path / each).write_text("question,sql\n" * 20)
    with pytest.raises(DataError, match=tmp_path.name):
        TextToSQL(tmp_path / name).check(dspy.Example(question="?", sql="SELECT 1"))
    assert len(list(tmp_path.iterdir())) == 2


def test_no_database():
    with pytest.raises(DataError, match="no database"):
        TextToSQL().check(dspy.Example(question="?", sql="SELECT 1"))


@pytest.mark.parametrize("options", [{"timeout": 0}, {"tables": []}, {"schema_tokens": 0}, {"sample_rows": -1}])
def test_bad_settings(options):
    with pytest.raises(SetupError, match=next(iter(options))):
        TextToSQL(**options)


def test_bad_limits():
    with pytest.raises(SetupError, match="rows"):
        Limits(rows=0)
