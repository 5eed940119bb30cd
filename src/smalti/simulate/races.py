"""Finding accesses that nothing orders.

Each cell of memory keeps an epoch of its last write, and of a few reads and atomic updates since: the latest two agents
of each set of readers. So the checker's memory is fixed, however long the kernel runs. An epoch packs the time, the
cluster, the agent's column and the source line into one integer; 0 is no access.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from smalti.errors import KernelFault
from smalti.simulate.clocks import COLUMN_BITS
from smalti.simulate.cluster_table import CLUSTER_BITS, TAGS
from smalti.simulate.lanes import Array

if TYPE_CHECKING:
    from smalti.simulate.convergence import ConvergentGroup

SITE_BITS = 12
_CLUSTER_SHIFT = SITE_BITS + COLUMN_BITS
_TIME_SHIFT = _CLUSTER_SHIFT + CLUSTER_BITS
_AGENT = (1 << _TIME_SHIFT) - (1 << SITE_BITS)
_PAGE_BITS = 10
_READ, _UPDATED, _UPDATED_NEARBY = "read it", "updated it atomically", "updated it with an atomic for its own device"


def _column(epochs: Any) -> Any:
    return epochs >> SITE_BITS & (1 << COLUMN_BITS) - 1


def _cluster(epochs: Any) -> Any:
    return epochs >> _CLUSTER_SHIFT & TAGS - 1


class Actor:
    """Who makes an access: each lane of a group for its own row of addresses, or with `column` its queue."""

    strangers: Any = ()  # the epochs, among those just looked at, that its own cluster made for other blocks

    def __init__(self, group: ConvergentGroup, name: str, column: int = 0) -> None:
        self.group, self.name = group, name
        self.cluster = group.block.cluster
        self.threads = group.lanes.ids + group.block.first
        self.columns: Any = (self.threads + column)[:, None]

    def epochs(self) -> Any:
        cluster = self.cluster
        fixed = cluster.clocks.time.now << _TIME_SHIFT | cluster.number % TAGS << _CLUSTER_SHIFT
        return (self.columns << SITE_BITS) + (fixed | self.group.site)

    def lane(self, row: int) -> int:
        return row

    def threads_of(self, rows: Array) -> Array:
        return self.threads[rows]

    def known(self, rows: Array, columns: Array) -> Array:
        return self.cluster.clocks.known(self.threads[rows], columns)

    def unordered(self, epochs: Array, shared: bool) -> tuple[Array, ...] | None:
        """The positions of those earlier accesses that do not happen before this one."""
        cluster = self.cluster
        found = np.nonzero(epochs if shared else epochs >> _TIME_SHIFT > cluster.launch.settled)
        if not len(found[0]):
            return None
        earlier = epochs[found]
        times, columns = earlier >> _TIME_SHIFT, _column(earlier)
        if shared:
            late = self.known(found[0], columns) < times
        else:
            foreign = (_cluster(earlier) != cluster.number % TAGS) | (times < cluster.began)
            columns = columns * ~foreign
            late = self.known(found[0], columns) < times
            if cluster.launch.joins_strangers:
                late |= (apart := cluster.logical_blocks.apart(self.threads_of(found[0]), columns, times))
                self.strangers = earlier[apart]
            if (doubtful := foreign | late).any():
                late[doubtful] = ~self._heard_of(earlier[doubtful], found[0][doubtful])
        return tuple(axis[late] for axis in found) if late.any() else None

    def _heard_of(self, epochs: Array, rows: Array) -> Array:
        heard, knows = np.zeros(len(epochs), bool), self.cluster.handoff.knows
        news = self.known(rows, np.full(len(rows), self.cluster.clocks.columns.news))
        numbers, ranks = self.makers(epochs)
        for makers, columns in (ranks, np.zeros_like(epochs)), (numbers, _column(epochs)):
            for maker in np.unique(makers[~heard]).tolist():
                its = makers == maker
                heard[its] |= knows(maker, columns[its], epochs[its] >> _TIME_SHIFT, news[its])
        return heard

    def makers(self, epochs: Any) -> tuple[Array, Array]:
        """The clusters that made these epochs, and their ranks."""
        return self.cluster.launch.world.cluster_table.identify(epochs >> _TIME_SHIFT, _cluster(epochs))

    def fault(self, kind: str, problem: str, row: int, epoch: int, did: str, remedy: str) -> KernelFault:
        world = self.cluster.launch.world
        origin = world.cluster_table.origins[int(self.makers(epoch)[0])]
        legend, block = origin.legend, origin.block(_column(epoch), epoch >> _TIME_SHIFT)
        label = f"{world.describe(legend.rank, block)}, {legend.columns.describe(_column(epoch))[1]} {did} here"
        span = legend.spans[epoch & (1 << SITE_BITS) - 1]
        return self.group.fault(kind, problem, self.lane(row), span, label, remedy)

    def race(self, does: str, row: int, epoch: int, did: str) -> KernelFault:
        number, rank = self.makers(epoch)
        if rank != self.cluster.launch.rank.number:
            between, remedy = "between ranks ", "Signal after the one access, and wait for that before the other."
        elif number != self.cluster.number or epoch in self.strangers:
            between, remedy = "between blocks ", "Give each block its own elements, or use atomics or a grid barrier."
        elif _column(epoch) >= self.cluster.clocks.columns.copy:
            between, remedy = "", "Wait for the asynchronous operation first, then synchronise with who waited."
        else:
            between, remedy = "", "Put a barrier between the two, or give each thread its own elements."
        problem = f"a race {between}on {self.name}: nothing orders this {does} after an earlier access"
        return self.fault("race", problem, row, epoch, did, remedy)


class Engine(Actor):
    """TMA or wgmma: one agent for all addresses, which knows what `clock` says."""

    def __init__(self, group: ConvergentGroup, name: str, column: int, clock: Array, issuer: int) -> None:
        self.group, self.name, self.cluster = group, name, group.block.cluster
        self.columns, self.clock, self.issuer = column, clock, issuer

    def lane(self, row: int) -> int:
        return self.issuer

    def threads_of(self, rows: Array) -> Array:
        return np.full(len(rows), self.group.block.first + self.group.lanes.ids[self.issuer])

    def known(self, rows: Array, columns: Array) -> Array:
        return self.clock[columns]

    def check_proxy(self, epochs: Array, access: str = "write to", did: str = "wrote it") -> None:
        """These accesses to shared memory are ordered before this one. Threads' own also need a proxy fence."""
        layout, columns = self.cluster.clocks.columns, _column(epochs)
        generic = epochs[columns < layout.store]
        unfenced = generic[self.clock[_column(generic) + layout.proxied] < generic >> _TIME_SHIFT]
        if len(unfenced):
            _, agent = layout.describe(self.columns)
            problem = f"no proxy fence lies between a {access} {self.name} and its use by {agent}"
            remedy = "The threads need a proxy fence after their accesses, and before the barrier."
            raise self.fault("fence", problem, 0, int(unfenced[0]), did, remedy)

    def check_global_proxy(self, epochs: Array) -> None:
        """These writes to global memory are ordered before this load. Its thread must have known so at a fence."""
        issuer = self.group.block.first + int(self.group.lanes.ids[self.issuer])
        known = self.cluster.global_fences.get(issuer, self.cluster.clocks.blank())
        if late := Engine(self.group, self.name, self.columns, known, self.issuer).unordered(epochs, False):
            problem = f"no proxy fence lies between a write to {self.name} and its use by a TMA load"
            remedy = "The loading thread needs a proxy fence for global memory, after the barrier or the acquire."
            raise self.fault("fence", problem, 0, int(epochs[late][0]), "wrote it", remedy)


class Shadow:
    """The epochs of one memory. Pages of cells are given room as they are touched."""

    def __init__(self, size: int, cell: int, reader_sets: int = 0, ranks: int = 1) -> None:
        self.cell, self._ranks = cell, ranks
        self.shared = bool(reader_sets)
        self._sets = reader_sets or 2 * ranks  # in global memory, for each rank: any reader, and one of another cluster
        cells = -(-size // cell)
        self._pages = None if self.shared else np.zeros((cells >> _PAGE_BITS) + 1, np.int32)
        self._used = 1
        self.writer = np.zeros(cells if self.shared else 8 << _PAGE_BITS, np.int64)
        self._others: dict[str, Array] = {}  # the epochs of readers and of atomics, by what they did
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

    def refine(self, cell: int) -> None:
        """Cut the cells of global memory down to this width, for a kernel with narrower accesses."""
        assert self._pages is not None
        if (parts := self.cell // cell) > 1:
            pages = self._pages[:, None]
            self._pages = np.where(pages, pages * parts + np.arange(parts, dtype=np.int32), 0).ravel()
            self.writer, self._agreed = self.writer.repeat(parts), self._agreed.repeat(parts)
            self._others = {did: epochs.repeat(parts, axis=0) for did, epochs in self._others.items()}
            self.cell, self._used = cell, self._used * parts

    def _place(self, table: Array, pages: Array) -> None:
        table[pages] = self._used + np.arange(len(pages))
        self._used += len(pages)
        if (needed := self._used << _PAGE_BITS) > len(self.writer):

            def grown(old: Array) -> Array:
                new = np.zeros((2 * needed, *old.shape[1:]), old.dtype)
                new[: len(old)] = old
                return new

            self.writer, self._agreed = grown(self.writer), grown(self._agreed)
            self._others = {did: grown(epochs) for did, epochs in self._others.items()}

    def _after_writer(self, actor: Actor, cells: Array, does: str) -> None:
        epochs = self.writer[cells]
        if late := actor.unordered(epochs, self.shared):
            for position in np.flatnonzero(~self._agreed[cells[late]])[:1]:
                raise actor.race(does, int(late[0][position]), int(epochs[late][position]), "wrote it")
        if isinstance(actor, Engine):
            actor.check_proxy(epochs) if self.shared else actor.check_global_proxy(epochs * ~self._agreed[cells])

    def _after_others(self, actor: Actor, cells: Array, does: str, did: str) -> None:
        if did in self._others:
            epochs = self._others[did][cells]
            if late := actor.unordered(epochs, self.shared):
                raise actor.race(does, int(late[0][0]), int(epochs[late][0]), did)

    def _after_other_ranks(self, actor: Actor, cells: Array, does: str, did: str) -> None:
        if did in self._others:
            epochs, own = self._others[did][cells], 4 * actor.cluster.launch.rank.number
            epochs[..., own : own + 4] = 0
            if late := actor.unordered(epochs, False):
                raise actor.race(does, int(late[0][0]), int(epochs[late][0]), did)

    def _note(self, actor: Actor, cells: Array, did: str) -> None:
        if did not in self._others:
            self._others[did] = np.zeros((len(self.writer), 2 * self._sets), np.int64)
        slots, epochs = self._others[did].reshape(-1), actor.epochs()
        latest = cells * (2 * self._sets)
        if self.shared:
            latest += 2 * actor.cluster.clocks.columns.reader_set[actor.columns]
        elif self._ranks > 1:
            latest += 4 * actor.cluster.launch.rank.number
        before = slots[latest]
        moved = (before ^ epochs) & _AGENT != 0
        slots[latest[moved] + 1] = before[moved]
        if not self.shared:
            foreign = (before != 0) & (_cluster(before) != _cluster(epochs))
            slots[latest[foreign] + 2] = before[foreign]
        slots[latest] = epochs
        if not isinstance(actor, Engine) and (lost := slots[latest] != epochs).any():  # several lanes, one cell
            slots[latest[lost][::-1] + 1] = np.broadcast_to(epochs, lost.shape)[lost][::-1]

    def read(self, actor: Actor, cells: Array) -> None:
        self._after_writer(actor, cells, "read")
        self._after_others(actor, cells, "read", _UPDATED)
        self._note(actor, cells, _READ)

    def update(self, actor: Actor, cells: Array, changes: bool, for_system: bool) -> None:
        """An atomic access. It races only with plain ones, and with other ranks' unless both are for the system."""
        self._after_writer(actor, cells, "atomic operation")
        nearby = self._ranks > 1 and not for_system
        does = "atomic operation, which is only for its own device," if nearby else "atomic operation"
        self._after_other_ranks(actor, cells, does, _UPDATED if nearby else _UPDATED_NEARBY)
        if changes:
            self._after_others(actor, cells, "atomic operation", _READ)
            for did in (_UPDATED, _UPDATED_NEARBY) if nearby else (_UPDATED,):
                self._note(actor, cells, did)

    def follow_updates(self, cells: Array) -> None:
        """A ticket observes the atomic updates before it, so what is ordered after the ticket is after them too."""
        if self._ranks == 1 and _UPDATED in self._others:
            self._others[_UPDATED][cells] = 0

    def write(self, actor: Actor, cells: Array, changed: Array) -> Array | None:
        """A write, which is harmless in the cells that it leaves as they are.

        If several lanes write one cell, gives for each access the epoch that has won.
        """
        epochs = self.writer[cells]
        late = actor.unordered(epochs, self.shared)
        if late:
            for position in np.flatnonzero(changed[late])[:1]:
                raise actor.race("write", int(late[0][position]), int(epochs[late][position]), "wrote another value")
        if self.shared and isinstance(actor, Engine):
            actor.check_proxy(epochs[changed])
        for did, others in self._others.items():
            earlier = others[cells]
            if earlier.any():
                earlier[~changed] = 0
                if found := actor.unordered(earlier, self.shared):
                    raise actor.race("write", int(found[0][0]), int(earlier[found][0]), did)
                if self.shared and isinstance(actor, Engine):
                    actor.check_proxy(earlier[earlier != 0], "read of", did)
                others[cells[changed]] = 0
        self.writer[cells] = mine = actor.epochs()
        winners = self.writer[cells]
        clashes = winners != mine
        if not self.shared:
            self._agreed[cells] = False
            self._agreed[cells[clashes]] = True
            if late:
                self._agreed[cells[late]] = True
        return winners if clashes.any() else None
