"""Mistakes that can be seen without running a kernel."""

from smalti import ir
from smalti.errors import CompileError
from smalti.ir import Body, Buffer, Expr, Region, Statement, Var, index, walk


def check(program: ir.Program) -> None:
    """Raise for a race in a parallel loop, or an on-chip index that is certainly out of range."""
    for kernel in program.kernels:
        _check_ranges(kernel.body, frozenset((kernel.thread,)))
        for loop in walk.find(kernel.body, ir.Parallel):
            steps = {var: {var} for var, extent in zip(loop.vars, loop.extents, strict=True) if extent.high > 1}
            _check_races(loop.body, set(steps), dict(steps.items()))


def _check_ranges(body: Body, attained: frozenset[Var] | None) -> None:
    """`attained` has the variables that take all their values here; None if this code may never run."""
    for statement in body:
        if attained is not None:
            for region in _certain_regions(statement):
                _check_region(region, attained, statement)
        if isinstance(statement, ir.For | ir.Parallel) and attained is not None:
            is_static = all(isinstance(bound, ir.Const) for bound in walk.expressions(statement))
            extents = statement.extents if isinstance(statement, ir.Parallel) else (statement.stop - statement.start,)
            runs = all(extent.low > 0 for extent in extents) and not walk.contains(statement.body, ir.Jump)
            _check_ranges(statement.body, attained.union(walk.bound(statement) * is_static) if runs else None)
        elif walk.contains([statement], ir.Jump):
            attained = None


def _certain_regions(statement: Statement) -> list[Region]:
    """The on-chip regions that a statement touches whenever it runs."""
    named = statement.effects()
    loads = walk.certain_loads(walk.expressions(statement))
    regions = (*named.reads, *named.writes, *(Region.at(load.buffer, *load.indices) for load in loads))
    return [region for region in dict.fromkeys(regions) if region.buffer.scope != "global"]


def _check_region(region: Region, attained: frozenset[Var], statement: Statement) -> None:
    buffer = region.buffer
    for dim, (start, extent, size) in enumerate(zip(region.start, region.extent, buffer.extents, strict=True)):
        last = start + extent - 1
        exact = attained.issuperset(index.linear(start)[0])
        least, most = (start.low, last.high) if exact else (start.high, last.low)
        if extent.low > 0 and (least < 0 or most >= size):
            raise CompileError(
                f"index {least if least < 0 else most} is outside dimension {dim} of {buffer.name}, "
                f"whose shape is {buffer.extents}",
                statement.span,
                f"Keep it in range(0, {size}), or allocate a larger {buffer.scope} buffer.",
            )


def _check_races(body: Body, steps: set[Var], sources: dict[Var | Buffer, set[Var]]) -> None:
    """`steps` has the loop's variables that no enclosing condition tells apart; `sources`, what depends on which."""

    def depends(*expressions: Expr) -> set[Var]:
        names: list[Var | Buffer] = [var for expression in expressions for var in expression.vars]
        names += (load.buffer for load in walk.loads(expressions))
        return set().union(*(sources.get(name, ()) for name in names))

    for statement in body:
        varying = depends(*walk.expressions(statement))
        is_fresh = isinstance(statement, ir.Atomic | ir.Extern)
        sources.update((var, set(steps) if is_fresh else varying) for var in walk.bound(statement))
        if isinstance(statement, ir.Store) and statement.buffer.scope == "local":
            sources[statement.buffer] = sources.get(statement.buffer, set()) | steps
        elif isinstance(statement, ir.Store) and (ignored := steps - depends(*statement.indices)):
            updates = ir.Load(statement.buffer, statement.indices) in walk.loads([statement.value])
            if updates or ignored & statement.value.vars:
                name = min(var.name for var in ignored)
                raise CompileError(
                    f"all the values of {name} in T.Parallel write the same element of {statement.buffer.name} at once",
                    statement.span,
                    f"Use T.reduce_sum or T.atomic_add, or loop over {name} with T.serial.",
                )
        for inner in walk.bodies(statement):
            _check_races(inner, steps - varying, sources)
        if walk.contains([statement], ir.Jump):
            return
