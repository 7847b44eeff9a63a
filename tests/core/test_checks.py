import subprocess
import sys

import dspy
import pytest

from aupair_domains.code import CodeRepair
from aupair_domains.sql import TextToSQL
from aupair_dspy import AuPair, DataError, Domain, Recipe, SetupError, Verdict, check_domain, find_domain
from simulated import Quiz, compiled_with, model, questions


def task(**changes):
    fields = {"problem": "Double n.", "tests": ["assert f(2) == 4"], "code": "f = lambda n: 2 * n"} | changes
    return dspy.Example({name: value for name, value in fields.items() if value is not None})


GOOD = task(problem="Twice n.").with_inputs("problem")


@pytest.mark.parametrize(
    ("trainset", "message"),
    [
        ([], "There are no examples"),
        ("train.csv", "load_examples"),
        ([GOOD, task()], r'trainset\[1\] "Double n.": .*with_inputs'),
        ([GOOD, dict(task())], r"trainset\[1\].*It is a dict"),
        ([GOOD, task(tests=None).with_inputs("problem")], r"trainset\[1\].*tests"),
        ([GOOD, task(problem=None, prompt="Double n.").with_inputs("prompt")], r"trainset\[1\].*problem"),
        ([GOOD, task().with_inputs("problem", "code")], r"trainset\[1\].*'code' is marked as an input"),
        ([GOOD, task(code="f = lambda n: n").with_inputs("problem")], r"trainset\[1\].*reference answer scores 0"),
    ],
)
def test_bad_examples_are_named_before_any_call(trainset, message):
    with pytest.raises(DataError, match=message):
        compiled_with(lm := model(), dspy.Predict("problem -> code"), CodeRepair(), trainset=trainset)
    assert not lm.engine.calls


def test_one_report_lists_every_bad_example_and_they_can_be_skipped(caplog):
    train = questions(range(32))
    train[3].answer, train[20].answer, train[9].question = "wrong", "wrong", " "
    sets = {
        "trainset": [*train, train[0]],
        "compiling": {"valset": [*questions(range(40, 60)), dspy.Example(question="?")]},
    }

    with pytest.raises(DataError, match="skip_bad_examples") as raised:
        compiled_with(model(), **sets)
    for name in ("4 of 54", "trainset[3]", "trainset[9]", "trainset[20]", "valset[20]", "a duplicate of trainset[0]"):
        assert name in str(raised.value)
    compiled = compiled_with(model(), recipe=Recipe(skip_bad_examples=True, progress=False), **sets)
    assert "Question 3 on bending" not in {pair.text for pair in compiled.candidates}
    assert "trainset[20]" in caplog.text


def test_a_field_that_the_metric_needs_is_named():
    with pytest.raises(DataError, match="needs the field 'gold', and it has 'question', 'answer'"):
        compiled_with(lm := model(), metric=lambda e, p: e.gold == p.answer)
    assert not lm.engine.calls


def test_an_output_that_the_metric_misnames_is_named():
    with pytest.raises(DataError, match="reads the output 'reply'"):
        compiled_with(lm := model(), metric=lambda e, p: e.answer == p.reply)
    assert not lm.engine.calls


def test_a_password_is_not_quoted_in_the_report():
    example = dspy.Example(database="postgresql://me:hunter2@localhost/shop", question="How many?")
    with pytest.raises(DataError, match="How many") as raised:
        compiled_with(model(), trainset=[example])
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lm": None}, r"dspy.configure\(lm="),
        ({"program": dspy.Predict("question -> reply")}, "judges the output 'answer', but the program gives reply"),
        ({"program": len}, "dspy.Module"),
        ({"domain": Quiz}, "instance of a Domain"),
        ({"domain": Quiz(), "metric": len}, "one or the other"),
        ({"metric": lambda e, p: 85}, "from 0 to 1"),
        ({"metric": lambda e, p: None}, "return a number"),
        ({"n": 0}, "n must be a whole number"),
        ({"max_calls": 1e3}, "max_calls must be a whole number"),
        ({"max_cost": -1}, "max_cost must be"),
        ({"max_cost": 1}, r"Recipe\(prices="),
        ({"recipe": "fast"}, "no recipe 'fast'"),
        ({"compiling": {"predictor": "solve"}}, "no predictor 'solve'"),
        ({"compiling": {"teacher": "gpt"}}, "teacher"),
        ({"compiling": {"teacher": dspy.Predict("task -> answer")}}, "teacher cannot run"),
        ({"compiling": {"pairs": []}}, "holds no pairs"),
    ],
)
def test_a_bad_setup_is_refused_before_any_call(settings, message):
    lm = model()
    with pytest.raises(SetupError, match=message):
        compiled_with(**{"lm": lm, **settings})
    assert not lm.engine.calls


def test_there_must_be_a_way_to_score():
    with pytest.raises(SetupError, match="metric="):
        AuPair()


def test_domains_are_found_by_entry_point():
    assert (find_domain("code"), find_domain("sql")) == (CodeRepair, TextToSQL)
    with pytest.raises(SetupError, match="code, sql"):
        find_domain("poetry")


def test_importing_the_package_loads_nothing_heavy():
    script = (
        "import sys, aupair_dspy; from aupair_dspy import AuPair; print({'litellm', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


class Exact(Domain):
    outputs = ("answer",)

    def score(self, example, prediction):
        return Verdict(float(example.answer == prediction.answer))


_counter = iter(range(10**6))


@pytest.mark.parametrize(
    ("method", "fault", "rule"),
    [
        ("score", lambda self, e, p: Verdict(100.0), "range from 0 to 1"),
        ("verify", lambda self, i, p: Verdict(-1.0), "range from 0 to 1"),
        ("score", lambda self, e, p: Verdict(0.5), "reference answer must score 1"),
        ("score", lambda self, e, p: 1.0, "must be Verdicts"),
        ("verify", lambda self, i, p: Verdict(1.0, vote=str(next(_counter))), "must not vary"),
        ("verify", lambda self, i, p: Verdict(float(i["answer"] == p.answer)), "must not need labels"),
        ("verify", lambda self, i, p: Verdict(float(i.get("answer") == p.answer)), "must not need labels"),
        ("verify", lambda self, i, p: Verdict(float(bool(i.pop("question")))), "changed in place"),
        ("prepare", lambda self, i: i.update(question="") or {}, "changed in place"),
        ("score", lambda self, e, p: Verdict(float(int(p.answer[-1]) >= 0)), "Any answer must get a verdict"),
    ],
)
def test_check_domain_names_the_broken_rule_and_no_other(method, fault, rule):
    with pytest.raises(SetupError, match=rule) as raised:
        check_domain(type("Broken", (Exact,), {method: fault})(), questions(range(3)))
    assert str(raised.value).count("\n- ") == 1


def test_check_domain_passes_sound_domains():
    from aupair_domains.code.demo import demo as code_demo
    from aupair_domains.sql.demo import demo as sql_demo

    assert check_domain(Exact(), questions(range(3))) is None
    for _, domain, train, _ in (code_demo(), sql_demo()):
        assert check_domain(domain, train[:3]) is None
