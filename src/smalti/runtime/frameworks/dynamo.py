"""Calls inside torch.compile.

Dynamo puts these functions in its graph without looking inside. The later stages run them on fake tensors, which
sends each kernel to its custom operator, and only that operator is left in the compiled code.
"""

import itertools
from typing import Any

import torch

from smalti.runtime.operators import Traceable

Call = tuple[tuple[Any, ...], dict[str, Any]]

_places = itertools.count()


@torch.compiler.allow_in_graph
def call_in_graph(token: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return Traceable.named(token)(*arguments, **keywords)


@torch.compiler.allow_in_graph
def _call_lazy_in_graph(token: str, choice: Call, call: Call) -> Any:
    return Traceable.named(token)(*choice[0], **choice[1])(*call[0], **call[1])


class KernelInGraph:
    """What a lazy @jit function returns while Dynamo traces: a kernel that is not chosen yet."""

    def __init__(self, token: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._token = token
        self._choice = arguments, keywords

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return _call_lazy_in_graph(self._token, self._choice, (arguments, keywords))


@torch.compiler.assume_constant_result
def is_lazy(token: str) -> bool:
    return bool(Traceable.named(token).is_lazy)


@torch.compiler.assume_constant_result
def new_place() -> int:
    """A number for a handler's call site: each call that Dynamo traces gets its own."""
    return next(_places)


@torch.compiler.allow_in_graph
def call_at_place(token: str, place: int, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return Traceable.named(token).call_at(place, arguments, keywords)
