"""Loops that fill a shared tile from a box of a tensor, as copies that TMA can do.

A mask, such as that of a slice with a run-time bound, does not stop that. The whole box is loaded, and in the few steps
in which the mask drops something, the consumers overwrite that before they use the tile.
"""

from dataclasses import replace
from typing import NamedTuple

from smalti import ir
from smalti.compiler.analysis import boxes
from smalti.compiler.analysis.dependence import Dependences
from smalti.compiler.schedule.splitting import at_every_point
from smalti.ir import Body, Expr, Region, build, index, values, walk


class BoxLoad(NamedTuple):
    """The copy and then the patch do what the loop does."""

    loop: ir.Parallel
    copy: ir.Copy
    patch: Body


def as_box_load(loop: ir.Parallel, kernel: ir.Kernel, dependences: Dependences) -> BoxLoad | None:
    store = loop.body[0]
    if len(loop.body) > 1 or not isinstance(store, ir.Store) or store.indices != loop.vars:
        return None
    mask, load, filler = (
        store.value.operands if walk.operation_of(store.value) == "select" else (ir.TRUE, store.value, None)
    )
    if (
        not isinstance(load, ir.Load)
        or not (box := box_of(load.buffer, load.indices, loop))
        or (filler and filler.loads)
    ):
        return None
    copy = ir.Copy(box, Region.whole(store.buffer), layout=loop.layout, span=loop.span)
    if isinstance(boxes.of_copy(copy, kernel), str):
        return None
    if filler is None:
        return BoxLoad(loop, copy, ())
    read = (each.buffer.root for each in walk.loads([mask, load]))
    tests = [part if part.vars.isdisjoint(loop.vars) else at_every_point(part, loop) for part in values.conjuncts(mask)]
    if None in tests or dependences.hears_from_outside or any(map(dependences.is_written, read)):
        return None
    is_whole = values.all_of(filter(None, tests))
    if isinstance(is_whole, ir.Const) or dependences.uniformity.varies(is_whole, at=loop):
        return None
    masking = replace(loop, body=build.when(values.negate(mask), [replace(store, value=filler)]))
    return BoxLoad(loop, copy, (ir.Patch(values.negate(is_whole), (masking,), span=loop.span),))


def box_of(buffer: ir.Buffer, element: tuple[Expr, ...], loop: ir.Parallel) -> Region | None:
    """What an access touches over the loop, if each variable in turn walks along a dimension of its own."""
    sides: dict[Expr, Expr] = dict(zip(loop.vars, loop.extents, strict=True))
    moving = [[var for var in loop.vars if var in position.vars] for position in element]
    if [var for each in moving for var in each] != list(loop.vars) or any(len(each) > 1 for each in moving):
        return None
    start = tuple(position - each[0] if each else position for position, each in zip(element, moving, strict=True))
    if any(not position.vars.isdisjoint(loop.vars) for position in start):
        return None
    return Region(buffer, start, tuple(sides[each[0]] if each else index.lift(1) for each in moving))
