"""Instructions for kernels/machine.py, and the memory that they run in.

Tensors serve here as descriptions of memory: a method notes what is to be computed, and returns where that will be.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backtrail.kernels import machine
from backtrail.kernels.machine import Op
from backtrail.kernels.matmul import PANEL, ROWS, SCRATCH
from backtrail.tracing.recording import block_of

_DTYPES = [getattr(torch, name) for name in machine.DTYPES]
_WIDE = (torch.float64, torch.int64, torch.int32)  # float32 cannot hold all of their numbers
_ALIGNMENT = 64
Operand = Tensor | float


class Unsupported(Exception):
    """The operation is left to PyTorch."""


class Instruction(NamedTuple):
    op: Any
    operands: list[Tensor]  # the first is written
    sizes: Sequence[int]


class Program:
    """Its steps are instructions, and calls of PyTorch for all else. Memory that is `kept` stays where it is."""

    def __init__(self) -> None:
        self.steps: list[Instruction | Callable[[], object]] = []
        self.kept: dict[int, Tensor] = {}
        self._constants: dict[Any, Tensor] = {}

    def keep(self, *tensors: Tensor) -> None:
        self.kept.update({block_of(x): x for x in tensors})

    def add(self, op: Any, operands: Sequence[Tensor], *sizes: int) -> Tensor:
        self.steps.append(Instruction(op, [*operands], sizes))
        return operands[0]

    def constant(self, value: float, shape: Sequence[int] = (), dtype: torch.dtype = torch.float32) -> Tensor:
        if (key := (value, math.prod(shape), dtype)) not in self._constants:
            self._constants[key] = torch.full(key[1:2], value, dtype=dtype)
            self.keep(self._constants[key])
        return self._constants[key].view(shape)

    def copy(self, out: Tensor, x: Operand) -> Tensor:
        """With broadcasting, for any strides and the usual dtypes."""
        x = (x if isinstance(x, Tensor) else self.constant(x, (), out.dtype)).expand(out.shape)
        axes: list[list[int]] = []  # a length and both strides
        for length, to, step in sorted(zip(out.shape, out.stride(), x.stride()), key=lambda axis: -axis[1]):
            if axes and axes[-1][1:] == [to * length, step * length]:
                axes[-1] = [axes[-1][0] * length, to, step]
            elif length != 1:
                axes.append([length, to, step])
        if axes and axes[-1][0] < 8:  # the inner loop should be long
            axes.sort(key=lambda axis: axis[0])
        if len(axes) > 4 or out.dtype not in _DTYPES[:4] or x.dtype not in _DTYPES:
            raise Unsupported
        sizes = [size for axis in [[1, 0, 0]] * (4 - len(axes)) + axes for size in axis]
        return self.add(Op.COPY, [out, x], _DTYPES.index(out.dtype), _DTYPES.index(x.dtype), *sizes)

    def dense(self, x: Operand, shape: Sequence[int] | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        """`x`, contiguous in this shape and dtype."""
        if not isinstance(x, Tensor):
            return self.constant(x, shape or (), dtype)
        x = x if shape is None else x.expand(shape)
        return x if x.dtype == dtype and x.is_contiguous() else self.copy(torch.empty(x.shape, dtype=dtype), x)

    def floats(self, x: Tensor) -> Tensor:
        if x.dtype not in (torch.float32, torch.bool):
            raise Unsupported
        return self.dense(x)

    def map(self, op: Any, *operands: Operand) -> Tensor:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        shape, dtypes = np.broadcast_shapes(*(x.shape for x in tensors)), {x.dtype for x in tensors}
        is_wide = torch.float64 in dtypes or (torch.float32 not in dtypes and not dtypes.isdisjoint(_WIDE))
        if is_wide and op > Op.GATE:
            raise Unsupported
        dtype = torch.float64 if is_wide else torch.float32
        given = [self.dense(x, shape, dtype) for x in operands]
        return self.add(op, [torch.empty(shape, dtype=dtype), *given], math.prod(shape), is_wide)

    def reduce(self, op: Any, x: Tensor, axes: int | Sequence[int] | None) -> Tensor:
        """The `axes` stay, with a length of 1. None or [] is all of them."""
        axes = [axes] if isinstance(axes, int) else axes or range(x.ndim)
        axes = sorted({axis % x.ndim for axis in axes}) if x.ndim else []
        shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
        count = math.prod(x.shape[axis] for axis in axes)
        if count == 1 and op != Op.ARGMAX:
            return x
        first = axes[0] if axes else 0
        x = self.floats(x.movedim(axes, [*range(first, first + len(axes))]))
        out = torch.empty(shape, dtype=torch.int64 if op == Op.ARGMAX else torch.float32)
        outer = math.prod(shape[:first])
        return self.add(op, [out, x], outer, count, out.numel() // outer)

    def indexed(self, op: Any, out: Tensor, x: Tensor, axis: int, index: Tensor) -> Tensor:
        """A gather from `x`, or a scatter of it."""
        axis, whole = axis % max(index.ndim, 1), (x if op == Op.GATHER else out).shape
        outer, inner = index.shape[:axis], index.shape[axis + 1 :]
        fits = index.ndim and (outer, inner) == (whole[:axis], whole[axis + 1 :])
        if not fits or out.dtype != torch.float32 or not out.is_contiguous():
            raise Unsupported
        operands = [out, self.floats(x), self.dense(index, None, torch.int64)]
        return self.add(op, operands, math.prod(outer), index.shape[axis], math.prod(inner), whole[axis])

    def matmul(self, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        if out.dtype != torch.float32:
            raise Unsupported
        bias = (self.constant(0.0) if bias is None else bias).expand(out.shape)
        operands = min([out, a, b, bias], [out.T, b.T, a.T, bias.T], key=_cycles)
        sizes = *operands[0].shape, a.shape[1], *(stride for x in operands for stride in x.stride())
        self.add(Op.MATMUL, [*operands, torch.empty(SCRATCH)], *sizes)
        return out

    def finished(self) -> Callable[[], None]:
        instructions = [step for step in self.steps if isinstance(step, Instruction)]
        table = np.zeros((len(instructions), 1 + machine.ADDRESSES + machine.SIZES), np.int64)
        homes = self._homes(instructions)
        for row, (op, operands, sizes) in zip(table, instructions):
            addresses = [homes[block_of(x)] + int(x.storage_offset()) * x.element_size() for x in operands]
            row[: 1 + len(addresses)] = op, *addresses
            row[1 + machine.ADDRESSES :][: len(sizes)] = sizes
        runs: list[tuple[int, int, Any]] = []  # instructions, and the call that follows them
        first = end = 0
        for step in [*self.steps, None]:
            if isinstance(step, Instruction):
                end += 1
            else:
                runs.append((first, end, step))
                first = end
        memory = [*self.kept.values()]

        def run(memory: object = memory) -> None:  # which must live as long as the table does
            for first, end, call in runs:
                if not machine.run(table, first, end):
                    raise IndexError(
                        "An index is out of range. With optimization.fast_paths=False, PyTorch says where."
                    )
                if call is not None:
                    call()

        return run

    def _homes(self, instructions: list[Instruction]) -> dict[int, int]:
        """A result goes where one of its size lay that is no longer needed, so that the work stays in the cache."""
        homes = {block: x.untyped_storage().data_ptr() for block, x in self.kept.items()}
        last_use = {block_of(x): index for index, step in enumerate(instructions) for x in step.operands}
        offsets: dict[int, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        end = 0
        for index, step in enumerate(instructions):
            sizes = {block_of(x): x.untyped_storage().nbytes() for x in step.operands if block_of(x) not in homes}
            for block, size in sizes.items():
                if block not in offsets and free[size]:
                    offsets[block] = free[size].pop()
                elif block not in offsets:
                    offsets[block], end = end, end + (size // _ALIGNMENT + 1) * _ALIGNMENT
            for block, size in sizes.items():
                if last_use[block] == index:
                    free[size].append(offsets[block])
        self.keep(arena := torch.zeros(end, dtype=torch.uint8))
        return homes | {block: arena.data_ptr() + offset for block, offset in offsets.items()}


def _cycles(operands: list[Tensor]) -> float:
    """Roughly what a product takes, with its padding and the numbers that have to be moved one by one."""
    out, a, b, bias = operands
    (m, n), k = out.shape, a.shape[1]
    padded = math.ceil(m / ROWS) * ROWS * math.ceil(n / PANEL) * k
    singly = (b.stride(1) != 1) * k * n + (out.stride(1) != 1 or n < PANEL) * m * n + bool(bias.stride(0)) * m * n
    return padded + 1.5 * singly
