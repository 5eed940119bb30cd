"""The last step: every tile operation and role becomes per-thread code."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects, resources
from smalti.compiler.analysis.context import Context
from smalti.compiler.lowering import tensor_memory
from smalti.compiler.lowering.loops import lower_parallel
from smalti.compiler.lowering.memory import Flattener, Memory, ThreadGroup
from smalti.compiler.lowering.products import in_whole_warpgroups, lower_gemm, lower_scaled, pins
from smalti.compiler.lowering.reductions import lower_reduce
from smalti.compiler.lowering.scans import lower_scan
from smalti.compiler.lowering.tma import lower_tma
from smalti.compiler.lowering.vectors import LONGEST, vectorise
from smalti.errors import CompileError
from smalti.ir import Body, Statement, Var, build, clusters, index, values, walk


def lower_to_threads(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    memory, width = Memory(kernel, context), context.chip.warp
    warp = Var.ranging("warp", -(-kernel.threads // width))
    body = tuple(_Lowerer(kernel, memory).body(kernel.body, ThreadGroup(kernel.thread, kernel.threads, warp), 0))
    body = Flattener(memory)((*_start(kernel, body, warp, context), *body))
    if warp in walk.free_vars(body):  # a value that came through a shuffle is known to be the same in all lanes
        body = (ir.Shuffle(warp, "index", kernel.thread // width, index.lift(0), width, span=kernel.span), *body)
    offsets = {memory.flat(buffer): offset for buffer, offset in kernel.offsets.items()}
    return replace(kernel, body=body, offsets=offsets, layouts={}, safe_values={})


def _start(kernel: ir.Kernel, body: Body, warp: Var, context: Context) -> Body:
    """One thread initialises the mbarriers, before any thread of the cluster can use them."""
    rows = [buffer for buffer in kernel.offsets if buffer.scope == "barrier"]
    sends = kernel.cluster != (1, 1, 1) and bool(clusters.sent_to(body))  # to blocks that must have started
    if not rows and not walk.contains(body, ir.TmemFree):
        return (ir.Barrier("cluster", span=kernel.span),) * sends
    if not context.chip.mbarriers:
        raise CompileError(f"{context.chip.name} has no mbarriers", rows[0].span, "Use T.sync_threads.")
    maps = dict.fromkeys(each.map for each in walk.statements(body) if isinstance(each, ir.TensorLoad | ir.TensorStore))
    steps: list[Statement] = [
        ir.InitBarrier(ir.Region.at(row, *index.unflatten(position, row.shape)), arrivals)
        for row in rows
        for position, arrivals in enumerate(row.arrivals)
    ]
    steps = [*map(ir.PrefetchMap, maps), *steps, *[ir.Fence("barriers")] * context.chip.clusters]
    is_shared = sends or any(arrive.block is not None for arrive in walk.find(body, ir.Arrive))
    is_shared |= any(load.blocks for load in walk.find(body, ir.TensorLoad))
    is_shared |= any(free.blocks > 1 for free in walk.find(body, ir.TmemFree))
    is_shared |= any(request.multicast for request in walk.find(body, ir.TryCancel))
    everyone = ir.Barrier("cluster" if is_shared and kernel.cluster != (1, 1, 1) else "block")
    meeting = tensor_memory.around_first_barrier(kernel, everyone, warp)
    return walk.located((*build.when(values.equal(kernel.thread, 0), steps), *meeting), kernel.span)


class _Lowerer:
    def __init__(self, kernel: ir.Kernel, memory: Memory) -> None:
        self._kernel, self._memory = kernel, memory
        names = [barrier.name for barrier in walk.find(kernel.body, ir.Barrier) if barrier.name is not None]
        taken = {name for each in names if each.high - each.low < 8 for name in range(each.low, each.high + 1)}
        self._free = [name for name in range(1, memory.chip.named_barriers) if name not in taken]
        if all(each.high - each.low < 8 for each in names):  # the highest name that is used limits the blocks on an SM
            self._free.reverse()
        self._names: dict[tuple[int, int], int] = {}

    def body(self, body: Body, group: ThreadGroup, first: int) -> Iterator[Statement]:
        """`first` is the group's first thread in the block."""
        for is_role, run in itertools.groupby(body, lambda step: isinstance(step, ir.Role)):
            if is_role:
                yield from self._roles([step for step in run if isinstance(step, ir.Role)], group, first)
            else:
                for step in run:
                    group = (
                        replace(group, is_starved=resources.starves(step))
                        if isinstance(step, ir.SetRegisters)
                        else group
                    )
                    yield from walk.located(self._step(step, group, first), step.span)

    def _roles(self, roles: list[ir.Role], group: ThreadGroup, first: int) -> Body:
        """Roles with no thread in common become one if-else chain, the only form in which setmaxnreg takes effect."""
        members: set[int] = set()
        chain: list[ir.Role] = []
        for role in roles:
            threads = range(role.first, role.first + role.count)
            if not members.isdisjoint(threads):
                break
            members.update(threads)
            chain.append(role)
        result: Body = ()
        for role in reversed(chain):
            condition, body = self._role(role, group, first)
            is_rest = role is chain[-1] and len(members) == group.count
            result = walk.located(body if is_rest else build.when(condition, body, result), role.span)
        return result + (self._roles(roles[len(chain) :], group, first) if len(chain) < len(roles) else ())

    def _role(self, role: ir.Role, group: ThreadGroup, first: int) -> tuple[ir.Expr, Body]:
        width = self._memory.chip.warp
        if role.count < width:
            inner = self.body(
                role.body, ThreadGroup(index.lift(0), 1, index.lift(0), group.is_starved), first + role.first
            )
            is_chosen = values.equal(group.thread, role.first)
            if group.elected and role.first % width == 0:
                is_chosen = values.all_of((values.equal(group.warp, role.first // width), group.elected))
            return is_chosen, walk.substitute(tuple(inner), {role.thread: 0})
        start, warp = role.first // width, Var.ranging("warp", role.count // width)
        elected = Var("elected", ir.dtypes.BOOL)  # else ptxas puts a loop around each TMA load of a single lane
        has_lanes = role.is_added and self._memory.chip.tma and any(isinstance(step, ir.Role) for step in role.body)
        own = ThreadGroup(role.thread, role.count, warp, group.is_starved, elected if has_lanes else None)
        body = (*[ir.Elect(elected, span=role.span)] * has_lanes, *self.body(role.body, own, first + role.first))
        used = walk.free_vars(body)
        names = ir.Let(role.thread, group.thread - role.first), ir.Let(warp, group.warp - start)
        return values.within(group.warp, start + role.count // width, start), (
            *(x for x in names if x.var in used),
            *body,
        )

    def _step(self, step: Statement, group: ThreadGroup, first: int) -> Body:
        memory = self._memory
        if isinstance(step, ir.Copy):
            return (
                lower_tma(step, group, memory, lambda: self._barrier(ir.Barrier(span=step.span), group, first))
                if step.via == "tma"
                else lower_parallel(build.as_loop(step), group, memory)
            )
        if isinstance(step, ir.Parallel):
            return lower_parallel(step, group, memory)
        if isinstance(step, ir.TmemLoad | ir.TmemStore):
            return tensor_memory.lower_move(step, group, memory)
        if isinstance(step, ir.TmemArrive | ir.ScaleCopy) or (
            isinstance(step, ir.Gemm | ir.BlackwellGemm) and step.accumulator.buffer.scope == "tmem"
        ):
            return tensor_memory.lower_issue(step, group, memory)
        if isinstance(step, ir.BlackwellGemm):
            return lower_scaled(step, group, memory)
        if isinstance(step, ir.Gemm):
            return lower_gemm(step, group, memory)
        if isinstance(step, ir.Reduce):
            return lower_reduce(step, group, memory)
        if isinstance(step, ir.Scan):
            return lower_scan(step, group, memory)
        if isinstance(step, ir.WaitGroup):
            wait = replace(step, reads=(), writes=())
            if step.queue != "gemm":
                return (wait,)
            return *in_whole_warpgroups([wait], group), *pins(step.reads + step.writes)
        if isinstance(step, ir.Commit) and step.queue == "gemm":
            return in_whole_warpgroups([step], group)
        if isinstance(step, ir.Barrier) and step.scope == "block" and step.name is None:
            return self._barrier(step, group, first)
        if isinstance(step, ir.Barrier) and step.scope == "grid" and effects.has_added_roles(self._kernel.body):
            return (replace(step, name=index.lift(self._name(step, group, first)), threads=group.count),)
        if isinstance(step, ir.SetRegisters) and not memory.chip.set_registers:
            return ()
        if isinstance(step, ir.For) and step.kind == "vector" and not walk.contains(step.body, ir.Jump):
            return self._vector_loop(step)
        if isinstance(step, ir.Store) and step.asynchronous:
            return vectorise((step,), Var.ranging("v", 1), memory)
        return (walk.with_bodies(step, lambda inner: self.body(inner, group, first)),)

    def _vector_loop(self, loop: ir.For) -> Body:
        count = loop.stop - loop.start
        length = min(LONGEST, (divisor := index.divisor(count)) & -divisor) or 1
        lane = Var.ranging("v", length)

        def run(number: ir.Expr) -> Body:
            body = walk.substitute(loop.body, {loop.var: loop.start + number * length + lane})
            return vectorise(body, lane, self._memory)

        return build.repeat("r", count // length, run, "unrolled" if isinstance(count, ir.Const) else "serial")

    def _barrier(self, barrier: ir.Barrier, group: ThreadGroup, first: int) -> Body:
        if group.count == self._kernel.threads:
            return (barrier,)
        if group.count <= self._memory.chip.warp:
            return (ir.Barrier("warp"),) if group.count > 1 else ()
        return (ir.Barrier("block", index.lift(self._name(barrier, group, first)), group.count),)

    def _name(self, barrier: ir.Barrier, group: ThreadGroup, first: int) -> int:
        """The named barrier of a role."""
        if (first, group.count) not in self._names:
            if not self._free:
                raise CompileError(
                    "this kernel needs more named barriers than the chip has", barrier.span, "Use fewer roles."
                )
            self._names[first, group.count] = self._free.pop()
        return self._names[first, group.count]
