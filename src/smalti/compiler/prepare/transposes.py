"""A loop that reads a tensor along one of its indices and writes another along a second goes through a shared tile.

In registers alone, a warp can take only a part of each line on one side or the other.
"""

import math
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import Dependences
from smalti.ir import Body, Expr, Statement, Var, build, index, walk
from smalti.ir.instructions import CACHE_LINE

_MOST_BYTES = 16 << 10  # of a tile


def stage_transposes(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if any(buffer.scope == "shared" for buffer in walk.buffers(kernel.body)) or walk.contains(kernel.body, ir.Role):
        return kernel
    dependences = Dependences(kernel)

    def rule(loop: Statement) -> Body | None:
        if not isinstance(loop, ir.Parallel) or loop.layout or not (load := _turned_load(loop)):
            return None
        if dependences.is_written(load.buffer.root) or not _suits_a_tile(loop, load):
            return None
        is_chosen = context.chooses("transposing", loop.span, f"{load.buffer.name} is turned in shared memory")
        return _through_a_tile(loop, load) if is_chosen else None

    return replace(kernel, body=walk.transform(kernel.body, rule))


def _along(loop: ir.Parallel, indices: tuple[Expr, ...]) -> Var | None:
    """The loop's variable that steps through neighbouring elements."""
    terms = index.linear(indices[-1])[0] if indices else {}
    return next((var for var in loop.vars if terms.get(var) == 1), None)


def _turned_load(loop: ir.Parallel) -> ir.Load | None:
    """The load of a loop that only stores one value, if it runs across the store's rows."""
    store = effects.sole_store(loop.body)
    if not store or store.buffer.scope != "global" or not (written := _along(loop, store.indices)):
        return None
    whole = (each for each in walk.certain_loads([store.value]) if each.vars >= {var for var in loop.vars if var.high})
    tensors = (each for each in whole if each.buffer.scope == "global" and not walk.loads(each.indices))
    return next((each for each in tensors if _along(loop, each.indices) not in (None, written)), None)


def _suits_a_tile(loop: ir.Parallel, load: ir.Load) -> bool:
    row, size = _along(loop, load.indices), math.prod(each.high for each in loop.extents) * load.dtype.bytes
    is_static = all(isinstance(each, ir.Const) for each in loop.extents)
    return is_static and size <= _MOST_BYTES and row is not None and (row.high + 1) * load.dtype.bytes >= CACHE_LINE


def _through_a_tile(loop: ir.Parallel, load: ir.Load) -> Body:
    store, row = effects.sole_store(loop.body), _along(loop, load.indices)
    assert store
    order = sorted(loop.vars, key=lambda var: var is row)
    tile = build.allocate(f"{load.buffer.name}_tile", load.dtype, [var.high + 1 for var in order], "shared", loop.span)

    def fill(point: tuple[Var, ...]) -> Body:
        return (build.store(tile, point, walk.substitute(load, dict(zip(order, point, strict=True)))),)

    turned = replace(store, value=walk.substitute(store.value, {load: build.load(tile, *order)}))
    return build.parallel(tile.shape, fill), replace(loop, body=(turned,))
