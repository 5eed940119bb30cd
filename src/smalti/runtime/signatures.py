"""Checks a call that a framework is only tracing, and works out its results' shapes.

Numbers may be symbolic. Those are left for the launcher to compare when the call really runs, so tracing adds no
guards of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

from smalti.errors import ArgumentError
from smalti.runtime import dtypes, refusals
from smalti.runtime.formulas import OPERATORS, Source, evaluate, names_in, sources, stored_shape, stored_strides
from smalti.runtime.plan import SM_COUNT, Plan, TensorParameter
from smalti.runtime.refusals import COMPLAINTS, Problem
from smalti.runtime.views import Layout


def plainly_differ(left: Any, right: Any) -> bool:
    return isinstance(left, int) and isinstance(right, int) and left != right


class Binding:
    """The sizes of one call. `arguments` has a `Layout` or None for each tensor. A scalar that is unknown is None."""

    def __init__(self, plan: Plan, arguments: Sequence[Any], operators: Any = None, sm_count: int = 1) -> None:
        self._plan = plan
        self._operators = operators or OPERATORS
        self._tensors: list[tuple[TensorParameter, Layout]] = []
        self._values: dict[str, Any] = {size.name: 0 for size in plan.sizes} | {SM_COUNT: sm_count}
        for parameter, argument in zip(plan.given, arguments, strict=True):
            if not isinstance(parameter, TensorParameter):
                self._values[parameter.name] = argument
            elif self._is_present(parameter, argument):
                self._tensors.append((parameter, argument))
        present = [source for source in reversed(sources(plan)) if arguments[source.parameter] is not None]
        for source in sorted(present, key=lambda source: _is_trusted(source, arguments[source.parameter])):
            layout = arguments[source.parameter]
            seen = (layout.strides if source.is_stride else layout.shape)[source.axis]
            self._values[source.size] = (seen * source.scale - source.offset) // source.divisor

    def check(self, differ: Callable[[Any, Any], bool] = plainly_differ) -> None:
        for tensor, layout in self._tensors:
            if any(self._values[name] is None for name in _names(tensor)):
                continue
            shape, strides, _ = self.layout(tensor)
            if any(map(differ, shape, layout.shape)):
                raise refusals.wrong_shape(self._plan, tensor, shape, layout.shape)
            if any(isinstance(extent, int) and extent == 0 for extent in shape):
                continue
            if any(
                differ(extent, 1) and differ(*pair)
                for extent, *pair in zip(shape, strides, layout.strides, strict=True)
            ):
                raise refusals.wrong_strides(self._plan, tensor, strides, layout.strides)

    def layout(self, tensor: TensorParameter) -> Layout:
        for name in _names(tensor):
            if self._values[name] is None:
                message = f"sets the shape of {tensor.name!r}, so it must be a Python integer, not a traced one"
                raise ArgumentError(f"{refusals.label(self._plan, name)} {message}")
        shape, strides = (
            tuple(evaluate(formula, self._values, self._operators) for formula in formulas)
            for formulas in (stored_shape(tensor), stored_strides(tensor))
        )
        if tensor.origin != "given" and any(isinstance(extent, int) and extent < 0 for extent in shape):
            raise ArgumentError(f"{refusals.label(self._plan, tensor.name)} would have the shape {shape}")
        return Layout(shape, strides, tensor.dtype)

    def _is_present(self, tensor: TensorParameter, argument: Any) -> bool:
        if argument is None:
            if tensor.read or tensor.written:
                raise ArgumentError(f"{refusals.label(self._plan, tensor.name)} {COMPLAINTS[Problem.MISSING]}")
            return False
        if not isinstance(argument, Layout):
            raise refusals.not_a_tensor(refusals.label(self._plan, tensor.name), argument)
        if not dtypes.accepts(tensor.dtype, argument.dtype):
            raise refusals.wrong_dtype(self._plan, tensor, argument.dtype)
        if len(argument.shape) != len(tensor.shape):
            raise refusals.wrong_rank(self._plan, tensor, len(argument.shape))
        return True


def _is_trusted(source: Source, layout: Layout) -> bool:
    """A stride along which nothing steps can be anything, so it counts only if no other source does."""
    extents = [extent if isinstance(extent, int) else 2 for extent in layout.shape]
    return not source.is_stride or (extents[source.axis] > 1 and 0 not in extents)


def _names(tensor: TensorParameter) -> set[str]:
    return set().union(*map(names_in, (*tensor.shape, *(tensor.strides or ()))))
