"""An evaluation as the figures and the verdict at the top of the report."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from aupair_dspy.evaluation import OURS, Evaluation, Lead, Result, paired_interval

_CLOSE = 0.01


def standing(lead: Lead) -> str:
    """Return "ahead" or "behind", or "unclear" if the interval holds zero."""
    return "ahead" if lead.low > 0 else "behind" if lead.high < 0 else "unclear"


@dataclass(frozen=True)
class Scores:
    """An evaluation, read by one measure.

    Attributes:
        partial: Whether the measure is the mean score. Otherwise it is the share of right answers.
    """

    evaluation: Evaluation
    partial: bool

    @classmethod
    def of(cls, evaluation: Evaluation) -> Scores:
        """Read by right answers, unless most answers get partial credit, when that would say little."""
        return cls(evaluation, partial=_partial_share(evaluation) > 0.5)

    @property
    def other(self) -> Scores | None:
        """The other measure, if it says something else."""
        return Scores(self.evaluation, not self.partial) if _partial_share(self.evaluation) else None

    @property
    def measure(self) -> str:
        """The measure's name."""
        return "mean score" if self.partial else "right answers"

    @property
    def rivals(self) -> dict[str, Result]:
        """What the portfolio is compared with: one call, best-of-n if that is more, and any others."""
        return {name: result for name, result in self.evaluation.rows.items() if name not in (OURS, "best-of-1")}

    @property
    def verdict(self) -> tuple[str, str]:
        """How the portfolio stands against best-of-n, and a sentence that says how it stands against both."""
        ours = self.evaluation
        against = standing(self.lead(ours.aupair, ours.best_of_n))
        single = standing(self.lead(ours.aupair, ours.one_call))
        words = {"ahead": "ahead of", "behind": "behind", "unclear": "not clearly different from"}
        if ours.aupair.n == 1:
            return single, f"AuPair is {words[single]} one call."
        first = f"AuPair is {words[against]} best-of-{ours.aupair.n}"
        if against == single:
            return against, f"{first} {'or' if single == 'unclear' else 'and'} one call."
        return against, f"{first}, and {words[single]} one call."

    @property
    def enough(self) -> Result:
        """The portfolio's result at the smallest n that comes within a point of its best."""
        curve = self.evaluation.curves[OURS]
        best = max(map(self.value, curve))
        return next(result for result in curve if self.value(result) >= best - _CLOSE)

    def value(self, result: Result) -> float:
        """Return the measure, from 0 to 1."""
        return result.score if self.partial else result.accuracy

    def lead(self, ours: Result, theirs: Result) -> Lead:
        """Return the paired difference."""
        return ours.lead(theirs, partial=self.partial)

    def interval(self, result: Result) -> Lead:
        """Return the measure with its own 95% interval."""
        values = np.array(result.scores) if self.partial else np.equal(result.scores, 1) * 1.0
        return Lead(*((bound + 1) / 2 for bound in paired_interval(2 * values - 1)))


def _partial_share(evaluation: Evaluation) -> float:
    scores = np.array([result.scores for result in evaluation.rows.values()])
    return float(np.mean((scores > 0) & (scores < 1)))
