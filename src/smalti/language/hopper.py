"""Explicit asynchrony: roles, mbarriers, TMA, cp.async and products that do not wait."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from smalti import ir
from smalti.ir import index, values
from smalti.ir.dtypes import INT32, UINT64
from smalti.language import buffers, copies, hints, loops, operations, scalars, tracer
from smalti.language.branches import Branch
from smalti.language.buffers import UNNAMED, Tile
from smalti.language.operations import GemmWarpPolicy
from smalti.language.scalars import Number, Value
from smalti.language.tracer import WARP, fail
from smalti.language.warps import GROUP

_MOST_ARRIVALS = (1 << 20) - 1


class ws:
    """`with T.ws(g, ...):` runs its body in those groups of 128 threads only."""

    def __init__(self, *groups: int) -> None:
        thread = tracer.launch().thread
        runs: list[list[int]] = []
        for group in sorted({scalars.static(group, "a group's number", least=0) for group in groups}):
            if group * GROUP > thread.high:
                fail(f"a block of {thread.high + 1} threads has no group {group}", f"Launch {(group + 1) * GROUP}.")
            if runs and runs[-1][1] == group:
                runs[-1][1] += 1
            else:
                runs.append([group, group + 1])
        self._condition = values.any_of(values.within(thread, stop * GROUP, start * GROUP) for start, stop in runs)
        if not groups:
            fail("T.ws needs a group", "Write T.ws(0) for the first 128 threads.")

    def __enter__(self) -> None:
        self._branch = Branch(Value(self._condition))
        self._branch.then()

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._branch.end()


class Barriers(Tile):
    """A row of mbarriers. Indexing it gives one of them, which is no number."""

    def __getitem__(self, key: Any) -> buffers.Slice:
        return self.part(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        fail("an mbarrier cannot be assigned", "Use T.barrier_arrive and T.barrier_wait.")


def alloc_barrier(arrive_count: Number | Sequence[Number]) -> Barriers:
    """One mbarrier for each count, whose phases end after that many arrivals."""
    counts = arrive_count if isinstance(arrive_count, tuple | list) else [arrive_count]
    arrivals = tuple(scalars.static(count, "a barrier's count of arrivals", least=1) for count in counts)
    if not arrivals or max(arrivals) > _MOST_ARRIVALS:
        fail(f"mbarriers cannot count {list(arrivals)}", f"Give at least one count, each at most {_MOST_ARRIVALS}.")
    shape = (index.lift(len(arrivals)),)
    return Barriers(ir.Buffer(UNNAMED, UINT64, shape, "barrier", tracer.here(), arrivals=arrivals))


def alloc_cluster_barrier(arrive_count: Number | Sequence[Number]) -> Barriers:
    """T.alloc_barrier. In a kernel whose pairs of blocks multiply as one, T.tma_copy reports to the first block's."""
    barriers = alloc_barrier(arrive_count)
    tracer.launch().cluster_barriers.add(barriers.buffer)
    return barriers


def barrier_of(operand: Any) -> ir.Region:
    part = operand.whole() if isinstance(operand, Tile) else operand
    if not (isinstance(part, buffers.Slice) and isinstance(part.tile, Barriers)):
        fail(f"{scalars.describe(operand)} is not an mbarrier", "Pass one from T.alloc_barrier.")
    return ir.Region.at(part.tile.buffer, *part.box().start)


def mbarrier_arrive(mbarrier: Any, cta_id: Number = None) -> None:
    """Each thread that gets here arrives once, at its own block's barrier or at that of a block of the cluster."""
    tracer.emit(ir.Arrive(barrier_of(mbarrier), None if cta_id is None else scalars.as_index(cta_id)))


def mbarrier_wait_parity(mbarrier: Any, parity: Number) -> None:
    """Wait for the end of the phase of this parity. The first is 0; on a fresh barrier, 1 passes."""
    tracer.emit(ir.MbarrierWait(barrier_of(mbarrier), scalars.as_index(parity, "a parity") % 2))


def mbarrier_expect_tx(mbarrier: Any, tx: Number) -> None:
    tracer.emit(ir.ExpectTx(barrier_of(mbarrier), scalars.convert(tx, INT32)))


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Number) -> None:
    mbarrier_expect_tx(mbarrier, tx)
    mbarrier_arrive(mbarrier)


def cp_async_barrier_noinc(barrier: Any) -> None:
    """Each thread arrives once its asynchronous copies have landed."""
    tracer.emit(ir.Arrive(barrier_of(barrier), after_copies=True))


def _between(name: str, src: Any, dst: Any, *routes: tuple[str, str]) -> tuple[buffers.Slice, buffers.Slice]:
    source, target = buffers.part_of(src, f"the source of {name}"), buffers.part_of(dst, f"the target of {name}")
    if (route := (source.tile.buffer.scope, target.tile.buffer.scope)) not in routes:
        fail(f"{name} cannot copy from {route[0]} to {route[1]} memory", "Use T.copy.")
    return source, target


def tma_copy(
    src: Any,
    dst: Any,
    barrier: Any = None,
    *,
    cluster_mask: int | None = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Start a load that `barrier` expects, neither arriving nor waiting; or a store that T.tma_store_wait awaits."""
    source, target = _between("T.tma_copy", src, dst, ("global", "shared"), ("shared", "global"))
    hints.refuse(annotations, "dst_block", "emit_arrive")
    cluster_mask = hints.keyword(annotations, "cluster_mask", cluster_mask)
    loads = target.tile.buffer.scope == "shared"
    if loads and barrier is None:
        fail("a load by T.tma_copy needs a barrier", "Pass barrier=, or use T.copy.")
    blocks = math.prod(tracer.launch().cluster) if cluster_mask else 1
    if cluster_mask and (not loads or cluster_mask != (1 << blocks) - 1):
        fail("a multicast must be a load for every block of the cluster", f"Use cluster_mask={(1 << blocks) - 1}.")

    def start() -> None:
        if (
            not copies.move(source, target, "tma", barrier_of(barrier) if loads else None, multicast=blocks)
            and not loads
        ):
            tracer.emit(ir.Commit("store"))

    if (group := hints.keyword(annotations, "leader_scope_threads", leader_scope_threads)) is None:
        start()
    else:
        _by_each_group(scalars.static(group, "leader_scope_threads", least=1), start)


def _by_each_group(size: int, operation: Callable[[], None]) -> None:
    """Each group of threads runs a tile operation of its own, on the operands that its first thread names."""
    trace, thread = tracer.current(), tracer.launch().thread
    if size % WARP:
        fail(f"leader_scope_threads cannot be {size}", f"Use a multiple of {WARP}.")
    _, body = trace.collect(operation)
    lets = [each for each in body if isinstance(each, ir.Let)]
    trace.emit(*lets)
    for first in range(0, thread.high + 1, size):
        own = ir.walk.substitute(tuple(each for each in body if each not in lets), {thread: first})
        trace.emit(*ir.build.when(values.within(thread, first + size, first), own))


def async_copy(
    src: Any, dst: Any, *, coalesced_width: int | None = None, annotations: Any = None, loop_layout: Any = None
) -> None:
    """Start a copy from global to shared memory, as one group for T.ptx_wait_group."""
    copies.move(*_between("T.async_copy", src, dst, ("global", "shared")), "async", layout=loop_layout)
    ptx_commit_group()


def ptx_cp_async(dst_ptr: Any, src_ptr: Any, num_elems: int, predicate: Number = None) -> None:
    """Each thread starts to copy a run of elements; zeros where the predicate fails."""
    source, target = _between("T.ptx_cp_async", src_ptr, dst_ptr, ("global", "shared"))
    out_of, into = source.box().start, target.box().start
    wanted = ir.TRUE if predicate is None else scalars.without_loads(scalars.condition(predicate))

    def step(point: copies.Point) -> ir.Body:
        value = source.tile.loaded(buffers.along(out_of, *point))
        chosen = values.select(wanted, value, values.const(0, value.dtype))
        return target.tile.stored(buffers.along(into, *point), chosen, asynchronous=True)

    loops.spread((index.lift(scalars.static(num_elems, "num_elems", least=1)),), step, alone=True)


def ptx_commit_group() -> None:
    tracer.emit(ir.Commit("copy"))


def _wait(queue: Any, pending: Number, landed: bool = False) -> None:
    tracer.emit(
        ir.WaitGroup(queue, scalars.static(pending, "the number of groups left in flight", least=0), landed=landed)
    )


def ptx_wait_group(num: int) -> None:
    _wait("copy", num)


def tma_store_arrive() -> None:
    tracer.emit(ir.Commit("store"))


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Wait until at most this many stores have not read their tiles, or unless `read`, not reached their tensors."""
    _wait("store", count, landed=not read)


def wait_wgmma(id: int) -> None:
    """Wait until at most this many products are unfinished."""
    _wait("gemm", id)


def wgmma_gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Number = False,
    annotations: Any = None,
) -> None:
    """Start T.gemm. It owns its operands until T.wait_wgmma covers it."""
    operations.product((A, B, C), (transpose_A, transpose_B), policy, clear_accum, ieee=False, wait=False)


def fence_proxy_async() -> None:
    tracer.emit(ir.Fence("proxy"))


def set_max_nreg(reg_count: int, is_inc: int) -> None:
    """Change this group's registers per thread."""
    count = scalars.static(reg_count, "a count of registers")
    if count % 8 or not 24 <= count <= 256:
        fail(f"a thread cannot be given {count} registers", "Use a multiple of 8 from 24 to 256.")
    tracer.emit(ir.SetRegisters(count, bool(is_inc)))


def inc_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, 1)


def dec_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, 0)
