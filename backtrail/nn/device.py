"""Choosing a device and a precision, and moving arrays there and back."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backtrail.base.errors import UsageError

CPU, MPS = torch.device("cpu"), torch.device("mps", 0)


def choose_device(name: str | torch.device, worthwhile: bool = True) -> torch.device:
    """`worthwhile` says whether the network is big enough to be faster on a GPU, which is what "auto" goes by.

    A GPU always comes with its index, as a tensor's device does. `torch.cuda.set_device` needs one.
    """
    if name == "auto" and not (worthwhile and torch.cuda.is_available()):
        return CPU
    try:
        device = torch.device("cuda" if name == "auto" else name)
    except RuntimeError as error:
        raise UsageError(f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps', not {name!r}.") from error
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available())}
    if (device.index or 0) >= present.get(device.type, 0):
        raise UsageError(f"This machine has no device {str(name)!r} that PyTorch can use. Use device='auto'.")
    if device.type != "cuda":
        return CPU if device.type == "cpu" else MPS
    if device.index is None:
        device = torch.device("cuda", _own_card())
    if _has_kernels(device):
        return device
    fault = f"This build of PyTorch has no kernels for the {torch.cuda.get_device_name(device)}."
    if name != "auto":
        raise UsageError(f"{fault} Install one that has, or use device='cpu'.")
    warnings.warn(f"{fault} Backtrail uses the CPU.", stacklevel=2)
    return CPU


def _own_card() -> int:
    if "LOCAL_RANK" in os.environ:  # under torchrun
        return int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def _has_kernels(device: torch.device) -> bool:
    """Machine code runs on later cards of its own generation, and PTX ("compute") on all later ones."""
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none for AMD's cards
    return not built or any(
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in built
    )


def set_up(device: torch.device, precision: str) -> None:
    """On CUDA, make one seed give one run, and fp32 keep all its digits. PyTorch sets both for a whole process."""
    if device.type == "cuda":
        torch.backends.cudnn.deterministic = True
        if precision == "fp32":
            # PyTorch has a newer and an older set of flags for TF32, and torch.export raises if they disagree.
            torch.backends.fp32_precision = torch.backends.cudnn.fp32_precision = "ieee"  # type: ignore[attr-defined]
            torch.backends.cudnn.allow_tf32 = False
            torch.set_float32_matmul_precision("highest")


def match_tf32_flags() -> None:
    """Let `torch.export` work after a user has set only the newer flags."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def image_format(device: torch.device) -> torch.memory_format:
    """Convolutions are fastest channels-last. But on MPS, pooling and BatchNorm can then give wrong gradients."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def has_native_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 itself. Emulated, it is some 20 times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    probes = (getattr(torch.cpu, name, None) for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"))
    return device.type == "cpu" and any(probe() for probe in probes if probe is not None)


def use_bf16(precision: str, device: torch.device, worthwhile: bool) -> bool:
    """`worthwhile` says whether the network is big enough for bf16 to pay for its casts."""
    if precision == "fp32":
        return False
    native = has_native_bf16(device)
    if precision == "bf16" and not native:
        warnings.warn(f"This {device.type} has no native bf16, so Backtrail computes in fp32.", stacklevel=2)
    return native and (worthwhile or precision == "bf16")


def upload(array: Any, device: torch.device) -> Tensor:
    """An array as a tensor on the device. A copy to CUDA goes through pinned memory and does not block.

    MPS has no float64, so it gets float32 instead.
    """
    if not isinstance(array, Tensor):
        array = torch.from_numpy(array if array.flags.writeable else array.copy())
    if device.type == "mps" and array.dtype == torch.float64:
        array = array.float()
    if device.type == "cuda" and array.is_cpu:
        return array.pin_memory().to(device, non_blocking=True)
    return array if device.type == "cpu" else array.to(device)


def narrowed(array: np.ndarray) -> np.ndarray:
    """With float64 as float32."""
    return array.astype(np.float32) if array.dtype == np.float64 else array


def download(values: Sequence[Any], device: torch.device) -> Callable[[], Sequence[Any]]:
    """Start to copy the tensors among `values` from CUDA. The result gives them all, and waits for no later work."""
    if device.type != "cuda":
        return lambda: values
    copies = [x.detach().to(CPU, non_blocking=True) if isinstance(x, Tensor) else x for x in values]
    done = torch.cuda.current_stream(device).record_event()

    def arrived() -> Sequence[Any]:
        done.synchronize()
        return copies

    return arrived


def to_host(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values
