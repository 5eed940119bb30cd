"""What rewritten code calls: the names of one running function, its branches and its conditions."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from smalti import ir
from smalti.errors import CompileError, Span
from smalti.ir import values
from smalti.ir.dtypes import INT32
from smalti.language import buffers, carried, loops, scalars, signs, state, tracer
from smalti.language.branches import Branch, decide, lazy_select
from smalti.language.buffers import Tile, Variable
from smalti.language.scalars import Value
from smalti.language.tracer import Block, fail
from smalti.language.vectors import Vector, VectorVariable

_USE_A_VARIABLE = "Make it a variable before the block: `{} = T.alloc_var(dtype, init)`."


@dataclass(slots=True)
class _Binding:
    value: Any
    block: Block
    span: Span | None = None  # where it was assigned, if it ends with its block
    readers: set[Block] = field(default_factory=set)  # the other blocks that read it
    writers: set[Block] = field(default_factory=set)  # those that gave the name another value


class Scope:
    """One call of a kernel function or a macro."""

    def __init__(self, references: frozenset[str] = frozenset()) -> None:
        self._trace = tracer.current()
        self._entry = self._trace.block
        self._references = references
        self._names: dict[str, _Binding] = {}
        self._adopted: set[str] = set()
        self._looped: dict[str, Variable] = {}  # the variable that a `for` has last given each name

    # Names

    def enter(self, name: str, value: Any) -> Any:
        """Bind a parameter."""
        if name in self._references and isinstance(value, Value):
            element = buffers.element_of(value, f"the T.Ref parameter {name}")
            value = Variable(buffers.Slice(element.tile, tuple(map(Value, element.box().start)), element.extents))
        elif isinstance(value, Variable):
            value = value.origin.load()
        return self.assign(name, value)

    def begin(self, reach: Any) -> None:
        """`reach` mentions every name of the function."""
        self._trace.reaches[reach.__code__] = reach
        for name, cell in zip(reach.__code__.co_freevars, reach.__closure__ or (), strict=True):
            self._trace.own_names.setdefault(id(cell), functools.partial(self._has_assigned, cell, name))

    def _has_assigned(self, cell: object, name: str, value: Any) -> bool:
        """The cell is passed along so that its id stays taken."""
        return name in self._names and name not in self._adopted and self._names[name].value is value

    def declare(self, name: str, annotation: Any) -> Any:
        """`name: annotation` as a statement, which gives an eager-style parameter its type."""
        if self._trace.call is None or self._trace.macros:
            return self[name]
        return self.assign(name, self._trace.call.declare(name, annotation))

    def adopt(self, name: str, read: Callable[[], Any]) -> None:
        """Take over a nonlocal name."""
        self._names[name] = _Binding(read(), self._entry)
        self._adopted.add(name)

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
        elif old and isinstance(old.value, Variable) and old.block.is_open and _fits(value, old.value):
            old.value.origin.store(value)
            return
        else:
            value = _named(value, name)
            if old and state.is_same(old.value, value) and (old.block.is_open or not old.span):
                old.value = value
                return
            if old and not (isinstance(old.value, Tile) and scalars.is_number(value)):  # that only reuses the name
                old.writers.add(block)
                self._check_carried(name, old, [block], old.readers)
        if block.kind == "kernel" and block.parent and not isinstance(value, Value | Vector):
            block = block.parent
        # A name's first meaning holds everywhere, unless it is a run-time value; a second holds only on its path.
        is_local = isinstance(value, Value | Vector) or (old and (old.span or old.block is not block))
        self._names[name] = _Binding(value, block, tracer.here() if is_local else None)

    def loop_targets(self) -> _LoopTargets:
        return _LoopTargets(self)

    def bind_item(self, name: str, item: Any) -> None:
        """In a loop over variables the name stands for each in turn, so its next item is stored in none of them."""
        old = self._names.get(name)
        if old and (isinstance(item, Variable) or old.value is self._looped.get(name, old)):
            del self._names[name]
        if isinstance(item, Variable):
            self._looped[name], item.is_claimed = item, False
        self[name] = item

    @staticmethod
    def _check_carried(name: str, old: _Binding, writers: Iterable[Block], readers: Iterable[Block]) -> None:
        """A loop is traced once, so its next step would not see an assignment."""
        for writer, reader in itertools.product(writers, readers) if old.block.is_open else ():
            if loop := carried.carrying_loop(old.block, writer, reader):
                fail(
                    f"the run-time loop at {loop.span} reads `{name}` and assigns it, but a plain name cannot carry "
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
            if (block := self._trace.block) is not binding.block and block not in binding.readers:
                binding.readers.add(block)
                self._check_carried(name, binding, binding.writers, [block])
        return value.origin.load() if isinstance(value, Variable) else value

    @staticmethod
    def holder(thing: Any) -> Any:
        """What `thing[key] = x` or `thing.name = x` assigns to."""
        return thing if isinstance(thing, Tile | buffers.Slice | Value) else _Holder(thing)

    computed = staticmethod(signs.computed)
    negated = staticmethod(signs.negated)

    # Control flow

    loop = staticmethod(loops.run)
    repeat = loops.WhileLoop

    def branch(self, test: Any, reach: state.Reach) -> Branch:
        return _NamingBranch(test, reach, self)

    def steps(self, loop: loops.Running, reach: state.Reach) -> Iterator[Any]:
        return loop.steps(reach, self._keep_names)

    def _keep_names(self) -> Callable[[], None]:
        names = {name: dataclasses.replace(binding) for name, binding in self._names.items()}
        return functools.partial(setattr, self, "_names", names)

    def watch(self, reach: state.Reach) -> Callable[[], None]:
        """For the body of a `with`, which may be a run-time branch. Gives what to call at its end."""
        block = self._trace.block
        return state.Watch(reach).end if block.kind == "branch" and not block.is_watched else lambda: None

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
    def both(left: Any, right: Callable[[], Any], is_condition: bool = True) -> Any:
        if not isinstance(left, Value):
            return left and right()
        return lazy_select(left, lambda: _operand(right(), is_condition), lambda: False)

    @staticmethod
    def either(left: Any, right: Callable[[], Any], is_condition: bool = True) -> Any:
        if not isinstance(left, Value):
            return left or right()
        first = True if is_condition or left.type is ir.dtypes.BOOL else left
        return lazy_select(left, lambda: first, lambda: _operand(right(), is_condition))

    @staticmethod
    def negation(operand: Any) -> Any:
        return Value(values.negate(scalars.condition(operand))) if isinstance(operand, Value) else not operand

    choice = staticmethod(lazy_select)

    @staticmethod
    def mixed_choice(test: Any, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """`i if c else -1` is not a negative, even at a size that decides the run-time condition."""
        result = lazy_select(test, chosen, otherwise)
        return signs.Position(result) if isinstance(test, Value) and type(result) is int else result

    @staticmethod
    def looked_up(get: Callable[..., Any], *arguments: Any) -> Any:
        """A call of a method named `get`. A dictionary itself would never find a run-time number among its keys."""
        table = getattr(get, "__self__", None)
        if isinstance(table, Mapping) and arguments and isinstance(key := arguments[0], Value) and key not in table:
            if any(isinstance(each, int | float) for each in table):
                fail(f"`{key}` is a run-time number, so Python cannot look it up", "Use `a if key == 1 else b`.")
        return get(*arguments)

    def chain(self, left: Any, name: str, later: Callable[[], Any], *rest: Any) -> Any:
        right = later()
        if name not in ("In", "NotIn"):
            holds = _COMPARISONS[name](left, right)
        else:
            holds = _contains(right, left) if name == "In" else self.negation(_contains(right, left))
        return self.both(holds, lambda: self.chain(right, *rest)) if rest else holds


class _LoopTargets:
    """What `for name in items` assigns to."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __setitem__(self, name: str, item: Any) -> None:
        self._scope.bind_item(name, item)


class _NamingBranch(Branch):
    """In `else`, names have the values that they had before the `if`."""

    def __init__(self, test: Any, reach: state.Reach, scope: Scope) -> None:
        super().__init__(test, reach)
        self._scope = scope
        self._before = {} if isinstance(self._condition, bool) else dict(scope._names)
        self._moved: dict[str, _Binding] = {}

    def otherwise(self) -> bool:
        is_traced, names = super().otherwise(), self._scope._names
        for name, old in self._before.items():
            is_usable = old.block.is_open or not old.span
            if names[name].block is not old.block and is_usable and name not in self._scope._adopted:
                self._moved[name], names[name] = names[name], old
        return is_traced

    def end(self) -> None:
        super().end()
        names = self._scope._names
        self._moved = {name: new for name, new in self._moved.items() if names[name].block is self._before[name].block}
        names.update(self._moved)

    def has_moved(self, name: str) -> bool:
        return name in self._moved


class FailedAssertion(CompileError, AssertionError):
    """An `assert` in a kernel that is false at compile time."""


_COMPARISONS = {
    **{name: getattr(operator, name.lower()) for name in ("Eq", "Lt", "Gt")},
    "NotEq": operator.ne,
    "LtE": operator.le,
    "GtE": operator.ge,
    "Is": lambda left, right: state.known(left) is state.known(right),
    "IsNot": lambda left, right: state.known(left) is not state.known(right),
}


def _contains(choices: Any, item: Any) -> Any:
    if isinstance(item, Value):
        return Value(values.any_of([scalars.condition(item == choice) for choice in choices]))
    return item in choices


def _operand(thing: Any, is_condition: bool) -> Any:
    """What `and` or `or` gives for it: as in Python a number itself, unless only its truth matters."""
    if scalars.is_number(thing) and not is_condition:
        return thing
    return Value(scalars.condition(thing)) if isinstance(thing, Value) else bool(thing)


def _is_stored(value: Any) -> bool:
    is_number = scalars.is_number(value) or isinstance(value, Vector | state.Unknown)  # storing the last is an error
    return is_number and not (isinstance(value, Variable) and not value.is_claimed)


def _fits(value: Any, variable: Variable) -> bool:
    """Whether assigning it to the variable's name stores it."""
    return _is_stored(value) or (isinstance(variable, VectorVariable) and isinstance(value, buffers.Slice))


def _named(value: Any, name: str) -> Any:
    if isinstance(value, Tile):
        value.take_name(name)
    elif isinstance(value, Variable) and not value.is_claimed:
        value.is_claimed = True
        value.origin.tile.take_name(name)
    elif isinstance(value, Vector):
        return value.named(name)
    elif isinstance(value, Value):
        value = scalars.bind(value, name)
        if isinstance(value.expr, ir.Const) and value.type is INT32:
            return signs.signed(int(value.value), value.is_negative)
    return value


class _Holder:
    """A Python container as the target of an assignment: an item that is a variable is stored to, not replaced."""

    def __init__(self, thing: Any) -> None:
        object.__setattr__(self, "thing", thing)

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "thing"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        thing = object.__getattribute__(self, "thing")
        state.note_assignment(thing, name, value)
        _replace(getattr(thing, name, None), value, name, lambda new: setattr(thing, name, new))

    def __getitem__(self, key: Any) -> Any:
        return object.__getattribute__(self, "thing")[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        thing = object.__getattribute__(self, "thing")
        held = thing.held if isinstance(thing, state.Unknown) else thing
        old = held.get(key) if isinstance(held, dict) else thing[key] if isinstance(thing, list) else None
        if isinstance(held, dict) or (isinstance(held, list) and isinstance(key, int) and held):
            state.note_assignment(held, key if isinstance(held, dict) else key % len(held), value)
        _replace(old, value, "item", lambda new: thing.__setitem__(key, new))


def _replace(old: Any, new: Any, name: str, assign: Callable[[Any], None]) -> None:
    if isinstance(old, Variable) and _fits(new, old):
        old.origin.store(new)
    else:
        assign(_named(new, name))
