"""A kernel that only streams elements gets fewer threads, each with more loads in flight.

An SM holds a fixed number of threads. If each has only a few bytes on their way, they cannot keep memory busy.
"""

import math
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.sites import Site
from smalti.ir import Statement, walk

_IN_FLIGHT = 32  # bytes for each thread


def thin_blocks(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    steps, chip = [step for step, _ in effects.steps(kernel.body)], context.chip
    if not all(map(_is_elementwise, steps)) or not _is_for_any_threads(kernel):
        return kernel
    sites = (Site(step, kernel.threads, chip.warp) for step in steps if isinstance(step, ir.Parallel | ir.Copy))
    loaded, threads = sum(map(_streamed_bytes, sites)), kernel.threads
    least = max(chip.warp, chip.sm_threads // chip.sm_blocks)
    while 0 < loaded < _IN_FLIGHT * threads and threads % (2 * least) == 0:
        threads //= 2
    if threads == kernel.threads:
        return kernel
    fits = math.prod(extent.high for extent in kernel.grid) * kernel.threads <= chip.sm_count * chip.sm_threads
    text = f"a block has {threads} threads, so that each has more loads in flight"
    if not context.chooses("thinning", kernel.span, text, unwise="all the blocks run at once" if fits else ""):
        return kernel
    return replace(kernel, threads=threads, thread=ir.Var.ranging("thread", threads))


def _is_elementwise(step: Statement) -> bool:
    """Whether it does the same however many threads there are."""
    if isinstance(step, ir.Parallel):
        inside = (isinstance(each, ir.Let | ir.Store | ir.If) for each in walk.statements(step.body))
        return all(inside) and step.layout is None and all(isinstance(each, ir.Const) for each in step.extents)
    if isinstance(step, ir.Copy):
        return step.via in ("any", "threads") and step.layout is None
    return isinstance(step, ir.Let | ir.If) or (isinstance(step, ir.Assert) and step.assumed)


def _is_for_any_threads(kernel: ir.Kernel) -> bool:
    is_private = any(buffer.scope not in ("global", "fragment") for buffer in walk.buffers(kernel.body))
    return not (is_private or kernel.layouts or kernel.thread in walk.free_vars(kernel.body))


def _streamed_bytes(site: Site) -> int:
    """What it loads, but for the elements that several of its steps share."""
    moving = {var for var in site.loop.vars if var.high}
    named = {let.var: let.value.vars for let in walk.find(site.loop.body, ir.Let)}

    def follows(parts: tuple[ir.Expr, ...]) -> set[ir.Var]:
        return {each for part in parts for var in part.vars for each in (var, *named.get(var, ()))}

    loads = (each for each in site.in_memory if not each.writes and moving <= follows(each.indices))
    return math.prod(site.shape) * sum(each.buffer.dtype.bytes for each in loads)
