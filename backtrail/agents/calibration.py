"""Measuring the background of the frames, once, before the first update."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from backtrail.base.group import Group
from backtrail.nn.device import upload
from backtrail.nn.network import Network
from backtrail.nn.torsos import BuiltinTorso

SAMPLE = 255


def calibrate(
    networks: list[Network], rows: np.ndarray, read: Callable[[np.ndarray], Any], group: Group, device: torch.device
) -> bool:
    """`read` gives the observations at some of `rows`. A network that was calibrated before is left alone.

    Returns whether any network changed.
    """
    changed = False
    for network in networks:
        torso = getattr(network, "torso", None)
        for leaf, pixels in (torso.uncalibrated() if isinstance(torso, BuiltinTorso) else {}).items():
            spread = rows[np.linspace(0, len(rows) - 1, min(SAMPLE, len(rows))).astype(int)]
            pixels.calibrate(upload(read(spread)[leaf], device).float())
            group.average([pixels.background, pixels.calibrated])
            changed = True
    return changed
