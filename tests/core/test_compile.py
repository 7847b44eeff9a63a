import asyncio
import contextvars
import copy
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import dspy
import pydantic
import pytest

from aupair_dspy import AuPair, Judge, Portfolio, Recipe, SetupError, Verdict
from simulated import QUIET, Quiz, accuracy, answer_to, compiled_with, learner, model, parse, questions, tagged


class Wrapped(dspy.Module):
    def __init__(self):
        self.solve = dspy.ChainOfThought("question -> answer")

    def forward(self, question):
        return self.solve(question=question)


class Renaming(dspy.Module):
    def __init__(self):
        self.solve = dspy.Predict("task -> reply")

    def forward(self, **inputs):
        return dspy.Prediction(answer=self.solve(task=inputs["question"]).reply)


class Subclassed(dspy.Predict):
    def forward(self, question):
        return super().forward(question=question + ", please")


class AsyncOnly(dspy.Module):
    def __init__(self):
        self.solve = dspy.Predict("question -> answer")

    async def aforward(self, question):
        return await self.solve.acall(question=question)


class Rag(dspy.Module):
    def __init__(self):
        self.search = dspy.Predict("question -> query")
        self.respond = dspy.ChainOfThought("question, context -> answer")

    def forward(self, question):
        context = [f"notes on {self.search(question=question).query}"]
        return self.respond(question=question, context=context)


def any_program(call):
    if "<query>" in call.turns[-1]:
        return tagged(call, query=parse(call.turns[-1])[1])
    return tagged(call, **{"reply" if "<reply>" in call.turns[-1] else "answer": answer_to(call)})


PROGRAMS = [
    lambda: dspy.Predict("question -> answer"),
    lambda: dspy.ChainOfThought("question -> answer"),
    lambda: Subclassed("question -> answer"),
    Wrapped,
    Renaming,
    AsyncOnly,
    Rag,
]


@pytest.mark.parametrize("make", PROGRAMS)
def test_compiles_any_program_and_leaves_it_untouched(make, tmp_path):
    student, lm = make(), model(any_program)
    before = (copy.deepcopy(student.dump_state()), [type(p) for p in student.predictors()])
    compiled = compiled_with(lm, student, max_calls=800)
    assert len(lm.engine.calls) <= 800
    assert (student.dump_state(), [type(p) for p in student.predictors()]) == before
    assert not any("Not supplied" in call.body["prompt"] for call in lm.engine.calls)
    assert accuracy(compiled, lm) == 1
    compiled.save(tmp_path / "saved.json")
    again = Portfolio(make(), Quiz())
    again.load(tmp_path / "saved.json")
    assert (again.moves, again.candidates, again.n) == (compiled.moves, compiled.candidates, 4)
    assert accuracy(again, lm) == 1


def scrambled(numbers):
    """Questions whose words do not give the topic away, so that the nearest is any other and pairs must be selected."""
    rng = random.Random(numbers[0])
    texts = [f"Question {n} {' '.join(f'w{rng.randrange(30)}' for _ in range(5))}" for n in numbers]
    return [e.copy(question=text).with_inputs("question") for e, text in zip(questions(numbers), texts, strict=True)]


def test_selects_pairs_that_help_on_different_problems():
    compiled = compiled_with(model(), trainset=scrambled(range(48)), n=3, max_calls=900)
    with dspy.context(lm=model()):
        assert compiled.evaluate(scrambled(range(1000, 1024))).aupair.accuracy == 1
    assert {parse(move.fixed[-1].text)[1] for move in compiled.moves} == {"adding", "bending", "casting"}
    assert all(pair in compiled.candidates for pair in compiled.pairs)
    assert [step.gain > 0 and bool(step.settled) for step in compiled.summary.steps] == [True] * 3
    assert "optimistic" in str(compiled)


def test_no_problem_is_shown_its_own_label_or_a_duplicates():
    originals = questions(range(16))
    twins = [e.copy(question=f"  {e.question} ").with_inputs("question") for e in originals]
    lm = model()
    compiled = compiled_with(lm, trainset=originals + twins)
    with dspy.context(lm=lm):
        compiled(question=originals[0].question)
    assert any(len(call.turns) > 1 for call in lm.engine.calls)
    for call in lm.engine.calls:
        assert parse(call.turns[-1]) not in map(parse, call.turns[:-1])
        assert "a secret of the labels" not in call.body["prompt"]


def test_repairs_show_the_guess_and_the_verifiers_feedback():
    def repairer(call):
        number = parse(call.turns[-1])[0]
        sees = f"wrong {number}" in call.turns[-1] and "That is not it." in call.turns[-1]
        return tagged(call, answer=f"right {number}" if sees else f"wrong {number}")

    compiled = compiled_with(model(repairer), n=2)
    assert [move.repairs for move in compiled.moves] == [False, True]
    assert accuracy(compiled, model(repairer)) == 1


def test_labels_are_fixes_that_cost_no_call():
    compiled = compiled_with(model())
    assert {pair.origin for pair in compiled.candidates} == {"label"}
    assert "mining" not in compiled.summary.calls
    pair = compiled.candidates[0]
    number = parse(pair.text)[0]
    assert (pair.guess, pair.fix) == ({"answer": f"wrong {number}"}, {"answer": f"right {number}"})


def test_without_labels_the_model_finds_fixes():
    def lucky(call):
        number = parse(call.turns[-1])[0]
        return tagged(call, answer=f"right {number}") if call.temperature == 1 and number < 8 else learner(call)

    compiled = compiled_with(model(lucky), trainset=questions(range(32), labelled=False), max_calls=900)
    assert {pair.origin for pair in compiled.candidates} == {"model"}
    assert accuracy(compiled, model()) == 1


@pytest.mark.parametrize("as_program", [False, True])
def test_a_teacher_supplies_fixes_within_the_cap(as_program):
    strong, lm = (
        model(lambda call: tagged(call, answer=f"right {parse(call.turns[-1])[0]}"), "simulated/strong"),
        model(),
    )
    teacher = dspy.ChainOfThought("question -> answer")
    teacher.set_lm(strong)
    unlabelled = questions(range(32), labelled=False)
    compiled = compiled_with(lm, trainset=unlabelled, compiling={"teacher": teacher if as_program else strong})
    assert {pair.origin for pair in compiled.candidates} == {"teacher"}
    assert len(lm.engine.calls) + len(strong.engine.calls) == sum(compiled.summary.calls.values()) <= 500
    assert accuracy(compiled, lm) == 1


@pytest.mark.parametrize("source", ["portfolio", "file", "run", "list"])
def test_pairs_are_selected_again_without_mining(source, tmp_path):
    first = compiled_with(model(), run_dir=tmp_path)
    pairs = {"portfolio": first, "file": tmp_path / "portfolio.json", "run": str(tmp_path), "list": first.candidates}
    other = model(name="simulated/other")
    second = compiled_with(other, trainset=questions(range(100, 132)), compiling={"pairs": pairs[source]})
    assert list(second.summary.calls) == ["selection"]
    assert second.candidates == first.candidates
    assert accuracy(second, other) == 1


@pytest.mark.parametrize(
    ("answer", "labelled", "reason"), [("right", True, "first guesses were right"), ("wrong", False, "never improved")]
)
def test_with_nothing_to_mine_it_says_why_and_resamples(answer, labelled, reason, caplog):
    lm = model(lambda call: tagged(call, answer=f"{answer} {parse(call.turns[-1])[0]}"))
    compiled = compiled_with(lm, trainset=questions(range(12), labelled=labelled))
    assert ([move.kind for move in compiled.moves], compiled.pairs) == (["resample"] * 4, [])
    assert reason in caplog.text
    assert len(lm.engine.calls) < 100


def test_as_few_shot_is_the_users_class_with_demos_that_stack():
    def stacking(call):
        number, topic = parse(call.turns[-1])
        known = {"easy", *(parse(turn)[1] for turn in call.turns[:-1])}
        return tagged(call, answer=f"{'right' if topic in known else 'wrong'} {number}")

    lm = model(stacking)
    few_shot = compiled_with(lm, Wrapped(), trainset=scrambled(range(48)), max_calls=900).as_few_shot()
    assert (type(few_shot), type(few_shot.solve.predict)) == (Wrapped, dspy.Predict)
    lm.engine.calls.clear()
    assert accuracy(few_shot, lm) == 1
    assert len(lm.engine.calls) == 24


def test_as_few_shot_keeps_one_demo_when_demos_do_not_stack():
    def distracted(call):
        return learner(call) if len(call.turns) <= 2 else tagged(call, answer="wrong")

    few_shot = compiled_with(model(distracted), max_calls=900).as_few_shot()
    assert len(few_shot.demos) == 1


def test_earlier_instructions_and_demos_are_kept(tmp_path):
    student = dspy.Predict(dspy.Signature("question -> answer", "Evolved instructions."))
    student.demos = questions([7006])
    student._compiled = True
    compiled_with(model(), student).save(tmp_path / "saved.json")
    again, lm = Portfolio(dspy.Predict("question -> answer"), Quiz()), model()
    again.load(tmp_path / "saved.json")
    assert accuracy(again, lm) == 1
    assert all("Evolved instructions." in c.body["prompt"] and "7006" in c.turns[0] for c in lm.engine.calls)


class Point(pydantic.BaseModel):
    number: int
    tags: list[str]


class Locate(dspy.Signature):
    question: str = dspy.InputField()
    point: Point = dspy.OutputField()


def test_typed_outputs_survive_mining_saving_and_loading(tmp_path):
    def locator(call):
        word, number = answer_to(call).split()
        return json.dumps({"point": {"number": int(number), "tags": [word]}})

    train = [
        dspy.Example(question=e.question, point=Point(number=n, tags=["right"])).with_inputs("question")
        for n, e in enumerate(questions(range(32)))
    ]
    judges = {"metric": lambda e, p: p.point == e.point, "verifier": lambda _, p: p.point.tags == ["right"]}
    prompts = []
    with dspy.context(adapter=dspy.JSONAdapter()):
        compiled = compiled_with(model(locator), dspy.Predict(Locate), trainset=train, **judges)
        compiled.save(tmp_path / "saved.json")
        again = Portfolio(dspy.Predict(Locate), **judges)
        again.load(tmp_path / "saved.json")
        for portfolio in (compiled, again):
            with dspy.context(lm=(lm := model(locator))):
                assert portfolio(question="Question 909 on casting").point == Point(number=909, tags=["right"])
            prompts.append(sorted(call.body["prompt"] for call in lm.engine.calls))
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize(
    "metric",
    [
        lambda gold, pred: gold.answer == pred.answer,
        lambda gold, pred, trace=None: float(gold.answer == pred.answer),
        lambda gold, pred, trace, pred_name, pred_trace: dspy.Prediction(
            score=gold.answer == pred.answer, feedback="no"
        ),
        dspy.evaluate.answer_exact_match,
    ],
)
def test_any_metric_and_any_scale_of_reward_will_do(metric):
    lm = model()
    compiled = compiled_with(lm, metric=metric, verifier=lambda _, p: 70 if "right" in p.answer else -3, threshold=50)
    assert accuracy(compiled, lm) == 1


def test_under_voting_the_helpful_examples_outvote_a_wrong_first_answer():
    def scattered(call):
        answer = answer_to(call)
        return tagged(call, answer=answer if "right" in answer else f"{answer} {len(call.body['prompt'])}")

    lm = model(scattered)
    compiled = compiled_with(lm, metric=lambda e, p: e.answer == p.answer, n=5, max_calls=900)
    assert accuracy(compiled, lm) == 1


def rambler(call):
    if "<criteria>" in call.turns[-1]:
        return tagged(call, critique="Off topic.", grade=5 if '"answer": "right' in call.turns[-1] else 1)
    return tagged(call, answer=f"{answer_to(call)}, in words no. {call.number}")


def test_free_text_that_never_agrees_gets_the_best_single_attempt():
    lm = model(rambler)
    compiled = compiled_with(lm, metric=lambda e, p: p.answer.startswith(e.answer))
    assert compiled.n == 1
    assert "never agree" in str(compiled.summary)
    assert compiled.moves[0].kind != "resample"


def test_a_judge_picks_among_free_text_and_its_calls_count():
    lm = model(rambler)
    compiled = compiled_with(lm, metric=lambda e, p: p.answer.startswith(e.answer), verifier=Judge(), max_calls=900)
    assert len(lm.engine.calls) == sum(compiled.summary.calls.values()) <= 900
    with dspy.context(lm=lm):
        assert compiled(question="Question 909 on casting").answer.startswith("right 909")


def test_a_pair_holds_the_chosen_predictors_own_inputs():
    pair = compiled_with(model(any_program), Rag(), max_calls=200).candidates[0]
    assert pair.inputs == {"question": pair.text, "context": [f"notes on {parse(pair.text)[1]}"]}


def test_an_agent_is_shown_solved_examples():
    def agent(call):
        prompt = call.body["prompt"]
        number, topic = parse(call.turns[0])
        if len(call.turns) == 1:
            name, args = "look_up", {}
        else:
            helped = topic == "easy" or f"on {topic}\nanswer: right" in "\n".join(map(str.strip, prompt.splitlines()))
            name, args = "submit", {"answer": f"{'right' if helped else 'wrong'} {number}"}
        return json.dumps({"next_thought": "On.", "tool_calls": {"tool_calls": [{"name": name, "args": args}]}})

    def look_up() -> str:
        return "looked up"

    lm = model(agent)
    with dspy.context(adapter=dspy.JSONAdapter()):
        compiled = compiled_with(lm, dspy.ReAct("question -> answer", [look_up]), max_calls=600)
        assert len(lm.engine.calls) <= 600
        assert list(compiled.candidates[0].inputs) == ["question"]
        assert accuracy(compiled, lm) == 1


def test_an_unclear_predictor_is_refused_before_any_call_and_can_be_named():
    class Twice(dspy.Module):
        def __init__(self):
            self.draft, self.polish = dspy.Predict("question -> answer"), dspy.ChainOfThought("question -> answer")

        def forward(self, question):
            self.draft(question=question)
            return self.polish(question=question)

    lm = model()
    with pytest.raises(SetupError, match=r"'draft', 'polish.predict' with predictor="):
        compiled_with(lm, Twice())
    assert not lm.engine.calls
    assert accuracy(compiled_with(lm, Twice(), max_calls=800, compiling={"predictor": "polish"}), lm) == 1


def test_a_predictor_hidden_in_a_plain_thread_is_reported():
    class Threaded(Wrapped):
        def forward(self, question):
            with ThreadPoolExecutor() as pool:
                return pool.submit(self.solve, question=question).result()

    student = Threaded()
    student.set_lm(lm := model())
    with pytest.raises(SetupError, match="never called its predictor"):
        compiled_with(lm, student, max_calls=20)
    assert len(lm.engine.calls) <= 20


def test_given_guesses_are_repaired_and_cost_no_call():
    train = [e.copy(guess="wrong draft").with_inputs("question", "guess") for e in questions(range(32))]
    lm = model()
    compiled = compiled_with(lm, trainset=train, n=3)
    assert "first guesses" not in compiled.summary.calls
    assert {pair.guess["answer"] for pair in compiled.candidates} == {"wrong draft"}
    with dspy.context(lm=lm):
        assert compiled(question="Question 909 on casting", guess="wrong draft").answer == "right 909"


def test_pairs_that_overflow_the_context_are_dropped():
    def narrow(call):
        if len(call.turns) > 1 and "padding" in call.body["prompt"]:
            raise dspy.ContextWindowExceededError(message="too long")
        return learner(call)

    train = [
        e.copy(answer=e.answer, question=e.question + " padding" * (n % 3 == 0))
        for n, e in enumerate(questions(range(48)))
    ]
    compiled = compiled_with(model(narrow), trainset=[e.with_inputs("question") for e in train], max_calls=900)
    assert not any("padding" in pair.text for pair in compiled.pairs)
    assert accuracy(compiled, model(narrow)) == 1


def test_the_portfolio_does_not_depend_on_the_threads():
    saved = [compiled_with(model(), num_threads=threads).plan.dump_state() for threads in (1, 3, 64)]
    assert saved[0] == saved[1] == saved[2]


def test_acompile_uses_the_domains_examples_and_stops_when_cancelled():
    class Stocked(Quiz):
        examples = questions(range(32))

    gate = threading.Event()
    slow = model(lambda call: gate.wait() and learner(call))

    async def main():
        optimizer, program = AuPair(Stocked(), n=4, max_calls=500, recipe=QUIET), dspy.Predict("question -> answer")
        with dspy.context(lm=slow):
            task = asyncio.create_task(optimizer.acompile(program))
        while len(slow.engine.calls) < 4:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        gate.set()
        with dspy.context(lm=model()):
            return await optimizer.acompile(program)

    assert accuracy(contextvars.copy_context().run(asyncio.run, main()), model()) == 1
    assert len(slow.engine.calls) == 4


def test_an_identical_answer_is_judged_once():
    judged = []

    class Counting(Quiz):
        def verify(self, inputs, prediction):
            judged.append((inputs["question"], prediction.answer))
            return super().verify(inputs, prediction)

    compiled_with(model(), domain=Counting())
    assert len(judged) == len(set(judged)) > 32


class Graded(Quiz):
    """An answer "right 5 by half" is worth half."""

    def verify(self, inputs, prediction):
        score = {"nothing": 0.0, "third": 1 / 3, "half": 0.5}.get(prediction.answer.split()[-1], 1.0)
        return Verdict(score, "words of feedback", accepted=score == 1)

    def score(self, example, prediction):
        return self.verify({}, prediction) if prediction.answer else Verdict(0.0)


def climber(call):
    """Improves by a step on each repair; on validation problems, only after a pair on the same topic."""
    number, topic = parse(call.turns[-1])
    if "<previous_attempt>" not in call.turns[-1]:
        return tagged(call, answer="by nothing" if topic == "easy" else "by third")
    if number < 100:
        return tagged(call, answer="by half" if "by third" in call.turns[-1] else "whole")
    return tagged(call, answer="whole" if parse(call.turns[-2])[1] == topic else "by nothing")


def test_the_papers_recipe_chains_fixes_fills_the_matrix_and_extracts():
    lm, validation = model(climber), questions(range(104, 112), labelled=False)
    compiled = compiled_with(
        lm,
        domain=Graded(),
        trainset=questions(range(48)),
        compiling={"valset": validation},
        recipe=Recipe(method="paper", progress=False),
        max_calls=2000,
        n=8,
    )
    # 36 guesses lie between 0 and 1, and each climbs two steps. Labels are not used.
    assert sorted(tuple(pair.scores) for pair in compiled.candidates) == [(1 / 3, 0.5)] * 36 + [(0.5, 1.0)] * 36
    assert max(len(call.turns) - 1 for call in lm.engine.calls) == 32
    assert compiled.summary.calls["selection"] == 8 + 72 * 8
    assert not any("words of feedback" in call.body["prompt"] for call in lm.engine.calls)
    assert [parse(pair.text)[1] for pair in compiled.pairs] == ["adding", "bending", "casting"]
    assert [step.gain for step in compiled.summary.steps] == [3 / 8, 2 / 8, 1 / 8]
    with dspy.context(lm=lm):
        assert compiled(question="Question 910 on easy").aupair.calls == 1 + 3


def test_the_papers_recipe_fills_a_smaller_matrix_under_a_cap():
    lm = model(climber)
    compiled = compiled_with(
        lm,
        domain=Graded(),
        trainset=questions(range(48)),
        compiling={"valset": questions(range(104, 152))},
        recipe=Recipe(method="paper", progress=False),
        max_calls=300,
    )
    assert 240 < len(lm.engine.calls) <= 300
    assert compiled.summary.capped
    assert compiled.pairs
