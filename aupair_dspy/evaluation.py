"""Held-out scores against one call and best-of-n, with paired intervals."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import dspy
import numpy as np

from aupair_dspy import session
from aupair_dspy.attempt import Problem
from aupair_dspy.checks import check_examples, listed
from aupair_dspy.errors import CapTooLowError
from aupair_dspy.moves import Move, shorten
from aupair_dspy.plain import digest, plain
from aupair_dspy.playing import Match, Played
from aupair_dspy.recipe import require_count
from aupair_dspy.run.account import Usage
from aupair_dspy.run.journal import EVALUATIONS
from aupair_dspy.runner import Runner

if TYPE_CHECKING:
    from aupair_dspy.portfolio import Portfolio

OURS = "AuPair"


@dataclass(frozen=True)
class Result:
    """How a method did with `n` attempts. Means are over problems.

    Attributes:
        scores: The score of the delivered answer on each problem.
        ceiling: The mean score of the best attempt that was made, which only a perfect verifier would deliver.
        calls: The mean number of answers asked of a model, one at a time with early stopping.
        tokens: Their mean input and output tokens together.
        cost: Their mean price in dollars, or `None` if it is not known.
    """

    n: int
    scores: tuple[float, ...]
    ceiling: float
    calls: float
    tokens: float
    cost: float | None

    @property
    def score(self) -> float:
        """The mean delivered score, with partial credit."""
        return fmean(self.scores)

    @property
    def accuracy(self) -> float:
        """The share of problems whose delivered answer scores 1."""
        return fmean(score == 1 for score in self.scores)

    def lead(self, other: Result, *, partial: bool = False) -> Lead:
        """Return how far this is ahead of `other` in accuracy, or with `partial` in mean score."""
        ours, theirs = (np.array(r.scores) if partial else np.equal(r.scores, 1) * 1.0 for r in (self, other))
        return paired_interval(ours - theirs)


class Lead(NamedTuple):
    """A mean difference, with its 95% interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        verdict = "ahead" if self.low > 0 else "behind" if self.high < 0 else "no clear difference"
        return (
            f"{100 * self.mean:+.1f} points (95% interval {100 * self.low:+.1f} to {100 * self.high:+.1f}): {verdict}"
        )


def paired_interval(differences: np.ndarray) -> Lead:
    """Return the mean of differences that lie between -1 and 1, with a 95% interval.

    Half a win, half a loss and a tie are added, as in Agresti and Min's interval for paired proportions, so that a few
    problems on which two methods happen to agree do not give an interval of no width.
    """
    values = np.append(differences, [1.0, -1.0, 0.0])
    weights = np.append(np.ones(len(differences)), [0.5, 0.5, 1.0])
    centre = float(np.average(values, weights=weights))
    margin = 1.96 * math.sqrt(np.average((values - centre) ** 2, weights=weights) / weights.sum())
    mean = float(np.mean(differences))
    return Lead(mean, max(-1.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin)))


@dataclass(frozen=True)
class Evaluation:
    """`print` it for the table.

    Attributes:
        curves: Each method's results for n = 1, 2 and so on, by name: "AuPair", "best-of-n" and any others.
        held_out: Whether the problems are new to the portfolio. If not, the figures are optimistic.
        notes: What was left out, and why.
    """

    curves: Mapping[str, tuple[Result, ...]]
    held_out: bool
    notes: tuple[str, ...] = ()

    @property
    def aupair(self) -> Result:
        """The portfolio's result."""
        return self.curves[OURS][-1]

    @property
    def best_of_n(self) -> Result:
        """The result of as many attempts with no example, under the same winner rule."""
        return self.curves["best-of-n"][-1]

    @property
    def one_call(self) -> Result:
        """The result of the program as it was."""
        return self.curves["best-of-n"][0]

    @property
    def rows(self) -> dict[str, Result]:
        """The results at the portfolio's `n`, by the name that the table gives them."""
        names = {"best-of-n": f"best-of-{self.aupair.n}"}
        return {"one call": self.one_call} | {names.get(name, name): curve[-1] for name, curve in self.curves.items()}

    def __str__(self) -> str:
        kind = "held-out problems" if self.held_out else "problems that the compile saw, so the figures are optimistic"
        width = max(map(len, self.rows))
        lines = [
            f"{len(self.aupair.scores)} {kind}",
            f"{'':{width}}   n  accuracy   score  ceiling  calls  tokens      cost",
        ]
        for name, row in self.rows.items():
            cost = "unknown" if row.cost is None else f"${row.cost:.5f}"
            lines.append(
                f"{name:{width}}  {row.n:2}  {row.accuracy:8.1%}  {row.score:6.1%}  {row.ceiling:7.1%}  "
                f"{row.calls:5.2f}  {row.tokens:6.0f}  {cost:>8}"
            )
        lines.append("Calls, tokens and cost are means for one problem.")
        for name, row in self.rows.items():
            if name != OURS:
                lines.append(f"Accuracy against {name}: {self.aupair.lead(row)}")
                if any(0 < score < 1 for score in row.scores + self.aupair.scores):
                    lines.append(f"   Score against {name}: {self.aupair.lead(row, partial=True)}")
        return "\n".join([*lines, *self.notes])


def evaluate(
    portfolio: Portfolio,
    examples: Iterable[dspy.Example],
    others: Mapping[str, Sequence[Move]],
    *,
    threads: int,
    caps: session.Caps,
) -> Evaluation:
    """Do the work of `Portfolio.evaluate`. Methods share the attempts that they have in common."""
    program, domain, recipe = portfolio.aimed(), portfolio.domain, portfolio.recipe
    header = session.describe([program], domain)
    sets = {"examples": listed(examples, "examples")}
    require_count("num_threads", threads)
    checked = check_examples(program, domain, sets, skip_bad=recipe.skip_bad_examples, threads=threads)["examples"]
    unseen = [problem for problem in checked.problems if problem.key not in portfolio.plan.seen]
    problems = unseen or checked.problems
    notes = (
        [f"Left out: {seen} problems that the compile saw."] if (seen := len(checked.problems) - len(problems)) else []
    )
    methods = {"best-of-n": (), **others, OURS: portfolio.moves}
    # Named by the fingerprint, so that evaluating on another model starts another journal.
    path = portfolio.run_dir and portfolio.run_dir / EVALUATIONS.replace("*", digest(header)[:8])
    expected = min(len(problems) * len(methods) * portfolio.n, caps[0] or math.inf)
    with session.running(
        [program], domain, recipe, path=path, header=header, caps=caps, threads=threads, expected_calls=int(expected)
    ) as runner:
        runner.progress.begin("evaluation")
        played = _play_all(runner, problems, methods, portfolio.n)
        if len(played) < len(problems):
            notes.append(f"Capped: {len(problems) - len(played)} problems were not finished, and are left out.")
        curves = {
            name: tuple(
                _result(n + 1, [by_method[name][n] for by_method in played.values()]) for n in range(portfolio.n)
            )
            for name in methods
        }
        evaluation = Evaluation(curves, bool(unseen), tuple(notes))
        details = [_details(problem, played[problem.id][OURS][-1]) for problem in problems if problem.id in played]
        moves = [move.id for move in portfolio.moves]
        key = digest(moves, list(played), evaluation)
        if key not in runner.account.journal.past("evaluation"):
            runner.account.journal.append(
                "evaluation", key, moves=moves, evaluation=plain(evaluation), problems=details
            )
    return evaluation


def _play_all(
    runner: Runner, problems: Sequence[Problem], methods: Mapping[str, Sequence[Move]], n: int
) -> dict[str, dict[str, list[Played]]]:
    """Return each method's play at each number of attempts, for the problems before the first that a cap cut short."""
    played: dict[str, dict[str, list[Played]]] = {}
    total = 0.0
    for problem, plays in Match(runner, methods, n).play(problems):
        played[problem.id] = plays
        trials, winner = plays[OURS][-1]
        total += trials[winner].score
        runner.progress.facts |= {"problems": f"{len(played)}/{len(problems)}", "score": f"{total / len(played):.0%}"}
    if not played:
        raise CapTooLowError("The cap was reached before one problem was evaluated. Raise max_calls or max_cost.")
    return played


def _result(n: int, played: Sequence[Played]) -> Result:
    usage = Usage.total(play.usage for play in played)
    return Result(
        n=n,
        scores=tuple(trials[winner].score for trials, winner in played),
        ceiling=fmean(max(trial.score for trial in trials) for trials, _ in played),
        calls=usage.asked / len(played),
        tokens=(usage.input_tokens + usage.output_tokens) / len(played),
        cost=None if usage.unpriced else usage.worth / len(played),
    )


def _details(problem: Problem, played: Played) -> dict[str, object]:
    attempts = [
        {
            "move": str(trial.attempt.move or "the given guess"),
            "answer": trial.attempt.answer,
            "verdict": vars(trial.attempt.verdict),
            "score": trial.score,
        }
        for trial in played.trials
    ]
    named = {"id": problem.id, "title": shorten(problem.text), "text": problem.text}
    return {**named, "winner": played.winner, "attempts": attempts}
