"""The GPU against the CPU. Without a GPU, only the refusal is tested."""

import pytest
import torch
from helpers import command, quick

import hfmarl
from hfmarl.federation.gradients import batched_clipped_sum
from hfmarl.runs.settings_file import load_settings
from hfmarl.simulation.groundwork import Groundwork, lay_groundwork
from hfmarl.simulation.plant import workers
from hfmarl.simulation.training import Training
from hfmarl.simulation.trial import source_plant
from hfmarl.worlds.registry import build_scenario
from hfmarl.worlds.rollout import Record, random_actor

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_without_a_gpu_a_run_is_refused_before_it_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = command("simulate", "wireless", "--device", "cuda", "--out", tmp_path / "run")
    assert (result.exit_code, "no GPU" in result.stderr, (tmp_path / "run").exists()) == (2, True, False)


@needs_gpu
@pytest.mark.parametrize("name", ["wireless", "traffic", "voltage"])
def test_the_same_episodes_give_the_same_clipped_sums(name):
    settings, sums, shared = load_settings(name, {"discovery.episodes": 256}), [], {}
    for device in ("cpu", "cuda"):
        with torch.device(device), workers(1) as pool:
            scenario = build_scenario(settings.scenario)
            plant = source_plant(settings, scenario, pool)
            if not shared:
                shared["groundwork"] = lay_groundwork(settings, scenario.layout, plant).to_json()
                (shared["record"],) = plant.play(range(8), random_actor(scenario.layout, plant.roles), vars)
            followers = Training(settings, scenario.layout, plant, Groundwork.from_json(shared["groundwork"])).followers
            followers.weights.copy_(shared.setdefault("weights", 0.1 * torch.randn_like(followers.weights)))
            record, models = Record(*(part.to(device) for part in shared["record"].values())), followers.models()
            experience, _ = followers.experience(models, record, 0.0)
            sums.append(batched_clipped_sum(models, experience, 1.0).cpu())
    assert sums[0].abs().max() > 0.1
    torch.testing.assert_close(*sums, rtol=1e-3, atol=1e-4)


@needs_gpu
def test_a_run_resumes_to_the_same_result_and_its_policy_acts_on_the_cpu(tmp_path):
    def stop(activity, done, rounds):
        if done == 1:
            raise KeyboardInterrupt

    overrides = quick({"simulation.device": "cuda"})
    whole = hfmarl.simulate("wireless", overrides, out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        hfmarl.simulate("wireless", overrides, out=tmp_path / "broken", progress=stop)
    resumed = hfmarl.resume(tmp_path / "broken")
    assert resumed.summary["target"] == pytest.approx(whole.summary["target"], abs=0.02)
    observations, _ = hfmarl.make_env("wireless", grid=2).reset(seed=0)
    assert hfmarl.load_policy(resumed).act("user_0", observations["user_0"]) in (0, 4)
