"""Parts of `summary.json`."""

from typing import Any

from hfmarl.causal.factors import Estimate
from hfmarl.federation.schema import Schema
from hfmarl.runs.settings import Settings


def privacy_summary(settings: Settings) -> dict[str, Any]:
    guarantee = settings.guarantee
    return {
        "epsilon": guarantee.epsilon if guarantee else None,
        "delta": guarantee.delta if guarantee else None,
        "unit": "episode" if guarantee else None,
        "followers_per_site": settings.scenario.agent_count,
        "noise_multiplier": guarantee.noise_multiplier(releases=settings.train.passes) if guarantee else 0.0,
    }


def acr_summary(schema: Schema) -> dict[str, Any]:
    """`raw` and `kept` count the state inputs of one actor, over all its slots."""
    return {
        "raw": schema.slots[1] * len(schema.variables),
        "kept": schema.actor.direct.inputs,
        "kept_variables": [variable.name for variable in schema.kept],
        "dropped_variables": [variable.name for variable in schema.variables if variable not in schema.kept],
    }


def factor_summary(schema: Schema, estimate: Estimate) -> dict[str, dict[str, float]]:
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
