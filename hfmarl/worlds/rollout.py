"""Plays episodes. From here up, tensors lead with the follower axis and end with the episode axis."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hfmarl.worlds.contract import Controller, World

Actor = Callable[[Tensor, torch.Generator], Tensor]
"""Maps own states [follower, variable, episode] to actions [follower, episode]."""


@dataclass(frozen=True)
class Record:
    """What each follower itself saw, did and earned."""

    states: Tensor
    """[follower, variable, step + 1, episode], with the true last state."""
    actions: Tensor
    """[follower, step, episode]"""
    rewards: Tensor
    """[follower, step, episode]"""


def play(world: World, actor: Actor, episodes: int, steps: int, generator: torch.Generator) -> Record:
    running = world.reset(episodes, generator)
    states, actions, rewards = [running.observe().permute(1, 2, 0)], [], []
    for _ in range(steps):
        actions.append(actor(states[-1], generator))
        rewards.append(running.step(actions[-1].T).T)
        states.append(running.observe().permute(1, 2, 0))
    return Record(torch.stack(states, 2), torch.stack(actions, 1), torch.stack(rewards, 1))


def as_actor(controller: Controller) -> Actor:
    return lambda states, generator: controller(states.permute(2, 0, 1), generator).T


def uniform_actor(action_mask: Tensor) -> Actor:
    """Every existing action is equally likely, whatever the state."""
    odds = action_mask.float()[:, :, None]
    return lambda states, generator: sample(odds.expand(-1, -1, states.shape[-1]), generator)


def sample(odds: Tensor, generator: torch.Generator) -> Tensor:
    """Draw [follower, episode] actions in proportion to odds [follower, action, episode]."""
    # A product with a triangle of ones is several times faster than cumsum across a middle axis.
    actions = odds.shape[1]
    cumulative = torch.bmm(torch.ones(actions, actions).tril_().expand(len(odds), -1, -1), odds)
    threshold = torch.rand(len(odds), 1, odds.shape[2], generator=generator).mul_(cumulative[:, -1:])
    return cumulative.le_(threshold).sum(1).long().clamp_(max=actions - 1)
