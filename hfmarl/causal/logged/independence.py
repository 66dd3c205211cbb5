"""Tests whether an effect depends on one more cause, given others.

It is a weighted generalised covariance measure (Shah and Peters 2020; Scheidegger, Hörrmann and Bühlmann 2022):
the effect's residual is multiplied with the residuals of functions of the cause. Either regression being right
keeps a mere correlate out, which matters most where the mechanism has no noise to hide a misfit.
"""

import numpy as np

from hfmarl.causal.logged.causes import Cause, Rows, mean_square, waves
from hfmarl.causal.logged.regression import Fit, fitted_part
from hfmarl.causal.logged.scores import DETERMINED, covariance_scores, role_scores


class Dependence:
    """The part of a cause that the given ones do not predict, ready to be held against a residual."""

    def __init__(self, fit: Fit, cause: Cause) -> None:
        self._fit = fit
        projection = fit.projection
        if fit.given:
            # Any function of the cause is predicted well by a curve over the cause's own prediction.
            leads = cause.simple[:3]
            predicted = fitted_part(leads, projection.remove(leads))
            projection = projection.adding(np.concatenate([waves(row) for row in predicted]))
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
