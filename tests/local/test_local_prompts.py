"""The rewriting of prompts and replies, with a script standing in for the model's process."""

import enum
import random
from concurrent.futures import Future
from typing import Any, Literal

import dspy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aupair_dspy.local import engine
from aupair_dspy.local.runner import Written

pytestmark = pytest.mark.filterwarnings('ignore:Field name "schema"')
adapters = pytest.mark.parametrize(
    "adapter", [None, dspy.ChatAdapter(), dspy.JSONAdapter()], ids=["xml", "chat", "json"]
)


def run(program, inputs, write, *, adapter=None, calls=1, **options):
    """Call the program on a model that answers each job with `write(job)`. Return the prediction and the jobs."""
    jobs = []

    def submit(model, job):
        jobs.append(job)
        text = write(job) if callable(write) else write
        text = text[: min((text.index(stop) for stop in job.stop if stop in text), default=None)]
        future = Future()
        future.set_result(Written(text, input_tokens=10, output_tokens=3))
        return future

    lm = dspy.LM("local/script", engine=engine.Engine("script"), cache=False, **options)
    with pytest.MonkeyPatch.context() as patch, dspy.context(lm=lm, adapter=adapter):
        patch.setattr(engine, "submit", submit)
        prediction = program(**inputs)
    assert len(lm.history) == calls, "the adapter had to ask again"
    return prediction, jobs


def shown(job):
    return "\n".join(text for _, text in job.turns)


@adapters
def test_a_code_problem_is_asked_bare_with_its_function_begun(adapter):
    problem = "Find the pairs.\nassert set(pairs([1, 2])) == {(1, 2)}"
    reply = "xs):\n    return [xs]\n\nassert pairs([]) == []\n```\nThis function..."
    prediction, [job] = run(dspy.Predict("problem -> code"), {"problem": problem}, reply, adapter=adapter)
    assert job.turns == (("user", problem),)
    assert job.opening == "```python\ndef pairs("
    assert prediction.code == "def pairs(xs):\n    return [xs]"


def test_a_program_for_stdin_keeps_its_print():
    code = "n = int(input())\nprint(n + 1)"
    prediction, _ = run(dspy.Predict("problem -> code"), {"problem": "Read n and print n + 1."}, f"{code}\n```")
    assert prediction.code == code


@pytest.mark.parametrize(
    ("signature", "text", "opening"),
    [
        ("airport -> code", "Heathrow", "Code:"),
        ("question -> query", "Who wrote Emma?", "Query:"),
        ("task -> code", "Write a JavaScript function that adds.", "```javascript\n"),
        ("question -> sql", "How many rows were deleted?", "```sql\nSELECT"),
        ("question -> sql", "Delete the old rows.", "```sql\n"),
    ],
)
def test_the_opening_suits_the_output(signature, text, opening):
    _, [job] = run(dspy.Predict(signature), {signature.split()[0]: text}, "x")
    assert job.opening == opening


@adapters
def test_a_schema_that_covers_the_demos_is_stated_once_and_first(adapter):
    program = dspy.Predict("question, schema -> sql")
    program.demos = [{"question": "How many a?", "schema": "TABLE a", "sql": "```sql\nSELECT 1\n```"}]
    _, [job] = run(program, {"question": "How many b?", "schema": "TABLE a\nTABLE b"}, " 2", adapter=adapter)
    assert job.turns == (
        ("user", "Schema:\nTABLE a\nTABLE b\n\nQuestion: How many a?"),
        ("assistant", "```sql\nSELECT 1\n```"),
        ("user", "Question: How many b?"),
    )


def test_a_demo_from_another_database_keeps_its_own_schema():
    program = dspy.Predict("question, schema -> sql")
    program.demos = [{"question": "How many z?", "schema": "TABLE z", "sql": "SELECT 1"}]
    _, [job] = run(program, {"question": "How many b?", "schema": "TABLE a\nTABLE b"}, " 2")
    assert "TABLE z" in job.turns[0][1] and "TABLE b" not in job.turns[0][1]
    assert "TABLE b" in job.turns[-1][1]


@adapters
def test_a_repair_shows_each_wrong_answer_with_its_feedback(adapter):
    program = dspy.Predict("question, previous_attempt, feedback -> answer")
    program.demos = [{"question": "q1", "previous_attempt": "w1", "feedback": "f1", "answer": "a1"}]
    inputs = {"question": "q2", "previous_attempt": "w2", "feedback": "f2"}
    _, [job] = run(program, inputs, " a2", adapter=adapter)
    (_, first), (_, fix), (_, last) = job.turns
    assert all(word in first for word in ("q1", "w1", "f1")) and all(word in last for word in inputs.values())
    assert fix == "Answer: a1"


@adapters
def test_reasoning_comes_first_and_an_incomplete_demo_shows_what_it_has(adapter):
    program = dspy.ChainOfThought(dspy.Signature("question -> answer", "Be brief."))
    program.predict.demos = [{"question": "1 + 1?", "answer": "two"}]
    replies = iter([" Add them.\nAnswer: early", " four"])
    prediction, jobs = run(program, {"question": "2 + 2?"}, lambda job: next(replies), adapter=adapter)
    assert (str(prediction.reasoning), prediction.answer) == ("Add them.", "four")
    assert jobs[1].opening.endswith(" Add them.\nAnswer:")
    assert jobs[0].turns[1] == ("assistant", "Answer: two")
    assert "Be brief." in shown(jobs[0]) and "supplied" not in shown(jobs[0])


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Person(pydantic.BaseModel):
    name: str
    age: int
    colour: Colour
    parent: "Person | None"


class Typed(dspy.Signature):
    text: str = dspy.InputField()
    note: str = dspy.OutputField()
    count: int = dspy.OutputField()
    share: float = dspy.OutputField()
    sure: bool = dspy.OutputField()
    label: Literal["yes", "it's not"] = dspy.OutputField()
    colour: Colour = dspy.OutputField()
    maybe: int | None = dspy.OutputField()
    numbers: list[int] = dspy.OutputField()
    pair: tuple[int, str] = dspy.OutputField()
    extras: dict[str, Any] = dspy.OutputField()
    people: list[Person] = dspy.OutputField()
    source: dspy.Code["python"] = dspy.OutputField()  # noqa: F821


awkward = st.lists(
    st.sampled_from([*"<>\n\"'\\{}[]=-&, é7", "</note>", "<count>", "</item>", "[[ ## count ## ]]", "```", "a", "1.5"])
).map("".join)


@adapters
@given(texts=st.lists(awkward, min_size=1, max_size=4), seed=st.integers(0, 99))
def test_whatever_the_model_writes_parses_the_first_time(adapter, texts, seed):
    draw = random.Random(seed).choice
    prediction, _ = run(dspy.Predict(Typed), {"text": "x"}, lambda job: draw(job.choices or texts), adapter=adapter)
    assert type(prediction.count) is int and isinstance(prediction.colour, Colour)
    assert all(isinstance(person, Person) for person in prediction.people)


@adapters
@given(first=awkward, second=awkward)
def test_inputs_reach_the_model_unchanged(adapter, first, second):
    first, second = f"A{first}Z", f"B{second}Z"
    _, [job] = run(dspy.Predict("note, question -> answer"), {"note": first, "question": second}, "x", adapter=adapter)
    assert first in shown(job) and shown(job).endswith(second)


@pytest.mark.parametrize(
    ("text", "value"), [(" 42.", 42), (" about -7 degrees", -7), (" 2 + 3 = 5", 5), (" 1,200", 1200)]
)
def test_a_number_is_read_from_a_sentence(text, value):
    assert run(dspy.Predict("question -> answer: int"), {"question": "?"}, text)[0].answer == value


@adapters
def test_a_structured_demo_is_shown_as_json(adapter):
    program = dspy.Predict("text -> maybe: int | None, numbers: list[int]")
    program.demos = [{"text": "1 and 2", "maybe": None, "numbers": [1, 2]}]
    _, jobs = run(program, {"text": "3"}, lambda job: job.choices[-1] if job.choices else " 3", adapter=adapter)
    assert jobs[0].turns[1][1].endswith("Numbers: [1, 2]")


def test_settings_reach_the_model_and_outputs_share_max_tokens():
    options = {"temperature": 0.7, "max_tokens": 20, "stop": ["END"]}
    prediction, jobs = run(dspy.Predict("question -> a, b"), {"question": "?"}, " so END on", **options)
    assert (prediction.a, prediction.b) == ("so", "so")
    assert [(job.temperature, job.max_tokens) for job in jobs] == [(0.7, 10), (0.7, 17)]


def test_a_plain_prompt_is_passed_on_as_it_is():
    replies, [job] = run(lambda: dspy.settings.lm("hi"), {}, "Hello.")
    assert (replies, job.turns[-1], job.opening) == (["Hello."], ("user", "hi"), "")


def test_an_agent_sees_its_earlier_calls_and_their_results():
    def double(n: int):
        return 2 * n

    # Each turn: the thought, the tool, the one argument's name, and its value.
    texts = iter([" Double it.", "double", "n", " 21", " Done.", "submit", "answer", "42"])

    def write(job):
        if not job.choices:
            return next(texts)
        wanted = " " if job.opening.endswith('"n":') else ' "'
        return wanted if wanted in job.choices else job.choices[-1]

    agent = dspy.ReAct("question -> answer", tools=[double])
    prediction, jobs = run(agent, {"question": "Twice 21?"}, write, calls=2)
    assert prediction.answer == "42"
    assert '{"name": "double", "args": {"n": 21}}' in shown(jobs[-1]) and "Tool result: 42" in shown(jobs[-1])
    assert "placeholders" not in shown(jobs[-1])


def test_an_image_is_refused():
    image = dspy.Image("data:image/png;base64,AAAA")
    with pytest.raises(dspy.LMUnsupportedFeatureError, match="reads text"):
        run(dspy.Predict("photo: dspy.Image -> answer"), {"photo": image}, "x")
