"""Picks the best of some choices on seeds that are not reported, then runs that one on the seeds that are."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hfmarl.runs.settings import Settings
from hfmarl.runs.settings_file import changed
from hfmarl.studies.compare_methods import Choice
from hfmarl.studies.trials import Measure, Trial, Trials

# Far from any seed that is reported, however many of those are asked for later.
SEED_OFFSET = 2**32
EVALUATION_DIVISOR = 4


@dataclass(frozen=True)
class Search:
    measure: Measure
    settings: Settings
    choices: Sequence[Choice]
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of `measure` that all choices share."""
    on: Callable[[int], Trial | None] = lambda seed: None
    """What a reported seed builds on. A search seed builds on the same, and draws all that follows afresh."""
    merit: Callable[[Any], float] = float
    seeds: int = 1

    def reported(self, choice: Choice, seed: int) -> Trial:
        return Trial(self.measure, changed(self.settings, {"seed": seed}), {**self.fixed, **choice}, self.on(seed))

    def tryouts(self, seeds: Sequence[int]) -> list[list[Trial]]:
        """[choice, search seed]. A lone choice needs none."""
        glance = {"simulation.evaluation_steps": -(-self.settings.simulation.evaluation_steps // EVALUATION_DIVISOR)}
        starts = [
            (changed(self.settings, {**glance, "seed": (seed + SEED_OFFSET) % 2**63}), self.on(seed))
            for seed in seeds[: self.seeds if self.choices[1:] else 0]
        ]
        return [
            [Trial(self.measure, settings, {**self.fixed, **choice}, on) for settings, on in starts]
            for choice in self.choices
        ]


@dataclass(frozen=True)
class Found:
    choice: Choice
    trials: Mapping[int, Trial]
    results: list[Any]
    """For each reported seed."""


def best_choices(trials: Trials, searches: Mapping[str, Search], seeds: Sequence[int]) -> dict[str, Choice]:
    """The trials of all searches are asked for together, to keep every core busy."""
    tryouts = {name: search.tryouts(seeds) for name, search in searches.items()}
    trials.complete([trial for rows in tryouts.values() for row in rows for trial in row])
    choices = {}
    for name, search in searches.items():
        results = map(trials.results, tryouts[name])
        merits = [-math.inf if None in row else sum(map(search.merit, row)) for row in results]
        choices[name] = search.choices[merits.index(max(merits))]
    return choices


def run_searches(trials: Trials, searches: Mapping[str, Search], seeds: Sequence[int]) -> dict[str, Found]:
    choices = best_choices(trials, searches, seeds)
    reported = {
        name: {seed: searches[name].reported(choice, seed) for seed in seeds} for name, choice in choices.items()
    }
    trials.complete([trial for by_seed in reported.values() for trial in by_seed.values()])
    return {name: Found(choices[name], runs, trials.results(list(runs.values()))) for name, runs in reported.items()}
