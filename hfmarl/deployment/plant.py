"""A device's control loop around its driver: bounds, the step deadline, and the fall-back to safe actions.

Whatever goes wrong in an episode turns that follower's record of it into NaN, which counts as zero in
every release. Nothing about it reaches the head.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from hfmarl.deployment.bundle import DeviceBundle
from hfmarl.deployment.driver import Driver
from hfmarl.deployment.hub import TRIAL_BLOCK
from hfmarl.worlds.link import hop_tables
from hfmarl.worlds.rollout import Actor, Record

log = logging.getLogger("hfmarl")
ResultT = TypeVar("ResultT")
RETRY_SECONDS = 0.5
STEP = "step"


class CutShortError(Exception):
    """The slots asked for were not played, for a reason that has nothing to do with any episode's content."""


class DeviceLink:
    def __init__(self, bundle: DeviceBundle, driver: Driver) -> None:
        self._driver, self._own = driver, torch.tensor(bundle.agents)
        layout = bundle.scenario.layout
        self._agents = len(layout.agents)
        self._tables = [table[self._own] for table in hop_tables(layout.neighbours, bundle.settings.model.kappa)]
        self._needs_others = [not torch.isin(table[table >= 0], self._own).all() for table in self._tables]
        self.at(0, "")

    def at(self, step: int, tag: str) -> None:
        """Name the exchanges that follow, so that only those for the same purpose meet."""
        self._step, self._count, self._tag = step, 0, tag
        self.stale = torch.zeros(len(self._own), 1, dtype=torch.bool)
        """[agent, episode] whose view at this step lacks a neighbour's state."""

    def gather(self, values: Tensor, hops: int) -> Tensor:
        """A follower that misses a neighbour gets NaN. A neighbour's own NaN reads zero, and spreads no further."""
        agents, received = self._exchange(values, hops) if self._needs_others[hops - 1] else (self._own[:0], values[:0])
        self._count += 1
        pool = torch.cat([values, received, values.new_zeros(1, *values.shape[1:])])
        # The last entry serves index -1, an empty slot.
        rows = torch.full((self._agents + 1,), -1)
        rows[torch.cat([self._own, agents, torch.tensor([-1])])] = torch.arange(len(pool))
        rows = rows[self._tables[hops - 1]]
        view, missing = pool[rows], (rows < 0).any(1)
        if self._tag == STEP:
            self.stale = missing[:, None] | ~view.isfinite().flatten(1, 2).all(1)
        view.nan_to_num_(0, 0, 0)[:, 0] = values
        view[missing] = torch.nan
        return view

    def _exchange(self, values: Tensor, hops: int) -> tuple[Tensor, Tensor]:
        try:
            answer = self._driver.exchange(values.numpy(), position=(self._step, self._count), tag=self._tag, hops=hops)
            agents, received = (
                torch.tensor(np.array(answer[0], np.int64)),
                torch.tensor(np.array(answer[1], np.float32)),
            )
            others = (agents >= 0) & (agents < self._agents) & ~torch.isin(agents, self._own)
            return agents[others], received.view(len(agents), *values.shape[1:])[others]
        except Exception as error:
            log.debug("exchange failed: %r", error)
            return self._own[:0], values[:0]


class DevicePlant:
    def __init__(self, bundle: DeviceBundle, driver: Driver, *, next_slot: int, stop: threading.Event) -> None:
        self._driver, self._stop, self._layout = driver, stop, bundle.scenario.layout
        self._deadline, self._mask = bundle.settings.deploy.step_deadline, self._layout.action_mask[bundle.agents]
        self._trial, self._step_seconds = bundle.settings.deploy.plant == "trial", bundle.settings.scenario.step_seconds
        self.link, self.next_slot = DeviceLink(bundle, driver), next_slot
        self.generator = torch.Generator()
        self.generator.seed()
        self.resting_actor: Actor | None = None
        """Acts outside the slots that were asked for. None is the safe controller."""
        self.purpose = ""
        self.interrupted: Callable[[], bool] = lambda: False
        self.episodes = self.fallbacks = 0
        self.episode_ended_at = time.monotonic()
        self.problem: str | None = None

    def play(self, slots: range, actor: Actor | None, study: Callable[[Record], ResultT]) -> Iterator[ResultT]:
        """Go on acting until `slots` have passed, and study those of them that this device was there for."""
        played = False
        while self.next_slot < slots.stop:
            if self._stop.is_set() or self.interrupted():
                raise CutShortError
            block, record = self._play_block(slots, actor)
            if record is not None and block is not None and block[0] in slots and block[-1] in slots:
                played = True
                self.link.at(self._layout.episode_length, self.purpose)
                yield study(record)
        if not played:
            raise CutShortError

    def rest(self) -> None:
        self._play_block(None, None)

    def _play_block(self, wanted: range | None, actor: Actor | None) -> tuple[range | None, Record | None]:
        try:
            block = self._begin(wanted)
            self.problem = self._driver.problem
        except Exception as error:
            block, self.problem = None, self._driver.problem or f"The plant driver's begin failed: {error!r}"
            # A trial has no plant without its hub. A real one still needs controlling.
            if self._trial:
                self._stop.wait(RETRY_SECONDS)
                return None, None
        episodes = len(block) if block else 1
        # A slot number that comes twice would put two episodes where the noise pays for one.
        block = block if block and block.start >= self.next_slot else None
        if block:
            self.next_slot = block.stop
        counted = block and wanted and block[0] in wanted and block[-1] in wanted
        return block, self._play_episodes(episodes, actor if counted else self.resting_actor)

    def _begin(self, wanted: range | None) -> range | None:
        block, longest = self._driver.begin(self.next_slot, wanted), TRIAL_BLOCK if self._trial else 1
        # An error spoils a whole block, so in a longer one a single episode could take others out of a release.
        if block is not None and not (isinstance(block, range) and 0 < block.stop - block.start <= longest):
            raise ValueError(f"it returned {block!r:.80}, and should return None or a range of at most {longest} slot")
        return block

    def _play_episodes(self, episodes: int, actor: Actor | None) -> Record:
        """Tensors are [agent, ..., episode] here, and [episode, agent, ...] at the driver."""
        agents, variables = len(self._mask), len(self._layout.variables)
        self._ask("reset", None)
        spoilt = torch.zeros(agents, episodes, dtype=torch.bool)
        states, actions, rewards = [], [], []
        for step in range(self._layout.episode_length):
            started = time.monotonic()
            states.append(self._ask("sense", (episodes, agents, variables)).permute(1, 2, 0))
            self.link.at(step, STEP)
            chosen = actor(states[-1], self.generator) if actor else torch.full((agents, episodes), -1)
            trusted = self._allowed(chosen) & states[-1].isfinite().all(1) & ~self.link.stale
            trusted &= time.monotonic() - started <= self._deadline
            if not trusted.all():
                chosen = torch.where(trusted, chosen, self._safe_actions(states[-1]))
                self.fallbacks += int((~trusted).sum()) if actor else 0
            spoilt |= ~trusted
            actions.append(chosen)
            rewards.append(self._ask("actuate", (episodes, agents), chosen.T.numpy().copy()).T)
            if not self._trial and not rewards[-1].isfinite().all():
                # A step that failed takes its usual time, or the pace of slots would tell the head of it.
                self._stop.wait(started + self._step_seconds - time.monotonic())
        states.append(self._ask("sense", (episodes, agents, variables)).permute(1, 2, 0))
        self.episodes, self.episode_ended_at = self.episodes + episodes, time.monotonic()
        earned = torch.stack(rewards, 1).masked_fill(spoilt[:, None], torch.nan)
        return Record(torch.stack(states, 2), torch.stack(actions, 1), earned)

    def _allowed(self, actions: Tensor) -> Tensor:
        within = actions.clamp(0, self._mask.shape[1] - 1)
        return self._mask.gather(1, within) & (within == actions)

    def _safe_actions(self, states: Tensor) -> Tensor:
        """The driver's choice where it is within bounds, and otherwise the first action that exists."""
        by_episode = states.permute(2, 0, 1)
        safe = self._ask("safe_actions", by_episode.shape[:2], by_episode.numpy().copy()).T.nan_to_num(-1).long()
        return torch.where(self._allowed(safe), safe, self._mask.byte().argmax(1, keepdim=True))

    def _ask(self, method: str, shape: tuple[int, ...] | None, *arguments: Any) -> Tensor:
        """Call the driver. An exception, or an answer of the wrong shape, gives NaN. With no shape, any will do."""
        try:
            returned = getattr(self._driver, method)(*arguments)
            answer = np.array(0 if shape is None else returned, np.float32)
            if shape is not None and answer.shape != shape:
                raise ValueError(f"it returned shape {answer.shape}, and should return {tuple(shape)}")
            return torch.from_numpy(answer)
        except Exception as error:
            self.problem = f"The plant driver's {method} failed: {error!r}"
            return torch.full(shape or (), torch.nan)
