"""What threads do among themselves: barriers, shuffles and votes."""

from collections.abc import Callable
from typing import Any, Literal

from smalti import ir
from smalti.ir.dtypes import BOOL, INT8, INT32, UINT32
from smalti.language import arithmetic, buffers, loops, memory, scalars, tracer
from smalti.language.scalars import Number, Value
from smalti.language.tracer import fail

WARP = 32
GROUP = 128
_EVERY_LANE = 0xFFFFFFFF
_NAMED_BARRIERS = 16


def _converged(operation: str) -> None:
    if tracer.current().parallel:
        fail(f"{operation} cannot be inside T.Parallel, whose steps run on any thread", "Move it out of the loop.")


def _named_barrier(barrier_id: Number, count: Number, wait: bool) -> None:
    name, block = scalars.without_loads(scalars.as_index(barrier_id)), tracer.launch().thread.high + 1
    threads = block if count is None else scalars.static(count, "a barrier's count of threads", least=1)
    if name.low >= _NAMED_BARRIERS or name.high < 0:
        fail(f"there is no barrier {barrier_id}", f"Barriers are numbered 0 to {_NAMED_BARRIERS - 1}.")
    if count is not None and (threads % WARP or threads > block + -block % WARP):
        fail(f"a barrier cannot count {threads} of {block} threads", f"Count whole warps of {WARP}, within the block.")
    tracer.emit(ir.Barrier("block", name, threads, wait))


def sync_threads(barrier_id: Number = None, arrive_count: Number = None) -> None:
    """Wait for the other threads of the block, or for `arrive_count` of them at a numbered barrier."""
    if barrier_id is None and arrive_count is None:
        if not tracer.current().parallel:  # the steps of a parallel loop are independent
            tracer.emit(ir.Barrier(is_bare=True))
    else:
        _converged("a numbered barrier")
        _named_barrier(0 if barrier_id is None else barrier_id, arrive_count, wait=True)


def named_barrier_arrive(barrier_id: Number, thread_count: Number) -> None:
    _named_barrier(barrier_id, thread_count, wait=False)


def _barrier(among: Literal["warp", "cluster", "grid"]) -> None:
    _converged("a barrier")
    tracer.emit(ir.Barrier(among))


def sync_warp(mask: Number = None) -> None:
    if mask is not None and _mask(mask) is not None:
        fail(
            "T.sync_warp cannot wait for only some lanes", "Call it with no mask, where all lanes of the warp reach it."
        )
    _barrier("warp")


def cluster_sync() -> None:
    _barrier("cluster")


def sync_grid() -> None:
    """Wait for every block. They must all fit on the device at once."""
    _barrier("grid")


def syncthreads_count(predicate: Number) -> Value:
    """Wait for the block, and count its threads that meet the condition."""
    _converged("a barrier")
    met, total = scalars.bind(scalars.lift(predicate), "met"), memory.alloc_shared(1, INT32)
    total.take_name("count")
    place = total.whole().indices
    tracer.emit(
        ir.build.fill(ir.Region.whole(total.buffer), ir.index.lift(0)),
        *ir.build.when(scalars.condition(met), [ir.Atomic("add", total.buffer, place, ir.index.lift(1))]),
        ir.Barrier(),
    )
    return scalars.bind(Value(total.loaded(place)), "count")


def syncthreads_or(predicate: Number) -> Value:
    return scalars.cast(syncthreads_count(predicate) != 0, INT32)


def syncthreads_and(predicate: Number) -> Value:
    return 1 - syncthreads_or(~Value(scalars.condition(predicate)))


def get_lane_idx(warp_size: Number = None) -> Value:
    return Value(tracer.launch().thread) % (warp_size or WARP)


def get_warp_idx(warp_size: Number = None) -> Value:
    return Value(tracer.launch().thread) // (warp_size or WARP)


def get_warp_group_idx(warp_size: Number = None, warps_per_group: Number = None) -> Value:
    return get_warp_idx(warp_size) // (warps_per_group or GROUP // WARP)


def shuffle_elect(thread_extent: int) -> Value:
    """True in one thread of every `thread_extent`, or of the block if that is 0."""
    thread = Value(tracer.launch().thread)
    return scalars.compare("eq", thread % thread_extent if thread_extent else thread, 0)


def _mask(mask: Number) -> ir.Expr | None:
    return None if type(mask) is int and mask & _EVERY_LANE == _EVERY_LANE else scalars.convert(mask, UINT32)


def _shuffle(kind: Any, value: Number, lane: Number, width: Number, mask: Number) -> Value:
    _converged("a shuffle")
    lanes = scalars.static(width, "a shuffle's width", least=1)
    if lanes & (lanes - 1) or lanes > 2 * WARP:
        fail(f"a shuffle cannot have width {lanes}", f"Use a power of two, up to {WARP}.")
    given = scalars.lift(value)
    result = ir.Var("shuffled", given.type)
    expr = scalars.convert(given, given.type)
    tracer.emit(ir.Shuffle(result, kind, expr, scalars.convert(lane, INT32), lanes, _mask(mask)))
    return Value(result)


def shfl_sync(value: Number, srcLane: Number, width: Number = WARP, mask: Number = _EVERY_LANE) -> Value:
    return _shuffle("index", value, srcLane, width, mask)


def shfl_xor(value: Number, delta: Number, width: Number = WARP, mask: Number = _EVERY_LANE) -> Value:
    return _shuffle("xor", value, delta, width, mask)


def shfl_down(value: Number, delta: Number, width: Number = WARP, mask: Number = _EVERY_LANE) -> Value:
    return _shuffle("down", value, delta, width, mask)


def shfl_up(value: Number, delta: Number, width: Number = WARP, mask: Number = _EVERY_LANE) -> Value:
    return _shuffle("up", value, delta, width, mask)


def mask_first(kind: str) -> Callable[..., Value]:
    """A shuffle with its arguments in TVM's order."""
    return lambda mask, value, lane, width, warp_size=WARP: _shuffle(kind, value, lane, width, mask)


def _vote(kind: Any, predicate: Number, mask: Number) -> Value:
    _converged("a vote")
    result = ir.Var("vote", UINT32 if kind == "ballot" else BOOL)
    tracer.emit(ir.Vote(result, kind, scalars.condition(predicate), _mask(mask)))
    return Value(result)


def any_sync(predicate: Number, mask: Number = _EVERY_LANE) -> Value:
    return scalars.cast(_vote("any", predicate, mask), INT32)


def all_sync(predicate: Number, mask: Number = _EVERY_LANE) -> Value:
    return scalars.cast(_vote("all", predicate, mask), INT32)


def ballot_sync(predicate: Number, mask: Number = _EVERY_LANE) -> Value:
    """One bit for each lane that meets the condition."""
    return scalars.cast(_vote("ballot", predicate, mask), "uint64")


def match_any_sync(value: Number, mask: Number = _EVERY_LANE) -> Value:
    """One bit for each lane whose value has the same bits as this lane's. It takes one vote for each of them."""
    given = scalars.lift(value)
    bits = scalars.bind(arithmetic.reinterpret(given, f"uint{given.type.bits}"), "bits")
    same = buffers.temporary("same", UINT32)
    same.store(mask)
    for place in loops.unroll(given.type.bits).trace():
        is_set = scalars.bind((bits >> scalars.cast(place.named("bit"), bits.type) & 1) != 0, "is_set")
        lanes = _vote("ballot", is_set, mask)
        same.store(same.load() & scalars.select(is_set, lanes, ~lanes))
    return scalars.bind(Value(same.load().expr), "matching")


def match_all_sync(value: Number, mask: Number = _EVERY_LANE) -> Value:
    """The mask if all its lanes have the same value, else 0."""
    matching = match_any_sync(value, mask)
    return scalars.select(matching == scalars.cast(mask, UINT32), matching, 0)


def warp_reduction(combiner: str) -> Callable[[Number], Value]:
    def function(value: Number) -> Value:
        """The values of all the warp's lanes, combined, in each of them."""
        total = scalars.lift(value)
        for distance in (16, 8, 4, 2, 1):
            total = scalars.bind(total, "total")
            total = scalars.binary(combiner, total, shfl_xor(total, distance))
        return total

    return function


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Add the dot product of the four int8 that start at A and at B to the int32 C."""
    left, right, total = (buffers.part_of(operand, "an argument of T.dp4a") for operand in (A, B, C))
    kinds = [part.tile.buffer.dtype for part in (left, right, total)]
    if kinds != [INT8, INT8, INT32]:
        fail(f"T.dp4a takes int8, int8 and int32, not {', '.join(map(str, kinds))}", "Check the buffers' dtypes.")

    def item(part: buffers.Slice, offset: int) -> Value:
        return scalars.cast(Value(part.tile.read(buffers.along(part.indices, offset))), INT32)

    total.tile.write(total.indices, sum((item(left, at) * item(right, at) for at in range(4)), total.load()))


def loop_break() -> None:
    loops.jump("break")


def thread_return() -> None:
    """End this thread."""
    _converged("T.thread_return")
    tracer.emit(ir.Jump("return"))
