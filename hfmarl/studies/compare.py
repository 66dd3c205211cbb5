"""GSAC against its baselines at a site that none of them trained at, over several seeds."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import Field

from hfmarl.errors import UserError
from hfmarl.runs.settings import Settings
from hfmarl.runs.settings_file import Overrides, PathLike, changed, load_settings
from hfmarl.section import Section, validate
from hfmarl.simulation.job import Progress
from hfmarl.simulation.memory import require_memory
from hfmarl.studies import compare_sources as sources
from hfmarl.studies import compare_target as at_target
from hfmarl.studies.compare_files import write_comparison
from hfmarl.studies.compare_methods import (
    CHASE_CHOICES,
    ESTIMATING_CHOICES,
    FT,
    GSAC,
    LEARNING_CHOICES,
    LFS,
    MTL,
    NO_ACR,
    ORACLE,
    TABULAR,
    WINDOW,
    Choice,
    method_names,
)
from hfmarl.studies.compare_statistics import Curve, Outcome, catch_up, episodes_to_reach, method_figures
from hfmarl.studies.tabular import discrete_variables
from hfmarl.studies.trials import Trial, Trials, new_folder, open_trials
from hfmarl.worlds.registry import build_scenario

SEEDS, SEARCH_SEEDS = 3, 2
# Far from any seed that is reported, however many of those are asked for later.
SEARCH_SEED_OFFSET = 2**32
SEARCH_GLANCE_DIVISOR = 4

TrialFor = Callable[[Settings, int, Choice], Trial]
"""From the target's settings, the seed of the source training to start from, and a choice."""


class Plan(Section):
    study: Literal["compare"] = "compare"
    settings: Settings
    methods: list[str]
    seeds: int = Field(ge=1, le=1000)


def compare(
    scenario: PathLike,
    overrides: Overrides = (),
    *,
    methods: Sequence[str] = (),
    seeds: int = SEEDS,
    seed: int | None = None,
    out: PathLike | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Score each method on its first 30 target episodes, and return what `summary.json` in `out` then holds.

    Runs that `out` holds already are not run again.
    """
    settings = load_settings(scenario, overrides, seed)
    plan = {"settings": settings.model_dump(), "methods": [methods] if isinstance(methods, str) else list(methods)}
    folder = Path(out) if out is not None else new_folder(settings, "compare")
    return run_comparison({**plan, "seeds": seeds}, folder, progress)


def run_comparison(values: dict[str, Any], folder: Path, progress: Progress | None) -> dict[str, Any]:
    plan = validate(Plan, values)
    require_memory(changed(plan.settings, {"simulation.threads": 1}))
    methods = workable_methods(plan.settings, plan.methods)
    with open_trials(folder, plan.model_dump(), plan.settings, progress) as trials:
        summary = Comparison(trials, plan.settings, plan.seeds).summary(methods)
        write_comparison(folder, summary)
    return {**summary, "folder": str(folder)}


def workable_methods(settings: Settings, asked: Sequence[str]) -> list[str]:
    scenario = build_scenario(settings.scenario)
    methods, layout = method_names(asked, list(at_target.controllers(scenario))), scenario.layout
    if TABULAR in methods:
        if layout.action_bounds or not discrete_variables(layout, scenario.world(settings.sources[:1])):
            raise UserError(f"tabular needs discrete states and actions, which {settings.scenario.name} lacks.")
        if settings.guarantee:
            raise UserError("tabular adds no noise, so it cannot honour an ε. Compare with --set privacy.epsilon=off.")
    return methods


class Comparison:
    """Trials at the sources do not depend on the target that is asked about, so all targets share them."""

    def __init__(self, trials: Trials, settings: Settings, seeds: int) -> None:
        self._trials, self._settings = trials, settings
        self._seeds = [(settings.seed + index) % 2**63 for index in range(seeds)]
        self._controllers = at_target.controllers(build_scenario(settings.scenario))

    def summary(self, methods: Sequence[str], target: Any = None, *, chase: bool = True) -> dict[str, Any]:
        """`target` takes the place of `sites.target`. Without `chase`, LFS does not go on to catch up."""
        here = self._settings if target is None else changed(self._settings, {"sites.target": target})
        # The long runs go first and all at once, to keep every core busy.
        long_runs = [self._long_run(method, here, seed) for method in methods for seed in self._seeds]
        self._trials.results([run for run in long_runs if run])
        outcomes = {method: self._outcome(method, here) for method in methods}
        figures = {method: method_figures(outcome, outcomes.get(ORACLE)) for method, outcome in outcomes.items()}
        level = figures.get(GSAC, {}).get("reward")
        chased = chase and LFS in methods
        return {
            "study": "compare",
            "scenario": here.scenario.name,
            "target": {"name": here.target.name, "factors": here.target.factors},
            "episodes": WINDOW,
            "episodes_per_site": here.episodes_per_site,
            "seeds": self._seeds,
            "privacy": here.privacy_summary(),
            "methods": figures,
            "catch_up": self._catch_up(here, level, outcomes) if chased and level is not None else None,
        }

    def _outcome(self, method: str, here: Settings) -> Outcome:
        runs = self._trials.results([run for seed in self._seeds if (run := self._long_run(method, here, seed))])
        if method == ORACLE:
            return Outcome([curve and [curve[-1]["reward"]] * WINDOW for curve in runs], learning=runs)
        if method == TABULAR:
            return Outcome(runs)
        choices, trial_for = self._search_space(method)
        choice = self._best(here, choices, trial_for, fmean, SEARCH_SEEDS)
        rewards = self._reported(here, trial_for, choice)
        return Outcome(rewards, choice, [run["learning"] for run in runs if run], [run["bytes"] for run in runs if run])

    def _search_space(self, method: str) -> tuple[list[Choice], TrialFor]:
        if method in self._controllers:
            choices = [{"variant": variant} for variant in range(len(self._controllers[method]))]
            return choices, lambda here, _, choice: Trial(at_target.controlled, here, {"name": method, **choice})
        start = self._discovered if method == LFS else partial(self._trained, method)
        estimates = method in (GSAC, NO_ACR)
        measure = at_target.estimating if estimates else at_target.learning
        choices = ESTIMATING_CHOICES if estimates else LEARNING_CHOICES
        return choices, lambda here, seed, choice: Trial(measure, here, choice, start(seed))

    def _best(
        self, here: Settings, choices: Sequence[Choice], trial_for: TrialFor, merit: Callable[[Any], float], seeds: int
    ) -> Choice:
        """Search seeds draw other target episodes and noise than any reported seed. They reuse source training."""
        if len(choices) == 1:
            return choices[0]
        glance = {"simulation.evaluation_steps": -(-here.simulation.evaluation_steps // SEARCH_GLANCE_DIVISOR)}
        searches = [
            (changed(here, {**glance, "seed": (seed + SEARCH_SEED_OFFSET) % 2**63}), seed)
            for seed in self._seeds[:seeds]
        ]
        results = iter(self._trials.results([trial_for(*search, choice) for choice in choices for search in searches]))
        merits = [
            sum(-math.inf if (result := next(results)) is None else merit(result) for _ in searches) for _ in choices
        ]
        return choices[merits.index(max(merits))]

    def _reported(self, here: Settings, trial_for: TrialFor, choice: Choice) -> list[Any]:
        return self._trials.results([trial_for(changed(here, {"seed": seed}), seed, choice) for seed in self._seeds])

    def _catch_up(self, here: Settings, level: float, outcomes: dict[str, Outcome]) -> dict[str, Any]:
        def trial_for(settings: Settings, seed: int, choice: Choice) -> Trial:
            return Trial(at_target.chasing, settings, choice, self._discovered(seed))

        def merit(curve: Curve) -> float:
            """Positive for a run that catches up, the more so the sooner. Otherwise, minus its smallest gap."""
            episodes = episodes_to_reach(level, curve)
            return 1 / episodes if episodes < math.inf else max(point["reward"] for point in curve) - level

        choice = self._best(here, CHASE_CHOICES, trial_for, merit, seeds=1)
        curves = self._reported(here, trial_for, choice)
        return {**catch_up(level, outcomes[LFS], curves, outcomes.get(ORACLE)), "choice": choice}

    def _long_run(self, method: str, here: Settings, seed: int) -> Trial | None:
        if method in (ORACLE, TABULAR):
            measure = at_target.oracle if method == ORACLE else at_target.tabular
            return Trial(measure, changed(here, {"seed": seed}), on=self._discovered(seed))
        return self._trained(method, seed) if method in (GSAC, NO_ACR, MTL, FT) else None

    def _discovered(self, seed: int, *, acr: bool = True) -> Trial:
        changes = {"seed": seed} if acr else {"seed": seed, "model.acr": False}
        return Trial(sources.discovered, changed(self._settings, changes))

    def _trained(self, method: str, seed: int) -> Trial:
        groundwork = self._discovered(seed, acr=method != NO_ACR)
        return Trial(sources.trained, groundwork.settings, {"method": method}, groundwork)
