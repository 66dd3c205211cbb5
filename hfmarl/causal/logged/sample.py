"""The transitions under test, with the groupings that the tests need."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from hfmarl.causal.logged.causes import Cause, Indices, Rows, mean_square, standardised

BLOCKS = 250
ROWS_PER_UNIT = 40


@dataclass(frozen=True)
class Sample:
    """Transitions are in order of degree, role and site, so that each of these groups is one slice."""

    causes: list[Cause]
    site_cause: Cause | None
    """Also among the causes, where there are several sites."""
    degree: Indices
    role: Indices
    """The agent, where each has enough transitions for a mechanism of its own; otherwise its degree. From 0."""
    site: Indices
    block: Indices
    """Equal stretches of the log, numbered in random order.

    Agents share disturbances and steps share a past, so errors are estimated between blocks, not between rows.
    """
    moment: Indices
    """The same for all agents at one step of one episode."""

    def __len__(self) -> int:
        return len(self.block)

    @cached_property
    def roles(self) -> int:
        return int(self.role.max()) + 1

    @cached_property
    def roles_span_sites(self) -> bool:
        """If not, knowing the agent gives away the site."""
        return len(self.units(self.role, self.site)) > 1.5 * self.roles

    @cached_property
    def degree_rows(self) -> Rows:
        return standardised(self.degree[None].astype(np.float32))

    def units(self, *keys: Indices) -> list[slice]:
        ends = [0, *(np.flatnonzero(np.diff(np.stack(keys)).any(0)) + 1).tolist(), len(self)]
        return list(map(slice, ends, ends[1:]))

    def by_block(self, rows: Rows) -> Rows:
        """[block, transition, function]"""
        return rows.T[self._block_order].reshape(BLOCKS, -1, len(rows))

    def sums_by_block_and_role(self, rows: Rows) -> Rows:
        """[block, role, function]"""
        sums = (self._cells @ rows.T).reshape(BLOCKS, self.roles, len(rows))
        return sums if self.merging is None else np.tensordot(self.merging, sums, 1)

    @cached_property
    def merging(self) -> Rows | None:
        """[moment, block] where a log has many agents and few steps, which blocks share a moment's disturbance."""
        moments = np.unique(self.moment)
        if len(moments) >= BLOCKS:
            return None
        middle = np.sort(self.moment[self._block_order].reshape(BLOCKS, -1))[:, len(self) // BLOCKS // 2]
        # In the blocks' random order.
        return (middle[np.sort(np.unique(middle, return_index=True)[1]), None] == middle).astype(np.float32)

    def shared_variance(self, residual: Rows) -> float:
        """The variance of the disturbance that all agents share at a moment."""
        _, first, moment, size = np.unique(self.moment, return_index=True, return_inverse=True, return_counts=True)
        means, site = np.bincount(moment, residual) / size, np.unique(self.site[first], return_inverse=True)[1]
        means -= (np.bincount(site, means * size) / np.bincount(site, size))[site]
        freedom = len(means) - site.max() - 1
        shared = np.average(means**2, weights=size) - mean_square(residual) * freedom / len(self)
        # Raised where few moments make it uncertain, about as Student's t is at the tests' level.
        return float(max(shared, 0) * (1 + 25 / max(freedom, 1)))

    @cached_property
    def _block_order(self) -> Indices:
        return np.argsort(self.block, kind="stable")

    @cached_property
    def _cells(self) -> csr_array:
        cell, ones = self.block * self.roles + self.role, np.ones(len(self), np.float32)
        return csr_array((ones, (cell, np.arange(len(self)))), shape=(BLOCKS * self.roles, len(self)))
