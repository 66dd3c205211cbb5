import configparser
import json
import shlex
from pathlib import Path

import pytest
import typer.main

from hfmarl.cli.main import app

ROOT = Path(__file__).parents[1]


def parse(words):
    """The command's own parser, without running it."""
    program, name, *arguments = words
    assert Path(program).name == "hfmarl"
    return name, typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize(("folder", "name"), [("clients", "follower"), ("clients", "site"), ("aggregators", "head")])
def test_a_unit_starts_its_command_on_a_bundle_that_it_may_write(folder, name):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string((ROOT / folder / f"hfmarl-{name}@.service").read_text())
    command, arguments = parse(shlex.split(unit["Service"]["ExecStart"]))
    assert command == name
    assert str(arguments["bundle"]) == unit["Service"]["ReadWritePaths"]


@pytest.mark.parametrize(("folder", "name"), [("clients", "follower"), ("aggregators", "head")])
def test_a_container_recipe_copies_files_that_exist_and_starts_its_command(folder, name):
    lines = (ROOT / folder / "Containerfile").read_text().splitlines()
    copied = [source for line in lines if line.startswith("COPY ") for source in line.split()[1:-1]]
    assert "pyproject.toml" in copied
    assert all((ROOT / source).exists() for source in copied)
    assert parse(json.loads(lines[-1].removeprefix("ENTRYPOINT ")))[0] == name
