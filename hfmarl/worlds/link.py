"""The link between neighbours: a follower's only way to learn anything about another."""

from typing import Protocol

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor


class Link(Protocol):
    def gather(self, values: Tensor, hops: int) -> Tensor:
        """Send own values [follower, ...] and get [follower, slot, ...], with zeros in empty slots."""


def hop_tables(neighbours: Tensor, hops: int) -> list[Tensor]:
    """[agent, slot] tables of who is within 1, 2, … hops; each extends the one before, padded with -1."""
    agents = len(neighbours)
    rows, slots = (neighbours >= 0).nonzero().T.numpy(force=True)
    step = csr_array(
        (np.ones(len(rows), bool), (rows, neighbours.numpy(force=True)[rows, slots])), shape=(agents, agents)
    )
    tables, reached = [neighbours], step
    for _ in range(hops - 1):
        ring = csr_array((reached @ step) > reached)
        ring.sort_indices()
        counts = np.diff(ring.indptr)
        padded = np.full((agents, counts.max()), -1)
        padded[np.arange(counts.max()) < counts[:, None]] = ring.indices
        tables.append(torch.cat([tables[-1], torch.as_tensor(padded)], 1))
        reached = reached + ring
    return tables


class LocalLink:
    """Links the followers of whole sites that live in one process. No value crosses between sites."""

    def __init__(self, neighbours: Tensor, hops: int, sites: int) -> None:
        agents = len(neighbours)
        first_of_site = torch.arange(sites).repeat_interleave(agents)[:, None] * agents
        tables = [table.repeat(sites, 1) for table in hop_tables(neighbours, hops)]
        self._rows = [torch.where(table >= 0, table + first_of_site, sites * agents).flatten() for table in tables]

    def gather(self, values: Tensor, hops: int) -> Tensor:
        padded = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
        return padded.index_select(0, self._rows[hops - 1]).unflatten(0, (len(values), -1))
