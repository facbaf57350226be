"""One eager call of a function, with a note of each of PyTorch's operations, those of backward passes included."""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from backtrail.kernels.hooks import RECORDER
from backtrail.tracing.reach import PLAIN, Reach

aten = torch.ops.aten
Upload = Callable[[Any], Tensor]
_LEAVE_TORCH = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__repr__, Tensor.__format__, Tensor.data_ptr}
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


def read(source: Any, function: Callable[[Any], Any], upload: Upload) -> Any:
    """`function(source)`, which gives arrays in tuples, lists and dicts, as tensors.

    This is how a trace gets its inputs: each replay calls the `function` again, with that call's source. Where it draws
    random numbers, or reads anything else that changes, the `source` must be None.
    """
    if (recorder := RECORDER.get()) is None:
        return mapped(upload, function(source))
    return recorder.read(source, function, upload)


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """The `tree` of tuples, lists and dicts, with the `function` of each array and tensor in it."""
    if isinstance(tree, np.ndarray | Tensor):
        return function(tree)
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([mapped(function, x) for x in tree])
    return {key: mapped(function, x) for key, x in tree.items()} if isinstance(tree, dict) else tree


def arrays_in(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def block_of(tensor: Tensor) -> int:
    """The memory that it is a view of."""
    return tensor.untyped_storage()._cdata


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """The garbage collector runs other objects' code, at any moment."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Call(NamedTuple):
    """`reads` and `writes` are blocks of memory."""

    op: Any
    arguments: Any
    keywords: Any
    result: Any
    reads: set[int]
    writes: set[int]


class Input(NamedTuple):
    function: Callable[[Any], Any]
    tensors: list[Tensor]
    is_pure: bool  # whether it reads only the source


class Recording(TorchDispatchMode):
    """Of `function(source)`, which gave `result`. `fault` says why a replay could differ from a call, or is None.

    `inputs` has each function that was given to `read`, with its tensors. `facts` are the attributes of the source
    that were looked at in any other way, and `reach` is all else that the function's Python could read.
    """

    def __init__(self, function: Callable[[Any], Any], source: Any) -> None:
        super().__init__()
        self.source, self.reach = source, Reach(function)
        self.calls: list[Call] = []
        self.inputs: list[Input] = []
        self.facts: dict[str, Any] = {}
        self.fault: str | None = None
        self._made: set[int] = set()
        self._leaves: set[Tensor] = set()
        self._is_paused = False
        self._twin = self._twin_of(source)
        token, profiler = RECORDER.set(self), sys.getprofile()
        try:
            in_this_thread = functools.partial(torch.autograd.set_multithreading_enabled, False)
            with without_collection(), torch.inference_mode(False), in_this_thread(), _Functions(self), self:
                sys.setprofile(self.reach.on_event)
                self.result = function(self._twin)
                sys.setprofile(None)
        finally:
            sys.setprofile(None)
            profiler.enable() if hasattr(profiler, "enable") else sys.setprofile(profiler)  # type: ignore[union-attr]
            RECORDER.reset(token)
        if any(leaf.grad is not None for leaf in self._leaves):
            self.refuse("it leaves a gradient on a weight that the agent does not train")
        self.fault = self.fault or self.reach.verdict()

    def refuse(self, fault: str) -> None:
        if not self._is_paused:
            self.fault = self.fault or fault

    def read(self, source: Any, function: Callable[[Any], Any], upload: Upload) -> Any:
        if source is not None and source is not self._twin:
            self.refuse("it reads another batch")
        self._is_paused, token, profiler = True, RECORDER.set(None), sys.getprofile()
        sys.setprofile(None)
        try:
            tensors = mapped(lambda x: upload(x).clone(), function(self.source if source is self._twin else source))
            self.inputs.append(Input(function, [x.detach() for x in arrays_in(tensors)], source is not None))
            return tensors
        finally:
            RECORDER.reset(token)
            self._is_paused = False
            sys.setprofile(profiler)

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if self._is_paused or self.fault:
            return op(*arguments, **keywords)
        profiler = sys.getprofile()
        sys.setprofile(None)
        try:
            op = aten.clone.default if op is aten.lift_fresh.default else op  # a constant may be changed in place
            result = op(*arguments, **keywords)
            if not op.is_view:
                self._note(op, arguments, keywords, result)
            self._leaves.update([x for x in arguments if isinstance(x, torch.nn.Parameter)])
            return result
        finally:
            sys.setprofile(profiler)

    def _note(self, op: Any, arguments: Any, keywords: Any, result: Any) -> None:
        named = dict(zip([x.name for x in op._schema.arguments], arguments)) | keywords
        given, results = arrays_in(named), arrays_in(result)
        if fault := _fault(op, named, given + results):
            return self.refuse(fault)
        changed = [named.get(x.name) for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
        reads, overwritten = set(map(block_of, given)), set(map(block_of, arrays_in(changed)))
        if overwritten - self._made:
            return self.refuse(f"it changes a weight, a buffer or its batch in place, with {op}")
        writes = set(map(block_of, results)) - reads | overwritten
        if writes and torch.Tag.inplace_view not in op.tags:
            self._made |= writes
            arguments, keywords, result = mapped(Tensor.detach, (arguments, keywords, result))
            self.calls.append(Call(op, arguments, keywords, result, reads, writes))

    def _twin_of(self, source: Any) -> Any:
        """An empty twin of the source, which notes each attribute that it has to fetch."""

        def fetch(_: Any, name: str) -> Any:
            value = self.facts[name] = getattr(source, name)
            if not isinstance(value, PLAIN):
                self.refuse(f"it reads the batch's {name}, which is no tensor")
            return value

        return object.__new__(type(type(source).__name__, (type(source),), {"__getattr__": fetch}))


def _fault(op: Any, named: dict[str, Any], tensors: list[Tensor]) -> str | None:
    if any(x.layout != torch.strided for x in tensors) or op.namespace not in ("aten", "backtrail"):
        return f"{op} is not one of PyTorch's own dense operations"
    if "mkldnn_rnn" in op.__name__:
        return "an LSTM on a CPU keeps a workspace of its own"
    if torch.Tag.nondeterministic_seeded in op.tags or "batch_norm" in op.__name__:
        default = "dropout" not in str(op._schema)
        if named.get("training", named.get("dropout", named.get("dropout_p", default))):
            return f"it draws random numbers or keeps statistics, with {op}"
    is_masked = any(x.dtype == torch.bool for x in arrays_in(named.get("indices")))
    has_varying_shape = is_masked if op is aten.index.Tensor else torch.Tag.dynamic_output_shape in op.tags
    if has_varying_shape or torch.Tag.data_dependent_output in op.tags:
        return f"Python or a shape depends on a tensor's numbers, through {op}"
    return None


class _Functions(TorchFunctionMode):
    """Some functions read a tensor's numbers without any operation."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in _LEAVE_TORCH:
            self.recording.refuse(f"it takes numbers out of PyTorch, with {function.__name__}")
        elif function in _FROM_LISTS:
            if arrays_in([x for x in (*arguments, *keywords.values()) if isinstance(x, list | tuple)]):
                self.recording.refuse("it makes a tensor from a list of tensors, where torch.stack would do")
        elif function is torch.nn.functional.one_hot:
            return _one_hot(*arguments, **keywords)
        return function(*arguments, **keywords)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """PyTorch's own checks its input in Python numbers."""
    size = int(input.max()) + 1 if num_classes < 0 else num_classes
    return input.new_zeros(*input.shape, size, dtype=torch.float32).scatter_(-1, input[..., None], 1).long()
