"""A2C and PPO. What every agent must do is tested with the others."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import backtrail as bt
from tests.toys import VECTOR, Catcher, Counter, Cue, Masked, Sampled, Target, statistic, train, weights

A2C, PPO, REINFORCE = bt.agents.A2C, bt.agents.PPO, bt.agents.REINFORCE
SMALL = {
    A2C: dict(hidden_size=16, update_interval=24),
    PPO: dict(hidden_size=16, update_interval=24, minibatch_size=8, epochs=2),
    REINFORCE: dict(hidden_size=16, max_rollout_steps=10),
}


def small(cls, env, **settings):
    return cls(*bt.spaces_of(env), **SMALL[cls] | settings)


def results_of(agent, env, steps, **settings):
    seen = []
    agent.update_hooks.append(lambda agent, result: seen.append(result))
    train(agent, env, steps, **{"n_envs": 3, **settings})
    return seen


def rollouts_of(agent, env, steps, **settings):
    batches = {result.t: result.batch for result in results_of(agent, env, steps, **settings)}
    return [getattr(batch, "episodes", batch) for batch in batches.values()]


def all_weights(agent):
    return torch.cat([p.detach().flatten() for p in agent.learner.gradient_step.parameters])


def test_gae_stops_at_every_ending_and_bootstraps_unless_it_is_a_termination():
    reward, value, next_value = np.float32([[1, 2, 3, 4, 5], [10, 20, 30, 40, 50], [20, 8, 40, 99, 60]])[..., None]
    terminated, ended = np.array([[0, 0, 0, 1, 0], [0, 1, 0, 1, 0]], bool)[..., None]
    # With γ = 0.5, δ is 1, −14, −7, −36 and −15.
    found = bt.ops.gae(reward, value, next_value, terminated, ended, 0.5, 0.5)
    assert found[:, 0].tolist() == [1 - 14 / 4, -14, -7 - 36 / 4, -36, -15]
    returns = bt.ops.gae(reward, value, next_value, terminated, ended, 0.5, 1) + value
    assert returns[:, 0].tolist() == [1 + 2 / 2 + 8 / 4, 2 + 8 / 2, 3 + 4 / 2, 4, 5 + 60 / 2]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {}),
        (Masked, dict(recurrent=True)),
        (lambda: Counter(11, 300.0), dict(recurrent=True, core="gru", sequence_length=3)),
        ("Pendulum-v1", {}),
        ("Pendulum-v1", dict(recurrent=True, sequence_length=5)),
        (Catcher, dict(precision="fp32", life_loss_terminal=True)),
    ],
)
def test_every_ratio_is_1_in_the_first_minibatch_of_each_rollout(env, settings):
    agent, distances = small(PPO, env, lr=0.01, small_outputs=False, **settings), {}
    learner, update = agent.learner, agent.learner.update

    def measured(batch):
        tensors = learner.prepare(batch)
        log_ratio = (learner.policy(tensors)[0].log_prob - tensors.old_log_prob)[tensors.valid]
        distances.setdefault(batch.t, []).append(log_ratio.abs().max().item())
        return update(batch)

    learner.update = measured
    train(agent, env, 72, n_envs=3)
    assert len(distances) == 3
    if env is not Catcher:
        del distances[min(distances)]  # in which the statistics of a vector follow each observation
    assert max(found[0] for found in distances.values()) < 2e-5 < 1e-3 < max(x[-1] for x in distances.values())


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("cls", [A2C, PPO])
def test_the_advantages_the_loss_and_its_gradients_are_those_of_stable_baselines3(cls, env):
    """Their `train` runs on a policy whose layers are copies of ours, and on a buffer with our rollout's steps."""
    sb3 = pytest.importorskip("stable_baselines3")
    plain = dict(normalize_returns=False, normalize_observations=False, normalize_advantages=False, beta=0.1)
    one_pass = dict(epochs=1, minibatch_size=40) if cls is PPO else {}
    agent = small(cls, env, lr=0, update_interval=40, gamma=0.9, small_outputs=False, **plain, **one_pass)
    network, critic, random = agent.network, agent.learner.extras, torch.Generator().manual_seed(0)
    critic.head.weight.data.normal_(generator=random)
    (result,) = results_of(agent, env, 40, n_envs=1)
    episodes = result.batch.episodes
    network.head.weight.data += 0.15 * torch.randn(network.head.weight.shape, generator=random)
    network.head.bias.data[0] += 1

    shared = dict(n_steps=40, gamma=0.9, gae_lambda=0.95, ent_coef=0.1, vf_coef=0.5, normalize_advantage=False)
    shared |= dict(learning_rate=0, max_grad_norm=1e9, device="cpu")
    own = dict(n_epochs=1, batch_size=40) if cls is PPO else {}
    theirs = getattr(sb3, cls.__name__)("MlpPolicy", gymnasium.make(env), **shared, **own)
    policy, buffer = theirs.policy, theirs.rollout_buffer
    pairs = [network.torso.dense, network.head, critic.torso.dense, critic.head]
    copies = copy.deepcopy(pairs)
    policy.mlp_extractor.policy_net, policy.action_net, policy.mlp_extractor.value_net, policy.value_net = copies
    ours, others = ([p for module in side for p in module.parameters()] for side in (pairs, copies))
    if critic.log_std is not None:
        policy.log_std.data.copy_(critic.log_std)
        ours, others = [*ours, critic.log_std], [*others, policy.log_std]
    obs, action = torch.from_numpy(episodes.obs[0]), torch.from_numpy(episodes.action)
    with torch.no_grad():
        value = policy.predict_values(obs)
        acted = torch.from_numpy(episodes.output)
        spread = () if critic.log_std is None else (policy.log_std,)
        log_prob = policy.action_dist.proba_distribution(acted, *spread).log_prob(action)
        for row in range(40):
            step = episodes.obs[0][row], episodes.action[row], episodes.reward[row], row in episodes.rows[0]
            buffer.add(*step, value[row], log_prob[row])
        last_value = policy.predict_values(torch.from_numpy(agent.loop.expected[0]))
    buffer.compute_returns_and_advantage(last_value, episodes.terminal[-1:])
    assert result.batch.estimates.advantage == pytest.approx(buffer.advantages[:, 0], abs=1e-4)
    theirs.set_logger(logger := sb3.common.logger.Logger(None, []))
    theirs.train()

    loss = agent.learner.loss(agent.learner.prepare(result.batch))
    logged = {name.removeprefix("train/"): x for name, x in logger.name_to_value.items()}
    policy_loss = logged["policy_gradient_loss" if cls is PPO else "policy_loss"]
    assert loss.total.item() == pytest.approx(
        policy_loss + 0.5 * logged["value_loss"] + 0.1 * logged["entropy_loss"], 1e-4
    )
    for gradient, other in zip(torch.autograd.grad(loss.total, ours), others, strict=True):
        torch.testing.assert_close(gradient, other.grad, rtol=1e-3, atol=1e-4)
    if cls is PPO:
        assert 0.1 < loss.statistics["clip_fraction"].item() == pytest.approx(logged["clip_fraction"])
        assert loss.statistics["approx_kl"].item() == pytest.approx(logged["approx_kl"], 1e-3)


@pytest.mark.parametrize("env", [Masked, lambda: Sampled(VECTOR, spaces.Box(-1, 1, (2,))), "Pendulum-v1"])
@pytest.mark.parametrize("cls", [A2C, PPO])
def test_the_traced_update_is_pytorchs(cls, env):
    found = []
    for fast in (True, False):
        agent = small(cls, env, lr=0.3, beta=0.1, optimization={"fast_paths": fast, "algorithm": "sgd"})
        last = results_of(agent, env, 48)[-1]
        found.append((all_weights(agent), last.statistics | {"loss": last.loss}))
        assert bool(agent.learner.executor.traced.replays) == fast
    torch.testing.assert_close(found[0][0], found[1][0], rtol=1e-3, atol=1e-4)
    assert found[0][1] == pytest.approx(found[1][1], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("n_envs", [1, 5])
@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("cls", [A2C, PPO, REINFORCE])
def test_every_step_is_learned_from_in_the_update_that_follows_it(cls, recurrent, n_envs):
    class Stamped(Counter):
        """Its reward is a number of the step's own."""

        def step(self, action):
            self.reward = len(played) + 1
            played.append(statistic(agent, "n_updates"))
            return super().step(action)

    played, learned, lengths = [], {}, iter([7, 2, 30, 3, 5])
    windows = {} if cls is REINFORCE else dict(sequence_length=4)
    agent = small(cls, Counter, recurrent=recurrent, **windows)
    results = results_of(agent, lambda: Stamped(next(lengths)), 100, n_envs=n_envs)
    for number, result in enumerate(results):
        batch = result.batch
        first, rewards = learned.setdefault(result.t, (number, []))
        rewards += getattr(batch, "episodes", batch).reward[batch.rows[batch.valid]].tolist()
    assert len(learned) > 1
    for first, rewards in learned.values():
        its_own = [step + 1 for step, updates in enumerate(played) if updates == first]
        assert sorted(rewards) == sorted(its_own * (2 if cls is PPO else 1))


@pytest.mark.parametrize("cls", [A2C, PPO, REINFORCE])
def test_the_rollout_that_the_background_is_measured_on_is_learned_from(cls):
    agent = small(cls, Catcher)
    first = rollouts_of(agent, Catcher, 60)[0]
    pixels = agent.network.torso.encoders[0][0]
    assert first.valid.sum() == first.t and pixels.calibrated and pixels.background.max() < 84  # the dot is not in it


@pytest.mark.parametrize("cls", [A2C, PPO, REINFORCE])
def test_an_episode_that_a_reset_cuts_short_is_kept_and_bootstraps(cls):
    agent, seen = small(cls, Counter, lr=0), []
    agent.learner.extras.value = lambda obs, embedding: 10 * obs[0][:, 0]
    agent.update_hooks.append(lambda agent, result: seen.append(getattr(result.batch, "episodes", result.batch)))
    for step in range(24):
        if step == 12:
            agent.end_episodes()
        if step % 12 == 6:
            with agent.eval_mode():  # which may reset the environment without a word, as PFRL's drivers do
                pass
        agent.act([step % 6])
        agent.observe([step % 6 + 1], 1.0, False, step == 23)
    assert seen[0].valid.sum(0).tolist() == [6] * 4 and seen[0].bootstrap.tolist() == [0, 0, 0, 0, 0, 60] * 4


@pytest.mark.parametrize(("truncates", "value"), [(True, 5), (False, 1)])
@pytest.mark.parametrize("cls", [A2C, PPO])
def test_a_time_limit_bootstraps(cls, truncates, value, seed):
    class OneState(Counter):
        def observation(self):
            return np.ones(1, np.float32)

    agent = small(cls, Counter, gamma=0.8, lr=0.02, update_interval=8, seed=seed)
    episodes = rollouts_of(agent, lambda: OneState(1, truncates=truncates), 1200, n_envs=8)[-1]
    assert episodes.baseline == pytest.approx(value, abs=0.1)


def test_target_kl_holds_the_divergence_where_the_learning_rate_alone_would_not(seed):
    found = {}
    for target in (None, 0.001):
        agent = small(PPO, "Pendulum-v1", lr=0.03, epochs=4, target_kl=target, first_std=0.3, seed=seed)
        found[target] = np.mean([x.statistics["approx_kl"] for x in results_of(agent, "Pendulum-v1", 480)[120:]])
    assert 0.0002 < found[0.001] < 0.004 < found[None]


def test_the_adapted_rate_is_a_factor_on_any_optimisers_and_is_saved(tmp_path):
    def made(lr, **settings):
        return small(PPO, "CartPole-v1", optimizer=lambda weights: torch.optim.SGD(weights, lr), **settings)

    halved, slower = made(0.2, target_kl=1e-9), made(0.1, target_kl=None)
    halved.learner.gradient_step.lr_factor = 0.5
    for agent in (halved, slower):
        train(agent, "CartPole-v1", 24, n_envs=3)
    assert torch.equal(all_weights(halved), all_weights(slower)) and halved.optimizer.param_groups[0]["lr"] == 0.2
    halved.save(tmp_path / "agent")
    for target, factor in ((1e-9, 0.01), (None, 1)):
        (agent := made(0.2, target_kl=target)).load(tmp_path / "agent")
        assert agent.learner.gradient_step.lr_factor == factor


def test_moving_the_critics_units_changes_no_value():
    train(agent := small(PPO, "CartPole-v1"), "CartPole-v1", 48)
    critic, obs = agent.learner.extras, (np.float32([[0, 1, 0, -1], [0.1, 0, 0, 0]]),)
    before, deviation = critic.value(obs, None), critic.moments[1].item()
    critic.measure(np.array([-50.0, 200]))
    assert critic.value(obs, None) == pytest.approx(before, rel=1e-4) and critic.moments[1] > 2 * deviation


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("cls", [A2C, PPO])
def test_it_learns_the_same_weights_in_other_units(cls, recurrent):
    def cartpole(unit):
        env = gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: reward * unit)
        return gymnasium.wrappers.TransformObservation(env, lambda x: x / unit, spaces.Box(-np.inf, np.inf, (4,)))

    found = []
    for unit in (1, 2**-20, 2**20):
        train(agent := small(cls, "CartPole-v1", recurrent=recurrent), lambda unit=unit: cartpole(unit), 72, n_envs=3)
        found.append(weights(agent))
    torch.testing.assert_close(torch.stack(found[1:]), found[0].expand(2, -1), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "actions", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(0, 9, (2, 2), int)]
)
def test_it_takes_the_action_spaces_that_reinforce_takes(actions):
    env = lambda: Sampled(spaces.Dict(a=VECTOR, b=spaces.Discrete(3)), actions)  # noqa: E731
    assert len(results_of(agent := small(PPO, env), env, 24)) == 6 and all_weights(agent).isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(action_space=spaces.Tuple([])), "nothing to choose"),
        (dict(explorer="Greedy()"), "PPO explores by sampling"),
        (dict(recurrent=True, separate_critic=True), "Leave separate_critic out"),
        (dict(update_interval=10**12), "Lower update_interval"),
        (dict(model=torch.nn.GRU(1, 2)), "Give the policy alone"),
        (dict(sampler="Uniform()"), "PPO takes no sampler"),
    ],
)
def test_what_it_cannot_do_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        PPO(**dict(observation_space=VECTOR, action_space=spaces.Discrete(2)) | arguments)


@pytest.mark.parametrize("cls", [A2C, PPO, REINFORCE])
def test_the_atari_preset_updates_long_before_a_game_ends(cls):
    agent = cls(*bt.spaces_of(game := "PongNoFrameskip-v4"))
    before, results = weights(agent)[-500:], results_of(agent, game, 288 if cls is A2C else 1024, n_envs=2)
    assert results and results[-1].grad_norm > 0 and not torch.equal(weights(agent)[-500:], before)


@pytest.mark.parametrize("cls", [A2C, PPO])
def test_with_default_settings_it_learns_cartpole(cls, seed):
    agent = cls(*bt.spaces_of("CartPole-v1"), seed=seed)
    result = bt.train(agent, "CartPole-v1", progress=False, eval_interval=6000, eval_episodes=5, target_score=400)
    assert result.greedy.mean >= 400


def test_recurrent_ppo_remembers_a_cue(seed):
    agent = PPO(*bt.spaces_of(Cue), recurrent=True, seed=seed)
    assert train(agent, Cue, 30_000, eval_interval=2048, eval_episodes=30, target_score=1).greedy.mean == 1


def test_a_policy_of_pfrls_learns_with_its_own_spread(seed):
    head = pytest.importorskip("pfrl").policies.GaussianHeadWithStateIndependentCovariance(1)
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), head)
    model[0].weight.data[:], model[0].bias.data[:] = 0, 3
    train(agent := PPO(*bt.spaces_of(Target), model=model, lr=0.02, update_interval=256, seed=seed), Target, 2048)
    assert bt.evaluate(agent, Target, 50).mean > -0.2 and head.var_param.item() < -0.5


def test_a_gaussian_policy_learns(seed):
    train(agent := PPO(*bt.spaces_of(Target), seed=seed), Target, 6200)
    assert bt.evaluate(agent, Target, 50).mean > -0.15  # the middle action gets −0.5
