"""A plant driver to copy. This one hosts a whole site, and its "hardware" is a software radio.

    hfmarl deploy init wireless --out site --set deploy.plant=plant_driver:RadioDriver --set deploy.devices_per_site=1
    hfmarl follower site/device-0-0      # from the folder that holds this file

Replace `SoftwareRadio` with your own sensors and actuators. hfmarl checks every action against its
bounds, and calls `safe_actions` when it has no policy, a neighbour's data is stale or the step's
deadline has passed. An exception here costs that episode, and never leaves the device.
"""

import time

import numpy as np
from numpy.typing import NDArray

import hfmarl
from hfmarl.deployment.bundle import DeviceBundle

IDLE = 0


class SoftwareRadio:
    def __init__(self, bundle: DeviceBundle) -> None:
        scenario = bundle.settings.scenario
        self._site = hfmarl.make_env("wireless", **scenario.model_dump(exclude={"name"}), arrival=0.5)
        self._step_seconds = scenario.step_seconds

    def restart(self) -> None:
        self._observations, _ = self._site.reset()

    def read(self, user: str) -> NDArray[np.float32]:
        """queue_1, queue_2, channel and position."""
        return self._observations[user]["observation"][0]

    def transmit(self, choices: dict[str, int]) -> dict[str, float]:
        time.sleep(self._step_seconds)
        self._observations, delivered, *_ = self._site.step(choices)
        return delivered


class RadioDriver(hfmarl.Driver):
    """Arrays are [episode, agent, ...] with one episode, and `self.agents` names the agent axis."""

    def __init__(self, bundle: DeviceBundle) -> None:
        super().__init__(bundle)
        if len(self.agents) < bundle.settings.scenario.agent_count:
            raise hfmarl.UserError("The software radio needs a whole site. Set deploy.devices_per_site=1.")
        self._radio = SoftwareRadio(bundle)

    def reset(self) -> None:
        self._radio.restart()

    def sense(self) -> NDArray[np.float32]:
        return np.array([[self._radio.read(agent) for agent in self.agents]])

    def actuate(self, actions: NDArray[np.int64]) -> NDArray[np.float64]:
        delivered = self._radio.transmit(dict(zip(self.agents, actions[0].tolist(), strict=True)))
        return np.array([[delivered[agent] for agent in self.agents]])

    def safe_actions(self, states: NDArray[np.float32]) -> NDArray[np.int64]:
        return np.full(states.shape[:2], IDLE)
