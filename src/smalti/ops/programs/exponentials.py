"""Softmax and cross entropy, on rows whose width is dynamic.

`capacity` is a power of two that holds a row. If it is more than WIDEST, rows of any width are swept in chunks.
"""

from typing import Any

import smalti.language as T
from smalti.ops.programs.common import Number, Tile, program, size

NARROWEST, WIDEST = 128, 8192
ELEMENTS, THREADS = 4096, 256


def _tile(capacity: int, width: Number) -> tuple[int, int, Number]:
    """Its rows and columns, and the chunks of a row."""
    if capacity > WIDEST:
        return 1, WIDEST, T.ceildiv(width, WIDEST)
    return max(1, ELEMENTS // capacity), capacity, 1


def _origin(peak: Number) -> Number:
    """What to measure exponents from. While all so far are minus infinity, the peak itself would give NaN."""
    return T.if_then_else(peak == -T.infinity("float32"), 0.0, peak)


@T.macro
def _weigh(values: Tile, first: Number, chunks: Number, held: Tile, peak: Tile, mass: Tile) -> None:
    """Find each row's peak and its sum of exp(value - peak). `held` is left with the last chunk's terms."""
    rows, cols = held.shape
    old_peak = T.alloc_fragment((rows,), "float32")
    T.annotate_safe_value({values: -T.infinity(values.dtype)})
    T.fill(peak, -T.infinity("float32"))
    T.clear(mass)
    for chunk in T.serial(chunks):
        T.copy(values[first, chunk * cols], held)
        T.copy(peak, old_peak)
        T.reduce_max(held, peak, dim=1, clear=False)
        for i in T.Parallel(rows):
            mass[i] *= T.exp(old_peak[i] - _origin(peak[i]))
        for i, j in T.Parallel(rows, cols):
            held[i, j] = T.exp(held[i, j] - _origin(peak[i]))
        T.reduce_sum(held, mass, dim=1, clear=False)


@program(outputs=1)
def softmax(dtype: str, capacity: int, multiple: int) -> Any:
    count, width = size("count"), size("width", multiple)
    (rows, cols, chunks), matrix = _tile(capacity, width), T.Tensor((count, width), dtype)

    @T.prim_func
    def soften(values: matrix, out: matrix) -> None:
        with T.Kernel(T.ceildiv(count, rows), threads=THREADS) as band:
            held = T.alloc_fragment((rows, cols), "float32")
            peak, mass = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "float32")
            _weigh(values, band * rows, chunks, held, peak, mass)
            for chunk in T.serial(chunks):
                for i, j in T.Parallel(rows, cols):
                    at = band * rows + i, chunk * cols + j
                    out[at] = (T.exp(values[at] - peak[i]) if capacity > WIDEST else held[i, j]) / mass[i]

    return soften


@program(outputs=1)
def softmax_backward(dtype: str, capacity: int, multiple: int) -> Any:
    count, width = size("count"), size("width", multiple)
    (rows, cols, chunks), matrix = _tile(capacity, width), T.Tensor((count, width), dtype)

    @T.prim_func
    def soften_backward(gradient: matrix, out: matrix, of_values: matrix) -> None:
        with T.Kernel(T.ceildiv(count, rows), threads=THREADS) as band:
            arriving, share = T.alloc_fragment((rows, cols), dtype), T.alloc_fragment((rows, cols), dtype)
            terms, expected = T.alloc_fragment((rows, cols), "float32"), T.alloc_fragment((rows,), "float32")

            def fetch(chunk: Number) -> None:
                T.copy(gradient[band * rows, chunk * cols], arriving)
                T.copy(out[band * rows, chunk * cols], share)

            T.clear(expected)
            for chunk in T.serial(chunks):
                fetch(chunk)
                for i, j in T.Parallel(rows, cols):
                    terms[i, j] = T.float32(arriving[i, j]) * share[i, j]
                T.reduce_sum(terms, expected, dim=1, clear=False)
            for chunk in T.serial(chunks):
                if capacity > WIDEST:
                    fetch(chunk)
                for i, j in T.Parallel(rows, cols):
                    of_values[band * rows + i, chunk * cols + j] = (arriving[i, j] - expected[i]) * share[i, j]

    return soften_backward


@program(outputs=2)
def cross_entropy(dtype: str, capacity: int, multiple: int, label_dtype: str, ignored: int, smoothing: float) -> Any:
    """`norms` has each row's peak and the logarithm of its mass: their sum would lose digits."""
    count, width = size("count"), size("width", multiple)
    rows, cols, chunks = _tile(capacity, width)

    @T.prim_func
    def surprise(
        logits: T.Tensor((count, width), dtype),
        labels: T.Tensor((count,), label_dtype),
        losses: T.Tensor((count,)),
        norms: T.Tensor((count, 2)),
    ) -> None:
        with T.Kernel(T.ceildiv(count, rows), threads=THREADS) as band:
            held = T.alloc_fragment((rows, cols), "float32")
            peak, mass, gaps = [T.alloc_fragment((rows,), "float32") for _ in range(3)]
            _weigh(logits, band * rows, chunks, held, peak, mass)
            if smoothing:
                T.clear(gaps)
                for chunk in T.serial(chunks):
                    for i, j in T.Parallel(rows, cols):
                        col = chunk * cols + j
                        held[i, j] = T.if_then_else(col < width, peak[i] - logits[band * rows + i, col], 0)
                    T.reduce_sum(held, gaps, dim=1, clear=False)
            for i in T.Parallel(rows):
                row = band * rows + i
                label, log_mass = labels[row], T.log(mass[i])
                is_known = row >= count or label == ignored or 0 <= label < width
                T.device_assert(is_known, "cross_entropy: a target is neither a class nor ignore_index")
                gap = peak[i] - logits[row, label]
                blended = (1 - smoothing) * gap + smoothing * gaps[i] / T.float32(width) if smoothing else gap
                losses[row] = T.if_then_else(label == ignored, 0, blended + log_mass)
                norms[row, 0], norms[row, 1] = peak[i], log_mass

    return surprise


@program(outputs=1)
def cross_entropy_backward(
    dtype: str, capacity: int, multiple: int, label_dtype: str, ignored: int, smoothing: float
) -> Any:
    count, width = size("count"), size("width", multiple)
    cols, matrix = min(capacity, ELEMENTS), T.Tensor((count, width), dtype)
    rows, chunks = ELEMENTS // cols, T.max(T.ceildiv(width, cols), 1)

    @T.prim_func
    def surprise_backward(
        gradient: T.Tensor((count,)),
        logits: matrix,
        labels: T.Tensor((count,), label_dtype),
        norms: T.Tensor((count, 2)),
        of_logits: matrix,
    ) -> None:
        with T.Kernel(T.ceildiv(count, rows) * chunks, threads=THREADS) as block:
            arriving, peak, log_mass = [T.alloc_fragment((rows,), "float32") for _ in range(3)]
            label = T.alloc_fragment((rows,), "int32")  # -1 in a row that is ignored
            first, edge = block // chunks * rows, block % chunks * cols
            for i in T.Parallel(rows):
                label[i] = T.if_then_else(labels[first + i] == ignored, -1, labels[first + i])
                arriving[i], peak[i], log_mass[i] = gradient[first + i], norms[first + i, 0], norms[first + i, 1]
            for i, j in T.Parallel(rows, cols):
                share = T.exp(logits[first + i, edge + j] - peak[i] - log_mass[i])
                due = T.if_then_else(edge + j == label[i], 1 - smoothing, 0.0)
                excess = share - due - smoothing / T.float32(width) if smoothing else share - due
                of_logits[first + i, edge + j] = T.if_then_else(label[i] < 0, 0, excess * arriving[i])

    return surprise_backward
