import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from backtrail.base.images import resize
from backtrail.base.observations import ObservationLayout
from backtrail.base.spaces import from_json, to_json

NESTED = spaces.Dict(
    {
        "box": spaces.Box(np.float32([-np.inf, 0]), np.float32([1, np.inf])),
        "pair": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5], start=[1, 1])]),
        "bits": spaces.MultiBinary([3]),
        "grid": spaces.Box(0, 1, (10, 10, 4), bool),
    }
)


def test_spaces_survive_strict_json():
    assert from_json(json.loads(json.dumps(to_json(NESTED), allow_nan=False))) == NESTED


@pytest.mark.parametrize("space", [NESTED, NESTED["pair"]])
def test_rows_and_gymnasiums_batches_encode_alike(space):
    rows, layout = [space.sample() for _ in range(2)], ObservationLayout(space)
    for batch in (concatenate(space, rows, create_empty_array(space, 2)), tuple(rows)):
        for a, b in zip(layout.encode(rows), layout.encode(batch), strict=True):
            np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ((4, 84, 84), (4, 42, 42)),
        ((210, 160, 3), (3, 42, 42)),
        ((10, 10, 10), (10, 10, 10)),
        ((7, 7, 20), (20, 7, 7)),
        ((20, 20), (1, 20, 20)),
    ],
)
def test_images_become_channel_first(given, stored):
    space = spaces.Box(0, 255, given, np.uint8)
    assert ObservationLayout(space, frame_size=42, resize_from=32).encode([space.sample()])[0].shape == (1, *stored)


@pytest.mark.parametrize("factor", [2, 3])
def test_resizing_takes_the_mean_of_each_block(factor):
    images = np.random.default_rng(0).integers(256, size=(2, 3, 6 * factor, 6 * factor), dtype=np.uint8)
    means = images.reshape(2, 3, 6, factor, 6, factor).mean((3, 5))
    np.testing.assert_array_equal(resize(images, 6), np.floor(means + 0.5))


def test_a_category_outside_its_space_is_refused():
    with pytest.raises(ValueError, match="Environment 1 gave the observation 2 at step 7"):
        ObservationLayout(spaces.Discrete(3, start=-1)).encode([0, 2], 7)
