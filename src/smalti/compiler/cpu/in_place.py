"""Lets a narrow gemm read its left operand straight from its tensor.

Such a gemm reads each element of that operand once, so to copy the tile first would take as long as to multiply by it.
"""

from collections import Counter
from dataclasses import replace

from smalti import ir
from smalti.ir import index, walk

_WIDEST = 64  # columns: one panel of cpu_gemm.h


def can_stream(gemm: ir.Gemm) -> bool:
    """Whether it is narrow, and its left operand is dense rows of a tensor."""
    steps = [index.constant(step) for step in gemm.a.buffer.steps]
    is_dense = gemm.a.buffer.scope == "global" and None not in steps and steps[gemm.a.dims[1]] == 1
    return is_dense and gemm.accumulator.shape[1] <= _WIDEST


def drop_copies(body: ir.Body) -> ir.Body:
    """Those just before such a gemm, of a tile that nothing else uses."""
    users = Counter(
        root
        for each in walk.statements(body)
        for root in {buffer.root for buffer in walk.buffers([walk.with_bodies(each, lambda _: ())])}
    )

    def dropped(steps: ir.Body) -> ir.Body:
        kept: list[ir.Statement] = []
        for step in steps:
            if kept and (direct := _direct(kept[-1], step, users)):
                kept[-1] = direct
            else:
                kept.append(walk.with_bodies(step, dropped))
        return tuple(kept)

    return dropped(body)


def _direct(copy: ir.Statement, gemm: ir.Statement, users: Counter[ir.Buffer]) -> ir.Gemm | None:
    if not (isinstance(copy, ir.Copy) and isinstance(gemm, ir.Gemm) and gemm.a.region == copy.target):
        return None
    source, tile = copy.source, copy.target.buffer
    if gemm.a.dims != copy.target.dims or source.shape != gemm.a.shape or source.buffer.dtype is not tile.dtype:
        return None
    direct = replace(gemm, a=ir.Matrix(source, (source.dims[0], source.dims[1])))
    is_private = users[tile.root] == 2 and all(each.root is not tile.root for each in walk.buffers([direct]))
    return direct if is_private and tile.scope != "global" and can_stream(direct) else None
