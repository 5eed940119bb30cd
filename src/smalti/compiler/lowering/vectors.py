"""Vector accesses. A run of independent steps is done one statement at a time, for all its lanes.

Each load or store whose lanes are adjacent and aligned becomes moves of up to 16 bytes between memory and
registers; the arithmetic stays a scalar loop over those registers. A run that may cross a tensor's edge checks its
two ends, and goes element by element if one is outside.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.partial_stores import as_one_store, with_partial_stores
from smalti.compiler.analysis.traffic import SMALLEST_ASYNC, VECTOR_BYTES
from smalti.compiler.lowering.memory import Memory
from smalti.ir import Body, Buffer, Expr, Region, Statement, Var, build, index, values, walk
from smalti.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32

LONGEST = 16  # lanes
_INLINED = 64  # nodes


def vectorise(body: Body, lane: Var, memory: Memory) -> Body:
    """`for lane in range(lane.high + 1): body`, whose steps are independent."""
    vectoriser = _Vectoriser(lane, memory)
    if walk.contains(body, ir.Jump):
        return (_over(lane, *body),)
    body, last = _with_a_variable_for_each_lane(body, lane, memory)
    return (*vectoriser.body(body), *last) if vectoriser.can_distribute(body) else vectoriser.scalar(*body) + last


def _with_a_variable_for_each_lane(body: Body, lane: Var, memory: Memory) -> tuple[Body, Body]:
    """For the scalars that each step sets before it reads them. Also what leaves the last step's values in them."""
    seen: set[Buffer] = set()
    own: dict[Buffer, Buffer] = {}
    for step in body if lane.high else ():
        seen |= effects.reads(step)
        if isinstance(step, ir.Store) and (scalar := step.buffer).scope == "local" and scalar.count == 1:
            if scalar not in seen | memory.aliased and not scalar.base:
                own[scalar] = memory.registers(scalar.name, scalar.dtype, lane.high + 1)
        seen |= effects.writes(step)
    last = (build.store(old, (0,) * len(old.shape), build.load(new, lane.high)) for old, new in own.items())
    return (_ForEachLane(own, lane)(body), tuple(last)) if own else (body, ())


class _ForEachLane(walk.Rewriter):
    def __init__(self, runs: dict[Buffer, Buffer], lane: Var) -> None:
        super().__init__()
        self._runs, self._lane = runs, lane

    def load(self, node: ir.Load) -> Expr:
        return build.load(self._runs[node.buffer], self._lane) if node.buffer in self._runs else super().load(node)

    def store(self, statement: ir.Store) -> Body:
        if statement.buffer not in self._runs:
            return super().store(statement)
        return (
            replace(
                build.store(self._runs[statement.buffer], (self._lane,), self(statement.value)), span=statement.span
            ),
        )


class _Vectoriser:
    def __init__(self, lane: Var, memory: Memory) -> None:
        self._lane, self._length, self._memory = lane, lane.high + 1, memory

    def can_distribute(self, body: Body) -> bool:
        """Not if lanes hand values on through a register that they all use, or a statement's result is needed."""
        steps = list(walk.statements(body))
        if self._length == 1 or len(steps) == 1:
            return True
        private = (each for each in steps if isinstance(each, ir.Store) and each.buffer.scope in ("local", "fragment"))
        if any(self._is_reused(store, steps) for store in private):
            return False
        return not any(isinstance(each, ir.While | ir.Extern) or getattr(each, "result", None) for each in steps)

    def _is_reused(self, store: ir.Store, steps: list[Statement]) -> bool:
        """Whether a later lane may overwrite the element before another statement has read this lane's."""
        if not self._varies(*store.indices):
            return True
        reads = (region for step in steps if step is not store for region in walk.own_effects(step).reads)
        if store.buffer.scope != "local" or all(region.buffer.root is not store.buffer.root for region in reads):
            return False
        place = index.flatten(store.indices, store.buffer.shape)
        places = [walk.substitute(place, {self._lane: lane}) for lane in range(self._length)]
        return len({index.constant(each - places[0]) for each in places} - {None}) < self._length

    def _varies(self, *expressions: Expr) -> bool:
        return any(self._lane in expression.vars for expression in expressions)

    def scalar(self, *body: Statement) -> Body:
        if self._length == 1:
            return walk.substitute(body, {self._lane: 0}) if self._lane in walk.free_vars(body) else body
        return (replace(_over(self._lane, *body), span=body[0].span),) if body else ()

    def body(self, body: Body) -> Iterator[Statement]:
        lanes: dict[Expr, Expr] = {}  # what stands for each variable that differs between lanes
        for original in with_partial_stores(body):
            if isinstance(original, tuple):
                yield from self._updates(walk.substitute(original, lanes))
                continue
            for statement in walk.substitute((original,), lanes) if lanes else (original,):
                if isinstance(statement, ir.Let) and self._varies(statement.value):
                    lanes[statement.var] = statement.value
                    if not statement.value.is_index or statement.value.size > _INLINED:
                        held = self._memory.registers(statement.var.name, statement.var.dtype, self._length)
                        lanes[statement.var] = build.load(held, self._lane)
                        yield from walk.located(
                            self._store(build.store(held, (self._lane,), statement.value)), statement.span
                        )
                else:
                    yield from walk.located(self._statement(statement), statement.span)

    def _updates(self, updates: Body) -> Body:
        """An `and` and an `or` that set some bits of an element are one store, if two lanes set all of them."""
        if self._length % 2 == 0:
            pair = Var.ranging("pair", self._length // 2)
            halves = [walk.substitute(updates, {self._lane: pair * 2 + half}) for half in (0, 1)]
            if store := as_one_store(*walk.find(halves[0] + halves[1], ir.Atomic)):
                return vectorise((store,), pair, self._memory)
        return tuple(step for update in updates for step in walk.located(self._statement(update), update.span))

    def _statement(self, statement: Statement) -> Body:
        if isinstance(statement, ir.Let):
            return (statement,)
        if isinstance(statement, ir.Store | ir.Atomic):
            return tuple(self._store(statement))
        if isinstance(statement, ir.If | ir.For) and not self._varies(*walk.expressions(statement)):
            return (walk.with_bodies(statement, self.body),)
        if isinstance(statement, ir.If) and (always := self._at_both_ends(statement.condition, self._lane)):
            return build.when(always, self.body(statement.body), self.scalar(statement))
        return self.scalar(statement)

    @staticmethod
    def _at_both_ends(condition: Expr, lane: Var) -> Expr | None:
        """A condition that implies this one for all lanes, if it is made of inequalities that are linear in them."""
        for part in values.conjuncts(condition):
            margin = values.slack(part)
            if lane in part.vars and (margin is None or any(lane in x.vars - {x} for x in index.linear(margin)[0])):
                return None
        return values.all_of(walk.substitute(condition, {lane: end}) for end in (0, lane.high))

    def _store(self, store: ir.Store | ir.Atomic) -> Iterator[Statement]:
        value, target = store.value, ir.Load(store.buffer, store.indices)
        is_plain = isinstance(store, ir.Store)
        if is_plain and isinstance(value, ir.Op) and value.name == "select" and not self._varies(value.operands[0]):
            if any(load.buffer.scope == "global" for load in walk.loads(value.operands[1:])):
                chosen, otherwise = (self._store(replace(store, value=side)) for side in value.operands[1:])
                yield from build.when(value.operands[0], chosen, otherwise)
                return
        if isinstance(store, ir.Store) and store.asynchronous and (moves := self._async_moves(target, value)):
            yield from moves
            return
        held: dict[Expr, Expr] = {}
        certain = walk.certain_loads([value, *store.indices])
        for load in walk.loads([value, *store.indices]):
            if (width := self._width(load)) > 1 and (load in certain or self._memory.is_harmless(load)):
                registers = self._memory.registers(f"{load.buffer.name}_run", load.dtype, self._length)
                yield from self._moves(load, registers, width, None)
                held[load] = build.load(registers, self._lane)
        width = self._width(target) if is_plain or self._adds_in_vectors(store) else 1
        (store,) = walk.substitute((store,), held) if held else (store,)
        if width == 1:
            yield from self.scalar(store)
            return
        registers = self._memory.registers(f"{store.buffer.name}_run", store.buffer.dtype, self._length)
        yield from self.scalar(build.store(registers, (self._lane,), store.value))
        yield from self._moves(target, registers, width, store)

    def _adds_in_vectors(self, atomic: Statement) -> bool:
        assert isinstance(atomic, ir.Atomic)
        suits = atomic.buffer.scope == "global" and atomic.buffer.dtype in (FLOAT32, FLOAT16, BFLOAT16)
        is_plain = (atomic.operation, atomic.order, atomic.scope, atomic.result) == ("add", "relaxed", "device", None)
        return suits and is_plain and not atomic.is_wide and self._memory.chip.vector_atomics

    def _split(self, element: ir.Load, width: int, piece: Expr | None = None) -> tuple[Var, tuple[Expr, ...]]:
        """The element's indices with the lane written as piece * width + part, and that `part`."""
        part = Var.ranging("part", width)
        piece = Var.ranging("piece", self._length // width) if piece is None else piece
        return part, walk.substitute(element.indices, {self._lane: piece * width + part})

    def _width(self, element: ir.Load) -> int:
        """How many lanes of an access can go as one."""
        buffer, width = element.buffer, min(self._length, VECTOR_BYTES // element.dtype.bytes)
        if buffer.scope not in ("global", "shared") or not self._varies(*element.indices):
            return 1
        while width > 1:
            part, indices = self._split(element, width)
            start = self._memory.offset(buffer, indices) - part
            if part not in start.vars and index.is_multiple(start, width):
                if self._at_both_ends(self._memory.guard(buffer, indices), part):
                    break
            width //= 2
        return width

    def _pieces(self, width: int, move: Callable[[Expr], Body]) -> Body:
        return build.repeat("piece", self._length // width, move)

    def _moves(self, element: ir.Load, registers: Buffer, width: int, store: ir.Store | ir.Atomic | None) -> Body:
        """Load the lanes of an element into `registers`, or do `store` from them."""
        memory, buffer = self._memory, element.buffer

        def move(piece: Expr) -> Body:
            part, indices = self._split(element, width, piece)
            guard = memory.guard(buffer, indices)
            far = memory.run(buffer, walk.substitute(indices, {part: 0}), width)
            near = Region.at(registers, piece * width, count=width)
            whole = values.all_of((self._at_both_ends(guard, part) or ir.FALSE, _is_aligned(buffer, width)))
            if store is None:
                value = memory.safe_value(buffer) if whole is guard else ir.Load(buffer, indices)
                vector, one = ir.Move(far, near), build.store(registers, (piece * width + part,), value)
                return build.when(whole, [vector], [_over(part, one)])
            vector = (ir.Move if isinstance(store, ir.Store) else ir.AtomicAddMove)(near, far)
            single = replace(store, indices=indices, value=build.load(registers, piece * width + part))
            return build.when(whole, [vector], [] if whole is guard else [_over(part, single)])

        return self._pieces(width, move)

    def _async_moves(self, target: ir.Load, source: Expr) -> Body:
        """cp.async, if the store only moves global elements to shared memory; else nothing."""
        memory = self._memory
        if not isinstance(source, ir.Load) or (source.buffer.scope, target.buffer.scope) != ("global", "shared"):
            return ()
        width = min(self._width(source), self._width(target))
        if not memory.chip.async_copy or width * source.dtype.bytes < SMALLEST_ASYNC:
            return ()
        if source.buffer in memory.kernel.safe_values:
            return ()

        def move(piece: Expr) -> Body:
            part, indices = self._split(source, width, piece)
            place = walk.substitute(target.indices, {self._lane: piece * width + part})
            guard = memory.guard(source.buffer, indices)
            far, near = (
                memory.run(side.buffer, walk.substitute(at, {part: 0}), width)
                for side, at in ((source, indices), (target, place))
            )
            if part not in guard.vars and _is_aligned(source.buffer, width) is ir.TRUE:
                return (ir.AsyncMove(far, near, guard),)
            whole = values.all_of((self._at_both_ends(guard, part) or ir.FALSE, _is_aligned(source.buffer, width)))
            one = build.store(target.buffer, place, ir.Load(source.buffer, indices))
            return build.when(whole, [ir.AsyncMove(far, near)], [_over(part, one)])

        return self._pieces(width, move)


def _over(var: Var, *body: Statement) -> ir.For:
    return ir.For(var, index.lift(0), index.lift(var.high + 1), body, "unrolled")


def _is_aligned(buffer: Buffer, width: int) -> Expr:
    """The launcher checks a parameter's alignment, but only the kernel can check a pointer's."""
    address = buffer.root.address
    return ir.TRUE if address is None else values.equal(address % (width * buffer.dtype.bytes), 0)
