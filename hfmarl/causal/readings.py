"""What a follower releases about its domain factors: the score and information of its episodes, clipped and noised."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hfmarl.causal.factor_model import FactorModel
from hfmarl.privacy.mechanism import Release, clipped_sum

# Without noise, episodes are dealt into this many folds, whose scatter measures the error.
FOLDS = 16
# The information rides along at this scale. It shows how many episodes counted, for 6% more noise in the score.
INFORMATION_SCALE = 0.35
# Under privacy, every episode with this share of the usual information counts alike.
ENOUGH_INFORMATION = 0.25


@dataclass(frozen=True)
class Readings:
    """A follower's estimate is the sum of its scores over the sum of its information, which is about 1."""

    scores: Tensor
    """[follower, factor, fold]. With noise, the first fold holds everything."""
    information: Tensor
    noise: Tensor
    """[follower, factor] the variance of the noise in a score."""
    information_noise: Tensor
    sampling: Tensor
    """[follower, factor] the variance that the model expects of an estimate, if no episode is missing."""

    @staticmethod
    def shapes(followers: int, factors: int) -> dict[str, tuple[int, ...]]:
        folded = dict.fromkeys(("scores", "information"), (followers, factors, FOLDS))
        return folded | dict.fromkeys(("noise", "information_noise", "sampling"), (followers, factors))

    @classmethod
    def released(
        cls, model: FactorModel, roles: Tensor, pieces: Iterable[Tensor], release: Release, steps: int
    ) -> "Readings":
        """Release the `model.likelihood` of some whole episodes, given in pieces, each episode of `steps` steps."""
        count, limits = len(model.factors), model.limits(roles)
        norm = math.sqrt(count * (1 + INFORMATION_SCALE**2))
        if release.clip(norm) is None:
            total, noise = _folded(pieces, len(roles), count), torch.zeros_like(limits)
            scores, information = release.mean(total, norm).unbind(1)
        else:
            total = torch.zeros(len(roles), 2 * count, dtype=torch.float64)
            for piece in pieces:
                total += clipped_sum(_bounded(piece, limits), norm)
            noise = release.noise_std(total, norm).float().square()[:, None].expand_as(limits)
            scores, information = torch.nn.functional.pad(release.mean(total, norm)[..., None], (0, FOLDS - 1)).split(
                [count, count], 1
            )
            scores, information = scores * limits[:, :, None], information / INFORMATION_SCALE
        sampling = 1 / (model.information(roles) * steps * release.episodes)
        return cls(scores, information, noise * limits.square(), noise / INFORMATION_SCALE**2, sampling)

    @classmethod
    def joined(cls, batches: Sequence["Readings"]) -> "Readings":
        """The same followers' readings of different episodes, each weighted by its precision."""
        precisions = torch.stack([1 / (batch.noise + batch.sampling) for batch in batches])
        weighted = list(zip(precisions / precisions.sum(0), batches, strict=True))
        folds = {
            name: torch.cat([share[:, :, None] * getattr(batch, name) for share, batch in weighted], 2)
            for name in ("scores", "information")
        }
        variances = {
            name: torch.stack([share.square() * getattr(batch, name) for share, batch in weighted]).sum(0)
            for name in ("noise", "information_noise", "sampling")
        }
        return cls(**folds, **variances)


def _bounded(likelihood: Tensor, limits: Tensor) -> Tensor:
    """[follower, 2 · factor, episode] each episode's own estimate and its weight, within the norm by construction."""
    scores, information = likelihood / likelihood[1].clamp(min=ENOUGH_INFORMATION)
    return torch.cat([(scores / limits[:, :, None]).clamp(-1, 1), INFORMATION_SCALE * information], 1)


def clipped_likelihood(likelihood: Tensor, limits: Tensor) -> Tensor:
    """A likelihood weighted and clipped as under privacy. Where the model is not exact, that moves its estimate."""
    scores, information = _bounded(likelihood, limits).chunk(2, 1)
    return torch.stack([scores * limits[:, :, None], information / INFORMATION_SCALE])


def _folded(pieces: Iterable[Tensor], followers: int, factors: int) -> Tensor:
    """[follower, 2, factor, fold]"""
    total, dealt = torch.zeros(followers, 2, factors, FOLDS, dtype=torch.float64), 0
    for piece in pieces:
        folds = torch.arange(dealt, dealt := dealt + piece.shape[3]) % FOLDS
        total.index_add_(3, folds, piece.transpose(0, 1).nan_to_num(0, 0, 0).double())
    return total
