"""An in-process model that takes its time, and a domain to go with it."""

import asyncio
import random
import re
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import dspy
from dspy.lm15 import Message, Request, Response, Usage

from aupair_dspy import Domain, Verdict

LATENCY = 0.1
SIGNATURE = "question -> answer"
_TOPICS = 6

Seconds = Callable[[random.Random], float]
"""Says how long something takes, given a generator that is seeded by what it is."""


def questions(numbers: Iterable[int]) -> list[dspy.Example]:
    """Return examples whose right answer to question 12 is "right 12"."""
    fields = [{"question": f"Question {n}: {'what is asked here? ' * 10}", "answer": f"right {n}"} for n in numbers]
    return [dspy.Example(found).with_inputs("question") for found in fields]


def number(text: str) -> int:
    """Return the first number in a question or an answer."""
    return int(re.findall(r"\d+", text[:40])[0])


@dataclass
class Engine:
    """Answers by the prompt alone, and best after an example on the question's topic.

    Attributes:
        chances: Of a right answer without such an example, and with one.
        calls: Requests so far.
        waited: Their latencies, summed.
    """

    latency: Seconds = lambda _: LATENCY
    chances: tuple[float, float] = (0.15, 0.7)
    calls: int = field(default=0, init=False)
    waited: float = field(default=0.0, init=False)

    def lm(self) -> dspy.LM:
        """Return the model, for sync and async use."""
        return dspy.LM("simulated/model", engine=self, async_engine=_AsyncEngine(self), cache=False)

    def complete(self, request: Request) -> Response:
        """Answer after a while."""
        seconds, response = self.answer(request)
        if seconds:
            time.sleep(seconds)
        return response

    def answer(self, request: Request) -> tuple[float, Response]:
        """Return the latency and the response."""
        turns = [message.text or "" for message in request.messages if message.role == "user"]
        luck = random.Random(repr((turns, request.config.temperature)))
        *shown, asked = map(number, turns)
        right = luck.random() < self.chances[bool(shown) and shown[-1] % _TOPICS == asked % _TOPICS]
        text = f"<answer>right {asked}</answer>" if right else f"<answer>wrong {asked} {luck.randrange(99)}</answer>"
        seconds = self.latency(luck)
        self.calls += 1
        self.waited += seconds
        usage = Usage(input_tokens=50 * len(turns), output_tokens=5)
        return seconds, Response(None, "simulated", Message.assistant(text), "stop", usage)


@dataclass
class _AsyncEngine:
    engine: Engine

    async def complete(self, request: Request) -> Response:
        seconds, response = self.engine.answer(request)
        await asyncio.sleep(seconds)
        return response


class Quiz(Domain):
    """Its verifier is perfect. A wrong answer gets partial credit, which the paper's recipe needs."""

    outputs = ("answer",)

    def __init__(self, testing: Seconds | None = None) -> None:
        self._testing = testing

    def score(self, example: dspy.Example, prediction: dspy.Prediction) -> Verdict:
        """Compare with the label."""
        return Verdict(1.0 if prediction.answer == example.answer else 0.5)

    def verify(self, inputs: Mapping[str, Any], prediction: dspy.Prediction) -> Verdict:
        """Accept the right answer, after the time that its tests take."""
        if self._testing is not None and prediction.answer.startswith("wrong"):
            time.sleep(self._testing(random.Random(prediction.answer)))
        right = prediction.answer == f"right {number(inputs['question'])}"
        return Verdict(float(right), "" if right else "That is not it.", accepted=right)
