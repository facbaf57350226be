"""Atari in colour, from the emulator to replay."""

import json

import gymnasium
import numpy as np
import pytest

import backtrail as bt
from backtrail.base.errors import UsageError
from backtrail.cli import main
from backtrail.envs.colour import luma_and_chroma
from backtrail.replay.store import Store

GAME = "AsterixNoFrameskip-v4"


def played(steps=12, **options):
    envs = bt.make_env(GAME, env_kwargs={"noop_max": 1}, **options)
    return np.array([envs.reset()[0][0], *(envs.step(np.array([t % 5]))[0][0] for t in range(steps))]).astype(int)


def test_luma_and_chroma_of_known_colours():
    white, red, blue, yellow = (255, 255, 255), (200, 0, 0), (0, 0, 100), (255, 255, 0)
    found = luma_and_chroma(np.array([white, red, blue, yellow], np.uint8).T[:, None])
    assert found[:, 0].T.tolist() == [[255, 128, 128], [60, 83, 233], [11, 194, 119], [226, 0, 149]]


def test_both_emulators_give_the_grey_stack_and_then_the_newest_colours():
    grey, colour, single = played(), played(colour=True), played(colour=True, wrappers=[gymnasium.Wrapper])
    assert colour.shape == single.shape == (13, 6, 84, 84) and not colour[0, :3].any()
    assert np.abs(colour[:, :4] - grey).mean() < 1 and np.abs(colour - single).mean() < 0.5
    assert np.ptp(colour[-1, 4]) > 50 and (colour[-1, 4:] != colour[-2, 4:]).any()


def test_a_blank_frame_has_no_colour_and_a_reset_leaves_the_other_games_alone():
    envs = bt.make_env(GAME, 2, colour=True, flicker=0.5, frame_stack=2)
    envs.reset()
    seen = np.array([envs.step(np.zeros(2, int))[0] for _ in range(12)])
    lit = seen.any((-1, -2))
    assert 0 < lit[..., 1].mean() < 1 and (lit[..., 1:] == lit[..., 1:2]).all()
    obs, _ = envs.reset(options={"reset_mask": np.array([True, False])})
    assert not obs[0, 0].any() and (obs[1] == seen[-1, 1]).all()


def test_replay_gives_it_back_and_keeps_each_grey_frame_once():
    seen, no = played(40, colour=True).astype(np.uint8), np.zeros(1, bool)
    store = Store(30, 1, [((6, 84, 84), np.uint8)], chroma=[2])
    for obs, next_obs in zip(seen[:, None], seen[1:, None]):
        store.begin_step((obs,))
        store.add(np.zeros(1), np.zeros(1), no, no, (next_obs,))
    assert (store.read(np.arange(14, 41) % 30)[0] == seen[14:]).all()
    assert store.obs[0].grey.stacked and not store.obs[0].grey.whole and store.history == 3


def test_a_dry_run_says_that_the_game_will_be_in_colour(capsys):
    main(["train", "dqn", GAME, "--dry-run", "--flicker", "0.5", "--replay-capacity", "3000"])
    rows = {name: rest for name, *rest in (line.split(None, 2) for line in capsys.readouterr().out.splitlines())}
    assert (rows["colour"], rows["flicker"]) == (["True", "to suit the agent"], ["0.5", "given"])


def test_the_command_chooses_colour_and_the_agent_keeps_it(tmp_path):
    def shape(*flags):
        main(["train", *flags, "--out", str(out := tmp_path / str(len([*tmp_path.iterdir()]))), "--no-progress"])
        return json.loads((out / "config.json").read_text())["observation_space"]["shape"][0]

    short = "dqn", GAME, "--steps", "2", "--n-envs", "1", "--eval-interval", "none", "--replay-capacity", "100"
    assert [shape(*short), shape(*short, "--no-colour"), shape(*short, "--preset", "light")] == [6, 4, 4]
    assert shape("--config", str(tmp_path / "0")) == 6
    agent = bt.load(tmp_path / "0")
    assert bt.evaluate(agent, GAME, 1, max_episode_steps=3).lengths == [3]
    with pytest.raises(UsageError, match="frame_stack and colour"):
        bt.evaluate(agent, GAME, 1, colour=False)
    with pytest.raises(UsageError, match="colour=True"):
        agent.act(np.zeros((4, 84, 84), np.uint8))


def test_python_gets_the_colour_that_the_command_gets():
    def planes(kind, options=(), **settings):
        return kind(*bt.spaces_of(GAME, **dict(options)), **settings).observation_space.shape[0]

    dqn, wrapped = bt.agents.DQN, {"wrappers": [gymnasium.Wrapper]}
    assert [planes(dqn), planes(dqn, {"frame_stack": 1})] == [6, 3]
    grey = planes(dqn, preset="light"), planes(dqn, {"colour": False}), planes(dqn, wrapped), planes(bt.agents.PPO)
    assert grey == (4, 4, 4, 4)


def test_a_new_agent_that_chose_colour_settles_for_grey(tmp_path):
    def new(**options):
        return bt.agents.DQN(*bt.spaces_of(GAME, **options), replay_capacity=100)

    short, frame = dict(n_envs=1, eval_interval=None, progress=False), np.zeros((4, 84, 84), np.uint8)
    bt.train(new(colour=False), GAME, 2, outdir=tmp_path, **short)
    for meet_grey in (
        lambda agent: agent.act(frame),
        lambda agent: agent.load(tmp_path / "final"),
        lambda agent: agent.init_from(tmp_path),
        lambda agent: bt.train(agent, GAME, 2, wrappers=[gymnasium.Wrapper], **short),
    ):
        with pytest.warns(UserWarning, match="made again for grey"):
            meet_grey(agent := new())
        assert agent.observation_space.shape == frame.shape
    next((edited := new()).model.parameters()).data += 1
    for agent in (edited, new(colour=True)):
        with pytest.raises(UsageError, match="colour=True"):
            agent.act(frame)


def test_colour_is_refused_where_it_cannot_be_given():
    for env, options in [("CartPole-v1", {}), (GAME, {"env_kwargs": {"obs_type": "ram"}})]:
        with pytest.raises(UsageError, match="colour is for Atari"):
            bt.make_env(env, colour=True, **options)
    with pytest.raises(UsageError, match="three planes"):
        bt.make_env(GAME, colour=True, wrappers=[gymnasium.wrappers.FlattenObservation])
