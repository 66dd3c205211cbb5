"""Followers before they have a policy: they act at random, and release what discovery and adaptation need."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from hfmarl.causal.factors import FactorModel
from hfmarl.causal.statistics import Columns, Moments, Survey, moment_sum, own_transitions, survey_sum
from hfmarl.privacy.ledger import Ledger
from hfmarl.privacy.mechanism import NoiseSource, Release
from hfmarl.worlds.contract import Layout
from hfmarl.worlds.link import Link
from hfmarl.worlds.rollout import Actor, Record, uniform_actor

ResultT = TypeVar("ResultT")
SURVEY_SHARE = 4


class Plant(Protocol):
    """The world as a group of followers meets it."""

    @property
    def link(self) -> Link: ...

    def play(self, slots: range, actor: Actor, study: Callable[[Record], ResultT]) -> Iterable[ResultT]:
        """Play the episodes of some slots, and give `study` their records, a few whole episodes at a time."""


@dataclass(frozen=True)
class Explorers:
    layout: Layout
    roles: Tensor
    plant: Plant
    ledger: Ledger

    def moments(self, slots: range, noise: NoiseSource) -> Moments:
        """Spend the first quarter of `slots` on a survey, and the rest on moments standardised by it."""
        columns, link, steps = Columns.of(self.layout), self.plant.link, self.layout.episode_length
        split = len(slots) // SURVEY_SHARE
        first, release = self._release(
            slots[:split], noise, columns.survey_norm, lambda own, clip: survey_sum(own, columns, clip)
        )
        survey = Survey.from_release(first, columns, release.noise_std(columns.survey_norm))
        norm = columns.moment_norm(steps)
        second, release = self._release(
            slots[split:], noise, norm, lambda own, clip: moment_sum(own, survey, columns, link, clip)
        )
        return Moments.from_release(second, survey, columns, link, release.noise_std(norm), release.episodes * steps)

    def factor_levels(self, model: FactorModel, slots: range, noise: NoiseSource) -> tuple[Tensor, Tensor]:
        """Each follower's estimate [follower, factor], and its variance from public figures alone."""
        columns = Columns.of(self.layout)
        levels, release = self._release(
            slots,
            noise,
            model.norm,
            lambda own, clip: model.level_sum(columns.spread_out(own, self.plant.link), clip),
        )
        sampling = torch.tensor(model.residual_variances) / (len(slots) * self.layout.episode_length)
        return levels, (sampling + release.noise_std(model.norm) ** 2).expand_as(levels)

    def _release(
        self,
        slots: range,
        noise: NoiseSource,
        norm: float,
        statistic: Callable[[Tensor, float | None], Tensor],
    ) -> tuple[Tensor, Release]:
        release = self.ledger.charge(slots, noise=noise)
        sums = self.plant.play(
            slots,
            uniform_actor(self.layout.action_mask[self.roles]),
            lambda record: statistic(own_transitions(record, self.layout), release.clip(norm)).double(),
        )
        return release.mean(reduce(torch.add, sums), norm), release
