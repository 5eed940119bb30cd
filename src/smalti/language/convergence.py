"""Which lanes of a warp reach the present statement, for the shuffles and votes that name no lanes themselves.

Some may be missing because the block does not end with a whole warp, because a branch or a loop parts them, or because
they have returned. Where none of that can be seen, the warp is taken to be whole, at no cost.

In a loop that only some lanes jump in, `break` and `continue` just set a variable, under which the rest of the step is
skipped. All lanes then pass the end of each branch, and of the step, where they vote on which of them go on.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from smalti import ir
from smalti.ir import numeric, values, walk
from smalti.ir.dtypes import INT32, UINT32
from smalti.language import tracer
from smalti.language.tracer import WARP, Block

EVERY_LANE = (1 << WARP) - 1
_JUMPS = {kind: values.const(code, INT32) for code, kind in enumerate(("none", "continue", "break"))}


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
    is_asked_by_test = block.members is not None

    def misjudged() -> bool:
        if launch is None:
            return False
        returns = any(jump.kind == "return" for jump in walk.find(block.statements, ir.Jump))
        if block.members is None and not returns:
            return False
        divergence = _Divergence()
        launch.parted |= divergence.carried(block.body(), block.test)
        is_parted = _is_parted_by_jumps(block)
        is_ragged = block.counter is not None and divergence.parts(block.counter[2] - block.counter[1])
        launch.has_lost_lanes |= returns and (is_parted or is_ragged or divergence.returns)
        if block.members is None:
            return False
        if is_parted:
            block.jumped = ir.Buffer("jumped", INT32, (), "local", block.span)
        loses_lanes = is_parted or launch.has_lost_lanes != had_lost_lanes
        if loses_lanes and is_asked_by_test:
            tracer.fail(
                "this loop's condition has a shuffle, vote or reduction, but only some lanes of a warp leave the loop",
                "Keep the condition in T.alloc_var and set it in the body, or name the lanes with a mask.",
                block.span,
            )
        return loses_lanes or any(map(divergence.parts, block.agreed))

    return misjudged


def restart_step() -> None:
    """A loop's body is about to be traced again. A `while` that parts lanes ends by a `break`."""
    block = tracer.current().block
    block.members = None
    if block.jumped and block.test is not ir.TRUE:
        tracer.emit(ir.If(values.negate(block.test), (ir.Jump("break"),)))


def end_step() -> None:
    """Turn the jumps that part a warp into skips, and one `break` after the step's last vote."""
    loop = tracer.current().block
    if loop.members is None:
        return
    if loop.jumped is None:
        _is_parted_by_jumps(loop)  # tells the loops around it
        return
    assert loop.coming
    coming, staying = ir.Load(loop.coming, ()), ir.Var("staying", UINT32)
    breaks = _has_jumped(loop.jumped, "break")
    body = (
        ir.Store(loop.jumped, (), _JUMPS["none"]),
        *_skipping(loop.body(), loop.jumped),
        ir.Vote(staying, "ballot", values.negate(breaks), loop.lanes),
        ir.Store(loop.coming, (), values.apply("and", [coming, staying], UINT32)),
        ir.If(breaks, (ir.Jump("break"),)),
    )
    loop.statements, loop.late = list(walk.located(body, loop.span)), {}


def _within(block: Block | None) -> ir.Expr | None:
    """The lanes that take the branches around a block. A vote just ahead of each branch finds them."""
    if block is None or block.kind == "kernel":
        return None
    if block.members is None:
        mask = _within(block.parent)
        if block.side and _parts(block.side[0], block):
            mask = _ballot(block.side[0], mask, block.side[1])
        elif block.jumped or (block.counter and _parts(block.counter[2] - block.counter[1], block)):
            mask = block.lanes = _still_looping(block, mask)
        block.members, block.scanned = (mask,), 0
    block.members = (_after_jumps(block, block.members[0]),)
    return block.members[0]


def _jumps(statement: ir.Statement) -> bool:
    """Whether it may leave the step of the loop that holds it."""
    if isinstance(statement, ir.Jump):
        return statement.kind != "return"
    is_loop = isinstance(statement, ir.For | ir.While)
    return not is_loop and any(_jumps(inner) for body in walk.bodies(statement) for inner in body)


def _jump_conditions(body: ir.Body) -> Iterator[ir.Expr]:
    for statement in filter(_jumps, body):
        yield from walk.expressions(statement)
        for inner in walk.bodies(statement):
            yield from _jump_conditions(inner)


def _is_parted_by_jumps(loop: Block) -> bool:
    """Whether only some lanes of a warp may jump, or fail the test of a `while`."""
    return any(_parts(condition, loop) for condition in (loop.test, *_jump_conditions(loop.body())))


def _has_jumped(jumped: ir.Buffer, kind: str) -> ir.Expr:
    return values.equal(ir.Load(jumped, ()), _JUMPS[kind])


def _after_jumps(block: Block, mask: ir.Expr | None) -> ir.Expr | None:
    """The lanes that are left in a block, after the statements that are new since the last call."""
    jumped = next((outer.jumped for outer in block.outward() if outer.kind == "loop"), None)
    for position, statement in enumerate(block.statements[block.scanned :], block.scanned):
        if jumped and _jumps(statement):
            lanes = ir.Var("lanes", UINT32)
            vote = ir.Vote(lanes, "ballot", _has_jumped(jumped, "none"), mask, span=statement.span)
            block.late.setdefault(position + 1, []).insert(0, vote)
            mask = lanes
    block.scanned = len(block.statements)
    return mask


def _skipping(body: ir.Body, jumped: ir.Buffer) -> Iterator[ir.Statement]:
    """The body with no jumps. The lanes that skip its rest still take part in the vote on which do not."""
    goes_on = _has_jumped(jumped, "none")
    for position, statement in enumerate(body):
        if not _jumps(statement):
            yield statement
            continue
        if isinstance(statement, ir.Jump):
            yield ir.Store(jumped, (), _JUMPS[statement.kind], span=statement.span)
        else:
            yield walk.with_bodies(statement, lambda inner: _skipping(inner, jumped))
        rest = body[position + 1 :]
        if rest and isinstance(rest[0], ir.Vote) and rest[0].condition is goes_on:
            yield rest[0]
            rest = rest[1:]
        if rest:
            yield ir.If(goes_on, tuple(_skipping(rest, jumped)))
        return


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
        self.returns = False  # whether only some lanes may return
        for block in reversed(list(tracer.current().block.outward())):
            if block.counter and self.parts(block.counter[1]):
                self._sources.add(block.counter[0])
            self._follow(block.body(), False)

    def carried(self, body: ir.Body, test: ir.Expr, is_parted: bool = False) -> set[ir.Buffer]:
        """Follow a loop's body through all its steps. Gives the variables that then differ."""
        before = None
        while before != (len(self._sources), is_parted):
            before = len(self._sources), is_parted
            is_parted |= self._follow(body, is_parted) or self.parts(test)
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
            if is_parted and isinstance(statement, ir.Jump):
                self.returns |= statement.kind == "return"
                jumps |= statement.kind != "return"
            for inner in walk.bodies(statement):
                if isinstance(statement, ir.For | ir.While):
                    test = statement.condition if isinstance(statement, ir.While) else ir.TRUE
                    self.carried(inner, test, is_parted or differs)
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
