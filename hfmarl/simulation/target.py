"""The site that took no part in training (GSAC's phase 4), and its scores on fresh episodes."""

from collections.abc import Mapping
from functools import partial

from hfmarl.causal.factors import Estimate
from hfmarl.federation.acting import Actors, full_context
from hfmarl.federation.explorers import Explorers
from hfmarl.federation.head import Head
from hfmarl.federation.schema import Schema
from hfmarl.privacy.ledger import Ledger
from hfmarl.privacy.mechanism import seeded_noise
from hfmarl.runs.settings import Settings
from hfmarl.runs.streams import stream
from hfmarl.simulation.plant import SimulatedPlant, Workers
from hfmarl.worlds.contract import Scenario
from hfmarl.worlds.rollout import Actor, as_actor, random_actor

# Points on the learning curve, and trials that tune a baseline, take this much less than a final score.
GLANCE_DIVISOR = 8


class TargetSite:
    def __init__(self, settings: Settings, scenario: Scenario, workers: Workers) -> None:
        self._settings, self._scenario, layout = settings, scenario, scenario.layout
        self._plant = SimulatedPlant(scenario, [settings.target], workers, hops=1, seed=settings.seed, purpose="target")
        episodes = -(-settings.simulation.evaluation_steps // (len(layout.agents) * layout.episode_length))
        # Adapting, choosing and scoring each get slots of their own.
        self._adapting = range(settings.adapt.episodes)
        self._glancing = range(self._adapting.stop, self._adapting.stop - (-episodes // GLANCE_DIVISOR))
        self._scoring = range(self._glancing.stop, self._glancing.stop + episodes)

    def estimate_factors(self, schema: Schema, shared: Mapping[str, Estimate]) -> Estimate:
        """From a few episodes of its own, noised like any release, and the sources' shared factors."""
        settings, plant = self._settings, self._plant
        ledger = Ledger(settings.guarantee, sites=[settings.target.name])
        explorers = Explorers(self._scenario.layout, plant.roles, plant, ledger)
        noise = seeded_noise(stream(settings.seed, "target noise"))
        own = Estimate.of_site(*explorers.factor_levels(schema.factor_model, self._adapting, noise))
        return own.given(Estimate.prior([shared[site] for site in sorted(shared)]))

    def reward(self, head: Head, factors: Estimate, *, final: bool) -> float:
        """The mean reward of a head's policy here, with no training."""
        layout = self._scenario.layout
        context = full_context(layout.context, factors.mean.expand(len(layout.agents), -1))
        actors = Actors(head.schema, head.weights_by_role(), context, layout.action_mask)
        slots = self._scoring if final else self._glancing
        return self._plant.mean_reward(slots, partial(actors.act, self._plant.link))

    def random_reward(self) -> float:
        return self._plant.mean_reward(self._scoring, random_actor(self._scenario.layout))

    def baselines(self) -> dict[str, float]:
        return {
            name: self._plant.mean_reward(self._scoring, self._best([as_actor(variant) for variant in variants]))
            for name, variants in self._scenario.baselines().items()
        }

    def _best(self, actors: list[Actor]) -> Actor:
        return max(actors, key=partial(self._plant.mean_reward, self._glancing)) if actors[1:] else actors[0]
