"""Parallel loops: each thread runs the steps that the loop's layout gives it, in runs that can be vectorised."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.layout import FragmentLayout
from smalti.compiler.lowering.matrices import lower_matrix_moves
from smalti.compiler.lowering.memory import Memory, ThreadGroup
from smalti.compiler.lowering.vectors import LONGEST, vectorise
from smalti.ir import Body, Buffer, Expr, Statement, Var, build, values, walk

_UNROLLED = 16  # runs: a longer loop that touches no fragment stays a loop


class Step(walk.Rewriter):
    """Rewrites a loop's body for the step in one of a thread's registers."""

    def __init__(self, loop: ir.Parallel, thread: Expr, register: Expr, memory: Memory) -> None:
        assert isinstance(loop.layout, FragmentLayout)
        self.point = tuple(map(ir.index.lift, loop.layout.coordinates(thread, register)))
        super().__init__(dict(zip(loop.vars, self.point, strict=True)))
        self._memory = memory
        self._in_first_thread = walk.Rewriter(dict(zip(loop.vars, loop.layout.coordinates(0, register), strict=True)))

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
        element = self._element(statement.buffer, statement.indices)
        return (replace(statement, buffer=self.buffer(statement.buffer), indices=element, value=value),)


def lower_parallel(loop: ir.Parallel, group: ThreadGroup, memory: Memory) -> Body:
    layout = loop.layout
    assert isinstance(layout, FragmentLayout)
    scopes = {buffer.scope for buffer in effects.touches(loop)}
    active, first = values.less(group.thread, layout.thread_count), layout.is_first_replica(group.thread)
    if not any(buffer.scope == "fragment" for buffer in effects.writes(loop)):
        active, first = values.all_of((active, first)), ir.TRUE
    moves = lower_matrix_moves(loop, group, memory, lambda thread, register: Step(loop, thread, register, memory))
    if moves is not None:
        return build.when(active, moves)
    length = math.gcd(layout.registers[0].extent, LONGEST) if layout.registers and scopes & {"global", "shared"} else 1

    def run(number: Expr) -> Body:
        lane = Var.ranging("v", length)
        step = Step(loop, group.thread, number * length + lane, memory)
        body = build.when(layout.holds(step.point), _once(step(loop.body), first))
        return vectorise(walk.located(body, loop.span), lane, memory)

    runs = layout.register_count // length
    return build.when(
        active, build.repeat("r", runs, run, "unrolled" if "fragment" in scopes or runs <= _UNROLLED else "serial")
    )


def _once(body: Body, first: Expr) -> Iterator[Statement]:
    """Leave what other threads can see to the first replica."""

    def guard(statement: Statement) -> Body | None:
        shows = isinstance(statement, ir.Store | ir.Atomic) and statement.buffer.scope in ("global", "shared")
        return build.when(first, [statement]) if shows or isinstance(statement, ir.Print) else None

    yield from body if first is ir.TRUE else walk.transform(body, guard)
