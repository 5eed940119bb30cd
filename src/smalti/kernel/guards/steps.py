"""Guards as steps for runtime/native/guards.c, which runs them at each call.

A step fetches an object and tests it. For `self.config.scale` they are: the first argument, of this type; its
attribute `config`, of that type; its attribute `scale`, equal to 2.0. They describe paths and keep no object on them
alive, so another object with the same contents passes too.
"""

import enum
import weakref
from array import array
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from smalti.kernel.guards import kinds
from smalti.runtime._native import guards_hold


class Guards(NamedTuple):
    """`expired` gets an item when an object dies whose address the steps have. `kept` owns the others."""

    steps: bytes
    expired: list[object]
    kept: list[object]

    def hold(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        return guards_hold(self, arguments, keywords)


class Argument(NamedTuple):
    """A compile-time argument, and where any call has it: at `position`, else under `name`, else it is `default`."""

    value: Any
    position: int
    name: str
    default: Any


class _Fetch(enum.IntEnum):  # as in guards.c
    CONSTANT = 0
    ARGUMENT = 1
    ENTRY = 2  # of a dict
    ITEM = 3  # of a list or a tuple
    ATTRIBUTE = 4
    CALL = 5  # of a function, on the source if there is one
    SOURCE = 6  # the object itself, for a second test


class _Test(enum.IntEnum):
    ANYTHING = 0
    ABSENT = 1  # the fetch finds nothing, or raises
    SAME = 2
    TYPE = 3
    VALUE = 4  # equal, and of the same types at every depth
    LENGTH = 5
    ALIAS = 6  # it is the object of an earlier step


@dataclass(slots=True)
class _Step:
    fetch: _Fetch
    source: int
    index: int
    key: Any
    test: _Test = _Test.ANYTHING
    number: int = 0
    expected: Any = None


@dataclass(eq=False, slots=True)
class Node:
    """An object that a trace can reach. A constant gets a step only when another step starts from it."""

    value: Any
    step: int | None = None
    depth: int = 0


class Steps:
    """Each method adds the guard that makes its answer hold. One that finds nothing gives None."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._fetched: dict[tuple[Node, _Fetch, int, Any], Node | None] = {}
        self.nodes: dict[int, Node] = {}  # by the id of the object

    def constant(self, value: Any) -> Node:
        node = self.nodes.get(id(value)) or self.nodes.setdefault(id(value), Node(value))
        return self.same(node)

    def argument(self, argument: Argument) -> Node:
        if kinds.is_literal(argument.value):  # the call's key has it
            return Node(argument.value)
        default = self._step_of(Node(argument.default))
        return self._found(_Step(_Fetch.ARGUMENT, default, argument.position, argument.name), argument.value, 0)

    def entry(self, node: Node, key: Hashable) -> Node | None:
        return self._fetch(node, _Fetch.ENTRY, 0, key, lambda: node.value[key])

    def item(self, node: Node, index: int) -> Node | None:
        base: Any = list if isinstance(node.value, list) else tuple
        return self._fetch(node, _Fetch.ITEM, index, None, lambda: base.__getitem__(node.value, index))

    def attribute(self, node: Node, name: str) -> Node | None:
        return self._fetch(node, _Fetch.ATTRIBUTE, 0, name, lambda: getattr(node.value, name))

    def call(self, function: Callable[[Any], Any], node: Node) -> Node | None:
        return self._fetch(node, _Fetch.CALL, 0, function, lambda: function(node.value))

    def require(self, condition: Callable[[], bool]) -> None:
        self._steps.append(_Step(_Fetch.CALL, -1, 0, condition, _Test.SAME, 0, True))

    def is_fixed(self, node: Node) -> bool:
        """Whether it can only be this very object."""
        step = None if node.step is None else self._steps[node.step]
        return step is None or step.fetch == _Fetch.CONSTANT or step.test == _Test.SAME

    def same(self, node: Node) -> Node:
        """It must be this very object."""
        if node.step is not None and (step := self._steps[node.step]).test == _Test.TYPE:
            step.test, step.expected = _Test.SAME, node.value
        return node

    def contents(self, node: Node) -> None:
        """Plain data must stay as it is."""
        self._again(node, _Test.VALUE, 0, kinds.copy_of_plain(node.value))

    def length(self, node: Node) -> None:
        self._again(node, _Test.LENGTH, len(node.value), None)

    def reads(self, holder: object, attribute: str | None) -> bool:
        """Whether a step depends on this attribute, or with none, on anything in the object."""
        holders = {id(holder), id(getattr(holder, "__dict__", holder))}
        return any(
            id(node.value) in holders or (isinstance(holder, type) and holder in type(node.value).__mro__)
            for node, fetch, _, key in self._fetched
            if attribute is None or key == attribute or (fetch, key) == (_Fetch.SOURCE, _Test.VALUE)
        )

    def changes(self) -> Iterator[tuple[str, bool]]:
        """The attributes and globals that had plain values and now have others, each with whether it is a global."""
        for (holder, fetch, _, name), node in self._fetched.items():
            is_global = fetch == _Fetch.ENTRY and "__name__" in holder.value
            if node and kinds.is_literal(node.value) and (is_global or fetch == _Fetch.ATTRIBUTE):
                try:
                    now = holder.value[name] if is_global else getattr(holder.value, name)
                except Exception:
                    continue
                if kinds.is_literal(now) and repr(now) != repr(node.value):
                    yield name, is_global

    def pack(self) -> Guards:
        table, guards = array("q"), Guards(b"", [], [])

        def address(value: object, is_weak: bool) -> int:
            is_weak = is_weak and bool(type(value).__weakrefoffset__)
            guards.kept.append(weakref.ref(value, guards.expired.append) if is_weak else value)
            return id(value)

        for step in self._steps:
            key = address(step.key, step.fetch == _Fetch.CONSTANT)
            expected = address(step.expected, step.test != _Test.VALUE)
            table.extend((step.fetch, step.source, step.index, key, step.test, step.number, expected))
        return guards._replace(steps=table.tobytes())

    def _step_of(self, node: Node) -> int:
        if node.step is None:
            node.step = len(self._steps)
            self._steps.append(_Step(_Fetch.CONSTANT, -1, 0, node.value))
        return node.step

    def _again(self, node: Node, test: _Test, number: int, expected: object) -> None:
        if (path := (node, _Fetch.SOURCE, 0, test)) not in self._fetched:
            self._fetched[path] = None
            self._steps.append(_Step(_Fetch.SOURCE, self._step_of(node), 0, None, test, number, expected))

    def _fetch(self, node: Node, fetch: _Fetch, index: int, key: Any, get: Callable[[], Any]) -> Node | None:
        path = node, fetch, index, key
        if path not in self._fetched:
            step = _Step(fetch, self._step_of(node), index, key)
            try:
                value = get()
            except Exception:
                step.test, self._fetched[path] = _Test.ABSENT, None
                self._steps.append(step)
            else:
                self._fetched[path] = self._found(step, value, node.depth + 1)
        return self._fetched[path]

    def _found(self, step: _Step, value: Any, depth: int) -> Node:
        node = Node(value, len(self._steps), depth)
        self._steps.append(step)
        if kinds.is_atom(value):
            step.test, step.expected = _Test.VALUE, value
        elif (known := self.nodes.setdefault(id(value), node)) is not node and known.step is not None:
            step.test, step.number = _Test.ALIAS, known.step
            return known
        elif known is not node or kinds.is_definition(value) or type(value) is CodeType:
            step.test, step.expected, known.step = _Test.SAME, value, node.step
            return known
        else:
            step.test, step.expected = _Test.TYPE, type(value)
        return node
