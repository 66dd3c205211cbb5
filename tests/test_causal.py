import pytest
import torch
from helpers import make_schema, quick, wireless
from hypothesis import given
from hypothesis import strategies as st

import hfmarl
from hfmarl.causal.acr import factor_acr, policy_acr, value_acr
from hfmarl.causal.factors import Estimate
from hfmarl.runs.settings_file import load_settings
from hfmarl.simulation.groundwork import lay_groundwork
from hfmarl.simulation.plant import SimulatedPlant, workers
from hfmarl.simulation.target import TargetSite
from hfmarl.worlds.registry import build_scenario

ARRIVALS = {"site_0": 0.2, "site_1": 0.5, "site_2": 0.8}
CHAIN = {"a": ("b",), "b": ("c", "site"), "c": (), "echo": ("a", "echo", "site"), "reward": ("a",)}


def kept_variables(overrides, seed=0):
    settings = load_settings("wireless", overrides, seed)
    scenario = build_scenario(settings.scenario)
    with workers(1) as pool:
        plant = SimulatedPlant(scenario, settings.sources, pool, hops=1, seed=seed, purpose="sources")
        return [variable.name for variable in lay_groundwork(settings, scenario.layout, plant).schema.kept]


def estimate(mean, variance):
    return Estimate(torch.tensor([mean], dtype=torch.float64), torch.tensor([variance], dtype=torch.float64))


@pytest.fixture(scope="module")
def clear_run(tmp_path_factory):
    sizes = {"scenario.grid": 3, "discovery.episodes": 8192, "discovery.factor_episodes": 256}
    return hfmarl.simulate("wireless", quick({"privacy.epsilon": "off", **sizes}), out=tmp_path_factory.mktemp("clear"))


@pytest.mark.parametrize("run", ["trained_run", "clear_run"])
def test_the_acr_keeps_the_queue_and_drops_the_rest(request, run):
    summary = request.getfixturevalue(run).summary
    assert summary["acr"]["kept_variables"] == ["queue_1", "queue_2"]
    assert summary["acr"]["dropped_variables"] == ["channel", "position"]
    assert (summary["acr"]["raw"], summary["acr"]["kept"]) == (36, 18)
    assert {"action", "neighbour.action"} <= set(summary["masks"]["reward"])
    assert "queue_2" in summary["masks"]["queue_1"]
    assert "site" in summary["masks"]["queue_2"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("epsilon", "episodes"), [(0.001, 8), (0.01, 512), (0.5, 512), (4, 8), (4, 256), ("off", 8), ("off", 64)]
)
def test_weak_evidence_never_drops_the_queue(epsilon, episodes, seed):
    overrides = {"privacy.epsilon": epsilon, "discovery.episodes": episodes, "discovery.factor_episodes": 1}
    assert {"queue_1", "queue_2"} <= set(kept_variables(overrides, seed))


@pytest.mark.parametrize(("deadline", "sources"), [(3, [0.8, 0.9]), (5, [0.2, 0.5, 0.8]), (2, [0.9, 1.0])])
def test_noise_does_not_hide_the_small_effects_of_a_queue_that_is_seldom_empty(deadline, sources):
    kept = kept_variables({"scenario.deadline": deadline, "sites.sources": sources})
    assert {f"queue_{bit + 1}" for bit in range(deadline)} <= set(kept)


def test_close_sources_give_a_factor_and_a_far_target_a_warning(tmp_path):
    changes = {"sites.sources": [0.2, 0.3], "sites.target": 0.95, "discovery.episodes": 8192, "scenario.grid": 3}
    summary = hfmarl.simulate("wireless", quick(changes | {"discovery.factor_episodes": 256}), out=tmp_path).summary
    found = summary["factors"]["target"]["queue_2"]
    assert abs(found["estimate"] - 0.95) < 3 * found["standard_error"] < 0.3
    assert "outside what training covered" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_prior_gives_way_to_an_estimate_that_contradicts_it():
    assert float(estimate(0.9, 0.01).given(estimate(0.0, 1e-4)).mean) == pytest.approx(0.9, abs=0.02)


def test_actions_that_no_neighbour_has_do_not_blur_the_evidence():
    assert kept_variables({"scenario.grid": 1, "privacy.epsilon": 16}) == ["queue_1", "queue_2"]


def test_weak_discovery_does_not_bend_the_factor(tmp_path):
    changes = {"scenario.grid": 3, "discovery.episodes": 512, "discovery.factor_episodes": 1024}
    factors = hfmarl.simulate("wireless", quick(changes), out=tmp_path).summary["factors"]
    assert {site: factors[site]["queue_2"]["estimate"] for site in ARRIVALS} == pytest.approx(ARRIVALS, abs=0.02)


def test_a_longer_queue_is_kept_whole():
    overrides = {"privacy.epsilon": "off", "scenario.deadline": 3, "discovery.episodes": 2048}
    assert kept_variables(overrides) == ["queue_1", "queue_2", "queue_3"]


@pytest.mark.parametrize(("run", "sources", "target"), [("trained_run", 0.02, 0.15), ("clear_run", 0.01, 0.03)])
def test_factors_are_near_the_true_arrival(request, run, sources, target):
    factors = request.getfixturevalue(run).summary["factors"]
    for site, arrival in (ARRIVALS | {"target": 0.65}).items():
        found = factors[site]["queue_2"]
        assert found["estimate"] == pytest.approx(arrival, abs=target if site == "target" else sources)
        assert abs(found["estimate"] - arrival) < 4 * found["standard_error"]


def test_the_policy_acr_follows_paths_to_reward_and_not_from_it():
    assert policy_acr(CHAIN) == ("a", "b", "c")
    assert policy_acr({"x": ("x",), "y": ("y",), "reward": ("neighbour.y", "action")}) == ("y",)
    assert policy_acr({"x": ("x", "action"), "reward": ("action",)}) == ()


def test_the_value_acr_stops_after_kappa_steps():
    assert value_acr(CHAIN, 1) == (("a", "b"), ())
    assert value_acr(CHAIN, 2) == (("a", "b", "c"), (), ())
    spreading = {"x": ("neighbour.y",), "y": ("neighbour.y",), "reward": ("x",)}
    assert value_acr(spreading, 2) == (("x", "y"), ("y",), ("y",))


def test_the_factor_acr_takes_only_shifts_that_matter():
    assert factor_acr(CHAIN, policy_acr(CHAIN)) == ("b",)
    assert factor_acr(CHAIN | {"reward": ("a", "site")}, ["a"]) == ("reward",)


def test_the_prior_shrinks_a_noisy_estimate_and_yields_to_a_sharp_one():
    prior = Estimate.prior([estimate(level, 1e-4) for level in (-0.5, 0.1, 0.7)])
    assert (float(prior.mean), float(prior.variance)) == pytest.approx((0.1, 0.36 * 4 / 3))
    assert float(estimate(5, 100).given(prior).mean) == pytest.approx(0.1, abs=0.03)
    assert float(estimate(0.9, 1e-6).given(prior).mean) == pytest.approx(0.9, abs=1e-4)


@given(means=st.tuples(*[st.floats(-3, 3)] * 2), variances=st.tuples(*[st.floats(1e-4, 1e3)] * 2))
def test_the_posterior_weights_by_precision(means, variances):
    # Within one standard deviation of each other, so that the prior stands.
    means = (means[1] + means[0] / (1 + abs(means[0])) * sum(variances) ** 0.5, means[1])
    posterior = estimate(means[0], variances[0]).given(estimate(means[1], variances[1]))
    precision = 1 / variances[0] + 1 / variances[1]
    expected = (means[0] / variances[0] + means[1] / variances[1]) / precision
    assert (float(posterior.mean), float(posterior.variance)) == pytest.approx((expected, 1 / precision), abs=1e-8)


def test_a_target_with_one_noisy_episode_leans_on_the_shared_factors():
    scenario = wireless()
    levels = {"east": -0.55, "west": -0.45}
    shared = {site: Estimate(torch.tensor([level]), torch.tensor([1e-4])) for site, level in levels.items()}
    with workers(1) as pool:
        target = TargetSite(load_settings("wireless", {"adapt.episodes": 1}), scenario, pool)
        found = target.estimate_factors(make_schema(scenario.layout), shared)
    assert float(found.mean) == pytest.approx(-0.5, abs=0.02)
    assert float(found.variance) == pytest.approx(0.005 * 3 / 2, rel=0.01)
