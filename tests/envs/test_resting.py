"""In an evaluation, an environment whose episode is over is not played on."""

import gymnasium
import numpy as np
import pytest

import backtrail as bt
from backtrail.compat.old_gym import layers_of
from backtrail.envs.emulators import SeparateEmulators
from backtrail.envs.make import open_envs
from backtrail.settings.env import EnvSettings


@pytest.mark.parametrize("options", [{"flicker": 0.3}, {"colour": True, "env_kwargs": {"episodic_life": True}}])
def test_games_that_may_rest_play_as_those_of_one_emulator(options):
    both = [open_envs("breakout", 2, 0, EnvSettings(**options), 1, may_rest) for may_rest in (False, True)]
    np.testing.assert_equal(*(envs.reset() for envs in both))
    ends = 0
    for actions in np.random.default_rng(0).integers(2, size=(200, 2)):
        joint, separate = (envs.step(actions) for envs in both)
        np.testing.assert_equal(joint, separate)
        if (ended := joint[2] | joint[3]).any():
            ends += 1
            np.testing.assert_equal(*(envs.reset(options={"reset_mask": ended}) for envs in both))
    assert ends


def test_an_evaluation_steps_only_the_games_that_count_and_scores_the_same(monkeypatch):
    stepped, send = [], SeparateEmulators.send
    monkeypatch.setattr(SeparateEmulators, "send", lambda *given: stepped.append(len(given[-1])) or send(*given))
    agent = bt.agents.DQN(*bt.spaces_of("breakout"), preset="light", replay_capacity=100)
    settings = dict(episodes=4, n_envs=2, explorer=bt.explorers.ConstantEpsilonGreedy(1.0))
    result = bt.evaluate(agent, "breakout", **settings)
    assert sum(stepped) == sum(result.lengths) < 2 * len(stepped)
    with bt.make_env("breakout", 2) as joint:
        assert bt.evaluate(agent, joint, **settings) == result


class CountsSteps(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        return super().step(action)


def counted():
    return CountsSteps(gymnasium.make("CartPole-v1"))


def steps_of(env):
    return next(layer.steps for layer in layers_of(env) if isinstance(layer, CountsSteps))


@pytest.mark.parametrize("subprocess", [False, True])
def test_your_own_environment_is_stepped_only_in_the_episodes_that_count(subprocess):
    agent = bt.agents.DQN(*bt.spaces_of("CartPole-v1"), replay_capacity=100)
    with bt.make_env(counted, 2, subprocess=subprocess) as envs:
        result = bt.evaluate(agent, envs, 3, explorer=bt.explorers.ConstantEpsilonGreedy(1.0))
        first, second, third = result.lengths
        assert [envs.apply(lane, steps_of) for lane in range(2)] == [first + third, second]
        envs.reset()
        envs.step(np.zeros(2, int))
        assert envs.apply(1, steps_of) == second + 1
