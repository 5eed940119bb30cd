"""Buffers as NumPy arrays, with a record of which elements depend on memory that nothing wrote."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from smalti.ir import Buffer, numeric
from smalti.ir.checking import is_readable

Array: TypeAlias = NDArray[Any]
Key: TypeAlias = tuple[Any, ...]  # all slices, or all integers and arrays of integers
Marks: TypeAlias = Any  # for each element 0, or the number of an unwritten buffer that it depends on; None if all 0
Marked: TypeAlias = tuple[numeric.Value, Marks]


def join(first: Marks, second: Marks) -> Marks:
    if first is None or second is None:
        return second if first is None else first
    return np.maximum(first, second)


def bits(values: Array) -> Array:
    """For comparing: NaN equals itself."""
    return values.view(f"u{values.dtype.itemsize}")


class Memory:
    """What a buffer and its views share. `grain` is the smallest element among them, in bytes."""

    def __init__(self, data: Array, grain: int, mark: int = 0) -> None:
        self.data = data
        self.grain = grain
        self.cells = data.nbytes // grain
        self.marks = np.full(self.cells if mark else 0, mark, np.uint16)
        self.marked = bool(self.marks.size)

    @staticmethod
    def fresh(buffer: Buffer, copies: tuple[int, ...], grain: int, mark: int) -> "Memory":
        """On-chip memory. In a debugger, what is unwritten shows as NaN or -1."""
        shape = (*copies, *buffer.extents)
        raw = np.full(math.prod(shape) * buffer.dtype.bytes, 1 if buffer.dtype.kind == "bool" else 0xFF, np.uint8)
        return Memory(raw.view(numeric.numpy_dtype(buffer.dtype)).reshape(shape), grain, mark)


class Tile:
    """A memory with the shape and dtype of one buffer. A local buffer has a first dimension for its owners."""

    def __init__(self, buffer: Buffer, memory: Memory, shape: tuple[int, ...]) -> None:
        self.buffer = buffer
        self.memory = memory
        self.data = memory.data
        if buffer.base or shape != memory.data.shape:
            self.data = memory.data.reshape(-1).view(numeric.numpy_dtype(buffer.dtype)).reshape(shape)
        self.width = buffer.dtype.bytes // memory.grain
        self.marks = memory.marks.reshape(*shape, self.width) if memory.marks.size else memory.marks

    def as_row(self) -> "Tile":
        """A tile with no dimensions, with one instead, so that arrays can index it."""
        return Tile(self.buffer, self.memory, (1,))

    def read(self, key: Key) -> Marked:
        if not self.memory.marked:
            return self.data[key], None
        marks = self.marks[..., 0][key] if self.width == 1 else self.marks[key].max(-1)
        return self.data[key], marks.copy() if marks.any() else None

    def write(self, key: Key, value: Array, marks: Marks) -> None:
        self.data[key] = value
        self.mark(key, marks)

    def mark(self, key: Key, marks: Marks) -> None:
        if self.memory.marks.size and (marks is not None or self.memory.marked):
            for part in range(self.width):
                self.marks[..., part][key] = 0 if marks is None else marks
            self.memory.marked = self.buffer.scope == "global" or bool(self.memory.marks.any())

    def cells(self, key: Key) -> Array:
        """The number of each element within the memory."""
        if key and isinstance(key[0], slice):
            key = np.ix_(*[np.arange(part.start, part.stop) for part in key])
        position = 0
        for part, extent in zip(key, self.data.shape, strict=True):
            position = position * extent + part
        return np.asarray(position * self.width)

    def name(self, cell: int) -> str:
        """An element as the user would write it."""
        indices = np.unravel_index(cell // self.width, self.data.shape)
        return f"{self.buffer.name}[{', '.join(map(str, indices))}]" if indices else self.buffer.name


def array_at(address: int, buffer: Buffer, shape: Sequence[int], steps: Sequence[int], known: Sequence[Array]) -> Array:
    """The tensor at a raw address. It must lie within the `known` array that it starts in, or else in mapped memory."""
    dtype = numeric.numpy_dtype(buffer.dtype)
    if 0 in shape:
        return np.empty(shape, dtype)
    size = (1 + sum((extent - 1) * step for extent, step in zip(shape, steps, strict=True))) * dtype.itemsize
    ends = [end for start, end in map(np.lib.array_utils.byte_bounds, known) if start <= address < end]
    if ends and address + size > max(ends):
        raise ValueError(f"takes {size} bytes, and the tensor that it points into has {max(ends) - address} left")
    if not ends and not (is_readable(address) and is_readable(address + size - 1)):
        raise ValueError(f"is at {address:#x}, which is not in this process's CPU memory")
    raw = np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)
    return np.ndarray(shape, dtype, raw, strides=[step * dtype.itemsize for step in steps])
