"""A GPU's rules on a CPU. Its tensors hold real numbers, and give "meta" as their device.

It refuses mixed devices and what cuDNN, deterministic mode or MPS would, counts waits, and replays recorded operations.
The same code runs on CUDA and on MPS, so both kinds refuse any operation that MPS has no kernel for.
"""

import contextlib
import functools
import re
import sys
import traceback
from importlib import resources
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from backtrail.agents import base
from backtrail.nn import device
from backtrail.tracing import backends, reach

aten = torch.ops.aten
GPU, CPU = torch.device("meta"), torch.device("cpu")
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
INDEXES = {aten.index, aten.index_put_, aten.index_put}
FROM_DATA = {torch.tensor, torch.as_tensor}
WRONG_CHANNELS_LAST = {  # on MPS these give wrong gradients
    aten.max_pool2d_with_indices_backward,
    aten.avg_pool2d_backward,
    aten._adaptive_avg_pool2d_backward,
    aten.native_batch_norm_backward,
}


@functools.cache
def lacking_on_mps():
    """The operations that have kernels for CUDA and none that MPS can use, by PyTorch's own list."""
    text = (resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    entries = {entry.partition("(")[0]: entry for entry in re.sub("#.*", "", text).split("- func: ")[1:]}
    lacking = set()
    for name, entry in entries.items():
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            entry += entries[delegate[1]]
        backends = set(re.findall(r"\w+", " ".join(re.findall(r"^    (\w[\w, ]*):", entry, re.MULTILINE))))
        if "CUDA" in backends and not any(x == "MPS" or x.startswith("Composite") for x in backends):
            lacking.add(name)
    return lacking


def tensors_in(values):
    return [x for some in values for x in (some if isinstance(some, list | tuple) else [some]) if isinstance(x, Tensor)]


def mapped(function, values):
    if isinstance(values, list | tuple):
        return type(values)([mapped(function, x) for x in values])
    return function(values) if isinstance(values, Tensor) else values


def on_host(x):
    return x.held if type(x) is OnGpu else x


class OnGpu(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_mps = False

    def __new__(cls, held):
        layout = dict(strides=held.stride(), storage_offset=held.storage_offset(), dtype=held.dtype, device=GPU)
        self = Tensor._make_wrapper_subclass(cls, held.shape, **layout)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Operations().__torch_dispatch__(func, types, args, kwargs)

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        """It is saved as the CPU's, which is where Backtrail reads a file's tensors to."""
        return self.held.__reduce_ex__(protocol)

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def __repr__(self):
        return f"OnGpu({self.held})"

    def __format__(self, spec):
        return format(self.cpu(), spec)


class Operations(TorchDispatchMode):
    """`waits` has the line of Backtrail's that made each wait."""

    def __init__(self, is_mps=False):
        super().__init__()
        self.waits, self.tape, self.is_mps = [], None, is_mps

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op = kwargs or {}, func.overloadpacket
        tensors = tensors_in([*args, *kwargs.values()])
        there, here = [x for x in tensors if type(x) is OnGpu], [x for x in tensors if type(x) is not OnGpu]
        goal = kwargs.get("device") or (GPU if there else CPU)
        if not there and goal != GPU:
            return func(*args, **kwargs)
        is_copy = op in (aten._to_copy, aten.copy_)
        crosses = is_copy and (bool(here) or goal == CPU)
        if op in (aten.median, aten.nanmedian) and len(args) > 1:
            raise RuntimeError("median has no deterministic implementation")
        if func.name().removeprefix("aten::") in lacking_on_mps():
            raise NotImplementedError(f"MPS has no kernel for {func}")
        if self.is_mps and op in WRONG_CHANNELS_LAST and not args[1].is_contiguous():
            raise RuntimeError(f"{func} is wrong on MPS for a channels-last input")
        if not is_copy and there and any(x.ndim for x in here) and not (op in INDEXES and type(args[0]) is OnGpu):
            raise RuntimeError(f"{func} found tensors on two devices")
        by_host_or_mask = op in INDEXES and any(x is not None and (x.is_cpu or x.dtype == torch.bool) for x in args[1])
        if op in READS or by_host_or_mask or (crosses and not (kwargs.get("non_blocking") or any(args[2:]))):
            lines = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None))
            self.waits.append(next((line for line in lines if "backtrail" in line), None))
        assert self.tape is None or not (crosses or op in READS), f"{func} cannot be in a graph"

        held, named = mapped(on_host, args), {name: mapped(on_host, x) for name, x in kwargs.items()}
        named |= {"device": CPU} if "device" in named else {}
        found = func(*held, **named)
        if self.is_mps and any(x.dtype == torch.float64 for x in tensors_in([found])):
            raise TypeError(f"MPS has no float64, which {func} gives")
        if self.tape is not None and not func.is_view:
            self.tape.append((func, held, named, found))
        given = {id(x.held): x for x in there} | {id(x): x for x in here}
        if func._schema.is_mutable:
            return mapped(lambda x: given.get(id(x), x), found)
        return found if goal == CPU else mapped(OnGpu, found)

    def capture(self, function, place):
        """Like a CUDA graph, it knows the tensors' memory and the numbers that were passed, and nothing else."""
        self.tape = tape = []
        function()
        self.tape = None

        def replay():
            for func, args, kwargs, kept in tape:
                for old, new in zip(tensors_in([kept]), tensors_in([func(*args, **kwargs)])):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay


class Functions(TorchFunctionMode):
    """PyTorch drops the data of a list that it makes a meta tensor of, so that tensor is made on the CPU first."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is Tensor.pin_memory:
            return args[0]
        if func is Tensor.to and getattr(args[-1], "type", None) in ("cuda", "mps"):  # by the real `upload`
            return args[0].to(GPU, non_blocking=True)
        if func in FROM_DATA and kwargs.get("device") == GPU and not isinstance(args[0], Tensor):
            return func(*args, **kwargs | {"device": CPU}).to(GPU)
        if func in (Tensor.__getitem__, Tensor.__setitem__) and type(args[0]) is OnGpu:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.as_tensor(x).to(GPU) if isinstance(x, list | np.ndarray) else x for x in index)
            values = (torch.tensor(x).to(GPU) if isinstance(x, int | float) else x for x in args[2:])
            args = args[0], index, *values
        if func in (torch.lstm, torch.gru) and type(args[0]) is OnGpu and torch.is_grad_enabled() and not args[6]:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return func(*args, **kwargs)


def _download(values, place):
    copies = [x.detach().to(CPU, non_blocking=True) if isinstance(x, Tensor) else x for x in values]
    return lambda: copies


def _choose_device(name, worthwhile=True):
    """The real choice, on a machine with two cards and MPS."""
    cards = dict(device_count=lambda: 2, get_device_capability=lambda _: (9, 0))
    with mock.patch.multiple(torch.cuda, **cards), mock.patch.object(torch.mps, "is_available", lambda: True):
        chosen = device.choose_device(name, worthwhile)
    if chosen != CPU and chosen.index is None:
        raise ValueError(f"torch.cuda.set_device and comparisons with a tensor's device need an index, not {chosen}")
    return CPU if chosen == CPU else GPU


def _all_gather_object(values, value, group=None):
    """Every other rank is this one's twin."""
    if any(type(x) is OnGpu for x in tree_leaves(value)):
        raise RuntimeError("all_gather_object of a GPU's tensor opens a context on every card")
    values[:] = [value] * len(values)


_real_upload, _real_download, _real_image_format = device.upload, device.download, device.image_format
_real_is_library = reach._is_library


@contextlib.contextmanager
def simulated_gpu(monkeypatch, kind="cuda"):
    """Inside, device="cuda" or "mps" is that GPU. `kind` says which it behaves as."""
    operations = Operations(is_mps=kind == "mps")
    as_real = {GPU: torch.device(kind, 0), CPU: CPU}
    stand_ins = {
        "upload": (_real_upload, lambda array, device: _real_upload(array, as_real[device])),
        "download": (_real_download, _download),
        "image_format": (_real_image_format, lambda place: _real_image_format(as_real[place])),
    }
    monkeypatch.setattr(OnGpu, "is_mps", operations.is_mps)
    monkeypatch.setattr(dist, "all_gather_object", _all_gather_object)
    monkeypatch.setattr(base, "choose_device", _choose_device)
    monkeypatch.setattr(backends, "can_capture", lambda place: place == GPU and kind == "cuda")
    monkeypatch.setattr(backends, "capture", operations.capture)
    monkeypatch.setattr(reach, "_is_library", lambda module: module == __name__ or _real_is_library(module))
    monkeypatch.setattr(
        sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta", "cpu"]
    )
    for module in [module for name, module in sys.modules.items() if name.startswith("backtrail.")]:
        for name, (real, stand_in) in stand_ins.items():
            if vars(module).get(name) is real:
                monkeypatch.setattr(module, name, stand_in)
    with Functions(), operations:
        yield operations
