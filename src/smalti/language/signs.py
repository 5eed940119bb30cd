"""Which indices count from the end: those that are written as negatives, such as `-1` and `-1 - i`.

`b * 128 - 1` is not, even in a grid of one block, where it is always -1. So the answer follows from the operations that
made a number, and not from its value. A run-time value carries it as a flag, and a Python int by its class.
"""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

_RULES: dict[str, Callable[[bool, bool], bool]] = {
    "add": lambda left, right: left and right,
    "sub": lambda left, right: left and not right,
    "mul": operator.ne,
    "floordiv": operator.ne,
}


def is_negative(number: Any) -> bool:
    """Whether it is written as a negative."""
    if isinstance(number, numbers.Integral):
        return isinstance(number, _NegativeZero) or (not isinstance(number, Position) and int(number) < 0)
    return bool(getattr(number, "is_negative", False))


def gives_negative(operation: str, left: Any, right: Any) -> bool:
    return operation in _RULES and _RULES[operation](is_negative(left), is_negative(right))


def signed(number: int, negative: bool) -> int:
    """The number, as one that is written as a negative or one that is not."""
    if not negative:
        return Position(number)
    return int(number) or _NegativeZero()


def negated(number: Any) -> Any:
    """Python's unary `-` in a kernel, where `-k - 1` is a negative even if k is 0."""
    return signed(-int(number), not is_negative(number)) if isinstance(number, int) and not number else -number


def _operators(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    def apply(left: Any, right: Any) -> Any:
        if not (isinstance(left, int) and isinstance(right, int)):
            return NotImplemented
        return signed(getattr(operator, name)(int(left), int(right)), gives_negative(name, left, right))

    return apply, lambda self, other: apply(other, self)


class _Signed(int):
    """An integer whose arithmetic keeps track of how it is written."""

    __slots__ = ()

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __lshift__, __rlshift__ = _operators("lshift")
    __rshift__, __rrshift__ = _operators("rshift")
    __and__, __rand__ = _operators("and_")
    __or__, __ror__ = _operators("or_")
    __xor__, __rxor__ = _operators("xor")

    def __neg__(self) -> int:
        return signed(-int(self), not is_negative(self))

    def __abs__(self) -> int:
        return Position(abs(int(self)))


class Position(_Signed):
    """An integer that counts from the start, whatever its sign."""

    __slots__ = ()


class _NegativeZero(_Signed):
    """`-k` where k is 0."""

    __slots__ = ()


def computed(name: str, left: Any, right: Any) -> Any:
    """Python's `+`, `-` or `*` in a kernel, or its form in place, where `n - 2` is a position even if n is 1."""
    result = getattr(operator, name)(left, right)
    if (type(result) is int and result <= 0) or (isinstance(result, np.integer) and result < 0):
        return signed(int(result), gives_negative(name.removeprefix("i"), left, right))
    return result
