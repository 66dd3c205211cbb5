import numpy as np
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

from hfmarl import UserError, make_env


@pytest.mark.parametrize("arguments", [{}, {"grid": 1, "success": (0.5,), "arrival": np.float64(0.3), "deadline": 3}])
def test_pettingzoo_accepts_the_environment(arguments):
    parallel_api_test(make_env("wireless", **arguments), num_cycles=30)
    parallel_seed_test(lambda: make_env("wireless", **arguments), num_cycles=30)


def test_a_lone_sender_delivers_until_the_episode_is_truncated():
    env = make_env("wireless", grid=1, success=[1.0], arrival=1.0)
    env.reset(seed=0)
    steps = []
    while env.agents:
        steps.append(env.step(dict.fromkeys(env.agents, 0) | {"user_0": 4}))
    assert [rewards["user_0"] for _, rewards, *_ in steps[1:]] == [1.0] * 9
    assert [truncated["user_0"] for *_, truncated, _ in steps] == [False] * 9 + [True]
    for observations, rewards, terminated, *_ in steps:
        assert rewards["user_1"] == 0
        assert not any(terminated.values())
        assert all(env.observation_space(agent).contains(seen) for agent, seen in observations.items())


def test_an_observation_holds_the_agent_and_its_neighbours():
    observations, _ = make_env("wireless").reset(seed=1)
    corner = observations["user_0"]
    own_states = [observations[f"user_{user}"]["observation"][0] for user in (0, 1, 4, 5)]
    np.testing.assert_array_equal(corner["observation"][corner["occupied"] == 1], own_states)
    assert not corner["observation"][corner["occupied"] == 0].any()
    assert corner["action_mask"].tolist() == [1, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("wirless", {}, "Did you mean wireless"),
        ("wireless", {"arival": 0.5}, "Did you mean arrival"),
        ("wireless", {"arrival": 1.5}, "from 0 to 1"),
        ("wireless", {"arrival": float("nan")}, "from 0 to 1"),
        ("wireless", {"grid": 0}, "grid"),
        ("wireless", {"grid": 2, "success": [0.5]}, "4 access points"),
        ("wireless", {"grid": 1, "success": [1.5]}, r"success\[0\]"),
    ],
)
def test_wrong_arguments_are_named(name, arguments, message):
    with pytest.raises(UserError, match=message):
        make_env(name, **arguments)


def test_stepping_needs_an_episode_and_an_action_for_everyone():
    env = make_env("wireless", grid=1)
    idle = dict.fromkeys(env.possible_agents, 0)
    with pytest.raises(UserError, match="reset"):
        env.step(idle)
    env.reset(seed=0)
    with pytest.raises(UserError, match="user_2"):
        env.step(idle | {"user_2": 5})
    with pytest.raises(UserError, match="user_1"):
        env.step({"user_0": 0})
