"""Values that are fixed at compile time: a @jit function's plain arguments, and a handler's attributes."""

import operator
from collections.abc import Hashable
from typing import Any, cast

from smalti.runtime.frameworks import Route, kind_of_value


def constant_of(value: Any) -> Any:
    """The value with its symbolic numbers made plain, which makes torch.compile specialise on them."""
    if isinstance(value, tuple | list):
        items = [constant_of(item) for item in value]
        return value if all(map(operator.is_, items, value)) else items if isinstance(value, list) else tuple(items)
    kind = kind_of_value(value)
    return value.node.pytype(value) if kind.route == Route.NO_TENSOR and kind.diverts else value


def frozen(value: Any) -> Hashable:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0. Raises TypeError if there is none."""
    if isinstance(value, list | tuple):
        return type(value), tuple(map(frozen, value))
    if isinstance(value, dict):
        return dict, frozen(list(value.items()))
    if isinstance(value, set | frozenset):
        return set, frozenset(map(frozen, value))
    if isinstance(value, float | str):
        return (float, repr(value)) if isinstance(value, float) else (str, str.__str__(value))
    key: Any = type(value), value
    hash(key)
    return cast(Hashable, key)
