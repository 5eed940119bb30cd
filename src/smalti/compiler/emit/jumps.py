"""`break` and `continue` as conditions, for a language that has neither."""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.ir import build, values, walk
from smalti.ir.dtypes import INT32, INT64

_STATES = {"run": 0, "continue": 1, "break": 2}


def without_jumps(body: ir.Body) -> ir.Body:
    """Only `return` is left."""
    return walk.transform(body, _rewrite)


def _kinds(body: ir.Body) -> set[str]:
    return {jump.kind for jump in walk.find(body, ir.Jump) if jump.kind != "return"}


def _rewrite(loop: ir.Statement) -> ir.Body | None:
    """Inner loops come first, so the jumps that are left are this loop's own."""
    if not isinstance(loop, ir.For | ir.While) or not (kinds := _kinds(loop.body)):
        return None
    state = build.allocate("state", INT32, (1,), "local")
    running, unbroken = values.equal(build.load(state, 0), 0), values.less(build.load(state, 0), _STATES["break"])

    def guarded(body: ir.Body) -> Iterator[ir.Statement]:
        for place, statement in enumerate(body):
            if not _kinds((statement,)):
                yield statement
            elif isinstance(statement, ir.Jump):
                yield from walk.located([build.store(state, (0,), _STATES[statement.kind])], statement.span)
                return
            else:
                yield walk.with_bodies(statement, guarded)
                yield from build.when(running, guarded(body[place + 1 :]))
                return

    reset = build.store(state, (0,), _STATES["run"])
    step = reset, *guarded(loop.body)
    if "break" not in kinds:
        return (replace(loop, body=step),)
    if isinstance(loop, ir.While):
        return reset, ir.While(values.all_of((unbroken, loop.condition)), step)
    if loop.kind in ("unrolled", "vector"):
        return reset, replace(loop, body=build.when(unbroken, step))
    counter = build.allocate(f"{loop.var.name}_next", INT64, (1,), "local")
    position = build.load(counter, 0)
    advance = build.store(counter, (0,), values.apply("add", (position, values.const(1, INT64)), INT64))
    step = ir.Let(loop.var, values.cast(position, loop.var.dtype)), advance, *step
    goes_on = values.all_of((unbroken, values.less(position, loop.stop)))
    return reset, build.store(counter, (0,), loop.start), ir.While(goes_on, step)
