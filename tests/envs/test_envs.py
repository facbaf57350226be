import multiprocessing
import os

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import backtrail as bt
from backtrail.envs.atari import find_game
from tests.toys import SMALL, Counter, Faulty, Masked, statistic, train

VECTORS = {
    "sync": SyncVectorEnv,
    "async": AsyncVectorEnv,
    "async-by-pipe": lambda makers, **mode: AsyncVectorEnv(makers, shared_memory=False, **mode),
    "wrapped": lambda makers, **mode: VectorWrapper(SyncVectorEnv(makers, copy=False, **mode)),
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", VECTORS)
def test_no_reset_step_is_stored_logged_or_scored_in_any_autoreset_mode(kind, mode, tmp_path):
    envs = VECTORS[kind]([lambda: Counter(3), lambda: Counter(5, truncates=True)], autoreset_mode=mode)
    agent = bt.agents.DQN(*bt.spaces_of(envs))
    train(agent, envs, 60, outdir=tmp_path)
    store = agent.replay.store
    slots = np.flatnonzero(store.has_action)
    assert len(slots) == agent.t and (store.reward[slots] == 1).all()
    assert (store.read(slots + 2)[0] == store.read(slots)[0] + 1).all()
    logged = np.loadtxt(tmp_path / "episodes.csv", delimiter=",", skiprows=1)
    assert set(logged[:, 1]) == set(logged[:, 2]) == {3, 5}
    assert bt.evaluate(agent, envs, 4).returns == [3, 5, 3, 5]
    envs.close()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "wrapped"])
@pytest.mark.parametrize("in_obs", [False, True])
def test_masks_follow_their_observations_in_any_autoreset_mode(kind, mode, in_obs):
    envs = VECTORS[kind]([lambda: Masked(in_obs)] * 2, autoreset_mode=mode)
    for agent in (bt.agents.REINFORCE(*bt.spaces_of(envs)), bt.agents.DQN(*bt.spaces_of(envs), **SMALL)):
        train(agent, envs, 80, eval_interval=30, eval_episodes=3)
        assert statistic(agent, "n_updates") > 0
    store = agent.replay.store
    assert store.columns["illegal"][np.flatnonzero(store.has_action & store.terminal) + 2].all()


def test_gymnasiums_native_vector_cartpole_is_learned_from_real_steps_only():
    envs = gymnasium.make_vec("CartPole-v1", 4)
    result = train(agent := bt.agents.DQN(*bt.spaces_of(envs)), envs, 400, eval_interval=200, eval_episodes=4)
    store = agent.replay.store
    assert result.episodes > 5 and (store.reward[store.has_action] == 1).all() and result.steps == len(store)


def test_subprocesses_give_the_same_episodes_as_this_process():
    agent = bt.agents.DQN(*bt.spaces_of("CartPole-v1"))
    assert bt.evaluate(agent, "CartPole-v1", 3, subprocess=True) == bt.evaluate(agent, "tests.toys:cartpole", 3)


def boom(*step):
    raise KeyError("the engine stalled")


@pytest.mark.parametrize(
    ("subprocess", "fault", "error", "message"),
    [
        (False, boom, KeyError, "the engine stalled"),
        (True, boom, KeyError, "the engine stalled"),
        (True, lambda *step: os._exit(7), bt.BacktrailError, "environment 0 died, with exit code 7"),
    ],
)
def test_an_environments_failure_ends_the_run_with_its_own_error(subprocess, fault, error, message):
    with pytest.raises(error, match=message):
        train(bt.agents.DQN(*bt.spaces_of(Counter)), lambda: Faulty(5, fault), 100, n_envs=2, subprocess=subprocess)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("name", "game"),
    [
        ("ALE/Pong-v5", ("pong", 0.25)),
        ("pong", ("pong", 0.25)),
        ("PongNoFrameskip-v4", ("pong", 0)),
        ("MsPacmanNoFrameskip-v0", ("ms_pacman", 0.25)),
        ("ms_pacman", ("ms_pacman", 0.25)),
        ("Blackjack-v1", None),
        ("combat", None),
    ],
)
def test_game_names(name, game):
    assert find_game(name) == game


@pytest.mark.parametrize("name", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_a_step_is_four_frames_and_a_bad_action_does_not_hang(name):
    with bt.make_env(name, 1) as envs:
        obs, before = envs.reset()
        assert obs.shape == (1, 4, 84, 84) and envs.step([0])[4]["frame_number"] - before["frame_number"] == 4
        with pytest.raises(ValueError, match="not all in Discrete"):
            envs.step([6])
        with pytest.raises(RuntimeError, match="Call send first"):
            envs.recv()


def test_a_flickered_frame_stays_blank_down_the_stack():
    with bt.make_env("pong", 1, flicker=0.5) as envs:
        envs.reset()
        blank = np.array([~envs.step([0])[0][0].any((1, 2)) for _ in range(200)])
    assert (blank[1:, :-1] == blank[:-1, 1:]).all() and 0.35 < blank[:, -1].mean() < 0.65


def test_atari_scores_are_unclipped_whole_games():
    agent = bt.agents.DQN(*bt.spaces_of("space_invaders", frame_stack=1))
    result = bt.evaluate(agent, "space_invaders", 1, explorer=bt.explorers.ConstantEpsilonGreedy(1))
    assert result.mean % 5 == 0 and result.mean >= 20 and result.lengths[0] > 250 and not result.cut


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_ready_atari_vector_environment_trains(mode):
    envs = AtariVectorEnv("pong", 2, autoreset_mode=mode, max_num_frames_per_episode=100)
    assert train(bt.agents.DQN(*bt.spaces_of(envs)), envs, 120).episodes >= 4


def test_neighbouring_seeds_share_no_episode():
    first, second = (bt.make_env("CartPole-v1", 4, seed).reset()[0] for seed in (0, 1))
    assert len(np.unique(np.concatenate([first, second]), axis=0)) == 8


def test_stepping_past_an_ending_says_how_to_reset():
    envs = bt.make_env(lambda: Counter(1), 2)
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(RuntimeError, match="reset_mask"):
        envs.step([0, 0])


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("pnog", {}, "Did you mean pong"),
        ("ALE/Brekout-v5", {}, "Did you mean ALE/Breakout-v5"),
        ("CartPole-v7", {}, "Did you mean CartPole-v"),
        ("tests.toys:cartpol", {}, "Did you mean cartpole"),
        ("no_such_module:make", {}, "Cannot import"),
        ("CartPole-v1", {"sticky": 0.25}, "for Atari"),
        ("pong", {"flicker": 2}, "flicker must be"),
        (Counter(), {"n_envs": 3}, "function that makes one"),
        (lambda: 3, {}, "not an environment"),
    ],
)
def test_bad_environments_are_explained(env, options, message):
    with pytest.raises(ValueError, match=message):
        bt.make_env(env, **options)
