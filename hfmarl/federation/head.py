"""A cluster head: averages its followers' uploads as they come, and mixes with its neighbours each round."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hfmarl.causal.factors import Estimate
from hfmarl.errors import RefusedMessageError
from hfmarl.federation.averaging import mixing_weight, staleness_discount
from hfmarl.federation.messages import Parcel, PeerMessage
from hfmarl.federation.schema import Schema, Segment
from hfmarl.federation.settings import FederationSettings


class Head:
    """A role segment has a row for each role. A shared one has one row, and so has a personal one's default.

    `roles` and `episodes` are [follower]: each follower's role, and its public episode count, discounted
    where it has more noise than others.
    """

    def __init__(
        self,
        schema: Schema,
        settings: FederationSettings,
        weights: Tensor,
        *,
        roles: Tensor,
        episodes: Tensor,
        degree: int,
    ) -> None:
        self.schema, self._settings, self._degree = schema, settings, degree
        self._roles, self._episodes = roles, episodes.float()
        self._mass = torch.zeros(len(schema.roles)).index_add_(0, roles, self._episodes)
        self.version = torch.tensor(0)
        self.factors: dict[str, Estimate] = {}
        self.segments = {
            segment.name: weights[segment.place].repeat(len(self._row_mass(segment, self._mass)), 1)
            for segment in schema.segments
        }
        self._buffers = {name: torch.zeros_like(rows) for name, rows in self.segments.items()}
        self._velocities = {name: torch.zeros_like(rows) for name, rows in self.segments.items()}

    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint saves, and restores in place."""
        groups = {"segment": self.segments, "buffer": self._buffers, "velocity": self._velocities}
        tensors = {f"{kind}.{name}": rows for kind, group in groups.items() for name, rows in group.items()}
        return {"version": self.version, **tensors}

    def receive(self, upload: Parcel) -> None:
        """Buffer some followers' changes, weighted by episode count and discounted for staleness."""
        upload.require_sound(self.schema)
        staleness = self.version - upload.versions
        if (staleness < 0).any():
            raise RefusedMessageError("The upload starts from a version that this head has not published.")
        weights = self._episodes[upload.followers] * staleness_discount(staleness, self._settings.staleness)
        for segment in self.schema.segments:
            if segment.name in upload.segments:
                weighted = weights[:, None] * upload.segments[segment.name]
                self._buffers[segment.name].index_add_(0, self._rows(segment, upload.followers), weighted)

    def apply(self) -> None:
        """Apply what is buffered, whoever is missing, and publish a new version.

        The sum is divided by the whole cluster's episodes. A follower's influence is then its FedAvg
        weight however few others made the deadline, and a lone noisy upload cannot take a full step.
        """
        for segment in self.schema.segments:
            mass = self._row_mass(segment, self._mass).clamp(min=1e-30)[:, None]
            buffer, velocity = self._buffers[segment.name], self._velocities[segment.name]
            velocity.mul_(self._settings.server_momentum).add_(buffer / mass)
            self.segments[segment.name].add_(velocity, alpha=self._settings.server_step)
            buffer.zero_()
        self.version += 1

    def download(self, followers: Tensor, *, newcomers: bool = False) -> Parcel:
        """The current weights for some followers. Only newcomers get the defaults of personal segments."""
        segments = {
            segment.name: self.segments[segment.name][self._rows(segment, followers)]
            for segment in self.schema.segments
            if newcomers or segment.scope != "personal"
        }
        return Parcel(self.schema.digest, followers, self.version.repeat(len(followers)), segments)

    def weights_by_role(self) -> Tensor:
        """[role, weight] for a new follower in each role, with the default of each personal segment."""
        return torch.cat([rows.expand(len(self._mass), -1) for rows in self.segments.values()], 1)

    def default_weights(self) -> Tensor:
        """[weight] for a follower on a graph that training never saw: the mean over roles."""
        return self._mass / self._mass.sum() @ self.weights_by_role()

    def peer_message(self) -> PeerMessage:
        segments = {name: rows.clone() for name, rows in self.segments.items()}
        schema = self.schema
        factors = {site: estimate.shared() for site, estimate in self.factors.items()}
        return PeerMessage(schema.digest, schema.masks, self._degree, self._mass, segments, factors)

    def mix(self, messages: Sequence[PeerMessage]) -> None:
        """Close a round with the neighbours that were heard."""
        for message in messages:
            message.require_sound(self.schema, self.factors.keys())
        for segment in self.schema.segments:
            rows, own_mass = self.segments[segment.name], self._row_mass(segment, self._mass)
            pull = torch.zeros_like(rows)
            for message in messages:
                weight = mixing_weight(own_mass, self._degree, self._row_mass(segment, message.mass), message.degree)
                pull.addcmul_(weight[:, None], message.segments[segment.name] - rows)
            rows += pull
        for message in messages:
            self.factors = {**message.factors, **self.factors}

    def adopt(self, segments: Mapping[str, Tensor]) -> None:
        """Take another head's model whole, as a site does that joins without training."""
        for name, rows in self.segments.items():
            rows.copy_(segments[name])
        self.version += 1

    def _rows(self, segment: Segment, followers: Tensor) -> Tensor:
        return self._roles[followers] if segment.scope == "role" else torch.zeros_like(followers)

    @staticmethod
    def _row_mass(segment: Segment, mass_by_role: Tensor) -> Tensor:
        return mass_by_role if segment.scope == "role" else mass_by_role.sum(0, keepdim=True)
