import asyncio
import time

import dspy
import pytest
from dspy.utils.callback import BaseCallback

from aupair_dspy import Afresh, AuPair, Portfolio, Recipe, Repair, Resample
from faults import FAULTS
from servers import KEY, PROVIDERS, Fault, Reply, Server
from simulated import QUIET, Quiz, accuracy, compiled_with, learner, model, parse, questions

SMALL = {"trainset": questions(range(16)), "max_calls": 120, "n": 2}
HARD = "Question 909 on casting"


@pytest.mark.parametrize(
    ("provider", "engine"), [*[(name, "litellm") for name in PROVIDERS], ("vllm", "auto"), ("anthropic", "lm15")]
)
def test_only_the_model_line_changes(provider, engine):
    with Server(learner) as server:
        lm = server.lm(provider, engine=engine)
        compiled = compiled_with(lm, **SMALL)
        assert len(server.calls) == sum(compiled.summary.calls.values()) <= 120
        assert accuracy(compiled, lm, range(1000, 1008)) == 1
        with dspy.context(lm=lm):
            assert asyncio.run(compiled.acall(question=HARD)).answer == "right 909"


@pytest.mark.parametrize("engine", ["litellm", "auto"])
def test_a_model_that_refuses_temperature_is_asked_without(engine):
    refusal = Fault(400, "Unsupported parameter: 'temperature' is not supported with this model.")
    with Server(lambda call: learner(call) if call.temperature is None else refusal) as server:
        portfolio = Portfolio(dspy.Predict("question -> answer"), Quiz(), moves=[Resample()] * 4)
        portfolio.parallel = 1
        with dspy.context(lm=server.lm(engine=engine)):
            outcomes = [portfolio(question=HARD).aupair for _ in range(2)]
    assert [attempt.error for outcome in outcomes for attempt in outcome.attempts] == [None] * 8
    assert [outcome.calls for outcome in outcomes] == [5, 4]


@pytest.mark.parametrize("engine", ["litellm", "auto"])
@pytest.mark.parametrize(
    "useless",
    [
        Reply("<answer>right 4", "length"),
        Reply("I cannot help with that.", "content_filter"),
        Reply(""),
        Fault(400, "This model's maximum context length is 10 tokens.", code="context_length_exceeded"),
        Fault(400, "Your request was rejected by our content management policy.", code="content_filter"),
    ],
    ids=["truncated", "refusal", "empty", "overflow", "filtered"],
)
def test_a_useless_reply_scores_zero_and_the_run_goes_on(useless, engine):
    with Server(lambda call: useless if parse(call.turns[-1])[0] == 4 else learner(call)) as server:
        compiled = compiled_with(server.lm(engine=engine), **SMALL)
    assert len(server.calls) == sum(compiled.summary.calls.values()) <= 120
    assert compiled.summary.steps[-1].score == 1 - 1 / compiled.summary.problems


@pytest.mark.parametrize("engine", ["litellm", "auto"])
def test_a_bad_key_fails_at_once(engine):
    with Server(lambda call: Fault(401, "Incorrect API key")) as server, pytest.raises(dspy.LMAuthError):
        compiled_with(server.lm(engine=engine), num_threads=64)
    assert len(server.calls) <= 4


def test_an_outage_is_raised_and_never_a_score():
    with Server(lambda call: learner(call) if call.number < 30 else Fault(503)) as server:
        with pytest.raises(dspy.LMError, match="try later"):
            compiled_with(server.lm(), max_calls=60, trainset=questions(range(16)))
        assert len(server.calls) <= 60


def test_an_outage_that_the_program_swallows_is_still_raised():
    class Forgiving(dspy.Module):
        def __init__(self):
            self.solve = dspy.Predict("question -> answer")

        def forward(self, question):
            try:
                return self.solve(question=question)
            except Exception:
                return dspy.Prediction(answer="wrong")

    with Server(lambda call: Fault(401)) as server, pytest.raises(dspy.LMAuthError):
        compiled_with(server.lm(), Forgiving())


@pytest.mark.parametrize(("asked", "at_least"), [(1, 1.0), (86400, 0.0)])
def test_retry_after_is_honoured_up_to_a_bound(asked, at_least):
    times = []

    def reply(call):
        times.append(time.monotonic())
        return learner(call) if call.number else Fault(429, retry_after=asked)

    with Server(reply) as server, dspy.context(lm=server.lm()):
        assert Portfolio(dspy.Predict("question -> answer"), Quiz(), n=1)(question=HARD).aupair.calls == 2
    assert times[1] - times[0] >= at_least


def test_concurrency_falls_under_a_rate_limit_and_rises_after_it():
    busy, peaks = set(), {}

    def reply(call):
        if len(busy) >= 5 and call.number < 250:
            raise dspy.LMRateLimitError("slow down")
        busy.add(call.number)
        peaks[call.number] = len(busy)
        time.sleep(0.05)
        busy.discard(call.number)
        return learner(call)

    lm = model(reply)
    compiled_with(lm, trainset=questions(range(200)), num_threads=64, max_calls=1000)
    assert len(lm.engine.calls) - len(peaks) < 25
    assert max(peaks.values()) > 8


def test_the_cache_neither_merges_draws_nor_endpoints():
    def ask(server):
        with dspy.context(lm=server.lm(cache=True)):
            portfolio = Portfolio(dspy.Predict("question -> answer"), Quiz(), moves=[Resample()] * 4)
            return portfolio(question=f"{HARD}, cached").aupair

    with Server(learner) as one, Server(learner) as other:
        assert [ask(server).calls for server in (one, other, one)] == [4, 4, 0]
    assert (len(one.calls), len(other.calls)) == (4, 4)


def test_cache_hits_are_free_and_do_not_change_the_portfolio():
    lm = model(name="simulated/cached", cache=True)
    first = compiled_with(lm)
    paid = len(lm.engine.calls)
    second = compiled_with(lm)
    assert (len(lm.engine.calls), second.summary.calls, second.moves) == (paid, {}, first.moves)


def test_prompts_of_one_move_differ_only_in_their_last_turn():
    compiled, lm = compiled_with(model()), model()
    pair_moves = [Resample(), Afresh(compiled.candidates[:1]), Repair(compiled.candidates[:1])]
    accuracy(Portfolio(dspy.Predict("question -> answer"), Quiz(), moves=pair_moves), lm, [1000, 1003, 1005])
    assert len({call.body["prompt"].removesuffix(call.turns[-1]) for call in lm.engine.calls}) == 3


def test_callbacks_and_usage_tracking_see_every_call():
    class Counting(BaseCallback):
        def __init__(self):
            self.calls = []

        def on_lm_start(self, call_id, instance, inputs):
            self.calls.append(instance.model)

    lm, counting = model(), Counting()
    with dspy.context(callbacks=[counting]), dspy.track_usage() as usage:
        compiled_with(lm)
    assert len(counting.calls) == len(usage.usage_data[lm.model]) == len(lm.history) == len(lm.engine.calls)


@pytest.mark.parametrize("cap", [1, 2, 5, 17, 64, 150])
@pytest.mark.parametrize("method", ["auto", "paper"])
def test_max_calls_is_hard_with_retries_and_fallbacks(cap, method):
    def unruly(call):
        if call.number % 11 == 10:
            raise dspy.LMServerError("oops")
        return "no tags" if call.number % 3 == 2 else learner(call)

    lm = model(unruly)
    compiled = compiled_with(lm, max_calls=cap, num_threads=64, recipe=Recipe(method=method, progress=False))
    assert len(lm.engine.calls) == sum(compiled.summary.calls.values()) <= cap
    assert compiled.summary.capped
    assert accuracy(compiled, model(), [1006]) == 1


def dollars(server):
    return server.input_tokens * 0.15e-6 + server.output_tokens * 0.6e-6


def test_max_cost_is_hard_across_resumes_and_a_raised_cap_pays_nothing_twice(tmp_path):
    with Server(learner) as server:
        lm = server.lm("openai chat", max_tokens=20)
        settings = {"trainset": questions(range(64)), "num_threads": 64, "run_dir": tmp_path, "max_calls": 2000}
        for cap in (0.002, 0.002, 0.004):
            compiled = compiled_with(lm, max_cost=cap, **settings)
            assert cap / 4 < dollars(server) <= cap
            assert compiled.summary.cost == pytest.approx(dollars(server))
    examples = [repr(call.body) for call in server.calls if call.temperature is None and len(call.turns) == 1]
    assert len(examples) == len(set(examples))


def test_the_estimate_calls_no_model_and_bounds_the_run():
    optimizer = AuPair(Quiz(), n=4, max_calls=200, recipe=QUIET)
    arguments = {"student": dspy.ChainOfThought("question -> answer"), "trainset": questions(range(64))}
    with Server(learner) as server, dspy.context(lm=server.lm("openai chat", max_tokens=100)):
        estimate = optimizer.estimate(**arguments)
        assert not server.calls
        compiled = optimizer.compile(**arguments)
    expected, at_most = estimate.total
    assert expected.calls / 2 < len(server.calls) <= at_most.calls == 200
    assert server.input_tokens + server.output_tokens < at_most.tokens
    assert expected.cost / 10 < dollars(server) < at_most.cost
    assert all(calls <= estimate.phases[phase].at_most.calls for phase, calls in compiled.summary.calls.items())
    assert estimate.question[4].expected.cost == pytest.approx(4 * estimate.question[1].expected.cost)
    assert "one question, n=4" in str(estimate)


def test_a_users_price_is_used():
    lm = model(max_tokens=50)
    recipe = Recipe(prices={lm.model: (1000, 0)}, progress=False)
    compiled = compiled_with(lm, recipe=recipe, max_cost=20)
    assert compiled.summary.cost == pytest.approx(sum(len(c.body["prompt"]) // 4 for c in lm.engine.calls) / 1000)
    assert 10 < compiled.summary.cost <= 20


def test_progress_is_plain_lines_in_a_log_and_can_be_silenced(capsys):
    compiled_with(model(), recipe="auto")
    log = capsys.readouterr()
    assert "aupair: selection: 32/500 calls, pairs 24" in log.err
    assert "\r" not in log.err
    assert not log.out
    compiled_with(model())
    assert capsys.readouterr() == ("", "")


def test_no_file_of_a_run_holds_the_key(tmp_path):
    with Server(lambda call: Fault(500, KEY) if call.number == 3 else learner(call)) as server:
        student = dspy.Predict("question -> answer")
        student.set_lm(server.lm(extra_headers={"X-Token": KEY}))
        compiled_with(None, student, run_dir=tmp_path, **SMALL)
    assert {file.name: KEY in file.read_text() for file in tmp_path.glob("*.json*")} == {
        "journal.jsonl": False,
        "portfolio.json": False,
    }


@pytest.mark.parametrize("provider", ["openai chat", "anthropic"])
def test_every_kind_of_fault_is_retried_through_litellm(provider):
    with Server(learner) as server:
        calm = compiled_with(server.lm(provider), **SMALL)
    schedule = dict(zip(range(3, 100, 9), FAULTS, strict=False))
    with Server(lambda call: schedule.get(call.number) or learner(call)) as server:
        rough = compiled_with(server.lm(provider, timeout=2), **SMALL)
    assert (rough.moves, rough.summary.steps) == (calm.moves, calm.summary.steps)
    assert len(server.calls) == sum(rough.summary.calls.values()) == sum(calm.summary.calls.values()) + len(FAULTS)
