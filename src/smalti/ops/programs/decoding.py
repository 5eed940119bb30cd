"""Attention of one new token over a paged cache.

The query heads that share a key head are the rows of one tile. Each sequence is split among enough blocks to keep the
memory busy, and a second kernel merges their parts.
"""

import math
from typing import Any

import smalti.language as T
from smalti.kernel.jit import jit
from smalti.ops.programs.attention import soften, tile_width
from smalti.ops.programs.common import BY_ROWS, FAST_MATH, LOG2_E, PROCESSORS, Number, Tile, rowwise
from smalti.ops.programs.exponentials import origin

COLS, RING_BYTES, BLOCKS = 64, 65536, 6 * PROCESSORS
_CPU_BLOCKS, _MOST_SPLITS, _FEWEST_STEPS, _SHORTEST_PIECE = 64, 32, 4, 8


@jit(out_idx=[-1], pass_configs=FAST_MATH)
def decode(dtype: str, chip: str, precision: str, group: int, head_width: int, page: int, scale: float) -> Any:
    batch, heads, pages, most = T.dynamic("batch, heads, pages, most")
    width, gain = tile_width(head_width), abs(scale) * LOG2_E or 1.0
    token_bytes = 2 * width * T.dtype(dtype).bytes
    cols = min(COLS, RING_BYTES // (2 * token_bytes))
    stages = min(3, RING_BYTES // (cols * token_bytes))
    rows = min(group, 64) if chip == "cpu" else 64 if dtype != "float32" else 16
    bands, piece = -(-group // rows), math.gcd(page, cols)
    wanted = (_CPU_BLOCKS if chip == "cpu" else BLOCKS) // T.max(batch * heads * bands, 1)
    splits = T.max(T.min(T.min(wanted, _MOST_SPLITS), most * page // (_FEWEST_STEPS * cols)), 1)
    heads_type = T.Tensor((batch, heads * group, head_width), dtype)

    @T.prim_func
    def attend_to_pages(
        query: heads_type,
        keys: rowwise("keys", (pages, page, heads, head_width), dtype),
        values: rowwise("values", (pages, page, heads, head_width), dtype),
        table: T.Tensor((batch, most), "int32"),
        lengths: T.Tensor((batch,), "int32"),
        out: heads_type,
    ) -> None:
        parts = T.alloc_global((batch, heads * group, splits, width), "float32")
        weights = T.alloc_global((batch, heads * group, splits, 2), "float32")  # each part's peak and mass
        with T.Kernel(heads * bands, splits, batch, threads=128) as (block, split, item):
            query_tile = T.alloc_shared((rows, width), dtype)
            key_tile, value_tile = T.alloc_shared((cols, width), dtype), T.alloc_shared((cols, width), dtype)
            score, weight = T.alloc_fragment((rows, cols), "float32"), T.alloc_fragment((rows, cols), dtype)
            mixed = T.alloc_fragment((rows, width), "float32")
            peak, mass = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "float32")
            head, skipped, length = block // bands, block % bands * rows, lengths[item]

            @T.macro
            def fetch(cache: Tile, edge: Number, tile: Tile, is_whole: bool) -> None:
                if is_whole and piece >= _SHORTEST_PIECE:
                    for at in list(range(0, cols, piece)):
                        slot = (edge + at) % page
                        source = cache[table[item, (edge + at) // page], slot : slot + piece, head, 0:width]
                        T.copy(source, tile[at : at + piece, :])
                else:
                    for i, j in T.Parallel(cols, width):
                        element = cache[table[item, (edge + i) // page], (edge + i) % page, head, j]
                        tile[i, j] = T.if_then_else(edge + i < length, element, 0)

            @T.macro
            def absorb(edge: Number, is_whole: bool) -> None:
                fetch(keys, edge, key_tile, is_whole)
                T.gemm(query_tile, key_tile, score, False, True, BY_ROWS, clear_accum=True, precision=precision)
                if scale <= 0:
                    for i, j in T.Parallel(rows, cols):
                        score[i, j] *= -1 if scale else 0
                if not is_whole:
                    for i, j in T.Parallel(rows, cols):
                        score[i, j] = T.if_then_else(edge + j < length, score[i, j], -T.infinity("float32"))
                soften(score, gain, weight, mixed, peak, mass)
                fetch(values, edge, value_tile, is_whole)
                T.gemm(weight, value_tile, mixed, policy=BY_ROWS, precision=precision)

            T.copy(query[item, head * group + skipped, 0], query_tile)  # its spare rows are worked out, and dropped
            T.clear(mixed)
            T.clear(mass)
            T.fill(peak, -T.infinity("float32"))
            whole = T.min(T.max(length, 0), most * page) // cols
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
                    weights[item, head * group + skipped + i, split, 0] = peak[i]
                    weights[item, head * group + skipped + i, split, 1] = mass[i]

        with T.Kernel(heads * group, batch, threads=128) as (head, item):
            T.device_assert(0 <= lengths[item] <= most * page, "decode_attention: a length is negative, or too long")
            for j in T.Parallel(width):
                top = T.alloc_var("float32", -T.infinity("float32"))
                total, summed = T.alloc_var("float32"), T.alloc_var("float32")
                for split in T.serial(splits):
                    top = T.max(top, weights[item, head, split, 0])
                for split in T.serial(splits):
                    decay = T.exp2((weights[item, head, split, 0] - origin(top)) * gain)
                    total += weights[item, head, split, 1] * decay
                    summed += parts[item, head, split, j] * decay
                out[item, head, j] = T.if_then_else(total == 0, 0, summed / total)

    return attend_to_pages
