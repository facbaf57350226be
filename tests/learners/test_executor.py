"""The loss that is written is the one that runs, whether it is traced or not."""

import dataclasses
import gc
import random
import types

import pytest
import torch

import backtrail as bt
from tests.run.every_agent import CASES, TRACED, built, moved
from tests.team_toys import Uneven
from tests.toys import SMALL, train, weights

ON_POLICY = dict(update_interval=16)


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("DQN", "CartPole-v1", SMALL),
        ("REINFORCE", "CartPole-v1", dict(max_rollout_steps=8)),
        ("A2C", "CartPole-v1", ON_POLICY),
        ("PPO", "CartPole-v1", ON_POLICY),
        ("SAC", "Pendulum-v1", SMALL),
        ("TD3", "Pendulum-v1", SMALL),
        ("QMIX", Uneven, dict(SMALL, recurrent=False)),
        ("MADDPG", Uneven, SMALL),
    ],
)
def test_a_loss_of_zero_moves_no_weight(name, env, settings, monkeypatch):
    agent = getattr(bt.agents, name)(*bt.spaces_of(env), **settings)
    kind, before = type(agent.learner), [weight.clone() for weight in agent.model.parameters()]
    built_in = kind.loss
    monkeypatch.setattr(kind, "loss", lambda *given: (found := built_in(*given))._replace(total=0 * found.total))
    train(agent, env, 64, n_envs=2)
    assert dict(agent.get_statistics())["n_updates"] and all(map(torch.equal, agent.model.parameters(), before))


@pytest.mark.parametrize("case", sorted(TRACED))
def test_each_agent_is_traced_once_and_learns_what_eager_pytorch_does(case):
    (agent, env), (plain, _) = (built(case, optimization=dict(fast_paths=x, algorithm="sgd")) for x in (True, False))
    ours, theirs = moved(agent, env, 40), moved(plain, env, 40)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    for traced in (agent.learner.executor.traced, agent.network.traced):
        assert (traced.fault, traced.changes) == (None, 0) and traced.replays == traced.calls > 0
    assert plain.learner.executor.traced.replays == 0 and len(TRACED) > len(CASES) / 2


CONFIG = types.SimpleNamespace(weight=1.0)
WEIGHT = 1.0


@dataclasses.dataclass
class Weighted(bt.parts.Part):
    weight: float = 1.0

    def __call__(self, batch, values):
        return self.weight * batch.mean(values.online.q.square().sum(-1))


def size(batch, values):
    return batch.mean(values.online.q.square().sum(-1))


def of_a_closure():
    weight = 1.0

    def change(patch):
        nonlocal weight
        weight = -3.0

    return lambda batch, values: weight * size(batch, values), change


def of_a_part():
    return (part := Weighted()), lambda patch: setattr(part, "weight", -3.0)


def of_a_list():
    weights = [1.0]
    return lambda batch, values: weights[-1] * size(batch, values), lambda patch: weights.append(-3.0)


def of_a_global():
    return lambda batch, values: WEIGHT * size(batch, values), lambda patch: patch.setitem(globals(), "WEIGHT", -3.0)


def of_a_config():
    return lambda *given: CONFIG.weight * size(*given), lambda patch: patch.setattr(CONFIG, "weight", -3.0)


def of_a_tensor():
    weight = torch.ones(())
    return lambda batch, values: weight * size(batch, values), lambda patch: weight.fill_(-3)


def with_loss(part, fast, **more):
    settings = dict(SMALL, explorer="ConstantEpsilonGreedy(1)", optimization=dict(fast_paths=fast, algorithm="sgd"))
    return bt.agents.DQN(*bt.spaces_of("CartPole-v1"), auxiliary=[part], **settings, **more)


@pytest.mark.parametrize("make", [of_a_closure, of_a_part, of_a_list, of_a_global, of_a_config, of_a_tensor])
def test_a_trace_follows_a_value_that_the_user_changes(make, monkeypatch):
    found = []
    for fast in (False, True):
        part, change = make()
        agent = with_loss(part, fast)
        train(agent, "CartPole-v1", 40, n_envs=2)
        with monkeypatch.context() as patch:
            change(patch)
            agent.learn(5)
        found.append(weights(agent))
    torch.testing.assert_close(*found, atol=1e-6, rtol=1e-5)
    traced = agent.learner.executor.traced
    assert traced.replays == traced.calls and traced.changes == (make is not of_a_tensor)


class Counting(bt.parts.Part):
    calls = 0

    def __call__(self, batch, values):
        self.calls += 1
        return self.calls * size(batch, values)


class Drawing(bt.parts.Part):
    def __call__(self, batch, values):
        return self.context.rng.uniform() * size(batch, values)


class Annealed(bt.parts.Part):
    def __call__(self, batch, values):
        return self.context.clock.value(bt.schedules.Linear(0, 9, 80)) * size(batch, values)


def importing(batch, values):
    import time

    return size(batch, values) * (time.time() > 0)


UNSAFE = {
    "outlasts": Counting,
    "Generator": Drawing,
    "keeps changing": Annealed,
    "changing": lambda: lambda batch, values: batch.t * size(batch, values),
    "depends on a tensor": lambda: lambda batch, values: size(batch, values) * (1 if batch.action[0, 0] else -9),
    "out of PyTorch": lambda: lambda batch, values: size(batch, values) * int(batch.action.numpy().sum()),
    "no tensor": lambda: lambda batch, values: size(batch, values) * int(batch.starts[0]),
    "draws random": lambda: lambda batch, values: size(batch, values) * torch.randn(()),
    "imports": lambda: importing,
    "uses random": lambda: lambda batch, values: size(batch, values) * (1 + 0 * random.random()),
    "list of tensors": lambda: lambda batch, values: size(batch, values) * torch.tensor([batch.action.sum()])[0],
}


@pytest.mark.parametrize("reason", UNSAFE)
def test_a_loss_that_a_trace_cannot_stand_for_runs_eagerly_and_says_why(reason):
    agents = [with_loss(UNSAFE[reason](), fast) for fast in (True, False)]
    for agent in agents:
        train(agent, "CartPole-v1", 80, n_envs=2)
    torch.testing.assert_close(*map(weights, agents), atol=1e-6, rtol=1e-4)
    assert reason in agents[0].learner.executor.traced.fault


@pytest.mark.parametrize("part", [Weighted, Counting, Annealed])
def test_resuming_is_exact_whichever_way_the_loss_runs(part, tmp_path):
    whole, stopped, resumed = (with_loss(part(), fast=True) for _ in range(3))
    train(whole, "CartPole-v1", 120, n_envs=2)
    train(stopped, "CartPole-v1", 80, n_envs=2, outdir=tmp_path)
    train(resumed, "CartPole-v1", 120, n_envs=2, outdir=tmp_path, resume=True)
    assert torch.equal(weights(whole), weights(resumed))


def test_schedules_and_the_reward_scale_are_inputs_of_the_trace():
    schedules = dict(beta="Linear(1, 0, 64)", clip_eps="Linear(0.001, 0.1, 64)", lr=0.1)
    (agent, env), (plain, _) = (
        built("ppo-box", optimization=dict(fast_paths=x, algorithm="sgd"), **schedules) for x in (True, False)
    )
    torch.testing.assert_close(moved(agent, env, 64), moved(plain, env, 64), atol=1e-5, rtol=1e-3)
    assert (agent.learner.executor.traced.replays, agent.learner.executor.traced.changes) == (8, 0)


def test_code_that_only_happens_to_run_during_a_recording_does_not_count():
    agent, thresholds = with_loss(size, fast=True), gc.get_threshold()
    gc.callbacks.append(lambda *_: random.random())
    gc.set_threshold(50)
    try:
        train(agent, "CartPole-v1", 24, n_envs=2)
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert agent.learner.executor.traced.replays == agent.learner.executor.traced.calls > 0
