"""Which lanes of a warp reach the present statement, for the shuffles and votes that name no lanes themselves.

Some may be missing because the block does not end with a whole warp, because a branch or a loop parts them, or because
they have returned. Where none of that can be seen, the warp is taken to be whole, at no cost.
"""

import functools
from collections.abc import Callable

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


def review() -> Callable[[], bool]:
    """Call it as a loop's body begins. At its end, the result says whether a later step has lanes missing after all."""
    block, launch = tracer.current().block, tracer.current().launch
    had_lost_lanes = launch is not None and launch.has_lost_lanes

    def misjudged() -> bool:
        if launch is None or block.members is None:
            return False
        divergence = _Divergence()
        launch.parted |= divergence.carried(block.body())
        exits = filter(None, map(_exit, block.statements))
        block.is_broken = any(kind == "break" and divergence.parts(stays) for kind, stays in exits)
        return block.is_broken or launch.has_lost_lanes != had_lost_lanes or any(map(divergence.parts, block.agreed))

    return misjudged


def end_step() -> None:
    """Allow for the breaks that follow a loop's last shuffle or vote."""
    if (block := tracer.current().block).members is not None:
        _within(block)


def _within(block: Block | None) -> ir.Expr | None:
    """The lanes that take the branches around a block. A vote just ahead of each branch finds them."""
    if block is None or block.kind == "kernel":
        return None
    if block.members is None:
        mask = _within(block.parent)
        if block.side and _parts(block.side[0], block):
            mask = _ballot(block.side[0], mask, block.side[1])
        elif block.is_broken or (block.counter and _parts(block.counter[2] - block.counter[1], block)):
            mask = _still_looping(block, mask)
        block.members, block.scanned = (mask,), 0
    if block.kind == "loop":
        block.members = (_after_exits(block, block.members[0]),)
    return block.members[0]


def _exit(statement: ir.Statement) -> tuple[str, ir.Expr] | None:
    """For a branch of which one side ends with `break` or `continue`: which, and the condition of the other side."""
    if isinstance(statement, ir.If):
        stays = values.negate(statement.condition), statement.condition
        for side, condition in zip(walk.bodies(statement), stays, strict=False):
            if side and isinstance(last := side[-1], ir.Jump) and last.kind != "return":
                return last.kind, condition
    return None


def _after_exits(loop: Block, mask: ir.Expr | None) -> ir.Expr | None:
    """The lanes that are left in a step, after the statements that are new since the last call."""
    for position, statement in enumerate(loop.statements[loop.scanned :], loop.scanned):
        if (found := _exit(statement)) and _parts(found[1], loop):
            (kind, stays), lanes, ahead = found, ir.Var("lanes", UINT32), loop.late.setdefault(position, [])
            ahead.append(ir.Vote(lanes, "ballot", stays, mask, span=statement.span))
            if kind == "break" and loop.coming and mask is not None:
                kept = values.apply("not", [values.apply("xor", [mask, lanes], UINT32)], UINT32)
                coming = values.apply("and", [ir.Load(loop.coming, ()), kept], UINT32)
                ahead.append(ir.Store(loop.coming, (), coming, span=statement.span))
            mask = lanes
    loop.scanned = len(loop.statements)
    return mask


def _parts(node: ir.Expr, block: Block) -> bool:
    """Whether it differs in a warp. If not, the loops around the block are told, to check it at their ends."""
    if _Divergence().parts(node):
        return True
    for outer in block.outward():
        outer.agreed.append(node)
    return False


def _still_looping(loop: Block, among: ir.Expr | None) -> ir.Var:
    """The lanes that run this step. They vote, as it begins, on which of them will run the next."""
    assert loop.parent
    span = tracer.here()
    enters: ir.Expr = ir.TRUE
    goes_on = enters
    if loop.counter:
        var, start, stop = loop.counter
        enters, goes_on = values.less(start, stop), values.less(var + 1, stop)
    coming = loop.coming = ir.Buffer("coming", UINT32, (), "local", span)
    first = _ballot(enters, among, loop.parent)
    loop.parent.statements.append(ir.Store(coming, (), first, span=span))
    lanes, staying = ir.Var("lanes", UINT32), ir.Var("staying", UINT32)
    loop.late[0] = [
        ir.Let(lanes, ir.Load(coming, ()), span=span),
        ir.Vote(staying, "ballot", goes_on, lanes, span=span),
        ir.Store(coming, (), staying, span=span),
        *loop.late.get(0, ()),
    ]
    return lanes


def _ballot(condition: ir.Expr, among: ir.Expr | None, block: Block) -> ir.Var:
    lanes = ir.Var("lanes", UINT32)
    block.statements.append(ir.Vote(lanes, "ballot", condition, among, span=tracer.here()))
    return lanes


class _Divergence:
    """What has been seen so far to differ between the lanes of a warp."""

    def __init__(self) -> None:
        self._launch = tracer.launch()
        self._sources: set[ir.Expr | ir.Buffer] = {*self._launch.parted}
        for block in reversed(list(tracer.current().block.outward())):
            if block.counter and self.parts(block.counter[1]):
                self._sources.add(block.counter[0])
            self._follow(block.body(), False)

    def carried(self, body: ir.Body, is_parted: bool = False) -> set[ir.Buffer]:
        """Follow a loop's body through all its steps. Gives the variables that then differ."""
        before = None
        while before != (len(self._sources), is_parted):
            before = len(self._sources), is_parted
            is_parted |= self._follow(body, is_parted)
        return {source for source in self._sources if isinstance(source, ir.Buffer)}

    def _follow(self, body: ir.Body, is_parted: bool) -> bool:
        """Gives whether only some lanes may leave the step of the loop that holds this body."""
        jumps = False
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
            jumps |= is_parted and isinstance(statement, ir.Jump) and statement.kind != "return"
            for inner in walk.bodies(statement):
                if isinstance(statement, ir.For | ir.While):
                    self.carried(inner, is_parted or differs)
                else:
                    jumps |= self._follow(inner, is_parted or differs)
        return jumps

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
