import csv
import json
import os
import re
import sqlite3
import subprocess
import sys
import sysconfig
from contextlib import closing
from importlib.metadata import entry_points
from pathlib import Path

import dspy
import pytest
from click.testing import CliRunner

from servers import KEY, Server
from simulated import TOPICS, answer_to, parse, tagged


def writes_sql(call):
    """Right only if the question is easy, or follows an example on its topic."""
    number, _ = parse(call.turns[-1])
    right = answer_to(call).startswith("right")
    return tagged(call, sql=f"SELECT name FROM {'item' if right else 'nowhere'} WHERE id = {number}")


class Desk:
    """A user's folder with a database and questions on it, and a provider."""

    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        self.model = ["--model", "hosted_vllm/tiny", "--api-base", f"{server.url}/v1"]
        self.priced = [*self.model, "--price", "10,10", "--max-tokens", "50"]
        self.shop = ["sql", "questions.csv", "--database", "shop.db", "-n", "2"]
        with closing(sqlite3.connect(folder / "shop.db")) as connection, connection:
            connection.execute("CREATE TABLE item(id INTEGER PRIMARY KEY, name TEXT)")
            connection.executemany("INSERT INTO item VALUES (?, ?)", [(n, f"item {n}") for n in range(200)])
        self.write("questions.csv", self.rows(range(20)))

    @staticmethod
    def question(number):
        return f"Question {number} on {TOPICS[number % len(TOPICS)]}"

    def rows(self, numbers):
        return [{"Question": self.question(n), "SQL": f"SELECT name FROM item WHERE id = {n}"} for n in numbers]

    def write(self, name, rows):
        with (self.folder / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)

    def __call__(self, *arguments, status=0, **settings):
        """Run the installed entry point in this process, which spares loading DSPy anew."""
        [point] = entry_points(group="console_scripts", name="aupair")
        result = CliRunner().invoke(point.load(), list(map(str, arguments)), catch_exceptions=False, **settings)
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)

    def fails(self, *arguments, saying, status=1):
        """Expect one message that matches, no result, and no request."""
        before = len(self.server.calls)
        result = self(*arguments, status=status)
        assert re.search(saying, result.stderr), result.stderr
        assert (result.stdout, len(re.findall("^Error: ", result.stderr, re.M)), len(self.server.calls)) == (
            "",
            1,
            before,
        )
        return result.stderr

    def start(self, *arguments):
        """Start the installed script in a process of its own."""
        script = Path(sysconfig.get_path("scripts"), "aupair")
        environment = {**os.environ, "DSPY_CACHEDIR": str(self.folder / "cache")}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([script, *map(str, arguments)], env=environment, **pipes)

    def paid(self):
        """Dollars at the price in `priced`, by the provider's own count."""
        return (self.server.input_tokens + self.server.output_tokens) * 10 / 1e6


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOSTED_VLLM_API_KEY", KEY)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    # With DSPy's cache off, only the journal can keep a resumed run from paying again.
    monkeypatch.setattr(dspy, "cache", dspy.cache)
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)
    with Server(writes_sql) as server:
        yield Desk(tmp_path, server)
    sys.modules.pop("my_task", None)


@pytest.fixture
def saved(desk):
    """A finished run in runs/shop."""
    return desk.json("compile", *desk.shop, *desk.priced, "--max-calls", 60, "--out", "runs/shop")
