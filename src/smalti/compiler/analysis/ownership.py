"""Whether the thread that runs a step of a parallel loop holds the fragment elements that the step touches.

Most accesses name the loop's variables directly, and are settled by comparing digits. The rest are evaluated for
every thread, register and value of their other variables.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from smalti import ir
from smalti.compiler.analysis import tables
from smalti.compiler.layout import FragmentLayout, Table, fitted, placed, widened
from smalti.ir import Buffer, Expr, Var, index, walk

SMALL = 32  # a thread may index this many registers at run time, which puts them in local memory
_LARGEST_TABLE = 1 << 22


@dataclass(frozen=True)
class Access:
    """An element of a fragment that each step of a loop touches."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    writes: bool
    vars: tuple[Var, ...]
    shape: tuple[int, ...]  # of the loop

    @staticmethod
    def all_in(loop: ir.Parallel) -> list["Access"]:
        shape = tuple(map(index.static, loop.extents))
        read, written = walk.effects(*loop.body)
        found = (
            Access(region.buffer, tuple(start + 0 for start in region.start), writes, loop.vars, shape)
            for regions, writes in ((written, True), (read, False))
            for region in regions
            if region.buffer.scope == "fragment"
        )
        return list(dict.fromkeys(found))

    @cached_property
    def dims(self) -> list[int | None] | None:
        """For each of the loop's variables, the dimension that it runs over, if the access is as plain as that."""
        dims: list[int | None] = [None] * len(self.vars)
        for dim, (position, extent) in enumerate(zip(self.indices, self.buffer.extents, strict=True)):
            if extent == 1:
                continue
            if position not in self.vars:
                return None
            which = self.vars.index(position)
            if dims[which] is not None or self.shape[which] != extent:
                return None
            dims[which] = dim
        return dims

    @cached_property
    def others(self) -> list[Var]:
        """The other variables in the indices that can be tabulated."""
        names = {var for dim in range(len(self.indices)) if self.is_tabular(dim) for var in self.indices[dim].vars}
        return sorted(names.difference(self.vars), key=lambda var: var.rank)

    def is_tabular(self, dim: int) -> bool:
        position = self.indices[dim]
        cases = math.prod(var.high - var.low + 1 for var in position.vars.difference(self.vars))
        return cases <= 4 * self.buffer.count and tables.is_tabular(position)

    @property
    def is_analysable(self) -> bool:
        return all(map(self.is_tabular, range(len(self.indices))))

    def _elements(self, point: Any) -> list[Table] | None:
        """The indices at the given steps, with a further axis for each other variable; 0 where they are unknown."""
        ranges = [np.arange(var.low, var.high + 1) for var in self.others]
        size = np.broadcast_shapes(*map(np.shape, point))
        if math.prod(size) * math.prod(map(len, ranges)) > _LARGEST_TABLE:
            return None
        known = dict(zip(self.others, np.ix_(*ranges), strict=True))
        known |= {
            var: np.reshape(at, np.shape(at) + (1,) * len(ranges)) for var, at in zip(self.vars, point, strict=True)
        }
        size += tuple(map(len, ranges))
        parts = [tables.evaluate(at, known) if self.is_tabular(dim) else 0 for dim, at in enumerate(self.indices)]
        return [np.broadcast_to(part, size) for part in parts]

    def fits(self, loop: FragmentLayout, held: FragmentLayout) -> bool:
        """Whether each step finds its element in a register of its own thread, and a write reaches every replica."""
        if self.dims is not None and loop.mapped(held.shape, self.dims) == held:
            return not self.writes or loop.replicas == held.replicas
        if (
            not self.writes
            and not any(digit.dim is not None for digit in held.threads)
            and held.register_count <= SMALL
        ):
            return loop.thread_count <= held.thread_count
        if loop.thread_count > held.thread_count or not all(
            self.is_tabular(dim) or not held.spreads(dim) for dim in range(len(held.shape))
        ):
            return False
        point = loop.table() or (np.zeros((loop.thread_count, 1), np.int64),)
        if self.writes and not _is_repeated_by_replicas(point, held):
            return False
        element = self._elements(point[: len(self.vars)])
        if element is None:
            return False
        element = [part if self.vars else part[None, None] for part in element]
        extra = (...,) + (None,) * len(self.others)
        real = _inside(point[: len(self.vars)], self.shape, point[0].shape)[extra] & _inside(element, held.shape, ())
        mine = held.thread_of(element) == held.first_replica(np.arange(loop.thread_count))[:, None][extra]
        dynamic = [held.register_count <= SMALL and not held.spreads(dim) for dim in range(len(element))]
        register = held.register_of([0 * part if free else part for part, free in zip(element, dynamic, strict=True)])
        return bool(np.all(~real | (mine & (register == (register[:1] if np.ndim(register) else register)))))

    def loop_layout(self, held: FragmentLayout, vector: int) -> FragmentLayout | None:
        """A layout of the loop in which steps run where their elements are."""
        if self.dims is not None:
            back = [self.dims.index(dim) if dim in self.dims else None for dim in range(len(held.shape))]
            layout = held.mapped(self.shape, back)
            for position, which in enumerate(
                which for which, dim in reversed(list(enumerate(self.dims))) if dim is None
            ):
                layout = widened(layout, which, 1 if position else vector)
            return layout
        element = self._elements(np.indices(self.shape, sparse=True)) if self.is_analysable and self.vars else None
        if element is None:
            return None
        first = [part[(...,) + (0,) * len(self.others)] for part in element]
        owners, slots = (number + 0 * first[0] for number in (held.thread_of(first), held.register_of(first)))
        return fitted(owners, held.thread_count, slots)

    def fragment_layout(self, loop: FragmentLayout) -> FragmentLayout | None:
        """A layout of the fragment in which elements are where their steps run."""
        shape = self.buffer.extents
        if self.dims is not None:
            return loop.mapped(shape, self.dims)
        point = np.indices(self.shape, sparse=True)
        element = self._elements(point) if self.is_analysable and self.vars else None
        if element is None:
            return None
        real = _inside(element, shape, element[0].shape)
        runner = np.broadcast_to(np.asarray(loop.thread_of(point))[(...,) + (None,) * len(self.others)], real.shape)
        owners = np.full(shape, loop.thread_count)
        np.minimum.at(owners, tuple(part[real] for part in element), runner[real])
        return fitted(owners, loop.thread_count) if (owners < loop.thread_count).all() else None


def _inside(element: Any, shape: tuple[int, ...], size: tuple[int, ...]) -> Any:
    result = np.ones(size, bool)
    for part, extent in zip(element, shape, strict=True):
        result = result & (part >= 0) & (part < extent)
    return result


def _is_repeated_by_replicas(point: tuple[Table, ...], held: FragmentLayout) -> bool:
    """Whether all the threads that hold an element run the very same steps."""
    threads = np.arange(len(point[0]))
    reach = max((place * digit.extent for place, digit in placed(held.threads) if digit.dim is None), default=1)
    return len(threads) % reach == 0 and all((part == part[held.first_replica(threads)]).all() for part in point)
