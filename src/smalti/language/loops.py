"""Loops: those that run on the device, and Python's own, which are expanded while tracing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from smalti import ir
from smalti.ir import LoopKind, index, values
from smalti.language import convergence, hints, layouts, scalars, sharing, signs, state, tracer
from smalti.language.branches import decide
from smalti.language.scalars import Number, Value
from smalti.language.tracer import fail


class Step:
    """A loop's or a block's index, on its way to a name. As a sequence it has one item, so `(i,)` can name it too."""

    def __init__(self, value: ir.Expr, var: ir.Var | None = None, is_negative: bool = False) -> None:
        self.value, self.var, self.is_negative = value, var, is_negative

    def __iter__(self) -> Iterator[Step]:
        yield self

    def named(self, name: str) -> Value:
        if self.var is not None:
            self.var.name = name
        return Value(self.value, ir.dtypes.INT32 if self.value.is_index else None, is_negative=self.is_negative)


class Steps(tuple[Step, ...]):
    """The indices of a loop or a grid with several dimensions."""


def steps(items: Iterable[Step]) -> Step | Steps:
    found = Steps(items)
    return found[0] if len(found) == 1 else found


class Loop:
    """What a `for` statement runs through. The body of a run-time loop is traced once."""

    def trace(self) -> Iterator[Any]:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        fail(
            "only a `for` statement of a kernel or macro can run through a run-time loop",
            "Add @T.macro to this function, or use Python's range in a comprehension.",
        )


class Running:
    """One `for` or `while` statement as it is traced."""

    def __init__(self, items: Iterable[Any], at_run_time: bool) -> None:
        self._items, self.at_run_time = items, at_run_time
        self._entry = tracer.current().block

    def steps(self, reach: state.Reach, keep_names: Callable[[], Callable[[], None]]) -> Iterator[Any]:
        trace = tracer.current()
        for item in self._items:
            trace.step()
            if not self.at_run_time:
                yield item
                continue
            yield from self._body(item, reach, keep_names())

    def _body(self, item: Any, reach: state.Reach, restore_names: Callable[[], None]) -> Iterator[Any]:
        """It is traced again if a later step would find other Python state, or other lanes in its warp."""
        trace = tracer.current()
        watch, rewind, misjudged = state.Watch(reach), trace.mark(), convergence.review()

        def start_over() -> None:
            watch.undo()
            rewind()
            restore_names()
            convergence.restart_step()

        yield item
        if misjudged():
            start_over()
            yield item
        if firsts := watch.first_numbers():  # a cache keeps them in the next step, and a count does not
            start_over()
            for snapshot, key, number in firsts:
                snapshot.put(key, number)
            watch = state.Watch(reach)
            self.test_again()
            yield item
        if changes := watch.changes():
            start_over()
            watch.forget(changes)
            self.test_again()
            yield item
            watch.end()
        convergence.end_step()

    def test_again(self) -> None:
        """Evaluate what runs between two steps."""

    def jump(self, kind: Literal["break", "continue"]) -> bool:
        """Trace `break` or `continue`, and say whether Python should do it too."""
        if self.at_run_time:
            jump(kind)
        elif tracer.current().block is not self._entry:
            fail(
                f"a run-time condition cannot `{kind}` a loop that is expanded at compile time",
                "Loop over range(...) or T.unroll(...) instead.",
            )
        return not self.at_run_time

    def finished(self) -> None:
        if self.at_run_time:
            fail("a run-time loop cannot have an `else`", "Keep a flag in T.alloc_var, and test it after the loop.")


def jump(kind: Literal["break", "continue"]) -> None:
    trace = tracer.current()
    block = next((block for block in trace.block.outward() if block.kind in ("loop", "parallel")), None)
    if block is None or block.kind == "parallel":
        where = "outside a loop" if block is None else "in T.Parallel, whose steps have no order"
        fail(f"`{kind}` is not allowed {where}", "Put the statements that it would skip under an `if`.")
    if kind == "break" and block.loop == "nest":
        fail("`break` would leave only the innermost loop of T.grid", "Write the loops one inside the other.")
    trace.emit(ir.Jump(kind))


def run(items: Any) -> Running:
    if isinstance(items, range):
        items = serial(items.start, items.stop, items.step)
    if isinstance(items, _Serial) and tracer.current().launch is None:  # around kernels, it can only be expanded
        bounds = (scalars.static(each, "a loop's bound outside a kernel") for each in items.bounds)
        return Running(range(*bounds), at_run_time=False)
    return Running(items.trace(), True) if isinstance(items, Loop) else Running(items, False)


class WhileLoop(Running):
    """Python runs it for as long as its condition is known at compile time."""

    def __init__(self, test: Callable[[], Any]) -> None:
        super().__init__(self._trace(test), at_run_time=False)
        self._test = test

    def test_again(self) -> None:
        tracer.current().collect(lambda: decide(self._test()))

    def _trace(self, test: Callable[[], Any]) -> Iterator[None]:
        trace = tracer.current()
        while True:
            block = trace.open("loop")
            condition = decide(test())
            if not isinstance(condition, bool):
                break
            trace.emit(*trace.close())
            if not condition:
                return
            yield
        self.at_run_time = True
        if block.statements:  # the condition needs them before every step
            trace.emit(ir.If(values.negate(condition), (ir.Jump("break"),)))
            condition = ir.TRUE
        block.test = condition
        yield
        trace.emit(ir.While(ir.TRUE if block.jumped else condition, trace.close(), span=block.span))


def bound(number: Number) -> ir.Expr:
    return scalars.without_loads(scalars.as_index(number, "a loop's bound"))


class _Serial(Loop):
    def __init__(self, start: Number, stop: Number, step: Number, kind: LoopKind, stages: int = 0) -> None:
        start, stop = (0, start) if stop is None else (start, stop)
        self.bounds = start, stop, 1 if step is None else step
        self.kind, self.stages = kind, stages

    def trace(self) -> Iterator[Step]:
        trace = tracer.current()
        start, stop, stride = map(bound, self.bounds)
        origin = index.lift(0)
        if index.constant(stride) != 1:
            origin, start, stop = start, origin, _count(start, stop, stride)
        block = trace.open("loop")
        var = ir.Var.ranging("i", stop, start)
        block.counter = var, start, stop
        first, last, _ = self.bounds
        ends_below = signs.is_negative(last) or (type(last) is int and last == 0)
        yield Step(origin + var * stride, var, signs.is_negative(first) and ends_below)
        body = trace.close()
        if body and not index.proves_ordered(stop, start):
            trace.emit(ir.For(var, start, stop, body, self.kind, self.stages, span=block.span))


def _count(start: ir.Expr, stop: ir.Expr, stride: ir.Expr) -> ir.Expr:
    if index.constant(stride) == 0:
        fail("a loop's step cannot be zero", "Give a positive or a negative step.")
    if stride.low >= 0:
        return index.ceildiv(stop - start, stride)
    if stride.high < 0:
        return index.ceildiv(start - stop, -stride)
    return -((start - stop) // stride)


def serial(start: Number, stop: Number = None, step: Number = None, *, annotations: Any = None) -> Loop:
    """A loop that each thread runs in order."""
    return _Serial(start, stop, step, "serial")


def unroll(
    start: Number,
    stop: Number = None,
    step: Number = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Any = None,
) -> Loop:
    """A serial loop that is unrolled in the generated code."""
    return _Serial(start, stop, step, "unrolled" if unroll_factor is None else "serial")


def vectorized(start: Number, stop: Number = None, *, annotations: Any = None) -> Loop:
    """A loop of independent steps, which one thread may run as vector instructions."""
    return _Serial(start, stop, None, "vector")


def Pipelined(
    start: Number,
    stop: Number = None,
    num_stages: int = 0,
    order: Any = None,
    stage: Any = None,
    sync: Any = None,
    group: Any = None,
    annotations: Any = None,
) -> Loop:
    """A serial loop whose loads may run up to `num_stages` steps ahead."""
    stages = scalars.static(num_stages, "num_stages", least=0)
    if not stages and stage:  # a manual schedule says how deep it is
        stages = max(2, max(stage) + 1)
    return _Serial(start, stop, None, "serial", stages)


class grid(Loop):
    """Serial loops, one inside the other."""

    def __init__(self, *extents: Number) -> None:
        self.extents = extents

    def trace(self) -> Iterator[Step | Steps]:
        nest = [_Serial(extent, None, None, "serial").trace() for extent in self.extents]
        point = steps(next(loop) for loop in nest)
        tracer.current().block.loop = "nest" if len(nest) > 1 else None
        yield point
        for loop in reversed(nest):
            next(loop, None)


class Parallel(Loop):
    """Independent steps over a box, which the compiler spreads over the threads."""

    def __init__(
        self,
        *extents: Number,
        coalesced_width: int | None = None,
        loop_layout: Any = None,
        prefer_async: bool | None = None,
        annotations: Any = None,
    ) -> None:
        if not extents:
            fail("T.Parallel needs at least one extent", "Write T.Parallel(rows, columns).")
        self.extents, self.layout = extents, hints.keyword(annotations, "parallel_loop_layout", loop_layout)
        self.vars: tuple[ir.Var, ...] = ()
        self.before: list[ir.Statement] = []  # what its body needs done around the loop
        self.after: list[ir.Statement] = []

    def trace(self) -> Iterator[Step | Steps]:
        trace = tracer.current()
        extents = tuple(map(bound, self.extents))
        sharing.require_shared("this loop's extent", *extents)
        block = trace.open("parallel")
        self.vars = tuple(ir.Var.ranging("i", extent) for extent in extents)
        block.loop = self
        yield steps(Step(var, var) for var in self.vars)
        body = trace.close()
        if body and all(extent.high > 0 for extent in extents):
            loop = ir.Parallel(self.vars, extents, body, layouts.thread_map(self.layout, extents), span=block.span)
            trace.emit(*self.before, loop if trace.parallel else _flattened(loop), *self.after)


def _flattened(loop: ir.Parallel) -> ir.Parallel:
    """Merge a parallel loop with the one that is all its body; any other inside it is run in order."""
    *lets, last = loop.body
    if isinstance(last, ir.Parallel) and all(isinstance(let, ir.Let) for let in lets):
        inside = {*loop.vars, *[var for let in lets for var in ir.walk.bound(let)]}
        if not any(extent.vars & inside for extent in last.extents):
            merged = ir.Parallel(
                loop.vars + last.vars, loop.extents + last.extents, (*lets, *last.body), span=loop.span
            )
            return _flattened(merged)
    if not ir.walk.contains(loop.body, ir.Parallel):
        return loop
    return dataclasses.replace(loop, body=ir.walk.transform(loop.body, _in_order))


def _in_order(statement: ir.Statement) -> ir.Body | None:
    if not isinstance(statement, ir.Parallel):
        return None
    body = statement.body
    for var, extent in reversed(list(zip(statement.vars, statement.extents, strict=True))):
        body = (ir.For(var, index.lift(0), extent, body, span=statement.span),)
    return body


def spread(
    extents: Sequence[ir.Expr],
    step: Callable[[tuple[ir.Expr, ...]], Iterable[ir.Statement]],
    alone: bool,
    layout: ir.ThreadMap | None = None,
    in_order: bool = False,
) -> None:
    """Emit a loop for all threads together, or one that each runs `alone`. Only the second can be `in_order`."""
    trace = tracer.current()
    if any(extent.high <= 0 for extent in extents):
        return

    def nest(point: tuple[ir.Expr, ...]) -> Iterable[ir.Statement]:
        if len(point) == len(extents):
            return step(point)
        extent = extents[len(point)]
        kind: LoopKind = "vector" if len(point) == len(extents) - 1 else "unrolled"
        short = isinstance(extent, ir.Const) and extent.value <= 256
        return ir.build.repeat(
            "k", extent, lambda var: nest((*point, var)), kind if short and not in_order else "serial"
        )

    tracer.launch().tile_loops.add(tracer.here())
    trace.is_building = True
    if alone or trace.parallel:
        body = tuple(nest(()))
    else:
        body = (ir.build.parallel(extents or (1,), lambda point: step(point[: len(extents)]), layout),)
    trace.is_building = False
    trace.emit(*body)
