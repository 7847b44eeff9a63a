"""A simulated model for tests of logic: it can answer a question only after an example on the same topic."""

import asyncio
import re
import threading

import dspy
from dspy.lm15 import Message, Response, Usage

from aupair_dspy import AuPair, Domain, Recipe, Verdict
from servers import Call

TOPICS = ("adding", "adding", "adding", "bending", "bending", "casting", "easy", "easy")
QUIET = Recipe(progress=False)


def questions(numbers, *, labelled=True):
    """Examples whose right answer to "Question 12 on casting" is "right 12"."""
    found = [{"question": f"Question {n} on {TOPICS[n % len(TOPICS)]}", "answer": f"right {n}"} for n in numbers]
    return [dspy.Example(f if labelled else {"question": f["question"]}).with_inputs("question") for f in found]


def parse(text):
    """Return the number and topic of the question in a text."""
    number = int(re.search(r"Question (\d+)", text)[1])
    return number, TOPICS[number % len(TOPICS)]


def tagged(call, **fields):
    """Word a reply for the default adapter, with a plan if one is asked for."""
    plan = {"plan": "Think."} if "<plan>" in call.turns[-1] else {}
    return "".join(f"<{name}>{value}</{name}>" for name, value in (plan | fields).items())


def answer_to(call):
    """Right if the question is easy, or the last example shown is on its topic."""
    number, topic = parse(call.turns[-1])
    helped = topic == "easy" or (len(call.turns) > 1 and parse(call.turns[-2])[1] == topic)
    return f"right {number}" if helped else f"wrong {number}"


def learner(call):
    return tagged(call, answer=answer_to(call))


class Quiz(Domain):
    """Its verifier is perfect."""

    outputs = ("answer",)

    def score(self, example, prediction):
        return Verdict(float(prediction.answer == f"right {parse(example.question)[0]}"), "a secret of the labels")

    def verify(self, inputs, prediction):
        right = prediction.answer.startswith("right")
        return Verdict(float(right), "" if right else "That is not it.", accepted=right)


class Engine:
    """An in-process model that answers with `reply(call)`, and keeps its `calls`."""

    def __init__(self, reply):
        self.reply, self.calls, self.lock = reply, [], threading.Lock()

    def complete(self, request):
        turns = [message.text for message in request.messages if message.role == "user"]
        whole = "\n".join([str(request.system), *(message.text or "" for message in request.messages)])
        with self.lock:
            call = Call(turns, {"temperature": request.config.temperature, "prompt": whole}, len(self.calls))
            call.body["seed"] = request.config.seed
            self.calls.append(call)
        text = self.reply(call)
        usage = Usage(input_tokens=len(whole) // 4, output_tokens=len(text) // 4 + 1)
        return Response(None, "simulated", Message.assistant(text), "stop", usage)


class _AsyncEngine:
    def __init__(self, engine):
        self.engine = engine

    async def complete(self, request):
        await asyncio.sleep(0)
        return self.engine.complete(request)


def model(reply=learner, name="simulated/model", **settings):
    engine = Engine(reply)
    return dspy.LM(name, engine=engine, async_engine=_AsyncEngine(engine), **{"cache": False, **settings})


def compiled_with(lm, program=None, domain=None, *, trainset=None, compiling=None, **settings):
    """Compile quietly, by default a plain predictor on 32 questions."""
    domain = domain or (None if "metric" in settings else Quiz())
    optimizer = AuPair(domain, **{"n": 4, "max_calls": 500, "recipe": QUIET, **settings})
    with dspy.context(lm=lm):
        return optimizer.compile(
            program or dspy.Predict("question -> answer"),
            trainset=questions(range(32)) if trainset is None else trainset,
            **compiling or {},
        )


def accuracy(program, lm, numbers=range(1000, 1024)):
    with dspy.context(lm=lm):
        return sum(program(**e.inputs()).answer == e.answer for e in questions(numbers)) / len(numbers)
