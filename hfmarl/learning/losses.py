"""GSAC's returns and losses as pure functions. No term mixes episodes: privacy rests on that."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hfmarl.worlds.actions import ActionKind

# The critic shares one clip norm with the actor, and needs less of it.
CRITIC_WEIGHT = 0.3
RATIO_CLIP = 0.2


def blend_rewards(rewards: Tensor, occupied: Tensor, own_share: float) -> Tensor:
    """λ · own + (1 − λ) · mean over occupied slots.

    rewards: [follower, slot, step, episode], own in slot 0 and zero in empty slots. occupied: [follower, slot].
    """
    collective = rewards.sum(1) / occupied.sum(1)[:, None, None]
    return own_share * rewards[:, 0] + (1 - own_share) * collective


def td_targets(rewards: Tensor, values: Tensor, discount: float, trace: float = 0.0) -> Tensor:
    """G(t) = r(t) + γ · ((1 − trace) · V(s(t + 1)) + trace · G(t + 1)).

    Episodes end by truncation, so the last step bootstraps too.
    rewards: [follower, step, episode]. values: [follower, step + 1, episode].
    """
    targets = torch.add(rewards, values[:, 1:], alpha=discount)
    for step in reversed(range(targets.shape[1] - 1) if trace else ()):
        targets[:, step].add_(targets[:, step + 1] - values[:, step + 1], alpha=discount * trace)
    return targets


@dataclass(frozen=True)
class Objective:
    """What a batch asks of the networks, fixed before any step on it. Tensors are [follower, step, episode]."""

    actions: Tensor
    """As a record holds them."""
    advantages: Tensor
    """The sum of the TD errors of all followers within κ hops."""
    value_targets: Tensor
    entropy: float
    exploration: float
    acting_outputs: Tensor | None = None
    """[follower, output, step, episode] of the actor that acted, once the weights have moved on."""

    @property
    def columns(self) -> torch.Size:
        """Steps and episodes."""
        return self.advantages.shape[1:]

    def part(self, followers: slice = slice(None), episodes: slice = slice(None)) -> "Objective":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        parts: dict[str, Any] = {name: value[followers, ..., episodes] for name, value in tensors.items()}
        return replace(self, **parts)

    def policy_gradient(self, kind: ActionKind, outputs: Tensor) -> Tensor:
        """∂/∂outputs of A · log π(a) + β · H(π), for an actor's outputs [follower, output, step, episode].

        After the first pass, PPO's clipped ratio takes the place of log π(a).
        """
        weight = self.advantages[:, None]
        if self.acting_outputs is not None:
            now, then = (
                kind.log_likelihood(of, self.actions, self.exploration) for of in (outputs, self.acting_outputs)
            )
            ratio = (now - then).exp()
            clipped = torch.where(weight > 0, ratio > 1 + RATIO_CLIP, ratio < 1 - RATIO_CLIP)
            weight = torch.where(clipped, 0.0, weight * ratio)
        return kind.gradient(outputs, self.actions, weight, entropy=self.entropy, exploration=self.exploration)

    def value_gradient(self, values: Tensor) -> Tensor:
        """∂/∂V of −c · (target − V)² / 2, for values [follower, 1, step, episode]."""
        return (self.value_targets[:, None] - values).mul_(CRITIC_WEIGHT)
