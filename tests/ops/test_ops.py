import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from backtrail.ops import policy, td
from backtrail.ops.planning import trajectory_backup
from backtrail.ops.priorities import importance_weights, mixed_priority
from backtrail.ops.returns import n_step_returns, reward_to_go


def column(*values, dtype=np.float32):
    return np.array(values, dtype)[:, None]


@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(1, 4))
def test_n_step_returns_match_a_plain_loop(seed, n, length):
    rng, gamma = np.random.default_rng(seed), 0.9
    reward, terminal = rng.normal(size=(length + n - 1, 6)).astype(np.float32), rng.random((length + n - 1, 6)) < 0.2
    valid = np.logical_and.accumulate(rng.random(reward.shape) < 0.85)
    returns, discount, k = n_step_returns(reward, terminal, valid, gamma, n)
    for t, b in np.argwhere(valid[:length]):
        total, steps, over = 0.0, 0, False
        while steps < n and valid[t + steps, b] and not over:
            total, over, steps = total + gamma**steps * reward[t + steps, b], terminal[t + steps, b], steps + 1
        expected = (total, 0 if over else gamma**steps, steps)
        assert (returns[t, b], discount[t, b], k[t, b]) == pytest.approx(expected, abs=1e-5)


def test_reward_to_go_counts_only_what_follows():
    assert reward_to_go(column(1, 10, 100), column(1, 1, 1), np.zeros(1)).ravel().tolist() == [111, 110, 100]


def test_rescaling_has_the_papers_values_and_an_exact_inverse():
    assert td.rescale(torch.tensor([-8.0, 0, 3, 99])).tolist() == pytest.approx([-2.008, 0, 1.003, 9.099])
    x = torch.tensor([-1e5, -3, -1e-4, 0, 1e-6, 0.5, 1e4])
    assert td.unrescale(td.rescale(x)).tolist() == pytest.approx(x.tolist(), rel=1e-5)


def test_a_rescaled_target_adds_in_reward_units():
    # h(3) = 1.003, so the target is h(6.5 + 0.5 × 3) = h(8) = 2.008.
    assert td.rescale(td.td_target(6.5, 0.5, td.unrescale(torch.tensor(1.003)))) == pytest.approx(2.008)


def test_double_q_picks_with_one_network_among_legal_actions_and_values_with_the_other():
    q, selector = torch.tensor([[1.0, 2, 3]]), torch.tensor([[5.0, 9, 0]])
    assert td.bootstrap_value(q) == 3
    assert td.bootstrap_value(q, selector) == 2
    assert td.bootstrap_value(q, selector, torch.tensor([[True, False, True]])) == 1


def test_an_illegal_action_never_enters_a_target():
    v = td.bootstrap_value(torch.tensor([[1.0, 100]]), legal_t=torch.tensor([[True, False]]))
    assert td.td_target(torch.zeros(1), torch.tensor([0.9]), v) == pytest.approx(0.9)


def test_losses():
    errors = torch.tensor([0.5, -3.0])
    assert td.td_loss(errors, torch.zeros(2), huber=True).tolist() == [0.125, 2.5]
    assert td.td_loss(errors, torch.zeros(2), huber=False).tolist() == [0.125, 4.5]


def test_a_windows_priority_mixes_max_and_mean_over_valid_steps():
    assert mixed_priority(column(1, -3, 50), column(1, 1, 0, dtype=bool), 0.9) == pytest.approx(0.9 * 3 + 0.1 * 2)


def test_importance_weights():
    assert importance_weights(np.array([1.0, 4.0]), 0.5).tolist() == [1, 0.5]
    assert importance_weights(np.array([1.0, 4.0]), 0.5, by_mean=True).tolist() == pytest.approx([4 / 3, 2 / 3])


def backup(rewards, terminal=(0, 0, 1), valid=(1, 1, 1), legal=None):
    q = np.tile(np.float32([0, 3]), (4, 1, 1))
    flags = column(*terminal, dtype=bool), column(*valid, dtype=bool)
    return trajectory_backup(q, column(0, 1, 0, dtype=int), column(*rewards), *flags, 0.5, legal)[:, 0].tolist()


def test_planning_backs_up_the_last_reward():
    assert backup([1, 2, 8]) == [[4, 3], [0, 6], [8, 3]]


def test_planning_may_leave_a_trajectory_for_a_better_action():
    assert backup([1, 2, 1]) == [[2.75, 3], [0, 3.5], [1, 3]]


def test_a_trajectory_that_is_cut_short_ends_on_the_networks_value():
    assert backup([1, 2, 8], terminal=(0, 0, 0)) == [[4.375, 3], [0, 6.75], [9.5, 3]]
    assert backup([1, 2, 8], valid=(1, 1, 0)) == [[2.75, 3], [0, 3.5], [0, 3]]


def test_planning_never_goes_through_an_illegal_action():
    legal = np.array([[1, 1], [1, 1], [1, 0], [0, 0]], bool)[:, None]
    assert backup([1, 2, 1], legal=legal) == [[2.25, 3], [0, 2.5], [1, 3]]


def test_policies_agree_with_torch_distributions():
    logits, action = torch.tensor([[0.3, -1, 2]]), torch.tensor([1])
    masked = torch.distributions.Categorical(logits=logits[:, :2])
    ours = policy.categorical(logits, action, torch.tensor([[True, True, False]]))
    torch.testing.assert_close(ours, (masked.log_prob(action), masked.entropy()))
    log_std, x = torch.tensor([0.1, -0.5, 0]), torch.tensor([[1.0, 0, -2]])
    normal = torch.distributions.Normal(logits, log_std.exp())
    torch.testing.assert_close(
        policy.gaussian(logits, log_std, x), (normal.log_prob(x).sum(1), normal.entropy().sum(1))
    )


def test_the_mean_baseline_leaves_out_an_episodes_own_return():
    returns, valid = np.array([[1.0, 2, 6], [5, 7, 0]]), np.array([[1, 1, 1], [1, 0, 0]], bool)
    assert policy.leave_one_out_mean(returns, valid)[valid].tolist() == [4, 3.5, 1.5, 0]
