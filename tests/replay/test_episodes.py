"""Replay as data."""

import copy
import shutil

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import backtrail as bt
from tests.toys import ROOT, SMALL, VECTOR, Counter, Masked, Sampled, statistic, train, weights

CARTPOLE = bt.spaces_of("CartPole-v1")


def played(env="CartPole-v1", steps=120, **settings):
    train(agent := bt.agents.DQN(*bt.spaces_of(env), **{**SMALL, **settings}), env, steps, n_envs=2)
    return agent


def by_content(episodes):
    return sorted(episodes, key=repr)


class Lives(Counter):
    def reset(self, **keywords):
        return super().reset(**keywords)[0], {"lives": 3}

    def step(self, action):
        return *super().step(action)[:4], {"lives": 3 - self.count // 2}


@pytest.mark.parametrize("truncates", [False, True])
def test_episodes_come_out_as_they_were_played(truncates):
    settings = dict(clip_rewards=True, life_loss_terminal=True)
    agent = played(lambda: Lives(4, -7.5, truncates), 10, **settings)
    first, _, under_way, _ = episodes = list(agent.replay.episodes())
    assert first["observations"].tolist() == [[0], [1], [2], [3], [4]] and first["rewards"].tolist() == [-7.5] * 4
    assert first["terminations"].tolist() == [0, 0, 0, not truncates] and first["truncations"].tolist() == [
        0,
        0,
        0,
        truncates,
    ]
    assert (len(under_way["actions"]), under_way["truncations"][-1]) == (1, True)
    (other := bt.agents.DQN(VECTOR, spaces.Discrete(2), **settings)).replay.add_episodes(episodes[:1])
    batch = other.replay.batch(other.replay.starts())
    assert batch.reward[0].tolist() == [-1] * 4 and batch.terminal[0].tolist() == [False, True] * 2


NESTED = spaces.Dict({"eye": spaces.Box(0, 255, (48, 64, 3), np.uint8), "n": spaces.Discrete(3, start=4)})


@pytest.mark.parametrize(
    "env",
    [Masked, lambda: Masked(in_obs=True), lambda: Sampled(NESTED, spaces.MultiDiscrete([2, 3], start=[1, 5]))],
    ids=["mask", "mask in the observation", "nested"],
)
def test_episodes_go_round_unchanged_and_fix_no_number_of_environments(env):
    episodes = list(played(env, 40, replay_start_size=100).replay.episodes())
    agent = bt.agents.DQN(*bt.spaces_of(env), **SMALL)
    agent.replay.add_episodes(episodes)
    np.testing.assert_equal(list(agent.replay.episodes()), episodes)
    agent.prepare(3)
    np.testing.assert_equal(by_content(agent.replay.episodes()), by_content(episodes))
    train(agent, env, 30, n_envs=3)
    agent.replay.add_episodes(episodes)
    train(agent, env, 30, n_envs=3)
    assert len(agent.replay) == 140 and np.isfinite(statistic(agent, "average_loss"))


def test_stacked_screens_go_round_and_a_full_ring_gives_only_whole_frames():
    train(agent := bt.agents.DQN(*bt.spaces_of("pong"), replay_capacity=60, lr=0), "pong", 100, n_envs=2)
    episodes = list(agent.replay.episodes())
    (other := bt.agents.DQN(*bt.spaces_of("pong"), replay_capacity=60)).replay.add_episodes(episodes[:1])
    (again,), frames = other.replay.episodes(), episodes[0]["observations"]
    assert frames.shape == (27, 6, 84, 84) and np.array_equal(frames[1:, :3], frames[:-1, 1:4])
    assert np.array_equal(again["observations"], frames)


def test_an_episode_longer_than_a_lane_goes_on_in_the_next():
    agent = bt.agents.DQN(VECTOR, spaces.Discrete(2), replay_capacity=80, n_step=1)
    agent.replay.add_episodes(played(lambda: Counter(30), 60, replay_start_size=100).replay.episodes())
    agent.prepare(4)
    steps = [float(x) for episode in agent.replay.episodes() for (x,) in episode["observations"][:-1]]
    assert sorted(steps) == sorted([*range(30)] * 2)


def test_an_added_episode_gets_the_states_embeddings_and_priorities_that_acting_leaves():
    settings = dict(lr=0, recurrent=True, prioritized=True, memory_weight=0.4, sequence_length=3, burn_in=2, **SMALL)
    settings |= dict(replay_start_size=99, planning={"min_repeats": 0})
    acted, added = (bt.agents.DQN(VECTOR, spaces.Discrete(2), **settings) for _ in "ab")
    train(acted, lambda: Counter(11, truncates=True), 11, n_envs=1)
    added.replay.add_episodes(acted.replay.episodes())
    starts = acted.replay.starts()
    assert starts.tolist() == added.replay.starts().tolist() == [0, 3, 6, 9] and acted.replay.windows.states.any()
    for read in (lambda r: r.windows.warm_up(starts)[1], lambda r: r.index.tree[starts]):
        assert read(added.replay) == pytest.approx(read(acted.replay), abs=1e-5)
    assert added.q_values([[0.0]], planned=True) == pytest.approx(acted.q_values([[0.0]], planned=True), abs=1e-3)


def test_a_real_minari_dataset_is_written_from_replay_and_learned_from(tmp_path, monkeypatch, seed):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gymnasium.make("FrozenLake-v1", desc=["SFF", "FHG"], is_slippery=False)
    explorer = bt.agents.DQN(*bt.spaces_of(env), explorer="ConstantEpsilonGreedy(1)", replay_start_size=1000, seed=seed)
    train(explorer, env, 400)
    buffers = [EpisodeBuffer(**episode, infos={}) for episode in explorer.replay.episodes()]
    with pytest.warns(UserWarning, match="is set to None"):
        minari.create_dataset_from_buffers("lake/random-v0", buffers, env=env)
    dataset = minari.load_dataset("lake/random-v0")
    agent = bt.agents.DQN(
        dataset.observation_space,
        dataset.action_space,
        n_step=1,
        gamma=0.5,
        lr=3e-3,
        target_update_interval=80,
        update_interval=8,
        seed=seed,
    )
    agent.replay.add_episodes(dataset)
    agent.learn(updates=150)
    assert (len(agent.replay), agent.t, statistic(agent, "n_updates")) == (400, 0, 150)
    assert bt.evaluate(agent, env, 1).lengths == [3] and statistic(agent, "n_target_updates") == 15


GOOD = dict(observations=np.zeros((3, 4)), actions=[0, 1], rewards=[0, 1], terminations=[0, 1], truncations=[0, 0])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (dict(observations=np.zeros((2, 4))), "2 observations for 2 actions"),
        (dict(observations=np.zeros((3, 5))), r"shape \(5,\)"),
        (dict(observations=[[0] * 4, [0] * 4, [np.nan] * 4]), "row 2 gave a non-finite observation"),
        (dict(observations="abc"), "shape"),
        (dict(actions=[0, 2]), "action 2 at step 1 is not in"),
        (dict(actions=[0.5, 1]), "action 0.5 at step 0"),
        (dict(actions=[[0], [1]]), r"actions have shape \(2, 1\)"),
        (dict(actions=[]), "no steps"),
        (dict(rewards=[0, np.nan]), "rewards hold nan at step 1"),
        (dict(rewards=[0, 1, 2]), r"rewards have shape \(3,\), where \(2,\)"),
        (dict(rewards=["a", "b"]), "not numbers"),
        (dict(terminations=[1, 0]), "ends at step 0"),
        (dict(truncations=None), "no truncations"),
        (dict(infos={"action_mask": [[0, 1]] * 3}), "step 0 is one that its action_mask forbids"),
        (dict(columns={"mine": [1]}), r"mine have shape \(1,\)"),
    ],
)
def test_a_faulty_episode_is_refused_with_its_index_and_replay_is_left_as_it_was(fault, cause):
    agent = played(steps=10)
    before = copy.deepcopy(agent.replay.state_dict())
    with pytest.raises(ValueError, match=f"Episode 1 cannot be added.*{cause}"):
        agent.replay.add_episodes([GOOD, GOOD | fault])
    np.testing.assert_equal(agent.replay.state_dict(), before)


def test_other_misuse_is_explained():
    agent = bt.agents.DQN(*CARTPOLE, replay_capacity=100)
    for attempt, cause in [
        (lambda: agent.learn(updates=1), "nothing to learn from"),
        (lambda: agent.learn(-1), "whole number"),
        (lambda: agent.replay.add_episodes(GOOD), "list of episodes"),
        (lambda: agent.replay.add_episodes([GOOD] * 34), "102 observations, but replay_capacity is 100"),
        (lambda: bt.agents.QMIX({"a": VECTOR}, {"a": spaces.Discrete(2)}).replay.episodes(), "single agent's"),
    ]:
        with pytest.raises(ValueError, match=cause):
            attempt()


def test_a_refused_number_of_environments_loses_no_added_episode():
    agent = bt.agents.DQN(*CARTPOLE, replay_capacity=100)
    agent.replay.add_episodes([GOOD])
    with pytest.raises(ValueError, match="too few steps"):
        agent.batch_act(np.zeros((50, 4)))
    assert len(agent.replay) == 2


def test_learning_in_pieces_is_learning_at_once():
    agents = [bt.agents.Rainbow(*CARTPOLE, **SMALL) for _ in range(2)]
    for agent, pieces in zip(agents, ([10], [3, 0, 7])):
        agent.replay.add_episodes([GOOD])
        for updates in pieces:
            agent.learn(updates)
    assert torch.equal(*map(weights, agents))


def test_format_1_gives_true_terminations_and_says_that_its_rewards_were_clipped(tmp_path):
    run = shutil.copytree(ROOT / "tests/run/format-1/screen-finished", tmp_path / "run")
    shutil.rmtree(run / "final")  # so that the checkpoint is opened, with its replay
    agent = bt.load(run)
    with pytest.warns(UserWarning, match="only clipped rewards"):
        episodes = list(agent.replay.episodes())
    assert any("life_lost" in episode.get("infos", {}) for episode in episodes)
    assert not any(episode["terminations"][:-1].any() for episode in episodes)
    assert any(episode["terminations"][-1] for episode in episodes)
