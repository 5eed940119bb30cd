"""Rotation: a loop's last gemm moves behind the next step's first, and so runs under the work between them.

for k: head(k); middle(k); tail(k)      head(0); middle(0)
                                        for k from 1: head(k); tail(k - 1); middle(k)
                                        tail(last)
"""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects, resources
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.gemms import is_wgmma
from smalti.compiler.schedule.rings import Release, Take, roles, with_work
from smalti.compiler.schedule.waits import sunk
from smalti.ir import Body, Statement, Var, build, values, walk


def rotate(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not (both := roles(kernel)):
        return kernel
    workers = both[0]

    def visit(loop: Statement) -> Body | None:
        if not isinstance(loop, ir.For) or not (parts := _parts(loop.body)):
            return None
        illegal, unwise = _obstacle(*parts), ""
        rotated = () if illegal else _rotated(loop, *parts)
        if rotated:
            needed = resources.registers(kernel, tuple(sunk(rotated)))
            most = resources.occupancy(workers.count, needed, context.chip.shared_limit, context.chip).registers
            unwise = f"it would need about {needed} registers, of {most}" if needed > most else ""
        text = "the last gemm of each step runs under the next step's other work"
        return rotated if context.chooses("rotation", loop.span, text, illegal, unwise) else None

    return with_work(kernel, walk.transform(workers.body, visit))


def _parts(body: Body) -> tuple[Body, Body, Body] | None:
    """The head ends with the first run of gemms, and the tail starts with the last. Other tile work lies between."""
    issues = [isinstance(step, Take | Release) or is_wgmma(step) for step in body]
    products = [position for position, step in enumerate(body) if is_wgmma(step)]
    if len(products) < 2:
        return None
    start, stop = products[0], products[-1]
    while start < stop and issues[start]:
        start += 1
    while start < stop and issues[stop - 1] and not isinstance(body[stop - 1], Release):
        stop -= 1
    return (body[:start], body[start:stop], body[stop:]) if walk.contains(body[start:stop], ir.TileOp) else None


def _obstacle(head: Body, middle: Body, tail: Body) -> str:
    if any(step.ring.slots < 2 for step in walk.statements(head + middle + tail) if isinstance(step, Take)):
        return "it has fewer than two stages"
    if any(
        walk.contains(step.body, Take) for step in walk.statements(middle + tail) if isinstance(step, ir.For | ir.While)
    ):
        return "the next step's tiles are loaded only after those of an inner loop"
    if walk.contains(middle, ir.Gemm):
        return "there are more gemms in the middle of the loop"
    if not effects.commute(tail, head) or effects.is_ordered(middle):
        return "a step's first gemm must wait for the last one of the step before"
    if not walk.free_vars(tail).isdisjoint(var for step in head + middle for var in walk.bound(step)):
        return "the last gemm needs a scalar of its own step"
    return ""


def _rotated(loop: ir.For, head: Body, middle: Body, tail: Body) -> Body:
    early: list[Statement] = []
    late: list[Statement] = []  # whatever must wait for the tail goes last
    for step in middle:
        (early if effects.commute((*tail, *late), [step]) else late).append(step)
    middle = (*early, *late)
    var = Var.ranging(loop.var.name, loop.stop, loop.start + 1)

    def at(body: Body, number: ir.Expr) -> Body:
        return walk.substitute(body, {loop.var: number})

    steady = replace(loop, var=var, start=loop.start + 1, body=at(head, var) + at(tail, var - 1) + at(middle, var))
    body = (*at(head + middle, loop.start), steady, *at(tail, loop.stop - 1))
    return build.when(values.less(loop.start, loop.stop), body)
