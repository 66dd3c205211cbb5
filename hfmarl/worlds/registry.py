"""Builds a scenario from its settings."""

from collections.abc import Callable
from typing import Any

from hfmarl.worlds.contract import Scenario
from hfmarl.worlds.distractors import WithDistractors
from hfmarl.worlds.settings import ScenarioSettings
from hfmarl.worlds.traffic import Traffic
from hfmarl.worlds.voltage import Voltage
from hfmarl.worlds.wireless import Wireless

BUILDERS: dict[str, Callable[[Any], Scenario]] = {
    "wireless": Wireless,
    "traffic": Traffic,
    "voltage": Voltage,
}


def build_scenario(settings: ScenarioSettings) -> Scenario:
    scenario = BUILDERS[settings.name](settings)
    return WithDistractors(scenario, settings.distractors) if settings.distractors else scenario
