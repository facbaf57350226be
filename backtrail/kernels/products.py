"""Matrix products over chosen rows, read and written in place, with no gathered copy."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, models, register_model

from backtrail.kernels.jit import jit
from backtrail.kernels.taps import WIDTH

PAIRS_AT_ONCE = 64  # few enough for their rows to stay in the first-level cache

# A product sums four vectors at once. AVX-512 needs eight registers under way to be busy, and others would run out.
HAS_WIDE_REGISTERS = bool(binding.get_host_cpu_features().get("avx512f"))
Span = tuple[int, ...]  # as many zeros as a vector has WIDTHs, since numba knows a tuple's length when it compiles


class Vector(types.Type):
    """Floats that LLVM spreads over the CPU's vector registers, where numba by itself would not keep sums."""

    def __init__(self, width: int) -> None:
        super().__init__(f"backtrail_vector_{width}")
        self.floats = ir.VectorType(ir.FloatType(), width)


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.floats))


def _address(context: Any, builder: Any, signature: Any, values: Any, kind: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), kind.as_pointer())


@intrinsic
def _load_vector(_: Any, array: Any, start: Any, span: Any) -> Any:
    vector = Vector(WIDTH * len(span))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, vector.floats), align=4, typ=vector.floats)

    return vector(array, types.intp, span), generate


@intrinsic
def _store_vector(_: Any, array: Any, start: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, vector.floats), align=4)

    return types.void(array, types.intp, vector), generate


@intrinsic
def _add_multiple(_: Any, array: Any, index: Any, vector: Any, total: Any) -> Any:
    """total + array.flat[index] * vector"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number = builder.load(_address(context, builder, signature, values, ir.FloatType()))
        one = builder.insert_element(vector.floats(None), number, ir.IntType(32)(0))
        spread = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), vector.floats.count)(None))
        return builder.fadd(builder.fmul(spread, values[2], flags=["contract"]), values[3], flags=["contract"])

    return vector(array, types.intp, vector, vector), generate


load: Any = _load_vector
store: Any = _store_vector
add_multiple: Any = _add_multiple


@jit
def _multiply(
    out: np.ndarray,
    out_i: np.ndarray,
    a: np.ndarray,
    a_i: np.ndarray,
    a_k: np.ndarray,
    b: np.ndarray,
    b_k: np.ndarray,
    span: Span,
) -> None:
    """out.flat[out_i[i] + j] += the sum over k of a.flat[a_i[i] + a_k[k]] * b.flat[b_k[k] + j], for each column j.

    It takes four values of i at a time. Where fewer are left it repeats the last, which writes the same sum again.
    """
    last = len(out_i) - 1
    for i0 in range(0, len(out_i), 4):
        i1, i2, i3 = min(i0 + 1, last), min(i0 + 2, last), min(i0 + 3, last)
        a0, a1, a2, a3 = a_i[i0], a_i[i1], a_i[i2], a_i[i3]
        for j in range(0, out.shape[1], WIDTH * len(span)):
            o0, o1, o2, o3 = out_i[i0] + j, out_i[i1] + j, out_i[i2] + j, out_i[i3] + j
            sum0, sum1, sum2, sum3 = load(out, o0, span), load(out, o1, span), load(out, o2, span), load(out, o3, span)
            for k in range(len(a_k)):
                at, row = a_k[k], load(b, b_k[k] + j, span)
                sum0 = add_multiple(a, a0 + at, row, sum0)
                sum1 = add_multiple(a, a1 + at, row, sum1)
                sum2 = add_multiple(a, a2 + at, row, sum2)
                sum3 = add_multiple(a, a3 + at, row, sum3)
            store(out, o0, sum0)
            store(out, o1, sum1)
            store(out, o2, sum2)
            store(out, o3, sum3)


def through_taps(out: np.ndarray, *arguments: Any) -> None:
    """`_through_taps`, with the widest vectors that suit `out` and this CPU."""
    arguments += ((0, 0) if HAS_WIDE_REGISTERS and out.shape[1] % (2 * WIDTH) == 0 else (0,),)
    _through_taps(out, *arguments)


@jit
def _through_taps(
    out: np.ndarray,
    out_starts: np.ndarray,
    inputs: np.ndarray,
    in_starts: np.ndarray,
    bounds: np.ndarray,
    matrix: np.ndarray,
    matrix_starts: np.ndarray,
    columns: np.ndarray,
    tap_bounds: np.ndarray,
    to_matrix: bool,
    span: Span,
) -> None:
    """For each tap's pairs of rows, add the input row times that tap's rows of `matrix` to the output row.

    With `to_matrix`, `out` holds the gradient of that output, and the gradient of `matrix` is added to `matrix`.
    """
    for group in range(len(bounds) - 1):
        for tap in range(len(tap_bounds) - 1):
            own, end = slice(tap_bounds[tap], tap_bounds[tap + 1]), bounds[group + 1, tap]
            for first in range(bounds[group, tap], end, PAIRS_AT_ONCE):
                pairs = slice(first, min(first + PAIRS_AT_ONCE, end))
                ins, outs = in_starts[pairs], out_starts[pairs]
                if to_matrix:
                    _multiply(matrix, matrix_starts[own], inputs, columns[own], ins, out, outs, span)
                else:
                    _multiply(out, outs, inputs, ins, columns[own], matrix, matrix_starts[own], span)


@jit
def transpose(filters: np.ndarray, order: np.ndarray, matrix: np.ndarray, back: bool) -> None:
    """Set `matrix` to `filters[:, order].T`, or with `back` the other way round."""
    for first in range(0, len(filters), WIDTH):
        some = filters[first:]
        for row in range(len(order)):
            column, line = order[row], matrix[row, first:]
            for j in range(WIDTH):
                if back:
                    some[j, column] = line[j]
                else:
                    line[j] = some[j, column]
