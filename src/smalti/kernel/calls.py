"""Matching a call of a @jit function to its parameters, of which some are fixed at compile time."""

import difflib
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from smalti import forks
from smalti.errors import ArgumentError
from smalti.kernel.guards import Argument
from smalti.language import Tensor, eager
from smalti.runtime.constants import constant_of
from smalti.runtime.frameworks import layout_of
from smalti.runtime.plan import Plan
from smalti.runtime.signatures import Binding
from smalti.runtime.views import Layout, dense_strides

Pick: TypeAlias = slice | Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...]]


class Call(NamedTuple):
    """`constants` has the sizes that are given by keyword too. `is_symbolic` if torch.compile gave any of them."""

    constants: dict[str, Any]
    run_time: dict[str, Any]
    bound: inspect.BoundArguments
    is_symbolic: bool

    @property
    def has_stand_in(self) -> bool:
        return any(isinstance(self.bound.arguments[name], Tensor) for name in self.run_time)

    def check(self, plan: Plan) -> bool:
        """Raises if the call's tensors do not fit the plan. False if some are missing, so that there is no telling."""
        tensors = [given.name for given in plan.given if hasattr(given, "shape")]
        if not all(name in self.run_time for name in tensors):
            return False
        values = [self.run_time.get(given.name) for given in plan.given]
        arguments = [
            value if given.name in tensors or isinstance(value, int) else None
            for given, value in zip(plan.given, values, strict=True)
        ]
        Binding(plan, arguments).check(lambda left, right: bool(left != right))
        return True


class Parameters:
    def __init__(self, function: Callable[..., Any], signature: inspect.Signature, name: str) -> None:
        self._function, self._signature, self._name = function, signature, name

    @functools.cached_property
    def run_time(self) -> tuple[str, ...] | None:
        """None in the lazy style."""
        return eager.runtime_parameters(self._function)

    @property
    def run_time_places(self) -> frozenset[int | str]:
        """Their names, and the positions of those that have one."""
        names = self.run_time or ()
        return frozenset((*names, *(at for at, name in enumerate(self.positional()) if name in names)))

    def positional(self) -> list[str]:
        return [
            name
            for name, parameter in self._signature.parameters.items()
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]

    def picker(self, names: list[str], count: int) -> Pick:
        """What takes the arguments of these names out of a call with `count` positional ones."""
        positional = self.positional()[:count]
        if names == positional[: len(names)]:
            return slice(len(names))
        places = [
            (positional.index(name) if name in positional else None, name, self._signature.parameters[name].default)
            for name in names
        ]
        return lambda arguments, keywords: tuple(
            [keywords.get(name, default) if at is None else arguments[at] for at, name, default in places]
        )

    @forks.compiling()
    def bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any], partly: bool) -> Call:
        """Keywords that an eager function does not have are sizes."""
        parameters, run_time = self._signature.parameters, self.run_time or ()
        takes_any = self.run_time is None or any(
            parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()
        )
        sizes = {name: value for name, value in keywords.items() if not takes_any and name not in parameters}
        try:
            bound = self._signature.bind_partial(
                *arguments, **{name: value for name, value in keywords.items() if name not in sizes}
            )
        except TypeError as error:
            raise ArgumentError(f"{self._name}: {error}") from None
        for name in sizes:
            self._refuse_misspelling(name, parameters.keys() - bound.arguments.keys() - set(run_time))
        bound.apply_defaults()
        for name in parameters:
            if name not in bound.arguments and not (partly and name in run_time):
                raise ArgumentError(f"{self._name}: the argument {name!r} is missing")
        given = {name: value for name, value in bound.arguments.items() if name not in run_time} | sizes
        for name, value in given.items():
            if isinstance(value, np.ndarray):  # most likely, it was meant for the kernel
                message = f"{self._name}: {name!r} is fixed at compile time, so it must be hashable"
                raise ArgumentError(f"{message}. To build an array's values in, pass its .tolist()")
        constants = constant_of(given)
        bound.arguments.update({name: value for name, value in constants.items() if name not in sizes})
        seen = {name: self._layout(name, value) for name, value in bound.arguments.items() if name in run_time}
        return Call(constants, seen, bound, constants is not given)

    def _refuse_misspelling(self, keyword: str, omitted: set[str]) -> None:
        """It would pass for a size that nothing uses, and the parameter would silently keep its default."""
        if meant := difflib.get_close_matches(keyword, omitted, 1, 0.75):
            code = inspect.unwrap(self._function).__code__
            texts = (each for each in code.co_consts if isinstance(each, str))
            if keyword not in (*code.co_varnames, *code.co_cellvars, *re.findall(r"\w+", " ".join(texts))):
                raise ArgumentError(f"{self._name} has no parameter or size {keyword!r}. Did you mean {meant[0]!r}?")

    def _layout(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            shape, strides = (tuple(x) if isinstance(x, Sequence) else (x,) for x in (value.shape, value.strides or ()))
            if not all(isinstance(number, int) for number in (*shape, *strides)):
                raise ArgumentError(f"{self._name}: a T.Tensor that stands in for {name!r} must have plain sizes")
            return Layout(shape, strides or dense_strides(shape), str(value.dtype))
        try:
            return layout_of(value)
        except (BufferError, RuntimeError) as error:
            raise ArgumentError(f"{self._name}: {name!r} cannot be passed to a kernel: {error}") from error

    def arguments(self, call: Call) -> tuple[list[Argument | None], dict[str, Argument | None]]:
        """The call's positional and other arguments, as guards find them in any call. Those of run time are None."""
        arguments: list[Argument | None] = []
        keywords: dict[str, Argument | None] = {}
        for name, parameter in self._signature.parameters.items():
            value, position = call.constants.get(name), len(arguments)
            if parameter.kind == parameter.VAR_POSITIONAL:
                arguments += [Argument(item, at, f"*{at}", None) for at, item in enumerate(value or (), position)]
            elif parameter.kind == parameter.VAR_KEYWORD:
                keywords |= {key: Argument(item, -1, key, None) for key, item in (value or {}).items()}
            elif parameter.kind == parameter.KEYWORD_ONLY:
                keywords[name] = Argument(value, -1, name, parameter.default) if name in call.constants else None
            else:
                arguments.append(Argument(value, position, name, parameter.default) if name in call.constants else None)
        sizes = call.constants.keys() - self._signature.parameters
        return arguments, keywords | {name: Argument(call.constants[name], -1, name, None) for name in sizes}
