"""A possible cause as functions of it, in which a mechanism of any shape leaves a trace.

Arrays are [function, transition].
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float32]
Values = NDArray[np.floating]
Indices = NDArray[np.int64]

MAX_LEVELS = 10
SIMPLE_LEVELS = 8
WAVES = 9
SLOTS = 4
BINS = 250
FLAT = 1e-10


@dataclass(frozen=True, eq=False)
class Cause:
    name: str
    raw: Rows
    """What trees split on."""
    basis: Rows
    """Standardised functions for an additive model, the plainest first."""
    simple: Rows
    """The few functions that are multiplied with those of other causes."""
    linear: Rows
    """The functions whose slope may differ from agent to agent."""
    by_link: Rows | None = None
    """[link] for a cause among the neighbours, its value at each of them."""

    @cached_property
    def bins(self) -> Rows:
        return binned(self.raw)


def binned(rows: Rows) -> Rows:
    """Quantile bins. The trees would make their own, but slowly, and again for every fit."""
    edges = np.sort(rows, axis=1)[:, :: rows.shape[1] // BINS + 1]
    return np.array([np.searchsorted(np.unique(at), row) for at, row in zip(edges, rows, strict=True)], np.float32)


def standardised(rows: Values) -> Rows:
    """Mean 0 and variance 1. Constant rows are left out."""
    centred = (rows - rows.mean(1, keepdims=True)).astype(np.float32, copy=False)
    variance = mean_square(centred)
    return centred[variance > FLAT] / np.sqrt(variance[variance > FLAT, None])


def mean_square(rows: Rows) -> Rows:
    return np.einsum("...n,...n->...", rows, rows) / rows.shape[-1]


def tamed(values: Values) -> NDArray[np.float64]:
    """Standardised, with wild outliers pulled in: least squares would fit little else."""
    # A far cluster may be too large to clip, so the empty stretch before it is shortened.
    levels, bulk = np.unique(values), np.ptp(np.quantile(values, [0.05, 0.95]))
    if 0 < bulk < np.diff(levels).max(initial=0):
        values = np.cumsum(np.diff(levels, prepend=levels[0]).clip(max=bulk))[np.searchsorted(levels, values)]
    low, high = np.quantile(values, [0.005, 0.995])
    values = values.clip(2 * low - high, 2 * high - low) if high > low else values
    return (values - values.mean()) / (values.std() or 1.0)


def waves(values: Values, count: int = WAVES) -> Rows:
    """Cosines over a scale halfway between rank and value, which resolves both the bulk and the tails."""
    knots = np.unique(np.concatenate([np.sort(values[::7])[:: len(values) // 224 + 1], [values.min(), values.max()]]))
    place = np.linspace(0, 1, len(knots)) + (knots - knots[0]) / ((knots[-1] - knots[0]) or 1)
    angle = np.interp(values, knots, place * np.pi / 2).astype(np.float32)
    return np.cos(np.arange(1, count + 1, dtype=np.float32)[:, None] * angle)


def indicators(values: Values | Indices) -> Rows:
    """One for each level, the commonest first. Of two levels, one says it all."""
    levels, counts = np.unique(values, return_counts=True)
    levels = levels[np.argsort(-counts, kind="stable")][: 1 if len(levels) == 2 else None]
    return (values == levels[:, None]).astype(np.float32)


def _expand(values: Values, count: int = WAVES, *, labelled: bool = False) -> tuple[Rows, int]:
    """Functions of one variable, and how many of them are simple."""
    levels = len(np.unique(values))
    if labelled or levels <= 2:
        return indicators(values), SIMPLE_LEVELS
    line = values.astype(np.float32)[None]
    if levels <= MAX_LEVELS:
        return np.concatenate([line, indicators(values)]), SIMPLE_LEVELS
    wavy = waves(values, count)
    return np.concatenate([line, wavy[1:], wavy[:1], line**2]), 3


def own_cause(name: str, values: Values, *, labelled: bool) -> Cause:
    functions, simple = _expand(values, labelled=labelled)
    basis = standardised(functions)
    linear = simple if labelled or simple == SIMPLE_LEVELS else 1
    return Cause(name, values.astype(np.float32)[None], basis, basis[:simple], basis[:linear])


def sum_by_owner(by_link: Rows, degree: Indices, operation: np.ufunc = np.add) -> Rows:
    """[function, link] to [function, transition]. An agent with no neighbour gets 0."""
    totals = np.zeros((len(by_link), len(degree)), np.float32)
    totals[:, degree > 0] = operation.reduceat(by_link, (np.cumsum(degree) - degree)[degree > 0], axis=1)
    return totals


def neighbour_cause(name: str, values: Values, degree: Indices, *, labelled: bool) -> Cause:
    """From each neighbour's value, end to end. Sums and extremes need no order of slots, and take any degree."""
    functions, simple = _expand(values, labelled=labelled)
    sums = sum_by_owner(functions, degree)
    means: Rows = np.divide(sums, degree.clip(min=1), dtype=np.float32)
    extremes = np.concatenate([sum_by_owner(functions[:1], degree, pick) for pick in (np.maximum, np.minimum)])
    uneven = degree.min() < degree.max()
    summaries = [means[0], *extremes, *([sums[0]] if uneven else [])]
    # One neighbour may matter more than the rest, as the one upstream does.
    slot = np.arange(min(degree.max(), SLOTS))[:, None]
    slots = functions[0, (np.cumsum(degree) - degree + slot).clip(max=len(values) - 1)] * (slot < degree)
    basis = [means, *(_expand(summary.round(5), 4)[0] for summary in summaries), slots]
    if uneven:
        basis.append(sums)
    if simple == SIMPLE_LEVELS:
        basis.append((sums[1:simple] > 0).astype(np.float32))
    return Cause(
        name,
        raw=np.concatenate([np.stack(summaries), (sums if uneven else means)[1:simple]]),
        basis=standardised(np.concatenate(basis)),
        simple=standardised(np.concatenate([means[:simple], extremes])),
        linear=standardised(np.concatenate([means[:1], slots])),
        by_link=functions[0] - functions[0].mean(),
    )
