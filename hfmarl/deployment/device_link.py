"""A device's link to its followers' neighbours: those that it hosts itself, and those behind its driver."""

import logging

import numpy as np
import torch
from torch import Tensor

from hfmarl.deployment.bundle import DeviceBundle
from hfmarl.deployment.driver import Driver
from hfmarl.worlds.link import hop_tables

log = logging.getLogger("hfmarl")
STEP = "step"


class DeviceLink:
    def __init__(self, bundle: DeviceBundle, driver: Driver) -> None:
        self._driver, self._own = driver, torch.tensor(bundle.agents)
        layout = bundle.scenario.layout
        self._agents = len(layout.agents)
        self._tables = [table[self._own] for table in hop_tables(layout.neighbours, bundle.settings.model.hops)]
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
