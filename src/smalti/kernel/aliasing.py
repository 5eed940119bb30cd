"""Which of a program's tensors can safely be one and the same, so that a call works in place.

The compiler takes distinct parameters to be distinct memory: it orders no access to one against an access to another.
So `target` may be `source` only if nothing needs ordering, which is so in two cases.

- All reads of `source` are in earlier launches than any use of `target`.
- One statement reads a tile of `source`, one writes the same tile of `target`, no two blocks or steps share a tile,
  and each element written is computed from the element read at its place. That data flow orders the two.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from smalti import ir
from smalti.ir import index, walk


@dataclass(frozen=True, slots=True)
class _Sweep:
    """A copy or a parallel loop, as accesses in terms of one set of position variables."""

    statement: ir.Statement
    shape: tuple[int, ...]
    reads: tuple[tuple[ir.Buffer, tuple[ir.Expr, ...]], ...]
    writes: tuple[tuple[ir.Buffer, tuple[ir.Expr, ...]], ...]


def safe_aliases(program: ir.Program) -> Iterator[tuple[str, str]]:
    """Pairs of a written parameter and one that is only read."""
    uses = [_Uses(kernel) for kernel in program.kernels]
    escaped = set().union(*(walk.escaped(kernel.body) for kernel in program.kernels))
    tensors = [
        p for p in program.parameters if isinstance(p, ir.Buffer) and p not in escaped and p not in program.outputs
    ]
    for target, source in permutations(tensors, 2):
        if any(source in use.writers for use in uses) or not any(target in use.writers for use in uses):
            continue
        last = max((at for at, use in enumerate(uses) if source in use.readers), default=-1)
        first = min(at for at, use in enumerate(uses) if target in use.writers or target in use.readers)
        if last < first or (last == first and uses[first].flows_in_place(source, target)):
            yield target.name, source.name


class _Uses:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel = kernel
        self.readers: dict[ir.Buffer, list[ir.Statement]] = {}
        self.writers: dict[ir.Buffer, list[ir.Statement]] = {}
        self._positions: dict[tuple[int, int], ir.Var] = {}
        self._named = walk.Rewriter()
        for statement in walk.statements(kernel.body):
            if isinstance(statement, ir.Let) and statement.value.is_index:
                self._named.known[statement.var] = self._named(statement.value)
        for statement, _ in self._units(kernel.body, ()):
            for regions, users in zip(
                walk.effects(statement) if _is_unit(statement) else walk.own_effects(statement),
                (self.readers, self.writers),
                strict=True,
            ):
                for buffer in dict.fromkeys(region.buffer.root for region in regions):
                    users.setdefault(buffer, []).append(statement)

    def _units(
        self, body: ir.Body, loops: tuple[ir.Statement, ...]
    ) -> Iterator[tuple[ir.Statement, tuple[ir.Statement, ...]]]:
        """Each statement outside parallel loops, with the statements around it."""
        for statement in body:
            yield statement, loops
            if not _is_unit(statement):
                for inner in walk.bodies(statement):
                    yield from self._units(inner, (*loops, statement))

    def flows_in_place(self, source: ir.Buffer, target: ir.Buffer) -> bool:
        if len(self.readers[source]) != 1 or len(self.writers.get(target, ())) != 1:
            return False
        (reader,), (writer,) = self.readers[source], self.writers[target]
        units = dict(self._units(self._kernel.body, ()))
        around = units[reader]
        first, last = self._sweep(reader), self._sweep(writer)
        if not first or not last or first.shape != last.shape or units[writer] != around or target in self.readers:
            return False
        accesses = {
            (buffer, place) for buffer, place in (*first.reads, *last.writes) if buffer.root in (source, target)
        }
        places = {place for _, place in accesses}
        if (
            len(places) != 1
            or any(buffer.base for buffer, _ in accesses)
            or not self._is_private(places.pop(), first.shape, around)
        ):
            return False
        if reader is writer:
            return len(first.writes) == 1
        order = list(units)
        start, stop = order.index(reader), order.index(writer)
        return start < stop and self._carries(
            first, last, [(each, units[each] == around) for each in order[start + 1 : stop]]
        )

    def _sweep(self, statement: ir.Statement) -> _Sweep | None:
        if isinstance(statement, ir.Copy) and statement.via in ("any", "threads"):
            shape = statement.source.shape
            at = self._position(shape)
            read, write = (
                (side.buffer, self._named(side.element(at))) for side in (statement.source, statement.target)
            )
            return _Sweep(statement, shape, (read,), (write,))
        if not isinstance(statement, ir.Parallel) or not all(
            isinstance(extent, ir.Const) for extent in statement.extents
        ):
            return None
        if not all(isinstance(inner, ir.Let | ir.Store | ir.If) for inner in walk.statements(statement.body)):
            return None
        extents = dict(zip(statement.vars, map(index.static, statement.extents), strict=True))
        shape = tuple(extent for extent in extents.values() if extent != 1)
        moving = dict(zip((var for var in extents if extents[var] != 1), self._position(shape), strict=True))
        known = {var: moving.get(var, 0) for var in extents}
        reads, writes = (
            tuple((region.buffer, walk.substitute(self._named(region.start), known)) for region in regions)
            for regions in walk.effects(statement)
        )
        return _Sweep(statement, shape, reads, writes)

    def _position(self, shape: Sequence[int]) -> tuple[ir.Var, ...]:
        return tuple(self._positions.setdefault(key, ir.Var.ranging("position", key[1])) for key in enumerate(shape))

    def _is_whole(self, buffer: ir.Buffer, place: tuple[ir.Expr, ...], shape: tuple[int, ...]) -> bool:
        """Whether an on-chip buffer is the tile, element for element."""
        whole = ir.Region.whole(buffer)
        return (
            buffer.scope in ("shared", "fragment")
            and not buffer.base
            and whole.shape == shape
            and place == whole.element(self._position(shape))
        )

    def _is_private(self, place: tuple[ir.Expr, ...], shape: tuple[int, ...], around: Sequence[ir.Statement]) -> bool:
        """Whether each block, step and position has an element of its own."""
        if not all(isinstance(outer, ir.For) for outer in around):
            return False
        moving = {*self._kernel.blocks, *self._position(shape), *(var for outer in around for var in walk.bound(outer))}
        told = {var for var in moving if var.low == var.high}
        for subscript in place:
            terms, _ = index.linear(subscript)
            if not all(
                isinstance(term, ir.Var) and term.is_index and term is not self._kernel.thread for term in terms
            ):
                return False
            span = 0
            for term in sorted(moving & terms.keys(), key=lambda term: abs(terms[term])):
                if abs(terms[term]) <= span:
                    return False
                span += abs(terms[term]) * (term.high - term.low)
                told.add(term)
        return told == moving

    def _carries(self, first: _Sweep, last: _Sweep, between: Sequence[tuple[ir.Statement, bool]]) -> bool:
        """Whether each element that `last` writes depends on the one that `first` read, through on-chip tiles.

        `between` has the statements from one to the other, and whether each is at their level, so that it must run.
        """

        def tiles(accesses: Sequence[tuple[ir.Buffer, tuple[ir.Expr, ...]]]) -> set[ir.Buffer]:
            return {buffer for buffer, place in accesses if self._is_whole(buffer, place, first.shape)}

        carriers = tiles(first.writes) if len(first.writes) == 1 else set()
        for statement, must_run in between:
            sweep = self._sweep(statement)
            if sweep and sweep.shape == first.shape and len(sweep.writes) == 1 and tiles(sweep.reads) & carriers:
                if must_run and not walk.contains([statement], ir.If):
                    carriers |= tiles(sweep.writes)
            else:
                carriers -= {region.buffer.root for region in walk.effects(statement).writes}
        return len(last.writes) == 1 and bool(tiles(last.reads) & carriers) and self._is_unreplicated(first)

    def _is_unreplicated(self, first: _Sweep) -> bool:
        """Whether one thread alone makes use of each element that `first` reads.

        A second thread could see it after it is overwritten. Fragments that are only ever used whole, and are a
        multiple of the block in size, have no replicas.
        """
        pending = [buffer for buffer, _ in first.writes if buffer.scope in ("fragment", "local")]
        seen = set(pending)
        while pending:
            fragment = pending.pop()
            if (
                fragment.scope == "local"
                or fragment in self._kernel.layouts
                or math.prod(first.shape) % self._kernel.threads
            ):
                return False
            for statement in (*self.readers.get(fragment, ()), *self.writers.get(fragment, ())):
                if isinstance(statement, ir.Reduce) and statement.source == ir.Region.whole(fragment):
                    continue
                if (
                    not (sweep := self._sweep(statement))
                    or sweep.shape != first.shape
                    or getattr(statement, "layout", None)
                ):
                    return False
                for buffer, place in (*sweep.reads, *sweep.writes):
                    if not self._is_whole(buffer, place, first.shape):
                        if buffer.root is fragment:
                            return False
                    elif buffer.scope == "fragment" and buffer not in seen:
                        seen.add(buffer)
                        pending.append(buffer)
        return True


def _is_unit(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.TileOp)
