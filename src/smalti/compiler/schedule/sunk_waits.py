"""Issue and wait: a wgmma runs by itself until something depends on it."""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import Dependences, is_ordered
from smalti.compiler.analysis.gemms import is_wgmma
from smalti.ir import Body, Statement, walk


def sink_waits(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    products = [gemm for gemm in walk.find(kernel.body, ir.Gemm) if is_wgmma(gemm) and gemm.wait]
    if not products:
        return kernel
    illegal = "the kernel waits for gemms by hand" if waits_by_hand(kernel.body) else ""
    if not context.chooses("sunk_waits", products[0].span, "each gemm runs on until it is needed", illegal):
        return kernel
    return replace(kernel, body=tuple(sunk(kernel.body, Dependences(kernel))))


def waits_by_hand(body: Body) -> bool:
    """The user's waits name no regions. They count groups, so the compiler must add none."""
    return any(wait.queue == "gemm" and not wait.reads for wait in walk.find(body, ir.WaitGroup))


def sunk(body: Body, dependences: Dependences) -> Iterator[Statement]:
    """The body with each wait at the first hazard, or else at the end. A release stays behind the gemms that read."""
    running: list[ir.Gemm] = []
    held: list[Statement] = []

    def finish(count: int) -> Iterator[Statement]:
        done, running[:] = running[:count], running[count:]
        if done:
            yield wait_for(done, len(running))
            free = [release for release in held if not effects.writes(release) & effects.reads(*running)]
            held[:] = [release for release in held if release not in free]
            yield from free

    for step in body:
        if isinstance(step, ir.ConsumerRelease) and effects.writes(step) & effects.reads(*running):
            held.append(step)
            continue
        needed = (position + 1 for position, gemm in enumerate(running) if _must_wait(gemm, step, dependences))
        yield from finish(max(needed, default=0))
        if isinstance(step, ir.Gemm) and is_wgmma(step) and step.wait:
            running.append(step)
            yield replace(step, wait=False)
        elif isinstance(step, ir.Parallel):
            yield step
        else:
            yield walk.with_bodies(step, lambda inner: sunk(inner, dependences))
    yield from finish(len(running))


def wait_for(done: list[ir.Gemm], pending: int) -> ir.WaitGroup:
    operands = tuple(matrix.region for gemm in done for matrix in (gemm.a, gemm.b, gemm.accumulator))
    return ir.WaitGroup("gemm", pending, operands, tuple(gemm.accumulator.region for gemm in done), span=done[-1].span)


def _must_wait(gemm: ir.Gemm, step: Statement, dependences: Dependences) -> bool:
    """Gemms on one accumulator follow each other by themselves. Other gemms and waits would upset the count."""
    if isinstance(step, ir.Gemm) and is_wgmma(step):
        return step.accumulator != gemm.accumulator and not dependences.commute([gemm], [step])
    return (
        walk.contains([step], ir.Gemm, ir.Role, ir.WaitGroup)
        or is_ordered(step)
        or not dependences.commute([gemm], [step])
    )
