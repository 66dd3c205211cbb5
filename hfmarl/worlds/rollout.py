"""Plays episodes. From here up, tensors lead with the follower axis and end with the episode axis."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hfmarl.worlds.contract import Controller, Layout, World

Actor = Callable[[Tensor, torch.Generator], Tensor]
"""Maps own states [follower, variable, episode] to actions [follower, episode] or [follower, dimension, episode]."""


@dataclass(frozen=True)
class Record:
    """What each follower itself saw, did and earned."""

    states: Tensor
    """[follower, variable, step + 1, episode], with the true last state."""
    actions: Tensor
    """[follower, step, episode], or [follower, dimension, step, episode] if they are continuous."""
    rewards: Tensor
    """[follower, step, episode]"""


def play(world: World, actor: Actor, episodes: int, steps: int, generator: torch.Generator) -> Record:
    running = world.reset(episodes, generator)
    states, actions, rewards = [running.observe().permute(1, 2, 0)], [], []
    for _ in range(steps):
        actions.append(actor(states[-1], generator))
        rewards.append(running.step(actions[-1].movedim(-1, 0)).T)
        states.append(running.observe().permute(1, 2, 0))
    return Record(torch.stack(states, 2), torch.stack(actions, -2), torch.stack(rewards, 1))


def as_actor(controller: Controller) -> Actor:
    return lambda states, generator: controller(states.permute(2, 0, 1), generator).movedim(0, -1)


def random_actor(layout: Layout, roles: Tensor | slice = slice(None)) -> Actor:
    """Every action is equally likely, whatever the state."""
    mask = layout.action_mask[roles]
    return lambda states, generator: layout.actions.uniform(mask, states.shape[-1], generator)
