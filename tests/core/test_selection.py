import logging
import random
import re

import dspy
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from aupair_dspy.evaluation import paired_interval
from aupair_dspy.selection import extract
from simulated import accuracy, compiled_with, model, parse, questions, tagged


def test_extraction_on_a_matrix_worked_out_here():
    matrix = [
        [1.0, 1.0, 0.5, 0.0],  # The best mean, 0.625.
        [1.0, 1.0, 0.0, 0.0],  # The second best mean, but nothing of it is left after row 0.
        [0.0, 0.0, 1.0, 0.2],  # Left after row 0: 0.5 and 0.2. Left after row 3 too: 0.5, a mean of 0.125.
        [0.0, 0.0, 0.0, 1.0],  # Left after row 0: all of it, a mean of 0.25.
    ]
    assert extract(matrix) == [(0, 0.625), (3, 0.25), (2, 0.125)]
    assert extract(matrix, tolerance=0.2) == [(0, 0.625), (3, 0.25)]
    assert extract(np.zeros((3, 2)), tolerance=0) == extract(np.zeros((0, 2))) == []


@given(arrays(float, st.tuples(st.integers(1, 6), st.integers(1, 6)), elements=st.sampled_from([0, 0.25, 0.5, 1])))
def test_extraction_is_greedy_on_the_best_score_of_each_problem(matrix):
    best = np.zeros(matrix.shape[1])
    for row, gain in extract(matrix, tolerance=0):
        gains = np.maximum(matrix, best).mean(axis=1) - best.mean()
        assert gain == pytest.approx(gains[row]) == pytest.approx(gains.max())
        best = np.maximum(best, matrix[row])
    assert best.tolist() == matrix.max(axis=0).tolist()


@pytest.mark.parametrize(("problems", "wins", "losses"), [(10, 0.1, 0.0), (30, 0.2, 0.1), (200, 0.05, 0.05)])
def test_the_paired_interval_covers_the_truth(problems, wins, losses):
    draws = np.random.default_rng(0).choice([1.0, -1.0, 0.0], (1000, problems), p=[wins, losses, 1 - wins - losses])
    covered = [lead.low <= wins - losses <= lead.high for lead in map(paired_interval, draws)]
    assert np.mean(covered) >= 0.93
    assert paired_interval(draws[0]).high - paired_interval(draws[0]).low < 3 / problems**0.5


def noisy(plain, with_example):
    """A model whose chance depends only on whether it is shown an example."""

    def reply(call):
        number = parse(call.turns[-1])[0]
        luck = random.Random(repr((call.turns, call.body["seed"]))).random()
        right = luck < (with_example if len(call.turns) > 1 else plain)
        return tagged(call, answer=f"{'right' if right else 'wrong'} {number}")

    return model(reply, seed=0)


@pytest.mark.parametrize("with_example", [0.3, 0.1])
def test_when_examples_do_not_help_it_is_best_of_n_and_says_so(with_example, caplog):
    with caplog.at_level(logging.WARNING):
        compiled = compiled_with(noisy(0.3, with_example), trainset=questions(range(64)), max_calls=1000, n=8)
    assert [move.kind for move in compiled.moves] == ["resample"] * 8
    assert "best-of-n" in str(compiled.summary)
    assert "best-of-n" in caplog.text
    assert (compiled.pairs, compiled.as_few_shot().demos) == ([], [])
    assert sum(compiled.summary.calls.values()) < 850


def twins(numbers, **inputs):
    """Questions that read alike in pairs: 10 and 11, 12 and 13."""
    return [
        dspy.Example(question=f"Question {n} about w{n // 2}", answer=f"right {n}", **inputs).with_inputs(
            "question", *inputs
        )
        for n in numbers
    ]


def hard(helped):
    """A model that answers one question in five, and those that are `helped` after their twin."""

    def reply(call):
        number = parse(call.turns[-1])[0]
        after_twin = len(call.turns) == 2 and parse(call.turns[0])[0] // 2 == number // 2
        right = number % 5 == 0 or (after_twin and helped(number))
        return tagged(call, answer=f"{'right' if right else 'wrong'} {number}")

    return model(reply)


@pytest.mark.parametrize(("seed", "inputs"), [(0, {}), (1, {}), (2, {}), (0, {"guess": "wrong"})])
def test_a_gain_too_rare_for_the_first_problems_is_found_on_more(seed, inputs):
    lm = hard(lambda number: number % 25 == 1)
    compiled = compiled_with(lm, trainset=twins(range(300), **inputs), max_calls=600, n=8, seed=seed)
    assert len(lm.engine.calls) <= 600
    with dspy.context(lm=lm):
        assert compiled(question="Question 26 about w13, in other words", **inputs).answer == "right 26"


def test_the_second_look_is_bounded_and_ends_in_best_of_n_when_it_finds_nothing():
    compiled = compiled_with(hard(lambda number: False), trainset=twins(range(1000)), max_calls=2000, n=8)
    assert [move.kind for move in compiled.moves] == ["resample"] * 8
    assert compiled.summary.problems == 128
    assert sum(compiled.summary.calls.values()) < 1500


def test_twenty_examples_are_enough_to_find_that_examples_help():
    lm = noisy(0.1, 0.5)
    compiled = compiled_with(lm, trainset=questions(range(20)), max_calls=400)
    assert accuracy(compiled, lm, range(1000, 1100)) > 0.75


def test_it_stops_early_when_more_calls_would_change_nothing():
    compiled = compiled_with(model(), max_calls=50_000)
    assert sum(compiled.summary.calls.values()) < 3000
    assert not compiled.summary.capped


def test_a_move_that_fools_the_verifier_is_not_put_first():
    def reply(call):
        number, topic = parse(call.turns[-1])
        luck = random.Random(repr((call.turns, call.body["seed"]))).random()
        if len(call.turns) > 1 and "<previous_attempt>" not in call.turns[-1]:  # The best single answers, but cocksure.
            return tagged(call, answer=f"right {number}" if topic in ("adding", "bending") else "right, or so it seems")
        return tagged(call, answer=f"right {number}" if luck < 0.45 else "wrong")

    lm = model(reply, seed=0)
    compiled = compiled_with(lm, trainset=questions(range(96)), max_calls=1500)
    assert accuracy(compiled, lm, range(1000, 1200)) > 0.8


def test_each_prefix_is_a_portfolio():
    compiled, lm = compiled_with(model()), model()
    compiled.n = 1
    with dspy.context(lm=lm):
        assert compiled(question="Question 1000 on adding").answer == "right 1000"
    assert len(lm.engine.calls) == 1


@pytest.mark.parametrize("seed", range(3))
def test_under_voting_a_repair_that_only_copies_earns_no_position(seed):
    def reply(call):
        number = parse(call.turns[-1])[0]
        if copied := re.search(r"<previous_attempt>\s*(.*?)\s*</", call.turns[-1], re.DOTALL):
            return tagged(call, answer=copied[1])
        luck = random.Random(repr((call.turns, call.body["seed"])))
        right = luck.random() < (0.05 if len(call.turns) == 1 else 0.7 if len(call.turns) == 7 else 0.35)
        return tagged(call, answer=f"right {number}" if right else f"wrong {luck.random()}")

    def metric(example, prediction):
        return prediction.answer == example.answer

    compiled = compiled_with(model(reply, seed=0), metric=metric, n=6, max_calls=600, seed=seed)
    assert {move.kind for move in compiled.moves} <= {"afresh", "nearest", "resample"}
