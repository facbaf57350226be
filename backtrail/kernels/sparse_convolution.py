"""Convolutions that spend no arithmetic on the background.

A convolution is linear, so `conv(x) = conv(background) + conv(x - background)`. The first term is one image for the
whole batch, and the second is zero but for the few cells near something that moves. After a ReLU the output is again
a background and a few cells that differ from it, so the same holds for every layer of a stack. Backgrounds are
taken from the batch itself, one for each scenery in it, and nothing is kept from one call to the next.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from backtrail.kernels.hooks import as_indices, is_plain_data, is_watched
from backtrail.kernels.taps import WIDTH, Layer
from backtrail.kernels.threads import map_in_threads, thread_count

if TYPE_CHECKING:
    from backtrail.kernels.tables import Pass

SMALLEST_SIDE = 32  # of a frame. On a smaller one, most cells touch whatever moves.
# Of a batch, in pixels, for one thread. Each convolves a background of its own, and they take turns at the Python.
SMALLEST_PART = 8 * 84 * 84
# Past this share of the plain arithmetic, PyTorch's own convolutions are as fast on as many threads in fp32.
MOST_WORK = 0.9
BF16_SPEEDUP, THREAD_SCALING = 2.5, 0.75  # how much faster they are in bf16, and with more threads, as a power


class Leading(NamedTuple):
    """The unpadded convolutions that a list of modules begins with, each with or without a ReLU."""

    modules: int  # how many there are
    layers: tuple[Layer, ...]
    parameters: list[Tensor]  # each layer's weight and bias


def convolve(
    modules: Sequence[nn.Module],
    frames: Tensor,
    centre: Tensor | None = None,
    gain: float = 1.0,
    which: Tensor | None = None,
) -> tuple[Tensor, int] | None:
    """What the first few `modules` make of `(frames - centre[which]) * gain`, channels-last, and how many they are.

    `frames` [B, C, H, W] are bytes, int16 or floats. Without `which`, all have the first centre.
    Returns None where PyTorch must run the modules, or is as fast.
    """
    if not _is_readable(frames, centre):
        return None
    count, layers, parameters = _leading(modules, *frames.shape[1:])
    if not count or is_watched(modules[:count]):
        return None
    from backtrail.kernels.tables import Pass

    as_they_lie = centre is None and frames.is_contiguous(memory_format=torch.channels_last)
    pixels = (frames if as_they_lie else frames.contiguous()).numpy()
    threads = max(min(thread_count(), pixels[:, 0].size // SMALLEST_PART), 1)
    most = MOST_WORK * (threads / torch.get_num_threads()) ** THREAD_SCALING
    most /= BF16_SPEEDUP if torch.is_autocast_enabled("cpu") else 1
    parts = [slice(len(pixels) * part // threads, len(pixels) * (part + 1) // threads) for part in range(threads)]
    centres = as_indices(which, len(pixels))
    passes = map_in_threads(lambda part: Pass(pixels[part], centres[part], layers, most), parts)
    if not all([one.pays for one in passes]):
        return None
    if not torch.is_grad_enabled():
        return _forward(passes, centre, gain, parameters), count
    return _Convolutions.apply(passes, layers, frames, centre, gain, *parameters), count


def _is_readable(frames: Tensor, centre: Tensor | None) -> bool:
    """The loops check no bounds, so shapes are checked here and in `_leading`. PyTorch is left to name a misfit."""
    if not is_plain_data(frames) or frames.ndim != 4 or frames.dtype not in (torch.uint8, torch.int16, torch.float32):
        return False
    batch, *shape = frames.shape
    if batch < 2 or min(shape[1:]) < SMALLEST_SIDE:
        return False
    return centre is None or (is_plain_data(centre) and centre.dtype == torch.float32 and [*centre.shape[1:]] == shape)


def _leading(modules: Sequence[nn.Module], channels: int, height: int, width: int) -> Leading:
    layers: list[Layer] = []
    parameters: list[Any] = []
    count, side = 0, min(height, width)
    while count < len(modules) and type(module := modules[count]) is nn.Conv2d:
        weight, bias, kernel, stride = module.weight, module.bias, module.kernel_size[0], module.stride[0]
        plain = module.padding in ((0, 0), "valid") and module.dilation == (1, 1) and module.groups == 1
        if not (plain and module.stride == (stride, stride) and _is_trained_here(weight) and _is_trained_here(bias)):
            break
        shape = weight.shape
        if shape[1:] != (channels, kernel, kernel) or shape[0] % WIDTH or kernel > side:
            break
        rectified = count + 1 < len(modules) and type(modules[count + 1]) is nn.ReLU
        channels, side, count = shape[0], (side - kernel) // stride + 1, count + 1 + rectified
        layers.append(Layer(channels, kernel, stride, rectified))
        parameters += weight, bias
    return Leading(count, tuple(layers), parameters)


def _is_trained_here(parameter: Tensor | None) -> bool:
    """Whether it is an ordinary parameter on the CPU, and not frozen while others learn."""
    if type(parameter) is not nn.Parameter or parameter.dtype != torch.float32 or not parameter.is_cpu:
        return False
    return parameter.requires_grad or not torch.is_grad_enabled()


def _filters(parameters: Sequence[Tensor]) -> list[np.ndarray]:
    weights = [weight.numpy(force=True) for weight in parameters[::2]]
    return [np.ascontiguousarray(weight.transpose(0, 2, 3, 1)).reshape(len(weight), -1) for weight in weights]


def _forward(passes: list["Pass"], centre: Tensor | None, gain: float, parameters: Sequence[Tensor]) -> Tensor:
    flat = np.zeros_like(passes[0].frames[:1], np.float32) if centre is None else centre.flatten(1).contiguous().numpy()
    filters, biases = _filters(parameters), [bias.numpy(force=True) for bias in parameters[1::2]]
    parts = map_in_threads(lambda one: one.forward(filters, biases, flat, gain), passes)
    return torch.from_numpy((parts[0] if len(parts) == 1 else np.concatenate(parts)).transpose(0, 3, 1, 2))


def _backward(passes: list["Pass"], grad: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    filters, out_grad = _filters(parameters), np.ascontiguousarray(grad.numpy().transpose(0, 2, 3, 1))
    parts = [
        (one, out_grad[end - len(one.frames) : end])
        for one, end in zip(passes, accumulate(len(one.frames) for one in passes))
    ]
    totals, *others = map_in_threads(lambda part: part[0].backward(filters, part[1]), parts)
    for gradients in others:  # in a fixed order, so that the sum is the same every time
        for total, gradient in zip(totals, gradients):
            total += gradient
    for index in range(0, len(totals), 2):
        out_channels, channels, kernel, _ = parameters[index].shape
        totals[index] = totals[index].reshape(out_channels, kernel, kernel, channels).transpose(0, 3, 1, 2)
    return [torch.from_numpy(total) for total in totals]


class _Convolutions(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        passes: list["Pass"],
        layers: tuple[Layer, ...],
        frames: Tensor,
        centre: Tensor | None,
        gain: float,
        *parameters: Tensor,
    ) -> Tensor:
        ctx.passes, ctx.layers, ctx.gain = passes, layers, gain
        ctx.save_for_backward(frames, centre, *parameters)
        return _forward(passes, centre, gain, parameters)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        frames, centre, *parameters = ctx.saved_tensors
        if torch.is_grad_enabled() or not is_plain_data(grad):  # a derivative of this gradient may be wanted
            which = np.concatenate([one.which for one in ctx.passes])
            with torch.enable_grad():
                out = _plain(
                    ctx.layers, (frames.float() if centre is None else frames - centre[which]) * ctx.gain, parameters
                )
            return (None,) * 5 + torch.autograd.grad(out, parameters, grad, create_graph=torch.is_grad_enabled())
        return (None,) * 5 + tuple(_backward(ctx.passes, grad, parameters))


def _plain(layers: tuple[Layer, ...], x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    for layer, weight, bias in zip(layers, parameters[::2], parameters[1::2]):
        x = functional.conv2d(x, weight, bias, layer.stride)
        x = x.relu() if layer.rectified else x
    return x
