"""From a kernel's statements to steps. Control flow is here; the instructions have their own modules."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from smalti import ir
from smalti.errors import CompileError, KernelFault, Span
from smalti.ir import checking, walk
from smalti.ir.dtypes import INT64
from smalti.simulate import (
    atomics,
    barriers,
    launch_control,
    mbarriers,
    moves,
    overlap,
    tcgen05,
    tensor_cores,
    tma,
    warps,
)
from smalti.simulate.code import Code
from smalti.simulate.convergence import ConvergentGroup, Step
from smalti.simulate.expressions import Expressions, Known, normal
from smalti.simulate.logical_blocks import Assignment
from smalti.simulate.places import first


def _let(statement: ir.Let, expressions: Expressions) -> Iterator[Step]:
    var, function = statement.var, expressions.build(statement.value)
    promised = not var.dtype.is_float and (var.low, var.high) != var.dtype.limits
    if isinstance(function, Known) and not (promised and np.any(_breaks_promise(var, function.value))):
        expressions.known[var] = normal(function.value, var.dtype)
        return
    evaluate = expressions.tracked(statement.value)
    expressions.define(var, expressions.is_suspect(statement.value))

    def step(group: ConvergentGroup) -> None:
        value, poison = evaluate(group)
        value = normal(value, var.dtype)
        if promised and (broken := _breaks_promise(var, value)) is not False:
            broken = broken if poison is None else broken & (poison == 0)
            if np.count_nonzero(broken):
                shown = group.lanes.each(value)[lane := first(broken)]
                problem = f"{var} is {shown}, but was taken to lie in {var.low} to {var.high}"
                raise group.fault("assertion", problem, lane)
        group.bind(var, value, poison)

    yield step


def _breaks_promise(var: ir.Var, value: Any) -> Any:
    return (value < var.low) | (value > var.high)


def _assert(statement: ir.Assert, expressions: Expressions) -> Iterator[Step]:
    condition = expressions.clean(statement.condition, "this condition")
    failed = "an assumption does not hold" if statement.assumed else "an assertion failed"
    kind, problem = "assertion", f"{failed}: {statement.message}" if statement.message else failed
    if statement.assumed and "out of bounds" in statement.message:  # the lowering's, on one dimension of a tile
        kind, problem = "bounds", statement.message

    def step(group: ConvergentGroup) -> None:
        if not np.all(holds := condition(group)):
            raise group.fault(kind, problem, first(~holds))

    yield step


def _print(statement: ir.Print, expressions: Expressions) -> Iterator[Step]:
    parts = [part if isinstance(part, str) else (expressions.tracked(part), part.dtype) for part in statement.parts]

    def step(group: ConvergentGroup) -> None:
        columns = []
        for part in parts:
            if isinstance(part, str):
                columns.append([part] * group.lanes.count)
                continue
            (value, poison), dtype = part[0](group), part[1]
            texts = [checking.printed(each, dtype) for each in group.lanes.each(value)]
            columns.append(texts if poison is None else np.where(poison, "unwritten", texts).tolist())
        for lane in range(group.lanes.count):
            print("".join(column[lane] for column in columns))

    yield step


def _extern(statement: ir.Extern, expressions: Expressions) -> Iterator[Step]:
    if statement.function != ir.CLOCK or not (result := statement.result):
        problem = f"the simulator cannot run the C function {statement.function}"
        raise CompileError(problem, statement.span, "Run this kernel on a GPU, or write the function in the language.")
    expressions.define(result, True)
    readings = itertools.count()  # each takes a microsecond
    yield lambda group: group.bind(result, group.lanes.each(normal(next(readings), INT64)), None)


def _nothing(statement: ir.Statement, expressions: Expressions) -> Iterator[Step]:
    return iter(())


MODELS: dict[type, Callable[[Any, Expressions], Iterable[Step]]] = {
    ir.Let: _let,
    ir.Assert: _assert,
    ir.Print: _print,
    ir.Extern: _extern,
    ir.Pin: _nothing,
    ir.PrefetchMap: _nothing,
    ir.Store: moves.store,
    ir.Move: moves.move,
    ir.AsyncMove: moves.async_move,
    ir.Discard: moves.discard,
    ir.MatrixMove: moves.matrix_move,
    ir.Atomic: atomics.atomic,
    ir.AtomicAddMove: atomics.add_move,
    ir.Shuffle: warps.shuffle,
    ir.Vote: warps.vote,
    ir.Elect: warps.elect,
    ir.SetRegisters: warps.set_registers,
    ir.Barrier: barriers.barrier,
    ir.Fence: barriers.fence,
    ir.DependencyWait: overlap.wait,
    ir.LaunchDependents: overlap.trigger,
    ir.Commit: barriers.commit,
    ir.WaitGroup: barriers.wait,
    ir.InitBarrier: mbarriers.initialise,
    ir.Arrive: mbarriers.arrive,
    ir.ExpectTx: mbarriers.expect,
    ir.MbarrierWait: mbarriers.await_phase,
    ir.Mma: tensor_cores.mma,
    ir.Wgmma: tensor_cores.wgmma,
    ir.TmemAllocate: tcgen05.allocate,
    ir.TmemFree: tcgen05.free,
    ir.TmemMove: tcgen05.move,
    ir.TmemMma: tcgen05.product,
    ir.TmemCommit: tcgen05.commit,
    ir.TmemCopy: tcgen05.copy,
    ir.TryCancel: launch_control.try_cancel,
    ir.QueryCancel: launch_control.query,
    ir.TensorLoad: tma.load,
    ir.TensorStore: tma.store,
}


@dataclass(slots=True)
class _Label:
    place: int = 0


@dataclass(slots=True, eq=False)
class _Loop:
    span: Span | None
    top: _Label = field(default_factory=_Label)
    next: _Label = field(default_factory=_Label)
    end: _Label = field(default_factory=_Label)


def _jump(label: _Label) -> Step:
    def step(group: ConvergentGroup) -> None:
        group.place = label.place

    return step


def _begin_block(expressions: Expressions) -> Step:
    """The step with which threads begin one of the user's blocks, which has a step limit of its own."""
    places = [expressions.index(var) for var in expressions.launch.kernel.places]

    def step(group: ConvergentGroup) -> None:
        block, index = group.block, tuple(int(np.ravel(place(group))[0]) for place in places)
        block.cluster.logical_blocks.enter(
            Assignment(block.launch.time.tick() + 1, group.lanes.ids + block.first, index)
        )
        block.steps = 0
        block.laps.clear()

    return step


def _polls(loop: ir.For | ir.While) -> bool:
    """Whether a loop may be waiting for another thread to change memory, and so must give way after each step."""
    if any(atomic.result for atomic in walk.find(loop.body, ir.Atomic)):
        return True
    reads = walk.effects(loop).reads if isinstance(loop, ir.While) else ()
    return any(region.buffer.scope != "local" for region in reads)


class _Translator:
    def __init__(self, expressions: Expressions, code: Code) -> None:
        self.expressions, self.code = expressions, code
        self.loops: list[_Loop] = []
        self.end = _Label()

    def mark(self, label: _Label) -> None:
        label.place = len(self.code.steps)

    def body(self, body: ir.Body, outer: Span | None) -> None:
        chip = self.expressions.launch.chip
        for statement in body:
            span = statement.span or outer
            if not chip.has(statement):
                raise CompileError(f"{chip.name} has no instruction for {ir.show(statement)}", span)
            for step in overlap.check_early(statement, self.expressions.launch):
                self.code.add(step, span)
            match statement:
                case ir.If():
                    self.branch(statement, span)
                case ir.For():
                    self.counted(statement, span)
                case ir.While():
                    self.conditional(statement, span)
                case ir.Jump(kind="return"):
                    self.code.add(_jump(self.end), span)
                case ir.Jump():
                    self.code.add(_jump(self.loops[-1].end if statement.kind == "break" else self.loops[-1].next), span)
                case _:
                    for step in MODELS[type(statement)](statement, self.expressions):
                        self.code.add(step, span)
            if isinstance(statement, ir.Let) and (statement.var,) == self.expressions.launch.kernel.places[-1:]:
                self.code.add(_begin_block(self.expressions), span)

    def unless(self, condition: ir.Expr, label: _Label, span: Span | None) -> None:
        test = self.expressions.clean(condition, "this branch")

        def step(group: ConvergentGroup) -> None:
            group.send(~test(group), label.place)

        self.code.add(step, span)

    def branch(self, statement: ir.If, span: Span | None) -> None:
        otherwise, end = _Label(), _Label()
        self.unless(statement.condition, otherwise, span)
        self.body(statement.body, span)
        if statement.otherwise:
            self.code.add(_jump(end), span)
        self.mark(otherwise)
        self.body(statement.otherwise, span)
        self.mark(end)

    def counted(self, statement: ir.For, span: Span | None) -> None:
        var, limit, loop = statement.var, ir.Var("stop", INT64), _Loop(span)
        start, stop = (
            self.expressions.index(bound, "this loop's bound") for bound in (statement.start, statement.stop)
        )
        self.expressions.define(var, False)

        def enter(group: ConvergentGroup) -> None:
            begin, end = start(group), stop(group)
            group.bind(var, begin)
            group.bind(limit, end)
            group.send(begin >= end, loop.end.place)

        def advance(group: ConvergentGroup) -> None:
            values = group.values
            values[var] = counter = values[var] + 1
            more = counter < values[limit]
            if more is True:
                group.place = loop.top.place
            elif more is not False:
                group.send(more[group.lanes.select], loop.top.place)

        self.code.add(enter, span)
        self.repeat(statement, loop, span)
        self.code.add(advance, span)
        self.mark(loop.end)

    def conditional(self, statement: ir.While, span: Span | None) -> None:
        loop = _Loop(span)
        self.repeat(statement, loop, span)
        self.code.add(_jump(loop.top), span)
        self.mark(loop.end)

    def repeat(self, statement: ir.For | ir.While, loop: _Loop, span: Span | None) -> None:
        """A loop from its top to the end of a step."""
        counts = isinstance(statement, ir.While) or statement.kind not in ("unrolled", "vector")
        nest, polls, limit = [*self.loops, loop], _polls(statement), self.expressions.launch.step_limit

        def begin(group: ConvergentGroup) -> None:
            group.block.laps[loop] = 0

        def repeat(group: ConvergentGroup) -> None:
            block = group.block
            block.steps += 1
            block.laps[loop] = block.laps.get(loop, 0) + 1
            if block.steps > limit:
                raise _endless(group, nest, limit)
            if polls:
                group.resting = block.changed = True

        if counts:
            self.code.add(begin, span)
        self.mark(loop.top)
        if isinstance(statement, ir.While):
            self.unless(statement.condition, loop.end, span)
        self.loops.append(loop)
        self.body(statement.body, span)
        self.loops.pop()
        self.mark(loop.next)
        if counts:
            self.code.add(repeat, span)


def _endless(group: ConvergentGroup, nest: list[_Loop], limit: int) -> KernelFault:
    """Of the loops that are running, blame the one that has taken the most steps since it began."""
    block = group.block
    span = max(nest, key=lambda loop: block.laps.get(loop, 0)).span
    problem = f"this loop has not ended after the block took {limit:,} loop steps"
    remedy = "If it does end, raise SMALTI_STEP_LIMIT."
    return KernelFault("steps", problem, span, group.place_in_grid(), int(group.lanes.ids[0]), remedy=remedy)


def translate(kernel: ir.Kernel, expressions: Expressions, code: Code) -> None:
    translator = _Translator(expressions, code)
    translator.body(kernel.body, kernel.span)
    translator.mark(translator.end)
    code.add(barriers.leave, kernel.span)
