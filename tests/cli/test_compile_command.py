import json
import signal
import threading
from pathlib import Path

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aupair_dspy.attempt import Problem
from aupair_dspy.workflow.study import split
from servers import KEY, Fault
from simulated import parse


def test_compile_evaluates_on_problems_it_never_saw_and_writes_the_run(desk):
    desk.write("questions.csv", desk.rows(range(40)))
    result = desk("compile", *desk.shop, *desk.priced, "--max-calls", 250, "-n", 3)
    assert "28 examples to compile on, and 12 held out" in result.stderr
    assert "held-out evaluation" in result.stderr
    assert "12 held-out problems" in result.stdout
    assert f"In all: {len(desk.server.calls)} calls and ${desk.paid():.4f}." in result.stdout
    assert "held-out" in Path("runs/questions/report.html").read_text()
    assert len(json.loads(Path("runs/questions/portfolio.json").read_text())["seen"]) == 28
    figures = desk.json("eval", "runs/questions", "questions.csv")
    assert figures["problems"] == 12
    assert figures["aupair"]["accuracy"] > figures["best_of_n"]["accuracy"]
    assert not any(KEY in path.read_text() for path in Path("runs").rglob("*.*"))


def test_running_again_pays_for_nothing_from_any_folder(desk, saved, monkeypatch):
    calls = len(desk.server.calls)
    assert saved["spent"]["calls"] == calls <= 60
    monkeypatch.chdir("runs")
    moved = ["sql", "../questions.csv", "--database", desk.folder / "shop.db", "-n", 2]
    again = desk.json("compile", *moved, *desk.priced, "--max-calls", 60, "--out", "shop")
    assert len(desk.server.calls) == calls
    assert (again["moves"], again["evaluation"]) == (saved["moves"], saved["evaluation"])


def test_one_cap_on_money_covers_compile_and_evaluation_as_it_is_raised(desk):
    evaluated = []
    for cap in (0.001, 0.015, 0.015, 0.018, 0.09):
        found = desk.json("compile", *desk.shop, *desk.priced, "--max-cost", cap)
        assert found["spent"]["cost"] == pytest.approx(desk.paid())
        assert desk.paid() <= cap
        assert Path(found["report"]).is_file() and Path(found["portfolio"]).is_file()
        evaluated.append(found["evaluation"] and found["evaluation"]["problems"])
    assert evaluated[0] is None and evaluated[-1] == 6
    assert desk.paid() > 0.018
    greedy = [json.dumps(call.body["messages"]) for call in desk.server.calls if call.temperature is None]
    assert len(greedy) == len(set(greedy))


@pytest.mark.parametrize("cap", [1, 2, 7, 25])
def test_one_cap_on_calls_covers_both_too(desk, cap):
    for _ in range(2):
        desk("compile", *desk.shop, *desk.model, "--max-calls", cap)
    assert 0 < len(desk.server.calls) <= cap


def test_ctrl_c_leaves_a_run_that_reports_and_resumes(desk):
    reply, reached, released = desk.server.reply, threading.Event(), threading.Event()

    def stalling(call):
        if call.number == 12:
            reached.set()
            released.wait(60)
        return reply(call)

    desk.server.reply = stalling
    arguments = ["compile", *desk.shop, *desk.model, "--max-calls", 60, "--threads", 1, "--out", "run"]
    with desk.start(*arguments) as process:
        assert reached.wait(120)
        process.send_signal(signal.SIGINT)
        printed, said = process.communicate(timeout=30)
    released.set()
    assert (process.returncode, printed, said.count("Stopped"), "Traceback" in said) == (130, "", 1, False)
    assert desk("report", "run").stdout.strip() == str(desk.folder / "run" / "report.html")
    desk.fails("run", "run", "Why?", saying="unfinished")
    assert desk.json(*arguments)["spent"]["calls"] == len(desk.server.calls) <= 60
    assert all(
        call.body not in [earlier.body for earlier in desk.server.calls[:8]] for call in desk.server.calls[13:15]
    )


def test_another_model_leaves_the_run_as_it_was(desk, saved):
    before = Path("runs/shop/run.json").read_text()
    other = [*desk.priced, "--model", "hosted_vllm/other"]
    desk.fails("compile", *desk.shop, *other, "--out", "runs/shop", saying="another model.*another --out.*--pairs")
    assert Path("runs/shop/run.json").read_text() == before
    found = desk.json("compile", *desk.shop, *other, "--pairs", "runs/shop", "--max-calls", 30, "--out", "runs/other")
    assert list(found["summary"]["calls"]) == ["selection"]


def test_every_bad_example_is_named_before_any_call_even_if_it_would_be_held_out(desk):
    rows = desk.rows(range(20))
    for place in range(0, 20, 2):
        rows[place]["SQL"] = "SELECT max_cost FROM item"
    desk.write("questions.csv", rows)
    said = desk.fails("compile", *desk.shop, *desk.model, saying="adding --skip-bad")
    assert all(f"example {place + 1} " in said for place in range(0, 20, 2))
    assert "no such column: max_cost" in said
    assert not Path("runs").exists()
    found = desk.json("compile", *desk.shop, *desk.model, "--skip-bad", "--max-calls", 12)
    assert found["examples"] == {"train": 7, "held_out": 3}


def test_estimate_calls_nothing_and_stays_within_the_caps(desk):
    found = desk.json("estimate", *desk.shop, *desk.priced, "--max-cost", 0.05, "--max-calls", 90, "--out", "runs/x")
    assert found["total"]["at_most"]["calls"] == 90
    assert 0 < found["total"]["expected"]["cost"] <= found["total"]["at_most"]["cost"] == 0.05
    assert found["phases"]["held-out evaluation"]["expected"]["calls"] > 0
    assert "Give one with --price IN,OUT" in desk("estimate", *desk.shop, *desk.model).stdout
    assert not desk.server.calls and not Path("runs").exists()


def test_a_listed_model_can_be_capped_with_no_more_options(desk, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    model = ["--model", "openai/gpt-4o", "--api-base", f"{desk.server.url}/v1"]
    found = desk.json("compile", *desk.shop, *model, "--max-cost", 0.15, "--max-calls", 30)
    assert found["evaluation"] and 0 < found["spent"]["cost"] < 0.15
    assert all("messages" in call.body and 4096 in call.body.values() for call in desk.server.calls)


@pytest.mark.parametrize(
    ("more", "saying"),
    [
        (["--max-cost", 1], "--max-cost needs a price.*--price 0.5,1.5"),
        (["--max-cost", 1, "--price", "1,1"], "Set --max-tokens 2000"),
        (["--database", "absent.db"], "absent.db"),
        (["--column", "sql=Gold"], "no column 'Gold'.*--column sql=COLUMN"),
        (["--column", "Gold=sql"], "--column names 'Gold'"),
        (["--hold-out", 20], "leaves none.*Lower --hold-out"),
        (["--hold-out", "nan"], "--hold-out must be"),
        (["--set", "timout=3"], "'timout'.*options are: database, examples, timeout"),
        (["--set", "timeout=soon"], "timeout must be a number"),
        (["--set", "notes=see https://me:hunter22@example.org/"], "'notes' holds a secret"),
        (["--api-base", "http://me:hunter22@localhost/v1"], "holds a key or a password"),
        (["--program", "question -> answer"], "judges the output 'sql'"),
        (["--program", "a -> b -> c"], "is no signature"),
        (["--program", "absent:program"], "No module named 'absent'"),
        (["--program", "json:__name__"], "is not a program"),
        (["--verifier", "json:loads"], "goes with a metric"),
        (["--encoding", "utf-99"], "is not an encoding"),
        (["--out", "shop.db/run"], "cannot be opened"),
    ],
)
def test_a_bad_setting_is_one_message_before_any_call(desk, more, saying):
    assert "hunter22" not in desk.fails("compile", *desk.shop, *desk.model, *more, saying=saying)


def test_what_is_missing_is_named(desk):
    desk.fails("compile", *desk.shop, saying="No model is named")
    desk.fails("compile", "sql", "questions.csv", *desk.model, saying="Give --database")
    desk.fails("compile", "sql", "absent.csv", *desk.model, saying="absent.csv: there is no such file")
    desk.fails("compile", "sqk", "questions.csv", *desk.model, saying="installed are: code, sql")
    for option, value in (("--price", "1"), ("--price", "1,nan"), ("--max-cost", "nan"), ("--column", "sql")):
        desk.fails("compile", *desk.shop, *desk.model, option, value, saying=f"Invalid value for '{option}'", status=2)


def test_a_refused_key_is_not_repeated(desk):
    desk.server.reply = lambda call: Fault(401, f"Incorrect API key provided: {KEY}\x1b[2J")
    result = desk("compile", *desk.shop, *desk.model, status=1)
    assert "Incorrect API key provided: ***" in result.stderr and "Run the same thing again" in result.stderr
    assert KEY not in result.output and "\x1b" not in result.output


def test_code_is_compiled_from_a_spreadsheet_and_run(desk):
    tests = [json.dumps([f"assert f() == {n}"]) for n in range(4)]
    desk.write(
        "tasks.csv", [{"Problem": desk.question(n), "Tests": tests[n], "Public tests": tests[n]} for n in range(4)]
    )
    desk.server.reply = lambda call: f"<code>def f():\n    return {parse(call.turns[-1])[0]}</code>"
    found = desk.json("compile", "code", "tasks.csv", *desk.model, "-n", 2, "--set", "timeout=5")
    assert found["evaluation"]["aupair"]["accuracy"] == 1
    result = desk("run", "runs/tasks", desk.question(9), "--input", 'public_tests=["assert f() == 9"]')
    assert result.stdout.strip() == "def f():\n    return 9"
    assert "Accepted" in result.stderr


@given(st.lists(st.sampled_from("aAbBcdefgh"), min_size=1), st.none() | st.just(0.2), st.integers(0, 5), st.randoms())
def test_duplicates_stay_on_one_side_whatever_the_order(texts, share, seed, random):
    problems = [Problem({}, {"q": text}, text, None, dspy.Example(n=n).with_inputs()) for n, text in enumerate(texts)]
    if len({problem.key for problem in problems}) == 1:
        share = None
    train, held = split(problems, share, seed)
    assert sorted(problem.example.n for problem in train + held) == list(range(len(texts)))
    assert train and not {p.text.lower() for p in train} & {p.text.lower() for p in held}
    assert split(random.sample(problems, len(problems)), share, seed)[1] == held
