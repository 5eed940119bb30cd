"""The other ways to call a process group's methods: with keywords, or with single tensors and no options object."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])
_OPTIONS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


def overloaded(kind: type, operands: str, fields: str = "", takes_lists: bool = True) -> Callable[[Method], Method]:
    """For a method that takes its operands and then options of this `kind`, as C++ passes them.

    `operands` has the keywords for each operand, like "tensors|tensor". `fields` are the parameters that can stand for
    the options. If the method `takes_lists`, it has a list where the short form has a single operand.
    """
    spellings, parameters = [each.split("|") for each in operands.split()], fields.split()

    def read(given: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any]:
        values, rest = list(given[: len(spellings)]), given[len(spellings) :]
        for names in spellings[len(values) :]:
            if not (name := next(filter(keywords.__contains__, names), None)):
                raise TypeError(f"the argument {names[0]!r} is missing")
            values.append(keywords.pop(name))
        if takes_lists and any(isinstance(value, Tensor) for value in values):
            values = [[value] for value in values]
        if set(keywords) == {"opts"} and not rest:
            return [*values, keywords["opts"]]
        if len(rest) == 1 and isinstance(rest[0], kind) and not keywords:
            return [*values, *rest]
        if len(rest) > len(parameters) or set(keywords) - set(parameters[len(rest) :]):
            raise TypeError(f"after its operands, this takes {kind.__name__} or else ({', '.join(parameters)})")
        options = kind()
        for name, value in [*zip(parameters, rest, strict=False), *keywords.items()]:
            if value is not None:
                setattr(options, _OPTIONS[name], value)
        return [*values, options]

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def dispatch(self: Any, *given: Any, **keywords: Any) -> Any:
            if given and type(given[-1]) is kind and not keywords:
                return method(self, *given)
            return method(self, *read(given, keywords))

        return cast(Method, dispatch)

    return decorate
