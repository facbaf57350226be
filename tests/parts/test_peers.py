"""On the same weights and batch, against PFRL's and sb3-contrib's own agents."""

import copy
import types
from unittest import mock

import numpy as np
import pfrl
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from torch import nn

import backtrail as bt
from backtrail.learners.gradient_step import GradientStep
from backtrail.nn.noise import Noise
from tests.toys import SMALL, Target, statistic, train, weights

CARTPOLE = bt.spaces_of("CartPole-v1")
IMPORTANCE = np.linspace(0.2, 1, 64, dtype=np.float32)


def categorical():
    return pfrl.q_functions.DistributionalFCStateQFunctionWithDiscreteAction(4, 2, 11, -2, 3, 8, 1)


def implicit(recurrent=False):
    phi, f = nn.Sequential(pfrl.agents.iqn.CosineBasisLinear(16, 8), nn.ReLU()), nn.Linear(8, 2)
    if recurrent:
        return pfrl.agents.iqn.RecurrentImplicitQuantileQFunction(pfrl.nn.RecurrentSequential(nn.LSTM(4, 8)), phi, f)
    return pfrl.agents.iqn.ImplicitQuantileQFunction(nn.Sequential(nn.Linear(4, 8), nn.ReLU()), phi, f)


def updated(cls, make_model, importance=IMPORTANCE, **settings):
    """An agent whose networks differ, and its update on 64 random steps, which leaves gradients and takes no step."""
    torch.manual_seed(0)
    plain = dict(gamma=0.9, n_step=1, explorer="ConstantEpsilonGreedy(1)")
    agent = cls(*CARTPOLE, model=make_model(), **plain, **settings)
    train(agent, "CartPole-v1", 200, n_envs=2)
    for weight in agent.target_model.parameters():
        weight += 0.5 * torch.randn_like(weight)
    with mock.patch.object(GradientStep, "__call__", return_value=0.0):
        result = agent.learner.update(agent.replay.batch(agent.replay.starts()[:64], importance))
    result.fetch()
    assert result.batch.terminal.any()
    return agent, result


def pfrls_loss(cls, agent, batch, **settings):
    model, errors = copy.deepcopy(agent.model), []
    model.zero_grad()
    peer = cls(model, None, pfrl.replay_buffers.ReplayBuffer(10**5), 0.9, None, **settings)
    peer.target_model.load_state_dict(agent.target_model.state_dict())
    steps = dict(state=batch.observations(0)[0], next_state=batch.observations(1)[0], action=batch.action[0])
    steps |= dict(reward=batch.reward[0], is_state_terminal=batch.terminal[0].float(), discount=torch.full((64,), 0.9))
    loss = peer._compute_loss({**steps, "weights": torch.from_numpy(IMPORTANCE)}, errors)
    loss.backward()
    return loss.item(), np.array(errors), [p.grad for p in model.parameters()]


def require_equal(agent, result, loss, priorities, gradients):
    assert result.loss == pytest.approx(loss, rel=1e-5)
    assert result.priority[0] == pytest.approx(priorities, rel=1e-4, abs=1e-6)
    torch.testing.assert_close([p.grad for p in agent.model.parameters()], gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Returns reach past")
@pytest.mark.parametrize("double", [False, True])
def test_c51_equals_pfrls(double):
    agent, result = updated(bt.agents.CategoricalDQN, categorical, double=double)
    peer = pfrl.agents.CategoricalDoubleDQN if double else pfrl.agents.CategoricalDQN
    require_equal(agent, result, *pfrls_loss(peer, agent, result.batch))


def test_iqn_equals_pfrls_at_the_same_fractions():
    fractions = torch.rand(64, 8, generator=torch.Generator().manual_seed(0))
    with mock.patch.object(Noise, "fractions", lambda self, like, count: fractions[: len(like)]):
        agent, result = updated(bt.agents.IQN, implicit)
    with mock.patch.object(torch, "rand", return_value=fractions):
        require_equal(agent, result, *pfrls_loss(pfrl.agents.IQN, agent, result.batch))


def test_our_own_iqn_head_is_pfrls_function():
    ours = bt.agents.IQN(*CARTPOLE, dueling=False, hidden_size=8, head="ImplicitQuantile(n_acting=4, n_cosines=16)")
    theirs, embedding = implicit(), torch.rand(3, 8)
    theirs.psi, theirs.phi[0].linear, theirs.f = nn.Identity(), ours.model.head.phi, ours.model.head.f
    expected = theirs(embedding)(torch.tensor([[1.0, 3, 5, 7]] * 3) / 8).quantiles.transpose(1, 2)
    torch.testing.assert_close(ours.model.head(embedding)[:, :-1], expected)


def test_qr_dqn_equals_sb3_contribs():
    class SbLayout(nn.Sequential):
        def forward(self, obs):
            return super().forward(obs).view(-1, 32, 2).transpose(1, 2)

    agent, result = updated(bt.agents.QRDQN, lambda: SbLayout(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 64)), None)
    peer = sb3_contrib.QRDQN("MlpPolicy", "CartPole-v1", gamma=0.9, policy_kwargs=dict(n_quantiles=32, net_arch=[8]))
    peer.quantile_net.quantile_net.load_state_dict(agent.model.state_dict())
    peer.quantile_net_target.quantile_net.load_state_dict(agent.target_model.state_dict())
    batch = result.batch
    (obs,), (next_obs,) = batch.observations(0), batch.observations(1)
    samples = ReplayBufferSamples(obs, batch.action.T, next_obs, batch.terminal.T.float(), batch.reward.T)
    peer.replay_buffer = types.SimpleNamespace(sample=lambda *_, **__: samples)
    peer.set_logger(Logger(None, []))
    peer.train(1, 64)
    assert result.loss == pytest.approx(peer.logger.name_to_value["train/loss"], rel=1e-5)
    theirs = [p.grad for p in peer.quantile_net.parameters()]
    torch.testing.assert_close([p.grad for p in agent.model.parameters()], theirs, atol=1e-5, rtol=1e-4)


def noisy():
    pfrl.nn.to_factorized_noisy(model := categorical(), sigma_scale=0.5)
    return model


@pytest.mark.filterwarnings("ignore:Returns reach past")
@pytest.mark.parametrize(
    ("cls", "make"),
    [
        (bt.agents.CategoricalDQN, categorical),
        (bt.agents.Rainbow, noisy),
        (bt.agents.IQN, implicit),
        (bt.agents.IQN, lambda: implicit(recurrent=True)),
    ],
)
def test_pfrls_modules_load_with_their_weights_and_train_on(cls, make, tmp_path):
    theirs, obs = make(), torch.randn(3, 4)
    torch.save(theirs.state_dict(), tmp_path / "model.pt")
    (agent := cls(*CARTPOLE, model=make(), **SMALL)).load(tmp_path)
    with mock.patch.object(pfrl.nn.FactorizedNoisyLinear, "_eps", lambda self, size, *_: torch.zeros(size)):
        output = pfrl.utils.recurrent.one_step_forward(theirs, obs, None)[0] if agent.recurrent else theirs(obs)
    output = output(((torch.arange(32) + 0.5) / 32).expand(3, -1)) if callable(output) else output
    assert agent.q_values(obs.numpy()) == pytest.approx(output.q_values.detach().numpy(), abs=1e-5)
    train(agent, "CartPole-v1", 80, n_envs=2)
    assert statistic(agent, "n_updates") > 0 and not torch.equal(
        weights(agent), weights(types.SimpleNamespace(model=theirs))
    )


def test_pfrls_noisy_layers_explore_but_not_in_greedy_evaluation():
    agent, seen = bt.agents.Rainbow(*CARTPOLE, model=noisy()), {}
    for policy in ("greedy", "stochastic"):
        with agent.eval_mode(policy):
            seen[policy] = {(agent.act(np.zeros(4)), agent.last_decision.values.sum())[1] for _ in range(3)}
    assert (len(seen["greedy"]), len(seen["stochastic"])) == (1, 3) and agent.explorer == bt.explorers.Greedy()


def test_a_model_of_another_kind_names_the_agent_that_takes_it():
    for cls, model, fitting in ((bt.agents.DQN, categorical, "CategoricalDQN"), (bt.agents.QRDQN, implicit, "IQN")):
        with pytest.raises(ValueError, match=f"Use bt.agents.{fitting}"):
            cls(*CARTPOLE, model=model())


def test_pfrls_softmax_head_is_a_policy():
    model = nn.Sequential(nn.Linear(4, 2), pfrl.policies.SoftmaxCategoricalHead())
    agent, obs = bt.agents.REINFORCE(*CARTPOLE, model=model), np.float32([1, 2, 3, 4])
    with agent.eval_mode("stochastic"):
        agent.act(obs)
    assert np.exp(agent.last_decision.values[0]) == pytest.approx(model(torch.from_numpy(obs)).probs.detach(), abs=1e-6)


def test_pfrls_gaussian_head_acts_in_the_environments_units_and_learns_its_spread(seed):
    torch.manual_seed(seed)
    head = pfrl.policies.GaussianHeadWithStateIndependentCovariance(1, var_func=torch.exp, var_param_init=np.log(0.04))
    model = nn.Sequential(nn.Linear(1, 1), head)
    model[0].weight.data[:], model[0].bias.data[:] = 0, 2
    agent = bt.agents.REINFORCE(*bt.spaces_of(Target), model=model, lr=0.02, episodes_per_update=16, seed=seed)
    with agent.eval_mode("stochastic"):
        actions = agent.batch_act(np.zeros((4000, 1)))
    assert (actions.mean(), actions.std()) == pytest.approx((2, 0.2), abs=0.02)
    train(agent, Target, 3200, n_envs=16)
    assert bt.evaluate(agent, Target, 50).mean > -0.2 and head.var_param.item() != pytest.approx(np.log(0.04))


def test_the_paper_presets_rmsprop_takes_the_steps_of_pfrls_on_a_summed_loss():
    ours = bt.agents.DQN(spaces.Box(-1, 1, (4,)), spaces.Discrete(2), preset="paper", model=nn.Linear(4, 2))
    theirs, before = copy.deepcopy(ours.model), weights(ours)
    published = pfrl.optimizers.RMSpropEpsInsideSqrt(theirs.parameters(), 2.5e-4, alpha=0.95, eps=0.01, centered=True)
    for obs in 0.05 * torch.randn(20, 32, 4):
        for model, optimizer, reduce in ((ours.model, ours.optimizer, torch.mean), (theirs, published, torch.sum)):
            optimizer.zero_grad()
            reduce(0.01 * model(obs).square().sum(1)).backward()
            optimizer.step()
    moved = weights(types.SimpleNamespace(model=theirs)) - before
    torch.testing.assert_close(weights(ours) - before, moved, atol=1e-6, rtol=1e-3)


def test_r2d2s_target_interval_stays_2500_updates():
    agent = bt.agents.RecurrentDQN(*CARTPOLE, preset="paper", update_interval=40)
    assert agent.target_update_interval == 2500 * 40
