"""Late reduction: if a loop only scales and adds up a row sum, each thread keeps its own part until the loop ends."""

from collections.abc import Iterator, Set
from dataclasses import replace
from typing import TypeVar

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.liveness import Liveness
from smalti.compiler.analysis.magnitudes import RowValues, is_finite
from smalti.compiler.layout import FragmentLayout
from smalti.ir import Body, Buffer, Expr, Region, Statement, Var, build, values, walk
from smalti.ir.tiles import Layout

Item = TypeVar("Item")


def reduce_late(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not walk.contains(walk.find(kernel.body, ir.For), ir.Reduce):
        return kernel
    layouts, liveness = dict(kernel.layouts), Liveness(kernel.body)

    def visit(body: Body) -> Iterator[Statement]:
        for step in body:
            inner = step if isinstance(step, ir.Parallel) else walk.with_bodies(step, visit)
            if isinstance(step, ir.For) and isinstance(inner, ir.For) and step.body:
                yield from _late(inner, liveness.after[step.body[-1]], liveness.after[step], layouts, context)
            else:
                yield inner

    return replace(kernel, body=tuple(visit(kernel.body)), layouts=layouts)


def _late(
    loop: ir.For, carried: Set[Buffer], needed: Set[Buffer], layouts: dict[Buffer, Layout], context: Context
) -> Body:
    """`carried` has what is alive between the loop's steps, and `needed` what is alive after it."""
    before: list[Statement] = []
    after: list[Statement] = []
    for reduction in [step for step in loop.body if isinstance(step, ir.Reduce) and step.combiner == "add"]:
        spread = layouts[reduction.source.buffer]
        if isinstance(spread, FragmentLayout) and len(spread.shape) == 2 and spread.spreads(reduction.dim):
            parts = _Parts(reduction, spread, layouts)
            illegal = (
                "the loop has a break or a return" if walk.contains(loop.body, ir.Jump) else parts.trace(loop.body)
            )
            if context.chooses("late_reduction", reduction.span, "threads add up their parts after the loop", illegal):
                before += walk.located((parts.begin(each) for each in parts.sums if each in carried), reduction.span)
                after += walk.located(
                    (s for each in parts.sums if each in needed for s in parts.end(each)), reduction.span
                )
                loop = replace(loop, body=tuple(map(parts.rewrite, loop.body)))
    return *before, loop, *after


class _Parts:
    """The fragments that a sum flows into, each with a stand-in that has a part for each thread of a row."""

    def __init__(self, reduction: ir.Reduce, spread: FragmentLayout, layouts: dict[Buffer, Layout]) -> None:
        self._reduction, self._layouts, self._dim = reduction, layouts, reduction.dim
        self._layout = spread.reduced(reduction.dim, 1)
        self._rows = spread.shape[1 - self._dim]
        self._whole = self._layout.mapped((self._rows,), self._pair(0, None))
        self._parts: dict[Buffer, Buffer] = {}
        self.sums: list[Buffer] = []  # all of them but the reduction's own result

    def _pair(self, row: Item, part: Item) -> tuple[Item, Item]:
        return (row, part) if self._dim else (part, row)

    def trace(self, body: Body) -> str:
        """Find the fragments. Says why not, if the loop does anything else with them."""
        found, known = {self._reduction.target.buffer: None}, 0
        while known < len(found):
            known = len(found)
            for step in body:
                if not effects.reads(step).isdisjoint(found):
                    found.update(dict.fromkeys(sorted(effects.writes(step), key=lambda buffer: buffer.serial)))
        dtype = self._reduction.target.buffer.dtype
        self._parts = {
            each: build.allocate(f"{each.name}_part", dtype, self._layout.shape, "fragment") for each in found
        }
        self.sums = list(found)[1:]
        users = [step for step in body if step is not self._reduction and not effects.touches(step).isdisjoint(found)]
        if (
            all(each.dtype is dtype and self._layouts.get(each) == self._whole for each in self.sums)
            and dtype.bits >= 32
        ):
            if all(map(self._is_linear_update, users)):
                self._layouts.update(dict.fromkeys(self._parts.values(), self._layout))
                return (
                    "" if self._has_finite_factors(body) else "a factor may be infinite, and meet a part that is zero"
                )
        return "the loop needs the whole sum"

    def _has_finite_factors(self, body: Body) -> bool:
        known = RowValues()
        for step in body:
            if isinstance(step, ir.Parallel) and not effects.writes(step).isdisjoint(self._parts):
                for node in walk.nodes(store.value for store in walk.find(step.body, ir.Store)):
                    if isinstance(node, ir.Op) and node.name in ("mul", "div") and not self._is_factor(node):
                        (factor,) = filter(self._is_factor, node.operands)
                        is_divisor = isinstance(factor, ir.Const) and factor.value != 0
                        if not (is_divisor if node.name == "div" else is_finite(known.of(factor, step.vars[0]))):
                            return False
            known.run(step)
        return True

    def _is_linear_update(self, step: Statement) -> bool:
        if not isinstance(step, ir.Parallel) or step.layout != self._whole:
            return False
        return all(
            isinstance(store, ir.Store)
            and store.buffer in self._parts
            and store.indices == step.vars
            and self._is_linear(store.value, step.vars[0])
            for store in step.body
        )

    def _is_linear(self, value: Expr, row: Var) -> bool:
        """Whether the value for sums of parts is the sum of its values for each part."""
        if isinstance(value, ir.Load):
            return value.buffer in self._parts and [at for at in value.indices if at.high] == [row]
        if not isinstance(value, ir.Op) or value.name not in ("add", "sub", "mul", "div"):
            return False
        left, right = value.operands
        if value.name in ("add", "sub"):
            return self._is_linear(left, row) and self._is_linear(right, row)
        orders = [(left, right), (right, left)][: 1 + (value.name == "mul")]
        return any(self._is_linear(scaled, row) and self._is_factor(factor) for scaled, factor in orders)

    def _is_factor(self, value: Expr) -> bool:
        return all(load.buffer not in self._parts and load.buffer.scope != "local" for load in walk.loads([value]))

    def rewrite(self, step: Statement) -> Statement:
        if step is self._reduction:
            return replace(self._reduction, target=Region.whole(self._parts[self._reduction.target.buffer]))
        if not isinstance(step, ir.Parallel) or effects.touches(step).isdisjoint(self._parts):
            return step
        part = Var.ranging("part", self._layout.shape[self._dim])
        point = self._pair(step.vars[0], part)
        stores = walk.find(step.body, ir.Store)
        loads = (load for load in walk.loads(store.value for store in stores) if load.buffer in self._parts)
        known = {load: build.load(self._parts[load.buffer], *point) for load in loads}
        body = tuple(
            replace(store, buffer=self._parts[store.buffer], indices=point, value=walk.substitute(store.value, known))
            for store in stores
        )
        return replace(
            step, vars=point, extents=tuple(map(ir.index.lift, self._layout.shape)), body=body, layout=self._layout
        )

    def begin(self, total: Buffer) -> Statement:
        """A row's first thread starts with all of its value."""

        def share(point: tuple[Var, ...]) -> Body:
            whole, nothing = build.load(total, point[1 - self._dim]), values.const(0, total.dtype)
            value = values.select(values.equal(point[self._dim], 0), whole, nothing)
            return (build.store(self._parts[total], point, value),)

        return build.parallel(self._layout.shape, share, self._layout)

    def end(self, total: Buffer) -> Iterator[Statement]:
        result = replace(self._reduction.target.buffer, name=f"{total.name}_new")
        self._layouts[result] = self._layout.reduced(self._dim)

        def deliver(point: tuple[Var, ...]) -> Body:
            return (build.store(total, point, build.load(result, *self._pair(point[0], ir.index.lift(0)))),)

        yield ir.Reduce(Region.whole(self._parts[total]), Region.whole(result), "add", self._dim)
        yield build.parallel((self._rows,), deliver, self._whole)
