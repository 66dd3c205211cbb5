"""The audit's game. We play the head against copies of a site, in which a coin decides one episode's rewards."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from hfmarl.federation.followers import Followers, load_engine
from hfmarl.federation.gradients import Engine, Experience, Models
from hfmarl.federation.messages import Parcel
from hfmarl.privacy import mechanism
from hfmarl.privacy.ledger import Ledger
from hfmarl.runs.settings import Settings
from hfmarl.runs.streams import stream
from hfmarl.simulation import training
from hfmarl.simulation.groundwork import lay_groundwork
from hfmarl.simulation.plant import workers
from hfmarl.simulation.trial import source_plant
from hfmarl.worlds.link import Link, LocalLink
from hfmarl.worlds.registry import build_scenario
from hfmarl.worlds.rollout import Actor, Record, random_actor

ResultT = TypeVar("ResultT")
# Enough steps and episodes for a leak between them to show, and no more.
STEPS, EPISODES = 4, 8
# The last batch is full, so that each of its episodes repeats what the critic knows. The others have gaps.
BATCH = 64
FOLLOWERS_AT_ONCE = 512
EXTREME = 1e3
# So that each pass over a batch meets the same gradient, and a batch without rewards has next to none.
SMALL_STEP = 1e-5
AUDIT_SETTINGS = {
    "train.episodes": BATCH,
    "train.actor_step": SMALL_STEP,
    "train.critic_step": SMALL_STEP,
    "train.discount": 0.0,
    "train.entropy": 0.0,
    "discovery.episodes": 8,
    "discovery.factor_episodes": 1,
}
SCORES = ("one upload", "between followers", "between rounds", "a later round")


@dataclass
class _ScriptedPlant:
    link: Link
    record: Record

    def play(self, slots: range, actor: Actor, study: Callable[[Record], ResultT]) -> Iterator[ResultT]:
        yield study(self.record)


@dataclass
class _Remembering:
    """An engine is a pure function, and each game opens with the same call. Only the noise needs drawing again."""

    engine: Engine
    first: list[Any] = field(default_factory=list)

    def __call__(self, models: Models, experience: Experience, clip: float | None, *rest: Any, **order: int) -> Tensor:
        objective = experience.objective
        inputs = [models.weights, experience.actor_inputs, objective.advantages, objective.value_targets]
        if self.first and clip == self.first[0] and all(map(torch.equal, inputs, self.first[1])):
            return self.first[2].clone()
        total = self.engine(models, experience, clip, *rest, **order)
        self.first = self.first or [clip, [part.clone() for part in inputs], total.clone()]
        return total


class Game:
    """The batched engine is played as the simulator runs it, and Opacus as a device does, each with its own noise."""

    def __init__(self, settings: Settings, engine: str) -> None:
        scenario = build_scenario(settings.scenario)
        self._settings, self._layout, self._on_device = settings, scenario.layout, engine == "opacus"
        agents = len(self._layout.agents)
        with workers(1) as pool:
            plant = source_plant(settings, scenario, pool)
            self._schema = lay_groundwork(settings, self._layout, plant).schema
            (played,) = plant.play(range(1), random_actor(self._layout, plant.roles), lambda seen: seen)
        self._copies = 2 * max(1, FOLLOWERS_AT_ONCE // (2 * agents))
        self.coins = torch.arange(self._copies) % 2 == 0
        self._link = LocalLink(self._layout.neighbours, settings.model.hops, self._copies)
        self._engine, self._batches = _Remembering(load_engine(engine)), 0
        self._weights = self._schema.initial_weights(stream(settings.seed, "weights"))

        def held_still(values: Tensor, steps: int, episodes: int) -> Tensor:
            """One moment throughout, so that the gradients of all steps and episodes line up."""
            moment = values[:agents, ..., -1:, :]
            return moment.repeat(self._copies, *[1] * (values.dim() - 3), steps, episodes)

        def unrewarded(episodes: int, gain: float = 1.0) -> Record:
            states = held_still(played.states, STEPS + 1, episodes) * gain
            return Record(
                states, held_still(played.actions, STEPS, episodes), torch.zeros(len(states), STEPS, episodes)
            )

        # Huge states magnify whatever the critic has learnt.
        self._secret, self._quiet, self._loud = (
            unrewarded(EPISODES),
            unrewarded(EPISODES),
            unrewarded(BATCH, EXTREME**2),
        )
        extreme = torch.where(self.coins, EXTREME, -EXTREME) * (self._schema.reward.high - self._schema.reward.low)
        secret = slice(1 if settings.privacy.unit == "episode" else None)
        self._secret.rewards[..., secret] = extreme.repeat_interleave(agents)[:, None, None]
        self._direction = self._telling_direction()

    def scores(self, *, follow_up: bool) -> dict[str, Tensor]:
        """[copy] each score of one game. With `follow_up`, it goes on for two batches that hold no secret."""
        plant = _ScriptedPlant(self._link, self._secret)
        followers, direction = self._followers(plant), self._direction
        first = self._upload(followers, plant, 0)
        found = [first * direction, first * (direction - direction.mean(0))]
        for number, plant.record in enumerate((self._quiet, self._loud) if follow_up else (), 1):
            later = self._upload(followers, plant, number)
            found.append((first - later if plant.record is self._quiet else later) * direction)
        return {name: products.sum((1, 2)) for name, products in zip(SCORES, found, strict=False)}

    def _followers(self, plant: _ScriptedPlant) -> Followers:
        settings, roles = self._settings, torch.arange(len(self._layout.agents)).repeat(self._copies)
        return Followers(
            self._schema,
            self._layout,
            roles=roles,
            weights=self._weights,
            factors=torch.zeros(len(roles), len(self._schema.factors)),
            plant=plant,
            ledger=Ledger(settings.guarantee, sites=[str(copy) for copy in range(self._copies)]),
            train=settings.train,
            privacy=settings.privacy,
            engine=self._engine,
        )

    def _telling_direction(self) -> Tensor:
        """[follower, weight] how the coin moves a site's sums, weighted by noise. An attacker knows the code."""
        followers, guarantee = self._followers(_ScriptedPlant(self._link, self._secret)), self._settings.guarantee
        assert guarantee is not None
        models, engine = followers.models(), partial(self._engine, order=1 if guarantee.pure else 2)
        sums = engine(models, followers.experience(models, self._secret, 0.0)[0], self._settings.privacy.clip)
        heads, tails = sums.unflatten(0, (self._copies, -1))[:2]
        return (heads - tails) * torch.tensor(guarantee.precisions(""))[:, None]

    def _upload(self, followers: Followers, plant: _ScriptedPlant, number: int) -> Tensor:
        """[copy, follower, weight] with each segment's step size taken out."""
        everyone, schema = torch.arange(len(followers.weights)), self._schema
        sent = [segment for segment in schema.segments if segment.scope != "personal"]
        weights = {segment.name: self._weights[segment.place].expand(len(everyone), -1) for segment in sent}
        followers.receive(Parcel(schema.digest, everyone, torch.zeros_like(everyone), weights))
        slots, self._batches = range(number * BATCH, (number + 1) * BATCH), self._batches + 1
        if self._on_device:
            acting = followers.models()
            pieces = [followers.experience(acting, plant.record, 0.0)[0]]
            upload = followers.learn(acting, pieces, slots, progress=0.0, noise=mechanism.system_noise)
        else:
            noise = training.gradient_noise(self._settings.seed, self._batches)
            upload = followers.update(slots, learning=everyone >= 0, progress=0.0, noise=noise)
        parts = [torch.nn.functional.normalize(part) * part.shape[1] ** 0.5 for part in upload.segments.values()]
        return torch.cat(parts, 1).unflatten(0, (self._copies, -1))
