import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.base.spaces import marked
from tests.toys import VECTOR, Counter, Cue, Target, statistic, train, weights

# A two-step MDP. State 0 leads to state 1 + action, and each (state, action) pays this.
PAYS = np.array([[3.0, 5.0], [4.0, 6.0], [7.0, 2.0]])
LOGITS = torch.tensor([[0.2, -0.4], [0.5, 0.1], [-0.3, 0.6]])
PATHS = list(itertools.product(range(2), repeat=2))


def chance_of(path, logits):
    policy = logits.softmax(1)
    return policy[0, path[0]] * policy[1 + path[0], path[1]]


def estimate(paths, **settings):
    """The gradient that the agent computes from one episode along each path."""
    model = nn.Embedding.from_pretrained(LOGITS.clone(), freeze=False)
    plain = dict(gamma=1, beta=0, normalize_advantages=False, optimization={"max_grad_norm": None})
    agent = bt.agents.REINFORCE(
        spaces.Discrete(3),
        spaces.Discrete(2),
        model=model,
        episodes_per_update=len(paths),
        optimizer=torch.optim.SGD(model.parameters(), 1),
        **plain,
        **settings,
    )
    states = np.zeros(len(paths), int)
    for step, actions in enumerate(np.array(paths).T):
        agent.batch_act(states)
        agent.loop.actor.decision.action[:] = actions
        agent.batch_observe(1 + actions, PAYS[states, actions], [step == 1] * len(paths), [False] * len(paths))
        states = 1 + actions
    return (model.weight.detach() - LOGITS).double()


def test_the_estimator_is_unbiased_and_its_variance_falls_with_causality_and_again_with_a_baseline():
    logits = LOGITS.clone().requires_grad_()
    sum(chance_of(path, logits) * (PAYS[0, path[0]] + PAYS[1 + path[0], path[1]]) for path in PATHS).backward()
    variances = []
    for to_go, baseline in ((False, "none"), (True, "none"), (True, "mean")):
        batches = list(itertools.product(PATHS, repeat=3))
        chances = torch.tensor([np.prod([float(chance_of(path, LOGITS)) for path in batch]) for batch in batches])
        estimates = torch.stack([estimate(batch, reward_to_go=to_go, baseline=baseline) for batch in batches])
        mean = (chances[:, None, None] * estimates).sum(0)
        torch.testing.assert_close(mean, logits.grad.double(), atol=1e-5, rtol=0)
        variances.append(float((chances * (estimates - mean).square().sum((1, 2))).sum()))
    assert variances[0] > 1.2 * variances[1] > 1.44 * variances[2]


def batches_of(agent, env, steps, **settings):
    seen = []
    agent.update_hooks.append(lambda agent, result: seen.append(result.batch))
    train(agent, env, steps, **settings)
    return seen


def test_with_whole_episodes_each_update_has_one_from_each_environment_begun_under_its_weights():
    class Stamped(Counter):
        def observation(self):
            return np.float32([statistic(agent, "n_updates")]) if self.count == 1 else np.float32([-self.count])

    lengths, agent = (
        iter([2, 7, 3]),
        bt.agents.REINFORCE(VECTOR, spaces.Discrete(2), whole_episodes=True, episodes_per_update=3),
    )
    batches = batches_of(agent, lambda: Stamped(next(lengths)), 200, n_envs=3)
    assert len(batches) > 5
    for number, episodes in enumerate(batches):
        assert sorted(episodes.valid.sum(0)) == [2, 3, 7]
        assert episodes.obs[0][episodes.rows[:2], 0].tolist() == [[0] * 3, [number] * 3]


@pytest.mark.parametrize(("truncates", "value"), [(True, 10), (False, 1)])
def test_a_truncated_episode_bootstraps_from_the_learned_baseline(truncates, value, seed):
    class OneState(Counter):
        def observation(self):
            return np.ones(1, np.float32)

    agent = bt.agents.REINFORCE(VECTOR, spaces.Discrete(2), gamma=0.9, hidden_size=8, seed=seed)
    episodes = batches_of(agent, lambda: OneState(1, truncates=truncates), 600, n_envs=4)[-1]
    assert episodes.baseline == pytest.approx(value, abs=0.1)


def test_recurrent_log_probabilities_are_those_of_acting_however_the_backward_pass_is_cut():
    losses = []
    for steps in (3, 100):
        agent = bt.agents.REINFORCE(
            *bt.spaces_of("CartPole-v1"), recurrent=True, backprop_steps=steps, max_rollout_steps=7, lr=0
        )
        episodes = batches_of(agent, "CartPole-v1", 80, n_envs=4)[-1]
        losses.append(float(agent.learner.update(episodes).loss))
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and episodes.state.any()


@pytest.mark.parametrize("baseline", ["none", "mean", "learned"])
def test_one_step_an_update_keeps_the_weights_finite(baseline):
    agent = bt.agents.REINFORCE(VECTOR, spaces.Discrete(2), episodes_per_update=1, baseline=baseline)
    train(agent, lambda: Counter(1), 20, n_envs=1)
    assert statistic(agent, "n_updates") == 20 and weights(agent).isfinite().all()


def test_with_default_settings_it_balances_cartpole(seed):
    agent = bt.agents.REINFORCE(*bt.spaces_of("CartPole-v1"), seed=seed)
    assert bt.train(agent, "CartPole-v1", progress=False, eval_interval=20_000, target_score=475).greedy.mean >= 475


def test_a_recurrent_policy_remembers_a_cue(seed):
    train(agent := bt.agents.REINFORCE(*bt.spaces_of(Cue), recurrent=True, seed=seed), Cue, 12_000)
    assert bt.evaluate(agent, Cue, 50).mean == 1


def test_a_gaussian_policy_learns_and_greedy_takes_its_mode(seed):
    agent = bt.agents.REINFORCE(*bt.spaces_of(Target), seed=seed)
    before = bt.evaluate(agent, Target, 50).mean
    train(agent, Target, 3000)
    greedy, stochastic = (bt.evaluate(agent, Target, 50, policy) for policy in ("greedy", "stochastic"))
    assert before < -0.4 and greedy.mean > -0.2 and greedy.returns != stochastic.returns


def test_unsupported_actions_are_refused():
    with pytest.raises(ValueError, match="Actions must be Discrete"):
        bt.agents.REINFORCE(VECTOR, spaces.OneOf([spaces.Discrete(2)] * 2))


@pytest.mark.parametrize("settings", [dict(baseline="mean"), dict(reward_to_go=False)])
def test_an_episode_is_never_cut_where_nothing_can_value_the_rest(settings):
    assert bt.agents.REINFORCE(VECTOR, spaces.Discrete(2), **settings).whole_episodes
    with pytest.raises(ValueError, match="Leave whole_episodes out"):
        bt.agents.REINFORCE(VECTOR, spaces.Discrete(2), whole_episodes=False, **settings)


@pytest.mark.parametrize(
    ("settings", "longest"), [({}, 32), ({"whole_episodes": True}, 5000), ({"baseline": "mean"}, 5000)]
)
def test_on_a_screen_whole_episodes_are_whole_games(settings, longest):
    screen = marked(spaces.Box(0, 255, (4, 84, 84), np.uint8), is_atari=True)
    assert bt.agents.REINFORCE(screen, spaces.Discrete(2), **settings).max_rollout_steps == longest


def one_long_episode_among_short_ones(longest, **settings):
    lengths = itertools.chain([longest], itertools.repeat(1))
    agent = bt.agents.REINFORCE(VECTOR, spaces.Discrete(2), hidden_size=4, lr=0, **settings)
    return agent, batches_of(agent, lambda: Counter(next(lengths)), 16 * longest, n_envs=16)[0]


@pytest.mark.parametrize("recurrent", [False, True])
def test_an_update_takes_memory_for_its_steps_and_not_for_padding(recurrent):
    agent, episodes = one_long_episode_among_short_ones(150, recurrent=recurrent)
    tracemalloc.start()
    agent.learner.update(episodes)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert episodes.valid.size > 100 * len(episodes.order) and peak < 500 * len(episodes.order)


def test_recurrent_episodes_give_the_same_loss_in_groups_as_side_by_side(monkeypatch):
    agent, episodes = one_long_episode_among_short_ones(12, recurrent=True, backprop_steps=5)
    grouped = float(agent.learner.update(episodes).loss), len([*agent.learner.prepare(episodes)])
    monkeypatch.setattr("backtrail.nn.cores.MOST_PADDED", 99)
    assert float(agent.learner.update(episodes).loss) == pytest.approx(grouped[0], rel=1e-4)
    assert len([*agent.learner.prepare(episodes)]) < grouped[1]
