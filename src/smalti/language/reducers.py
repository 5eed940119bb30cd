"""Reducers: fragments that many steps of a T.Parallel may update at one index.

The steps write their terms to a fragment of the loop's shape, which is reduced into the reducer after the loop. Where
the index is not made of the loop's own variables, they update a shared buffer atomically instead, unless the reducer
is so small that each element can have terms of its own.
"""

import itertools
from typing import Any

from smalti import ir
from smalti.ir import build, index, values
from smalti.ir.tiles import Combiner
from smalti.language import buffers, copies, memory, scalars, tracer
from smalti.language.buffers import Tile
from smalti.language.scalars import Number, Value
from smalti.language.tracer import Block, fail

_FEW = 4  # elements, for which all threads would contend
_COMBINERS = {"sum": "add", "max": "max", "min": "min", "bitand": "and", "bitor": "or", "bitxor": "xor"}


class Reducer(Tile):
    def __init__(self, buffer: ir.Buffer, combiner: Combiner) -> None:
        super().__init__(buffer)
        self.combiner = combiner
        self.identity = values.identity(combiner, buffer.dtype)
        self.touch(together=True)

    def write(self, indices: tuple[ir.Expr, ...], value: Number) -> None:
        old, new = ir.Load(self.buffer, indices), scalars.lift(value).expr
        if old not in ir.walk.loads([new]) or self._is_own(indices):
            super().write(indices, value)
        else:
            self.update(indices, self._term(old, new))

    def _is_own(self, indices: tuple[ir.Expr, ...]) -> bool:
        """Whether each step of the open parallel loops has an element to itself."""
        loops = _parallel_blocks()
        return bool(loops) and all(var in indices or var.high == 0 for block in loops for var in block.loop.vars)

    def _term(self, old: ir.Expr, new: ir.Expr) -> ir.Expr:
        """The x of `r[i] = r[i] + x`."""
        term, name = None, ir.walk.operation_of(new)
        if new is values.cast(old, new.dtype):  # the term was folded away
            term = self.identity
        elif isinstance(new, ir.Sum):
            term = new - old if self.combiner == "add" else None
        elif name in (self.combiner, "sub" if self.combiner == "add" else ""):
            left, right = new.operands
            if name != "sub" and old in ir.walk.loads([right]):
                left, right = right, left
            if left is values.cast(old, new.dtype):
                term = values.apply("neg", [right], new.dtype) if name == "sub" else right
            elif old in ir.walk.loads([left]):  # as in r[i] + x + y
                term = values.apply(name, [self._term(old, left), right], new.dtype)
        elif name == "select":
            term = values.select(new.operands[0], *(self._term(old, side) for side in new.operands[1:]))
        if term is None or old in ir.walk.loads([term]):
            fail(
                f"this does not combine a term into {self.name} by its operation, {self.combiner}",
                "Write `r[i] += x` or `r[i] = T.max(r[i], x)`, as the reducer's op says.",
            )
        return term

    def update(self, indices: tuple[ir.Expr, ...], term: ir.Expr) -> None:
        blocks = _parallel_blocks()
        if not blocks:
            fail(f"the reducer {self.name} is updated outside T.Parallel", "Put the update in a T.Parallel loop.")
        term = values.cast(term, self.buffer.dtype)
        steps = {var: var.high + 1 for block in blocks for var in block.loop.vars if var.high}
        moving = [position for position in indices if position in steps]
        first = min(var.rank[1] for var in blocks[0].loop.vars)  # variables are numbered in order of creation
        fixed = all(
            position in steps or not (position.loads or any(var.rank[1] >= first for var in position.vars))
            for position in indices
        )
        fits = all(steps.get(at, 0) <= size for at, size in zip(indices, self.buffer.extents, strict=True))
        if _is_conditional(blocks):  # the reduction after the loop would run even where the index is out of range
            fits = values.all_of(map(values.within, indices, self.buffer.shape)) is ir.TRUE
        is_static = not any(var.limits for var in steps)
        if fixed and fits and len(set(moving)) == len(moving) and is_static:
            self._through_fragment(blocks, steps, indices, term)
        elif is_static and self.buffer.count <= _FEW:
            for element in itertools.product(*map(range, self.buffer.extents)):
                chosen = values.select(values.all_of(map(values.equal, indices, element)), term, self.identity)
                self._through_fragment(blocks, steps, tuple(map(index.lift, element)), chosen)
        else:
            self._through_atomics(blocks[0].loop, indices, term)

    def _through_fragment(
        self, blocks: list[Block], steps: dict[Any, int], indices: tuple[ir.Expr, ...], term: ir.Expr
    ) -> None:
        kept = iter(position for position in indices if position in steps)
        order = [next(kept) if var in indices else var for var in steps]
        terms = self._like("terms", [steps[var] for var in order] or [1], "fragment")
        point, loop = tuple(order) or (index.lift(0),), blocks[0].loop
        if _is_conditional(blocks):
            loop.before.append(build.fill(ir.Region.whole(terms), self.identity))
            term = values.apply(self.combiner, (ir.Load(terms, point), term), term.dtype)
        tracer.emit(ir.Store(terms, point, term))
        starts = tuple(index.lift(0) if position in steps else position for position in indices)
        target = ir.Region(self.buffer, starts, tuple(index.lift(steps.get(position, 1)) for position in indices))
        *earlier, last = [dim for dim, var in enumerate(order) if var not in indices][::-1] or [len(order)]
        if last == len(terms.shape):  # each step has its own element
            loop.after.append(build.parallel(target.shape, lambda at: self._merged(target.element(at), terms, at)))
            return
        for dim in earlier:
            fewer = self._like("terms", terms.extents[:dim] + terms.extents[dim + 1 :], "fragment")
            loop.after.append(ir.Reduce(ir.Region.whole(terms), ir.Region.whole(fewer), self.combiner, dim))
            terms = fewer
        loop.after.append(ir.Reduce(ir.Region.whole(terms), target, self.combiner, last, clear=False))

    def _through_atomics(self, loop: Any, indices: tuple[ir.Expr, ...], term: ir.Expr) -> None:
        totals = self._like("totals", self.buffer.extents, "shared")
        loop.before.append(build.fill(ir.Region.whole(totals), self.identity))
        tracer.emit(ir.Atomic(self.combiner, totals, indices, term))  # type: ignore[arg-type]
        loop.after.append(build.parallel(totals.shape, lambda at: self._merged(at, totals, at)))

    def _merged(self, place: tuple[ir.Expr, ...], source: ir.Buffer, at: tuple[ir.Expr, ...]) -> ir.Body:
        sides = ir.Load(self.buffer, place), ir.Load(source, at)
        return (ir.Store(self.buffer, place, values.apply(self.combiner, sides, self.buffer.dtype)),)

    def _like(self, suffix: str, shape: Any, scope: Any) -> ir.Buffer:
        return build.allocate(f"{self.name}_{suffix}", self.buffer.dtype, shape, scope, tracer.here())


def _parallel_blocks() -> list[Block]:
    return [block for block in tracer.current().block.outward() if block.kind == "parallel"][::-1]


def _is_conditional(blocks: list[Block]) -> bool:
    """Whether a branch or a serial loop is open within these parallel loops."""
    return list(tracer.current().block.outward())[: len(blocks)] != blocks[::-1]


def alloc_reducer(shape: memory.Shape, dtype: Any, op: str = "sum", replication: str | None = None) -> Reducer:
    """A fragment that steps of T.Parallel may update together, as in `r[i] += x[i, j]`."""
    tracer.choose("replication", replication, dict.fromkeys((None, "all", "none")))
    return Reducer(memory.on_chip(shape, dtype, "fragment").buffer, tracer.choose("op", op, _COMBINERS))


def _reducer(thing: Any) -> Reducer:
    if not isinstance(thing, Reducer):
        fail(f"{scalars.describe(thing)} is not a reducer", "Allocate it with T.alloc_reducer.")
    return thing


def reducer_init(reducer: Any, init: Number = None) -> None:
    """Start a reduction from `init`, or from the value that changes nothing."""
    copies.fill(reducer, Value(_reducer(reducer).identity) if init is None else init)


def reducer_update(target: Any, value: Number) -> None:
    element = buffers.element_of(target, "the target of T.reducer_update")
    _reducer(element.tile).update(element.indices, scalars.lift(value).expr)


def finalize_reducer(reducer: Any, dst: Any = None, batch: int = 1, annotations: Any = None) -> None:
    """End a reduction, with its result in the reducer or in `dst`."""
    _reducer(reducer)
    if "seed" in (annotations or {}):
        fail("T.finalize_reducer takes no seed", "Pass it to T.reducer_init.")
    if dst is not None:
        copies.copy(reducer, dst)
