"""Finds the masks of a log: draws a sample of its transitions, and searches for each effect's parents."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from hfmarl.causal.logged.causes import Cause, indicators, mean_square, neighbour_cause, own_cause, standardised, tamed
from hfmarl.causal.logged.regression import Fit, Needs
from hfmarl.causal.logged.sample import BLOCKS, ROWS_PER_UNIT, Sample
from hfmarl.causal.logged.screening import Screen
from hfmarl.causal.logged.search import Search
from hfmarl.causal.masks import ACTION, NEIGHBOUR, REWARD, SITE, Masks
from hfmarl.errors import UserError
from hfmarl.runs.logs import Column, Indices
from hfmarl.runs.tables import listing
from hfmarl.runs.transitions import Transitions

# The chance of any false edge in the whole result, shared equally among the tests.
FALSE_EDGE_CHANCE = 0.05
# Time grows with transitions × effects, so a wider log gets a smaller sample.
SAMPLE_CELLS = 280_000
SAMPLE_RANGE = (20_000, 50_000)
THREADS = 2
MAX_LINKS = 1_000_000
MAX_SITES = 100
MAX_ROLES = 250
LABELS_SEARCHED = 7
FEW_TRANSITIONS = 5000
FEW_STEPS = 60
# The logging policy leaves less than this share of the action's variance to chance.
NO_EXPLORATION = 0.02
POLICY_INPUTS = 6

Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Finding:
    masks: Masks
    untested: list[str]
    """State variables that vary in the log, though not in a way that could show what they cause."""
    sampled: int
    notes: list[str]


def find_masks(transitions: Transitions, seed: int, progress: Progress) -> Finding:
    log, notes = transitions.log, []
    columns = {**log.states, ACTION: log.action}
    # What never changes for an agent says who the agent is, and every test is given that already.
    fixed = [name for name, column in columns.items() if _fixed_for_each(log.agent, column)]
    sample, rows = _sample(transitions, {name: columns[name] for name in columns if name not in fixed}, seed)
    names = [cause.name for cause in sample.causes]
    constant = [name for name in fixed if np.nanmin(columns[name].values) == np.nanmax(columns[name].values)]
    untested = [name for name in log.states if name not in (*names, *constant)]
    if idle := [name for name in fixed if name not in untested]:
        notes.append(f"These never change for an agent, so no log can show what they cause: {listing(idle)}.")
    if untested:
        notes.append(
            f"These are kept untested, since no agent's value changes in the transitions sampled: {listing(untested)}."
        )
    if len(log.sites) == 1:
        notes.append("The log has one site, so no shift between sites can show.")
    if len(log.sites) > MAX_SITES:
        notes.append(f"The sample holds {MAX_SITES} of the {len(log.sites):,} sites.")
    if len(rows) < FEW_TRANSITIONS:
        notes.append(f"With under {FEW_TRANSITIONS:,} transitions, weak causes are likely to be missed.")
    elif (steps := len(np.unique(sample.moment))) < FEW_STEPS:
        notes.append(f"With {steps} steps in all, causes that all agents share are likely to be missed.")

    effects = {**log.states, REWARD: log.reward}
    level = FALSE_EDGE_CHANCE / (len(effects) * max(len(names), 1) * 2)
    screen = Screen(sample) if sample.causes else None

    def parents_of(name: str) -> tuple[str, ...]:
        now = effects[name].values[rows]
        then = now if name == REWARD else effects[name].values[log.following[rows]]
        if name != REWARD and np.ptp(then) and (now == then).all():
            return (name,)
        if screen is None:
            return ()
        found = {
            cause.name
            for effect, past in _as_numbers(then, now, effects[name])
            for cause in Search(sample, screen, effect, None if name == REWARD else past, level).parents()
        }
        return tuple(cause for cause in names if cause in found)

    masks: Masks = {}
    # The matrices are small, so it is effects that run side by side, each on one thread.
    with threadpool_limits(1), ThreadPoolExecutor(THREADS, initializer=threadpool_limits, initargs=(1,)) as pool:
        progress("Finding causes", 0, len(effects))
        for name, parents in zip(effects, pool.map(parents_of, effects), strict=True):
            masks[name] = parents
            progress("Finding causes", len(masks), len(effects))
        if _action_is_determined(sample):
            notes.append(
                "The logged actions all but follow from the states, so an action's effects cannot be told from "
                "those of the states behind it. Log some random actions too."
            )
    return Finding(masks, untested, len(rows), notes)


def _as_numbers(then: np.ndarray, now: np.ndarray, column: Column) -> list[tuple[np.ndarray, np.ndarray]]:
    """An effect and its past. Labels have no mean, so each of the commonest is an effect of its own."""
    if not column.labels:
        both = tamed(np.concatenate([then, now]))
        return [(both[: len(then)], both[len(then) :])] if np.ptp(both[: len(then)]) else []
    labels, counts = np.unique(then, return_counts=True)
    commonest = labels[np.argsort(-counts, kind="stable")][:-1][:LABELS_SEARCHED]
    return [((then == label).astype(float), (now == label).astype(float)) for label in commonest]


def _fixed_for_each(agent: Indices, column: Column) -> bool:
    known = ~np.isnan(column.values)
    one_value = np.zeros(agent.max() + 1)
    one_value[agent[known]] = column.values[known]
    return bool((one_value[agent] == column.values)[known].all())


def _action_is_determined(sample: Sample) -> bool:
    action = next((cause for cause in sample.causes if cause.name == ACTION), None)
    if action is None:
        return False
    states = [cause for cause in sample.causes if cause.name.removeprefix(NEIGHBOUR) != ACTION]
    effect = action.simple[0]
    closest = sorted(states, key=lambda cause: -np.abs(cause.basis @ effect).max())[:POLICY_INPUTS]
    return bool(mean_square(Fit(sample, effect, closest, Needs(own_slopes=False)).residual) < NO_EXPLORATION)


def _choose(transitions: Transitions, random: np.random.Generator) -> Indices:
    log, rows = transitions.log, transitions.rows
    mean_degree = np.diff(transitions.adjacency.indptr)[log.agent[rows]].mean()
    wanted = int(np.clip(min(SAMPLE_CELLS / (len(log.states) + 1), MAX_LINKS / (mean_degree + 1)), *SAMPLE_RANGE))
    if len(log.sites) > MAX_SITES:
        sites = np.unique(log.site[rows])
        rows = rows[np.isin(log.site[rows], random.permutation(sites)[:MAX_SITES])]
        if len(rows) < 2 * BLOCKS:
            raise UserError(
                f"{log.path} has too little data for each site: {MAX_SITES} of its {len(log.sites):,} sites give "
                f"{len(rows)} transitions, and {2 * BLOCKS} are needed. Check the site column, or log more steps."
            )
    # Many transitions of some agents, and not a few of each: then agents may differ without misleading the tests.
    agents = random.permutation(len(log.agents))
    enough = np.searchsorted(np.bincount(log.agent[rows], minlength=len(agents))[agents].cumsum(), wanted) + 1
    rows = rows[np.isin(log.agent[rows], agents[: max(enough, MAX_ROLES)])]
    return np.sort(random.choice(rows, min(wanted, len(rows)) // BLOCKS * BLOCKS, replace=False))


def _sample(transitions: Transitions, columns: dict[str, Column], seed: int) -> tuple[Sample, Indices]:
    log, random = transitions.log, np.random.default_rng(seed)
    rows = _choose(transitions, random)
    block = np.repeat(random.permutation(BLOCKS), len(rows) // BLOCKS)
    agent, site = log.agent[rows], log.site[rows]
    degree = transitions.neighbours(rows)[1]
    role = agent if len(np.unique(agent)) * ROWS_PER_UNIT <= len(rows) else degree
    order = np.lexsort((site, role, degree))
    rows, block, site, role = rows[order], block[order], site[order], role[order]
    neighbours, present = transitions.neighbours(rows)

    own, others = [], []
    for name, column in columns.items():
        values, labelled = column.values[np.concatenate([rows, neighbours])], bool(column.labels)
        values = values if labelled else tamed(values)
        own.append(own_cause(name, values[: len(rows)], labelled=labelled))
        # What all agents share, such as the hour, is the agent's own.
        if (values[len(rows) :] != np.repeat(values[: len(rows)], present)).any():
            others.append(neighbour_cause(NEIGHBOUR + name, values[len(rows) :], present, labelled=labelled))
    causes, site_cause = [cause for cause in (*own, *others) if len(cause.simple)], None
    if np.ptp(site):
        basis = standardised(indicators(site))
        causes.append(site_cause := Cause(SITE, site.astype(np.float32)[None], basis, basis[:8], basis[:8]))
    role = np.cumsum(np.diff(role, prepend=role[0]) != 0)
    return Sample(causes, site_cause, present, role, site, block, transitions.moment[rows]), rows
