"""Copies by the tensor memory accelerator."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import boxes
from smalti.compiler.analysis.boxes import Boxes
from smalti.compiler.analysis.staging import staged_boxes, turned_tiling, warp_tiling
from smalti.compiler.lowering.loops import lower_parallel
from smalti.compiler.lowering.memory import Memory, ThreadGroup
from smalti.compiler.targets import Tiling
from smalti.compiler.targets.tensor_cores import ROWS
from smalti.ir import Body, Expr, Region, Statement, build, index, values


def lower_tma(copy: ir.Copy, group: ThreadGroup, memory: Memory, meeting: Callable[[], Body]) -> Body:
    """`meeting` gives a barrier for the group."""
    if copy.staging_buffer and len(copy.staging_buffer.shape) == 3:
        return tuple(_store_in_bands(copy, copy.staging_buffer, group, memory, meeting()))
    if copy.staging_buffer:
        return _staged_store(copy, copy.staging_buffer, group, memory)
    if copy.barrier and copy.source.buffer.scope == "global":
        return build.when(values.equal(group.thread, 0), _load(copy, memory))
    plan = boxes.of_copy(copy, memory.kernel)
    assert isinstance(plan, Boxes)

    def store(number: Expr) -> Body:
        return (ir.TensorStore(plan.map, *_place(plan, number, copy.target, copy.source, memory)),)

    body = *build.repeat("box", math.prod(plan.counts), store), ir.Commit("store")
    return build.when(values.equal(group.thread, 0), body)


def _load(copy: ir.Copy, memory: Memory) -> Body:
    """A last tile that is cut short has a lower box. Blocks that multiply as one must load equally much."""
    if 0 not in copy.clipped or copy.paired:
        return _load_boxes(copy, memory)
    dim, rows = copy.source.dims[0], copy.target.shape[0]
    start, size = copy.source.start[dim], copy.source.buffer.shape[dim]
    last = replace(copy, multicast=1, height=index.maximum(size - 1, 0) % rows + 1)
    is_last = values.less(index.maximum(size - rows, 0), start)
    return build.when(is_last, _load_boxes(last, memory), _load_boxes(copy, memory))


def _load_boxes(copy: ir.Copy, memory: Memory) -> Body:
    plan, barrier = boxes.of_copy(copy, memory.kernel, copy.multicast), copy.barrier
    assert isinstance(plan, Boxes) and barrier
    share, across = math.prod(plan.counts) // copy.multicast, index.lift(plan.counts[-1] if plan.counts else 1)
    blocks, size = (1 << copy.multicast) - 1 if copy.multicast > 1 else 0, plan.bytes * (1 + copy.paired)
    inside = across  # of the boxes that lie side by side
    if 1 in copy.clipped and not copy.paired:
        room = copy.source.buffer.shape[-1] - copy.source.start[-1]
        inside = index.minimum(index.maximum(index.ceildiv(room, plan.box[-1]), 1), across)

    def load(number: Expr) -> Body:
        number += memory.kernel.blocks[0] % copy.multicast * share
        place = _place(plan, number, copy.source, copy.target, memory)
        loading = ir.TensorLoad(plan.map, *place, barrier, blocks, copy.paired)
        return build.when(values.less(number % across, inside), [loading])

    places = zip(memory.kernel.blocks, memory.kernel.cluster, strict=False)
    expects = values.all_of(values.equal(block % side, 0) for block, side in places if copy.paired)
    return *build.when(expects, [ir.ExpectTx(barrier, size // across * inside)]), *build.repeat("box", share, load)


def _place(
    plan: Boxes, number: ir.Index, tensor: Region, tile: Region, memory: Memory
) -> tuple[tuple[Expr, ...], Region]:
    """A box's corner in the tensor, and its run of shared memory."""
    offsets = plan.offsets(number)
    start = memory.shared(tile.buffer).offset(tile.element(offsets), swizzled=False)
    return plan.corner(tensor.element(offsets)), Region.at(memory.flat(tile.buffer), start, count=math.prod(plan.box))


def _staged_store(copy: ir.Copy, staging_buffer: ir.Buffer, group: ThreadGroup, memory: Memory) -> Body:
    """Each warp sends its own strips of an accumulator, a box at a time, so no warp waits for another."""
    total = copy.source.buffer
    tiling, plan = (
        warp_tiling(memory.fragment(total)),
        staged_boxes(copy, staging_buffer, memory.shared(staging_buffer)),
    )
    assert tiling and isinstance(plan, Boxes)
    _, slots, _, width = staging_buffer.extents
    lane = group.thread % memory.chip.warp
    one_warp, leads = ThreadGroup(lane, memory.chip.warp, index.lift(0)), values.equal(lane, 0)
    across, box = tiling.columns // width, (index.lift(ROWS), index.lift(width))

    def send(number: Expr) -> Iterator[Statement]:
        strip, column = number // across, number % across * width
        tile = Region(
            staging_buffer, (group.warp, number % slots, index.lift(0), index.lift(0)), (index.lift(1),) * 2 + box
        )
        # Every warp has the same registers for its box as the first warp has for its own.
        filling = ir.Copy(
            Region(total, (tiling.top(0, strip), column), box), tile, layout=Tiling((ROWS, width), 1, 1).total()
        )
        corner = copy.target.element(
            (tiling.top(group.warp, strip), column + group.warp // tiling.warps_m * tiling.columns)
        )
        yield from build.when(leads, [ir.WaitGroup("store", slots - 1)])
        yield ir.Barrier("warp")
        yield from lower_parallel(build.as_loop(replace(filling, span=copy.span)), one_warp, memory)
        yield ir.Fence("proxy")
        yield ir.Barrier("warp")
        sent = ir.TensorStore(plan.map, *_place(plan, 0, replace(copy.target, start=corner), tile, memory))
        yield from build.when(
            leads, [*build.when(_keeps(copy, tiling.top(group.warp, strip)), [sent]), ir.Commit("store")]
        )

    active = values.less(group.warp, tiling.warps_m * tiling.warps_n)
    return build.when(active, build.repeat("box", tiling.strips * across, send))


def _store_in_bands(
    copy: ir.Copy, staging_buffer: ir.Buffer, group: ThreadGroup, memory: Memory, meeting: Body
) -> Iterator[Statement]:
    """All warps fill a slot with a band of a transposed accumulator's rows, and some send a box of it each."""
    total, (slots, height, columns) = copy.source.buffer, staging_buffer.extents
    tiling = turned_tiling(memory.fragment(total))
    plan = staged_boxes(copy, staging_buffer, memory.shared(staging_buffer))
    assert tiling and isinstance(plan, Boxes)
    layout = Tiling((columns, height), tiling.warps_m, 1).total().mapped((height, columns), (1, 0))
    counts, zero = (height // ROWS, columns // plan.box[1]), index.lift(0)
    sends = values.all_of(
        (values.equal(group.thread % memory.chip.warp, 0), values.less(group.warp, math.prod(counts)))
    )
    down, across = map(index.multiply, index.unflatten(group.warp % math.prod(counts), counts), plan.box)
    bands = total.extents[0] // height

    def send(band: Expr) -> Iterator[Statement]:
        slot = Region(staging_buffer, (band % slots, zero, zero), (index.lift(1), *staging_buffer.shape[1:]))
        filling = ir.Copy(Region(total, (band * height, zero), slot.extent[1:]), slot, layout=layout, span=copy.span)
        tensor = replace(copy.target, start=copy.target.element((band * height + down, across)))
        box = replace(slot, start=(band % slots, down, across))
        sent = ir.TensorStore(plan.map, *_place(plan, 0, tensor, box, memory))
        yield from lower_parallel(build.as_loop(filling), group, memory)
        yield ir.Fence("proxy")
        yield from build.when(sends, [ir.WaitGroup("store", slots - 2)] * (bands > slots))  # for the next band's slot
        yield from meeting
        yield from build.when(sends, [*build.when(_keeps(copy, band * height + down), [sent]), ir.Commit("store")])

    yield from build.when(sends, [ir.WaitGroup("store")])  # for those of the tile before
    yield from meeting
    yield from build.repeat("band", bands, lambda band: build.when(_keeps(copy, band * height), send(band)))


def _keeps(copy: ir.Copy, row: Expr) -> Expr:
    return ir.TRUE if copy.height is None else values.less(row, copy.height)
