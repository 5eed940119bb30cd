"""Values that are fixed at compile time: a @jit function's plain arguments, and a handler's attributes."""

import dataclasses
import numbers
import operator
from collections.abc import Hashable
from typing import Any, cast

from smalti.runtime.frameworks import Route, kind_of_value

_PLAIN = frozenset((int, float, bool, str, type(None)))


def constant_of(value: Any) -> Any:
    """The value with its symbolic numbers made plain, which makes torch.compile specialise on them."""
    if type(value) in _PLAIN or (type(value) is tuple and _PLAIN.issuperset(map(type, value))):
        return value
    if isinstance(value, tuple | list):
        items = [constant_of(item) for item in value]
        return value if all(map(operator.is_, items, value)) else items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        entries = {key: constant_of(item) for key, item in value.items()}
        return value if all(map(operator.is_, entries.values(), value.values())) else entries
    kind = kind_of_value(value)
    return value.node.pytype(value) if kind.route == Route.NO_TENSOR and kind.diverts else value


def frozen(value: Any) -> Hashable:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0, at any depth. Raises TypeError if there is none."""
    if isinstance(value, list | tuple):
        return type(value), tuple(map(frozen, value))
    if isinstance(value, dict):
        return type(value), frozen(list(value.items()))
    if isinstance(value, set | frozenset):
        return type(value), frozenset(map(frozen, value))
    if isinstance(value, str):
        return str, str.__str__(value)
    if isinstance(value, numbers.Number) and not isinstance(value, numbers.Integral):
        return type(value), repr(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and type(value).__eq__ is not object.__eq__:
        return type(value), frozen([getattr(value, field.name) for field in dataclasses.fields(value)])
    key: Any = type(value), value
    hash(key)
    return cast(Hashable, key)
