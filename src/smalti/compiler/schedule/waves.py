"""Last wave: the tiles that would leave most multiprocessors idle have their steps shared out among them.

One kernel becomes three, so no block waits for another and the parts are always added in the same order:

    whole    the grid up to a cut along one axis, as it was
    parts    each of the other tiles, once for each share of its steps; the sums go to a workspace
    finish   adds the parts, and does what followed the loop, in bands of a few rows
"""

import math
from dataclasses import dataclass, replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.schedule.bands import in_band, is_pointwise
from smalti.ir import Body, Buffer, Expr, Region, Statement, Var, build, index, values, walk
from smalti.ir.dtypes import FLOAT32, INT32

_MOST_PARTS = 8
_BAND = 2048  # elements for each block that finishes
_FINISHERS = 128  # threads

# What one multiprocessor of a recent card does in a nanosecond, and what two more launches cost.
_OPERAND_BYTE_PRODUCTS = 6000  # multiply-adds, times the bytes of an operand
_LOADED_BYTES = 45
_WORKSPACE_BYTES = 15  # written and read back
_LAUNCH_NANOSECONDS = 5000
_UNPAIRED = 1.1  # an odd grid has no multicast
_WORTHWHILE = 0.96


@dataclass(frozen=True, slots=True, order=True)
class _Cut:
    nanoseconds: float
    parts: int
    axis: int
    kept: int  # the blocks along the axis that stay whole


def split_last_wave(kernel: ir.Kernel, context: Context, name: str) -> tuple[tuple[ir.Kernel, ...], tuple[Buffer, ...]]:
    """The kernels that stand for this one, and the workspaces that they need, whose names start with `name`."""
    loops = [step for step in kernel.body if isinstance(step, ir.For) and walk.contains(step.body, ir.Gemm)]
    if len(loops) != 1:
        return (kernel,), ()
    (loop,), position = loops, kernel.body.index(loops[0])
    head, tail = kernel.body[:position], kernel.body[position + 1 :]
    illegal = _obstacle(kernel, head, loop, tail)
    plain, cut = (0.0, None) if illegal else _best_cut(kernel, loop, context.chip.processors)
    unwise = "" if cut and cut.nanoseconds < _WORTHWHILE * plain else "it would save less than two more launches cost"
    text = f"{cut.parts} blocks share the steps of each of the last tiles" if cut else ""
    if not context.chooses("last_wave", loop.span, text, illegal, unwise):
        return (kernel,), ()
    assert cut
    grid = [index.static(extent) - cut.kept * (axis == cut.axis) for axis, extent in enumerate(kernel.grid)]
    sums = {
        total: build.allocate(f"{name}{number}", total.dtype, (cut.parts, math.prod(grid), *total.shape), "global")
        for number, total in enumerate(_totals(loop))
    }
    splitter = _Splitter(kernel, cut, grid, sums)
    whole = [_regridded(kernel, [cut.kept if axis == cut.axis else extent for axis, extent in enumerate(grid)])]
    return (*whole * bool(cut.kept), splitter.parts(head, loop), splitter.finish(head, tail)), tuple(sums.values())


def _totals(loop: ir.For) -> list[Buffer]:
    return list(dict.fromkeys(gemm.total.buffer for gemm in walk.find(loop.body, ir.Gemm)))


def _obstacle(kernel: ir.Kernel, head: Body, loop: ir.For, tail: Body) -> str:
    body, totals = kernel.body, _totals(loop)
    sizes = [index.constant(extent) for extent in (*kernel.grid, loop.stop - loop.start - 1)]
    if not all(size and size > 0 for size in sizes):
        return "the grid or the number of steps is dynamic, or there is only one step"
    if effects.is_ordered(body) or effects.is_hand_scheduled(body) or walk.escaped(body) or kernel.cluster != (1, 1, 1):
        return "the kernel synchronises by hand, or does what must keep its order"
    if kernel.thread in walk.free_vars(body) or any(buffer.base for buffer in walk.buffers(body)):
        return "the kernel has per-thread code or views"
    filled: set[Buffer] = set()
    for step in loop.body:
        if isinstance(step, ir.Gemm) and step.clear is ir.FALSE and step.total.dims == (0, 1):
            used = {step.left.buffer, step.right.buffer}
        else:
            used = effects.reads(step)
            if effects.writes(step) - effects.overwritten(step).difference(totals):
                return "the loop does more than load tiles and add up products"
        if used & effects.writes(loop) - filled:
            return "a step needs what the step before made"
        filled |= effects.overwritten(step)
    if not all(total.scope == "fragment" and total.dtype in (FLOAT32, INT32) for total in totals):
        return "a sum is not a fragment of 32 bits"
    if filled & effects.reads(*tail) or any(each.scope == "global" for each in effects.writes(*head, loop)):
        return "the loop has other results than its sums"
    shapes = {total.extents for total in totals}
    if len(shapes) > 1 or len(shape := shapes.pop()) != 2 or not is_pointwise(head + tail, shape):
        return "what surrounds the loop is not done element by element"
    return "the kernel reads a tensor that it writes" if _updates(body) else ""


def _updates(body: Body) -> bool:
    return any(buffer.scope == "global" for buffer in effects.reads(*body) & effects.writes(*body))


def _best_cut(kernel: ir.Kernel, loop: ir.For, processors: int) -> tuple[float, _Cut]:
    """The time as it is, and the cut with the least."""
    grid, steps = [index.static(extent) for extent in kernel.grid], index.static(loop.stop - loop.start)
    products = walk.find(loop.body, ir.Gemm)
    work = sum(math.prod(each.left.shape) * each.right.shape[1] * each.left.buffer.dtype.bytes for each in products)
    loaded = sum(_inside(copy.source) for copy in walk.find(loop.body, ir.Copy) if copy.source.buffer.scope == "global")
    step = max(work / _OPERAND_BYTE_PRODUCTS, loaded / _LOADED_BYTES)
    stored = sum(total.count * total.dtype.bytes for total in _totals(loop))

    def time(blocks: int, steps: int) -> float:
        return -(-blocks // processors) * steps * step

    def cut(axis: int, kept: int, parts: int) -> _Cut:
        line, share = math.prod(grid) // grid[axis], -(-steps // parts)
        parts = -(-steps // share)
        blocks = line * (grid[axis] - kept) * parts
        extra = _LAUNCH_NANOSECONDS + blocks * stored / _WORKSPACE_BYTES / processors
        is_odd = line * kept % 2 and any(extent % 2 == 0 for extent in grid)
        return _Cut(
            time(line * kept, steps) * (_UNPAIRED if is_odd else 1) + time(blocks, share) + extra, parts, axis, kept
        )

    full = math.prod(grid) // processors * processors
    cuts = (
        cut(axis, min(extent - 1, full * extent // math.prod(grid)), parts)
        for axis, extent in enumerate(grid)
        for parts in range(2, _MOST_PARTS + 1)
    )
    return time(math.prod(grid), steps), min(cuts)


def _inside(region: Region) -> int:
    """The most bytes of a region that can lie inside its tensor."""
    sides = (min(extent, size.high) for extent, size in zip(region.extents, region.buffer.shape, strict=True))
    return math.prod(sides) * region.buffer.dtype.bytes


def _regridded(kernel: ir.Kernel, grid: list[int]) -> ir.Kernel:
    blocks = tuple(Var.ranging(block.name, extent) for block, extent in zip(kernel.blocks, grid, strict=True))
    body = walk.substitute(kernel.body, dict(zip(kernel.blocks, blocks, strict=True)))
    return replace(kernel, grid=tuple(map(index.lift, grid)), blocks=blocks, body=body)


@dataclass(frozen=True, slots=True)
class _Splitter:
    kernel: ir.Kernel
    cut: _Cut
    grid: list[int]  # of the tiles past the cut
    sums: dict[Buffer, Buffer]

    def _at(self, body: Body, places: list[Expr]) -> Body:
        moved = [place + self.cut.kept * (axis == self.cut.axis) for axis, place in enumerate(places)]
        return walk.substitute(body, dict(zip(self.kernel.blocks, moved, strict=True)))

    def parts(self, head: Body, loop: ir.For) -> ir.Kernel:
        """The parts lie along a further axis, or with three axes already, along the last."""
        grid = [*self.grid[:2], math.prod(self.grid[2:]) * self.cut.parts]
        blocks = tuple(map(Var.ranging, [*(each.name for each in self.kernel.blocks[:2]), "part"], grid))
        part = blocks[-1] % self.cut.parts
        places = [*blocks[:-1], blocks[-1] // self.cut.parts][: len(self.grid)]
        steps = index.static(loop.stop - loop.start)
        count = index.minimum(share := -(-steps // self.cut.parts), steps - part * share)
        number = Var.ranging(loop.var.name, count)
        body = walk.substitute(loop.body, {loop.var: loop.start + part * share + number})
        shared = replace(loop, var=number, start=index.lift(0), stop=count, body=body)
        start = (part, index.flatten(places[::-1], self.grid[::-1]), index.lift(0), index.lift(0))
        clearing, storing = zip(*(self._clear_and_store(total, start) for total in self.sums), strict=True)
        body = walk.located(self._at((*head, *clearing, shared, *storing), places), loop.span)
        name = f"{self.kernel.name}_parts"
        return replace(self.kernel, name=name, grid=tuple(map(index.lift, grid)), blocks=blocks, body=body)

    def _clear_and_store(self, total: Buffer, start: tuple[Expr, ...]) -> tuple[Statement, Statement]:
        target = Region(self.sums[total], start, (index.lift(1), index.lift(1), *total.shape))
        return build.fill(Region.whole(total), values.const(0, total.dtype)), build.copy(total, target)

    def finish(self, head: Body, tail: Body) -> ir.Kernel:
        rows, columns = shape = next(iter(self.sums)).extents
        height = max(each for each in range(1, max(1, _BAND // columns) + 1) if rows % each == 0)
        band, tile = Var.ranging("band", rows // height), Var.ranging("tile", math.prod(self.grid))

        def add(point: tuple[Var, ...]) -> Body:
            return tuple(
                build.store(total, point, self._added(build.load(total, *point), sums, tile, point))
                for total, sums in self.sums.items()
            )

        body = self._at((*head, build.parallel(shape, add), *tail), list(index.unflatten(tile, self.grid[::-1])[::-1]))
        return replace(
            self.kernel,
            name=f"{self.kernel.name}_finish",
            grid=(index.lift(math.prod(self.grid)), index.lift(rows // height)),
            blocks=(tile, band),
            threads=_FINISHERS,
            thread=Var.ranging("thread", _FINISHERS),
            body=walk.located(in_band(body, shape, band * height, height), self.kernel.span),
            panel=None,
            layouts={},
        )

    def _added(self, value: Expr, sums: Buffer, tile: Expr, point: tuple[Var, ...]) -> Expr:
        for part in range(self.cut.parts):
            value = values.apply("add", (value, build.load(sums, part, tile, *point)), sums.dtype)
        return value
