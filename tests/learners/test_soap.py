"""SOAP, against Adam and against NumPy."""

import numpy as np
import pytest
import torch

import backtrail as bt
from backtrail.learners.soap import Soap
from tests.toys import SMALL, cartpole, train, weights


def stepped(make, gradients):
    weight = torch.nn.Parameter(torch.ones(gradients[0].shape, dtype=torch.float64))
    optimizer = make([weight])
    for gradient in gradients:
        weight.grad = torch.as_tensor(gradient).clone()
        optimizer.step()
    return weight.detach().numpy()


@pytest.mark.parametrize(("shape", "steps"), [((5,), 40), ((3, 2, 2, 2), 10), ((65, 513), 12)])
def test_it_is_adamw_for_biases_and_wide_layers_and_until_it_has_eigenvectors(shape, steps):
    gradients = np.random.default_rng(0).normal(size=(steps, *shape))
    adamw = stepped(lambda p: torch.optim.AdamW(p, 0.1, (0.9, 0.99), 1e-3, 0.2), gradients)
    assert stepped(lambda p: Soap(p, 0.1, 1e-3, 0.2), gradients) == pytest.approx(adamw)


def test_a_step_is_adams_in_the_eigenvectors_of_the_gradients():
    g = np.random.default_rng(0).normal(size=(11, 3, 4))
    g[1:10:2] = -0.9 * g[:10:2]  # so that the mean stays small
    (a, left), (b, right) = (
        np.linalg.eigh(np.einsum(f"t,{sides}->ij", 0.98 ** np.arange(10, -1, -1), g, g))
        for sides in ("tik,tjk", "tki,tkj")
    )
    mean = left.T @ np.tensordot(0.1 * 0.9 ** np.arange(10, -1, -1), g, 1) @ right
    total = np.tensordot(0.01 * 0.99 ** np.arange(10, 0, -1), g[:10] ** 2, 1).sum()
    square = total * np.outer(a / a.sum(), b / b.sum()) + 0.01 * (left.T @ g[10] @ right) ** 2
    expected = -left @ (mean / (1 - 0.9**11) / np.sqrt(square / (1 - 0.99**11))) @ right.T
    after, earlier = (stepped(lambda p: Soap(p, 1.0, 1e-12), g[:count]) for count in (11, 10))
    assert after - earlier == pytest.approx(expected)


def test_it_learns_what_lies_in_the_differences_of_inputs_which_adam_does_not():
    def error(make):
        torch.manual_seed(0)
        layer, truth = torch.nn.Linear(16, 4, bias=False), torch.randn(16, 4)
        truth -= truth.mean(0)
        optimizer = make(layer.parameters())
        for _ in range(400):
            x = torch.randn(32, 1) + 0.05 * torch.randn(32, 16)
            optimizer.zero_grad()
            (layer(x) - x @ truth).square().mean().backward()
            optimizer.step()
        return (layer.weight.T - truth).norm().item()

    adam = min(error(lambda p, lr=lr: torch.optim.Adam(p, lr, (0.9, 0.99))) for lr in (0.01, 0.03, 0.1))
    assert error(lambda p: Soap(p, 0.03, 1e-8)) < adam / 3


def test_a_gradient_that_the_covariances_missed_makes_no_large_step():
    g = np.zeros((31, 2, 3))
    g[:, 0, 0], g[29, 1, 2] = 1, 1
    after, earlier = (stepped(lambda p: Soap(p, 1.0, 1e-12), g[:count]) for count in (31, 30))
    assert 0 < np.abs(after - earlier)[1, 2] < 2


def test_a_run_resumes_to_the_same_weights_and_adams_state_is_not_taken_for_its_own(tmp_path):
    def run(folder, *stops, algorithm="soap"):
        for steps in stops:
            agent = bt.agents.DQN(*bt.spaces_of(cartpole), **SMALL, optimization={"algorithm": algorithm} | constant)
            train(agent, cartpole, steps, n_envs=4, outdir=tmp_path / folder, resume=steps > stops[0])
        return agent

    constant = {"final_lr_ratio": 1.0}
    whole = run("whole", 200)
    assert whole.loop.gradient_step.count > 30 and torch.equal(weights(whole), weights(run("cut", 100, 200)))
    run("adam", 40, algorithm="adam").save(tmp_path / "saved")
    with pytest.warns(UserWarning, match="another kind"):
        whole.load(tmp_path / "saved")
