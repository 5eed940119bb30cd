"""When two accesses to shared or global memory, by threads of one role, need a barrier between them."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from smalti import ir
from smalti.compiler.analysis import effects, tables
from smalti.compiler.analysis.polling import polls
from smalti.compiler.layout import FragmentLayout
from smalti.compiler.lowering.allocation import size_of
from smalti.compiler.lowering.matrices import may_move_matrices
from smalti.compiler.lowering.tickets import Tickets
from smalti.compiler.targets import Chip, Tiling
from smalti.ir import Body, Buffer, Expr, Region, Statement, Var, build, index, values, walk


@dataclass(frozen=True, slots=True)
class Access:
    """Two with the same `owner` reach any one element from the same thread, if both reach it."""

    region: Region
    writes: bool
    owner: Hashable = None
    is_async: bool = False  # whether TMA or wgmma makes it, through the async proxy
    is_atomic: bool = False
    acquires: bool = False  # what it learns holds for the whole role, so all later accesses must wait for it
    releases: bool = False  # and it must wait for all earlier ones

    @property
    def root(self) -> Buffer:
        return self.region.buffer.root


_NOWHERE = Region.whole(build.allocate("fence", ir.dtypes.INT32, (1,), "global"))


def _orders_memory(step: Statement) -> bool:
    if isinstance(step, ir.Fence):
        return step.kind in ("block", "device", "system")
    return isinstance(step, ir.Atomic) and step.order != "relaxed"


class Hazards:
    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        self._kernel, self._chip = kernel, chip
        self._spans = {each: (start, start + size_of(kernel, each)) for each, start in kernel.offsets.items()}
        self._known: dict[Statement, list[Access]] = {}
        self._wholes: dict[Statement, frozenset[Access]] = {}

    @functools.cached_property
    def _written(self) -> set[Buffer]:
        return effects.writes(*self._kernel.body)

    @functools.cached_property
    def _hands_off(self) -> bool:
        """Whether others may write a tensor that it only reads, before an acquire or after a release."""
        return any(map(_orders_memory, walk.statements(self._kernel.body)))

    @functools.cached_property
    def _has_neighbours(self) -> bool:
        """Whether threads outside a role can reach its shared memory while it runs."""
        roles = tuple(walk.find(self._kernel.body, ir.Role))
        side_by_side = effects.has_added_roles(roles) or effects.meets_others(roles) or any(polls(*roles))
        return side_by_side or self._kernel.cluster != (1, 1, 1)

    def _is_public(self, access: Access) -> bool:
        """Whether a release or an acquire can mean anything to it."""
        return access.root.scope == "global" or access.is_atomic or self._has_neighbours

    def share_memory(self, first: Buffer, second: Buffer) -> bool:
        if first not in self._spans or second not in self._spans:
            return first is second or self._kernel.may_alias(first, second)
        (a, b), (c, d) = self._spans[first], self._spans[second]
        return a < d and c < b

    def conflict(self, earlier: Access, later: Access) -> bool:
        is_ordered = (earlier.acquires and self._is_public(later)) or (later.releases and self._is_public(earlier))
        if is_ordered and earlier != later:
            return True
        if not (earlier.writes or later.writes):
            return False
        if earlier.root is not later.root:
            return self.share_memory(earlier.root, later.root)
        same_thread = earlier.owner is not None and earlier.owner == later.owner
        return not same_thread and effects.may_overlap(earlier.region, later.region)

    def of(self, step: Statement, thread: Var) -> list[Access]:
        """The accesses of a tile operation, or of a statement without its bodies."""
        if step not in self._known:
            self._known[step] = [each for each in dict.fromkeys(self._accesses(step, thread)) if self._matters(each)]
        return self._known[step]

    def within(self, body: Body, thread: Var) -> frozenset[Access]:
        """All the accesses at any depth."""
        return frozenset().union(*(self._whole(step, thread) for step in body))

    def _whole(self, step: Statement, thread: Var) -> frozenset[Access]:
        if step not in self._wholes:
            found = set(self.of(step, thread))
            if isinstance(step, ir.Role):
                found.update(replace(each, owner=None) for each in self.within(step.body, step.thread))
            elif not isinstance(step, ir.Parallel):
                found.update(*(self.within(inner, thread) for inner in walk.bodies(step)))
            self._wholes[step] = frozenset(found)
        return self._wholes[step]

    def _matters(self, access: Access) -> bool:
        root = access.root
        if root.scope != "global":
            return root.scope == "shared" or (root.scope == "tmem" and not effects.has_added_roles(self._kernel.body))
        if self._hands_off or root in self._written:
            return True
        return any(self.share_memory(root, other) for other in self._written)

    def _accesses(self, step: Statement, thread: Var) -> Iterator[Access]:
        if isinstance(step, ir.Copy) and step.via != "tma":
            step = build.as_loop(step)
        if isinstance(step, ir.Parallel):
            assert isinstance(step.layout, FragmentLayout)
            by_warps = may_move_matrices(step, self._chip)  # then lanes reach each other's elements
            for inner in walk.statements(step.body):
                for access in self._per_thread(inner, step.vars, step.layout):
                    yield replace(access, owner=None) if by_warps else access
        elif isinstance(step, ir.TmemLoad | ir.TmemStore):
            region = step.source if isinstance(step, ir.TmemLoad) else step.target
            assert isinstance(step.layout, Tiling)
            yield Access(region, isinstance(step, ir.TmemStore), (step.layout, region.buffer, region.start[-2:]))
        elif effects.is_explicit_tcgen05(step):  # the tensor cores keep the order in which one thread issues
            read, written = step.effects()
            yield from (Access(region, region in written, "issued", True) for region in read + written)
        elif isinstance(step, ir.TileOp | ir.WaitGroup):
            is_async = step.queue == "gemm" if isinstance(step, ir.WaitGroup) else step.ordering().proxy == "async"
            read, written = walk.own_effects(step)
            yield from (Access(region, False, is_async=is_async) for region in read)
            for region in written:  # each warp guards its own part of a staging buffer
                is_private = isinstance(step, ir.Copy) and (
                    region.buffer is step.staging_buffer or region.buffer.scope == "global"
                )
                yield Access(region, True, "private" if is_private else None, is_async)
        else:
            yield from self._per_thread(step, (thread,), None)

    def _per_thread(self, step: Statement, names: tuple[Var, ...], layout: FragmentLayout | None) -> Iterator[Access]:
        if isinstance(step, ir.TryCancel):  # its mbarrier orders it
            return
        if isinstance(step, ir.Extern):
            escaped = (buffer for buffer in walk.escaped(self._kernel.body) if buffer.scope == "shared")
            yield from (Access(Region.whole(buffer), True) for buffer in escaped)
        read, written = walk.own_effects(step)
        if isinstance(step, ir.Atomic):  # atomics need no order among themselves, unless a result shows it
            is_blind = step.result is None or step.buffer.scope == "global"
            owner = ("atomic", step.operation if step.result is None else "") if is_blind else None
            order = step.ordering()
            yield Access(read[0], bool(written), owner, False, True, bool(order.acquires), bool(order.releases))
            read, written = read[1:], ()
        elif _orders_memory(step):
            yield Access(_NOWHERE, False, is_atomic=True, acquires=True, releases=True)
        # Only the first replica of a loop's step stores to memory, but all of them run any other statement.
        only_first = isinstance(step, ir.Store) and step.buffer.scope in ("shared", "global")
        is_replicated = layout is not None and layout.replicas > 1 and not only_first
        owner_of = functools.partial(self._owner, names=names, layout=layout, among=self._picked.get((step, *names)))
        yield from (Access(each, False, None if is_replicated else owner_of(each)) for each in read)
        yield from (Access(each, True, owner_of(each) or self._tickets.get(step)) for each in written)

    @functools.cached_property
    def _picked(self) -> dict[tuple[Statement | Var, ...], Expr]:
        """For the per-thread code under branches on the thread index, the condition that the threads there meet."""
        found: dict[tuple[Statement | Var, ...], Expr] = {}

        def visit(body: Body, thread: Var, condition: Expr) -> None:
            for step in body:
                found[step, thread] = values.any_of((condition, found.get((step, thread), ir.FALSE)))
                if isinstance(step, ir.Role):
                    visit(step.body, step.thread, ir.TRUE)
                elif isinstance(step, ir.If):
                    parts = (part for part in values.conjuncts(step.condition) if tables.follows_from(part, thread))
                    visit(step.body, thread, values.all_of((condition, *parts)))
                    visit(step.otherwise, thread, condition)
                elif not isinstance(step, ir.Parallel):
                    for inner in walk.bodies(step):
                        visit(inner, thread, condition)

        visit(self._kernel.body, self._kernel.thread, ir.TRUE)
        return {key: condition for key, condition in found.items() if condition.vars}

    def _owner(
        self, region: Region, names: tuple[Var, ...], layout: FragmentLayout | None, among: Expr | None
    ) -> Hashable:
        """How to tell from an element which step or thread touched it, `among` those that can; None if one cannot."""
        start = region.start
        if layout is None and any(position.loads for position in start):
            start = walk.substitute(start, self._induction_variables)
        digits = [_digits(start, var, among) for var in names if var.high > 0]
        if None not in digits:
            return region.buffer, layout or names, tuple(digits)
        origin = tuple(map(self._steady_part, start))
        start = tuple(position - part for position, part in zip(start, origin, strict=True))
        digits = [_digits(start, var, among) for var in names if var.high > 0]
        return None if None in digits else (region.buffer, layout or names, tuple(digits), origin)

    def _steady_part(self, position: Expr) -> Expr:
        terms = index.linear(position)[0].items()
        return index.combine({term: weight for term, weight in terms if self._is_steady(term)})

    def _is_steady(self, value: Expr) -> bool:
        return not value.loads and value.vars <= self._steady

    @functools.cached_property
    def _tickets(self) -> dict[Statement, Hashable]:
        return Tickets(self._kernel, self._is_steady).owners

    @functools.cached_property
    def _steady(self) -> set[Var]:
        """The variables that have one value in all of a block's threads, for as long as it runs."""
        body = self._kernel.body
        steady = walk.free_vars(body) - {self._kernel.thread}
        bindings = Counter(var for step in walk.statements(body) for var in walk.bound(step))
        repeated = walk.defined(walk.find(body, ir.For) + walk.find(body, ir.While) + walk.find(body, ir.Parallel))
        for let in walk.find(body, ir.Let):
            is_fixed = all(self._is_alike(load.buffer, let.var in repeated) for load in walk.loads([let.value]))
            if is_fixed and bindings[let.var] == 1 and walk.uses(let) <= steady:
                steady.add(let.var)
        return steady

    def _is_alike(self, buffer: Buffer, is_repeated: bool) -> bool:
        """Whether all threads that load an element of it in one statement get the same, each time."""
        if buffer.scope == "shared":
            return not is_repeated and not self._has_neighbours
        is_open = buffer.root.symmetric or buffer.root in walk.escaped(self._kernel.body)
        return buffer.scope == "global" and not is_open and not self._matters(Access(Region.whole(buffer), False))

    @functools.cached_property
    def _induction_variables(self) -> dict[Expr, Expr]:
        """The mutable integers that start from one value and only step on, each as that plus a multiple of the step."""
        stores: dict[Expr, list[Expr]] = defaultdict(list)
        escaped = walk.escaped(self._kernel.body)
        for store in walk.find(self._kernel.body, ir.Store):
            if store.buffer.scope == "local" and not store.indices and store.buffer.dtype.bits >= 32:
                if store.buffer.dtype.is_integer and store.buffer not in escaped:
                    stores[build.load(store.buffer)].append(values.as_index(store.value))
        found: dict[Expr, Expr] = {}
        for variable, assigned in stores.items():
            steps = [value - variable for value in assigned if index.linear(value)[0].get(variable) == 1]
            starts = [value for value in assigned if index.linear(value)[0].get(variable) != 1]
            if len(starts) == 1 and not starts[0].loads:
                found[variable] = starts[0] + Var("steps", ir.dtypes.INT32) * math.gcd(*map(index.divisor, steps))
        return found


def _digits(indices: tuple[Expr, ...], var: Var, among: Expr | None) -> Hashable:
    """Where a variable can be read back from an element's indices, whole or in parts such as `t // 32` and `t % 32`.

    Fewer parts do if only its values that meet the condition `among` count.
    """
    found = [
        (dim, weight, term)
        for dim, position in enumerate(indices)
        for term, weight in index.linear(position)[0].items()
        if term.vars == {var} and weight > 0 and position // weight % (term.high + 1) is term
    ]
    if whole := next(((dim, weight) for dim, weight, term in found if term is var), None):
        return whole
    parts = [(dim, weight, term) for dim, weight, term in found if tables.is_tabular(term)]
    places, every = tuple((dim, weight, term.high) for dim, weight, term in parts), np.arange(var.high + 1)
    picked = [] if among is None else [every[np.asarray(tables.evaluate(among, {var: every}), bool)]]
    for candidates in (every, *picked):
        if parts and math.prod(term.high + 1 for _, _, term in parts) >= len(candidates):
            table = [tuple(tables.evaluate(term, {var: candidates}).tolist()) for _, _, term in parts]
            if len(set(zip(*table, strict=True))) == len(candidates):
                return places, tuple(candidates.tolist()), *table
    return None
