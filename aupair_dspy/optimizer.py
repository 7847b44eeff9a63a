"""The optimizer: check the data, mine, select."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import random
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import dspy
from dspy.teleprompt.teleprompt import Teleprompter

from aupair_dspy import session
from aupair_dspy.domain import Domain
from aupair_dspy.errors import SetupError
from aupair_dspy.estimate import Estimate, estimate
from aupair_dspy.methods.auto import Auto
from aupair_dspy.methods.brief import Brief
from aupair_dspy.methods.heritage import take_over
from aupair_dspy.methods.paper import Paper
from aupair_dspy.metric import Function, domain_from
from aupair_dspy.mining import Mine
from aupair_dspy.plan import Plan
from aupair_dspy.portfolio import Portfolio
from aupair_dspy.recipe import Recipe, phase_caps, require_amount, require_count, reserve
from aupair_dspy.run.cluster import connected
from aupair_dspy.run.journal import JOURNAL, PORTFOLIO
from aupair_dspy.run.threads import off_loop
from aupair_dspy.runner import Runner
from aupair_dspy.stages import Stages, caps_of
from aupair_dspy.task import Pairs, Task, Teacher

logger = logging.getLogger(__name__)

Examples = Iterable[dspy.Example] | None
MONEY_RESERVE = 0.1


class AuPair(Teleprompter):
    """Mines pairs of wrong and better answers, and selects a few that help on different problems.

    Args:
        domain: Judges answers. A string names a domain that is registered by entry point.
        metric: Any DSPy metric from 0 to 1, in place of a domain.
        verifier: With `metric`, a reward function `(inputs, prediction)` as in `dspy.BestOfN`. With none, answers vote.
        threshold: The reward at which an answer is accepted.
        n: The most attempts on a problem, the first included.
        recipe: "auto", "paper" or a `Recipe`.
        max_calls: A hard cap on the requests of a compile, across resumes.
        max_cost: A hard cap in dollars.
        run_dir: A folder for the journal. Compiling again with it pays for nothing twice.
        num_threads: How many attempts run at once. It does not change the result.
        seed: Seeds every choice.
    """

    def __init__(
        self,
        domain: Domain | str | None = None,
        *,
        metric: Function | None = None,
        verifier: Function | None = None,
        threshold: float | None = 1.0,
        n: int = 8,
        recipe: Recipe | str = "auto",
        max_calls: int = 2000,
        max_cost: float | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        num_threads: int = 16,
        seed: int = 0,
    ) -> None:
        if domain is None and metric is None:
            raise SetupError(
                "There is nothing to score answers with. Pass a domain, such as CodeRepair(), or metric=..."
            )
        self.domain = domain_from(domain, metric, verifier, threshold)
        self.n = require_count("n", n)
        self.recipe = recipe if isinstance(recipe, Recipe) else Recipe(method=recipe)  # type: ignore[arg-type]
        self.max_calls = require_count("max_calls", max_calls)
        self.max_cost = None if max_cost is None else require_amount("max_cost", max_cost)
        self.run_dir = None if run_dir is None else Path(run_dir).expanduser()
        self.num_threads = require_count("num_threads", num_threads)
        self.seed = seed

    def compile(  # type: ignore[override]
        self,
        student: dspy.Module,
        *,
        trainset: Examples = None,
        valset: Examples = None,
        teacher: Teacher = None,
        predictor: str | None = None,
        pairs: Pairs = None,
    ) -> Portfolio:
        """Return a portfolio for `student`, which is left as it is.

        Args:
            student: Any DSPy program.
            trainset: The examples to mine; by default the domain's own.
            valset: The examples to select on. Without it, the training set serves both purposes.
            teacher: A stronger program or model, to supply fixes where labels do not.
            predictor: The name of the predictor to show examples to, if that is not clear.
            pairs: An earlier portfolio, its saved file, its `run_dir` or a list of pairs: these replace mining.

        Raises:
            DataError: Examples cannot be used. Nothing has been spent.
            SetupError: The program, the model or a setting cannot be used.
            StorageError: The journal cannot be used or written.
            dspy.LMError: The provider failed, and retries did not help.
        """
        with connected(self.recipe.ray):
            task = self._task(student, trainset, valset, teacher, predictor, pairs)
            with session.running(
                task.programs,
                task.domain,
                self.recipe,
                path=self.run_dir and self.run_dir / JOURNAL,
                header=task.header(self.n, self.seed, self.recipe),
                caps=(self.max_calls, self.max_cost),
                threads=self.num_threads,
                seed=self.seed,
                expected_calls=self.max_calls - reserve(self.max_calls),
            ) as runner:
                portfolio = task.portfolio
                portfolio.plan = self._plan(task, runner)
                portfolio.run_dir, portfolio.recipe = self.run_dir, self.recipe
                if self.run_dir is not None:
                    portfolio.save(self.run_dir / PORTFOLIO)
        for note in portfolio.summary.notes:
            logger.warning(note)
        return portfolio

    async def acompile(
        self,
        student: dspy.Module,
        *,
        trainset: Examples = None,
        valset: Examples = None,
        teacher: Teacher = None,
        predictor: str | None = None,
        pairs: Pairs = None,
    ) -> Portfolio:
        """Do as `compile`, without blocking the event loop. Cancelling it stops the requests."""
        cancelled = threading.Event()
        work: Callable[[], Portfolio] = lambda: self.compile(  # noqa: E731
            student, trainset=trainset, valset=valset, teacher=teacher, predictor=predictor, pairs=pairs
        )
        try:
            with dspy.context(aupair_cancelled=cancelled):
                return await off_loop(work)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    def estimate(
        self,
        student: dspy.Module,
        *,
        trainset: Examples = None,
        valset: Examples = None,
        teacher: Teacher = None,
        predictor: str | None = None,
        pairs: Pairs = None,
    ) -> Estimate:
        """Check everything as `compile` would, and say what it would cost, without calling a model."""
        with connected(self.recipe.ray):
            task = self._task(student, trainset, valset, teacher, predictor, pairs)
        return estimate(task, self.recipe, self.n, self.max_calls, self.max_cost)

    def _task(
        self,
        student: dspy.Module,
        trainset: Examples,
        valset: Examples,
        teacher: Teacher,
        predictor: str | None,
        pairs: Pairs,
    ) -> Task:
        portfolio = Portfolio(student, self.domain, predictor=predictor)
        return Task(portfolio, trainset, valset, teacher, pairs, recipe=self.recipe, threads=self.num_threads)

    def _plan(self, task: Task, runner: Runner) -> Plan:
        account = runner.account
        stages = Stages(account, (self.max_calls, self.max_cost), self.run_dir and self.run_dir / PORTFOLIO)
        plan = stages.kept or self._go_through(stages, task, runner)
        # A stage that was given up has been paid for too.
        cost = None if plan.summary.cost is None else account.cost
        return replace(plan, summary=replace(plan.summary, calls=dict(+account.by_phase), cost=cost))

    def _go_through(self, stages: Stages, task: Task, runner: Runner) -> Plan:
        train, validation = (
            random.Random(self.seed).sample(found, len(found)) for found in (task.train, task.validation)
        )
        mine = Mine(runner, train, task.references)
        if task.earlier is not None:
            mine.pairs, mine.solved = list(task.earlier.candidates), {e.id: e for e in task.earlier.solved}
        brief = Brief(mine, validation, self.n, self.recipe, task.teacher, given_pairs=task.earlier is not None)
        runner.account.phase_caps = phase_caps(self.max_calls)
        if heritage := stages.due[0].get("inherits"):
            method = take_over(brief, heritage)
        else:
            method = Paper(brief) if self.recipe.method == "paper" else Auto(brief)
        for stage in stages.due:
            calls, cost = caps_of(stage)
            runner.planned_calls = calls - reserve(calls)
            runner.planned_cost = math.inf if cost is None else cost * (1 - MONEY_RESERVE)
            runner.tracing = True
            plan = _completed(method.advance(), task, mine)
            stages.finish(stage["id"], plan)
            method.brief = brief  # A raised cap mines on, even if the stage that took over did not.
        return plan


def _completed(plan: Plan, task: Task, mine: Mine) -> Plan:
    runner = mine.runner
    summary = replace(
        plan.summary,
        calls=dict(+runner.account.by_phase),
        cost=None if runner.ledger.unpriced else runner.account.cost,
        capped=plan.summary.capped or runner.capped,
    )
    seen = {p.key for p in (*task.train, *task.validation)} | {e.key for e in [*mine.pairs, *mine.solved.values()]}
    return replace(
        plan,
        predictor=task.portfolio.plan.predictor,
        outputs=task.domain.outputs,
        candidates=mine.pairs,
        solved=list(mine.solved.values()),
        seen=frozenset(seen),
        summary=summary,
    )
