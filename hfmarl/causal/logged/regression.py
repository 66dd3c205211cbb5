"""What a set of causes leaves unexplained: least squares on their functions, then boosted trees on the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from hfmarl.causal.logged.causes import Cause, Rows, binned, mean_square, standardised, sum_by_owner, waves
from hfmarl.causal.logged.sample import ROWS_PER_UNIT, Sample
from hfmarl.causal.logged.scores import role_scores

# Variances below these, of standardised rows, are float32's rounding.
COLLINEAR = 1e-5
EXACT = 1e-10
ROWS_PER_SLOPE = 5
PRODUCTS = 24
OWN_SLOPES = 36
SLOPES_AT_ONCE = 9
DIFFERING_Z = 3.5
# A tree fitted to pure noise takes away about this many rows' worth of squared error.
CHANCE_GAIN = 150
TREES_HELP = 0.02


def inverse_gram(gram: Rows, count: int) -> Rows:
    """The pseudo-inverse, for the inner products of standardised rows of this length."""
    values, vectors = np.linalg.eigh(gram.astype(np.float64))
    kept = values > COLLINEAR * count
    return (vectors[:, kept] / values[kept] @ vectors[:, kept].T).astype(np.float32)


def fitted_part(rows: Rows, left: Rows) -> Rows:
    """Rounded, for the subtraction's last bits tell the rows' own values, and ranks and trees would read them."""
    return (rows - left).round(4)


def products(rows: Rows, limit: int) -> Rows:
    """The products of all pairs among the first rows."""
    first, second = np.triu_indices(min(len(rows), limit), 1)
    return rows[first] * rows[second]


@dataclass(frozen=True)
class Projection:
    """Removes a level and slopes for each unit, and functions that all units share."""

    units: list[tuple[slice, Rows, Rows]]
    shared: tuple[tuple[Rows, Rows], ...] = ()

    @classmethod
    def within(cls, units: Sequence[slice], linear: Rows) -> "Projection":
        lines = np.concatenate([np.ones((1, linear.shape[1]), np.float32), linear])
        parts = []
        for unit in units:
            count = unit.stop - unit.start
            rows = lines[: None if count >= ROWS_PER_SLOPE * len(lines) else 1, unit]
            parts.append((unit, rows, inverse_gram(rows @ rows.T, count)))
        return cls(parts)

    def remove(self, rows: Rows) -> Rows:
        left = rows.astype(np.float32, order="C")
        for unit, lines, inverse in self.units:
            left[:, unit] -= left[:, unit] @ lines.T @ inverse @ lines
        for functions, inverse in self.shared:
            left -= left @ functions.T @ inverse @ functions
        return left

    def adding(self, functions: Rows) -> "Projection":
        new = self.remove(functions)
        return replace(self, shared=(*self.shared, (new, inverse_gram(new @ new.T, new.shape[1]))))


@dataclass(frozen=True)
class Needs:
    """The costly parts of a fit. What did not help with all of an effect's causes is left out with fewer."""

    trees: bool = True
    own_slopes: bool = True


class Fit:
    """One effect, given some causes. Trees are grown only when their residual is asked for."""

    def __init__(
        self, sample: Sample, effect: Rows, given: Sequence[Cause], needs: Needs, *, by_role: bool = True
    ) -> None:
        self.sample, self.given, self.needs, self._effect = sample, given, needs, effect
        self._group = sample.role if by_role else sample.degree
        self.simple = self._stack([sample.degree_rows, *(cause.simple for cause in given)])
        units, by_site = sample.units(self._group), sample.units(self._group, sample.site)
        if sample.site_cause in given and len(by_site) * ROWS_PER_UNIT <= len(sample):
            units = by_site
        linear = self._stack([cause.linear for cause in given if cause is not sample.site_cause])
        self.projection = Projection.within(units, linear)
        self.rough = self._remove(effect)
        """The residual before trees."""
        self._has_own_slopes = False
        if not given:
            return
        self._add(additive := self._stack([*(cause.basis for cause in given), self._products_at_neighbours()]))
        self._add(joint := self._useful_products())
        if by_role and needs.own_slopes:
            shared = np.concatenate([additive, joint])
            room = min(len(sample) // len(units) // (ROWS_PER_SLOPE + 2) - len(linear), OWN_SLOPES)
            if len(own := self._differing(shared, room)):
                self._has_own_slopes = True
                self.projection = Projection.within(units, np.concatenate([linear, own]))
                self._add(shared)
        self._add(waves(self._fitted))

    @property
    def helped(self) -> Needs:
        return Needs(
            bool(mean_square(self.residual) < (1 - TREES_HELP) * mean_square(self.rough)), self._has_own_slopes
        )

    @cached_property
    def residual(self) -> Rows:
        return self._boosted(self.rough, self._fitted) if self.needs.trees else self.rough

    @cached_property
    def rough_spread(self) -> Rows:
        """The residual of the residual's size, in which a cause of the variance shows."""
        return self._remove(np.abs(self.residual))

    @cached_property
    def spread(self) -> Rows:
        return self._boosted(self.rough_spread, fitted_part(np.abs(self.residual), self.rough_spread), self._fitted)

    @cached_property
    def modifiers(self) -> Rows:
        """Functions of the given causes on which the effect of another may depend."""
        leads = self._stack([cause.simple[:1] for cause in self.given])
        shapes = self._stack([self.simple, products(leads, 6), waves(self._fitted, 3)])
        return np.concatenate([np.ones((1, len(self.sample)), np.float32), standardised(shapes)])

    @property
    def _fitted(self) -> Rows:
        return fitted_part(self._effect, self.rough)

    def _stack(self, parts: Sequence[Rows]) -> Rows:
        return np.concatenate([np.empty((0, len(self.sample)), np.float32), *parts])

    def _add(self, functions: Rows) -> None:
        if len(functions):
            self.projection = self.projection.adding(functions)
        self.rough = self._remove(self._effect)

    def _remove(self, row: Rows) -> Rows:
        # Twice, for float32 leaves a trace of what it removes.
        return self.projection.remove(self.projection.remove(row[None]))[0]

    def _differing(self, functions: Rows, room: int) -> Rows:
        """Where agents differ in more than their linear slopes, the functions that need a slope for each."""
        sample, residual, chosen = self.sample, self.rough, functions[:0]
        roles = sample.units(sample.role)
        left = Projection.within(roles, chosen).remove(functions)
        while len(chosen) < room and len(left) and mean_square(residual) > EXACT:
            scores = role_scores(sample, residual, left)
            if scores.z.max() < DIFFERING_Z:
                break
            order = np.argsort(-scores.gain)
            best, rest = np.split(order[: 2 * OWN_SLOPES], [min(SLOPES_AT_ONCE, room - len(chosen))])
            chosen, own = np.concatenate([chosen, functions[best]]), Projection.within(roles, left[best])
            residual, left, functions = own.remove(residual[None])[0], own.remove(left[rest]), functions[rest]
        return chosen

    def _products_at_neighbours(self) -> Rows:
        """Such as the flow from a neighbour, which is its queue times its action."""
        links = [cause.by_link for cause in self.given if cause.by_link is not None][:5]
        if len(links) < 2:
            return self._stack([])
        degree = self.sample.degree
        sums = sum_by_owner(np.stack([one * other for one, other in combinations(links, 2)]), degree)
        return standardised(np.concatenate([sums, sums / degree.clip(min=1).astype(np.float32)]))

    def _useful_products(self) -> Rows:
        """The pairs that follow the residual most closely, and all pairs and triples of the first causes' values."""
        first, second = np.triu_indices(len(self.simple), 1)
        best = np.argsort(-np.abs((self.simple * self.rough) @ self.simple.T)[first, second])[:PRODUCTS]
        leads = self._stack([cause.simple[:1] for cause in self.given])
        triples = [(one * two * three)[None] for one, two, three in combinations(leads[:5], 3)]
        pairs = self.simple[first[best]] * self.simple[second[best]]
        return standardised(self._stack([pairs, products(leads, 7), *triples]))

    def _boosted(self, left: Rows, *fitted: Rows) -> Rows:
        """The fitted values are inputs too, which makes a bend in a sum of causes one split."""
        variance = float(mean_square(left))
        if not self.given or variance < EXACT:
            return left
        inputs = np.concatenate([*(cause.bins for cause in self.given), self._group[None], binned(np.stack(fitted))]).T
        trees = HistGradientBoostingRegressor(
            learning_rate=0.5,
            max_iter=25,
            max_leaf_nodes=12,
            min_samples_leaf=30,
            early_stopping=True,
            validation_fraction=None,
            n_iter_no_change=1,
            tol=CHANCE_GAIN / len(left) / 2,
            random_state=0,
        )
        scale = np.sqrt(variance)
        return self._remove(left - scale * trees.fit(inputs, left / scale).predict(inputs))
