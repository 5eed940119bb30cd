"""Finding accesses that nothing orders.

Each cell of memory keeps a stamp of its last write, and of a few reads and atomic updates since: the latest two agents
of each set of readers. So the checker's memory is fixed, however long the kernel runs. A stamp packs the time, the
cluster, the agent's column and the source line into one integer; 0 is no access.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from smalti.errors import KernelFault
from smalti.simulate.clocks import COLUMN_BITS
from smalti.simulate.lanes import Array

if TYPE_CHECKING:
    from smalti.simulate.strands import Strand

SITE_BITS, _CLUSTER_BITS = 12, 8
_CLUSTER_SHIFT = SITE_BITS + COLUMN_BITS
_TIME_SHIFT = _CLUSTER_SHIFT + _CLUSTER_BITS
_AGENT = (1 << _TIME_SHIFT) - (1 << SITE_BITS)
_CLUSTERS = 1 << _CLUSTER_BITS
_PAGE_BITS = 10


def _column(stamps: Any) -> Any:
    return stamps >> SITE_BITS & (1 << COLUMN_BITS) - 1


def _cluster(stamps: Any) -> Any:
    return stamps >> _CLUSTER_SHIFT & _CLUSTERS - 1


class Actor:
    """Who makes an access: each lane of a strand for its own row of addresses, or with `column` its queue."""

    asynchronous = False  # whether it uses the asynchronous proxy

    def __init__(self, strand: Strand, name: str, column: int = 0) -> None:
        self.strand, self.name = strand, name
        self.cluster = strand.block.cluster
        self.threads = strand.lanes.ids + strand.block.first
        self.columns: Any = (self.threads + column)[:, None]

    def stamps(self) -> Any:
        cluster = self.cluster
        fixed = cluster.clocks.time.now << _TIME_SHIFT | cluster.number % _CLUSTERS << _CLUSTER_SHIFT
        return (self.columns << SITE_BITS) + (fixed | self.strand.site)

    def lane(self, row: int) -> int:
        return row

    def known(self, rows: Array, columns: Array) -> Array:
        return self.cluster.clocks.known(self.threads[rows], columns)

    def unordered(self, stamps: Array, shared: bool) -> tuple[Array, ...] | None:
        """The positions of those earlier accesses that do not happen before this one."""
        found = np.nonzero(stamps if shared else stamps >> _TIME_SHIFT > self.cluster.clocks.time.epoch)
        if not len(found[0]):
            return None
        earlier = stamps[found]
        times, columns = earlier >> _TIME_SHIFT, _column(earlier)
        late = self.known(found[0], columns) < times
        if not shared:
            foreign = (_cluster(earlier) != self.cluster.number % _CLUSTERS) | (times < self.cluster.began)
            if foreign.any():
                late[foreign] = ~self._heard_of(earlier[foreign], found[0][foreign])
        return tuple(axis[late] for axis in found) if late.any() else None

    def _heard_of(self, stamps: Array, rows: Array) -> Array:
        numbers, heard = self._numbers(stamps), np.zeros(len(stamps), bool)
        news = self.known(rows, np.full(len(rows), self.cluster.clocks.columns.news))
        for number in np.unique(numbers).tolist():
            its = numbers == number
            heard[its] = self.cluster.handoff.knows(number, _column(stamps[its]), stamps[its] >> _TIME_SHIFT, news[its])
        return heard

    def _numbers(self, stamps: Array) -> Array:
        """The clusters that made these stamps: the latest to begin by then whose number ends in the same bits."""
        latest = np.searchsorted(self.cluster.launch.beginnings, stamps >> _TIME_SHIFT, "right") - 1
        return latest - (latest - _cluster(stamps)) % _CLUSTERS  # type: ignore[no-any-return]

    def fault(self, kind: str, problem: str, row: int, stamp: int, did: str, remedy: str) -> KernelFault:
        launch = self.cluster.launch
        rank, agent = self.cluster.clocks.columns.describe(_column(stamp))
        index = launch.block_index(int(self._numbers(np.array([stamp]))[0]), rank or 0)
        label = f"block ({', '.join(map(str, index))}), {agent} {did} here"
        span = launch.code.spans[stamp & (1 << SITE_BITS) - 1]
        return self.strand.fault(kind, problem, self.lane(row), span, label, remedy)

    def race(self, does: str, row: int, stamp: int, did: str) -> KernelFault:
        if self._numbers(np.array([stamp]))[0] != self.cluster.number:
            between, remedy = "between blocks ", "Give each block its own elements, or use atomics or a grid barrier."
        elif _column(stamp) >= self.cluster.clocks.columns.copy:
            between, remedy = "", "Wait for the asynchronous operation first, then synchronise with who waited."
        else:
            between, remedy = "", "Put a barrier between the two, or give each thread its own elements."
        problem = f"a race {between}on {self.name}: nothing orders this {does} after an earlier access"
        return self.fault("race", problem, row, stamp, did, remedy)


class Engine(Actor):
    """TMA or wgmma: one agent for all addresses, which knows what `clock` says."""

    asynchronous = True

    def __init__(self, strand: Strand, name: str, column: int, clock: Array, issuer: int) -> None:
        self.strand, self.name, self.cluster = strand, name, strand.block.cluster
        self.columns, self.clock, self.issuer = column, clock, issuer

    def lane(self, row: int) -> int:
        return self.issuer

    def known(self, rows: Array, columns: Array) -> Array:
        return self.clock[columns]

    def check_proxy(self, stamps: Array) -> None:
        """These writes to shared memory are ordered before this access. Threads' own also need a proxy fence."""
        layout, columns = self.cluster.clocks.columns, _column(stamps)
        generic = stamps[columns < layout.store]
        unfenced = generic[self.clock[_column(generic) + layout.proxied] < generic >> _TIME_SHIFT]
        if len(unfenced):
            _, agent = layout.describe(self.columns)
            problem = f"no proxy fence lies between a write to {self.name} and its use by {agent}"
            remedy = "The writers need a proxy fence after their writes, and before the barrier."
            raise self.fault("fence", problem, 0, int(unfenced[0]), "wrote it", remedy)


class Shadow:
    """The stamps of one memory. Pages of cells are given room as they are touched."""

    def __init__(self, size: int, cell: int, reader_sets: int = 0) -> None:
        self.cell = cell
        self.shared = bool(reader_sets)
        self._sets = reader_sets or 2  # in global memory: any reader, and one of another cluster
        cells = -(-size // cell)
        self._pages = None if self.shared else np.zeros((cells >> _PAGE_BITS) + 1, np.int32)
        self._used = 1
        self.writer = np.zeros(cells if self.shared else 8 << _PAGE_BITS, np.int64)
        self._others: dict[str, Array] = {}  # the stamps of those that "read it" and that "updated it"
        self._agreed = np.zeros(len(self.writer), bool)  # whether unordered writers of global memory gave one value

    def cells(self, offsets: Array, width: int) -> Array:
        """The cells under each access, in a row."""
        cells = offsets[:, None] // self.cell
        if width > self.cell:
            cells = cells + np.arange(width // self.cell)
        if self._pages is None:
            return cells
        pages = cells >> _PAGE_BITS
        if not (placed := self._pages[pages]).all():
            self._place(self._pages, np.unique(pages[placed == 0]))
            placed = self._pages[pages]
        return np.asarray(placed.astype(np.int64) << _PAGE_BITS | cells & (1 << _PAGE_BITS) - 1)

    def _place(self, table: Array, pages: Array) -> None:
        table[pages] = self._used + np.arange(len(pages))
        self._used += len(pages)
        if (needed := self._used << _PAGE_BITS) > len(self.writer):

            def grown(old: Array) -> Array:
                new = np.zeros((2 * needed, *old.shape[1:]), old.dtype)
                new[: len(old)] = old
                return new

            self.writer, self._agreed = grown(self.writer), grown(self._agreed)
            self._others = {did: grown(stamps) for did, stamps in self._others.items()}

    def _after_writer(self, actor: Actor, cells: Array, does: str) -> None:
        stamps = self.writer[cells]
        if late := actor.unordered(stamps, self.shared):
            for position in np.flatnonzero(~self._agreed[cells[late]])[:1]:
                raise actor.race(does, int(late[0][position]), int(stamps[late][position]), "wrote it")
        if self.shared and isinstance(actor, Engine):
            actor.check_proxy(stamps)

    def _after_others(self, actor: Actor, cells: Array, does: str, did: str) -> None:
        if did in self._others:
            stamps = self._others[did][cells]
            if late := actor.unordered(stamps, self.shared):
                raise actor.race(does, int(late[0][0]), int(stamps[late][0]), did)

    def _note(self, actor: Actor, cells: Array, did: str) -> None:
        if did not in self._others:
            self._others[did] = np.zeros((len(self.writer), 2 * self._sets), np.int64)
        slots, stamps = self._others[did].reshape(-1), actor.stamps()
        latest = cells * (2 * self._sets)
        if self.shared:
            latest += 2 * actor.cluster.clocks.columns.reader_set[actor.columns]
        before = slots[latest]
        moved = (before ^ stamps) & _AGENT != 0
        slots[latest[moved] + 1] = before[moved]
        if not self.shared:
            foreign = (before != 0) & (_cluster(before) != _cluster(stamps))
            slots[latest[foreign] + 2] = before[foreign]
        slots[latest] = stamps
        if not isinstance(actor, Engine) and (lost := slots[latest] != stamps).any():  # several lanes, one cell
            slots[latest[lost][::-1] + 1] = np.broadcast_to(stamps, lost.shape)[lost][::-1]

    def read(self, actor: Actor, cells: Array) -> None:
        self._after_writer(actor, cells, "read")
        self._after_others(actor, cells, "read", "updated it atomically")
        self._note(actor, cells, "read it")

    def update(self, actor: Actor, cells: Array, changes: bool) -> None:
        """An atomic access, which races only with plain ones."""
        self._after_writer(actor, cells, "atomic operation")
        if changes:
            self._after_others(actor, cells, "atomic operation", "read it")
            self._note(actor, cells, "updated it atomically")

    def write(self, actor: Actor, cells: Array, changed: Array) -> Array | None:
        """A write, which is harmless in the cells that it leaves as they are.

        If several lanes write one cell, gives for each access the stamp that has won.
        """
        stamps = self.writer[cells]
        late = actor.unordered(stamps, self.shared)
        if late:
            for position in np.flatnonzero(changed[late])[:1]:
                raise actor.race("write", int(late[0][position]), int(stamps[late][position]), "wrote another value")
        if self.shared and isinstance(actor, Engine):
            actor.check_proxy(stamps[changed])
        for did, others in self._others.items():
            earlier = others[cells]
            if earlier.any():
                earlier[~changed] = 0
                if found := actor.unordered(earlier, self.shared):
                    raise actor.race("write", int(found[0][0]), int(earlier[found][0]), did)
                others[cells[changed]] = 0
        self.writer[cells] = mine = actor.stamps()
        winners = self.writer[cells]
        clashes = winners != mine
        if not self.shared:
            self._agreed[cells] = False
            self._agreed[cells[clashes]] = True
            if late:
                self._agreed[cells[late]] = True
        return winners if clashes.any() else None
