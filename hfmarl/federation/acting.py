"""Acting on a policy. It needs no critic, optimiser or ledger, so a new site does only this."""

import torch
from torch import Tensor

from hfmarl.federation.schema import Schema
from hfmarl.learning.network import Network
from hfmarl.worlds.contract import scale
from hfmarl.worlds.link import Link
from hfmarl.worlds.rollout import sample

# Finite, so that probability times log-probability is zero for an action that does not exist.
MASKED_LOGIT = -1e9


def full_context(context: Tensor, factors: Tensor) -> Tensor:
    """[follower, feature] what a network reads beside the state: configuration, scaled factors and 1."""
    return torch.cat([context, factors, torch.ones(len(context), 1)], 1)


def mask_offset(action_mask: Tensor) -> Tensor:
    return torch.where(action_mask, 0.0, MASKED_LOGIT)


class Actors:
    """The actors of some followers. Arguments lead with the follower axis."""

    def __init__(self, schema: Schema, weights: Tensor, context: Tensor, action_mask: Tensor) -> None:
        self._kept = schema.kept
        self._kept_rows = torch.tensor([schema.variables.index(kept) for kept in schema.kept], dtype=torch.long)
        self.network = Network(schema.actor, weights[:, : schema.actor.size], context, mask_offset(action_mask))

    def compact(self, states: Tensor) -> Tensor:
        """The ACR's variables of states [follower, variable, ...], scaled."""
        return scale(states.index_select(1, self._kept_rows), self._kept)

    def choose(self, view: Tensor, generator: torch.Generator) -> Tensor:
        """Sample [follower, episode] actions for compact 1-hop views [follower, slot, variable, episode]."""
        return sample(self.network.forward(view.flatten(1, 2))[-1].softmax(1), generator)

    def act(self, link: Link, states: Tensor, generator: torch.Generator) -> Tensor:
        return self.choose(link.gather(self.compact(states), hops=1), generator)
