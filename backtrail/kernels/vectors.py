"""Runs of floats that stay in the CPU's vector registers, for numba's loops.

Indices are into a flat array, or count from a pointer. Nothing here checks a bound.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from backtrail.kernels.taps import WIDTH, WORD

Span = tuple[int, ...]  # as many zeros as a vector has WIDTHs, since numba knows a tuple's length when it compiles


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"backtrail_vector_{width}")
        self.floats = ir.VectorType(ir.FloatType(), width)


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.floats))


def _inlined(definition: Callable[..., Any]) -> Any:
    return intrinsic(definition)


def _address(context: Any, builder: Any, signature: Any, values: Any, kind: Any) -> Any:
    data = values[0]
    if isinstance(signature.args[0], types.Array):
        data = context.make_array(signature.args[0])(context, builder, data).data
    return builder.bitcast(builder.gep(data, [values[1]]), kind.as_pointer())


def _loader(kind: Any) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, kind), align=4, typ=kind)

    return generate


@_inlined
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """To the numbers of this `dtype` that lie at an `address`."""
    kind = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(types.int64, dtype), generate


@_inlined
def power_of_two(_: Any, exponent: Any) -> Any:
    """As a float32, for an `exponent` from −127, which gives 0, to 128, which gives infinity."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        whole = ir.IntType(32)
        biased = builder.add(builder.fptosi(values[0], whole), whole(127))
        return builder.bitcast(builder.shl(biased, whole(23)), ir.FloatType())

    return types.float32(types.float32), generate


@_inlined
def number(_: Any, array: Any, index: Any) -> Any:
    return types.float32(array, types.intp), _loader(ir.FloatType())


@_inlined
def load(_: Any, array: Any, start: Any, span: Any) -> Any:
    vector = Vector(WIDTH * len(span))
    return vector(array, types.intp, span), _loader(vector.floats)


@_inlined
def store(_: Any, array: Any, start: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, vector.floats), align=4)

    return types.void(array, types.intp, vector), generate


@_inlined
def add_multiple(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """total + factor * vector"""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        one = builder.insert_element(vector.floats(None), values[1], ir.IntType(32)(0))
        spread = builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), vector.floats.count)(None))
        return builder.fadd(builder.fmul(spread, values[2], flags=["contract"]), values[0], flags=["contract"])

    return vector(vector, types.float32, vector), generate


@_inlined
def gated(_: Any, vector: Any, gate: Any) -> Any:
    """`vector`, with 0 wherever `gate` is 0 or less."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zeros = vector.floats(None)
        return builder.select(builder.fcmp_unordered(">", values[1], zeros), values[0], zeros)

    return vector(vector, vector), generate


@_inlined
def nonzero_bits(_: Any, array: Any, start: Any) -> Any:
    """Bit i is set if array.flat[start + i] is not 0, for a WORD of them."""
    floats = ir.VectorType(ir.FloatType(), WORD)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        differs = builder.fcmp_unordered("!=", _loader(floats)(context, builder, signature, values), floats(None))
        return builder.bitcast(differs, ir.IntType(WORD))

    return types.int64(array, types.intp), generate


@_inlined
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set."""
    return types.int64(types.int64), lambda context, builder, signature, values: builder.cttz(
        values[0], ir.IntType(1)(1)
    )
