import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import command
from hypothesis import given
from hypothesis import strategies as st

from hfmarl import UserError
from hfmarl.runs.settings import Settings
from hfmarl.runs.settings_file import load_settings, to_toml
from hfmarl.section import dotted_keys

SCENARIO_FILES = sorted(Path(__file__).parents[1].glob("scenarios/*.toml"))


def test_init_prints_a_commented_file_that_loads_to_the_same_settings(tmp_path):
    changes = ["privacy.epsilon=off", "sites.target={name = 'Zürich \"2\"', arrival = 0.4}"]
    text = command("init", "wireless", "--set", changes[0], "--set", changes[1], "--seed", 5).stdout
    path = tmp_path / "mine.toml"
    path.write_text(text, encoding="utf-8")
    assert load_settings(path).model_dump() == load_settings("wireless", changes, 5).model_dump()
    assert command("init", path).stdout == text
    assert "# One seed gives one result.\nseed = 5" in text


def test_init_never_overwrites(tmp_path):
    assert command("init", "wireless", "--seed", 1, "--out", tmp_path).exit_code == 0
    assert command("init", "wireless", "--seed", 2, "--out", tmp_path).exit_code == 2
    assert load_settings(tmp_path / "settings.toml").seed == 1


def test_overrides_beat_the_file_and_leave_the_rest(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text("\ufeffseed = 1\n[train]\nrounds = 7\nepisodes = 9\n", encoding="utf-8")
    settings = load_settings(path, ["train.rounds=8", "federation.topology = line", "seed=2"], seed=3)
    assert (settings.seed, settings.train.rounds, settings.train.episodes) == (3, 8, 9)
    assert settings.federation.topology == "line"
    settings = load_settings(path, {"train": {"rounds": np.int64(5)}, "model.hidden": (4, 4)})
    assert (settings.train.rounds, settings.train.episodes, settings.model.hidden) == (5, 9, [4, 4])


@given(
    name=st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=20),
    arrival=st.floats(0, 1),
    epsilon=st.floats(0.001, 1000) | st.just("off"),
    seed=st.integers(0, 2**63 - 1),
)
def test_written_settings_read_back_exactly(name, arrival, epsilon, seed):
    target = {"name": f"~{name}", "arrival": arrival}
    settings = load_settings("wireless", {"sites.target": target, "privacy.epsilon": epsilon}, seed)
    assert tomllib.loads(to_toml(settings)) == settings.model_dump()


@pytest.mark.parametrize("key", list(dotted_keys(Settings)))
def test_any_value_for_a_key_is_taken_or_refused_by_name(key):
    for value in (
        "",
        "-1",
        "0",
        "1e400",
        "nan",
        "true",
        "word",
        "[]",
        "[[1]]",
        "{}",
        "{a = 1}",
        "1979-05-27",
        "9" * 400,
    ):
        try:
            settings = load_settings("wireless", [f"{key}={value}"])
        except UserError as error:
            assert key.split(".")[-1] in str(error)
        else:
            assert tomllib.loads(to_toml(settings)) == settings.model_dump()


@given(st.text("privacy.eslon=[]{}'\" 01\n", max_size=25) | st.text(max_size=25))
def test_any_override_text_gives_settings_or_a_message(text):
    try:
        assert isinstance(load_settings("wireless", [text]), Settings)
    except UserError as error:
        assert str(error).endswith((".", "?"))


def test_check_states_the_plan_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "any one episode" in command("check", "wireless").stdout
    plan = json.loads(command("check", "wireless", "--set", "train.passes=4", "--json").stdout)
    assert plan["privacy"]["noise_multiplier"] == pytest.approx(2 * 8.649, abs=1e-3)
    assert plan["sources"] == ["site_0", "site_1", "site_2"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", SCENARIO_FILES, ids=lambda path: path.name)
def test_every_scenario_file_passes_check(path):
    result = command("check", path)
    assert result.exit_code == 0, result.stderr
    assert "Valid" in result.stdout


def test_the_package_settings_accounting_and_init_load_no_torch():
    script = (
        "import sys, hfmarl, hfmarl.privacy.accounting, hfmarl.cli.main as cli;"
        "cli.app(['init', 'wireless'], standalone_mode=False);"
        "print('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "False"
