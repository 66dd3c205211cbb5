"""Clipping and noise: the one place where anything computed from episodes becomes releasable."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hfmarl.errors import PrivacyError
from hfmarl.privacy.accounting import Guarantee

NoiseSource = Callable[[torch.Size], Tensor]
"""Returns fresh standard normal draws of a shape."""

# Opacus adds the same margin to a norm, which keeps the two engines equal.
NORM_MARGIN = 1e-6
# Rounding in a float32 sum of a few hundred episodes can move it a little further than the clip allows,
# so the noise is that much larger.
ROUNDING_MARGIN = 5e-5


def seeded_noise(generator: torch.Generator) -> NoiseSource:
    """For simulation only: whoever knows the seed can take this noise off again."""
    return lambda shape: torch.randn(shape, generator=generator, dtype=torch.float64)


def system_noise(shape: torch.Size) -> Tensor:
    """For devices: every draw takes 52 fresh bits from the operating system, and no seed exists."""
    bits = np.frombuffer(secrets.token_bytes(8 * math.prod(shape)), np.uint64) >> np.uint64(12)
    return torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52)).view(shape)


def clip_weights(norms: Tensor, clip: float | None) -> Tensor:
    """The weight that brings each episode's contribution within `clip`; zero if its norm is not finite."""
    weights = torch.ones_like(norms) if clip is None else (clip / (norms + NORM_MARGIN)).clamp(max=1)
    return torch.where(norms.isfinite(), weights, 0.0)


def clipped_sum(values: Tensor, clip: float | None) -> Tensor:
    """Sum values [follower, feature, episode] over episodes, each clipped to norm `clip`."""
    weights = clip_weights(torch.linalg.vector_norm(values, dim=1), clip)
    return torch.bmm(values.nan_to_num(0, 0, 0), weights[:, :, None])[:, :, 0]


@dataclass
class Release:
    """The right to publish a fixed number of noised means of one batch. Only a ledger hands it out."""

    episodes: int
    remaining: int
    noise_multiplier: float
    noise: NoiseSource

    @classmethod
    def under(cls, guarantee: Guarantee | None, *, episodes: int, count: int, noise: NoiseSource) -> "Release":
        return cls(episodes, count, guarantee.noise_multiplier(releases=count) if guarantee else 0.0, noise)

    def clip(self, norm: float) -> float | None:
        """The norm to clip each episode to; None with privacy off."""
        return norm if self.noise_multiplier else None

    def noise_std(self, norm: float) -> float:
        """The standard deviation of the noise in each entry of a released mean."""
        return self.noise_multiplier * norm * (1 + ROUNDING_MARGIN) / self.episodes

    def mean(self, total: Tensor, norm: float) -> Tensor:
        """Release a sum of per-episode terms, each within `norm`, as a noised mean over the public count."""
        if self.remaining < 1:
            raise PrivacyError("This batch has been released as often as its noise pays for; ε would not hold.")
        self.remaining -= 1
        mean = total.double() / self.episodes
        if self.noise_multiplier:
            mean += self.noise_std(norm) * self.noise(total.shape)
        return mean.float()
