"""Picks out the causes worth a full test, by holding a residual against all of them at once."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from hfmarl.causal.logged.causes import Cause, Indices, Rows, mean_square, standardised
from hfmarl.causal.logged.regression import Fit, Projection, inverse_gram
from hfmarl.causal.logged.sample import Sample
from hfmarl.causal.logged.scores import DETERMINED, covariance_scores, role_scores

ENTRY_Z = 4.4
CANDIDATES = 10
SUSPECTS = 4
# What explains far less than the best candidate waits for the next round. It is often the best one's shadow.
SHARE_OF_BEST = 0.05

Candidate = tuple[Rows, Sequence[int]]
"""A function, and the causes that it is made of."""


def _joined(parts: Sequence[Rows]) -> tuple[Rows, Indices]:
    return np.concatenate(parts), np.repeat(np.arange(len(parts)), [len(part) for part in parts])


class Screen:
    def __init__(self, sample: Sample) -> None:
        self._sample, causes = sample, sample.causes
        by_role = Projection.within(sample.units(sample.role), np.empty((0, len(sample)), np.float32))
        basis, self._basis_owner = _joined([by_role.remove(cause.basis) for cause in causes])
        self._basis, self._gram = basis, basis @ basis.T
        self._simple, self._simple_owner = _joined([cause.simple for cause in causes])
        self._linear, self._linear_owner = _joined([by_role.remove(cause.linear) for cause in causes])
        self._leads = np.stack([cause.simple[0] for cause in causes])
        # What all the other causes, taken together, do not predict of each.
        unique = inverse_gram(self._leads @ self._leads.T, len(sample)) @ self._leads
        self._unique = unique / np.sqrt(mean_square(unique))[:, None]

    def plain(self, fit: Fit, residual: Rows, least_gain: float) -> list[Cause]:
        """Causes that show alone, or in a product of two."""
        given = self._given(fit)
        candidates = [*self._singles(residual, given), *self._pairs(residual, given)]
        return self._confirmed(fit, residual, candidates, least_gain)

    def subtle(self, fit: Fit, residual: Rows, least_gain: float) -> list[Cause]:
        """Causes that show only in a product of three, beside another new cause, or agent by agent."""
        sample, given = self._sample, self._given(fit)
        candidates = [
            *self._switched(residual, given),
            *self._triples(residual, given),
            *self._masked(fit, residual, given),
        ]
        if found := self._confirmed(fit, residual, candidates, least_gain):
            return found
        scores = role_scores(sample, residual, self._linear)
        gain = scores.gain * (scores.z > ENTRY_Z - 1) * ~given[self._linear_owner]
        return [sample.causes[self._linear_owner[gain.argmax()]]] if gain.max() > least_gain else []

    def suspects(self, fit: Fit, residual: Rows) -> list[Cause]:
        """The likeliest few causes, however weakly they show."""
        given = self._given(fit)
        candidates = [
            *islice(self._singles(residual, given), SUSPECTS),
            *islice(self._pairs(residual, given), SUSPECTS),
        ]
        owners = dict.fromkeys(owner for _, made_of in candidates for owner in made_of if not given[owner])
        return [self._sample.causes[owner] for owner in owners]

    def _given(self, fit: Fit) -> np.ndarray:
        return np.array([cause in fit.given for cause in self._sample.causes])

    def _singles(self, residual: Rows, given: np.ndarray) -> Iterator[Candidate]:
        """Each cause's best function, measured against what the given causes leave of it."""
        count, held = len(residual), given[self._basis_owner]
        cross = self._gram[held]
        left = self._gram.diagonal() - (inverse_gram(cross[:, held], count) @ cross * cross).sum(0)
        gain = (self._basis @ residual) ** 2 / np.maximum(left, DETERMINED * count) * ~held
        order = np.argsort(-gain)
        firsts = np.sort(np.unique(self._basis_owner[order], return_index=True)[1])
        for row in order[firsts][:CANDIDATES]:
            yield self._basis[row], [self._basis_owner[row]]

    def _pairs(self, residual: Rows, given: np.ndarray) -> Iterator[Candidate]:
        simple, owner = self._simple, self._simple_owner
        size = np.abs(np.triu((simple * residual) @ simple.T, 1)) * ~np.outer(given[owner], given[owner])
        for one, other in zip(*np.unravel_index(np.argsort(-size, axis=None)[:CANDIDATES], size.shape), strict=True):
            yield simple[one] * simple[other], [owner[one], owner[other]]

    def _switched(self, residual: Rows, given: np.ndarray) -> Iterator[Candidate]:
        """Any function of a new cause, times a given one."""
        if given.any():
            switches = self._leads[given]
            size = np.abs(self._basis @ (switches * residual).T) * ~given[self._basis_owner, None]
            for row, switch in zip(*np.unravel_index(np.argsort(-size, axis=None)[:3], size.shape), strict=True):
                yield self._basis[row] * switches[switch], [self._basis_owner[row]]

    def _triples(self, residual: Rows, given: np.ndarray) -> Iterator[Candidate]:
        leads, found = self._leads, []
        for first in range(len(leads) - 2):
            rest, held = leads[first + 1 :], given[first + 1 :]
            size = np.abs(np.triu((rest * (leads[first] * residual)) @ rest.T, 1))
            size *= ~(np.outer(held, held) & given[first])
            second, third = np.unravel_index(size.argmax(), size.shape)
            found.append((-size.max(), [first, first + 1 + int(second), first + 1 + int(third)]))
        for _, three in sorted(found)[:3]:
            yield leads[three].prod(0), three

    def _masked(self, fit: Fit, residual: Rows, given: np.ndarray) -> Iterator[Candidate]:
        """Once a near copy of a + b is given, neither a nor b shows until the other is given too."""
        size = np.abs((self._unique * residual) @ fit.modifiers.T) * ~given[:, None]
        for cause in np.argsort(-size.max(1))[:3]:
            yield self._unique[cause] * fit.modifiers[size[cause].argmax()], [cause]

    def _confirmed(self, fit: Fit, residual: Rows, candidates: list[Candidate], least_gain: float) -> list[Cause]:
        """Take the best candidate, remove it from the residual and from the others, and repeat."""
        sample, found, best_gain = self._sample, [], 0.0
        candidates = [(scaled[0], owners) for row, owners in candidates if len(scaled := standardised(row[None]))]
        if not candidates:
            return []
        functions = fit.projection.remove(np.stack([row for row, _ in candidates]))
        for _ in candidates:
            scores = covariance_scores(sample, residual, functions, np.ones_like(residual)[None])
            gain = scores.gain[:, 0] * (scores.z[:, 0] > ENTRY_Z) * (mean_square(functions) > DETERMINED)
            best = gain.argmax()
            if gain[best] <= max(least_gain, SHARE_OF_BEST * best_gain):
                break
            best_gain = max(best_gain, gain[best])
            found += [sample.causes[owner] for owner in candidates[best][1]]
            direction = functions[best] / np.linalg.norm(functions[best])
            residual = residual - residual @ direction * direction
            functions -= np.outer(functions @ direction, direction)
        return [cause for cause in dict.fromkeys(found) if cause not in fit.given]
