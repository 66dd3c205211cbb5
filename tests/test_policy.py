import shutil
from collections import Counter

import numpy as np
import pytest

from hfmarl import UserError, load_policy, make_env

OBSERVATIONS, _ = make_env("wireless").reset(seed=0)
SEEN = OBSERVATIONS["user_5"]


def actions(policy, repeats=20, **options):
    return [policy.act(agent, seen, **options) for _ in range(repeats) for agent, seen in OBSERVATIONS.items()]


def test_the_loaded_policy_earns_the_summarys_reward(trained_run):
    policy, env, rewards = load_policy(trained_run.path, seed=0), make_env("wireless", arrival=0.65), []
    for episode in range(80):
        observations, _ = env.reset(seed=episode)
        while env.agents:
            observations, earned, *_ = env.step({agent: policy.act(agent, observations[agent]) for agent in env.agents})
            rewards += earned.values()
    assert np.mean(rewards) == pytest.approx(trained_run.summary["target"]["reward"], abs=0.012)


def test_a_seed_repeats_the_samples(trained_run):
    first, again, other = (actions(load_policy(trained_run, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_greedy_takes_the_likeliest_action(trained_run):
    policy = load_policy(trained_run, seed=0)
    for agent, seen in OBSERVATIONS.items():
        counts = Counter(policy.act(agent, seen) for _ in range(100))
        assert counts[policy.act(agent, seen, greedy=True)] >= max(counts.values()) - 20
    assert actions(policy, greedy=True) == actions(policy, greedy=True)


def test_the_policy_is_conditioned_on_the_target_unless_told_otherwise(trained_run):
    def sampled(**options):
        return actions(load_policy(trained_run, seed=0), **options)

    assert sampled() == sampled(site="target") != sampled(site="site_0")
    assert sampled(factors=load_policy(trained_run).factors["site_0"]) == sampled(site="site_0")


def test_dropped_variables_change_nothing(trained_run):
    altered = SEEN | {"observation": SEEN["observation"] * [1, 1, 0, 0] + [0, 0, 1, 1]}
    first, second = load_policy(trained_run, seed=0), load_policy(trained_run, seed=0)
    assert [first.act("user_5", SEEN) for _ in range(200)] == [second.act("user_5", altered) for _ in range(200)]


def test_another_graph_needs_the_default_weights(trained_run):
    observations, _ = make_env("wireless", grid=5).reset(seed=0)
    with pytest.raises(UserError, match="new_graph=True"):
        load_policy(trained_run).act("user_30", observations["user_30"])
    policy = load_policy(trained_run, seed=0, new_graph=True)
    for agent, seen in observations.items():
        assert all(seen["action_mask"][policy.act(agent, seen)] for _ in range(10))


@pytest.mark.parametrize(
    ("observation", "options", "message"),
    [
        (SEEN, {"site": "targt"}, "Did you mean target"),
        (SEEN, {"factors": {"wind": 1.0}}, "no factor 'wind'"),
        (SEEN, {"factors": {"queue_2": np.nan}}, "queue_2"),
        (SEEN["observation"], {}, "'observation'"),
        (SEEN | {"observation": SEEN["observation"][:3]}, {}, r"shape \(9, 4\)"),
        (SEEN | {"context": SEEN["context"] * np.nan}, {}, "'context'"),
        ({key: part for key, part in SEEN.items() if key != "action_mask"}, {}, "'action_mask'"),
    ],
)
def test_wrong_arguments_are_named(trained_run, observation, options, message):
    with pytest.raises(UserError, match=message):
        load_policy(trained_run).act("user_5", observation, **options)


def test_only_a_whole_finished_run_loads(tmp_path, quick_run):
    with pytest.raises(UserError, match="holds no run"):
        load_policy(tmp_path)
    run = shutil.copytree(quick_run, tmp_path / "run")
    (run / "policy.safetensors").write_bytes((run / "policy.safetensors").read_bytes()[:-1])
    with pytest.raises(UserError, match="damaged"):
        load_policy(run)
    (run / "summary.json").unlink()
    with pytest.raises(UserError, match="has not finished"):
        load_policy(run)
