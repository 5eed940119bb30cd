"""Parallel loops and copies as layout inference sees them, and the layouts that suit each by itself."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from smalti import ir
from smalti.compiler.analysis import effects, tables
from smalti.compiler.analysis.ownership import Access
from smalti.compiler.analysis.traffic import BATCH, SMALLEST_ASYNC, VECTOR_BYTES, MemoryAccess, Traffic
from smalti.compiler.layout import FragmentLayout, blocked, fitted, spread
from smalti.ir import Buffer, build, index, walk

_NODES_IN_AN_INSTRUCTION = 2
_WELL_USED = 0.8  # of a padded layout's registers


class Site:
    """`around` has the loops that it stands in, outermost first, within its role."""

    def __init__(self, statement: ir.Parallel | ir.Copy, threads: int, warp: int, around: ir.Body = ()) -> None:
        self.statement, self.threads, self.around = statement, threads, around
        self.loop = build.as_loop(statement) if isinstance(statement, ir.Copy) else statement
        self.shape = tuple(map(index.static, self.loop.extents))
        self.accesses = Access.all_in(self.loop)
        self.in_memory = list(MemoryAccess.all_in(self.loop))
        self._warp, self._whole = warp, threads // warp * warp or 1 << threads.bit_length() - 1
        self._costs: dict[FragmentLayout, float] = {}

    @property
    def is_fill(self) -> bool:
        """Whether it only sets fragments to values that need no tile."""
        return not self.in_memory and all(access.writes for access in self.accesses)

    @cached_property
    def stream(self) -> tuple[int, int | None]:
        """The vector length, and the loop dimension, that suit its accesses to memory: global ones first."""
        options = [
            (access.buffer.scope == "global", _longest(access, var), dim)
            for access in self.in_memory
            for dim, var in enumerate(self.loop.vars)
            if var in access.indices[-1].vars and var.high
        ]
        if not options:
            return 4, None
        along = max(options, key=lambda option: (option[0], option[2]))[2]
        return max(vector for _, vector, dim in options if dim == along), along

    @cached_property
    def tolerates_replicas(self) -> bool:
        """Whether a step may run on several threads, of which only the first writes memory."""
        body = self.loop.body
        is_fresh = (isinstance(each, ir.Extern) or getattr(each, "result", None) for each in walk.statements(body))
        if any(is_fresh) or carries_locals(body):
            return not any(access.writes for access in self.accesses)
        changed = {buffer for buffer in effects.writes(*body) if buffer.scope in ("global", "shared")}
        return not (changed & effects.reads(*body) and any(access.writes for access in self.accesses))

    @cached_property
    def free_layout(self) -> FragmentLayout:
        """The best, if no fragment had a say."""
        plain = self._dealt()
        across = dict.fromkeys(pair for pair in self._neighbours() if pair[1] != self.stream[1])
        others = [layout for pair in across for layout in self.layouts_along(*pair)]
        others += (self._dealt(vector=each) for each in dict.fromkeys(self._aligned_vectors()) if each < self.stream[0])
        if self.stream[1] is None and self.in_memory and len(self.shape) > 1:  # it reads columns, as a product does
            others += (self._dealt(self._warp // share, 1) for share in (4, 2))
        return min((plain, *others), key=self.cost) if others else plain

    def layouts_along(self, vector: int, dim: int) -> Iterator[FragmentLayout]:
        """Those that have vectors along this dimension, and along the site's own too."""
        own, along = self.stream
        if along is not None and along != dim:
            yield self._usable(spread(self.shape, self._whole, vector, dim))
            yield from blocked(self.shape, self._whole, (own, along), (vector, dim), BATCH)

    def layouts_for_reductions(self) -> Iterator[FragmentLayout]:
        """Each row in one warp, or in a few lanes of it."""
        for lanes in self._warp, self._warp // 4:
            yield self._dealt(lanes, min(self._aligned_vectors(), default=0))

    def _dealt(self, within: int = 0, vector: int = 0) -> FragmentLayout:
        """Fragments take shorter vectors if only those divide them: padding costs registers and tests."""
        vector, along = vector or self.stream[0], self.stream[1]
        longest = spread(self.shape, self._whole, vector, along, within, self._least_run)
        if longest.is_padded and self.accesses and vector >= 4:
            used = math.prod(self.shape) * longest.replicas / (longest.thread_count * longest.register_count)
            for length in (vector // 2, vector // 4)[: 1 + (used < _WELL_USED)]:
                shorter = spread(self.shape, self._whole, length, along, within)
                if not shorter.is_padded and shorter.register_count <= longest.register_count:
                    return self._usable(shorter)
        return self._usable(longest)

    @cached_property
    def _least_run(self) -> int:
        """A load that may run ahead keeps the bytes that cp.async needs. With fewer, each step would wait for it."""
        store = effects.sole_store(self.loop.body)
        if not (store and isinstance(store.value, ir.Load) and any(getattr(x, "stages", 0) > 1 for x in self.around)):
            return 1
        least = max(1, SMALLEST_ASYNC // store.buffer.dtype.bytes)
        is_load = (store.value.buffer.scope, store.buffer.scope) == ("global", "shared")
        is_row = any(dim == self.stream[1] for _, dim in self._neighbours())
        return least if is_load and is_row and all(each >= least for each in self._aligned_vectors()) else 1

    def _neighbours(self) -> Iterator[tuple[int, int]]:
        """For each access to a whole tile of memory, its longest vector and the dimension that it runs along."""
        moving = {var for var in self.loop.vars if var.high}
        for buffer, indices, _ in self.in_memory:
            if moving <= {var for each in indices for var in each.vars}:
                terms = index.linear(indices[-1])[0]
                dims = (dim for dim, var in enumerate(self.loop.vars) if terms.get(var) == 1)
                yield from ((VECTOR_BYTES // buffer.dtype.bytes, dim) for dim in dims)

    def _aligned_vectors(self) -> Iterator[int]:
        """For each tensor whose rows may not be aligned, the longest vector that is."""
        var = None if self.stream[1] is None else self.loop.vars[self.stream[1]]
        for access in self.in_memory:
            if var and access.buffer.scope == "global" and index.linear(access.indices[-1])[0].get(var) == 1:
                longest = VECTOR_BYTES // access.buffer.dtype.bytes
                if (aligned := math.gcd(longest, index.divisor(access.offset() - var))) < longest:
                    yield aligned

    def _usable(self, layout: FragmentLayout) -> FragmentLayout:
        if layout.replicas > 1 and not self.tolerates_replicas:
            return replace(layout, threads=layout.threads[:-1])
        return layout

    @cached_property
    def _traffic(self) -> Traffic:
        return Traffic(self.loop)

    @cached_property
    def _work(self) -> float:
        values = (store.value for store in walk.find(self.loop.body, ir.Store))
        lets = (let.value for let in walk.find(self.loop.body, ir.Let))
        return 1 + sum(isinstance(node, ir.Op) for node in walk.nodes((*values, *lets))) / _NODES_IN_AN_INSTRUCTION

    def cost(self, layout: FragmentLayout) -> float:
        """Roughly, the instructions that each thread runs, each time that it comes here."""
        if layout not in self._costs:
            traffic = self._traffic.cost(layout) if self.in_memory else 0
            self._costs[layout] = layout.register_count * self._work + traffic
        return self._costs[layout]

    def loops_that_change(self, buffer: Buffer) -> ir.Body:
        """Those around it that may find other values in a fragment at each of their steps."""
        return tuple(x for x in self.around if buffer in effects.writes(x) or walk.contains([x], ir.WaitGroup))


def _longest(access: MemoryAccess, var: ir.Var) -> int:
    """How many steps along a variable have their elements in one vector. A group's scale needs none."""
    elements, terms = VECTOR_BYTES // access.buffer.dtype.bytes, index.linear(access.indices[-1])[0]
    if var not in terms:
        group, lane = ir.Var.ranging("group", var.high // VECTOR_BYTES + 1), ir.Var.ranging("lane", VECTOR_BYTES)
        if lane not in walk.substitute(access.indices[-1], {var: group * VECTOR_BYTES + lane}).vars:
            return 1
    return elements // terms[var] if terms.get(var, 0) > 0 and elements % terms[var] == 0 else elements


def carries_locals(body: ir.Body) -> bool:
    """Whether a step changes a thread's own variable, and may read what an earlier step left in it."""
    carried = {buffer for buffer in effects.writes(*body) if buffer.scope == "local"}
    for step in walk.statements(body) if carried else ():
        read, written = ({region.buffer.root for region in side} for side in walk.own_effects(step))
        if read & carried:
            return True
        carried -= written
    return False


def trips(loops: ir.Body) -> int:
    """About how often the inside of nested loops runs."""
    counts = ((loop.stop - loop.start).high if isinstance(loop, ir.For) else math.inf for loop in loops)
    return math.prod(max(1, int(count)) if count <= 1024 else 16 for count in counts)


def from_user(given: ir.ThreadMap, threads: int) -> FragmentLayout | None:
    """The layout that the user's formulas describe, if digits can say it."""
    parts = [given.thread, given.register or index.lift(0)]
    if not all(tables.is_tabular(part) and part.vars <= {*given.indices, given.replica} for part in parts):
        return None
    known = {**dict(zip(given.indices, np.indices(given.shape, sparse=True), strict=True)), given.replica: 0}
    owners, slots = (np.broadcast_to(tables.evaluate(part, known), given.shape) for part in parts)
    return fitted(owners - owners.flat[0], threads, slots if given.register else None)
