"""Automatic barriers: the threads of a role seem to run each statement in lockstep.

The pass carries the accesses made since the last barrier, and puts a barrier before any access that conflicts with
one of them. Writes that TMA or wgmma may meet get a proxy fence before that barrier, and a tile that a TMA store
is still reading is awaited first. Between roles that synchronise by hand, ordering is left to the user.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.uniformity import Uniformity
from smalti.compiler.lowering.hazards import Hazards, Touch
from smalti.compiler.prepare.divergence import distribute
from smalti.ir import Body, Statement, Var, walk

Touches = frozenset[Touch]


@dataclass(frozen=True, slots=True)
class _State:
    recent: Touches = frozenset()  # since the last barrier
    storing: Touches = frozenset()  # what TMA stores may still be reading

    def __or__(self, other: "_State") -> "_State":
        return _State(self.recent | other.recent, self.storing | other.storing)

    def having(self, touches: Iterable[Touch]) -> "_State":
        return replace(self, recent=self.recent.union(touches))


def insert_barriers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    placer = _Placer(kernel, Hazards(kernel, context.chip), Uniformity(kernel), context, kernel.thread)
    return replace(kernel, body=placer.role(kernel.body))


class _Placer:
    """Places the barriers of one role."""

    def __init__(
        self, kernel: ir.Kernel, hazards: Hazards, uniformity: Uniformity, context: Context, thread: Var
    ) -> None:
        self._kernel, self._hazards, self._uniformity, self._context = kernel, hazards, uniformity, context
        self._thread = thread
        self._shared = [touch for touch in self._all(kernel.body, kernel.thread) if touch.root in kernel.offsets]
        self._engines = {touch.root for touch in self._shared if touch.by_engine}
        self._after_copies = any(arrive.after_copies for arrive in walk.find(kernel.body, ir.Arrive))
        self._is_fed = any(isinstance(step, ir.Role) and step.feeds for step in kernel.body)
        self._is_divergent = False
        self._parted: dict[Statement, Body] = {}

    def role(self, body: Body) -> Body:
        body, state = self._body(body, _State())
        if any(copy.via == "tma" and copy.target.buffer.scope == "global" for copy in walk.find(body, ir.Copy)):
            body = walk.transform(body, lambda step: (ir.Wait("store"), step) if isinstance(step, ir.Jump) else None)
        return (*body, ir.Wait("store", span=body[-1].span)) if state.storing else body

    def _all(self, body: Body, thread: Var) -> Touches:
        found: set[Touch] = set()
        for step in body:
            found.update(self._hazards.touches(step, thread))
            for inner in () if isinstance(step, ir.Parallel) else walk.bodies(step):
                touches = self._all(inner, step.thread if isinstance(step, ir.Role) else thread)
                found.update(replace(each, owner=None) if isinstance(step, ir.Role) else each for each in touches)
        return frozenset(found)

    def _meets(self, earlier: Iterable[Touch], later: Iterable[Touch]) -> bool:
        return any(self._hazards.conflict(a, b) for a in earlier for b in later)

    def _fence(self, state: _State) -> Body:
        written = {touch.root for touch in state.recent if touch.writes and not touch.by_engine}
        needed = any(self._hazards.share_memory(root, other) for root in written for other in self._engines)
        return (ir.Fence("proxy"),) if needed else ()

    def _before(self, touches: Iterable[Touch], state: _State) -> tuple[Body, _State]:
        """What must come before these accesses."""
        waits = self._meets(state.storing, touches)
        if not waits and (not self._context.is_on("barriers") or not self._meets(state.recent, touches)):
            return (), state
        alone = self._thread.high == 0
        body = (*[ir.Wait("store")] * waits, *self._fence(state), *[ir.Barrier()] * (not alone))
        return body, _State(storing=frozenset() if waits else state.storing)

    def _body(self, body: Body, state: _State) -> tuple[Body, _State]:
        result: list[Statement] = []
        position = 0
        while position < len(body):
            group = _hand_roles(body, position) or body[position : position + 1]
            position += len(group)
            placed, state = self._roles(group, state) if isinstance(group[0], ir.Role) else self._step(group[0], state)
            result += walk.located(placed, group[0].span)
        return tuple(result), state

    def _step(self, step: Statement, state: _State) -> tuple[Body, _State]:
        touches = self._hazards.touches(step, self._thread)
        if isinstance(step, ir.If | ir.For | ir.While):
            is_exit = isinstance(step, ir.If) and effects.jumps_out((step,)) and self._uniformity.diverges(step)
            last, state = self._before(self._shared if is_exit else (), state)  # those who leave miss later barriers
            placed, state = self._compound(step, state)
            return (*last, *placed), state
        if isinstance(step, ir.Wait):
            done = state.storing if step.queue == "store" else frozenset()
            state = replace(state, storing=state.storing - done) if not step.pending else state
            return (step,), state.having((*touches, *done))
        if isinstance(step, ir.Barrier | ir.Arrive | ir.Await | ir.Fence):
            return self._synchronisation(step, state)
        if isinstance(step, ir.Store | ir.Atomic) and self._races_with_itself(touches):
            if step not in self._parted:  # a loop is placed until nothing changes, so it must see the same variables
                self._parted[step] = _reads_first(step)
            return self._body(self._parted[step], state)
        before, state = self._before(touches, state)
        if isinstance(step, ir.Copy) and step.via == "tma":
            tiles = [
                touch for touch in touches if touch.root.scope == "shared" and step.target.buffer.scope == "global"
            ]
            return (*before, step), replace(state, storing=state.storing.union(tiles))
        if _is_asynchronous(step):  # the wait stands for its writes
            touches = [touch for touch in touches if not touch.writes]
        return (*before, step), state.having(touches)

    def _races_with_itself(self, touches: list[Touch]) -> bool:
        return self._meets([each for each in touches if not each.writes], [each for each in touches if each.writes])

    def _synchronisation(self, step: Statement, state: _State) -> tuple[Body, _State]:
        if isinstance(step, ir.Await):
            return (step, *[ir.Fence("proxy")] * bool(self._after_copies and self._engines)), state
        if isinstance(step, ir.Fence):
            return (step,), state
        is_ring = self._is_fed and (isinstance(step, ir.Arrive) or getattr(step, "name", None) is not None)
        fence = () if is_ring or getattr(step, "among", "") == "warp" else self._fence(state)
        count = self._thread.high + 1
        if isinstance(step, ir.Barrier) and step.wait and (step.among != "warp" or count <= self._context.chip.warp):
            if step.threads in (None, count) and not is_ring:
                return (*self._fence(state), step), replace(state, recent=frozenset())
        return (*fence, step), state

    def _is_apart(self, step: Statement) -> bool:
        """A branch or loop around a tile operation is the user's promise that all threads agree on it."""
        return self._uniformity.diverges(step) and not walk.contains([step], ir.TileOp, ir.Role)

    def _compound(self, step: ir.If | ir.For | ir.While, state: _State) -> tuple[Body, _State]:
        everything = self._all((step,), self._thread)
        inside = step.body + getattr(step, "otherwise", ())
        if not everything and not walk.contains(inside, ir.Barrier, ir.Wait, ir.Arrive, ir.Await):
            return (step,), state
        apart = self._is_apart(step)
        fixed = isinstance(step, ir.While) or effects.jumps_out(inside)
        if (apart and (fixed or isinstance(step, ir.For))) or (self._is_divergent and fixed) or _is_vector(step):
            if not _is_vector(step) and self._races_with_itself([x for x in everything if x.root.scope == "shared"]):
                text = "threads may pass values through shared memory here, where they diverge and no barrier can stand"
                self._context.fallback("barriers", step.span, f"{text}. Run smalti check on it", cliff=True)
            before, state = self._before(everything, state)
            return (*before, step), state.having(everything)
        outer, self._is_divergent = self._is_divergent, self._is_divergent or apart
        placed, after = self._inside(step, _State())
        if _count_barriers(placed) == _count_barriers(step):
            before, state = self._before(everything, state)
        else:
            before, state = self._before(self._hazards.touches(step, self._thread), state)
        if state != _State():
            placed, after = self._inside(step, state)
        self._is_divergent = outer
        if apart and isinstance(placed, ir.If) and _count_barriers(placed):
            return (*before, *distribute(placed, _is_for_all, self._uniformity)), after | _State(storing=state.storing)
        return (*before, placed), after

    def _inside(self, step: ir.If | ir.For | ir.While, state: _State) -> tuple[Statement, _State]:
        head = self._hazards.touches(step, self._thread)
        state = state.having(head)
        if isinstance(step, ir.If):
            body, first = self._body(step.body, state)
            otherwise, second = self._body(step.otherwise, first if self._is_apart(step) else state)  # arm after arm
            return replace(step, body=body, otherwise=otherwise), first | second
        start = state.having(self._all(step.body, self._thread)) if walk.contains(step.body, ir.Jump) else state
        while True:
            body, end = self._body(step.body, start)
            tail, end = self._before(head, end)
            if isinstance(step, ir.For) and step.kind == "blocks":
                end = replace(end, recent=frozenset(touch for touch in end.recent if touch.root.scope == "shared"))
            if (start | end.having(head)) == start:
                runs = (
                    isinstance(step, ir.For) and (step.stop - step.start).low > 0 and not walk.contains(body, ir.Jump)
                )
                return replace(step, body=body + walk.located(tail, step.span)), end if runs else start
            start |= end.having(head)

    def _roles(self, roles: Body, state: _State) -> tuple[Body, _State]:
        touches = self._all(roles, self._thread)
        before, state = self._before(touches, state)
        placed = []
        for role in roles:
            assert isinstance(role, ir.Role)
            placer = _Placer(self._kernel, self._hazards, self._uniformity, self._context, role.thread)
            inner = placer.role(role.body)
            placed.append(replace(role, body=inner))
        if self._fence(state) and effects.is_hand_scheduled(roles):
            before = (*before, ir.Fence("proxy"), ir.Barrier())
        return (*before, *placed), state.having(
            replace(touch, by_engine=False) for touch in touches if not _is_loaded(touch)
        )


def _reads_first(step: Statement) -> Body:
    read = {part: Var.holding("value", part) for part in walk.expressions(step) if part.loads}
    return *(ir.Let(var, part, span=step.span) for part, var in read.items()), *walk.substitute((step,), read)


def _is_loaded(touch: Touch) -> bool:
    """Whether it is a TMA load, which an mbarrier orders."""
    return touch.by_engine and touch.writes


def _hand_roles(body: Body, start: int) -> Body:
    """The roles from here to the last that synchronises by hand, if this one does. They run side by side."""
    if not isinstance(body[start], ir.Role) or not effects.meets_others(body[start : start + 1]):
        return ()
    roles = tuple(itertools.takewhile(lambda step: isinstance(step, ir.Role), body[start:]))
    return roles[: 1 + max(at for at, role in enumerate(roles) if effects.meets_others((role,)))]


def _is_asynchronous(step: Statement) -> bool:
    stores = [each for each in walk.find([step], ir.Store) if each.buffer.scope in ("shared", "global")]
    return (
        step.via == "async" if isinstance(step, ir.Copy) else bool(stores) and all(each.asynchronous for each in stores)
    )


def _is_vector(step: Statement) -> bool:
    return isinstance(step, ir.For) and step.kind == "vector"


def _is_for_all(step: Statement) -> bool:
    is_barrier = isinstance(step, ir.Barrier) and step.among == "block" and step.name is None
    return is_barrier or (isinstance(step, ir.Wait) and step.queue == "store")


def _count_barriers(step: Statement) -> int:
    return sum(map(_is_for_all, walk.statements([step])))
