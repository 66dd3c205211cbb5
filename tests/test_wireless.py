import networkx as nx
import pytest
import torch
from helpers import random_record, seeded, sites, wireless
from hypothesis import given
from hypothesis import strategies as st

from hfmarl.runs.settings_file import load_settings
from hfmarl.simulation.plant import workers
from hfmarl.simulation.target import TargetSite
from hfmarl.worlds.actions import sample
from hfmarl.worlds.link import LocalLink, hop_tables

SUCCESS = [0.64, 0.27, 0.04, 0.02, 0.81, 0.91, 0.61, 0.73, 0.54]
BASELINES = {
    0.2: {"aloha": 0.1057, "fixed_owner": 0.0941, "central": 0.185},
    0.5: {"aloha": 0.1197, "fixed_owner": 0.1808, "central": 0.2823},
    0.65: {"aloha": 0.12, "fixed_owner": 0.2188, "central": 0.2853},
    0.8: {"aloha": 0.1197, "fixed_owner": 0.2509, "central": 0.2853},
}


def access_point(grid, user, action):
    if action == 0:
        return None
    r, c = divmod(user, grid + 1)
    row, column = [(r - 1, c - 1), (r - 1, c), (r, c - 1), (r, c)][action - 1]
    return row * grid + column if 0 <= row < grid and 0 <= column < grid else None


def scalar_step(grid, success, arrival, queues, actions):
    """The rules for one site and one episode, where every probability is 0 or 1."""
    chosen = [access_point(grid, user, action) if any(queues[user]) else None for user, action in enumerate(actions)]
    rewards, following = [], []
    for point, queue in zip(chosen, map(list, queues), strict=True):
        delivered = point is not None and chosen.count(point) == 1 and success[point] == 1
        if delivered:
            queue[queue.index(1)] = 0
        rewards.append(float(delivered))
        following.append([*queue[1:], arrival])
    return following, rewards


@pytest.mark.parametrize("arrival", BASELINES)
def test_baselines_match_the_reference(arrival):
    with workers(1) as pool:
        target = TargetSite(load_settings("wireless", {"sites.target": arrival}), wireless(), pool)
        assert target.baselines() == pytest.approx(BASELINES[arrival], abs=0.003)


def test_the_default_network_is_the_reference_one():
    assert torch.equal(wireless().layout.context, wireless(success=SUCCESS).layout.context)


@pytest.mark.parametrize("deadline", [1, 2, 3])
@given(data=st.data(), grid=st.integers(1, 3), seed=st.integers(0, 2**31))
def test_sites_side_by_side_each_follow_the_scalar_rules(deadline, data, grid, seed):
    chance = st.sampled_from([1.0, 0.0])
    success = data.draw(st.lists(chance, min_size=grid**2, max_size=grid**2))
    arrivals = data.draw(st.lists(chance, min_size=1, max_size=3))
    users, episodes, generator = (grid + 1) ** 2, 3, seeded(seed)
    running = wireless(grid=grid, success=success, deadline=deadline).world(sites(*arrivals)).reset(episodes, generator)
    for _ in range(4):
        before = running.observe()[:, :, :deadline].clone()
        # Masked actions too: they act as idle.
        actions = torch.randint(5, (episodes, users * len(arrivals)), generator=generator)
        rewards, after = running.step(actions), running.observe()[:, :, :deadline]
        for site, arrival in enumerate(arrivals):
            for episode in range(episodes):
                here = episode, slice(site * users, (site + 1) * users)
                expected = scalar_step(grid, success, arrival, before[here].tolist(), actions[here].tolist())
                assert (after[here].tolist(), rewards[here].tolist()) == expected


def test_queues_start_half_full_and_fill_at_the_arrival_rate():
    states = random_record(wireless(), 1000, arrival=0.2).states
    assert states[:, :2, 0].mean((0, 2)).tolist() == pytest.approx([0.5, 0.5], abs=0.02)
    assert float(states[:, 1, 1:].mean()) == pytest.approx(0.2, abs=0.005)


@pytest.mark.parametrize("grid", [1, 2, 4])
def test_neighbours_share_an_access_point_and_missing_ones_are_masked(grid):
    layout, users = wireless(grid=grid).layout, range((grid + 1) ** 2)
    reach = [{access_point(grid, user, action) for action in range(5)} - {None} for user in users]
    assert layout.agents == tuple(f"user_{user}" for user in users)
    for user in users:
        slots = layout.neighbours[user].tolist()
        assert slots[0] == user
        assert sorted(other for other in slots if other >= 0) == [u for u in users if reach[u] & reach[user]]
        exists = [action == 0 or access_point(grid, user, action) is not None for action in range(5)]
        assert layout.action_mask[user].tolist() == exists


@given(nodes=st.integers(1, 12), density=st.floats(0, 0.6), hops=st.integers(1, 4), seed=st.integers(0, 999))
def test_hop_tables_agree_with_networkx(nodes, density, hops, seed):
    graph = nx.gnp_random_graph(nodes, density, seed)
    neighbours = torch.tensor([[node, *graph[node], *[-1] * (nodes - graph.degree[node])] for node in graph])
    tables = hop_tables(neighbours, hops)
    assert len(tables) == hops
    for cutoff, table in enumerate(tables, 1):
        for node in graph:
            within = nx.single_source_shortest_path_length(graph, node, cutoff)
            assert sorted(other for other in table[node].tolist() if other >= 0) == sorted(within)
        assert torch.equal(table[:, : neighbours.shape[1]], neighbours)


def test_a_link_carries_values_within_a_site_only():
    link = LocalLink(torch.tensor([[0, 1], [1, -1]]), 1, 2)
    assert link.gather(torch.tensor([1.0, 2, 3, 4]), 1).tolist() == [[1, 2], [2, 0], [3, 4], [4, 0]]


def test_actions_are_drawn_in_proportion_to_their_odds():
    odds = torch.tensor([0.0, 2, 0, 6, 0])[None, :, None].expand(1, 5, 40_000)
    counts = sample(odds, seeded()).flatten().bincount(minlength=5)
    assert counts[[0, 2, 4]].tolist() == [0, 0, 0]
    assert float(counts[1] / 40_000) == pytest.approx(0.25, abs=0.01)
