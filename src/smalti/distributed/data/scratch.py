"""Private memory in which results wait until their call is decided.

Touching fresh pages costs more than the copy does, so the process keeps some blocks for later calls.
"""

import mmap
import threading
from contextlib import suppress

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
    """The memory of one step."""

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []

    def __enter__(self) -> "Scratch":
        return self

    def __exit__(self, *_: object) -> None:
        if self._blocks:
            with _lock:
                _kept.extend(block for block in self._blocks if _SMALL_BYTES < block.nbytes <= KEPT_BYTES)
                while sum(block.nbytes for block in _kept) > KEPT_BYTES:
                    del _kept[0]
        self._blocks.clear()

    def address(self, size: int) -> int:
        """Of so many aligned bytes, which last as long as the step."""
        self._blocks.append(new_bytes(size) if size <= _SMALL_BYTES else _block(size))
        return self._blocks[-1].data_ptr()
