"""BatchNorm and Dropout in the user's own modules, and what reaches the device."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.agents import A2C, DQN, PPO, REINFORCE, SAC, TD3

REPLAY = dict(minibatch_size=1, replay_start_size=8, replay_capacity=200, update_interval=4, target_update_interval=4)


class Steps(gymnasium.Env):
    """Its episodes have these `lengths` in turn. The first feature is 1 on an episode's first step, and else 0."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, lengths=(1,), continuous=False):
        self.lengths, self.episode = lengths, -1
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.episode = 0, self.episode + 1
        return np.float32([1, self.np_random.random()]), {}

    def step(self, action):
        self.t += 1
        ends = self.t == self.lengths[self.episode % len(self.lengths)]
        return np.float32([0, self.np_random.random()]), float(np.sum(action)), ends, False, {}


def trained(cls, model, steps, lengths=(1,), continuous=False, hook=None, **settings):
    def make():
        return Steps(lengths, continuous)

    agent = cls(*bt.spaces_of(make), model=model, **settings)
    agent.update_hooks += [hook] if hook else []
    bt.train(agent, make, steps, n_envs=1, eval_interval=None, progress=False)
    return agent


def torso(*layers):
    return bt.nn.Torso(nn.Sequential(nn.Linear(2, 8), *layers, nn.ReLU()))


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (REINFORCE, dict(episodes_per_update=1)),
        (REINFORCE, dict(episodes_per_update=1, recurrent=True, backprop_steps=2, lengths=(3,))),
        (A2C, dict(update_interval=1)),
        (PPO, dict(update_interval=3, minibatch_size=2, epochs=1)),
        (DQN, REPLAY),
        (DQN, dict(REPLAY, recurrent=True, sequence_length=4)),
        (SAC, dict(REPLAY, hidden_size=8)),
        (TD3, dict(REPLAY, hidden_size=8, continuous=True)),
    ],
)
def test_batch_norm_trains_on_a_single_row(cls, settings):
    model = torso(norm := nn.BatchNorm1d(8), nn.Dropout(0.1))
    trained(cls, model, 24, **settings)
    assert norm.bias.abs().sum() > 0 and norm.running_var.isfinite().all() and "forward" not in vars(norm)


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (REINFORCE, dict(episodes_per_update=2)),
        (A2C, dict(update_interval=8)),
        (PPO, dict(update_interval=8, epochs=1)),
        (DQN, dict(REPLAY, minibatch_size=8, sequence_length=8, burn_in=0)),
    ],
)
def test_padding_is_left_out_of_batch_norms_statistics(cls, settings):
    norm, found = nn.BatchNorm1d(2, momentum=1.0), []

    def note(agent, result):
        valid = result.batch.valid[: getattr(result.batch, "length", None)]
        windows = result.batch.first.sum() if cls in (A2C, PPO) else len(result.batch.starts)
        found.append((windows / valid.sum().item(), bool(valid.all())))

    trained(cls, bt.nn.Torso(nn.Sequential(norm, nn.Linear(2, 8))), 16, (2, 6), hook=note, recurrent=True, **settings)
    share_of_first_steps, is_unpadded = found[-1]
    assert norm.running_mean[0].item() == pytest.approx(share_of_first_steps) and not is_unpadded


@pytest.mark.parametrize(("cls", "settings"), [(REINFORCE, {}), (A2C, dict(update_interval=8))])
def test_with_batch_norm_the_gradient_is_that_of_the_policy_that_acted(cls, settings):
    acted, learned = [], []
    model = torso(norm := nn.BatchNorm1d(8))
    norm.register_forward_hook(lambda _, __, x: (learned if x.requires_grad else acted).append(x.detach().clone()))
    trained(cls, model, 16, (2,), **settings)
    assert norm.num_batches_tracked == len(learned) == 2
    assert torch.cdist(learned[1], torch.cat(acted)).amin(1).max() < 1e-2


@pytest.mark.parametrize(("cls", "settings"), [(DQN, {}), (SAC, dict(hidden_size=8, soft_update_tau=1.0))])
def test_the_target_network_gets_batch_norms_statistics(cls, settings):
    agent = trained(cls, torso(norm := nn.BatchNorm1d(8)), 24, **REPLAY | dict(minibatch_size=4), **settings)
    (copy,) = (layer for layer in agent.learner.target_network.modules() if isinstance(layer, nn.BatchNorm1d))
    assert copy is not norm and copy.num_batches_tracked > 0 and copy.running_mean.abs().sum() > 0 and not copy.training


class Noisy(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5, self.training)


@pytest.mark.parametrize("layer", [nn.Dropout, Noisy, lambda: nn.BatchNorm1d(8)])
@pytest.mark.parametrize("recurrent", [False, True])
def test_ppo_measures_only_the_movement_of_the_weights(layer, recurrent):
    def divergences(lr):
        found = []
        model = torso(layer())
        settings = dict(update_interval=16, minibatch_size=8, epochs=2, small_outputs=False, recurrent=recurrent, lr=lr)
        trained(PPO, model, 16, (2, 6), True, lambda _, x: found.append(x.statistics["approx_kl"]), **settings)
        return found

    assert max(divergences(0.0)) < 1e-6
    first, *later = divergences(0.03)
    assert first < 1e-6 and max(later) > 1e-5


@pytest.mark.parametrize(
    ("cls", "settings"), [(REINFORCE, {}), (A2C, dict(update_interval=4)), (PPO, dict(update_interval=4, epochs=1))]
)
def test_no_float64_is_in_an_on_policy_batch(cls, settings):
    dtypes = set()

    def look(batch, values):
        tensors = [*batch, *batch.obs, *batch.previous, batch.column("wide")]
        dtypes.update(x.dtype for x in tensors if isinstance(x, torch.Tensor))
        return 0 * values.embedding.sum()

    trained(cls, None, 8, auxiliary=[look], columns=[lambda step: {"wide": np.ones(1)}], **settings)
    assert torch.float32 in dtypes and torch.float64 not in dtypes
