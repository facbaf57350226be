import gymnasium
import numpy as np
import pytest

import backtrail as bt
from backtrail.envs.atari import AtariEnvs
from backtrail.envs.games import find_game
from backtrail.envs.saved import as_trained

# A wrapper that does nothing moves a game from the vector emulator to a single one.
EMULATORS = pytest.mark.parametrize("wrappers", [[], [gymnasium.Wrapper]], ids=["vector", "single"])


def frames_of_steps(name, steps=40, **options):
    with bt.make_env(name, **options) as envs:
        counts = [envs.reset()[1]["frame_number"][0], *(envs.step([0])[4]["frame_number"][0] for _ in range(steps))]
    return set(np.diff(counts))


def test_an_id_skips_frames_as_gymnasium_says():
    assert frames_of_steps("Pong-v4") == {2, 3, 4}
    assert frames_of_steps("Pong") == frames_of_steps("PongDeterministic-v4") == {4}
    assert frames_of_steps("PongNoFrameskip-v4", env_kwargs={"obs_type": "ram"}) == {1}


def test_ids_without_a_version_are_gymnasiums_latest():
    assert bt.spaces_of("Blackjack") == bt.spaces_of("Blackjack-v1")
    assert bt.spaces_of("CartPole") == bt.spaces_of("CartPole-v1")
    assert [find_game(name) for name in ("PongNoFrameskip", "Pong", "blackjack", "ALE/Pong-v4")] == [
        ("pong", 0),
        ("pong", 0.25),
        ("blackjack", 0.25),
        ("pong", 0),
    ]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("Pong-v4", "PongNoFrameskip-v4"),
        ("ale_py:MsPacman-v0", "ALE/MsPacman-v5"),
        ("PongNoFrameskip", "ALE/Pong-v5"),
        ("Blackjack", "ALE/Blackjack-v5"),
        *((same, same) for same in ("pong", "Blackjack-v1", "CartPole-v1", "mine:Pong")),
    ],
)
def test_a_run_from_0_1_0_keeps_the_game_that_it_trained_on(name, meant):
    assert as_trained(name, {"env": name, "env_options": {"sticky": None}}) == meant
    assert as_trained(name, {"env": name, "env_options": {"sticky": None, "env_kwargs": None}}) == name


@pytest.mark.parametrize("frameskip", [1, 4])
def test_both_emulators_play_the_same_game(frameskip):
    kwargs, games = {"noop_max": 0, "frameskip": frameskip}, []
    for wrappers in ([], [gymnasium.Wrapper]):
        with bt.make_env("BreakoutNoFrameskip-v4", env_kwargs=kwargs, wrappers=wrappers) as envs:
            assert isinstance(envs, AtariEnvs) != bool(wrappers)
            envs.reset()
            games.append([envs.step([action]) for action in np.random.default_rng(0).integers(4, size=100)])
    for fast, plain in zip(*games):
        assert np.abs(fast[0].astype(int) - plain[0]).max() <= 1  # they round their resizing differently
        assert (fast[1], fast[4]["lives"]) == (plain[1], plain[4]["lives"])
    assert games[0][-1][4]["lives"] < 5 or frameskip == 1


@EMULATORS
def test_skip_action_set_start_and_cap(wrappers):
    kwargs = dict(frameskip=3, full_action_space=True, noop_max=0, use_fire_reset=False, max_num_frames_per_episode=30)
    with bt.make_env("pong", env_kwargs=kwargs, wrappers=wrappers) as envs:
        assert envs.single_action_space.n == 18 and envs.reset()[1]["episode_frame_number"] == 0
        assert [envs.step([17])[3][0] for _ in range(10)] == [False] * 9 + [True]


@EMULATORS
def test_a_game_starts_after_fire_and_fewer_frames_than_noop_max(wrappers):
    with bt.make_env("pong", env_kwargs={"noop_max": 4}, wrappers=wrappers) as envs:
        assert {envs.reset()[1]["episode_frame_number"][0] for _ in range(50)} == {1, 2, 3}


@EMULATORS
def test_episodic_life_ends_at_the_first_lost_life(wrappers):
    with bt.make_env("breakout", env_kwargs={"episodic_life": True}, wrappers=wrappers) as envs:
        envs.reset()
        while not (step := envs.step([1]))[2][0]:
            assert step[4]["lives"] == 5
        assert step[4]["lives"] == 4


def test_mode_and_difficulty_change_the_game():
    def screen(**kwargs):
        with bt.make_env("breakout", env_kwargs={"noop_max": 0, **kwargs}) as envs:
            envs.reset()
            return [envs.step([0])[0] for _ in range(3)][-1]

    usual = screen(mode=0, difficulty=0)
    assert not np.array_equal(usual, screen(mode=12)) and not np.array_equal(usual, screen(difficulty=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_kwargs": {"frame_skip": 2}}, "Did you mean frameskip"),
        ({"env_kwargs": {"frameskip": [4, 2]}}, "low < high"),
        ({"env_kwargs": {"frameskip": 0}}, "at least 1"),
        ({"env_kwargs": {"full_action_space": "yes"}}, "True or False"),
        ({"env_kwargs": {"mode": 99}}, r"modes \[0, 1\]"),
        ({"env_kwargs": {"difficulty": 9}}, r"difficulties \[0, 1, 2, 3\]"),
        ({"env_kwargs": {"repeat_action_probability": 0}, "sticky": 0.5}, "disagree"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        bt.make_env("pong", **options)
