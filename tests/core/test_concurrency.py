"""What runs beside what. Nothing here is timed: each test would hang on a wait that must not happen."""

import ast
import asyncio
import gc
import itertools
import random
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager

import dspy
import pytest

from aupair_domains.code import CodeRepair
from aupair_dspy import Afresh, Judge, Portfolio, Recipe, Resample, Solved, Verdict
from faults import fickle
from simulated import Quiz, compiled_with, learner, model, parse, questions, tagged

HARD = "Question 1000 on adding"
PATIENCE = 30


def resampling(n, domain=None, **judges):
    portfolio = Portfolio(dspy.Predict("question -> answer"), domain, moves=[Resample()] * n, **judges)
    portfolio.recipe = Recipe(progress=False)
    return portfolio


def ask(portfolio, awaited):
    return asyncio.run(portfolio.acall(question=HARD)) if awaited else portfolio(question=HARD)


class Crowd:
    """Counts how many are inside at once."""

    def __init__(self):
        self.inside, self.peak = set(), 0

    @contextmanager
    def joined(self):
        self.inside.add(threading.get_ident())
        self.peak = max(self.peak, len(self.inside))
        time.sleep(0.003)
        yield
        self.inside.remove(threading.get_ident())


@pytest.mark.parametrize("work", ["compile", "evaluate"])
def test_the_model_is_asked_on_while_every_judge_is_busy(work):
    asked_on = threading.Event()

    def reply(call):
        if call.number >= 3:
            asked_on.set()
        return learner(call)

    class Slow(Quiz):
        def verify(self, inputs, prediction):
            assert not lm.engine.calls or asked_on.wait(PATIENCE)
            return super().verify(inputs, prediction)

    lm = model(reply)
    if work == "compile":
        assert compiled_with(lm, domain=Slow(), num_threads=1, max_calls=60).candidates
    else:
        with dspy.context(lm=lm):
            assert resampling(1, Slow()).evaluate(questions(range(8)), num_threads=2).aupair.accuracy == 0.25


def test_threads_bound_the_requests_of_the_program_and_a_judge_together_and_the_scoring():
    requests, scorings = Crowd(), Crowd()

    def reply(call):
        with requests.joined():
            return tagged(call, critique="No.", grade=1) if "<criteria>" in call.turns[-1] else fickle(call)

    def metric(example, prediction):
        with scorings.joined():
            return example.answer == prediction.answer

    compiled_with(model(reply), metric=metric, verifier=Judge(), num_threads=3, max_calls=150)
    assert requests.peak == 3
    assert scorings.peak <= 3


@pytest.mark.parametrize("method", ["auto", "paper"])
def test_timing_does_not_change_the_portfolio_or_the_calls(method):
    def state(threads, longest):
        def dawdle():
            time.sleep(longest * random.random() ** 8)

        class Uneven(Quiz):
            def score(self, example, prediction):
                dawdle()
                return Verdict(max(0.5, super().score(example, prediction).score))

        lm, recipe = model(lambda call: dawdle() or fickle(call)), Recipe(method=method, progress=False)
        compiled = compiled_with(lm, domain=Uneven(), num_threads=threads, recipe=recipe, n=3, max_calls=450)
        assert any(move.size for move in compiled.moves)
        return compiled.plan.dump_state(), Counter(call.body["prompt"] for call in lm.engine.calls)

    assert state(1, 0) == state(16, 0.05)


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("parallel", [1, 7])
def test_an_answer_that_comes_again_is_not_verified_again(awaited, parallel):
    def reply(call):
        if "<criteria>" in call.turns[-1]:
            return tagged(call, critique="No.", grade=1)
        return tagged(call, answer="first" if call.temperature is None else "later")

    portfolio = resampling(8, metric=lambda example, prediction: example.answer == prediction.answer, verifier=Judge())
    portfolio.parallel = parallel
    with dspy.context(lm=(lm := model(reply))):
        assert ask(portfolio, awaited).aupair.calls == len(lm.engine.calls) == 8 + 2
        assert portfolio.evaluate(questions([1000])).aupair.calls == 8 + 2


class Vague:
    def __init__(self, value, extra):
        self.value, self.extra = value, extra

    def __repr__(self):
        return "..."


@pytest.mark.parametrize("extra", [None, threading.Lock()], ids=["picklable", "not picklable"])
def test_answers_that_only_print_alike_are_each_verified(extra):
    class Wrapping(dspy.Module):
        def __init__(self):
            self.solve = dspy.Predict("question -> answer")

        def forward(self, question):
            return dspy.Prediction(answer=Vague(self.solve(question=question).answer, extra))

    portfolio = Portfolio(Wrapping(), verifier=lambda inputs, found: found.answer.value == "2", moves=[Resample()] * 4)
    with dspy.context(lm=model(lambda call: tagged(call, answer=call.number))):
        portfolio.parallel = 1
        assert portfolio(question=HARD).aupair.winner == 2

    portfolio = Portfolio(Wrapping(), metric=lambda example, found: getattr(found.answer, "value", "0") == "0", n=1)
    with dspy.context(lm=model(lambda call: tagged(call, answer=call.number))):
        # The first call is right and every later one wrong, so only one of the two methods may score.
        moves = {"other": [Afresh([Solved(key="", text="", inputs={"question": "?"}, fix={"answer": "!"})])]}
        rows = portfolio.evaluate(questions([1000]), others=moves).rows
    assert rows["other"].score + rows["one call"].score == 1


def test_a_verification_that_failed_is_tried_again_for_the_same_answer(monkeypatch):
    monkeypatch.setattr("aupair_dspy.judging.PAUSES", ())
    faults = [ConnectionError()]

    def verifier(inputs, prediction):
        if faults:
            raise faults.pop()
        return 1.0

    with dspy.context(lm=model()):
        assert resampling(2, verifier=verifier)(question=HARD).aupair.winner == 1


def test_200_questions_are_verified_at_once_off_the_loop_and_each_gets_its_own_answer():
    everyone = threading.Barrier(200, timeout=PATIENCE)

    class Meeting(Quiz):
        def prepare(self, inputs):
            assert threading.current_thread() is not threading.main_thread()
            return {}

        def verify(self, inputs, prediction):
            everyone.wait()
            return super().verify(inputs, prediction)

    async def serve():
        return await asyncio.gather(*(portfolio.acall(**example.inputs()) for example in questions(range(200))))

    portfolio = resampling(1, Meeting())
    with dspy.context(lm=model()):
        assert [int(found.answer.split()[1]) for found in asyncio.run(serve())] == list(range(200))


def test_the_event_loop_goes_round_between_the_attempts_of_a_burst():
    async def serve():
        burst, seen = asyncio.gather(*(portfolio.acall(question=HARD) for _ in range(100))), [0]
        while not burst.done():
            await asyncio.sleep(0)
            seen.append(len(started))
        await burst
        return max(after - before for before, after in itertools.pairwise(seen))

    class Counting(dspy.Predict):
        async def aforward(self, **inputs):
            started.append(1)
            return await super().aforward(**inputs)

    started, portfolio = [], Portfolio(Counting("question -> answer"), Quiz(), moves=[Resample()] * 2)
    with dspy.context(lm=model()):
        assert asyncio.run(serve()) <= 16
    assert len(started) == 200


def test_serving_keeps_nothing_but_what_dspy_is_set_to_keep():
    async def serve(numbers):
        await asyncio.gather(*(portfolio.acall(**example.inputs()) for example in questions(numbers)))

    def held_after(numbers):
        asyncio.run(serve(numbers))
        lm.engine.calls.clear()
        deadline = time.monotonic() + PATIENCE
        while threading.active_count() > threads and time.monotonic() < deadline:
            time.sleep(0.05)
        assert threading.active_count() <= threads
        gc.collect()
        return sys.getallocatedblocks()

    portfolio, lm = resampling(2, Quiz()), model()
    with dspy.context(lm=lm, disable_history=True, trace=[], max_trace_size=10):
        asyncio.run(dspy.Predict("question -> answer").acall(question=HARD))
        threads = threading.active_count()
        before = held_after(range(300))
        assert held_after(range(300, 800)) - before < 500
        assert len(dspy.settings.trace) == 10


@pytest.mark.parametrize("caps", [{"max_calls": 60}, {"max_cost": 0.05}])
def test_under_a_tight_cap_evaluation_spends_on_problems_that_it_finishes(caps):
    portfolio, lm = resampling(4, Quiz()), model(max_tokens=10)
    portfolio.recipe = Recipe(progress=False, prices={lm.model: (10.0, 10.0)})
    with dspy.context(lm=lm):
        finished = len(portfolio.evaluate(questions(range(200)), num_threads=16, **caps).aupair.scores)
    assert 5 < finished < 200
    assert {parse(call.turns[-1])[0] for call in lm.engine.calls} - set(range(finished)) <= {finished}


def test_reading_source_is_not_upset_by_a_parse_elsewhere(tmp_path):
    """Early releases of Python 3.11 raise `SystemError` if one parse starts while a collection holds up another."""

    def meddle(phase, info):
        ast.parse("elsewhere")

    portfolio, program = resampling(1, Quiz()), "\n".join(f"def f{n}(x):\n    return x + {n}" for n in range(500))
    portfolio.run_dir = tmp_path
    gc.callbacks.append(meddle)
    try:
        with dspy.context(lm=model()):
            evaluation = portfolio.evaluate(questions(range(8)))
        extracted = CodeRepair().extract(dspy.Prediction(code=f"```python\n{program}\n```"))
    finally:
        gc.callbacks.remove(meddle)
    assert evaluation.curves["AuPair"][0].accuracy == 0.25
    assert extracted["code"].strip() == program
    assert gc.isenabled()
