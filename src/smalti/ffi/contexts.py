"""What a handler can ask about its call, by annotating a parameter with one of these types."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from smalti.errors import SmaltiError
from smalti.ffi.buffers import Buffer, allocate
from smalti.ffi.calls import Call, Stage
from smalti.runtime.devices import Device


class Context(abc.ABC):
    """Subclass this to add a kind of context. A parameter annotated with the subclass gets what `bind` returns.

    If `bind` raises, the parameter fails to bind, unless it is annotated `Subclass | None`. `stages` says where the
    context can be asked for: instantiation belongs to no device, so by default it is not among them.
    """

    stages: ClassVar[frozenset[Stage]] = frozenset(Stage) - {Stage.INSTANTIATE}

    @classmethod
    @abc.abstractmethod
    def bind(cls, call: Call) -> Any: ...


class State(Context):
    """What this call site's instantiate function returned."""

    @classmethod
    def bind(cls, call: Call) -> Any:
        return call.state


@dataclass(frozen=True)
class Stream(Context):
    """The stream that the handler's work must go on. On the CPU, work is done at once and `handle` is 0."""

    device: Device
    handle: int

    @classmethod
    def bind(cls, call: Call) -> Self:
        return cls(call.device, call.stream)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def synchronize(self) -> None:
        if self.device.platform != "cpu":
            self.device.driver.synchronize(self.handle)


class PlatformStream(int, Context):
    """The stream's raw handle: a CUstream, which is also a cudaStream_t."""

    @classmethod
    def bind(cls, call: Call) -> Self:
        return cls(call.stream)


class DeviceOrdinal(int, Context):
    @classmethod
    def bind(cls, call: Call) -> Self:
        return cls(call.device.index)


class ComputeCapability(tuple[int, int], Context):
    """(major, minor), of a GPU."""

    @classmethod
    def bind(cls, call: Call) -> Self:
        if call.device.platform == "cpu":
            raise SmaltiError("the call runs on the CPU, which has no compute capability")
        return cls(call.device.capability)

    @property
    def major(self) -> int:
        return self[0]

    @property
    def minor(self) -> int:
        return self[1]


class Allocator(Context):
    """The calling framework's allocator. A buffer lasts until it is released or dropped, so `State` can keep it."""

    _scratch = False

    def __init__(self, call: Call) -> None:
        self._call = call

    @classmethod
    def bind(cls, call: Call) -> Self:
        return cls(call)

    def allocate(self, shape: int | Sequence[int], dtype: object = "uint8") -> Buffer:
        """An unwritten buffer, aligned for any kernel."""
        return allocate(self._call, shape, dtype, self._scratch)


class ScratchAllocator(Allocator):
    """Its buffers are freed in stream order when the call ends."""

    _scratch = True
