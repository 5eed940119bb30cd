"""Pipelines through registers, for chips that cannot copy to shared memory in the background.

    for step:                           next = source[first step]
        tile = source[step]             for step:
        ... read tile ...                   tile = next
                                            next = source[min(step + 1, last step)]
                                            ... read tile ...

The hardware waits for a load only where its register is used, which is a whole step later. The registers are the
second stage, so shared memory holds one copy of the tile however many stages the loop asks for. The last step loads
its own tile again: behind a branch, loads could not be counted, and each wait would be for all of them.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.schedule import slices
from smalti.compiler.schedule.loads import Supply, supplies
from smalti.ir import Body, Buffer, Expr, Region, Statement, build, index, values, walk

_SHARE = 4  # one in so many of a thread's registers may carry tiles


def carry_in_registers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if context.chip.async_copy:
        return kernel
    found = [supply for supply in supplies(kernel, kernel.body) if (supply.stages or 0) > 1]
    changed = effects.writes(*kernel.body) | walk.escaped(kernel.body)
    by_hand = effects.is_hand_scheduled(kernel.body)

    def choose(loop: ir.For, threads: int) -> Iterator[ir.Copy]:
        room = threads * context.chip.thread_registers * 4 // _SHARE
        for supply in (supply for supply in found if supply.body is loop.body):
            size = supply.tile.count * supply.tile.dtype.bytes
            illegal = "the kernel synchronises by hand" if by_hand else _obstacle(supply, changed)
            unwise = "it would take too many registers" if size > room else ""
            text = f"{supply.tile.name} is loaded one step ahead, into registers"
            if context.chooses("prefetch", supply.loaders[0].span, text, illegal, unwise):
                room -= size
                yield from walk.find(supply.loaders, ir.Copy)

    def visit(body: Body, threads: int) -> Iterator[Statement]:
        for step in body:
            count = step.count if isinstance(step, ir.Role) else threads
            inner = walk.with_bodies(step, lambda part: visit(part, count))  # noqa: B023
            copies = list(choose(step, threads)) if isinstance(step, ir.For) else []
            if copies and isinstance(inner, ir.For):
                yield from walk.located(_carried(inner, copies), step.span)
            else:
                yield inner

    return replace(kernel, body=tuple(visit(kernel.body, kernel.threads))) if found else kernel


def _obstacle(supply: Supply, changed: set[Buffer]) -> str:
    if not all(isinstance(step, ir.Copy) and math.prod(step.target.extents) for step in supply.loaders):
        return "a loop fills it, rather than T.copy"
    if walk.contains(supply.body, ir.Jump):
        return "the loop has a break, a continue or a return"
    scalars = slices.needed_in(supply.body, supply.loaders) - set(supply.loaders)
    if any(not isinstance(step, ir.Let) or slices.loaded(step) & changed for step in scalars):
        return "its place depends on what the loop computes"
    return ""


def _carried(loop: ir.For, copies: list[ir.Copy]) -> Iterator[Statement]:
    held: dict[Statement, Region] = {}
    for copy in copies:
        tile = copy.target.buffer
        held[copy] = Region.whole(build.allocate(f"{tile.name}_next", tile.dtype, copy.target.extents, "fragment"))

    def fetch(chosen: Body, position: Expr) -> Body:
        part = slices.only(loop.body, slices.needed_in(loop.body, chosen))
        loading = (replace(each, target=held[each], via="any") if isinstance(each, ir.Copy) else each for each in part)
        return slices.for_step(loop, tuple(loading), position)

    def steps() -> Iterator[Statement]:
        for is_carried, group in itertools.groupby(loop.body, held.__contains__):
            run = tuple(group)
            if is_carried:
                yield from (replace(copy, source=held[copy], via="any") for copy in walk.find(run, ir.Copy))
            yield from fetch(run, index.minimum(loop.var + 1, loop.stop - 1)) if is_carried else run

    yield from build.when(values.less(loop.start, loop.stop), fetch(tuple(copies), loop.start))
    yield replace(loop, body=tuple(steps()), stages=0)
