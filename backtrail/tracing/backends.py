"""The ways to replay a recording. Each gives a function that computes the `outputs` again, in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backtrail.tracing.recording import Call, arrays_in, block_of, mapped, without_collection

MOST_ERROR = 0.05  # of an output's norm. Rounding in bf16 stays well within it.
Replay = Callable[[], object]
Backend = Callable[[list[Call], list[Tensor]], Replay]


def on_the_machine(calls: list[Call], outputs: list[Tensor]) -> Replay:
    """On a CPU, in one loop that numba has compiled."""
    from backtrail.tracing.lowering import lowered

    return lowered(calls, outputs)


def as_cuda_graph(calls: list[Call], outputs: list[Tensor]) -> Replay:
    """A small network keeps a GPU waiting for its next kernel, and a graph launches them all in one call."""
    given, function = _as_function(calls, outputs)
    return capture(lambda: function(*given), outputs[0].device)


def by_inductor(calls: list[Call], outputs: list[Tensor]) -> Replay:
    """With the compiler behind `torch.compile`. Its code is tried once, on the numbers that were recorded."""
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    recorded = [x.clone() for x in outputs]
    given, function = _as_function(calls, outputs)
    try:
        compiled = _inductor.compile(make_fx(function)(*given), given)
        compiled(*given)
        pairs = [(new.float(), old.float()) for new, old in zip(outputs, recorded)]
        if any((new - old).norm() > MOST_ERROR * (old.norm() + MOST_ERROR) for new, old in pairs):
            raise ValueError("the compiled code gives other numbers than PyTorch")
    except Exception as error:  # generated code can fail in any way
        torch._foreach_copy_(outputs, recorded)
        raise RuntimeError(error) from error
    return lambda: compiled(*given)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(function: Callable[[], object], device: torch.device) -> Replay:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    recorded = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    with (
        without_collection(),
        torch.cuda.device(device),
        recorded,
    ):  # freeing another agent's graph would spoil this one
        function()
    return lambda function=function: graph.replay()  # type: ignore[misc]  # it holds the memory that the graph reads


def _as_function(calls: list[Call], outputs: list[Tensor]) -> tuple[list[Tensor], Callable[..., tuple[()]]]:
    """The calls as a function of the memory that they do not make, and of the `outputs`, which it overwrites."""
    made = {block for call in calls for block in call.writes}
    read = {block_of(x): x for call in calls for x in arrays_in(call[1:3]) if block_of(x) not in made}
    written = {block_of(x): x for x in outputs if block_of(x) in made}
    blocks, wanted = [*read], [*written]

    def function(*given: Tensor) -> tuple[()]:
        memory = dict(zip(blocks, given))

        def viewed(x: Tensor) -> Any:
            whole, view = memory[block_of(x)], (x.shape, x.stride(), x.storage_offset())
            return whole if view == (whole.shape, whole.stride(), whole.storage_offset()) else whole.as_strided(*view)

        for call in calls:
            found = call.op(*mapped(viewed, call.arguments), **mapped(viewed, call.keywords))
            for old, new in zip(arrays_in(call.result), arrays_in(found)):
                if block_of(old) not in memory:
                    is_alike = new.stride() == old.stride()
                    memory[block_of(old)] = new if is_alike else torch.empty_like(old).copy_(new)
        for block, whole in zip(wanted, given[len(blocks) :]):
            whole.copy_(memory[block].as_strided(whole.shape, (1,), 0))
        return ()

    wholes = [*read.values(), *written.values()]
    return [x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0) for x in wholes], function
