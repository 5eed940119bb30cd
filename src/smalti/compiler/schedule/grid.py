"""Which block does which tile of the user's grid, and in what order."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import boxes, resources
from smalti.compiler.analysis.context import Context
from smalti.compiler.schedule import slices
from smalti.compiler.schedule.rings import Fill, roles, work
from smalti.ir import Body, Expr, Statement, Var, index, values, walk

_MOST_BLOCKS = (1 << 31) - 2
_MOST_ACROSS = 65535  # along y and z
_TYPICAL_SIZE = 4096  # stands for a dynamic size in guesses
_PANEL = 8
_PAIR = 2


def arrange_blocks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give the kernel a grid of one dimension, unless the hardware's own order will do."""
    if kernel.cluster != (1, 1, 1):
        return kernel
    loads = _repeated_loads(kernel)
    panel = kernel.panel or ((_PANEL, "row") if _share_both_ways(loads, kernel) else None)
    uneven = _uneven_axes(kernel)
    backwards = [axis for axis, grows in uneven.items() if grows]
    kernel, paired = _pair(kernel, loads, bool(uneven), context)
    persists = _persists(kernel, bool(uneven), context)
    is_large = any(extent.high > _MOST_ACROSS for extent in kernel.grid[1:])
    if not (backwards or persists or is_large or paired is not None or (panel and len(kernel.grid) > 1)):
        return kernel
    tiles = index.product(index.maximum(extent, 0) for extent in kernel.grid)
    most = index.minimum(tiles, _MOST_BLOCKS)

    def name_blocks(tile: Expr) -> Iterator[Statement]:
        grid = [_narrow(extent // _PAIR if axis == paired else extent) for axis, extent in enumerate(kernel.grid)]
        for axis, place in enumerate(_places(tile if paired is None else tile // _PAIR, grid, panel)):
            place = place * _PAIR + tile % _PAIR if axis == paired else place
            place = kernel.grid[axis] - 1 - place if axis in backwards else place
            yield ir.Let(kernel.blocks[axis], values.cast(place, kernel.blocks[axis].dtype))

    cluster = 1 if paired is None else _PAIR
    stride = index.maximum(ir.PROCESSORS // cluster, 1) * cluster
    count = index.minimum(most, stride) if persists else tiles
    block = Var.ranging("block", index.minimum(count, _MOST_BLOCKS))

    def once(body: Body) -> Body:
        return *name_blocks(block), *body

    def looping(body: Body) -> Body:
        tile, turns = (
            Var.ranging("tile", most),
            index.minimum(index.maximum(most - block - 1, 0) // stride + 1, _MOST_BLOCKS),
        )
        turn = Var.ranging("turn", turns)
        naming = ir.Let(tile, values.cast(block + turn * stride, tile.dtype))
        return (ir.For(turn, index.lift(0), turns, (naming, *name_blocks(tile), *body), "blocks"),)

    body = _in_each_role(kernel, looping if persists else once)
    count += index.minimum(tiles - most, 1) * (1 << 31)  # so that the launcher refuses too many tiles
    return replace(
        kernel, grid=(count,), blocks=(block,), body=body, cluster=(cluster, 1, 1), panel=None, places=kernel.blocks
    )


def _narrow(count: Expr) -> Expr:
    """A count of blocks in 32 bits, in which it fits if the kernel runs at all. Division is slow in 64."""
    return index.minimum(index.maximum(count, 1), _MOST_BLOCKS)


def _in_each_role(kernel: ir.Kernel, wrap: Callable[[Body], Body]) -> Body:
    def located(body: Body) -> Body:
        return walk.located(wrap(body), kernel.span)

    return tuple(walk.with_bodies(role, located) for role in kernel.body) if roles(kernel) else located(kernel.body)


def _places(number: Expr, grid: list[Expr], panel: tuple[int, str] | None) -> list[Expr]:
    """A tile's index along each axis. In a panel, blocks go down its few rows first, so that they share in L2."""
    if not panel or len(grid) < 2:
        return [number % grid[0], *_places(number // grid[0], grid[1:], None)] if grid[1:] else [number]
    size, order = max(1, panel[0]), slice(None, None, 1 if panel[1] == "row" else -1)
    across, down = grid[:2][order]
    plane, strip = _narrow(across * down), _narrow(across * size)
    layer, number = (number // plane, number % plane) if len(grid) > 2 else (None, number)
    top, within = index.minimum(number // strip * size, _MOST_BLOCKS), number % strip
    height = index.lift(size) if index.is_multiple(down, size) else index.maximum(index.minimum(size, down - top), 1)
    return [*[within // height, top + within % height][order], *([] if layer is None else [layer])]


def _uses(needed: set[Statement]) -> frozenset[Var]:
    return frozenset().union(*map(walk.uses, needed))


def _repeated_loads(kernel: ir.Kernel) -> dict[ir.Copy, frozenset[Var]]:
    """The feeder's copies in loops, each with all the variables that it depends on."""
    feeding = both[1].body if (both := roles(kernel)) else ()
    slicer = slices.Slicer(feeding)
    copies = walk.find(walk.find(feeding, ir.For), ir.Copy)
    return {copy: _uses(slicer.needed([copy])) for copy in copies}


def _share_both_ways(loads: dict[ir.Copy, frozenset[Var]], kernel: ir.Kernel) -> bool:
    patterns = {tuple(block in used for block in kernel.blocks[:2]) for used in loads.values()}
    return {(True, False), (False, True)} <= patterns


def _uneven_axes(kernel: ir.Kernel) -> dict[int, bool]:
    """The axes along which blocks differ in how much they multiply, and for each whether later ones may do more."""
    body = work(kernel)
    controls = [step for step in walk.statements(body) if walk.bodies(step) and walk.contains([step], ir.Gemm)]
    used = _uses(slices.Slicer(body).needed(controls)) if controls else frozenset()

    def grows(axis: int) -> bool:
        steps = [loop.stop - loop.start for loop in controls if isinstance(loop, ir.For)]
        first, last = (walk.substitute(tuple(steps), {kernel.blocks[axis]: at}) for at in (0, kernel.grid[axis] - 1))
        sizes = {var: min(var.high, max(var.low, _TYPICAL_SIZE)) for var in walk.free_vars(body) - set(kernel.blocks)}
        sizes |= {var: min(var.high, _TYPICAL_SIZE) for var in kernel.grid[axis].vars}
        return not all(map(index.proves_ordered, *walk.substitute((last, first), sizes)))

    return {axis: grows(axis) for axis, block in enumerate(kernel.blocks) if block in used}


def _pair(
    kernel: ir.Kernel, loads: dict[ir.Copy, frozenset[Var]], is_uneven: bool, context: Context
) -> tuple[ir.Kernel, int | None]:
    """Blocks that are neighbours along the returned axis each fetch half of the tiles that both need."""
    if not loads or not context.chip.clusters:
        return kernel, None

    def shared(axis: int) -> list[ir.Copy]:
        same = (copy for copy, used in loads.items() if kernel.blocks[axis] not in used)
        return [copy for copy in same if not isinstance(boxes.of_copy(copy, kernel, _PAIR), str)]

    def saved(axis: int) -> int:
        return sum(
            copy.target.buffer.dtype.bytes * index.static(index.product(copy.target.extent)) for copy in shared(axis)
        )

    axis = max(
        (axis for axis, extent in enumerate(kernel.grid) if index.is_multiple(extent, _PAIR)), key=saved, default=None
    )
    copies = [] if axis is None else shared(axis)
    illegal = _waiting(kernel) if copies else "no axis of even length has a load in common"
    unwise = "blocks differ in length" if is_uneven else _crowding(kernel, context)
    if not context.chooses(
        "multicast", next(iter(copies or loads)).span, "pairs of blocks share this load", illegal, unwise
    ):
        return kernel, None
    body = walk.transform(
        kernel.body,
        lambda step: [replace(step, multicast=_PAIR)] if isinstance(step, ir.Copy) and step in copies else None,
    )
    return replace(kernel, body=body), axis


def _persists(kernel: ir.Kernel, is_uneven: bool, context: Context) -> bool:
    if not roles(kernel):
        return False
    unwise = "blocks differ in length" if is_uneven else _crowding(kernel, context)
    return context.chooses("persistence", kernel.span, "each block loops over tiles", _waiting(kernel), unwise)


def _waiting(kernel: ir.Kernel) -> str:
    waits = walk.contains(kernel.body, ir.While, ir.Extern) or any(
        each.result for each in walk.find(kernel.body, ir.Atomic)
    )
    return "blocks may wait for each other" if waits else ""


def _crowding(kernel: ir.Kernel, context: Context) -> str:
    """Why tying blocks to multiprocessors would not pay."""
    if index.product(kernel.grid).high <= context.chip.processors:
        return "all the blocks run at once"
    rings = {fill.ring for fill in walk.find(kernel.body, Fill)}
    size = sum(ring.slots * resources.shared_layout(kernel, tile).bytes for ring in rings for tile in ring.tiles)
    workers = kernel.threads - context.chip.warp
    blocks = resources.occupancy(workers, resources.registers(kernel, work(kernel)), size, context.chip).blocks
    return f"{blocks} blocks share a multiprocessor, and hide each other's start and end" if blocks > 1 else ""
