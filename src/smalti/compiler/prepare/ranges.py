"""Giving each use of a reused tile a buffer of its own, so that reuse makes no false dependence or layout conflict."""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects, gemms
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.liveness import Liveness
from smalti.ir import Body, Buffer, Statement, walk


def split_live_ranges(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """From where a tile is overwritten, rename it to the end of that body, if nothing later reads what it holds."""
    if effects.is_hand_scheduled(kernel.body) or walk.contains(kernel.body, ir.Role, ir.Jump):
        return kernel
    liveness = Liveness(kernel.body)
    kept = gemms.plain_buffers(kernel.body) | set(kernel.layouts)
    seen: set[Buffer] = set()

    def visit(body: Body, names: dict[Buffer, Buffer]) -> Iterator[Statement]:
        for statement in body:
            for buffer in (effects.overwritten(statement) & seen) - kept - liveness.after[body[-1]]:
                if buffer.scope in ("shared", "fragment"):
                    names[buffer] = replace(buffer)
            if isinstance(statement, ir.Parallel) or not walk.bodies(statement):
                seen.update(effects.touches(statement))
                yield from walk.rename((statement,), names) if names else (statement,)
            else:
                head = walk.Rewriter(renamed=names)
                inner = walk.with_bodies(statement, lambda part: visit(part, dict(names)))
                yield replace(inner, condition=head(inner.condition)) if isinstance(inner, ir.If | ir.While) else inner

    return replace(kernel, body=tuple(visit(kernel.body, {})))
