"""Ping-pong: one warpgroup issues its gemms while the others do their other work. They take turns at named barriers."""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.gemms import is_wgmma
from smalti.compiler.targets.tensor_cores import GROUP_THREADS
from smalti.ir import Body, Statement, build, values, walk

_FIRST_NAME = 1


def take_turns(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not effects.has_added_roles(kernel.body):
        return kernel
    consumers, *others = kernel.body
    assert isinstance(consumers, ir.Role)
    if consumers.count % GROUP_THREADS or consumers.count == GROUP_THREADS:
        return kernel
    groups, group = consumers.count // GROUP_THREADS, consumers.thread // GROUP_THREADS
    take = ir.Barrier("block", group + _FIRST_NAME, 2 * GROUP_THREADS)
    hand_on = ir.Barrier("block", (group + 1) % groups + _FIRST_NAME, 2 * GROUP_THREADS, wait=False)
    in_channels = effects.writes(*walk.find(consumers.body, ir.ConsumerWait))

    def visit(loop: Statement) -> Body | None:
        if not isinstance(loop, ir.For) or not (run := _first_run(loop.body)):
            return None
        before, issue, after = loop.body[: run.start], loop.body[run.start : run.stop], loop.body[run.stop :]
        if not walk.contains(before + after, ir.Parallel, ir.Reduce):
            return None
        # Any other shared operand may need a barrier among all the groups, which those without the turn never reach.
        operands = (side.buffer for gemm in walk.find(issue, ir.Gemm) for side in (gemm.a, gemm.b))
        is_private = all(each in in_channels or each.scope == "fragment" for each in operands)
        illegal = "" if is_private else "threads write an operand"
        illegal = "the kernel has roles of its own" if walk.contains(consumers.body, ir.Role) else illegal
        is_rotated = len(walk.find(issue, ir.Gemm)) > 1 and not walk.contains(after, ir.Gemm)
        unwise = "" if is_rotated else "the loop does not issue its gemms together"
        if not context.chooses("turns", loop.span, "the warpgroups take turns to issue their gemms", illegal, unwise):
            return None
        return (replace(loop, body=(*before, *walk.located((take, *issue, hand_on), issue[0].span), *after)),)

    body = walk.transform(consumers.body, visit)
    if body == consumers.body:
        return kernel
    first, last = build.when(values.equal(group, groups - 1), [hand_on]), build.when(values.equal(group, 0), [take])
    return replace(kernel, body=(replace(consumers, body=walk.located((*first, *body, *last), kernel.span)), *others))


def _first_run(body: Body) -> range:
    """The first gemms that are issued with no wait between them."""
    run = range(0)
    for position, step in enumerate(body):
        if isinstance(step, ir.Gemm) and is_wgmma(step) and not step.wait:
            run = range(run.start if run else position, position + 1)
        elif run and not isinstance(step, ir.ConsumerWait):
            break
    return run
