"""Relatives of matmul and attention. They get the same schedules, since no pass knows what a program computes."""

import math

import smalti
import smalti.language as T

FAST_MATH = {smalti.PassConfigKey.TL_ENABLE_FAST_MATH: True}


@smalti.jit(out_idx=[-1], pass_configs=FAST_MATH)
def window_attention(batch, length, heads, width, window, rows=128, cols=128, stages=2, threads=256, dtype="bfloat16"):
    """Build attention over the last `window` places. A score loses its head's slope for each place of distance."""
    shape = (batch, length, heads, width)
    gain = math.log2(math.e) / math.sqrt(width)
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attend(
        query: T.Tensor(shape, dtype),
        key: T.Tensor(shape, dtype),
        value: T.Tensor(shape, dtype),
        slopes: T.Tensor((heads,), "float32"),
        out: T.Tensor(shape, dtype),
    ):
        with T.Kernel(T.ceildiv(length, rows), heads, batch, threads=threads) as (band, head, item):
            query_tile = T.alloc_shared((rows, width), dtype)
            key_tile = T.alloc_shared((cols, width), dtype)
            value_tile = T.alloc_shared((cols, width), dtype)
            staged = T.alloc_shared((rows, width), dtype)
            score = T.alloc_fragment((rows, cols), "float32")
            weight = T.alloc_fragment((rows, cols), dtype)
            mixed = T.alloc_fragment((rows, width), "float32")
            peak = T.alloc_fragment((rows,), "float32")
            old_peak = T.alloc_fragment((rows,), "float32")
            mass = T.alloc_fragment((rows,), "float32")
            new_mass = T.alloc_fragment((rows,), "float32")

            first = band * rows
            slope = slopes[head] * math.log2(math.e)
            T.copy(query[item, first : first + rows, head, :], query_tile)
            T.clear(mixed)
            T.clear(mass)
            T.fill(peak, -1e30)  # finite, since a row may see nothing in its first step
            start = T.max(first - window + 1, 0) // cols
            stop = T.ceildiv(T.min(first + rows, length), cols)

            for step in T.Pipelined(start, stop, num_stages=stages):
                T.copy(key[item, step * cols : (step + 1) * cols, head, :], key_tile)
                T.gemm(query_tile, key_tile, score, transpose_B=True, clear_accum=True, policy=by_rows)
                for i, j in T.Parallel(rows, cols):
                    distance = first + i - step * cols - j
                    biased = score[i, j] * gain - slope * distance
                    score[i, j] = T.if_then_else(distance >= 0 and distance < window, biased, -T.infinity("float32"))
                T.copy(peak, old_peak)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i, j in T.Parallel(rows, cols):
                    score[i, j] = T.exp2(score[i, j] - peak[i])
                T.reduce_sum(score, new_mass, dim=1)
                for i in T.Parallel(rows):
                    mass[i] = mass[i] * T.exp2(old_peak[i] - peak[i]) + new_mass[i]
                for i, j in T.Parallel(rows, width):
                    mixed[i, j] *= T.exp2(old_peak[i] - peak[i])
                T.copy(score, weight)
                T.copy(value[item, step * cols : (step + 1) * cols, head, :], value_tile)
                T.gemm(weight, value_tile, mixed, policy=by_rows)

            for i, j in T.Parallel(rows, width):
                mixed[i, j] /= mass[i]
            T.copy(mixed, staged)
            T.copy(staged, out[item, first : first + rows, head, :])

    return attend


@smalti.jit(out_idx=[-1], pass_configs=FAST_MATH)
def gated_matmul(m, n, k, tile_m=128, tile_n=128, tile_k=64, stages=3, threads=256, dtype="bfloat16"):
    """Build out = silu(values @ gate.T) * (values @ up.T)."""

    @T.prim_func
    def gated(
        values: T.Tensor((m, k), dtype),
        gate: T.Tensor((n, k), dtype),
        up: T.Tensor((n, k), dtype),
        out: T.Tensor((m, n), dtype),
    ):
        with T.Kernel(T.ceildiv(n, tile_n), T.ceildiv(m, tile_m), threads=threads) as (col, row):
            values_tile = T.alloc_shared((tile_m, tile_k), dtype)
            gate_tile = T.alloc_shared((tile_n, tile_k), dtype)
            up_tile = T.alloc_shared((tile_n, tile_k), dtype)
            staged = T.alloc_shared((tile_m, tile_n), dtype)
            opening = T.alloc_fragment((tile_m, tile_n), "float32")
            total = T.alloc_fragment((tile_m, tile_n), "float32")
            T.use_swizzle(8)
            T.clear(opening)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=stages):
                T.copy(values[row * tile_m, step * tile_k], values_tile)
                T.copy(gate[col * tile_n, step * tile_k], gate_tile)
                T.copy(up[col * tile_n, step * tile_k], up_tile)
                T.gemm(values_tile, gate_tile, opening, transpose_B=True)
                T.gemm(values_tile, up_tile, total, transpose_B=True)
            for i, j in T.Parallel(tile_m, tile_n):
                total[i, j] *= opening[i, j] / (1 + T.exp(-opening[i, j]))
            T.copy(total, staged)
            T.copy(staged, out[row * tile_m, col * tile_n])

    return gated


@smalti.jit(out_idx=[-1])
def grouped_matmul(m, n, k, groups, tile_m=128, tile_n=256, tile_k=64, stages=3, threads=256, dtype="bfloat16"):
    """Build a product in which each band of `tile_m` rows meets the matrix of its own group."""
    bands = -(-m // tile_m)

    @T.prim_func
    def grouped(
        left: T.Tensor((m, k), dtype),
        right: T.Tensor((groups, k, n), dtype),
        group_of: T.Tensor((bands,), "int32"),
        out: T.Tensor((m, n), dtype),
    ):
        with T.Kernel(T.ceildiv(n, tile_n), bands, threads=threads) as (col, row):
            left_tile = T.alloc_shared((tile_m, tile_k), dtype)
            right_tile = T.alloc_shared((tile_k, tile_n), dtype)
            staged = T.alloc_shared((tile_m, tile_n), dtype)
            total = T.alloc_fragment((tile_m, tile_n), "float32")
            group = group_of[row]
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, tile_k), num_stages=stages):
                T.copy(left[row * tile_m, step * tile_k], left_tile)
                T.copy(right[group, step * tile_k, col * tile_n], right_tile)
                T.gemm(left_tile, right_tile, total)
            T.copy(total, staged)
            T.copy(staged, out[row * tile_m, col * tile_n])

    return grouped
