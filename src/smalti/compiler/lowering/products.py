"""Gemms, as wgmma, mma.sync or MFMA instructions."""

from collections.abc import Callable, Iterable, Iterator

from smalti import ir
from smalti.compiler.analysis.gemms import tiling_of
from smalti.compiler.layout import FragmentLayout
from smalti.compiler.layout.shared import PERIOD
from smalti.compiler.lowering.loops import lower_parallel
from smalti.compiler.lowering.memory import Memory, ThreadGroup
from smalti.compiler.targets import tensor_cores
from smalti.compiler.targets.tensor_cores import COLUMNS, GROUP_WARPS, ROWS
from smalti.ir import Body, Buffer, Expr, Index, Matrix, Region, Statement, Var, build, index, values
from smalti.ir.dtypes import UINT32

_SWIZZLE_MODES = {(128, 32): 1, (128, 16): 2, (64, 16): 4, (32, 16): 6}  # by its bytes, and its pieces'
_UNIT = 16  # a descriptor counts in these many bytes
_WINDOW = 1 << 18  # the addresses that a descriptor can hold; above them lies the block's place in its cluster
_DEEP, _AT_ONCE = 8, 2  # steps of a gemm that may stay a loop, and those in each of its turns


def lower_gemm(gemm: ir.Gemm, group: ThreadGroup, memory: Memory) -> Body:
    tiling = tiling_of(gemm)
    takes_part = values.less(group.warp, tiling.warps_m * tiling.warps_n)
    empty = [ir.Commit("gemm")] * (memory.chip.wgmma and not gemm.wait)  # a later wait counts groups, even empty ones
    counted = in_whole_warpgroups(empty, group)
    if tiling.instruction != "wgmma":
        return *build.when(takes_part, _mma(gemm, group, memory)), *counted
    return build.when(takes_part, _wgmma(gemm, group, memory), counted)


def in_whole_warpgroups(body: Iterable[Statement], group: ThreadGroup) -> Body:
    """The warps that are left over have no gemms in flight, and may not commit or await any."""
    whole, rest = divmod(group.count, tensor_cores.GROUP_THREADS)
    return build.when(values.less(group.warp, whole * GROUP_WARPS) if rest else ir.TRUE, body)


def pins(regions: tuple[Region, ...]) -> Iterator[Statement]:
    fragments = dict.fromkeys(region.buffer for region in regions if region.buffer.scope == "fragment")
    return (ir.Pin(Region.whole(buffer)) for buffer in fragments)


def _wgmma(gemm: ir.Gemm, group: ThreadGroup, memory: Memory) -> Iterator[Statement]:
    tiling, dtype = tiling_of(gemm), gemm.a.buffer.dtype
    depth, chunk = tensor_cores.depth(dtype), tiling.chunk
    top = group.warp % tiling.warps_m // GROUP_WARPS * GROUP_WARPS * ROWS
    edge = group.warp // tiling.warps_m % tiling.warps_n * tiling.columns

    def one(step: Expr, strip: Expr, piece: Expr, width: int) -> Body:
        row, k, column = strip * tiling.warps_m * ROWS, step * depth, piece * chunk
        left: ir.Descriptor | Region
        if gemm.a.buffer.scope == "fragment":
            left = memory.run(gemm.a.buffer, (row, k), depth // 2)
        else:
            left = descriptor(gemm.a, gemm.a.element(top + row, k), 1, memory)
        right = descriptor(gemm.b, gemm.b.element(k, edge + column), 0, memory)
        keep = values.any_of((values.less(0, step), values.negate(gemm.clear)))
        sums = memory.run(gemm.accumulator.buffer, gemm.accumulator.element(row, column), width // 2)
        return (ir.Wgmma(left, right, sums, keep),)

    def issued(width: int) -> Body:
        def layer(step: Expr) -> Body:
            return build.repeat("part", tiling.strips * pieces, lambda at: one(step, at // pieces, at % pieces, width))

        return ir.Fence("gemm"), *build.repeat("k", gemm.a.shape[1] // depth, layer), ir.Commit("gemm")

    def chosen(height: Expr, widths: range) -> Body:
        """The branches cost nothing that shows, even in each step of a loop."""
        lower, upper = widths[: len(widths) // 2], widths[len(widths) // 2 :]
        if not lower:
            return issued(upper[0])
        return build.when(values.less(lower[-1], height), chosen(height, upper), chosen(height, lower))

    pieces = tiling.columns // chunk
    yield from pins(gemm.effects().reads)
    if gemm.height is not None and gemm.accumulator.dims == (1, 0) and chunk == gemm.accumulator.shape[1]:
        widest = gemm.height.high  # a program with less than half of that to do would take a smaller tile
        yield from chosen(gemm.height, range(widest, widest // 2 - 1, -ROWS)[::-1])
    else:
        yield from issued(chunk)
    if gemm.wait:
        yield ir.WaitGroup("gemm")
        yield from pins(gemm.effects().writes)


def descriptor(operand: Matrix, corner: tuple[Expr, ...], k: int, memory: Memory) -> ir.Descriptor:
    """The stride steps over 8 rows, or 4 of double pieces. If rows run along k, the leading field steps by panels."""
    layout, flat = memory.shared(operand.buffer), memory.flat(operand.buffer)
    transposed = operand.dims[k] != len(layout.shape) - 1
    leading = layout.shape[-2] * layout.swizzle // _UNIT if transposed else 1
    low = address_field(operand.buffer, corner, memory) + (leading << 16)
    stride = PERIOD * layout.swizzle // layout.piece
    return ir.Descriptor(low, stride | _SWIZZLE_MODES[layout.swizzle, layout.piece] << 29, flat, transposed)


def address_field(tile: Buffer, element: tuple[Expr, ...], memory: Memory) -> Expr:
    layout, base = memory.shared(tile), ir.Address(memory.flat(tile), (index.lift(0),), True) % _WINDOW // _UNIT
    return base + layout.offset(element, swizzled=False) * layout.element_bytes // _UNIT


def lower_scaled(gemm: ir.BlackwellGemm, group: ThreadGroup, memory: Memory) -> Body:
    tiling = tiling_of(gemm)
    return build.when(values.less(group.warp, tiling.warps_m * tiling.warps_n), _mma(gemm, group, memory))


def _mma(gemm: ir.Gemm | ir.BlackwellGemm, group: ThreadGroup, memory: Memory) -> Iterator[Statement]:
    tiling, total = tiling_of(gemm), gemm.accumulator.buffer
    depth, width = tensor_cores.depth(gemm.a.buffer.dtype), tiling.narrowest
    tiles = tiling.columns // width

    def layer(step: Expr) -> Iterator[Statement]:
        left, k = gemm.a.buffer, step * depth
        if left.scope != "fragment":
            left, moves = _fetch(gemm.a, 1, k, tiling.left(left.dtype, depth), group, memory)
            yield from moves
        right, moves = _fetch(gemm.b, 0, k, tiling.right(gemm.b.buffer.dtype), group, memory)
        yield from moves
        scales, moves = _fetch_scales(gemm, step, group, memory) if isinstance(gemm, ir.BlackwellGemm) else ((), ())
        yield from moves

        def one(part: Expr) -> Body:
            row, column, zero = tiling.top(0, part // tiles), part % tiles * width, index.lift(0)
            a = memory.run(left, (row, k if left is gemm.a.buffer else zero), ROWS * depth // tiling.lanes)
            b = memory.run(right, (zero, column), depth * width // tiling.lanes)
            sums = memory.run(total, gemm.accumulator.element(row, column), ROWS * width // tiling.lanes)
            if isinstance(gemm, ir.Gemm):
                return (ir.Mma(a, b, sums),)
            return (
                ir.Mma(a, b, sums, tuple(map(build.load, scales, (part // tiles, part % tiles))), gemm.scale_block),
            )

        yield from build.repeat("part", tiling.strips * tiles, one)

    registers = memory.flat(total)
    yield from build.when(gemm.clear, build.repeat("r", registers.count, lambda at: [build.store(registers, (at,), 0)]))
    steps = -(-gemm.a.shape[1] // depth)
    if memory.flat_products or steps < _DEEP or steps % _AT_ONCE or gemm.a.buffer.scope == "fragment":
        yield from build.repeat("k", steps, layer)
        return

    def several(group: Expr) -> Body:
        return build.repeat("k", _AT_ONCE, lambda step: layer(group * _AT_ONCE + step))

    yield from build.repeat("group", steps // _AT_ONCE, several, "rolled")


def _fetch(
    operand: Matrix, k: int, start: Index, layout: FragmentLayout, group: ThreadGroup, memory: Memory
) -> tuple[Buffer, Body]:
    """Load one instruction's depth of a shared operand, whose dimension `k` is padded with zeros."""
    held = build.allocate(f"{operand.buffer.name}_held", operand.buffer.dtype, layout.shape, "fragment")
    memory.layouts[held] = layout

    def step(point: tuple[Var, ...]) -> Body:
        place = [at + (start if dim == k else 0) for dim, at in enumerate(point)]
        value = build.load(operand.buffer, *operand.element(*place))
        inside = values.less(place[k], operand.shape[k])
        return (build.store(held, point, values.select(inside, value, values.const(0, held.dtype))),)

    registers = memory.flat(held)
    moves = lower_parallel(build.parallel(layout.shape, step, layout), group, memory)
    if operand.rounds:
        moves += build.repeat(
            "r", registers.count, lambda at: [build.store(registers, (at,), values.tf32(build.load(registers, at)))]
        )
    return held, moves


def _fetch_scales(
    gemm: ir.BlackwellGemm, step: Expr, group: ThreadGroup, memory: Memory
) -> tuple[tuple[Buffer, ...], Body]:
    """For one instruction's depth, a word for each of a warp's strips, and one for each 8 of its columns."""
    tiling, lane = tiling_of(gemm), group.thread % memory.chip.warp
    k, edge = step * tensor_cores.DEPTH_BYTES * gemm.codes_in(gemm.a), group.warp // tiling.warps_m * tiling.columns

    def fetch(scales: ir.Scales, count: int, row_of: Callable[[Expr], Expr]) -> tuple[Buffer, Body]:
        held = memory.registers(f"{scales.words.buffer.name}_held", UINT32, count)

        def one(at: Expr) -> Body:
            element, byte = scales.place(row_of(at), k)
            word = values.apply(
                "shr", (values.cast(build.load(scales.words.buffer, *element), UINT32), byte * 8), UINT32
            )
            if scales.granularity > gemm.scale_block:  # all the instruction's blocks have this one
                word = values.apply(
                    "mul", (values.apply("and", (word, index.lift(255)), UINT32), index.lift(0x101)), UINT32
                )
            return (build.store(held, (at,), word),)

        return held, build.repeat("scale", count, one)

    left = fetch(gemm.scales[0], tiling.strips, lambda strip: tiling.top(group.warp, strip) + lane % 2 * 8 + lane // 4)
    right = fetch(gemm.scales[1], tiling.columns // COLUMNS, lambda tile: edge + tile * COLUMNS + lane // 4)
    return (left[0], right[0]), left[1] + right[1]
