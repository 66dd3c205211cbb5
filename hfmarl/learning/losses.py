"""GSAC's returns and losses as pure functions. No term mixes episodes: privacy rests on that."""

from dataclasses import dataclass

import torch
from torch import Tensor

# The critic shares one clip norm with the actor, and needs less of it.
CRITIC_WEIGHT = 0.3
RATIO_CLIP = 0.2


def blend_rewards(rewards: Tensor, occupied: Tensor, own_share: float) -> Tensor:
    """λ · own + (1 − λ) · mean over occupied slots.

    rewards: [follower, slot, step, episode], own in slot 0 and zero in empty slots. occupied: [follower, slot].
    """
    collective = rewards.sum(1) / occupied.sum(1)[:, None, None]
    return own_share * rewards[:, 0] + (1 - own_share) * collective


def td_targets(rewards: Tensor, values: Tensor, discount: float) -> Tensor:
    """r(t) + γ · V(s(t + 1)). Episodes end by truncation, so the last step bootstraps too.

    rewards: [follower, step, episode]. values: [follower, step + 1, episode].
    """
    return torch.add(rewards, values[:, 1:], alpha=discount)


@dataclass(frozen=True)
class Objective:
    """What a batch asks of the networks, fixed before any step on it. Tensors are [follower, step, episode]."""

    actions: Tensor
    advantages: Tensor
    """The sum of the TD errors of all followers within κ hops."""
    value_targets: Tensor
    entropy: float
    acting_logits: Tensor | None = None
    """[follower, action, step, episode] of the weights that acted, once the weights have moved on."""

    def part(self, followers: slice = slice(None), episodes: slice = slice(None)) -> "Objective":
        place = followers, ..., episodes
        logits = None if self.acting_logits is None else self.acting_logits[place]
        return Objective(self.actions[place], self.advantages[place], self.value_targets[place], self.entropy, logits)

    def logit_gradient(self, logits: Tensor) -> Tensor:
        """∂/∂logits of A · log π(a) + β · H(π), for logits [follower, action, step, episode].

        After the first pass, PPO's clipped ratio takes the place of log π(a).
        """
        log_policy, policy = logits.log_softmax(1), logits.softmax(1)
        taken, weight = self.actions[:, None], self.advantages[:, None]
        if self.acting_logits is not None:
            ratio = (log_policy - self.acting_logits.log_softmax(1)).gather(1, taken).exp()
            clipped = torch.where(weight > 0, ratio > 1 + RATIO_CLIP, ratio < 1 - RATIO_CLIP)
            weight = torch.where(clipped, 0.0, weight * ratio)
        # A · (onehot − π) − β · π · (log π + H), gathered into one product with π.
        negative_entropy = (policy * log_policy).sum(1, keepdim=True)
        gradient = log_policy.mul_(-self.entropy).add_(negative_entropy.mul_(self.entropy).sub_(weight))
        return gradient.mul_(policy).scatter_add_(1, taken, weight)

    def value_gradient(self, values: Tensor) -> Tensor:
        """∂/∂V of −c · (target − V)² / 2, for values [follower, 1, step, episode]."""
        return (self.value_targets[:, None] - values).mul_(CRITIC_WEIGHT)
