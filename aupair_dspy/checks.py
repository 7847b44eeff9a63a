"""Finds what is wrong with examples, or with a new domain, before any money is spent."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dspy

from aupair_dspy import judging
from aupair_dspy.attempt import Problem, Program
from aupair_dspy.domain import Domain
from aupair_dspy.errors import OUTAGES, DataError, SetupError
from aupair_dspy.metric import MetricDomain
from aupair_dspy.moves import shorten
from aupair_dspy.plain import as_text, plain
from aupair_dspy.run import cluster
from aupair_dspy.run.account import Account, CappedError
from aupair_dspy.run.gate import Tab
from aupair_dspy.run.threads import map_all

logger = logging.getLogger(__name__)


@dataclass
class Checked:
    """A set of examples after the check.

    Attributes:
        problems: The good examples, without exact repeats.
        references: Each good problem's labelled answer, as the domain extracts it, by the problem's id.
        faults: A line for each bad example.
        duplicates: A line for each example that poses the same problem as an earlier one.
    """

    problems: list[Problem] = field(default_factory=list)
    references: dict[str, dict[str, Any]] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    duplicates: list[str] = field(default_factory=list)


def listed(examples: Iterable[dspy.Example] | None, name: str) -> list[dspy.Example]:
    """Return the examples as a list, which must not be empty."""
    if isinstance(examples, str | Mapping | dspy.Example) or not isinstance(examples, Iterable | None):
        raise DataError(f"{name} must be a list of dspy.Example. To read a file, use aupair_dspy.load_examples.")
    found = [] if examples is None else list(examples)
    if not found:
        raise DataError(f"There are no examples. Pass {name}=[dspy.Example(...).with_inputs(...), ...].")
    return found


def check_examples(
    program: Program, domain: Domain, sets: Mapping[str, Sequence[dspy.Example]], *, skip_bad: bool, threads: int
) -> dict[str, Checked]:
    """Check named sets of examples without calling a model.

    Duplicates alone stop nothing, since no problem is ever shown its duplicate's answer.

    Raises:
        DataError: Some examples are bad, or with `skip_bad` a whole set is. The message lists every one.
        SetupError: A machine that is to judge them cannot.
    """
    cluster.adopt(domain)
    threads = judging.at_once(domain, threads)
    checked = {name: _check_set(program, domain, name, examples, threads) for name, examples in sets.items()}
    faults = [line for found in checked.values() for line in found.faults]
    duplicates = [line for found in checked.values() for line in found.duplicates]
    report = "".join(f"\n- {line}" for line in faults + duplicates)
    if faults and not (skip_bad and all(found.problems for found in checked.values())):
        raise DataError(
            f"{len(faults)} of {sum(map(len, sets.values()))} examples cannot be used:{report}\n"
            "Mend them, or go on without them by passing recipe=Recipe(skip_bad_examples=True)."
        )
    if report:
        logger.warning(
            "Going on without %d bad examples, and with %d duplicates:%s", len(faults), len(duplicates), report
        )
    return checked


def _check_set(program: Program, domain: Domain, name: str, examples: Sequence[dspy.Example], threads: int) -> Checked:
    def inspect(example: dspy.Example) -> tuple[Problem, dict[str, Any] | None] | DataError:
        try:
            return _check_example(program, domain, example)
        except DataError as error:
            return error

    checked, first_with_key, ids = Checked(), dict[str, int](), set[str]()
    for place, found in enumerate(map_all(inspect, examples, threads)):
        if isinstance(found, DataError):
            checked.faults.append(f"{name}[{place}] {_title(examples[place])}: {found}")
            continue
        problem, reference = found
        if (first := first_with_key.setdefault(problem.key, place)) != place:
            checked.duplicates.append(f"{name}[{place}] {_title(examples[place])}: a duplicate of {name}[{first}].")
        if problem.id not in ids:
            ids.add(problem.id)
            checked.problems.append(problem)
            checked.references |= {problem.id: reference} if reference else {}
    return checked


def _title(example: Any) -> str:
    values = example.values() if isinstance(example, dspy.Example | Mapping) else [example]
    # A URL may hold a password.
    return f'"{shorten(next((text for text in map(as_text, values) if text and "://" not in text), ""))}"'


def inputs_of(example: dspy.Example) -> dict[str, Any]:
    """Return an example's inputs, or raise `DataError` if it does not say which they are."""
    if not isinstance(example, dspy.Example):
        raise DataError(f"It is a {type(example).__name__}. Make it a dspy.Example(...).with_inputs(...).")
    try:
        return dict(example.inputs())
    except ValueError:
        raise DataError(
            "Its inputs are not marked. Call .with_inputs(...) with the names of the input fields."
        ) from None


def _check_example(program: Program, domain: Domain, example: dspy.Example) -> tuple[Problem, dict[str, Any] | None]:
    inputs = inputs_of(example)
    judged = domain.outputs or program.outputs
    if leaked := [name for name in judged if name in inputs]:
        raise DataError(f"Its answer {leaked[0]!r} is marked as an input. Take it out of with_inputs(...).")
    judging.check(domain, example)
    problem = program.pose(inputs, domain, example)
    if not problem.text.strip():
        raise DataError(f"Its input {next(iter(problem.given), '')!r} is empty. Fill it in.")
    labels = {name: example[name] for name in judged if example.get(name) not in (None, "")}
    if not labels:
        _try_score(program, domain, example, dict.fromkeys(judged, ""))
        return problem, None
    reference = domain.extract(dspy.Prediction(**labels))
    verdict = _try_score(program, domain, example, reference)
    # A graded metric may give even its reference less than 1; a domain promises that right answers get 1.
    if verdict is not None and (verdict[0] == 0 if isinstance(domain, MetricDomain) else verdict[0] < 1):
        raise DataError(
            f"Its reference answer scores {verdict[0]:.2f} on its own check. {verdict[1]}".strip()
            + " Correct the answer or the check."
        )
    return problem, {name: value for name, value in plain(reference).items() if value is not None}


class _Watched(dspy.Example):
    """An example that remembers being asked for a field that it lacks."""

    _missed: str | None = None

    def __getattr__(self, key: str) -> Any:
        self._note(key)
        return super().__getattr__(key)  # type: ignore[no-untyped-call]

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return super().__getitem__(key)  # type: ignore[no-untyped-call]

    def _note(self, key: str) -> None:
        if not key.startswith("_") and key not in self._store:
            self._missed = key


class _WatchedPrediction(_Watched, dspy.Prediction):
    """The same for an answer."""


def _try_score(
    program: Program, domain: Domain, example: dspy.Example, answer: Mapping[str, Any]
) -> tuple[float, str] | None:
    """Return an answer's score and feedback, or `None` if scoring needs a model or a whole run of the program."""
    watched = _Watched(dict(example)).with_inputs(*example.inputs())  # type: ignore[no-untyped-call]
    prediction = _WatchedPrediction(**answer)  # type: ignore[no-untyped-call]
    try:
        verdict = judging.score(domain, watched, prediction, Tab(Account(max_calls=0)))
    except (DataError, SetupError, *OUTAGES):
        raise
    except CappedError:
        return None
    except Exception as error:
        if watched._missed is not None:
            raise DataError(
                f"Scoring needs the field {watched._missed!r}, and it has {', '.join(map(repr, example))}. "
                "Add or rename the field."
            ) from error
        if program.is_single_call and prediction._missed not in (None, "reasoning", *program.outputs):
            raise DataError(
                f"Scoring reads the output {prediction._missed!r}, but the program gives {', '.join(program.outputs)}. "
                "Use the same name in both."
            ) from error
        if prediction._missed is not None or all(value == "" for value in answer.values()):
            return None  # It reads an output that has no label, or cannot make sense of our empty stand-in.
        raise DataError(f"Scoring its reference answer raised {error!r}. Correct the answer or the check.") from error
    return verdict.score, verdict.feedback
