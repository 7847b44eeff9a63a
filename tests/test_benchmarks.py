"""The quality benchmark at toy size, on a simulated model."""

import json
import re
import shutil
import zlib
from dataclasses import replace

import dspy
import pytest
from click.testing import CliRunner

from aupair_dspy import paired_interval
from benchmarks.quality import study, summary, tables, tasks
from benchmarks.quality.__main__ import main
from benchmarks.quality.methods import METHODS
from benchmarks.quality.setting import Setting, Sizes
from simulated import model

SIZES = Sizes(n=2, budget=40, paper_budget=40, limit=8)
ADVICE = "Mind the joins."


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    monkeypatch.setattr(dspy, "cache", dspy.cache)


class Models:
    """Models that know half of the answers, and all of them after an example or with advice."""

    def __init__(self, data, task):
        self.made, self.down, self.answers = [], False, {}
        for case in tasks.load(task, data, SIZES.limit):
            for example in case.train + [e for groups in case.tests.values() for e in tasks.flat(groups)]:
                self.answers[example.get("question") or example.problem] = (case.kind, example[case.kind])

    def __call__(self, name, purpose):
        self.made.append(model(self.reply, f"simulated/{name}", cache=True, temperature=0.0, num_retries=0))
        return self.made[-1]

    @property
    def calls(self):
        return [call for lm in self.made for call in lm.engine.calls]

    def reply(self, call):
        if self.down:
            raise dspy.lm15.AuthError("The key has expired.")
        if "new_instruction" in call.body["prompt"]:
            return json.dumps({"new_instruction": ADVICE})
        text = max((text for text in self.answers if text.strip() in call.turns[-1]), key=len)
        field, answer = self.answers[text]
        knows = len(call.turns) > 1 or ADVICE in call.body["prompt"] or zlib.crc32(text.encode()) % 2
        return f"<{field}>\n{answer if knows else 'SELECT 12345'}\n</{field}>"


def setting_in(folder, models):
    return Setting(
        model="toy", second_model="other", runs=folder / "runs", results=folder, sizes=SIZES, threads=4, connect=models
    )


def test_no_query_or_question_is_on_both_sides_and_development_is_apart(shared):
    data = shared / "data"
    cases, development = tasks.load("sql", data), tasks.load("dev-sql", data)
    sizes = [len(tasks.flat(case.tests[case.name])) for case in cases]
    assert sum(sizes) >= 200 > sum(sorted(sizes)[1:])
    assert not {case.name for case in cases} & {"flight_1", *(case.name for case in development)}
    for case in cases + development:
        for field in ("sql", "question"):
            train, test = (
                {re.sub(r"[\s;'\"]", "", example[field].lower()) for example in side}
                for side in (case.train, tasks.flat(case.tests[case.name]))
            )
            assert not train & test
        assert all(case.name not in example.database for example in case.elsewhere)
    (code,), (dev_code,) = tasks.load("code", data), tasks.load("dev-code", data)
    assert {name: len(groups) for name, groups in code.tests.items()} == {"MBPP": 100, "HumanEvalFix": 100}
    elsewhere = code.train + dev_code.train + tasks.flat(dev_code.tests["MBPP"])
    assert not {e.problem for e in tasks.flat(code.tests["MBPP"])} & {e.problem for e in elsewhere}


def test_every_method_keeps_its_budget_and_nothing_is_paid_twice(shared, tmp_path):
    data = shared / "data"
    models = Models(data, "dev-sql")
    setting, file = setting_in(tmp_path, models), setting_in(tmp_path, models).summary_file("dev-sql")
    study.run(setting, data, ["dev-sql"], databases=["flight_1"])
    first, paid = file.read_text(), len(models.calls)
    (pool,) = summary.headline(json.loads(first))

    assert pool.methods == list(METHODS)
    assert 0 < pool.mean("best-of-n", 1, "accuracy") < 1
    for name in ("default", "nearest", "bootstrap", "gepa", "second-transfer"):
        assert pool.mean(name, 2, "ceiling") == 1, name
    assert pool.spent("nearest", "calls") == 0
    assert all(0 < pool.spent(name, "calls") <= SIZES.budget for name in ("default", "paper", "other-databases"))
    assert all(0.7 * SIZES.budget <= pool.spent(name, "calls") <= SIZES.budget for name in ("bootstrap", "gepa"))
    assert not any(text in first for question, (_, sql) in models.answers.items() for text in (question, sql))
    own = [call for lm in models.made if lm.model == "simulated/toy" for call in lm.engine.calls]
    greedy = [call.body["prompt"] for call in own if call.body["temperature"] == 0]
    assert len(greedy) == len(set(greedy))

    # Answers from the cache give an optimizer no more calls than it had.
    again = ["default", "bootstrap", "gepa"]
    study.run(setting, data, ["dev-sql"], databases=["flight_1"], methods=again, redo=True)
    shutil.rmtree(setting.runs)
    study.run(setting, data, ["dev-sql"], databases=["flight_1"])
    assert (file.read_text(), len(models.calls)) == (first, paid)

    sizes = [f"--{name.replace('_', '-')}={size}" for name, size in vars(SIZES).items()]
    printed = CliRunner().invoke(main, ["toy", "--tables", f"--results={tmp_path}", *sizes], catch_exceptions=False)
    assert all(f"| {name} |" in printed.output for name in METHODS)
    assert "against paper at n = 2" in printed.output
    assert "AuPair" in file.with_suffix(".svg").read_text()


def test_an_outage_is_not_a_peers_score(shared, tmp_path):
    models = Models(shared / "data", "dev-sql")
    models.down, setting = True, setting_in(tmp_path, models)
    for peer in ("bootstrap", "gepa"):
        with pytest.raises(dspy.LMError):
            study.run(setting, shared / "data", ["dev-sql"], methods=[peer])
    assert not list(tmp_path.rglob("*.json"))


def test_one_code_compile_is_tested_on_both_sets(shared, tmp_path):
    models = Models(shared / "data", "code")
    setting = replace(setting_in(tmp_path, models), sizes=replace(SIZES, limit=2))
    study.run(setting, shared / "data", ["code"], methods=["best-of-n", "nearest", "random-pairs", "gepa"])
    pools = summary.headline(summary.read(setting.summary_file("code")))
    assert [pool.title for pool in pools] == ["MBPP", "HumanEvalFix"]
    for pool in pools:
        assert pool.methods == ["best-of-n", "nearest", "random-pairs"]
        assert pool.mean("best-of-n", 2, "accuracy") < pool.mean("nearest", 1, "accuracy") == 1


def figures(*right):
    points = {"accuracy": 0, "ceiling": 1, "calls": 1, "tokens": 1}
    by_n = {str(2**place): {"right": marks, **points} for place, marks in enumerate(right)}
    return {"note": "", "compile_calls": 0, "compile_tokens": 0, "n": by_n}


def test_tables_report_a_loss_and_compare_only_what_both_methods_finished():
    methods = {
        "best-of-n": figures("0000", "1100"),
        "default": figures("1000", "1110"),
        "nearest": figures("0000", "1111"),
    }
    sets = {
        "done": {"train": 4, "groups": "2 2", "methods": methods},
        "begun": {"train": 4, "groups": "1 1", "methods": {"best-of-n": figures("11", "11")}},
    }
    lines = tables.markdown({"task": "sql", "model": "toy", "sets": sets}).splitlines()

    def row(words):
        return next(line for line in lines if words in line)

    assert row("| best-of-n |").startswith("| best-of-n | 33.3% (1.0; 1) | 66.7%")
    assert re.search(r"\| 4 \| -25.0 .* \| no \|", row("default at n = 1 (25.0%) against best-of-n at n = 2 (50.0%)"))
    assert row("default at n = 2 (75.0%) against nearest at n = 2 (100.0%)").endswith("| no |")
    assert row("default at n = 1 (25.0%) against best-of-n at n = 1").endswith("| within the interval |")


def test_paraphrases_that_agree_do_not_narrow_an_interval():
    marks = [1, 1, 0, 1, 0, 0, 1, 0]
    methods = {"ours": figures("".join(2 * str(mark) for mark in marks)), "theirs": figures("00" * len(marks))}
    pool = summary.Pool("", {"set": {"groups": "2 " * len(marks), "methods": methods}})
    assert pool.lead(("ours", 1), ("theirs", 1)) == pytest.approx(paired_interval(marks))
