"""Domain factors: the level of each shifting variable, once its other causes are accounted for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from hfmarl.causal.masks import Discovery
from hfmarl.privacy.mechanism import clipped_sum

DIGITS = 5


class FactorModel(BaseModel):
    """factor = mean of (effect − coefficients · causes) + offset, in scaled units. Frozen in the schema."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    names: tuple[str, ...]
    weights: tuple[tuple[float, ...], ...]
    """[factor, column]"""
    offsets: tuple[float, ...]
    residual_variances: tuple[float, ...]

    @classmethod
    def fit(cls, discovery: Discovery, names: Sequence[str]) -> "FactorModel":
        effects = [list(discovery.masks).index(name) for name in names]
        weights = torch.cat([-discovery.coefficients, torch.eye(len(discovery.masks))]).T
        offsets = discovery.cause_means @ discovery.coefficients

        def rounded(values: Tensor) -> list[float]:
            return (values[effects].round(decimals=DIGITS) + 0.0).tolist()

        return cls.model_validate(
            {
                "names": names,
                "weights": rounded(weights),
                "offsets": rounded(offsets),
                "residual_variances": rounded(discovery.residual_variance),
            }
        )

    @property
    def norm(self) -> float:
        """A level lies within [-1, 1]."""
        return math.sqrt(len(self.names))

    def level_sum(self, columns: Tensor, clip: float | None) -> Tensor:
        """[follower, factor] clipped sum of each episode's levels, for columns [follower, column, step, episode]."""
        weights = torch.tensor(self.weights).view(len(self.names), columns.shape[1])
        return clipped_sum(weights @ columns.mean(2) + torch.tensor(self.offsets)[:, None], clip)


@dataclass(frozen=True)
class Estimate:
    """A site's factors [factor], in scaled units, with their variances."""

    mean: Tensor
    variance: Tensor

    def to_lists(self) -> tuple[list[float], list[float]]:
        return self.mean.tolist(), self.variance.tolist()

    @classmethod
    def from_lists(cls, parts: Sequence[Sequence[float]]) -> "Estimate":
        return cls(torch.tensor(parts[0]), torch.tensor(parts[1]))

    @classmethod
    def exact(cls, values: Tensor) -> "Estimate":
        return cls(values, torch.zeros_like(values))

    @classmethod
    def of_site(cls, levels: Tensor, variances: Tensor) -> "Estimate":
        """Pool the followers' own estimates [follower, factor]."""
        return cls(levels.mean(0).clamp(-1, 1), variances.sum(0) / len(levels) ** 2)

    @classmethod
    def prior(cls, sites: Sequence["Estimate"]) -> "Estimate":
        """What the source sites predict for one more site."""
        means = torch.stack([site.mean for site in sites])
        between = (means - means.mean(0)).square().sum(0) / max(len(sites) - 1, 1)
        within = torch.stack([site.variance for site in sites]).mean(0)
        return cls(means.mean(0), torch.maximum(between, within) * (1 + 1 / len(sites)))

    def given(self, prior: "Estimate") -> "Estimate":
        """The Gaussian posterior. A prior that the estimate contradicts is widened until it no longer does."""
        width = torch.maximum(prior.variance, (self.mean - prior.mean).square() - self.variance)
        trust = width / (width + self.variance).clamp(min=1e-12)
        return Estimate(torch.lerp(prior.mean, self.mean, trust), trust * self.variance)
