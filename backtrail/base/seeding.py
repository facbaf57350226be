"""Independent random streams, all derived from a run's one seed."""

import hashlib

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A seed for one purpose. It is below 2**31 because the Atari emulator takes no more."""
    text = "/".join(map(str, (seed, *purpose)))
    return int.from_bytes(hashlib.blake2s(text.encode(), digest_size=4).digest(), "little") >> 1


def stream(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *purpose))
