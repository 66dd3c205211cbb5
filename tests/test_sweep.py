import csv
import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import as_options, command, quick
from scipy import stats

import hfmarl
from hfmarl.runs.settings_file import load_settings
from hfmarl.studies import sweep, trials, tuning

TINY = quick({"scenario.grid": 1, "simulation.threads": 2})


def test_a_real_sweep_reports_what_simulate_would_and_resumes_without_running_again(tmp_path):
    out = tmp_path / "sweep"
    words = ["privacy", "sweep", "wireless", *as_options(TINY), "--epsilons=2", "--seeds=2", "--episodes=200"]
    result = json.loads(command(*words, "--out", out, "--json").stdout)
    point, off = result["points"]
    assert (point["epsilon"], off["epsilon"]) == (2, None)
    run = hfmarl.simulate(out / "tuned" / "epsilon-2.toml", seed=1, out=tmp_path / "run")
    assert run.summary["target"]["reward"] == point["rewards"][1]
    assert 200 - point["batch"] < run.summary["episodes_per_site"] <= 200
    assert result["baselines"].keys() == {*run.summary["baselines"], "random"}
    expected = stats.t.interval(0.95, 1, point["reward"], stats.sem(point["rewards"]))
    assert (point["low"], point["high"]) == pytest.approx(expected)
    with (out / "sweep.csv").open() as file:
        assert [row["epsilon"] for row in csv.DictReader(file)] == ["2.0", "off"]
    assert (out / "sweep.png").read_bytes().startswith(b"\x89PNG")

    lost, *kept = sorted((out / "trials").iterdir())
    times = [path.stat().st_mtime_ns for path in kept]
    lost.write_text("{")
    assert json.loads(command("resume", out, "--json").stdout) == result
    assert [path.stat().st_mtime_ns for path in kept] == times
    other = command(*words, "--set=train.discount=0.1", "--out", out)
    assert (other.exit_code, "another study" in other.stderr) == (2, True)


@pytest.fixture
def landscape(monkeypatch):
    """Runs are replaced by a known reward, in threads. It lists the runs that were asked for."""

    class Pool(ThreadPoolExecutor):
        def __init__(self, count, **options):
            super().__init__(count)

        def shutdown(self, kill_workers):
            super().shutdown(cancel_futures=True)

    def target_reward(run):
        state["runs"].append(run)
        return state["reward"](run)

    state = {"runs": []}
    monkeypatch.setattr(trials.loky, "ProcessPoolExecutor", Pool)
    monkeypatch.setattr(tuning, "stand_in", lambda run: run)
    monkeypatch.setattr(sweep, "baseline_rewards", lambda run: {"aloha": 0.1})
    for module in (sweep, tuning):
        monkeypatch.setattr(module, "target_reward", target_reward)
    return state


def rising(run):
    """0.25 at ε = 3."""
    return 0.29 if run.privacy.epsilon == "off" else 0.3 - 0.15 / max(run.privacy.epsilon, 0.6)


def test_each_knob_is_tuned_to_the_peak_on_seeds_of_its_own(landscape, tmp_path):
    def peaked(run):
        knobs = (run.train.episodes / 1024, run.train.actor_step / 0.1, run.privacy.clip / 2)
        return -sum(math.log(knob) ** 2 for knob in knobs)

    landscape["reward"] = peaked
    point = hfmarl.sweep_privacy("wireless", epsilons=[1], out=tmp_path)["points"][0]
    assert [point[name] for name in ("batch", "rounds", "actor_step", "clip")] == [1024, 100, 0.1, 2]
    assert {run.seed for run in landscape["runs"] if peaked(run) < 0 and run.privacy.epsilon != "off"} == {3, 4, 5}
    assert max(run.episodes_per_site for run in landscape["runs"]) == load_settings("wireless").episodes_per_site


def test_a_gain_on_only_some_seeds_is_not_taken(landscape, tmp_path):
    landscape["reward"] = lambda run: run.privacy.clip * (1 if run.seed != 5 else -0.1) * (run.privacy.clip >= 1)
    assert hfmarl.sweep_privacy("wireless", epsilons=[4], out=tmp_path)["points"][0]["clip"] == 1


@pytest.mark.parametrize(("epsilons", "found"), [([1, 2, 4, 8], 3.3), ([8], 3.3), ([0.5, 1], 3.3), ([3], 3)])
def test_the_smallest_epsilon_is_narrowed_down_and_its_settings_are_written(landscape, tmp_path, epsilons, found):
    landscape["reward"] = rising
    result = hfmarl.sweep_privacy("wireless", epsilons=epsilons, min_reward=0.25, out=tmp_path)
    assert result["chosen"]["epsilon"] == load_settings(tmp_path / "settings.toml").privacy.epsilon == found
    assert not set(result["chosen"]["seeds"]) & {*result["seeds"], 3, 4, 5}


def test_an_epsilon_that_was_lucky_on_the_tables_seeds_is_passed_over(landscape, tmp_path):
    landscape["reward"] = lambda run: rising(run) - 0.005 * (run.seed == 7)
    assert hfmarl.sweep_privacy("wireless", min_reward=0.25, out=tmp_path)["chosen"]["epsilon"] == 4
    assert (
        hfmarl.sweep_privacy("wireless", epsilons=[3, 3.1], min_reward=0.25, out=tmp_path)["chosen"]["epsilon"] == 3.1
    )
    landscape["reward"] = lambda run: rising(run) - 0.005 * (run.seed > 5)
    result = hfmarl.sweep_privacy("wireless", epsilons=[2.9, 3], min_reward=0.25, out=tmp_path / "again")
    assert result["chosen"]["epsilon"] == 6
    hfmarl.sweep_privacy("wireless", epsilons=[3], out=tmp_path / "again")
    assert sorted(path.name for path in (tmp_path / "again").rglob("*.toml")) == ["epsilon-3.toml", "epsilon-off.toml"]


def test_an_unreachable_target_is_refused_with_the_reason(landscape, tmp_path):
    landscape["reward"] = lambda run: min(rising(run), 0.2)
    with pytest.raises(hfmarl.UserError, match="no policy can earn more"):
        hfmarl.sweep_privacy("wireless", min_reward=0.4, out=tmp_path / "new")
    assert not landscape["runs"]
    assert not (tmp_path / "new").exists()
    with pytest.raises(hfmarl.UserError, match="even without noise"):
        hfmarl.sweep_privacy("wireless", min_reward=0.25, out=tmp_path)
    assert {run.privacy.epsilon for run in landscape["runs"]} == {"off"}
    with pytest.raises(hfmarl.UserError, match="No ε up to 64"):
        hfmarl.sweep_privacy("wireless", min_reward=0.201, out=tmp_path)
    assert not (tmp_path / "settings.toml").exists()


@pytest.mark.parametrize("mechanism", ["gaussian", "laplace"])
def test_a_stand_in_has_fewer_episodes_and_the_same_noise_on_its_means(mechanism):
    real = load_settings("wireless", {"privacy.epsilon": 1, "train.episodes": 1024, "privacy.mechanism": mechanism})
    cheap = tuning.stand_in(real)
    assert (cheap.train.episodes, cheap.train.rounds) == (32, real.train.rounds)
    assert cheap.guarantee.noise_multiplier() / 32 == pytest.approx(real.guarantee.noise_multiplier() / 1024)


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        ("--epsilons=0,1", "epsilons[0]"),
        ("--epsilons=a", "numbers"),
        ("--seeds=0", "seeds"),
        ("--episodes=99", "no room"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, word, reason):
    result = command("privacy", "sweep", "wireless", word, "--out", tmp_path / "sweep")
    assert (result.exit_code, reason in result.stderr, (tmp_path / "sweep").exists()) == (2, True, False)
