"""TMA: copies of boxes between global and shared memory.

The bytes move when the copy is issued. That they may really move at any time until it is awaited is left to the race
checks, in which the copy is an agent of its own.
"""

import math
from collections.abc import Iterator

import numpy as np

from smalti import ir
from smalti.simulate.chips import WINDOW
from smalti.simulate.convergence import ConvergentGroup, Step
from smalti.simulate.expressions import Expressions
from smalti.simulate.lanes import Array
from smalti.simulate.mbarriers import Reference, peer
from smalti.simulate.memory import Tensor
from smalti.simulate.moves import require
from smalti.simulate.places import GLOBAL_HOLDER, Global, Shared
from smalti.simulate.races import Engine

PIECE = 16
"""The bytes that a swizzle keeps together."""

_TILE_ALIGNMENT = 128
_GAP = 0xDB  # what lies between padded codes


def swizzled(addresses: Array, span: int, piece: int = PIECE) -> Array:
    """A piece's place in its row of `span` bytes is XORed with the address's bits from 7 up."""
    return addresses ^ (addresses >> 7 & span // piece - 1) * piece if span else addresses


class _Box:
    """The two sides of a TMA copy."""

    def __init__(self, statement: ir.TensorLoad | ir.TensorStore, expressions: Expressions) -> None:
        self.map = described = statement.map
        tile, tensor = expressions.place(statement.tile.buffer), expressions.place(described.tensor)
        assert isinstance(tile, Shared) and isinstance(tensor, Global)
        self.tile, self.tensor, self.size = tile, tensor, described.dtype.bytes
        self.start = expressions.element(statement.tile.start)
        self.corner = [expressions.index(position) for position in statement.corner]
        self.lowest = -(1 << 31) if isinstance(statement, ir.TensorLoad) else 0  # of a corner
        self.shape = [int(expressions.constant(extent)) for extent in described.shape]
        if isinstance(statement, ir.TensorStore):  # it writes whole pieces, even past the end of a row
            self.shape[0] += -self.shape[0] % (PIECE // self.size)
        self.strides = [self.size, *(int(expressions.constant(stride)) for stride in described.strides)]
        self.box = [int(expressions.constant(side)) for side in described.box]
        self.bytes, row = math.prod(self.box) * self.size, self.box[0] * self.size << described.pads
        self.room = self.bytes << described.pads  # in shared memory
        is_paddable = row == 128 and self.shape[0] % 64 == 0 and not any(each % 32 for each in self.strides[1:])
        require(is_paddable or not described.pads, statement, "TMA pads only rows of 128 codes, aligned to 32 bytes")
        fits = len(self.box) <= 5 and all(0 < extent <= 256 for extent in self.box) and row % PIECE == 0
        fits &= described.piece == PIECE or (described.swizzle, described.piece) == (128, 2 * PIECE)
        require(fits and described.swizzle in (0, row), statement, "TMA cannot take this box")

    def in_shared(self, group: ConvergentGroup) -> Array:
        """The offsets of the box's pieces, in order."""
        tile, index = self.tile, int(np.ravel(self.start(group))[0])
        tile.check_bounds(group, index, self.room // tile.size)
        tile.check_alignment(group, tile.window(index), _TILE_ALIGNMENT)
        return swizzled(tile.window(index) + np.arange(0, self.room, PIECE), self.map.swizzle, self.map.piece) - WINDOW

    def in_global(self, group: ConvergentGroup) -> tuple[Tensor, Array, Array]:
        """The tensor, which of the box's elements lie in it, and the offsets of those."""
        name, address = self.tensor.name, int(np.ravel(self.tensor.address(group, 0))[0])
        corner = [int(np.ravel(position(group))[0]) for position in self.corner]
        if any(value % PIECE for value in (address, corner[0] * self.size, *self.strides[1:])):
            problem = (
                f"TMA needs the address and strides of {name}, and the start of a box, to be multiples of 16 bytes"
            )
            raise group.fault("alignment", problem)
        if min(self.shape) < 1 or not all(self.lowest <= position < 1 << 31 for position in corner):
            raise group.fault("bounds", f"TMA cannot reach {corner} in {name}, whose extents are {self.shape}")
        addresses, inside = np.array(address), np.array(True)
        for start, count, extent, stride in [*zip(corner, self.box, self.shape, self.strides, strict=True)][::-1]:
            positions = start + np.arange(count)
            addresses = addresses[..., None] + positions * stride
            inside = inside[..., None] & (positions >= 0) & (positions < extent)
        addresses = addresses[inside]
        for tensor in self.tensor.tensors:
            if not tensor.outside(addresses, self.size).any():
                return tensor, inside.ravel(), addresses - tensor.origin
        raise group.fault("bounds", f"the tensor map of {name} leads outside it")


def issuers(group: ConvergentGroup) -> Iterator[tuple[ConvergentGroup, Array]]:
    """Each lane makes its own copy. Gives the lane, and what it knows."""
    count, block = group.lanes.count, group.block
    for lane in range(count):
        one = group if count == 1 else group.only(np.arange(count) == lane)
        yield one, block.cluster.clocks.clock(one.lanes.ids + block.first)


def load(statement: ir.TensorLoad, expressions: Expressions) -> Iterator[Step]:
    box, reference = _Box(statement, expressions), Reference(statement.barrier, expressions)
    ranks = [rank for rank in range(statement.blocks.bit_length()) if statement.blocks >> rank & 1]

    def issue(group: ConvergentGroup, clock: Array) -> None:
        ((_, index),) = reference.positions(group)
        blocks = [peer(group, rank) for rank in ranks] or [group.block]
        told = [peer(group, block.rank & ~1) for block in blocks] if statement.paired else blocks
        mbarriers = [reference.find(group, index, block, by_tma=True) for block in told]
        tensor, inside, offsets = box.in_global(group)
        reader = Engine(group, box.tensor.name, mbarriers[0].column, clock, 0)
        found, marks = tensor.memory.read(reader, offsets, box.size, GLOBAL_HOLDER)
        raw, poison = _fill(_to_tf32(found) if box.map.rounds else found, inside), None
        if marks is not None:
            poison = box.tensor.named(group, _fill(marks, inside))
        if box.map.pads:
            raw, poison = _with_gaps(raw, _GAP), None if poison is None else _with_gaps(poison, 0)
        pieces = box.in_shared(group)
        for block, mbarrier in zip(blocks, mbarriers, strict=True):
            writer = Engine(group, box.tile.name, mbarrier.column, clock, 0)
            block.shared.write(writer, pieces, raw, box.tile.holder, poison)
            block.owed[mbarrier.column] = block.launch.time.now, group.site, f"this TMA load fills its {box.tile.name}"
            mbarrier.add_bytes(group, -box.bytes)

    def step(group: ConvergentGroup) -> None:
        for one, clock in issuers(group):
            issue(one, clock)

    yield step


def _with_gaps(pieces: Array, filler: int) -> Array:
    return np.pad(pieces.reshape(-1, PIECE // 2), ((0, 0), (0, PIECE // 2)), constant_values=filler)


def _to_tf32(elements: Array) -> Array:
    """Rows of the four bytes of a float32, rounded to nearest with ties to even."""
    bits = np.ascontiguousarray(elements).view(np.uint32)
    nearest = (bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000
    return np.where(np.isnan(bits.view(np.float32)), np.uint32(0x7FFFE000), nearest).view(np.uint8)


def _fill(elements: Array, inside: Array) -> Array:
    """The box in pieces, with zeros outside the tensor."""
    if len(elements) == len(inside):
        return elements.reshape(-1, PIECE)
    whole = np.zeros((len(inside), elements.shape[1]), np.uint8)
    whole[inside] = elements
    return whole.reshape(-1, PIECE)


def store(statement: ir.TensorStore, expressions: Expressions) -> Iterator[Step]:
    box, columns = _Box(statement, expressions), expressions.launch.columns

    def issue(group: ConvergentGroup, clock: Array) -> None:
        block, name = group.block, box.tile.name
        column = columns.store + block.first + int(group.lanes.ids[0])
        reader = Engine(group, name, column, clock, 0)
        raw, poison = block.shared.read(reader, box.in_shared(group), PIECE, box.tile.holder)
        block.owed[column] = block.launch.time.now, group.site, f"this TMA store has read its {name}"
        tensor, inside, offsets = box.in_global(group)
        if (poison := box.tile.named(group, poison)) is not None:
            stored = poison.reshape(-1, box.size)[inside]
            if stored.any():
                raise group.refuse_poison(stored.reshape(1, -1), f"what is stored to {tensor.name}")
        if not tensor.array.flags.writeable:
            raise group.fault("bounds", f"this writes to {tensor.name}, which is read-only")
        landing = column - columns.store + columns.landing if columns.landing < columns.gemm else columns.never
        writer = Engine(group, tensor.name, landing, clock, 0)
        tensor.memory.write(writer, offsets, raw.reshape(-1, box.size)[inside], GLOBAL_HOLDER, None)

    def step(group: ConvergentGroup) -> None:
        for one, clock in issuers(group):
            issue(one, clock)

    yield step
