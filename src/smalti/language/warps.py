"""What threads do among themselves: barriers, shuffles and votes."""

from collections.abc import Callable
from typing import Any, Literal

from smalti import ir
from smalti.ir import values
from smalti.ir.dtypes import BOOL, INT8, INT32, UINT32
from smalti.language import arithmetic, buffers, convergence, loops, memory, scalars, tracer, vectors
from smalti.language.convergence import EVERY_LANE
from smalti.language.scalars import Number, Value
from smalti.language.tracer import WARP, fail

GROUP = 128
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


def _barrier(scope: Literal["warp", "cluster", "grid"]) -> None:
    _converged("a barrier")
    tracer.emit(ir.Barrier(scope))


def sync_warp(mask: Number = None) -> None:
    """Among only some lanes it adds nothing to the barriers that the compiler puts in."""
    if mask is None or _mask(mask) is None:
        _barrier("warp")


def cluster_sync() -> None:
    _barrier("cluster")


def cluster_arrive() -> None:
    """The blocks meet at the T.cluster_wait that follows."""
    _converged("a barrier")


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
    return None if scalars.is_int(mask) and mask & EVERY_LANE == EVERY_LANE else scalars.convert(mask, UINT32)


def _lanes(mask: Number) -> ir.Expr | None:
    """The lanes that a mask names. The default one names those that get here."""
    return _mask(mask) or convergence.members()


@vectors.lanewise
def _shuffle(kind: Any, value: Number, lane: Number, width: Number, mask: Number) -> Value:
    """A lane whose source is outside its segment, or takes no part, gets its own value."""
    _converged("a shuffle")
    lanes = scalars.static(width, "a shuffle's width", least=1)
    if lanes & (lanes - 1) or lanes > 2 * WARP:
        fail(f"a shuffle cannot have width {lanes}", f"Use a power of two, up to {WARP}.")
    if (named := _mask(mask)) is not None or lanes > WARP or (members := convergence.members()) is None:
        return _exchange(kind, value, lane, lanes, named)
    own, amount = get_lane_idx(), scalars.cast(lane, INT32) % WARP
    first = own - own % lanes
    source = {"index": first + amount % lanes, "xor": own ^ amount, "up": own - amount, "down": own + amount}[kind]
    is_inside = source >= first if kind == "up" else source < first + lanes
    is_present = is_inside & (Value(members) >> source % WARP & 1 != 0)
    return _exchange("index", value, scalars.select(is_present, source, own), WARP, members)


def _exchange(kind: Any, value: Number, lane: Number, width: int, mask: ir.Expr | None) -> Value:
    given = scalars.lift(value)
    result, expr = ir.Var("shuffled", given.type), scalars.convert(given, given.type)
    tracer.emit(ir.Shuffle(result, kind, expr, scalars.convert(lane, INT32), width, mask))
    return Value(result)


def shfl_sync(value: Number, srcLane: Number, width: Number = WARP, mask: Number = EVERY_LANE) -> Value:
    return _shuffle("index", value, srcLane, width, mask)


def shfl_xor(value: Number, delta: Number, width: Number = WARP, mask: Number = EVERY_LANE) -> Value:
    return _shuffle("xor", value, delta, width, mask)


def shfl_down(value: Number, delta: Number, width: Number = WARP, mask: Number = EVERY_LANE) -> Value:
    return _shuffle("down", value, delta, width, mask)


def shfl_up(value: Number, delta: Number, width: Number = WARP, mask: Number = EVERY_LANE) -> Value:
    return _shuffle("up", value, delta, width, mask)


def mask_first(kind: str) -> Callable[..., Value]:
    """A shuffle with its arguments in TVM's order."""
    return lambda mask, value, lane, width, warp_size=WARP: _shuffle(kind, value, lane, width, mask)


def _vote(kind: Any, predicate: Number, mask: Number) -> Value:
    _converged("a vote")
    result = ir.Var("vote", UINT32 if kind == "ballot" else BOOL)
    tracer.emit(ir.Vote(result, kind, scalars.condition(predicate), _lanes(mask)))
    return Value(result)


def any_sync(predicate: Number, mask: Number = EVERY_LANE) -> Value:
    return scalars.cast(_vote("any", predicate, mask), INT32)


def all_sync(predicate: Number, mask: Number = EVERY_LANE) -> Value:
    return scalars.cast(_vote("all", predicate, mask), INT32)


def ballot_sync(predicate: Number, mask: Number = EVERY_LANE) -> Value:
    """One bit for each lane that meets the condition."""
    return scalars.cast(_vote("ballot", predicate, mask), "uint64")


def activemask() -> Value:
    """One bit for each lane that gets here."""
    return ballot_sync(True)


def match_any_sync(value: Number, mask: Number = EVERY_LANE) -> Value:
    """One bit for each lane whose value has the same bits as this lane's. It takes one vote for each of them."""
    given = scalars.lift(value)
    bits = scalars.bind(arithmetic.reinterpret(given, f"uint{given.type.bits}"), "bits")
    same = buffers.temporary("same", UINT32)
    mask = Value(lanes_here) if (lanes_here := _lanes(mask)) else mask
    same.store(mask)
    for place in loops.unroll(given.type.bits).trace():
        is_set = scalars.bind((bits >> scalars.cast(place.named("bit"), bits.type) & 1) != 0, "is_set")
        lanes = _vote("ballot", is_set, mask)
        same.store(same.load() & scalars.select(is_set, lanes, ~lanes))
    return scalars.bind(Value(same.load().expr), "matching")


def match_all_sync(value: Number, mask: Number = EVERY_LANE) -> Value:
    """The mask if all its lanes have the same value, else 0."""
    matching = match_any_sync(value, mask)
    return scalars.select(matching == Value(_lanes(mask) or values.const(EVERY_LANE, UINT32)), matching, 0)


def warp_reduction(combiner: str) -> Callable[[Number], Value]:
    def function(value: Number) -> Value:
        """The values of the warp's lanes that get here, combined, in each of them."""
        _converged("a warp's reduction")
        total, members = scalars.lift(value), convergence.members()
        for distance in (16, 8, 4, 2, 1):
            total = scalars.bind(total, "total")
            if members is None:
                total = scalars.binary(combiner, total, _exchange("xor", total, distance, WARP, None))
            else:
                total = _with_any_partner(combiner, total, distance, members)
        result = tracer.current().let("total", scalars.convert(total, total.type))
        tracer.launch().warp_totals.add(result)
        return Value(result)

    return function


def _with_any_partner(combiner: str, total: Value, distance: int, members: ir.Expr) -> Value:
    """One step of a butterfly with lanes missing. Lanes that are equal modulo twice the distance hold the same sum."""
    period = 2 * distance
    alike = scalars.cast(sum(1 << lane for lane in range(0, WARP, period)), UINT32)
    partners = scalars.bind(Value(members) & alike << (get_lane_idx() ^ distance) % period, "partners")
    source = scalars.select(partners != 0, WARP - 1 - arithmetic.of_bits("clz")(partners), get_lane_idx())
    other = _exchange("index", total, source, WARP, members)
    return scalars.select(partners != 0, scalars.binary(combiner, total, other), total)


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
    convergence.note_return()
    tracer.emit(ir.Jump("return"))
