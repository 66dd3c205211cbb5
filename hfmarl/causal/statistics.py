"""What a follower computes for discovery: sums of bounded per-episode terms, ready for noise.

Everything is scaled to about [-1, 1]. A transition's *columns* are its causes (each slot's variables and
action columns) and then its effects (the follower's next variables and its reward). Moments add the
*bend* of each own variable, its distance from its mean, by which a cause with no linear effect can be seen.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hfmarl.privacy.mechanism import clip_weights, clipped_sum
from hfmarl.worlds.contract import Layout, scale
from hfmarl.worlds.link import Link
from hfmarl.worlds.rollout import Record

MIN_VARIANCE = 1e-4
# Room above the typical norm of an episode's moments, so that few episodes are clipped.
MOMENT_HEADROOM = 1.1
# The mean of |z| for a standard normal z, and its variance.
MEAN_BEND, BEND_VARIANCE = 0.8, 0.36
LEAST_COVERAGE = 0.25


@dataclass(frozen=True)
class Columns:
    variables: int
    actions: int
    """Columns of one agent's action."""
    slots: int

    @classmethod
    def of(cls, layout: Layout) -> "Columns":
        actions = layout.actions.existing_columns(layout.action_mask).shape[1]
        return cls(len(layout.variables), actions, layout.neighbours.shape[1])

    @property
    def per_slot(self) -> int:
        return self.variables + self.actions

    @property
    def causes(self) -> int:
        return self.slots * self.per_slot

    @property
    def total(self) -> int:
        return self.causes + self.variables + 1

    @property
    def with_bends(self) -> int:
        return self.total + self.variables

    @property
    def survey_norm(self) -> float:
        """The largest norm that a survey term can have."""
        return math.sqrt(2 * (self.per_slot + self.variables + 1) + self.variables)

    def moment_norm(self, steps: int) -> float:
        """A little above the expected norm of an episode's mean z·zᵀ, for independent standardised z."""
        size = self.total + BEND_VARIANCE * self.variables + 1
        return MOMENT_HEADROOM * math.sqrt(size**2 / steps + size)

    def spread_out(self, own: Tensor, link: Link) -> Tensor:
        """From a follower's own causes and effects [follower, feature, ...] to all its columns."""
        return torch.cat([link.gather(own[:, : self.per_slot], hops=1).flatten(1, 2), own[:, self.per_slot :]], 1)


def own_transitions(record: Record, layout: Layout) -> Tensor:
    """[follower, feature, step, episode] own variables and action, then own next variables and reward."""
    states = scale(record.states, layout.variables)
    rewards = scale(record.rewards[:, None], [layout.reward])
    return torch.cat([states[:, :, :-1], layout.actions.columns(record.actions), states[:, :, 1:], rewards], 1)


def survey_sum(own: Tensor, columns: Columns, clip: float | None) -> Tensor:
    """Each own feature's mean and mean square, and whether each variable moved during the episode."""
    now, following = own[:, : columns.variables], own[:, columns.per_slot : -1]
    moved = (now != following).any(2).float()
    return clipped_sum(torch.cat([own.mean(2), own.square().mean(2), moved], 1), clip)


@dataclass(frozen=True)
class Survey:
    """A follower's released first look, which standardises its second. Tensors are [follower, feature]."""

    centre: Tensor
    spread: Tensor
    moved: Tensor
    noise_std: Tensor

    @classmethod
    def from_release(cls, released: Tensor, columns: Columns, noise_std: Tensor) -> "Survey":
        centre, square = released[:, : -columns.variables].chunk(2, 1)
        centre = centre.clamp(-1, 1)
        spread = ((square - centre.square()).clamp(0, 1) + noise_std + MIN_VARIANCE).sqrt()
        return cls(centre, spread, released[:, -columns.variables :], noise_std)


def moment_sum(own: Tensor, survey: Survey, columns: Columns, link: Link, clip: float | None) -> Tensor:
    """[follower, column + 1, column + 1] each episode's mean z·zᵀ, with z the standardised columns and 1."""
    standard = (own - survey.centre[:, :, None, None]) / survey.spread[:, :, None, None]
    # Bends and the constant ride along as more effects.
    bends = standard[:, : columns.variables].abs() - MEAN_BEND
    rows = columns.spread_out(torch.cat([standard, bends, torch.ones_like(standard[:, :1])], 1), link)
    steps = rows.shape[2]
    rows = rows.permute(0, 3, 2, 1).contiguous()
    weights = torch.ones(rows.shape[:2])
    if clip is not None:
        # ‖ZᵀZ‖ = ‖ZZᵀ‖, a sum of squares in which nothing cancels; take the smaller product.
        gram = rows @ rows.mT if steps < rows.shape[3] else rows.mT @ rows
        weights = clip_weights(torch.linalg.matrix_norm(gram) / steps, clip)
    rows = rows.mul_((weights / steps).sqrt()[:, :, None, None]).nan_to_num_(0, 0, 0).flatten(1, 2)
    return torch.bmm(rows.mT, rows)


@dataclass(frozen=True)
class Moments:
    """Released statistics of each follower's transitions. Tensors lead with the follower axis."""

    mean: Tensor
    covariance: Tensor
    """The upper triangle, row by row."""
    spread: Tensor
    """Each column's scale, zero for an empty slot. Noise in a covariance grows with those of its columns."""
    moved: Tensor
    coverage: Tensor
    """[follower] the share of episodes that counted: those neither missing nor much clipped."""
    noise: Tensor
    """[follower, 3] noise in `moved`, noise in a standardised moment, and the transitions behind them."""

    @staticmethod
    def shapes(followers: int, columns: Columns) -> dict[str, tuple[int, ...]]:
        size = columns.with_bends
        widths = {"mean": size, "covariance": size * (size + 1) // 2, "spread": size, "moved": columns.variables}
        return {name: (followers, width) for name, width in {**widths, "noise": 3}.items()} | {"coverage": (followers,)}

    @classmethod
    def from_release(
        cls, released: Tensor, survey: Survey, columns: Columns, link: Link, noise_std: Tensor, transitions: int
    ) -> "Moments":
        centre = torch.cat([columns.spread_out(survey.centre, link), torch.zeros_like(survey.moved)], 1)
        spread = torch.cat([columns.spread_out(survey.spread, link), torch.ones_like(survey.moved)], 1)
        coverage = released[:, -1, -1:]
        # Missing and clipped episodes shrink every moment alike. A coverage that may be mere noise is left alone.
        counted = torch.where(coverage < 1 - 3 * noise_std, coverage.clamp(min=LEAST_COVERAGE), 1.0)
        symmetric = (released + released.mT) / (2 * counted[:, :, None])
        mean = symmetric[:, -1, :-1]
        row, column = torch.triu_indices(columns.with_bends, columns.with_bends)
        covariance = (symmetric[:, row, column] - mean[:, row] * mean[:, column]) * spread[:, row] * spread[:, column]
        noise = torch.cat([survey.noise_std, noise_std / math.sqrt(2) / counted, transitions * counted], 1)
        return cls(centre + spread * mean, covariance, spread, survey.moved, coverage[:, 0], noise)

    def covariance_of(self, picked: Tensor) -> Tensor:
        """[follower, column, column] for some of the columns."""
        size, first, second = self.mean.shape[1], picked[:, None].minimum(picked), picked[:, None].maximum(picked)
        return self.covariance[:, first * (2 * size - first - 1) // 2 + second]
