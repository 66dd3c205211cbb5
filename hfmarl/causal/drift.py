"""Whether a running site's factors have moved, from released readings alone.

The transition model is learnt under random actions. Where actions reach a factor's mechanism, a policy's own episodes
give a biased estimate. They can still show that it moved, against earlier ones of the same policy.
"""

from dataclasses import dataclass, replace

import torch
from scipy.special import stdtrit
from torch import Tensor

from hfmarl.causal.factor_model import FactorModel
from hfmarl.causal.factors import Estimate
from hfmarl.causal.masks import ACTION, NEIGHBOUR, Masks
from hfmarl.causal.readings import FOLDS, Readings
from hfmarl.causal.statistics import Columns

FALSE_ALARMS = 1e-3
# In scaled units, of which the source sites span about one. A smaller move is not worth a survey.
NEGLIGIBLE_MOVE = 0.05
# A survey that leaves a factor anywhere in its range, as when its episodes were lost, would only add noise to a pool.
USELESS_VARIANCE = 1.0


def has_moved(before: Estimate, after: Estimate, *, false_alarms: float = FALSE_ALARMS) -> Tensor:
    """[factor] whether two independent estimates differ by clearly more than NEGLIGIBLE_MOVE.

    If no factor moved further than that, the chance that any is flagged is at most `false_alarms`. The quantile is
    Student's, since a variance may come from the scatter of FOLDS folds, and Bonferroni's over the factors.
    """
    clear = -float(stdtrit(FOLDS - 1, false_alarms / (2 * max(len(after.mean), 1))))
    return (after.mean - before.mean).abs() > NEGLIGIBLE_MOVE + clear * (before.variance + after.variance).sqrt()


def exogenous_factors(model: FactorModel, masks: Masks, columns: Columns) -> Tensor:
    """[factor] True if no action reaches its effects by any path, so that every policy gives the same estimate."""
    causes = {effect: {name.removeprefix(NEIGHBOUR) for name in parents} for effect, parents in masks.items()}
    reached = {ACTION}
    while more := {effect for effect in causes.keys() - reached if causes[effect] & reached}:
        reached |= more
    effects = list(masks)
    steered = [
        any(effects[part.effect - columns.causes] in reached for part in factor.mechanisms) for factor in model.factors
    ]
    return ~torch.tensor(steered, dtype=torch.bool)


@dataclass(frozen=True)
class Pools:
    """A site's readings since each factor last moved."""

    basis: Readings
    """The unbiased ones, which give the estimate: of random actions and, for an exogenous factor, of any."""
    reference: Readings | None = None
    """Those of the present policy."""

    def after_check(self, fresh: Readings, exogenous: Tensor) -> tuple["Pools", Tensor]:
        """Take readings of the policy's episodes, and return which factors moved.

        An exogenous one starts again from them. Any other needs `after_survey`, even if later checks miss the move.
        """
        found = Estimate.of_site(fresh)
        if not (found.variance < USELESS_VARIANCE).any():
            return self, torch.zeros_like(exogenous)
        moved, reference = exogenous & has_moved(Estimate.of_site(self.basis), found), fresh
        basis = _where(exogenous, _where(moved, fresh, _pooled(self.basis, fresh)), self.basis)
        if self.reference is not None:
            moved |= ~exogenous & has_moved(Estimate.of_site(self.reference), found)
            reference = _where(moved, self.reference, _pooled(self.reference, fresh))
        return Pools(basis, reference), moved

    def after_survey(self, fresh: Readings, moved: Tensor) -> tuple["Pools", Tensor]:
        """Take readings of random actions, from which the factors that `moved` start again.

        Returns those of them that the readings say nothing about, which stay as they were.
        """
        found = Estimate.of_site(fresh)
        useful = found.variance < USELESS_VARIANCE
        restarted = useful & (moved | has_moved(Estimate.of_site(self.basis), found))
        basis = _where(useful, _where(restarted, fresh, _pooled(self.basis, fresh)), self.basis)
        return Pools(basis, None if restarted.any() else self.reference), moved & ~useful


def _pooled(earlier: Readings, later: Readings) -> Readings:
    """Folds are added in pairs, so that a pool never grows."""
    both = Readings.joined([earlier, later])
    scores, information = (part.unflatten(2, (2, FOLDS)).sum(2) for part in (both.scores, both.information))
    return replace(both, scores=scores, information=information)


def _where(factors: Tensor, these: Readings, others: Readings) -> Readings:
    pairs = zip(vars(these).values(), vars(others).values(), strict=True)
    return Readings(*(this.where(factors.view(-1, *[1] * (this.dim() - 2)), other) for this, other in pairs))
