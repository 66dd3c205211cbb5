"""GSAC's Algorithm 1 as printed: tables for the actor and the critic, and one episode for each update.

It is a reference to compare with. It has no noise and no federation: one table for each agent serves all sites.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hfmarl.federation.schema import Schema
from hfmarl.worlds.actions import sample
from hfmarl.worlds.contract import Layout, World
from hfmarl.worlds.link import LocalLink
from hfmarl.worlds.rollout import Actor, Record, play, random_actor

PROBING_EPISODES = 16


@dataclass(frozen=True)
class Steps:
    """The constants of the paper's experiments (appendix H.1)."""

    critic: float = 0.1
    actor: float = 0.01
    temperature: float = 0.5
    discount: float = 0.95


def discrete_variables(layout: Layout, world: World) -> set[str]:
    """Those that take only whole values under random play."""
    generator = torch.Generator().manual_seed(0)
    states = play(world, random_actor(layout), PROBING_EPISODES, layout.episode_length, generator).states
    whole = (states == states.round()).transpose(0, 1).flatten(1).all(1)
    return {variable.name for variable, is_whole in zip(layout.variables, whole, strict=True) if is_whole}


def episode_values(entries: Sequence[bytes], rewards: Sequence[float], steps: Steps) -> list[float]:
    """Lines 12 to 16: TD along one episode on a table of zeros. Returns the final Q of each step's entry."""
    table = dict.fromkeys(entries, 0.0)
    for entry, following, reward in zip(entries, entries[1:], rewards, strict=False):
        table[entry] += steps.critic * (reward + steps.discount * table[following] - table[entry])
    return [table[entry] for entry in entries]


class Tabular:
    """A table's factors are those of a source site, so `source` stands for them."""

    def __init__(self, schema: Schema, layout: Layout, discrete: set[str], steps: Steps) -> None:
        self._schema, self._steps = schema, steps
        self._link = LocalLink(layout.neighbours, schema.kappa, sites=1)
        self._rows = [layout.variables.index(variable) for variable in schema.kept]
        self._is_discrete = torch.tensor([variable.name in discrete for variable in schema.kept])
        self._untrained = np.where(layout.action_mask.numpy(), 0.0, -np.inf)
        self._preferences: dict[tuple[int, int], dict[bytes, np.ndarray]] = defaultdict(dict)
        """θ: for a source and an agent, each view that it has met."""

    def actor(self, source: int) -> Actor:
        def act(states: Tensor, generator: torch.Generator) -> Tensor:
            chances = self._chances(source, self._views(states, hops=1))
            return sample(torch.from_numpy(chances).float().transpose(1, 2), generator)

        return act

    def learn(self, source: int, record: Record) -> None:
        """Lines 12 to 18, for a record of one episode."""
        steps, kappa = self._steps, self._schema.kappa
        states, actions = record.states[:, :, :-1, 0], record.actions[:, :, 0]
        near_actions = self._link.gather(actions, kappa).transpose(1, 2).numpy()
        entries = np.concatenate([self._views(states, kappa)[:, :, self._schema.critic_inputs], near_actions], 2)
        values = [
            episode_values([entry.tobytes() for entry in own], rewards, steps)
            for own, rewards in zip(entries, record.rewards[:, :, 0].tolist(), strict=True)
        ]
        weights = self._link.gather(torch.tensor(values), kappa).sum(1).numpy() / len(values)
        weights *= steps.discount ** np.arange(actions.shape[1])

        views = self._views(states, hops=1)
        chances = self._chances(source, views)
        scores = (np.eye(chances.shape[2])[actions.numpy()] - chances) / steps.temperature
        for agent, changes in enumerate(steps.actor * weights[:, :, None] * scores):
            table = self._preferences[source, agent]
            for view, change in zip(views[agent], changes, strict=True):
                table[view.tobytes()] = table.get(view.tobytes(), self._untrained[agent]) + change

    def _views(self, states: Tensor, hops: int) -> np.ndarray:
        """[agent, case, input] the ACR's discrete variables, for states [agent, variable, case]."""
        compact = (states[:, self._rows] * self._is_discrete[:, None]).int()
        return self._link.gather(compact, hops).flatten(1, 2).transpose(1, 2).contiguous().numpy()

    def _chances(self, source: int, views: np.ndarray) -> np.ndarray:
        """[agent, case, action]"""
        preferences = [
            [self._preferences[source, agent].get(view.tobytes(), untrained) for view in views[agent]]
            for agent, untrained in enumerate(self._untrained)
        ]
        return torch.from_numpy(np.array(preferences) / self._steps.temperature).softmax(2).numpy()
