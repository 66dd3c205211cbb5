"""Settings of discovery and adaptation."""

from pydantic import Field

from hfmarl.section import Section


class DiscoverySettings(Section):
    """Episodes of random actions that each source site plays before training."""

    episodes: int = Field(8192, ge=8, le=10_000_000)
    """Episodes for finding masks. With too few for the noise, irrelevant variables stay in."""
    factor_episodes: int = Field(256, ge=1, le=10_000_000)
    """Episodes for estimating a source site's domain factors."""


class AdaptSettings(Section):
    """What the target site does in place of training."""

    episodes: int = Field(20, ge=1, le=10_000_000)
    """Episodes of random actions for estimating its domain factors."""
