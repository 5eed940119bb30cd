"""Layouts as users write them: functions from an element's indices to its place."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from smalti import ir
from smalti.language import scalars, tracer
from smalti.language.scalars import Number, Value
from smalti.language.tracer import fail


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


class Layout:
    """Where a buffer's elements are stored. smalti chooses that itself, so this never changes a result."""

    def __init__(self, shape: Sequence[Number], forward_fn: Callable[..., Any]) -> None:
        self.shape, self.forward_fn = tuple(shape), forward_fn

    def get_input_shape(self) -> list[Number]:
        return list(self.shape)

    def map_forward_index(self, indices: Sequence[Number]) -> list[Number]:
        return list(_as_tuple(self.forward_fn(*indices)))

    def __call__(self, *indices: Number) -> list[Number]:
        return self.map_forward_index(indices)


class Fragment:
    """Which thread holds each element of a fragment, or runs each step of a parallel loop, and in which register."""

    def __init__(
        self,
        shape: Sequence[Number],
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        self.shape = tuple(scalars.static(extent, "a layout's extent", least=1) for extent in _as_tuple(shape))
        indices = tuple(ir.Var.ranging("i", extent) for extent in self.shape)
        replica = ir.Var.ranging("replica", scalars.static(replicate, "replicate", least=1))

        def call(function: Callable[..., Any]) -> tuple[ir.Expr, ...]:
            point = [Value(var) for var in indices]
            required = [each for each in inspect.signature(function).parameters.values() if each.default is each.empty]
            if replicate > 1 or len(required) > len(point):
                point += [Value(replica)] if function is not forward_index_fn else []
            return tuple(map(scalars.as_index, _as_tuple(function(*point))))

        with tracer.tracing(None):
            if forward_fn is not None:
                places = call(forward_fn)
            elif forward_thread_fn is not None:
                places = call(forward_thread_fn) + (call(forward_index_fn) if forward_index_fn else ())
            else:
                fail("T.Fragment needs to know each element's thread", "Pass forward_fn or forward_thread_fn.")
        thread, *slots = places
        register = ir.index.flatten(slots, [slot.high + 1 for slot in slots]) if slots else None
        self.map = ir.ThreadMap(self.shape, indices, replica, thread, register)


def thread_map(layout: Any, shape: Sequence[ir.Index]) -> ir.ThreadMap | None:
    """The IR's form of a user's layout for a tile of this shape."""
    if not isinstance(layout, Fragment):
        return None
    if layout.shape != tuple(map(ir.index.constant, shape)):
        fail(f"the layout has shape {layout.shape}, and its tile {tuple(shape)}", "Give both the same shape.")
    threads = tracer.launch().thread.high + 1
    if layout.map.thread.low >= threads:
        fail(f"the layout uses threads that a block of {threads} does not have", "Launch more threads.")
    return layout.map
