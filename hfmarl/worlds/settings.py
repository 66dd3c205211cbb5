"""Settings of the scenario and its sites."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hfmarl.errors import suggest
from hfmarl.section import Section

SCENARIO_NAMES = ("wireless",)
MAX_SITE_NAME = 80


class WirelessSettings(Section):
    """Radios on a grid that contend for access points."""

    factor_ranges: ClassVar[dict[str, tuple[float, float]]] = {"arrival": (0.0, 1.0)}

    name: Literal["wireless"] = "wireless"
    """The built-in scenario."""
    grid: int = Field(3, ge=1, le=1000)
    """Access points along one side. A site has grid² of them, and (grid + 1)² users."""
    success: list[Annotated[float, Field(ge=0, le=1)]] = []
    """Each access point's chance to deliver a lone packet, row by row. Empty: a fixed uniform draw."""
    deadline: int = Field(2, ge=1, le=16)
    """Steps that a packet can wait."""
    episode_length: int = Field(10, ge=1, le=1000)
    """Steps in an episode."""
    step_seconds: float = Field(0.004, gt=0, le=1e6)
    """How long a step takes at the real plant."""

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
    def episode_seconds(self) -> float:
        return self.episode_length * self.step_seconds

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Variables, actions and context features of an agent, known without building the world."""
        return self.deadline + 2, 5, 8

    def slots_within(self, hops: int) -> int:
        return (2 * hops + 1) ** 2


ScenarioSettings = WirelessSettings


@dataclass(frozen=True)
class Site:
    """One instance of a scenario. Its true factors build its world, and serve nothing else."""

    name: str
    factors: dict[str, float]


class SitesSettings(Section):
    """Where followers train, and where the result is tried."""

    sources: list[Any] = Field([0.2, 0.5, 0.8], min_length=1, max_length=256)
    """The sites that train. Each is a value of the factor, or a table: {name = "east", arrival = 0.2}."""
    target: Any = 0.65
    """The site that takes no part in training and adapts afterwards, in the same form."""

    def resolve(self, factor_ranges: dict[str, tuple[float, float]]) -> tuple[list[Site], Site]:
        """The source sites and the target site. Raises ValueError for a malformed one."""
        sources = [
            read_site(entry, f"sites.sources[{index}]", f"site_{index}", factor_ranges)
            for index, entry in enumerate(self.sources)
        ]
        target = read_site(self.target, "sites.target", "target", factor_ranges)
        names = [site.name for site in (*sources, target)]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"sites: two sites are named {name!r}. Give each its own name")
        return sources, target


def read_site(entry: Any, key: str, name: str, factor_ranges: dict[str, tuple[float, float]]) -> Site:
    """A site from a number (the scenario's one factor) or a table of factors with an optional name."""
    table = dict(entry) if isinstance(entry, dict) else {next(iter(factor_ranges)): entry}
    name = table.pop("name", name)
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_SITE_NAME):
        raise ValueError(f"{key}.name should be one line of text, of 1 to {MAX_SITE_NAME} characters")
    for factor in table.keys() - factor_ranges.keys():
        raise ValueError(f"{key} has no factor {factor!r}. {suggest(factor, factor_ranges)[:-1]}")
    for factor, (low, high) in factor_ranges.items():
        value = table.get(factor)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not low <= (table[factor] if is_number else math.nan) <= high:
            raise ValueError(f"{key}: {factor} should be a number from {low:g} to {high:g}, not {value!r:.80}")
    return Site(name, {factor: float(table[factor]) for factor in factor_ranges})
