"""Split-K: the tiles of the last wave have their steps shared out among the SMs that it would leave idle.

Each of the `left` tiles of that wave becomes `parts` items of work. An item stores its partial sum in a slot of a
workspace. A second launch, the fix-up, adds a tile's slots in order and does what followed the loop. No block waits
for another and no flag needs clearing, so results repeat bit for bit, in CUDA graphs too. `left` and `parts` are
worked out for each call, from its sizes and the device's number of SMs.

All tiles are cut at the same steps. Stream-K, which deals the steps out evenly across the tiles' ends, has blocks
read their operands at different times, and loses more by missing L2 than it gains.
"""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import Dependences, is_ordered
from smalti.compiler.analysis.needed import Needs
from smalti.compiler.schedule.tiles.order import TileOrder
from smalti.compiler.schedule.tiles.pointwise import is_pointwise
from smalti.ir import Body, Buffer, Expr, Index, Region, Statement, Var, build, index, values, walk
from smalti.ir.dtypes import FLOAT32, INT32

# What one SM of a recent card does in a nanosecond, and what they do together.
_OPERAND_BYTE_PRODUCTS = 6000  # multiply-adds, times the bytes of an operand
_LOADED_BYTES = 70
_MEMORY_BYTES = 3500  # loaded by all, of what is not in L2
_PARTIAL_BYTES = 1600  # stored by all, and read back
_FIX_UP_NANOSECONDS = 2000  # for its launch, and the latency of a store and a load
_WORTHWHILE = 32  # the saving must be one part in so many of the kernel's time
_LONGEST = 1 << 18  # steps, as far as the estimate goes
_STRIP = 16  # columns


@dataclass(frozen=True, slots=True)
class SplitLoop:
    """A loop that runs from `first` to `stop` of its `steps`. Unless `slot` is negative, its sums go to `partials`.

    The kernel binds the three variables as for a whole tile, until the tile scheduler binds them anew.
    """

    traced: ir.Kernel
    loop: ir.For  # in the traced kernel
    first: Var
    stop: Var
    slot: Var
    partials: dict[Buffer, Buffer]  # for each accumulator, with as many slots as any device could need
    is_forced: bool
    needed: tuple[Expr, ...]  # the rows and columns of the sums that matter
    _shares: dict[tuple[TileOrder, Expr], tuple[Expr, Expr]] = field(default_factory=dict, init=False)

    @property
    def steps(self) -> Expr:
        return index.maximum(self.loop.stop - self.loop.start, 0)

    @property
    def head(self) -> Body:
        return self.traced.body[: self.traced.body.index(self.loop)]

    @property
    def tail(self) -> Body:
        return self.traced.body[len(self.head) + 1 :]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of each sum."""
        return next(iter(self.partials)).extents

    @property
    def bytes(self) -> int:
        return sum(total.count * total.dtype.bytes for total in self.partials)

    def share(self, order: TileOrder, workers: Expr) -> tuple[Expr, Expr]:
        """`left`, in clusters, and `parts`. The first is 0 if splitting would not pay, and the second at least 1."""
        if (order, workers) not in self._shares:
            self._shares[order, workers] = self._best_share(order, workers)
        return self._shares[order, workers]

    def _best_share(self, order: TileOrder, workers: Expr) -> tuple[Expr, Expr]:
        units, steps = order.units, index.minimum(self.steps, _LONGEST)
        left, step_time = units % workers, self.step_nanoseconds
        part_time = self._part_nanoseconds(left, order.cluster)
        best = _square_root(steps * step_time // part_time)
        best = index.maximum(index.minimum(best, self._saturating(order, left)), best * 7 // 10)  # the limit is soft
        best = steps if self.is_forced else best
        parts = index.maximum(index.minimum(workers // index.maximum(left, 1), index.minimum(best, steps)), 1)
        saved = (steps - steps // parts) * step_time - self.overhead(left, parts, order.cluster)
        whole_time = (index.minimum(units // workers, _WORTHWHILE) + 1) * steps * step_time
        pays = values.less(1, parts) if self.is_forced else values.less(whole_time, saved * _WORTHWHILE)
        return left * values.cast(pays, INT32), parts

    def _saturating(self, order: TileOrder, left: Expr) -> Expr:
        """With so many parts of each tile, the blocks use up their operands as fast as memory delivers them."""
        tensors = dict.fromkeys(copy.source.buffer for copy in self._loads)
        sizes = (index.minimum(index.product(each.shape), 1 << 40) * each.dtype.bytes for each in tensors)
        own = sum(sizes, index.lift(0)) // index.maximum(order.units, 1) // index.maximum(self.steps, 1)
        fresh = index.minimum(own, self._step_bytes * order.cluster)  # what no other tile loads too, in each step
        return index.ceildiv(self.step_nanoseconds * _MEMORY_BYTES, index.maximum(fresh * left, 1))

    def overhead(self, left: Expr, parts: Expr, cluster: int = 1) -> Expr:
        """The nanoseconds that the partial sums and the fix-up take."""
        return parts * self._part_nanoseconds(left, cluster) + _FIX_UP_NANOSECONDS

    def _part_nanoseconds(self, left: Expr, cluster: int) -> Expr:
        """What one more part of each tile adds."""
        return index.maximum(left, 1) * -(-self.bytes * cluster // _PARTIAL_BYTES)

    @property
    def step_nanoseconds(self) -> int:
        products = walk.find(self.loop.body, ir.Gemm)
        work = sum(math.prod(each.a.shape) * each.b.shape[1] * each.a.buffer.dtype.bytes for each in products)
        return max(work // _OPERAND_BYTE_PRODUCTS, self._step_bytes // _LOADED_BYTES, 1)

    @property
    def _loads(self) -> list[ir.Copy]:
        return [copy for copy in walk.find(self.loop.body, ir.Copy) if copy.source.buffer.scope == "global"]

    @property
    def _step_bytes(self) -> int:
        return sum(_bytes_inside(copy.source) for copy in self._loads)

    def matters(self, point: tuple[Expr, ...]) -> Expr:
        return values.all_of(map(values.less, point, self.needed))

    def whole_binding(self) -> list[ir.Let]:
        whole = (self.first, index.lift(0)), (self.stop, self.steps), (self.slot, index.lift(-1))
        return [ir.Let(var, values.cast(value, var.dtype)) for var, value in whole]

    def part(self, number: Expr, parts: Index) -> list[Expr]:
        """`first` and `stop`, each as number * steps // parts with no division in 64 bits."""
        return [at * (self.steps // parts) + at * (self.steps % parts) // parts for at in (number, number + 1)]

    def binding(self, is_partial: Expr, number: Expr, parts: Expr, slot: Expr) -> tuple[ir.Let, ...]:
        return tuple(
            replace(let, value=values.select(is_partial, values.cast(value, let.var.dtype), let.value))
            for let, value in zip(self.whole_binding(), (*self.part(number, parts), slot), strict=True)
        )

    def summing(self, from_zero: Expr) -> Body:
        """The kernel to the end of its share of the loop. Under the condition, what the sums held before is dropped."""
        loop, number = self.loop, Var.ranging(self.loop.var.name, self.stop, self.first)
        body = walk.substitute(loop.body, {loop.var: loop.start + number})
        clearing = (_cleared(total) for total in self.partials if not starts_at_zero(total, self.head))
        shortened = replace(loop, var=number, start=self.first, stop=self.stop, body=body)
        return *self.head, *build.when(from_zero, clearing), shortened


def _square_root(value: Expr) -> Expr:
    """Roughly, as the least of three tangents."""
    return functools.reduce(index.minimum, ((value + root * root) // (2 * root) for root in (3, 12, 48)))


def partial_element(partials: Buffer, slot: Expr, row: Expr, column: Expr) -> tuple[Expr, ...]:
    """A slot holds its tile in strips of a few columns, so that a warp's stores from its accumulator are adjacent."""
    width = index.static(partials.shape[-1])
    return slot, column // width, row, column % width


def _bytes_inside(region: Region) -> int:
    """The most bytes of a region that can lie inside its tensor."""
    sides = (min(extent, size.high) for extent, size in zip(region.extents, region.buffer.shape, strict=True))
    return math.prod(sides) * region.buffer.dtype.bytes


def make_splittable(kernel: ir.Kernel, context: Context) -> tuple[ir.Kernel, SplitLoop | None]:
    """A traced kernel, able to do a share of a tile's steps if that may pay."""
    split, text = find_loop(kernel, context), "the tiles of a last, partial wave have their steps shared out"
    if not isinstance(split, SplitLoop):
        if split:
            context.chooses("last_wave", split.span, text, split.reason)
        return kernel, None
    unwise = "" if _may_pay(split, context) else "it would save less than the fix-up costs"
    if not context.chooses("last_wave", split.loop.span, text, unwise=unwise):
        return kernel, None
    is_partial = values.at_most(0, split.slot)
    storing = (_stored(split, total, partials) for total, partials in split.partials.items())
    body = *split.whole_binding(), *split.summing(is_partial), *build.when(is_partial, storing, split.tail)
    return replace(kernel, body=walk.located(body, split.loop.span)), split


class Refusal(NamedTuple):
    reason: str
    span: ir.Span | None


def find_loop(kernel: ir.Kernel, context: Context) -> SplitLoop | Refusal | None:
    """The one loop of products in a traced kernel, if there is one."""
    loops = [step for step in kernel.body if isinstance(step, ir.For) and walk.contains(step.body, ir.Gemm)]
    if len(loops) != 1 or kernel.cluster != (1, 1, 1):
        return None
    (loop,), position = loops, kernel.body.index(loops[0])
    if reason := _obstacle(kernel, kernel.body[:position], loop, kernel.body[position + 1 :]):
        return Refusal(reason, loop.span)
    steps = index.maximum(loop.stop - loop.start, 0)
    first, stop = (Var(name, steps.dtype, (0, steps.high), is_index=True) for name in ("first_step", "stop_step"))
    slot = Var("partial", INT32, (-1, ir.SM_COUNT.high), is_index=True)
    totals = dict.fromkeys(gemm.accumulator.buffer for gemm in walk.find(loop.body, ir.Gemm))
    rows, columns = next(iter(totals)).extents
    width = math.gcd(columns, _STRIP)
    shape = slot.high + 1, columns // width, rows, width
    partials = {
        total: build.allocate(f"{context.prefix}partials{number}", total.dtype, shape, "global")
        for number, total in enumerate(totals)
    }
    needs = Needs(kernel, context)
    needed = (functools.reduce(index.maximum, (needs.in_block(total, dim) for total in totals)) for dim in (0, 1))
    return SplitLoop(kernel, loop, first, stop, slot, partials, context.is_on("last_wave", False), tuple(needed))


def _may_pay(split: SplitLoop, context: Context) -> bool:
    """With static sizes, whether it does on a typical card of the chip."""
    return split.share(TileOrder(split.traced.grid), index.lift(context.chip.sm_count))[0].high > 0


def _cleared(total: Buffer) -> Statement:
    return build.fill(Region.whole(total), values.const(0, total.dtype))


def starts_at_zero(total: Buffer, head: Body) -> bool:
    last = next((step for step in reversed(head) if total in effects.writes(step)), None)
    if last is None or not isinstance(last, ir.Parallel) or total not in effects.overwritten(last):
        return False
    stored = (store.value for store in walk.find(last.body, ir.Store) if store.buffer is total)
    return all(isinstance(value, ir.Const) and value.value == 0 for value in stored)


def _stored(split: SplitLoop, total: Buffer, partials: Buffer) -> Statement:
    """Straight from the registers: a staging buffer would cost the whole tiles barriers, or shared memory."""

    def step(point: tuple[Var, ...]) -> Body:
        element = partial_element(partials, index.maximum(split.slot, 0), *point)
        return build.when(split.matters(point), [build.store(partials, element, build.load(total, *point))])

    return build.parallel(total.shape, step)


def _obstacle(kernel: ir.Kernel, head: Body, loop: ir.For, tail: Body) -> str:
    body, totals = kernel.body, list(dict.fromkeys(gemm.accumulator.buffer for gemm in walk.find(loop.body, ir.Gemm)))
    steps = loop.stop - loop.start
    known = steps.vars.isdisjoint((*kernel.blocks, *walk.defined(body))) and not steps.loads
    is_exact = all(isinstance(node, ir.Const | Var | ir.Sum | ir.Atom) for node in walk.nodes([steps]))
    if not (known and is_exact) or steps.high < 2:
        return "the number of steps is not known before the launch, or there is only one"
    if is_ordered(*body, *loop.body) or walk.escaped(body):
        return "the kernel jumps, synchronises by hand, or does what must keep its order"
    if kernel.thread in walk.free_vars(body) or any(each.base for each in walk.buffers(body) if each.scope != "global"):
        return "the kernel has per-thread code or views"
    filled: set[Buffer] = set()
    for step in loop.body:
        if isinstance(step, ir.Gemm) and step.clear is ir.FALSE and step.accumulator.dims == (0, 1):
            used = {step.a.buffer, step.b.buffer}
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
    tensors = (buffer for buffer in effects.reads(*body) if buffer.scope == "global")
    return "the kernel reads a tensor that it writes" if any(map(Dependences(kernel).is_written, tensors)) else ""
