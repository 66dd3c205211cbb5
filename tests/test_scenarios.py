"""What every scenario gets: settings chosen by name, defaults of its own, and distractors."""

import tomllib

import pytest
import torch
from helpers import command, seeded

from hfmarl import UserError
from hfmarl.runs.settings_file import load_settings
from hfmarl.worlds.registry import build_scenario
from hfmarl.worlds.rollout import as_actor, play, random_actor
from hfmarl.worlds.settings import SCENARIO_NAMES


@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_init_prints_a_scenarios_own_defaults(tmp_path, name):
    (tmp_path / "short.toml").write_text(f"[scenario]\nname = '{name}'")
    assert tomllib.loads(command("init", name).stdout) == load_settings(tmp_path / "short.toml").model_dump()


def test_a_users_values_lie_on_top_of_the_scenarios_defaults():
    usual, mine = load_settings("voltage"), load_settings("voltage", ["train.rounds=7", "sites.target.impedance=1"])
    assert mine.train.rounds == 7
    assert mine.train.actor_step == usual.train.actor_step != load_settings("wireless").train.actor_step
    assert mine.target.factors == usual.target.factors | {"impedance": 1}
    assert load_settings("voltage") == usual


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("scenario.name=voltge", r"scenario\.name = 'voltge'.* Did you mean voltage\?$"),
        ("scenario.name=[1]", r"scenario\.name = \[1\]"),
        ("scenario.ratng=1", r"Unknown key scenario\.ratng\. Did you mean scenario\.rating\?"),
        ("scenario.grid=3", r"Unknown key scenario\.grid\."),
        ("scenario.inverters=[3, 34]", r"scenario\.inverters\[1\] = 34"),
        ("scenario.inverters=[3, 3]", r"scenario\.inverters = .* each bus once"),
        ("sites.target=1.5", r"sites\.target should be a table of factors, such as \{impedance = "),
        ("sites.sources=[{impedance = 1}]", r"sites\.sources\[0\]: solar should be a number"),
        ("sites.target.impedence=1", "Did you mean impedance"),
    ],
)
def test_a_mistake_is_named_by_its_key(override, message):
    with pytest.raises(UserError, match=message):
        load_settings("voltage", [override])


@pytest.mark.parametrize("name", SCENARIO_NAMES)
def test_distractors_are_noise_and_drift_that_nothing_depends_on(name):
    settings = load_settings(name, ["scenario.distractors=3"])
    scenario = build_scenario(settings.scenario)
    layout, world = scenario.layout, scenario.world([settings.target])
    assert settings.scenario.sizes == (len(layout.variables), layout.actions.size, layout.context.shape[1])
    record = play(world, random_actor(layout), 400, 8, seeded())
    added = record.states[:, -3:]
    assert added.abs().max() <= 1
    series = [*added[:, :, :-1].unbind(1), *added[:, :, 1:].unbind(1), record.rewards]
    correlation = torch.stack(series).flatten(1).corrcoef()
    assert correlation.diagonal(3)[:3].tolist() == pytest.approx([0, 0.9, 0], abs=0.03)
    assert correlation[-1, :-1].abs().max() < 0.05
    for first, *_ in scenario.baselines().values():
        assert play(world, as_actor(first), 2, 2, seeded()).rewards.isfinite().all()
