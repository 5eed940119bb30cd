"""What rewritten code calls: the names of one running function, its branches and its conditions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from smalti import ir
from smalti.errors import CompileError, Span
from smalti.ir import values
from smalti.ir.dtypes import INT32
from smalti.language import buffers, loops, scalars, tracer
from smalti.language.branches import Branch, decide, lazy_select
from smalti.language.buffers import Tile, Variable
from smalti.language.scalars import Value
from smalti.language.tracer import Block, fail

_USE_A_VARIABLE = "Make it a variable before the block: `{} = T.alloc_var(dtype, init)`."


@dataclass(slots=True)
class _Binding:
    value: Any
    block: Block
    span: Span | None = None  # where it was assigned, if it ends with its block
    last_read: int = -1  # by the trace's clock


class Scope:
    """One call of a kernel function or a macro."""

    def __init__(self, references: frozenset[str] = frozenset()) -> None:
        self._trace = tracer.current()
        self._entry = self._trace.block
        self._references = references
        self._names: dict[str, _Binding] = {}

    # Names

    def enter(self, name: str, value: Any) -> Any:
        """Bind a parameter."""
        if name in self._references and isinstance(value, Value):
            element = buffers.element_of(value, f"the T.Ref parameter {name}")
            value = Variable(buffers.Slice(element.tile, tuple(map(Value, element.region().start)), element.extents))
        elif isinstance(value, Variable):
            value = value.origin.load()
        return self.assign(name, value)

    def declare(self, name: str, annotation: Any) -> Any:
        """`name: annotation` as a statement, which gives an eager-style parameter its type."""
        if self._trace.call is None or self._trace.macros:
            return self[name]
        return self.assign(name, self._trace.call.declare(name, annotation))

    def adopt(self, name: str, read: Callable[[], Any]) -> None:
        """Take over a nonlocal name."""
        self._names[name] = _Binding(read(), self._entry)

    def __getitem__(self, name: str) -> Any:
        return self._names[name].value

    def assign(self, name: str, value: Any) -> Any:
        self[name] = value
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        old, block = self._names.get(name), self._trace.block
        if isinstance(value, loops.Step):
            value = value.named(name)
        elif isinstance(value, loops.Steps):
            value = tuple(step.named(name) for step in value)
        elif old and isinstance(old.value, Variable) and old.block.is_open and _is_stored(value):
            old.value.origin.store(value)
            return
        else:
            value = _named(value, name)
            if old and _is_same(old.value, value) and (old.block.is_open or not old.span):
                old.value = value
                return
            if old and not (isinstance(old.value, Tile) and scalars.is_number(value)):  # that only reuses the name
                self._check_carried(name, old)
        if block.kind == "kernel" and block.parent and not isinstance(value, Value):
            block = block.parent
        # A name's first meaning holds everywhere, unless it is a run-time value; a second holds only on its path.
        is_local = isinstance(value, Value) or (old and (old.span or old.block is not block))
        self._names[name] = _Binding(value, block, tracer.here() if is_local else None)

    def _check_carried(self, name: str, old: _Binding) -> None:
        """A loop is traced once, so its next step would not see this assignment."""
        for block in self._trace.block.outward():
            if block is old.block or not old.block.is_open:
                return
            if block.kind in ("loop", "parallel") and old.last_read >= block.opened:
                fail(
                    f"the run-time loop at {block.span} reads `{name}` and assigns it, but a plain name cannot carry "
                    "a value from one step to the next",
                    _USE_A_VARIABLE.format(name) + " Or use a new name here.",
                )

    def read(self, name: str, value: Any) -> Any:
        binding = self._names.get(name)
        if binding is not None and binding.value is value:
            if binding.span and not binding.block.is_open and not isinstance(value, Variable):
                what = {"branch": "branch", "kernel": "kernel"}.get(binding.block.kind, "loop")
                fail(
                    f"`{name}` was assigned at {binding.span}, inside a run-time {what} that has ended",
                    _USE_A_VARIABLE.format(name),
                )
            binding.last_read = self._trace.clock
        return value.origin.load() if isinstance(value, Variable) else value

    @staticmethod
    def holder(thing: Any) -> Any:
        """What `thing[key] = x` or `thing.name = x` assigns to."""
        return thing if isinstance(thing, Tile | buffers.Slice | Value) else _Holder(thing)

    # Control flow

    branch = Branch
    loop = staticmethod(loops.run)
    repeat = loops.WhileLoop

    @staticmethod
    def counter(function: Any) -> Any:
        return loops.serial if function is range else function

    def result(self, value: Any) -> Any:
        for block in self._trace.block.outward():
            if block is self._entry:
                break
            if block.kind != "kernel":
                fail(
                    "an early `return` cannot leave a run-time branch or loop",
                    "Put the rest under `else`, keep a result in T.alloc_var, or use T.thread_return().",
                )
        return value

    def check(self, test: Any, message: Callable[[], Any]) -> None:
        decided = decide(test)
        if decided is False and self._trace.block.depth > 1 and isinstance(test, Value):
            decided = ir.FALSE  # the branch that holds it may never be taken
        if decided is False:
            raise FailedAssertion(f"assertion failed: {message()}", tracer.here(), "Check the kernel's arguments.")
        if decided is not True:
            self._trace.emit(ir.Assert(decided, str(message())))

    # Conditions

    @staticmethod
    def both(left: Any, right: Callable[[], Any]) -> Any:
        if not isinstance(left, Value):
            return left and right()
        return lazy_select(left, lambda: _truth(right()), lambda: False)

    @staticmethod
    def either(left: Any, right: Callable[[], Any]) -> Any:
        if not isinstance(left, Value):
            return left or right()
        return lazy_select(left, lambda: True, lambda: _truth(right()))

    @staticmethod
    def negation(operand: Any) -> Any:
        return Value(values.negate(scalars.condition(operand))) if isinstance(operand, Value) else not operand

    choice = staticmethod(lazy_select)

    def chain(self, left: Any, name: str, later: Callable[[], Any], *rest: Any) -> Any:
        right = later()
        if name not in ("In", "NotIn"):
            holds = _COMPARISONS[name](left, right)
        else:
            holds = _contains(right, left) if name == "In" else self.negation(_contains(right, left))
        return self.both(holds, lambda: self.chain(right, *rest)) if rest else holds


class FailedAssertion(CompileError, AssertionError):
    """An `assert` in a kernel that is false at compile time."""


_COMPARISONS = {
    **{name: getattr(operator, name.lower()) for name in ("Eq", "Lt", "Gt")},
    "NotEq": operator.ne,
    "LtE": operator.le,
    "GtE": operator.ge,
    "Is": operator.is_,
    "IsNot": operator.is_not,
}


def _contains(choices: Any, item: Any) -> Any:
    if isinstance(item, Value):
        return Value(values.any_of([scalars.condition(item == choice) for choice in choices]))
    return item in choices


def _truth(thing: Any) -> Any:
    return Value(scalars.condition(thing)) if isinstance(thing, Value) else bool(thing)


def _is_stored(value: Any) -> bool:
    return scalars.is_number(value) and not (isinstance(value, Variable) and not value.is_claimed)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)


def _named(value: Any, name: str) -> Any:
    if isinstance(value, Tile):
        value.take_name(name)
    elif isinstance(value, Variable) and not value.is_claimed:
        value.is_claimed = True
        value.origin.tile.take_name(name)
    elif isinstance(value, Value):
        value = scalars.bind(value, name)
        if isinstance(value.expr, ir.Const) and value.type is INT32:
            return value.value
    return value


class _Holder:
    """A Python container as the target of an assignment: an item that is a variable is stored to, not replaced."""

    def __init__(self, thing: Any) -> None:
        object.__setattr__(self, "thing", thing)

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "thing"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        thing = object.__getattribute__(self, "thing")
        _replace(getattr(thing, name, None), value, name, lambda new: setattr(thing, name, new))

    def __getitem__(self, key: Any) -> Any:
        return object.__getattribute__(self, "thing")[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        thing = object.__getattribute__(self, "thing")
        old = thing.get(key) if isinstance(thing, dict) else thing[key] if isinstance(thing, list) else None
        _replace(old, value, "item", lambda new: thing.__setitem__(key, new))


def _replace(old: Any, new: Any, name: str, assign: Callable[[Any], None]) -> None:
    if isinstance(old, Variable) and _is_stored(new):
        old.origin.store(new)
    else:
        assign(_named(new, name))
