"""After `init_from`, the weights mean what they meant to the agent that they came from."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

import backtrail as bt
from backtrail.nn.torsos import pixel_inputs
from tests.agents.test_units import RANDOM, Dial, Doors, Pair
from tests.envs.test_image_ranges import Dot
from tests.toys import SMALL, train

ODD = dict(pay=300, scale=[1e-3, 50, 1], offset=20)


def own_network():
    return dict(RANDOM, model=nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)), normalize_observations=True)


AGENTS = {
    "DQN": (Doors, own_network),
    "RecurrentDQN": (Doors, lambda: RANDOM),
    "EVA": (functools.partial(Doors, noise=0), lambda: RANDOM),
    "PPO": (Dial, lambda: dict(update_interval=32, lr=0.01)),
    "REINFORCE": (Dial, lambda: dict(recurrent=True, hidden_size=8, lr=0.01)),
    "SAC": (Dial, lambda: SMALL),
    "QMIX": (Pair, lambda: RANDOM),
}


def played(agent, env):
    """Every value that it acts on, and every action that it draws, in some episodes."""
    found = []
    with bt.make_env(env, 4) as envs, agent.eval_mode("stochastic", seed=0):
        obs, _ = envs.reset()
        for _ in range(2):
            obs, reward, done, cut, _ = envs.step(action := agent.batch_act(obs))
            found += [agent.last_decision.values, *(action.values() if isinstance(action, dict) else [action])]
            agent.batch_observe(obs, reward, done, cut)
    return np.concatenate([x.ravel() for x in found])


@pytest.mark.parametrize("name", AGENTS)
def test_the_heir_plays_as_its_source(name, tmp_path):
    (kind, settings), cls = AGENTS[name], getattr(bt.agents, name)
    env = functools.partial(kind, **ODD)
    train(source := cls(*bt.spaces_of(env), **settings()), env, 160, n_envs=4)
    source.save(tmp_path)
    for given in (source, tmp_path):
        (heir := cls(*bt.spaces_of(env), **settings(), seed=1)).init_from(given)
        assert played(heir, env) == pytest.approx(played(source, env), rel=1e-5) and heir.t == 0


def test_the_statistics_of_a_normalising_wrapper_come_too():
    def env():
        return gymnasium.wrappers.NormalizeObservation(Doors(**ODD))

    source, heir = (bt.agents.DQN(*bt.spaces_of(env), **RANDOM, seed=seed) for seed in range(2))
    train(source, env, 160)
    heir.init_from(source)
    assert heir.env_statistics["obs_rms"]["mean"] == pytest.approx(source.env_statistics["obs_rms"]["mean"])


def test_a_frozen_torso_goes_on_reading_its_inputs_as_it_did():
    source, heir = (bt.agents.DQN(*bt.spaces_of(Doors), **RANDOM, seed=seed) for seed in range(2))
    train(source, functools.partial(Doors, **ODD), 80)
    heir.init_from(source, only="torso", freeze=True)
    train(heir, Doors, 80)
    obs = (torch.tensor([[0.021, 1000, 20]]),)
    assert torch.equal(heir.network.step(obs)[1], source.network.step(obs)[1])
    assert heir.network.units.reward_scale < 4


def test_weights_that_need_statistics_are_refused_by_an_agent_without_any():
    train(source := bt.agents.DQN(*bt.spaces_of(Doors), **RANDOM), Doors, 40)
    with pytest.raises(ValueError, match="normalize_observations=True"):
        bt.agents.DQN(*bt.spaces_of(Doors), **RANDOM, normalize_observations=False).init_from(source)


@pytest.mark.parametrize(("dark", "background"), [(40, 40), (200, 200)])
def test_a_background_is_kept_on_the_same_task_and_measured_anew_on_another(dark, background):
    first, second = (functools.partial(Dot, 42, x, 255, np.uint8, (0, 255)) for x in (40, dark))
    source, heir = (bt.agents.DQN(*bt.spaces_of(first), **SMALL, seed=seed) for seed in range(2))
    train(source, first, 32, n_envs=2)
    pixel_inputs(source.network)[0].background[0, 0, 0, 0] = 41
    heir.init_from(source)
    train(heir, second, 32, n_envs=2)
    assert pixel_inputs(heir.network)[0].background[0, 0, 0, :2].tolist() == [background + (dark == 40), background]
