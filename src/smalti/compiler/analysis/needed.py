"""How much of a tile matters: what lies past a store's mask, or past its tensor's end, changes no result."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.targets.tensor_cores import ROWS
from smalti.ir import Body, Buffer, Expr, Statement, Var, build, index, values, walk

_Axis = tuple[Buffer, int]
_MOST_STORES = 16  # that are followed


class Need(NamedTuple):
    """Only so many elements along a dimension reach a tensor. `is_masked` if no tensor's end was needed to tell."""

    extent: Expr
    is_masked: bool = False


_ALL = Need(index.lift(1 << 40))


class Needs:
    """Follows the elements of a traced kernel's tiles to their stores, through gemms and elementwise code."""

    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self._is_on = context.chip.tma and context.is_on("trimming") and context.is_on("guards")
        self._users, self._escaped = effects.users(kernel.body), walk.escaped(kernel.body)
        self._inner, self._is_clustered = {*walk.defined(kernel.body), kernel.thread}, kernel.cluster != (1, 1, 1)
        self._varying = {*self._inner, *kernel.blocks}
        self._stepping = walk.defined([*walk.find(kernel.body, ir.For), *walk.find(kernel.body, ir.While)])
        self._resolved = resolver(kernel.body)
        self._found: dict[_Axis, list[Need]] = {}

    def along(self, tile: Buffer, dim: int) -> Need:
        """A bound for all blocks, which the launcher can work out. It is at least 1."""
        needs = self._needs((tile, dim))
        bounds = [self._most(need.extent) for need in needs]
        extent = functools.reduce(index.maximum, bounds, index.lift(math.gcd(ROWS, *map(index.divisor, bounds))))
        return Need(index.minimum(extent, tile.shape[dim]), all(need.is_masked for need in needs))

    def in_block(self, tile: Buffer, dim: int) -> Expr:
        """A bound for one block, from its place in the grid. It may be negative, or longer than the tile."""
        bounds = [need.extent for need in self._needs((tile, dim))]
        if self._is_clustered or not bounds or any(each.loads or each.vars & self._inner for each in bounds):
            return self.along(tile, dim).extent
        return functools.reduce(index.maximum, bounds)

    def _needs(self, axis: _Axis) -> list[Need]:
        """One for each store that the axis leads to."""
        if axis not in self._found:
            self._found[axis] = [_ALL]  # which is the answer for a way that leads back here
            if self._is_on and not axis[0].base and axis[0] not in self._escaped:
                needs = list(dict.fromkeys(self._followed(axis)))
                self._found[axis] = [_ALL] if len(needs) > _MOST_STORES else needs
        return self._found[axis]

    def _followed(self, axis: _Axis) -> Iterator[Need]:
        for step in self._users[axis[0]]:
            for use in self._uses(step, *axis):
                if isinstance(use, Need):
                    yield use
                elif use != (axis, index.lift(0)):
                    start = self._resolved(use[1])
                    if not start.vars.isdisjoint(self._stepping):  # what one step writes, another may read
                        start = self._most(start)
                    yield from (x if x is _ALL else x._replace(extent=x.extent + start) for x in self._needs(use[0]))

    def _uses(self, step: Statement, tile: Buffer, dim: int) -> Iterable[Need | tuple[_Axis, Expr]]:
        """Each is a bound, or the axis of another tile with the place in this one at which it starts."""
        if not any(region.buffer.root is tile for region in effects.step_effects(step).reads):
            return []
        if isinstance(step, ir.Gemm):
            return _multiplied(step, tile, dim)
        loop = build.as_loop(step) if isinstance(step, ir.Copy) else step
        return self._elementwise(loop, tile, dim) if isinstance(loop, ir.Parallel) else [_ALL]

    def _elementwise(self, loop: ir.Parallel, tile: Buffer, dim: int) -> Iterator[Need | tuple[_Axis, Expr]]:
        mask, store = masked_store(loop)
        if store is None or mask.loads or any(at.loads for at in _positions(store)):
            yield _ALL
            return
        for load in (each for each in walk.loads([store.value]) if each.buffer.root is tile):
            is_same = load.buffer is tile or (load.buffer.block is not None and load.buffer.shape == tile.shape)
            var, start = _moving(load.indices[dim], loop)
            places = (_moving(position, loop) for position in store.indices)
            firsts = {at: first for at, (own, first) in enumerate(places) if own is var}
            if not var or not is_same:
                yield _ALL
            elif limit := limit_of(var, mask, loop):
                yield Need(self._resolved(start + limit), True)
            elif not firsts or store.buffer.scope == "local":
                yield _ALL
            else:
                at, first = firsts.popitem()
                if store.buffer.scope == "global":
                    yield Need(self._resolved(start - first + store.buffer.shape[at]))
                else:
                    yield (store.buffer, at), start - first

    def _most(self, value: Expr) -> Expr:
        if is_for_launcher(value, self._varying):
            return value
        if isinstance(value, ir.Sum):
            parts = ((self._most(term) if weight > 0 else term.low, weight) for term, weight in value.terms)
            return index.weighted(parts, value.offset)
        if walk.operation_of(value) == "min" and isinstance(value, ir.Atom):
            return index.minimum(*map(self._most, value.operands))
        return index.lift(value.high)


def resolver(body: Body) -> walk.Rewriter:
    """What replaces the names that a kernel gives to values without loads."""
    resolving = walk.Rewriter()
    for step, _ in effects.steps(body):
        if isinstance(step, ir.Let) and not step.value.loads:
            resolving.known[step.var] = resolving(step.value)
    return resolving


def is_for_launcher(value: Expr, varying: set[Var]) -> bool:
    """Whether it is exact arithmetic on sizes and parameters, which cannot fail."""

    def is_safe(node: Expr) -> bool:
        if isinstance(node, ir.Atom):
            return node.kind != "xor" and (not node.kind.startswith("floor") or node.operands[1].low > 0)
        return isinstance(node, ir.Sum | ir.Const | Var) and node.dtype in (ir.dtypes.INT32, ir.dtypes.INT64)

    return value.vars.isdisjoint(varying) and all(map(is_safe, walk.nodes([value])))


def masked_store(loop: ir.Parallel) -> tuple[Expr, ir.Store | None]:
    """The condition and the store of a loop that does nothing else."""
    if len(loop.body) == 1 and isinstance(branch := loop.body[0], ir.If) and not branch.otherwise:
        return branch.condition, effects.sole_store(branch.body)
    return ir.TRUE, effects.sole_store(loop.body)


def limit_of(var: Var, mask: Expr, loop: ir.Parallel) -> Expr | None:
    """What a loop's variable is below wherever the mask holds."""
    for part in values.conjuncts(mask):
        if (slack := values.slack(part)) is not None:
            own, start = _moving(-slack, loop)
            if own is var:
                return 1 - start
    return None


def _moving(position: Expr, loop: ir.Parallel) -> tuple[Var | None, Expr]:
    """A position as one of the loop's variables, and a start that depends on nothing in the loop."""
    inner = walk.defined([loop])
    var = next((each for each in loop.vars if (position - each).vars.isdisjoint(inner)), None)
    return (var, position - var) if var and not position.loads else (None, position)


def _positions(store: ir.Store) -> list[Expr]:
    return [*store.indices, *(at for load in walk.loads([store.value]) for at in load.indices)]


def _multiplied(gemm: ir.Gemm, tile: Buffer, dim: int) -> Iterator[Need | tuple[_Axis, Expr]]:
    total = gemm.accumulator
    if any(load.buffer.root is tile for load in walk.loads(walk.expressions(gemm))):
        yield _ALL
    for side, operand in enumerate((gemm.a, gemm.b)):
        if operand.buffer is tile and operand.dims[side] == dim:
            at = total.dims[side]
            yield (total.buffer, at), operand.region.start[dim] - total.region.start[at]
        elif operand.buffer.root is tile:
            yield _ALL
    if total.buffer.root is tile and total.buffer is not tile:
        yield _ALL
