import itertools

import numpy as np
import pytest
from gymnasium import spaces

import backtrail as bt
from backtrail.base.actions import ActionLayout, DiscreteActions


def test_combinations_are_numbered_in_c_order():
    actions = DiscreteActions(spaces.MultiDiscrete([2, 3], start=[5, -1]))
    expected = [list(pair) for pair in itertools.product([5, 6], [-1, 0, 1])]
    assert actions.to_env(np.arange(actions.n)).tolist() == expected
    assert actions.from_env(np.array(expected)).tolist() == list(range(6))
    with pytest.raises(ValueError, match="is not in"):
        actions.from_env(np.array([[5, 2]]))


@pytest.mark.parametrize("space", [spaces.MultiBinary([2, 2]), spaces.MultiDiscrete([[2, 3], [1, 2]])])
def test_each_index_is_a_different_member_of_the_space(space):
    every = DiscreteActions(space).to_env(np.arange(DiscreteActions(space).n))
    assert all(map(space.contains, every)) and len(np.unique(every, axis=0)) in (12, 16)


@pytest.mark.parametrize("mask", [[0, 1, 1, 0, 1], (np.int8([0, 1]), np.int8([1, 0, 1])), [0, 0, 0, 1, 0, 1]])
def test_a_combination_is_legal_where_all_its_parts_are(mask):
    assert DiscreteActions(spaces.MultiDiscrete([2, 3])).mask([mask], 1).tolist() == [[0, 0, 0, 1, 0, 1]]


def test_too_many_combinations_are_counted_without_overflow():
    layout = ActionLayout(spaces.MultiBinary(64), 4096)
    assert (layout.combinations, layout.size, len(layout.choices)) == (2**64, 128, 64)


NEST = spaces.Dict(a=spaces.Discrete(2, start=5), b=spaces.Box(0, 4, (1,)), c=spaces.Tuple([spaces.Discrete(3)]))


@pytest.mark.parametrize(
    ("most_joint", "flat", "legal"),
    [(6, [0, 0, 0, 0, 0, 1, 0.5], [1, 0, 1, 1, 0, 1, 1]), (5, [0, 1, 0.5, 0, 0, 1], [1, 1, 1, 1, 0, 1])],
)
def test_a_nest_is_joint_only_while_it_is_small(most_joint, flat, legal):
    layout = ActionLayout(NEST, most_joint)
    assert layout.from_env({"a": [6], "b": [[3]], "c": ([2],)}).tolist() == [flat]
    assert layout.to_rows(layout.to_env(np.float32([flat]))).tolist() == [[6, 3, 2]]
    batched = {"c": (np.array([[1, 0, 1]]),), "_c": np.array([True])}
    for masks in ([{"c": ([1, 0, 1],)}], [(None, None, [[1, 0, 1]])], np.array([[1, 1, 1, 0, 1]]), batched):
        assert layout.mask(masks, 1).tolist() == [legal]
    for wrong, words in (({"d": [1]}, "part 'd'"), ({"a": [1, 1, 1]}, "part 'a' has 3 flags"), ([1, 1], "shape")):
        with pytest.raises(ValueError, match=words):
            layout.mask([wrong], 1)


def test_the_mask_of_two_pairs_is_read_back_as_it_was():
    layout = ActionLayout(spaces.MultiBinary(2), 4)
    assert layout.as_given(layout.mask([[0, 1, 1, 1]], 1)).tolist() == [[0, 1, 1, 1]]


def test_a_teams_multibinary_has_a_choice_for_each_bit():
    assert ActionLayout(spaces.MultiBinary(2)).to_env(np.array([[0.1, 0.9, 0.7, 0.3]])).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(-1, 1, (4,), np.int64), [-1, 0, 1, 1]),
        (spaces.Box(-100, 100, (4,), np.int8), [-60, -10, 60, 100]),
        (spaces.Box(0, 1, (4,), bool), [0, 0, 1, 1]),
    ],
)
def test_a_teams_box_of_whole_numbers_gets_the_nearest(space, expected):
    (action,) = ActionLayout(space).to_env(np.float32([[-0.6, -0.1, 0.6, 1.5]]))
    assert action in space and action.tolist() == expected


@pytest.mark.parametrize(
    "box",
    [
        spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,)),
        spaces.Box(0, np.finfo(np.float32).max, (1,)),
        spaces.Box(np.finfo(np.float64).min, 1, (1,), np.float64),
        spaces.Box(0, np.finfo(np.float16).max, (1,), np.float16),
        spaces.Box(0, np.iinfo(np.int64).max, (1,), np.int64),
        spaces.Box(np.iinfo(np.int32).min, 0, (1,), np.int32),
    ],
)
def test_a_team_refuses_a_box_whose_bound_is_its_types_largest_number(box):
    with pytest.raises(ValueError, match="finite bounds"):
        bt.agents.MADDPG({"a": spaces.Discrete(2)}, {"a": spaces.Dict(push=box)})
