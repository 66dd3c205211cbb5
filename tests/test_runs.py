import html
import json
import math
import re

import pytest
import torch
from helpers import as_options, assert_same_result, command, metrics_of, quick, weights_of

import hfmarl
from hfmarl.runs.settings_file import load_settings

SEGMENTS = ("actor_direct", "actor_deep", "critic_direct", "critic_deep")


def test_private_learning_beats_aloha_by_far(trained_run):
    summary = trained_run.summary
    assert summary["privacy"]["epsilon"] == 4
    assert summary["baselines"]["aloha"] == pytest.approx(0.12, abs=0.005)
    assert 0.19 < summary["target"]["reward"] < summary["baselines"]["central"]


def test_the_summary(trained_run):
    summary = json.loads((trained_run.path / "summary.json").read_bytes())
    episodes = trained_run.settings.train.episodes
    assert summary["format"] == 1
    assert summary["agent_steps"] == 100 * episodes * 10 * 16 * 3
    assert 0 < summary["follower_updates"] <= 100 * 48
    assert isinstance(summary["train_seconds"], float)
    assert summary["target"]["episode_return"] == pytest.approx(10 * summary["target"]["reward"])
    assert summary["baselines"].keys() == {"aloha", "fixed_owner", "central"}
    assert 0 < summary["acr"]["kept"] < summary["acr"]["raw"]
    assert all(summary["bytes"][link] > 0 for link in ("uplink", "downlink", "peer"))
    privacy = {"epsilon": 4.0, "delta": 1e-5, "unit": "episode", "followers_per_site": 16}
    assert summary["privacy"] == privacy | {"noise_multiplier": pytest.approx(8.649, abs=5e-4)}


def test_the_metrics_follow_the_run_and_end_at_the_summary(trained_run):
    rows, summary = metrics_of(trained_run), trained_run.summary
    assert [int(row["round"]) for row in rows] == list(range(1, 101))
    assert float(rows[-1]["target_reward"]) == pytest.approx(summary["target"]["reward"], abs=1e-6)
    assert float(rows[-1]["source_reward"]) > float(rows[0]["source_reward"]) + 0.04
    assert float(rows[-1]["reward.site_0"]) < float(rows[-1]["reward.site_2"])
    for link, total in summary["bytes"].items():
        sent = [int(row[f"{link}_bytes"]) for row in rows]
        assert sent == sorted(set(sent))
        assert sent[-1] == total


def test_the_report_draws_the_curve_against_the_baselines_and_needs_no_network(trained_run):
    page = (trained_run.path / "report.html").read_text(encoding="utf-8")
    figure = page[page.index("<svg") : page.index("</svg>")]
    assert all(label in figure for label in ("gsac", "aloha", "fixed_owner", "central"))
    assert max(path.count("L ") for path in re.findall(r'<path d="([^"]*)"', figure)) >= 20
    assert f"{trained_run.summary['target']['reward']:.4f}" in page
    assert not re.search(r'(src|href)="(https?:)?//', page)


def test_site_names_are_shown_as_text(tmp_path):
    source, target = '<b>east</b>, "1"', "<script>[/bold]é"
    sites = [
        *("--set", f"sites.sources=[{{name = '{source}', arrival = 0.2}}, 0.8]"),
        *("--set", f"sites.target={{name = '{target}', arrival = 0.6}}"),
    ]
    result = command("simulate", "wireless", *as_options(quick()), *sites, "--out", tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert target in result.stdout
    assert "<script>" not in page
    assert "<b>" not in page
    assert all(name in html.unescape(page) for name in (source, target))
    assert f"reward.{source}" in metrics_of(tmp_path)[0]


def test_the_command_does_what_the_function_does(tmp_path, quick_run):
    result = command("simulate", "wireless", *as_options(quick()), "--out", tmp_path, "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["target"] == quick_run.summary["target"]
    assert_same_result(tmp_path, quick_run)
    assert load_settings(tmp_path / "settings.toml").model_dump() == quick_run.settings.model_dump()


@pytest.mark.parametrize(("epsilon", "sentence"), [(4, "any one episode .* ε = 4,"), ("off", "Privacy is off")])
def test_the_closing_table(tmp_path, monkeypatch, epsilon, sentence):
    monkeypatch.chdir(tmp_path)
    result = command("simulate", "wireless", *as_options(quick({"privacy.epsilon": epsilon})))
    (path,) = tmp_path.glob("runs/*/summary.json")
    summary = json.loads(path.read_bytes())
    assert re.search(sentence, result.stdout)
    assert "between heads" in result.stdout
    for name, reward in {"gsac": summary["target"]["reward"], **summary["baselines"]}.items():
        assert re.search(rf"{name}.*{reward:.4f}", result.stdout)


def test_one_seed_gives_one_result_on_any_number_of_threads(tmp_path):
    # Large enough for every batch to be split between threads.
    sizes = {"scenario.grid": 3, "train.episodes": 700, "discovery.episodes": 900}

    def run(seed, threads):
        overrides = quick({**sizes, "simulation.threads": threads})
        return hfmarl.simulate("wireless", overrides, seed=seed, out=tmp_path / f"{seed}-{threads}")

    first = run(7, 1)
    torch.rand(3)
    assert_same_result(run(7, 3), first)
    assert not torch.equal(weights_of(run(8, 1)), weights_of(first))


@pytest.mark.parametrize(
    "changes",
    [
        {"scenario.grid": 1},
        {"sites.sources": [0.5]},
        {"sites.sources": [0, 1], "sites.target": 0},
        {"model.kappa": 2},
        {"model.kappa": 3, "scenario.grid": 1, "train.own_reward": 0.5},
        {"scenario.success": [0] * 4},
        {"scenario.success": [0] * 4, "privacy.epsilon": "off", "discovery.episodes": 2048},
        {"scenario.deadline": 1, "scenario.episode_length": 1, "train.episodes": 1, "train.rounds": 1},
        {"train.passes": 2},
        {"federation.interval": 2},
        {"federation.topology": "line", "sites.sources": [0.2, 0.4, 0.6, 0.8]},
        {"simulation.delay_seconds": 3},
        *({f"federation.segments.{name}": scope for name in SEGMENTS} for scope in ("shared", "role", "personal")),
    ],
    ids=lambda changes: ",".join(f"{key.split('.')[-1]}={value}" for key, value in changes.items()),
)
def test_odd_settings_give_a_whole_run_and_a_policy_that_acts(tmp_path, changes):
    run = hfmarl.simulate("wireless", quick(changes), out=tmp_path)
    summary, settings = run.summary, run.settings
    scenario, train = settings.scenario, settings.train
    users, episodes = (scenario.grid + 1) ** 2, train.rounds * settings.federation.interval * train.episodes
    assert summary["agent_steps"] == episodes * scenario.episode_length * users * len(settings.sources)
    assert summary["privacy"]["noise_multiplier"] == pytest.approx(
        0 if settings.privacy.epsilon == "off" else 8.649 * math.sqrt(users * train.passes / 16), rel=1e-3
    )
    assert 0 <= summary["target"]["reward"] <= (0 if scenario.success else scenario.grid**2 / users)
    assert (summary["bytes"]["peer"] > 0) == (len(settings.sources) > 1)
    assert len(metrics_of(run)) == train.rounds
    assert weights_of(run).isfinite().all()
    observations, _ = hfmarl.make_env("wireless", grid=scenario.grid, deadline=scenario.deadline).reset(seed=0)
    assert hfmarl.load_policy(run).act("user_0", observations["user_0"]) in (0, 4)
