"""Run-time numbers: how Python's operators on them build expressions, and when they get a name."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

import ml_dtypes
import numpy as np

from smalti import ir
from smalti.errors import CompileError
from smalti.ir import index, values
from smalti.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, INT64, UINT64
from smalti.language import dtypes, signs, tracer
from smalti.language.tracer import fail

if TYPE_CHECKING:
    from smalti.language.buffers import Slice

Number: TypeAlias = Any
"""A `Value`, or a Python or NumPy number."""

_LARGEST_INLINE = 48  # in nodes: an index expression past this gets a name when it is assigned
_LARGEST = 400  # and any expression past this gets one at once
_BITWISE = ("and", "or", "xor", "shl", "shr")
_OF_INTEGERS = (*_BITWISE, "floordiv", "floormod", "truncdiv", "truncmod")
_TRANSPARENT = ("add", "sub", "mul", "neg", "cast", "lt", "le", "eq", "ne", "and", "or", "not", "pow")
_STAYS_NARROW = ("and", "or", "xor", "shr", "min", "max", "floordiv", "floormod")  # on 8 or 16 bits they need no more


class Several:
    """A vector or a slice, which has operators of its own."""

    __array_ufunc__ = None


def _operators(name: str) -> tuple[Callable[[Value, Number], Value], Callable[[Value, Number], Value]]:
    def forward(self: Value, other: Number) -> Any:
        return NotImplemented if isinstance(other, Several) else binary(name, self, other)

    return forward, lambda self, other: binary(name, other, self)


def _comparison(name: str) -> Callable[[Value, Number], Any]:
    return lambda self, other: compare(name, self, other) if is_number(other) else NotImplemented


class Value:
    """A number that is known only when the kernel runs.

    It means what its expression meant where it was made. If it reads memory and is used after a later write, it gets
    a name back at that place. `type` is its dtype to the user, and its expression may be wider: an index that has
    outgrown int32, or arithmetic on 8 or 16 bits, which is done in 32 as in C, and wraps when it is named or cast.
    `origin` is the element that it was read from, for the operations that take a place rather than a number.
    `is_negative` says that it is written as a negative, so that as an index it counts from the end.
    """

    __slots__ = ("_block", "_clock", "_expr", "_position", "is_negative", "origin", "type")
    __array_ufunc__ = None  # NumPy's scalars then leave the operation to this class

    def __init__(
        self, expr: ir.Expr, kind: ir.DType | None = None, origin: Slice | None = None, is_negative: bool = False
    ) -> None:
        self.type, self.origin, self.is_negative = kind or expr.dtype, origin, is_negative
        self._block = None
        if (trace := tracer.active()) is not None:
            if expr.size > _LARGEST and trace.launch and not trace.is_building:
                expr = trace.let("part", expr)
            self._block, self._clock, self._position = trace.block, trace.clock, len(trace.block.statements)
        self._expr = expr

    @property
    def expr(self) -> ir.Expr:
        expr, block = self._expr, self._block
        if block is None or block.kind == "function" or not (expr.vars or expr.loads):
            return expr
        if not block.is_open:
            fail(
                f"this uses a run-time value after the end of the block that made it, at {block.span}",
                "To carry a value out of a branch or a loop, keep it in a variable from T.alloc_var.",
            )
        if expr.loads and self._clock != tracer.current().clock:
            self._expr = ir.Var.holding("earlier", expr)
            block.late.setdefault(self._position, []).append(ir.Let(self._expr, expr, span=tracer.here()))
        return self._expr

    @property
    def names(self) -> frozenset[ir.Var]:
        """The variables that it uses."""
        return self._expr.vars

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self.type.name)

    @property
    def value(self) -> int | float:
        """The number itself, if it is a constant."""
        if not isinstance(self._expr, ir.Const):
            raise AttributeError(f"{self} is not a constant")
        return self._expr.value

    def astype(self, dtype: Any) -> Value:
        return cast(self, dtype)

    def __repr__(self) -> str:
        return ir.show(self._expr)

    def _known(self, use: str, remedy: str) -> int | float:
        if not isinstance(self._expr, ir.Const):
            fail(f"`{self}` is known only at run time, so Python cannot {use}", remedy)
        return self._expr.value

    def __bool__(self) -> bool:
        remedy = "Use T.min, T.max or T.if_then_else. A helper function that branches needs @T.macro."
        return bool(self._known("branch on it", remedy))

    def __index__(self) -> int:
        remedy = "Cast with T.int32. To index a Python list, loop over a tuple, as in `for i in tuple(range(n))`."
        return int(self._known("use it as an int", remedy))

    def __float__(self) -> float:
        return float(self._known("use it as a float", "Cast with T.float32, and use T's functions rather than math's."))

    def __hash__(self) -> int:
        return id(self)

    def __iter__(self) -> Any:
        fail("this is one run-time number, not a sequence", "Give it one name, or loop over T.serial(n).")

    def _variable(self, key: object) -> Slice:
        if self.origin is None or self.origin.tile.buffer.shape or key != 0:
            fail(f"`{self}` is a number, and takes no index", "Index the buffer once, as in A[i, j].")
        return self.origin

    def __getitem__(self, key: object) -> Value:
        return self._variable(key).load()

    def __setitem__(self, key: object, value: Number) -> None:
        self._variable(key).store(value)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("floormod")
    __and__, __rand__ = _operators("and")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("shl")
    __rshift__, __rrshift__ = _operators("shr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(name) for name in ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")

    def __neg__(self) -> Value:
        kind = INT32 if self.type is BOOL else self.type
        return Value(_computed("neg", [self.expr], kind), kind, is_negative=not self.is_negative)

    def __pos__(self) -> Value:
        return self

    def __invert__(self) -> Value:
        if self.type.is_float:
            fail(f"`~` takes an integer or a boolean, not {self.type}", "Get the bits with T.reinterpret.")
        return Value(_computed("not", [self.expr], self.type), self.type, is_negative=not self.is_negative)

    def __abs__(self) -> Value:
        if self.expr.dtype.kind in ("uint", "bool"):
            return self
        return Value(_computed("abs", [self.expr], self.type), self.type)

    def __round__(self, digits: int | None = None) -> Value:
        tracer.fail("Python's round cannot take a run-time value", "Use T.round.")

    def __pow__(self, other: Number) -> Value:
        return power(self, other)

    def __rpow__(self, other: Number) -> Value:
        return power(other, self)

    def __divmod__(self, other: Number) -> tuple[Value, Value]:
        return self // other, self % other


def is_number(thing: object) -> bool:
    return isinstance(thing, Value | int | float | np.number | np.bool_)


def is_int(thing: object) -> TypeGuard[int]:
    """Whether it is a Python integer."""
    return isinstance(thing, int) and not isinstance(thing, bool)


def lift(number: Number) -> Value:
    if isinstance(number, Value):
        return number
    if isinstance(number, bool | np.bool_):
        return Value(values.const(bool(number), BOOL))
    if isinstance(number, numbers.Integral):
        whole = int(number)
        if not INT64.limits[0] <= whole <= UINT64.limits[1]:
            fail(f"{whole} does not fit in 64 bits", "Write it as a float.")
        return Value(index.lift(whole) if whole <= INT64.limits[1] else values.const(whole, UINT64))
    if isinstance(number, numbers.Real):
        return Value(values.const(float(number), FLOAT32))
    remedy = getattr(number, "as_a_number", "Pass a Python number or a run-time value.")
    raise CompileError(f"a number is needed here, not {describe(number)}", tracer.here(), remedy)


def describe(thing: object) -> str:
    return "None" if thing is None else f"the run-time value `{thing}`" if isinstance(thing, Value) else repr(thing)


def convert(number: Number, kind: ir.DType) -> ir.Expr:
    """The number's expression in a dtype. A Python float keeps all its digits for float64."""
    if isinstance(number, float) and (kind.bits == 64 or not kind.is_float) and math.isfinite(number):
        return values.const(number, kind)
    expr = lift(number).expr
    if kind.is_float and isinstance(expr, ir.Op) and expr.name == "pow" and expr.operands[1].low < 0:  # as in 2 ** -n
        fraction = values.cast(values.apply("pow", expr.operands, kind if kind.bits == 64 else FLOAT32), kind)
        return values.select(values.less(expr.operands[1], 0), fraction, values.cast(expr, kind))
    return values.cast(expr, kind)


def cast(value: Number, dtype: Any) -> Value:
    """The value in another dtype. Floats truncate toward integers."""
    if isinstance(value, str):  # as in T.float32("-inf")
        value = float(value)
    if not isinstance(dtype, ir.DType) and dtypes.dtype(dtype) in dtypes.NARROW:
        from smalti.language.narrow import FORMATS

        return FORMATS[dtypes.dtype(dtype)].rounded(value)
    kind = dtypes.element_type(dtype)
    expr = value.expr if isinstance(value, Value) and value.type is kind is INT32 else convert(value, kind)
    return Value(expr, kind, is_negative=signs.is_negative(value))


def promote(left: ir.DType, right: ir.DType) -> ir.DType:
    if left is right:
        return left
    if left.is_float != right.is_float:
        return left if left.is_float else right
    if BOOL in (left, right):
        return right if left is BOOL else left
    if left.bits != right.bits:
        return left if left.bits > right.bits else right
    if left.is_float:
        return FLOAT16 if BFLOAT16 in (left, right) else FLOAT32
    return left if left.kind == "uint" else right


def common(operands: Sequence[Number]) -> tuple[list[ir.Expr], ir.DType]:
    """The operands in their promoted dtype. Those that are of that type already keep a wider expression."""
    lifted = [lift(operand) for operand in operands]
    kind = lifted[0].type
    for value in lifted[1:]:
        kind = promote(kind, value.type)
    if kind.is_float and any(is_int(each) and abs(each) > _largest(kind) for each in operands):
        kind = promote(kind, FLOAT32)
    pairs = zip(operands, lifted, strict=True)
    return [value.expr if value.type is kind else convert(given, kind) for given, value in pairs], kind


@functools.cache
def _largest(kind: ir.DType) -> float:
    return float(ml_dtypes.finfo(kind.name).max)  # type: ignore[no-untyped-call]


def _is_promoted(kind: ir.DType) -> bool:
    return kind.is_integer and kind.bits < INT32.bits


def _computed(name: str, operands: Sequence[ir.Expr], kind: ir.DType) -> ir.Expr:
    """An operation on values of one type. Integers of 8 and 16 bits are promoted to 32, where that may matter."""
    if _is_promoted(kind) and not (name in _STAYS_NARROW and all(operand.dtype is kind for operand in operands)):
        return values.apply(name, operands, INT32)
    return values.arithmetic(name, operands, kind)


def binary(name: str, left: Number, right: Number) -> Value:
    if name in _BITWISE:
        left, right = _as_bits(left, right), _as_bits(right, left)
    operands, kind = common((left, right))
    if name == "div" and not kind.is_float:
        fail("`/` is ambiguous on two integers", "Use `//`, or cast one side with T.float32.")
    if name == "truncmod" and kind.is_float:
        name = "fmod"
    if name in _OF_INTEGERS and kind.is_float:
        fail(f"this operation takes integers, not {kind}", "Cast to an integer type, or use T.floor or T.fmod.")
    if name.endswith(("div", "mod")) and not kind.is_float and index.constant(operands[1]) == 0:
        fail("this divides an integer by zero", "Check the divisor.")
    if kind is BOOL and name not in ("and", "or", "xor"):
        if name in ("min", "max"):
            name = "and" if name == "min" else "or"
        else:
            kind = INT32
    return Value(_computed(name, operands, kind), kind, is_negative=signs.gives_negative(name, left, right))


def _as_bits(number: Number, other: Number) -> Number:
    """In a bit operation, a literal takes the other side's type if it has room."""
    if is_int(number) and isinstance(other, Value) and not other.type.is_float:
        bits = other.type.bits
        if number in (0, 1) if other.type is BOOL else -(1 << bits - 1) <= number < 1 << bits:
            return Value(values.const(number, other.type))
    return number


def compare(name: str, left: Number, right: Number) -> Value:
    operands, kind = common((left, right))
    first, second = operands
    if isinstance(first, ir.Const) and isinstance(second, ir.Const) and not kind.is_float:
        return lift(getattr(operator, name)(first.value, second.value))
    if first.dtype is not second.dtype and _is_promoted(kind):
        first, second = (values.cast(side, INT32) for side in operands)
    return Value(values.compare(name, first, second))


def power(base: Number, exponent: Number) -> Value:
    """base ** exponent. Of integers it is exact, and wraps. A small whole exponent becomes products."""
    factor = lift(base)
    if is_int(exponent) and 0 <= exponent <= 8:
        product = math.prod([factor] * (exponent - 1), start=factor) if exponent else cast(1, factor.type)
        return cast(product, factor.type) if _is_promoted(factor.type) else product
    if is_int(exponent) and factor.type.is_float:  # which might not hold the exponent, or its parity
        work = promote(factor.type, FLOAT32)
        size = Value(values.apply("pow", [convert(base, work), convert(exponent, work)], work))
        is_exact = abs(exponent) <= 1 << 24
        return cast(size if is_exact or exponent % 2 == 0 else _with_sign(size, cast(base, work)), factor.type)
    operands, kind = common((base, exponent))
    if not kind.is_float and is_int(exponent) and exponent < 0:
        return power(cast(base, FLOAT32), exponent)
    if kind.is_float:
        return Value(values.apply("pow", operands, kind))
    result = INT32 if kind is BOOL else factor.type if is_int(exponent) and factor.type is not BOOL else kind
    whole = values.apply("pow", [factor.expr, lift(exponent).expr], promote(kind, INT32))
    return Value(values.cast(whole, result))


def _with_sign(size: Value, sign: Value) -> Value:
    return Value(values.apply("copysign", [size.expr, sign.expr], size.type))


def condition(number: Number) -> ir.Expr:
    value = lift(number)
    return value.expr if value.type is BOOL else compare("ne", value, cast(0, value.type)).expr


def select(test: Number, chosen: Number, otherwise: Number) -> Value:
    operands, kind = common((chosen, otherwise))
    sides = [values.cast(side, kind) for side in operands] if _is_promoted(kind) else operands
    return Value(
        values.select(condition(test), *sides), kind, is_negative=all(map(signs.is_negative, (chosen, otherwise)))
    )


def as_index(number: Number, what: str = "an index") -> ir.Expr:
    if is_int(number):
        return lift(number).expr if abs(number) >> 62 else index.lift(int(number))
    value = lift(number)
    if value.type.is_float:
        fail(f"{what} must be an integer, not {value.type}", "Use `//` rather than `/`, or cast with T.int32.")
    return values.as_index(values.cast(value.expr, INT32) if value.type is BOOL else value.expr)


def static(number: Number, what: str, least: int | None = None) -> int:
    """An integer that must be known at compile time."""
    known = index.constant(as_index(number, what))
    if known is None:
        fail(f"{what} must be known at compile time, and `{number}` is not", "Make it a compile-time argument.")
    if least is not None and known < least:
        fail(f"{what} must be at least {least}, not {known}", "Check the arithmetic that gives it.")
    return known


def from_index(expr: ir.Expr) -> Number:
    """An exact integer as the user sees it."""
    known = index.constant(expr)
    return Value(expr, INT32 if expr.is_index else expr.dtype) if known is None else known


def without_loads(expr: ir.Expr, name: str = "") -> ir.Expr:
    """The expression with each of its loads read now. The arithmetic around them stays in the simplifier's sight."""
    if not expr.loads:
        return expr
    trace = tracer.current()
    named: dict[ir.Expr, ir.Expr] = {}

    def visit(node: ir.Expr) -> None:
        if not node.loads or node in named:
            return
        if isinstance(node, ir.Sum | ir.Atom | ir.Address) or (_is_transparent(node) and node.dtype is not BOOL):
            for operand in node.operands:
                visit(operand)
            return
        if node not in trace.loaded or not trace.loaded[node][1].is_open:
            stem = f"{node.buffer.name}_value" if isinstance(node, ir.Load) else "value"
            trace.loaded[node] = trace.let(name if name and node is expr else stem, node), trace.block
        named[node] = trace.loaded[node][0]

    visit(expr)
    return ir.walk.substitute(expr, named)


def _is_transparent(node: ir.Expr) -> bool:
    return (
        isinstance(node, ir.Op)
        and node.name in _TRANSPARENT
        and all(part.dtype in (INT32, INT64, BOOL) for part in (node, *node.operands))
    )


def _stays_inline(expr: ir.Expr) -> bool:
    """Whether the simplifier can see through the expression, and it is cheap to repeat."""
    if not expr.operands:
        return not expr.loads
    transparent = isinstance(expr, ir.Sum | ir.Atom) or _is_transparent(expr)
    is_division = ir.walk.operation_of(expr) in ("floordiv", "floormod") and not isinstance(expr.operands[1], ir.Const)
    if is_division and not expr.is_index:
        return False
    return transparent and expr.size <= _LARGEST_INLINE and all(map(_stays_inline, expr.operands))


def bind(value: Value, name: str) -> Value:
    """The value as it is now, for `name = value`."""
    trace, expr = tracer.active(), convert(value, value.type) if _is_promoted(value.type) else value.expr
    if trace and trace.launch:
        if expr.dtype in (INT32, INT64) or isinstance(expr, ir.Address):
            expr = without_loads(expr, name)
        if not _stays_inline(expr) and not isinstance(expr, ir.Address):  # a name would hide what it points to
            expr = trace.let(name, expr)
    return Value(expr, value.type, value.origin, value.is_negative)
