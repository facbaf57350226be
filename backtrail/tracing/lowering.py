"""From PyTorch's operations to a `Program`. Each rule takes the program, the recorded result, and the arguments.

An operation that has no rule here still runs, as a call of PyTorch.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backtrail.kernels.machine import Op
from backtrail.tracing.program import Instruction, Operand, Program, Unsupported
from backtrail.tracing.recording import Call, arrays_in, block_of

_READ_ONLY_A_SHAPE = ("_like", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided")
_FILLS = dict(zeros=0, zeros_like=0, new_zeros=0, zero=0, ones=1, ones_like=1, new_ones=1)


def lowered(calls: list[Call], outputs: list[Tensor]) -> Callable[[], None]:
    """Computes the `outputs` again, in place, from whatever the calls' inputs hold at the time."""
    program, calls = Program(), _varying(_needed(calls, outputs), outputs)
    made = {block for call in calls for block in call.writes}
    program.keep(*outputs, *(x for call in calls for x in arrays_in(call[1:3]) if block_of(x) not in made))
    for call in calls:
        count = len(program.steps)
        try:
            _lower(program, call)
        except Unsupported:
            program.keep(*arrays_in(call[1:4]))
            program.steps[count:] = [functools.partial(_by_pytorch, call, arrays_in(call.result))]
    return program.finished()


def _needed(calls: list[Call], outputs: list[Tensor]) -> list[Call]:
    needed, wanted = [], set(map(block_of, outputs))
    for call in reversed(calls):
        if call.writes & wanted:
            needed.append(call._replace(reads=set()) if _name(call).endswith(_READ_ONLY_A_SHAPE) else call)
            wanted |= needed[-1].reads
    return needed[::-1]


def _varying(calls: list[Call], outputs: list[Tensor]) -> list[Call]:
    """The others' results stay as they were recorded. An output is always written, because its user may change it."""
    writes = Counter([*(block for call in calls for block in call.writes), *map(block_of, outputs)])
    constant: set[int] = set()
    for call in calls:
        if call.reads <= constant and all(writes[block] == 1 for block in call.writes):
            constant |= call.writes
    return [call for call in calls if not call.writes <= constant]


def _name(call: Call) -> str:
    return call.op.overloadpacket.__name__.removesuffix("_")


def _by_pytorch(call: Call, results: list[Tensor]) -> None:
    for kept, new in zip(results, arrays_in(call.op(*call.arguments, **call.keywords))):
        if kept is not new:
            kept.copy_(new)


def _lower(p: Program, call: Call) -> None:
    name, out, arguments, keywords = _name(call), call.result, call.arguments, call.keywords
    if "empty" in name:
        return
    if not all(x.numel() and x.is_cpu for x in arrays_in(out)):
        raise Unsupported
    if name in _FILLS:
        p.copy(out, _FILLS[name])
        return
    if name in ("clone", "_to_copy"):
        keywords = {}
    if (rule := RULES.get(name)) is None or not _takes(rule, len(arguments), *keywords):
        raise Unsupported
    if torch.Tag.pointwise in call.op.tags and isinstance(out, Tensor) and not out.is_contiguous():
        order = sorted(range(out.ndim), key=lambda axis: -call.result.stride(axis))  # as with channels-last images
        arguments = [x.expand(out.shape).permute(order) if isinstance(x, Tensor) else x for x in arguments]
        out = out.permute(order)
    count = len(p.steps)
    found = rule(p, out, *arguments, **keywords)
    if found is not out and found is not None and isinstance(out, Tensor):
        _move(p, out, found, is_new=len(p.steps) > count)


@functools.cache
def _takes(rule: Callable[..., Any], count: int, *names: str) -> bool:
    try:
        inspect.signature(rule).bind(*[None] * (2 + count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _move(p: Program, out: Tensor, found: Operand, is_new: bool) -> None:
    """Where it can, the instruction that computes `found` writes to `out` instead."""
    last: Any = p.steps[-1] if is_new else None
    if isinstance(found, Tensor) and found.numel() == out.numel():
        is_last = isinstance(last, Instruction) and last.operands[0] is found
        if is_last and found.dtype == out.dtype and out.is_contiguous():
            last.operands[0] = out
            return
        found = found.view(out.shape)
    p.copy(out, found)


def _of(op: Any, swap: bool = False) -> Callable[..., Tensor]:
    return lambda p, out, a, b: p.map(op, b, a) if swap else p.map(op, a, b)


def _of_one(op: Any) -> Callable[..., Tensor]:
    return lambda p, out, x: p.map(op, x)


def _times(p: Program, x: Operand, factor: float) -> Operand:
    return x if factor == 1 else p.map(Op.MUL, x, factor) if isinstance(x, Tensor) else x * factor


def _logic(op: Any) -> Callable[..., Tensor]:
    def rule(p: Program, out: Tensor, *flags: Operand) -> Tensor:
        if any(x.dtype != torch.bool for x in arrays_in(flags)) or out.dtype != torch.bool:
            raise Unsupported
        return p.map(op, *flags) if len(flags) == 2 else p.map(op, *flags, 0)

    return rule


def _clamp(p: Program, out: Tensor, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else p.map(Op.MAX, x, min)
    return x if max is None else p.map(Op.MIN, x, max)


def _threshold_backward(p: Program, out: Tensor, grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return p.map(Op.GATE, grad, p.map(Op.SUB, x, threshold) if threshold else x)


def _pow(p: Program, out: Tensor, x: Operand, exponent: Operand) -> Operand:
    if not isinstance(x, Tensor) or isinstance(exponent, Tensor) or exponent not in (1, 2):
        raise Unsupported
    return p.map(Op.MUL, x, x) if exponent == 2 else x


def _sigmoid(p: Program, out: Tensor, x: Tensor) -> Tensor:
    return p.map(Op.DIV, 1, p.map(Op.ADD, 1, p.map(Op.EXP, p.map(Op.MUL, x, -1))))


def _softplus(p: Program, out: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    if beta != 1:
        raise Unsupported
    return p.map(Op.WHERE, p.map(Op.LT, threshold, x), x, p.map(Op.LOG1P, p.map(Op.EXP, x)))


def _softplus_backward(p: Program, out: Tensor, grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    if (beta, threshold) != (1, 20):
        raise Unsupported
    return p.map(Op.MUL, grad, _sigmoid(p, out, x))


def _mean(p: Program, out: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False) -> Operand:
    total = p.reduce(Op.SUM, x, dim)
    return total if x.numel() == out.numel() else p.map(Op.DIV, total, x.numel() // out.numel())


def _extreme(sign: int) -> Callable[..., Any]:
    def rule(p: Program, out: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Operand | None:
        if isinstance(dim, Tensor):
            raise Unsupported
        signed: Any = _times(p, x, sign)
        if isinstance(out, Tensor):
            return _times(p, p.reduce(Op.AMAX, signed, dim), sign)
        _move(p, out[1], p.reduce(Op.ARGMAX, signed, dim), is_new=True)
        _move(p, out[0], _times(p, p.reduce(Op.AMAX, signed, dim), sign), is_new=False)
        return None

    return rule


def _softmax(is_log: bool) -> Callable[..., Tensor]:
    def rule(p: Program, out: Tensor, x: Tensor, axis: int, half_to_float: bool) -> Tensor:
        shifted = p.map(Op.SUB, x, p.reduce(Op.AMAX, x, axis))
        total = p.reduce(Op.SUM, powers := p.map(Op.EXP, shifted), axis)
        return p.map(Op.SUB, shifted, p.map(Op.LOG, total)) if is_log else p.map(Op.DIV, powers, total)

    return rule


def _softmax_backward(p: Program, out: Tensor, grad: Tensor, y: Tensor, axis: int, dtype: Any) -> Tensor:
    return p.map(Op.MUL, y, p.map(Op.SUB, grad, p.reduce(Op.SUM, p.map(Op.MUL, grad, y), axis)))


def _log_softmax_backward(p: Program, out: Tensor, grad: Tensor, y: Tensor, axis: int, dtype: Any) -> Tensor:
    return p.map(Op.SUB, grad, p.map(Op.MUL, p.map(Op.EXP, y), p.reduce(Op.SUM, grad, axis)))


def _logsumexp(p: Program, out: Tensor, x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    most = _clamp(p, out, p.reduce(Op.AMAX, x, dim), -1e38, 1e38)
    return p.map(Op.ADD, most, p.map(Op.LOG, p.reduce(Op.SUM, p.map(Op.EXP, p.map(Op.SUB, x, most)), dim)))


def _cat(p: Program, out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> None:
    parts = [x for x in parts if x.numel()]
    for place, x in zip(out.split([x.shape[dim] for x in parts], dim), parts):
        p.copy(place, x)


def _slice_backward(p: Program, out: Tensor, grad: Tensor, shape: Any, axis: int, *span: int) -> None:
    p.copy(torch.ops.aten.slice(out if grad.numel() == out.numel() else p.copy(out, 0), axis, *span), grad)


def _select_backward(p: Program, out: Tensor, grad: Tensor, shape: Any, axis: int, index: int) -> None:
    p.copy((out if grad.numel() == out.numel() else p.copy(out, 0)).select(axis, index), grad)


def _scatter(op: Any) -> Callable[..., Tensor]:
    def rule(p: Program, out: Tensor, x: Tensor, axis: int, index: Tensor, values: Operand) -> Tensor:
        if isinstance(values, Tensor) and values.shape != index.shape:
            raise Unsupported
        start = out if block_of(out) == block_of(x) else p.copy(out, x)
        return p.indexed(op, start, p.dense(values, index.shape), axis, index)

    return rule


def _batched(p: Program, out: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> None:
    for index in range(len(out)):
        p.matmul(out[index], a[index], b[index], None if bias is None else bias.expand(out.shape)[index])


def _layer_norm(p: Program, out: Any, x: Tensor, shape: Any, weight: Any, bias: Any, epsilon: float) -> None:
    if not out[0].is_contiguous():
        raise Unsupported
    both = p.dense(1 if weight is None else weight, shape), p.dense(0 if bias is None else bias, shape)
    p.add(Op.NORM, [*out, p.floats(x), *both, p.constant(epsilon)], out[1].numel(), both[0].numel())


def _layer_norm_backward(
    p: Program, out: Any, grad: Tensor, x: Tensor, shape: Any, mean: Tensor, scale: Tensor, weight: Any, *_: Any
) -> None:
    if not all(y.is_contiguous() for y in arrays_in(out)):
        raise Unsupported
    results = [torch.empty(size) if y is None else y for y, size in zip(out, (x.shape, shape, shape))]
    given = p.floats(grad), p.floats(x), mean, scale, p.dense(1 if weight is None else weight, shape)
    p.add(Op.NORM_BACKWARD, [*results, *given], mean.numel(), results[1].numel())


RULES: dict[str, Callable[..., Any]] = {
    "clone": lambda p, out, x: p.copy(out, x),
    "_to_copy": lambda p, out, x: p.copy(out, x),
    "copy": lambda p, out, _, x, non_blocking=False: p.copy(out, x),
    "fill": lambda p, out, _, x: p.copy(out, x),
    "add": lambda p, out, a, b, alpha=1: p.map(Op.ADD, a, _times(p, b, alpha)),
    "sub": lambda p, out, a, b, alpha=1: p.map(Op.SUB, a, _times(p, b, alpha)),
    "rsub": lambda p, out, a, b, alpha=1: p.map(Op.SUB, b, _times(p, a, alpha)),
    "addcmul": lambda p, out, x, a, b, value=1: p.map(Op.ADD, x, _times(p, p.map(Op.MUL, a, b), value)),
    "neg": lambda p, out, x: p.map(Op.MUL, x, -1),
    "reciprocal": lambda p, out, x: p.map(Op.DIV, 1, x),
    "mul": _of(Op.MUL),
    "div": _of(Op.DIV),
    "maximum": _of(Op.MAX),
    "minimum": _of(Op.MIN),
    "lt": _of(Op.LT),
    "le": _of(Op.LE),
    "gt": _of(Op.LT, swap=True),
    "ge": _of(Op.LE, swap=True),
    "eq": _of(Op.EQ),
    "ne": lambda p, out, a, b: p.map(Op.EQ, p.map(Op.EQ, a, b), 0),
    **dict.fromkeys(("logical_and", "bitwise_and"), _logic(Op.MUL)),
    **dict.fromkeys(("logical_or", "bitwise_or"), _logic(Op.MAX)),
    **dict.fromkeys(("logical_not", "bitwise_not"), _logic(Op.EQ)),
    "where": lambda p, out, mask, a, b: p.map(Op.WHERE, mask, a, b),
    "masked_fill": lambda p, out, x, mask, value: p.map(Op.WHERE, mask, value, x),
    **dict.fromkeys(("sgn", "sign"), lambda p, out, x: p.map(Op.SUB, p.map(Op.LT, 0, x), p.map(Op.LT, x, 0))),
    **{name: _of_one(Op[name.upper()]) for name in ("relu", "abs", "sqrt", "exp", "tanh", "log", "log1p", "asinh")},
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "clamp_max": _of(Op.MIN),
    "pow": _pow,
    "threshold_backward": _threshold_backward,
    "tanh_backward": lambda p, out, grad, y: p.map(Op.MUL, grad, p.map(Op.TANH_SLOPE, y)),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda p, out, grad, y: p.map(Op.MUL, grad, p.map(Op.MUL, y, p.map(Op.SUB, 1, y))),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "sum": lambda p, out, x, dim=None, keepdim=False: p.reduce(Op.SUM, x, dim),
    "mean": _mean,
    **dict.fromkeys(("amax", "max"), _extreme(1)),
    **dict.fromkeys(("amin", "min"), _extreme(-1)),
    "argmax": lambda p, out, x, dim=None, keepdim=False: p.reduce(Op.ARGMAX, x, dim),
    "_softmax": _softmax(is_log=False),
    "_log_softmax": _softmax(is_log=True),
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "logsumexp": _logsumexp,
    "cat": _cat,
    "stack": lambda p, out, parts, dim=0: _cat(p, out, [x.unsqueeze(dim) for x in parts], dim),
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    "gather": lambda p, out, x, axis, index: p.indexed(Op.GATHER, out, x, axis, index),
    "scatter": _scatter(Op.SCATTER),
    "scatter_add": _scatter(Op.SCATTER_ADD),
    "mm": lambda p, out, a, b: p.matmul(out, a, b),
    "addmm": lambda p, out, bias, a, b: p.matmul(out, a, b, bias),
    "bmm": lambda p, out, a, b: _batched(p, out, None, a, b),
    "baddbmm": _batched,
    "scan": lambda p, out, *given: p.add(Op.SCAN, [out, *given], *out.shape),
    "scan_backward": lambda p, out, *given: p.add(Op.SCAN_BACKWARD, [*out, *given], *out[0].shape),
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
}
