"""What a parallel loop's accesses to memory cost under a layout, in the instructions that a warp could issue instead.

The places of one warp's elements are worked out for its first registers. Those of one thread tell how wide its vectors
are, and those of one register how many sectors or banks each vector meets.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from smalti import ir
from smalti.compiler.layout import FragmentLayout, SharedLayout, Table
from smalti.ir import Buffer, Expr, Var, build, index, numeric, walk

VECTOR_BYTES = 16
SMALLEST_ASYNC = 4  # bytes
BATCH = 64  # the most steps of one thread whose elements are put together into vectors

_LANES, _SECTOR, _LINE, _BANKS = 32, 32, 128, 32
_TYPICAL_SIZE = 4096
_SCATTER = 1031  # what a loaded index is taken to be multiplied by


class MemoryAccess(NamedTuple):
    buffer: Buffer
    indices: tuple[Expr, ...]
    writes: bool

    @staticmethod
    def all_in(loop: ir.Parallel) -> Iterator["MemoryAccess"]:
        read, written = walk.effects(*loop.body)
        for regions, writes in (written, True), (read, False):
            in_memory = (each for each in dict.fromkeys(regions) if each.buffer.scope in ("global", "shared"))
            yield from (MemoryAccess(each.buffer, each.start, writes) for each in in_memory if each.start)

    def offset(self, row_major: Buffer | None = None) -> Expr:
        buffer = self.buffer
        if buffer.scope == "global" or buffer is row_major:
            return index.dot(self.indices, buffer.steps)
        return SharedLayout.widest(buffer.extents, buffer.dtype.bytes).offset(self.indices)


class Traffic:
    def __init__(self, loop: ir.Parallel, row_major: Buffer | None = None) -> None:
        """Shared tiles are taken to be swizzled, but for `row_major`."""
        self._vars, self._lets = loop.vars, {let.var: let.value for let in walk.find(loop.body, ir.Let)}
        self._accesses = [(access, access.offset(row_major)) for access in MemoryAccess.all_in(loop)]

    def cost(self, layout: FragmentLayout) -> float:
        lanes, batch = min(_LANES, layout.thread_count), min(BATCH, layout.register_count)
        point = layout.coordinates(np.arange(lanes)[:, None], np.arange(batch)[None, :])
        known: dict[Expr, Any] = dict(zip(self._vars, point, strict=True))
        places = ((access, _estimate(offset, known, self._lets)) for access, offset in self._accesses)
        each_batch = sum(_cost(access, np.broadcast_to(offsets, (lanes, batch))) for access, offsets in places)
        return each_batch * layout.register_count / batch


def suits_row_major(tile: Buffer, users: Iterable[ir.Statement]) -> bool:
    """Whether a shared tile has fewer bank conflicts with no swizzle: in some of its loops, and more in none."""
    gains = []
    for step in users:
        if isinstance(step, ir.Copy) and "global" in (step.source.buffer.scope, step.target.buffer.scope):
            if not (step.source if step.source.buffer is tile else step.target).is_whole:  # it may not be a box then
                return False
        elif isinstance(step, ir.Parallel | ir.Copy) and isinstance(step.layout, FragmentLayout):
            loop = build.as_loop(step) if isinstance(step, ir.Copy) else step
            gains.append(Traffic(loop).cost(step.layout) - Traffic(loop, tile).cost(step.layout))
        else:
            return False
    return min(gains, default=0) >= 0 and sum(gains) > 0


def _estimate(node: Expr, known: dict[Expr, Any], lets: Mapping[Var, Expr]) -> Any:
    """A typical value: sizes are large, other loops are at their start, and what is loaded differs widely."""
    if node not in known:
        operands = [_estimate(operand, known, lets) for operand in node.operands]
        if isinstance(node, ir.Const):
            known[node] = node.low
        elif isinstance(node, Var):
            is_size = node.is_index and node.limits is None and node.high > 1 << 24
            known[node] = _estimate(lets[node], known, lets) if node in lets else _TYPICAL_SIZE * is_size
        elif isinstance(node, ir.Sum | ir.Atom):
            with np.errstate(all="ignore"):
                known[node] = numeric.function(node)(*operands)
        elif isinstance(node, ir.Load):
            known[node] = sum(operands) * _SCATTER % _TYPICAL_SIZE
        else:
            known[node] = operands[1] if walk.operation_of(node) == "select" else sum(operands)
    return known[node]


def _cost(access: MemoryAccess, offsets: Table) -> float:
    size, own = access.buffer.dtype.bytes, set(offsets[0].tolist())
    width, first = VECTOR_BYTES // size, int(offsets[0, 0])
    if access.buffer.scope == "global":  # a typical size is aligned, but a vector needs proof of that
        width = math.gcd(width, index.divisor(index.dot(access.indices[:-1], access.buffer.steps[:-1])))
    while width > 1 and not (own.issuperset(range(first, first + width)) and not (offsets[:, 0] % width).any()):
        width //= 2
    starts = (offsets[:, 0] * size).tolist()
    if access.buffer.scope == "global":
        sectors, lines = ({start // unit for start in starts} for unit in (_SECTOR, _LINE))
        each = 2 + len(sectors) * (1 if access.writes else 0.5) + len(lines) / 4
    else:
        together = min(_LANES, _LINE // (width * size))
        each = 1 + sum(_wavefronts(starts[lane : lane + together]) for lane in range(0, len(starts), together))
    return each * -(-len(own) // width)


def _wavefronts(starts: list[int]) -> int:
    banks = [word % _BANKS for word in {start // 4 for start in starts}]
    return max(map(banks.count, banks))
