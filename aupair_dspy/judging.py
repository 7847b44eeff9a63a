"""Asks a domain for its verdicts, retrying outages and refusing scores that make no sense."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import dspy

from aupair_dspy.attempt import Problem
from aupair_dspy.domain import Domain, Verdict
from aupair_dspy.errors import OUTAGES, SetupError
from aupair_dspy.metric import MetricDomain
from aupair_dspy.plain import as_text
from aupair_dspy.run.cluster import judging_for
from aupair_dspy.run.gate import Tab

PAUSES = (0.1, 0.5, 2.0)
"""Seconds before each retry."""


def cleaned(domain: Domain, prediction: dspy.Prediction) -> tuple[dspy.Prediction, dict[str, object]]:
    """Return the prediction with its judged fields as the domain extracts them, and those fields."""
    answer = domain.extract(prediction)
    return dspy.Prediction(**{**prediction, **answer}), answer


def read_by(domain: Domain, prediction: dspy.Prediction, answer: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return what decides a cleaned prediction's verdict. A domain judges what it extracts; a metric, any field."""
    return dict(prediction) if isinstance(domain, MetricDomain) else answer


def at_once(domain: Domain, threads: int) -> int:
    """Return how many answers to judge at once. Each CPU of a cluster gets two, so that one is always waiting."""
    cluster = judging_for(domain)
    return max(threads, 2 * cluster.cpus) if cluster else threads


def check(domain: Domain, example: dspy.Example) -> None:
    """Raise `DataError` if the example cannot be scored."""
    _method(domain, "check")(example)


def verify(domain: Domain, problem: Problem, prediction: dspy.Prediction, tab: Tab) -> Verdict:
    """Return the verdict that needs no labels."""
    verdict = _ask(lambda: _method(domain, "verify")(dict(problem.inputs), prediction), tab)
    if math.isnan(verdict.score):
        raise SetupError("The verifier returned NaN. Make it return a number for every answer.")
    return verdict


def score(domain: Domain, example: dspy.Example, prediction: dspy.Prediction, tab: Tab) -> Verdict:
    """Return the verdict from the example's labels."""
    verdict = _ask(lambda: _method(domain, "score")(example, prediction), tab)
    if not 0 <= verdict.score <= 1:
        raise SetupError(
            f"An answer was scored {verdict.score}. Scale the metric to run from 0 to 1, where 1 is right."
        )
    return verdict


def _method(domain: Domain, name: str) -> Callable[..., Any]:
    cluster = judging_for(domain)
    return functools.partial(cluster.call, name) if cluster else getattr(domain, name)


def _ask(judge: Callable[[], Verdict], tab: Tab) -> Verdict:
    for pause in PAUSES:
        try:
            return _ask_once(judge, tab)
        except OUTAGES:
            time.sleep(pause)
    return _ask_once(judge, tab)


def _ask_once(judge: Callable[[], Verdict], tab: Tab) -> Verdict:
    with tab.charged(trace=[]):
        verdict = judge()
    if not isinstance(verdict, Verdict):
        raise SetupError(f"The domain returned {verdict!r}. Make its score and verify return Verdict(score).")
    return Verdict(float(verdict.score), as_text(verdict.feedback or ""), bool(verdict.accepted), verdict.vote)
