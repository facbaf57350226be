"""Choosing a device and a precision, and moving arrays there and back."""

import os
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backtrail.base.errors import UsageError

CPU = torch.device("cpu")


def choose_device(name: str | torch.device) -> torch.device:
    if name in ("auto", "cuda") and torch.cuda.is_available() and "LOCAL_RANK" in os.environ:  # under torchrun
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UsageError(f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps', not {name!r}.") from error
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.mps.is_available())}
    if (device.index or 0) >= present.get(device.type, 0):
        raise UsageError(f"This machine has no device {str(name)!r} that PyTorch can use. Use device='auto'.")
    return device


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
    """An array as a tensor on the device. A copy to CUDA goes through pinned memory and does not block."""
    if not isinstance(array, Tensor):
        array = torch.from_numpy(array if array.flags.writeable else array.copy())
    if device.type == "cpu" or array.device.type == device.type:
        return array
    return array.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else array.to(device)


def to_host(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values
