"""The launch that follows a split loop: it adds each tile's partial sums, and does what followed the loop.

It then discards them from L2, or the next kernel's loads would wait for them to be written back.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.schedule.tiles.order import TileOrder
from smalti.compiler.schedule.tiles.pointwise import Narrowing
from smalti.compiler.schedule.tiles.split_k import SplitLoop, partial_element
from smalti.compiler.targets import Chip
from smalti.ir import Body, Buffer, Expr, Region, Statement, Var, build, index, values, walk
from smalti.ir.instructions import CACHE_LINE

_THREADS = 128
_WIDEST = 64  # columns
_VECTOR = 4  # elements
_IN_FLIGHT = 16  # vectors, for each thread
_TYPICAL_PARTS = 8  # where the sizes are dynamic
_RESIDENT = 4  # blocks: left to itself, ptxas takes too few registers to keep the loads in flight


class Scalars:
    """Names for values, and the statements that bind them."""

    def __init__(self) -> None:
        self.lets: list[ir.Let] = []

    @property
    def values(self) -> dict[Var, Expr]:
        return {let.var: let.value for let in self.lets}

    def __call__(self, name: str, value: Expr) -> Expr:
        if not value.operands:
            return value
        self.lets.append(ir.Let(var := Var.holding(name, value), value))
        return var


def _loads(split: SplitLoop, order: TileOrder, chip: Chip) -> tuple[int, int]:
    """How many slots a thread reads at once, and how many vectors of each. Many parts leave few tiles to share out."""
    parts = index.constant(split.share(order, index.lift(chip.sm_count // order.cluster))[1])
    if parts is None:
        return _TYPICAL_PARTS, 1
    at_once = min(max(parts, 2), _IN_FLIGHT)
    return at_once, max(1, _IN_FLIGHT // 2 // at_once)


def fix_up(split: SplitLoop, order: TileOrder, workers: Expr, partials: dict[Buffer, Buffer], chip: Chip) -> ir.Kernel:
    """Each block has a small box of one tile. `partials` has each accumulator's view of its workspace."""
    at_once, vectors = _loads(split, order, chip)
    kernel, cluster, shape = split.traced, order.cluster, split.shape
    strip = index.static(next(iter(partials.values())).shape[-1])
    widest = strip if at_once == _IN_FLIGHT else _WIDEST  # many parts favour whole reads, and few whole stores
    width = max(each for each in range(1, widest + 1) if shape[1] % each == 0)
    height = max(each for each in range(1, _THREADS * _VECTOR * vectors // width + 1) if shape[0] % each == 0)
    counts = shape[0] // height, shape[1] // width
    grid = index.product(counts), split.share(order, workers)[0] * cluster
    box, number = Var.ranging("box", grid[0]), Var.ranging("number", workers.high * cluster)
    down, across = index.unflatten(box, counts)
    narrowing = Narrowing(shape, (down * height, across * width), (height, width))

    name, given = Scalars(), Scalars()
    left, parts = map(given, ("left", "parts"), split.share(order, workers))
    tile = name("tile", index.maximum((order.units - left) * cluster + number, 0))

    def add_some(point: tuple[Var, ...], batch: Expr) -> Iterator[Statement]:
        """A part past the last is given a slot outside the workspace, which reads as zero."""
        some = [batch * at_once + at for at in range(at_once)]
        within = [index.minimum(part * left * cluster + number, split.slot.high) for part in some]
        slots = [
            values.select(values.less(part, parts), at, index.lift(-1)) for part, at in zip(some, within, strict=True)
        ]
        for total, workspace in partials.items():
            value = build.load(total, *point)
            for slot in slots:
                loaded = build.load(workspace, *partial_element(workspace, slot, *point))
                value = values.apply("add", (value, loaded), total.dtype)
            yield build.store(total, point, value)

    def add(batch: Expr) -> Body:
        return narrowing((build.parallel(shape, lambda point: add_some(point, batch)),))

    thread, line = Var.ranging("thread", _THREADS), CACHE_LINE // next(iter(partials)).dtype.bytes
    lines = width // strip, height * strip // line  # of a box: its strips, and those of each

    def discard(turn: Expr) -> Body:
        part, within = index.unflatten(turn * _THREADS + thread, (parts.high + _THREADS, math.prod(lines)))
        column, row = index.unflatten(within, lines)
        slot = index.minimum(part * left * cluster + number, split.slot.high)
        start = slot, across * lines[0] + column, down * height + row * (line // strip), index.lift(0)
        return build.when(
            values.less(part, parts), [ir.Discard(Region.at(each, *start, count=line)) for each in partials.values()]
        )

    has_lines = chip.discards and width % strip == 0 and height * strip % line == 0
    discarding = build.repeat("turn", index.ceildiv(parts * math.prod(lines), _THREADS) * has_lines, discard, "rolled")
    head, tail = narrowing(split.head), narrowing(split.tail)
    adding = build.repeat("batch", index.ceildiv(parts, at_once), add, "rolled")
    work = build.when(split.matters((down * height, across * width)), (*head, *adding, *tail, *discarding))
    work = build.when(order.is_real(tile), (*order.naming(kernel.blocks, tile), *work))
    return replace(
        kernel,
        name=f"{kernel.name}_fix_up",
        grid=grid,
        blocks=(box, number),
        threads=_THREADS,
        thread=thread,
        body=walk.located((*name.lets, *work), split.loop.span),
        panel=None,
        layouts={},
        computed=given.values,
        blocks_per_processor=_RESIDENT,
    )
