"""Settings of the privacy guarantee."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from hfmarl.section import Section

EPSILON_RANGE = (0.001, 1000.0)
Stage = Literal["discovery", "factors", "training"]
Unit = Literal["episode", "device"]
Mechanism = Literal["gaussian", "laplace", "mixed"]
Span = Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=2)]


def _is_epsilon(value: Any) -> bool:
    return (
        not isinstance(value, bool) and isinstance(value, int | float) and EPSILON_RANGE[0] <= value <= EPSILON_RANGE[1]
    )


class Rule(Section):
    """The ε that a batch may cost, where all of the conditions given hold. None of them reads an episode."""

    epsilon: float
    stage: Stage | Literal["any"] = "any"
    rounds: Span = []
    """The first and the last round of training."""
    sites: list[str] = []
    slots: Span = []
    """The first and the last episode slot, within each period of `every` slots if that is given."""
    every: int = Field(0, ge=0)
    label: str = Field("", max_length=80)
    """A name for these episodes in the privacy statement."""

    @field_validator("epsilon", mode="before")
    @classmethod
    def _a_number(cls, value: Any) -> Any:
        if not _is_epsilon(value):
            low, high = EPSILON_RANGE
            raise ValueError(f"should be a number from {low:g} to {high:g}; one release without noise would void ε")
        return value

    @model_validator(mode="after")
    def _can_apply(self) -> Self:
        for name, span in (("rounds", self.rounds), ("slots", self.slots)):
            if span and (len(span) != 2 or span[0] > span[1]):
                raise ValueError(f"{name} should be [first, last]")
        if self.rounds and (self.stage not in ("any", "training") or self.rounds[0] < 1):
            raise ValueError("rounds count from 1, and only the stage training has them")
        if self.every and not (self.slots and self.slots[1] < self.every):
            raise ValueError(f"every = {self.every} needs slots = [first, last] below {self.every}")
        if not self.label.isprintable():
            raise ValueError("label should be one line of text")
        return self

    def covers(self, stage: Stage, site: str, slots: range, round_number: int) -> bool:
        """One labelled slot is enough to cover its whole batch. Before training, the round is 0."""
        return (
            self.stage in ("any", stage)
            and (not self.sites or site in self.sites)
            and (not self.rounds or self.rounds[0] <= round_number <= self.rounds[1])
            and (not self.slots or self._meets(slots))
        )

    def _meets(self, slots: range) -> bool:
        first, last = self.slots
        if self.every:
            # The first window that does not end before the batch starts.
            shift = -((last - slots.start) // self.every) * self.every
            first, last = first + shift, last + shift
        return bool(slots) and first < slots.stop and slots.start <= last


class PrivacySettings(Section):
    """What a site may reveal."""

    epsilon: float | Literal["off"] = 4.0
    """The site's ε for one unit, or "off" to train without clipping or noise."""
    delta: float = 1e-5
    """The δ of (ε, δ)-differential privacy. Laplace noise needs none."""
    unit: Unit = "episode"
    """What ε hides: any one "episode" of a site, or all that a "device" ever records, if it hosts a whole site."""
    mechanism: Mechanism = "gaussian"
    """The noise: "gaussian", "laplace" (δ = 0, and far noisier) or "mixed" (Laplace for factor estimates only)."""
    clip: float = Field(1.0, ge=1e-6, le=1e6)
    """The largest norm of one unit's gradient, actor and critic together. Laplace noise takes the L1 norm."""
    shares: list[Annotated[float, Field(ge=1e-6, le=1e6)]] = []
    """Each follower's part of its site's budget, in proportion. Empty: equal parts."""
    schedule: list[Rule] = Field([], max_length=1000)
    """Rules such as {rounds = [1, 100], epsilon = 1}, by stage, rounds, sites or slots. The smallest ε applies."""
    uploads: int = Field(0, ge=0, le=10**9)
    """With the device unit: the uploads that the budget is spread over. 0: one for each batch of training."""
    engine: Literal["batched", "opacus"] = "batched"
    """What clips the gradients: "batched" (all followers at once) or "opacus" (equal, and slower)."""

    @field_validator("epsilon", mode="before")
    @classmethod
    def _number_or_off(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() == "off":
            return "off"
        if not _is_epsilon(value):
            raise ValueError(f'should be a number from {EPSILON_RANGE[0]:g} to {EPSILON_RANGE[1]:g}, or "off"')
        return value

    @field_validator("delta")
    @classmethod
    def _a_chance(cls, value: float) -> float:
        if not 1e-30 <= value < 1:
            raise ValueError("should be a chance above 0 and below 1, such as 1e-5, and at least 1e-30")
        return value

    @model_validator(mode="after")
    def _keeps_its_guarantee(self) -> Self:
        for index, rule in enumerate(self.schedule):
            if self.epsilon == "off":
                raise ValueError('epsilon is "off", so no rule of the schedule would hold. Set schedule = [], or an ε')
            if rule.epsilon > self.epsilon:
                raise ValueError(
                    f"schedule[{index}] has epsilon = {rule.epsilon:g}, which passes the cap of {self.epsilon:g}. "
                    "Lower it, or raise privacy.epsilon"
                )
        if self.unit == "device" and self.shares:
            raise ValueError("the device unit hides a site's followers together, so it has no shares. Leave them out")
        if self.unit == "episode" and self.uploads:
            raise ValueError('uploads needs unit = "device". With the episode unit, the budget never runs out')
        return self
