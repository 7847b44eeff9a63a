import csv
import io
import json
import signal
import threading
from pathlib import Path

import pytest

from aupair_dspy.model import Model
from aupair_dspy.workflow import Blueprint, Workbench
from servers import Fault, Server
from simulated import learner, parse, tagged

MY_TASK = """
from pathlib import Path

import dspy
from aupair_dspy import Domain, Verdict
from aupair_dspy.profile import Profile

print("loading")


class Program(dspy.Module):
    def __init__(self):
        self.ask = dspy.Predict("question, notes -> answer")

    def forward(self, question):
        print("working")
        if "crash" in question:
            raise RuntimeError("my own fault")
        return self.ask(question=question, notes=Path("notes.txt").read_text())


def metric(example, prediction, trace=None):
    return example.answer == prediction.answer


def reward(inputs, prediction):
    return prediction.answer.startswith("right")


class Prefix(Domain):
    profile = Profile(signature="question -> answer", inputs=("question",), labels=())

    def __init__(self, prefix):
        self.prefix = prefix

    def score(self, example, prediction):
        return Verdict(float(prediction.answer.startswith(self.prefix)))


pinned = dspy.Predict("question -> answer")
pinned.set_lm(dspy.LM("hosted_vllm/pinned", api_base=Path("address.txt").read_text()))
"""


@pytest.fixture
def task(desk):
    """A user's own module and data, with the arguments that compile them."""
    Path("my_task.py").write_text(MY_TASK)
    Path("notes.txt").write_text("my notes")
    Path("address.txt").write_text(f"{desk.server.url}/v1")
    desk.write("quiz.csv", [{"Ask": desk.question(n), "Answer": f"right {n}"} for n in range(10)])
    desk.server.reply = learner
    return ["quiz.csv", "--column", "question=Ask", "-n", 2, "--max-calls", 20]


@pytest.fixture
def quiz(desk, task):
    own = ["--program", "my_task:Program", "--verifier", "my_task:reward"]
    return desk.json("compile", "my_task:metric", *task, *own, *desk.model)["run"]


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_run_and_eval_restate_nothing_from_another_folder(desk, saved, monkeypatch):
    desk.write("runs/new.csv", desk.rows(range(100, 108)))
    monkeypatch.chdir("runs")
    assert desk("run", "shop", desk.question(7)).stdout == "SELECT name FROM item WHERE id = 7\n"
    found = json.loads(desk("run", "shop", "-", "--json", "-n", 1, input=desk.question(7) + "\n").stdout)
    assert (found["calls"], found["feedback"]) == (1, "The query ran and returned 1 row of 1 column.")
    assert found["cost"] > 0
    first = desk.json("eval", "shop", "new.csv")
    calls = len(desk.server.calls)
    assert (first["problems"], first["held_out"], first["one_call"]["accuracy"]) == (8, True, 0.25)
    assert desk.json("eval", "shop", "new.csv") == first and len(desk.server.calls) == calls
    # An evaluation of its own takes nothing from the compile's budget.
    monkeypatch.chdir(desk.folder)
    again = desk.json("compile", *desk.shop, *desk.priced, "--max-calls", 60, "--out", "runs/shop")
    assert again["spent"] == saved["spent"]


def test_another_model_inherits_neither_address_nor_price(desk, saved, monkeypatch):
    calls = len(desk.server.calls)
    with Server(lambda call: "<sql>SELECT 1</sql>") as other:
        monkeypatch.setenv("HOSTED_VLLM_API_BASE", f"{other.url}/v1")
        found = desk.json("eval", "runs/shop", "questions.csv", "--model", "hosted_vllm/other")
    assert (found["aupair"]["accuracy"], found["aupair"]["cost"]) == (0, None)
    assert other.calls and len(desk.server.calls) == calls


def test_a_users_program_finds_its_files_and_its_prints_spoil_no_result(desk, quiz, monkeypatch):
    monkeypatch.chdir("runs")
    with desk.start("run", "quiz", desk.question(7), "--json") as process:
        printed, said = process.communicate(timeout=120)
    assert json.loads(printed)["answer"] == {"answer": "right 7"}
    assert "loading" in said and "working" in said and "my notes" in desk.server.calls[-1].turns[-1]


def test_a_file_is_answered_in_order_and_a_failure_loses_no_other_answer(desk, quiz):
    asked = [desk.question(n) for n in range(7, 80, 8)]
    asked[2] += " crash"
    desk.write("new.csv", [{"id": f"00{n}", "question": text} for n, text in enumerate(asked)])
    desk.server.reply = lambda call: Fault(400, "not this one") if "Question 47" in call.turns[-1] else learner(call)
    result = desk("run", quiz, "--file", "new.csv", status=1)
    rows = table(result.stdout)
    assert [(row["id"], row["question"]) for row in rows] == [(f"00{n}", text) for n, text in enumerate(asked)]
    assert [row["answer"] for row in rows] == ["" if n in (23, 47) else f"right {n}" for n in range(7, 80, 8)]
    assert "my own fault" in rows[2]["error"] and "not this one" in rows[5]["error"]
    assert "2 of 10 problems" in result.stderr


@pytest.mark.parametrize("fault", [Fault(401, "expired"), None])
def test_a_refusal_or_a_cap_stops_the_file_and_keeps_what_is_done(desk, quiz, fault):
    desk.write("new.csv", [{"Ask": desk.question(n)} for n in range(7, 80, 8)])
    start = len(desk.server.calls)
    desk.server.reply = lambda call: fault if fault and call.number >= start + 3 else learner(call)
    cap = [] if fault else ["--max-calls", 3]
    desk("run", quiz, "--file", "new.csv", "--out", "answers.jsonl", "--threads", 1, *cap, status=1)
    rows = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    assert [row["error"] is None for row in rows] == [True] * 3 + [False] * 7
    assert len(desk.server.calls) - start == 3 + bool(fault)
    desk.fails("run", quiz, "--file", "new.csv", "--out", "answers.jsonl", saying="exists already")


def test_a_fault_of_every_request_does_not_go_through_the_whole_file(desk, quiz):
    desk.write("new.csv", [{"question": desk.question(n)} for n in range(150)])
    desk.server.reply, start = lambda call: Fault(400, "no such parameter"), len(desk.server.calls)
    result = desk("run", quiz, "--file", "new.csv", "--threads", 2, "-n", 1, status=1)
    assert len(table(result.stdout)) == 150 and len(desk.server.calls) - start < 40


def test_ctrl_c_keeps_answers_that_were_waiting_for_an_earlier_one(desk, quiz):
    desk.write("new.csv", [{"question": desk.question(n)} for n in (7, 15, 23, 31)])
    last, released = threading.Event(), threading.Event()

    def stalling(call):
        number, _ = parse(call.turns[-1])
        if number == 31:
            last.set()
        if number in (7, 31):
            released.wait(60)
        return learner(call)

    desk.server.reply = stalling
    with desk.start("run", quiz, "--file", "new.csv", "--threads", 2) as process:
        assert last.wait(120)
        process.send_signal(signal.SIGINT)
        printed, said = process.communicate(timeout=30)
    released.set()
    assert [row["answer"] for row in table(printed)] == ["", "right 15", "right 23", ""]
    assert process.returncode == 130 and "Traceback" not in said


@pytest.mark.parametrize(
    ("answer", "cell"),
    [
        ('=HYPERLINK("x")', '\'=HYPERLINK("x")'),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("-2+3", "'-2+3"),
        ("-2.5", "-2.5"),
        ('né,\n"b"', 'né,\n"b"'),
        ("a\x1b]0;title\x07\rb\x9b", r"a\x1b]0;title\x07\rb\x9b"),
    ],
)
def test_an_answer_stays_text(desk, quiz, answer, cell):
    desk.server.reply = lambda call: tagged(call, answer=answer)
    desk.write("new.csv", [{"question": "Why?"}])
    desk("run", quiz, "--file", "new.csv", "--out", "answers.csv", "-n", 1)
    assert table(Path("answers.csv").read_text("utf-8-sig"))[0]["answer"] == cell
    assert desk("run", quiz, "Why?", "-n", 1, color=True).stdout == cell.removeprefix("'") + "\n"
    assert desk.json("run", quiz, "Why?", "-n", 1)["answer"]["answer"].replace("\r", "\n") == answer.replace("\r", "\n")


def test_a_domain_brings_its_own_profile_and_keeps_its_options(desk, task):
    run = desk.json("compile", "my_task:Prefix", *task, *desk.model, "--set", "prefix=wrong")["run"]
    desk.write("easy.csv", [{"question": desk.question(n)} for n in (15, 23)])
    assert desk.json("eval", run, "easy.csv")["aupair"]["accuracy"] == 0
    assert desk.json("eval", run, "easy.csv", "--set", "prefix=right")["aupair"]["accuracy"] == 1
    desk.fails("compile", "my_task:Prefix", *task, *desk.model, saying="missing a required argument: 'prefix'")
    desk.fails("compile", "my_task:metric", *task, *desk.model, saying="comes with no program")


def test_a_program_with_its_own_model_is_not_passed_off_as_another(desk, task):
    run = desk.json("compile", "my_task:metric", *task, "--program", "my_task:pinned")["run"]
    assert desk("run", run, desk.question(7)).stdout == "right 7\n"
    assert {call.body["model"] for call in desk.server.calls} == {"pinned"}
    desk.fails("eval", run, "quiz.csv", *desk.model, saying="would go unused")


def test_cells_get_the_types_of_the_programs_fields(desk, task):
    desk.write("quiz.csv", [{"Ask": desk.question(n), "Answer": n} for n in range(6)])
    desk.server.reply = lambda call: tagged(call, answer=parse(call.turns[-1])[0])
    arguments = ["compile", "my_task:metric", *task, "--program", "question -> answer: int", *desk.model]
    assert desk.json(*arguments)["evaluation"]["one_call"]["accuracy"] == 1
    desk.write("quiz.csv", [{"Ask": "Why?", "Answer": "four"}])
    desk.fails(*arguments, saying="'answer' is 'four'")


def test_a_column_named_schema_does_not_replace_the_databases(desk):
    desk.write("questions.csv", [{**row, "Schema": "public"} for row in desk.rows(range(4))])
    desk("compile", *desk.shop, *desk.model, "--max-calls", 4)
    assert all("CREATE TABLE" in call.turns[-1] for call in desk.server.calls) and desk.server.calls


@pytest.mark.parametrize("url", ["postgresql://me:hun@ter22@localhost/shop", "postgres://localhost/x?password=ter22"])
def test_a_databases_password_is_not_in_what_is_saved(desk, url):
    bench = Workbench(Blueprint(domain="sql", options={"database": url}, model=Model("hosted_vllm/tiny")))
    problem = bench.reader.problem("Why?", {"database": url})
    assert "ter22" not in f"{bench.blueprint}{bench.reader.shown(problem)}" and "***" in str(bench.blueprint)
    assert Workbench(bench.blueprint).blueprint == bench.blueprint


def test_a_run_that_cannot_be_used_says_why(desk, saved):
    desk.fails("run", "runs", "Why?", saying="holds no run")
    desk.fails("report", "absent", saying="absent")
    desk.fails("run", "runs/shop", saying="either one problem", status=2)
    desk.fails("run", "runs/shop", "questions.csv", saying="with --file", status=2)
    desk.fails("run", "runs/shop", " ", saying="'question' is missing or empty")
    desk.fails("run", "runs/shop", "Why?", "--input", "hint=x", saying="no input 'hint'")
    desk.write("new.csv", [{"question": "Why?", "evidence": ""}, {"question": "", "evidence": "a hint"}])
    desk.fails("run", "runs/shop", "--file", "new.csv", saying="Problem 2: The input 'question' is missing")
    Path("shop.db").rename("moved.db")
    desk.fails("run", "runs/shop", "Why?", saying="shop.db")
    desk("run", "runs/shop", desk.question(7), "--database", "moved.db")
    file = Path("runs/shop/run.json")
    state = json.loads(file.read_text())
    for text, saying in (
        (json.dumps(state | {"version": 2}), "format version 2"),
        (json.dumps(state | {"model": 3}), "is damaged"),
        (json.dumps(state)[:40], "is damaged"),
        ("[]", "is damaged"),
    ):
        file.write_text(text)
        desk.fails("eval", "runs/shop", "questions.csv", saying=saying)
