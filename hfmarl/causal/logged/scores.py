"""How far the covariance of a residual with some functions is from zero."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from hfmarl.causal.logged.causes import Rows, mean_square
from hfmarl.causal.logged.sample import BLOCKS, Sample

ROLE_CELLS = 4_000_000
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
    blocked = sample.by_block(modifiers)
    sums = sample.by_block(functions * residual).transpose(0, 2, 1) @ blocked
    total, size = sums.sum(0), functions**2 @ (modifiers**2).T + TINY
    # The first estimate holds for dependent rows and uneven noise, the second for rare events.
    variance = np.maximum((sums**2).sum(0), size * mean_square(residual)) + TINY
    if sample.merging is not None:
        by_moment = np.tensordot(sample.merging, sample.by_block(functions).transpose(0, 2, 1) @ blocked, 1)
        variance += (by_moment**2).sum(0) * sample.shared_variance(residual)
    return Scores(np.abs(total) / np.sqrt(variance), total**2 / size / len(sample))


def role_scores(sample: Sample, residual: Rows, functions: Rows) -> Scores:
    """[function] for slopes that differ between roles, and may cancel over all of them.

    Each block's slopes are compared with those of the blocks before it, so the sum is a martingale.
    """
    starts, parts = [unit.start for unit in sample.units(sample.role)], []
    for part in np.array_split(functions, len(functions) * sample.roles * BLOCKS // ROLE_CELLS + 1):
        sums, sizes = sample.sums_by_block_and_role(part * residual), np.add.reduceat(part**2, starts, axis=1).T
        parts.append((sums * (sums.cumsum(0) - sums) / (sizes + DETERMINED * BLOCKS)).sum(1, dtype=np.float64))
    agreement = np.concatenate(parts, axis=1)
    total = agreement.sum(0)
    return Scores(total / np.sqrt((agreement**2).sum(0) + TINY), 2 * total / len(sample))
