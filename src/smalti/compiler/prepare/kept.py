"""Operands of wgmma that a loop keeps in registers, unchanged, from step to step.

ptxas 13.0 may give their registers to a later wgmma of the step, and say nothing; 13.2 does not. So they move to
shared memory, or where that is full, each step multiplies a fresh copy.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.liveness import Liveness
from smalti.compiler.targets.tensor_cores import GROUP_WARPS, ROWS
from smalti.ir import Body, Statement, Var, build, values, walk


def protect_operands(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    products = list(dict.fromkeys(_with_kept_operands(kernel))) if context.chip.wgmma else []
    if not products:
        return kernel
    is_full = "operands" in context.dropped
    for gemm in products:
        how = "copied in each step" if is_full else "in shared memory"
        context.fallback("operands", gemm.span, f"{gemm.a.buffer.name} is {how}: ptxas may overwrite a kept operand")
    if not is_full:
        moved = {gemm.a.buffer.root: replace(gemm.a.buffer.root, scope="shared") for gemm in products}
        return replace(kernel, body=walk.rename(kernel.body, moved))

    def refresh(gemm: Statement) -> Body | None:
        return _from_a_copy(gemm, kernel.thread) if isinstance(gemm, ir.Gemm) and gemm in products else None

    return replace(kernel, body=walk.transform(kernel.body, refresh))


def _with_kept_operands(kernel: ir.Kernel) -> Iterator[ir.Gemm]:
    liveness = functools.cache(lambda: Liveness(kernel.body))
    for loop in (step for step in walk.statements(kernel.body) if isinstance(step, ir.For | ir.While)):
        for gemm in walk.find(loop.body, ir.Gemm):
            left = gemm.a.buffer.root
            if left.scope == "fragment" and gemm.a.shape[0] >= GROUP_WARPS * ROWS:
                if left in liveness().after[gemm] & liveness().after[loop.body[-1]]:
                    yield gemm


def _from_a_copy(gemm: ir.Gemm, thread: Var) -> Body:
    """Each thread reads its own number back through a shuffle, which no compiler sees through or hoists."""
    left, echo = gemm.a, Var("echo", thread.dtype)
    fresh = build.allocate(f"{left.buffer.name}_fresh", left.buffer.dtype, left.shape, "fragment")

    def step(point: tuple[Var, ...]) -> Body:
        value = build.load(left.buffer, *left.element(*point))
        return (
            build.store(fresh, point, values.select(values.equal(echo, thread), value, values.const(0, fresh.dtype))),
        )

    return (
        ir.Shuffle(echo, "index", thread, thread % 32),
        build.parallel(left.shape, step),
        replace(gemm, a=ir.Matrix(ir.Region.whole(fresh), (0, 1))),
    )
