"""Federated training on the virtual clock (GSAC's phase 3). It only moves messages and time."""

import networkx as nx
import torch
from torch import Tensor

from hfmarl.errors import DivergedError
from hfmarl.federation.averaging import head_graph
from hfmarl.federation.followers import Followers
from hfmarl.federation.head import Head
from hfmarl.privacy.mechanism import NoiseSource, seeded_noise
from hfmarl.runs.settings import Settings
from hfmarl.runs.streams import stream
from hfmarl.simulation.clock import Clock, InFlight
from hfmarl.simulation.groundwork import Groundwork, ledger_after
from hfmarl.simulation.plant import SimulatedPlant
from hfmarl.worlds.contract import Layout

# Inputs lie within [-1, 1]. A very long run can drift past the first bound and still act well; none passes the second.
SUSPECT_WEIGHT, DIVERGED_WEIGHT = 100.0, 1e4
COUNTERS = ("rounds", "follower_updates", "uplink", "downlink", "peer")


def gradient_noise(seed: int, batch: int) -> NoiseSource:
    return seeded_noise(stream(seed, "gradient noise", batch))


class Training:
    def __init__(
        self, settings: Settings, layout: Layout, plant: SimulatedPlant, groundwork: Groundwork, rounds_done: int = 0
    ) -> None:
        self._settings, self._plant = settings, plant
        schema, agents, everyone = groundwork.schema, len(layout.agents), len(plant.roles)
        self._graph = head_graph(settings.federation.topology, len(settings.sources))
        self._clusters = [slice(first, first + agents) for first in range(0, everyone, agents)]
        weights = schema.initial_weights(stream(settings.seed, "weights"))
        self.heads = [
            Head(
                schema,
                settings.federation,
                weights,
                roles=plant.roles[:agents],
                episodes=torch.tensor(settings.upload_weights(site.name)),
                degree=degree,
            )
            for site, (_, degree) in zip(settings.sources, self._graph.degree, strict=True)
        ]
        for head, (site, estimate) in zip(self.heads, groundwork.factors.items(), strict=True):
            head.factors[site] = estimate
        self.followers = Followers(
            schema,
            layout,
            roles=plant.roles,
            weights=weights,
            factors=torch.cat([found.by_agent(agents) for found in groundwork.factors.values()]),
            plant=plant,
            ledger=ledger_after(settings, rounds_done * settings.federation.interval),
            train=settings.train,
            privacy=settings.privacy,
        )
        self._clock = Clock(settings, everyone)
        self._uplinks = InFlight(schema.digest, schema.segments, everyone)
        self._downlinks = InFlight(schema.digest, [s for s in schema.segments if s.scope != "personal"], everyone)
        self.counters = {name: torch.tensor(groundwork.bytes_sent.get(name, 0)) for name in COUNTERS}
        self.counters["downlink"] += self.followers.weights.nbytes
        # Every head learns every site's factors first, so that any of them can give a new site its prior.
        for _ in range(nx.diameter(self._graph, usebounds=True)):
            self._exchange()

    def start_from(self, trained: Head) -> None:
        """Before the first round: go on from a finished model of the same schema."""
        for head in self.heads:
            for name, rows in head.segments.items():
                rows.copy_(trained.segments[name])
        self.followers.weights.copy_(trained.weights_by_role()[self._plant.roles])

    @property
    def rounds_done(self) -> int:
        return int(self.counters["rounds"])

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves, and restores in place."""
        parts = {
            "counters": self.counters,
            "followers": self.followers.state(),
            "uplinks": self._uplinks.state(),
            "downlinks": self._downlinks.state(),
            **{f"head_{index}": head.state() for index, head in enumerate(self.heads)},
        }
        return {f"{owner}.{name}": tensor for owner, part in parts.items() for name, tensor in part.items()}

    def play_round(self) -> dict[str, float]:
        """Play one round, and return its row of metrics."""
        settings = self._settings
        batches = range(self.rounds_done * settings.federation.interval, settings.batches)[
            : settings.federation.interval
        ]
        rewards, staleness = [], []
        for batch in batches:
            staleness += self._play_batch(batch, closes_round=batch == batches[-1])
            rewards.append(self._plant.site_rewards)
        self.counters["rounds"] += 1
        by_site = torch.stack(rewards).mean(0).tolist()
        models = torch.stack([torch.cat([rows.flatten() for rows in head.segments.values()]) for head in self.heads])
        return {
            "round": self.rounds_done,
            "virtual_seconds": self._clock.start(batches.stop),
            "episodes_per_site": settings.first_training_slot + batches.stop * settings.train.episodes,
            "follower_updates": int(self.counters["follower_updates"]),
            "source_reward": sum(by_site) / len(by_site),
            **{f"reward.{site.name}": reward for site, reward in zip(settings.sources, by_site, strict=True)},
            "staleness": float(torch.cat(staleness).double().mean()),
            "head_disagreement": float(models.double().var(0, correction=0).mean().sqrt()),
            **{f"{link}_bytes": int(self.counters[link]) for link in ("uplink", "downlink", "peer")},
        }

    def _play_batch(self, batch: int, *, closes_round: bool) -> list[Tensor]:
        """Returns the staleness of the uploads that arrived."""
        settings, clock = self._settings, self._clock
        upload_due, download_due = clock.arrivals(batch)
        self.followers.receive(self._downlinks.deliver(clock.start(batch), slice(0, None)))
        staleness = self._deliver_uploads(clock.start(batch))

        first = settings.first_training_slot + batch * settings.train.episodes
        upload = self.followers.update(
            range(first, first + settings.train.episodes),
            learning=self._uplinks.free(),
            progress=batch / settings.batches,
            noise=gradient_noise(settings.seed, batch),
        )
        self._require_stable(self.followers.weights)
        self._uplinks.send(upload, upload_due)
        self.counters["follower_updates"] += len(upload.followers)
        self.counters["uplink"] += upload.size

        staleness += self._deliver_uploads(clock.deadline(batch))
        for head in self.heads:
            head.apply()
            self._require_stable(*head.segments.values())
        if closes_round:
            self._exchange()
        for head, cluster in zip(self.heads, self._clusters, strict=True):
            download = head.download(self._downlinks.free()[cluster].nonzero()[:, 0])
            self._downlinks.send(download, download_due, cluster.start)
            self.counters["downlink"] += download.size
        return staleness

    def _deliver_uploads(self, now: float) -> list[Tensor]:
        staleness = []
        for head, cluster in zip(self.heads, self._clusters, strict=True):
            upload = self._uplinks.deliver(now, cluster)
            if len(upload.followers):
                head.receive(upload)
            staleness.append(head.version - upload.versions)
        return staleness

    def _exchange(self) -> None:
        messages = [head.peer_message() for head in self.heads]
        for index, head in enumerate(self.heads):
            head.mix([messages[peer] for peer in self._graph[index]])
            self.counters["peer"] += len(self._graph[index]) * messages[index].size

    def require_sane_weights(self) -> None:
        """For a policy that ends no better than chance: was that divergence?"""
        self._require_stable(*self.heads[0].segments.values(), bound=SUSPECT_WEIGHT)

    def _require_stable(self, *weights: Tensor, bound: float = DIVERGED_WEIGHT) -> None:
        if not all(part.abs().max() < bound for part in weights):
            raise DivergedError(
                f"Training diverged by round {min(self.rounds_done + 1, self._settings.train.rounds)}: a weight passed "
                f"{bound:g}. Start again with a smaller train.actor_step, train.critic_step or federation.server_step."
            )
