"""Branches, at compile time or at run time."""

from collections.abc import Callable
from typing import Any

from smalti import ir
from smalti.ir import values
from smalti.ir.dtypes import BOOL
from smalti.language import buffers, scalars, state, tracer
from smalti.language.scalars import Number, Value
from smalti.language.tracer import fail


def decide(test: Any) -> ir.Expr | bool:
    """A condition: a bool if it is known at compile time."""
    if not isinstance(test, Value | buffers.NoNumber):
        return bool(test)
    condition = scalars.condition(test)
    return bool(condition.value) if isinstance(condition, ir.Const) else condition


class Branch:
    """One `if` statement. `then` and `otherwise` say whether to trace each side."""

    def __init__(self, test: Any, reach: state.Reach | None = None) -> None:
        self._condition, self._reach = decide(test), reach
        self._sides: list[ir.Body] = []
        self._changes: list[state.Change] = []

    def then(self) -> bool:
        if isinstance(self._condition, bool):
            return self._condition
        self._span = tracer.current().open_side(self._condition).span
        self._watch = state.Watch(self._reach) if self._reach else None
        return True

    def otherwise(self) -> bool:
        if isinstance(self._condition, bool):
            return not self._condition
        self._sides.append(tracer.current().close())
        tracer.current().open_side(values.negate(self._condition), self._span).is_watched = True
        if self._watch and self._reach:
            self._changes = self._watch.changes()
            self._watch.undo_assignments(self._changes)
            self._watch = state.Watch(self._reach)  # to which the first side's new places are old ones
        return True

    def end(self) -> None:
        if not isinstance(self._condition, bool):
            self._sides.append(tracer.current().close())
            if self._watch:
                self._watch.forget(self._changes + self._watch.changes())
            if any(self._sides):
                tracer.emit(ir.If(self._condition, *self._sides, span=self._span))


def lazy_select(test: Any, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`chosen() if test else otherwise()`. A side that makes statements, as a macro does, needs a real branch."""
    condition = decide(test)
    if isinstance(condition, bool):
        return chosen() if condition else otherwise()
    trace = tracer.active()
    if trace is None or trace.launch is None:
        return _select(condition, chosen(), otherwise())
    first, first_body = trace.collect(_settled(chosen), condition)
    second, second_body = trace.collect(_settled(otherwise), values.negate(condition))
    first, second = (Value(*side) if isinstance(side, tuple) else side for side in (first, second))
    if not first_body and not second_body:
        return _select(condition, first, second)
    kind = scalars.promote(scalars.lift(first).type, scalars.lift(second).type)
    result = buffers.temporary("chosen", kind)
    sides = (
        (*body, ir.Store(result.tile.buffer, (), scalars.convert(side, kind)))
        for body, side in ((first_body, first), (second_body, second))
    )
    trace.emit(ir.If(condition, *sides))
    return scalars.bind(Value(result.load().expr), "chosen")


def _settled(side: Callable[[], Any]) -> Callable[[], Any]:
    """Takes a side's expression while its block is still open."""

    def action() -> Any:
        watch = state.Watch(side)
        result = side()
        watch.end()
        if not scalars.is_number(result):
            fail(
                f"a run-time condition can only choose between numbers, not {scalars.describe(result)}",
                "Use an `if` statement, with the operation written in each branch.",
            )
        return (result.expr, result.type, None, result.is_negative) if isinstance(result, Value) else result

    return action


def _select(condition: ir.Expr, chosen: Number, otherwise: Number) -> Value:
    (first, second), kind = scalars.common((chosen, otherwise))
    if kind is BOOL and second is ir.FALSE:
        return Value(values.all_of((condition, first)))
    if kind is BOOL and first is ir.TRUE:
        return Value(values.any_of((condition, second)))
    return scalars.select(Value(condition), chosen, otherwise)


class If:
    """`with T.If(c):`, which holds `with T.Then():` and perhaps `with T.Else():`."""

    def __init__(self, condition: Number) -> None:
        self.condition = scalars.condition(condition)
        self.sides: dict[str, ir.Body] = {}

    def __enter__(self) -> None:
        tracer.current().open("branch").loop = self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            if tracer.current().close():
                fail("T.If holds a statement outside its sides", "Put it under `with T.Then():` or `with T.Else():`.")
            tracer.emit(*ir.build.when(self.condition, self.sides.get("Then", ()), self.sides.get("Else", ())))


class Then:
    def __enter__(self) -> None:
        self.owner = tracer.current().block.loop
        if not isinstance(self.owner, If):
            fail(f"T.{type(self).__name__} is outside T.If", "Put it directly under `with T.If(condition):`.")
        condition = values.negate(self.owner.condition) if isinstance(self, Else) else self.owner.condition
        tracer.current().open_side(condition, host=tracer.current().block.parent)

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.owner.sides[type(self).__name__] = tracer.current().close()


class Else(Then):
    pass
