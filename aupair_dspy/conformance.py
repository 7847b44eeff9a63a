"""Tells the author of a domain which rule it breaks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import dspy

from aupair_dspy.checks import inputs_of, listed
from aupair_dspy.domain import Domain, Verdict
from aupair_dspy.errors import DataError, SetupError
from aupair_dspy.plain import digest

_REPEATS = 3


def check_domain(domain: Domain, examples: Iterable[dspy.Example] | None = None) -> None:
    """Try a domain on each example's reference answer, on another example's, and on a meaningless one.

    Args:
        domain: The domain to check.
        examples: Labelled examples; by default the domain's own.

    Raises:
        SetupError: The domain breaks a rule. The message names each broken rule, with the first example that shows it.
    """
    found = listed(domain.examples if examples is None else examples, "examples")
    broken: dict[str, str] = {}
    for place, example in enumerate(found):
        for rule, detail in _faults(domain, example, found[place - 1]):
            broken.setdefault(rule, f"\n- {rule}: on examples[{place}], {detail}")
    if broken:
        raise SetupError(f"{type(domain).__name__} breaks these rules:{''.join(broken.values())}")


def _reference(domain: Domain, example: dspy.Example) -> dict[str, Any]:
    inputs_of(example)
    return {name: value for name, value in example.labels().items() if not domain.outputs or name in domain.outputs}


def _faults(domain: Domain, example: dspy.Example, other: dspy.Example) -> Iterator[tuple[str, str]]:
    reference = _reference(domain, example)
    inputs = copy.deepcopy(inputs_of(example))
    try:
        domain.check(example)
        prepared = domain.prepare(inputs)
    except DataError as error:
        yield "Examples must be usable", str(error)
        return
    if digest(inputs) != digest(inputs_of(example)):
        yield "Inputs must not be changed in place", "prepare changed its inputs. Return new values."
    if not isinstance(prepared, Mapping):
        yield "prepare must return a dict", f"it returned {prepared!r}."
        return
    inputs = {**inputs_of(example), **prepared}
    nonsense = {name: "(" for name in domain.outputs or reference if isinstance(reference.get(name, ""), str)}
    for answer in filter(None, (reference, _reference(domain, other), nonsense and {**reference, **nonsense})):
        prediction = dspy.Prediction(**{**answer, **domain.extract(dspy.Prediction(**copy.deepcopy(answer)))})
        yield from _judge_faults("score", domain.score, example, prediction, must_pass=answer is reference)
        yield from _judge_faults("verify", domain.verify, inputs, prediction, labels=example.labels().keys())


def _judge_faults(
    name: str,
    judge: Callable[[Any, dspy.Prediction], Verdict],
    given: Any,
    prediction: dspy.Prediction,
    *,
    must_pass: bool = False,
    labels: Iterable[str] = (),
) -> Iterator[tuple[str, str]]:
    verdicts = []
    for _ in range(_REPEATS):
        watched = _Reads(copy.deepcopy(given)) if name == "verify" else copy.deepcopy(given)
        answer = copy.deepcopy(prediction)
        try:
            verdicts.append(judge(watched, answer))
        except Exception as error:
            verdicts.append(error)  # type: ignore[arg-type]
        if wanted := [label for label in labels if label in getattr(watched, "names", ())]:
            yield "verify must not need labels", f"it read {wanted[0]!r}, which is not there at inference."
            return
        if digest(dict(watched), dict(answer)) != digest(dict(given), dict(prediction)):
            yield "Inputs must not be changed in place", f"{name} changed its arguments. Work on a copy."
    verdict = verdicts[0]
    if isinstance(verdict, Exception):
        yield "Any answer must get a verdict", f"{name} raised {verdict!r} on {dict(prediction)}. Score it 0."
    elif not isinstance(verdict, Verdict) or not isinstance(verdict.vote, str | None):
        yield "Verdicts must be Verdicts, with a string or None as the vote", f"{name} returned {verdict!r}."
    else:
        if not 0 <= verdict.score <= 1:
            yield "Scores must be in the range from 0 to 1", f"{name} gave {verdict.score}."
        if must_pass and verdict.score < 1:
            yield "The reference answer must score 1", f"it fails with {verdict.score}. {verdict.feedback}"
        if len(set(map(repr, verdicts))) > 1:
            yield "Verdicts must not vary", f"{name} judged the same answer in different ways."


class _Reads(dict[str, Any]):
    """Inputs that remember which names were looked up."""

    names: frozenset[str] = frozenset()

    def __missing__(self, name: str) -> Any:
        self.names |= {name}
        raise KeyError(name)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default
