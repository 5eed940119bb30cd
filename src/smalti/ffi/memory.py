"""Where a handler's allocations come from: the allocator of the framework that called it."""

import collections
import weakref
from typing import Any, Protocol

from smalti.runtime import _native
from smalti.runtime.devices import CPU, Device
from smalti.runtime.frameworks import Framework
from smalti.runtime.frameworks.arrays import NUMPY

ALIGNMENT = 256


class Memory(Protocol):
    def allocate(self, size: int) -> tuple[int, object]:
        """An aligned address, and an owner. When that is dropped, the memory is reused in stream order."""

    def collect(self) -> None:
        """Called as each call ends."""


class FrameworkMemory:
    def __init__(self, framework: Framework = NUMPY, device: Device = CPU, example: Any = None) -> None:
        self._source = framework, device, example

    def allocate(self, size: int) -> tuple[int, object]:
        framework, device, example = self._source
        owner = framework.allocator("uint8", device, False, example)((size + ALIGNMENT,), (1,))
        address = _native.describe_tensor(owner)[0][0]
        return address + -address % ALIGNMENT, owner

    def collect(self) -> None:
        pass


class _Block:
    pass


_dropped: dict[Device, collections.deque[tuple[int, int]]] = collections.defaultdict(collections.deque)


class XlaMemory:
    """XLA takes memory back only during a call, so what is dropped between calls waits for the next one."""

    def __init__(self, device: Device, frame: int) -> None:
        self._frame = frame
        self._dropped = _dropped[device]

    def allocate(self, size: int) -> tuple[int, object]:
        size = max(size, 1)
        address, owner = _native.xla_allocate(self._frame, size, 16), _Block()
        weakref.finalize(owner, self._dropped.append, (address, size))
        return address, owner

    def collect(self) -> None:
        while True:
            try:
                address, size = self._dropped.popleft()
            except IndexError:
                return
            _native.xla_free(self._frame, address, size)
