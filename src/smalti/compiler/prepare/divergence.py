"""Reshaping divergent branches and loops, so that all threads reach the statements in them that need them all."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.uniformity import Uniformity
from smalti.compiler.prepare.jumps import skipping, without_jumps
from smalti.ir import Body, Buffer, Expr, Index, Statement, Var, build, values, walk
from smalti.ir.dtypes import BOOL, INT32

Voter = Callable[[Expr], tuple[Body, Expr]]
"""Given a condition, the statements that find out whether any thread of the role meets it, and their answer."""


def distribute(
    branch: ir.If, is_collective: Callable[[Statement], bool], uniformity: Uniformity, voter: Voter | None = None
) -> Body:
    """`if c: a; collective; b` becomes `if c: a`, `collective`, `if c: b`. Loops around one must not diverge.

    With a `voter`, an arm that no thread takes is skipped, with its collective statements.
    """

    def split(branch: ir.If, active: Expr) -> Iterator[Statement]:
        taken = Var("taken", ir.dtypes.BOOL)
        yield ir.Let(taken, values.all_of((active, branch.condition)), span=branch.span)
        others = values.all_of((active, values.negate(taken)))
        for arm, chosen in (branch.body, taken), (branch.otherwise, others):
            if voter and any(map(is_collective, walk.statements(arm))):
                voting, anyone = voter(chosen)
                yield from walk.located((*voting, *build.when(anyone, guard(arm, chosen))), branch.span)
            else:
                yield from guard(arm, chosen)

    def guard(body: Body, active: Expr) -> Iterator[Statement]:
        for statement in body:
            if is_collective(statement):
                yield statement
            elif any(map(is_collective, walk.statements([statement]))):
                if not isinstance(statement, ir.If) or not uniformity.diverges(statement):
                    yield walk.with_bodies(statement, lambda inner: guard(inner, active))
                else:
                    yield from split(statement, active)
            elif isinstance(statement, ir.Let) and not uniformity.diverges(statement):
                yield statement  # a loop's bound or a tile's place may need it in every thread
            else:
                yield from only_if(active, statement)

    return tuple(split(branch, ir.TRUE))


def only_if(active: Expr, statement: Statement) -> Body:
    """The statement under a condition, with what it defines still visible afterwards."""
    if not isinstance(statement, ir.Let):
        return walk.located(with_result_outside(active, statement), statement.span)
    idle = values.const(statement.var.low, statement.var.dtype)
    return (
        replace(statement, value=values.select(active, statement.value, idle)) if statement.value.loads else statement,
    )


def with_result_outside(condition: Expr, statement: Statement) -> Body:
    """`if condition: statement`, where the statement's result, if it has one, is otherwise 0."""
    result: Var | None = getattr(statement, "result", None)
    if result is None or condition is ir.TRUE:
        return build.when(condition, [statement])
    held, inner = build.allocate(result.name, result.dtype, (), "local"), Var(result.name, result.dtype)
    guarded = build.when(condition, [replace(statement, result=inner), build.store(held, (), inner)])  # type: ignore[call-arg]
    return build.store(held, (), 0), *guarded, ir.Let(result, build.load(held))


def vote(condition: Expr, ballot: Buffer, mark: Index) -> tuple[Body, Expr]:
    """Whether any thread of the role meets a condition. The shared word `ballot` must not hold `mark` yet."""
    anyone = Var("anyone", ir.dtypes.BOOL)
    marking = build.when(condition, [build.store(ballot, (0,), mark)])
    return (*marking, ir.Let(anyone, values.equal(build.load(ballot, 0), mark))), anyone


def together(
    loop: ir.For | ir.While,
    active: Expr,
    run: Callable[[Body, Expr], Iterable[Statement]],
    has_uniform_bounds: bool = False,
) -> Body:
    """A loop in which all the threads of a role stay until the last is done. Only those that are `active` start it.

    `run` is given a step's body, with no jumps out of it, and the condition under which a thread is still at work.
    """
    done, number = build.allocate("done", BOOL, (), "local"), build.allocate("round", INT32, (), "local")
    ballot, working = build.allocate("ballot", INT32, (1,), "shared"), Var("working", BOOL)
    start: Body = build.store(done, (), values.negate(active)), build.store(number, (), 0), build.store(ballot, (0,), 0)
    goes_on, counting = loop.condition if isinstance(loop, ir.While) else ir.TRUE, tuple[Statement, ...]()
    if isinstance(loop, ir.For) and not has_uniform_bounds:
        counter = build.allocate(loop.var.name, loop.var.dtype, (), "local")
        start += (build.store(counter, (), loop.start),)
        goes_on, idle = values.less(build.load(counter), loop.stop), values.const(loop.var.low, loop.var.dtype)
        counting = (
            ir.Let(loop.var, values.select(working, build.load(counter), idle)),
            build.store(counter, (), loop.var + 1),
        )
    voting, anyone = vote(working, ballot, build.load(number))
    step = (
        ir.Let(working, values.all_of((values.negate(build.load(done)), goes_on))),
        build.store(done, (), values.negate(working)),
        build.store(number, (), values.apply("add", (build.load(number), values.const(1, INT32)), INT32)),
        *voting,
        ir.If(values.negate(anyone), (ir.Jump("break"),)),
        *counting,
        *run(skipping(without_jumps(loop.body, "continue"), "break", done), working),
    )
    step = walk.located(step, loop.span)
    return walk.located(
        (*start, replace(loop, body=step) if has_uniform_bounds else ir.While(ir.TRUE, step)), loop.span
    )
