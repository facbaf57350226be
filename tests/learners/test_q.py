import copy
import itertools
from unittest import mock

import numpy as np
import pfrl
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.learners.gradient_step import GradientStep
from backtrail.learners.optimizers import RMSpropNature
from backtrail.learners.unroll import outputs_along
from backtrail.nn import device
from backtrail.ops.td import rescale
from tests.toys import SMALL, Counter, Masked, Sampled, statistic, train, two_layers, weights

CARTPOLE = bt.spaces_of("CartPole-v1")
WINDOWS = dict(recurrent=True, tape_length=None, head="Scalar()", target="NStep()", advantage_learning=0.0)


def collected(env="CartPole-v1", steps=200, **settings):
    """An agent with a full replay that has learned nothing."""
    agent = bt.agents.DQN(*bt.spaces_of(env), replay_start_size=1000, explorer="ConstantEpsilonGreedy(1)", **settings)
    train(agent, env, steps, n_envs=2)
    return agent


def update_on(agent, starts, importance=None):
    """What an update on these windows finds. It leaves its gradients, and takes no step."""
    agent.model.zero_grad()
    with mock.patch.object(GradientStep, "__call__", return_value=0.0):
        result = agent.learner.update(agent.replay.batch(starts, importance))
    result.fetch()
    return result


@pytest.mark.parametrize(
    ("double", "huber", "n", "fast"), list(itertools.product([False, True], [False, True], [1, 3], [False, True]))
)
def test_loss_and_gradients_equal_pfrls(double, huber, n, fast):
    torch.manual_seed(0)
    settings = dict(double=double, n_step=n, loss="huber" if huber else "squared", gamma=0.9, minibatch_size=64)
    agent = collected(model=two_layers(), optimization={"fast_paths": fast}, **settings)
    agent.target_model.load_state_dict(two_layers().state_dict())
    model = nn.Sequential(*copy.deepcopy(agent.model), pfrl.q_functions.DiscreteActionValueHead())
    cls = pfrl.agents.DoubleDQN if double else pfrl.agents.DQN
    peer = cls(model, None, pfrl.replay_buffers.ReplayBuffer(10**5), 0.9, None, clip_delta=huber)
    peer.target_model.load_state_dict(agent.target_model.state_dict())

    store = agent.replay.store
    starts, importance = np.flatnonzero(store.has_action)[:64], np.linspace(0.2, 1, 64, dtype=np.float32)
    obs = store.read(np.arange(store.extent))[0]

    def experience(row):
        rows = itertools.takewhile(lambda row: store.has_action[row], range(row, row + 2 * n, 2))
        return [
            dict(
                state=obs[i],
                action=int(store.action[i]),
                reward=store.reward[i],
                next_state=obs[i + 2],
                next_action=None,
                is_state_terminal=bool(store.terminal[i]),
            )
            for i in rows
        ]

    batch = pfrl.replay_buffer.batch_experiences([experience(row) for row in starts], "cpu", lambda x: x, 0.9)
    assert batch["is_state_terminal"].any()
    loss = peer._compute_loss({**batch, "weights": torch.from_numpy(importance)})
    loss.backward()
    assert update_on(agent, starts, importance).loss == pytest.approx(loss.item(), rel=1e-5)
    for ours, theirs in zip(agent.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(("core", "burn_in", "double"), [("lstm", 0, False), ("lstm", 4, True), ("gru", 2, True)])
def test_the_recurrent_loss_equals_a_plain_loop_over_single_steps(core, burn_in, double):
    settings = dict(core=core, burn_in=burn_in, double=double, sequence_length=5, recurrence={"period": 3}, n_step=2)
    agent = collected(hidden_size=8, gamma=0.9, loss="squared", **WINDOWS, **settings)
    online, target, windows, store = (
        agent.network,
        agent.learner.target_network,
        agent.replay.windows,
        agent.replay.store,
    )
    torch.manual_seed(0)
    for weight in (*online.parameters(), *target.parameters()):
        weight.data += 0.3 * torch.randn_like(weight)
    agent.replay.index.refresh()
    starts, errors = agent.replay.index.all_starts(), []

    def values(network, first, state):
        row = first
        while True:
            previous = [torch.from_numpy(x) for x in store.previous(np.array([[row]]))]
            q, _, state = network(torch.from_numpy(store.read(np.array([[row]]))[0]), state, previous)
            yield q[0, 0].detach()
            if not store.has_action[row]:
                return
            row += 2

    for start, burn, state in zip(starts, *windows.warm_up(starts)):
        q, q_target = (
            list(values(net, start - 2 * burn, torch.from_numpy(state)[None]))[burn:] for net in (online, target)
        )
        for t in range(min(5, len(q) - 1)):
            k = min(2, len(q) - 1 - t)
            best = q_target[t + k][(q if double else q_target)[t + k].argmax()]
            bootstrap = 0 if store.terminal[start + 2 * (t + k - 1)] else 0.9**k * agent.valuation.q(best[None])[0]
            errors.append(
                q[t][store.action[start + 2 * t]] - rescale(torch.as_tensor(sum(0.9**j for j in range(k)) + bootstrap))
            )
    assert update_on(agent, starts).loss == pytest.approx(0.5 * np.mean(np.square(errors)), rel=1e-4)


@pytest.mark.parametrize(("core", "burn_in"), [("lstm", 0), ("lstm", 5), ("gru", 2)])
def test_a_replayed_window_gives_the_values_and_priorities_seen_while_acting(core, burn_in):
    settings = dict(core=core, burn_in=burn_in, sequence_length=3, prioritized=True, replay_capacity=1000)
    agent = collected(steps=1200, lr=0, hidden_size=16, priorities={"initial": "acting"}, **WINDOWS, **settings)
    replay = agent.replay
    replay.index.refresh()
    starts = replay.index.all_starts()[:-4]
    slots = starts % replay.store.size
    q = agent.valuation.q(outputs_along(replay.windows, starts, 1, agent.network, agent.device)[0]).numpy()
    seen = replay.store.columns["q_taken"][slots]
    assert replay.store.wrapped and seen.std() > 1e-4
    assert q[np.arange(len(q)), replay.store.action[slots]] == pytest.approx(seen, abs=1e-6)
    first, result = agent.loop.sampler._acting_priority(starts), update_on(agent, starts)
    agent.loop.sampler.update(result.batch, result.priority)
    assert replay.index.tree[slots] == pytest.approx((first + 1e-3) ** 0.6, abs=1e-4)


@pytest.mark.parametrize("recurrent", [False, True])
def test_advantage_learning_widens_the_gap_to_the_best_legal_action_and_keeps_its_value(recurrent, seed):
    class Three(Sampled):
        """One step. The actions pay 0.3 and 0.1, and a third is never legal."""

        def reset(self, **_):
            return 0, {"action_mask": np.array([1, 1, 0])}

        def step(self, action):
            return 0, (0.3, 0.1)[action], True, False, {}

    def env():
        return Three(spaces.Discrete(1))

    settings = dict(SMALL, recurrent=recurrent, value_rescaling=False, dueling=False, lr=0.003, advantage_learning=0.5)
    agent = bt.agents.DQN(
        *bt.spaces_of(env), explorer="ConstantEpsilonGreedy(1)", seed=seed, head="Scalar()", **settings
    )
    agent.model.head.bias.data[2] = 3
    train(agent, env, 1200)
    learned = agent.model(torch.zeros(1, 1, dtype=torch.int64))[0].detach()[0, 0] * agent.network.units.reward_scale
    assert learned[0] == pytest.approx(0.3, abs=0.02) and learned[1] < 0.02 and learned[2] < learned[0]
    assert agent.q_values([0])[0, :2] == pytest.approx([0.3, 0.1], abs=0.02)


@pytest.mark.parametrize("rescaled", [False, True])
@pytest.mark.parametrize(("double", "next_value"), [(False, 1.0), (True, 0.8)])
def test_advantage_learning_bootstraps_from_true_values_in_reward_units(double, next_value, rescaled):
    """The target network has learned 1 and 0.6 for actions worth 1 and 0.8. The online one prefers the last."""
    settings = dict(double=double, value_rescaling=rescaled, advantage_learning=0.5, n_step=1, gamma=0.9)
    agent, h = collected(model=nn.Linear(4, 2), **settings), rescale if rescaled else torch.clone
    for model, values in ((agent.model, [0.0, 0.5]), (agent.target_model, [1.0, 0.6])):
        model.load_state_dict({"weight": torch.zeros(2, 4), "bias": h(torch.tensor(values))})
    store = agent.replay.store
    starts = np.flatnonzero(store.has_action & ~store.terminal)[:32]
    backup = 1 + 0.9 * next_value
    errors = torch.tensor([0.0, 0.5]) - torch.tensor([backup - 0.5 * 0.5, backup])
    assert update_on(agent, starts).td_error.ravel() == pytest.approx(errors.numpy()[store.action[starts]], abs=1e-4)


def test_priority_can_come_from_absolute_rewards():
    agent = collected(
        lambda: Counter(3, -2.0),
        30,
        prioritized=True,
        n_step=2,
        gamma=0.5,
        priorities=bt.Priorities(source="absolute_reward", alpha=1),
    )
    agent.replay.index.refresh()
    assert agent.replay.index.tree[np.array([0, 2, 4, 6])] == pytest.approx([1.501, 1.501, 1.001, 0])  # in units of 2


@pytest.mark.parametrize("fast", [False, True])
def test_a_target_uses_only_legal_actions(fast):
    model = nn.Linear(1, 2)
    model.weight.data[:], model.bias.data[:] = 0, torch.tensor([1.0, 100])
    agent = bt.agents.DQN(*bt.spaces_of(Counter), model=model, gamma=0.9, n_step=1, optimization={"fast_paths": fast})
    assert agent.act([0.0], action_mask=[1, 0]) == 0
    agent.observe([1.0], 0.0, False, True, action_mask=[1, 0])
    assert 1 - update_on(agent, np.array([0])).td_error == pytest.approx(0.9)


MIXED = spaces.Dict({"a": spaces.MultiDiscrete([2, 3]), "b": spaces.Box(0, 255, (2, 2), np.uint8)})


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", dict(double=True, prioritized=True, optimization={"max_grad_norm": 0.5})),
        (Masked, dict(dueling=False, loss="squared")),
        (lambda: Sampled(MIXED), dict(memory_weight=0.4)),
        ("CartPole-v1", dict(model=lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Sequential(nn.Linear(8, 2))))),
    ],
)
def test_the_fast_paths_learn_what_autograd_and_torchs_adam_do(env, settings):
    results = []
    for fast in (True, False):
        torch.manual_seed(0)
        own = {**settings, "optimization": {**settings.get("optimization", {}), "fast_paths": fast}}
        own |= {"model": settings["model"]()} if "model" in settings else {}
        agent = bt.agents.DQN(*bt.spaces_of(env), **SMALL, **own)
        before = weights(agent)
        train(agent, env, 120, n_envs=8)
        assert bool(agent.learner.executor.traced.replays) == fast and (weights(agent) - before).abs().max() > 0.01
        results.append(weights(agent))
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)


def test_a_hook_on_the_users_model_is_still_called():
    agent, calls = bt.agents.DQN(*CARTPOLE, model=two_layers()), []
    agent.model[0].register_forward_hook(lambda *_: calls.append(1))
    agent.act(np.zeros(4))
    assert calls == [1]


@pytest.mark.parametrize("backend", ["plain", "broken", "wrong"])
def test_compiling_changes_nothing_and_falls_back_by_itself(backend, monkeypatch, recwarn):
    def broken(*arguments):
        raise RuntimeError("no compiler")

    def wrong(module, *_):
        return lambda *given: (module(*given), given[-1].add_(1))

    compilers = dict(plain=lambda module, *_: module, broken=broken, wrong=wrong)
    monkeypatch.setattr("torch._inductor.compile", compilers[backend])
    agents = [bt.agents.DQN(*CARTPOLE, **SMALL, optimization={"compile": flag}) for flag in (True, False)]
    for agent in agents:
        train(agent, "CartPole-v1", 60, n_envs=2)
    torch.testing.assert_close(weights(agents[0]), weights(agents[1]), atol=2e-5, rtol=0)
    assert any("no compiler" in str(w.message) for w in recwarn) == (backend == "broken")
    assert any("other numbers" in str(w.message) for w in recwarn) == (backend == "wrong")
    assert bool(agents[0].learner.executor.traced.replays) == (backend == "plain")


@pytest.mark.parametrize("recurrent", [False, True])
def test_bf16_is_used_only_where_native_and_stays_close_to_fp32(monkeypatch, recurrent):
    def env():
        return Sampled(spaces.Box(0, 255, (2, 42, 42), np.uint8))

    monkeypatch.setattr(device, "has_native_bf16", lambda _: False)
    with pytest.warns(UserWarning, match="no native bf16"):
        plain = bt.agents.EVA(*bt.spaces_of(env), precision="bf16", recurrent=recurrent, **SMALL)
    monkeypatch.setattr(device, "has_native_bf16", lambda _: True)
    half = bt.agents.EVA(*bt.spaces_of(env), recurrent=recurrent, **SMALL)
    obs = [env().reset(seed=0)[0]]
    assert not np.array_equal(half.q_values(obs), plain.q_values(obs))
    assert half.q_values(obs) == pytest.approx(plain.q_values(obs), abs=5e-4)
    train(half, env, 24, n_envs=2)
    assert np.isfinite(statistic(half, "average_loss"))


def test_nature_rmsprop_takes_the_published_step():
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.tensor([2.0])
    RMSpropNature([weight], lr=0.1, eps=0.01).step()
    assert weight.item() == pytest.approx(-0.1 * 2 / (0.2 - 0.01 + 0.01) ** 0.5)


@pytest.mark.parametrize(
    ("clip", "size"),
    [({"max_grad_norm": 0.01}, torch.linalg.vector_norm), ({"max_grad_value": 0.01}, lambda x: x.abs().max())],
)
def test_gradients_are_clipped(clip, size):
    agent = bt.agents.DQN(
        *CARTPOLE, **SMALL, lr=1, n_step=1, optimization={"algorithm": "sgd", "final_lr_ratio": 1, **clip}
    )
    before = weights(agent)
    train(agent, "CartPole-v1", 20, n_envs=4)
    assert statistic(agent, "n_updates") == 1 and size(weights(agent) - before) == pytest.approx(0.01, rel=1e-3)
