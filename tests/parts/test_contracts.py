"""What the user's parts, explorers and networks can rely on."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.cli import main
from tests.toys import SMALL, VECTOR, Counter, Masked, statistic, train, weights

ENV = "CartPole-v1"
CARTPOLE = bt.spaces_of(ENV)
ON_POLICY = dict(hidden_size=16, episodes_per_update=2)
BOTH = [(bt.agents.DQN, SMALL), (bt.agents.REINFORCE, ON_POLICY)]


class Predictor(bt.parts.Part):
    def setup(self, context):
        super().setup(context)
        self.network, self.calls = context.network, 0
        self.layers = [nn.Linear(context.embedding_size, 1)]
        self.slow = context.target_copy(self.layers[0])

    def __call__(self, batch, values):
        self.calls += 1
        embedding = values.online.embedding
        return batch.mean((self.layers[0](embedding) - self.slow(embedding) - 1 / self.calls)[..., 0] ** 2)


@pytest.mark.parametrize(("cls", "settings"), BOTH)
def test_a_parts_layers_and_attributes_are_trained_saved_and_resumed(cls, settings, tmp_path):
    parts = [Predictor() for _ in range(4)]
    whole, first, second = (cls(*CARTPOLE, auxiliary=[part], **settings) for part in parts[:3])
    before = parts[0].layers[0].weight.clone()
    train(whole, ENV, 400, n_envs=2)
    train(first, ENV, 200, n_envs=2, outdir=tmp_path)
    train(second, ENV, 400, outdir=tmp_path, resume=True)
    bt.load(tmp_path, auxiliary=[parts[3]])
    assert torch.equal(weights(second), weights(whole)) and parts[2].calls == parts[0].calls
    assert torch.equal(parts[3].layers[0].weight, parts[0].layers[0].weight)
    assert not torch.equal(before, parts[0].layers[0].weight) and statistic(whole, "loss_predictor") > 0


def test_a_target_copy_follows_at_each_sync_and_resets_reach_both():
    reset = bt.parts.ShrinkAndPerturb(1000)
    agent = bt.agents.DQN(
        *CARTPOLE, auxiliary=[part := Predictor()], periodic=[reset], target_update_interval=64, **SMALL
    )
    first = part.slow.weight.clone()
    train(agent, ENV, 56, n_envs=2)
    assert torch.equal(part.slow.weight, first) and not torch.equal(part.layers[0].weight, first)
    agent.sync_target_network()
    assert torch.equal(part.slow.weight, trained := part.layers[0].weight.clone())
    agent.loop.parts.of("periodic")[0](agent.learner, agent.replay)
    assert torch.equal(part.slow.weight, part.layers[0].weight) and (part.slow.weight - trained).abs().max() > 0.1


@pytest.mark.parametrize(("cls", "settings"), BOTH)
@pytest.mark.parametrize("recurrent", [False, True])
def test_batch_mean_is_a_mean_and_refuses_other_shapes(cls, settings, recurrent):
    def probe(batch, values):
        ones = torch.ones_like(values.online.embedding[..., :1])
        means.append(float(batch.mean(ones[..., 0])))
        for wrong in (ones, torch.cat([ones, ones])[..., 0]):
            with pytest.raises(ValueError, match=r"batch.mean takes .*\[T, B\]"):
                batch.mean(wrong)
        return 0 * values.online.embedding.sum()

    means = []
    train(cls(*CARTPOLE, auxiliary=[probe], recurrent=recurrent, **settings), ENV, 160, n_envs=2)
    assert means and means == pytest.approx([1] * len(means))


class Slip(bt.parts.Scalar):
    def loss(self, output, action, target):
        return super().loss(output, action, target)[0]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (dict(head=Slip()), r"head Slip must return \(losses, priorities\)"),
        (dict(target=lambda batch, values: bt.parts.Backup(*[batch.reward[0, :3]] * 3)), "A target must return"),
        (dict(target=lambda batch, values: bt.parts.Backup(*batch.n_step_returns())), "A target must return"),
        (dict(relabel=[lambda episode: episode]), "must return a list of episodes"),
        (dict(planner=type("Flat", (bt.parts.Planner,), {"values": lambda _, x: x.q[0]})()), "Flat.values must"),
        (dict(planner=type("Old", (bt.parts.Planner,), {"share": lambda *_: 1})()), "`share` is never called"),
    ],
)
def test_a_part_that_returns_the_wrong_thing_is_named(parts, cause):
    with pytest.raises(bt.BacktrailError, match=cause):
        train(bt.agents.DQN(*CARTPOLE, **parts, **SMALL), ENV, 200, n_envs=2)


@pytest.mark.parametrize(("cls", "settings"), BOTH)
def test_editing_what_a_part_or_a_hook_is_shown_changes_nothing(cls, settings):
    def spoil(step):
        for array in (*step[:6], step.decision.action, step.decision.mask):
            array[...] = 0
        return {}

    def hook(envs, agent, t):
        agent.last_decision.action[:] = agent.last_decision.mask[:] = 0

    clean, spoiled = (cls(*bt.spaces_of(Masked), columns=some, **settings) for some in ([], [spoil]))
    train(clean, Masked, 80, n_envs=2)
    train(spoiled, Masked, 80, n_envs=2, hooks=[hook])
    assert torch.equal(weights(clean), weights(spoiled))


def test_reinforce_learns_from_a_reward_part_and_stores_columns(seed):
    def only_action_one(step):
        return np.float32(step.action == 1)

    def check(batch, values):
        assert torch.equal(batch.column("paid"), batch.reward)
        return 0 * values.log_prob.sum()

    parts = dict(reward=only_action_one, columns=[lambda step: {"paid": only_action_one(step)}], auxiliary=[check])
    train(agent := bt.agents.REINFORCE(VECTOR, spaces.Discrete(2), seed=seed, **parts), lambda: Counter(2), 400)
    with agent.eval_mode("stochastic"):
        assert agent.batch_act(np.zeros((100, 1))).mean() > 0.9


class Fading(bt.explorers.Explorer):
    def __init__(self, epsilon=1.0):
        self.epsilon, self.counts, self.own_rng = epsilon, None, np.random.default_rng(5)

    def select_actions(self, t, values, rng, mask=None):
        self.epsilon *= 0.98
        self.counts = np.ones(values.shape) if self.counts is None else self.counts
        action = (values + self.epsilon * self.own_rng.random(values.shape) / self.counts).argmax(1)
        self.counts[range(len(action)), action] += 1
        return action


def test_an_explorer_with_state_resumes_exactly(tmp_path):
    whole, first, second = (bt.agents.DQN(*CARTPOLE, explorer=Fading(), **SMALL) for _ in range(3))
    train(whole, ENV, 200, n_envs=2)
    train(first, ENV, 100, n_envs=2, outdir=tmp_path)
    train(second, ENV, 200, outdir=tmp_path, resume=True)
    assert second.explorer.epsilon == whole.explorer.epsilon and torch.equal(weights(second), weights(whole))


@pytest.mark.parametrize(("cls", "settings"), BOTH)
@pytest.mark.parametrize("freeze", [lambda part: part.requires_grad_(False), nn.Module.eval])
def test_frozen_batch_norm_and_dropout_stay_as_they_are(cls, settings, freeze):
    frozen, live = (nn.Sequential(nn.Linear(n, 8), nn.BatchNorm1d(8), nn.Dropout()) for n in (4, 8))
    freeze(frozen)
    seen = []
    frozen[2].register_forward_hook(lambda module, *_: seen.append(module.training))
    train(agent := cls(*CARTPOLE, model=bt.nn.Torso(nn.Sequential(frozen, live)), **settings), ENV, 120, n_envs=1)
    assert not any(seen) and frozen[1].num_batches_tracked == 0
    assert live[1].num_batches_tracked == statistic(agent, "n_updates") > 0
    with agent.eval_mode():
        first, second = [(agent.act(np.ones(4)), agent.last_decision.values)[1] for _ in range(2)]
    assert np.array_equal(first, second)
    if cls is bt.agents.DQN:
        agent.sync_target_network()
        output = agent.learner.target_network.step((torch.ones(1, 4),))[0]
        assert np.allclose(agent.valuation.q(output), first)


def test_frozen_layers_stay_frozen_when_a_command_resumes_the_run(tmp_path):
    agent = bt.agents.DQN(*CARTPOLE, **SMALL)
    first = agent.model.torso.dense[0].requires_grad_(False).weight.clone()
    train(agent, ENV, 80, outdir=tmp_path)
    main(["train", f"--out={tmp_path}", "--resume", "--steps=160", "--no-progress"])
    loaded = bt.load(tmp_path).model.torso.dense[0].weight
    assert torch.equal(loaded, first) and not loaded.requires_grad


@pytest.mark.parametrize("other", [dict(head="Categorical(11, 0, 50)"), dict(value_rescaling=True)])
def test_weights_are_refused_where_they_would_mean_something_else(other, tmp_path):
    settings = dict(SMALL, head="Categorical(11, 0, 5)")
    bt.agents.DQN(*CARTPOLE, **settings).save(tmp_path)
    with pytest.raises(ValueError, match="would mean something else"):
        bt.agents.DQN(*CARTPOLE, **settings | other).load(tmp_path)
    with pytest.raises(ValueError, match="would mean something else"):
        bt.load(tmp_path, **other)


@pytest.mark.parametrize("history", ["learn", "load", "spent"])
def test_a_schedule_over_the_run_begins_with_that_run(history, tmp_path):
    schedule, rates = dict(lr="Linear(1e-3, 0)"), []
    train(agent := bt.agents.DQN(*CARTPOLE, **SMALL, **schedule if history == "spent" else {}), ENV, 80)
    if history == "learn":
        episodes, agent = list(agent.replay.episodes()), bt.agents.DQN(*CARTPOLE, **SMALL, **schedule)
        agent.replay.add_episodes(episodes)
        agent.learn(60)
    elif history == "load":
        agent.save(tmp_path)
        agent = bt.load(tmp_path, **schedule)
    agent.update_hooks.append(lambda agent, result: rates.append(agent.optimizer.param_groups[0]["lr"]))
    train(agent, ENV, 200, n_envs=8)
    assert rates[0] > 5e-4 and rates[-1] < 1e-5


@pytest.mark.parametrize(("interval", "updates"), [(0.25, 160), (0.1, 400), (1.5, 27)])
def test_updates_follow_a_fractional_interval(interval, updates):
    agent = bt.agents.DQN(*CARTPOLE, **SMALL | dict(update_interval=interval, replay_start_size=20, n_step=1))
    train(agent, ENV, 60, n_envs=4)
    assert statistic(agent, "n_updates") == updates
    agent.learn(7)
    assert statistic(agent, "n_updates") == updates + 7


def test_added_episodes_cut_none_that_is_under_way_and_survive_a_checkpoint():
    agent = bt.agents.DQN(VECTOR, spaces.Discrete(2), **SMALL)
    added = dict(observations=[[9], [9]], actions=[0], rewards=[0], terminations=[True], truncations=[False])
    for step in range(5):
        agent.batch_act([[step]] * 2)
        if step == 2:
            agent.replay.add_episodes([added] * 3)
            assert len(agent.replay) == 4 + 3
        agent.batch_observe([[step + 1]] * 2, [1, 1], [step == 4] * 2, [False] * 2)
        if step == 3:
            state, agent = copy.deepcopy(agent.state_dict()), bt.agents.DQN(VECTOR, spaces.Discrete(2), **SMALL)
            agent.load_state_dict(state)
    assert [len(episode["actions"]) for episode in agent.replay.episodes()] == [5, 5, 1, 1, 1]
    assert len(agent.replay.starts()) == 13


@pytest.mark.parametrize("cls", [bt.agents.Rainbow, bt.agents.IQN, bt.agents.RecurrentDQN])
def test_the_loss_is_pure(cls):
    train(agent := cls(*bt.spaces_of(Masked), **SMALL), Masked, 60, n_envs=2)
    tensors, before = agent.learner.prepare(agent.replay.sample(8)), weights(agent)
    assert agent.learner.loss(tensors).total == agent.learner.loss(tensors).total != 0
    assert torch.equal(weights(agent), before) and all(p.grad is None for p in agent.model.parameters())


class Prefers(bt.parts.Planner):
    def __init__(self):
        self.paid = np.zeros(2, np.float32)

    def on_step(self, step):
        np.add.at(self.paid, step.action, step.reward)

    def values(self, situation):
        return np.tile(self.paid, (len(situation.q), 1))


def test_your_own_planner_acts_and_is_saved_with_the_agent(tmp_path):
    agent = bt.agents.DQN(*CARTPOLE, planner=(planner := Prefers()), lr=0.03, **SMALL)
    train(agent, ENV, 400, outdir=tmp_path)
    assert agent.memory_weight == 1 and planner.paid.sum() == 400
    assert agent.explain(0).planned_values is not None
    assert np.array_equal(bt.load(tmp_path, planner=Prefers()).q_values([[0] * 4], planned=True)[0], planner.paid)
    assert bt.load(tmp_path, planner="none").memory_weight == 0
    with pytest.raises(ValueError, match="your own planner"):
        bt.load(tmp_path)
