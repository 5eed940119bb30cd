"""ldmatrix and stmatrix, for any copy between a fragment and shared memory whose layouts suit them.

One instruction moves up to four matrices of 8 rows of 16 bytes. Lane l holds word l % 4 of row l // 4 of each, or
with a transposed one, elements l // 4 of rows 2 * (l % 4) and the next. Lane l also names row l % 8 of matrix l // 8.
"""

import math
from collections.abc import Callable

from smalti import ir
from smalti.compiler.layout import FragmentLayout, placed
from smalti.compiler.lowering.memory import Memory, ThreadGroup
from smalti.compiler.targets import Chip
from smalti.ir import Body, Expr, Index, Region, Var, build, index, walk

_WARP = 32
_WORD = 4


def lower_matrix_moves(
    loop: ir.Parallel, group: ThreadGroup, memory: Memory, step_at: Callable[[Expr, Expr], walk.Rewriter]
) -> Body | None:
    """`step_at(thread, register)` rewrites for that step. None means that the loop does not suit."""
    layout, sides = loop.layout, _sides(loop, memory.chip)
    assert isinstance(layout, FragmentLayout)
    if sides is None:
        return None
    store, load = sides
    loading = load.buffer.scope == "shared"
    tile = load if loading else ir.Load(store.buffer, store.indices)
    packed = _WORD // tile.dtype.bytes
    if not packed or layout.register_count % packed:
        return None
    words = layout.register_count // packed

    def offset(warp: Index, row: Index, word: Index, matrix: Index, part: Index) -> Expr:
        thread, register = index.dot((warp, row, word), (_WARP, 4, 1)), index.dot((matrix, part), (packed, 1))
        return memory.offset(tile.buffer, step_at(thread, register)(tile.indices))

    warp, matrix = Var.ranging("warp", layout.thread_count // _WARP), Var.ranging("matrix", words)
    row, word, part = Var.ranging("row", 8), Var.ranging("word", 4), Var.ranging("part", packed)
    anywhere = offset(warp, row, word, matrix, part)
    if _is_row(anywhere, word * packed + part, 4 * packed):
        transposed = False
    elif packed == 2 and _is_row(anywhere, row, 8):
        transposed = True
    else:
        return None
    count, lane = math.gcd(words, 4), group.thread % _WARP
    held = memory.registers("moved", tile.dtype, count * packed)

    def move(number: Expr) -> Body:
        named = (0, lane % 8 // 2, lane % 2) if transposed else (lane % 8, 0, 0)
        start = offset(group.thread // _WARP, named[0], named[1], number * count + lane // 8 % count, named[2])
        shared, local = Region.at(memory.flat(tile.buffer), start, count=4 * packed), Region.whole(held)

        def hand_over(at: Expr) -> Body:
            step = step_at(group.thread, number * count * packed + at)
            if not loading:
                return (build.store(held, (at,), step(store.value)),)
            step.known[load] = build.load(held, at)
            return step((store,))

        rest = build.repeat("v", count * packed, hand_over)
        if loading:
            return ir.MatrixMove(shared, local, transposed), *rest
        return *rest, ir.MatrixMove(local, shared, transposed)

    return build.repeat("r", words // count, move)


def may_move_matrices(loop: ir.Parallel, chip: Chip) -> bool:
    return _sides(loop, chip) is not None


def _sides(loop: ir.Parallel, chip: Chip) -> tuple[ir.Store, ir.Load] | None:
    """The store and the load of a loop that only copies between a fragment and shared memory."""
    if len(loop.body) != 1 or not isinstance(store := loop.body[0], ir.Store):
        return None
    loads = walk.loads([store.value, *store.indices])
    if len(loads) != 1 or (store.value is not loads[0] and store.value.operands != (loads[0],)):
        return None
    if store.buffer.block is not None or loads[0].buffer.block is not None:
        return None  # the instructions reach only the block's own memory
    scopes = loads[0].buffer.scope, store.buffer.scope
    allowed = {("shared", "fragment"): chip.load_matrix, ("fragment", "shared"): chip.store_matrix}
    assert isinstance(loop.layout, FragmentLayout)
    return (store, loads[0]) if allowed.get(scopes) and _fills_warps(loop.layout) else None


def _fills_warps(layout: FragmentLayout) -> bool:
    """Whether all lanes have real elements of their own in all registers."""
    lanes_differ = all(digit.dim is not None or place % _WARP == 0 for place, digit in placed(layout.threads))
    return lanes_differ and layout.thread_count % _WARP == 0 and not layout.is_padded


def _is_row(offset: Expr, position: Expr, length: int) -> bool:
    start = offset - position
    return start.vars.isdisjoint(position.vars) and index.is_multiple(start, length)
