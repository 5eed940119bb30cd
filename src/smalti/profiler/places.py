"""The device that a call's tensors are on, and PyTorch's name for it."""

import sys
from collections.abc import Sequence
from typing import Any

from smalti.runtime.devices import CPU, Device

TORCH_CUDA = ("cuda", "hip", "maca")
"""The platforms whose devices PyTorch calls "cuda"."""

_PINNED_HOST = (3, 11)  # DLPack's kDLCUDAHost and kDLROCMHost
_CUDA, _CUDA_MANAGED = 2, 13


def device_of(inputs: Sequence[Any], default: Device) -> Device:
    """Where a call with these inputs runs."""
    for value in inputs:
        if hasattr(value, "__dlpack_device__"):
            kind, index = value.__dlpack_device__()
            kind = _CUDA if kind == _CUDA_MANAGED else kind
            return CPU if kind in _PINNED_HOST else Device.from_key(int(kind) << 32 | (index or 0))
    return default


def place_of(inputs: Sequence[Any], default: Device) -> str:
    """The same, as `do_bench` takes it."""
    return str(device_of(inputs, default))


def torch_device(device: Device) -> str:
    return f"cuda:{device.index}" if device.platform in TORCH_CUDA else str(device)


def torch_module(device: Device) -> Any:
    """`torch.cuda` or its like for this device, if PyTorch is loaded and has one."""
    return getattr(sys.modules.get("torch"), torch_device(device).partition(":")[0], None)


def synchronize(device: Device) -> None:
    """Wait for PyTorch's streams on a GPU, or without PyTorch for the default stream."""
    if (module := torch_module(device)) and module.is_available():
        module.synchronize(device.index)
        return
    with device.driver.using(device.index):
        device.driver.synchronize(0)
