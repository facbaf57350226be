"""An image is read as well whatever its range, its dtype and the bounds that its space states."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import backtrail as bt
from tests.run.test_export import exported
from tests.toys import SMALL, train, weights


class Dot(gymnasium.Env):
    """One lit cell. The action that names its half pays 1."""

    action_space = spaces.Discrete(2)

    def __init__(self, side, dark, lit, dtype, bounds):
        self.observation_space = spaces.Box(*bounds, (1, side, side), dtype)
        self.frames = np.full((2, 1, side, side), dark, dtype)
        self.frames[[0, 1], 0, side // 2, [side // 6, -side // 6]] = lit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.half = self.np_random.integers(2)
        return self.frames[self.half], {}

    def step(self, action):
        return self.frames[self.half], float(action == self.half), True, False, {}


RANGES = [
    (0, 1, np.uint8, (0, 1)),
    (0, 1, np.uint8, (0, 255)),
    (0, 0.001, np.float32, (-np.inf, np.inf)),
    (1000, 1001, np.float32, (1000, 1001)),
]


@pytest.mark.learning
@pytest.mark.parametrize(("side", "values"), [*((64, x) for x in RANGES[:3]), *((10, x) for x in RANGES[2:])])
def test_one_lit_cell_is_learned_from(side, values, seed):
    env = Dot(side, *values)
    agent = bt.agents.DQN(*bt.spaces_of(env), replay_start_size=100, replay_capacity=1000, update_interval=8, seed=seed)
    train(agent, lambda: Dot(side, *values), 600, n_envs=8)
    assert agent.q_values(env.frames).argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize(("side", "values"), [(64, RANGES[0]), (10, RANGES[3])])
def test_the_range_is_resumed_saved_and_exported(side, values, tmp_path):
    def trained(steps, out):
        agent = bt.agents.DQN(*bt.spaces_of(env), **SMALL, precision="fp32", optimization={"lr_decay_steps": 48})
        train(agent, lambda: Dot(side, *values), steps, n_envs=2, outdir=tmp_path / out, resume=True)
        return agent

    env = Dot(side, *values)
    whole, _, resumed = trained(48, "whole"), trained(32, "parts"), trained(48, "parts")
    assert torch.equal(weights(whole), weights(resumed))
    assert bt.load(tmp_path / "whole").q_values(env.frames) == pytest.approx(whole.q_values(env.frames))
    assert exported(whole, tmp_path)(obs=env.frames)[0] == pytest.approx(whole.q_values(env.frames), abs=1e-3)
