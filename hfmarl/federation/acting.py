"""Acting on a policy. It needs no critic, optimiser or ledger, so a new site does only this."""

import torch
from torch import Tensor

from hfmarl.federation.schema import Schema
from hfmarl.learning.network import Network
from hfmarl.worlds.contract import scale
from hfmarl.worlds.link import Link


def full_context(context: Tensor, factors: Tensor) -> Tensor:
    """[follower, feature] what a network reads beside the state: configuration, scaled factors and 1."""
    return torch.cat([context, factors, torch.ones(len(context), 1)], 1)


class Actors:
    """The actors of some followers. Arguments lead with the follower axis."""

    def __init__(self, schema: Schema, weights: Tensor, context: Tensor, action_mask: Tensor) -> None:
        self._kept, self.kind = schema.kept, schema.action_kind
        self._kept_rows = torch.tensor([schema.variables.index(kept) for kept in schema.kept], dtype=torch.long)
        offset = self.kind.output_offset(action_mask)
        self.network = Network(schema.actor, weights[:, : schema.actor.size], context, offset)

    def compact(self, states: Tensor) -> Tensor:
        """The ACR's variables of states [follower, variable, ...], scaled."""
        return scale(states.index_select(1, self._kept_rows), self._kept)

    def outputs(self, view: Tensor) -> Tensor:
        """[follower, output, episode] for compact 1-hop views [follower, slot, variable, episode]."""
        return self.network.forward(view.flatten(1, 2))[-1]

    def act(self, link: Link, states: Tensor, generator: torch.Generator, exploration: float = 0.0) -> Tensor:
        """Discrete actions are always sampled. Continuous ones get noise only while `exploration` asks for it."""
        return self.kind.choose(self.outputs(link.gather(self.compact(states), hops=1)), generator, exploration)
