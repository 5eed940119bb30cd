"""Attention's backward pass, as one kernel for the queries and one for the keys and values.

Each works out the weights again. In return no gradient is summed by atomics, so the result is the same in every run.
With dot = sum(gradient * out) for each query, the gradient of a score is weight * (gradient @ value.T - dot).
"""

from typing import Any

import smalti.language as T
from smalti.kernel.jit import jit
from smalti.ops.programs.attention import PANEL, Form, Tiles, adjust, choose
from smalti.ops.programs.common import FAST_MATH
from smalti.ops.programs.visibility import Sight

_SMALL = {128: Tiles(64, 64, 2, 128), 256: Tiles(64, 32, 2, 128), 512: Tiles(32, 16, 1, 128)}
QUERY_TILES = {
    "hopper": {128: Tiles(64, 64, 3, 128), 256: Tiles(128, 64, 3, 256), 512: Tiles(128, 48, 2, 256)},
    "gpu": _SMALL,
}
KEY_TILES = {
    "hopper": {128: Tiles(128, 128, 3, 256), 256: Tiles(128, 80, 3, 256), 512: Tiles(128, 48, 2, 256)},
    "gpu": _SMALL,
}
_WIDEST_SLAB = 128  # of the two gradients that a block keeps in registers


@jit(out_idx=[-2, -1], pass_configs=FAST_MATH)
def of_queries(*constants: Any) -> Any:
    form = Form(*constants)
    dtype, width, (batch, heads, queries), keys = form.dtype, form.width, form.sizes("query"), form.sizes("key")[2]
    rows, cols, stages, threads = choose(QUERY_TILES, form.chip, dtype, width)

    @T.prim_func
    def attend_backward_queries(
        query: form.given("query"),
        key: form.given("key"),
        value: form.given("value"),
        mask: form.mask(),
        spans: form.spans("query"),
        gradient: form.given("gradient", "out"),
        norms: form.per_query(),
        out: form.given("out"),
        of_query: form.made("query"),
        dots: form.per_query(),
    ) -> None:
        with T.Kernel(T.ceildiv(queries, rows), heads, batch, threads=threads) as (band, head, item):
            query_tile, gradient_tile = T.alloc_shared((rows, width), dtype), T.alloc_shared((rows, width), dtype)
            key_tile, value_tile = T.alloc_shared((cols, width), dtype), T.alloc_shared((cols, width), dtype)
            score, pull = T.alloc_fragment((rows, cols), "float32"), T.alloc_fragment((rows, cols), "float32")
            of_score, total = T.alloc_fragment((rows, cols), dtype), T.alloc_fragment((rows, width), "float32")
            norm, dot = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "float32")

            first = band * rows
            T.use_swizzle(PANEL)
            sight = Sight(spans if form.has_spans else None, item, first, rows, keys, form.before, form.after)
            start, steps = sight.tiles(cols)
            T.copy(query[item, head, first, 0], query_tile)
            T.copy(gradient[item, head, first, 0], gradient_tile)
            T.copy(norms[item, head, first], norm)
            T.copy(out[item, head, first, 0], total)
            for i, j in T.Parallel(rows, width):
                total[i, j] *= gradient_tile[i, j]
            T.reduce_sum(total, dot, dim=1)
            T.copy(dot, dots[item, head, first])
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=stages):
                edge = (start + step) * cols
                T.copy(key[item, head // form.group, edge, 0], key_tile)
                T.copy(value[item, head // form.group, edge, 0], value_tile)
                form.gemm(query_tile, key_tile, score, fresh=True)
                form.gemm(gradient_tile, value_tile, pull, fresh=True)
                adjust(form, score, sight, edge, mask, head, flipped=False)
                for i, j in T.Parallel(rows, cols):
                    score[i, j] = T.exp2(score[i, j] * form.gain - norm[i])
                for i, j in T.Parallel(rows, cols):
                    of_score[i, j] = score[i, j] * (pull[i, j] - dot[i])
                form.gemm(of_score, key_tile, total)

            for i, j in T.Parallel(rows, width):
                total[i, j] *= form.scale
            T.copy(total, of_query[item, head, first, 0])

    return attend_backward_queries


@jit(out_idx=[-2, -1], pass_configs=FAST_MATH)
def of_keys(*constants: Any) -> Any:
    """Scores are transposed here, so that they feed the next products from registers."""
    form = Form(*constants)
    dtype, width, (batch, heads, keys), queries = form.dtype, form.width, form.sizes("key"), form.sizes("query")[2]
    rows, cols, stages, threads = choose(KEY_TILES, form.chip, dtype, width)
    if form.has_spans and cols > 64:
        cols -= 16  # the spans take registers
    slab = width if form.chip == "cpu" else min(width, _WIDEST_SLAB)
    slabs = width // slab

    @T.prim_func
    def attend_backward_keys(
        query: form.given("query"),
        key: form.given("key"),
        value: form.given("value"),
        mask: form.mask(),
        spans: form.spans("key"),
        gradient: form.given("gradient", "out"),
        norms: form.per_query(),
        dots: form.per_query(),
        of_key: form.made("key"),
        of_value: form.made("value"),
    ) -> None:
        with T.Kernel(T.ceildiv(keys, rows) * slabs, heads, batch, threads=threads) as (block, key_head, item):
            key_tile, value_tile = T.alloc_shared((rows, width), dtype), T.alloc_shared((rows, width), dtype)
            query_tile, gradient_tile = T.alloc_shared((cols, width), dtype), T.alloc_shared((cols, width), dtype)
            norm, dot = T.alloc_shared((cols,), "float32"), T.alloc_shared((cols,), "float32")
            score, pull = T.alloc_fragment((rows, cols), "float32"), T.alloc_fragment((rows, cols), "float32")
            weight, of_score = T.alloc_fragment((rows, cols), dtype), T.alloc_fragment((rows, cols), dtype)
            key_total, value_total = (
                T.alloc_fragment((rows, slab), "float32"),
                T.alloc_fragment((rows, slab), "float32"),
            )

            # Early keys have the most work. The compiler cannot see that in a table, and starts the last block first.
            turned = T.ceildiv(keys, rows) * slabs - 1 - block if form.has_spans else block
            first, left = turned // slabs * rows, turned % slabs * slab
            T.use_swizzle(PANEL)
            sight = Sight(spans if form.has_spans else None, item, first, rows, queries, form.after, form.before)
            start, steps = sight.tiles(cols)
            T.copy(key[item, key_head, first, 0], key_tile)
            T.copy(value[item, key_head, first, 0], value_tile)
            T.clear(key_total)
            T.clear(value_total)
            for step in T.Pipelined(steps * form.group, num_stages=stages):
                edge, head = (start + step // form.group) * cols, key_head * form.group + step % form.group
                T.copy(query[item, head, edge, 0], query_tile)
                T.copy(norms[item, head, edge], norm)
                T.copy(gradient[item, head, edge, 0], gradient_tile)
                T.copy(dots[item, head, edge], dot)
                form.gemm(key_tile, query_tile, score, fresh=True)
                form.gemm(value_tile, gradient_tile, pull, fresh=True)
                adjust(form, score, sight, edge, mask, head, flipped=True)
                for i, j in T.Parallel(rows, cols):
                    score[i, j] = T.exp2(score[i, j] * form.gain - norm[j])
                for i, j in T.Parallel(rows, cols):
                    weight[i, j], of_score[i, j] = score[i, j], score[i, j] * (pull[i, j] - dot[j])
                form.gemm(weight, gradient_tile[:, left : left + slab], value_total)
                form.gemm(of_score, query_tile[:, left : left + slab], key_total)

            for i, j in T.Parallel(rows, slab):
                key_total[i, j] *= form.scale
            T.copy(key_total, of_key[item, key_head, first, left])
            T.copy(value_total, of_value[item, key_head, first, left])

    return attend_backward_keys
