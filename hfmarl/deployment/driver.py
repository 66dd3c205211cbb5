"""The plant interface: what a user implements for real sensors and actuators."""

import importlib
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hfmarl.deployment.bundle import DeviceBundle
from hfmarl.deployment.calls import Client, LinkError
from hfmarl.deployment.codec import Arrays, decode, encode
from hfmarl.deployment.hub import ACTING, HubAnswer, HubRequest, hub_limit, lobby_seconds
from hfmarl.errors import RefusedMessageError, UserError


class Driver(ABC):
    """One device's plant. A real one plays one episode at a time, so its episode axis has length 1.

    Implement `sense`, `actuate` and `safe_actions`. `begin` and `exchange` go through the site's hub;
    override both to use a link of your own, which must be authenticated and encrypted.
    """

    def __init__(self, bundle: DeviceBundle) -> None:
        self.bundle = bundle
        self.agents = [bundle.scenario.layout.agents[agent] for agent in bundle.agents]
        """The names of this device's agents, in the order of the agent axis."""
        self.problem: str | None = None
        self._hub: Client | None = None
        if bundle.hub and bundle.hub_name:
            self._hub = Client(bundle.hub_name, bundle.hub, bundle.credentials, hub_limit(bundle))
        self._block: range | None = None
        self._received: Arrays = {}

    @abstractmethod
    def sense(self) -> ArrayLike:
        """[episode, agent, variable] each agent's own state, now."""

    @abstractmethod
    def actuate(self, actions: NDArray[np.int64]) -> ArrayLike:
        """Apply actions [episode, agent], wait out the step, and return the rewards [episode, agent]."""

    @abstractmethod
    def safe_actions(self, states: NDArray[np.float32]) -> ArrayLike:
        """[episode, agent] what to do without a policy or without fresh data. States may hold NaN."""

    def reset(self) -> None:  # noqa: B027
        """Called before each episode."""

    def begin(self, next_slot: int, wanted: range | None) -> range | None:
        """Wait for the site's next episode, and return its slots, from `next_slot` on.

        None means an episode outside the site's schedule: it is played, but never learnt from.
        `wanted` is a hint that only a simulated plant can follow.
        """
        if self._hub is None:
            return range(next_slot, next_slot + 1)
        request = HubRequest(
            action="begin",
            slot=next_slot,
            wanted=(wanted.start, wanted.stop) if wanted else None,
            privacy=repr(self.bundle.settings.guarantee),
        )
        answer = self._call(request, None, 2 * lobby_seconds(self.bundle))
        self._block = range(*answer.slots) if answer and answer.slots else None
        return self._block

    def exchange(
        self, values: NDArray[np.float32], *, position: tuple[int, int], tag: str, hops: int
    ) -> tuple[ArrayLike, ArrayLike]:
        """Send values [agent, ...] to the devices within `hops`, and return what theirs sent within the deadline.

        Match on the slot, `position` and `tag`. Returns the senders' agent numbers, and their values.
        """
        if self._block is not None:
            request = HubRequest(action="exchange", slot=self._block.start, position=position, tag=tag, hops=hops)
            if self._call(request, values, self.bundle.settings.deploy.step_deadline):
                return self._received["agents"], self._received["values"]
        return [], values[:0]

    def close(self) -> None:
        if self._hub is not None:
            self._hub.close()

    def _call(self, request: HubRequest, values: Any, timeout: float) -> HubAnswer | None:
        """None if the hub is out of reach or has gone on without this device, for the rest of the block."""
        assert self._hub is not None
        payload = encode(self.bundle.federation, request, None if values is None else {"values": values})
        try:
            answer, self._received = decode(self.bundle.federation, self._hub.call(payload, timeout), HubAnswer)
            self.problem = None
        except (LinkError, RefusedMessageError) as error:
            answer, self.problem = HubAnswer(late=True), str(error)
        if answer.late:
            self._block = None
            return None
        return answer


class TrialDriver(Driver):
    """A simulated site at the hub, played a block of episodes at a time."""

    def begin(self, next_slot: int, wanted: range | None) -> range:
        slots = super().begin(next_slot, wanted)
        if slots is None:
            raise ConnectionError("The trial site is out of reach.")
        self._states, self._step = self._received["states"], 0
        return slots

    def sense(self) -> ArrayLike:
        return self._states

    def actuate(self, actions: NDArray[np.int64]) -> ArrayLike:
        if self._block is not None:
            request = HubRequest(action="act", slot=self._block.start, position=(self._step, ACTING))
            if self._call(request, actions, 2 * self.bundle.settings.deploy.step_deadline):
                self._states, self._step = self._received["states"], self._step + 1
                return self._received["rewards"]
        self._states = np.full_like(self._states, np.nan)
        return np.full(actions.shape, np.nan)

    def safe_actions(self, states: NDArray[np.float32]) -> ArrayLike:
        return np.zeros(states.shape[:2], np.int64)


def driver_class(name: str) -> type[Driver]:
    """The driver that `deploy.plant` names. The current folder is importable."""
    if name == "trial":
        return TrialDriver
    module, _, attribute = name.partition(":")
    if "" not in sys.path:
        sys.path.append("")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"deploy.plant = {name!r} cannot be loaded: {error}. Start in the folder that holds it."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Driver)) or found.__abstractmethods__:
        raise UserError(f"{name} should subclass hfmarl.Driver, and implement sense, actuate and safe_actions.")
    return found
