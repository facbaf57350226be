"""A loop that runs a table of tensor operations, so that none of them costs a call from Python.

Each row is an `Op`, then ADDRESSES addresses, and then sizes. Arrays are contiguous float32, unless an op says
otherwise. Only a gather's indices are checked against a bound.
"""

import enum
import math
from typing import Any

import numpy as np

from backtrail.kernels import scan
from backtrail.kernels.jit import summing, vectorised
from backtrail.kernels.matmul import matmul
from backtrail.kernels.taps import WIDTH
from backtrail.kernels.vectors import gated, load, pointer, power_of_two, store

ADDRESSES, SIZES = 8, 14
DTYPES = ("float32", "float64", "int64", "bool", "uint8", "int32", "int8")  # that COPY converts between
F = np.float32

Op = enum.IntEnum(  # type: ignore[misc]
    "Op",
    "ADD SUB MUL DIV MAX MIN LT LE EQ WHERE GATE RELU ABS SQRT EXP TANH TANH_SLOPE LOG LOG1P ASINH "
    "COPY MATMUL SUM AMAX ARGMAX GATHER SCATTER SCATTER_ADD NORM NORM_BACKWARD SCAN SCAN_BACKWARD",
)


@vectorised
def run(table: np.ndarray, first: int, end: int) -> bool:
    """False if it stopped at an index that is out of range."""
    for row in range(first, end):
        op, at = table[row, 0], pointer(table.ctypes.data + 8 * (row * table.shape[1] + 1), np.int64)
        sizes = pointer(table.ctypes.data + 8 * (row * table.shape[1] + 1 + ADDRESSES), np.int64)
        out, a, b, c = pointer(at[0], F), pointer(at[1], F), pointer(at[2], F), pointer(at[3], F)
        if op <= Op.GATE and sizes[1]:
            wide = np.float64
            _arithmetic(op, pointer(at[0], wide), pointer(at[1], wide), pointer(at[2], wide), at[3], sizes[0], wide)
        elif op <= Op.GATE:
            _arithmetic(op, out, a, b, at[3], sizes[0], F)
        elif op <= Op.ASINH:
            _function(op, out, a, sizes[0])
        elif op == Op.COPY:
            _copy(at[0], at[1], sizes)
        elif op == Op.MATMUL:
            matmul(out, a, b, c, pointer(at[4], F), sizes)
        elif op <= Op.ARGMAX:
            _reduce(op, at[0], a, sizes[0], sizes[1], sizes[2])
        elif op <= Op.SCATTER_ADD:
            if not _indexed(op, out, a, pointer(at[2], np.int64), sizes[0], sizes[1], sizes[2], sizes[3]):
                return False
        elif op == Op.NORM:
            _layer_norm(at, sizes[0], sizes[1])
        elif op == Op.NORM_BACKWARD:
            _layer_norm_backward(at, sizes[0], sizes[1])
        elif op == Op.SCAN:
            scan.forward(at, sizes)
        else:
            scan.backward(at, sizes)
    return True


@vectorised
def _arithmetic(op: int, out: Any, a: Any, b: Any, third: int, count: int, dtype: Any) -> None:
    """In float32 or float64. A comparison gives 0 or 1, and GATE gives `a` wherever `b` is above 0."""
    zero, one = dtype(0), dtype(1)
    if op == Op.ADD:
        for i in range(count):
            out[i] = a[i] + b[i]
    elif op == Op.SUB:
        for i in range(count):
            out[i] = a[i] - b[i]
    elif op == Op.MUL:
        for i in range(count):
            out[i] = a[i] * b[i]
    elif op == Op.DIV:
        for i in range(count):
            out[i] = a[i] / b[i]
    elif op == Op.MAX:
        for i in range(count):
            x, y = a[i], b[i]
            out[i] = x if (x > y) | (x != x) else y
    elif op == Op.MIN:
        for i in range(count):
            x, y = a[i], b[i]
            out[i] = x if (x < y) | (x != x) else y
    elif op == Op.LT:
        for i in range(count):
            out[i] = one if a[i] < b[i] else zero
    elif op == Op.LE:
        for i in range(count):
            out[i] = one if a[i] <= b[i] else zero
    elif op == Op.EQ:
        for i in range(count):
            out[i] = one if a[i] == b[i] else zero
    elif op == Op.WHERE:
        c = pointer(third, dtype)
        for i in range(count):
            x, y = b[i], c[i]
            out[i] = x if a[i] != zero else y
    else:
        for i in range(count):
            x = a[i]
            out[i] = zero if b[i] <= zero else x


@vectorised
def _function(op: int, out: Any, a: Any, count: int) -> None:
    if op == Op.RELU:  # on explicit vectors, because it mostly works in place
        for i in range(0, count - WIDTH + 1, WIDTH):
            some = load(a, i, (0,))
            store(out, i, gated(some, some))
        for i in range(count - count % WIDTH, count):
            out[i] = F(0) if a[i] < F(0) else a[i]
    elif op == Op.ABS:
        for i in range(count):
            out[i] = abs(a[i])
    elif op == Op.SQRT:
        for i in range(count):
            out[i] = np.sqrt(a[i])
    elif op == Op.EXP:
        for i in range(count):
            power, rest = _exp(a[i])
            out[i] = power * (F(1) + rest)
    elif op == Op.TANH:
        for i in range(count):
            x = a[i]
            power, rest = _exp(F(20) if x > F(10) else F(2) * x)
            above_one = rest if power == F(1) else power * rest + (power - F(1))
            out[i] = above_one / (above_one + F(2))
    elif op == Op.TANH_SLOPE:
        for i in range(count):
            out[i] = F(1) - a[i] * a[i]
    else:
        for i in range(count):
            x = a[i]
            out[i] = (
                math.log(x) if op == Op.LOG else x if x == 0 else math.log1p(x) if op == Op.LOG1P else math.asinh(x)
            )


@vectorised
def _exp(x: np.float32) -> tuple[np.float32, np.float32]:
    """`power` and `rest`, with exp(x) = power · (1 + rest). The C library's function would not run on vectors."""
    x = F(-88) if x < F(-88) else F(88.5) if x > F(88.5) else x
    exponent = np.floor(x * F(1 / math.log(2)) + F(0.5)) if x == x else F(0)
    r = x - exponent * F(math.log(2))
    series = F(1 / 6) + r * (F(1 / 24) + r * (F(1 / 120) + r * (F(1 / 720) + r * F(1 / 5040))))
    return power_of_two(exponent), r + r * r * (F(0.5) + r * series)


@vectorised
def _copy(to: int, source: int, sizes: Any) -> None:
    """`sizes` has both dtypes, and then a length and both strides for each of four axes."""
    out, x, count, out_step, step = pointer(to, F), pointer(source, F), sizes[11], sizes[12], sizes[13]
    for i in range(sizes[2]):
        for j in range(sizes[5]):
            for k in range(sizes[8]):
                out_at, at = i * sizes[3] + j * sizes[6] + k * sizes[9], i * sizes[4] + j * sizes[7] + k * sizes[10]
                if sizes[0] or sizes[1]:
                    for n in range(count):
                        _write(to, sizes[0], out_at + n * out_step, _read(source, sizes[1], at + n * step))
                elif out_step == 1 and step == 0:
                    same = x[at]
                    for n in range(count):
                        out[out_at + n] = same
                else:
                    for n in range(count):
                        out[out_at + n * out_step] = x[at + n * step]


@vectorised
def _read(address: int, dtype: int, i: int) -> float:
    if dtype <= 1:
        return pointer(address, np.float64)[i] if dtype else np.float64(pointer(address, F)[i])  # type: ignore[return-value]
    if dtype == 2:
        return np.float64(pointer(address, np.int64)[i])
    if dtype <= 4:
        return np.float64(pointer(address, np.uint8)[i])
    return np.float64(pointer(address, np.int32)[i] if dtype == 5 else pointer(address, np.int8)[i])


@vectorised
def _write(address: int, dtype: int, i: int, value: float) -> None:
    """To the first four of DTYPES."""
    if dtype == 0:
        pointer(address, F)[i] = value
    elif dtype == 1:
        pointer(address, np.float64)[i] = value
    elif dtype == 2:
        pointer(address, np.int64)[i] = np.int64(value)
    else:
        pointer(address, np.uint8)[i] = value != 0


@vectorised
def _reduce(op: int, address: int, x: Any, outer: int, count: int, inner: int) -> None:
    """Along the middle axis of x [outer, count, inner]. ARGMAX gives int64."""
    out = pointer(address, F)
    for i in range(outer):
        first = i * count * inner
        if op == Op.SUM and inner >= 8:
            for j in range(inner):
                out[i * inner + j] = F(0)
            for n in range(count):
                for j in range(inner):
                    out[i * inner + j] += x[first + n * inner + j]
            continue
        for j in range(inner):
            if op == Op.SUM:
                out[i * inner + j] = _sum(x, first + j, count, inner)
                continue
            best, place = x[first + j], 0
            for n in range(1, count):
                value = x[first + n * inner + j]
                is_better = (value > best) | ((value != value) & (best == best))
                best, place = value if is_better else best, place + is_better * (n - place)
            if op == Op.AMAX:
                out[i * inner + j] = best
            else:
                pointer(address, np.int64)[i * inner + j] = place


@vectorised
def _indexed(op: int, out: Any, x: Any, index: Any, outer: int, count: int, inner: int, bound: int) -> bool:
    """`index` [outer, count, inner] points along the middle axis of an array [outer, bound, inner]."""
    for i in range(outer):
        for n in range(count):
            for j in range(inner):
                here = (i * count + n) * inner + j
                if not 0 <= index[here] < bound:
                    return False
                there = (i * bound + index[here]) * inner + j
                if op == Op.GATHER:
                    out[here] = x[there]
                else:
                    out[there] = x[here] + out[there] if op == Op.SCATTER_ADD else x[here]
    return True


@vectorised
def _layer_norm(at: Any, rows: int, width: int) -> None:
    out, means, scales, x = pointer(at[0], F), pointer(at[1], F), pointer(at[2], F), pointer(at[3], F)
    weight, bias, epsilon = pointer(at[4], F), pointer(at[5], F), pointer(at[6], F)[0]
    for row in range(rows):
        first = row * width
        means[row] = mean = _sum(x, first, width, 1) / F(width)
        scales[row] = scale = F(1) / np.sqrt(_squares_about(mean, x, first, width) / F(width) + epsilon)
        for j in range(width):
            out[first + j] = (x[first + j] - mean) * scale * weight[j] + bias[j]


@vectorised
def _layer_norm_backward(at: Any, rows: int, width: int) -> None:
    to_x, to_weight, to_bias, grad = pointer(at[0], F), pointer(at[1], F), pointer(at[2], F), pointer(at[3], F)
    x, means, scales, weight = pointer(at[4], F), pointer(at[5], F), pointer(at[6], F), pointer(at[7], F)
    for j in range(width):
        to_weight[j] = to_bias[j] = F(0)
    for row in range(rows):
        first, mean, scale = row * width, means[row], scales[row]
        total, along = _weighted_sums(grad, weight, x, mean, first, width)
        for j in range(width):
            to_weight[j] += grad[first + j] * (x[first + j] - mean) * scale
            to_bias[j] += grad[first + j]
        total, along = total / F(width), along * scale * scale / F(width)
        for j in range(width):
            to_x[first + j] = (grad[first + j] * weight[j] - total - (x[first + j] - mean) * along) * scale


@summing
def _sum(x: Any, first: int, count: int, step: int) -> np.float32:
    total = F(0)
    for i in range(count):
        total += x[first + i * step]
    return total


@summing
def _squares_about(mean: np.float32, x: Any, first: int, count: int) -> np.float32:
    total = F(0)
    for i in range(count):
        total += (x[first + i] - mean) * (x[first + i] - mean)
    return total


@summing
def _weighted_sums(grad: Any, weight: Any, x: Any, mean: np.float32, first: int, count: int) -> tuple[Any, Any]:
    total, along = F(0), F(0)
    for i in range(count):
        total += grad[first + i] * weight[i]
        along += grad[first + i] * weight[i] * (x[first + i] - mean)
    return total, along
