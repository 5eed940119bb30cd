"""Jumps become branches where threads work together: a thread that has jumped would miss the next barrier."""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.uniformity import Uniformity
from smalti.ir import Body, Buffer, Statement, build, index, values, walk
from smalti.ir.dtypes import BOOL

_LONGEST = 1 << 12  # steps


def remove_jumps(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Every continue goes, a return before a tile operation, and a break that some threads take from a short loop."""
    if not walk.contains(kernel.body, ir.Jump) or not _is_shared(kernel.body):
        return kernel
    first = next((at for at, step in enumerate(kernel.body) if returns(step)), len(kernel.body))
    if walk.contains(kernel.body[first:], ir.TileOp):  # threads that have returned would miss it
        kernel = replace(kernel, body=_without_returns(kernel.body))
    uniformity = Uniformity(kernel)

    def visit(body: Body) -> Iterator[Statement]:
        for step in body:
            inner = step if isinstance(step, ir.Parallel) else walk.with_bodies(step, visit)
            if not isinstance(inner, ir.For | ir.While) or not _is_shared(inner.body):
                yield inner
                continue
            inner = replace(inner, body=without_jumps(inner.body, "continue"))
            if isinstance(inner, ir.For) and uniformity.diverges(step) and _can_run_out(inner, uniformity):
                done = build.allocate("done", BOOL, (), "local")
                yield replace(build.store(done, (), ir.FALSE), span=step.span)
                rest = build.when(values.negate(build.load(done)), skipping(inner.body, "break", done))
                inner = replace(inner, body=walk.located(rest, step.span))
            yield inner

    return replace(kernel, body=tuple(visit(kernel.body)))


def _without_returns(body: Body) -> Body:
    returned = build.allocate("returned", BOOL, (), "local")
    changed = returns_as_breaks(body, returned)
    start = () if changed == body else walk.located([build.store(returned, (), ir.FALSE)], body[0].span)
    return *start, *without_jumps(changed, "return")


def _can_run_out(loop: ir.For, uniformity: Uniformity) -> bool:
    """Whether threads that are done may idle through all the other steps, which spares them a vote in each."""
    is_endless = (index.constant(loop.stop - loop.start) or 0) > _LONGEST
    return not (is_endless or uniformity.varies(loop.start, loop.stop) or walk.contains(loop.body, ir.TileOp))


def _is_shared(body: Body) -> bool:
    return walk.contains(body, ir.TileOp) or any(buffer.scope == "shared" for buffer in effects.writes(*body))


def _jumps(step: Statement, kind: str) -> bool:
    """Whether it is such a jump, or a branch that holds one outside any further loop."""
    if isinstance(step, ir.If):
        return any(_jumps(inner, kind) for inner in step.body + step.otherwise)
    return isinstance(step, ir.Jump) and step.kind == kind


def without_jumps(body: Body, kind: str) -> Body:
    """The body, whose end is where these jumps lead. If one arm always jumps, the rest joins the other."""
    position = next((at for at, step in enumerate(body) if _jumps(step, kind)), len(body))
    head, step, rest = body[:position], body[position] if position < len(body) else None, body[position + 1 :]
    if not isinstance(step, ir.If):
        return head
    goes_on = [not any(isinstance(each, ir.Jump) for each in arm) for arm in walk.bodies(step)]
    if rest and all(goes_on):
        skipped = build.allocate("skipped", BOOL, (), "local")
        start = replace(build.store(skipped, (), ir.FALSE), span=step.span)
        return *head, start, *skipping((step, *rest), kind, skipped)
    first, second = (
        without_jumps(arm + rest * more, kind) for arm, more in zip(walk.bodies(step), goes_on, strict=True)
    )
    return *head, replace(step, body=first, otherwise=second)


def skipping(body: Body, kind: str, flag: Buffer) -> Body:
    """Each jump sets the flag, and what follows it runs only while that is clear."""
    for position, step in enumerate(body):
        if isinstance(step, ir.Jump) and step.kind == kind:
            return *body[:position], replace(build.store(flag, (), ir.TRUE), span=step.span)
        if _jumps(step, kind):
            branch = walk.with_bodies(step, lambda arm: skipping(arm, kind, flag))
            rest = build.when(values.negate(build.load(flag)), skipping(body[position + 1 :], kind, flag))
            return *body[:position], branch, *walk.located(rest, step.span)
    return body


def returns(step: Statement) -> bool:
    return any(jump.kind == "return" for jump in walk.find([step], ir.Jump))


def returns_as_breaks(body: Body, returned: Buffer, in_loop: bool = False) -> Body:
    """A return in a loop sets the flag and leaves the loop. The flag is tested after it."""
    result: list[Statement] = []
    for step in body:
        is_loop, leaving = isinstance(step, ir.For | ir.While), ir.Jump("break" if in_loop else "return")
        if isinstance(step, ir.Jump) and step.kind == "return" and in_loop:
            result += walk.located((build.store(returned, (), ir.TRUE), leaving), step.span)
        elif returns(step):
            result.append(walk.with_bodies(step, lambda inner: returns_as_breaks(inner, returned, in_loop or is_loop)))  # noqa: B023
            result += walk.located([ir.If(build.load(returned), (leaving,))] if is_loop else [], step.span)
        else:
            result.append(step)
    return tuple(result)
