"""How good each arm is, judged from a few cells each.

A cell's gain is its problem's usual gain plus the arm's strength times the problem's variance, which for gains of 0 or
1 is a logistic model to first order. So a success counts for more on a hard problem, and a failure on a hopeless one
counts for nothing. Strengths are drawn around a regression on what else is known of the arm. The regression and the
scatter around it are both fitted, so when arms do not differ, no arm's luck is believed.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_BORROWED = 4
"""How many cells' worth of the overall mean each problem starts with."""
_SCATTERS = (0.01, 0.04, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
_USUAL_SCATTER = 0.5


@dataclass(frozen=True)
class Evidence:
    """Cells summed up by arm.

    Attributes:
        surplus: How much more each arm gained than is usual on the problems that it met.
        information: The variance of that sum.
        variances: The variance of each problem's gains, which is how well the problem tells arms apart.
        unit: The size of a typical gain, in which the others are given.
    """

    surplus: np.ndarray
    information: np.ndarray
    variances: np.ndarray
    unit: float

    @classmethod
    def of(
        cls,
        rows: np.ndarray,
        columns: np.ndarray,
        gains: np.ndarray,
        shape: tuple[int, int],
        counted: np.ndarray | None = None,
    ) -> Evidence:
        """Sum up cells. Those that are not `counted` only show how hard their problems are."""
        unit = float((gains**2).sum() / np.abs(gains).sum()) if gains.any() else 1.0
        gains, weights = gains / unit, np.ones(len(gains)) if counted is None else counted
        counts = np.bincount(columns, minlength=shape[1])

        def by_problem(values: np.ndarray) -> np.ndarray:
            overall = (values.sum() + 0.5) / (len(values) + 2)
            return np.asarray((np.bincount(columns, values, shape[1]) + _BORROWED * overall) / (counts + _BORROWED))

        def by_arm(values: np.ndarray) -> np.ndarray:
            return np.bincount(rows, values * weights, shape[0])

        usual = by_problem(gains)
        variances = np.maximum(by_problem(gains**2) - usual**2, 1e-6)
        information = by_arm(variances[columns])
        # Promising arms are measured most, which makes their problems look easy. Take their strength back out.
        strength = by_arm(gains - usual[columns]) / (information + 2)
        usual = by_problem(gains - variances[columns] * strength[rows])
        return cls(by_arm(gains - usual[columns]), information, variances, unit)


@dataclass(frozen=True)
class Belief:
    """The strength of each arm, with its uncertainty."""

    mean: np.ndarray
    error: np.ndarray
    _own: np.ndarray
    _shared: np.ndarray

    @classmethod
    def of(cls, evidence: Evidence, features: np.ndarray, individuality: np.ndarray) -> Belief:
        """Fit strengths to the evidence, given each arm's row of `features` and its share of the usual scatter."""
        surplus, information = evidence.surplus, evidence.information
        fits = []
        for scale in _SCATTERS:
            scatter = scale * individuality
            damping = 1 + scatter * information
            precision = features.T @ (features * (information / damping)[:, None]) + np.eye(features.shape[1])
            pull = features.T @ (surplus / damping)
            slopes = np.linalg.solve(precision, pull)
            fit = (scatter * surplus**2 / damping - np.log(damping)).sum() + pull @ slopes
            fit -= np.linalg.slogdet(precision)[1] + np.log(scale / _USUAL_SCATTER) ** 2
            fits.append((fit, scatter, damping, slopes, precision))
        _, scatter, damping, slopes, precision = max(fits, key=lambda found: found[0])
        mean = (features @ slopes + scatter * surplus) / damping
        own, shared = scatter / damping, features @ np.linalg.cholesky(np.linalg.inv(precision)) / damping[:, None]
        return cls(mean, np.sqrt(own + (shared**2).sum(axis=1)), own, shared)

    def lead(self, one: int, other: int) -> float:
        """Return by how many standard errors one arm is stronger than another."""
        variance = self._own[one] + self._own[other] + ((self._shared[one] - self._shared[other]) ** 2).sum()
        return float((self.mean[one] - self.mean[other]) / np.sqrt(variance))
