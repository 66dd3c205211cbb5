"""Exact accounting by Gaussian differential privacy (Dong, Roth and Su, 2022). Every solve errs on the safe side."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from scipy.special import log_ndtr, ndtr, ndtri, ndtri_exp


def delta_of(*, mu: float, epsilon: float) -> float:
    """δ = Φ(μ/2 − ε/μ) − e^ε · Φ(−μ/2 − ε/μ), the exact curve of a μ-GDP mechanism."""
    first = float(log_ndtr(mu / 2 - epsilon / mu))
    second = epsilon + float(log_ndtr(-mu / 2 - epsilon / mu))
    return -math.exp(first) * math.expm1(min(second - first, 0.0))


@lru_cache(4096)
def mu_of(*, epsilon: float, delta: float) -> float:
    """The largest μ whose curve stays within (ε, δ)."""
    return _last_safe(lambda mu: delta_of(mu=mu, epsilon=epsilon) <= delta, safe=0.0, unsafe=20 + 2 * epsilon)


def epsilon_of(*, mu: float, delta: float) -> float:
    """The smallest ε that a μ-GDP mechanism meets at δ."""
    if mu == 0 or delta_of(mu=mu, epsilon=0.0) <= delta:
        return 0.0
    return _last_safe(lambda epsilon: delta_of(mu=mu, epsilon=epsilon) <= delta, safe=mu * (mu / 2 + 40), unsafe=0.0)


def _last_safe(holds: Callable[[float], bool], *, safe: float, unsafe: float) -> float:
    """Bisection to the last bit. A general root finder may stop on either side, and takes long to import."""
    while (middle := (safe + unsafe) / 2) not in (safe, unsafe):
        safe, unsafe = (middle, unsafe) if holds(middle) else (safe, middle)
    return safe


def mu_of_pure(epsilon: float) -> float:
    """μ = −2Φ⁻¹(1/(1 + e^ε)): what a pure ε release costs in a Gaussian ledger."""
    return -2 * float(ndtri_exp(-epsilon - math.log1p(math.exp(-epsilon))))


def pure_epsilon_of(mu: Any) -> Any:
    """The inverse of `mu_of_pure`, for a number or an array."""
    return log_ndtr(mu / 2) - log_ndtr(-mu / 2)


def best_guess(*, mu: float) -> float:
    """Φ(μ/2): how often the best attacker tells two equally likely records apart."""
    return float(ndtr(mu / 2))


def best_detection(*, mu: float, false_alarms: float) -> float:
    """Φ(Φ⁻¹(α) + μ): how often the best attacker spots a record, when it may be wrong at a rate α."""
    return float(ndtr(ndtri(false_alarms) + mu))
