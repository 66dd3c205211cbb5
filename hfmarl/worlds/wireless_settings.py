"""Settings of the wireless scenario."""

from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from hfmarl.worlds.base_settings import BaseScenarioSettings, EpisodeLength, Name, StepSeconds


class WirelessSettings(BaseScenarioSettings):
    """Radios on a grid that contend for access points."""

    factor_ranges: ClassVar[dict[str, tuple[float, float]]] = {"arrival": (0.0, 1.0)}
    defaults: ClassVar[dict[str, Any]] = {"sites": {"sources": [0.2, 0.5, 0.8], "target": 0.65}}

    name: Annotated[Literal["wireless"], Name] = "wireless"
    episode_length: EpisodeLength = 10
    step_seconds: StepSeconds = 0.004
    grid: int = Field(3, ge=1, le=1000)
    """Access points along one side. A site has grid² of them, and (grid + 1)² users."""
    success: list[Annotated[float, Field(ge=0, le=1)]] = []
    """Each access point's chance to deliver a lone packet, row by row. Empty: a fixed uniform draw."""
    deadline: int = Field(2, ge=1, le=16)
    """Steps that a packet can wait."""

    @model_validator(mode="after")
    def _one_rate_per_access_point(self) -> Self:
        if self.success and len(self.success) != self.grid**2:
            raise ValueError(
                f"success lists {len(self.success)} rates, but grid {self.grid} has {self.grid**2} access "
                "points. Give one rate for each, or leave success out"
            )
        return self

    @property
    def agent_count(self) -> int:
        return (self.grid + 1) ** 2

    @property
    def success_rates(self) -> list[float]:
        return self.success or np.random.default_rng(0).random(self.grid**2).round(2).tolist()

    def reward_ceiling(self, factors: dict[str, float]) -> float:
        """Either every access point is busy at every step, or every packet is delivered."""
        packets = self.deadline / 2 + factors["arrival"] * (self.episode_length - 1)
        return min(sum(self.success_rates) / self.agent_count, packets / self.episode_length)

    @property
    def own_sizes(self) -> tuple[int, int, int]:
        return self.deadline + 2, 5, 8

    def slots_within(self, hops: int) -> int:
        return (2 * hops + 1) ** 2
