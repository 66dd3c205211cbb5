"""Exact accounting for Gaussian noise, by Gaussian differential privacy (Dong, Roth and Su, 2022)."""

import math
from dataclasses import dataclass

from scipy.optimize import brentq
from scipy.special import log_ndtr

from hfmarl.privacy.settings import PrivacySettings


def delta_of(*, mu: float, epsilon: float) -> float:
    """δ = Φ(μ/2 − ε/μ) − e^ε · Φ(−μ/2 − ε/μ), the exact curve of a μ-GDP mechanism."""
    first = float(log_ndtr(mu / 2 - epsilon / mu))
    second = epsilon + float(log_ndtr(-mu / 2 - epsilon / mu))
    return -math.exp(first) * math.expm1(min(second - first, 0.0))


def mu_of(*, epsilon: float, delta: float) -> float:
    """The largest μ whose curve stays within (ε, δ)."""
    return math.exp(brentq(lambda log_mu: delta_of(mu=math.exp(log_mu), epsilon=epsilon) - delta, -20, 10))


def epsilon_of(*, mu: float, delta: float) -> float:
    """The smallest ε that a μ-GDP mechanism meets at δ."""
    if delta_of(mu=mu, epsilon=0.0) <= delta:
        return 0.0
    return brentq(lambda epsilon: delta_of(mu=mu, epsilon=epsilon) - delta, 0, mu * (mu / 2 + 40))


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """(ε, δ) for replacing everything that all followers of a site recorded in one episode."""

    epsilon: float
    delta: float
    followers_per_site: int

    @classmethod
    def of(cls, settings: PrivacySettings, *, followers_per_site: int) -> "Guarantee | None":
        if settings.epsilon == "off":
            return None
        return cls(epsilon=settings.epsilon, delta=settings.delta, followers_per_site=followers_per_site)

    def noise_multiplier(self, *, releases: int = 1) -> float:
        """Noise over clip norm, 2·√(m·E)/μ, when each of m followers makes E releases from an episode.

        The 2 is there because replacing an episode can move a clipped sum by twice the clip norm.
        """
        return 2 * math.sqrt(self.followers_per_site * releases) / mu_of(epsilon=self.epsilon, delta=self.delta)
