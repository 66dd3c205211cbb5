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
    assert (result["kept"], result["dropped"]) == (["queue_1", "queue_2"], ["channel", "position"])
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
