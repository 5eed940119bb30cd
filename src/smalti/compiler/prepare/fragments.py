"""Fragments that are used in ways which registers spread over threads cannot serve."""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects, tables
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.uniformity import Uniformity
from smalti.compiler.layout import replicated
from smalti.ir import Buffer, Statement, walk

_REPLICATED = 64  # elements: a larger fragment is not worth holding whole in every thread


def place_fragments(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """A fragment that per-thread code indexes is held whole by every thread if it is small, else in shared memory."""
    reasons: dict[Buffer, str] = {}
    wanted: dict[Buffer, int] = {}
    for step, threads in effects.steps(kernel.body, kernel.threads):
        if not isinstance(step, ir.TileOp):
            read, written = walk.own_effects(step)
            loads = [region.buffer for region in read + written]
        else:
            loads = [load.buffer for load in walk.loads(walk.expressions(step))]
        for buffer in loads:
            if buffer.scope == "fragment":
                wanted[buffer.root] = max(threads, wanted.get(buffer.root, 0))
    for step, threads in effects.steps(kernel.body, kernel.threads) if wanted else ():
        for buffer in wanted.keys() & effects.touches(step) if isinstance(step, ir.TileOp) else ():
            wanted[buffer] = max(threads, wanted[buffer])
    in_gemms = effects.touches(*walk.find(kernel.body, ir.Gemm))
    scattered = _scattered(kernel) if wanted else set()
    for buffer in wanted:
        if buffer.count > _REPLICATED or buffer in in_gemms or buffer in scattered or not context.is_on("registers"):
            reasons[buffer] = "code outside T.Parallel indexes it"
    in_loops = set(walk.statements(walk.find(kernel.body, ir.Parallel)))
    for atomic in walk.find(kernel.body, ir.Atomic):
        if atomic.buffer.scope == "fragment" and (atomic.buffer in wanted or not _may_be_private(atomic, in_loops)):
            reasons[atomic.buffer.root] = "it is updated atomically"
    for view in walk.buffers(kernel.body):
        if view.scope == "fragment" and view.dtype.bits != view.root.dtype.bits:
            reasons[view.root] = "a view has elements of another size"
    reasons.update(dict.fromkeys(_steady_operands(kernel), "the gemms of a loop read it there"))
    for buffer, reason in reasons.items():
        context.fallback("layout", buffer.span, f"{buffer.name} is in shared memory: {reason}")
    whole = {buffer: replicated(buffer.extents, count) for buffer, count in wanted.items() if buffer not in reasons}
    moved = {buffer: replace(buffer, scope="shared") for buffer in reasons}
    body = walk.rename(kernel.body, moved) if moved else kernel.body
    return replace(kernel, body=body, layouts={**kernel.layouts, **whole})


def _may_be_private(atomic: ir.Atomic, in_loops: set[Statement]) -> bool:
    """Whether layouts may give all the steps that update an element to the thread that holds it."""
    is_update = atomic.operation not in ("load", "store", "cas", "exchange") and atomic.order == "relaxed"
    is_folded = all(map(tables.is_tabular, atomic.indices)) and any(at.operands for at in atomic.indices)
    return atomic in in_loops and is_update and is_folded and not atomic.result and not atomic.buffer.base


def _steady_operands(kernel: ir.Kernel) -> Iterator[Buffer]:
    """Those that a loop never changes, and would else copy to shared memory in each step."""
    totals = {gemm.accumulator.buffer.root for gemm in walk.find(kernel.body, ir.Gemm)}
    for loop in (step for step, _ in effects.steps(kernel.body) if totals and isinstance(step, ir.For | ir.While)):
        for gemm in walk.find(loop.body, ir.Gemm):
            sides = (side.buffer.root for side in (gemm.b, *[gemm.a] * (gemm.a.dims != (0, 1))))
            yield from (
                each for each in sides if each.scope == "fragment" and each not in totals | effects.writes(loop)
            )


def _scattered(kernel: ir.Kernel) -> set[Buffer]:
    """The fragments that per-thread code writes, and not in the same way in every thread of the block."""
    uniformity, in_roles = Uniformity(kernel), set(walk.statements(walk.find(kernel.body, ir.Role)))
    stores = (step for step, _ in effects.steps(kernel.body) if isinstance(step, ir.Store))
    apart = (store for store in stores if store in in_roles or not uniformity.is_uniform(store))
    return {buffer for buffer in effects.writes(*apart) if buffer.scope == "fragment"}
