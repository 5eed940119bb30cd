"""Which indices count from the end: those that are written as negatives, such as `-1` and `-1 - i`.

`b * 128 - 1` is not, even in a grid of one block, where it is always -1. So the answer follows from the operations that
made a number, and not from its value. A run-time value carries it as a flag, and a Python int by its class.
"""

import numbers
import operator
from collections.abc import Callable
from typing import Any

_RULES: dict[str, Callable[[bool, bool], bool]] = {
    "add": lambda left, right: left and right,
    "sub": lambda left, right: left and not right,
    "mul": operator.ne,
    "floordiv": operator.ne,
}


def is_negative(number: Any) -> bool:
    """Whether it is written as a negative."""
    if isinstance(number, numbers.Integral):
        return not isinstance(number, Position) and int(number) < 0
    return bool(getattr(number, "is_negative", False))


def gives_negative(operation: str, left: Any, right: Any) -> bool:
    return operation in _RULES and _RULES[operation](is_negative(left), is_negative(right))


def _operators(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    def apply(left: Any, right: Any) -> Any:
        if not (isinstance(left, int) and isinstance(right, int)):
            return NotImplemented
        result = getattr(operator, name)(int(left), int(right))
        return result if gives_negative(name, left, right) else Position(result)

    return apply, lambda self, other: apply(other, self)


class Position(int):
    """An integer that counts from the start, whatever its sign."""

    __slots__ = ()

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __lshift__, __rlshift__ = _operators("lshift")
    __rshift__, __rrshift__ = _operators("rshift")


def summed(name: str, left: Any, right: Any) -> Any:
    """Python's `+`, `-`, `+=` or `-=` in a kernel, where `n - 2` is a position even if n is 1."""
    result = getattr(operator, name)(left, right)
    return Position(result) if type(result) is int and result <= 0 and not is_negative(left) else result
