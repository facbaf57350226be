"""SAC's and TD3's losses and gradients, against Stable-Baselines3's on one batch, and against sums by hand."""

import math

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples

import backtrail as bt
from tests.toys import Sampled

OBS, ACTIONS, STEPS = spaces.Box(-9, 9, (3,)), spaces.Box(-1, 1, (2,)), 12
PAPER = dict(preset="paper", hidden_size=8, replay_capacity=100, gamma=0.9)


def with_batch(agent, actions=None, **more):
    """It has one episode, and a target network that differs from the online one."""
    rng, last = np.random.default_rng(0), np.arange(STEPS) == STEPS - 1
    episode = dict(observations=rng.normal(size=(STEPS + 1, 3)), rewards=rng.normal(size=STEPS), **more)
    episode["actions"] = rng.uniform(-1, 1, (STEPS, 2)) if actions is None else actions
    agent.replay.add_episodes([episode | dict(terminations=last, truncations=last & False)])
    with torch.no_grad():
        for weight in agent.target_model.parameters():
            weight += torch.tensor(rng.normal(0, 0.1, weight.shape))
    return agent.learner.prepare(agent.replay.batch(np.arange(STEPS)))


def gradients(*modules):
    return torch.cat([p.grad.flatten() for module in modules for p in module.parameters()]).numpy()


def peer(cls, x, pairs, **settings):
    """After one update on this batch, at a rate of 0: each optimiser's gradients as it stepped, and what it logged."""
    theirs = cls(
        "MlpPolicy", Sampled(OBS, ACTIONS), 0.0, 100, gamma=0.9, policy_kwargs={"net_arch": [8, 8]}, **settings
    )
    for ours, other in pairs(theirs):
        torch.nn.utils.vector_to_parameters(flat(ours).clone(), list(other))
    batch = x.batch
    (obs,), (next_obs,) = batch.observations(0), batch.observations(1)
    samples = ReplayBufferSamples(obs, x.action, next_obs, batch.terminal.T.float(), batch.reward.T)
    theirs.replay_buffer.sample, found = lambda *_, **__: samples, {}
    for name in ("actor", "critic"):
        module = getattr(theirs, name)
        module.optimizer.step = lambda name=name, module=module: found.update({name: gradients(module)})
    theirs.set_logger(Logger(None, []))
    theirs.train(gradient_steps=1, batch_size=STEPS)
    return theirs, found, theirs.logger.name_to_value


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


def test_sac_has_stable_baselines3s_losses_and_gradients(monkeypatch):
    agent = bt.agents.SAC(OBS, ACTIONS, initial_temperature=0.3, **PAPER)
    x, network = with_batch(agent), agent.network
    loss = agent.learner.loss(x)
    loss.total.backward()

    def in_their_order(of):  # they have one layer for the means, and one for the spreads
        *hidden, weight, bias = map(of, network.head.parameters())
        return [*hidden, weight[:2], bias[:2], weight[2:], bias[2:]]

    def pairs(theirs):
        yield in_their_order(lambda p: p), theirs.actor.parameters()
        yield network.critics.parameters(), theirs.critic.parameters()
        yield agent.target_model.critics.parameters(), theirs.critic_target.parameters()

    draws = iter(x.noise)
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: self.loc + self.scale * next(draws))
    theirs, found, logged = peer(sb3.SAC, x, pairs, ent_coef="auto_0.3")
    assert loss.statistics["average_loss"].item() == pytest.approx(logged["train/critic_loss"], rel=1e-3)
    assert loss.statistics["policy_loss"].item() == pytest.approx(logged["train/actor_loss"], rel=1e-3)
    assert gradients(network.critics) == pytest.approx(found["critic"], abs=1e-4)
    assert flat(in_their_order(lambda p: p.grad)).numpy() == pytest.approx(found["actor"], abs=1e-4)
    assert gradients(network.temperature) == pytest.approx(theirs.log_ent_coef.grad.numpy(), rel=1e-3)


def test_td3_has_stable_baselines3s_losses_and_gradients(monkeypatch):
    agent = bt.agents.TD3(OBS, ACTIONS, policy_delay=1, target_noise=0.6, **PAPER)
    x, network, target = with_batch(agent), agent.network, agent.target_model
    loss = agent.learner.loss(x)
    loss.total.backward()

    def pairs(theirs):
        both = zip((network.head, network.critics, target.head, target.critics), names)
        return [(ours.parameters(), getattr(theirs, name).parameters()) for ours, name in both]

    names = "actor", "critic", "actor_target", "critic_target"
    monkeypatch.setattr(torch.Tensor, "normal_", lambda self, mean, std: mean + std * x.noise[1])
    _, found, logged = peer(sb3.TD3, x, pairs, policy_delay=1, target_policy_noise=0.6)
    assert 2 * loss.statistics["average_loss"].item() == pytest.approx(logged["train/critic_loss"], rel=1e-4)
    assert loss.statistics["policy_loss"].item() == pytest.approx(logged["train/actor_loss"], rel=1e-4)
    assert 2 * gradients(network.critics) == pytest.approx(found["critic"], abs=1e-5), "ours is half the square"
    assert gradients(network.head) == pytest.approx(found["actor"], abs=1e-6)


def test_discrete_sac_sums_over_the_legal_actions_two_steps_on():
    agent = bt.agents.SAC(OBS, spaces.Discrete(3), initial_temperature=0.5, n_step=2, **PAPER)
    masks = np.array([[1, step % 2, 1] for step in range(STEPS + 1)], bool)
    x = with_batch(agent, np.arange(STEPS) % 2, infos={"action_mask": masks})
    with torch.no_grad():
        for module, values in (
            (agent.network.head, [0, 1, math.log(3)]),
            *zip(agent.network.critics, ([1, 5, 3], [2, 4, 2])),
            *zip(agent.target_model.critics, ([4, 9, 9], [6, 7, 8])),
        ):
            module[-1].weight.zero_(), module[-1].bias.copy_(torch.tensor(values))
    loss = agent.learner.loss(x)
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)  # on even steps, where the second action is illegal
    reward = x.batch.reward[:, 0].numpy()
    target = reward[0] + 0.9 * reward[1] + 0.81 * (0.25 * 4 + 0.75 * 8 + 0.5 * entropy)
    assert loss.td_error[0, 0].item() == pytest.approx(1.5 - target, rel=1e-5)
    assert loss.td_error[0, -1].item() == pytest.approx(4.5 - x.batch.reward[0, -1].item(), rel=1e-5)
    p = np.array([1, math.e, 3]) / (4 + math.e)
    odd_entropy = -p @ np.log(p)
    expected = -(0.25 * 1 + 0.75 * 2 + 0.5 * entropy + p @ [1, 4, 2] + 0.5 * odd_entropy) / 2
    assert loss.statistics["policy_loss"].item() == pytest.approx(expected, rel=1e-5)
    loss.total.backward()
    excess = (entropy + odd_entropy - 0.98 * math.log(2) - 0.98 * math.log(3)) / 2
    assert gradients(agent.network.temperature) == pytest.approx([excess], rel=1e-5)


def like_torchs(critic):
    """The same critic, with PyTorch's own BatchNorm."""
    layers = [torch.nn.BatchNorm1d(8, eps=1e-3, momentum=1.0) if hasattr(x, "running") else x for x in critic]
    for ours, theirs in zip(critic, layers):
        if ours is not theirs:
            theirs.weight, theirs.bias = ours.weight, ours.bias
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("tau", [1.0, 0.5])
def test_with_batch_norm_both_steps_are_one_batch_and_no_target_lags_unless_it_is_asked_to(tau):
    settings = dict(batch_norm=True, soft_update_tau=tau, learn_temperature=False, initial_temperature=0.3)
    agent = bt.agents.SAC(OBS, ACTIONS, **PAPER | settings)
    x, network = with_batch(agent), agent.network
    loss = agent.learner.loss(x)
    loss.total.backward()
    found = gradients(network.critics)

    network.zero_grad()
    (obs,), (later,) = x.batch.observations(0), x.batch.observations(1)
    with torch.no_grad():
        action, log_prob = bt.ops.squashed_gaussian(network.head(later), x.noise[1])
    both = torch.cat([torch.cat([obs, x.action], 1), torch.cat([later, action], 1)])
    q, target_q = (
        torch.stack([like_torchs(critic)(both)[:, 0] for critic in model.critics])
        for model in (network, network if tau == 1 else agent.target_model)
    )
    target = x.returns + x.discount * (target_q[:, STEPS:].detach().amin(0) - 0.3 * log_prob)
    expected = (0.5 * (q[:, :STEPS] - target).square()).sum(0).mean()
    expected.backward()
    assert loss.statistics["average_loss"].item() == pytest.approx(expected.item(), rel=1e-4)
    assert found == pytest.approx(gradients(network.critics), rel=1e-3, abs=1e-4)


def test_a_critics_value_of_an_action_in_parts_is_the_mean_of_its_branches():
    agent = bt.agents.SAC(OBS, spaces.MultiDiscrete([2, 2]), joint_actions=0, **PAPER)
    for critic in agent.network.critics:  # a state's value, and then each part's advantages
        critic[-1].weight.data.zero_(), critic[-1].bias.data.copy_(torch.tensor([10, 0, 2, 4, -4]))
    assert agent.critic_values(np.zeros((2, 3)), [[1, 0], [0, 1]])[0].tolist() == [(11 + 14) / 2, (9 + 6) / 2]


def test_td3s_policy_moves_at_every_third_update_only():
    agent = bt.agents.TD3(OBS, ACTIONS, policy_delay=3, minibatch_size=4, **PAPER)
    with_batch(agent)
    moved = []
    for _ in range(6):
        before = flat(agent.network.head.parameters())
        agent.learn(1)
        moved.append(not torch.equal(before, flat(agent.network.head.parameters())))
    assert moved == [False, False, True] * 2


@pytest.mark.parametrize("cls", [bt.agents.SAC, bt.agents.TD3])
@pytest.mark.parametrize("more", [dict(layer_norm=False), dict(loss="huber", n_step=3, prioritized=True)])
def test_the_traced_update_is_pytorchs(cls, more):
    found = []
    for fast in (True, False):
        optimization = dict(algorithm="sgd", fast_paths=fast, max_grad_norm=2)
        agent = cls(OBS, ACTIONS, hidden_size=8, lr=0.1, small_outputs=False, optimization=optimization, **more)
        with_batch(agent)
        agent.network.head[-1].bias.data[-1] = 2.1  # where SAC's spread is clipped in some states
        agent.learn(4)
        both = [*agent.network.parameters(), *agent.target_model.parameters()]
        found.append([*flat(both).tolist(), *dict(agent.get_statistics()).values()])
    assert found[0] == pytest.approx(found[1], rel=1e-4, abs=1e-5)


def test_the_squashed_density_is_torchs_and_stays_finite_at_the_bounds():
    mean, log_std, noise = torch.tensor([[[0.3, -1.0]], [[-0.5, 0.2]], [[1.0, 0.4]]])
    action, log_prob = bt.ops.squashed_gaussian(output := torch.cat([mean, log_std], 1), noise)
    normal = torch.distributions.Normal(mean, log_std.exp())
    squashed = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    assert log_prob.item() == pytest.approx(squashed.log_prob(action).sum().item(), rel=1e-5)
    assert bt.ops.squashed_gaussian(100 * output, noise)[1].isfinite().all()
