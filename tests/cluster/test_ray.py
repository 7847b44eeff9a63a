"""Scoring on a real Ray cluster of two nodes. The tests share it, and the last ones kill its second node."""

import importlib.util
import json
import os
import secrets
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import dspy
import pytest
from click.testing import CliRunner

import two_nodes
from aupair_domains.code import CodeRepair
from aupair_domains.sql import TextToSQL
from aupair_dspy import AuPair, DataError, Domain, Judge, Portfolio, Recipe, SetupError, Verdict
from aupair_dspy.cli import main
from aupair_dspy.errors import OutageError
from servers import Server
from simulated import QUIET, Quiz, answer_to, compiled_with, learner, model, parse, questions, tagged
from two_nodes import Logged, OldKernel, node, stuck_on_two

KEY = "sk-" + secrets.token_hex(16)
PROGRAM = dspy.Predict("problem -> code")


def on(address, **settings):
    return Recipe(ray=address, progress=False, **settings)


def tasks(numbers):
    return [
        dspy.Example(
            problem=e.question,
            code=f"def f(x):\n    return x + {n}",
            public_tests=[f"assert f(0) == {n}"],
            tests=[f"assert f({k}) == {n + k}" for k in (1, 2)],
        ).with_inputs("problem", "public_tests")
        for n, e in zip(numbers, questions(numbers), strict=True)
    ]


def writes_code(call):
    sign = "+" if answer_to(call).startswith("right") else "- 1 +"
    return tagged(call, code=f"def f(x):\n    return x {sign} {parse(call.turns[-1])[0]}")


def compile_code(domain, recipe, reply=writes_code, **settings):
    return compiled_with(
        model(reply), PROGRAM, domain, trainset=tasks(range(16)), recipe=recipe, max_calls=120, **settings
    )


def saved(portfolio, file):
    portfolio.save(file)
    return json.loads(file.read_text())


def refused(error, saying, domain=None, **settings):
    """Expect a compile to stop before its first request."""
    lm = model()
    with pytest.raises(error, match=saying):
        compiled_with(lm, domain=domain, **settings)
    assert not lm.engine.calls


def shop(file):
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("CREATE TABLE item(id INTEGER PRIMARY KEY, name TEXT)")
        connection.executemany("INSERT INTO item VALUES (?, ?)", [(n, f"item {n}") for n in range(20)])
    return [
        {"question": e.question, "sql": f"SELECT name FROM item WHERE id = {n}"}
        for n, e in enumerate(questions(range(12)))
    ]


def started_with(mark):
    """The living processes that have the mark in their environment or their command line."""
    import psutil  # Ray brings it.

    found = psutil.process_iter(["environ", "cmdline", "status"])
    return [
        process
        for process in found
        if process.pid != os.getpid() and process.info["status"] != "zombie" and mark in str(process.info)
    ]


@pytest.fixture(scope="module")
def ray():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("the ray extra is not installed")
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="ray") as folder, pytest.MonkeyPatch.context() as patch:
        settings = {
            "RAY_TMPDIR": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray to loopback.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "OPENBLAS_NUM_THREADS": "1",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setattr(sys, "excepthook", sys.excepthook)
        yield importlib.import_module("ray")


@pytest.fixture(scope="module")
def cluster(ray):
    folder = Path(os.environ["RAY_TMPDIR"])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, two_nodes.__file__, folder], cwd=folder, **pipes) as process:
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield SimpleNamespace(address=address, folder=folder, kill_two=lambda: print(file=process.stdin, flush=True))
    deadline = time.monotonic() + 10
    while (left := started_with(str(folder))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    refused(SetupError, r"pip install '\.\[ray\]'", recipe=on("auto"))


@pytest.mark.parametrize("address", ["", "local", "head", "http://head:8265", "ray://me:secret@head:1", True, 6379])
def test_what_is_no_address(address):
    with pytest.raises(SetupError, match="no address of a Ray cluster"):
        Recipe(ray=address)


def test_an_address_with_no_cluster(ray):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refused(SetupError, "cannot be used .*refused", recipe=on(f"127.0.0.1:{closed.getsockname()[1]}"))
    with Server(learner) as web:
        refused(SetupError, "another kind of server", recipe=on(web.url.removeprefix("http://")))
    assert not ray.is_initialized()


def test_the_cluster_listens_on_loopback_only(cluster):
    sockets = [each for process in started_with(str(cluster.folder)) for each in process.net_connections()]
    hosts = {each.laddr.ip for each in sockets if each.status == "LISTEN"}
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_nodes_without_the_package(ray, cluster):
    shadows = [cluster.folder / name / "aupair_dspy.py" for name in ("one", "two")]
    try:
        for file in shadows:
            file.write_text("raise ModuleNotFoundError(\"No module named 'aupair_dspy'\")")
        refused(SetupError, "cannot run aupair-dspy .*No module named", recipe=on(cluster.address))
    finally:
        for file in shadows:
            file.unlink()
    assert not ray.is_initialized()


def test_the_commands_connect_and_disconnect(ray, cluster, monkeypatch):
    Path("questions.json").write_text(json.dumps(shop("shop.db")))
    monkeypatch.setenv("HOSTED_VLLM_API_KEY", KEY)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    jobs = []

    def reply(call):
        jobs[:] = jobs or ray._private.state.jobs()
        return tagged(call, sql="SELECT name FROM item WHERE id = 1")

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert (result.exit_code, ray.is_initialized()) == (status, False), result.output
        return result.output

    with Server(reply) as server:
        provider = ["--model", "hosted_vllm/tiny", "--api-base", f"{server.url}/v1"]
        given = ["sql", "questions.json", "--database", "shop.db", "-n", "2", "--max-calls", "40", "--out", "run"]
        assert "held-out problems" in run("compile", *given, *provider, "--ray", cluster.address)
        web = server.url.removeprefix("http://")
        assert "cannot be used" in run("eval", "run", "questions.json", "--ray", web, status=1)
    assert cluster.address not in Path("run/run.json").read_text()
    # Not the command line, which may hold a password.
    assert {job["Entrypoint"] for job in jobs} == {"aupair"}


class TestWithTheUsersConnection:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def connection(cls, ray, cluster):
        ray.init(cluster.address, log_to_driver=False)
        yield
        still_connected = ray.is_initialized()
        ray.shutdown()
        assert still_connected

    def test_the_same_portfolio_as_a_local_run_though_a_worker_is_killed(self, cluster, tmp_path):
        def scorers():
            lines = [line.split() for line in Path("scored").read_text().splitlines()]
            Path("scored").unlink()
            return lines

        def kills_midway(call):
            if call.number == 30:
                Path("kill").touch()
            return writes_code(call)

        local = compile_code(Logged(tmp_path), QUIET)
        assert local.candidates and {line[0] for line in scorers()} == {"driver"}
        remote = compile_code(Logged(tmp_path), on(cluster.address), kills_midway)
        assert saved(remote, tmp_path / "remote.json") == saved(local, tmp_path / "local.json")
        lines = scorers()
        assert {line[0] for line in lines} == {"one", "two"}
        [killed] = Path().glob("killed-*")
        orphans = {int(pid) for line in lines if killed.name == f"killed-{line[1]}" for pid in line[2:]}
        assert orphans and not orphans & {process.pid for process in started_with("")}
        # Workers and their sandboxes outlive many answers.
        assert len({pid for line in lines for pid in line[1:]}) < len(lines) / 3
        with dspy.context(lm=model(writes_code)):
            evaluation = remote.evaluate(tasks(range(100, 108)))
            assert "driver" not in {line[0] for line in scorers()}
            assert evaluation == local.evaluate(tasks(range(100, 108)))

    @pytest.mark.parametrize("ray_first", [False, True])
    def test_a_run_resumes_in_the_other_place(self, ray_first, tmp_path):
        def stops(call):
            if call.number >= 40:
                raise KeyboardInterrupt
            return learner(call)

        first, second = (on("auto"), QUIET) if ray_first else (QUIET, on("auto"))
        whole, rest = model(), model()
        expected = compiled_with(whole, max_calls=150)
        with pytest.raises(KeyboardInterrupt):
            compiled_with(model(stops), recipe=first, run_dir="run", max_calls=150, num_threads=1)
        resumed = compiled_with(rest, recipe=second, run_dir="run", max_calls=150)
        assert resumed.moves == expected.moves
        assert len(rest.engine.calls) == len(whole.engine.calls) - 40

    def test_one_thread_for_the_model_still_fills_the_cluster(self, tmp_path):
        class Meeting(Quiz):
            """Waits to be judging on both nodes at once."""

            def verify(self, inputs, prediction):
                (tmp_path / node()).touch()
                deadline = time.monotonic() + 20
                while not ((tmp_path / "one").exists() and (tmp_path / "two").exists()):
                    assert time.monotonic() < deadline
                    time.sleep(0.01)
                return super().verify(inputs, prediction)

        assert compiled_with(model(), domain=Meeting(), recipe=on("auto"), num_threads=1, max_calls=60).moves
        for name in ("one", "two"):
            (tmp_path / name).unlink()
        portfolio = Portfolio(dspy.Predict("question -> answer"), Meeting(), n=1)
        portfolio.recipe = on("auto")
        with dspy.context(lm=model()):
            assert portfolio.evaluate(questions(range(8)), num_threads=1).aupair.score == 0.25

    def test_judges_run_here_under_the_caps(self, tmp_path):
        def grades(call):
            return tagged(call, critique="Fine.", grade=3) if "criteria" in call.turns[-1] else learner(call)

        def metric(example, prediction):
            (tmp_path / node()).touch()
            return prediction.answer == example.answer

        def swallowing(example, prediction):
            try:
                return Judge()({}, prediction).score
            except Exception:
                return 0

        own = model(grades, "simulated/judge")  # Its engine holds a lock, so it could not even be pickled.
        for settings in ({"metric": metric, "verifier": Judge(lm=own)}, {"metric": swallowing}):
            own.engine.calls.clear()
            lm = model(grades)
            compiled = compiled_with(lm, recipe=on("auto"), max_calls=50, **settings)
            calls = lm.engine.calls + own.engine.calls
            assert sum(compiled.summary.calls.values()) == len(calls) <= 50
            assert any("criteria" in call.turns[-1] for call in calls)
        assert {file.name for file in tmp_path.iterdir()} == {"one", "two"}

    def test_no_key_or_password_is_sent(self, cluster, monkeypatch, tmp_path):
        class Spy(TextToSQL):
            def prepare(self, inputs):
                return {"schema": ""}

            def check(self, example):
                (tmp_path / node()).write_text(f"{example.database} {self.database} {self.lm.kwargs}")

            def score(self, example, prediction):
                return Verdict(1.0)

        url = f"postgresql://me:{KEY}@127.0.0.1/shop"
        domain = Spy(url)
        domain.lm = dspy.LM("hosted_vllm/judge", api_key=KEY)
        examples = [dspy.Example(question="Why?", database=url, sql="SELECT 1").with_inputs("question", "database")]
        with dspy.context(lm=model()):
            AuPair(domain, recipe=on("auto")).estimate(dspy.Predict("question -> sql"), trainset=examples)
        seen = (tmp_path / "two").read_text()
        assert seen.count("me:***@") == 2 and KEY not in seen
        monkeypatch.setenv("GRADER_API_KEY", KEY)
        refused(SetupError, "holds the value of GRADER_API_KEY", metric=lambda e, p: bool(KEY), recipe=on("auto"))
        files = [file for file in cluster.folder.rglob("*") if file.is_file()]
        assert files and not [file for file in files if KEY.encode() in file.read_bytes()]

    def test_a_domain_that_cannot_be_pickled(self):
        domain = Quiz()
        domain.lock = threading.Lock()
        refused(SetupError, "cannot be sent to Ray .*lock", domain, recipe=on("auto"))

    def test_a_node_without_the_users_module(self, cluster, monkeypatch):
        (cluster.folder / "one" / "only_on_one.py").write_text("def metric(example, prediction):\n    return 1\n")
        monkeypatch.syspath_prepend(cluster.folder / "one")
        metric = importlib.import_module("only_on_one").metric
        refused(SetupError, "cannot load the domain.*only_on_one", metric=metric, recipe=on("auto"))

    def test_a_node_without_a_sandbox(self):
        settings = {"program": PROGRAM, "trainset": tasks(range(2)), "recipe": on("auto")}
        refused(SetupError, "fails on the Ray node .*cannot isolate", CodeRepair(sandbox=OldKernel()), **settings)

    def test_nodes_without_the_database_make_no_bad_example(self, cluster, monkeypatch, tmp_path):
        monkeypatch.setenv("HOME", str(tmp_path))
        examples = [dspy.Example(row).with_inputs("question") for row in shop("shop.db")[:2]]
        settings = {"trainset": examples, "recipe": on("auto", skip_bad_examples=True)}
        for _ in ("neither has it", "the first has it"):
            program = dspy.Predict("question -> sql")
            refused(SetupError, "fails on the Ray node .*shop.db", TextToSQL("~/shop.db"), program=program, **settings)
            (cluster.folder / "one" / "shop.db").write_bytes(Path("shop.db").read_bytes())

    def test_bad_examples_are_reported_as_without_ray(self):
        examples = tasks(range(3))
        examples[0].tests, examples[1].code = ["assert f(("], "def f(x): return -1"
        for settings in (
            {"program": PROGRAM, "domain": CodeRepair(), "trainset": examples},
            {"metric": lambda example, prediction: example.label == prediction.answer, "trainset": questions([1])},
        ):
            messages = set()
            for recipe in (QUIET, on("auto")):
                with pytest.raises(DataError) as caught:
                    compiled_with(model(), recipe=recipe, **settings)
                messages.add(str(caught.value))
            assert len(messages) == 1

    def test_an_outage_on_the_workers_is_no_score(self):
        class Down(Domain):
            def score(self, example, prediction):
                raise ConnectionError("The grader is down")

        refused(OutageError, "The grader is down", Down(), trainset=questions([1]), recipe=on("auto"))

    def test_a_node_dies_while_it_scores(self, cluster):
        expected = compiled_with(model(), metric=stuck_on_two, max_calls=100)
        with ThreadPoolExecutor() as pool:
            running = pool.submit(compiled_with, model(), metric=stuck_on_two, max_calls=100, recipe=on("auto"))
            while not (Path("stuck").exists() or running.done()):
                time.sleep(0.05)
            cluster.kill_two()
            assert saved(running.result(), Path("remote.json")) == saved(expected, Path("local.json"))
        assert Path("stuck").exists()
