"""In an evaluation, an Atari game that is over is not played on."""

import numpy as np
import pytest

import backtrail as bt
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
    monkeypatch.setattr(SeparateEmulators, "send", lambda own, x: stepped.append((~own.resting).sum()) or send(own, x))
    agent = bt.agents.DQN(*bt.spaces_of("breakout"), preset="light", replay_capacity=100)
    settings = dict(episodes=4, n_envs=2, explorer=bt.explorers.ConstantEpsilonGreedy(1.0))
    result = bt.evaluate(agent, "breakout", **settings)
    assert sum(stepped) == sum(result.lengths) < 2 * len(stepped)
    with bt.make_env("breakout", 2) as joint:
        assert bt.evaluate(agent, joint, **settings) == result
