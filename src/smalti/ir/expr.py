"""Expression nodes, and the buffers that they read.

Nodes are immutable and interned: equal expressions are one object. There are two kinds of arithmetic.

- `Sum` and `Atom` are exact integers that never wrap. Their dtype is int32 if their interval fits, else int64.
  Python's operators on any integer node build these, through `index`.
- `Op` is arithmetic on data, in its dtype, with wraparound and in the order written. `values` builds these.

Call those two modules' functions rather than the classes here, so that every node is in normal form.
"""

from __future__ import annotations

import itertools
import math
import threading
import weakref
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

from smalti.errors import Span
from smalti.ir.dtypes import BOOL, INT32, INT64, UINT32, UINT64, DType

_serials = itertools.count()
_NO_VARS: frozenset[Var] = frozenset()


class Expr:
    """A value that each thread can compute without side effects."""

    __slots__ = ("__weakref__", "dtype", "high", "is_index", "loads", "low", "operands", "rank", "size", "vars")

    dtype: DType
    operands: tuple[Expr, ...]
    low: int  # `low` and `high` bound an integer or a boolean, inclusively
    high: int
    vars: frozenset[Var]
    loads: bool  # whether it reads a buffer, and so may change from one statement to the next
    is_index: bool  # whether it is made only of constants, sizes and loop, block and thread indices
    size: int  # the number of nodes when printed as a tree
    rank: tuple[int, int]  # orders the terms of a sum, the same way in every process

    def _describe(self, dtype: DType, operands: tuple[Expr, ...], tag: object) -> None:
        self.dtype, self.operands = dtype, operands
        self.low, self.high = dtype.limits
        used, loads, size, content = _NO_VARS, False, 1, [zlib.crc32(str(tag).encode())]
        for operand in operands:
            if not operand.vars <= used:
                used = used | operand.vars if used else operand.vars
            loads |= operand.loads
            size += operand.size
            content.append(operand.rank[0])
        self.vars, self.loads, self.size, self.is_index = used, loads, size, False
        self.rank = hash(tuple(content)), next(_serials)

    def _bound(self, low: int, high: int) -> None:
        """Make this an exact integer in the interval."""
        self.low, self.high = low, high
        self.dtype = INT32 if low >= -(1 << 31) and high < 1 << 31 else INT64
        self.is_index = all(operand.is_index for operand in self.operands)

    def __repr__(self) -> str:
        from smalti.ir.text import show

        return show(self)

    def __add__(self, other: Index) -> Expr:
        return index.add(self, other)

    def __sub__(self, other: Index) -> Expr:
        return index.add(self, other, -1)

    def __rsub__(self, other: int) -> Expr:
        return index.add(other, self, -1)

    def __neg__(self) -> Expr:
        return index.multiply(self, -1)

    def __mul__(self, other: Index) -> Expr:
        return index.multiply(self, other)

    def __floordiv__(self, other: Index) -> Expr:
        return index.floordiv(self, other)

    def __mod__(self, other: Index) -> Expr:
        return index.floormod(self, other)

    __radd__ = __add__
    __rmul__ = __mul__


Index: TypeAlias = Expr | int


class _Interned(type):
    """Makes a call of the class return the live node with the same arguments, if there is one."""

    _nodes: ClassVar[weakref.WeakValueDictionary[Hashable, Expr]] = weakref.WeakValueDictionary()
    _lock: ClassVar[threading.RLock] = threading.RLock()

    def __call__(cls, *arguments: Any) -> Any:
        # -0.0 equals 0.0 and NaN equals nothing, so floats are told apart by their text.
        key = (cls, repr(arguments[0]), arguments[1]) if type(arguments[0]) is float else (cls, *arguments)
        node = _Interned._nodes.get(key)
        if node is None:
            with _Interned._lock:
                node = _Interned._nodes.setdefault(key, super().__call__(*arguments))
        return node


class Const(Expr, metaclass=_Interned):
    """A number. A float is held as a double, and rounded to its dtype where it is used."""

    __slots__ = ("value",)

    def __init__(self, value: int | float, dtype: DType, /) -> None:
        self._describe(dtype, (), value)
        self.value = value
        if not dtype.is_float:
            self.low = self.high = int(value)
            self.is_index = dtype.kind == "int" and dtype.bits >= 32


class Var(Expr):
    """An immutable value with a name: a loop, block or thread index, a size, a scalar parameter or a `Let`.

    Whoever binds it promises that it lies in its interval, and within `limits` (inclusive) if it has them.
    """

    __slots__ = ("depth", "limits", "name")

    def __init__(
        self, name: str, dtype: DType, interval: tuple[int, int] | None = None, is_index: bool = False
    ) -> None:
        self._describe(dtype, (), name)
        self.name = name
        self.vars = frozenset((self,))
        self.low, self.high = interval or dtype.limits
        self.is_index = is_index
        self.limits: tuple[Expr, Expr] | None = None
        self.depth = 0  # greater than that of every variable in `limits`

    @staticmethod
    def ranging(name: str, stop: Index, start: Index = 0) -> Var:
        """An index that takes values in range(start, stop)."""
        first, last = index.lift(start), index.add(stop, -1)
        var = Var(name, INT32)
        var._bound(first.low, max(first.low, last.high))
        if last.high >= (1 << 31) - 1:  # a loop's counter must also hold `stop`
            var.dtype = INT64
        if outer := first.vars | last.vars:
            var.limits, var.depth = (first, last), 1 + max(other.depth for other in outer)
        return var

    @staticmethod
    def holding(name: str, value: Expr) -> Var:
        """A variable for `Let(var, value)`."""
        return Var(name, value.dtype, (value.low, value.high), value.is_index)


class Sum(Expr, metaclass=_Interned):
    """offset + the sum of weight * term, exactly. A term is any integer node but a constant or a sum."""

    __slots__ = ("offset", "terms")

    def __init__(self, terms: tuple[tuple[Expr, int], ...], offset: int, /) -> None:
        self._describe(INT64, tuple(term for term, _ in terms), ([weight for _, weight in terms], offset))
        self.terms, self.offset = terms, offset
        low = high = offset
        for term, weight in terms:
            low += weight * (term.low if weight > 0 else term.high)
            high += weight * (term.high if weight > 0 else term.low)
        self._bound(low, high)


AtomKind: TypeAlias = Literal["mul", "floordiv", "floormod", "min", "max", "xor"]


class Atom(Expr, metaclass=_Interned):
    """An exact integer function of two integers that is not linear."""

    __slots__ = ("kind",)

    def __init__(self, kind: AtomKind, left: Expr, right: Expr, /) -> None:
        self._describe(INT64, (left, right), kind)
        self.kind = kind
        self._bound(*_interval(kind, left, right))


def _interval(kind: AtomKind, left: Expr, right: Expr) -> tuple[int, int]:
    if kind in ("min", "max"):
        pick = min if kind == "min" else max
        return pick(left.low, right.low), pick(left.high, right.high)
    if kind == "xor":  # of two numbers that are never negative
        return 0, (1 << max(left.high, right.high).bit_length()) - 1
    if kind == "floormod":
        high = max(0, right.high - 1)
        return min(0, right.low + 1), min(high, left.high) if left.low >= 0 else high
    if kind == "mul":
        corners = [a * b for a in (left.low, left.high) for b in (right.low, right.high)]
    else:
        divisors = [b for b in (right.low, -1, 1, right.high) if b and right.low <= b <= right.high] or [1]
        corners = [a // b for a in (left.low, left.high) for b in divisors]
    return min(corners), max(corners)


class Op(Expr, metaclass=_Interned):
    """An operation on data. `values.OPERATIONS` lists the names and says what each means."""

    __slots__ = ("name",)

    def __init__(self, name: str, operands: tuple[Expr, ...], dtype: DType, /) -> None:
        self._describe(dtype, operands, (name, dtype))
        self.name = name
        if dtype.is_integer and name in ("cast", "select"):
            choices = operands[-2:]
            low, high = min(choice.low for choice in choices), max(choice.high for choice in choices)
            if not choices[0].dtype.is_float and self.low <= low and high <= self.high:
                self.low, self.high = low, high


class Load(Expr, metaclass=_Interned):
    """One element. In tile IR, one outside a global tensor is that tensor's safe value."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Buffer, indices: tuple[Expr, ...], /) -> None:
        self._describe(buffer.dtype, indices, buffer.name)
        self.buffer = buffer
        self.loads = True
        if buffer.address is not None:
            self.vars |= buffer.vars

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.operands


class Address(Expr, metaclass=_Interned):
    """Where an element lies, in bytes: a uint64 pointer, or with `window` a uint32 offset in shared memory."""

    __slots__ = ("buffer", "window")

    def __init__(self, buffer: Buffer, indices: tuple[Expr, ...], window: bool, /) -> None:
        self._describe(UINT32 if window else UINT64, indices, buffer.name)
        self.buffer, self.window = buffer, window
        if buffer.address is not None:
            self.vars |= buffer.vars

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.operands


Scope: TypeAlias = Literal["global", "shared", "fragment", "local", "barrier", "tmem"]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Buffer:
    """Mutable memory. On-chip buffers have static shapes, and exist, unwritten, from the start of their kernel.

    A "fragment" is a tile spread over the registers of a block; a "local" buffer belongs to each thread (a mutable
    scalar is one of shape ()); a "barrier" buffer is a row of mbarriers in shared memory; a "tmem"
    buffer is in Blackwell's tensor memory.
    """

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    scope: Scope
    span: Span | None = None
    strides: tuple[Expr, ...] | None = None  # of a global tensor that is not row-major, in elements
    base: Buffer | None = None  # a view reads the bytes of `base`, which is not a view, in row-major order
    address: Expr | None = None  # of a global tensor made from a pointer: a uint64 with no loads
    zeroed: bool = False  # whether a workspace holds zeros when a call starts
    arrivals: tuple[int, ...] = ()  # for each mbarrier, the arrivals that complete a phase
    # Of a tensor of bytes that encode a narrower type: that type's name, and the shape and strides that callers see.
    declared: tuple[str, tuple[Expr, ...], tuple[Expr, ...] | None] | None = None
    symmetric: bool = False  # other devices reach this tensor too
    block: int | None = None  # of a view of shared memory: the rank in the cluster of its owner
    serial: int = field(default_factory=lambda: next(_serials), init=False)

    def __repr__(self) -> str:
        return self.name

    @property
    def root(self) -> Buffer:
        """The buffer that owns the memory."""
        return self.base or self

    @property
    def vars(self) -> frozenset[Var]:
        """The variables that its shape, strides and address use."""
        parts = (*self.shape, *(self.strides or ()), *([self.address] if self.address else ()))
        return frozenset().union(*[part.vars for part in parts])

    @property
    def extents(self) -> tuple[int, ...]:
        """The static shape."""
        return tuple(map(index.static, self.shape))

    @property
    def count(self) -> int:
        return math.prod(self.extents)

    @property
    def steps(self) -> tuple[Expr, ...]:
        """The distance in elements between neighbours along each dimension."""
        return self.strides or index.row_major(self.shape)


TRUE, FALSE = Const(1, BOOL), Const(0, BOOL)

from smalti.ir import index  # noqa: E402  (it needs the classes above, and their operators need it)
