"""Against numbers worked out by hand, or by plain loops."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import backtrail as bt
from backtrail.learners.gradient_step import GradientStep
from backtrail.nn.noise import Noise, NoisyLinear

T = torch.tensor


def test_the_projection_shares_each_atom_between_its_neighbours():
    projected = bt.ops.categorical_projection(T([-7, 0.5, 2, 9.0]), T([0.1, 0.4, 0.3, 0.2]), T([0.0, 2, 4]))
    assert projected.tolist() == pytest.approx([0.1 + 0.3, 0.1 + 0.3, 0.2])


@pytest.mark.parametrize("kappa", [0, 0.5, 1])
def test_the_quantile_huber_loss_and_its_gradient_equal_the_papers_sum(kappa):
    torch.manual_seed(0)
    theta, tau, z, p = torch.randn(3).requires_grad_(), T([0.1, 0.5, 0.8]), 2 * torch.randn(4), T([0.1, 0.2, 0.3, 0.4])

    def rho(u, tau):
        huber = u.abs() if not kappa else (u * u / 2 if u.abs() <= kappa else kappa * (u.abs() - kappa / 2)) / kappa
        return (tau - float(u < 0)).abs() * huber

    plain = sum(p[j] * rho(z[j] - theta[i], tau[i]) for i in range(3) for j in range(4))
    ours = bt.ops.quantile_huber_loss(theta, tau, z, p, kappa)
    torch.testing.assert_close((ours, *torch.autograd.grad(ours, theta)), (plain, *torch.autograd.grad(plain, theta)))


def test_cvar_is_the_mean_of_the_worst_share():
    assert bt.ops.cvar(T([10.0, -10, 0]), T([0.7, 0.1, 0.2]), 0.25).item() == pytest.approx(-10 * 0.1 / 0.25)
    assert bt.ops.cvar(T([4.0, 1, 3, 2]), None, 0.5).item() == pytest.approx(1.5)


Q = np.float32([[1.0, 1.02], [2.0, 2.03], [-1.0, 3.0], [5.0, 4.0]])


def targets(target, terminated=False, mask=None, **settings):
    """Of the three steps of an episode through states 0 to 3, which pays 1, 2 and 4, with the values Q."""
    model = nn.Embedding.from_pretrained(T(Q), freeze=False)
    agent = bt.agents.DQN(spaces.Discrete(4), spaces.Discrete(2), model=model, target=target, gamma=0.5, **settings)
    episode = dict(observations=[0, 1, 2, 3], actions=[0, 1, 0], rewards=[1, 2, 4], truncations=[0, 0, not terminated])
    agent.replay.add_episodes([dict(episode, terminations=[0, 0, terminated], infos={"action_mask": mask})])
    with mock.patch.object(GradientStep, "__call__", return_value=0.0):
        return Q[[0, 1, 2], [0, 1, 0]] - agent.learner.update(agent.replay.batch(np.arange(3))).td_error[0]


@pytest.mark.parametrize("terminated", [False, True])
def test_q_lambda_follows_pengs_recursion(terminated):
    last = 4 + (0 if terminated else 0.5 * 5)
    middle = 2 + 0.5 * (0.8 * last + 0.2 * 3)
    first = 1 + 0.5 * (0.8 * middle + 0.2 * 2.03)
    assert targets("QLambda(0.8)", terminated, n_step=5) == pytest.approx([first, middle, last])
    assert targets("QLambda(0.8)", terminated, n_step=2)[0] == pytest.approx(1 + 0.5 * (0.8 * 3.5 + 0.2 * 2.03))


def test_munchausen_adds_the_clipped_log_policy_and_takes_the_soft_value_of_legal_actions():
    def soft(q):
        return 0.03 * math.log(sum(math.exp((x - max(q)) / 0.03) for x in q)) + max(q)

    expected = [
        r + 0.9 * max(Q[s, a] - soft(Q[s]), -1) + 0.5 * soft(Q[s + 1]) for s, a, r in ((0, 0, 1), (1, 1, 2), (2, 0, 4))
    ]
    assert targets("Munchausen()", n_step=1) == pytest.approx(expected, abs=1e-5) and expected[2] == pytest.approx(5.6)
    masked = targets("Munchausen()", mask=[[1, 1], [1, 1], [1, 0], [0, 0]], terminated=True, n_step=1)
    assert masked[1:] == pytest.approx([2 + 0.9 * (Q[1, 1] - soft(Q[1])) - 0.5, 4], abs=1e-5)


def test_a_noisy_layer_has_factorised_noise_on_its_weights():
    noise, x = Noise(), torch.randn(5, 4)
    layer = NoisyLinear(nn.Linear(4, 3), 0.5, noise)
    draws = T(np.random.default_rng(0).standard_normal(7, np.float32))
    inward, outward = (draws.sign() * draws.abs().sqrt()).split([4, 3])
    expected = x @ (layer.weight + 0.25 * torch.outer(outward, inward)).T + layer.bias + 0.25 * outward
    with noise.drawn_from(np.random.default_rng(0)):
        torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)


def test_a_random_shift_is_a_crop_of_the_image_with_its_edges_repeated():
    images = torch.randn(3, 2, 6, 7)
    padded = nn.functional.pad(images, (2, 2, 2, 2), "replicate")
    shifted = bt.parts.RandomShift(2)(images, T([[0.0, 0.99], [0.5, 0.5], [0.7, 0.3]]))
    for image, whole, (y, x) in zip(shifted, padded, [(0, 4), (2, 2), (3, 1)]):
        assert torch.equal(image, whole[:, y : y + 6, x : x + 7])


def test_intensity_scales_by_a_clipped_normal():
    scaled = bt.parts.Intensity(0.1)(torch.ones(3, 1, 1, 1), T([[0.0], [0.5], [0.8413]]))
    assert scaled.flatten().tolist() == pytest.approx([0.8, 1, 1.1], abs=1e-4)


def test_schedules_have_their_shapes_and_then_stay():
    linear, cosine, exponential = (cls(8, 2, 100) for cls in bt.schedules.BUILT_IN.values())
    assert [s(25, 7) for s in (linear, cosine, exponential)] == pytest.approx([6.5, 5 + 3 * 0.5**0.5, 8 * 0.25**0.25])
    assert linear(500, 7) == 2 and bt.schedules.Linear(0, 1, share=0.5)(100, 1000) == pytest.approx(0.2)
