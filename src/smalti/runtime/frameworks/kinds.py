"""What the launcher asks about a type of argument, and about the framework behind it."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from smalti.errors import ArgumentError
from smalti.runtime.devices import Device
from smalti.runtime.views import Layout

Allocate: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...]], Any]
"""Makes an unwritten tensor of a shape and strides."""


class Framework:
    """The defaults suit any library that speaks DLPack, and whose work is on the default stream."""

    def stream(self, device: int) -> int:
        """The current stream on a GPU. A type with DLPack's exchange API is asked through that instead."""
        return 0

    def allocator(self, dtype: str, device: Device, strided: bool, example: Any) -> Allocate:
        if strided or not hasattr(example, "__array_namespace__"):
            message = (
                f"cannot allocate an output of type {type(example).__name__}. Compile without out_idx, and pass it in"
            )
            raise ArgumentError(message)
        namespace, place = example.__array_namespace__(), example.device
        return lambda shape, _: namespace.empty(shape, dtype=getattr(namespace, dtype), device=place)

    def layout(self, tensor: Any) -> Layout | None:
        """Only a framework that traces needs this: real tensors are read through DLPack."""
        return None

    def call(self, operator: Any, arguments: tuple[Any, ...]) -> Any:
        """Make the call as one of the framework's own operators."""
        raise NotImplementedError


class Route(enum.IntEnum):  # as in native/tensors.h
    NO_TENSOR = 0
    EXCHANGE = 1
    ARRAY_STRUCT = 2
    DLPACK = 3
    TRACED = 4


class Autograd(NamedTuple):
    """What DLPack does not show of a tensor. These run at every launch, so they should be native functions.

    `forward_level` is -1 outside forward-mode differentiation.
    """

    is_intercepted: Callable[[], bool]
    is_negated: Callable[[Any], bool]
    needs_gradient: Callable[[Any], bool]
    forward_level: Callable[[], int]
    records_gradients: Callable[[], bool]
    mark_written: Callable[[tuple[Any, ...]], object]

    def watches(self, tensor: Any) -> bool:
        intercepted = self.is_intercepted() or self.forward_level() >= 0
        return intercepted or (self.needs_gradient(tensor) and self.records_gradients())


class Kind(NamedTuple):
    """How the launcher treats the arguments of one type.

    One that `diverts` sends the call to `framework.call`. So does a tensor that `autograd` watches. `reader` is the
    exchange API's capsule, or a function that gives a tensor's DLPack capsule, or the keys of NumPy's dtypes.
    """

    route: Route
    diverts: bool = False
    framework: Framework = Framework()
    reader: object = None
    autograd: Autograd | None = None

    def must_see(self, value: Any) -> bool:
        """Whether a call with this argument goes to `framework.call`. native/call.c decides the same for kernels."""
        return self.diverts or (self.autograd is not None and (value.is_meta or self.autograd.watches(value)))
