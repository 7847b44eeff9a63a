import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aupair_domains.sql import TextToSQL

QUERY = "SELECT name\nFROM plant\nWHERE bed = 'north'"


def extract(reply):
    return TextToSQL().extract(dspy.Prediction(sql=reply))["sql"]


@pytest.mark.parametrize(
    "reply",
    [
        "{};",
        "  {} ;; \n",
        "```sql\n{}\n```",
        "```SQL\r\n{};\r\n```",
        "```\n{}\n```",
        "```sql {}```",
        "```{}```",
        "~~~postgresql\n{}\n~~~",
        "Here's the query:\n```sql\n{}",
        "{};\n```\nIt's done.",
        "```sql\nSELECT 1\n```\nThat's wrong. Corrected:\n```sql\n{}\n```",
        "SELECT 1;\nOn second thought:\n```sql\n{}\n```",
        "```sql\n{}\n```\nIt returns:\n```\nfern\nmint\n```",
        "Given\n```sql\nCREATE TABLE plant(name TEXT);\n```\nuse\n```sql\n{}\n```",
        "<think>Maybe ```sql\nSELECT 1\n``` but it's not</think>\n{}",
        "<sql>{}</sql>",
        "SQL: {}",
        "Query:\n{};\n\nHere `SELECT name` picks the column.",
        "You can use a SELECT with a filter:\n{}",
        "A SELECT statement does it\n{}",
        "The answer is {}.",
        "{}; Use it as it is",
        "sql\n{}",
        "The answer is {};",
        "Use `{}` for that.",
        "Select the plant's name like this:\n{}",
        "With a filter, it's easy\n\n{}",
        "{};\n\nThis query selects the names; that's all.",
        "{}; Use it as it is.",
        "{}\n\nThis returns each plant's name",
        "{}\nThe query doesn't need a join.",
        "{}\n\n**Explanation:**\n- it filters",
        "{};\n\nExplanation:\n- SELECT name picks the column\n- FROM plant names the table",
        "{}; -- done; delete nothing",
        '"{}"',
    ],
)
def test_finds_the_query(reply):
    assert extract(reply.format(QUERY)) == QUERY


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 WHERE body LIKE '%```sql%'",
        "SELECT 'a;\nThis is text.\n' AS note",
        "SELECT `select x` FROM [it's; here]",
        "SELECT $$a; b$$, E'it\\'s; so'",
        "-- Names of the plants.\nSELECT name -- That is all.\nFROM plant",
        "Select Name\n\nFrom plant\nWhere Height > 1.",
        "SELECT\n  Note as n,\n  It is null\nFROM t",
        "WITH t AS (SELECT 1) SELECT * FROM t",
        "(SELECT 1) UNION (SELECT 2)",
        "FROM plant SELECT name",
        "from plant\nselect name",
        "DELETE FROM plant WHERE id IN (SELECT 1)",
        "insert into plant\nSELECT * FROM plant",
        "CREATE TABLE t AS\nSELECT 1",
        "EXPLAIN SELECT 1",
        "explain verbose\nselect 1",
        "COPY (SELECT 1) TO 'out.csv'",
        "DROP TABLE t; SELECT 1",
        "set role x; SELECT 1",
        "SELECT 1; SELECT 2",
        "SELECT 1; vacuum",
        "SELECT 1; /* and */ Delete from t",
        "SELECT 1; describe t",
        "SELEC name FROM plant",
    ],
)
def test_leaves_sql_whole(sql):
    assert extract(sql) == sql
    assert extract(f"```sql\n{sql}\n```") == sql


def test_no_reply():
    assert extract(None) == ""
    assert TextToSQL().extract(dspy.Prediction()) == {"sql": ""}


PIECES = [
    "SELECT 1",
    "select ",
    "```",
    "```sql\n",
    "\n",
    ";",
    "'",
    '"',
    "`",
    "--",
    "/*",
    "This is it.",
    ":",
    "<sql>",
    " ",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join))
def test_extraction_is_idempotent(reply):
    assert extract(extract(reply)) == extract(reply)
    assert extract(reply) in reply
