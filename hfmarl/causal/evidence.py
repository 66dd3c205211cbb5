"""Pools followers' released moments, with the variance that their noise adds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hfmarl.causal.statistics import Moments


@dataclass(frozen=True)
class Evidence:
    """Means over followers, each with the variance of its noise.

    Covariances are taken around each follower's own means, so what merely differs between followers or
    sites cannot pass for a cause.
    """

    mean: Tensor
    mean_noise: Tensor
    covariance: Tensor
    covariance_noise: Tensor
    moved: Tensor
    moved_noise: Tensor
    transitions: Tensor

    @classmethod
    def of_site(cls, moments: Moments) -> "Evidence":
        followers, size = moments.mean.shape
        moved_std, moment_std, transitions = moments.noise.double().T
        upper = torch.zeros(size, size, dtype=torch.float64)
        upper[tuple(torch.triu_indices(size, size))] = moments.covariance.double().mean(0)
        variance = moments.spread.double().square()
        mean_noise = variance * moment_std[:, None].square() / followers**2
        return cls(
            mean=moments.mean.double().mean(0),
            mean_noise=mean_noise.sum(0),
            covariance=upper + upper.triu(1).T,
            # Making a matrix symmetric halves the noise's variance everywhere but on the diagonal.
            covariance_noise=mean_noise.T @ variance * (1 + torch.eye(size)),
            moved=moments.moved.double().mean(0),
            moved_noise=moved_std.square().sum() / followers**2,
            transitions=transitions.sum(),
        )

    @classmethod
    def pooled(cls, sites: Sequence["Evidence"]) -> "Evidence":
        transitions = torch.stack([site.transitions for site in sites])
        shares = transitions / transitions.sum()

        def combine(name: str, power: int) -> Tensor:
            return torch.tensordot(shares**power, torch.stack([getattr(site, name) for site in sites]), 1)

        parts = {name: combine(name, 1) for name in ("mean", "covariance", "moved")}
        noises = {f"{name}_noise": combine(f"{name}_noise", 2) for name in parts}
        return cls(**parts, **noises, transitions=transitions.sum())
