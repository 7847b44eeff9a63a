"""Simulated models whose chance of a right answer depends on the example shown.

They test selection's logic and speed. They say nothing about the quality of any real model.

A problem's wording says nothing about which examples help it, and a model that is shown several examples heeds one of
them at random. So neither the nearest examples nor a large set is a short cut, and only selection differs.
"""

import random
import re
import threading
from collections import Counter

import dspy
import numpy as np
from dspy.lm15 import Message, Response, Usage

from aupair_dspy import Domain, Verdict

SHAPES = ("skills", "topics", "quality", "useless", "harmful")
HELPFUL = SHAPES[:3]
_WORDS = [a + b for a in "bcdfghjklmnprstvz" for b in ("an", "el", "ip", "or", "um", "ask", "ent", "ill")]


class World:
    """Problems, and a model's chance on each.

    Shapes:
        skills: Each problem needs one of 12 skills, whose frequencies fall as 1/rank. Examples of that skill help.
        topics: Each problem blends 8 topics. An example helps as far as its blend is like the problem's.
        quality: Examples differ only in quality, which is the same for every problem.
        useless: Examples change nothing.
        harmful: Every example does harm.
    """

    def __init__(self, shape, seed, size=2400, false_accepts=0.0):
        self.shape, self.seed, self.size, self.false_accepts = shape, seed, size, false_accepts
        rng = np.random.default_rng([seed, SHAPES.index(shape)])
        self.ease = rng.normal(-3.5, 2.0, size)
        frequency = 1 / np.arange(1, 13)
        self.skill = rng.choice(12, size, p=frequency / frequency.sum())
        blend = rng.dirichlet(np.linspace(0.4, 0.1, 8), size)
        self.blend = blend / np.linalg.norm(blend, axis=1, keepdims=True)
        self.clarity = rng.uniform(0.4, 1.0, size)
        self.quality = rng.normal(0.0, 1.0, size)
        self.words = rng.choice(_WORDS, (size, 6))

    def chance(self, problems, example=None, repair=False):
        """The chance of a right answer to each of `problems`, after `example` if there is one."""
        logit = self.ease[problems]
        if example is not None:
            logit = logit + self._help(problems, example) - (0.3 if repair and self.shape in HELPFUL else 0.0)
        return 1 / (1 + np.exp(-logit))

    def _help(self, problems, example):
        if self.shape == "skills":
            return 6.0 * self.clarity[example] * (self.skill[problems] == self.skill[example])
        if self.shape == "topics":
            return 6.0 * self.clarity[example] * (self.blend[problems] * self.blend[example]).sum(axis=-1) ** 3
        return {"quality": self.quality[example], "useless": 0.0, "harmful": -1.0}[self.shape]

    def text(self, problem):
        return f"Problem #{problem}: {' '.join(self.words[problem])}"

    def examples(self, problems):
        return [dspy.Example(question=self.text(p), answer=f"right {p}").with_inputs("question") for p in problems]

    def lm(self):
        return dspy.LM("simulated/" + self.shape, engine=_Engine(self), cache=False)

    def delivered(self, chances):
        """The expected accuracy of attempts with these chances (attempts x problems) under the verifier."""
        going_on = np.cumprod((1 - chances) * (1 - self.false_accepts), axis=0)
        return float((chances[0] + (chances[1:] * going_on[:-1]).sum(axis=0)).mean())


def number(text):
    return int(re.search(r"#(\d+)", text)[1])


class _Engine:
    def __init__(self, world):
        self.world, self.asked, self.lock = world, Counter(), threading.Lock()

    def complete(self, request):
        *shown, question = [message.text for message in request.messages if message.role == "user"]
        with self.lock:
            prompt = (*shown, question)
            self.asked[prompt] += 1
            rng = random.Random(repr((self.world.seed, prompt, self.asked[prompt])))
        problem, example = number(question), number(rng.choice(shown)) if shown else None
        if rng.random() < self.world.chance(problem, example, "<previous_attempt>" in question):
            answer = f"right {problem}"
        else:
            answer = "plausible" if rng.random() < self.world.false_accepts else "wrong"
        usage = Usage(input_tokens=20 * len(prompt), output_tokens=5)
        return Response(None, "simulated", Message.assistant(f"<answer>{answer}</answer>"), "stop", usage)


class Checked(Domain):
    """Its verifier accepts right answers, and the wrong ones that the model made plausible."""

    outputs = ("answer",)

    def score(self, example, prediction):
        return Verdict(float(prediction.answer == example.answer))

    def verify(self, inputs, prediction):
        return Verdict(float(prediction.answer != "wrong"), accepted=prediction.answer != "wrong")
