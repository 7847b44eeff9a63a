import json
import sqlite3
from contextlib import closing
from pathlib import Path

import datasets
import dspy
import pytest

from aupair_domains.sql import TextToSQL
from aupair_domains.sql.loaders import load_bird, load_spider
from aupair_dspy.errors import DataError, SetupError

QUESTIONS = [
    {"db_id": "shop", "question": "007", "query": "SELECT 7", "sql": {"parsed": []}},
    {"db_id": "zoo", "question": "Any animals?", "query": "SELECT 1", "sql": {"parsed": []}},
]


@pytest.fixture
def spider(tmp_path):
    """Spider's layout, with the database `shop` and without `zoo`."""
    (tmp_path / "database" / "shop").mkdir(parents=True)
    with closing(sqlite3.connect(tmp_path / "database" / "shop" / "shop.sqlite")) as connection:
        connection.execute("CREATE TABLE t (a)")
    (tmp_path / "dev.json").write_text(json.dumps(QUESTIONS))
    return tmp_path


def test_questions_without_a_database_are_left_out_and_counted(spider, caplog, monkeypatch):
    monkeypatch.chdir(spider)
    [example] = load_spider("dev.json")
    assert dict(example.inputs()) == {"question": "007", "database": str(spider / "database/shop/shop.sqlite")}
    assert dict(example.labels()) == {"sql": "SELECT 7"}
    assert "Left out 1 of 2 questions" in caplog.text
    assert "zoo" in caplog.text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"databases": ["shop", "zoo"]}, DataError, "has no .* for zoo"),
        ({"databases": ["shp"]}, DataError, "'shp'.*Choose from: shop, zoo"),
        ({"database_dir": Path(__file__).parent}, DataError, "for shop, zoo.*database_dir="),
        ({"split": "test"}, SetupError, "no split 'test'"),
        ({"source": "spidr/data"}, DataError, "no file or folder"),
        ({"source": None}, SetupError, "not the databases.*database_dir="),
    ],
)
def test_what_is_absent_is_named(spider, options, error, message):
    with pytest.raises(error, match=message):
        load_spider(**{"source": spider} | options)


def test_the_layouts_of_the_hub(spider, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    datasets.Dataset.from_list(QUESTIONS).remove_columns("sql").to_parquet(folder / "validation-00000-of-00001.parquet")
    assert load_spider(folder, database_dir=spider) == load_spider(spider)

    folder = tmp_path_factory.mktemp("hub")
    (folder / "data").mkdir()
    question = {"db_id": "shop", "question": "q", "evidence": None, "SQL": "SELECT 1"}
    (folder / "data/mini_dev_sqlite-00000-of-00001.json").write_text(json.dumps([question]))
    [example] = load_bird(folder, database_dir=spider / "database")
    assert (example.inputs().evidence, example.sql) == ("", "SELECT 1")


def test_the_published_files(shared):
    folder = shared / "data"
    dev, bird = load_spider(folder / "spider"), load_bird(folder / "bird_mini_dev")
    flights = load_spider(folder / "spider", split="train", databases=["flight_1"])
    assert (len(dev), len(bird)) == (972, 52)
    assert {Path(example.database).stem for example in flights} == {"flight_1"}
    assert set(bird[0].inputs()) == {"question", "database", "evidence"}
    domain = TextToSQL()
    for example in dev[::60] + bird[::10] + flights[::20]:
        assert domain.score(example, dspy.Prediction(sql=example.sql)).score == 1, example.sql
