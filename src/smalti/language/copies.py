"""Copies and fills, and how the two sides of a copy are matched."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from smalti import ir
from smalti.ir import index, values
from smalti.language import buffers, codes, hints, layouts, loops, narrow, scalars, sharing, tracer, vectors
from smalti.language.buffers import Slice, Tile, show_shape
from smalti.language.scalars import Number
from smalti.language.tracer import fail

Point = tuple[ir.Expr, ...]
Write = Callable[[Point, ir.Expr], ir.Body]
Via = Literal["any", "threads", "async", "tma"]
_ONE = index.lift(1)

_HELD_BY_A_THREAD, _HELD_BY_A_BLOCK = 256, 1 << 16  # elements


@dataclass(frozen=True)
class Side:
    """A region, and the dimensions of it that a loop runs over."""

    tile: Tile
    region: ir.Region
    dims: tuple[int, ...]

    @staticmethod
    def squeezed(tile: Tile, region: ir.Region) -> Side:
        return Side(tile, region, tuple(dim for dim, extent in enumerate(region.extent) if extent is not _ONE))

    @property
    def buffer(self) -> ir.Buffer:
        return self.region.buffer

    @property
    def extents(self) -> Point:
        return tuple(self.region.extent[dim] for dim in self.dims)

    def at(self, point: Point) -> Point:
        return self.region.element(point, self.dims)

    def resized(self, extents: Iterable[ir.Expr]) -> Side:
        new = dict(zip(self.dims, extents, strict=True))
        extent = tuple(new.get(dim, old) for dim, old in enumerate(self.region.extent))
        return Side(self.tile, ir.Region(self.buffer, self.region.start, extent), self.dims)

    def reaching(self, other: Side) -> Side:
        """A global slice that only the tensor's edge cuts short is as good as one of full length."""
        if self.buffer.scope != "global" or other.buffer.scope == "global":
            return self
        extents = []
        for dim, wanted in zip(self.dims, other.extents, strict=True):
            start, extent, size = self.region.start[dim], self.region.extent[dim], self.buffer.shape[dim]
            cut = start + extent is index.minimum(start + wanted, size) or extent is index.minimum(wanted, size - start)
            to_the_edge = index.proves_ordered(size, start + extent) and not index.proves_ordered(wanted + 1, extent)
            extents.append(wanted if cut or to_the_edge else extent)
        return self.resized(extents)


def _borrow(corner: ir.Region, other: ir.Region) -> ir.Region:
    """A corner takes the other side's extents, aligned to its last dimensions."""
    extents, rank = list(other.extent), len(corner.start)
    while len(extents) > rank and _ONE in extents:
        extents.remove(_ONE)
    if len(extents) > rank:
        fail(
            f"{corner.buffer.name} has {rank} dimensions, too few for a tile of shape {show_shape(other.extent)}",
            "Give both sides the same shape, with a slice or T.reshape.",
        )
    return ir.Region(corner.buffer, corner.start, (_ONE,) * (rank - len(extents)) + tuple(extents))


def pair(source: Slice, target: Slice, what: str = "copy") -> tuple[Side, Side]:
    """The two sides with as many dimensions each. Their extents differ only where a slice is short or dynamic."""
    first, second = source.box(), target.box()
    if source.is_element:
        first = _borrow(first, second)
    elif target.is_element:
        second = _borrow(second, first)
    left, right = Side.squeezed(source.tile, first), Side.squeezed(target.tile, second)
    if len(left.dims) != len(right.dims):  # a slice may be one element long by chance
        left, right = _widened(left, source, right), _widened(right, target, left)
    mismatched = len(left.dims) != len(right.dims) or any(
        _clashes(*extents, source, target) for extents in zip(left.extents, right.extents, strict=True)
    )
    if mismatched:
        fail(
            f"cannot {what} shape {show_shape(first.extent)} of {first.buffer.name} "
            f"to shape {show_shape(second.extent)} of {second.buffer.name}",
            "Slice the sides to the same shape. Dimensions of extent 1 do not count.",
        )
    return left.reaching(right), right.reaching(left)


def _widened(side: Side, part: Slice, other: Side) -> Side:
    """The side with as many dimensions as the other, if those of extent 1 make that up."""
    sliced = [dim for dim, extent in enumerate(part.extents) if extent is not None and dim not in side.dims]
    missing = len(other.dims) - len(side.dims)
    if not missing or len(sliced) != missing or (part.is_whole and all(isinstance(n, ir.Const) for n in other.extents)):
        return side
    return Side(side.tile, side.region, tuple(sorted((*side.dims, *sliced))))


def _clashes(given: ir.Expr, room: ir.Expr, source: Slice, target: Slice) -> bool:
    if given is room or not (isinstance(given, ir.Const) and isinstance(room, ir.Const)):
        return False
    if source.is_whole and target.is_whole:
        return True
    if target.tile.buffer.scope == "global" and source.tile.buffer.scope != "global":
        return False
    return given.value > room.value


def _span_of_both(left: Side, right: Side, fills: bool) -> Point:
    """The extents to loop over: static ones where a side has any."""
    extents: list[ir.Expr] = []
    for given, room in zip(left.extents, right.extents, strict=True):
        options = (room,) if fills else (given, room)
        sizes = [option for option in options if isinstance(option, ir.Const)]
        extents.append(
            min(sizes, key=lambda size: size.low) if sizes else _bounded(options, (left, right), len(extents))
        )
    return tuple(extents)


def _bounded(options: Point, sides: tuple[Side, ...], position: int) -> ir.Expr:
    """A static bound on a dynamic extent: the size of an on-chip buffer that holds it."""
    sizes = [side.buffer.shape[side.dims[position]].low for side in sides if side.buffer.scope != "global"]
    least = index.minimum(options[0], options[-1])
    return index.lift(min(least.high, *sizes)) if sizes else least


def _inside(point: Point, side: Side) -> ir.Expr:
    return values.all_of(map(values.less, point, side.extents))


def each_pair(left: Side, right: Side, write: Write, alone: bool, fills: bool = False, layout: Any = None) -> None:
    """Loop over what both sides hold. If it `fills`, the rest of the right side gets the left one's safe value."""
    is_own = alone or tracer.current().parallel is not None
    is_moved = left.buffer.root is right.buffer.root and (left.region, left.dims) != (right.region, right.dims)
    most = tuple(extent.high for extent in _span_of_both(left, right, fills))
    if is_moved and 1 < math.prod(most) <= (_HELD_BY_A_THREAD if is_own else _HELD_BY_A_BLOCK) and not left.tile.narrow:
        left = _read_first(left, most, is_own)

    def body(point: Point) -> ir.Body:
        value, present = left.tile.loaded(left.at(point)), _inside(point, left)
        if fills and present is not ir.TRUE:
            value, present = values.select(present, value, left.tile.safe_value()), ir.TRUE
        return ir.build.when(values.all_of((present, _inside(point, right))), write(right.at(point), value))

    extents = _span_of_both(left, right, fills)
    if is_own and is_moved and (left.buffer, left.dims) == (right.buffer, right.dims):
        loops.spread(extents, lambda point: body(_against_the_shift(left, right, extents, point)), True, in_order=True)
    else:
        loops.spread(extents, body, alone, layouts.thread_map(layout, extents))


def _read_first(side: Side, shape: tuple[int, ...], is_own: bool) -> Side:
    """A copy of a side in registers, for a move within one buffer, which may write what it has yet to read."""
    scope: ir.expr.Scope = "local" if is_own else "fragment"
    held = ir.build.allocate(f"{side.buffer.name}_held", side.buffer.dtype, shape, scope, tracer.here())

    def step(point: Point) -> ir.Body:
        return ir.build.when(_inside(point, side), [ir.build.store(held, point, side.tile.loaded(side.at(point)))])

    loops.spread(held.shape, step, is_own)
    return Side(Tile(held), ir.Region.whole(held), tuple(range(len(shape)))).resized(side.extents)


def _against_the_shift(source: Side, target: Side, extents: Point, point: Point) -> Point:
    """The order in which a move that is too long to hold reads each element of its buffer before it writes it."""
    rises = (values.less(source.region.start[dim], target.region.start[dim]) for dim in source.dims)
    return tuple(values.select(up, size - 1 - at, at) for up, size, at in zip(rises, extents, point, strict=True))


def each_element(part: Slice, value: Number, write: Write, alone: bool) -> None:
    """Loop over a slice with one value."""
    side, item = Side.squeezed(part.tile, part.box()), part.tile.convert(value)
    if item.loads:
        item = tracer.current().let("value", item)
    part.tile.touch(not alone)
    extents = _span_of_both(side, side, fills=True)
    loops.spread(extents, lambda point: ir.build.when(_inside(point, side), write(side.at(point), item)), alone)


def is_each_threads(*regions: ir.Region) -> bool:
    """Whether threads name different slices of memory, which each must then go through by itself."""
    if any(region.buffer.scope == "fragment" for region in regions):
        require_shared(*regions)
    return any(sharing.differs(*_bounds(region)) for region in regions)


def require_shared(*regions: ir.Region) -> None:
    for region in regions:
        sharing.require_shared(f"this slice of {region.buffer.name}", *_bounds(region))


def _bounds(region: ir.Region) -> Point:
    address = region.buffer.root.address
    return *region.start, *region.extent, *([] if address is None else [address])


def move(
    source: Slice, target: Slice, via: Via, barrier: ir.Region | None = None, layout: Any = None, multicast: int = 1
) -> bool:
    """Copy, and say whether that is one operation on whole tiles."""
    left, right = pair(source, target)
    alone = "local" in (left.buffer.scope, right.buffer.scope) or (source.is_element and target.is_element)
    alone = alone or (via != "tma" and is_each_threads(left.region, right.region))
    source.tile.touch(not alone)
    target.tile.touch(not alone)
    fills = left.buffer.scope == "global" != right.buffer.scope
    extents = _span_of_both(left, right, fills)
    is_box = all(
        isinstance(extent, ir.Const) and extent.value > 0 and index.proves_ordered(extent, limit)
        for side in (left, right)
        for extent, limit in zip(extents, side.extents, strict=True)
    )
    is_plain = right.tile.narrow in ("", left.tile.narrow) and all(s.tile.memory is s.buffer for s in (left, right))
    if is_box and is_plain and not alone and not tracer.current().parallel:
        regions = left.resized(extents).region, right.resized(extents).region
        thread_map = layouts.thread_map(layout, extents)
        tracer.emit(ir.Copy(*regions, via, barrier, multicast, layout=thread_map, span=tracer.here()))
        return True

    def by_elements() -> None:
        if not (is_box and (_packed(left, right, extents, alone) or _unpacked(left, right, extents, via, alone))):
            each_pair(left, right, _writer(left, right, via), alone, fills, layout)

    if is_box and not alone and not tracer.current().parallel and (sides := _among_codes(left, right, extents, via)):
        whole = ir.Copy(*sides, via, barrier, multicast, pads=right.tile.narrow == narrow.UNPACKED)
        _, otherwise = tracer.current().collect(by_elements)
        tracer.emit(ir.If(tracer.launch().codes[right.buffer].is_used, (whole,), otherwise))
    else:
        by_elements()
    return False


def _among_codes(left: Side, right: Side, extents: Point, via: Via) -> tuple[ir.Region, ir.Region] | None:
    """The two sides of a copy that would leave a shared tile of float4 as its tensor has it."""
    tensor, tile, is_padded = _of_whole_bytes(left, extents), right.buffer, right.tile.narrow == narrow.UNPACKED
    if not tensor or any(narrow.FORMATS.get(side.tile.narrow) is not narrow.FLOAT4 for side in (left, right)):
        return None
    if tile.scope != "shared" or tile.base or right.dims[-1] != len(tile.shape) - 1 or tile.extents[-1] % 2:
        return None
    widths = tile.shape[-1], extents[-1], left.buffer.shape[-1], left.region.start[-1], right.region.start[-1]
    if is_padded and not (via == "tma" and all(index.is_multiple(each, codes.PADDED_WIDTH) for each in widths)):
        return None
    other = tracer.launch().codes.setdefault(tile, codes.Codes.of(tile, is_padded))
    source = codes.halved(left.resized(extents).region, tensor.memory)
    target = codes.halved(right.resized(extents).region, other.buffer)
    return (source, target) if source and target else None


def _writer(left: Side, right: Side, via: Via) -> Write:
    """Values that have the target's narrow type already need no rounding to it."""
    if left.tile.narrow and left.tile.narrow == right.tile.narrow and right.tile.memory is right.buffer:
        return lambda at, value: (ir.build.store(right.buffer, at, value),)
    return lambda at, value: right.tile.stored(at, value, via == "async")


def _of_whole_bytes(side: Side, extents: Point) -> narrow.Encoded | None:
    """The tensor, if it has 4-bit elements and a box of these extents shares no byte with its surroundings."""
    tile, start = side.tile, side.region.start
    if not (isinstance(tile, narrow.Encoded) and tile.per_byte == 2 and side.dims[-1:] == (len(start) - 1,)):
        return None
    return tile if index.is_multiple(start[-1], 2) and index.is_multiple(extents[-1], 2) else None


def _unpacked(left: Side, right: Side, extents: Point, via: Via, alone: bool) -> bool:
    """Bring 4-bit elements to shared memory as they lie, so that TMA and pipelines can, and widen them from there."""
    tile = _of_whole_bytes(left, extents)
    if (
        not tile
        or right.buffer.scope != "shared"
        or via not in ("any", "threads")
        or alone
        or tracer.current().parallel
    ):
        return False
    source = codes.halved(left.resized(extents).region, tile.memory)
    assert source
    shape = (*extents[:-1], extents[-1] // 2)
    held = ir.build.allocate(f"{right.buffer.name}_codes", tile.memory.dtype, shape, "shared", tracer.here())
    tracer.emit(ir.Copy(source, ir.Region.whole(held), via, span=tracer.here()))

    def step(point: Point) -> ir.Body:
        return _writer(left, right, via)(right.at(point), tile.loaded(point, held))

    loops.spread(extents, step, alone)
    return True


def _packed(left: Side, right: Side, extents: Point, alone: bool) -> bool:
    """Copy into 4-bit elements a byte at a time."""
    if not (tile := _of_whole_bytes(right, extents)):
        return False

    def step(point: Point) -> ir.Body:
        even, odd = ((*point[:-1], point[-1] * 2 + half) for half in (0, 1))
        return tile.stored_together(right.at(even), [left.tile.loaded(left.at(each)) for each in (even, odd)])

    loops.spread((*extents[:-1], extents[-1] // 2), step, alone)
    return True


def copy(
    src: Any,
    dst: Any,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    loop_layout: Any = None,
    *,
    prefer_instruction: str | None = None,
    annotations: Any = None,
) -> None:
    """dst = src, cast. Each side is a whole buffer, a slice, or the corner of a box as large as the other side."""
    source, target = buffers.part_of(src, "the source of T.copy"), buffers.part_of(dst, "the target of T.copy")
    hints.refuse(annotations, "barrier", "dst_block", "emit_arrive")
    via: Via = "threads" if hints.keyword(annotations, "disable_tma", disable_tma) else "any"
    move(source, target, via, layout=hints.keyword(annotations, "parallel_loop_layout", loop_layout))


def assign(target: Slice, value: Any) -> None:
    """`target[a:b] = value`, which each thread does alone."""
    if isinstance(value, vectors.Vector):
        vectors.assign(target, value)
        return
    if not isinstance(value, Slice | Tile):
        each_element(target, value, target.tile.stored, alone=True)
        return
    source = buffers.part_of(value, "the value")
    left, right = pair(source, target)
    source.tile.touch()
    target.tile.touch()
    each_pair(left, right, right.tile.stored, alone=True)


def fill(buffer: Any, value: Number, annotations: Any = None) -> None:
    """Set every element of a buffer or a slice."""
    part = buffers.part_of(buffer, "what T.fill or T.clear sets")
    if part.tile.buffer.scope == "tmem":
        held = ir.build.allocate(f"{part.tile.name}_held", part.tile.buffer.dtype, part.box().extent, "fragment")
        fill(Tile(held), value)
        move(Tile(held).whole(), part, "any")
        return
    each_element(part, value, part.tile.stored, alone=part.tile.buffer.scope == "local" or is_each_threads(part.box()))


def clear(buffer: Any, annotations: Any = None) -> None:
    fill(buffer, 0)


def transpose(src: Any, dst: Any, annotations: Any = None) -> None:
    """dst[j, i] = src[i, j]."""
    source, target = buffers.part_of(src, "the source"), buffers.part_of(dst, "the target")
    left, right = (Side.squeezed(part.tile, part.box()) for part in (source, target))
    if len(left.dims) > 2 or left.extents != right.extents[::-1]:
        fail(
            f"shape {show_shape(right.extents)} is not the transpose of {show_shape(left.extents)}",
            "Give two matrices, the second with its extents swapped.",
        )
    require_shared(left.region, right.region)
    source.tile.touch(together=True)
    target.tile.touch(together=True)
    each_pair(Side(left.tile, left.region, left.dims[::-1]), right, right.tile.stored, alone=False)


def im2col(
    img: Tile,
    col: Any,
    nhw_step: Number,
    c_step: Number,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Load one tile of an NHWC image's patch matrix, whose rows are (n, oh, ow) and whose columns are (kh, kw, c)."""
    image, target = buffers.part_of(img, "the image").tile.buffer, buffers.part_of(col, "the tile")
    side = Side(target.tile, region := target.box(), tuple(range(len(region.start)))[-2:])
    if len(image.shape) != 4 or image.scope != "global" or len(side.dims) != 2:
        fail("T.im2col takes a global image of shape (N, H, W, C) and a matrix", "Check the first two arguments.")
    steps = [scalars.without_loads(scalars.as_index(number)) for number in (nhw_step, c_step)]
    size, hop, gap, border = (scalars.as_index(number) for number in (kernel, stride, dilation, pad))
    count, *plane, channels = image.shape
    outputs = [(extent + border * 2 - gap * (size - 1) - 1) // hop + 1 for extent in plane]

    def step(point: Point) -> ir.Body:
        row, column = (
            number * extent + offset for number, extent, offset in zip(steps, side.extents, point, strict=True)
        )
        item, *place = index.unflatten(row, (count, *outputs))
        *tap, channel = index.unflatten(column, (size, size, channels))
        y, x = (at * hop + offset * gap - border for at, offset in zip(place, tap, strict=True))
        present = values.less(column, size * size * channels)
        value = values.select(present, ir.Load(image, (item, y, x, channel)), values.const(0, image.dtype))
        return side.tile.stored(side.at(point), value)

    target.tile.touch(together=True)
    loops.spread(side.extents, step, alone=False)
