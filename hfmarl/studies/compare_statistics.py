"""A comparison's figures, from what each seed measured."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median_high
from typing import Any

import numpy as np

from hfmarl.studies.compare_methods import ORACLE, WINDOW
from hfmarl.studies.compare_search import Found

RESAMPLES = 10_000
Curve = Sequence[Mapping[str, float]]
"""Points with `episodes` and `reward`."""


@dataclass(frozen=True)
class Outcome:
    """Of one method. Each list has an entry for each seed."""

    rewards: Sequence[Sequence[float] | None]
    """In each target episode, or None if training diverged."""
    choice: Mapping[str, Any] = field(default_factory=dict)
    learning: Sequence[Curve] = ()
    bytes_sent: Sequence[Mapping[str, int]] = ()
    kept: Sequence[int] = ()
    """How many of an agent's variables the networks read."""

    @classmethod
    def of(cls, method: str, long_run: Found | None, adapted: Found | None) -> "Outcome":
        runs, choice = (long_run.results, long_run.choice) if long_run else ([], {})
        if method == ORACLE:
            return cls([curve and [final_reward(curve)] * WINDOW for curve in runs], choice, learning=runs)
        if adapted is None:
            return cls(runs)
        learning, sent, kept = ([run[part] for run in runs if run] for part in ("learning", "bytes", "kept"))
        at_sources = {f"source_{name}": value for name, value in choice.items()}
        return cls(adapted.results, at_sources | adapted.choice, learning, sent, kept)

    @property
    def diverged(self) -> bool:
        return None in self.rewards

    @property
    def means(self) -> list[float | None]:
        return [None if rewards is None else fmean(rewards) for rewards in self.rewards]


def bootstrap(values: Sequence[float | None], name: str = "reward") -> dict[str, float | None]:
    """The mean over seeds, with the percentile bootstrap's 95% interval where there are several.

    A seed that diverged leaves no figure, since the mean of the others would flatter the method.
    """
    if None in values:
        return {name: None, "low": None, "high": None}
    seeds = np.array(values, dtype=float)
    mean = float(seeds.mean())
    if len(seeds) < 2:
        return {name: mean, "low": None, "high": None}
    low, high = np.quantile(np.random.default_rng(0).choice(seeds, (RESAMPLES, len(seeds))).mean(1), (0.025, 0.975))
    return {name: mean, "low": min(float(low), mean), "high": max(float(high), mean)}


def lead(ahead: Sequence[float | None], behind: Sequence[float | None]) -> dict[str, float | None]:
    """Methods are scored on the same episodes within a seed, so their differences are paired."""
    pairs = zip(ahead, behind, strict=True)
    return bootstrap([None if first is None or second is None else first - second for first, second in pairs], "mean")


def mean_curve(curves: Sequence[Curve]) -> list[dict[str, Any]]:
    return [
        {
            **{axis: round(fmean(point[axis] for point in points)) for axis in points[0] if axis != "reward"},
            **bootstrap([point["reward"] for point in points]),
        }
        for points in zip(*curves, strict=True)
    ]


def method_figures(outcome: Outcome, oracle: Outcome | None) -> dict[str, Any]:
    figures: dict[str, Any] = {**bootstrap(outcome.means), "rewards": outcome.means, "choice": outcome.choice}
    if oracle:
        figures["regret"] = lead(oracle.means, outcome.means)
    if outcome.diverged:
        return figures
    if sent := outcome.bytes_sent:
        figures["bytes"] = {link: round(fmean(seed[link] for seed in sent)) for link in sent[0]}
        figures["kept_variables"] = outcome.kept
    if outcome.learning:
        figures["learning"] = mean_curve(outcome.learning)
    return {**figures, "adaptation": mean_curve([_as_curve(rewards) for rewards in outcome.rewards])}


def _as_curve(rewards: Sequence[float] | None) -> Curve:
    return [{"episodes": number, "reward": reward} for number, reward in enumerate(rewards or (), 1)]


def final_reward(curve: Curve) -> float:
    return curve[-1]["reward"]


def episodes_to_reach(level: float, curve: Curve | None) -> float:
    return next((point["episodes"] for point in curve or () if point["reward"] >= level), math.inf)


def catching_up(level: float, lfs: Outcome, chases: Found, oracle: Outcome | None) -> dict[str, Any]:
    """When a run from scratch first earns `level`: None if it never does. Either of a seed's two runs may."""

    def finite(episodes: float) -> float | None:
        return None if math.isinf(episodes) else episodes

    by_seed = [
        min(episodes_to_reach(level, _as_curve(short)), episodes_to_reach(level, chase))
        for short, chase in zip(lfs.rewards, chases.results, strict=True)
    ]
    finished = [chase for chase in chases.results if chase]
    in_bulk = [episodes_to_reach(level, curve) for curve in oracle.learning] if oracle else [math.inf]
    return {
        "reward": level,
        "episodes": finite(median_high(by_seed)),
        "by_seed": list(map(finite, by_seed)),
        "within": max((chase[-1]["episodes"] for chase in finished), default=0),
        "oracle_episodes": finite(median_high(in_bulk)),
        "curve": mean_curve(finished),
        "choice": chases.choice,
    }
