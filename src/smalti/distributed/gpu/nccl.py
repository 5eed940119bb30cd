"""A NCCL communicator that never blocks, so that another thread can always abort it."""

import ctypes
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_void_p

import torch
from torch import Tensor

from smalti import libraries
from smalti.distributed.errors import DistributedError
from smalti.runtime.driver import DriverError, get_driver
from smalti.runtime.vendors import VENDORS

# As in nccl.h
_IN_PROGRESS, _SUM, _UNSET = 7, 0, -(1 << 31)
TYPES = {torch.int8: 0, torch.uint8: 1, torch.int32: 2, torch.int64: 4, torch.float32: 7, torch.float64: 8}
ID_WORDS = 16


class _Id(ctypes.Structure):
    _fields_ = (("words", ctypes.c_int64 * ID_WORDS),)


class _Config(ctypes.Structure):
    """The start of ncclConfig_t. NCCL reads it by its size and version."""

    _fields_ = (
        *(("size", c_size_t), ("magic", ctypes.c_uint), ("version", ctypes.c_uint)),
        *((name, c_int) for name in ("blocking", "cluster_size", "min_blocks", "max_blocks")),
        *(("network", ctypes.c_char_p), ("split_share", c_int), ("traffic_class", c_int)),
    )


def _call(name: str, *arguments: object) -> int:
    status: int = ctypes.CFUNCTYPE(c_int)(libraries.load("nccl").address(name))(*arguments)
    return status


def _describe(status: int) -> str:
    explain = libraries.load("nccl").function("ncclGetErrorString", ctypes.c_char_p, c_int)
    return f"NCCL failed: {explain(status).decode()}"


def new_id() -> list[int]:
    made = _Id()
    if status := _call("ncclGetUniqueId", byref(made)):
        raise DistributedError(_describe(status))
    return list(made.words)


class Communicator:
    """Its operations go on the current stream. After a failure or an abort they do nothing, and `problem` says why."""

    def __init__(self, device: torch.device, name: Sequence[int], size: int, index: int) -> None:
        self.problem = ""
        self._device, self._index = device, index
        self._handle = c_void_p()
        self._lock = threading.Lock()
        self._is_queuing = False
        config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21800, 0, _UNSET, _UNSET, _UNSET, None, _UNSET, _UNSET)
        named = _Id((ctypes.c_int64 * ID_WORDS)(*name))
        with torch.cuda.device(device):
            self._note(_call("ncclCommInitRankConfig", byref(self._handle), size, named, index, byref(config)))

    def is_busy(self, own: bool = False) -> bool:
        """Whether it is connecting, or putting an operation on a stream. Only its own thread may finish one."""
        with self._lock:
            if self._is_queuing and not own:
                return True
            state = c_int()
            if not self.problem:
                self._note(_call("ncclCommGetAsyncError", self._handle, byref(state)) or state.value)
            is_busy = state.value == _IN_PROGRESS and not self.problem
            self._is_queuing &= is_busy
            return is_busy

    def abort(self) -> None:
        """Make its kernels return. NCCL then waits for every graph that has captured one, so that takes a thread."""
        self.problem = self.problem or "aborted"

        def abort() -> None:
            driver = get_driver("cuda")
            with self._lock:
                handle, self._handle = self._handle, c_void_p()
            if handle:
                # Or else the memory that it frees would spoil a capture that another thread has begun.
                with suppress(DriverError), driver.using(self._device.index):
                    driver.call("swap_capture_mode", byref(c_int(VENDORS["cuda"].constants["relaxed_capture"])))
                _call("ncclCommAbort", handle)

        threading.Thread(target=abort, name="smalti-abort", daemon=True).start()

    def all_gather(self, rows: Tensor) -> None:
        """In place, of one element from each rank."""
        own, start = c_void_p(rows.data_ptr() + self._index * rows.itemsize), c_void_p(rows.data_ptr())
        self._queue(lambda *on: [_call("ncclAllGather", own, start, c_size_t(1), TYPES[rows.dtype], *on)])

    def sum(self, source: Tensor, target: Tensor) -> None:
        operands = c_void_p(source.data_ptr()), c_void_p(target.data_ptr()), c_size_t(source.numel())
        self._queue(lambda *on: [_call("ncclAllReduce", *operands, TYPES[source.dtype], _SUM, *on)])

    def transfer(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        def calls(*on: object) -> list[int]:
            statuses = [_call("ncclGroupStart")]
            for name, tensors in ("ncclSend", sends), ("ncclRecv", receives):
                for peer, tensor in tensors.items():
                    if tensor.nbytes:
                        span = c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes)
                        statuses.append(_call(name, *span, TYPES[torch.uint8], peer, *on))
            return [*statuses, _call("ncclGroupEnd")]

        self._queue(calls)

    def _queue(self, calls: Callable[[c_void_p, c_void_p], list[int]]) -> None:
        with self._lock:
            if not self.problem:
                self._is_queuing = True
                for status in calls(self._handle, c_void_p(torch.cuda.current_stream(self._device).cuda_stream)):
                    self._note(status)
        while self.is_busy(own=True):
            time.sleep(0)

    def _note(self, status: int) -> None:
        if status not in (0, _IN_PROGRESS):
            self.problem = self.problem or _describe(status)
