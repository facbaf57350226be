"""Environments as people have them: half-migrated, with odd infos, rewards and flags, and masks in a method."""

import threading
from decimal import Decimal

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import backtrail as bt
from backtrail.envs.infos import batched
from backtrail.run.player import Player
from tests.team_toys import Toy
from tests.toys import SMALL, Counter, Masked, train


class Reshaped(Counter):
    """Returns what `step` and `reset` make of its usual results."""

    def __init__(self, step=None, reset=None):
        super().__init__()
        self.on_step, self.on_reset = step or (lambda *all: all), reset or (lambda *all: all)

    def step(self, action):
        return self.on_step(*super().step(action))

    def reset(self, seed=None):
        return self.on_reset(*super().reset(seed=seed))


def score(env, **options):
    return bt.evaluate(bt.agents.DQN(*bt.spaces_of(env)), env, 2, **options).mean


@pytest.mark.parametrize(
    "step",
    [
        lambda o, r, d, t, i: (o, r, d, i),
        lambda o, r, d, t, i: (o, r, d, None),
        lambda o, r, d, t, i: (o, r, False, d),
        lambda o, r, d, t, i: [o, np.float16(r), int(d), None, "extra"],
        lambda o, r, d, t, i: (o, np.array([r]) if d else r, np.array([d]), np.bool_(t), [1]),
        lambda o, r, d, t, i: (o, torch.tensor(r, requires_grad=True), torch.tensor([d]), 0.0, None),
        lambda o, r, d, t, i: (o.tolist(), Decimal(1), d, t, {"lives": None if d else "many", "action_mask": None}),
        lambda o, r, d, t, i: (o.astype(object), True, d, t, i),
    ],
)
@pytest.mark.parametrize("reset", [lambda o, i: o, lambda o, i: (o, None), lambda o, i: [o, i]])
def test_any_mixture_of_apis_and_types_plays(step, reset):
    assert score(lambda: Reshaped(step, reset)) == 3


class OldWrapper(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, done, info = self.env.step(action)
        return obs, reward, done, info


class Unseeded(gymnasium.Wrapper):
    def reset(self):
        return self.env.reset()[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OldWrapper(Counter()), r"mix old Gym's API.*test_mixed_apis.py"),
        (lambda: gymnasium.wrappers.TimeLimit(Reshaped(), 9), "mix old Gym's API.*'options'"),
        (lambda: gymnasium.wrappers.TimeLimit(Unseeded(Counter()), 9), "mix old Gym's API.*'seed'"),
        (lambda: Reshaped(lambda o, r, d, t, i: (o, r, d)), "returned 3 values"),
        (lambda: Reshaped(lambda o, r, d, t, i: None), "returned NoneType"),
        (lambda: Reshaped(lambda o, r, d, t, i: (o, None, d, t, i)), "None as its reward"),
        (lambda: Reshaped(lambda o, r, d, t, i: (o, [1, 2], d, t, i)), "must be one number"),
        (lambda: Reshaped(lambda o, r, d, t, i: (o, r, "False", t, i)), "must be True or False"),
        (lambda: Reshaped(lambda o, r, d, t, i: (o, r, d, i, t)), "as its truncated"),
        (lambda: Reshaped(reset=lambda o, i: None), "returned no observation"),
    ],
)
def test_what_cannot_be_played_is_refused_with_the_fix(make, message):
    with pytest.raises(bt.BacktrailError, match=message):
        score(make)


def test_an_environments_own_unpacking_error_is_not_blamed_on_its_api():
    def step(*five):
        first, second = five
        return first, second

    with pytest.raises(ValueError, match=r"^too many values"):
        score(lambda: Reshaped(step))


def test_a_reset_that_takes_no_seed_is_seeded_all_the_same():
    first, second = (bt.make_env("CartPole-v1", 3, wrappers=[Unseeded]).reset()[0] for _ in range(2))
    assert np.array_equal(first, second) and len(np.unique(first, axis=0)) == 3


def test_an_old_resets_pair_of_numbers_is_one_observation():
    class Pair(Counter):
        observation_space = spaces.Box(0, 9, (2,))

        def reset(self):
            return 1.0, 2.0

    assert bt.make_env(Pair).reset()[0].tolist() == [[1, 2]]


def test_infos_keep_their_values_whatever_their_types():
    info = batched(
        [{"n": 1, "seen": np.arange(2), "who": None, "trade": {"size": 2}}, {"n": 0.5, "seen": np.arange(3), "who": 1}]
    )
    assert info["n"].tolist() == [1, 0.5] and [len(row) for row in info["seen"]] == [2, 3]
    assert info["who"].tolist() == [None, 1] and info["trade"]["size"][0] == 2
    assert info["_trade"].tolist() == info["trade"]["_size"].tolist() == [True, False]


def test_an_info_that_cannot_be_pickled_does_not_stop_a_subprocess():
    def make():
        return Reshaped(lambda o, r, d, t, i: (o, r, d, t, {"lock": threading.Lock(), "n": 4}))

    with bt.make_env(make, subprocess=True) as envs:
        envs.reset()
        assert envs.step([0])[4]["n"].tolist() == [4]


def test_an_environment_that_does_not_mention_its_lives_has_not_lost_one():
    class Watcher:
        def learn_ahead(self):
            pass

        def batch_observe(self, obs, reward, done, reset, mask, life_lost, **more):
            self.lost = life_lost

    steps = iter([None, lambda o, r, d, t, i: (o, r, d, t, {"lives": 2})])
    player = Player(bt.make_env(lambda: Reshaped(next(steps), lambda o, i: (o, {"lives": 3})), 2))
    player.reset(None)
    player.step([0, 0], watcher := Watcher())
    assert watcher.lost.tolist() == [False, True]


class MaskedByMethod(Masked):
    def show(self):
        return super().show()[0], {}

    def action_masks(self):
        return self.mask.tolist()


def wrapped():
    return gymnasium.wrappers.TimeLimit(MaskedByMethod(), 3)


@pytest.mark.parametrize("options", [{}, {"frame_stack": 2}, {"subprocess": True}])
def test_action_masks_are_obeyed_through_wrappers(options):
    agent = bt.agents.DQN(*bt.spaces_of(wrapped, **options), **SMALL)
    assert train(agent, wrapped, 60, n_envs=2, **options).episodes == 20  # an illegal action is an error


@pytest.mark.parametrize(
    ("kind", "mode"), [*((SyncVectorEnv, mode) for mode in AutoresetMode), (AsyncVectorEnv, AutoresetMode.NEXT_STEP)]
)
def test_action_masks_are_obeyed_in_a_ready_vector_environment(kind, mode):
    envs = kind([wrapped, MaskedByMethod], autoreset_mode=mode)
    assert train(bt.agents.DQN(*bt.spaces_of(envs), **SMALL), envs, 48).episodes == 14
    envs.close()


class OddTeam(Toy):
    length, actions = 3, dict.fromkeys("ab", spaces.MultiBinary(2))

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0]

    def info(self, agent):
        return {"seen": np.arange(self.count), "note": self.count or "none"} if agent == "a" else self.count

    def pay(self, actions):
        return {"a": np.array([1.0]), "b": 2}


def test_a_team_may_have_odd_infos_and_rewards_and_multibinary_actions():
    assert bt.evaluate(bt.agents.MADDPG(*bt.spaces_of(OddTeam)), OddTeam, 2).returns == [9, 9]


def test_a_teams_four_dicts_are_refused_with_the_fix():
    class Old(OddTeam):
        def step(self, actions):
            return super().step(actions)[:4]

    with pytest.raises(ValueError, match="Split any `dones`"):
        bt.evaluate(bt.agents.MADDPG(*bt.spaces_of(Old)), Old, 1)
