"""Mistakes, through the command. An exception that would be a traceback fails the test."""

import shutil
import subprocess
import sys

import pytest
from helpers import as_options, command, files_in, quick


@pytest.mark.parametrize("name", ["simulate", "check", "init"])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("privacy.epsilom=2", "Unknown key privacy.epsilom. Did you mean privacy.epsilon?"),
        ("trian.rounds=2", "Did you mean train.rounds?"),
        ("epsilon=2", "Did you mean privacy.epsilon?"),
        ("privacy=2", "privacy is a section"),
        ("privacy.epsilon", "key=value"),
        *((f"privacy.epsilon={value}", "privacy.epsilon") for value in ("0", "-1", "nan", "inf", "true", "none")),
        ("privacy.delta=1", "privacy.delta"),
        ("train.rounds=0", "train.rounds"),
        ("train.rounds=2.5", "train.rounds"),
        ("train.actor_step=inf", "train.actor_step"),
        ("model.hidden=[16", "brackets"),
        ("model.hidden=[16, 0]", "model.hidden[1]"),
        ("scenario.success=[0.5]", "9 access points"),
        ("sites.sources=[]", "sites.sources"),
        ("sites.sources=[0.2, 1.5]", "sites.sources[1]"),
        ("sites.target={arival = 0.5}", "Did you mean arrival"),
        ("sites.target={name = 'site_0', arrival = 0.5}", "two sites"),
        ("federation.topology=star", "ring"),
        ("seed=-1", "seed"),
    ],
)
def test_a_wrong_setting_is_named_before_anything_is_written(tmp_path, name, override, message):
    result = command(name, "wireless", "--set", override, "--out", tmp_path / "run")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no settings file"),
        (b"seed = 1\n[train\n", "line 2"),
        (b"[train]\nround = 3\n", "Did you mean train.rounds?"),
        ("seed = 1".encode("utf-16"), "UTF-8"),
        (b"\n", "holds no settings"),
        (b"seed = " + b"[" * 5000, "settings.toml"),
    ],
    ids=["missing", "syntax", "unknown key", "encoding", "empty", "nesting"],
)
def test_a_wrong_file_is_named(tmp_path, content, message):
    path = tmp_path / "settings.toml"
    if content:
        path.write_bytes(content)
    result = command("simulate", path, "--out", tmp_path / "run")
    assert result.exit_code == 2
    assert str(path) in result.stderr
    assert message in result.stderr


def test_a_real_process_prints_no_traceback(tmp_path):
    words = [sys.executable, "-m", "hfmarl", "simulate", "wirless"]
    result = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == "Error: Unknown scenario 'wirless'. Did you mean wireless?\n"


@pytest.mark.parametrize("name", ["simulate", "check"])
@pytest.mark.parametrize(
    ("out", "message"), [("run", "already holds a run"), ("notes", "is not empty"), ("notes/a.txt", "is a file")]
)
def test_an_occupied_out_is_left_alone(tmp_path, quick_run, name, out, message):
    shutil.copytree(quick_run, tmp_path / "run")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("mine")
    before = files_in(tmp_path)
    result = command(name, "wireless", *as_options(quick()), "--out", tmp_path / out)
    assert result.exit_code == 2
    assert message in result.stderr
    assert files_in(tmp_path) == before


def test_an_out_that_cannot_be_made(tmp_path):
    (tmp_path / "file").write_text("mine")
    result = command("simulate", "wireless", *as_options(quick()), "--out", tmp_path / "file/run")
    assert result.exit_code == 2
    assert "Cannot write" in result.stderr


@pytest.mark.parametrize("name", ["simulate", "check"])
@pytest.mark.parametrize("sizes", [{"scenario.grid": 1000}, {"scenario.grid": 30, "model.hidden": [4096] * 8}])
def test_a_run_too_big_for_memory_is_refused_before_it_starts(tmp_path, name, sizes):
    result = command(name, "wireless", *as_options(sizes), "--out", tmp_path / "run")
    assert result.exit_code == 2
    assert "GB of memory" in result.stderr
    assert "scenario.grid" in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("changes", [{"train.actor_step": 1e6}, {"train.critic_step": 1e300, "privacy.epsilon": "off"}])
def test_a_diverged_run_fails_and_fails_again_when_resumed(tmp_path, changes):
    for words in (["simulate", "wireless", *as_options(quick(changes)), "--out"], ["resume"]):
        result = command(*words, tmp_path, "--json")
        assert (result.exit_code, result.stdout) == (1, "")
        assert "diverged" in result.stderr
        assert not {"summary.json", "policy.safetensors", "report.html"} & files_in(tmp_path).keys()


def test_huge_weights_that_end_no_better_than_chance_count_as_diverged(tmp_path):
    changes = {"train.actor_step": 300, "scenario.success": [0, 0, 0, 0]}
    result = command("simulate", "wireless", *as_options(quick(changes)), "--out", tmp_path)
    assert (result.exit_code, "diverged" in result.stderr) == (1, True)


def test_a_run_in_which_no_upload_arrives_is_no_success(tmp_path):
    result = command("simulate", "wireless", *as_options(quick({"simulation.delay_seconds": 1e6})), "--out", tmp_path)
    assert (result.exit_code, "federation.deadline" in result.stderr) == (2, True)
    assert not (tmp_path / "summary.json").exists()
