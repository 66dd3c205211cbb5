"""Settings of the privacy guarantee."""

from typing import Any, Literal

from pydantic import Field, field_validator

from hfmarl.section import Section

EPSILON_RANGE = (0.001, 1000.0)


class PrivacySettings(Section):
    """What one episode of a site may reveal."""

    epsilon: float | Literal["off"] = 4.0
    """The site's ε for any one episode, or "off" to train without clipping or noise."""
    delta: float = Field(1e-5, ge=1e-30, lt=1)
    """The δ of (ε, δ)-differential privacy."""
    clip: float = Field(1.0, ge=1e-6, le=1e6)
    """The largest norm of one episode's gradient, actor and critic together."""
    engine: Literal["batched", "opacus"] = "batched"
    """What clips the gradients: "batched" (all followers at once) or "opacus" (equal, and slower)."""

    @field_validator("epsilon", mode="before")
    @classmethod
    def _number_or_off(cls, value: Any) -> Any:
        low, high = EPSILON_RANGE
        if isinstance(value, str) and value.lower() == "off":
            return "off"
        if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
            raise ValueError(f'should be a number from {low:g} to {high:g}, or "off"')
        return value
