"""Attention of one new token over a paged cache.

The query heads that share a key head are the rows of one tile. Each sequence is split among enough blocks to keep the
memory busy, and a second kernel merges their parts.
"""

import math
from typing import Any

import smalti.language as T
from smalti.kernel.jit import jit
from smalti.ops.programs.attention import LONGEST, tile_width
from smalti.ops.programs.common import BY_ROWS, FAST_MATH, SM_COUNT, Number, Tile, rowwise
from smalti.ops.programs.softmax import HIDDEN, LEAST, RunningSoftmax, apply_sign, gain_of

COLS, THREADS, RING_BYTES, BLOCKS = 64, 128, 65536, 6 * SM_COUNT
_CPU_BLOCKS, _MOST_SPLITS, _FEWEST_STEPS, _SHORTEST_PIECE = 64, 32, 4, 8


@jit(out_idx=[-1], pass_configs=FAST_MATH)
def decode(
    dtype: str,
    chip: str,
    precision: str,
    group: int,
    head_width: int,
    page: int,
    scale: float,
    table_dtype: str,
    length_dtype: str,
) -> Any:
    batch, heads, pages, most = T.dynamic("batch, heads, pages, most")
    width, gain = tile_width(head_width), gain_of(scale)
    token_bytes = 2 * width * T.dtype(dtype).bytes
    cols = min(COLS, RING_BYTES // (2 * token_bytes))
    stages = min(3, RING_BYTES // (cols * token_bytes))
    rows = min(group, 64) if chip == "cpu" else 64 if dtype != "float32" else 16
    bands, piece = -(-group // rows), math.gcd(page, cols)
    wanted = (_CPU_BLOCKS if chip == "cpu" else BLOCKS) // T.max(batch * heads * bands, 1)
    splits = T.max(T.min(T.min(wanted, _MOST_SPLITS), most * page // (_FEWEST_STEPS * cols)), 1)
    capacity = T.min(most * page, LONGEST)
    heads_type = T.Tensor((batch, heads * group, head_width), dtype)

    @T.prim_func
    def attend_to_pages(
        query: heads_type,
        keys: rowwise("keys", (pages, page, heads, head_width), dtype),
        values: rowwise("values", (pages, page, heads, head_width), dtype),
        table: T.Tensor((batch, most), table_dtype),
        lengths: T.Tensor((batch,), length_dtype),
        out: heads_type,
    ) -> None:
        parts = T.alloc_global((batch, heads * group, splits, width), "float32")
        weights = T.alloc_global((batch, heads * group, splits, 2), "float32")  # each part's peak and mass
        with T.Kernel(heads * bands, splits, batch, threads=THREADS) as (block, split, item):
            query_tile = T.alloc_shared((rows, width), dtype)
            key_tile, value_tile = T.alloc_shared((cols, width), dtype), T.alloc_shared((cols, width), dtype)
            score, weight = T.alloc_fragment((rows, cols), "float32"), T.alloc_fragment((rows, cols), dtype)
            mixed = T.alloc_fragment((rows, width), "float32")
            softmax = RunningSoftmax(rows, dtype, gain, fused=False)
            head, skipped = block // bands, block % bands * rows
            length = T.int32(T.min(T.max(lengths[item], 0), capacity))

            def page_of(token: Number) -> Number:
                return T.int32(table[item, token // page])

            @T.macro
            def fetch(cache: Tile, edge: Number, tile: Tile, is_whole: bool) -> None:
                if is_whole and piece >= _SHORTEST_PIECE:
                    for at in list(range(0, cols, piece)):
                        slot = (edge + at) % page
                        source = cache[page_of(edge + at), slot : slot + piece, head, 0:width]
                        T.copy(source, tile[at : at + piece, :])
                else:
                    for i, j in T.Parallel(cols, width):
                        element = cache[page_of(edge + i), (edge + i) % page, head, j]
                        tile[i, j] = T.if_then_else(edge + i < length, element, 0)

            @T.macro
            def absorb(edge: Number, is_whole: bool) -> None:
                fetch(keys, edge, key_tile, is_whole)
                T.gemm(query_tile, key_tile, score, False, True, BY_ROWS, clear_accum=True, precision=precision)
                apply_sign(score, scale)
                if not is_whole:
                    for i, j in T.Parallel(rows, cols):
                        score[i, j] = T.if_then_else(edge + j < length, score[i, j], HIDDEN)
                softmax.absorb(score, weight, mixed)
                fetch(values, edge, value_tile, is_whole)
                T.gemm(weight, value_tile, mixed, policy=BY_ROWS, precision=precision)

            T.copy(query[item, head * group + skipped, 0], query_tile)  # its spare rows are worked out, and dropped
            T.clear(mixed)
            whole = length // cols
            share = T.ceildiv(whole, splits)
            for step in T.Pipelined(T.min(share, whole - split * share), num_stages=stages):
                absorb((split * share + step) * cols, is_whole=True)
            if split == splits - 1 and whole * cols < length:
                absorb(whole * cols, is_whole=False)

            for i, j in T.Parallel(rows, width):
                if skipped + i < group:
                    parts[item, head * group + skipped + i, split, j] = mixed[i, j]
            for i in T.Parallel(rows):
                if skipped + i < group:
                    weights[item, head * group + skipped + i, split, 0] = softmax.peak[i]
                    weights[item, head * group + skipped + i, split, 1] = softmax.mass[i]

        # The assertions are here, since ptxas would serialise the gemms of a kernel that has one.
        with T.Kernel(heads * group, batch, threads=THREADS) as (head, item):
            length, checkers = lengths[item], heads * group * THREADS
            T.device_assert(0 <= length <= capacity, "decode_attention: a length is negative, or too long")
            for turn in T.serial(T.ceildiv(most, checkers)):
                entry = turn * checkers + head * THREADS + T.get_thread_binding()
                number = table[item, entry]
                is_known = entry * page >= length or 0 <= number < pages
                T.device_assert(is_known, "decode_attention: a page in use is outside the cache")
            for j in T.Parallel(width):
                top = T.alloc_var("float32", LEAST)
                total, summed = T.alloc_var("float32"), T.alloc_var("float32")
                for split in T.serial(splits):
                    top = T.max(top, weights[item, head, split, 0])
                for split in T.serial(splits):
                    decay = T.exp2((weights[item, head, split, 0] - top) * gain)
                    total += weights[item, head, split, 1] * decay
                    summed += parts[item, head, split, j] * decay
                out[item, head, j] = T.if_then_else(total == 0, 0, summed / total)

    return attend_to_pages
