"""Drawing a token from each row of logits, with no sort.

top-k and top-p each keep the logits from some cutoff up. That is found a digit at a time, from histograms of the
logits' bits, in those short pieces of the row whose largest logits show that they matter. The draw inverts the
cumulative distribution: first of the chunks of a row, then within one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import smalti.language as T
from smalti.kernel.jit import jit
from smalti.ops.programs.common import EXACT, Number, Tile, power_of_two, size
from smalti.ops.programs.softmax import LEAST

_CHUNK, _THREADS = 1024, 128
_SWEEP, _SWEEP_THREADS = 16384, 1024
_DIGITS = (21, 11), (10, 11), (0, 10)  # the lowest bit of each, and its bits
_BINS, _BINS_FOR_A_UNIT = 2048, 64
_SHORTEST_PIECE, _MOST_PIECES = 32, 4096
_WHOLE = 2.0**30  # probabilities are summed as integers, which come out the same in any order


def _finite(logit: Number) -> Number:
    return T.clamp(T.float32(logit), LEAST, -LEAST)  # NaN becomes the least


def _key(value: Number) -> Number:
    """An unsigned integer with the order of the floats."""
    bits = T.reinterpret(value, "uint32")
    return T.if_then_else(value < 0, ~bits, bits | T.uint32(1 << 31))


class _Search:
    """A block's search for the cutoffs of a row. `tops` has the largest logit of each of its pieces."""

    def __init__(self, logits: Tile, tops: Tile, row: Number, piece: int) -> None:
        self._logits, self._tops, self._row, self._piece = logits, tops, row, piece
        self._pieces = -(-logits.shape[1] // piece)
        self._listed, self._count = T.alloc_shared((self._pieces,), "int32"), T.alloc_shared((1,), "int32")
        self._sums, self._found = T.alloc_shared((_BINS,), "int32"), T.alloc_shared((3,), "int32")

    @T.macro
    def _reach(self, wanted: Callable[[Number], Number]) -> tuple[Number, Number, Number]:
        """The highest bin from which the histogram adds up to `wanted(its total)`.

        Also what that bin must give, and what it has beyond that.
        """
        sums, found = self._sums, self._found
        T.cumsum(sums, reverse=True)
        target = T.clamp(wanted(sums[0]), 1, sums[0])
        for digit in T.Parallel(_BINS):
            above = T.if_then_else(digit + 1 < _BINS, sums[T.min(digit + 1, _BINS - 1)], 0)
            if above < target <= sums[digit]:
                found[0], found[1], found[2] = digit, target - above, sums[digit] - target
        digit, left, excess = found[0], found[1], found[2]
        return digit, left, excess

    @T.macro
    def list_pieces(self, highest: Number, weight: Callable[[Number], Number], wanted: Number) -> None:
        """Those with the highest tops, whose weights alone add up to `wanted`. So the cutoff is in one of them."""
        digits = T.alloc_fragment((power_of_two(self._pieces),), "int32")
        T.clear(self._sums)
        T.clear(self._count)
        for i in T.Parallel(*digits.shape):
            top = self._tops[self._row, i]
            digits[i] = _BINS - 1 - T.int32(T.clamp((highest - top) * _BINS_FOR_A_UNIT, 0, _BINS - 1))
            if i < self._pieces:
                T.atomic_add(self._sums[digits[i]], weight(top))
        lowest = self._reach(lambda total: wanted)[0]
        for i in T.Parallel(*digits.shape):
            if i < self._pieces and digits[i] >= lowest:
                self._listed[T.atomic_add(self._count[0], 1, return_prev=True)] = i

    @T.macro
    def _sweep(self, visit: Callable[[Number], None]) -> None:
        """Show `visit` each logit of the listed pieces."""
        piece, run = self._piece, min(_SWEEP // self._piece, power_of_two(self._pieces))
        tile, starts = T.alloc_fragment((run, piece), self._logits.dtype), T.alloc_fragment((run,), "int32")
        count = self._count[0]
        for step in T.serial((count + run - 1) // run):
            for i in T.Parallel(run):
                starts[i] = T.if_then_else(step * run + i < count, self._listed[step * run + i], self._pieces)
            for i, j in T.Parallel(run, piece):
                tile[i, j] = self._logits[self._row, starts[i] * piece + j]
            for i, j in T.Parallel(run, piece):
                if starts[i] * piece + j < self._logits.shape[1]:
                    visit(_finite(tile[i, j]))

    @T.macro
    def raise_cutoff(self, cutoff: T.Ref, weight: Callable[[Number], Number], wanted: Any) -> Number:
        """To the highest key from which the integer weights add up to `wanted(their total)`. Gives by how much more."""
        prefix, left, excess = T.alloc_var("uint32"), T.alloc_var("int32"), T.alloc_var("int32")

        @T.macro
        def count(low: int, bits: int, value: Number) -> None:
            key = _key(value)
            if key >= cutoff and (low + bits == 32 or (key ^ prefix) >> low + bits == 0):
                if (amount := weight(value)) > 0:
                    T.atomic_add(self._sums[T.int32(key >> low) & (1 << bits) - 1], amount)

        def rest(total: Number) -> Number:
            return left

        for low, bits in _DIGITS[: 3 if self._logits.dtype == "float32" else 2]:
            T.clear(self._sums)
            self._sweep(partial(count, low, bits))
            digit, left, excess = self._reach(wanted if low + bits == 32 else rest)
            prefix |= T.uint32(digit) << low
        cutoff = T.max(cutoff, prefix)
        return excess


@T.macro
def _invert(weights: Tile, fraction: Number) -> tuple[Number, Number]:
    """The place where this fraction of the weights' sum is reached, and how far into its own weight. Never one of 0."""
    (count,) = weights.shape
    sums, found = T.alloc_shared((count,), "float32"), T.alloc_fragment((1,), "int32")
    ranks = T.alloc_fragment((count,), "int32")
    T.cumsum(weights, sums)
    target = fraction * sums[count - 1]
    for i in T.Parallel(count):  # the first that is past the target, or else the last
        ranks[i] = T.if_then_else(weights[i] > 0, T.if_then_else(sums[i] > target, i, 2 * count - 1 - i), 2 * count - 1)
    T.reduce_min(ranks, found)
    at = T.clamp(T.if_then_else(found[0] < count, found[0], 2 * count - 1 - found[0]), 0, count - 1)
    return at, 1 - (sums[at] - target) / weights[at]


@jit(out_idx=[-1], pass_configs=EXACT)
def sample(dtype: str, vocabulary: int, is_greedy: bool, has_cutoff: bool, token_dtype: str) -> Any:
    """`gain` turns a difference of logits into an exponent of 2, and one below `least_gap` is too unlikely."""
    batch, chunks = size("batch"), -(-vocabulary // _CHUNK)
    piece = min(max(power_of_two(-(-vocabulary // _MOST_PIECES)), _SHORTEST_PIECE), _CHUNK)

    @T.prim_func
    def sample(
        logits: T.Tensor((batch, vocabulary), dtype),
        uniform: T.Tensor((batch,), "float32"),
        gain: T.float32,
        top_k: T.int32,
        top_p: T.float32,
        least_gap: T.float32,
        tokens: T.Tensor((batch,), token_dtype),
    ) -> None:
        peaks, masses = [T.alloc_global((batch, chunks), "float32") for _ in range(2)]

        def relative(value: Number, peak: Number) -> Number:
            return T.float32(value == peak) if is_greedy else T.exp2((value - peak) * gain)

        def weight_of(row: Number, column: Number, peak: Number, cutoffs: Tile) -> Number:
            value = _finite(logits[row, column])
            is_kept = T.all_of(column < vocabulary, True if cutoffs is None else _key(value) >= cutoffs[row])
            return T.if_then_else(is_kept, relative(value, peak), 0)

        @T.macro
        def weigh_chunks(cutoffs: Tile = None, tops: Tile = None) -> None:
            with T.Kernel(chunks, batch, threads=_THREADS) as (chunk, row):
                values, (peak, mass) = T.alloc_fragment((_CHUNK,), "float32"), _scalars(2)
                for i in T.Parallel(_CHUNK):
                    column = chunk * _CHUNK + i
                    logit = logits[row, column]
                    values[i] = T.if_then_else(column < vocabulary, _finite(logit), LEAST)
                    if not is_greedy:
                        T.device_assert(not T.isnan(T.float32(logit)), "sample: a logit is NaN")
                if tops is not None:
                    own = T.alloc_fragment((_CHUNK // piece,), "float32")
                    T.reduce_max(T.reshape(values, (_CHUNK // piece, piece)), own, dim=1)
                    T.copy(own, tops[row, chunk * (_CHUNK // piece)])
                T.reduce_max(values, peak)
                for i in T.Parallel(_CHUNK):
                    values[i] = weight_of(row, chunk * _CHUNK + i, peak[0], cutoffs)
                T.reduce_sum(values, mass)
                peaks[row, chunk], masses[row, chunk] = peak[0], mass[0]

        @T.macro
        def read_chunks(row: Number, weights: Tile) -> Number:
            """Their masses, relative to the row's largest logit, which it gives."""
            own, (peak,) = T.alloc_fragment(weights.shape, "float32"), _scalars(1)
            for i in T.Parallel(*own.shape):
                own[i] = T.if_then_else(i < chunks, peaks[row, i], LEAST)
            T.reduce_max(own, peak)
            for i in T.Parallel(*own.shape):
                weights[i] = masses[row, i] * relative(own[i], peak[0])
            highest = peak[0]
            return highest  # noqa: RET504 (the assignment is what reads the tile)

        cutoffs = T.alloc_global((batch,), "uint32") if has_cutoff else None
        if has_cutoff:
            tops = T.alloc_global((batch, chunks * _CHUNK // piece), "float32")
            weigh_chunks(tops=tops)
            with T.Kernel(batch, threads=_SWEEP_THREADS) as row:
                T.pdl_trigger()
                of_chunks, (mass,) = T.alloc_fragment((power_of_two(chunks),), "float32"), _scalars(1)
                search, highest = _Search(logits, tops, row, piece), read_chunks(row, of_chunks)
                T.reduce_sum(of_chunks, mass)
                cutoff, unit = T.alloc_var("uint32"), T.alloc_var("float32", _WHOLE / mass[0])
                has_top_k = 0 < top_k < vocabulary

                def weight(value: Number) -> Number:
                    return T.int32(relative(value, highest) * unit + 0.5)

                def nucleus(total: Number) -> Number:
                    return T.int32(T.ceil(top_p * T.if_then_else(has_top_k, T.float32(total), _WHOLE)))

                if has_top_k:
                    search.list_pieces(highest, lambda value: 1, top_k)
                    ties = search.raise_cutoff(cutoff, lambda value: 1, lambda total: top_k)
                    unit = T.max(unit, _WHOLE / (top_k + ties))
                elif top_p < 1:
                    search.list_pieces(highest, weight, nucleus(0))
                if top_p < 1:
                    search.raise_cutoff(cutoff, weight, nucleus)
                cutoffs[row] = T.max(cutoff, _key(T.max(highest + least_gap, LEAST)))

        weigh_chunks(cutoffs)
        with T.Kernel(batch, threads=_THREADS) as row:
            T.pdl_trigger()
            of_chunks, of_tokens = [T.alloc_shared((each,), "float32") for each in (power_of_two(chunks), _CHUNK)]
            highest = read_chunks(row, of_chunks)
            if not is_greedy:
                T.device_assert(highest > LEAST, "sample: all of a row's logits are -inf")
            chunk, fraction = _invert(of_chunks, 0 if is_greedy else uniform[row])
            for i in T.Parallel(_CHUNK):
                of_tokens[i] = weight_of(row, chunk * _CHUNK + i, highest, cutoffs)
            tokens[row] = chunk * _CHUNK + _invert(of_tokens, 0 if is_greedy else fraction)[0]

    return sample


def _scalars(count: int) -> list[Tile]:
    return [T.alloc_fragment((1,), "float32") for _ in range(count)]
