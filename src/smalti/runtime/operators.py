"""What the frameworks need of a kernel or a handler in order to treat it as one of their own operators."""

import abc
import copy
import functools
import hashlib
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, Self, TypeAlias, TypeVar

from smalti import forks
from smalti.errors import SmaltiError
from smalti.runtime.views import Layout

Backward: TypeAlias = Callable[[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]], Any]
"""backward(inputs, outputs, the outputs' gradients) gives a gradient or None for each input.

The outputs are the results, and then the arguments that are written. Among the inputs, those are None.
"""

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_serials = itertools.count()
_traceables: weakref.WeakValueDictionary[str, "Traceable"] = weakref.WeakValueDictionary()


class NoBackward(SmaltiError, RuntimeError):
    """A gradient was asked for through a kernel that has no backward."""

    def __str__(self) -> str:
        return f"{self.args[0]} needs a backward to pass a gradient on. Attach one with .with_backward(function)"


def dynamo_is_tracing() -> bool:
    """Dynamo traces the stand-in below instead. So asking imports nothing, and leaves no guard on `sys.modules`."""
    return False


vars(dynamo_is_tracing)["_torchdynamo_inline"] = lambda: True


def unseen_by_dynamo(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """After a graph break Dynamo would compile, frame by frame, all that the function calls."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **keywords)
        from smalti.runtime.frameworks.dynamo import between_graphs

        result: _Result = between_graphs(function, arguments, keywords)
        return result

    return call


class Traceable:
    """Something that can be called inside torch.compile, whose graph then names it by its token."""

    backward: Backward | None = None

    def __init__(self) -> None:
        self._token = f"smalti {next(_serials)}"
        _traceables[self._token] = self

    def with_backward(self, backward: Backward) -> Self:
        """A twin that PyTorch and JAX can differentiate. See `Backward` for the function's form."""
        if not callable(backward):
            raise TypeError(f"a backward must be a function of (inputs, outputs, gradients), not {backward!r:.60}")
        twin = copy.copy(self)
        twin.backward = backward
        return twin

    def forget_calls(self) -> None:
        """Drop the shortcuts by which a call reaches its kernel."""

    @staticmethod
    def all() -> list["Traceable"]:
        return list(_traceables.values())

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        Traceable.__init__(twin)
        return twin

    def __reduce__(self) -> str:
        """A decorated function is pickled by its name, as a plain one is."""
        if "__qualname__" not in vars(self):
            raise TypeError(f"{self!r} cannot be pickled. Keep its @jit function instead, or use smalti.save")
        return str(vars(self)["__qualname__"])

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @staticmethod
    def named(token: str) -> Any:
        return _traceables[token]


@dataclass(frozen=True, slots=True)
class Input:
    """`scalar` is the dtype of a number or "pointer", and None for a tensor."""

    name: str
    scalar: str | None = None
    written: bool = False


class Operator(Traceable, abc.ABC):
    name: str
    inputs: tuple[Input, ...]
    result_count: int

    @abc.abstractmethod
    def identity(self) -> str:
        """A text that is the same in every process for the same operator."""

    @abc.abstractmethod
    def infer(self, arguments: Sequence[Any], operators: Any = None) -> list[Layout]:
        """Check a traced call, in which each tensor is a `Layout`, and give the layouts of its results.

        `operators` replaces `formulas.OPERATORS` for a framework's symbolic integers.
        """

    @abc.abstractmethod
    def run(self, arguments: tuple[Any, ...]) -> Any:
        """Run on real tensors, from inside a framework's operator."""

    def gradients(self, inputs: Sequence[Any], outputs: Sequence[Any], gradients: Sequence[Any]) -> tuple[Any, ...]:
        if self.backward is None:
            raise NoBackward(self.name)
        found = self.backward(tuple(inputs), tuple(outputs), tuple(gradients))
        found = tuple(found) if isinstance(found, tuple | list) else (found,)
        if len(found) != len(self.inputs):
            names = ", ".join(given.name for given in self.inputs)
            raise SmaltiError(
                f"the backward of {self.name} gave {len(found)} gradients. Give one, or None, for each of: {names}"
            )
        return found


class Identified(Protocol):
    def identity(self) -> str: ...


_keys: dict[Identified, int] = {}
_operators: dict[int, Identified] = {}
_lock = forks.Lock()


def pin(operator: Identified) -> int:
    """The number by which compiled graphs refer to an operator. Since they may, it then lives as long as the process.

    It is a hash of the operator's identity, so the frameworks' persistent caches can hit. Twins count up from there.
    """
    with _lock:
        if operator not in _keys:
            first = int.from_bytes(hashlib.sha256(operator.identity().encode(errors="replace")).digest()[:7])
            _keys[operator] = key = next(key for key in itertools.count(first) if key not in _operators)
            _operators[key] = operator
        return _keys[operator]


def pinned(key: int) -> Any:
    if key not in _operators:
        raise SmaltiError("this computation calls a smalti kernel that was not traced in this process")
    return _operators[key]


def as_tuple(results: Any) -> tuple[Any, ...]:
    return () if results is None else results if isinstance(results, tuple) else (results,)


def as_returned(results: Sequence[Any]) -> Any:
    """No result is None, and one stands alone."""
    return tuple(results) if len(results) > 1 else results[0] if results else None
