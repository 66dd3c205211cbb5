"""Clipping and noise: the one place where anything computed from episodes becomes releasable."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hfmarl.errors import PrivacyError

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


def as_laplace(normal: Tensor) -> Tensor:
    """Standard normal draws as Laplace draws of scale 1, quantile for quantile."""
    return -normal.sign() * (math.log(2) + torch.special.log_ndtr(-normal.abs()))


@dataclass
class Release:
    """The right to publish a fixed number of noised means of one batch. Only a ledger hands it out."""

    episodes: int
    remaining: int
    noise: NoiseSource
    multipliers: Tensor | None = None
    """[follower] the noise's scale over the clip norm; None with privacy off."""
    allowed: Tensor = field(default_factory=lambda: torch.tensor([True]))
    """[follower] False where the budget had no room. Such a follower's mean is zero."""
    laplace: bool = False
    gradients: bool = False
    """Gradients are clipped in the norm that suits the noise, and statistics always in L2."""
    device_size: int | None = None
    """With the device unit, how many followers in a row are hidden together."""

    def clip(self, norm: float) -> float | None:
        """The norm to clip each episode to; None with privacy off, or where `mean` clips a device's whole update."""
        return None if self.multipliers is None or (self.device_size and self.gradients) else norm

    @property
    def clip_order(self) -> int:
        return 1 if self.laplace and self.gradients else 2

    def noise_std(self, total: Tensor, norm: float) -> Tensor:
        """[follower] the standard deviation of the noise in each entry of `mean(total, norm)`."""
        return self._scale(total, norm) * (math.sqrt(2) if self.laplace else 1)

    def mean(self, total: Tensor, norm: float) -> Tensor:
        """Release a sum of per-episode terms, each within `norm`, as a noised mean over the public count."""
        if self.remaining < 1:
            raise PrivacyError("This batch has been released as often as its noise pays for; ε would not hold.")
        self.remaining -= 1
        mean = total.double() / self.episodes
        if self.multipliers is None:
            return mean.float()
        if self.device_size and self.gradients:
            together = mean.reshape(len(mean) // self.device_size, -1)
            norms = torch.linalg.vector_norm(together, self.clip_order, 1, keepdim=True)
            mean = (together.nan_to_num(0, 0, 0) * clip_weights(norms, norm)).view_as(mean)
        draws, by_follower = self.noise(total.shape), (-1, *[1] * (total.dim() - 1))
        mean += self._scale(total, norm).view(by_follower) * (as_laplace(draws) if self.laplace else draws)
        return mean.float().masked_fill_(~self.allowed.view(by_follower), 0)

    def _scale(self, total: Tensor, norm: float) -> Tensor:
        if self.multipliers is None:
            return torch.zeros(len(total), dtype=torch.float64)
        # The most that one unit adds to the mean: an episode's part of it, or all of it.
        bound, together = (norm, self.device_size) if self.device_size else (norm / self.episodes, 1)
        if not self.gradients:
            # A statistic is clipped for each follower alone, and ‖x‖₁ ≤ √entries · ‖x‖₂.
            bound *= together * math.sqrt(total[0].numel()) if self.laplace else math.sqrt(together)
        return self.multipliers * (bound * (1 + ROUNDING_MARGIN))
