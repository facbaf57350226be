import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal

import backtrail as bt
from backtrail.agents import MADDPG, QMIX
from backtrail.nn.members import NeighbourAttention
from backtrail.nn.mixers import MonotonicMixer
from backtrail.ops.mixed_actions import gumbel_softmax, log_prob_and_entropy
from tests.team_toys import SMALL, MoveAndSpeak, Recall, Uneven
from tests.toys import train


def filled(cls, env, **settings):
    """An agent with some replay, whose two networks differ and are far from zero."""
    agent = cls(*bt.spaces_of(env), **{**SMALL, "replay_start_size": 2000, "lr": 0, **settings})
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in (*agent.model.parameters(), *agent.target_model.parameters()):
            parameter += 0.2 * torch.randn_like(parameter)
    agent.sync_target_network = lambda: None
    train(agent, env, 120, n_envs=2)
    agent.replay.index.refresh()
    return agent, agent.replay.index.all_starts()


def batch_of(agent, starts):
    return agent.learner.prepare(agent.replay.batch(starts))


def losses(agent, batch):
    """The statistics of an update on this batch. It leaves its gradients, and takes no step."""
    agent.model.zero_grad()
    loss = agent.learner.loss(batch)
    loss.total.backward()
    return {name: value.detach() for name, value in loss.statistics.items()}


@given(st.integers(0, 2**31), st.integers(1, 6), st.floats(0, 50))
def test_the_mixer_never_falls_when_an_agents_value_rises(seed, agents, rise):
    torch.manual_seed(seed)
    mixer, values = MonotonicMixer(agents, 3, 8).double(), 10 * torch.randn(20, agents).double()
    states, raised = torch.randn(20, 3).double(), values + rise * torch.eye(agents)[seed % agents]
    assert (mixer(raised, states) >= mixer(values, states)).all()
    assert (mixer(values, states) != mixer(values, -states)).all()


@pytest.mark.parametrize("mixer", ["qmix", "vdn"])
def test_qmix_loss_equals_one_worked_out_step_by_step(mixer):
    agent, starts = filled(QMIX, Uneven, recurrent=False, mixer=mixer, gamma=0.5)
    store, errors = agent.replay.store, []

    def values(network, slot):
        obs = tuple(torch.from_numpy(x) for x in store.read(np.array([[slot]])))
        return network(obs)[0][0, 0].detach().numpy(), obs[0].flatten(), obs[1].flatten().tolist()

    for slot in starts:
        (q, state, here), (selector, next_state, there) = (values(agent.model, s) for s in (slot, slot + 2))
        q_t, legal = values(agent.target_model, slot + 2)[0], ~store.columns["illegal"][slot + 2]
        taken = [q[i, store.action[slot, i].argmax()] if here[i] else 0 for i in (0, 1)]
        best = [q_t[i, max(np.flatnonzero(legal[i]), key=selector[i].__getitem__)] if there[i] else 0 for i in (0, 1)]
        future = agent.target_model.mixer(torch.tensor(best).float(), next_state).item() if any(there) else 0
        errors.append(agent.model.mixer(torch.tensor(taken), state).item() - store.reward[slot].sum() - 0.5 * future)
    found = losses(agent, batch_of(agent, starts))
    assert found["loss"].item() == pytest.approx(np.mean(np.square(errors)) / 2, rel=1e-4)
    assert found["td_error_abs"].item() == pytest.approx(np.mean(np.abs(errors)), rel=1e-4)


RECURRENT = [(QMIX, {}), (QMIX, {"mixer": "independent"}), (MADDPG, {"recurrent": True, "model_others": True})]


@pytest.mark.parametrize(("cls", "settings"), RECURRENT)
def test_padding_changes_no_loss(cls, settings):
    agent, starts = filled(cls, Uneven, sequence_length=3, tape_length=None, **settings)
    batch = batch_of(agent, starts)
    padding = ~batch.valid.any(-1)
    assert padding.any()
    before = losses(agent, batch), [p.grad.clone() for p in agent.model.parameters()]
    batch.action[padding], batch.returns[padding] = 3, 1000
    batch.obs[0][1:][padding[: len(batch.legal) - 1]] = 7  # the rows after each window's last observation
    torch.testing.assert_close((losses(agent, batch), [p.grad for p in agent.model.parameters()]), before)


@pytest.mark.parametrize(("cls", "settings"), RECURRENT)
def test_no_gradient_crosses_a_truncation_boundary(cls, settings):
    """The cue, feature 0, shows on step 0 alone. Its weights get a gradient only from windows that hold that step."""
    agent, starts = filled(cls, Recall, sequence_length=2, burn_in=2, **settings)
    cue_weights = [p for name, p in agent.model.named_parameters() if name.endswith("first.weight")]
    for age, reached in ((0, True), (2, False)):
        batch = batch_of(agent, starts[agent.replay.store.age[starts] == age])
        losses(agent, batch)
        assert [bool(p.grad[:, 0].any()) for p in cue_weights] == [reached] * len(cue_weights)
    assert batch.state.any()


@pytest.mark.parametrize(("cls", "settings"), RECURRENT)
def test_a_replayed_state_is_the_one_that_acting_had(cls, settings):
    agent, starts = filled(cls, Recall, sequence_length=2, burn_in=1, **settings)
    first, second = (batch_of(agent, starts[:1] + shift) for shift in (0, 4))
    torch.testing.assert_close(agent.model(*first.trained_rows())[2], second.state)


def test_learned_models_stand_in_for_the_chosen_keys_of_the_others_only():
    class Lasting(MoveAndSpeak):
        truncates = True

    def moves_targets(part, entries, **settings):
        agent, starts = filled(MADDPG, Lasting, **settings)
        batch = batch_of(agent, starts)
        before = agent.learner.targets(batch)
        getattr(agent.target_model, part).head.bias[..., entries] += 9
        return (agent.learner.targets(batch) != before).any(1)[0].tolist()

    move, speak = 0, 1  # entries of agent a's action; b has only entry 0
    assert moves_targets("actors", speak) == [True, True]
    assert moves_targets("actors", speak, model_others=True) == [True, False]
    assert moves_targets("models", speak, model_others=True, model_keys="speak") == [False, True]
    assert moves_targets("models", move, model_others=True, model_keys="speak") == [False, False]


def test_each_loss_of_maddpg_trains_only_its_own_part():
    agent, starts = filled(MADDPG, MoveAndSpeak)
    batch = batch_of(agent, starts)
    losses(agent, batch)
    q = agent.model.value(
        agent.model.critic_features(*batch.trained_rows())[0],
        batch.global_state[:1],
        batch.action.expand(2, -1, -1, -1, -1),
    )
    critics = list(agent.model.critics.parameters())
    expected = torch.autograd.grad((q - batch.returns).square().mean() / 2, critics)
    torch.testing.assert_close([p.grad for p in critics], list(expected))


def test_log_probability_and_entropy_agree_with_torch_distributions():
    logits, log_std = torch.tensor([0.3, 1.0, -2.0, 0.5, 9.0]), torch.full((5,), -0.5)
    box, choice = torch.tensor([1, 0, 0, 0, 0]).bool(), torch.tensor([[0, 1, 1, 1, 0]]).bool()
    legal, action = torch.tensor([1, 1, 0, 1, 1]).bool(), torch.tensor([0.8, 0, 0, 1, 0])
    normal, categorical = Normal(logits[0].tanh(), log_std[0].exp()), Categorical(logits=logits[[1, 3]])
    expected = (
        normal.log_prob(action[0]) + categorical.log_prob(torch.tensor(1)),
        normal.entropy() + categorical.entropy(),
    )
    torch.testing.assert_close(log_prob_and_entropy(logits, log_std, action, choice, box, legal), expected)


def test_gumbel_softmax_samples_the_legal_softmax_and_passes_gradients():
    logits = torch.tensor([1.0, 2, 5, 3]).log().requires_grad_()
    gumbel = torch.from_numpy(np.random.default_rng(0).gumbel(size=(20_000, 4)))
    action = gumbel_softmax(logits, gumbel, torch.tensor([[1, 1, 1, 0]]).bool(), torch.tensor([1, 1, 0, 1]).bool(), 1)
    assert set(action.flatten().tolist()) == {0, 1}
    assert action.mean(0).tolist() == pytest.approx([1 / 3, 2 / 3, 0, 0], abs=0.01)
    assert torch.autograd.grad(action[:, 0].sum(), logits)[0].sign().tolist() == [1, -1, 0, 0]


def test_the_order_and_padding_of_neighbours_change_nothing():
    torch.manual_seed(0)
    attention, own, others = NeighbourAttention(2, 3, 8, shared=False), torch.randn(2, 5, 8), torch.randn(2, 5, 3, 3)
    pooled = attention(own, others, torch.ones(2, 5, 3, dtype=torch.bool))
    padded = torch.cat([others, torch.full((2, 5, 2, 3), torch.nan)], 2)[:, :, [4, 2, 0, 3, 1]]
    there = torch.tensor([0, 1, 1, 0, 1]).bool().expand(2, 5, 5)
    torch.testing.assert_close(attention(own, padded, there), pooled)
    assert pooled.any() and not attention(own, padded, there & False).any()
