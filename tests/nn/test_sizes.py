"""Normalising hides no difference that the raw numbers show, and lets no number swamp the others."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backtrail.base.group import Group
from backtrail.nn.units import PixelRange, Standardiser, Units

LARGEST = float(np.finfo(np.float32).max)


def measured(values, pieces=4):
    standardiser = Standardiser(values.shape[1:])
    for piece in np.array_split(values, pieces):
        standardiser.measure(piece, Group())
    return standardiser


def read(standardiser, *values, dtype=np.float32):
    return standardiser(torch.from_numpy(np.array(values, dtype)[:, None])).numpy()[:, 0]


def test_ordinary_features_get_their_mean_and_deviation():
    values = np.random.default_rng(0).normal([5, -1e3], [1e-3, 20], (900, 2))
    expected = (values - values.mean(0)) / values.std(0)
    assert measured(values)(torch.tensor(values)).numpy() == pytest.approx(expected, abs=1e-4)


@given(
    kind=st.sampled_from(["uniform", "flag", "count"]),
    wild=st.sampled_from([-9999, 1e3, 1e6, -1e12, LARGEST]),
    share=st.sampled_from([0.0005, 0.02, 0.3, 0.6, 0.9]),
    is_marker=st.booleans(),
    seed=st.integers(0, 99),
)
def test_wild_readings_hide_nothing_that_the_raw_numbers_show(kind, wild, share, is_marker, seed):
    rng = np.random.default_rng(seed)
    clean = rng.uniform(0, 1, 2000) if kind == "uniform" else rng.integers(2 if kind == "flag" else 4, size=2000)
    glitches = wild * (1 if is_marker else rng.uniform(0.1, 1, 2000))
    values = np.where(rng.permutation(2000) < min(share, 1 if is_marker else 0.6) * 2000, glitches, clean)
    low, high, far = read(measured(np.float32(values)[:, None]), 0, 1, wild)
    assert high - low > 0.6 and max(abs(low), abs(high)) <= 4 < abs(far) < 80


@given(start=st.sampled_from([52.1, 1.7e9, -3e12]), seed=st.integers(0, 99))
def test_float64_is_centred_before_it_is_rounded(start, seed):
    rng, step = np.random.default_rng(seed), abs(start) * 1e-10
    values = np.where(rng.random(1000) < 0.1, -1, start + step * rng.integers(2, size=1000))
    found = read(measured(values[:, None]), start, start + step, dtype=np.float64)
    assert found == pytest.approx([-1, 1], abs=0.3)


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_a_rare_flag_neither_vanishes_nor_explodes(size):
    values = np.float32(size * (np.arange(50_000) == 30_001))[:, None]
    assert read(measured(values), 0, size) == pytest.approx([0, 2], abs=1e-3)


def test_a_feature_that_was_constant_reads_as_it_is_when_it_moves():
    found = read(measured(np.full((1000, 1), np.float32(0.1))), 0.1, 1.1, 4.1 + np.sinh(9))
    assert found == pytest.approx([0, 1, 4 + 9], abs=1e-4)


def test_a_feature_of_two_far_clusters_keeps_its_centre_on_one():
    rng, standardiser, centres = np.random.default_rng(0), Standardiser((1,)), []
    for _ in range(40):
        standardiser.measure(np.float32(1000 * rng.integers(2, size=(200, 1)) + rng.normal(size=(200, 1))), Group())
        centres.append(standardiser.mean.item())
    assert np.ptp(centres) < 1


def test_each_plane_has_its_own_range_and_a_wild_pixel_is_no_part_of_it():
    rng, frames = np.random.default_rng(0), np.zeros((50, 4, 8, 8), np.float32)
    frames[:, :2, 3, 4], frames[7, 0, 0, 0], frames[:, 2] = [1, 0.001], 1e6, rng.integers(2, size=(50, 1, 1)) + 5000
    (pixels := PixelRange(4, unit=1)).measure(frames, Group())
    assert pixels.mean.ravel().tolist() == [0, 0, 5000, 0]
    assert pixels.gain.ravel().tolist() == pytest.approx([1, 1000, 1, 1000])
    assert pixels.squashed(torch.tensor(1e6)) < 20


def test_a_dark_first_frame_leaves_no_trace_in_an_ordinary_range():
    frames, pixels = np.zeros((2, 2, 8, 8), np.uint8), PixelRange(2, unit=255)
    frames[0, 1, 0, 0], frames[1, :, 0, 0] = 3, 200
    pixels.measure(frames[:1], Group())
    assert pixels.gain.ravel().tolist() == [85, 85]
    pixels.measure(frames, Group())
    assert not pixels.is_needed


def scale_of(*kinds):
    (units := Units(scales_returns=True)).measure_rewards(np.concatenate(kinds), Group())
    return units.reward_scale


def test_rewards_of_one_kind_are_scaled_by_the_root_mean_square_of_those_that_are_not_zero():
    assert [scale_of([0, 0]), scale_of([0, -5, 0, 5]), scale_of([3e-4, 0, 4e-4])] == pytest.approx(
        [1, 5, 3.5355e-4], 1e-4
    )
    costs = -1000 * 10 ** np.random.default_rng(0).uniform(-3, 1, 5000)  # of every size, as a pendulum's are
    assert scale_of(costs) == pytest.approx(np.sqrt(np.mean(costs**2)))


@given(
    small=st.sampled_from([1, -1, 0.1, 50]),
    large=st.sampled_from([-100, 1e3, -1e6]),
    count=st.sampled_from([1, 50, 1000, 5000]),
    varies=st.booleans(),
)
def test_large_rewards_never_shrink_small_ones_below_a_quarter(small, large, count, varies):
    sizes = np.random.default_rng(count).uniform(0.2, 1, count) if varies else np.ones(count)
    assert scale_of(np.full(1000, small), large * abs(small) * sizes) <= max(4 * abs(small), 1) * 1.001


def test_a_tiny_cost_of_each_step_does_not_blow_up_the_prize():
    assert 0.05 < scale_of(np.full(1000, -1e-4), np.ones(10)) <= 1
