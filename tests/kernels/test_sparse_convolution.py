"""Convolutions that skip the background, against PyTorch's own."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import backtrail as bt
from backtrail.base.images import resize
from backtrail.base.observations import ObservationLayout
from backtrail.kernels import products, sparse_convolution, tables
from backtrail.kernels.own_networks import call_skipping_background, first_convolution
from backtrail.kernels.sparse_convolution import convolve
from backtrail.kernels.threads import map_in_threads
from backtrail.nn.torsos import BuiltinTorso, use_fast_paths
from backtrail.run.cpu import torch_threads
from tests.screens import played


@pytest.fixture(autouse=True)
def one_thread():
    with torch_threads(1):
        yield


@pytest.fixture
def passes(monkeypatch):
    """The sparse forward passes that have run."""
    seen, forward = [], tables.Pass.forward
    monkeypatch.setattr(tables.Pass, "forward", lambda self, *more: seen.append(self) or forward(self, *more))
    return seen


def stacks(game, size=84, count=12):
    rng = np.random.default_rng(0)
    if game == "noise":
        return torch.from_numpy(rng.integers(256, size=(count, 4, size, size), dtype=np.uint8))
    frames = played(game)[rng.integers(140, size=(count, 1)) + np.arange(4), rng.integers(2, size=(count, 1))]
    return torch.from_numpy(frames if size == 84 else resize(frames, size))


def encoders(model="small"):
    """A plain encoder, and a fast copy."""
    torch.manual_seed(0)
    size = 84 if model == "nature" else 42
    layout = ObservationLayout(spaces.Box(0, 255, (4, 84, 84), np.uint8), frame_size=size)
    plain = BuiltinTorso(layout, model, None).to(memory_format=torch.channels_last).encoders[0]
    if plain[0].centred:
        plain[0].calibrate(stacks("Pong", size).float())
    use_fast_paths(fast := copy.deepcopy(plain))
    return plain, fast


def outcome(module, call):
    """The output, and the gradients of a fixed projection of it."""
    out = call()
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return [out, *torch.autograd.grad((out * weights).sum(), [p for p in module.parameters() if p.requires_grad])]


def assert_same(found, expected):
    """To within rounding. That can tip a ReLU that is all but at zero, which changes a gradient by a little more."""
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= (2e-2 if index else 1e-5) * theirs.norm()


@pytest.mark.parametrize("game", ["Pong", "BattleZone", "noise"])
@pytest.mark.parametrize(("model", "size"), [("small", 42), ("pooled", 42), ("nature", 84)])
def test_outputs_and_gradients_are_the_plain_ones(model, size, game, passes, monkeypatch):
    monkeypatch.setattr(sparse_convolution, "MOST_WORK", 2.0)
    (plain, fast), frames = encoders(model), stacks(game, size)
    assert_same(outcome(fast, lambda: fast(frames)), outcome(plain, lambda: plain(frames)))
    with torch.no_grad():
        assert_same([fast(frames)], [plain(frames)])
    assert len(passes) == 2


def test_the_width_of_the_vectors_changes_no_bit(monkeypatch):
    (_, fast), frames, found = encoders(), stacks("Pong", 42), []
    for widest in (1, 2):
        monkeypatch.setattr(products, "WIDEST", widest)
        found.append(outcome(fast, lambda: fast(frames)))
    assert all(map(torch.equal, *found))


@settings(max_examples=40, deadline=None)
@given(
    st.integers(0, 10**6),
    st.lists(
        st.tuples(st.sampled_from([16, 48, 64, 80]), st.integers(1, 5), st.integers(1, 4), st.booleans()),
        min_size=1,
        max_size=3,
    ),
    st.tuples(st.integers(2, 19), st.integers(1, 4), st.integers(32, 37), st.integers(32, 37)),
    st.sampled_from([0, 0.002, 0.05, 1]),
    st.booleans(),
)
def test_any_stack_is_exact_on_whole_numbers(seed, plan, shape, changed, channels_last):
    """Small whole numbers are added without rounding, so the results must be equal, ReLUs at zero included."""
    torch.manual_seed(seed)
    layers, channels, side = nn.Sequential(), shape[1], 32
    for width, kernel, stride, rectified in plan:
        layers.extend([nn.Conv2d(channels, width, kernel := min(kernel, side), stride), *[nn.ReLU()] * rectified])
        channels, side = width, (side - kernel) // stride + 1
    for parameter in layers.parameters():
        parameter.data = torch.randint(-1, 2, parameter.shape) * (torch.rand(parameter.shape) < 0.1).float()
    sceneries = torch.randint(3, (1 + seed % 3, *shape[1:]))
    frames = sceneries[torch.randint(len(sceneries), shape[:1])]
    frames = torch.where(torch.rand(shape) < changed, torch.randint(3, shape), frames).byte()
    centres, which = torch.randint(2, (2, *shape[1:])).float(), torch.randint(1 + seed % 2, shape[:1])
    centre = centres[which]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse_convolution, "MOST_WORK", 3.0)
        given = ((frames - centre).to(memory_format=torch.channels_last), None) if channels_last else (frames, centres)
        found, count = convolve(list(layers), *given, 2.0, None if channels_last else which)
    expected = layers((frames - centre) * 2)
    grad = torch.randint(-1, 2, expected.shape).float()
    assert count == len(layers) and torch.equal(found, expected)
    for ours, theirs in zip(*(torch.autograd.grad(out, list(layers.parameters()), grad) for out in (found, expected))):
        assert torch.equal(ours, theirs)


def test_several_sceneries_in_a_batch_cost_a_background_each_and_no_more(passes):
    (_, fast), one = encoders("nature"), stacks("Pong", count=48)
    fast(one), fast(one + 20 * (torch.arange(48) % 3).byte()[:, None, None, None])
    alone, mixed = passes
    assert len(mixed.backgrounds) >= 3 and len(mixed.images) < len(alone.images) + 4 * 21 * 21


def test_threads_share_a_batch_and_give_the_same_every_time(passes, monkeypatch):
    monkeypatch.setattr(sparse_convolution, "SMALLEST_PART", 8 * 42 * 42)
    (plain, fast), frames = encoders(), stacks("Pong", 42, count=26)
    expected = outcome(plain, lambda: plain(frames))
    with torch_threads(3):
        first, second = (outcome(fast, lambda: fast(frames)) for _ in range(2))
        with pytest.raises(ZeroDivisionError):
            map_in_threads(lambda number: 1 / number, [2, 1, 0])
    assert_same(first, expected)
    assert all(map(torch.equal, first, second)) and sorted(len(one.frames) for one in passes) == [8, 8, 9, 9, 9, 9]


@pytest.mark.parametrize(("game", "sparse"), [("Pong", True), ("noise", False)])
def test_the_data_chooses_the_path(game, sparse, passes):
    encoders()[1](stacks(game, 42))
    assert bool(passes) == sparse


def test_under_bf16_only_the_stillest_frames_are_sparse(passes):
    fast = encoders("nature")[1]
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert fast(stacks("Pong", count=16)).dtype == torch.float32
        assert convolve(list(fast)[1:], stacks("BattleZone")) is None
    assert convolve(list(fast)[1:], stacks("BattleZone")) is not None


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("where", [1, 2, 3, None])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_every_hook_is_called(kind, where, passes):
    fast, called = encoders()[1], []
    for layer in fast:
        layer.inplace = False  # PyTorch's backward hooks need that
    register = getattr(
        *((nn.modules.module, f"register_module_{kind}") if where is None else (fast[where], f"register_{kind}"))
    )
    with register(lambda module, *_: called.append(module)):
        fast(stacks("Pong", 42)).sum().backward()
    nn.modules.module._global_is_full_backward_hook = None
    assert fast[where or 1] in called and not passes


def test_what_a_hook_makes_of_the_pixels_is_convolved(passes):
    (plain, fast), frames = encoders(), stacks("Pong", 42)
    for encoder in (plain, fast):
        encoder[0].register_forward_hook(lambda module, inputs, x: x.roll(3, -1))
    assert_same(outcome(fast, lambda: fast(frames)), outcome(plain, lambda: plain(frames)))
    assert passes


@pytest.mark.parametrize(
    "change",
    [
        lambda encoder: encoder[1].requires_grad_(False),
        lambda encoder: encoder[3].bias.requires_grad_(False),
        lambda encoder: encoder.__setitem__(2, nn.Tanh()),
        lambda encoder: encoder.__setitem__(1, nn.Conv2d(4, 32, 6, 4, padding=1)),
        lambda encoder: encoder.__setitem__(3, nn.Conv2d(32, 24, 4, 2)),
        lambda encoder: encoder.__setitem__(3, nn.Conv2d(32, 32, (4, 3), 2, bias=False)),
        lambda encoder: encoder.__setitem__(3, nn.Conv2d(32, 32, 3, dilation=2)),
        lambda encoder: nn.utils.parametrizations.weight_norm(encoder[1]),
    ],
)
def test_a_changed_layer_is_obeyed(change):
    (plain, fast), frames = encoders(), stacks("Pong", 42)
    for encoder in (plain, fast):
        torch.manual_seed(1)
        change(encoder)
    assert_same(outcome(fast, lambda: fast(frames)), outcome(plain, lambda: plain(frames)))


def test_second_derivatives_and_those_of_the_input_are_the_plain_ones():
    def results(encoder):
        weights, frames = list(encoder.parameters()), stacks("Pong", 42)
        first = torch.autograd.grad(encoder(frames).square().sum(), weights, create_graph=True)
        second = torch.autograd.grad(sum(one.square().sum() for one in first), weights)
        floats = frames.float().requires_grad_()
        saliency = torch.autograd.grad(encoder(floats).sum(), floats)
        return [torch.func.vmap(encoder)(frames.unflatten(0, (2, -1))), *second, *saliency]

    plain, fast = encoders()
    assert_same(results(fast), results(plain))


def test_copies_keep_the_path_and_traces_leave_it(passes):
    (plain, fast), frames = encoders(), stacks("Pong", 42)
    for traced in (torch.export.export(fast, (frames,)).module(), torch.compile(fast, backend="eager", fullgraph=True)):
        assert torch.equal(traced(frames), plain(frames)) and not passes
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert torch.equal(twin(frames), fast(frames))
    assert len(passes) == 4 and list(fast.state_dict()) == list(nn.Sequential(*plain).state_dict())


def test_weights_that_are_not_finite_show_in_the_output():
    fast = encoders()[1]
    fast[1].weight.data[0, 0, 0, 0] = torch.nan
    assert fast(stacks("Pong", 42)).isnan().any(1).all()


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Identity(), nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU())

    def forward(self, x):
        return self.body(2 * x).view(len(x), -1)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 16, 8, 4), nn.Conv2d(16, 32, 4, 2)

    def forward(self, x):
        return self.second(self.first(x).relu_()).view(len(x), -1)


@pytest.mark.parametrize(("make", "depth"), [(Nested, 2), (Functional, 1), (lambda: Nested().body, 2)])
def test_a_users_module_is_served_and_left_as_it_was(make, depth, passes):
    module, frames = make(), stacks("Pong") / 255
    first = first_convolution(module)
    found = outcome(module, lambda: call_skipping_background(module, first, frames))
    assert_same(found, expected := outcome(module, lambda: module(frames)))
    assert found[0].stride() == expected[0].stride() and [len(one.pairs) for one in passes] == [depth]
    with pytest.raises(RuntimeError, match="channels"):
        call_skipping_background(module, first, frames[:, :3])
    assert not any("forward" in vars(part) for part in module.modules())


def test_a_module_that_the_user_compiled_runs_as_compiled(passes):
    module, frames = torch.compile(Nested(), backend="eager", fullgraph=True), stacks("Pong") / 255
    assert torch.equal(call_skipping_background(module, first_convolution(module), frames), module(frames))
    assert not passes


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize("kind", ["small", "torso", "whole"])
def test_agents_use_the_path_unless_told_not_to(kind, fast_paths, passes):
    model = {"small": "small", "torso": bt.nn.Torso(Nested()), "whole": nn.Sequential(Nested(), nn.Linear(2592, 3))}[
        kind
    ]
    both = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(3)
    agent = bt.agents.DQN(*both, model=model, precision="fp32", optimization={"fast_paths": fast_paths})
    agent.q_values(stacks("Pong").numpy())
    assert bool(passes) == fast_paths


@pytest.mark.parametrize("stored", [torch.uint8, torch.int16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_frames_that_change_everywhere_are_made_floats_in_one_pass_with_the_same_bits(stored, dtype, monkeypatch):
    (plain, fast), frames, seen = encoders(), stacks("noise", 42).to(stored), []
    frames -= 300 * (stored == torch.int16)  # a shift can leave the range of a byte
    expected = plain[0](frames).to(dtype)
    monkeypatch.setattr(type(fast[0]), "forward", None)
    fast[1].register_forward_pre_hook(lambda _, given: seen.extend(given))
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        fast(frames)
    assert seen[0].dtype == dtype and torch.equal(seen[0], expected)
    assert seen[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("count", [0, 12])
def test_flickering_frames_that_change_everywhere_give_the_plain_output(count):
    (plain, fast), frames = encoders(), stacks("noise", 42)[:count]
    frames[::2, 1] = 0
    for encoder in (plain, fast):
        encoder[0].calibrated.fill_(2)
    torch.testing.assert_close(fast(frames), plain(frames))
