"""A job's way to its GPU. The compiler is imported only when the first GPU tensor comes."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from smalti.distributed.errors import UsageError
from smalti.distributed.options import Options
from smalti.distributed.sequencer import Sequencer

if TYPE_CHECKING:
    from smalti.distributed.gpu.kernels import Kernels
    from smalti.distributed.gpu.queue import Queue

_CHANNEL_BYTES = 4 << 20  # each pair of ranks that sends has buffers of its own


class Devices:
    def __init__(self, options: Options) -> None:
        self.cpu_stands_in = False  # for tests: CPU tensors take the GPU's way, on the CPU back end
        self._options = options
        self._kernels: Kernels | None = None
        self._used: set[torch.device] = set()

    def is_queued(self, tensor: Tensor) -> bool:
        return tensor.is_cuda or self.cpu_stands_in

    def current(self) -> torch.device:
        return torch.device("cpu") if self.cpu_stands_in else torch.device("cuda", torch.cuda.current_device())

    def new_queue(self, sequencer: Sequencer, device: torch.device, is_channel: bool = False) -> "Queue":
        from smalti.distributed.gpu.kernels import Kernels
        from smalti.distributed.gpu.queue import Queue

        if self._kernels is None:
            self._kernels = Kernels(self._options.bundle)
        self._used.add(device)
        size = self._options.gpu_staging_bytes
        with torch.inference_mode(False):
            return Queue(
                sequencer, device, self._kernels, min(size, _CHANNEL_BYTES) if is_channel else size, is_channel
            )

    def synchronize(self) -> None:
        """A rank that left with calls still queued would fail them for the others."""
        for device in list(self._used):
            with suppress(RuntimeError):
                torch.get_device_module(device).synchronize(device)

    def mark(self, tensor: Tensor) -> Any:
        """An event after which another stream may use a GPU tensor."""
        if not tensor.is_cuda:
            return None
        if torch.cuda.is_current_stream_capturing():
            raise UsageError("a send or receive is matched on the host, so it cannot be captured in a graph")
        return torch.cuda.current_stream(tensor.device).record_event()

    def copy(self, source: Tensor, target: Tensor, events: Iterable[Any]) -> None:
        """It is done when this returns."""
        stream = torch.get_device_module(target.device).Stream(target.device) if target.is_cuda else None
        with torch.cuda.stream(stream), torch.inference_mode():
            for event in filter(None, events):
                event.wait(stream)
            target.copy_(source.reshape(target.shape))
        if stream:
            stream.synchronize()


def save_kernels(
    path: str | os.PathLike[str],
    targets: Iterable[str] | str | None = None,
    reductions: Iterable[str] = ("float32.sum", "bfloat16.sum", "float16.sum"),
) -> None:
    """Build the GPU collectives' kernels into a bundle for `Options(bundle=)`. Other reductions are compiled on use."""
    from smalti.distributed.gpu import kernels

    kernels.save(path, targets, list(reductions))
