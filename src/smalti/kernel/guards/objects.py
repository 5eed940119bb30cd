"""Guards all that may be read from an object that has escaped: one that code uses in a way that is not followed.

A container is guarded with all its items. An instance, a class or a module is guarded in those attributes whose names
the user's code has anywhere. It is guarded whole if a library's code may look inside, or if anything is read by a
computed name.

An object of a foreign package, or of Python's, may lead to a whole application. What is reached only by looking
inside one, or through a foreign package's code, is *remote*, and only the nearest remote objects are guarded.
"""

import array
import collections
import contextvars
import ctypes
import enum
import functools
import gc
import inspect
import logging
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from smalti.kernel.guards import kinds
from smalti.kernel.guards.bytecode import formatted_attributes
from smalti.kernel.guards.settings import guard_default_dtype, probe_of
from smalti.kernel.guards.states import is_generator, state_reader
from smalti.kernel.guards.steps import Node, Steps
from smalti.language.buffers import NoNumber
from smalti.language.scalars import Value
from smalti.runtime.frameworks import is_torch

_REFLECTION = frozenset(
    (
        *("getattr", "hasattr", "vars", "dir", "getmembers", "eval", "exec"),
        *("asdict", "astuple", "attrgetter", "methodcaller", "dumps", "deepcopy"),
    )
)
_REFLECTIVE_ATTRIBUTES = ("__dict__", "__getattribute__", "__match_args__")
_MOST_REMOTE = 300
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque, MappingProxyType)
_TRANSPARENT = (object, *_CONTAINERS, collections.OrderedDict, collections.defaultdict, SimpleNamespace)
_PARTS: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.singledispatchmethod: ("dispatcher",),
    collections.defaultdict: ("default_factory",),
    np.vectorize: ("pyfunc",),
    threading.Event: ("_flag",),
}
_DATA_METHODS = frozenset(("__eq__", "__len__", "__getitem__", "__iter__"))
_BYTES = (bytearray, memoryview, array.array, ctypes.Array, ctypes.Structure)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_GETTERS = (operator.attrgetter, operator.methodcaller)
_FUNCTION_MAKERS = (functools.partialmethod, functools.singledispatchmethod)
_TORCH_MEMBERS = ("_parameters", "_buffers", "_modules")
_TORCH_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MOCK_PARTS = ("_mock_return_value", "_mock_side_effect", "_mock_wraps")
_FOR_THREADS = frozenset(("concurrent", "asyncio", "multiprocessing", "queue", "_queue"))


class Escapes:
    """`run` is told of each function of the user's that escapes, and so may be called with anything."""

    def __init__(self, steps: Steps, run: Callable[[Node], None]) -> None:
        self._steps, self._run = steps, run
        self._seen: set[Node] = set()
        self._pending: collections.deque[Node] = collections.deque()
        self._remote: set[Node] = set()
        self.is_remote = False  # whether what escapes now is
        self._holders: dict[Node, set[str]] = {}  # with the attributes that are guarded so far
        self._states: dict[Node, object] = {}  # what each holder's attributes were last chosen by
        self._whole: set[Node] = set()
        self._is_reflective = False  # whether any attribute may be read by a computed name
        self._may_construct = False  # whether the class of any instance may be called
        self.may_probe = False  # whether any object may be asked for an attribute that it does not have
        self.names = {"forward", *_TORCH_HOOKS}  # which calling a torch.nn.Module reads
        self.generators: list[tuple[Node, Callable[[Any], object], object]] = []  # with a reader, and what it gave
        self.has_threads = False  # whether work may be handed to another thread

    def add(self, node: Node | None) -> None:
        if node is None or node in self._seen:
            return
        if kinds.is_atom(node.value):
            self.names.update(formatted_attributes(node.value))
            return
        if self.is_remote:
            if len(self._remote) >= _MOST_REMOTE:
                return
            self._remote.add(node)
        self._seen.add(node)
        self._pending.append(node)

    def settle(self) -> bool:
        """Guard what has escaped, or been named, since the last time. False if there was nothing."""
        self._is_reflective |= not self.names.isdisjoint(_REFLECTIVE_ATTRIBUTES)
        self._may_construct |= "__class__" in self.names
        self.may_probe |= self._is_reflective
        before = len(self.names), self._may_construct
        for node, done in list(self._holders.items()):
            flags = self._is_reflective, self._may_construct, self.may_probe
            state = len(self.names), flags, node in self._whole, node in self._seen
            if state == self._states.get(node):
                continue
            self._states[node] = state
            if self.may_probe:
                self._guard_additions(node)
            self._guard_patches(node)
            is_foreign = any(map(_is_outsider, type(node.value).__mro__))
            for name in sorted(self._readable(node) - done):
                done.add(name)
                self.is_remote = node in self._remote or (is_foreign and name not in self.names)
                self.add(self._attribute(node, name))
        found = bool(self._pending) or before != (len(self.names), self._may_construct)
        while self._pending:
            self.is_remote = self._pending[0] in self._remote
            self._guard(self._pending.popleft())
        self.is_remote = False
        return found

    def _attribute(self, node: Node, name: str) -> Node | None:
        """Some descriptors give a new function each time, so they are guarded as the class stores them."""
        if isinstance(node.value, type) and isinstance(vars(node.value).get(name), _FUNCTION_MAKERS):
            members = self._steps.attribute(node, "__dict__")
            return members and self._steps.call(operator.itemgetter(name), members)
        return self._steps.attribute(node, name)

    def _guard(self, node: Node) -> None:
        value, kind, steps = node.value, type(node.value), self._steps
        if issubclass(kind, NoNumber):  # a buffer belongs to the trace that made it
            return
        self.has_threads |= not self.is_remote and _hands_work_on(value)
        if kinds.is_definition(value) and str(getattr(value, "__module__", "")).partition(".")[0] == "torch":
            guard_default_dtype(steps)
        if kind is FunctionType and (not kinds.is_library(value) or kinds.is_foreign(value)):
            self._run(node)
            self._hold(node)
        elif kind is FunctionType or (kind is BuiltinFunctionType and kinds.is_definition(value)):
            self._guard_library_function(node)
        elif kind in (MethodType, BuiltinFunctionType, MethodWrapperType):
            self._guard_method(node)
        elif kinds.is_definition(value):
            self._guard_definition(node)
        elif issubclass(kind, Value):
            self.add(steps.call(_outer_expression, node))
        elif is_torch(value):
            from smalti.kernel.guards.tensors import metadata

            steps.call(metadata, node)
            self._hold(node)
        elif kinds.is_own(kind) and "__wrapped__" in _stored(value):
            for name in _stored(value):  # the user may have added some
                if name == "__wrapped__" or (not name.startswith("_") and kinds.is_plain(getattr(value, name))):
                    self.add(steps.attribute(node, name))
        elif kinds.is_own(kind) and not kinds.module_of(kind).startswith("smalti.language"):
            steps.same(node)
        else:
            self._guard_contents(node)

    def _guard_definition(self, node: Node) -> None:
        """Calling a class may run the `__init__` of any of its bases."""
        self._may_construct |= node.value is type
        self._hold(node)
        for base in node.value.__mro__[1:] if isinstance(node.value, type) else ():
            if not kinds.is_library(base):
                self.add(self._steps.constant(base))

    def _guard_additions(self, node: Node) -> None:
        """A framework's tensor or module may be given more attributes. `_hold` sees to those of other objects."""
        value, steps = node.value, self._steps
        if not kinds.is_definition(value) and any(map(_is_frameworks, type(value).__mro__)):
            for name in ("__dict__", *(_TORCH_MEMBERS if _is_torch_module(value) else ())):
                if members := steps.attribute(node, name):
                    steps.length(members)

    def _guard_patches(self, node: Node) -> None:
        """The functions that are named in a library's module, or in a library's class, may be replaced."""
        value, steps = node.value, self._steps
        holders = (
            [value] if isinstance(value, ModuleType) else (value if isinstance(value, type) else type(value)).__mro__
        )
        for holder in holders:
            if kinds.is_library(holder) and not kinds.is_own(holder):
                for name in sorted(self.names.intersection(members := vars(holder))):
                    if isinstance(members[name], FunctionType) or (
                        holder is value and _is_native_function(members[name])
                    ):
                        found = steps.attribute(steps.constant(holder), name)
                        self.add(found if found and _is_patch(found.value) else None)

    def _guard_library_function(self, node: Node) -> None:
        """A decorator's wrapper is the library's, and what it wraps may be the user's."""
        function, steps = node.value, self._steps
        steps.same(node)
        self._is_reflective |= function.__name__ in _REFLECTION
        self._may_construct |= function.__name__ == "replace"
        if function is os.getenv or function is os.path.expandvars:
            self.add(steps.entry(steps.constant(vars(os)), "environ"))
        elif probe := probe_of(function):
            self.add(steps.call(probe, node))
        elif type(function) is FunctionType and not kinds.is_definition(function):
            inner = [*vars(function).values(), *map(_in_cell, function.__closure__ or ())]
            inner += vars(function).get("registry", {}).values()  # of functools.singledispatch
            for each in filter(callable, inner):
                self.add(steps.constant(each))

    def _guard_method(self, node: Node) -> None:
        steps = self._steps
        function = steps.attribute(node, "__func__" if type(node.value) is MethodType else "__name__")
        self.add(function)
        self.add(owner := steps.attribute(node, "__self__"))
        if owner and function and type(function.value) is FunctionType and _is_frameworks(function.value):
            self._whole.add(owner)
        elif owner and function and function.value in (logging.Logger.isEnabledFor, logging.Logger.getEffectiveLevel):
            steps.call(logging.Logger.getEffectiveLevel, owner)

    def _guard_contents(self, node: Node) -> None:
        value, kind, steps = node.value, type(node.value), self._steps
        if kinds.is_plain(value):
            return steps.contents(node)
        if kind in (list, tuple):
            steps.length(node)
            for index in range(len(value)):
                self.add(steps.item(node, index))
            return None
        parts = [name for base in kind.__mro__ for name in _PARTS.get(base, ())]
        for name in parts:
            self.add(steps.attribute(node, name))
        if _is_mock(value):
            self._guard_mock(node)
        elif _is_torch_module(value):
            hooks = vars(sys.modules["torch.nn.modules.module"])
            for name in _TORCH_HOOKS:
                self.add(steps.constant(hooks[f"_global{name}"]))
        if kind is collections.OrderedDict and not value:
            steps.length(node)
        elif issubclass(kind, _CONTAINERS):
            self.add(steps.call(_items, node))
        elif issubclass(kind, _BYTES):
            steps.call(bytes, node)
        elif issubclass(kind, _VIEWS):
            self.add(steps.call(list, node))
        elif kind in _GETTERS or (kind is np.ufunc and value.__name__.endswith("(vectorized)")):
            self._is_reflective |= kind in _GETTERS
            self.add(steps.call(_callables_in, steps.same(node)))
        elif hasattr(kind, "tobytes") and hasattr(kind, "strides"):  # NumPy's and CuPy's
            self.add(steps.call(_array_contents, node))
        elif hasattr(kind, "__array__") and kinds.is_foreign(kind):
            self.add(steps.call(np.asarray, node))
        elif issubclass(kind, weakref.ref):
            self.add(steps.call(_result, node))
        elif read := state_reader(value):
            if is_generator(value):
                self.generators.append((node, read, read(value)))
            else:
                steps.call(read, node)
        elif kind is contextvars.ContextVar:
            self.add(steps.call(kind.get, steps.same(node)))
        elif not parts and not _is_its_attributes(kind):
            steps.same(node)
        if any(map(_looks_inside, kind.__mro__[:-1])):
            self._whole.add(node)
        return self._hold(node)

    def _guard_mock(self, node: Node) -> None:
        """It keeps what it answers under other names, and the mocks that it has made among its children."""
        for name in _MOCK_PARTS:
            self.add(self._steps.attribute(node, name))
        self.add(self._steps.call(_named_children, node))

    def _hold(self, node: Node) -> None:
        """Its attributes are to be guarded, and those of its classes. One that is added later may hide another."""
        value = node.value
        if node in self._holders or (kinds.is_definition(value) and kinds.is_own(value)):
            return
        self._holders[node] = set()
        self._remote.update([node] if self.is_remote else [])
        has_dict = isinstance(value, type) or bool(type(value).__dictoffset__)
        if has_dict and not _is_librarys(value) and (own := self._steps.attribute(node, "__dict__")):
            self._steps.length(own)
        for base in (*type(value).__mro__, *(value.__mro__ if isinstance(value, type) else ())):
            if not kinds.is_library(base):
                self._hold(self._steps.constant(base))

    def _readable(self, node: Node) -> set[str]:
        value = node.value
        stored = _stored(value)
        if kinds.is_definition(value) and kinds.is_library(value):
            return {name for name in self.names.intersection(stored) if not callable(stored[name])}
        is_whole = node in self._whole or (self._is_reflective and not _is_librarys(value)) or self._is_walked(value)
        special = {name for name in stored if name.startswith("__") and name.endswith("__")}
        names = stored.keys() - special if is_whole else self.names.intersection(stored)
        if isinstance(value, type):  # Python calls special methods by itself
            called = stored.keys() if any(map(_calls_overrides, value.__mro__)) else special
            names |= {name for name in called if _is_method(stored[name])}
            has_class_method = any(isinstance(stored[name], classmethod) for name in names)
            self._may_construct |= has_class_method and node not in self._seen
            names -= set() if node in self._seen or self._may_construct else {"__init__"}
        elif is_torch(value) and "grad" in self.names and (value.is_leaf or value.retains_grad):
            names |= {"grad"}
        return names | (special & {"__wrapped__"})

    def _is_walked(self, value: object) -> bool:
        """Whether a method that a framework gave it is named, such as `parameters`. That may read any attribute."""
        classes = type(value).__mro__
        named = (
            next(base for base in classes if name in vars(base)) for name in self.names.intersection(dir(classes[0]))
        )
        return any(_is_frameworks(base) and base.__name__ != "Tensor" for base in named)


def _stored(value: Any) -> Mapping[str, Any]:
    """The attributes that an object holds itself."""
    kind = type(value)
    if issubclass(kind, type | ModuleType | threading.local):
        return dict(vars(value))
    own = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            own |= {name: None for name, slot in vars(base).items() if isinstance(slot, MemberDescriptorType)}
    for name in _TORCH_MEMBERS if _is_torch_module(value) else ():
        own |= own[name]
    return own


def _is_method(member: object) -> bool:
    """However it is decorated."""
    return hasattr(type(member), "__get__") and not inspect.isdatadescriptor(member)


def _calls_overrides(base: type) -> bool:
    """Whether it is one of Python's classes whose methods may call a subclass's, as those of a JSON encoder do."""
    is_pythons = kinds.is_standard(kinds.module_of(base)) and kinds.is_library(base)
    return is_pythons and any(type(member) is FunctionType and name[0] != "_" for name, member in vars(base).items())


def _is_torch_module(value: object) -> bool:
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].nn.Module)


def _is_mock(value: object) -> bool:
    return "unittest.mock" in sys.modules and issubclass(type(value), sys.modules["unittest.mock"].NonCallableMock)


def _named_children(mock: Any) -> list[object]:
    """A MagicMock makes a child for each special method that is looked at, so those have no end."""
    return [child for name, child in mock._mock_children.items() if not name.startswith("__")]


def _is_native_function(value: object) -> bool:
    return isinstance(value, BuiltinFunctionType | np.ufunc)


def _is_patch(value: object) -> bool:
    return isinstance(value, FunctionType) and not kinds.is_library(value)


def _hands_work_on(value: object) -> bool:
    """Whether it is a thread, a pool or a queue, or the class or function that makes one."""
    maker = value if isinstance(value, type | FunctionType) else type(value)
    bases = maker.__mro__ if isinstance(maker, type) else (maker,)
    return any(base is threading.Thread or kinds.module_of(base).partition(".")[0] in _FOR_THREADS for base in bases)


def _callables_in(native: object) -> list[object]:
    return list(filter(callable, gc.get_referents(native)))


def _is_librarys(value: object) -> bool:
    return kinds.is_library(value if isinstance(value, type | ModuleType | FunctionType) else type(value))


def _is_outsider(kind: type) -> bool:
    return kinds.is_foreign(kind) or (kinds.is_standard(kinds.module_of(kind)) and not kinds.is_native(kind))


def _is_frameworks(definition: object) -> bool:
    return kinds.is_library(definition) and not kinds.is_standard(kinds.module_of(definition))


def _is_its_attributes(kind: Any) -> bool:
    """Whether any object of this class with the same attributes will do. One that is compared by address will not."""
    is_visible = all(base in _TRANSPARENT or not _has_native_state(base) for base in kind.__mro__)
    return is_visible and (kind.__eq__ is not object.__eq__ or kinds.is_own(kind))


def _has_native_state(base: type) -> bool:
    is_made_natively = isinstance(vars(base).get("__new__"), BuiltinFunctionType)
    return kinds.is_native(base) or is_made_natively or (_is_frameworks(base) and not kinds.is_own(base))


def _looks_inside(base: type) -> bool:
    """Whether a class is a library's that stands for data, as a namespace does, and a logger or a lock does not."""
    return kinds.is_library(base) and (
        base is enum.Enum or kinds.is_own(base) or kinds.is_foreign(base) or not _DATA_METHODS.isdisjoint(vars(base))
    )


def _items(container: Any) -> list[object]:
    if isinstance(container, dict | MappingProxyType):
        return [*container, *container.values()]
    return list(container)


def _array_contents(values: Any) -> tuple[object, ...]:
    return values.dtype, values.shape, values.strides, values.tolist() if values.dtype.hasobject else values.tobytes()


def _outer_expression(value: Value) -> object:
    """A size from T.dynamic, say. Any other run-time value belongs to the trace that made it."""
    return value._expr if value._block is None else None


def _result(function: Callable[[], object]) -> object:
    return function()


def _in_cell(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
