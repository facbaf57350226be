"""Each rule of the CPU's replay against PyTorch, on other numbers than it was recorded with."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from backtrail.nn.device import CPU
from backtrail.nn.network import Given
from backtrail.tracing import backends, lowering
from backtrail.tracing.traced import Traced

INDEX = torch.tensor([[2, 0], [1, 1], [0, 4]])
FUNCTIONS = {
    "arithmetic": lambda x, y: torch.add(x, y, alpha=3) - torch.sub(y, x, alpha=2) * (1 - x) / (2 + y * y) + -x,
    "broadcast": lambda x, y: x[:, None] * y[None, :2] + y[0] + x.T.sum(1) + torch.addcmul(x, x, y, value=2)[:, None],
    "comparisons": lambda x, y: (
        x * ((x < y) & ~(x >= 0.5) | (y > 1) | (x <= -1) | (x.sign() != y.sign()) & (y == y)) + y
    ),
    "choices": lambda x, y: torch.where(x > 0, x, y).masked_fill(y > 0.5, 3) + x.maximum(y) + x.minimum(y[0]),
    "clamps": lambda x, y: x.clamp(-0.5, 0.5) + x.clamp(min=0.1) + y.clamp(max=0.2) + x.clamp(y - 1, y + 1).abs(),
    "functions": lambda x, y: x.exp() + (3 * x).tanh() + y.abs().log() + y.abs().log1p() + x.asinh() + y.abs().sqrt(),
    "activations": lambda x, y: x.relu() + (x * y).relu_() + x.sigmoid() + functional.softplus(20 * y) + y**2,
    "small tanh": lambda x, y: 1e6 * (1e-6 * x).tanh() + (1e3 * y).tanh() + (y - 200).exp(),
    "sums": lambda x, y: x.sum() + x.mean(0) + y.sum(1, keepdim=True) + (x[None] * y[:, None]).sum((0, 2))[:, None],
    "extremes": lambda x, y: (
        x.amax(0) + y.amin(0) + x.max(1).values[:, None] + y.min(0).indices + x.argmax(0) + x.max()
    ),
    "softmax": lambda x, y: (9 * x).softmax(0) * y + y.log_softmax(1) * x + (x * y).logsumexp(1, keepdim=True),
    "joins": lambda x, y: torch.cat([x[:, 1:4], y[:, ::2]], 1) * torch.stack([x[0], y[2]], -1).sum() * x[1, 2],
    "indices": lambda x, y: x.gather(1, INDEX) + y.scatter(1, INDEX[:, :1], 2.0).scatter_add(1, INDEX, x[:, :2])[:, 3:],
    "batched": lambda x, y: torch.baddbmm(y[:, None], x[:, :, None] @ y[:, None], x.repeat(3, 2, 1)[:, :5]),
    "norm": lambda x, y: functional.layer_norm(x, (5,), y[0], y[1]) * y + functional.layer_norm(y, (3, 5)) * x,
    "dtypes": lambda x, y: ((x.double() + 1e9) - 1e9).float() * (3 * y).long() + ((x > 0).long() + 2**40 == 2**40) + y,
    "in place": lambda x, y: torch.zeros(3, 5).add_(x).mul_(y) + torch.tensor(2.0).mul_(x.sum()),
    "left to PyTorch": lambda x, y: x.cumsum(1).sin() * y[INDEX[:, 0]].sort(1).values + x.div(y, rounding_mode="floor"),
}


def with_gradients(function):
    def run(given):
        inputs = [x.detach().requires_grad_() for x in given.on(CPU)]
        output = function(*inputs)
        return output, *torch.autograd.grad(output.square().sum(), inputs)

    return run


def replayed_and_eager(function, shapes, backend=backends.on_the_machine):
    rng, traced = np.random.default_rng(0), Traced(with_gradients(function), backend)
    for _ in range(3):
        given = Given([rng.standard_normal(shape, np.float32) for shape in shapes])
        found = traced(given, None)
    assert traced.replays == 3, traced.fault
    return found, traced.function(given)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_replay_gives_pytorchs_values_and_gradients(name, monkeypatch):
    left, by_pytorch = set(), lowering._by_pytorch
    monkeypatch.setattr(lowering, "_by_pytorch", lambda call, results: left.add(call.op) or by_pytorch(call, results))
    for ours, theirs in zip(*replayed_and_eager(FUNCTIONS[name], [(3, 5)] * 2)):
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5 * float(theirs.detach().abs().max()))
    assert bool(left) == (name in ("left to PyTorch", "functions", "batched", "extremes")), left


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (7, 33, 5), (64, 3, 130), (13, 48, 600), (2, 100, 17)])
def test_products_of_any_size_and_layout(m, n, k):
    def products(a, b, bias, whole):
        return torch.addmm(bias, a, b).relu() + torch.addmm(whole, a.T.contiguous().T, b.T.contiguous().T)

    for ours, theirs in zip(*replayed_and_eager(products, [(m, k), (k, n), (n,), (m, n)])):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * float(theirs.detach().abs().max()))


@pytest.mark.parametrize("function", [torch.relu, torch.tanh, torch.exp, lambda x: x.clamp(0, 1), torch.amax])
def test_nan_is_never_hidden(function):
    traced = Traced(lambda given: function(given.on(CPU)), backends.on_the_machine)
    for place in (0, 7, 19):
        assert traced(Given(np.where(np.arange(20) == place, np.nan, 1).astype(np.float32)), None).isnan().sum() == 1


def test_an_index_out_of_range_is_refused():
    traced = Traced(lambda given: torch.arange(3.0).gather(0, given.on(CPU)), backends.on_the_machine)
    assert traced(Given(np.array([2])), None).item() == 2
    with pytest.raises(IndexError, match="out of range"):
        traced(Given(np.array([3])), None)


@pytest.mark.thorough
def test_inductor_gives_the_same():
    for ours, theirs in zip(*replayed_and_eager(FUNCTIONS["norm"], [(3, 5)] * 2, backends.by_inductor)):
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
