"""Rings: tiles with several slots, which a feeding role fills while the working role reads.

The other rewrites see rings as the three statements here. `open_rings` comes last, and turns them into mbarriers:

    feeder                                  workers
    wait until empty[slot]                  wait until full[slot]             Take
    start the copies, towards full[slot]    ... read the slot ...
    arrive at full[slot]                    each warp arrives at empty[slot]  Release
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from smalti import ir
from smalti.compiler.analysis import effects, gemms
from smalti.compiler.analysis.context import Context
from smalti.compiler.schedule.slots import InSlot, with_slots
from smalti.ir import Body, Buffer, Expr, Region, Statement, Var, build, index, values, walk
from smalti.ir.dtypes import INT32, UINT64
from smalti.ir.statements import statement


@dataclass(frozen=True, slots=True)
class Ring:
    tiles: tuple[Buffer, ...]
    slots: int

    def __repr__(self) -> str:
        return "_".join(tile.name for tile in self.tiles)


@statement
class Fill(Statement):
    """Run the copies of the body into the next slot, once it is free."""

    ring: Ring
    body: Body


@statement
class Take(Statement):
    """Move on to the next slot, and wait until it is filled. From here on, the ring's tiles are that slot's."""

    ring: Ring

    def effects(self) -> ir.Effects:
        return ir.Effects(writes=tuple(map(Region.whole, self.ring.tiles)))


@statement
class Release(Statement):
    """Free the slot that was taken last, or the one `lag` before it."""

    ring: Ring
    lag: int = 0

    def effects(self) -> ir.Effects:
        return ir.Effects(writes=tuple(map(Region.whole, self.ring.tiles)))


def roles(kernel: ir.Kernel) -> tuple[ir.Role, ir.Role] | None:
    """The workers and their feeder, if the kernel has one."""
    match kernel.body:
        case (ir.Role() as workers, ir.Role(feeds=True) as feeder):
            return workers, feeder
    return None


def work(kernel: ir.Kernel) -> Body:
    """What the user's threads run."""
    return both[0].body if (both := roles(kernel)) else kernel.body


def with_work(kernel: ir.Kernel, body: Body) -> ir.Kernel:
    return replace(kernel, body=(replace(both[0], body=body), both[1]) if (both := roles(kernel)) else body)


def open_rings(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if not (both := roles(kernel)):
        return kernel
    workers, feeder = both
    fills = {fill.ring: fill for fill in walk.find(feeder.body, Fill)}
    kernel, staged = with_slots(kernel, {tile: ring.slots for ring in fills for tile in ring.tiles})
    users = effects.users(workers.body)
    opened = {
        ring: _Opened(fill, workers, {tile: staged[tile] for tile in ring.tiles}, users, context.chip.warp)
        for ring, fill in fills.items()
    }
    by_tile = {tile: each for ring, each in opened.items() for tile in ring.tiles}

    def visit(body: Body) -> Iterator[Statement]:
        for step in body:
            if isinstance(step, Fill):
                yield from walk.located(opened[step.ring].fill(step), step.span)
            elif isinstance(step, Take):
                yield from walk.located(opened[step.ring].take(), step.span)
            elif isinstance(step, Release):
                yield from walk.located(opened[step.ring].release(step.lag), step.span)
            else:
                read = effects.step_effects(step).reads
                step = step if isinstance(step, ir.Parallel) else walk.with_bodies(step, visit)
                for each in dict.fromkeys(by_tile[region.buffer] for region in read if region.buffer in by_tile):
                    naming, slot = each.slot()
                    yield from walk.located(naming, step.span)
                    (step,) = InSlot(each.staged, slot)((step,))
                yield step

    start = walk.located((step for each in opened.values() for step in each.start()), kernel.span)
    end = walk.located((step for each in opened.values() for step in each.drain()), kernel.span)
    leader = Var.ranging("leader", 1)
    feeding = ir.Role(0, 1, leader, (*start, *visit(feeder.body), *end), span=feeder.span)
    return replace(
        kernel, body=(replace(workers, body=(*start, *visit(workers.body))), replace(feeder, body=(feeding,)))
    )


class _Opened:
    """A ring's mbarriers, and each thread's place in it: a slot, and the parity of its laps."""

    def __init__(
        self,
        fill: Fill,
        workers: ir.Role,
        staged: dict[Buffer, Buffer],
        users: dict[Buffer, list[Statement]],
        warp: int,
    ) -> None:
        ring, self.staged = fill.ring, staged
        self._slots, self._lane = ring.slots, workers.thread % warp
        self._blocks = max(copy.multicast for copy in walk.find(fill.body, ir.Copy))
        readers = (
            step for tile in ring.tiles for step in users[tile] if not isinstance(step, Take | Release | ir.Wait)
        )
        self._lanes_read = not all(map(gemms.is_wgmma, readers))
        self._full, self._empty = (
            Buffer(
                f"{ring}_{name}",
                UINT64,
                (index.lift(ring.slots),),
                "barrier",
                fill.span,
                arrivals=(count,) * ring.slots,
            )
            for name, count in (("full", 1), ("empty", workers.count // warp * self._blocks))
        )
        self._slot, self._lap = (build.allocate(f"{ring}_{name}", INT32, (), "local") for name in ("slot", "lap"))

    def start(self) -> Body:
        return build.store(self._slot, (), self._slots - 1), build.store(self._lap, (), 1)

    def slot(self) -> tuple[Body, Expr]:
        """The current slot as a variable, whose range is known."""
        if self._slots == 1:
            return (), index.lift(0)
        slot = Var.ranging("slot", self._slots)
        return (ir.Let(slot, build.load(self._slot)),), slot

    def _advance(self) -> tuple[Body, Expr]:
        before, slot = self.slot()
        flip = build.store(self._lap, (), self._other_lap())
        wrapped = build.when(
            values.equal(slot, self._slots - 1),
            (build.store(self._slot, (), 0), flip),
            [build.store(self._slot, (), slot + 1)],
        )
        after, slot = self.slot()
        return (*before, *wrapped, *after), slot

    def _other_lap(self) -> Expr:
        return values.apply("xor", (build.load(self._lap), index.lift(1)), INT32)

    def _acquire(self) -> tuple[Body, Expr]:
        moving, slot = self._advance()
        return (*moving, ir.Await(Region.at(self._empty, slot), self._other_lap())), slot

    def fill(self, fill: Fill) -> Body:
        waiting, slot = self._acquire()
        full = Region.at(self._full, slot)
        copies = walk.find(InSlot(self.staged, slot)(fill.body), ir.Copy)
        return *waiting, *(replace(copy, via="tma", barrier=full) for copy in copies), ir.Arrive(full)

    def drain(self) -> Body:
        """The other block of a pair arrives at this one's mbarriers, so this one must outlive its last arrival."""
        return build.repeat("slot", self._slots, lambda _: self._acquire()[0], "serial") if self._blocks > 1 else ()

    def take(self) -> Body:
        moving, slot = self._advance()
        return *moving, ir.Await(Region.at(self._full, slot), build.load(self._lap))

    def release(self, lag: int) -> Body:
        naming, slot = self.slot()
        empty = Region.at(self._empty, (slot + self._slots - lag) % self._slots if lag else slot)
        arrive = ir.Arrive(empty, self._lane if self._blocks > 1 else None)
        together = [ir.Barrier("warp")] * self._lanes_read
        return *naming, *together, *build.when(values.less(self._lane, self._blocks), [arrive])
