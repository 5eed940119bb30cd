"""Issue and wait: a wgmma runs by itself until something needs its operands or its result."""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.gemms import is_wgmma
from smalti.compiler.schedule.rings import Release, Take, roles, with_work, work
from smalti.compiler.targets.tensor_cores import GROUP_THREADS
from smalti.ir import Body, Statement, build, values, walk


def sink_waits(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    body = work(kernel)
    products = [gemm for gemm in walk.find(body, ir.Gemm) if is_wgmma(gemm) and gemm.wait]
    if not products:
        return kernel
    by_hand = not roles(kernel) and any(not gemm.wait for gemm in walk.find(body, ir.Gemm))
    illegal = "the kernel waits for gemms by hand" if by_hand else ""
    if not context.chooses("sunk_waits", products[0].span, "each gemm runs on until it is needed", illegal):
        return kernel
    return with_work(kernel, tuple(sunk(body)))


def sunk(body: Body) -> Iterator[Statement]:
    """The body with each wait at the first hazard, or else at the end. A release stays behind the gemms that read."""
    running: list[ir.Gemm] = []
    held: list[Statement] = []

    def finish(count: int) -> Iterator[Statement]:
        done, running[:] = running[:count], running[count:]
        if done:
            yield _wait(done, len(running))
            free = [release for release in held if not effects.writes(release) & effects.reads(*running)]
            held[:] = [release for release in held if release not in free]
            yield from free

    for step in body:
        if isinstance(step, Release) and effects.writes(step) & effects.reads(*running):
            held.append(step)
            continue
        yield from finish(max((position + 1 for position, gemm in enumerate(running) if _meets(gemm, step)), default=0))
        if isinstance(step, ir.Gemm) and is_wgmma(step) and step.wait:
            running.append(step)
            yield replace(step, wait=False)
        else:
            yield step if isinstance(step, ir.Parallel) else walk.with_bodies(step, sunk)
    yield from finish(len(running))


def _wait(done: list[ir.Gemm], pending: int) -> ir.Wait:
    operands = tuple(matrix.region for gemm in done for matrix in (gemm.left, gemm.right, gemm.total))
    return ir.Wait("gemm", pending, operands, tuple(gemm.total.region for gemm in done), span=done[-1].span)


def _meets(gemm: ir.Gemm, step: Statement) -> bool:
    """Whether a statement must wait for a running gemm. Those on one accumulator follow each other by themselves."""
    if isinstance(step, ir.Gemm) and is_wgmma(step):
        return step.total != gemm.total and not effects.commute([gemm], [step])
    return walk.contains([step], ir.Gemm, ir.Role) or not effects.commute([gemm], [step])


def defer_waits(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """In a loop that only multiplies tiles from rings, each step waits for the gemms of the step before."""
    if not (both := roles(kernel)):
        return kernel

    def defer(loop: Statement) -> Body | None:
        if not isinstance(loop, ir.For) or not (products := [step for step in loop.body if is_wgmma(step)]):
            return None
        releases = [step for step in loop.body if isinstance(step, Release)]
        slots = min((release.ring.slots for release in releases), default=0)
        others = [step for step in loop.body if step not in products and not isinstance(step, Take | Release)]
        illegal = "it has fewer than two stages" if slots < 2 else ""
        if not all(isinstance(step, ir.Let) and not step.value.loads for step in others):
            illegal = "the loop does more than multiply"
        elif any(gemm.left.buffer.scope == "fragment" for gemm in walk.find(products, ir.Gemm)):
            illegal = "an operand is in registers"
        is_alone = both[0].count == GROUP_THREADS
        unwise = "" if slots > 3 - is_alone else "it would hold up the loads: there are too few stages"
        if not context.chooses("deferred_wait", loop.span, "each step waits for the one before", illegal, unwise):
            return None
        gemms = walk.find(products, ir.Gemm)
        issue = (replace(step, wait=False) if isinstance(step, ir.Gemm) else step for step in loop.body)
        earlier = replace(_wait(gemms, len(gemms)), reads=(gemms[0].right.region,), writes=())
        late = build.when(values.less(loop.start, loop.var), (replace(release, lag=1) for release in releases))
        body = (*(step for step in issue if step not in releases), earlier, *late)
        last = _wait(gemms, 0)
        last = replace(last, reads=tuple(ir.Region.whole(region.buffer) for region in last.reads))
        # Unless the sums are settled before the branch, ptxas sees them defined among running gemms, and serialises.
        runs = values.less(loop.start, loop.stop)
        settled = () if runs is ir.TRUE else (ir.Pin(region) for region in dict.fromkeys(last.writes))
        return *settled, *build.when(runs, (replace(loop, body=body), last, *releases))

    return with_work(kernel, walk.transform(work(kernel), defer))
