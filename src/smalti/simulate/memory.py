"""Shared and global memory: bytes, who wrote them and with what poison, and their race checks."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from smalti import ir
from smalti.errors import ArgumentError
from smalti.simulate.handoff import Message
from smalti.simulate.lanes import Array
from smalti.simulate.races import Actor, Shadow
from smalti.simulate.registers import FRESH

PAGE = 4096
WIDEST = 16
"""The bytes of the widest access."""


class Memory:
    """Accesses are rows: `width` bytes at each of some offsets, which are multiples of `width`.

    Buffers of different lifetimes share bytes, so `state` says for each byte which buffer wrote it last (its holder,
    in the low 8 bits; 0 is none), and above that its poison. Memory that the caller filled has no state.
    """

    def __init__(self, raw: Array, state: Array | None, shadow: Shadow | None = None) -> None:
        self.raw, self.state, self.shadow = raw, state, shadow
        self.is_common = False  # whether several ranks reach it
        # What releasing atomics have left, by offset, and by the rank that it is for (None is all).
        self.messages: dict[tuple[int, int | None], Message] = {}

    def poison(self, rows: Array, width: int, holder: int) -> Array | None:
        if self.state is None:
            return None
        state = self.state.reshape(-1, width).take(rows, axis=0)
        if not np.count_nonzero(state != holder):
            return None
        return np.where(state & 255 == holder, state.astype(np.uint16) >> 8, FRESH).astype(np.uint8)

    def mark(self, rows: Array, width: int, holder: int, poison: Array | None) -> None:
        if self.state is not None:
            self.state.reshape(-1, width)[rows] = holder if poison is None else poison.astype(np.uint16) << 8 | holder

    def peek(self, offsets: Array, width: int, holder: int) -> tuple[Array, Array | None]:
        """The bytes and their poison, with no check for races."""
        rows = offsets // width
        return self.raw.reshape(-1, width).take(rows, axis=0), self.poison(rows, width, holder)

    def read(self, actor: Actor, offsets: Array, width: int, holder: int) -> tuple[Array, Array | None]:
        if self.shadow:
            self.shadow.read(actor, self.shadow.cells(offsets, width))
        return self.peek(offsets, width, holder)

    def write(self, actor: Actor, offsets: Array, raw: Array, holder: int, poison: Array | None) -> None:
        assert self.shadow
        width, cell = raw.shape[1], self.shadow.cell
        rows = offsets // width
        old, old_poison = self.peek(offsets, width, holder)
        changed = old != raw
        if poison is not None or old_poison is not None:
            was, now = (False if marks is None else marks != 0 for marks in (old_poison, poison))
            changed = np.where(was | now, was != now, changed)
            if old_poison is not None:
                changed |= old_poison == FRESH
        winners = self.shadow.write(actor, self.shadow.cells(offsets, width), _by_cell(changed, cell))
        self.raw.reshape(-1, width)[rows] = raw
        self.mark(rows, width, holder, poison)
        if winners is not None:
            self._settle(actor, offsets, raw, holder, poison, winners)

    def _settle(
        self, actor: Actor, offsets: Array, raw: Array, holder: int, poison: Array | None, winners: Array
    ) -> None:
        """Lanes that write one element at once must agree. If any of them writes poison, that may be what stays."""
        width = raw.shape[1]
        if poison is not None:
            tainted = poison.any(axis=1)
            self.mark(offsets[tainted] // width, width, holder, poison[tainted])
        kept, kept_poison = self.peek(offsets, width, holder)
        differs = kept != raw if kept_poison is None else (kept != raw) & (kept_poison == 0)
        for row in np.flatnonzero(differs.any(axis=1))[:1]:
            raise actor.race("write", int(row), int(winners[row, 0]), "writes another value")


def _by_cell(flags: Array, cell: int) -> Array:
    """From a flag for each byte, whether each cell has any."""
    if cell > 8:
        return flags.view(np.uint64).any(axis=1, keepdims=True)  # type: ignore[return-value]
    return flags.view(f"u{cell}") != 0  # type: ignore[no-any-return]


@dataclass(frozen=True, slots=True)
class Tensor:
    """An argument or a workspace. Addresses are the host's own, so pointers that the caller takes are good."""

    name: str
    array: Array
    memory: Memory
    origin: int  # the address of the memory's first byte
    address: int  # of element 0
    low: int
    high: int

    def outside(self, addresses: Array, width: int) -> Array:
        """Which accesses leave the tensor, or fall between its rows."""
        outside: Array = (addresses < self.low) | (addresses > self.high - width)
        array = self.array
        if array.size and not array.flags.forc:
            dims = sorted((abs(step), n) for step, n in zip(array.strides, array.shape, strict=True) if step and n > 1)
            reach = np.cumsum([array.itemsize, *((n - 1) * step for step, n in dims)])
            if all(inner <= step for inner, (step, _) in zip(reach, dims, strict=False)):  # no element is there twice
                rest = addresses[:, None] - self.low + np.arange(0, width, array.itemsize)
                for step, n in reversed(dims):
                    rest = rest - np.minimum(rest // step, n - 1) * step
                outside |= (rest >= array.itemsize).any(axis=1)
        return outside


@dataclass(slots=True)
class Extent:
    """The addresses of some arrays that overlap."""

    low: int
    high: int
    arrays: list[Array]

    @property
    def origin(self) -> int:
        return self.low // WIDEST * WIDEST

    def overlaps(self, other: Extent | Tensor) -> bool:
        return self.low < other.high and other.low < self.high

    def memory(self, fresh: bool) -> Memory:
        # Rounding out to whole rows takes in a few foreign bytes, which the bounds checks keep from being touched.
        size = -(-(self.high - self.origin) // WIDEST) * WIDEST
        raw = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(self.origin)), np.uint8)
        return Memory(raw, np.zeros(size, np.uint8) if fresh else None)


def page_at(address: int) -> Tensor:
    """A page of the process that a raw address reaches, outside the tensors of the call."""
    memory = Extent(address, address + PAGE, []).memory(fresh=False)
    memory.shadow = Shadow(PAGE, 1)
    return Tensor(f"the page at {address:#x}", memory.raw, memory, address, address, address, address + PAGE)


def extents(arrays: Iterable[Array]) -> list[Extent]:
    found: list[Extent] = []
    for array in sorted(arrays, key=byte_bounds):
        low, high = byte_bounds(array)
        if not found or low >= found[-1].high:
            found.append(Extent(low, low, []))
        found[-1].high = max(found[-1].high, high)
        found[-1].arrays.append(array)
    return found


def arrays_of(program: ir.Program, values: Mapping[str, Any]) -> dict[ir.Buffer | ir.Var, Array]:
    return {
        thing: array
        for thing in (*program.parameters, *program.workspaces)
        if isinstance(array := values.get(thing.name), np.ndarray)
        and (isinstance(thing, ir.Buffer) or thing in program.pointers)
    }


def global_tensors(
    program: ir.Program, values: Mapping[str, Any], common: Sequence[tuple[Extent, Memory]]
) -> dict[ir.Buffer | ir.Var, Tensor]:
    """The tensors of a call. Those that overlap share one memory, which may be one that other ranks reach too."""
    given, tensors = arrays_of(program, values), {}
    fresh = {*program.outputs, *(each for each in program.workspaces if not each.zeroed)}
    for own in extents(given.values()):
        things = [thing for thing, array in given.items() if any(array is each for each in own.arrays)]
        found = next((pair for pair in common if pair[0].overlaps(own)), None)
        extent, memory = found or (own, own.memory(fresh.issuperset(things)))
        if own.low < extent.low or own.high > extent.high:
            raise ArgumentError(f"{things[0].name} lies only partly in an array that the ranks share")
        for thing in things:
            array = given[thing]
            (low, high), address = byte_bounds(array), array.__array_interface__["data"][0]
            tensors[thing] = Tensor(thing.name, array, memory, extent.origin, address, low, high if array.size else low)
    return tensors
