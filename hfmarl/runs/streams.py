"""Random streams named by purpose and position, so that neither threads nor a resume can change a draw."""

import zlib

import numpy as np
import torch


def stream(seed: int, purpose: str, position: int = 0) -> torch.Generator:
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), position))
    return torch.Generator(torch.get_default_device()).manual_seed(int(sequence.generate_state(1)[0]))
