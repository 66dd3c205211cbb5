"""Builds a scenario from its settings."""

from hfmarl.worlds.contract import Scenario
from hfmarl.worlds.settings import WirelessSettings
from hfmarl.worlds.wireless import Wireless


def build_scenario(settings: WirelessSettings) -> Scenario:
    return Wireless(settings)
