"""What a compile would cost, worked out without calling a model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from aupair_dspy.attempt.prompt import LONGEST_FEEDBACK
from aupair_dspy.methods.lineup import SET_SIZES
from aupair_dspy.plain import as_text
from aupair_dspy.recipe import GUESS_SHARE, GUESSING, MINING, MINING_SHARE, SELECTION, Recipe, phase_caps, reserve
from aupair_dspy.run.prices import FRAMING_TOKENS, Tariff, tariff
from aupair_dspy.task import Task

_BYTES_A_TOKEN = 3.5
_UNLABELLED_REPLY, _REASONING, _FEEDBACK = 150, 120, 50
"""Guesses at tokens, where the data does not show them."""
_WRONG = 0.6
"""The share of first guesses that is taken to be wrong."""


class Spend(NamedTuple):
    """Calls, tokens and dollars. A figure that cannot be known or bounded is `None`."""

    calls: int
    tokens: int | None
    cost: float | None


class Forecast(NamedTuple):
    """What is expected, and what no run exceeds."""

    expected: Spend
    at_most: Spend


@dataclass(frozen=True)
class Estimate:
    """`print` it for the table.

    Attributes:
        phases: The forecast for each phase. They share one cap, so their bounds add up to more than the total's.
        total: The forecast for the whole compile.
        question: The forecast for one question with each `n`, if it takes every attempt.
    """

    phases: Mapping[str, Forecast]
    total: Forecast
    question: Mapping[int, Forecast]

    def __str__(self) -> str:
        rows = {**self.phases, "compile": self.total} | {f"one question, n={n}": f for n, f in self.question.items()}
        lines = [f"{'':20}{'expected':>36}{'at most':>36}", f"{'':20}" + f"{'calls':>10}{'tokens':>14}{'cost':>12}" * 2]
        for name, forecast in rows.items():
            cells = [
                f"{calls:>10,}{'unknown' if tokens is None else f'{tokens:,}':>14}"
                f"{'unknown' if cost is None else f'${cost:,.4f}':>12}"
                for calls, tokens, cost in forecast
            ]
            lines.append(f"{name:20}{''.join(cells)}")
        if self.total.expected.cost is None:
            lines.append("litellm knows no price for this model. Give one with Recipe(prices=...).")
        elif self.total.at_most.cost is None:
            lines.append("Nothing bounds the size of a request. Set max_cost for a bound on money.")
        return "\n".join(lines)


class _Sizes:
    """The tokens and price of one request."""

    def __init__(self, task: Task, recipe: Recipe) -> None:
        self._tariffs: list[Tariff] = [tariff(lm, recipe.prices) for p in task.programs for lm in p.models()]
        program, problems = task.program, task.train + task.validation
        sizes = [
            sum(len(as_text(value).encode()) + len(name) * 2 + 8 for name, value in p.given.items()) for p in problems
        ]
        answers = [len(as_text(answer).encode()) for answer in task.references.values()]
        frame = program.frame_size()
        reasons = "reasoning" in program.signature.output_fields
        self.reply = (fmean(answers) / _BYTES_A_TOKEN if answers else _UNLABELLED_REPLY) + _REASONING * reasons
        self.problem, self.frame = fmean(sizes) / _BYTES_A_TOKEN, frame / _BYTES_A_TOKEN
        limits = [found.longest_reply or math.inf for found in self._tariffs]
        self.longest_reply = max(*limits, *(p.config.get("max_tokens") or 0 for p in program.predictors.values()))
        # Text has at most a token a byte. An example holds a problem, a guess, feedback and a fix.
        earlier = (
            [len(as_text(e).encode()) for e in [*task.earlier.candidates, *task.earlier.solved]] if task.earlier else []
        )
        guesses = [len(as_text(p.guess).encode()) for p in problems]
        answer = max([self.longest_reply, *answers, *guesses])
        self._longest_example = max([max(sizes) + 2 * answer, *earlier]) + 4 * LONGEST_FEEDBACK + 4 * FRAMING_TOKENS
        # Another program may put anything in a prompt, such as what it retrieves; then only the context bounds it.
        self._longest_frame = 2 * frame + 2000 if program.is_single_call and task.teacher is None else math.inf

    def expected(self, calls: float, examples: float) -> Spend:
        prompt = self.frame + self.problem + examples * (self.problem + 2 * self.reply + _FEEDBACK)
        price = self._tariffs[0].usual
        cost = price and calls * (prompt * price[0] + self.reply * price[1])
        return Spend(round(calls), round(calls * (prompt + self.reply)), cost)

    def at_most(self, calls: int, examples: int, max_cost: float | None = None) -> Spend:
        context = max(found.context or math.inf for found in self._tariffs)
        prompt = min(context, self._longest_frame + (examples + 1) * self._longest_example)
        tokens = calls * (prompt + self.longest_reply) if calls else 0
        cost = math.inf if max_cost is None else max_cost
        if tokens < math.inf and all(found.dearest for found in self._tariffs):
            cost = min(
                cost, calls * max(found.worst(prompt, self.longest_reply) for found in self._tariffs) if calls else 0
            )
        return Spend(calls, int(tokens) if tokens < math.inf else None, cost if cost < math.inf else None)


def estimate(task: Task, recipe: Recipe, n: int, max_calls: int, max_cost: float | None) -> Estimate:
    """Do the work of `AuPair.estimate`."""
    sizes, paper, steps = _Sizes(task, recipe), recipe.method == "paper", len(task.program.predictors)
    usual = {GUESSING: 0.0, MINING: recipe.k / 2 if paper else 0.5, SELECTION: 1.0 if paper else 1.2}
    most = {GUESSING: 0, MINING: recipe.k if paper else 1, SELECTION: 1 if paper else max(SET_SIZES)}
    budget = float(max_calls - reserve(max_calls))
    if max_cost is not None and (each := sizes.expected(1, usual[SELECTION]).cost):
        budget = min(budget, 0.9 * max_cost / each)
    calls = _expected_calls(task, paper, n, budget / steps)
    caps = {SELECTION: max_calls} | {phase: 0 if task.earlier else cap for phase, cap in phase_caps(max_calls).items()}
    phases = {
        phase: Forecast(
            sizes.expected(calls[phase] * steps, usual[phase]), sizes.at_most(caps[phase], most[phase], max_cost)
        )
        for phase in usual
    }
    spends = [forecast.expected for forecast in phases.values()]
    cost = None if spends[0].cost is None else sum(spend.cost or 0.0 for spend in spends)
    expected = Spend(sum(spend.calls for spend in spends), sum(spend.tokens or 0 for spend in spends), cost)
    # An adapter may ask again when it cannot parse a reply.
    question = {
        k: Forecast(sizes.expected(k * steps, usual[SELECTION]), sizes.at_most(2 * k * steps, most[SELECTION]))
        for k in range(1, n + 1)
    }
    return Estimate(phases, Forecast(expected, sizes.at_most(max_calls, max(most.values()), max_cost)), question)


def _expected_calls(task: Task, paper: bool, n: int, budget: float) -> dict[str, float]:
    guesses = mining = 0.0
    if task.earlier is not None:
        pairs = float(len(task.earlier.candidates))
    else:
        guesses = min(len(task.train), budget * (MINING_SHARE / 2 if paper else GUESS_SHARE))
        pairs = guesses * _WRONG
        if paper or len(task.references) * _WRONG < min(2 * n, pairs):
            mining = min(budget * MINING_SHARE - guesses * paper, 4 * pairs)
    cells = (pairs * _WRONG + 1 if paper else pairs + 2 * n) * len(task.validation)
    return {GUESSING: guesses, MINING: mining, SELECTION: min(budget - guesses - mining, cells)}
