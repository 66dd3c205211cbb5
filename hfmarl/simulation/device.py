"""Where a simulation's tensors live. The code is the same for the CPU and a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hfmarl.errors import UserError
from hfmarl.runs.settings import Settings


def require_device(settings: Settings) -> None:
    if settings.simulation.device == "cuda" and not torch.cuda.is_available():
        raise UserError(
            'simulation.device is "cuda", but torch finds no GPU here. Install a CUDA build of torch, or use "cpu".'
        )


@contextmanager
def on_device(settings: Settings) -> Iterator[None]:
    """Tensors made in this thread go to the settings' device."""
    if settings.simulation.device == "cpu":
        # A default device costs time on every call, even where it changes nothing.
        yield
        return
    require_device(settings)
    try:
        with torch.device(settings.simulation.device):
            yield
    except torch.OutOfMemoryError:
        raise UserError("The GPU is out of memory. Start with a smaller site or model, or fewer threads.") from None


def on_gpu() -> bool:
    return torch.get_default_device().type != "cpu"
