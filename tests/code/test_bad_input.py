"""Examples and settings that `CodeRepair` refuses."""

import dspy
import pytest

from aupair_domains.code import CodeRepair
from aupair_dspy.errors import DataError, SetupError

GOOD = ["assert f(1) == 1"]


def check(**fields):
    CodeRepair().check(dspy.Example(problem="p", **fields).with_inputs("problem", "public_tests"))


@pytest.mark.parametrize(
    ("tests", "words"),
    [
        (None, "is empty"),
        ([], "is empty"),
        (" ", "is empty"),
        ({"input": "1", "output": "1"}, "is a dict"),
        ([("1", "1")], r"`tests\[0\]` is a tuple"),
        ([{"stdin": "1", "stdout": "1"}], 'needs "input" and "output"'),
        ([{"input": "1", "output": 1}], "as a string"),
        ([*GOOD, "assert f(1) =="], r"`tests\[1\]` does not compile"),
        (["assert f(1)\nreturn"], "does not compile"),
        ([""], "cannot fail"),
        (["f(1) == 1"], "cannot fail"),
        (["print(f(1) == 1)"], "cannot fail"),
        (["assert True"], "cannot fail"),
        (["assert (f(1) == 1, 'message')"], "cannot fail"),
        (["def check(candidate):\n    assert candidate(1) == 1"], "never calls"),
        (["def test_f():\n    assert f(1) == 1"], "never calls"),
        (["assert 1 + 1 == 2"], "never uses the answer"),
        (["def f(n): return n\nassert f(1) == 1"], "never uses the answer"),
        ("assert f(1) == 1", "Give asserts as a list"),
        ("def test_f():\n    f(1) == 1", "cannot fail"),
        ("def test_f(:", "does not compile"),
        ("from my_module import f\ndef test_f():\n    assert f(1) == 1", "import it as `solution`"),
    ],
)
def test_bad_tests_are_refused(tests, words):
    with pytest.raises(DataError, match=words):
        check(tests=tests)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"public_tests": GOOD}, "Add `tests`"),
        ({"test_list": GOOD}, "Rename `test_list`"),
        ({"tests": GOOD, "public_test": GOOD}, "`public_test` but no `public_tests`"),
        ({"tests": GOOD, "public_tests": ["f(1) == 1"]}, r"`public_tests\[0\]` cannot fail"),
    ],
)
def test_bad_fields_are_refused(fields, words):
    with pytest.raises(DataError, match=words):
        check(**fields)


def test_public_tests_must_be_an_input():
    example = dspy.Example(problem="p", tests=GOOD, public_tests=GOOD)
    CodeRepair().check(example.with_inputs("problem", "public_tests"))
    with pytest.raises(DataError, match="not an input"):
        CodeRepair().check(example.with_inputs("problem"))


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": "3"}, {"tolerance": -1}, {"sandbox": False}])
def test_bad_settings_are_refused(options):
    with pytest.raises(SetupError, match=next(iter(options))):
        CodeRepair(**options)
