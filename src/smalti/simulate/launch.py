"""Running a program: its kernels in order, and the clusters of each in turns."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from smalti import ir
from smalti.errors import CompileError, KernelFault, SmaltiError
from smalti.ir import checking, walk
from smalti.simulate import barriers, mbarriers
from smalti.simulate.chips import ARCHES, DEFAULT_PROCESSORS, Chip
from smalti.simulate.clocks import Clocks, Columns, Time
from smalti.simulate.code import Code
from smalti.simulate.expressions import Expressions, normal
from smalti.simulate.handoff import Handoff
from smalti.simulate.lanes import Lanes
from smalti.simulate.memory import WIDEST, Memory, Tensor, global_tensors
from smalti.simulate.races import Shadow
from smalti.simulate.strands import Block
from smalti.simulate.translate import translate

_PATIENCE = 4  # the rounds in which no cluster ends before one more is let in, in case the others poll for it
_CROWD = 256  # the most clusters that are let in for that reason


def run(
    program: ir.Program, values: Mapping[str, Any], arch: str = "sm_90a", processors: int = DEFAULT_PROCESSORS
) -> None:
    """Run a program of thread IR in place. Raises `KernelFault` for the first fault.

    `values` maps the names of parameters, workspaces and sizes to NumPy arrays and numbers. Outputs and workspaces
    count as unwritten.
    """
    if arch not in ARCHES:
        raise SmaltiError(f"the simulator has no {arch}; it has {', '.join(ARCHES)}")
    tensors = global_tensors(program, values)
    with np.errstate(all="ignore"):
        scalars: dict[ir.Var, Any] = {ir.PROCESSORS: processors}
        for var in (*program.parameters, *program.sizes):
            if isinstance(var, ir.Var):
                scalars[var] = normal(tensors[var].address if var in tensors else values[var.name] or 0, var.dtype)
        try:
            for kernel in program.kernels:
                Launch(kernel, ARCHES[arch], tensors, scalars).run()
        except KernelFault as fault:
            raise fault.with_traceback(None) from None  # the simulator's own frames tell the user nothing


class Cluster:
    """Blocks that run together. Without clusters, one block."""

    def __init__(self, launch: Launch, number: int) -> None:
        self.launch, self.number = launch, number
        self.began = launch.time.tick() + 1
        self.clocks = Clocks(launch.columns, launch.time)
        self.handoff = Handoff(number, self.clocks)
        self.gate = barriers.OrderingGate(self)
        self.blocks = [Block(self, rank, launch.block_index(number, rank)) for rank in range(launch.cluster_size)]

    def run(self) -> bool:
        """Run until every thread has ended, waits or polls. Tells whether any step was tried."""
        for block in self.blocks:
            for strand in block.strands:
                strand.resting = False
        ran = False
        while sum(block.run() for block in self.blocks):
            ran = True
        return ran

    @property
    def ended(self) -> bool:
        return not any(block.strands for block in self.blocks)

    def finish(self) -> None:
        for block in self.blocks:
            barriers.check_outlived(block)
            block.mbarriers.clear()  # these point back at the block, and would keep its memory until a collection
            block.gates.clear()
        self.blocks.clear()

    def deadlock(self, unstarted: int) -> KernelFault:
        code = self.launch.code
        for block in self.blocks:  # look again, to tell the mbarriers' last state
            block.wake()
            block.run()
        stuck = [strand for block in self.blocks for strand in block.strands]
        stuck.sort(key=lambda strand: not strand.resting)
        rows = ["deadlock: every thread that has not ended is waiting"]
        for strand in stuck:
            place = ", ".join(map(str, strand.block.index))
            span = code.spans[code.sites[strand.place]]
            awaited = strand.waits_for or "a change in memory that no running thread makes"
            rows.append(f"  block ({place}), {strand.lanes.text}, at {span or 'no line'}: for {awaited}")
        if unstarted:
            rows.append(f"  {unstarted} blocks have not begun, and need not until one of these ends")
        spans = list(dict.fromkeys(code.spans[code.sites[strand.place]] for strand in stuck))
        other, thread = spans[1] if len(spans) > 1 else None, int(stuck[0].lanes.ids[0])
        label = "others wait here" if other else ""
        return KernelFault("deadlock", "\n".join(rows), spans[0], stuck[0].block.index, thread, other, label)


class Launch:
    def __init__(
        self, kernel: ir.Kernel, chip: Chip, tensors: Mapping[ir.Buffer | ir.Var, Tensor], scalars: dict[ir.Var, Any]
    ) -> None:
        self.kernel, self.chip, self.tensors = kernel, chip, tensors
        self.processors = scalars[ir.PROCESSORS]
        self.step_limit = checking.step_limit()
        self.statements = list(walk.statements(kernel.body))
        self.registers = chip.registers(kernel.threads * max(1, kernel.blocks_per_processor))
        self.lanes = Lanes.every(kernel.threads)
        self.time, self.gate, self.code = Time(), barriers.Gate(), Code(kernel.span)
        self.beginnings: list[int] = []  # when each cluster began
        self.cluster_size = math.prod(kernel.cluster)
        offsets = [
            offset + mbarriers.BYTES * index
            for buffer, offset in kernel.offsets.items()
            if buffer.scope == "barrier"
            for index in range(buffer.count)
        ]
        self.mbarrier_numbers = {offset: number for number, offset in enumerate(offsets)}
        queues = {queue for statement in self.statements for queue in _queues(statement)}
        self.columns = Columns(kernel.threads, self.cluster_size, chip.warp, queues, len(offsets))
        self.orders_by_atomics = any(map(_orders_by_atomics, self.statements))
        self.expressions = Expressions(self, scalars | {kernel.thread: np.arange(kernel.threads)})
        self.grid = [int(self.expressions.constant(extent)) for extent in kernel.grid]
        self.block_count = math.prod(max(0, extent) for extent in self.grid)
        self.shared_cell = mbarriers.BYTES

    def block_index(self, number: int, rank: int) -> tuple[int, ...]:
        """Where a cluster's block lies in the grid."""
        index = []
        for extent, size in zip(self.grid, self.kernel.cluster, strict=False):
            (number, outer), (rank, inner) = divmod(number, extent // size), divmod(rank, size)
            index.append(outer * size + inner)
        return tuple(index)

    def shared_memory(self) -> Memory:
        size = -(-self.kernel.shared_bytes // WIDEST) * WIDEST
        shadow = Shadow(size, self.shared_cell, self.columns.reader_sets)
        return Memory(np.zeros(size, np.uint8), np.zeros(size, np.uint16), shadow)

    def run(self) -> None:
        if not self.block_count or not self.expressions.constant(self.kernel.when):
            return
        self._check_limits()
        self._watch_memory()
        translate(self.kernel, self.expressions, self.code)
        waiting = iter(range(self.block_count // self.cluster_size))
        resident: list[Cluster] = []
        rounds, state = 0, b""  # since a cluster began or ended
        while True:
            ran = sum(cluster.run() for cluster in resident)
            for cluster in [cluster for cluster in resident if cluster.ended]:
                cluster.finish()
                resident.remove(cluster)
                rounds = 0
            rounds += 1
            crowded = len(resident) >= (_CROWD if rounds > _PATIENCE else self.processors)
            room = self.gate.count if not ran and resident else not crowded
            for number in itertools.islice(waiting, bool(room)):
                resident.append(Cluster(self, number))
                self.beginnings.append(resident[-1].began)
                ran, rounds = True, 0
            if not resident:
                return
            # Threads that poll get nowhere if a round changes nothing. That is looked at ever more rarely.
            before, state = (
                state,
                self._state(resident) if rounds > _PATIENCE and (rounds >> 1).bit_count() == 1 else b"",
            )
            if not ran or (state and state == before):
                raise resident[0].deadlock(self.block_count - len(self.beginnings) * self.cluster_size)

    def _state(self, resident: list[Cluster]) -> bytes:
        digest = hashlib.sha256()
        for part in (part for cluster in resident for block in cluster.blocks for part in block.state()):
            digest.update(part)
        for tensor in self.tensors.values():
            if tensor.memory.shadow:
                digest.update(tensor.memory.raw.data)
        return digest.digest()

    def _check_limits(self) -> None:
        kernel, chip = self.kernel, self.chip
        grid = [*self.grid, 1, 1][:3]
        ends = [offset + _bytes(buffer) for buffer, offset in kernel.offsets.items()]
        if not max(ends, default=0) <= kernel.shared_bytes <= chip.shared_bytes:
            problem = (
                f"this kernel's buffers do not fit its {kernel.shared_bytes} bytes of shared memory on {chip.name}"
            )
        elif self.cluster_size > (16 if "clusters" in chip.features else 1) or any(
            map(int.__mod__, grid, kernel.cluster)
        ):
            problem = f"{chip.name} cannot launch a grid of {tuple(grid)} blocks in clusters of {kernel.cluster}"
        elif kernel.threads > 1024 or grid[0] >= 1 << 31 or max(grid[1:]) >= 1 << 16:
            problem = f"{chip.name} cannot launch {tuple(grid)} blocks of {kernel.threads} threads"
        else:
            return
        raise CompileError(problem, kernel.span)

    def _watch_memory(self) -> None:
        """Only memory that the kernel writes can have races. A cell is as wide as the narrowest access."""
        memories = {tensor.memory for tensor in self.tensors.values()}
        cells, written = dict.fromkeys(memories, WIDEST), set()
        for buffer, width, writes in itertools.chain.from_iterable(map(_accesses, self.statements)):
            if buffer.scope == "shared":
                self.shared_cell = min(self.shared_cell, width)
            elif buffer.scope == "global":
                tensor = self.tensors.get(buffer.root)
                for memory in [tensor.memory] if tensor else memories:
                    cells[memory] = min(cells[memory], width)
                    written.update([memory] * writes)
        for memory in memories:
            memory.shadow = Shadow(len(memory.raw), cells[memory]) if memory in written else None
            memory.messages.clear()


def _bytes(buffer: ir.Buffer) -> int:
    return buffer.count * (mbarriers.BYTES if buffer.scope == "barrier" else buffer.dtype.bytes)


def _accesses(statement: ir.Statement) -> Iterator[tuple[ir.Buffer, int, bool]]:
    """Each buffer that a statement touches, with the bytes of one access, and whether it writes."""
    for load in walk.loads(walk.expressions(statement)):
        yield load.buffer, load.dtype.bytes, False
    if isinstance(statement, ir.TensorLoad | ir.TensorStore):
        yield statement.map.tensor, statement.map.dtype.bytes, isinstance(statement, ir.TensorStore)
    elif isinstance(statement, ir.Move | ir.Store | ir.Atomic):
        for writes, regions in enumerate(statement.effects()):
            for region in regions:
                yield region.buffer, math.prod(region.extents) * region.buffer.dtype.bytes, bool(writes)


def _queues(statement: ir.Statement) -> tuple[str, ...]:
    """The kinds of column that a statement needs in the clocks."""
    match statement:
        case ir.AsyncMove() | ir.Store(asynchronous=True) | ir.Arrive(after_copies=True):
            return ("copy",)
        case ir.Wait():
            return (statement.queue,)
        case ir.TensorStore():
            return "store", "proxy"
        case ir.TensorLoad() | ir.Wgmma():
            return ("proxy",)
    return ()


def _orders_by_atomics(statement: ir.Statement) -> bool:
    if isinstance(statement, ir.Atomic):
        return statement.order != "relaxed"
    return isinstance(statement, ir.Fence) and statement.kind in ("block", "device", "system")
