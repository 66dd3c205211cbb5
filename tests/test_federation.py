import math
from dataclasses import replace

import pytest
import torch
from helpers import make_followers, make_schema, metrics_of, quick, random_record, seeded, wireless
from hypothesis import given
from hypothesis import strategies as st

import hfmarl
from hfmarl.causal.factors import Estimate
from hfmarl.errors import RefusedMessageError
from hfmarl.federation.averaging import head_graph, mixing_weight
from hfmarl.federation.head import Head
from hfmarl.federation.messages import Parcel
from hfmarl.federation.settings import FederationSettings

SCENARIO = wireless(grid=1)
LAYOUT = SCENARIO.layout
SEGMENTS = ("actor_direct", "actor_deep", "critic_direct", "critic_deep")
SHARED = make_schema(LAYOUT, **dict.fromkeys(SEGMENTS, "shared"))
MIXED = make_schema(LAYOUT, actor_direct="role", actor_deep="shared", critic_direct="personal", critic_deep="shared")
SIZE = SHARED.actor.size + SHARED.critic.size


def make_head(schema=SHARED, *, episodes=(1, 1, 1, 1), roles=None, start=0.0, degree=0, **settings):
    roles = torch.tensor(roles or range(len(episodes)))
    weights = torch.zeros(SIZE) + start
    return Head(
        schema, FederationSettings(**settings), weights, roles=roles, episodes=torch.tensor(episodes), degree=degree
    )


def parcel(schema, changes, version=0):
    """`changes` maps a follower to its flat change, or to one number for all weights."""
    flat = torch.stack([torch.zeros(SIZE) + change for change in changes.values()])
    segments = {segment.name: flat[:, segment.place] for segment in schema.segments}
    return Parcel(schema.digest, torch.tensor(list(changes)), torch.full((len(changes),), version), segments)


def assert_all(values, expected):
    torch.testing.assert_close(values, torch.zeros_like(values) + torch.as_tensor(expected), atol=1e-4, rtol=1e-4)


def exchange(heads, graph):
    messages = [head.peer_message() for head in heads]
    for index, head in enumerate(heads):
        head.mix([messages[peer] for peer in graph[index]])


@given(episodes=st.lists(st.integers(1, 1000), min_size=4, max_size=4), order=st.permutations(range(4)))
def test_one_cluster_without_staleness_is_fedavg(episodes, order):
    generator = seeded()
    model = torch.randn(SIZE, generator=generator)
    head = make_head(episodes=episodes, start=model)
    for version in range(3):
        local = model + torch.randn(4, SIZE, generator=generator)
        for follower in order:
            head.receive(parcel(SHARED, {follower: local[follower] - model}, version))
        head.apply()
        model = sum(count * weights for count, weights in zip(episodes, local, strict=True)) / sum(episodes)
        assert_all(head.weights_by_role(), model)


@pytest.mark.parametrize(("exponent", "discount"), [(0.0, 1), (0.5, 1 / 2), (1.0, 1 / 4)])
def test_an_upload_three_versions_old_is_discounted(exponent, discount):
    head = make_head(episodes=(1, 1), staleness=exponent)
    for _ in range(3):
        head.apply()
    head.receive(parcel(SHARED, {0: 8.0}, version=0))
    head.receive(parcel(SHARED, {1: 2.0}, version=3))
    head.apply()
    assert_all(head.default_weights(), (8 * discount + 2) / 2)


def test_a_head_applies_some_segments_of_some_followers_without_waiting():
    head, upload = make_head(), parcel(SHARED, {2: 8.0})
    head.receive(replace(upload, segments={"actor_deep": upload.segments["actor_deep"]}))
    head.apply()
    download = head.download(torch.tensor([0]))
    assert download.versions.tolist() == [1]
    for name in SEGMENTS:
        assert_all(download.segments[name], 2.0 if name == "actor_deep" else 0.0)


def test_server_step_and_momentum():
    head = make_head(episodes=(1,), server_step=2.0, server_momentum=0.5)
    head.receive(parcel(SHARED, {0: 1.0}))
    head.apply()
    head.apply()
    assert_all(head.default_weights(), 2 * (1 + 0.5))


@pytest.mark.parametrize("topology", ["line", "ring", "complete"])
def test_heads_of_unequal_size_reach_the_weighted_mean(topology):
    graph = head_graph(topology, 4)
    clusters, starts = [(10,), (10, 30), (5, 5, 5, 5), (20, 10, 40)], [1.0, -2.0, 5.0, 3.0]
    heads = [
        make_head(MIXED, episodes=clusters[index], start=starts[index], degree=graph.degree[index]) for index in graph
    ]
    for _ in range(400):
        exchange(heads, graph)
    for head in heads:
        download = head.download(torch.tensor([0]))
        assert_all(download.segments["actor_deep"], (10 * 1 - 40 * 2 + 20 * 5 + 70 * 3) / 140)
        assert_all(download.segments["actor_direct"], (10 * 1 - 10 * 2 + 5 * 5 + 20 * 3) / 45)


@given(masses=st.tuples(*[st.integers(1, 10**6)] * 2), degrees=st.tuples(*[st.integers(1, 20)] * 2))
def test_mixing_conserves_the_weighted_sum_and_never_overshoots(masses, degrees):
    first, second = torch.tensor(masses, dtype=torch.float64)
    there, back = (
        mixing_weight(first, degrees[0], second, degrees[1]),
        mixing_weight(second, degrees[1], first, degrees[0]),
    )
    assert float(first * there) == pytest.approx(float(second * back))
    assert 0 < there * degrees[0] < 1


def test_factors_travel_one_link_a_round():
    graph = head_graph("line", 3)
    heads = [make_head(degree=graph.degree[index]) for index in graph]
    for name, head in zip("abc", heads, strict=True):
        head.factors[name] = Estimate(torch.zeros(1), torch.ones(1))
    exchange(heads, graph)
    assert [sorted(head.factors) for head in heads] == [["a", "b"], ["a", "b", "c"], ["b", "c"]]


def test_shared_role_and_personal_segments_and_their_defaults():
    head = make_head(MIXED, episodes=(1, 3, 2, 2), roles=[0, 0, 1, 2])
    head.receive(parcel(MIXED, {0: 4.0, 1: 8.0, 2: 2.0, 3: -4.0}))
    head.apply()
    download, places = head.download(torch.arange(4)), {segment.name: segment.place for segment in MIXED.segments}
    assert_all(download.segments["actor_deep"], 3.0)
    assert_all(download.segments["actor_direct"], [[7.0], [7.0], [2.0], [-4.0]])
    assert "critic_direct" not in download.segments
    assert_all(head.weights_by_role()[:, places["critic_direct"]], 3.0)
    assert_all(head.default_weights(), 3.0)

    followers, _ = make_followers(LAYOUT, random_record(SCENARIO, 1), schema=MIXED)
    before = followers.weights.clone()
    followers.receive(head.download(torch.tensor([2])))
    expected = before.clone()
    expected[2] = 3.0
    expected[2, places["actor_direct"]] = 2.0
    expected[2, places["critic_direct"]] = before[2, places["critic_direct"]]
    assert_all(followers.weights, expected)
    assert followers.versions.tolist() == [0, 0, 1, 0]


def test_the_digest_names_one_schema():
    others = [MIXED, make_schema(LAYOUT, hidden=(5,)), MIXED.model_validate(MIXED.model_dump() | {"actions": 4})]
    assert len({schema.digest for schema in (SHARED, *others)}) == 4
    assert type(MIXED).model_validate_json(MIXED.model_dump_json()).digest == MIXED.digest


GOOD = parcel(SHARED, {0: 1.0})
UNSOUND = {
    "another schema": replace(GOOD, schema=MIXED.digest),
    "nan": parcel(SHARED, {0: 1.0, 1: math.nan}),
    "infinite": parcel(SHARED, {0: math.inf}),
    "wrong size": replace(GOOD, segments={**GOOD.segments, "critic_deep": torch.ones(1, 2)}),
    "unknown segment": replace(GOOD, segments={**GOOD.segments, "other": torch.ones(1, 2)}),
}


@pytest.mark.parametrize("upload", [*UNSOUND.values(), parcel(SHARED, {0: 1.0}, 1)], ids=[*UNSOUND, "future version"])
def test_a_head_refuses_an_unsound_upload_whole(upload):
    head = make_head()
    with pytest.raises(RefusedMessageError):
        head.receive(upload)
    head.apply()
    assert not head.weights_by_role().any()


@pytest.mark.parametrize("download", UNSOUND.values(), ids=UNSOUND)
def test_a_follower_refuses_an_unsound_download_whole(download):
    followers, _ = make_followers(LAYOUT, random_record(SCENARIO, 1), schema=SHARED)
    before = followers.weights.clone()
    with pytest.raises(RefusedMessageError):
        followers.receive(download)
    assert torch.equal(followers.weights, before)


PEER = make_head(start=1.0, degree=1).peer_message()
UNSOUND_PEERS = {
    "another schema": replace(PEER, schema=MIXED.digest),
    "other masks": replace(PEER, masks={**PEER.masks, "channel": ("channel",)}),
    "nan": replace(PEER, segments={**PEER.segments, "critic_deep": PEER.segments["critic_deep"] * math.nan}),
    "wrong size": replace(PEER, segments={**PEER.segments, "critic_deep": torch.ones(1, 2)}),
}


@pytest.mark.parametrize("message", UNSOUND_PEERS.values(), ids=UNSOUND_PEERS)
def test_a_head_refuses_an_unsound_peer_message_whole(message):
    head = make_head(degree=1)
    with pytest.raises(RefusedMessageError):
        head.mix([message])
    assert not head.weights_by_role().any()


def test_slow_followers_upload_less_and_stale_while_the_run_goes_on(tmp_path):
    def run(name, changes):
        return hfmarl.simulate("wireless", quick({"train.rounds": 8, **changes}), out=tmp_path / name)

    prompt, slow = run("prompt", {"simulation.spread": 0}), run("slow", {"simulation.compute_seconds": 5})
    assert prompt.summary["follower_updates"] == 8 * 27
    assert {row["staleness"] for row in metrics_of(prompt)} == {"0"}
    assert 27 < slow.summary["follower_updates"] < 0.7 * 8 * 27
    assert max(float(row["staleness"] or 0) for row in metrics_of(slow)) >= 1
    assert slow.summary["agent_steps"] == prompt.summary["agent_steps"]
    assert slow.summary["bytes"]["uplink"] < prompt.summary["bytes"]["uplink"]
