"""A domain made of a DSPy metric and a `dspy.BestOfN` reward function, and domains found by name."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from aupair_dspy.domain import Domain, Verdict
from aupair_dspy.errors import SetupError

if TYPE_CHECKING:
    import dspy

Function = Callable[..., Any]


class MetricDomain(Domain):
    """Stands in for a domain. Without a verifier, answers vote, whatever their letter case."""

    def __init__(self, metric: Function | None, verifier: Function | None, threshold: float | None) -> None:
        self.metric, self.verifier, self.threshold = metric, verifier, threshold

    def score(self, example: dspy.Example, prediction: dspy.Prediction) -> Verdict:
        """Call the metric, with `None` for the trace and for whatever else GEPA's kind requires."""
        if self.metric is None:
            raise SetupError("There is nothing to score answers with. Pass a domain or metric=...")
        parameters = inspect.signature(self.metric).parameters.values()
        needed = sum(
            p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters
        )
        return Verdict(*_read(self.metric(example, prediction, *[None] * (needed - 2)), "metric"))

    def verify(self, inputs: Mapping[str, Any], prediction: dspy.Prediction) -> Verdict:
        """Accept a reward that reaches the threshold. As in `dspy.BestOfN`, any number will do as a reward."""
        if self.verifier is None:
            folded = {name: value.casefold() for name, value in prediction.items() if isinstance(value, str)}
            return super().verify(inputs, prediction.copy(**folded))
        reward, feedback = _read(self.verifier(inputs, prediction), "verifier")
        return Verdict(reward, feedback, accepted=self.threshold is not None and reward >= self.threshold)


def _read(result: Any, source: str) -> tuple[float, str]:
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    parts = dict(result) if hasattr(result, "keys") else vars(result) if isinstance(result, Verdict) else {}
    try:
        return float(parts.get("score", result)), str(parts.get("feedback") or "")
    except (TypeError, ValueError):
        raise SetupError(
            f"The {source} returned {result!r}. Make it return a number, a bool, or dspy.Prediction(score=...)."
        ) from None


def find_domain(name: str) -> type[Domain]:
    """Return the domain class that a package registers under `name` in the entry point group `aupair.domains`."""
    registered = entry_points(group="aupair.domains")
    if name not in registered.names:
        raise SetupError(f"There is no domain {name!r}. Those installed are: {', '.join(sorted(registered.names))}.")
    found: type[Domain] = registered[name].load()
    return found


def domain_from(
    domain: Domain | str | None, metric: Function | None, verifier: Function | None, threshold: float | None
) -> Domain:
    """Return the domain that these arguments of `AuPair` and `Portfolio` stand for."""
    for name, function in (("metric", metric), ("verifier", verifier)):
        if function is not None and (domain is not None or not callable(function)):
            raise SetupError(f"{name}= takes a function, and stands in for a domain. Pass one or the other.")
    if domain is None:
        return MetricDomain(metric, verifier, threshold)
    domain = find_domain(domain)() if isinstance(domain, str) else domain
    if not isinstance(domain, Domain):
        raise SetupError(
            f"The domain is {domain!r}. Pass an instance of a Domain, such as CodeRepair(), or a function as metric=..."
        )
    return domain
