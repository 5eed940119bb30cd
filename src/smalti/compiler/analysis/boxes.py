"""Cutting a copy between global and shared memory into boxes that TMA can move."""

import math
from dataclasses import dataclass, replace

from smalti import ir
from smalti.compiler.layout import SharedLayout
from smalti.compiler.layout.shared import LONGEST_SIDE, PERIOD, PIECE
from smalti.ir import Expr, Index, Region, index

_MOST_DIMS = 5
COORDINATES = 1 << 31  # a call is refused if a dynamic dimension of a tensor map is as long


@dataclass(frozen=True, slots=True)
class Boxes:
    """The copy's shape is covered by `counts` boxes along each of its dimensions, each of extents `box`."""

    map: ir.TensorMap
    dims: tuple[int, ...]  # the tensor's dimensions that the map has, innermost first
    box: tuple[int, ...]
    counts: tuple[int, ...]
    height: Expr | None = None  # the rows that each box has, if the launcher chooses them

    @property
    def bytes(self) -> Expr:
        """Of all the boxes."""
        return index.product((*self.map.box, *self.counts, self.map.dtype.bytes))

    def offsets(self, number: Index) -> tuple[Expr, ...]:
        """Where a box starts within the copy."""
        sides: tuple[Index, ...] = self.box if self.height is None else (self.height, *self.box[1:])
        return tuple(at * side for at, side in zip(index.unflatten(number, self.counts), sides, strict=True))

    def trimmed(self, rows: Expr, dim: int) -> "Boxes":
        """For only so many rows of a matrix, which run along this dimension of the tensor."""
        height = rows if self.counts[0] == 1 else index.ceildiv(rows, self.counts[0] * PERIOD) * PERIOD
        height = index.minimum(height, self.box[0])
        box = tuple(height if each == dim else side for each, side in zip(self.dims, self.map.box, strict=True))
        return replace(self, map=replace(self.map, box=box), height=height)

    def corner(self, element: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The 32-bit coordinates of a tensor's element. One too far out to fit is just as far outside the tensor."""
        clamped = (index.maximum(index.minimum(element[dim], COORDINATES - 1), -COORDINATES) for dim in self.dims)
        return tuple(ir.values.cast(at, ir.dtypes.INT32) for at in clamped)


def cut(tensor: Region, tile: Region, layout: SharedLayout, parts: int = 1, pads: bool = False) -> Boxes | str:
    """Boxes whose number is a multiple of `parts`, or the reason why there are none."""
    if tensor.buffer.dtype is not tile.buffer.dtype and not pads:
        return "it converts its elements"
    if reason := _tensor_obstacle(tensor, tile):
        return reason
    box = _largest_box(tile, layout)
    if math.prod(tile.shape) // math.prod(box) % parts:
        outer = next((dim for dim, side in enumerate(box) if side > 1), 0)
        if box[outer] % parts:
            return "its tile does not divide among the blocks"
        box[outer] //= parts
    if reason := _tile_obstacle(tile, layout, box):
        return reason
    source, size = tensor.buffer, tensor.buffer.dtype.bytes
    sides = dict(zip(tensor.dims, box, strict=True))
    dims = tuple(dim for dim in reversed(range(len(source.shape))) if dim in sides or not _is_trivial(tensor, dim))
    strides = tuple(source.steps[dim] * size for dim in dims[1:])
    if len(dims) > _MOST_DIMS:
        return f"{source.name} has more than {_MOST_DIMS} dimensions"
    if not all(index.is_multiple(stride, PIECE) and stride.high > 0 <= stride.low for stride in strides):
        return f"the rows of {source.name} are not known to be multiples of {PIECE} bytes apart"
    shape, extents = tuple(source.shape[dim] for dim in dims), tuple(sides.get(dim, 1) for dim in dims)
    counts = tuple(extent // side for extent, side in zip(tile.shape, box, strict=True))
    return Boxes(
        ir.TensorMap(
            source.root,
            source.dtype,
            shape,
            strides,
            tuple(map(index.lift, extents)),
            layout.swizzle,
            pads=pads,
            piece=layout.piece,
        ),
        dims,
        tuple(box),
        counts,
    )


def _is_trivial(tensor: Region, dim: int) -> bool:
    return index.constant(tensor.buffer.shape[dim]) == 1 and index.constant(tensor.start[dim]) == 0


def _tensor_obstacle(tensor: Region, tile: Region) -> str:
    source = tensor.buffer
    last, size = len(source.shape) - 1, source.dtype.bytes
    if source.root.address is not None:
        return f"{source.name} is made from a pointer"
    if tensor.dims[-1:] != (last,) or tile.dims[-1] != len(tile.start) - 1 or index.constant(source.steps[last]) != 1:
        return "its rows are not contiguous"
    if not all(index.is_multiple(part * size, PIECE) for part in (tensor.start[last], source.shape[last])):
        return f"its rows in {source.name} are not known to start and end on multiples of {PIECE} bytes"
    if not all(extent.high > 0 and extent.low < COORDINATES for extent in source.shape):
        return f"{source.name} is empty, or has a dimension too long for 32 bits"
    return ""


def _largest_box(tile: Region, layout: SharedLayout) -> list[int]:
    """A box fills shared memory densely, so it grows along a dimension only if it spans all the inner ones."""
    box: list[int] = []
    spans = True
    for dim in reversed(range(len(tile.start))):
        extent, is_last = tile.extents[dim], dim == len(tile.start) - 1
        limit = min(LONGEST_SIDE, layout.panel if is_last else extent) if spans else 1
        side = max(side for side in range(1, limit + 1) if extent % side == 0)
        spans = spans and side == (layout.panel if is_last else layout.shape[dim])
        if dim == len(tile.start) - 2:
            spans = spans and layout.panel == layout.shape[-1]
        if extent > 1:
            box.insert(0, side)
    return box


def _tile_obstacle(tile: Region, layout: SharedLayout, box: list[int]) -> str:
    size = layout.element_bytes
    if box[-1] * size % PIECE or (layout.swizzle and box[-1] != layout.panel):
        return f"the rows of its tile are not a multiple of {layout.swizzle or PIECE} bytes"
    numbers = [ir.Var.ranging("box", extent // side) for extent, side in zip(tile.shape, box, strict=True)]
    corner = tile.element(tuple(number * side for number, side in zip(numbers, box, strict=True)))
    return "" if index.is_multiple(layout.offset(corner, False) * size, layout.alignment) else "its tile is not aligned"


def of_copy(copy: ir.Copy, kernel: ir.Kernel, parts: int = 1) -> Boxes | str:
    """The boxes of a copy between a tensor and a shared tile, in either direction."""
    loading = copy.source.buffer.scope == "global"
    tensor, tile = (copy.source, copy.target) if loading else (copy.target, copy.source)
    if (tensor.buffer.scope, tile.buffer.scope) != ("global", "shared"):
        return "it is not between global and shared memory"
    if loading and tensor.buffer in kernel.safe_values:
        return f"{tensor.buffer.name} has a safe value, and TMA pads with zeros"
    if not loading and not all(index.proves_ordered(0, start) for start in tensor.start):
        return "it may start at a negative index"
    layout = kernel.layouts[tile.buffer]
    assert isinstance(layout, SharedLayout)
    plan = cut(tensor, tile, layout, parts, copy.pads)
    if isinstance(plan, str):
        return plan
    plan = replace(plan, map=replace(plan.map, rounds=copy.rounds))
    return plan.trimmed(copy.height, tensor.dims[0]) if loading and copy.height is not None else plan
