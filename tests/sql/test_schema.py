import itertools
import sqlite3
from contextlib import closing

import pytest

from aupair_domains.sql import TextToSQL
from aupair_dspy import SetupError

SHOP = """
CREATE TABLE customer( -- People who buy
    id INTEGER PRIMARY KEY,
    "Full Name" TEXT -- As on the passport
);
CREATE TABLE "order"(id INTEGER, line INTEGER, customer_id INTEGER REFERENCES customer(id), PRIMARY KEY (id, line));
CREATE TABLE refund(order_id INTEGER, line INTEGER, FOREIGN KEY (order_id, line) REFERENCES "order"(id, line));
CREATE VIEW regulars AS SELECT id FROM customer;
INSERT INTO customer VALUES (1, 'Zebedee');
"""
COMMENTS = """
COMMENT ON TABLE customer IS 'People who buy'; COMMENT ON COLUMN customer."Full Name" IS 'As on the passport';
CREATE SCHEMA archive; CREATE TABLE archive.customer(old_id INTEGER);
"""


@pytest.fixture(scope="module")
def shop(create, engine):
    script = SHOP
    if engine != "sqlite":  # DuckDB takes no comment on a table that others depend on.
        script = SHOP.replace('CREATE TABLE "order"', f'{COMMENTS}CREATE TABLE "order"')
    return create(engine, script)


def schema(domain, question="?", **inputs):
    return domain.prepare({"question": question, **inputs})["schema"]


def shown(text):
    return {line.split()[2] for line in text.splitlines() if line.startswith("CREATE")}


def test_shows_types_keys_comments_and_notes_but_no_rows(shop):
    text = schema(TextToSQL(shop.location, notes="A year starts in April."), evidence="Big means over 9.")
    assert (
        text.splitlines()[0]
        == f"-- { {'sqlite': 'SQLite', 'duckdb': 'DuckDB', 'postgres': 'PostgreSQL'}[shop.engine] } database"
    )
    for part in [
        "id integer primary key",
        "/* as on the passport */); -- people who buy",
        "customer_id integer references customer(id), primary key (id, line)",
        'foreign key (order_id, line) references "order"(id, line)',
        "create view regulars",
        "a year starts in april.",
        "big means over 9.",
    ]:
        assert part in text.lower()
    assert '"Full Name"' in text and "Zebedee" not in text
    assert ("archive.customer" in text) == (shop.engine != "sqlite")


def test_rows_are_shown_on_request(shop):
    assert "-- Row: 1, 'Zebedee'" in schema(TextToSQL(shop.location, sample_rows=2))


def test_tables_narrows(shop):
    assert shown(schema(TextToSQL(shop.location, tables=["ORDER", "refund"]))) == {'"order"', "refund"}
    with pytest.raises(SetupError, match=r"'refunds'.*nearest are: refund"):
        schema(TextToSQL(shop.location, tables=["refunds"]))


def test_tables_may_span_the_examples_databases(shop):
    assert shown(schema(TextToSQL(tables=["plant", "refund"]), database=shop.location)) == {"refund"}


def test_a_stored_pair_keeps_the_tables_of_both_answers(shop):
    domain = TextToSQL(shop.location)
    inputs = {"question": "?", "evidence": "Big means over 9."}
    inputs |= domain.prepare(inputs)

    def kept(*queries):
        return domain.condense(inputs, [{"sql": sql} for sql in queries])["schema"]

    assert shown(kept("SELECT 'refund' AS regulars FROM Customer ORDER BY 1")) == {"customer"}
    assert shown(kept("SELECT FROM refund WHERE (", None, 'SELECT id FROM "order"')) == {"refund", '"order"'}
    assert "Big means" in kept("SELECT 1")


def test_the_users_own_schema_is_kept(shop):
    domain, inputs = TextToSQL(shop.location), {"question": "?", "schema": "my words"}
    assert domain.prepare(inputs)["schema"] == domain.condense(inputs, [{"sql": "SELECT 1"}])["schema"] == "my words"


def warehouse(keys):
    def to(table):
        return f"INTEGER REFERENCES {table}(id)" if keys else "INTEGER"

    areas = itertools.product(["hr", "ops", "fin", "crm", "web"], ["audit", "batch", "queue", "log", "rule"], range(20))
    common = f"id INTEGER PRIMARY KEY, tenant_id {to('tenant')}, name TEXT, status TEXT, total_amount REAL"
    tables = {f"{area}_{kind}_{number}": "created_at TEXT" for area, kind, number in areas} | {
        "customers": "city TEXT",
        "suppliers": "country TEXT",
        "sku": f"supplier_id {to('suppliers')}",
        "hdr": f"customer_id {to('customers')}",
        "ln": f"hdr_id {to('hdr')}, sku_id {to('sku')}",
    }
    creates = (f"CREATE TABLE {name}({common}, {columns});" for name, columns in tables.items())
    return f"BEGIN; CREATE TABLE tenant(id INTEGER PRIMARY KEY); {' '.join(creates)} COMMIT"


@pytest.mark.parametrize(("kind", "keys"), [("sqlite", True), ("sqlite", False), ("duckdb", False), ("postgres", True)])
def test_500_tables_fit_the_budget_with_the_tables_that_join(create, kind, keys):
    location = create(kind, warehouse(keys)).location
    question = "What is the name and status of each customer who bought from a supplier in Peru?"
    text = schema(TextToSQL(location, schema_tokens=600), question)
    assert {"customers", "hdr", "ln", "sku", "suppliers"} <= shown(text)
    assert len(text) <= 600 * 3
    assert len(schema(TextToSQL(location), question)) <= 4000 * 3
    assert shown(schema(TextToSQL(location), "Nothing alike"))


def test_a_table_wider_than_the_budget_keeps_what_is_asked_for(create):
    columns = ", ".join(f"reading_{number} REAL" for number in range(1500))
    database = create("sqlite", f"CREATE TABLE survey({columns}, rainfall REAL, code INTEGER PRIMARY KEY)")
    text = schema(TextToSQL(database.location, schema_tokens=200), "What was the most rainfall?")
    assert "rainfall" in text and "code" in text and "more columns" in text
    assert len(text) <= 600


def test_a_broken_view_is_left_out(create):
    database = create("sqlite")
    with closing(sqlite3.connect(database.location)) as connection:
        connection.executescript("CREATE VIEW broken AS SELECT * FROM gone")
    assert shown(schema(TextToSQL(database.location))) == {"plant"}
