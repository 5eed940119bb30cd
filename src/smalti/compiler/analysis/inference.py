"""Layout inference: give every fragment, and every parallel loop and copy, a layout. It never gives up.

Fixed layouts spread through the loops that touch them. Where nothing is known, the largest loop is laid out for
its widest access to memory, and that spreads in turn. An access that does not fit what was chosen is a conflict,
which the caller resolves by going through shared memory.
"""

import heapq
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from smalti import ir
from smalti.compiler.analysis import effects, tables
from smalti.compiler.analysis.ownership import Access
from smalti.compiler.layout import FragmentLayout, fitted, spread
from smalti.compiler.targets import Chip
from smalti.ir import Buffer, Statement, build, index, walk

VECTOR_BYTES = 16


@dataclass(eq=False)
class Site:
    """A parallel loop or a copy, and the layout found for it."""

    statement: ir.Parallel | ir.Copy
    loop: ir.Parallel
    threads: int
    accesses: list[Access] = field(init=False)
    layout: FragmentLayout | None = None

    def __post_init__(self) -> None:
        self.accesses = Access.all_in(self.loop)

    @staticmethod
    def of(statement: ir.Parallel | ir.Copy, threads: int) -> "Site":
        return Site(statement, build.as_loop(statement) if isinstance(statement, ir.Copy) else statement, threads)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(index.static, self.loop.extents))

    def stream(self) -> tuple[int, int | None]:
        """The vector length, and the loop dimension, that suit its accesses to memory: global ones first."""
        read, written = walk.effects(*self.loop.body)
        options = [
            (
                region.buffer.scope == "global",
                len(region.start[-1].vars),
                VECTOR_BYTES // region.buffer.dtype.bytes,
                dim,
            )
            for region in written + read
            if region.buffer.scope in ("global", "shared") and region.start
            for dim, var in enumerate(self.loop.vars)
            if var in region.start[-1].vars
        ]
        if not options:
            return 4, None
        along = max(options, key=lambda option: (option[0], option[3]))[3]
        return max(option[2] for option in options if option[3] == along), along

    def tolerates_replicas(self) -> bool:
        """Whether a step may run on several threads, of which only the first writes memory."""
        body = self.loop.body
        is_fresh = (isinstance(each, ir.Extern) or getattr(each, "result", None) for each in walk.statements(body))
        if any(is_fresh) or _carries_locals(body):
            return not any(access.writes for access in self.accesses)
        changed = {buffer for buffer in effects.writes(*body) if buffer.scope in ("global", "shared")}
        return not (changed & effects.reads(*body) and any(access.writes for access in self.accesses))

    def free_layout(self, chip: Chip) -> FragmentLayout:
        whole = self.threads // chip.warp * chip.warp or 1 << self.threads.bit_length() - 1
        layout = spread(self.shape, whole, *self.stream())
        if layout.replicas > 1 and not self.tolerates_replicas():
            return replace(layout, threads=layout.threads[:-1])
        return layout


def _carries_locals(body: ir.Body) -> bool:
    """Whether a step changes a thread's own variable, and may read what an earlier step left in it."""
    carried = {buffer for buffer in effects.writes(*body) if buffer.scope == "local"}
    for step in walk.statements(body) if carried else ():
        read, written = ({region.buffer.root for region in side} for side in walk.own_effects(step))
        if read & carried:
            return True
        carried -= written
    return False


def from_user(given: ir.ThreadMap, threads: int) -> FragmentLayout | None:
    """The layout that the user's formulas describe, if digits can say it."""
    parts = [given.thread, given.register or index.lift(0)]
    if not all(tables.is_tabular(part) and part.vars <= {*given.indices, given.replica} for part in parts):
        return None
    known = {**dict(zip(given.indices, np.indices(given.shape, sparse=True), strict=True)), given.replica: 0}
    owners, slots = (np.broadcast_to(tables.evaluate(part, known), given.shape) for part in parts)
    return fitted(owners - owners.flat[0], threads, slots if given.register else None)


class Inference:
    """Extends `layouts`, which holds the fixed ones, to every fragment of the body."""

    def __init__(self, kernel: ir.Kernel, layouts: dict[Buffer, FragmentLayout], chip: Chip) -> None:
        self.layouts, self._chip = layouts, chip
        self.sites: dict[Statement, Site] = {}
        self._sites_of: dict[Buffer, list[Site]] = defaultdict(list)
        self._reductions: dict[Buffer, list[ir.Reduce]] = defaultdict(list)
        self._queue: list[tuple[int, int, int, Site]] = []
        self._order: dict[Site, int] = {}
        self._results: set[Buffer] = set()  # of reductions, whose layouts follow from their sources alone
        for step, threads in effects.steps(kernel.body, kernel.threads):
            if isinstance(step, ir.Reduce):
                self._reductions[step.source.buffer].append(step)
                self._results.add(step.target.buffer)
            elif isinstance(step, ir.Parallel | ir.Copy):
                self._add(Site.of(step, threads))
        self._solve(dict(effects.steps(kernel.body, kernel.threads)))

    def conflicts(self, site: Site) -> list[Buffer]:
        """The fragments that the site cannot reach in its threads' own registers."""
        assert site.layout is not None
        return self._misfits(site, site.layout)

    def _add(self, site: Site) -> None:
        self.sites[site.statement], self._order[site] = site, len(self._order)
        for buffer in dict.fromkeys(access.buffer for access in site.accesses):
            self._sites_of[buffer].append(site)
        given = site.loop.layout
        self._enqueue(site, 0 if isinstance(given, ir.ThreadMap) else 2)

    def _enqueue(self, site: Site, urgency: int) -> None:
        heapq.heappush(self._queue, (urgency, -math.prod(site.shape), self._order[site], site))

    def _solve(self, threads: dict[Statement, int]) -> None:
        for buffer, layout in list(self.layouts.items()):
            self._learn(buffer, layout)
        self._drain()
        for buffer in self._sites_of.keys() | self._reductions.keys():  # those that no access gave a layout
            if buffer not in self.layouts and buffer not in self._results:
                self._learn_freely(buffer, threads[self._reductions[buffer][0]] if buffer not in self._sites_of else 0)
        self._drain()

    def _drain(self) -> None:
        while self._queue:
            *_, site = heapq.heappop(self._queue)
            if site.layout is None:
                self._settle(site)

    def _learn(self, buffer: Buffer, layout: FragmentLayout) -> None:
        self.layouts[buffer] = layout
        for reduction in self._reductions.get(buffer, ()):
            self._learn(reduction.target.buffer, layout.reduced(reduction.dim))
        for site in self._sites_of.get(buffer, ()):
            if site.layout is None:
                used = {var for a in site.accesses if a.buffer is buffer for at in a.indices for var in at.vars}
                if all(var in used or var.high == 0 for var in site.loop.vars):
                    self._enqueue(site, 1)

    def _learn_freely(self, buffer: Buffer, threads: int) -> None:
        filling = build.fill(ir.Region.whole(buffer), ir.values.const(0, buffer.dtype))
        site = Site.of(filling, threads or self._sites_of[buffer][0].threads)
        layout = site.accesses[0].fragment_layout(site.free_layout(self._chip))
        assert layout is not None
        self._learn(buffer, layout)

    def _settle(self, site: Site) -> None:
        site.layout = layout = min(self._candidates(site), key=lambda layout: self._cost(site, layout))
        for access in site.accesses:
            if access.buffer not in self.layouts and access.buffer not in self._results:
                derived = access.fragment_layout(layout)
                if derived is not None and access.fits(layout, derived):
                    self._learn(access.buffer, derived)

    def _candidates(self, site: Site) -> list[FragmentLayout]:
        given, vector = site.loop.layout, site.stream()[0]
        options = (
            [from_user(given, site.threads)] if isinstance(given, ir.ThreadMap) and given.shape == site.shape else []
        )
        known = sorted((a for a in site.accesses if a.buffer in self.layouts), key=lambda access: -access.buffer.count)
        if not any(options):
            options = [access.loop_layout(self.layouts[access.buffer], vector) for access in known]
        found = [each for each in dict.fromkeys(options) if each and (each.replicas == 1 or site.tolerates_replicas())]
        if found and (given or (known[0].buffer.count >= math.prod(site.shape) and not self._misfits(site, found[0]))):
            return found[:1]
        return [*found, site.free_layout(self._chip)]

    def _cost(self, site: Site, layout: FragmentLayout) -> int:
        """Roughly, the instructions that each thread runs: a conflict costs a trip through shared memory."""
        trips = sum(32 + 4 * self.layouts[buffer].register_count for buffer in self._misfits(site, layout))
        return trips + layout.register_count

    def _misfits(self, site: Site, layout: FragmentLayout) -> list[Buffer]:
        known = (access for access in site.accesses if access.buffer in self.layouts)
        return list(dict.fromkeys(each.buffer for each in known if not each.fits(layout, self.layouts[each.buffer])))
