"""Accesses of a parallel loop that are made apart from its steps, for a batch of a thread's steps at once.

Elements that are neighbours in memory need not belong to neighbouring steps: not in a transpose, nor where two steps
share a byte, or one step takes two elements. Such an access goes through registers of its own, in the order of memory,
and so moves as vectors. Loads from global memory also go first if the steps have branches or stores to it, past which
ptxas would not move them. Steps that hand a value on, as random numbers do, run one by one between such vectors.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.sites import carries_locals
from smalti.compiler.analysis.traffic import BATCH, VECTOR_BYTES
from smalti.compiler.layout import Digit, FragmentLayout, placed
from smalti.compiler.lowering.memory import Memory
from smalti.compiler.lowering.movable import Movable, movable_accesses
from smalti.ir import Buffer, Expr, Var, index, walk

_IN_FLIGHT = 128  # bytes that a thread loads for one batch, unless its vectors need more


class Factor(NamedTuple):
    """A prime factor of a register's number. One with no `dim` counts the members of a `Movable` instead."""

    place: int
    digit: Digit


@dataclass(frozen=True, slots=True)
class Gathered:
    access: Movable
    factors: tuple[Factor, ...]  # those that tell its element, in the order of memory
    width: int  # how many elements are neighbours
    is_shared: bool  # whether all batches have the same elements
    held: Buffer

    def position(self, step: Expr, member: int) -> Expr:
        """Where a step of the batch has an element in `held`."""
        places = placed(factor.digit for factor in self.factors)
        return index.weighted(
            ((member if digit.dim is None else step) // factor.place % digit.extent, place)
            for factor, (place, digit) in zip(self.factors, places, strict=True)
        )

    def at(self, corner: Sequence[Expr], position: Expr) -> tuple[tuple[Expr, ...], ir.Load]:
        """The opposite: the first step that has an element there, given the batch's first, and that element."""
        places = placed(factor.digit for factor in self.factors)
        return _moved(self.access, corner, ((digit, position // place % digit.extent) for place, digit in places))


class _Order(NamedTuple):
    access: Movable
    factors: list[Factor]
    chain: int  # how many of them make a vector
    is_shared: bool


def plan_batches(loop: ir.Parallel, thread: Expr, run: int, memory: Memory) -> tuple[int, list[Gathered]]:
    """The steps in a batch, and what is gathered for each. Without that, `run` steps at a time are vectorised."""
    layout = loop.layout
    assert isinstance(layout, FragmentLayout)
    if not any(buffer.scope in ("global", "shared") for buffer in effects.touches(loop)):
        return run, []
    factors, is_serial = _factors(layout), carries_locals(loop.body)
    length, run = run, 1 if is_serial else run
    goes_first = layout.register_count > run and _holds_loads_back(loop, layout)
    orders = []
    for access in movable_accesses(loop, memory):
        is_early = goes_first and access.is_load and access.element.buffer.scope == "global"
        if is_early or is_serial or access.members[1:] or not _is_in_order(access.element, loop, layout):
            order = _in_order_of_memory(access, factors, loop, thread, memory)
            is_wider = order.factors[: order.chain] != factors[: min(order.chain, run.bit_length() - 1)]
            if (is_wider or is_early) and (access.is_load or set(factors) <= set(order.factors)):
                orders.append(order)
    if not orders:
        return length, []
    vectors = (each for order in orders for each in order.factors[: order.chain] if each.digit.dim is not None)
    least = max((length, *(place * digit.extent for place, digit in vectors)))
    sizes = [size for place, digit in factors if (size := place * digit.extent) >= least] or [least]
    size = max((size for size in sizes if _loaded_bytes(orders, size) <= _IN_FLIGHT), default=sizes[0])
    return size, [_gathered(order, size, memory) for order in orders]


def _within(order: _Order, size: int) -> tuple[Factor, ...]:
    return tuple(factor for factor in order.factors if factor.digit.dim is None or factor.place < size)


def _count(factors: Iterable[Factor]) -> int:
    return math.prod(factor.digit.extent for factor in factors)


def _loaded_bytes(orders: list[_Order], size: int) -> int:
    loads = (order for order in orders if order.access.is_load)
    return sum(_count(_within(order, size)) * order.access.element.dtype.bytes for order in loads)


def _gathered(order: _Order, size: int, memory: Memory) -> Gathered:
    factors, element = _within(order, size), order.access.element
    held = memory.registers(f"{element.buffer.name}_batch", element.dtype, _count(factors))
    return Gathered(
        order.access, factors, 1 << order.chain, order.is_shared and len(factors) == len(order.factors), held
    )


def _factors(layout: FragmentLayout) -> list[Factor]:
    """Those of the low digits of a register's number."""
    digits: list[Digit] = []
    for extent, dim, weight in layout.registers:
        while extent > 1:
            prime = next(each for each in range(2, extent + 1) if extent % each == 0)
            digits.append(Digit(prime, dim, weight))
            extent, weight = extent // prime, weight * prime
    return [Factor(place, digit) for place, digit in placed(digits) if place * digit.extent <= BATCH]


def _moved(
    access: Movable, corner: Sequence[Expr], parts: Iterable[tuple[Digit, Expr]]
) -> tuple[tuple[Expr, ...], ir.Load]:
    point, (*outer, last) = list(map(index.lift, corner)), access.element.indices
    for digit, value in parts:
        if digit.dim is None:
            last += value * digit.weight
        else:
            point[digit.dim] += value * digit.weight
    return tuple(point), ir.Load(access.element.buffer, (*outer, last))


def _in_order_of_memory(
    access: Movable, factors: list[Factor], loop: ir.Parallel, thread: Expr, memory: Memory
) -> _Order:
    assert isinstance(loop.layout, FragmentLayout)
    members = [Factor(1 << bit, Digit(2, None, 1 << bit)) for bit in range(len(access.members).bit_length() - 1)]
    named = {Var.ranging("digit", factor.digit.extent): factor for factor in (*members, *factors)}
    batch = Var.ranging("batch", loop.layout.register_count // _count(factors))
    corner = loop.layout.coordinates(thread, batch * _count(factors))
    point, element = _moved(access, corner, ((factor.digit, var) for var, factor in named.items()))
    indices, condition = walk.substitute((element.indices, access.condition), dict(zip(loop.vars, point, strict=True)))
    chain = _neighbours(memory.offset(element.buffer, indices), list(named), element.dtype)
    used = {var for each in (*indices, condition) for var in each.vars}
    order = [*chain, *(var for var in named if var in used and var not in chain)]
    return _Order(access, [named[var] for var in order], len(chain), access.is_load and batch not in used)


def _holds_loads_back(loop: ir.Parallel, layout: FragmentLayout) -> bool:
    is_stored = any(buffer.scope == "global" for buffer in effects.writes(loop))
    return is_stored or layout.is_padded or walk.contains(loop.body, ir.If)


def _is_in_order(element: ir.Load, loop: ir.Parallel, layout: FragmentLayout) -> bool:
    """A quick way to tell that gathering would make no wider vectors."""
    terms = index.linear(element.indices[-1])[0]
    varying = [term for term in terms if not term.vars.isdisjoint(loop.vars)]
    if len(varying) != 1 or varying[0] not in loop.vars or terms[varying[0]] != 1:
        return not varying
    dim = loop.vars.index(varying[0])
    return not any(digit.dim == dim and digit.weight == 1 for digit in layout.registers[1:])


def _neighbours(offset: Expr, digits: list[Var], dtype: ir.DType) -> list[Var]:
    """The binary digits that add 1, 2, 4, ... to an aligned offset."""
    terms, chain = index.linear(offset)[0], list[Var]()
    inner = {var for term in terms if not isinstance(term, Var) for var in term.vars}
    plain = {terms[var]: var for var in digits if var.high == 1 and var in terms and var not in inner}
    while (width := 1 << len(chain)) in plain and 2 * width * dtype.bytes <= VECTOR_BYTES:
        offset -= plain[width] * width
        if not index.is_multiple(offset, 2 * width):
            break
        chain.append(plain[width])
    return chain
