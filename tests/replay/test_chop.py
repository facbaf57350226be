import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import backtrail as bt

chop = bt.replay.chop_into_sequences
EPISODES, FEATURE, STATE = [1, 1, 1, 5, 5, 5, 5, 5], list(range(1, 9)), list(range(9, 1, -1))


def test_known_answers():
    (feature,), (state,), lengths = chop(EPISODES, None, None, [FEATURE], [STATE], 4)
    assert (lengths.tolist(), state.tolist()) == ([3, 4, 1], [9, 6, 2])
    assert feature.tolist() == [1, 2, 3, 0, 4, 5, 6, 7, 8, 0, 0, 0]
    assert chop(EPISODES, [1, 1, 2, 2, 3, 3, 4, 4], None, [], [], 4)[2].tolist() == [2, 1, 1, 2, 2]
    (feature,), _, lengths = chop(
        episode_ids=EPISODES,
        agent_indices=[1, 1, 2, 1, 1, 2, 2, 3],
        feature_columns=[FEATURE],
        state_columns=[],
        max_seq_len=4,
        dynamic_max=False,
        handle_nested_data=True,
    )
    assert (lengths.tolist(), len(feature)) == ([2, 1, 2, 2, 1], 20)
    assert chop([5, 2, 2], None, None, [[1, 1, 1]], [], 4)[0][0].tolist() == [1, 0, 1, 1]


def test_nested_features_keep_their_structure_and_dtype():
    column = {"a": np.ones((3, 2, 2), np.uint8), "b": ([True, False, True], [[0.5], [1.5], [2.5]])}
    (padded,), _, _ = chop(["x", "y", "y"], feature_columns=[column], max_seq_len=5)
    assert (padded["a"].shape, padded["a"].dtype) == ((4, 2, 2), np.uint8)
    assert padded["b"][0].tolist() == [True, False, False, True] and padded["b"][1].shape == (4, 1)


@given(st.lists(st.integers(0, 2), max_size=30), st.integers(1, 5), st.booleans(), st.booleans())
def test_chopping_matches_a_plain_loop_and_joining_undoes_it(ids, longest, dynamic, shuffle):
    expected = []
    for row, one in enumerate(ids):
        if not row or one != ids[row - 1] or len(expected[-1]) == longest:
            expected.append([])
        expected[-1].append(row + 1)
    rows = np.arange(1, len(ids) + 1)
    padded, (first,), lengths = chop(
        ids, None, None, [rows], [rows], longest, dynamic_max=dynamic, shuffle=shuffle, seed=1
    )
    mask = bt.replay.sequence_mask(lengths, None if dynamic else longest)
    found = [line[keep].tolist() for line, keep in zip(padded[0].reshape(mask.shape), mask)]
    assert (sorted(found) if shuffle else found) == expected
    assert first.tolist() == [line[0] for line in found] and not padded[0][~mask.ravel()].any()
    assert bt.replay.join_sequences(padded, lengths)[0].tolist() == [row for line in found for row in line]


def test_shuffling_follows_its_seed():
    a, b, c = (
        chop(range(20), None, None, [range(20)], [], 1, shuffle=True, seed=seed)[0][0].tolist() for seed in (0, 0, 1)
    )
    assert a == b != c


def test_bad_input_names_the_value():
    with pytest.raises(ValueError, match=r"feature_columns\[0\]\['a'\] has 2 rows, where 8"):
        chop(EPISODES, None, None, [{"a": [1, 2]}], [], 4)
    with pytest.raises(ValueError, match="unroll_ids has 1 rows"):
        chop(EPISODES, [1], None, [], [], 4)
    with pytest.raises(ValueError, match=r"max_seq_len .* not 0"):
        chop(EPISODES, None, None, [], [], 0)
