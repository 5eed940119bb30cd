"""Sliced epilogue: each warp sends its part of an accumulator to global memory through two small boxes of its own."""

import math
from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects, staging
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import Dependences
from smalti.compiler.analysis.resources import fragment_layout
from smalti.compiler.layout import SharedLayout
from smalti.compiler.layout.shared import SWIZZLES
from smalti.compiler.targets.tensor_cores import ROWS
from smalti.ir import Body, Statement, build, index, walk


def _stores_by_hand(body: Body) -> bool:
    """Whether the user's roles share the tiles that leave, or the user counts groups of TMA stores."""
    counts = any(step.queue == "store" for step in walk.statements(body) if isinstance(step, ir.WaitGroup | ir.Commit))
    return counts or any(map(effects.is_role_synchronisation, walk.statements(body)))


def slice_epilogues(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not context.chip.tma or not walk.contains(kernel.body, ir.Gemm) or _stores_by_hand(kernel.body):
        return kernel
    users, unordered, layouts = effects.users(kernel.body), Dependences(kernel).unordered_stores(), dict(kernel.layouts)

    def staged(copy: ir.Copy, last: ir.Copy) -> ir.Copy | None:
        """`copy` leaves the fragment, and `last`, which may be the same, reaches the tensor."""
        total, tensor = copy.source.buffer, last.target.buffer
        tiling = staging.warp_tiling(fragment_layout(kernel, total)) if copy.source.is_whole else None
        if tiling is None or tensor.scope != "global" or last.via != "any" or len(last.target.dims) != 2:
            return None
        width = math.gcd(tiling.columns, SWIZZLES[0] // tensor.dtype.bytes)
        slots = 2 - tiling.strips * tiling.columns // width % 2  # the next tile starts with the first slot again
        shape = (tiling.warps_m * tiling.warps_n, slots, ROWS, width)
        staging_buffer = build.allocate(f"{total.name}_staging", tensor.dtype, shape, "shared", last.span)
        layouts[staging_buffer] = layout = SharedLayout.widest(shape, tensor.dtype.bytes)
        result = replace(last, source=copy.source, via="tma", staging_buffer=staging_buffer, layout=None)
        illegal = plan if isinstance(plan := staging.staged_boxes(result, staging_buffer, layout), str) else ""
        if last not in unordered:
            illegal = "the kernel touches or releases those elements later"
        elif not all(index.proves_ordered(0, start) for start in last.target.start):
            illegal = "it may start at a negative index"
        text = f"{total.name} leaves by TMA, in slices of {ROWS} x {width}"
        return result if context.chooses("epilogue", last.span, text, illegal) else None

    def last_leg(copy: ir.Copy, following: Statement | None) -> ir.Copy:
        """The copy that carries this one's target on, if that is all the target is for."""
        tile = copy.target.buffer
        if isinstance(following, ir.Copy) and following.source == copy.target and users[tile.root] == [copy, following]:
            if tile.scope == "shared" and tile.dtype is following.target.buffer.dtype:
                return following
        return copy

    def visit(body: Body) -> Iterator[Statement]:
        done: Statement | None = None
        for step, following in zip(body, (*body[1:], None), strict=False):
            if isinstance(step, ir.Copy) and step.source.buffer.scope == "fragment":
                last = last_leg(step, following)
                if result := staged(step, last):
                    done = last
                    yield result
                    continue
            if step is not done:
                yield step if isinstance(step, ir.Parallel) else walk.with_bodies(step, visit)

    return replace(kernel, body=tuple(visit(kernel.body)), layouts=layouts)
