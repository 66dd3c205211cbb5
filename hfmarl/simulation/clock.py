"""The virtual clock: each follower's pace and link delay, and the parcels on their way.

    | batch of episodes | deadline: uploads arrive | downloads arrive | next batch …

A follower learns from a batch only if its last upload arrived before that batch began. It acts in any case.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hfmarl.federation.messages import Parcel
from hfmarl.federation.schema import Segment
from hfmarl.runs.settings import Settings
from hfmarl.runs.streams import stream

DOWNLOAD_SHARE_OF_DEADLINE = 0.25


class Clock:
    def __init__(self, settings: Settings, followers: int) -> None:
        self._settings = settings
        self._playing = settings.train.episodes * settings.scenario.episode_seconds
        self._period = self._playing + settings.federation.deadline * (1 + DOWNLOAD_SHARE_OF_DEADLINE)
        medians = [settings.simulation.compute_seconds, *[settings.simulation.delay_seconds] * 2]
        pace, link = self._log_normal(stream(settings.seed, "pace"), (2, followers), settings.simulation.spread)
        self._usual = torch.tensor(medians, dtype=torch.float64)[:, None] * torch.stack([pace, link, link])

    def start(self, batch: int) -> float:
        return batch * self._period

    def deadline(self, batch: int) -> float:
        return self.start(batch) + self._playing + self._settings.federation.deadline

    def arrivals(self, batch: int) -> tuple[Tensor, Tensor]:
        """[follower] when an upload from this batch would reach the head, and the answer the follower."""
        generator = stream(self._settings.seed, "jitter", batch)
        jitter = self._log_normal(generator, self._usual.shape, self._settings.simulation.spread / 2)
        compute, up, down = self._usual * jitter
        return self.start(batch) + self._playing + compute + up, self.deadline(batch) + down

    @staticmethod
    def _log_normal(generator: torch.Generator, shape: Sequence[int], spread: float) -> Tensor:
        return (spread * torch.randn(shape, generator=generator, dtype=torch.float64)).exp()


class InFlight:
    """One direction of every follower's link. Each carries one parcel at a time."""

    def __init__(self, digest: str, segments: Sequence[Segment], followers: int) -> None:
        self._digest = digest
        self._due = torch.full((followers,), math.inf, dtype=torch.float64)
        self._versions = torch.zeros(followers, dtype=torch.long)
        self._segments = {segment.name: torch.zeros(followers, segment.size) for segment in segments}

    def state(self) -> dict[str, Tensor]:
        return {"due": self._due, "versions": self._versions, **self._segments}

    def free(self) -> Tensor:
        return self._due.isinf()

    def send(self, parcel: Parcel, due: Tensor, first: int = 0) -> None:
        """`first` is where the sender's own followers begin among all followers."""
        rows = parcel.followers + first
        self._due[rows], self._versions[rows] = due[rows], parcel.versions
        for name, values in parcel.segments.items():
            self._segments[name][rows] = values

    def deliver(self, now: float, among: slice) -> Parcel:
        """What has arrived for or from some followers, numbered from the first of them."""
        places = (self._due[among] <= now).nonzero()[:, 0]
        rows = places + among.start
        self._due[rows] = math.inf
        segments = {name: values[rows] for name, values in self._segments.items()}
        return Parcel(self._digest, places, self._versions[rows], segments)
