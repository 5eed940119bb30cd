"""Interleaving, on thread IR: a step's cp.async copies are dealt out among the layers of the gemm that follows them.

Issued in one burst after a barrier, they keep every warp away from the tensor cores at the same time. For the same
reason, a loop that only multiplies keeps one layer's operands in hand, to multiply while it reads the next step's.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects, resources
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import is_ordered
from smalti.ir import Body, Buffer, Statement, build, index, values, walk


def interleave_copies(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    registers = resources.register_limit(kernel.threads, 1, context.chip)

    def visit(loop: Statement) -> Body | None:
        if not isinstance(loop, ir.For):
            return None
        for position, (commit, layers) in enumerate(itertools.pairwise(loop.body)):
            copies = tuple(itertools.takewhile(_only_starts_copies, reversed(loop.body[:position])))[::-1]
            before, after = loop.body[: position - len(copies)], loop.body[position + 2 :]
            if copies and isinstance(commit, ir.Commit) and isinstance(layers, ir.For) and _is_gemm(layers):
                unwise = "the loads are under a branch" if any(isinstance(each, ir.If) for each in copies) else ""
                if context.chooses("interleaving", layers.span, "the loads are issued within this gemm", "", unwise):
                    body = (*layers.body[:-1], *_share(copies, layers), layers.body[-1])
                    return _one_layer_behind(loop, before, replace(layers, body=body), (commit, *after), registers)
        return None

    return replace(kernel, body=walk.transform(kernel.body, visit)) if context.chip.async_copy else kernel


def _one_layer_behind(loop: ir.For, before: Body, layers: ir.For, after: Body, registers: int) -> Body:
    """Each layer multiplies the operands of the one before: the first has zeros, and one more follows the loop."""
    *fetching, product = layers.body
    totals = effects.writes(product)
    others = (*before, *fetching, *after)
    operands = [each for each in walk.buffers([product]) if each not in totals]
    needed = resources.SCALAR_REGISTERS + sum(each.count * each.dtype.bytes for each in (*totals, *operands * 2)) // 4
    is_tied = walk.free_vars([product]) or totals & effects.touches(*others) or walk.contains(others, ir.Jump, ir.Mma)
    if is_tied or needed > registers:
        return (replace(loop, body=(*before, layers, *after)),)
    kept = {each: replace(each, name=f"{each.name}_before") for each in operands}

    def keep(value: Callable[[Buffer, ir.Expr], ir.Index]) -> Iterator[Statement]:
        for new, old in kept.items():
            yield from build.repeat("r", new.count, lambda at: [build.store(old, (at,), value(new, at))])  # noqa: B023

    late = walk.rename((product,), kept)
    layers = replace(layers, body=(*fetching, *late, *walk.located(keep(build.load), product.span)))
    return *keep(lambda *_: 0), replace(loop, body=(*before, layers, *after)), *late


def _only_starts_copies(step: Statement) -> bool:
    return walk.contains([step], ir.AsyncMove) and all(
        isinstance(each, ir.If | ir.For | ir.Let | ir.AsyncMove) and not walk.loads(walk.expressions(each))
        for each in walk.statements([step])
    )


def _is_gemm(step: Statement) -> bool:
    if not (_is_unrolled(step) and walk.contains([step], ir.Mma)) or is_ordered(step):
        return False
    return all(buffer.scope == "local" for buffer in effects.writes(step))


def _is_unrolled(step: Statement) -> bool:
    return isinstance(step, ir.For) and step.kind == "unrolled" and (step.start.low, step.stop.vars) == (0, frozenset())


def _share(body: Body, layers: ir.For) -> Iterator[Statement]:
    """The copies of one layer: of n layers, every nth step of each loop."""
    count = index.static(layers.stop)

    def every_nth(loop: ir.For) -> Body:
        def step(number: ir.Expr) -> Body:
            at = number * count + layers.var
            return build.when(values.less(at, loop.stop), walk.substitute(loop.body, {loop.var: at}))

        return build.repeat(loop.var.name, index.ceildiv(loop.stop, count), step)

    for each in body:
        if isinstance(each, ir.For) and _is_unrolled(each):
            yield from walk.located(every_nth(each), each.span)
        elif isinstance(each, ir.If | ir.Let):
            yield walk.with_bodies(each, lambda inner: _share(inner, layers))
        else:
            yield from walk.located(build.when(values.equal(layers.var, 0), [each]), each.span)
