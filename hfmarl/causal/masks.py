"""Finds which variable drives which, by linear conditional independence on pooled evidence.

An edge is dropped only when it is both insignificant and confidently small, with the noise counted in
the error. Noise can still hide an edge that is real but small, so `_spare` puts back what may be needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hfmarl.causal.evidence import Evidence
from hfmarl.causal.statistics import Columns
from hfmarl.worlds.contract import Layout

Masks = dict[str, tuple[str, ...]]
"""The parents of each next variable and of the reward."""

ACTION, REWARD, SITE, NEIGHBOUR = "action", "reward", "site", "neighbour."

# In standard errors. Hundreds of coefficients are tested, hence the high bar for significance.
SIGNIFICANT = 5.0
CONFIDENT = 3.0
# Effects below these, in standard deviations of the effect for one of the cause, count as none.
NEGLIGIBLE_EFFECT = 0.06
NEGLIGIBLE_SHIFT = 0.15
MINOR_SHARE_OF_SHIFT = 0.3
# A reward may be mostly chance, so its causes are measured against the part that can be explained.
NEGLIGIBLE_SHARE_OF_REWARD = 0.15
NEGLIGIBLE_MOVING = 0.05
NEGLIGIBLE_VARIANCE = 0.01
ROUNDING = 1e-6


@dataclass(frozen=True)
class Discovery:
    masks: Masks
    coefficients: Tensor
    """[cause, effect] of the linear transition model, zero where no edge is established."""
    cause_means: Tensor
    residual_variance: Tensor


def discover(sites: Sequence[Evidence], layout: Layout) -> Discovery:
    variables, columns = [variable.name for variable in layout.variables], Columns.of(layout)
    pool = Evidence.pooled(sites)
    causes = columns.causes
    constant = _constant_variables(pool, sites, columns)
    # Index of each cause's variable; all of a slot's action columns share the last index.
    kind = torch.arange(columns.per_slot).clamp(max=columns.variables).repeat(columns.slots)
    in_play = ~torch.cat([constant, torch.tensor([False])])[kind] & _possible_causes(layout)
    fit = _regress(pool, in_play.nonzero()[:, 0], causes)

    negligible = torch.full((columns.variables + 1,), NEGLIGIBLE_EFFECT, dtype=torch.float64)
    negligible[-1] = min(NEGLIGIBLE_EFFECT, NEGLIGIBLE_SHARE_OF_REWARD * float(fit.explained[-1].sqrt()))
    present = ~_is_nothing(fit.effects, fit.errors, negligible) & in_play[:, None]
    present[:, :-1] &= ~constant

    names = [*variables, ACTION]
    group = kind + (torch.arange(causes) >= columns.per_slot) * len(names)
    names += [NEIGHBOUR + name for name in names]
    edges = torch.zeros(len(names), present.shape[1]).index_add_(0, group, present.float()) > 0
    edges[: columns.variables, -1] |= _spare(edges, constant, noised=bool(pool.moved_noise > 0))
    to_units = fit.spread[causes:] / fit.spread[:causes, None]
    coefficients = fit.effects * to_units
    residual = fit.unexplained * fit.spread[causes:].square()
    # With every coefficient: many effects too small for an edge can add up to look like a shift.
    shifts = _shifting_effects(pool, sites, coefficients, fit.errors * to_units, residual)
    shifts[:-1] &= ~constant

    parents = torch.cat([edges, shifts[None]]).T.tolist()
    masks = {
        effect: tuple(name for name, is_parent in zip([*names, SITE], row, strict=True) if is_parent)
        for effect, row in zip([*variables, REWARD], parents, strict=True)
    }
    # An edge that noise left in has a coefficient made of noise, which would bend the factors.
    established = fit.effects.abs() > SIGNIFICANT * (fit.errors + ROUNDING)
    return Discovery(masks, coefficients * edges[group] * established, pool.mean[:causes], residual)


def _possible_causes(layout: Layout) -> Tensor:
    """[cause] False for a slot or an action that no agent has. Such a column would hold nothing but noise."""
    variables = torch.ones(len(layout.agents), len(layout.variables), dtype=torch.bool)
    own = torch.cat([variables, layout.actions.existing_columns(layout.action_mask)], 1)
    return (own[layout.neighbours] & (layout.neighbours >= 0)[:, :, None]).any(0).flatten()


def _spare(edges: Tensor, constant: Tensor, *, noised: bool) -> Tensor:
    """Variables to count among the reward's causes although no edge was found, for edges [cause, effect].

    Under random actions a needed variable can have almost no effect of its own: one bit of a queue that
    is seldom empty. So under noise only a variable with no tie to another, or to an action, can go.
    """
    count = len(constant)
    by_kind = edges.view(2, count + 1, -1).any(0)
    ties = by_kind[:, :count] & ~torch.eye(count + 1, count, dtype=torch.bool)
    tied = ties.any(0) | ties[:count].any(1)
    if not by_kind[:count, -1].any():
        return tied if tied.any() else ~constant
    return tied & noised


def _is_nothing(estimate: Tensor, error: Tensor, negligible: Tensor | float) -> Tensor:
    size, error = estimate.abs(), error + ROUNDING
    return (size < SIGNIFICANT * error) & (size + CONFIDENT * error < negligible)


def _constant_variables(pool: Evidence, sites: Sequence[Evidence], columns: Columns) -> Tensor:
    """Variables that stay the same within an episode, between episodes and between sites."""
    own = slice(columns.variables)
    variance, variance_noise = pool.covariance.diagonal()[own], pool.covariance_noise.diagonal()[own]
    constant = _is_nothing(pool.moved, pool.moved_noise.sqrt(), NEGLIGIBLE_MOVING)
    constant &= _is_nothing(variance, variance_noise.sqrt(), NEGLIGIBLE_VARIANCE)
    for site in sites:
        constant &= _is_nothing((site.mean - pool.mean)[own], site.mean_noise[own].sqrt(), NEGLIGIBLE_SHIFT)
    return constant


@dataclass(frozen=True)
class _Fit:
    """A regression of all effects on all causes, in standard deviations."""

    spread: Tensor
    effects: Tensor
    errors: Tensor
    explained: Tensor
    unexplained: Tensor


def _regress(pool: Evidence, used: Tensor, causes: int) -> _Fit:
    floor = CONFIDENT * pool.covariance_noise.diagonal().sqrt() + ROUNDING**2
    spread = torch.maximum(pool.covariance.diagonal(), floor).sqrt()
    scales = spread[:, None] * spread
    correlation, noise = (pool.covariance / scales)[used], (pool.covariance_noise / scales.square())[used]
    eigenvalues, eigenvectors = torch.linalg.eigh(correlation[:, used])
    inverse = eigenvectors / eigenvalues.clamp(min=ROUNDING) @ eigenvectors.T
    effects = inverse @ correlation[:, causes:]
    explained = (effects * correlation[:, causes:]).sum(0).clamp(0, 1)
    # First-order error: sampling, noise in the cause-effect moments, and noise in the cause-cause ones.
    variance = inverse.diagonal()[:, None] * (1 - explained) / pool.transitions
    variance += inverse.square() @ (noise[:, causes:] + noise[:, used] @ effects.square())

    def for_all_causes(values: Tensor) -> Tensor:
        return values.new_zeros(causes, values.shape[1]).index_copy_(0, used, values)

    beyond_chance = (explained - variance.sum(0)).clamp(min=0)
    return _Fit(spread, for_all_causes(effects), for_all_causes(variance.sqrt()), beyond_chance, 1 - beyond_chance)


def _shifting_effects(
    pool: Evidence, sites: Sequence[Evidence], coefficients: Tensor, errors: Tensor, residual: Tensor
) -> Tensor:
    """Effects whose level may differ between sites by more than their causes explain."""
    causes = len(coefficients)
    spread = pool.covariance.diagonal()[causes:].clamp(min=0).sqrt()
    if len(sites) == 1:
        return torch.zeros(len(residual), dtype=torch.bool)
    sizes, variances = [], []
    for site in sites:
        gap = site.mean - pool.mean
        sizes.append((gap[causes:] - gap[:causes] @ coefficients).abs())
        noise = site.mean_noise[causes:] + site.mean_noise[:causes] @ coefficients.square()
        variances.append(noise + gap[:causes].square() @ errors.square() + residual / site.transitions)
    size, error = torch.stack(sizes), torch.stack(variances).sqrt()
    possibly_large = size + CONFIDENT * error > NEGLIGIBLE_SHIFT * spread + ROUNDING
    # A linear model's misfit makes every effect shift a little, so a small shift must also be among the largest.
    certain = torch.where(size > SIGNIFICANT * error + ROUNDING, size / (spread + ROUNDING), 0.0)
    return (possibly_large | (certain > MINOR_SHARE_OF_SHIFT * certain.max())).any(0)
