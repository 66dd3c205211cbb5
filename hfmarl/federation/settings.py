"""Settings of averaging and peer exchange."""

from typing import Literal

from pydantic import Field

from hfmarl.section import Section

Scope = Literal["shared", "role", "personal"]


class SegmentScopes(Section):
    """Who averages each segment: "shared" (everyone), "role" (the same place at every site) or "personal"."""

    actor_direct: Scope = "role"
    actor_deep: Scope = "shared"
    critic_direct: Scope = "personal"
    critic_deep: Scope = "shared"


class FederationSettings(Section):
    """How heads average their followers' updates, and exchange with each other."""

    topology: Literal["ring", "line", "complete"] = "ring"
    """The graph of heads, in the order of sites.sources."""
    interval: int = Field(1, ge=1, le=1000)
    """Batches of episodes that a site plays between rounds."""
    deadline: float = Field(2.0, gt=0, le=1e9)
    """Seconds after a batch at which a head applies the uploads it has. Later ones count next time."""
    staleness: float = Field(0.5, ge=0, le=100)
    """An upload that is τ versions old is weighted by (1 + τ) to the power of minus this."""
    server_step: float = Field(1.0, gt=0, le=100)
    """What a head multiplies the mean change by. With 1 and no momentum, it is plain averaging."""
    server_momentum: float = Field(0.0, ge=0, lt=1)
    """Momentum of a head's own optimiser."""
    segments: SegmentScopes = SegmentScopes()
