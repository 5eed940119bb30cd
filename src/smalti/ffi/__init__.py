"""Handlers: Python functions that become operators of PyTorch and JAX, after XLA's foreign function interface.

    @ffi.handler
    def scale(x: ffi.Input(("n",), "float32"), out: ffi.Result(like="x"), factor: float, stream: ffi.Stream): ...

See docs/handlers.md.
"""

from smalti.ffi.annotations import BindingError, Input, Mutable, Result
from smalti.ffi.buffers import Buffer
from smalti.ffi.calls import Call, Stage
from smalti.ffi.collectives import (
    Clique,
    CollectiveCliqueRequests,
    CollectiveCliques,
    CollectiveMemoryRequests,
    CollectiveMultimemProvider,
    CollectiveMultimemRequests,
    CollectiveParams,
    MultimemUnsupported,
    NotRequested,
)
from smalti.ffi.contexts import (
    Allocator,
    ComputeCapability,
    Context,
    DeviceOrdinal,
    PlatformStream,
    ScratchAllocator,
    State,
    Stream,
)
from smalti.ffi.handlers import Handler, handler

__all__ = [
    "Allocator",
    "BindingError",
    "Buffer",
    "Call",
    "Clique",
    "CollectiveCliqueRequests",
    "CollectiveCliques",
    "CollectiveMemoryRequests",
    "CollectiveMultimemProvider",
    "CollectiveMultimemRequests",
    "CollectiveParams",
    "ComputeCapability",
    "Context",
    "DeviceOrdinal",
    "Handler",
    "Input",
    "MultimemUnsupported",
    "Mutable",
    "NotRequested",
    "PlatformStream",
    "Result",
    "ScratchAllocator",
    "Stage",
    "State",
    "Stream",
    "handler",
]
