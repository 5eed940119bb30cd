"""Expressions as functions of a group.

A function gives a value for each lane, or one for all. Integers of 32 and 64 bits may be Python ints or int64 arrays.
Poison does not travel with the value: a load or a variable that has any adds it to `ConvergentGroup.poison`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from smalti import ir
from smalti.errors import SmaltiError
from smalti.ir import numeric, walk
from smalti.ir.dtypes import BOOL, INT32, INT64
from smalti.ir.numeric import Value
from smalti.simulate.chips import WINDOW
from smalti.simulate.convergence import ConvergentGroup
from smalti.simulate.lanes import Array
from smalti.simulate.places import Global, Local, Place, Shared

if TYPE_CHECKING:
    from smalti.simulate.launch import Launch

Evaluator: TypeAlias = Callable[[ConvergentGroup], Value]
Tracked: TypeAlias = Callable[[ConvergentGroup], tuple[Value, Array | None]]

_SHARED_SPACE = 0x7F00 << 48  # where a generic pointer to shared memory points


@dataclass(frozen=True, slots=True)
class Known:
    """A value that is the same in every block and at every time: a number, or an array over the block's threads."""

    value: Value

    def __call__(self, group: ConvergentGroup) -> Value:
        value = self.value
        return value[group.lanes.select] if type(value) is np.ndarray else value


def normal(value: Value, dtype: ir.DType) -> Value:
    """The form in which variables hold a value."""
    return numeric.exact(value) if dtype in (INT32, INT64) else numeric.cast(value, dtype)[()]


class Expressions:
    def __init__(self, launch: Launch, known: dict[ir.Var, Value]) -> None:
        self.launch = launch
        self.known = known
        self.suspects: set[ir.Var] = set()  # the variables that may hold poison
        self._places: dict[ir.Buffer, Place] = {}
        products = walk.find(launch.kernel.body, ir.Wgmma)
        runs = [run for product in products for run in (product.a, product.accumulator) if isinstance(run, ir.Region)]
        self.multiplied = {run.buffer.root for run in runs}

    def define(self, var: ir.Var, suspect: bool) -> None:
        """From here on, the variable has a value that only the running kernel knows."""
        self.known.pop(var, None)
        (self.suspects.add if suspect else self.suspects.discard)(var)

    def is_suspect(self, node: ir.Expr) -> bool:
        return node.loads or not self.suspects.isdisjoint(node.vars)

    def place(self, buffer: ir.Buffer) -> Place:
        if (address := buffer.address or buffer.root.address) is not None:
            return Global(buffer, self.launch, self.index(address))
        if buffer not in self._places:
            if buffer.scope == "global":
                self._places[buffer] = Global(buffer, self.launch, None)
            elif buffer.scope == "shared":
                self._places[buffer] = Shared(buffer, self.launch)
            else:
                assert buffer.scope == "local", f"{buffer} is a {buffer.scope} buffer"
                self._places[buffer] = Local(buffer, buffer.root in self.multiplied)
        return self._places[buffer]

    def constant(self, node: ir.Expr) -> Value:
        """The value of an expression of sizes and scalar parameters."""
        function = self.build(node)
        if not isinstance(function, Known):
            raise SmaltiError(f"{node} must be known when the kernel is launched")
        return normal(function.value, node.dtype)

    def tracked(self, node: ir.Expr) -> Tracked:
        """A function that gives the value and its poison."""
        function = self.build(node)
        if not self.is_suspect(node):
            return lambda group: (function(group), None)

        def evaluate(group: ConvergentGroup) -> tuple[Value, Array | None]:
            outer, group.poison = group.poison, None
            value = function(group)
            poison, group.poison = group.poison, outer
            return value, poison

        return evaluate

    def clean(self, node: ir.Expr, use: str) -> Evaluator:
        """A function for a value that must have no poison."""
        if not self.is_suspect(node):
            return self.build(node)
        function = self.tracked(node)

        def evaluate(group: ConvergentGroup) -> Value:
            value, poison = function(group)
            if poison is not None:
                raise group.refuse_poison(poison, use)
            return value

        return evaluate

    def index(self, node: ir.Expr, use: str = "an address") -> Evaluator:
        """A function for an exact integer with no poison."""
        function = self.clean(node, use)
        if isinstance(function, Known):
            return Known(numeric.exact(function.value))
        if isinstance(node, ir.Sum | ir.Atom):
            return function
        return lambda group: numeric.exact(function(group))

    def element(self, indices: tuple[ir.Expr, ...]) -> Evaluator:
        assert len(indices) <= 1, "thread IR has flat buffers"
        return self.index(indices[0]) if indices else Known(0)

    def build(self, node: ir.Expr) -> Evaluator:
        match node:
            case ir.Const():
                return Known(normal(numeric.constant(node), node.dtype))
            case ir.Var():
                return self._variable(node)
            case ir.Load():
                load, index = self.place(node.buffer).load, self.element(node.indices)
                return lambda group: load(group, index(group))
            case ir.Address():
                return self._address(node)
            case ir.Sum():
                return self._sum(node)
            case ir.Op() if _is_lazy(node) and any(map(self.is_suspect, node.operands[1:])):
                return self._choice(node)
        assert isinstance(node, ir.Atom | ir.Op)
        return _apply(numeric.function(node), [self.build(operand) for operand in node.operands])

    def _variable(self, var: ir.Var) -> Evaluator:
        if var in self.known:
            return Known(self.known[var])

        def read(group: ConvergentGroup) -> Value:
            try:
                value = group.values[var]
            except KeyError:
                raise group.fault("instruction", f"{var} is used where it is not defined") from None
            if type(value) is not np.ndarray:
                return value
            return value[group.lanes.select]

        def read_with_poison(group: ConvergentGroup) -> Value:
            if var in group.stains and (poison := group.stains[var][group.lanes.select]).any():
                group.taint(poison)
            return read(group)

        return read_with_poison if var in self.suspects else read

    def _address(self, node: ir.Address) -> Evaluator:
        index, dtype = self.element(node.indices), node.dtype
        if node.buffer.scope == "global":
            place = self.place(node.buffer)
            assert isinstance(place, Global)
            return lambda group: numeric.cast(place.address(group, index(group)), dtype)
        # A local buffer's address can only go to extern code, which is never simulated.
        start = WINDOW + self.launch.kernel.offsets.get(node.buffer.root, 0) + (0 if node.window else _SHARED_SPACE)
        size = 8 if node.buffer.scope == "barrier" else node.buffer.dtype.bytes
        return _apply(lambda at: numeric.cast(start + at * size, dtype), [index])

    def _sum(self, node: ir.Sum) -> Evaluator:
        """Adds the terms that are known at once, and of the rest the numbers before the arrays."""
        fixed: Value = node.offset
        terms = []
        for term, weight in node.terms:
            function = self.build(term)
            if isinstance(function, Known):
                fixed = fixed + numeric.exact(function.value) * weight
            else:
                terms.append((function, weight))
        if not terms:
            return Known(fixed)
        table, offset = (fixed, 0) if type(fixed) is np.ndarray else (None, fixed)

        def add(group: ConvergentGroup) -> Value:
            number, array = offset, None if table is None else table[group.lanes.select]
            for function, weight in terms:
                value = function(group)
                if type(value) is not int:
                    value = numeric.exact(value)
                if type(value) is int:
                    number += value * weight
                else:
                    array = value * weight if array is None else array + value * weight
            return number if array is None else array + number

        return add

    def _choice(self, node: ir.Op) -> Evaluator:
        """Each lane evaluates only the side that it takes."""
        condition, *sides = node.operands
        if node.name != "select":
            sides = [sides[0], ir.FALSE] if node.name == "and" else [ir.TRUE, sides[0]]
        test, functions, dtype = self.build(condition), [self.build(side) for side in sides], node.dtype

        def choose(group: ConvergentGroup) -> Value:
            holds = test(group)
            count = np.count_nonzero(holds)
            if count in (0, np.size(holds)):
                return functions[not count](group)
            result = np.empty(group.lanes.count, numeric.numpy_dtype(dtype))
            for chosen, function in zip((holds, ~holds), functions, strict=True):
                part = group.only(chosen)
                result[chosen] = numeric.cast(function(part), dtype)
                if part.poison is not None:
                    group.taint(part.lanes.widen(part.poison)[group.lanes.select])
            return result

        return choose


def _is_lazy(node: ir.Op) -> bool:
    return node.name == "select" or (node.name in ("and", "or") and node.dtype is BOOL)


def _apply(function: Callable[..., Value], operands: list[Evaluator]) -> Evaluator:
    known = [operand.value for operand in operands if isinstance(operand, Known)]
    if len(known) == len(operands):
        value = function(*known)
        return Known(value[()] if type(value) is np.ndarray else value)
    if len(operands) == 2:
        left, right = operands
        return lambda group: function(left(group), right(group))
    return lambda group: function(*[operand(group) for operand in operands])
