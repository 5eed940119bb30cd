"""RMS norm, and layer norm, which is the same once the mean is taken off.

A row that fits a tile is read once. A wider one is swept in chunks, once for each sum and once for the result.
"""

from collections.abc import Callable
from typing import Any

import smalti.language as T
from smalti.ops.programs.common import SM_COUNT, Number, Tile, power_of_two, program, size

WIDEST, ELEMENTS = 8192, 4096
WARP_ELEMENTS = 256  # when each thread has eight
BACKWARD_THREADS, BACKWARD_STAGES, CPU_BLOCKS = 640, 3, 64  # the threads are those of all an SM's blocks
FEW_ROWS = 512  # for which one launch does all, and the gain's gradient comes straight from the inputs
MOMENTS = 4  # two, and padding to the 16 bytes that one copy moves
_MOST_RUNS = 4  # of eight elements, for each thread of the forward pass
_STRIP = 32


def _tile(width: int) -> tuple[int, int, int, int]:
    """Its rows and columns, the chunks of a row, and threads that each have one or two runs of eight elements."""
    chunks = max(1, -(-width // WIDEST))
    cols = max(8, -(-width // chunks))
    cols = power_of_two(cols) if cols < WARP_ELEMENTS else -(-cols // WARP_ELEMENTS) * WARP_ELEMENTS
    rows = min(64, max(1, ELEMENTS // power_of_two(cols)))
    warps = rows * cols // WARP_ELEMENTS
    return rows, cols, chunks, 32 * (warps if warps % 2 else warps // 2)


def _forward_tile(width: int) -> tuple[int, int, int, int]:
    """As `_tile`. A narrow row is held by one warp, which then needs no barrier, and a wider one by a block."""
    _, cols, chunks, _ = _tile(width)
    if cols < WARP_ELEMENTS:
        return min(64, 1024 // cols), cols, chunks, 128
    runs = cols // WARP_ELEMENTS
    if runs <= _MOST_RUNS:
        return 4, cols, chunks, 128
    return 1, cols, chunks, 32 * (runs if runs % 2 else runs // (_MOST_RUNS if runs % 16 == 0 else 2))


def _early(vector: Tile, cols: int, is_loaded: bool) -> Tile:
    """The vector itself, or a copy whose loads are in flight together with those of the rows."""
    if not is_loaded:
        return vector
    T.copy(vector[0], copy := T.alloc_fragment((cols,), vector.dtype))
    return copy


@program(outputs=3)
def norm(
    dtype: str,
    chip: str,
    width: int,
    centred: bool,
    gain_dtype: str,
    has_gain: bool,
    has_bias: bool,
    has_residual: bool,
    epsilon: float,
) -> Any:
    """`summed` is the values plus any residual. `moments` has each row's mean, and one over its deviation."""
    count, (rows, cols, chunks, threads) = size("count"), _forward_tile(width)
    matrix, vector = T.Tensor((count, width), dtype), T.Tensor((width,), gain_dtype)

    @T.prim_func
    def normalise(
        values: matrix,
        residual: matrix,
        gain: vector,
        bias: vector,
        out: matrix,
        summed: T.Tensor((count if has_residual else 0, width), dtype),
        moments: T.Tensor((count, MOMENTS)),
    ) -> None:
        with T.Kernel(T.ceildiv(count, rows), threads=threads) as band:
            held, terms = T.alloc_fragment((rows, cols), "float32"), T.alloc_fragment((rows, cols), "float32")
            mean, scale = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "float32")

            @T.macro
            def fetch(chunk: Number, again: bool) -> None:
                if chunks > 1 or not again:
                    for i, j in T.Parallel(rows, cols):
                        at = band * rows + i, chunk * cols + j
                        held[i, j] = T.cast(T.float32(values[at]) + residual[at], dtype) if has_residual else values[at]
                if has_residual and not again:
                    T.copy(held, summed[band * rows, chunk * cols])

            def offset(chunk: Number, i: Number, j: Number) -> Number:
                return T.if_then_else(chunk * cols + j < width, held[i, j] - mean[i], 0) if centred else held[i, j]

            gain_at, bias_at = (
                _early(gain, cols, has_gain and chunks == 1),
                _early(bias, cols, has_bias and chunks == 1),
            )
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
                    col, normal = chunk * cols + j, (held[i, j] - mean[i] if centred else held[i, j]) * scale[i]
                    scaled = normal * gain_at[col] if has_gain else normal
                    out[band * rows + i, col] = scaled + bias_at[col] if has_bias else scaled

    return normalise


@program(outputs=3)
def norm_backward(
    dtype: str,
    chip: str,
    width: int,
    centred: bool,
    gain_dtype: str,
    has_gain: bool,
    has_bias: bool,
    has_residual: bool,
) -> Any:
    """A block takes many bands in turn, and keeps its own sums for the gain and the bias. A second kernel adds them.

    `passing` is the gradient that reaches the values by way of the residual.
    """
    count, (rows, cols, chunks, threads) = size("count"), _tile(width)
    matrix, vector = T.Tensor((count, width), dtype), T.Tensor((width,), gain_dtype)
    bands, resident = T.ceildiv(count, rows), SM_COUNT * min(max(BACKWARD_THREADS // threads, 1), 3)
    blocks = T.min(bands, CPU_BLOCKS if chip == "cpu" else resident) if chunks == 1 else bands
    stages = 0 if chunks > 1 else (BACKWARD_STAGES if chip == "hopper" else 2) - (dtype == "float32")
    strips, is_few = -(-width // _STRIP), chip != "cpu" and chunks == 1 and count <= FEW_ROWS

    @T.macro
    def in_turns(
        gradient: Tile, passing: Tile, values: Tile, gain: Tile, moments: Tile, of_values: Tile, wanted: list[Tile]
    ) -> None:
        parts = T.alloc_global((len(wanted), blocks * T.int32(T.Not(is_few)), width), "float32") if wanted else None
        with T.Kernel(blocks, threads=threads) as block:
            T.annotate_pass_configs({"smalti.producer": False})  # TMA would take a row in dozens of small boxes
            passing_tile = T.alloc_shared((rows, cols), dtype)
            value_tile, gradient_tile = T.alloc_shared((rows, cols), dtype), T.alloc_shared((rows, cols), dtype)
            moment_tile = T.alloc_shared((rows, MOMENTS), "float32")
            plain, aligned = T.alloc_fragment((rows, cols), "float32"), T.alloc_fragment((rows, cols), "float32")
            mean, scale, drift, stretch = [T.alloc_fragment((rows,), "float32") for _ in range(4)]
            sums = [T.alloc_fragment((rows, cols), "float32") for _ in wanted]

            def fetch(first: Number, chunk: Number) -> None:
                T.copy(values[first, chunk * cols], value_tile)
                T.copy(gradient[first, chunk * cols], gradient_tile)
                if has_residual:
                    T.copy(passing[first, chunk * cols], passing_tile)

            def element(chunk: Number, i: Number, j: Number) -> tuple[Number, Number]:
                """The normalised value, and the gradient that reaches it."""
                normal = (value_tile[i, j] - mean[i] if centred else value_tile[i, j]) * scale[i]
                return normal, T.float32(gradient_tile[i, j]) * (gain[chunk * cols + j] if has_gain else 1)

            @T.macro
            def flush(chunk: Number) -> None:
                for number, own in enumerate(sums):
                    line = T.alloc_fragment((cols,), "float32")
                    T.reduce_sum(own, line, dim=0)
                    T.copy(line, parts[number, block, chunk * cols])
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
                        slope = (reaching - drift[i] - normal * stretch[i]) * scale[i]
                        of_values[first + i, chunk * cols + j] = slope + passing_tile[i, j] if has_residual else slope
                        if has_gain:
                            sums[0][i, j] += gradient_tile[i, j] * normal
                        if has_bias:
                            sums[-1][i, j] += gradient_tile[i, j]
                    if chunks > 1:
                        flush(chunk)
            if chunks == 1:
                flush(0)

        if wanted:
            with T.Kernel(strips, threads=256) as strip:
                _add_rows(lambda *at: parts[at], blocks, strip, wanted, 128)

    @T.macro
    def at_once(
        gradient: Tile, passing: Tile, values: Tile, gain: Tile, moments: Tile, of_values: Tile, wanted: list[Tile]
    ) -> None:
        def normal(row: Number, col: Number) -> Number:
            return (values[row, col] - moments[row, 0] if centred else values[row, col]) * moments[row, 1]

        def term(number: int, row: Number, col: Number) -> Number:
            return T.float32(gradient[row, col]) * (normal(row, col) if has_gain and not number else 1)

        with T.Kernel(bands + strips * bool(wanted), threads=threads) as block:
            if block < bands:
                normals, reaching, aligned = [T.alloc_fragment((rows, cols), "float32") for _ in range(3)]
                scale, drift, stretch = [T.alloc_fragment((rows,), "float32") for _ in range(3)]
                first = block * rows
                for i in T.Parallel(rows):
                    scale[i] = moments[first + i, 1]
                for i, j in T.Parallel(rows, cols):
                    normals[i, j] = normal(first + i, j)
                    reaching[i, j] = T.float32(gradient[first + i, j]) * (gain[j] if has_gain else 1)
                    aligned[i, j] = reaching[i, j] * normals[i, j]
                T.reduce_sum(aligned, stretch, dim=1)
                if centred:
                    T.reduce_sum(reaching, drift, dim=1)
                for i, j in T.Parallel(rows, cols):
                    common = (normals[i, j] * stretch[i] + (drift[i] if centred else 0)) / width
                    slope = (reaching[i, j] - common) * scale[i]
                    of_values[first + i, j] = slope + passing[first + i, j] if has_residual else slope
            elif wanted:
                _add_rows(term, count, block - bands, wanted, threads // 4)

    @T.prim_func
    def normalise_backward(
        gradient: matrix,
        passing: matrix,
        values: matrix,
        gain: vector,
        moments: T.Tensor((count, MOMENTS)),
        of_values: matrix,
        of_gain: vector,
        of_bias: vector,
    ) -> None:
        given = gradient, passing, values, gain, moments, of_values, [of_gain] * has_gain + [of_bias] * has_bias
        if is_few:
            at_once(*given)
        else:
            in_turns(*given)

    return normalise_backward


@T.macro
def _add_rows(
    term: Callable[[int, Number, Number], Number], count: Number, strip: Number, totals: list[Tile], rows: int
) -> None:
    """A strip of totals[number][col]: the sum of term(number, row, col) over the rows, which is 0 past the last."""
    sums = [T.alloc_fragment((rows, _STRIP), "float32") for _ in totals]
    for own in sums:
        T.clear(own)
    for band in T.serial(T.ceildiv(count, rows)):
        for i, j in T.Parallel(rows, _STRIP):
            for number, own in enumerate(sums):
                own[i, j] += term(number, band * rows + i, strip * _STRIP + j)
    for own, total in zip(sums, totals, strict=True):
        line = T.alloc_fragment((_STRIP,), "float32")
        T.reduce_sum(own, line, dim=0)
        T.copy(line, total[strip * _STRIP])
