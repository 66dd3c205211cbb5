"""Tests whether an effect depends on one more cause, given others.

It is a weighted generalised covariance measure (Shah and Peters 2020; Scheidegger, Hörrmann and Bühlmann 2022):
the effect's residual is multiplied with the residuals of functions of the cause. Either regression being right
keeps a mere correlate out, which matters most where the mechanism has no noise to hide a misfit.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from hfmarl.causal.logged.causes import Cause, Rows, mean_square, waves
from hfmarl.causal.logged.regression import Fit
from hfmarl.causal.logged.sample import Sample

# Of a standardised function's variance. With less left, the given causes determine it, and nothing can be tested.
DETERMINED = 1e-4
TINY = 1e-30


@dataclass(frozen=True)
class Scores:
    """One entry for each function tried."""

    z: Rows
    gain: Rows
    """The variance of the residual that the function would explain."""

    def surprise(self, least_gain: float) -> float:
        """-log p of the best function that explains enough, corrected for how many were tried."""
        best = self.z[self.gain > least_gain].max(initial=0)
        return float(-log_ndtr(-best) - np.log(2 * max(self.z.size, 1)))


def covariance_scores(sample: Sample, residual: Rows, functions: Rows, modifiers: Rows) -> Scores:
    """[function, modifier] for the covariance of the residual with their product."""
    sums = sample.by_block(functions * residual).transpose(0, 2, 1) @ sample.by_block(modifiers)
    total, size = sums.sum(0), functions**2 @ (modifiers**2).T + TINY
    # The first estimate holds for dependent rows and uneven noise, the second for rare events.
    variance = np.maximum((sums**2).sum(0), size * mean_square(residual)) + TINY
    return Scores(np.abs(total) / np.sqrt(variance), total**2 / size / len(sample))


def role_scores(sample: Sample, residual: Rows, functions: Rows) -> Scores:
    """[function] for slopes that differ between roles, and may cancel over all of them.

    Each block's slopes are compared with those of the blocks before it, so the sum is a martingale.
    """
    sums = sample.sums_by_block_and_role(functions * residual)
    sizes = np.add.reduceat(functions**2, [unit.start for unit in sample.units(sample.role)], axis=1).T
    agreement = (sums * (sums.cumsum(0) - sums) / (sizes + DETERMINED)).sum(1, dtype=np.float64)
    total = agreement.sum(0)
    return Scores(total / np.sqrt((agreement**2).sum(0) + TINY), 2 * total / len(sample))


class Dependence:
    """The part of a cause that the given ones do not predict, ready to be held against a residual."""

    def __init__(self, fit: Fit, cause: Cause) -> None:
        self._fit = fit
        projection = fit.projection
        if fit.given:
            # Any function of the cause is predicted well by a curve over the cause's own prediction.
            leads = cause.simple[:3]
            projection = projection.adding(np.concatenate([waves(row) for row in leads - projection.remove(leads)]))
        self._projection = projection
        self._basis, self._linear = (
            left[mean_square(left) > DETERMINED] for left in map(projection.remove, (cause.basis, cause.linear))
        )

    def surprise(self, residual: Rows, least_gain: float) -> float:
        """-log p. Each half of the test spends half of the level."""
        if not len(self._basis):
            return -np.inf
        sample, residual = self._fit.sample, self._projection.remove(residual[None])[0]
        scores = [covariance_scores(sample, residual, self._basis, self._fit.modifiers)]
        if len(self._linear):
            scores.append(role_scores(sample, residual, self._linear))
        return max(each.surprise(least_gain) for each in scores) - float(np.log(2))
