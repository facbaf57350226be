"""Linear cores, episodes that lie end to end, and what they let an agent remember."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.nn.cores import Core, Restarts
from backtrail.ops.scan import by_doubling, scan
from backtrail.run.dependence import dependence
from backtrail.settings.run import EnvSettings, EvalSettings
from tests.toys import SMALL, statistic, train, weights

VECTOR, TWO = spaces.Box(-99, 99, (1,)), spaces.Discrete(2)


class Leaky(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.state_size, self.layer = size, nn.Linear(size, size)

    def forward(self, features, state):
        return torch.stack([state := 0.9 * state + self.layer(x) for x in features]), state


class Cue(gymnasium.Env):
    """The first observation says which action pays, `delay` steps later."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, delay=40, action_space=TWO):
        self.delay, self.action_space = delay, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.t = self.np_random.choice([-1, 1]), 0
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        is_asked, self.t = self.t == self.delay, self.t + 1
        choice = 2 * action - 1 if self.action_space == TWO else action[0]
        return np.float32([0, self.t == self.delay]), float(self.sign * choice * is_asked), is_asked, False, {}


@pytest.mark.parametrize("numbers", [1, 2])
@pytest.mark.parametrize("function", [scan, by_doubling])
def test_a_scan_and_its_gradients_are_those_of_a_loop(function, numbers):
    torch.manual_seed(0)
    a, b, start, weight = (0.7 * torch.randn(11, 3, numbers, 5) for _ in range(4))
    first, given = torch.rand(11, 3) < 0.2, [a.requires_grad_(), b.requires_grad_()]
    a_, b_, start_ = (torch.complex(x[:, :, 0], x[:, :, -1] * (numbers - 1)) for x in (a, b, start))
    h, looped = start_[0], []
    for t in range(11):
        looped.append(h := a_[t] * torch.where(first[t, :, None], start_[t], h) + b_[t])
    both = function(a, b, start, first), torch.view_as_real(torch.stack(looped)).transpose(2, 3)[:, :, :numbers]
    torch.testing.assert_close(*([x, *torch.autograd.grad((x * weight).sum(), given)] for x in both))


def test_lambda_returns_by_hand():
    reward, discount, value, lambda_ = torch.tensor([[1, 2, 4], [0.5, 0.5, 0.5], [10, 20, 40], [0.5, 0.25, 1]])[
        ..., None
    ]
    # 4 + 40/2 = 24; 2 + (24/4 + 20·3/4)/2 = 12.5; 1 + (12.5/2 + 10/2)/2 = 6.625
    assert bt.ops.lambda_returns(reward, discount, value, lambda_).flatten().tolist() == [6.625, 12.5, 24]


@pytest.mark.parametrize("kind", ["linear", "lstm", "gru", Leaky])
def test_sequences_that_lie_end_to_end_give_what_each_gives_alone_and_step_by_step(kind):
    torch.manual_seed(0)
    core, lengths = Core(kind, 7, 0, skip=True, hidden_layer=True), [1, 30, 2, 1, 1, 3, 1, 1]
    x, states, first = torch.randn(40, 1, 7), torch.randn(40, 1, core.state_size), torch.zeros(40, 1, dtype=torch.bool)
    first[np.cumsum([0, *lengths[:-1]])] = True
    stepped, state = [], None
    for t in range(40):
        output, state = core(x[t : t + 1], states[t] if first[t] else state, None)
        stepped.append(output)
    torch.testing.assert_close(core(x, Restarts(first, states), None)[0], torch.cat(stepped), atol=1e-5, rtol=1e-4)


def holding(*episodes, **settings):
    """Each episode is its rewards, and whether it terminates. An observation is the reward that follows it."""
    agent = bt.agents.RecurrentDQN(VECTOR, TWO, normalize_returns=False, **settings)
    for rewards, terminates in episodes:
        ends = np.arange(len(rewards)) == len(rewards) - 1
        steps = dict(
            actions=np.zeros(len(rewards), int), terminations=ends & terminates, truncations=ends & ~terminates
        )
        agent.replay.add_episodes([dict(steps, observations=np.float32([*rewards, -1])[:, None], rewards=rewards)])
    return agent


def test_a_tape_has_each_window_and_its_last_observation_and_no_return_crosses_them():
    agent = holding(
        ([1, 2, 4], np.True_),
        ([8, 16], np.False_),
        gamma=0.5,
        target="LambdaReturn(1)",
        advantage_learning=0,
        value_rescaling=False,
    )
    for network in (agent.model, agent.target_model):  # every value is 64, so that the first action is the greedy one
        network.head.linear.weight.data[:], network.head.linear.bias.data[:] = 0, 64
    batch = agent.replay.batch(agent.replay.starts())
    assert batch.observations(slice(7))[0].flatten().tolist() == [1, 2, 4, -1, 8, 16, -1]
    assert batch.valid.flatten().tolist() == [1, 1, 1, 0, 1, 1, 0]
    targets = 64 - agent.learner.update(batch).td_error[batch.valid.numpy()]
    assert targets.tolist() == [1 + 4 / 2, 2 + 4 / 2, 4, 8 + 48 / 2, 16 + 64 / 2]


def test_a_window_of_a_long_episode_starts_from_the_state_that_acting_had():
    agent = holding((np.arange(11.0), np.True_), sequence_length=4, tape_length=16, lr=0)
    batch = agent.replay.batch(agent.replay.starts()[::-1])
    whole = holding((np.arange(11.0), np.True_), lr=0)
    cut, uncut = (
        x.learner.update(y).embedding[y.steps.valid] for x, y in ((agent, batch), (whole, whole.replay.sample(1)))
    )
    np.testing.assert_allclose(cut, uncut[[8, 9, 10, 4, 5, 6, 7, 0, 1, 2, 3]], atol=1e-5)
    agent.learn(20)
    whole.learn(2)
    assert statistic(agent, "cut_window_share") == pytest.approx(2 / 3, abs=0.2) and not statistic(
        whole, "cut_window_share"
    )


def test_a_longer_tape_counts_as_more_updates_so_each_step_is_replayed_as_often():
    rows = []
    for delay in (3, 60):
        agent = bt.agents.RecurrentDQN(
            *bt.spaces_of(Cue), hidden_size=8, tape_length=32, minibatch_size=4, replay_start_size=128
        )
        agent.update_hooks.append(lambda _, result: rows.append((delay, result.batch.length)))  # noqa: B023
        train(agent, Cue, 640, n_envs=2, env_kwargs=dict(delay=delay))
    short, long = ([length for which, length in rows if which == delay] for delay in (3, 60))
    assert set(short) == {32} and max(long) == 256 and sum(long) == pytest.approx(sum(short), abs=256)


QUICK = dict(hidden_size=24, lr=0.01)
BOX = dict(delay=6, action_space=spaces.Box(-1, 1, (1,)))
REPLAY = dict(QUICK, replay_start_size=400, tape_length=128, minibatch_size=2)


@pytest.mark.parametrize(
    ("cls", "settings", "task", "steps"),
    [
        (bt.agents.DQN, dict(REPLAY, minibatch_size=8, tape_length=256), dict(delay=40), 5000),
        (bt.agents.PPO, dict(QUICK, update_interval=128, minibatch_size=64), dict(delay=24), 12_000),
        (bt.agents.SAC, dict(REPLAY, lr=3e-3, update_interval=4), BOX, 2400),
        (bt.agents.TD3, dict(REPLAY, lr=3e-3, update_interval=4), BOX, 2400),
    ],
)
def test_it_remembers_a_cue(cls, settings, task, steps, seed):
    """PPO's rollouts have 16 steps of each environment, so the cue is never in the same one as the question."""
    agent = cls(*bt.spaces_of(Cue, env_kwargs=task), recurrent=True, seed=seed, **settings)
    train(agent, Cue, steps, n_envs=8, env_kwargs=task)
    assert bt.evaluate(agent, Cue, 16, env_kwargs=task).mean > 0.6
    assert agent.learner.executor.traced.fault is None
    if cls is bt.agents.DQN:
        times, found = dependence(agent, Cue, EvalSettings(episodes=1), EnvSettings(env_kwargs=task))
        assert found[-1, 0] > 2 * np.median(found[-1, 1:-1]), "the cue stands out from the corridor"
        assert times[-1] == 40 and not np.triu(found, 1).any()


def test_a_rollout_takes_the_earlier_steps_of_an_episode_along_and_learns_from_each_step_once():
    agent, seen = bt.agents.A2C(*bt.spaces_of(Cue), recurrent=True, hidden_size=8, update_interval=8), []
    agent.update_hooks.append(lambda _, x: seen.append((x.batch.episodes.lengths.tolist(), int(x.batch.valid.sum()))))
    train(agent, Cue, 32, n_envs=2, env_kwargs=dict(delay=9))
    assert seen == [([4, 4], 8), ([8, 8], 8), ([10, 10, 2, 2], 8), ([6, 6], 8)]


@pytest.mark.parametrize("cls", [bt.agents.DQN, bt.agents.PPO, bt.agents.SAC])
def test_your_own_core_changes_nothing_else_and_is_asked_for_on_loading(cls, tmp_path):
    settings = dict(SMALL) if cls is not bt.agents.PPO else dict(hidden_size=16, update_interval=16)
    usual, agent = (cls(*bt.spaces_of(Cue), recurrent=True, core=core, **settings) for core in ("linear", Leaky))
    assert agent.settings.updated({"core": "linear"}) == usual.settings and agent.network.reads_previous
    before = weights(agent)
    train(agent, Cue, 48, n_envs=2, outdir=tmp_path)
    assert torch.equal(weights(bt.load(tmp_path, core=Leaky(16))), weights(agent)) and (weights(agent) != before).any()
    with pytest.raises(bt.BacktrailError, match="core="):
        bt.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(recurrent=True, core=Leaky(5)), "hidden_size sets that width"),
        (dict(recurrent=True, core=nn.LSTM(4, 4)), "must have a state_size"),
        (dict(core=Leaky), "recurrent=True"),
        (dict(recurrent=True, core="own"), "as core="),
        (dict(recurrent=True, tape_length=64, burn_in=2), "no burn_in"),
        (dict(head="Quantile()", target="LambdaReturn()"), "not their distribution"),
    ],
)
def test_what_cannot_work_is_refused(settings, cause):
    with pytest.raises(bt.BacktrailError, match=cause):
        bt.agents.DQN(VECTOR, TWO, **settings)


def test_the_memory_plot_is_written_and_needs_a_core(tmp_path):
    figure = bt.plot_memory(bt.agents.PPO(*bt.spaces_of(Cue), recurrent=True), Cue, tmp_path / "memory.png", steps=9)
    assert figure.axes[1].get_title() == "The last decision, at step 8" and (tmp_path / "memory.png").stat().st_size
    with pytest.raises(bt.BacktrailError, match="recurrent=True"):
        bt.plot_memory(bt.agents.PPO(*bt.spaces_of(Cue)), Cue)
