"""The methods under comparison. Each returns a portfolio, so all are tested by one loop under one winner rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from aupair_dspy import AuPair, Library, Nearest, Pair, Portfolio, Recipe, Repair, Resample, Solved
from benchmarks.quality import peers
from benchmarks.quality.setting import Setting, Work
from benchmarks.quality.tasks import Case

NEAREST = {"sql": 6, "code": 3}
"""The demos of the nearest-examples baseline. A program is several times as long as a query."""


@dataclass(frozen=True)
class Method:
    """One row of the tables.

    Attributes:
        note: What a reader must know of its set-up, with the fields of `Setting` and `Sizes` in braces.
        one_database: Whether it runs on a task's first database alone.
        second_model: Whether it is compiled for and tested on the second model.
        needs: A method whose saved portfolio it reads.
    """

    build: Callable[[Work], Portfolio]
    note: str = ""
    sql_only: bool = False
    one_database: bool = False
    second_model: bool = False
    needs: str | None = None

    def applies(self, setting: Setting, case: Case, *, first: bool) -> bool:
        """Whether it runs on this case, which may be the `first` of its task."""
        if case.kind != "sql" and (self.sql_only or self.one_database):
            return False
        return (first or not self.one_database) and (bool(setting.second_model) or not self.second_model)


def _best_of_n(work: Work) -> Portfolio:
    return work.repeating(Resample())


def _self_repair(work: Work) -> Portfolio:
    return work.repeating(Repair())


def _nearest(work: Work) -> Portfolio:
    library = Library(tuple(Solved(**_stored(work.case, example)) for example in work.case.train))
    return work.repeating(Nearest(library, count=NEAREST[work.case.kind]))


def _random_pairs(work: Work) -> Portfolio:
    """Repair with a different pair on each attempt: the first wrong guesses, in seeded order, with their labels."""
    case, n, pairs = work.case, work.setting.sizes.n, list[Pair]()
    once = Portfolio(case.program(), case.domain, moves=[Resample()])
    for example in case.train:
        if len(pairs) == n:
            break
        try:
            prediction = once(**example.inputs())
        except (dspy.AdapterParseError, dspy.ContextWindowExceededError):
            continue
        if case.domain.score(example, prediction).score < 1:
            guess = prediction.aupair.attempts[0]
            stored, verdict = _stored(case, example, guess.answer), guess.verdict
            pairs.append(
                Pair(**stored, guess=guess.answer, feedback=verdict.feedback, scores=(verdict.score, 1), origin="label")
            )
    return Portfolio(case.program(), case.domain, moves=[Repair([pair]) for pair in pairs] or [Resample()], n=n)


def _default(work: Work) -> Portfolio:
    return _compiled(work, work.case.train)


def _paper(work: Work) -> Portfolio:
    return _compiled(work, work.case.train, paper=True)


def _other_databases(work: Work) -> Portfolio:
    return _compiled(work, work.case.elsewhere)


def _other_model(work: Work) -> Portfolio:
    return _compiled(work, work.case.train, pairs=work.folder.parent / "default" / "portfolio.json")


def _compiled(work: Work, train: Sequence[dspy.Example], *, paper: bool = False, pairs: Any = None) -> Portfolio:
    sizes = work.setting.sizes
    optimizer = AuPair(
        work.case.domain,
        n=sizes.n,
        recipe=Recipe(method="paper", k=sizes.paper_k) if paper else Recipe(),
        max_calls=sizes.paper_budget if paper else sizes.budget,
        run_dir=work.folder,
        num_threads=work.setting.threads,
    )
    return optimizer.compile(work.case.program(), trainset=train, pairs=pairs)


def _stored(case: Case, example: dspy.Example, *guesses: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a labelled example, with its inputs shortened as AuPair's own examples are."""
    domain, given = case.domain, dict(example.inputs())
    inputs, fix = given | domain.prepare(given), domain.extract(dspy.Prediction(**example.labels()))
    inputs |= domain.condense(inputs, [*guesses, fix])
    shown = {name: inputs[name] for name in case.program().signature.input_fields}
    text = given["question" if case.kind == "sql" else "problem"]
    return {"key": text, "text": text, "inputs": shown, "fix": fix}


METHODS = {
    "best-of-n": Method(_best_of_n, "at n = 1 it is one call"),
    "default": Method(_default, "AuPair as it comes"),
    "nearest": Method(_nearest, "the {nearest} nearest labelled examples as demos, then best-of-n"),
    "bootstrap": Method(peers.bootstrap, "BootstrapFewShotWithRandomSearch, then best-of-n", sql_only=True),
    "gepa": Method(peers.gepa, "GEPA with {reflection_model} reflecting, then best-of-n", sql_only=True),
    "self-repair": Method(_self_repair, "repairs with the verifier's feedback"),
    "random-pairs": Method(_random_pairs, "each repair sees a random pair of a wrong guess and its label"),
    "paper": Method(_paper, 'recipe="paper" with k = {paper_k}', one_database=True),
    "other-databases": Method(_other_databases, "AuPair compiled on the others alone", one_database=True),
    "second-best-of-n": Method(_best_of_n, "best-of-n on {second_model}", one_database=True, second_model=True),
    "second-transfer": Method(
        _other_model,
        "pairs mined with {model}, selected again and tested on {second_model}",
        one_database=True,
        second_model=True,
        needs="default",
    ),
}
"""In the order in which they run."""
