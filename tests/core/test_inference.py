import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aupair_dspy import DataError, Domain, OutageError, Portfolio, Resample, SetupError, StorageError, Verdict
from simulated import Quiz, accuracy, compiled_with, learner, model, parse, questions, tagged

HARD = "Question 909 on casting"


@pytest.fixture(scope="module")
def golden():
    return compiled_with(model())


def predict():
    return dspy.Predict("question -> answer")


def scripted(*answers, **settings):
    """A model whose draws, told apart by their seed, give these answers or raise these errors."""

    def reply(call):
        answer = answers[call.body["seed"]]
        if isinstance(answer, Exception):
            raise answer
        return answer if answer == "unparsable" else tagged(call, answer=answer)

    return model(reply, seed=0, num_retries=0, **settings)


def run(lm, domain, n, parallel=4, **inputs):
    portfolio = Portfolio(predict(), domain, moves=[Resample()] * n)
    portfolio.parallel = parallel
    with dspy.context(lm=lm):
        return portfolio(question=HARD, **inputs)


class Spelled(Domain):
    """An answer spells out its own verdict."""

    def verify(self, inputs, prediction):
        score, vote = prediction.answer.split()
        return Verdict(1.0, accepted=True) if score == "accept" else Verdict(float(score), vote=vote.strip("-") or None)


@given(
    st.lists(st.sampled_from(["1 a", "1 b", "1 c", "1 -", "0.5 d", "0.5 e", "0 -"]), min_size=1, max_size=8),
    st.integers(1, 8),
)
def test_the_winner_follows_the_rule_however_early_the_attempts_stop(answers, parallel):
    ranks = [(float(a.split()[0]), 1 if a.endswith("-") else answers.count(a), -i) for i, a in enumerate(answers)]
    result = run(scripted(*answers), Spelled(), len(answers), parallel)
    assert result.aupair.winner == -max(ranks)[2]
    assert result.answer == answers[result.aupair.winner]


@pytest.mark.parametrize(("parallel", "calls"), [(1, 3), (4, 5), (7, 8)])
def test_the_earliest_accepted_attempt_wins(parallel, calls):
    lm = scripted("0 -", "0.5 d", "accept first", *["accept later"] * 5)
    result = run(lm, Spelled(), 8, parallel)
    assert (result.answer, result.aupair.winner, result.aupair.accepted) == ("accept first", 2, True)
    assert result.aupair.calls == len(result.aupair.attempts) == len(lm.engine.calls) == calls
    assert sorted(call.temperature or 0 for call in lm.engine.calls) == [0] + [1] * (calls - 1)
    assert list(result.keys()) == ["answer"]


def test_a_vote_stops_once_it_cannot_be_overturned():
    outcome = run(scripted("Paris", "Rome", " paris", "Paris", *["Paris"] * 4), None, 8, parallel=1).aupair
    assert (outcome.calls, outcome.agreement, outcome.accepted) == (5, 0.8, False)


def test_a_right_guess_costs_nothing_and_a_wrong_one_does_not_count_towards_n():
    assert run(scripted(), Quiz(), 2, guess="right 909").aupair.calls == 0
    outcome = run(scripted("wrong", "wrong"), Quiz(), 2, guess={"answer": "wrong draft"}).aupair
    assert (outcome.calls, [attempt.move for attempt in outcome.attempts]) == (2, [None, Resample(), Resample()])


def test_with_no_moves_it_repairs_with_feedback_and_resamples():
    lm = model()
    with dspy.context(lm=lm):
        attempts = Portfolio(predict(), Quiz())(question=HARD, for_the_domain="unseen").aupair.attempts
    assert [attempt.move.kind for attempt in attempts] == ["resample", "repair"] * 4
    assert sum("That is not it." in call.turns[-1] for call in lm.engine.calls) == 4
    assert not any("unseen" in call.body["prompt"] for call in lm.engine.calls)


def test_failed_attempts_are_recorded_and_lose_nothing():
    outcome = run(scripted(dspy.LMServerError("down"), "unparsable", "wrong"), Quiz(), 3).aupair
    assert [attempt.error for attempt in outcome.attempts] == ["LMServerError", "AdapterParseError", None]
    assert outcome.winner == 2


@pytest.mark.parametrize("guess", [None, "wrong draft"])
def test_if_every_attempt_fails_the_providers_error_is_raised(guess):
    with pytest.raises(dspy.LMRateLimitError):
        run(scripted("unparsable", *[dspy.LMRateLimitError("slow down")] * 2), Quiz(), 3, guess=guess)


def test_a_bad_key_fails_at_once():
    lm = scripted(*[dspy.LMAuthError("bad key")] * 8)
    with pytest.raises(dspy.LMAuthError):
        run(lm, Quiz(), 8)
    assert len(lm.engine.calls) == 1


def test_a_verifiers_outage_is_retried_and_never_a_score():
    class Flaky(Quiz):
        failures = 2

        def verify(self, inputs, prediction):
            self.failures -= 1
            if self.failures >= 0:
                raise OutageError("lost the connection")
            return super().verify(inputs, prediction)

    assert run(scripted("right 909"), Flaky(), 1).aupair.accepted


def test_a_missing_input_is_named_before_any_call(golden):
    with (
        dspy.context(lm=(lm := model())),
        pytest.raises(DataError, match="needs the input 'question', and got 'query'"),
    ):
        golden(query=HARD)
    assert not lm.engine.calls


def test_it_serves_threads_tasks_and_evaluate_without_mix_ups(golden):
    examples, lm = questions(range(1000, 1200)), model()
    expected = [example.answer for example in examples]

    def ask(example):
        with dspy.context(lm=lm):
            return golden(**example.inputs()).answer

    async def ask_all():
        return await asyncio.gather(*(golden.acall(**example.inputs()) for example in examples))

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, examples)) == expected
    with dspy.context(lm=lm):
        assert [prediction.answer for prediction in asyncio.run(ask_all())] == expected
        assert dspy.Evaluate(devset=examples[:24], metric=lambda e, p: e.answer == p.answer)(golden).score == 100


def test_acall_keeps_the_event_loop_free_of_models_and_verifiers():
    threads = []

    class Watching(Quiz):
        def verify(self, inputs, prediction):
            threads.append(threading.current_thread())
            return super().verify(inputs, prediction)

    lm = model(lambda call: threads.append(threading.current_thread()) or learner(call)).copy(async_engine=None)
    with dspy.context(lm=lm):
        asyncio.run(Portfolio(predict(), Watching(), n=2).acall(question=HARD))
    assert len(threads) == 3  # Two of the answers are the same.
    assert threading.main_thread() not in threads


class Larger(dspy.Module):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, question):
        return dspy.Prediction(answer=self.inner(question=question).answer)


def test_inside_a_larger_program_it_is_traced_counted_copied_and_saved(golden, tmp_path):
    outer, lm = Larger(golden), model()
    with dspy.context(lm=lm, trace=[]), dspy.track_usage() as usage:
        outer(question=HARD)
        assert [step[2].answer for step in dspy.settings.trace] == ["right 909"]
    assert len(usage.usage_data[lm.model]) == len(lm.history) == len(lm.engine.calls)
    outer.save(tmp_path / "outer.json")
    again = Larger(Portfolio(predict(), Quiz()))
    again.load(tmp_path / "outer.json")
    for twin in (again, outer.deepcopy(), outer.reset_copy(), cloudpickle.loads(cloudpickle.dumps(outer))):
        assert accuracy(twin, lm) == 1


def test_a_portfolio_as_teacher_stays_within_the_cap(golden):
    lm = model()
    unlabelled = questions(range(200, 232), labelled=False)
    compiled = compiled_with(lm, trainset=unlabelled, max_calls=150, compiling={"teacher": golden})
    assert "teacher" in {pair.origin for pair in compiled.candidates}
    assert len(lm.engine.calls) == sum(compiled.summary.calls.values()) <= 150


def test_a_saved_file_holds_no_model_and_loading_keeps_the_pinned_one(golden, tmp_path):
    pinned = golden.deepcopy()
    pinned.set_lm(dspy.LM("openai/x", api_key="sk-1", api_base="http://inner", extra_headers={"token": "hush"}))
    pinned.save(tmp_path / "saved.json")
    text = (tmp_path / "saved.json").read_text()
    assert json.loads(text)["version"] == 1
    assert not any(secret in text for secret in ("sk-1", "http://inner", "hush"))
    student = predict()
    student.set_lm(model())
    again = Portfolio(student, Quiz())
    again.load(tmp_path / "saved.json")
    assert accuracy(again, None) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:200], "cannot be read as JSON"),
        (lambda text: "[]", "not a saved portfolio"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "Upgrade"),
        (lambda text: text.replace('"examples"', '"samples"'), "damaged"),
        (lambda text: text.replace('"question"', '"task"'), "another program"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(golden, tmp_path, spoil, message):
    golden.save(path := tmp_path / "saved.json")
    path.write_text(spoil(path.read_text()))
    fresh = Portfolio(predict(), Quiz())
    before = fresh.dump_state()
    with pytest.raises(StorageError, match=message):
        fresh.load(path)
    assert fresh.dump_state() == before


def test_it_is_never_pickled_to_disk(golden, tmp_path):
    with pytest.raises(SetupError, match="never pickled"):
        golden.save(tmp_path / "saved.pkl")


def test_evaluate_compares_at_equal_n_and_leaves_out_what_the_compile_saw(golden):
    with dspy.context(lm=(lm := model())):
        result = golden.evaluate(questions([*range(4), *range(1000, 1040)]))
        assert not golden.evaluate(questions(range(8))).held_out
    assert (result.one_call.accuracy, result.best_of_n.accuracy, result.aupair.accuracy) == (0.25, 0.25, 1)
    assert (result.best_of_n.n, result.best_of_n.calls) == (4, 0.25 * 1 + 0.75 * 4)
    lead = result.aupair.lead(result.best_of_n)
    assert 0.5 < lead.low < lead.mean == 0.75 < lead.high < 0.9
    assert "40 held-out problems" in str(result)
    assert "Left out: 4" in str(result)
    assert sum(parse(call.turns[-1])[0] == 1006 and len(call.turns) == 1 for call in lm.engine.calls) == 1


def test_evaluate_stops_at_its_cap(golden):
    with dspy.context(lm=(lm := model())):
        result = golden.evaluate(questions(range(1000, 1040)), max_calls=60, num_threads=2)
    assert len(lm.engine.calls) <= 60
    assert 5 < len(result.aupair.scores) < 40
    assert "Capped" in str(result)
