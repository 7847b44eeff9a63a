"""A whole compile from one set of examples: check, hold out, compile and evaluate, under one budget."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import dspy

from aupair_dspy.attempt import Problem
from aupair_dspy.errors import CapTooLowError, SetupError
from aupair_dspy.estimate import Estimate, Forecast, Spend, estimate
from aupair_dspy.evaluation import Evaluation
from aupair_dspy.optimizer import AuPair
from aupair_dspy.plain import digest
from aupair_dspy.portfolio import Portfolio
from aupair_dspy.run import journal
from aupair_dspy.run.account import Account
from aupair_dspy.run.cluster import connected
from aupair_dspy.run.prices import tariff
from aupair_dspy.task import Pairs, Task

logger = logging.getLogger(__name__)

HELD_OUT_SHARE, MOST_HELD_OUT = 0.3, 100
EVALUATION_SHARE = 0.4
"""The most of a budget that the compile leaves for the held-out evaluation."""
_MOST_BYTES_A_TOKEN = 8
"""A request is reserved at a token a byte, its JSON framing included."""


def split(problems: Sequence[Problem], hold_out: float | None, seed: int) -> tuple[list[Problem], list[Problem]]:
    """Return the problems to compile on, and those to hold out. Duplicates stay on one side.

    Which are held out depends on the seed and not on their order. They come shuffled, so any prefix is a fair sample.

    Args:
        hold_out: A share below 1, or a count. By default `HELD_OUT_SHARE`, up to `MOST_HELD_OUT`.

    Raises:
        SetupError: Nothing would be left to compile on.
    """
    rank = {problem.key: digest(seed, problem.key) for problem in problems}
    if hold_out is None:
        count = min(round(HELD_OUT_SHARE * len(rank)), MOST_HELD_OUT)
    elif 0 <= hold_out < math.inf:
        count = max(round(hold_out * len(rank)), hold_out > 0) if hold_out < 1 else int(hold_out)
    else:
        raise SetupError(f"hold_out must be a share such as 0.3 or a count, not {hold_out}.")
    if count >= len(rank):
        raise SetupError(f"Holding out {count} of {len(rank)} problems leaves none to compile on. Lower hold_out.")
    held = set(sorted(rank, key=rank.__getitem__)[:count])
    shuffled = sorted((problem for problem in problems if problem.key in held), key=lambda p: (rank[p.key], p.id))
    return [problem for problem in problems if problem.key not in held], shuffled


class Spent(NamedTuple):
    """What journals hold.

    Attributes:
        cost: Dollars paid, or `None` if a price is not known.
        bound: The dollars that count against a cap: a request that may have been billed counts at its worst case.
    """

    calls: int = 0
    cost: float | None = 0.0
    bound: float = 0.0


def spent_in(folder: Path, pattern: str = "*") -> Spent:
    """Return what the run in `folder` has spent in those of its journals whose names fit the pattern."""
    paths = [path for path in [folder / journal.JOURNAL, *folder.glob(journal.EVALUATIONS)] if path.match(pattern)]
    accounts = [Account(journal=journal.Journal(None, journal.read(path))) for path in paths if path.is_file()]
    priced = all(reply["cost"] is not None for account in accounts for reply in account.replies.values())
    cost, held = sum(account.cost for account in accounts), sum(account.held for account in accounts)
    return Spent(sum(account.calls for account in accounts), cost if priced else None, cost + held)


class Study:
    """Compiles on most of the examples and evaluates on the rest. Making one checks them all, and calls no model.

    Args:
        optimizer: Its `max_calls` and `max_cost` bound the compile and the evaluation together, across resumes.
        hold_out: As in `split`.

    Attributes:
        trainset: The good examples to compile on.
        held_out: The good examples to evaluate on.
    """

    def __init__(
        self,
        optimizer: AuPair,
        student: dspy.Module,
        examples: Iterable[dspy.Example],
        *,
        hold_out: float | None = None,
        predictor: str | None = None,
        pairs: Pairs = None,
    ) -> None:
        self._optimizer, self._student, self._predictor, self._pairs = optimizer, student, predictor, pairs
        portfolio = Portfolio(student, optimizer.domain, predictor=predictor)
        with connected(optimizer.recipe.ray):
            task = Task(portfolio, examples, None, None, pairs, recipe=optimizer.recipe, threads=optimizer.num_threads)
        train, held = split(task.train, hold_out, optimizer.seed)
        task.train = task.validation = train
        self._task = task
        self.trainset, self.held_out = ([p.example for p in side if p.example is not None] for side in (train, held))
        # Each problem gets up to n attempts from the portfolio, and as many from best-of-n.
        self._question = estimate(task, optimizer.recipe, optimizer.n, 1, None).question[optimizer.n]
        self._need = _times(self._question.expected, 2 * len(held))

    def estimate(self) -> Estimate:
        """Return what a run from the start would cost, the held-out evaluation included."""
        own = self._optimizer
        found = estimate(self._task, own.recipe, own.n, *self._compile_caps(Spent(), Spent()))
        if not self.held_out:
            return found
        spent = found.total.expected
        shares = [1.0, (own.max_calls - spent.calls) / self._need.calls]
        if own.max_cost is not None and self._need.cost:
            shares.append((own.max_cost - (spent.cost or 0.0)) / self._need.cost)
        most = _times(self._question.at_most, 2 * len(self.held_out))
        extra = Forecast(_times(self._need, max(0.0, min(shares))), self._capped(most))
        total = Forecast(_sum(spent, extra.expected), self._capped(_sum(found.total.at_most, extra.at_most)))
        return replace(found, phases={**found.phases, "held-out evaluation": extra}, total=total)

    def compile(self, run_dir: str | os.PathLike[str]) -> Portfolio:
        """Compile into `run_dir`, or go on from what it holds, leaving enough of the budget for `evaluate`."""
        own, folder = self._optimizer, Path(run_dir)
        calls, cost = self._compile_caps(spent_in(folder, journal.JOURNAL), spent_in(folder, journal.EVALUATIONS))
        settings = {"n": own.n, "recipe": own.recipe, "num_threads": own.num_threads, "seed": own.seed}
        optimizer = AuPair(own.domain, max_calls=calls, max_cost=cost, run_dir=folder, **settings)  # type: ignore[arg-type]
        return optimizer.compile(self._student, trainset=self.trainset, predictor=self._predictor, pairs=self._pairs)

    def evaluate(self, portfolio: Portfolio) -> Evaluation | None:
        """Evaluate what `compile` returned with what is left of the budget. `None` if not one problem is finished."""
        if not self.held_out or portfolio.run_dir is None:
            return None
        own, spent = self._optimizer, spent_in(portfolio.run_dir, journal.JOURNAL)
        calls, cost = (
            own.max_calls - spent.calls,
            None if own.max_cost is None else max(0.0, own.max_cost - spent.bound),
        )
        try:
            if calls > 0:
                return portfolio.evaluate(self.held_out, num_threads=own.num_threads, max_calls=calls, max_cost=cost)
        except CapTooLowError:
            pass
        logger.warning("The cap was reached before one problem was evaluated. Raise max_calls or max_cost to go on.")
        return None

    def _compile_caps(self, compiled: Spent, evaluated: Spent) -> tuple[int, float | None]:
        """Return the caps of the compile alone. They never fall below what it has spent, which is replayed for free."""

        def share(cap: float, own: float, other: float, need: float) -> float:
            return max(own, cap - other - min(need, EVALUATION_SHARE * max(0.0, cap - other)))

        max_calls, max_cost = self._optimizer.max_calls, self._optimizer.max_cost
        calls = max(1, math.ceil(share(max_calls, compiled.calls, evaluated.calls, self._need.calls)))
        if max_cost is None:
            return calls, None
        # A request is admitted only if its worst case fits, so the last one needs more room than it will use.
        each = self._question.expected
        tariffs = [tariff(lm, self._optimizer.recipe.prices) for lm in self._task.program.models()]
        size = _MOST_BYTES_A_TOKEN * (each.tokens or 0) / each.calls
        room = max(found.worst(size, found.longest_reply or 0) for found in tariffs) if self.held_out else 0.0
        return calls, share(max_cost, compiled.bound, evaluated.bound, (self._need.cost or 0.0) + room)

    def _capped(self, spend: Spend) -> Spend:
        costs = [cost for cost in (spend.cost, self._optimizer.max_cost) if cost is not None]
        return Spend(min(spend.calls, self._optimizer.max_calls), spend.tokens, min(costs, default=None))


def _times(spend: Spend, factor: float) -> Spend:
    calls, tokens, cost = spend
    return Spend(round(calls * factor), tokens and round(tokens * factor), cost and cost * factor)


def _sum(one: Spend, other: Spend) -> Spend:
    return Spend(*(None if None in pair else sum(pair) for pair in zip(one, other, strict=True)))  # type: ignore[arg-type]
