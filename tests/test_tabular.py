"""The paper's Algorithm 1, against figures worked out by hand."""

import numpy as np
import pytest
import torch
from helpers import make_schema, wireless

from hfmarl.studies.tabular import Steps, Tabular, discrete_variables, episode_values
from hfmarl.worlds.rollout import Record, play
from hfmarl.worlds.settings import Site

SCENARIO = wireless(grid=1, success=[1.0])
LAYOUT, WORLD = SCENARIO.layout, SCENARIO.world([Site("busy", {"arrival": 0.9})])


def tables(steps):
    return Tabular(make_schema(LAYOUT), LAYOUT, discrete_variables(LAYOUT, WORLD), steps)


def test_only_the_queue_is_discrete():
    assert discrete_variables(LAYOUT, WORLD) == {"queue_1", "queue_2"}


def test_td_runs_along_one_episode_from_zero():
    # a ← 0.5·1; b ← 0.5·(2 + 0.5·0.5); a ← 0.5 + 0.5·(3 + 0 − 0.5); c has no successor.
    values = episode_values([b"a", b"b", b"a", b"c"], [1.0, 2.0, 3.0, 4.0], Steps(critic=0.5, discount=0.5))
    assert values == [1.75, 1.125, 1.75, 0.0]


def test_one_update_follows_the_neighbours_values_at_that_source_only():
    states = torch.zeros(4, 4, 3, 1)
    states[:, 0, 0] = 1
    actions, rewards = torch.zeros(4, 2, 1, dtype=torch.long), torch.zeros(4, 2, 1)
    actions[0, 0], rewards[0, 0] = 4, 1
    learner = tables(Steps(critic=0.5, actor=2.0, temperature=0.5))
    learner.learn(0, Record(states, actions, rewards))

    def sending(source):
        drawn = learner.actor(source)(states[:, :, 0].expand(-1, -1, 8000), torch.Generator().manual_seed(0))
        return (drawn > 0).float().mean(1).tolist()

    # Q = 0.5 for one of four agents. Both preferences move by 2 · 0.125 · 0.5 / τ = 0.25, so the logits part by 1.
    taken = 1 / (1 + np.exp(-1))
    assert sending(0) == pytest.approx([taken, 1 - taken, 1 - taken, 1 - taken], abs=0.015)
    assert sending(1) == pytest.approx([0.5] * 4, abs=0.015)


def test_it_learns_where_entries_recur_and_steps_are_large():
    learner, generator = tables(Steps(critic=0.5, actor=4.0)), torch.Generator().manual_seed(0)

    def reward():
        return play(WORLD, learner.actor(0), 200, 10, generator).rewards.mean()

    before = reward()
    for _ in range(250):
        learner.learn(0, play(WORLD, learner.actor(0), 1, 10, generator))
    assert reward() > 1.4 * before
