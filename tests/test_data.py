import csv
import gzip
import io
import json
import socket

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aupair_dspy.data import load_examples
from aupair_dspy.errors import DataError, SetupError

ROWS = [
    {"question": "How many users?", "sql": "SELECT count(*) FROM users;"},
    {"question": 'Names, ages; of "Zoë" | all', "sql": "SELECT a, b, c || 'x'\n  FROM \"t\";"},
]
LOOKALIKES = ["007", "NULL", "NA", "1e5", "true", "2024-01-02", "2024-01-02T03:04:05", "1.10", "9" * 30, "[1]"]


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    """Fail a test in which anything looks up a host, even if the failure is swallowed."""
    asked = []

    def refuse(host, *args, **kwargs):
        asked.append(host)
        raise OSError("no network in tests")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert not asked


@pytest.fixture
def read(tmp_path):
    def read(content, name="q.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, **options)

    return read


def load(source, **options):
    return [dict(example) for example in load_examples(source, **{"inputs": ["question"], "labels": ["sql"]} | options)]


def table(rows=ROWS, header=("question", "sql"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


SAVED_AS = {
    "plain.csv": table(),
    "bom.csv": "\ufeff" + table(quoting=csv.QUOTE_ALL),
    "windows.CSV": table().replace("\n", "\r\n"),
    "old mac.csv": table().replace("\n", "\r"),
    "semicolons [1].csv": table(delimiter=";"),
    "tabs.csv": table(delimiter="\t"),
    "commas.tsv": table(),
    "pipes.txt": table(delimiter="|"),
    "stated.csv": "sep=^\n" + table(delimiter="^"),
    "header.csv": table(header=(" Question ", "SQL\xa0")),
    "title.csv": 'Our 5" questions, with SQL;;\n"Exported\ntoday";;\n;;\n' + table(delimiter=";"),
    "empty rows.csv": "\n,\n" + table(ROWS[:1]) + "\n  \n,,,\n" + table(ROWS[1:]).split("\n", 1)[1] + ",\n\n",
    "empty columns.csv": table([{"a": "", **row, "b": "", "c": ""} for row in ROWS], ("", "question", "sql", "", "")),
    "side notes.csv": table([{**ROWS[0], "a": "check"}, {**ROWS[1], "a": ""}], ("question", "sql", "")),
    "short rows.csv": table([{**ROWS[0], "a": "check"}, ROWS[1]], ("question", "sql", "notes")),
    "trailing comma.csv": table([{**ROWS[0], "a": ""}, ROWS[1]]),
    "unused twins.csv": table([{**row, "a": "1", "b": "2"} for row in ROWS], ("question", "sql", "n", "n")),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '" , "').replace('users;"', 'users;" '),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "list.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "lines.json": lines(ROWS),
    "list.jsonl": json.dumps(ROWS),
    "gaps.JSONL": lines(ROWS).replace("}\n", "}\r\n \n{}\n"),
    "wrapped.json": json.dumps({"version": 1, "authors": [{"name": "x"}], "data": ROWS}),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in ROWS)) for name in ROWS[0]}),
    "keys.jsonl": lines([{"Question ": ROWS[0]["question"], "SQL": ROWS[0]["sql"]}, ROWS[1]]),
    "raw line breaks.json": json.dumps(ROWS).replace("\\n", "\n"),
    "packed.jsonl.gz": gzip.compress(lines(ROWS).encode()),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them_give_the_same_examples(read, name):
    assert read(SAVED_AS[name], name) == ROWS


BROKEN = [
    ("q.csv", "question,sql\nq,SELECT 1\nq,SELECT a,b FROM t\n", "row 3: it has 3 cells, but the header has 2"),
    ("q.csv", "question,sql,notes\nq,SELECT 1,\nq,SELECT a,b FROM t,\n", "row 3: it has 4 cells"),
    ("q.csv", "question,sql,notes,by\nq,SELECT 1,,\nq,SELECT a,b FROM t,,\n", "row 3: it has 5 cells"),
    ("q.csv", "question,sql,notes\nq,SELECT 1\nq,SELECT a, b FROM t\n", "row 3: a ',' in it seems"),
    ("q.csv", "question,sql,notes\nq,SELECT a, b FROM t,\n", "row 2: a ',' in it seems"),
    ("q.csv", "question,sql,\nq,SELECT 1,\nq,SELECT a, b FROM t\n", "row 3: a ',' in it seems"),
    ("q.csv", "question,sql\nq,SELECT a\nFROM t\n", "row 3: it has 1 cell,"),
    ("q.csv", 'question,sql\nq,"SELECT\n1"\nq,a,b\nq,c,d\n', r"(?s)2 rows.*row 3 \(line 4\).*row 4 \(line 5\)"),
    ("q.csv", 'question,sql\nq,"SELECT 1\nr,SELECT 2\n', "row 2: a quote is not closed"),
    ("q.csv", 'question,sql\nq,"SELECT 1\nr,"SELECT 2"\n', "row 2: a quote is not closed"),
    ("q.csv", 'question,sql\nq,"SELECT 1', "row 2: a quote is not closed"),
    ("q.csv", 'question,sql\nq,"SELECT "a" FROM t"\n', "row 2: .* text follows a closing quote"),
    ("q.csv", "question,sql,sql\nq,a,b\n", "row 1: the columns 'sql', 'sql' could each be 'sql'"),
    ("q.csv", "Title\nquestion;query\nq;a\n", "row 2: there is no column 'sql'; found 'question', 'query'.*columns="),
    ("q.csv", "question,sql\nq,a\n,b\n", "row 3: 'question' is blank"),
    ("q.csv", "question,sql\n,\n", "no examples"),
    ("q.csv", "\ufeff\n", "empty"),
    ("q.csv", table().encode("cp1252"), "line 3: it is not utf-8 text.*encoding='cp1252'"),
    ("q.csv", table().encode("utf-16"), "'utf-16'"),
    ("q.xlsx", b"PK\x03\x04", "workbook.*CSV UTF-8"),
    ("q.doc", "text", r"End it in \.csv"),
    ("q.parquet", "text", "not a usable Parquet file"),
    ("q.csv.gz", gzip.compress(table().encode())[:-9], "damaged"),
    ("q.jsonl", lines(ROWS) + '{"question": "q",}\n', "line 3, column 18: not valid JSON"),
    ("q.jsonl", lines([ROWS[0], {"question": "q"}]), "line 2: there is no column 'sql'"),
    ("q.jsonl", lines(ROWS) + '{"question": "q", "sql": "a", "sql": "b"}', "line 3: .*'sql' more than once"),
    ("q.json", json.dumps([ROWS[0], "text"]), "item 2: expected an object"),
    ("q.json", json.dumps({"train": ROWS, "test": ROWS}), "several splits.*'train', 'test'"),
    ("q.json", json.dumps({"question": ["a", "b"], "sql": ["c"]}), "differ in length"),
    ("q.json", "[" * 200_000, "nested too deeply"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_or_ambiguous_file_is_refused_with_its_row_and_cause(read, name, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(content, name)
    assert name in str(caught.value)


@pytest.mark.parametrize("kind", ["csv", "json", "jsonl", "parquet"])
@pytest.mark.parametrize("in_folder", [False, True])
def test_text_stays_text(tmp_path, kind, in_folder):
    for number, text in enumerate(LOOKALIKES):
        rows = [{"question": text, "sql": text}] * 2
        path = tmp_path / str(number) / f"train.{kind}"
        path.parent.mkdir()
        if kind == "parquet":
            datasets.Dataset.from_list(rows).to_parquet(path)
        else:
            path.write_text({"csv": table, "json": json.dumps, "jsonl": lines}[kind](rows))
        assert load(path.parent if in_folder else path) == rows


def test_json_values_keep_their_own_types(read):
    values = [2**70 + 1, 1, 1.0, "1", False, 0, [{"input": "1\n", "output": "007"}], ["a"], {"a": 1}, {"b": "2"}]
    rows = [{"question": "line\u2028separator", "sql": value} for value in values]
    assert repr(read(lines(rows), "q.jsonl")) == repr(rows)


CELL = st.text(st.sampled_from([*"ab1 ,;|\t\"'\n\\é\x0c\u2028"]), max_size=12).map(str.strip).filter(bool)


@given(
    rows=st.lists(
        st.builds(lambda question, sql: {"question": question, "sql": sql}, CELL, CELL), min_size=1, max_size=5
    ),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "\ufeff", "A title, with; marks\n\n"]),
)
def test_any_table_that_a_program_wrote_comes_back_unchanged(tmp_path_factory, rows, separator, quoting, title):
    path = tmp_path_factory.mktemp("table") / "q.csv"
    path.write_bytes((title + table(rows, delimiter=separator, quoting=quoting)).encode())
    assert load(path) == rows


@given(body=st.text(st.sampled_from([*'a ,;"\n{}[]:\0']), max_size=30), name=st.sampled_from(["q.csv", "q.json"]))
def test_any_text_gives_examples_or_a_data_error(tmp_path_factory, body, name):
    path = tmp_path_factory.mktemp("noise") / name
    path.write_text("question,sql\n" * (name == "q.csv") + body)
    try:
        assert all(row["question"].strip() for row in load(path))
    except DataError as error:
        assert name in str(error)


def test_a_one_column_file_keeps_its_separators(read):
    text = 'Question\nNames, ages; all\n"Two\nlines, ""quoted"""\n"Best" ones\n'
    expected = ["Names, ages; all", 'Two\nlines, "quoted"', '"Best" ones']
    assert read(text, labels=None) == [{"question": question} for question in expected]


def test_a_title_may_be_the_name_of_the_only_input(read):
    assert read("Question\n\n" + table(), labels=None) == ROWS


def test_a_tsv_file_without_quoting_keeps_its_quotes(read):
    rows = read('question\tsql\n"Best" products?\tSELECT "a", b FROM t\n', "q.tsv")
    assert rows == [{"question": '"Best" products?', "sql": 'SELECT "a", b FROM t'}]


def test_long_and_indented_cells_are_kept(read):
    rows = [{"question": "1, " * 400_000 + "1", "sql": "    if a:\n        b\n"}]
    assert read(table(rows)) == rows


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_can_be_named(read, encoding):
    assert read(table().encode(encoding), encoding=encoding) == ROWS


def test_inputs_are_set_and_other_columns_are_labels_by_default():
    rows = [{"Ask": "q", "Gold\nQuery": "s", "Hint-Text": "h", "": "index"}]
    [example] = load_examples(rows, inputs="question", columns={"question": "ask", "sql": "gold query"})
    assert dict(example.inputs()) == {"question": "q"}
    assert dict(example.labels()) == {"sql": "s", "hint_text": "h"}


def test_an_exact_column_name_beats_a_similar_one(read):
    assert read("question,SQL,sql\nq,a,b\n") == [{"question": "q", "sql": "b"}]
    assert read("question,SQL,sql\nq,a,b\n", columns={"sql": "SQL"}) == [{"question": "q", "sql": "a"}]


def test_optional_fields_are_left_out_where_absent_or_blank(tmp_path):
    path = tmp_path / "q.csv"
    path.write_text("question,sql,evidence\na,1,hint\nb,2,\n")
    optional = ["evidence", "database"]
    examples = load_examples(path, inputs=["question", *optional], labels=["sql"], optional=optional)
    assert [dict(example.inputs()) for example in examples] == [
        {"question": "a", "evidence": "hint"},
        {"question": "b"},
    ]


def test_a_blank_label_is_kept_and_logged(read, caplog):
    assert read("question,sql\na,1\nb,\n")[1] == {"question": "b", "sql": ""}
    assert "'sql' is blank in row 3" in caplog.text


def test_a_cell_can_hold_a_json_list(read):
    cells = ['["assert f(1) == 2"]', '[{"input": "007", "output": "7"}]', "assert f(1) == [2]"]
    options = {"labels": ["tests"], "lists": ["tests"]}
    rows = read(table([{"a": "q", "b": cell} for cell in cells], ("question", "tests")), **options)
    assert [row["tests"] for row in rows] == [["assert f(1) == 2"], [{"input": "007", "output": "7"}], cells[2]]
    with pytest.raises(DataError, match="row 2: 'tests' is not a JSON list"):
        read("question,tests\nq,[assert f(1)]\n", **options)


@pytest.mark.parametrize(
    "options",
    [{"inputs": []}, {"labels": ["question"]}, {"columns": {"query": "sql"}}, {"optional": ["x"]}, {"lists": ["x"]}],
)
def test_contradictory_arguments_are_refused(options):
    with pytest.raises(SetupError):
        load(ROWS, **options)


def test_objects_of_datasets(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=data.select([0]), test=data.select([1]))
    splits.save_to_disk(tmp_path)
    assert load(data) == load(data.with_format("pandas")) == load(data.to_iterable_dataset()) == ROWS
    assert load(splits, split="test") == load(tmp_path, split="test") == ROWS[1:]
    with pytest.raises(DataError, match="several splits"):
        load(splits)
    with pytest.raises(DataError, match="no split 'test'"):
        load(data, split="test")


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_hub_layout_is_read_afresh_quietly_and_without_a_cache(tmp_path, monkeypatch, capfd, kind):
    cache, folder = tmp_path / "cache", tmp_path / "repository"
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    folder.mkdir()
    files = [{"split": split, "path": f"{split}.{kind}"} for split in ("train", "test")]
    configs = [{"config_name": "main", "data_files": files}, {"config_name": "other", "data_files": files[:1]}]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for rows in (ROWS, ROWS[::-1]):
        for file, row in zip(files, rows, strict=True):
            getattr(datasets.Dataset.from_list([row]).to_pandas(), f"to_{kind}")(folder / file["path"], index=False)
        capfd.readouterr()
        assert load(folder, config="main", split="test") == load(folder / f"test.{kind}") == rows[1:]
        assert capfd.readouterr() == ("", "")
    assert not cache.exists()
    assert len(list(folder.iterdir())) == 3
    with pytest.raises(DataError, match=r"no split 'dev'.*'train', 'test'"):
        load(folder, config="main", split="dev")
    with pytest.raises(DataError, match=r"main.*other"):
        load(folder, config="absent", split="test")


@pytest.mark.parametrize("source", ["questions.csv", "dta/questions.cvs", "data/questions", "./a/b", "a/b/c", "csv"])
@pytest.mark.parametrize("split", [None, "train"])
def test_a_mistyped_path_is_not_looked_up_on_the_hub(tmp_path, monkeypatch, source, split):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(DataError, match="no such file"):
        load(source, split=split)


def test_a_hub_name_needs_a_split_or_a_prefix(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(DataError, match=r"no such file.*split="):
        load("owner/name-v1.5")
    for source, split in [("owner/name-v1.5", "train"), ("hf://datasets/owner/name-v1.5", None)]:
        with pytest.raises(DataError, match=r"cannot be loaded.*owner/name-v1\.5.*Offline"):
            load(source, split=split)
