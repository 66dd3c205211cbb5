"""`hfmarl discover` against systems whose masks are known."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from helpers import command

import hfmarl
from hfmarl.causal.logged.causes import own_cause, standardised
from hfmarl.causal.logged.regression import Fit, Needs
from hfmarl.causal.logged.sample import BLOCKS, Sample

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import worked_systems
from random_systems import FAMILIES, System, edges, f1
from worked_systems import WORKED, write_worked


@pytest.mark.parametrize("name", ["logic", "shifts", "shadows"])
def test_a_worked_system_gives_exactly_its_masks(name, tmp_path):
    found = hfmarl.discover(*write_worked(name, tmp_path, 8000, seed=0))["parents"]
    assert edges(found) == edges(WORKED[name].parents)


@pytest.mark.parametrize("family", ["mixed", "agents-differ"])
def test_a_random_system_gives_its_masks(family, tmp_path):
    system = System(FAMILIES[family], seed=0)
    assert f1(hfmarl.discover(*system.write(tmp_path, 8000))["parents"], system.parents) >= 0.9


def test_weather_that_many_agents_share_for_few_steps_makes_no_false_edge(tmp_path, monkeypatch):
    monkeypatch.setattr(worked_systems, "random_graph", lambda *_: nx.barabasi_albert_graph(400, 2, seed=1))
    result = hfmarl.discover(*write_worked("queues", tmp_path, 8000, seed=3, steps=7))
    assert edges(result["parents"]) <= edges(WORKED["queues"].parents)
    assert result["kept"] == ["queue", "sick"]


def test_wireless_keeps_its_queue_and_finds_the_arrivals(tmp_path):
    # With this seed queue_1 seems to shift, through its weak causes among the neighbours' queues.
    result = hfmarl.discover(*hfmarl.write_example_log("wireless", tmp_path, seed=101))
    assert (result["kept"], result["untested"]) == (["queue_1", "queue_2", "position"], ["position"])
    assert result["dropped"] == ["channel"]
    assert result["factors"] == ["queue_2"]
    assert "neighbour.action" in result["parents"]["reward"]
    assert result["parents"]["channel"] == []


@pytest.fixture
def chain(tmp_path):
    """far at a neighbour → near → reward, and a spare variable. Two sites, and no shift."""
    random, shape, frames = np.random.default_rng(0), (2, 8, 6), []
    site, episode, agent = np.indices(shape).reshape(3, -1)
    near = random.normal(size=shape)
    for step in range(25):
        far, spare, action = random.normal(size=shape), random.normal(size=shape), random.integers(2, size=shape)
        cells = {"action": action, "reward": action - near**2, "near": near, "far": far, "spare": spare}
        cells = {name: values.ravel().round(4) for name, values in cells.items()}
        frames.append(pd.DataFrame({"site": site, "episode": episode, "step": step, "agent": agent, **cells}))
        near = np.roll(far, 1, -1) + np.roll(far, -1, -1) + random.normal(size=shape)
    nx.to_pandas_edgelist(nx.cycle_graph(6)).to_csv(tmp_path / "edges.csv", index=False)

    def files(change=lambda log: log, **options):
        change(pd.concat(frames, ignore_index=True)).to_csv(tmp_path / "log.csv", index=False, **options)
        return tmp_path / "log.csv", tmp_path / "edges.csv"

    return files


CHAIN = {"near": ["neighbour.far"], "far": [], "spare": [], "reward": ["near", "action"]}


def test_the_command_prints_masks_and_acrs(chain):
    log, graph = chain()
    result = json.loads(command("discover", log, "--graph", graph, "--kappa", "2", "--json").stdout)
    assert (result["parents"], result["kept"], result["factors"]) == (CHAIN, ["near", "far"], [])
    assert result["value_acr"][1] == ["near", "far"]
    assert "no noise" in result["privacy"]


def test_kappa_limits_the_steps_to_the_reward(chain):
    result = hfmarl.discover(*chain(), kappa=0)
    assert (result["kept"], result["kept_within_kappa"]) == (["near", "far"], ["near"])
    # The action drives the reward, so the critic also needs all that the actor reads.
    assert result["value_acr"] == [["near", "far"]]


def test_a_spreadsheet_with_text_gives_the_clean_result(chain):
    def saved(log):
        log = log.assign(action=log.action.map({0: "hold", 1: "go"}), site=log.site.map({0: "Süd", 1: "Nord"}))
        return log.sample(frac=0.97, random_state=0).rename(columns=str.upper)

    assert hfmarl.discover(*chain(saved, sep=";", decimal=","))["parents"] == CHAIN


def test_a_text_state_is_a_cause_and_an_effect(chain):
    def banded(log):
        return log.assign(far=np.select([log.far < -0.5, log.far > 0.5], ["low", "high"], "mid"), spare="x")

    assert hfmarl.discover(*chain(banded))["parents"] == CHAIN


def test_a_loggers_code_for_no_reading_is_a_gap(chain):
    result = hfmarl.discover(*chain(lambda log: log.assign(near=log.near.mask(log.index % 97 == 0, -9999))))
    assert result["parents"] == CHAIN
    assert result["notes"][0].startswith("near is -9999 on lines 2, 99")


def test_a_real_spike_is_a_cause_and_hides_no_other(chain):
    def spiked(log):
        spike = np.random.default_rng(1).random(len(log)) < 0.02
        return log.assign(spare=log.spare.mask(spike, 5000), reward=log.reward - 20 * spike)

    assert hfmarl.discover(*chain(spiked))["parents"] == CHAIN | {"reward": ["near", "spare", "action"]}


def test_what_all_agents_share_is_their_own(chain):
    def clocked(log):
        hour = (log.step + 5 * log.episode) % 24
        return log.assign(hour=hour, near=log.near + 2 * np.sin((hour - 1) * np.pi / 12), step=log.step * 60)

    parents = hfmarl.discover(*chain(clocked))["parents"]
    assert (parents["near"], parents["hour"]) == (["hour", "neighbour.far"], ["hour"])
    assert "neighbour.hour" not in parents["reward"]


def test_a_fixed_trait_is_kept_unless_all_agents_share_it(chain):
    result = hfmarl.discover(*chain(lambda log: log.assign(setpoint=log.agent, reward=log.reward + log.agent, cap=3)))
    assert (result["kept"], result["dropped"]) == (["near", "far", "setpoint"], ["spare", "cap"])
    assert (result["untested"], result["parents"]["reward"]) == (["setpoint"], CHAIN["reward"])
    assert "setpoint" in result["value_acr"][0]


def test_a_fit_explains_nothing_of_a_coin_that_no_cause_drives():
    random, count = np.random.default_rng(0), 5000
    switch = own_cause("switch", random.integers(2, size=count).astype(float), labelled=False)
    rows, zeros = np.arange(count), np.zeros(count, int)
    sample = Sample([switch], None, zeros, rows // 500, zeros, rows % BLOCKS, rows)
    coin = standardised(1.0 * (random.random((1, count)) < 0.1))[0]
    assert Fit(sample, coin, [switch], Needs()).residual.var() > 0.97


def test_a_policy_that_never_explores_is_pointed_out(chain):
    notes = hfmarl.discover(*chain(lambda log: log.assign(action=1 * (log.spare > 0))))["notes"]
    assert any("Log some random actions" in note for note in notes)


def test_names_stay_text_in_the_drawing_and_the_terminal(chain, tmp_path):
    name = '<script>"&[bold]'
    log, graph = chain(lambda log: log.rename(columns={"near": name}))
    printed = command("discover", log, "--graph", graph, "--out", tmp_path / "found").stdout
    assert name in printed
    assert "adds no noise" in printed
    drawing = ElementTree.parse(tmp_path / "found" / "masks.svg")
    arrows = {path[0].text for path in drawing.findall(".//{*}path") if len(path)}
    assert arrows == {f"neighbour.far → {name}", f"{name} → reward", "action → reward"}
    assert "<script" not in (tmp_path / "found" / "discovery.html").read_text(encoding="utf-8")


def test_too_little_data_names_the_shortfall(chain):
    log, graph = chain(lambda log: log[log.step < 4])
    result = command("discover", log, "--graph", graph)
    assert result.exit_code == 2
    assert "384 rows give 288 transitions, and at least 500 are needed (212 more)" in result.stderr


def test_the_commands_load_no_table_or_tree_library():
    check = "import sys, hfmarl.cli.main; sys.exit(bool({'pandas', 'sklearn'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
