"""Proofs that a float is never infinite, from the statements that made it.

They follow one row of the row vectors in a loop's step. After `old = peak; peak = max(peak, x)`, for instance,
`exp(old - peak)` is at most 1. A NaN counts as finite here: it spoils a sum in whatever order that is taken.
"""

import math

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.ir import Buffer, Expr, Statement, Var, build, walk

_EXPONENTIALS = ("exp", "exp2", "exp10")
_BOUNDED = ("sigmoid", "tanh", "sin", "cos", "erf")


class RowValues:
    """What each row vector holds, in terms of what the vectors held when the step began."""

    def __init__(self) -> None:
        self._held: dict[Buffer, Expr] = {}

    def of(self, value: Expr, row: Var) -> Expr:
        """An expression of a parallel loop over rows, with each vector's element replaced by what it holds."""
        own = (load for load in walk.loads([value]) if _is_row(load.buffer, load.indices, row))
        others = {load: Var("unknown", load.dtype) for load in walk.loads([value])}
        return walk.substitute(
            value, {row: Var("row", row.dtype), **others, **{each: self._read(each) for each in own}}
        )

    def run(self, step: Statement) -> None:
        loop = build.as_loop(step) if isinstance(step, ir.Copy) else step
        if not (isinstance(loop, ir.Parallel) and len(loop.vars) == 1):
            self._forget(step)
            return
        named: dict[Expr, Expr] = {}
        for inner in loop.body:
            if isinstance(inner, ir.Let):
                named[inner.var] = walk.substitute(self.of(inner.value, loop.vars[0]), named)
            elif isinstance(inner, ir.Store) and _is_row(inner.buffer, inner.indices, loop.vars[0]):
                self._held[inner.buffer] = walk.substitute(self.of(inner.value, loop.vars[0]), named)
            else:
                self._forget(inner)

    def _read(self, load: ir.Load) -> Expr:
        return self._held.setdefault(load.buffer, Var(load.buffer.name, load.dtype))

    def _forget(self, step: Statement) -> None:
        for buffer in effects.writes(step):
            self._held.pop(buffer, None)


def _is_row(buffer: Buffer, indices: tuple[Expr, ...], row: Var) -> bool:
    is_vector = buffer.scope == "fragment" and buffer.count == row.high + 1
    return is_vector and [at for at in indices if at.high] == [row]


def _parts(value: Expr) -> tuple[str, tuple[Expr, ...]]:
    return value.name if isinstance(value, ir.Op) else "", value.operands


def _is_positive(value: Expr) -> bool:
    return isinstance(value, ir.Const) and 0 < value.value < math.inf


def is_finite(value: Expr) -> bool:
    if isinstance(value, ir.Const) or not value.dtype.is_float:
        return not isinstance(value, ir.Const) or not math.isinf(value.value)
    name, operands = _parts(value)
    if name in _EXPONENTIALS:
        return _is_never_positive(operands[0])
    if name == "cast":
        return value.dtype.bits >= min(32, operands[0].dtype.bits) and is_finite(operands[0])
    return name in _BOUNDED or (name in ("select", "neg", "abs", "min", "max") and all(map(is_finite, operands)))


def _is_never_positive(value: Expr) -> bool:
    match _parts(value):
        case "sub", (small, large):
            return _is_at_most(small, large)
        case "mul" | "div", (scaled, factor) if _is_positive(factor):
            return _is_never_positive(scaled)
        case "mul", (factor, scaled) if _is_positive(factor):
            return _is_never_positive(scaled)
        case "min", operands:
            return any(map(_is_never_positive, operands))
        case "select", (_, chosen, otherwise):
            return _is_never_positive(chosen) and _is_never_positive(otherwise)
    return isinstance(value, ir.Const) and value.value <= 0


def _is_at_most(small: Expr, large: Expr) -> bool:
    match _parts(small), _parts(large):
        case _, ("max", operands):
            return small is large or any(_is_at_most(small, operand) for operand in operands)
        case ("mul", (left, factor)), ("mul", (right, other)) if factor is other and _is_positive(factor):
            return _is_at_most(left, right)
        case _, ("select", (condition, _, otherwise)):  # as in `0 if peak == -inf else peak`
            is_least = _parts(condition) == ("eq", (otherwise, ir.values.const(-math.inf, otherwise.dtype)))
            return small is large or (is_least and _is_at_most(small, otherwise))
    return small is large
