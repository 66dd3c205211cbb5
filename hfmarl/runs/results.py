"""What a finished run leaves, whether it was simulated or deployed."""

from dataclasses import dataclass, field
from typing import Any

from hfmarl.causal.factors import Estimate
from hfmarl.federation.head import Head
from hfmarl.federation.schema import Schema
from hfmarl.runs import storage
from hfmarl.runs.directory import Run
from hfmarl.runs.metrics import Metrics
from hfmarl.runs.policy import save_policy
from hfmarl.runs.report import render_report
from hfmarl.runs.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Outcome:
    head: Head
    """The head whose policy the target site took."""
    factors: dict[str, Estimate]
    metrics: Metrics
    """Its last `target_reward` is the result."""
    baselines: dict[str, float]
    random_reward: float
    agent_steps: int
    episodes_per_site: int
    follower_updates: int
    train_seconds: float
    bytes_sent: dict[str, int]
    extras: dict[str, Any] = field(default_factory=dict)


def write_results(run: Run, outcome: Outcome) -> None:
    head, summary = outcome.head, _summary(run.settings, outcome)
    save_policy(
        run,
        head.schema,
        by_role=head.weights_by_role(),
        default=head.default_weights(),
        segments=head.segments,
        factors={site: estimate.mean for site, estimate in outcome.factors.items()},
        target=run.settings.target.name,
    )
    storage.write_atomically(run.path / "metrics.csv", outcome.metrics.to_csv())
    storage.write_atomically(run.path / "report.html", render_report(summary, outcome.metrics))
    storage.write_json(run.path / "summary.json", summary)


def _summary(settings: Settings, outcome: Outcome) -> dict[str, Any]:
    schema, reward = outcome.head.schema, outcome.metrics.series("target_reward")[-1]
    return {
        "scenario": settings.scenario.name,
        "seed": settings.seed,
        "schema": schema.digest,
        "rounds": settings.train.rounds,
        "episodes_per_site": outcome.episodes_per_site,
        "agent_steps": outcome.agent_steps,
        "follower_updates": outcome.follower_updates,
        "train_seconds": outcome.train_seconds,
        "target": {
            "name": settings.target.name,
            "reward": reward,
            "episode_return": reward * settings.scenario.episode_length,
            "random_reward": outcome.random_reward,
            "adaptation_episodes": settings.adapt.episodes,
        },
        "baselines": outcome.baselines,
        "acr": _acr_summary(schema),
        "masks": schema.masks,
        "factors": {site: _factor_summary(schema, estimate) for site, estimate in outcome.factors.items()},
        "bytes": outcome.bytes_sent,
        "privacy": settings.privacy_summary(),
        **outcome.extras,
    }


def _acr_summary(schema: Schema) -> dict[str, Any]:
    """`raw` and `kept` count the state inputs of one actor, over all its slots."""
    return {
        "raw": schema.slots[1] * len(schema.variables),
        "kept": schema.actor.direct.inputs,
        "kept_variables": [variable.name for variable in schema.kept],
        "dropped_variables": [variable.name for variable in schema.variables if variable not in schema.kept],
    }


def _factor_summary(schema: Schema, estimate: Estimate) -> dict[str, dict[str, float]]:
    """Each factor in the units of the variable whose level it is."""
    return {
        factor.name: {
            "estimate": factor.to_units(mean),
            "standard_error": error * (factor.high - factor.low) / 2,
        }
        for factor, mean, error in zip(
            schema.factors, estimate.mean.tolist(), estimate.variance.sqrt().tolist(), strict=True
        )
    }
