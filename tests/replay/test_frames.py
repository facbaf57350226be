"""How a column keeps its frames."""

import numpy as np
import pytest

from backtrail.replay.store import Store
from tests.replay.test_store import SHAPE, play


@pytest.mark.parametrize(("style", "frames_a_row"), [("zeros", 1), ("repeats", 1), ("channels", 3)])
def test_stacked_frames_are_stored_once_and_channels_whole(style, frames_a_row):
    store = Store(200, 2, [(SHAPE, np.uint8)])
    play(store, np.random.default_rng(0), 150, style)
    assert store.obs[0].pool.nbytes // (200 * 4) == frames_a_row and not store.obs[0].whole
