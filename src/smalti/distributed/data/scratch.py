"""Private memory in which results wait until their call is decided.

Touching fresh pages costs more than the copy does, so the process keeps some blocks for later calls.
"""

import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

KEPT_BYTES = 256 << 20
ALIGNMENT = 64
_SMALL_BYTES = 64 << 10
_GRAIN = 2 << 20

_kept: list[Tensor] = []  # the most recently used last
_lock = threading.Lock()


def new_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def round_up(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit


def forget() -> None:
    with _lock:
        _kept.clear()


def _block(size: int) -> Tensor:
    with _lock:
        if fitting := [(block.nbytes, index) for index, block in enumerate(_kept) if block.nbytes >= size]:
            return _kept.pop(min(fitting)[1])
    memory = mmap.mmap(-1, round_up(size, _GRAIN), flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Scratch:
    """The memory of one step. If the step fails, none of it is reused: an abandoned engine may still write there."""

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []

    def __enter__(self) -> "Scratch":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None and self._blocks:
            with _lock:
                _kept.extend(block for block in self._blocks if block.nbytes <= KEPT_BYTES)
                while sum(block.nbytes for block in _kept) > KEPT_BYTES:
                    del _kept[0]
        self._blocks.clear()

    def take(self, size: int) -> Tensor:
        if size <= _SMALL_BYTES:
            return new_bytes(size)
        self._blocks.append(_block(size))
        return self._blocks[-1][:size]

    def take_each(self, sizes: Sequence[int]) -> list[Tensor]:
        return carve(self.take(sum(map(round_up, sizes))), sizes)


def carve(block: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Aligned pieces of these sizes, one after the other."""
    starts = accumulate(map(round_up, sizes), initial=0)
    return [block[start : start + size] for start, size in zip(starts, sizes, strict=False)]
