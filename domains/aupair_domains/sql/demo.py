"""The database and questions of the SQL demo: a small shop, at the level of the embedded model."""

from __future__ import annotations

import hashlib
import sqlite3
import tempfile
import tomllib
from contextlib import closing
from importlib.resources import files
from pathlib import Path

import dspy
from platformdirs import user_cache_path

from aupair_domains.sql import TextToSQL
from aupair_dspy.domain import Domain


def demo() -> tuple[dspy.Module, Domain, list[dspy.Example], list[dspy.Example]]:
    """Return the program, the domain, the training examples and the held-out ones.

    Both halves have questions of every kind, about different values.
    """
    examples = [
        dspy.Example(question=kind["wordings"][place // 2 % 2].format(value), sql=kind["sql"].format(value))
        for kind in tomllib.loads(_bundled("demo_questions.toml"))["kinds"]
        for place, value in enumerate(kind["values"])
    ]
    examples = [example.with_inputs("question") for example in examples]
    program = dspy.Predict("question, schema -> sql")
    return program, TextToSQL(_database()), examples[0::2], examples[1::2]


def _bundled(name: str) -> str:
    return (files("aupair_domains.sql") / name).read_text(encoding="utf-8")


def _database() -> Path:
    """Build the database in the user's cache folder. Its path stays the same, so that a run can be resumed."""
    script = _bundled("demo_shop.sql")
    path = user_cache_path("aupair", ensure_exists=True) / f"shop-{hashlib.sha256(script.encode()).hexdigest()[:12]}.db"
    if not path.is_file():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            with closing(sqlite3.connect(draft)) as connection:
                connection.executescript(script)
            draft.replace(path)
    return path
