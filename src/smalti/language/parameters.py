"""The types of a kernel's parameters, and the sizes that are bound when it is called."""

from __future__ import annotations

import functools
import re
from typing import Any

from smalti import ir
from smalti.errors import Span
from smalti.ir.dtypes import INT32, INT64
from smalti.language import dtypes, memory, tracer
from smalti.language.memory import Shape
from smalti.language.scalars import Value
from smalti.language.tracer import fail

ptr = dtypes.dtype("handle")
SIZES: set[ir.Var] = set()
"""Every dynamic size, so that a program can tell them from its other variables."""


class _Subscriptable(type):
    def __getitem__(cls, key: Any) -> Any:
        several = isinstance(key, tuple) and (isinstance(key[0], tuple | list) or isinstance(key[-1], str))
        return cls(*key) if several else cls(key)


class Tensor(metaclass=_Subscriptable):
    """The type of a row-major tensor in global memory: `T.Tensor(shape, dtype)` or `T.Tensor[shape, dtype]`."""

    def __init__(self, shape: Shape, dtype: Any = "float32", *, strides: Shape | None = None, scope: str = "") -> None:
        self.shape, self.dtype, self.strides = shape, dtypes.dtype(dtype), strides
        self.span = tracer.here()

    def buffer(self, name: str) -> ir.Buffer:
        try:
            extents = memory.extents_of(self.shape)
            steps = memory.strides_of(self.strides, extents)
            return ir.Buffer(name, dtypes.element_type(self.dtype), extents, "global", self.span, steps)
        except tracer.CompileError as error:
            fail(error.problem, error.remedy, self.span)


class StridedTensor(Tensor):
    """The type of a tensor with the given strides, in elements."""

    def __init__(self, shape: Shape, strides: Shape, dtype: Any = "float32") -> None:
        super().__init__(shape, dtype, strides=strides)


class Ref:
    """Marks a macro's parameter that stands for the caller's variable or element, so that assigning it stores."""

    def __class_getitem__(cls, key: Any) -> type[Ref]:
        return cls


def split_names(names: str) -> list[str]:
    found = re.findall(r"[^\s,]+", names)
    if not found:
        fail("a size needs a name", 'Give one, as in "rows" or "rows, columns".')
    return found


@functools.cache
def _size(name: str, kind: ir.DType) -> ir.Var:
    var = ir.Var(name, kind, (0, min(kind.limits[1], 1 << 48)), is_index=True)
    SIZES.add(var)
    return var


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that each call takes from its tensors. Several names give a tuple; one name is one size."""
    kind = dtypes.element_type(dtype)
    if not kind.is_integer:
        fail(f"a size is an integer, not {kind}", 'Use "int32" or "int64".')
    with tracer.tracing(None):
        sizes = tuple(Value(_size(each, INT64 if kind.bits == 64 else INT32)) for each in split_names(name))
    return sizes if len(sizes) > 1 else sizes[0]


def make(name: str, annotation: Any, span: Span) -> ir.Buffer | ir.Var:
    """The parameter that an annotation describes."""
    if isinstance(annotation, Tensor):
        return annotation.buffer(name)
    if isinstance(annotation, str) or annotation in (int, float, bool):
        return ir.Var(name, dtypes.element_type(annotation))
    fail(
        f"the parameter {name} has no type",
        f"Write `{name}: T.Tensor(shape, dtype)` for a tensor, or `{name}: T.int32` for a number.",
        span,
    )
