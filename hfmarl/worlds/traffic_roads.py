"""A road network: directed links between intersections of up to four arms."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

ARMS = ("north", "south", "east", "west")
"""Arm a faces arm a ^ 1, and has green in phase a // 2."""
PHASES = 2
OUTSIDE = -1
ARM_OFFSETS = [(-1, 0), (1, 0), (0, 1), (0, -1)]


@dataclass(frozen=True)
class Road:
    """A link from an arm of one intersection to an arm of another. Either end may be OUTSIDE."""

    source: int
    source_arm: int
    target: int
    target_arm: int
    arrivals: float = 0.0
    """Mean vehicles a step, for a link that comes from outside."""


def grid_roads(grid: int, arrivals_by_phase: Sequence[float]) -> list[Road]:
    """Two-way streets through grid × grid intersections, numbered row by row from the north-west."""
    roads = []
    for here in range(grid**2):
        for arm, (down, right) in enumerate(ARM_OFFSETS):
            row, column = here // grid + down, here % grid + right
            there = row * grid + column if 0 <= row < grid and 0 <= column < grid else OUTSIDE
            roads.append(Road(here, arm, there, arm ^ 1))
            if there == OUTSIDE:
                roads.append(Road(OUTSIDE, arm ^ 1, here, arm, arrivals_by_phase[arm // 2]))
    return roads


@dataclass(frozen=True)
class Roads:
    """The links as tables. A link is numbered 4 · intersection + arm, by the place where it ends."""

    neighbours: Tensor
    """[intersection, arm] the intersection that each arm joins, or OUTSIDE."""
    inbound: Tensor
    """[intersection, arm] True where a link ends."""
    onward: Tensor
    """[intersection, arm] the link that starts here, or OUTSIDE."""
    turns: Tensor
    """[intersection, arm in, arm out] the share of vehicles that takes each way out."""
    arrivals: Tensor
    """[intersection, arm]"""

    @classmethod
    def of(cls, roads: Sequence[Road], turning: float) -> "Roads":
        """`turning` is the share that goes left or right. That of a missing way out goes to the other ways."""
        arms = len(ARMS)
        # One more row, which OUTSIDE indexes, takes the ends that lie outside.
        shape = (max(max(road.source, road.target) for road in roads) + 2, arms)
        source, source_arm, target, target_arm = torch.tensor(
            [(road.source, road.source_arm, road.target, road.target_arm) for road in roads]
        ).T
        starts, ends = (source, source_arm), (target, target_arm)
        neighbours, onward = torch.full(shape, OUTSIDE), torch.full(shape, OUTSIDE)
        inbound, outbound = torch.zeros(shape, dtype=torch.bool), torch.zeros(shape, dtype=torch.bool)
        arrivals = torch.zeros(shape)
        neighbours[starts], neighbours[ends] = target, source
        inbound[ends], outbound[starts] = True, True
        onward[starts] = torch.where(target == OUTSIDE, OUTSIDE, arms * target + target_arm)
        arrivals[ends] = torch.tensor([float(road.arrivals) for road in roads])

        arm_in, arm_out = torch.arange(arms)[:, None], torch.arange(arms)
        possible = (outbound[:, None] & (arm_in != arm_out)).float()
        wanted = torch.where(arm_out == arm_in ^ 1, 1 - turning, turning / 2) * possible
        wanted = torch.where(wanted.sum(2, keepdim=True) > 0, wanted, possible)
        turns = torch.nn.functional.normalize(wanted, p=1, dim=2)
        return cls(neighbours[:-1], inbound[:-1], onward[:-1], turns[:-1], arrivals[:-1])
