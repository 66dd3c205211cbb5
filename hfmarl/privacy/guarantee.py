"""A site's guarantee as a budget: what each batch costs, and the noise that this buys.

A cost is a part of the whole budget, which is μ² for Gaussian noise and ε for Laplace noise. Both add up.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hfmarl.privacy.accounting import epsilon_of, mu_of, pure_epsilon_of
from hfmarl.privacy.settings import Mechanism, PrivacySettings, Rule, Stage, Unit

GROUNDWORK: tuple[Stage, ...] = ("discovery", "discovery", "factors")
"""The releases before training: the survey, the moments and the factor levels."""
# Costs that add up to the budget may pass it by a rounding error. The noise's own margin is far larger.
WHOLE_BUDGET = 1 + 1e-9


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """(ε, δ) for replacing all that a site's followers recorded in one episode or, by device, in all of them."""

    epsilon: float
    delta: float
    followers_per_site: int
    unit: Unit = "episode"
    mechanism: Mechanism = "gaussian"
    shares: tuple[float, ...] = ()
    schedule: tuple[Rule, ...] = ()
    uploads: int = 1
    """The batches of training that a device's budget is spread over."""
    batches_per_round: int = 1

    @classmethod
    def of(
        cls, settings: PrivacySettings, *, followers_per_site: int, rounds: int, batches_per_round: int
    ) -> "Guarantee | None":
        if settings.epsilon == "off":
            return None
        return cls(
            epsilon=settings.epsilon,
            delta=0.0 if settings.mechanism == "laplace" else settings.delta,
            followers_per_site=followers_per_site,
            unit=settings.unit,
            mechanism=settings.mechanism,
            shares=tuple(settings.shares),
            schedule=tuple(settings.schedule),
            uploads=settings.uploads or rounds * batches_per_round,
            batches_per_round=batches_per_round,
        )

    @property
    def pure(self) -> bool:
        return self.mechanism == "laplace"

    @property
    def mu(self) -> float:
        return mu_of(epsilon=self.epsilon, delta=self.delta)

    def terms(self) -> dict[str, Any]:
        """All that the members of a site must agree on, and that a ledger is kept under."""
        extras = {
            "unit": self.unit != "episode" and self.unit,
            "mechanism": self.mechanism != "gaussian" and self.mechanism,
            "shares": list(self.shares),
            "schedule": [rule.model_dump(exclude_defaults=True) for rule in self.schedule],
        }
        basics = {"epsilon": self.epsilon, "delta": self.delta, "followers_per_site": self.followers_per_site}
        return basics | {name: value for name, value in extras.items() if value}

    def cost_of(self, epsilon: float) -> float:
        return epsilon / self.epsilon if self.pure else (mu_of(epsilon=epsilon, delta=self.delta) / self.mu) ** 2

    def epsilon_for(self, cost: float) -> float:
        if math.isclose(cost, 1, rel_tol=WHOLE_BUDGET - 1):
            return self.epsilon
        return cost * self.epsilon if self.pure else epsilon_of(mu=math.sqrt(cost) * self.mu, delta=self.delta)

    def epsilon_for_group(self, episodes: float, epsilon: float | None = None) -> float:
        """Of some episodes in one batch, where each alone has `epsilon`: they move its sum that many times as far."""
        cost = 1.0 if epsilon is None else self.cost_of(epsilon)
        return self.epsilon_for(cost if self.unit == "device" else cost * episodes ** (1 if self.pure else 2))

    @property
    def usual_cost(self) -> float:
        """Of a batch that no rule covers. An episode is in one batch only, so that batch may take everything."""
        return 1.0 if self.unit == "episode" else 1 / (self.uploads + len(GROUNDWORK))

    def cost(self, stage: Stage, site: str, slots: range = range(0), *, batches_before: int | None = None) -> float:
        """Of one batch. Without `slots` or `batches_before`, the rules that ask for them are passed over."""
        counted = stage == "training" and batches_before is not None
        round_number = (batches_before or 0) // self.batches_per_round + 1 if counted else 0
        allowed = [rule.epsilon for rule in self.schedule if rule.covers(stage, site, slots, round_number)]
        return self.cost_of(min(allowed)) if allowed else self.usual_cost

    @cached_property
    def parts(self) -> NDArray[np.float64]:
        """[follower] of a batch's cost, what each follower's release may take. A device releases all as one."""
        if self.unit == "device":
            return np.ones(self.followers_per_site)
        shares = np.array(self.shares) if self.shares else np.ones(self.followers_per_site)
        return shares / shares.sum()

    def uses_laplace(self, stage: Stage) -> bool:
        return self.pure or (self.mechanism == "mixed" and stage == "factors")

    def multiplier_for(self, cost: Any, stage: Stage = "training") -> Any:
        """The noise's scale over the clip norm, for one release of this cost (a number or an array).

        The 2 is there because replacing a record can move a clipped sum by twice the clip norm.
        """
        if self.pure:
            return 2 / (self.epsilon * cost)
        mu = self.mu * cost**0.5
        return 2 / (pure_epsilon_of(mu) if self.uses_laplace(stage) else mu)

    def noise_multiplier(self, *, releases: int = 1, cost: float | None = None) -> float:
        """2·√(m·E)/μ by default: for E releases from a batch of training, with equal shares, at the usual cost."""
        return float(self.multiplier_for((cost or self.usual_cost) * self.parts.mean() / releases))

    def precisions(self, site: str) -> list[float]:
        """[follower] the usual noise over each follower's own, which is what a head weights its uploads by.

        A follower's step has unit size whatever its noise, so this weights gradients by inverse variance.
        """
        noise = self.multiplier_for(self.cost("training", site) * self.parts)
        return (self.noise_multiplier() / noise).tolist()


def fingerprint(guarantee: Guarantee | None) -> str:
    """Equal for two members only if they keep the same guarantee."""
    return hashlib.sha256(json.dumps(guarantee and guarantee.terms()).encode()).hexdigest()
