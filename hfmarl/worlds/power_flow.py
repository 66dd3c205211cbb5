"""AC power flow on the radial feeder by backward-forward sweeps, for many sites and episodes at once.

Complex quantities are [site, 2, bus, episode], real part first, over the buses after the substation.
"""

import torch
from torch import Tensor

from hfmarl.worlds.feeder import BASE_OHMS, BUSES, path_to

# Below this voltage a constant power turns into a constant impedance, so that an overloaded feeder has a solution.
LOWEST_CONSTANT_POWER = 0.7


class PowerFlow:
    """The substation holds 1 p.u. `impedance` [site] scales every line."""

    def __init__(self, impedance: Tensor) -> None:
        feeds = torch.tensor([[line in path_to(bus) for bus in BUSES] for line in BUSES], dtype=torch.float64)
        lines = torch.tensor([bus.ohms / BASE_OHMS for bus in BUSES.values()], dtype=torch.complex128)
        # Summing currents towards the substation, and then voltage drops away from it, is one matrix.
        r, x = (feeds.T @ (part[:, None] * feeds) for part in (lines.real, lines.imag))
        drops = torch.cat([torch.cat([r, -x], 1), torch.cat([x, r], 1)])
        self._drops = (impedance[:, None, None] * drops).to(impedance.dtype)
        self._substation = torch.tensor([1, 0], dtype=impedance.dtype).repeat_interleave(len(BUSES))[:, None]

    def solve(self, demand: Tensor, sweeps: int, start: Tensor | None = None) -> Tensor:
        """Voltages under the power that each bus draws. A sweep shrinks the error by about the largest voltage drop."""
        active, reactive = demand.unbind(1)
        voltage = self._substation.view(1, 2, -1, 1).expand_as(demand) if start is None else start
        for _ in range(sweeps):
            real, imaginary = voltage.unbind(1)
            squared = torch.addcmul(real * real, imaginary, imaginary).clamp_(min=LOWEST_CONSTANT_POWER**2)
            # I = conj(S / V) = conj(S) · V / |V|²
            in_phase = torch.addcmul(active * real, reactive, imaginary)
            in_quadrature = torch.addcmul(active * imaginary, reactive, real, value=-1)
            current = torch.stack([in_phase, in_quadrature], 1).div_(squared[:, None])
            voltage = torch.baddbmm(self._substation, self._drops, current.flatten(1, 2), alpha=-1).view_as(demand)
        return voltage
