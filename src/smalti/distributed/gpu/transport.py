"""What a board and a wire share: a rank's words on the device, and a call's steps as the host queues them."""

import abc
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from smalti.distributed.calls import Attempt
from smalti.distributed.control.messages import Member, View
from smalti.distributed.control.node import Node
from smalti.distributed.data.plane import Plane, Reduction
from smalti.distributed.gpu import programs
from smalti.distributed.gpu.kernels import REDUCTIONS, Kernels
from smalti.distributed.operands import is_dense, label
from smalti.distributed.symmetric import as_tensor
from smalti.distributed.words import device_of
from smalti.runtime import dtypes, views

_ALIGNMENT = 16  # of the kernels' vector accesses
# Kernels have no clock that all back ends share, so a wait counts its polls. The CPU only stands in.
_POLLS_A_SECOND = {"cpu": 2e7, "cuda": 3e6}


def mask_of(ranks: Sequence[int] | Mapping[int, object]) -> int:
    """As an int64."""
    mask = sum(1 << rank for rank in ranks)
    return mask - (mask >> 63 << 64)


def ranks_in(mask: int) -> list[int]:
    return [rank for rank in range(programs.MOST_RANKS) if mask >> rank & 1]


def flat(tensor: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.stride() != (1,):
        tensor = tensor.as_strided((tensor.numel(),), (1,))
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


@lru_cache
def stored_type(reduction: Reduction) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, REDUCTIONS[reduction.kernel].partition(".")[0])
    return dtype


@lru_cache(maxsize=4096)
def digest_of(text: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)


class Fault(NamedTuple):
    status: int
    ranks: list[int]
    digest: int  # of this rank's first call that failed


class Transport(abc.ABC):
    """A plane whose steps are only queued. Its lists follow the stamp's ranks, which include the absent ones."""

    def __init__(self, node: Node, device: torch.device, kernels: Kernels) -> None:
        self.node, self.device, self.kernels = node, device, kernels
        self.members: dict[int, Member] = {}
        self.is_captured = False
        self.seconds = math.inf
        self.words = torch.zeros(programs.WORDS, dtype=torch.int64, device=device)
        page = torch.zeros(programs.PAGE_WORDS, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu")
        self.page = page.numpy()
        self.page_on_device = self.tensor_at(page.data_ptr(), "int64", page.shape, (1,), page)

    def tensor_at(
        self, address: int, dtype: str, shape: Sequence[int], strides: Sequence[int], owner: object
    ) -> Tensor:
        place = device_of(self.device).key
        return as_tensor(views.View(address, place, dtypes.key_of(dtype), len(shape), (*shape,), (*strides,)), owner)

    def write(self, values: Mapping[int, int]) -> None:
        """The device must be idle, as for `read`."""
        words = self.words[: programs.HISTORY].cpu()
        words[list(values)] = torch.tensor(list(values.values()), device="cpu")
        self.words[: programs.HISTORY].copy_(words)

    def read(self) -> list[int]:
        return self.words[: programs.HISTORY].tolist()

    def polls(self, seconds: float) -> int:
        return int(min(seconds, 1e9) * _POLLS_A_SECOND[self.device.type]) + 1

    def set_timeout(self, seconds: float) -> None:
        """For the calls that follow on the current stream."""
        self.seconds = seconds
        self.words[programs.PATIENCE].fill_(self.polls(seconds))

    def fault(self) -> Fault:
        """With a status of 0, the ranks are those that the device has gone on without."""
        words = self.read()
        return Fault(words[programs.STATUS], ranks_in(words[programs.CULPRITS]), words[programs.DIGEST])

    @abc.abstractmethod
    def start(self, attempt: Attempt, members: dict[int, Member], rank: int) -> None:
        """Part of a call on the host that all members make, with their devices idle."""

    @abc.abstractmethod
    def close(self) -> None: ...

    # What the node tells it, on the control thread

    @abc.abstractmethod
    def freeze(self) -> dict[str, int]: ...

    @abc.abstractmethod
    def install(self, view: View | None) -> None:
        """With no view, this rank is out of the job."""


class QueuedAttempt(Attempt):
    """The stamp of a queued call. What cannot be written in one last step is written only if no step has failed."""

    __slots__ = ("_ask_host", "longest", "needs", "steps", "strict", "transport")

    def __init__(
        self,
        transport: Transport,
        ranks: tuple[int, ...],
        ticket: int,
        text: bytes,
        ask_host: Callable[[bytes, Sequence[int]], dict[int, list[int]]],
    ) -> None:
        super().__init__(cast(Plane, transport), ranks, ticket, text, 0.0)
        self.transport, self._ask_host = transport, ask_host
        self.needs = 0
        self.strict = False
        self.steps = 0
        self.longest = 0  # elements of the longest part that any two ranks exchange, where they have compared sizes

    def share(self, numbers: Sequence[int]) -> dict[int, list[int]]:
        table = self._ask_host(self.label, numbers)
        self.longest = max(map(max, table.values()))
        return table

    def compares_in_passing(self, count: int) -> bool:
        self.label = label(f"{self.label.decode()} of {count} elements")
        return True

    def stand_in(self, tensor: Tensor) -> Tensor:
        self._later.append((tensor, stand_in := torch.empty_like(tensor)))
        return stand_in

    def writable(self, tensor: Tensor, at_once: bool) -> Tensor:
        return tensor if at_once and not tensor.data_ptr() % _ALIGNMENT else self.stand_in(tensor)

    def commit(self) -> None:
        if not self._later:
            return
        words = self.transport.words
        with torch.inference_mode():
            for tensor, value in reversed(self._later):  # a stand-in may have a stand-in
                if not tensor.numel():
                    continue
                if value is not None and is_dense(tensor) and is_dense(value) and not tensor.data_ptr() % _ALIGNMENT:
                    self.transport.kernels["deliver"](flat(tensor), aligned(flat(value)), words)
                else:
                    new = torch.zeros_like(tensor) if value is None else value
                    tensor.copy_(torch.where(words[programs.STATUS] == 0, new, tensor))
