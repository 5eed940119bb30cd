"""Taking a divergent branch apart, so that all threads reach the statements in it that need them all."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.uniformity import Uniformity
from smalti.ir import Body, Expr, Statement, Var, build, values, walk


def distribute(branch: ir.If, is_collective: Callable[[Statement], bool], uniformity: Uniformity) -> Body:
    """`if c: a; collective; b` becomes `if c: a`, `collective`, `if c: b`. Loops around one must not diverge."""

    def split(branch: ir.If, active: Expr) -> Iterator[Statement]:
        taken = Var("taken", ir.dtypes.BOOL)
        yield ir.Let(taken, values.all_of((active, branch.condition)), span=branch.span)
        yield from guard(branch.body, taken)
        yield from guard(branch.otherwise, values.all_of((active, values.negate(taken))))

    def guard(body: Body, active: Expr) -> Iterator[Statement]:
        for statement in body:
            if is_collective(statement):
                yield statement
            elif any(map(is_collective, walk.statements([statement]))):
                if not isinstance(statement, ir.If) or not uniformity.diverges(statement):
                    yield walk.with_bodies(statement, lambda inner: guard(inner, active))
                else:
                    yield from split(statement, active)
            else:
                yield from walk.located(_only_if(active, statement, uniformity), statement.span)

    return tuple(split(branch, ir.TRUE))


def _only_if(active: Expr, statement: Statement, uniformity: Uniformity) -> Body:
    """The statement under a condition, with what it defines still visible afterwards."""
    if isinstance(statement, ir.Let):
        if not statement.value.loads or not uniformity.varies(statement.value):
            return (statement,)
        idle = values.const(statement.var.low, statement.var.dtype)
        return (replace(statement, value=values.select(active, statement.value, idle)),)
    return with_result_outside(active, statement)


def with_result_outside(condition: Expr, statement: Statement) -> Body:
    """`if condition: statement`, where the statement's result, if it has one, is otherwise 0."""
    result: Var | None = getattr(statement, "result", None)
    if result is None or condition is ir.TRUE:
        return build.when(condition, [statement])
    held, inner = build.allocate(result.name, result.dtype, (), "local"), Var(result.name, result.dtype)
    guarded = build.when(condition, [replace(statement, result=inner), build.store(held, (), inner)])  # type: ignore[call-arg]
    return build.store(held, (), 0), *guarded, ir.Let(result, build.load(held))
