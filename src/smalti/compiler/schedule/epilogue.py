"""Sliced epilogue: each warp sends its part of an accumulator to global memory through two small boxes of its own.

If the transposes were multiplied, a warp's part is too narrow for that, and all warps together send bands of rows.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

from smalti import ir
from smalti.compiler.analysis import effects, needed, staging
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import Dependences
from smalti.compiler.analysis.resources import fragment_layout
from smalti.compiler.layout import FragmentLayout, SharedLayout
from smalti.compiler.layout.shared import SWIZZLES
from smalti.compiler.schedule.masked_loads import box_of
from smalti.compiler.targets.tensor_cores import ROWS
from smalti.ir import Body, Region, Statement, build, index, values, walk

_BANDS, _BOXES_IN_BAND = 4, 4  # a warp sends each box


def _stores_by_hand(body: Body) -> bool:
    """Whether the user's roles share the tiles that leave, or the user counts groups of TMA stores."""
    counts = any(step.queue == "store" for step in walk.statements(body) if isinstance(step, ir.WaitGroup | ir.Commit))
    return counts or any(map(effects.is_role_synchronisation, walk.statements(body)))


def _as_copy(loop: ir.Parallel, resolved: walk.Rewriter) -> ir.Copy | None:
    """A loop that stores the first rows of a tile, if they make whole slices."""
    mask, store = needed.masked_store(loop)
    if not store or len(loop.vars) != 2 or len(values.conjuncts(mask)) != 1 or mask.loads:
        return None
    height, box = needed.limit_of(loop.vars[0], mask, loop), box_of(store.buffer, store.indices, loop)
    if height is None or not box or not index.is_multiple(resolved(height), ROWS):
        return None
    load = next(iter(walk.loads([store.value])), None)
    if not load or load.indices != loop.vars or load.buffer.shape != loop.extents or store.buffer.scope != "global":
        return None
    is_plain = store.value is values.cast(load, store.buffer.dtype) and not any(at.loads for at in box.start)
    return ir.Copy(Region.whole(load.buffer), box, height=height, span=loop.span) if is_plain else None


def _staging_shape(layout: FragmentLayout, size: int, threads: int) -> tuple[int, ...] | None:
    """(warps, slots, rows, columns), or for bands (slots, rows, columns). An element has `size` bytes."""
    panel = SWIZZLES[0] // size
    if tiling := staging.warp_tiling(layout):
        width = math.gcd(tiling.columns, panel)
        slots = 2 - tiling.strips * tiling.columns // width % 2  # the next tile starts with the first slot again
        return tiling.warps_m * tiling.warps_n, slots, ROWS, width
    if not staging.turned_tiling(layout) or layout.thread_count != threads:
        return None
    (rows, columns), warps = layout.shape, threads // 32
    if rows % ROWS or columns % panel or columns // panel > warps:
        return None
    height = math.gcd(rows, ROWS * max(_BOXES_IN_BAND * panel // columns, 1))
    return min(rows // height, _BANDS), height, columns


def slice_epilogues(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not context.chip.tma or not walk.contains(kernel.body, ir.Gemm) or _stores_by_hand(kernel.body):
        return kernel
    resolved = needed.resolver(kernel.body)
    cut = {copy: loop for loop in walk.find(kernel.body, ir.Parallel) if (copy := _as_copy(loop, resolved))}
    copies: dict[Statement, Body] = {loop: (copy,) for copy, loop in cut.items()}
    kernel = replace(kernel, body=walk.transform(kernel.body, copies.get))
    users, unordered, layouts = effects.users(kernel.body), Dependences(kernel).unordered_stores(), dict(kernel.layouts)
    threads = dict(effects.steps(kernel.body, kernel.threads))
    buffers: dict[Hashable, ir.Buffer] = {}  # a role's results take turns in the same boxes, with no barrier between

    def staged(copy: ir.Copy, last: ir.Copy, owner: Statement | None) -> ir.Copy | None:
        """`copy` leaves the fragment, and `last`, which may be the same, reaches the tensor."""
        total, tensor = copy.source.buffer, last.target.buffer
        if not copy.source.is_whole or tensor.scope != "global" or last.via != "any" or len(last.target.dims) != 2:
            return None
        if not (shape := _staging_shape(fragment_layout(kernel, total), tensor.dtype.bytes, threads[copy])):
            return None
        fresh = build.allocate(f"{total.name}_staging", tensor.dtype, shape, "shared", last.span)
        staging_buffer = buffers.setdefault((owner, tensor.dtype, shape), fresh)
        layouts[staging_buffer] = layout = SharedLayout.widest(shape, tensor.dtype.bytes)
        result = replace(last, source=copy.source, via="tma", staging_buffer=staging_buffer, layout=None)
        illegal = plan if isinstance(plan := staging.staged_boxes(result, staging_buffer, layout), str) else ""
        if last not in unordered:
            illegal = "the kernel touches or releases those elements later"
        elif not all(index.proves_ordered(0, start) for start in last.target.start):
            illegal = "it may start at a negative index"
        text = f"{total.name} leaves by TMA, in slices of {shape[-2]} x {shape[-1]}"
        return result if context.chooses("epilogue", last.span, text, illegal) else None

    def last_leg(copy: ir.Copy, following: Statement | None) -> ir.Copy:
        """The copy that carries this one's target on, if that is all the target is for."""
        tile = copy.target.buffer
        if isinstance(following, ir.Copy) and following.source == copy.target and users[tile.root] == [copy, following]:
            if tile.scope == "shared" and tile.dtype is following.target.buffer.dtype:
                return following
        return copy

    def visit(body: Body, owner: Statement | None = None) -> Iterator[Statement]:
        done: Statement | None = None
        for step, following in zip(body, (*body[1:], None), strict=False):
            if isinstance(step, ir.Copy) and step.source.buffer.scope == "fragment":
                last = last_leg(step, following)
                if result := staged(step, last, owner):
                    done = last
                    yield result
                    continue
            if isinstance(step, ir.Copy) and step in cut and step is not done:
                yield cut[step]
            elif step is not done:
                inner = partial(visit, owner=step if isinstance(step, ir.Role) else owner)
                yield step if isinstance(step, ir.Parallel) else walk.with_bodies(step, inner)

    return replace(kernel, body=tuple(visit(kernel.body)), layouts=layouts)
