"""Independent random streams, all derived from a run's one seed."""

import zlib

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A seed for one purpose. It is below 2**31 because the Atari emulator takes no more."""
    key = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in purpose]
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)


def stream(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *purpose))
