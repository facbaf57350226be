"""Hooks, schedules, fast paths, and what an agent's surroundings must not change."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.nn import device
from tests import team_toys
from tests.toys import SMALL, VECTOR, Counter, Faulty, statistic, train, two_layers, weights

CARTPOLE = bt.spaces_of("CartPole-v1")
KINDS = {
    "dqn": (bt.agents.DQN, "CartPole-v1", SMALL),
    "rainbow": (bt.agents.Rainbow, "CartPole-v1", dict(SMALL, recurrent=True, sequence_length=2, n_step=1)),
    "reinforce": (bt.agents.REINFORCE, Counter, dict(hidden_size=16)),
    "ppo": (bt.agents.PPO, "CartPole-v1", dict(hidden_size=16, update_interval=32, minibatch_size=16, epochs=2)),
    "qmix": (bt.agents.QMIX, team_toys.Recall, team_toys.SMALL),
    "maddpg": (bt.agents.MADDPG, team_toys.Recall, dict(team_toys.SMALL, recurrent=True)),
}


def trained(kind, steps=96, run=(), **settings):
    cls, env, small = KINDS[kind]
    train(agent := cls(*bt.spaces_of(env), **small | settings), env, steps, **dict(run))
    return agent


class Updates(bt.Hook):
    def __init__(self):
        self.results, self.lrs = [], []

    def on_update(self, agent, result):
        self.results.append(result)
        self.lrs.append([group["lr"] for group in agent.optimizer.param_groups])


@pytest.mark.parametrize("kind", KINDS)
def test_a_hook_sees_each_update_and_the_log_has_what_it_saw(kind, tmp_path):
    agent = trained(kind, run=dict(hooks=[hook := Updates()], outdir=tmp_path))
    assert len(hook.results) == statistic(agent, "n_updates") > 2 and not agent.update_hooks
    assert torch.equal(weights(agent), weights(trained(kind)))
    columns = (tmp_path / "statistics.csv").read_text().splitlines()[0].split(",")
    assert {"grad_norm", *([] if kind in ("reinforce", "ppo") else ["td_error_abs", "dormant_share"])} <= set(columns)
    if kind == "dqn":
        assert statistic(agent, "td_error_abs") == pytest.approx(
            np.mean([np.abs(x.td_error).mean() for x in hook.results])
        )


@pytest.mark.parametrize("fast", [False, True])
def test_the_logged_norm_and_dormant_share_are_right(fast):
    torch.manual_seed(0)
    model = two_layers()
    model[0].bias.data[:] = torch.tensor([-50.0] * 2 + [5] * 6)
    plain = dict(algorithm="sgd", final_lr_ratio=1, max_grad_norm=None, fast_paths=fast)
    agent = bt.agents.DQN(*CARTPOLE, model=model, lr=0.01, optimization=plain, **SMALL)
    before = weights(agent)
    train(agent, "CartPole-v1", 20, n_envs=2)
    assert statistic(agent, "n_updates") == 1 and statistic(agent, "dormant_share") == 0.25
    assert statistic(agent, "grad_norm") == pytest.approx((weights(agent) - before).norm().item() / 0.01, rel=1e-3)


def test_schedules_follow_the_runs_length_and_stretch_when_it_is_extended(tmp_path):
    schedules = dict(lr="Linear(0.01, 0)", gamma=bt.schedules.Linear(0.5, 0.9, share=0.5), n_step="Linear(5, 1, 40)")
    trained("dqn", 80, dict(hooks=[hook := Updates()], outdir=tmp_path, n_envs=4), **schedules)
    train(agent := bt.load(tmp_path), "CartPole-v1", 120, outdir=tmp_path, resume=True, hooks=[hook])
    for result, (lr,) in zip(hook.results, hook.lrs):
        before, length = result.t - 4, 80 if result.t <= 80 else 120
        assert lr == pytest.approx(0.01 * max(1 - result.t / length, 0)) and result.batch.n_step == max(
            round(5 - before / 10), 1
        )
        assert result.batch.gamma == pytest.approx(min(0.5 + 0.8 * before / length, 0.9))
    assert agent.gamma == schedules["gamma"] and agent.run_length == 120 and result.t == 120


def test_beta_and_memory_weight_take_schedules():
    settings = dict(
        prioritized=True,
        n_step=1,
        priorities={"beta": "Linear(1, 0, 48)"},
        memory_weight="Linear(0, 1, 96)",
        planner="TrajectoryPlanner",
    )
    agent = trained("dqn", run=dict(hooks=[hook := Updates()]), **settings)
    assert hook.results[2].batch.weights.std() > 0 == hook.results[-1].batch.weights.std()
    decision = agent.last_decision
    assert decision.values == pytest.approx((8 * decision.network_values + 88 * decision.planned_values) / 96, abs=1e-5)
    same = [
        trained("reinforce", beta=beta, gamma=gamma)
        for beta, gamma in ((0.5, 0.5), ("Linear(9, 0.5, 1)", "Linear(0, 0.5, 1)"))
    ]
    assert torch.equal(*map(weights, same))


def test_maddpgs_critics_keep_their_ratio_under_a_schedule():
    trained("maddpg", run=dict(hooks=[hook := Updates()]), lr="Linear(0, 0.01, 48)", critic_lr_ratio=3)
    assert hook.lrs[-1] == pytest.approx([0.01, 0.03])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(gamma="Linear(0.9, 1.1)"), "gamma must be a number"),
        (dict(n_step="Linear(3, 0)"), "n_step must be a whole number"),
        (dict(lr="Linaer(1, 0)"), "Did you mean Linear"),
        (dict(lr="Exponential(1, 0)"), "end must be above 0"),
        (dict(lr="Linear(1, 0)", optimizer=torch.optim.Adam), "cannot drive your own"),
        (dict(minibatch_size="Linear(1, 9)"), "minibatch_size must be a whole number"),
        (dict(hidden_size=10**6), "Lower hidden_size"),
        (dict(minibatch_size=10**12), "minibatch_size"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        trained("dqn", **settings)


def _freeze(model):
    model.torso.dense[0].requires_grad_(False)


def _swap(model):
    model.torso.dense[1] = nn.Tanh()


def _subclass(model):
    nn.utils.parametrize.register_parametrization(model.torso.dense[2], "weight", nn.Tanh())


MEDDLING = {
    "frozen": _freeze,
    "swapped": _swap,
    "parametrised": _subclass,
    "tensor hook": lambda model: model.head.weight.register_hook(lambda grad: -grad),
    "backward hook": lambda model: model.head.register_full_backward_hook(lambda _, grads, __: (-grads[0],)),
    "torso hook": lambda model: model.torso.register_forward_hook(lambda _, __, output: 2 * output),
    "hook on the whole": lambda model: model.register_forward_hook(lambda _, __, found: (2 * found[0], *found[1:])),
}


@pytest.mark.parametrize("name", MEDDLING)
def test_a_fast_path_ignores_nothing_done_to_the_model(name):
    results = []
    for fast, meddle in ((True, MEDDLING[name]), (False, MEDDLING[name]), (True, id)):
        agent = trained("dqn", 32, optimization={"fast_paths": fast})
        meddle(agent.model)
        train(agent, "CartPole-v1", 32)
        results.append(agent.model.torso.dense[0].weight.detach())
    torch.testing.assert_close(results[0], results[1], atol=2e-5, rtol=0)
    assert not torch.allclose(results[0], results[2], atol=2e-5, rtol=0)


def test_a_hook_on_the_optimiser_is_called():
    agent, calls = trained("dqn", 32), []
    agent.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    train(agent, "CartPole-v1", 32)
    assert len(calls) == 8


@pytest.mark.parametrize("kind", ["qmix", "maddpg"])
def test_teams_obey_precision_and_compile(kind, monkeypatch):
    plain = trained(kind, 48, core="gru")
    monkeypatch.setattr("torch._inductor.compile", lambda module, *_: module)
    assert trained(kind, 48, recurrent=False, optimization={"compile": True}).learner.executor.traced.replays
    with pytest.warns(UserWarning, match="no native bf16"), monkeypatch.context() as patch:
        patch.setattr(device, "has_native_bf16", lambda _: False)
        trained(kind, 8, precision="bf16")
    monkeypatch.setattr(device, "has_native_bf16", lambda _: True)
    assert 0 < (weights(trained(kind, 48, core="gru", precision="bf16")) - weights(plain)).abs().max() < 0.05


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", KINDS)
def test_training_works_where_the_caller_has_switched_gradients_off(kind, mode):
    cls, env, small = KINDS[kind]
    agent = cls(*bt.spaces_of(env), **small)
    with mode():
        train(agent, env, 48)
    assert torch.equal(weights(agent), weights(trained(kind, 48)))


def test_a_seed_gives_the_same_agent_in_any_thread():
    def make(seed):
        return weights(trained("rainbow", 32, seed=seed, hidden_size=64))

    assert all(map(torch.equal, ThreadPoolExecutor(3).map(make, range(3)), map(make, range(3))))


def crashed(agent, outdir):
    envs = iter([Counter(10), Faulty(45, lambda *step: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        train(agent, lambda: next(envs), 200, n_envs=2, outdir=outdir, checkpoint_interval=40)
    return agent


@pytest.mark.parametrize("cls", [bt.agents.EVA, bt.agents.REINFORCE])
def test_the_object_that_crashed_resumes_exactly(cls, tmp_path):
    agent, whole = (cls(VECTOR, spaces.Discrete(2), **(SMALL if cls is bt.agents.EVA else {})) for _ in range(2))
    train(crashed(agent, tmp_path), lambda: Counter(10), 200, outdir=tmp_path, resume=True, allow_code_change=True)
    train(whole, lambda: Counter(10), 200, n_envs=2)
    assert torch.equal(weights(agent), weights(whole))


@pytest.mark.parametrize(
    "overrides",
    [
        dict(lr=0.0),
        dict(lr=0.0, memory_weight=0),
        dict(lr=0.0, prioritized=True, replay_capacity=100, planning={"buffer_size": 7}),
    ],
    ids=str,
)
def test_overrides_apply_to_an_unfinished_run(overrides, tmp_path):
    settings = dict(SMALL, optimization={"final_lr_ratio": 1}, planner="TrajectoryPlanner")
    crashed(bt.agents.EVA(VECTOR, spaces.Discrete(2), **settings), tmp_path)
    stored, agent = bt.load(tmp_path), bt.load(tmp_path, **overrides)
    assert agent.t == 80 and len(agent.replay) == (80 if len(overrides) == 1 else 0)
    assert np.array_equal(agent.q_values([[1.0]], planned=True), agent.q_values([[1.0]])) == (
        "memory_weight" in overrides
    )
    train(agent, Counter, 60, n_envs=2)
    assert torch.equal(weights(agent), weights(stored)) and statistic(agent, "n_updates") > statistic(
        stored, "n_updates"
    )


@pytest.mark.parametrize("kind", ["dqn", "reinforce", "qmix"])
def test_acting_twice_is_an_error_that_spoils_nothing(kind):
    cls, env, small = KINDS[kind]
    agent, (obs, _) = cls(*bt.spaces_of(env), **small), bt.make_env(env, 2).reset()
    actions = agent.batch_act(obs)
    np.testing.assert_equal(agent.last_decision.action, actions)
    with pytest.raises(RuntimeError, match=r"twice with no batch_observe.*eval_mode"):
        agent.batch_act(obs)
    agent.end_episodes()
    agent.batch_act(obs)
    assert agent.t == 0 and not len(getattr(agent, "replay", ()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))], ids=["copy", "pickle"]
)
def test_a_copy_of_an_agent_trains_as_the_original_does_and_apart_from_it(kind, duplicate):
    agent, (_, env, _) = trained(kind, 48), KINDS[kind]
    other, before = duplicate(agent), weights(agent)
    train(other, env, 48)
    assert torch.equal(weights(agent), before)
    train(agent, env, 48)
    assert torch.equal(weights(agent), weights(other))
