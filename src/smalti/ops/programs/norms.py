"""RMS norm, and layer norm, which is the same once the mean is taken off.

A row that fits a tile is read once. A wider one is swept in chunks, once for each sum and once for the result.
"""

from typing import Any

import smalti.language as T
from smalti.ops.programs.common import SM_COUNT, Number, Tile, power_of_two, program, size

WIDEST = 8192
ELEMENTS, THREADS = 4096, 256
BACKWARD_ELEMENTS, BACKWARD_THREADS, BACKWARD_BLOCKS, BACKWARD_STAGES = 4096, 256, 2 * SM_COUNT, 3
CPU_BLOCKS = 64
MOMENTS = 4  # two, and padding to the 16 bytes that TMA can load


def _tile(width: int, elements: int) -> tuple[int, int, int]:
    """Its rows and columns, and the chunks of a row."""
    cols = max(1, min(width, WIDEST))
    return min(64, max(1, elements // power_of_two(cols))), cols, max(1, -(-width // cols))


@program(outputs=2)
def norm(
    dtype: str, chip: str, width: int, centred: bool, gain_dtype: str, has_gain: bool, has_bias: bool, epsilon: float
) -> Any:
    """`moments` has each row's mean, and one over its deviation."""
    count, (rows, cols, chunks) = size("count"), _tile(width, ELEMENTS)
    matrix, vector = T.Tensor((count, width), dtype), T.Tensor((width,), gain_dtype)

    @T.prim_func
    def normalise(values: matrix, gain: vector, bias: vector, out: matrix, moments: T.Tensor((count, MOMENTS))) -> None:
        with T.Kernel(T.ceildiv(count, rows), threads=THREADS) as band:
            held, terms = T.alloc_fragment((rows, cols), "float32"), T.alloc_fragment((rows, cols), "float32")
            mean, scale = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "float32")

            def fetch(chunk: Number, again: bool) -> None:
                if chunks > 1 or not again:
                    T.copy(values[band * rows, chunk * cols], held)

            def offset(chunk: Number, i: Number, j: Number) -> Number:
                return T.if_then_else(chunk * cols + j < width, held[i, j] - mean[i], 0) if centred else held[i, j]

            T.clear(mean)
            T.clear(scale)
            if centred:
                for chunk in T.serial(chunks):
                    fetch(chunk, again=False)
                    T.reduce_sum(held, mean, dim=1, clear=False)
                for i in T.Parallel(rows):
                    mean[i] = T.ieee_fdiv(mean[i], T.float32(width))
            if centred and dtype == "float32":  # here the sum is rounded, which would show in a row of equal values
                drift = T.alloc_fragment((rows,), "float32")
                T.clear(drift)
                for chunk in T.serial(chunks):
                    fetch(chunk, again=True)
                    for i, j in T.Parallel(rows, cols):
                        terms[i, j] = offset(chunk, i, j)
                    T.reduce_sum(terms, drift, dim=1, clear=False)
                for i in T.Parallel(rows):
                    mean[i] += drift[i] / width
            for chunk in T.serial(chunks):
                fetch(chunk, again=centred)
                for i, j in T.Parallel(rows, cols):
                    terms[i, j] = offset(chunk, i, j) * offset(chunk, i, j)
                T.reduce_sum(terms, scale, dim=1, clear=False)
            for i in T.Parallel(rows):
                scale[i] = T.rsqrt(scale[i] / width + epsilon)
                for at in T.serial(MOMENTS):
                    moments[band * rows + i, at] = T.if_then_else(at == 0, mean[i], scale[i])
            for chunk in T.serial(chunks):
                fetch(chunk, again=True)
                for i, j in T.Parallel(rows, cols):
                    col = chunk * cols + j
                    scaled = (
                        (held[i, j] - mean[i] if centred else held[i, j]) * scale[i] * (gain[col] if has_gain else 1)
                    )
                    out[band * rows + i, col] = scaled + bias[col] if has_bias else scaled

    return normalise


@program(outputs=3)
def norm_backward(
    dtype: str, chip: str, width: int, centred: bool, gain_dtype: str, has_gain: bool, has_bias: bool
) -> Any:
    """A block takes many bands in turn, and keeps its own sums for the gain and the bias. A second kernel adds them."""
    count, (rows, cols, chunks) = size("count"), _tile(width, BACKWARD_ELEMENTS)
    matrix, vector = T.Tensor((count, width), dtype), T.Tensor((width,), gain_dtype)
    bands = T.ceildiv(count, rows)
    resident = BACKWARD_BLOCKS // (1 + (cols > BACKWARD_ELEMENTS))
    blocks = T.min(bands, CPU_BLOCKS if chip == "cpu" else resident) if chunks == 1 else bands
    stages = 0 if chunks > 1 else BACKWARD_STAGES if chip == "hopper" else 2 * (dtype != "float32")

    @T.prim_func
    def normalise_backward(
        gradient: matrix,
        values: matrix,
        gain: vector,
        moments: T.Tensor((count, MOMENTS)),
        of_values: matrix,
        of_gain: vector,
        of_bias: vector,
    ) -> None:
        T.annotate_pass_configs({"smalti.persistence": False})  # the blocks already loop, two to an SM
        wanted = [of_gain] * has_gain + [of_bias] * has_bias
        parts = [T.alloc_global((blocks, width), "float32") for _ in wanted]
        with T.Kernel(blocks, threads=BACKWARD_THREADS) as block:
            value_tile, gradient_tile = T.alloc_shared((rows, cols), dtype), T.alloc_shared((rows, cols), dtype)
            moment_tile = T.alloc_shared((rows, MOMENTS), "float32")
            plain, aligned = T.alloc_fragment((rows, cols), "float32"), T.alloc_fragment((rows, cols), "float32")
            mean, scale, drift, stretch = [T.alloc_fragment((rows,), "float32") for _ in range(4)]
            sums = [T.alloc_fragment((rows, cols), "float32") for _ in wanted]

            def fetch(first: Number, chunk: Number) -> None:
                T.copy(values[first, chunk * cols], value_tile)
                T.copy(gradient[first, chunk * cols], gradient_tile)

            def element(chunk: Number, i: Number, j: Number) -> tuple[Number, Number]:
                """The normalised value, and the gradient that reaches it."""
                normal = (value_tile[i, j] - mean[i] if centred else value_tile[i, j]) * scale[i]
                return normal, T.float32(gradient_tile[i, j]) * (gain[chunk * cols + j] if has_gain else 1)

            def flush(chunk: Number) -> None:
                for own, part in zip(sums, parts, strict=True):
                    line = T.alloc_fragment((cols,), "float32")
                    T.reduce_sum(own, line, dim=0)
                    T.copy(line, part[block, chunk * cols])
                    T.clear(own)

            for own in sums:
                T.clear(own)
            for turn in T.Pipelined(T.ceildiv(bands - block, T.max(blocks, 1)), num_stages=stages):
                first = (turn * blocks + block) * rows
                if chunks == 1:
                    fetch(first, 0)
                T.copy(moments[first, 0], moment_tile)
                for i in T.Parallel(rows):
                    mean[i], scale[i], drift[i], stretch[i] = moment_tile[i, 0], moment_tile[i, 1], 0, 0
                for chunk in T.serial(chunks):
                    if chunks > 1:
                        fetch(first, chunk)
                    for i, j in T.Parallel(rows, cols):
                        normal, reaching = element(chunk, i, j)
                        plain[i, j], aligned[i, j] = reaching, reaching * normal
                    T.reduce_sum(aligned, stretch, dim=1, clear=False)
                    if centred:
                        T.reduce_sum(plain, drift, dim=1, clear=False)
                for i in T.Parallel(rows):
                    drift[i], stretch[i] = drift[i] / width, stretch[i] / width
                for chunk in T.serial(chunks):
                    if chunks > 1:
                        fetch(first, chunk)
                    for i, j in T.Parallel(rows, cols):
                        normal, reaching = element(chunk, i, j)
                        of_values[first + i, chunk * cols + j] = (reaching - drift[i] - normal * stretch[i]) * scale[i]
                        if has_gain:
                            sums[0][i, j] += gradient_tile[i, j] * normal
                        if has_bias:
                            sums[-1][i, j] += gradient_tile[i, j]
                    if chunks > 1:
                        flush(chunk)
            if chunks == 1:
                flush(0)
        for part, total in zip(parts, wanted, strict=True):
            _add_rows(part, total)

    return normalise_backward


@T.macro
def _add_rows(parts: Tile, total: Tile, rows: int = 128, cols: int = 32) -> None:
    with T.Kernel(T.ceildiv(parts.shape[1], cols), threads=256) as strip:
        sums, line = T.alloc_fragment((rows, cols), "float32"), T.alloc_fragment((cols,), "float32")
        T.clear(sums)
        for band in T.serial(T.ceildiv(parts.shape[0], rows)):
            for i, j in T.Parallel(rows, cols):
                sums[i, j] += parts[band * rows + i, strip * cols + j]
        T.reduce_sum(sums, line, dim=0)
        T.copy(line, total[strip * cols])
