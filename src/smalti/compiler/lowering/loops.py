"""Parallel loops: each thread runs the steps that the loop's layout gives it, in runs that can be vectorised."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.layout import FragmentLayout
from smalti.compiler.lowering.gathering import Gathered, plan_batches
from smalti.compiler.lowering.matrices import lower_matrix_moves
from smalti.compiler.lowering.memory import Memory, ThreadGroup
from smalti.compiler.lowering.pairs import may_pair
from smalti.compiler.lowering.vectors import LONGEST, vectorise
from smalti.ir import Body, Buffer, Expr, Statement, Var, build, index, values, walk

_UNROLLED = 16  # runs: a longer loop that touches no fragment stays a loop
_UNROLLED_IF_STARVED = 4
_RAGGED = 32  # steps
_SHORT, _SMALL = 8, 48  # the steps of an inner loop that is unrolled, and the statements that come of it


class Step(walk.Rewriter):
    """Rewrites a loop's body for the step in one of a thread's registers."""

    def __init__(self, loop: ir.Parallel, thread: Expr, offsets: Sequence[Expr], memory: Memory) -> None:
        """`offsets` is the first thread's step for that register."""
        assert isinstance(loop.layout, FragmentLayout)
        self.point = tuple(map(index.add, loop.layout.coordinates(thread, 0), offsets))
        super().__init__(dict(zip(loop.vars, self.point, strict=True)))
        self._memory = memory
        self._in_first_thread = walk.Rewriter(dict(zip(loop.vars, offsets, strict=True)))
        self.diverted: dict[Statement, ir.Load] = {}  # stores, with the registers that take their values for now

    def _element(self, buffer: Buffer, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        """Inference made sure that all threads use the same register, so the first one's will do, and is constant."""
        if buffer.scope != "fragment":
            return self(tuple(indices))
        layout = self._memory.fragment(buffer)
        return tuple((self._in_first_thread if layout.spreads(dim) else self)(at) for dim, at in enumerate(indices))

    def load(self, node: ir.Load) -> Expr:
        return ir.Load(self.buffer(node.buffer), self._element(node.buffer, node.indices))

    def store(self, statement: ir.Store) -> Body:
        value = values.cast(self(statement.value), statement.buffer.dtype)
        if held := self.diverted.get(statement):
            return (replace(statement, buffer=held.buffer, indices=held.indices, value=value),)
        element = self._element(statement.buffer, statement.indices)
        return (replace(statement, buffer=self.buffer(statement.buffer), indices=element, value=value),)


def lower_parallel(loop: ir.Parallel, group: ThreadGroup, memory: Memory) -> Body:
    layout = loop.layout
    assert isinstance(layout, FragmentLayout)
    scopes = {buffer.scope for buffer in effects.touches(loop)}
    active, first = values.less(group.thread, layout.thread_count), layout.is_first_replica(group.thread)
    if not any(buffer.scope == "fragment" for buffer in effects.writes(loop)):
        active, first = values.all_of((active, first)), ir.TRUE

    def step_at(thread: Expr, register: Expr) -> Step:
        return Step(loop, thread, layout.coordinates(0, register), memory)

    if (moves := lower_matrix_moves(loop, group, memory, step_at)) is not None:
        return build.when(active, moves)
    if not scopes & {"global", "shared"}:
        return build.when(active, _Batches(_with_one_formula(loop), group, first, 1, memory).body())
    loop = _with_one_formula(replace(loop, body=tuple(_with_short_loops_unrolled(loop.body))))
    length = math.gcd(layout.registers[0].extent, LONGEST) if layout.registers else 1
    return build.when(active, _Batches(loop, group, first, length, memory).body())


class _Batches:
    """A thread's steps, `length` at a time, between the accesses that are gathered for each batch of them."""

    def __init__(self, loop: ir.Parallel, group: ThreadGroup, first: Expr, length: int, memory: Memory) -> None:
        assert isinstance(loop.layout, FragmentLayout)
        self._loop, self._layout, self._thread, self._first = loop, loop.layout, group.thread, first
        self._length, self._memory, self._is_starved = length, memory, group.is_starved
        self._size, self._gathered = (
            (length, []) if group.is_starved else plan_batches(loop, group.thread, length, memory)
        )

    def body(self) -> Iterator[Statement]:
        count = self._layout.register_count
        is_held = any(buffer.scope == "fragment" for buffer in effects.touches(self._loop))
        kind: ir.LoopKind = "unrolled" if is_held or count // self._length <= _UNROLLED else "serial"
        kind = "rolled" if self._is_starved and not is_held and count > _UNROLLED_IF_STARVED * self._length else kind
        yield from (step for each in self._gathered if each.is_shared for step in self._transfer(each, index.lift(0)))
        most = count if is_held or kind == "rolled" else self._most_in_flight()
        together = math.gcd(count // self._size, max(most // self._size, 1)) if most < count else 1

        def turn(number: Expr) -> Body:
            return build.repeat("r", together, lambda at: self._batch((number * together + at) * self._size))

        yield from build.repeat("r", count // self._size // together, turn, "rolled" if most < count else kind)

    def _most_in_flight(self) -> int:
        """Of a thread's steps. For sm_100, ptxas would start all the loads of a long copy at once, and spill."""
        count, memory = self._layout.register_count, self._memory
        size = sum(each.dtype.bytes for each in effects.reads(self._loop) if each.scope == "global")
        if not memory.chip.tcgen05 or not size:
            return count
        if effects.has_added_roles(memory.kernel.body) and count > _RAGGED:  # TMA left it, so it goes by elements
            return _RAGGED
        return _UNROLLED * self._length if count * size >= 4 * memory.chip.thread_registers else count

    def _batch(self, start: Expr) -> Iterator[Statement]:
        own = [each for each in self._gathered if not each.is_shared]
        yield from (step for each in own if each.access.is_load for step in self._transfer(each, start))
        yield from build.repeat("r", self._size // self._length, lambda number: self._run(start, number * self._length))
        yield from (step for each in own if not each.access.is_load for step in self._transfer(each, start))

    def _run(self, start: Expr, within: Expr) -> Body:
        lane = Var.ranging("v", self._length)
        step = Step(self._loop, self._thread, self._layout.coordinates(0, start + within + lane), self._memory)
        for each in self._gathered:
            for number, member in enumerate(each.access.members):
                held = ir.Load(each.held, (each.position(within + lane, number),))
                if isinstance(member, ir.Store):
                    step.diverted[member] = held
                else:
                    step.known[member] = held
        return *self._vectorised(step, step(self._loop.body), lane), *[ir.Fence("code")] * self._leaves_gaps

    @functools.cached_property
    def _leaves_gaps(self) -> bool:
        """Whether a step stores a few neighbours singly. ptxas would part them, and each would write part of a line."""
        stores = [
            each for each in walk.find(self._loop.body, ir.Store) if each.buffer.scope == "global" and each.indices
        ]
        runs = Counter((each.buffer, each.indices[-1] - index.linear(each.indices[-1])[1]) for each in stores)
        return self._memory.chip.clusters and any(count.bit_count() > 1 for count in runs.values())

    def _transfer(self, gathered: Gathered, start: Expr) -> Body:
        def piece(number: Expr) -> Body:
            lane = Var.ranging("v", gathered.width)
            position = number * gathered.width + lane
            offsets, element = gathered.at(self._layout.coordinates(0, start), position)
            step = Step(self._loop, self._thread, offsets, self._memory)
            if gathered.access.is_load:
                move = build.store(gathered.held, (position,), step(element))
            else:
                move = build.store(element.buffer, step(element.indices), build.load(gathered.held, position))
            return self._vectorised(step, build.when(step(gathered.access.condition), [move]), lane)

        return build.repeat("piece", gathered.held.count // gathered.width, piece)

    def _vectorised(self, step: Step, body: Body, lane: Var) -> Body:
        body = build.when(self._layout.holds(step.point), _once(body, self._first))
        return vectorise(walk.located(body, self._loop.span), lane, self._memory)


def _with_short_loops_unrolled(body: Body) -> Iterator[Statement]:
    """So that what they load can be gathered, as the taps of a filter or the bytes of a word are."""
    for step in body:
        step = walk.with_bodies(step, _with_short_loops_unrolled)
        if isinstance(step, ir.For) and step.kind != "rolled" and _is_short(step):
            yield from walk.unrolled(step)
        else:
            yield step


def _is_short(loop: ir.For) -> bool:
    steps = list(walk.statements(loop.body))
    if not all(isinstance(bound, ir.Const) for bound in (loop.start, loop.stop)):
        return False
    if not all(isinstance(step, ir.Let | ir.Store | ir.If) for step in steps):
        return False
    is_moving = any(each.buffer.scope in ("global", "shared") for side in walk.effects(loop) for each in side)
    return (
        is_moving and (loop.stop - loop.start).high <= _SHORT and (loop.stop - loop.start).high * len(steps) <= _SMALL
    )


def _with_one_formula(loop: ir.Parallel) -> ir.Parallel:
    """Without the names of values that go into 16-bit floats, so that `pairs` sees how those are made."""
    last = loop.body[-1] if len(loop.body) > 1 else None
    if not isinstance(last, ir.Store) or not (store := effects.sole_store(loop.body)) or not may_pair(store):
        return loop
    certain = [walk.certain_loads([store.value, *store.indices]), walk.loads([store.value, *store.indices])]
    return replace(loop, body=(store,)) if len(certain[0]) == len(certain[1]) else loop


def _once(body: Body, first: Expr) -> Iterator[Statement]:
    """Leave what other threads can see to the first replica."""

    def guard(statement: Statement) -> Body | None:
        shows = isinstance(statement, ir.Store | ir.Atomic) and statement.buffer.scope in ("global", "shared")
        return build.when(first, [statement]) if shows or isinstance(statement, ir.Print) else None

    yield from body if first is ir.TRUE else walk.transform(body, guard)
