import importlib
import itertools

import dspy
import pytest


def load(name):
    return importlib.import_module(f"aupair_domains.{name}.demo").demo()


@pytest.fixture(scope="module", params=["code", "sql"])
def demo(request):
    return request.param, *load(request.param)


def test_every_reference_scores_1(demo):
    output, _, domain, train, held_out = demo
    for example in train + held_out:
        domain.check(example)
        assert domain.score(example, dspy.Prediction(**{output: example[output]})).score == 1, example


def test_the_program_gets_all_its_inputs_and_no_label(demo):
    output, program, domain, train, held_out = demo
    for example in train + held_out:
        inputs = dict(example.inputs())
        assert set(program.signature.input_fields) <= {*inputs, *domain.prepare(inputs)}
        assert not {output, "tests"} & set(inputs)


def test_the_halves_are_equal_and_share_no_reference(demo):
    output, _, _, train, held_out = demo
    assert len(train) == len(held_out) >= 40
    assert len({example[output] for example in train + held_out}) == 2 * len(train)


def test_a_code_problem_shows_one_test_and_returning_its_value_fails_the_rest():
    _, domain, train, held_out = load("code")
    for example in train + held_out:
        assert [test for test in example.tests if test in example.problem] == example.public_tests == example.tests[:1]
        call, value = example.public_tests[0].removeprefix("assert ").split(" == ")
        constant = f"def {call.partition('(')[0]}(*args):\n    return {value}"
        assert 0 < domain.score(example, dspy.Prediction(code=constant)).score < 1, example


def test_every_question_has_rows_and_a_result_of_its_own():
    _, domain, train, held_out = load("sql")
    results = {example.question: sorted(domain.rows(example.sql), key=repr) for example in train + held_out}
    assert all(results.values())
    assert [(a, b) for a, b in itertools.combinations(results, 2) if results[a] == results[b]] == []
