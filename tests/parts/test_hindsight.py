"""Hindsight experience replay."""

import functools
import runpy

import gymnasium
import numpy as np
import pytest
import torch

import backtrail as bt
from backtrail.base.errors import UsageError
from tests.toys import ROOT, train, weights

EXAMPLE = runpy.run_path(ROOT / "examples/reach_goals.py")
FlipBits, success_rate = EXAMPLE["FlipBits"], EXAMPLE["success_rate"]
GOAL = gymnasium.spaces.Box(0, 9, (1,))


class Walk(gymnasium.Env):
    """It goes from 0 to 3 whatever is done, and crashes there. The goal pays 10, and step t costs t, as info says."""

    observation_space = gymnasium.spaces.Dict(achieved_goal=GOAL, desired_goal=GOAL)
    action_space = gymnasium.spaces.Discrete(2)
    goal = 9

    def compute_reward(self, achieved, desired, info):
        return 10.0 * (achieved == desired)[0] - info["cost"]["fuel"]

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return {"achieved_goal": np.float32([self.t]), "desired_goal": np.float32([self.goal])}

    def step(self, action):
        self.t += 1
        obs, info = self.observe(), {"cost": {"fuel": self.t}, "unsaveable": object()}
        return obs, self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info), self.t == 3, False, info


class Stopping(Walk):
    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired)[0]


class Arriving(Walk):
    """Its episodes end at their goal, but it has no compute_terminated to say so."""

    goal = 3


def made(env, cls=bt.agents.DQN, goals=30, **settings):
    return cls(*bt.spaces_of(env), relabel=[f"Hindsight({goals})"], hidden_size=16, **settings)


def relabelled(agent):
    """Each short episode as (its first place, its goal, its rewards, whether it terminates)."""
    found = set()
    for episode in agent.replay.episodes():
        obs = episode["observations"]
        assert len(set(obs["desired_goal"][:, 0])) == 1 and (np.diff(obs["achieved_goal"][:, 0]) == 1).all()
        ends = bool(episode["terminations"][-1])
        found.add((obs["achieved_goal"][0, 0], obs["desired_goal"][0, 0], *episode["rewards"], ends))
    return found


MISSED = {(0, 2, -1, False), (0, 3, -1, False), (1, 3, -2, False), (2, 3, 7, True)}


@pytest.mark.parametrize(
    ("env", "options", "expected"),
    [
        (Walk, {}, {(0, 9, -1, -2, -3, True), (0, 1, 9, False), (1, 2, 8, False)}),
        (Stopping, {"subprocess": True}, {(0, 9, -1, -2, -3, True), (0, 1, 9, True), (1, 2, 8, True)}),
        (Arriving, {}, {(0, 3, -1, -2, 7, True), (0, 1, 9, True), (1, 2, 8, True)}),
    ],
)
def test_steps_get_later_goals_and_the_environments_rewards_and_terminations(env, options, expected):
    train(agent := made(env), env, 6, n_envs=2, **options)
    assert relabelled(agent) == MISSED | expected and len(agent.replay) == 6 * 31


def test_a_recurrent_agent_gets_episodes_from_their_start():
    train(agent := made(Stopping, recurrent=True), Stopping, 3, n_envs=1)
    expected = {(0, 9, -1, -2, -3, True), (0, 1, 9, True), (0, 2, -1, 8, True), (0, 3, -1, -2, 7, True)}
    assert relabelled(agent) == expected


def test_a_reward_part_changes_the_new_steps_too():
    train(agent := made(Stopping, reward="ClipReward(-1, 2)"), Stopping, 3, n_envs=1)
    assert set(agent.replay.batch(agent.replay.starts()).reward[0].tolist()) == {-1, 2}


def test_a_loop_of_ones_own_names_its_environment():
    def play(agent):
        obs, _ = env.reset()
        for _ in range(3):
            obs, reward, terminated, _, info = env.step(agent.act(obs))
            agent.batch_observe([obs], [reward], [terminated], [False], info={"cost": {"fuel": [info["cost"]["fuel"]]}})

    with pytest.raises(UsageError, match="use_goals_of"):
        play(made(env := Stopping()))
    (agent := made(env)).use_goals_of(env)
    play(agent)
    assert relabelled(agent) > MISSED


def test_what_would_be_relabelled_wrongly_is_refused():
    with pytest.raises(UsageError, match="achieved_goal and a desired_goal"):
        made("CartPole-v1")
    with pytest.raises(UsageError, match="found none"):
        made(Walk).use_goals_of(gymnasium.make("CartPole-v1"))
    with pytest.raises(UsageError, match="wrapper that changes the rewards"):
        train(made(Walk), Walk, 3, n_envs=1, wrappers=["gymnasium.wrappers:ClipReward(0, 1)"])


def test_it_resumes_bit_identically_in_mid_episode(tmp_path):
    whole, first = (made(Stopping, goals=2, replay_start_size=20, replay_capacity=70) for _ in range(2))
    train(whole, Stopping, 60, n_envs=2)
    train(first, Stopping, 32, n_envs=2, outdir=tmp_path)
    train(second := bt.load(tmp_path), Stopping, 60, outdir=tmp_path, resume=True)
    assert torch.equal(weights(second), weights(whole)) and not torch.equal(weights(first), weights(whole))


def test_dqn_flips_bits_that_chance_hardly_ever_matches(seed):
    env = functools.partial(FlipBits, 10)
    train(agent := bt.agents.DQN(*bt.spaces_of(env), relabel=["Hindsight"], update_interval=4, seed=seed), env, 4000)
    assert success_rate(agent, env, 30) > 0.7


def test_gymnasium_robotics_is_relabelled_by_its_own_threshold():
    pytest.importorskip("gymnasium_robotics")
    train(agent := made("FetchReach-v4", bt.agents.SAC, goals=4), "FetchReach-v4", 50)
    _, *steps = agent.replay.episodes()
    misses = np.array(
        [np.subtract(*(x["observations"][f"{k}_goal"][1] for k in ("achieved", "desired"))) for x in steps]
    )
    rewards = [step["rewards"][0] for step in steps]
    assert len(steps) == 200 and set(rewards) == {-1, 0} and not any(step["terminations"][0] for step in steps)
    assert rewards == [-float(distance > 0.05) for distance in np.linalg.norm(misses, axis=1)]
