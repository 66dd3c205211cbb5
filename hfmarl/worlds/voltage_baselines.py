"""Classical controllers for the voltage scenario. Each inverter reads its own voltage and output only."""

from itertools import product

import torch
from torch import Tensor

from hfmarl.worlds.contract import Controller

GAINS = (10, 20, 40)
DEADBANDS = (0.0,)
SMOOTHINGS = (0.0,)


def no_control(state: Tensor, generator: torch.Generator) -> Tensor:
    return torch.zeros_like(state[:, :, :1])


def droop(rating: float, *, gain: float, deadband: float, smoothing: float) -> Controller:
    """A volt-var curve behind a first-order filter, which keeps the share `smoothing` of the last output.

    Outside the deadband, the curve asks for `gain` ratings for each p.u. of deviation.
    """

    def control(state: Tensor, generator: torch.Generator) -> Tensor:
        deviation, output = state[:, :, :1] - 1, state[:, :, 1:2]
        wanted = (deviation.clamp(-deadband, deadband) - deviation).mul(gain).clamp(-1, 1) * rating
        return torch.lerp(wanted, output, smoothing)

    return control


def droop_candidates(rating: float) -> list[Controller]:
    return [
        droop(rating, gain=gain, deadband=deadband, smoothing=smoothing)
        for gain, deadband, smoothing in product(GAINS, DEADBANDS, SMOOTHINGS)
    ]
