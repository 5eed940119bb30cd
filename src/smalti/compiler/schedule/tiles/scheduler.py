"""Handing out the tiles of the user's grid to blocks.

- One each: the hardware starts a block for every tile, in the order of `TileOrder`.
- Strided: one persistent block for each SM does every nth tile, and its channels run on from tile to tile.
- By counter: each persistent block takes its next tile from a counter, which suits tiles of different lengths.

In each, the tiles of the last wave may be split along their loop, and sizes may be dynamic.
"""

from collections.abc import Callable
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import Dependences
from smalti.compiler.layout import SharedLayout
from smalti.compiler.schedule.assignment import through
from smalti.compiler.schedule.expander.roles import added_roles
from smalti.compiler.schedule.producer import PRODUCER, resident_blocks
from smalti.compiler.schedule.slices import Slicer
from smalti.compiler.schedule.tiles.fix_up import Scalars, fix_up
from smalti.compiler.schedule.tiles.multicast import CommonLoads
from smalti.compiler.schedule.tiles.order import MOST_BLOCKS, TileOrder, uneven_axes
from smalti.compiler.schedule.tiles.paired_products import PairedProducts
from smalti.compiler.schedule.tiles.split_k import SplitLoop
from smalti.ir import Body, Expr, Var, build, index, values, walk
from smalti.ir.dtypes import INT32, UINT32

_MOST_ACROSS = 65535  # blocks along y and z
_PANEL = 8


def schedule_tiles(kernel: ir.Kernel, context: Context, split: SplitLoop | None = None) -> ir.Kernel:
    """Give the kernel a grid of one dimension, unless the hardware's own order will do."""
    if kernel.cluster != (1, 1, 1) or walk.contains(kernel.body, ir.TryCancel):
        return kernel
    slicer, dependences = Slicer(kernel.body), Dependences(kernel)
    loads, uneven = CommonLoads(kernel, slicer, dependences), uneven_axes(kernel, slicer)
    waiting = "blocks may wait for each other" if dependences.blocks_may_wait else ""
    order = TileOrder(kernel.grid)
    if not waiting:
        panel = kernel.panel or ((_PANEL, "row") if loads.go_both_ways else None)
        order = TileOrder(kernel.grid, panel, tuple(axis for axis, grows in uneven.items() if grows))
    persists = counts = False
    multicasts: CommonLoads | None = None
    if added_roles(kernel.body):
        crowding, unlike = _crowding(kernel, context, split), "blocks differ in length" if uneven else ""
        if loads.variables and context.chip.multicast:
            span, text = next(iter(loads.copies or loads.variables)).span, "pairs of blocks share this load"
            if context.chooses("multicast", span, text, loads.obstacle(), unlike or crowding):
                order, products = replace(order, paired=loads.axis), PairedProducts(kernel, slicer, loads)
                text = "each pair of blocks multiplies as one"
                if products.gemms and context.chooses("paired_products", span, text, products.obstacle()):
                    kernel = products.applied()
                else:
                    order, multicasts = replace(order, turned=loads.turned() * (not uneven)), loads
        can_count = order.paired is None
        wants_count = can_count and context.is_on("tile_counter", bool(uneven))
        unwise = crowding or ("" if wants_count else unlike)
        persists = context.chooses("persistence", kernel.span, "each block loops over tiles", waiting, unwise)
        if persists:
            illegal = "" if can_count else "blocks work in pairs"
            text, unwise = "blocks take their tiles from a counter", "" if uneven else "all tiles are equally long"
            counts = context.chooses("tile_counter", kernel.span, text, illegal, unwise)
    is_plain = not order.backwards and order.paired is None and not (order.panel and len(kernel.grid) > 1)
    if is_plain and not (persists or split or any(extent.high > _MOST_ACROSS for extent in kernel.grid[1:])):
        return kernel
    scheduler = _Scheduler(kernel, order, multicasts, split, context)
    if counts:
        return scheduler.by_counter()
    return scheduler.strided() if persists else scheduler.one_each()


def _crowding(kernel: ir.Kernel, context: Context, split: SplitLoop | None) -> str:
    """Why tying blocks to SMs would not pay."""
    if not split and index.product(kernel.grid).high <= context.chip.sm_count:
        return "all the blocks run at once"
    blocks = resident_blocks(kernel, context.chip)
    return f"{blocks} blocks share an SM, and hide each other's start and end" if blocks > 1 else ""


class _Scheduler:
    """A worker is a block, or a pair of them. An item is what it does at a time: a tile for each, or a part."""

    def __init__(
        self, kernel: ir.Kernel, order: TileOrder, loads: CommonLoads | None, split: SplitLoop | None, context: Context
    ) -> None:
        """The `loads` are those to multicast."""
        self._context = context
        self._kernel, self._order, self._loads, self._split = kernel, order, loads, split
        self._workers = index.maximum(ir.SM_COUNT // order.cluster, 1)
        self._given = Scalars()  # by the launcher: a chain of divisions would hold up each block's first load
        self._host_items = self._items = order.units
        if split:
            left, parts = split.share(order, self._workers)
            self._host_items += left * (parts - 1)
            self._left, self._parts = self._given("left", left), self._given("parts", parts)
            self._items = self._given("items", index.minimum(self._host_items, MOST_BLOCKS))

    def one_each(self) -> ir.Kernel:
        return self._launched(self._host_items, self._doing)

    def strided(self) -> ir.Kernel:
        def body(worker: Expr, rank: Expr) -> Body:
            turns = index.minimum(index.maximum(self._items - worker - 1, 0) // self._workers + 1, MOST_BLOCKS)
            turn = Var.ranging("turn", turns)
            return (ir.For(turn, index.lift(0), turns, self._doing(worker + turn * self._workers, rank), "blocks"),)

        return self._launched(index.minimum(self._host_items, self._workers), body)

    def by_counter(self) -> ir.Kernel:
        """The producer draws the next item when it has started this one's loads, and tells the other roles."""
        kernel, workers = self._kernel, self._workers
        is_drawn = values.all_of((kernel.when, values.less(workers, self._host_items)))
        is_needed = values.cast(is_drawn, INT32)  # with no element, it costs nothing
        counter = replace(build.allocate(f"{self._context.prefix}counter", UINT32, (is_needed,), "global"), zeroed=True)
        mailbox, item = build.allocate("next_item", UINT32, (1,), "shared"), build.allocate("item", UINT32, (), "local")
        channel = ir.Channel("next_item", (mailbox,), 2, "threads", PRODUCER, (None, *added_roles(kernel.body)))
        drawn = Var("drawn", UINT32)
        drawing = (
            ir.Atomic("add", counter, (index.lift(0),), values.const(1, UINT32), drawn),
            build.store(mailbox, (0,), values.apply("add", (drawn, workers), UINT32)),
        )
        sending = build.when(values.equal(kernel.thread, 0), drawing)
        passing = through(channel, sending, [build.store(item, (), build.load(mailbox, 0))], kernel.span)

        def body(worker: Expr, rank: Expr) -> Body:
            more = values.compare("lt", build.load(item), values.cast(self._items, UINT32))
            current = Var.ranging("item", self._items)
            naming = ir.Let(current, values.cast(build.load(item), current.dtype))
            return build.store(item, (), worker), ir.While(
                more, (naming, *self._doing(current, rank), *passing), "blocks"
            )

        launched = self._launched(index.minimum(self._host_items, workers), body)
        layouts = {**kernel.layouts, mailbox: SharedLayout((1,), UINT32.bytes)}
        return replace(launched, layouts=layouts, workspaces=(*launched.workspaces, counter))

    def _doing(self, item: Expr, rank: Expr) -> Body:
        """The whole tiles come first, and then the parts of the others."""
        order, body, name = self._order, self._kernel.body, Scalars()
        if split := self._split:
            whole, left = order.units - self._left, index.maximum(self._left, 1)
            is_partial = name("is_partial", values.at_most(whole, item))
            number = name("number", index.minimum(index.maximum(item - whole, 0), self._workers - 1))
            name.lets += split.binding(is_partial, number // left, self._parts, number * order.cluster + rank)
            body = body[len(split.whole_binding()) :]
            item = values.select(is_partial, whole + number % left, item)
        tile = Var.ranging("tile", order.units * order.cluster)
        naming = ir.Let(tile, values.cast(item * order.cluster + rank, tile.dtype))
        body = self._loads.shared(body, order, tile) if self._loads else body
        return *name.lets, naming, *order.naming(self._kernel.blocks, tile), *body

    def _launched(self, workers: Expr, body: Callable[[Expr, Expr], Body]) -> ir.Kernel:
        """`body` is given the worker's number, and the block's rank in it."""
        kernel, cluster = self._kernel, self._order.cluster
        block = Var.ranging("block", index.minimum(workers * cluster, MOST_BLOCKS) if not self._split else MOST_BLOCKS)
        too_many = index.minimum(index.maximum(self._order.tiles - MOST_BLOCKS, 0), 1) * (1 << 31)  # for the launcher
        kernel = replace(
            kernel,
            grid=(workers * cluster + too_many,),
            blocks=(block,),
            body=walk.located(body(block // cluster, block % cluster), kernel.span),
            computed={**kernel.computed, **self._given.values},
            cluster=(cluster, 1, 1),
            panel=None,
            places=kernel.blocks,
        )
        return self._with_partials(kernel, self._split) if self._split else kernel

    def _with_partials(self, kernel: ir.Kernel, split: SplitLoop) -> ir.Kernel:
        """A call allocates only the slots that it needs. Kernels see views with all of them, which need no guards."""
        slots = index.minimum(split.share(self._order, self._workers)[0], 1) * self._workers * self._order.cluster
        slots *= values.cast(kernel.when, INT32)
        views = {
            each: replace(each, base=replace(each, shape=(slots, *each.shape[1:]))) for each in split.partials.values()
        }
        partials = {total: views[each] for total, each in split.partials.items()}
        return replace(
            kernel,
            body=walk.rename(kernel.body, views),
            workspaces=tuple(view.root for view in views.values()),
            fix_up=fix_up(split, self._order, self._workers, partials, self._context.chip),
        )
