"""DSPy's own optimizers, held to the same compile calls and followed by best-of-n under the same verifier.

Both score with the domain, see the schema in their examples, and validate on queries that they are not shown.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dspy

from aupair_dspy import Portfolio, Resample, SetupError
from benchmarks.quality.setting import Work
from benchmarks.quality.tasks import Examples, flat, split

VALIDATION_SHARE = 0.4
MINIBATCH = 3


def bootstrap(work: Work) -> Portfolio:
    """Run `BootstrapFewShotWithRandomSearch` with its usual demos, for as many candidates as the budget allows."""
    train, validation = _sets(work)
    budget, best, best_score = work.setting.sizes.budget, work.case.program(), -1.0
    with _watched(work):
        optimizer = dspy.BootstrapFewShotWithRandomSearch(
            lambda example, prediction, trace=None: work.case.domain.score(example, prediction).score,
            metric_threshold=1.0,
            num_candidate_programs=budget,
            num_threads=work.setting.threads,
            max_errors=budget,
        )
        # It has no cap on calls, so it is asked for its candidates one at a time, in its own order.
        for seed in range(-3, budget):
            if work.meter.outage or work.meter.calls + len(train) + len(validation) > budget:
                break
            found = optimizer.compile(work.case.program(), trainset=train, valset=validation, restrict=[seed])
            score = vars(found).pop("candidate_programs")[0]["score"]
            if score > best_score and work.meter.calls <= budget:
                best, best_score = found, score
    return work.repeating(Resample(), best)


def gepa(work: Work) -> Portfolio:
    """Run `GEPA`, whose reflection reads the score's feedback and the reference, and counts against the budget."""
    train, validation = _sets(work)
    setting, meter = work.setting, work.meter

    def metric(example: Any, prediction: Any, trace: Any = None, name: Any = None, steps: Any = None) -> Any:
        verdict = work.case.domain.score(example, prediction)
        feedback = "It is right." if verdict.score == 1 else f"{verdict.feedback} A right query is: {example.sql}"
        return dspy.Prediction(score=verdict.score, feedback=feedback)

    def spent(state: object) -> bool:
        # A round tries the parent on a minibatch, reflects, tries the child on it, and may then validate the child.
        return bool(meter.outage) or meter.calls + 2 * MINIBATCH + 1 + len(validation) > setting.sizes.budget

    with _watched(work):
        best = dspy.GEPA(
            metric,
            max_metric_calls=setting.sizes.budget,
            reflection_lm=setting.connect(setting.reflection_model or setting.model, "reflection"),
            reflection_minibatch_size=MINIBATCH,
            num_threads=setting.threads,
            gepa_kwargs={"stop_callbacks": spent},
        ).compile(work.case.program(), trainset=train, valset=validation)
    return work.repeating(Resample(), best)


def _sets(work: Work) -> tuple[Examples, Examples]:
    """Return the examples to learn from and those to validate on. `database` stays on them for the metric."""
    domain = work.case.domain
    prepared = [
        example.copy(**domain.prepare(dict(example.inputs()))).with_inputs("question", "schema")
        for example in work.case.train
    ]
    train, groups = split(prepared, VALIDATION_SHARE)
    if not train:
        raise SetupError("There are too few training questions to set some aside for validation. Raise the limit.")
    return train, flat(groups)


@contextmanager
def _watched(work: Work) -> Iterator[None]:
    """Raise an outage that an optimizer has scored as a wrong answer."""
    yield
    if work.meter.outage:
        raise work.meter.outage
