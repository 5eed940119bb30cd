"""The kernels of the GPU collectives. `board` and `wire` explain the protocols that they are the steps of.

Each takes its rank's `words`, and does nothing while their STATUS is not 0. Nothing that changes from call to call, or
with the ranks, is an argument, so a captured graph can be replayed.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-incomplete-defs
# mypy: disable-error-code="valid-type,index,attr-defined,operator"
import math
from typing import Any

import smalti.language as T
from smalti import ir
from smalti.language import buffers, scalars, tracer

MOST_RANKS = 64
TILE_BYTES = 8 << 10
BUFFERS = 3
TICKETS = 4096

# The words of a rank. From HISTORY on they hold the contributors of recent calls, or 0 for one that failed.
ROUND, RANK, MASK, SPAN, HELPERS, STATUS, CULPRITS, DIGEST, SKIPPED, PATIENCE, HISTORY = range(11)
WORDS = HISTORY + TICKETS
# The bits of STATUS. The first two are also why a rank's arrival word was closed.
LOST, LATE, DIFFERENT, OUT, HALTED = 1, 2, 4, 8, 16
ARRIVAL = 4
# The words of the page that the host and the device share.
GONE, STATE, CUT, HELD, BEGUN, FINISHED, DIFFERS, PAGE_WORDS = range(8)
OPEN, FROZEN, ENDED = range(3)
# What the loss of a rank does to a round.
TOLERANT, STRICT, OPTIONAL = range(3)

_THREADS = 256
_POLLS_BETWEEN_NOTICES = 32  # the page is much farther away than a peer
_BITS = {"band": "and", "bor": "or", "bxor": "xor"}

Words = T.Tensor((WORDS,), "int64")
Page = T.Tensor((PAGE_WORDS,), "int64")


def _system(operation: Any, operand: Any, value: Any = 0, expected: Any = None, fenced: bool = False) -> Any:
    """An atomic that orders this thread's accesses for all devices and the host."""
    cell = buffers.element_of(operand, "an atomic")
    buffer = cell.tile.buffer
    found, new = ir.Var("seen", buffer.dtype), scalars.convert(value, buffer.dtype)
    old = None if expected is None else scalars.convert(expected, buffer.dtype)
    result = None if operation == "store" else found
    order: Any = "seq_cst" if fenced else {"load": "acquire", "store": "release"}.get(operation, "acq_rel")
    tracer.emit(ir.Atomic(operation, buffer, cell.indices, new, result, order, old, "system"))
    return scalars.Value(found)


def _bit(rank: Any) -> Any:
    return T.cast(1, "int64") << T.cast(rank, "int64")


def _has(mask: Any, rank: Any) -> Any:
    return (mask & _bit(rank)) != 0


def _buffer(words: Any, shift: int) -> Any:
    """Which buffer belongs to the round that lies `shift` after the last one."""
    return T.cast((words[ROUND] + (BUFFERS + shift)) % BUFFERS, "int32")


# Moving data


def _tensors(dtype: str) -> tuple[Any, Any, Any, int]:
    """The length of a plain tensor, its type, the type of all ranks' buffers, and the elements of a tile."""
    size, ranks, tiles = T.dynamic("size", "int64"), T.dynamic("ranks"), T.dynamic("tiles")
    width = TILE_BYTES * 8 // T.dtype(dtype).bits
    return size, T.Tensor((size,), dtype), T.Tensor((ranks, tiles, width), dtype), width


def stage():
    """Copy to this rank's buffer for the next round, from tile `first` on. A buffer has `room` tiles."""
    size, Plain, Stacked, width = _tensors("uint8")

    @T.prim_func
    def stage(source: Plain, stacked: Stacked, words: Words, room: T.int32, first: T.int32):
        with T.Kernel(T.ceildiv(size, width), threads=_THREADS) as block:
            tile = T.alloc_fragment((width,), "uint8")
            if words[STATUS] == 0:
                rank, at = T.cast(words[RANK], "int32"), _buffer(words, 1) * room + first + block
                T.copy(source[block * width], tile)
                T.copy(tile, stacked[rank, at, :])

    return stage


def collect():
    """Copy from a peer's buffer for the last round, or write zeros if it took no part."""
    size, Plain, Stacked, width = _tensors("uint8")

    @T.prim_func
    def collect(target: Plain, stacked: Stacked, words: Words, room: T.int32, first: T.int32, peer: T.int32):
        with T.Kernel(T.ceildiv(size, width), threads=_THREADS) as block:
            tile = T.alloc_fragment((width,), "uint8")
            if words[STATUS] == 0:
                at = _buffer(words, 0) * room + first + block
                T.clear(tile)
                if _has(words[MASK], peer):
                    T.copy(stacked[peer, at, :], tile)
                T.copy(tile, target[block * width])

    return collect


def deliver():
    size, Plain, _, width = _tensors("uint8")

    @T.prim_func
    def deliver(target: Plain, source: Plain, words: Words):
        with T.Kernel(T.ceildiv(size, width), threads=_THREADS) as block:
            tile = T.alloc_fragment((width,), "uint8")
            if words[STATUS] == 0:
                T.copy(source[block * width], tile)
                T.copy(tile, target[block * width])

    return deliver


def _accumulator(dtype: str, operation: str) -> str:
    """As on the CPU. Only a sum of integers is ever divided, so only it needs a wider type."""
    if "float" in dtype:
        return "float64" if dtype == "float64" else "float32"
    return dtype if operation != "sum" else dtype.rstrip("0123456789") + ("32" if T.dtype(dtype).bits < 32 else "64")


def _identity(operation: str, dtype: str) -> Any:
    if operation in ("min", "max") and "float" in dtype:
        return math.inf if operation == "min" else -math.inf
    if operation in ("min", "max"):
        return T.max_value(dtype) if operation == "min" else T.min_value(dtype)
    zero = -0.0 if "float" in dtype else 0
    return {"product": 1, "band": T.bitwise_not(T.cast(0, dtype)) if "int" in dtype else 0}.get(operation, zero)


def _combine(operation: str, left: Any, right: Any) -> Any:
    if operation in ("min", "max"):
        return T.if_then_else((left < right if operation == "min" else left > right) | (left != left), left, right)
    if operation in _BITS:
        return getattr(T, f"bitwise_{_BITS[operation]}")(left, right)
    return left + right if operation == "sum" else left * right


@T.macro
def _reduce_tile(stacked, words, at, operation, average, result):
    """Always in the order of the ranks, so the bits do not depend on who does it."""
    wide = _accumulator(str(result.dtype), operation)
    total = T.alloc_fragment(result.shape, wide)
    mask = words[MASK]
    T.fill(total, _identity(operation, wide))
    for peer in T.serial(stacked.shape[0]):
        if _has(mask, peer):
            T.copy(stacked[peer, at, :], result)
            for i in T.Parallel(result.shape[0]):
                total[i] = _combine(operation, total[i], T.cast(result[i], wide))
    if operation == "sum" and average != 0:
        count = T.cast(T.popcount(mask), wide)
        for i in T.Parallel(result.shape[0]):
            total[i] = T.ieee_fdiv(total[i], count) if "float" in wide else T.truncdiv(total[i], count)
    T.copy(total, result)


def reduce(dtype: str, operation: str):
    """Reduce the contributors' buffers for the last round."""
    size, Plain, Stacked, width = _tensors(dtype)

    @T.prim_func
    def reduce(target: Plain, stacked: Stacked, words: Words, room: T.int32, first: T.int32, average: T.int32):
        with T.Kernel(T.ceildiv(size, width), threads=_THREADS) as block:
            tile = T.alloc_fragment((width,), dtype)
            if words[STATUS] == 0:
                _reduce_tile(stacked, words, _buffer(words, 0) * room + first + block, operation, average, tile)
                T.copy(tile, target[block * width])

    return reduce


def reduce_share(dtype: str, operation: str):
    """Reduce this rank's share of `count` tiles, into its buffer for the next round."""
    _, _, Stacked, width = _tensors(dtype)

    @T.prim_func
    def reduce_share(stacked: Stacked, words: Words, room: T.int32, count: T.int32, average: T.int32):
        with T.Kernel(count, threads=_THREADS) as block:
            tile = T.alloc_fragment((width,), dtype)
            rank = T.cast(words[RANK], "int32")
            if words[STATUS] == 0 and block % T.cast(words[SPAN], "int32") == rank:
                _reduce_tile(stacked, words, _buffer(words, 0) * room + block, operation, average, tile)
                at = _buffer(words, 1) * room + block
                T.copy(tile, stacked[rank, at, :])

    return reduce_share


def gather_shares(dtype: str, operation: str):
    """Copy each tile from the rank that reduced it. If that rank is gone, reduce it here."""
    size, Plain, Stacked, width = _tensors(dtype)

    @T.prim_func
    def gather_shares(target: Plain, stacked: Stacked, words: Words, room: T.int32, average: T.int32):
        with T.Kernel(T.ceildiv(size, width), threads=_THREADS) as block:
            tile = T.alloc_fragment((width,), dtype)
            if words[STATUS] == 0:
                owner, at = block % T.cast(words[SPAN], "int32"), _buffer(words, 0) * room + block
                if _has(words[HELPERS], owner):
                    T.copy(stacked[owner, at, :], tile)
                else:
                    _reduce_tile(stacked, words, _buffer(words, -1) * room + block, operation, average, tile)
                T.copy(tile, target[block * width])

    return gather_shares


# Agreeing within a host


@T.macro
def _await_arrival(flags, words, page, peer, goal, outcome):
    """A compare-and-swap that loses has seen news, so this ends within the patience."""
    waiting: Any = T.alloc_var("bool", init=True)
    polls: Any = T.alloc_var("int64")
    while waiting:
        seen = _system("load", flags[peer, 0])
        polls += 1
        if seen >= goal:
            waiting = False
        elif seen % ARRIVAL != 0:
            outcome[peer], waiting = T.cast(seen % ARRIVAL, "int32"), False
        elif polls % _POLLS_BETWEEN_NOTICES == 0:
            gone = _system("load", page[GONE])
            if _has(gone, words[RANK]):
                outcome[peer], waiting = OUT, False
            elif _has(gone, peer):
                _system("cas", flags[peer, 0], seen + LOST, seen)
            elif polls >= words[PATIENCE]:
                _system("cas", flags[peer, 0], seen + LATE, seen)


def gate():
    """End a round: arrive, and learn who else has. A rank's flags are an arrival word and a digest per buffer."""
    ranks, pitch = T.dynamic("ranks"), T.dynamic("pitch", "int64")
    Flags = T.StridedTensor((ranks, 1 + BUFFERS), (pitch, 1), "int64")

    @T.prim_func
    def gate(flags: Flags, words: Words, page: Page, digest: T.int64, needs: T.int64, kind: T.int32, ticket: T.int32):
        with T.Kernel(1, threads=MOST_RANKS):
            thread = T.get_thread_binding()
            outcome = T.alloc_shared((MOST_RANKS,), "int32")
            status, mask, rank = words[STATUS], words[MASK], T.cast(words[RANK], "int32")
            goal, place = (words[ROUND] + 1) * ARRIVAL, 1 + _buffer(words, 1)
            outcome[thread] = 0
            if status == 0 and thread == rank:
                _system("store", flags[rank, place], digest)
                _system("cas", flags[rank, 0], goal, goal - ARRIVAL)
            T.sync_threads()
            if status == 0 and _has(mask, thread):
                _await_arrival(flags, words, page, thread, goal, outcome)
                if outcome[thread] == 0 and _system("load", flags[thread, place]) != digest:
                    outcome[thread] = DIFFERENT
            T.sync_threads()
            if thread == 0:
                if status == 0:
                    _conclude(words, outcome, ranks, digest, needs, kind)
                else:
                    words[SKIPPED] = 1
                words[HISTORY + ticket] = T.if_then_else(words[STATUS] == 0, words[MASK], 0)

    return gate


@T.macro
def _conclude(words, outcome, ranks, digest, needs, kind):
    faults: Any = T.alloc_var("int32")
    absent: Any = T.alloc_var("int64")
    for peer in T.serial(ranks):
        faults |= outcome[peer]
        if outcome[peer] & (LOST | LATE | OUT) != 0:
            absent |= _bit(peer)
    present = words[MASK] & ~absent
    words[ROUND] += 1
    if kind == OPTIONAL:
        words[HELPERS] = present
    else:
        if kind == TOLERANT and _has(present, words[RANK]):
            faults, absent = faults & ~LOST, T.if_then_else(faults & LATE != 0, absent, 0)
        if needs & ~present != 0 and faults == 0:
            faults, absent = LOST, needs & ~present
        words[MASK], words[STATUS], words[CULPRITS], words[DIGEST] = present, faults, absent, digest


# Agreeing across hosts. `votes` has a word from each rank, of which this rank's is number RANK.


def _votes() -> Any:
    return T.Tensor((T.dynamic("ranks"),), "int64")


def begin():
    Votes = _votes()

    @T.prim_func
    def begin(votes: Votes, words: Words, page: Page, digest: T.int64):
        with T.Kernel(1, threads=1):
            words[ROUND] += 1
            votes[words[RANK]] = digest
            if words[STATUS] == 0:
                words[DIGEST] = digest
            _system("store", page[BEGUN], words[ROUND])

    return begin


def compare():
    """Tell the host if the ranks made different calls, since only it can stop the transfers that are queued."""
    Votes = _votes()

    @T.prim_func
    def compare(votes: Votes, words: Words, page: Page):
        with T.Kernel(1, threads=1):
            for peer in T.serial(votes.shape[0]):
                if votes[peer] != votes[words[RANK]]:
                    _system("store", page[DIFFERS], 1)

    return compare


def hold():
    """Tell the host that the result is here. Vote for the round only if the host will report that to the next view."""
    Votes = _votes()

    @T.prim_func
    def hold(votes: Votes, words: Words, page: Page, was_queued: T.int32):
        with T.Kernel(1, threads=1):
            votes[words[RANK]] = 0
            polls: Any = T.alloc_var("int64", init=T.if_then_else(was_queued != 0, words[PATIENCE], 0))
            while polls > 0:
                state = _system("load", page[STATE])
                polls -= 1
                if state == ENDED or _system("load", page[DIFFERS]) != 0:
                    polls = 0
                elif state == OPEN:
                    _system("store", page[HELD], words[ROUND])
                    if _system("load", page[STATE], fenced=True) == OPEN:
                        votes[words[RANK]], polls = words[ROUND], 0

    return hold


def decide():
    """A round stands if all have voted for it, or if the view that ends the wire says that all survivors hold it."""
    Votes = _votes()

    @T.prim_func
    def decide(votes: Votes, words: Words, page: Page, members: T.int64, needs: T.int64, ticket: T.int32):
        with T.Kernel(1, threads=1):
            agreed: Any = T.alloc_var("bool", init=_system("load", page[STATE]) != ENDED)
            for peer in T.serial(votes.shape[0]):
                agreed = agreed and votes[peer] == words[ROUND]
            polls: Any = T.alloc_var("int64", init=T.if_then_else(agreed, 0, words[PATIENCE]))
            fault: Any = T.alloc_var("int64", init=T.if_then_else(agreed, 0, OUT))
            while polls > 0:
                polls -= 1
                if _system("load", page[STATE]) == ENDED:
                    fault, polls = T.if_then_else(_system("load", page[CUT]) >= words[ROUND], 0, HALTED), 0
            if words[STATUS] != 0:
                words[SKIPPED] = 1
            elif fault != 0:
                words[STATUS] = fault
            elif needs & ~members != 0:
                words[STATUS], words[CULPRITS] = LOST, needs & ~members
            words[HISTORY + ticket] = T.if_then_else(words[STATUS] == 0, members, 0)
            _system("store", page[FINISHED], words[ROUND])

    return decide


PLAIN = {program.__name__: program for program in (stage, collect, deliver, gate, begin, compare, hold, decide)}
REDUCING = {program.__name__: program for program in (reduce, reduce_share, gather_shares)}
