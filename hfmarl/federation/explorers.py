"""Followers before they have a policy: they act at random, and release what discovery and adaptation need."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from hfmarl.causal.factor_model import FactorModel
from hfmarl.causal.readings import Readings
from hfmarl.causal.statistics import Columns, Moments, Survey, moment_sum, own_transitions, survey_sum
from hfmarl.federation.acting import Acting
from hfmarl.privacy.ledger import Ledger
from hfmarl.privacy.mechanism import NoiseSource
from hfmarl.worlds.contract import Layout
from hfmarl.worlds.link import Link
from hfmarl.worlds.rollout import Actor, Record, random_actor

ResultT = TypeVar("ResultT")
SURVEY_SHARE = 4
# A slope's variance from exploration noise, over that from random actions. A first guess, which folds then correct.
DOUBT_OF_EXPLORATION = 4.0


class Plant(Protocol):
    """The world as a group of followers meets it."""

    @property
    def link(self) -> Link: ...

    def play(self, slots: range, actor: Actor, study: Callable[[Record], ResultT]) -> Iterable[ResultT]:
        """Play the episodes of some slots, and give `study` their records, a few whole episodes at a time."""


def survey_and_moments(slots: range) -> tuple[range, range]:
    split = len(slots) // SURVEY_SHARE
    return slots[:split], slots[split:]


@dataclass(frozen=True)
class Explorers:
    layout: Layout
    roles: Tensor
    plant: Plant
    ledger: Ledger

    def moments(self, slots: range, noise: NoiseSource) -> Moments:
        """Spend the first quarter of `slots` on a survey, and the rest on moments standardised by it."""
        columns, link, steps = Columns.of(self.layout), self.plant.link, self.layout.episode_length
        opening, rest = survey_and_moments(slots)
        first, noise_std = self._release(
            opening, noise, columns.survey_norm, lambda own, clip: survey_sum(own, columns, clip)
        )
        survey = Survey.from_release(first, columns, noise_std)
        norm = columns.moment_norm(steps)
        second, noise_std = self._release(
            rest, noise, norm, lambda own, clip: moment_sum(own, survey, columns, link, clip)
        )
        return Moments.from_release(second, survey, columns, link, noise_std, len(rest) * steps)

    def readings(self, model: FactorModel, slots: range, noise: NoiseSource, actor: Actor | None = None) -> Readings:
        """What the episodes of `slots` say about the factors. Actions are random, unless an `actor` is given."""
        columns, link = Columns.of(self.layout), self.plant.link
        release = self.ledger.charge(slots, noise=noise, stage="factors")
        exploring = actor if isinstance(actor, Acting) and actor.explores else None

        def study(record: Record) -> Tensor:
            own, surprises = own_transitions(record, self.layout), None
            if exploring:
                padding = (0, 0, 0, 0, columns.variables, columns.variables + 1)
                surprises = columns.spread_out(torch.nn.functional.pad(exploring.surprises(record), padding), link)
            return model.likelihood(columns.spread_out(own, link), self.roles, surprises)

        pieces = self.plant.play(slots, actor or random_actor(self.layout, self.roles), study)
        readings = Readings.released(model, self.roles, pieces, release, self.layout.episode_length)
        doubt = [DOUBT_OF_EXPLORATION if exploring and not factor.is_level else 1.0 for factor in model.factors]
        return replace(readings, sampling=readings.sampling * torch.tensor(doubt))

    def _release(
        self,
        slots: range,
        noise: NoiseSource,
        norm: float,
        statistic: Callable[[Tensor, float | None], Tensor],
    ) -> tuple[Tensor, Tensor]:
        """The noised mean, and [follower, 1] the standard deviation of the noise in each of its entries."""
        release = self.ledger.charge(slots, noise=noise, stage="discovery")
        sums = self.plant.play(
            slots,
            random_actor(self.layout, self.roles),
            lambda record: statistic(own_transitions(record, self.layout), release.clip(norm)).double(),
        )
        total = reduce(torch.add, sums)
        return release.mean(total, norm), release.noise_std(total, norm).float()[:, None]
