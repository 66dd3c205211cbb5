"""The transition model that gives domain factors their meaning. It is frozen in the schema.

    effect = (base + ω · shift) · [causes, 1] + noise

Columns are those of `statistics.Columns`. A factor ω is scaled like any input, so that its bounds are ±1.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import torch
from pydantic import BaseModel, ConfigDict, Field, field_validator
from torch import Tensor

from hfmarl.worlds.contract import Variable

Rows = tuple[tuple[float, ...], ...]
Positive = Annotated[float, Field(gt=0)]
LEAST_VARIANCE = 1e-5


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def of_roles(rows: Sequence[object], roles: Tensor) -> Tensor:
    """[follower, ...] from a table with a row for each role, or one row for all."""
    return torch.tensor(rows)[roles if len(rows) > 1 else torch.zeros_like(roles)]


class Mechanism(Frozen):
    """How one effect depends on a factor. Tables have a row for each role, or one for all."""

    effect: int
    causes: tuple[int, ...]
    base: Rows
    shift: Rows
    variances: tuple[Positive, ...]

    def fits(self, *, causes: int, columns: int, roles: int) -> bool:
        return (
            causes <= self.effect < columns
            and len(self.causes) == len(set(self.causes) & set(range(causes)))
            and all(len(table) in (1, roles) for table in (self.base, self.shift, self.variances))
            and all(len(row) == len(self.causes) + 1 for row in (*self.base, *self.shift))
        )

    def score_and_information(self, columns: Tensor, roles: Tensor, surprises: Tensor | None) -> Tensor:
        """[2, follower, step, episode] the log-likelihood's slope at ω = 0, and its curvature."""

        def predicted(rows: Rows, values: Tensor) -> Tensor:
            weights = of_roles(rows, roles)
            linear = torch.einsum("fc,fcse->fse", weights[:, :-1], values[:, list(self.causes)])
            return linear + weights[:, -1, None, None]

        lever = instrument = predicted(self.shift, columns)
        if surprises is not None:
            instrument = predicted(self.shift, surprises)
            instrument = instrument - instrument.mean(1, keepdim=True)
        weighted = instrument / of_roles(self.variances, roles)[:, None, None]
        return torch.stack([weighted * (columns[:, self.effect] - predicted(self.base, columns)), weighted * lever])


class Factor(Frozen):
    name: str
    """The effect in which it shows most clearly."""
    low: float
    high: float
    is_level: bool
    """A level has the units of its effect. In a slope's units, the outermost source sites are at −1 and 1."""
    mechanisms: tuple[Mechanism, ...] = Field(min_length=1)
    information: tuple[Positive, ...]
    """By role, or one for all: of a step of random actions at the source sites."""
    limits: tuple[Positive, ...]
    """Likewise: under privacy, one episode's estimate is clipped to ± this."""

    def fits(self, *, causes: int, columns: int, roles: int) -> bool:
        return (
            self.low < self.high
            and all(len(table) in (1, roles) for table in (self.information, self.limits))
            and all(part.fits(causes=causes, columns=columns, roles=roles) for part in self.mechanisms)
        )


class FactorModel(Frozen):
    factors: tuple[Factor, ...]

    @field_validator("factors")
    @classmethod
    def _one_mechanism_for_each_effect(cls, factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        """With `fits`, this bounds the work that a head's schema can put into a device's control loop."""
        effects = [part.effect for factor in factors for part in factor.mechanisms]
        if len(set(effects)) < len(effects):
            raise ValueError("an effect has more than one mechanism")
        return factors

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(Variable(factor.name, factor.low, factor.high) for factor in self.factors)

    def information(self, roles: Tensor) -> Tensor:
        return self._by_follower([factor.information for factor in self.factors], roles)

    def limits(self, roles: Tensor) -> Tensor:
        return self._by_follower([factor.limits for factor in self.factors], roles)

    @staticmethod
    def _by_follower(tables: Sequence[Sequence[float]], roles: Tensor) -> Tensor:
        """[follower, factor]"""
        return torch.cat([torch.empty(len(roles), 0), *(of_roles(table, roles)[:, None] for table in tables)], 1)

    def likelihood(self, columns: Tensor, roles: Tensor, surprises: Tensor | None = None) -> Tensor:
        """[2, follower, factor, episode] each episode's score and information, for [follower, column, step, episode].

        Both are in units of a usual episode's information. Their sums' ratio is the maximum-likelihood estimate.
        A step with a NaN in it adds to neither.

        A policy holds the world where random actions never did, and there the model's misfit can pass for a slope.
        `surprises`, shaped like `columns`, hold only the policy's exploration noise. It is independent of that
        misfit, so slopes take it as their instrument.
        """
        whole = columns.isfinite().all(1)
        terms = columns.new_zeros(2, len(columns), len(self.factors), columns.shape[3])
        for index, factor in enumerate(self.factors):
            for mechanism in factor.mechanisms:
                steps = mechanism.score_and_information(columns, roles, None if factor.is_level else surprises)
                terms[:, :, index] += steps.where(whole, 0).mean(2)
        return terms / self.information(roles)[:, :, None]


class LevelModel(Frozen):
    """As release 0.1.0 stored it: factor = mean of weights · columns + offset, each the level of its effect."""

    names: tuple[str, ...]
    weights: Rows
    offsets: tuple[float, ...]
    residual_variances: tuple[float, ...]

    def upgraded(self, effects: Sequence[Variable]) -> FactorModel:
        """Raises ValueError if it is not a model of these effects."""
        factors, names = [], [effect.name for effect in effects]
        for name, row, offset, residual in zip(
            self.names, self.weights, self.offsets, self.residual_variances, strict=True
        ):
            causes, index, variance = len(row) - len(effects), names.index(name), max(residual, LEAST_VARIANCE)
            mechanism = Mechanism(
                effect=causes + index,
                causes=tuple(range(causes)),
                base=((*(-weight for weight in row[:causes]), -offset),),
                shift=((*[0.0] * causes, 1.0),),
                variances=(variance,),
            )
            factors.append(
                Factor(
                    **vars(effects[index]),
                    is_level=True,
                    mechanisms=(mechanism,),
                    information=(1 / variance,),
                    limits=(1.0,),
                )
            )
        return FactorModel(factors=tuple(factors))
