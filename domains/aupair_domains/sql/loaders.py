"""Spider and BIRD as examples for `TextToSQL`."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aupair_dspy.data import Fields, find_local, read_records
from aupair_dspy.errors import DataError, SetupError

if TYPE_CHECKING:
    import dspy

logger = logging.getLogger(__name__)

_SPIDER = "hf://datasets/xlangai/spider"
_SPIDER_FILES = {"validation": ("dev.json",), "train": ("train_spider.json", "train_spider_subset.json")}
_BIRD = "hf://datasets/birdsql/bird_mini_dev"
_BIRD_FILES = ("mini_dev_sqlite.json", "dev.json", "train.json")
_DATABASE_FOLDERS = ("database", "dev_databases", "train_databases")


def load_spider(
    source: str | os.PathLike[str] | None = None,
    *,
    split: str = "dev",
    databases: Sequence[str] | None = None,
    database_dir: str | os.PathLike[str] | None = None,
) -> list[dspy.Example]:
    """Load Spider, with inputs `question` and `database` (a path) and the label `sql`.

    Questions whose database is absent are left out, with a logged warning that counts them.

    Args:
        source: Spider's folder or one of its question files. By default the questions come from the hub.
        split: `dev` (or `validation`) or `train`. A file is read whole.
        databases: Keep only the questions on databases of these names, which must be present.
        database_dir: The folder of `<name>/<name>.sqlite`; by default the one beside the questions. The hub has none.

    Raises:
        DataError: The questions cannot be read, a database that was asked for is absent, or all are.
        SetupError: The split is unknown, or there is no folder of databases.
    """
    split = "validation" if split == "dev" else split
    if split not in _SPIDER_FILES:
        raise SetupError(f"Spider has no split {split!r}. Use 'dev' or 'train', or give the path of a question file.")
    path = None if source is None else find_local(source, *_SPIDER_FILES[split])
    folder = _database_folder(path, database_dir)
    fields = Fields(("db_id", "question", "sql"), columns={"sql": "query"})
    records = read_records(path or _SPIDER, fields, split=None if path and path.is_file() else split)
    return _examples(records, folder, databases)


def load_bird(
    source: str | os.PathLike[str] | None = None,
    *,
    databases: Sequence[str] | None = None,
    database_dir: str | os.PathLike[str] | None = None,
) -> list[dspy.Example]:
    """Load BIRD, with inputs `question`, `database` (a path) and `evidence` (maybe empty) and the label `sql`.

    The hub gives Mini-Dev for SQLite; a local source may also be the dev or train set. Otherwise as `load_spider`.
    """
    path = None if source is None else find_local(source, *_BIRD_FILES)
    folder = _database_folder(path, database_dir)
    fields = Fields(("db_id", "question", "sql"), optional=("evidence",))
    records = read_records(path or _BIRD, fields, split=None if path and path.is_file() else "mini_dev_sqlite")
    return _examples(({"evidence": "", **record} for record in records), folder, databases)


def _database_folder(questions: Path | None, given: str | os.PathLike[str] | None) -> Path:
    if given is not None:
        root = find_local(given)
    elif questions is not None:
        root = questions if questions.is_dir() else questions.parent
    else:
        raise SetupError(
            "The hub has the questions but not the databases. Download them from the benchmark's site, and pass "
            "their folder as database_dir=."
        )
    return next((root / name for name in _DATABASE_FOLDERS if (root / name).is_dir()), root)


def _examples(records: Iterable[Mapping[str, Any]], folder: Path, names: Sequence[str] | None) -> list[dspy.Example]:
    import dspy

    records = list(records)
    counts = Counter(str(record["db_id"]) for record in records)
    wanted = list(counts) if names is None else [names] if isinstance(names, str) else list(names)
    if not wanted or not set(wanted) <= set(counts):
        unknown = [name for name in wanted if name not in counts]
        raise DataError(f"No question is on the databases {unknown}. Choose from: {', '.join(sorted(counts))}.")
    paths = {name: path for name in wanted if (path := folder / name / f"{name}.sqlite").is_file()}
    if absent := [name for name in wanted if name not in paths]:
        cause = f"{folder} has no <name>/<name>.sqlite for {', '.join(absent)}"
        if names is not None or not paths:
            raise DataError(f"{cause}. Download them, or pass their folder as database_dir=.")
        logger.warning("Left out %d of %d questions: %s.", sum(counts[name] for name in absent), len(records), cause)
    examples = []
    for record in records:
        if database := paths.get(str(record["db_id"])):
            inputs = {"question": record["question"], "database": str(database)}
            if "evidence" in record:
                inputs["evidence"] = record["evidence"]
            examples.append(dspy.Example(**inputs, sql=record["sql"]).with_inputs(*inputs))
    return examples
