"""The streams of a process group, and the order of calls on them."""

import ctypes
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from smalti.distributed.words import device_of

_NON_BLOCKING, _HIGH_PRIORITY = 1, -1
_spare: defaultdict[torch.device, list[Any]] = defaultdict(list)


def take_stream(device: torch.device) -> Any:
    """One that nobody else has. Torch's come from a small pool, and a wait would hold up whoever shared it."""
    streams: Any = torch.get_device_module(device)
    try:
        return _spare[device].pop()
    except IndexError:
        if device.type != "cuda":
            return streams.Stream()
    driver = device_of(device).driver
    with driver.setting_up(device.index):
        handle = driver.ask("create_stream", ctypes.c_void_p(), _NON_BLOCKING, _HIGH_PRIORITY)
    return streams.ExternalStream(handle, device)


def return_stream(device: torch.device, stream: Any) -> None:
    """It is kept for reuse, as torch's allocator keeps memory for it."""
    _spare[device].append(stream)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def made_current(device: torch.device) -> AbstractContextManager[object]:
    is_current = device.type == "cpu" or torch.cuda.current_device() == device.index
    return nullcontext() if is_current else torch.cuda.device(device)
