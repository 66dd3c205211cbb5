"""Settings of the traffic scenario."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hfmarl.worlds.base_settings import BaseScenarioSettings, EpisodeLength, Name, StepSeconds

MAX_ARRIVALS = 5
"""Vehicles that can reach one entry in a step."""
MAX_PHASE_AGE = 12


class TrafficSettings(BaseScenarioSettings):
    """Signals on a grid of two-way streets."""

    factor_ranges: ClassVar[dict[str, tuple[float, float]]] = {"capacity": (0.5, 20.0)}
    defaults: ClassVar[dict[str, Any]] = {
        "sites": {"sources": [4.0, 5.0, 6.0], "target": 4.5},
        # A usual queue is a twentieth of the reward's range, hence the small critic step, entropy and clip.
        "train": {
            "rounds": 160,
            "episodes": 192,
            "actor_step": 1.0,
            "critic_step": 0.003,
            "discount": 0.75,
            "trace": 0.85,
            "entropy": 0.02,
        },
        "privacy": {"clip": 0.5},
        # Intersections are alike, and a layer that all of them average takes less noise.
        "federation": {"segments": {"actor_direct": "shared", "critic_direct": "shared"}},
        "discovery": {"episodes": 16_384},
    }

    name: Annotated[Literal["traffic"], Name] = "traffic"
    episode_length: EpisodeLength = 50
    step_seconds: StepSeconds = 5.0
    grid: int = Field(3, ge=1, le=100)
    """Intersections along one side. A site has grid² of them."""
    main_arrivals: float = Field(1.8, ge=0, le=MAX_ARRIVALS)
    """Mean vehicles a step at each end of an east–west street."""
    side_arrivals: float = Field(1.2, ge=0, le=MAX_ARRIVALS)
    """Mean vehicles a step at each end of a north–south street."""
    turning: float = Field(0.2, ge=0, le=1)
    """The share of vehicles that turns at an intersection, half to each side."""
    storage: int = Field(20, ge=1, le=1000)
    """Vehicles that fit on a link. A full link blocks those bound for it."""
    switch_loss: float = Field(0.8, ge=0, le=1)
    """The share of a step's capacity that a change of phase costs."""
    capacity_spread: float = Field(0.0, ge=0, lt=1)
    """A site's intersections have capacities up to this share above and below the site's."""

    @property
    def agent_count(self) -> int:
        return self.grid**2

    @property
    def own_sizes(self) -> tuple[int, int, int]:
        return 6, 2, 4

    def slots_within(self, hops: int) -> int:
        return 2 * hops * (hops + 1) + 1
