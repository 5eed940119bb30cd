"""Which lanes of a warp reach the present statement, for the shuffles and votes that name no lanes themselves.

Some may be missing because the block does not end with a whole warp, because a branch parts them, or because they have
returned. Where none of that can be seen in the program, the warp is taken to be whole, at no cost.
"""

import functools

import numpy as np

from smalti import ir
from smalti.ir import numeric, values, walk
from smalti.ir.dtypes import UINT32
from smalti.language import tracer
from smalti.language.tracer import Block

WARP = 32
EVERY_LANE = (1 << WARP) - 1


def members() -> ir.Expr | None:
    """A bit for each lane that gets here, or None for a whole warp."""
    launch, mask = tracer.launch(), _within(tracer.current().block)
    if launch.has_lost_lanes:
        return _ballot(ir.TRUE, mask, tracer.current().block)
    whole, rest = divmod(launch.thread.high + 1, WARP)
    if mask is None and rest:
        every, last = (values.const(bits, UINT32) for bits in (EVERY_LANE, (1 << rest) - 1))
        return values.select(values.less(launch.thread, whole * WARP), every, last)
    return mask


def note_return() -> None:
    """Threads end here."""
    sides = [block.side for block in tracer.current().block.outward() if block.side]
    tracer.launch().has_lost_lanes |= any(_Divergence().parts(condition) for condition, _ in sides)


def _within(block: Block | None) -> ir.Expr | None:
    """The lanes that take the branches around a block. A vote just ahead of each branch finds them."""
    if block is None or block.kind == "kernel":
        return None
    if block.members is None:
        mask = _within(block.parent)
        if block.side and _Divergence().parts(block.side[0]):
            mask = _ballot(block.side[0], mask, block.side[1])
        block.members = (mask,)
    return block.members[0]


def _ballot(condition: ir.Expr, among: ir.Expr | None, block: Block) -> ir.Var:
    lanes = ir.Var("lanes", UINT32)
    block.statements.append(ir.Vote(lanes, "ballot", condition, among, span=tracer.here()))
    return lanes


class _Divergence:
    """What has been seen so far to differ between the lanes of a warp."""

    def __init__(self) -> None:
        self._launch = tracer.launch()
        self._sources: set[ir.Expr | ir.Buffer] = set()
        for block in reversed(list(tracer.current().block.outward())):
            self._follow(block.body(), False)

    def _follow(self, body: ir.Body, is_parted: bool) -> None:
        for statement in body:
            differs = any(map(self.parts, walk.expressions(statement)))
            if isinstance(statement, ir.Store) and statement.buffer.scope in ("local", "fragment"):
                self._sources.update([statement.buffer.root] if differs or is_parted else [])
            elif isinstance(statement, ir.Shuffle) and statement.kind == "index" and statement.width >= WARP:
                self._sources.update([statement.result] if self.parts(statement.lane) else [])
            elif differs and not isinstance(statement, ir.Vote | ir.Parallel):
                self._sources.update(set(walk.bound(statement)) - self._launch.warp_totals)
            elif isinstance(statement, ir.Atomic) and statement.operation != "load":
                self._sources.update(walk.bound(statement))
            for inner in walk.bodies(statement):
                self._follow(inner, is_parted or differs)

    def parts(self, node: ir.Expr) -> bool:
        thread = self._launch.thread
        if isinstance(node, ir.Load) and node.buffer.root in self._sources:
            return True
        if node.vars == {thread} and not any(isinstance(part, ir.Load | ir.Address) for part in walk.nodes([node])):
            return _differs_in_a_warp(node, thread)
        return node in self._sources or any(map(self.parts, node.operands))


@functools.lru_cache(maxsize=256)
def _differs_in_a_warp(node: ir.Expr, thread: ir.Var) -> bool:
    threads = np.arange(thread.high + 1)
    with np.errstate(all="ignore"):
        results = numeric.evaluate(node, {thread: threads})
    return bool((results != results[threads // WARP * WARP]).any())
