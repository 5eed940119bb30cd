"""Joins neighbouring parallel loops, so that a chain of steps on each element is one pass over the tile."""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.steps import tells_the_step
from smalti.ir import index, walk

_MOST_STATEMENTS = 16  # a longer loop would run out of vector registers


def fuse(body: ir.Body) -> ir.Body:
    result: list[ir.Statement] = []
    for statement in map(_squeezed, body):
        if result and (joined := _joined(result[-1], statement)):
            result[-1] = joined
        else:
            result.append(walk.with_bodies(statement, fuse))
    return tuple(result)


def _squeezed(loop: ir.Statement) -> ir.Statement:
    """A parallel loop without its axes of one step."""
    if not isinstance(loop, ir.Parallel):
        return loop
    axes = {var: extent for var, extent in zip(loop.vars, loop.extents, strict=True) if index.constant(extent) != 1}
    body = walk.substitute(loop.body, {var: 0 for var in loop.vars if var not in axes})
    return replace(loop, vars=tuple(axes), extents=tuple(axes.values()), body=body)


def _joined(first: ir.Statement, second: ir.Statement) -> ir.Parallel | None:
    if not (isinstance(first, ir.Parallel) and isinstance(second, ir.Parallel) and first.extents == second.extents):
        return None
    if not _is_plain(first) or not _is_plain(second) or len(first.body + second.body) > _MOST_STATEMENTS:
        return None
    later = walk.substitute(second.body, dict(zip(second.vars, first.vars, strict=True)))
    before, after = walk.effects(*first.body), walk.effects(*later)
    for writes, others in (before.writes, after.reads + after.writes), (after.writes, before.reads):
        for write in writes:
            if any(
                _may_overlap(write, other) and (write != other or not tells_the_step(write.start, first))
                for other in others
            ):
                return None
    return replace(first, body=walk.located(first.body, first.span) + walk.located(later, second.span))


def _is_plain(loop: ir.Parallel) -> bool:
    """Steps that pass data through local buffers belong to threads, and must stay as they are."""
    simple = all(isinstance(statement, ir.Let | ir.Store | ir.If) for statement in walk.statements(loop.body))
    return simple and all(buffer.scope != "local" for buffer in walk.buffers(loop.body))


def _may_overlap(one: ir.Region, other: ir.Region) -> bool:
    """A caller may pass one tensor for two parameters."""
    return one.buffer.root is other.buffer.root or one.buffer.scope == other.buffer.scope == "global"
