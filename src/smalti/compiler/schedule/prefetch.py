"""Pipelines without TMA: each step starts the loads of a later one, as a group of cp.async."""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.schedule import slices
from smalti.compiler.schedule.loads import Supply, supplies
from smalti.compiler.schedule.rings import with_work, work
from smalti.compiler.schedule.slots import InSlot, with_slots
from smalti.ir import Body, Buffer, Expr, Region, Statement, build, index, values, walk

_LONG = 16  # steps


def prefetch(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    body = work(kernel)
    found = [supply for supply in supplies(kernel, body) if (supply.stages or 0) > 1]
    if not found or not context.chip.async_copy:
        return kernel
    changed = {each for each in effects.writes(*kernel.body) if each.scope != "local"} | walk.escaped(kernel.body)
    by_hand = effects.is_hand_scheduled(body)

    def visit(body: Body) -> Iterator[Statement]:
        nonlocal kernel
        for step in body:
            inner = walk.with_bodies(step, visit)
            chosen = [
                supply
                for supply in found
                if isinstance(step, ir.For) and supply.body is step.body
                if context.chooses(
                    "prefetch",
                    supply.loaders[0].span,
                    f"{supply.tile.name} is loaded {step.stages - 1} steps ahead",
                    "the kernel synchronises by hand" if by_hand else _obstacle(supply, inner, changed),
                )
            ]
            if chosen and isinstance(inner, ir.For):
                kernel, staged = with_slots(kernel, {supply.tile: inner.stages for supply in chosen})
                yield from walk.located(_pipelined(inner, chosen, staged, _is_long_product(inner, context)), step.span)
            else:
                yield inner

    body = tuple(visit(body))
    return with_work(kernel, body)


def _obstacle(supply: Supply, loop: Statement, changed: set[Buffer]) -> str:
    if walk.contains([loop], ir.Jump, ir.Commit):
        return "the loop has a break, a continue, a return or a pipeline of its own"
    changed = changed | effects.writes(loop)
    for step in slices.needed_in(supply.body, supply.loaders):
        if not (isinstance(step, ir.Let) or step in supply.loaders) or slices.loaded(step) & changed:
            return "its place depends on what the loop computes"
    return ""


def _is_long_product(loop: ir.For, context: Context) -> bool:
    """Whether to clear the way for `interleaving`. ptxas schedules nothing across a branch, so there must be none."""
    is_long = loop.stages > 2 and (loop.stop - loop.start).high >= _LONG
    return walk.contains(loop.body, ir.Gemm) and context.is_on("interleaving", is_long)


def _pipelined(loop: ir.For, chosen: list[Supply], staged: dict[Buffer, Buffer], always: bool) -> Iterator[Statement]:
    """If steps `always` load, the last ones load the last tiles again, into slots that nothing reads."""
    loaders, ahead = tuple(step for supply in chosen for step in supply.loaders), loop.stages - 1
    loading = tuple(map(_asynchronous, slices.only(loop.body, slices.needed_in(loop.body, loaders))))

    def start(number: Expr, always: bool = False) -> Body:
        position = index.minimum(loop.start + number, loop.stop - 1) if always else loop.start + number
        body = InSlot(staged, number % loop.stages)(slices.for_step(loop, loading, position))
        return *build.when(ir.TRUE if always else values.less(position, loop.stop), body), ir.Commit("copy")

    number = loop.var - loop.start
    rest = InSlot(staged, number % loop.stages)(tuple(step for step in loop.body if step not in loaders))
    landed = ir.Wait("copy", ahead - 1, writes=tuple(map(Region.whole, staged.values())))
    yield from build.repeat("stage", ahead, start)
    yield replace(loop, body=(landed, *start(number + ahead, always), *rest), stages=0)
    if always:
        yield replace(landed, pending=0)


def _asynchronous(step: Statement) -> Statement:
    """A loop with a second store stays as it is, since the first might land on top of it."""
    if isinstance(step, ir.Copy):
        return replace(step, via="async")
    if not isinstance(step, ir.Parallel) or len(walk.find(step.body, ir.Store)) > 1:
        return step
    body = (replace(each, asynchronous=True) if isinstance(each, ir.Store) else each for each in step.body)
    return replace(step, body=tuple(body))
