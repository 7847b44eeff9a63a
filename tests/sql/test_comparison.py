import itertools
import json
import random
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aupair_domains.sql import TextToSQL

CASES = [json.loads(line) for line in Path(__file__).with_name("sql.jsonl").read_text(encoding="utf-8").splitlines()]
PORTABLE = {
    "TOTAL(1)": "SUM(CAST(1 AS DOUBLE PRECISION))",
    "LIMIT 3)": "LIMIT 3) AS top",
    "`": '"',
    "[seed order]": '"seed order"',
}
# Only SQLite stores text that is not UTF-8.
RUNS = [
    pytest.param(engine, case, id=f"{engine}-{case['name']}")
    for engine in ("sqlite", "duckdb", "postgres")
    for case in CASES
    if engine == "sqlite" or not case["name"].startswith("non_utf8")
]


@pytest.fixture(scope="module")
def database_for(create):
    return cache(create)


@pytest.fixture(scope="module")
def sqlite(database_for):
    return TextToSQL(database_for("sqlite").location)


@pytest.mark.parametrize(("kind", "case"), RUNS)
def test_cases(kind, case, database_for, judge):
    gold, answer = case["gold"], case["pred"]
    if kind != "sqlite" and "```" not in answer:
        for old, new in PORTABLE.items():
            gold, answer = gold.replace(old, new), answer.replace(old, new)
    database = database_for(kind, case["setup"])
    domain = TextToSQL(database.location, timeout=0.5 if "runaway" in case["name"] else 30)
    before = Path(database.location).read_bytes() if kind != "postgres" else domain.rows(gold)
    score = judge(domain, gold, answer).score
    assert score == 1 if case["match"] else score <= 0.3
    assert before == (Path(database.location).read_bytes() if kind != "postgres" else domain.rows(gold))


BY_HEIGHT = "SELECT name FROM plant ORDER BY height"


@pytest.mark.parametrize(
    ("gold", "answer", "match"),
    [
        (f"{BY_HEIGHT} LIMIT 1", f"{BY_HEIGHT}, name DESC LIMIT 1", True),
        (f"{BY_HEIGHT} LIMIT 2", f"{BY_HEIGHT}, name DESC LIMIT 2", True),
        (f"{BY_HEIGHT} LIMIT 1", "SELECT 'basil'", False),
        (f"{BY_HEIGHT} LIMIT 2", "SELECT 'sage' UNION ALL SELECT 'sage'", False),
        (f"{BY_HEIGHT} LIMIT 1", "SELECT name FROM plant WHERE height = 25", False),
        (f"{BY_HEIGHT} LIMIT 2 OFFSET 2", f"{BY_HEIGHT}, name DESC LIMIT 2 OFFSET 2", True),
        (f"{BY_HEIGHT} LIMIT 2 OFFSET 1 + 1", f"{BY_HEIGHT}, name LIMIT 2 OFFSET 2", True),
        (f"{BY_HEIGHT} LIMIT 2 OFFSET 2", f"{BY_HEIGHT} LIMIT 2", False),
        (f"{BY_HEIGHT} DESC LIMIT 4", f"{BY_HEIGHT} DESC, name DESC LIMIT 4", True),
        (f"{BY_HEIGHT} -- shortest first", f"{BY_HEIGHT}, name DESC;", True),
        (f"{BY_HEIGHT} LIMIT 1", "SELECT name, id FROM plant ORDER BY height LIMIT 1", False),
        ("SELECT name, id FROM plant ORDER BY height LIMIT 1", "SELECT 6, 'sage'", True),
        ("SELECT name, id FROM plant ORDER BY height LIMIT 1", "SELECT 2, 'sage'", False),
        ("SELECT name FROM plant ORDER BY id * 0 LIMIT 1", "SELECT 'yucca'", False),
        ("SELECT name FROM plant ORDER BY id * 0", "SELECT name FROM plant ORDER BY name", True),
        ("SELECT name FROM plant ORDER /* a */ BY id", "SELECT name FROM plant ORDER BY name", False),
        ("SELECT name FROM plant WHERE bed > 'a'ORDER BY\"id\"", "SELECT name FROM plant ORDER BY name", False),
        ("SELECT name FROM plant /* ORDER BY id */", "SELECT name FROM plant ORDER BY name", True),
        ("SELECT * FROM plant ORDER BY 4", "SELECT * FROM plant ORDER BY height, id DESC", True),
        (
            "SELECT name, -height AS id FROM plant ORDER BY id",
            "SELECT name, -height FROM plant ORDER BY plant.id",
            False,
        ),
        (
            "SELECT name FROM plant ORDER BY price NULLS FIRST",
            "SELECT name FROM plant ORDER BY price NULLS LAST",
            False,
        ),
        (
            "SELECT name FROM plant ORDER BY price NULLS FIRST",
            "SELECT name FROM plant ORDER BY price NULLS FIRST, id DESC",
            True,
        ),
        (
            "SELECT DISTINCT bed, height FROM plant ORDER BY height",
            "SELECT height, bed FROM plant GROUP BY 1, 2 ORDER BY 1, 2 DESC",
            True,
        ),
        (
            "SELECT name, height FROM plant WHERE id < 4 UNION SELECT name, height FROM plant ORDER BY 2",
            "SELECT name, height FROM plant ORDER BY height, name DESC",
            True,
        ),
        (
            "SELECT name FROM plant WHERE id < 4 UNION SELECT name FROM plant ORDER BY 1",
            "SELECT name FROM plant ORDER BY name DESC",
            False,
        ),
        (
            "WITH t AS (SELECT * FROM plant ORDER BY id LIMIT 6) SELECT name FROM t",
            "SELECT name FROM plant ORDER BY name",
            True,
        ),
        ("SELECT 10000001", "SELECT 10000002", False),
        ("SELECT 10000001, 0.5", "SELECT 0.5, 10000002", False),
        ("SELECT 10000001", "SELECT CAST(10000002 AS DOUBLE PRECISION)", False),
        ("SELECT 9007199254740993", "SELECT 9007199254740992", False),
        ("SELECT 0", "SELECT CAST(0.1 AS DOUBLE PRECISION) + 0.2 - 0.3", True),
        ("SELECT 0", "SELECT 1e-9", False),
        ("SELECT 1e-20", "SELECT 2e-20", False),
        ("SELECT AVG(height) FROM plant", "SELECT SUM(height) / 6.0 FROM plant", True),
        ("SELECT ''", "SELECT NULL", False),
        ("SELECT 'a'", "SELECT 'A'", False),
        ("SELECT 1 = 1", "SELECT 1", True),
        ("SELECT id, id FROM plant", "SELECT id, height FROM plant", False),
    ],
)
def test_kinds(plants, judge, gold, answer, match):
    assert (judge(TextToSQL(plants.location), gold, answer).score == 1) == match


@pytest.mark.parametrize("kind", ["duckdb", "postgres"])
@pytest.mark.parametrize(
    ("gold", "answer", "match"),
    [
        ("SELECT 12345678.01::numeric(12, 2)", "SELECT 12345678.02::numeric(12, 2)", False),
        ("SELECT 0.10::numeric(12, 2)", "SELECT 0.1::float8", True),
        ("SELECT 0.33333333::numeric(12, 8)", "SELECT 0.3333333333::numeric(12, 10)", True),
        ("SELECT DATE '2024-03-01'", "SELECT date_trunc('month', DATE '2024-03-09')", True),
        ("SELECT DATE '2024-03-01'", "SELECT TIMESTAMP '2024-03-01 00:00:01'", False),
        ("SELECT DATE '2024-03-01'", "SELECT '2024-03-01'", False),
        ("SELECT TIMESTAMPTZ '2024-03-01 12:00+02'", "SELECT TIMESTAMPTZ '2024-03-01 10:00+00'", True),
        ("SELECT 'infinity'::date, 1", "SELECT 1, 'infinity'::date", True),
        ("SELECT 'NaN'::float8, 'Infinity'::float8", "SELECT 'Infinity'::float8, 'NaN'::float8", True),
        ("SELECT 'NaN'::float8", "SELECT NULL", False),
        ("SELECT ARRAY[0.3::float8, 1]", "SELECT ARRAY[0.1::float8 + 0.2::float8, 1]", True),
        ("SELECT ARRAY[1, 2]", "SELECT ARRAY[2, 1]", False),
        (f"({BY_HEIGHT})", f"{BY_HEIGHT} DESC", False),
        (f"({BY_HEIGHT})", f"{BY_HEIGHT}, name DESC", True),
        (f"{BY_HEIGHT} OFFSET 1 ROWS FETCH FIRST 1 ROW ONLY", "SELECT 'sage'", True),
        (
            "SELECT DISTINCT ON (bed) name FROM plant ORDER BY bed, id",
            "SELECT name FROM plant WHERE id IN (1, 2, 4)",
            False,
        ),
        (
            "SELECT name, to_json(id) FROM plant ORDER BY height",
            "SELECT name, to_json(id) FROM plant ORDER BY height, name DESC",
            True,
        ),
    ],
)
def test_typed_values_and_clauses(kind, database_for, judge, gold, answer, match):
    assert (judge(TextToSQL(database_for(kind).location), gold, answer).score == 1) == match


def test_ties_follow_the_columns_collation(create, judge):
    script = "CREATE TABLE t(word TEXT COLLATE NOCASE); INSERT INTO t VALUES ('a'), ('A'), ('b'), ('B')"
    domain = TextToSQL(create("sqlite", script).location)
    assert judge(domain, "SELECT word FROM t ORDER BY word", "VALUES ('A'), ('a'), ('B'), ('b')").score == 1
    assert judge(domain, "SELECT word FROM t ORDER BY word", "VALUES ('A'), ('B'), ('a'), ('b')").score < 1


def test_a_tie_at_the_cut_may_be_long(sqlite, judge):
    numbers = "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 5000) SELECT i FROM n"
    assert judge(sqlite, f"{numbers} ORDER BY i / 3000 LIMIT 5, 1", "SELECT 2999").score == 1
    assert judge(sqlite, f"{numbers} ORDER BY i / 3000 LIMIT 5, 1", "SELECT 3000").score < 1


def values(rows):
    spelled = (", ".join("NULL" if value is None else repr(value) for value in row) for row in rows)
    return "VALUES " + ", ".join(f"({row})" for row in spelled)


def loops(*sizes):
    starts = list(itertools.accumulate(sizes, initial=0))
    edges = [(at + i, at + (i + 1) % size) for at, size in zip(starts, sizes, strict=False) for i in range(size)]
    return [[int(column in edge) for column in range(starts[-1])] for edge in edges]


def shuffled(rows, seed):
    chance = random.Random(seed)
    order = chance.sample(range(len(rows[0])), len(rows[0]))
    return chance.sample([[row[place] for place in order] for row in rows], len(rows))


@pytest.mark.parametrize(
    ("ours", "theirs", "match"),
    [((60,), (60,), True), ((60,), (30, 30), False), ((3, 3, 4, 5, 6, 6), (6, 5, 3, 6, 4, 3), True)],
)
def test_wide_results_whose_columns_all_look_alike(sqlite, judge, ours, theirs, match):
    verdict = judge(sqlite, values(shuffled(loops(*ours), 1)), values(shuffled(loops(*theirs), 2)))
    assert (verdict.score == 1) == match


def tables(cell, width, height):
    return st.lists(st.lists(cell, min_size=width, max_size=width), min_size=height, max_size=height)


def same_cell(a, b):
    return a == b or (isinstance(a, float) and isinstance(b, float) and abs(a - b) <= 1e-6 * max(a, b))


# Each float is close to its neighbours but not to theirs, so rounding or sorting would misjudge.
CELLS = st.sampled_from([[0, 1], [1.5, 1.500001, 1.500002, 1.500003], [None, "1", 1, 1.5, 1.500001]])


@given(data=st.data(), cells=CELLS, width=st.integers(1, 3), height=st.integers(1, 4))
def test_agrees_with_trying_every_order(sqlite, judge, data, cells, width, height):
    gold = data.draw(tables(st.sampled_from(cells), width, height))
    answer = shuffled(gold, data.draw(st.integers(0, 99)))
    for _ in range(data.draw(st.integers(0, 3))):
        row, place = data.draw(st.integers(0, height - 1)), data.draw(st.integers(0, width - 1))
        answer[row][place] = data.draw(st.sampled_from(cells))
    expected = any(
        all(same_cell(a[i], b[j]) for a, b in zip(gold, rows, strict=True) for i, j in enumerate(columns))
        for columns in itertools.permutations(range(width))
        for rows in itertools.permutations(answer)
    )
    assert (judge(sqlite, values(gold), values(answer)).score == 1) == expected


@given(data=st.data(), rows=tables(st.integers(0, 2), 2, 5), first=st.integers(0, 2), count=st.integers(1, 5))
def test_exactly_the_valid_sorts_match(sqlite, judge, data, rows, first, count):
    rows = [*rows, [3, 0]]
    gold = f"SELECT column2 FROM ({values(rows)}) ORDER BY column1 LIMIT {count} OFFSET {first}"
    sorts = (sorted(order, key=lambda row: row[0]) for order in itertools.permutations(rows))
    valid = {tuple(row[1] for row in order[first : first + count]) for order in sorts}
    answer = data.draw(st.sampled_from(sorted(valid)) | st.permutations(min(valid)).map(tuple))
    if len({row[1] for row in rows}) > 1:
        assert (judge(sqlite, gold, values([value] for value in answer)).score == 1) == (answer in valid)


@given(rows=tables(st.sampled_from([None, 0, 1, 2.5, "a"]), 3, 4), seed=st.integers(0, 99))
def test_votes_ignore_the_order_of_rows_and_columns(sqlite, verify, rows, seed):
    vote = verify(sqlite, values(rows)).vote
    assert verify(sqlite, values(shuffled(rows, seed))).vote == vote
    assert verify(sqlite, values([*rows, rows[0]])).vote != vote


def test_nearer_answers_get_more_credit(sqlite, judge):
    gold = "SELECT name FROM plant WHERE id < 5"
    answers = ["SELECT nothing", "SELECT 'oak'", "SELECT 'fern'", "SELECT name FROM plant WHERE id < 4"]
    scores = [judge(sqlite, gold, answer).score for answer in answers]
    assert scores == sorted(set(scores))
    assert scores[0] == 0 and scores[-1] <= 0.3


def test_agreement_with_spider(shared, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import spider_agreement

    cases = spider_agreement.load(shared)
    verdicts = spider_agreement.matches(TextToSQL(), cases)
    assert len(cases) == 972
    differences = [case.index for case, ours in zip(cases, verdicts, strict=True) if ours != case.spider]
    assert len(differences) <= 5
    assert set(differences) <= {311, 312, 547, 740, 741}
