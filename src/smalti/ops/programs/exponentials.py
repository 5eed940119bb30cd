"""Softmax and cross entropy. A row that fits a tile is read once. A wider one is summed in parts by a first kernel."""

from typing import Any

import smalti.language as T
from smalti.ops.programs.bands import MOST_PARTS, THREADS, Bands
from smalti.ops.programs.common import Number, Tile, program
from smalti.ops.programs.softmax import HIDDEN

PEAK, MASS, GAPS, FIELDS = range(4)
_MERGED_ROWS, _SUMMED = 32, 1024


def _origin(peak: Number) -> Number:
    """What to measure exponents from. While all so far are minus infinity, the peak itself would give NaN."""
    return T.if_then_else(peak == HIDDEN, 0.0, peak)


@T.macro
def _weigh(bands: Bands, values: Tile, first: Number, part: Number, held: Tile, peak: Tile, mass: Tile) -> None:
    """Find each row's peak and its sum of exp(value - peak). `held` is left with the last chunk's terms."""
    (old_peak,) = bands.per_row(1)
    T.fill(peak, HIDDEN)
    T.clear(mass)
    for turn in T.serial(bands.turns(part)):
        bands.fetch(first, part + turn * bands.parts, HIDDEN, (values, held))
        T.copy(peak, old_peak)
        T.reduce_max(held, peak, dim=1, clear=False)
        for i in T.Parallel(bands.rows):
            mass[i] *= T.exp(old_peak[i] - _origin(peak[i]))
        for i, j in T.Parallel(bands.rows, bands.cols):
            held[i, j] = T.exp(held[i, j] - _origin(peak[i]))
        T.reduce_sum(held, mass, dim=1, clear=False)


@T.macro
def _add_parts(partials: Tile, field: int, first: Number, total: Tile) -> None:
    terms = T.alloc_fragment((total.shape[0], MOST_PARTS), "float32")
    for i, part in T.Parallel(*terms.shape):
        terms[i, part] = partials[first + i, field, part]
    T.reduce_sum(terms, total, dim=1)


@T.macro
def _merge(partials: Tile, first: Number, peak: Tile, mass: Tile) -> None:
    """The peaks and masses of whole rows, from those of their parts."""
    peaks, masses = [T.alloc_fragment((peak.shape[0], MOST_PARTS), "float32") for _ in range(2)]
    for i, part in T.Parallel(*peaks.shape):
        peaks[i, part] = T.if_then_else(part < partials.shape[2], partials[first + i, PEAK, part], HIDDEN)
        masses[i, part] = partials[first + i, MASS, part]
    T.reduce_max(peaks, peak, dim=1)
    for i, part in T.Parallel(*peaks.shape):
        masses[i, part] *= T.exp(peaks[i, part] - _origin(peak[i]))
    T.reduce_sum(masses, mass, dim=1)


@program(outputs=1)
def softmax(dtype: str, capacity: int, multiple: int) -> Any:
    usual = Bands(capacity, multiple)

    @T.macro
    def launch(bands: Bands, values: Tile, out: Tile) -> None:
        if bands.is_wide:
            partials = T.alloc_global((bands.count, GAPS, bands.parts), "float32")
            with T.Kernel(bands.parts, bands.count, threads=bands.summing_threads) as (part, row):
                peak, mass = bands.per_row(2)
                _weigh(bands, values, row, part, bands.tile(), peak, mass)
                partials[row, PEAK, part], partials[row, MASS, part] = peak[0], mass[0]
        with T.Kernel(bands.chunks, bands.bands, threads=bands.threads) as (chunk, band):
            first, held, (peak, mass) = bands.first_row(band), bands.tile(), bands.per_row(2)
            if bands.is_wide:
                bands.fetch(first, chunk, HIDDEN, (values, held))
                _merge(partials, first, peak, mass)
            else:
                _weigh(bands, values, first, 0, held, peak, mass)
            for i in T.Parallel(bands.rows):
                mass[i] = 1 / mass[i]
            if bands.is_wide:
                bands.store(out, first, chunk, lambda i, j: T.exp(held[i, j] - peak[i]) * mass[i])
            else:
                bands.store(out, first, chunk, lambda i, j: held[i, j] * mass[i])

    @T.prim_func
    def soften(values: usual.matrix(dtype), out: usual.matrix(dtype)) -> None:
        for bands, runs in usual.ways(1):
            if runs:
                launch(bands, values, out)

    return soften


@program(outputs=1)
def softmax_backward(dtype: str, capacity: int, multiple: int) -> Any:
    usual = Bands(capacity, multiple)
    matrix = usual.matrix(dtype)

    @T.macro
    def launch(bands: Bands, gradient: Tile, out: Tile, of_values: Tile) -> None:
        def fetched(first: Number, chunk: Number) -> tuple[Tile, Tile]:
            arriving, share = bands.tile(dtype), bands.tile(dtype)
            bands.fetch(first, chunk, 0, (gradient, arriving), (out, share))
            return arriving, share

        @T.macro
        def add_products(arriving: Tile, share: Tile, expected: Tile) -> None:
            terms = bands.tile()
            for i, j in T.Parallel(bands.rows, bands.cols):
                terms[i, j] = T.float32(arriving[i, j]) * share[i, j]
            T.reduce_sum(terms, expected, dim=1, clear=False)

        if bands.is_wide:
            partials = T.alloc_global((bands.count, 1, bands.parts), "float32")
            with T.Kernel(bands.parts, bands.count, threads=THREADS) as (part, row):
                (expected,) = bands.per_row(1)
                T.clear(expected)
                for turn in T.serial(bands.turns(part)):
                    add_products(*fetched(row, part + turn * bands.parts), expected)
                partials[row, 0, part] = expected[0]
        with T.Kernel(bands.chunks, bands.bands, threads=bands.threads) as (chunk, band):
            first, (expected,) = bands.first_row(band), bands.per_row(1)
            arriving, share = fetched(first, chunk)
            if bands.is_wide:
                _add_parts(partials, 0, first, expected)
            else:
                T.clear(expected)
                add_products(arriving, share, expected)
            bands.store(of_values, first, chunk, lambda i, j: (arriving[i, j] - expected[i]) * share[i, j])

    @T.prim_func
    def soften_backward(gradient: matrix, out: matrix, of_values: matrix) -> None:
        for bands, runs in usual.ways(2):
            if runs:
                launch(bands, gradient, out, of_values)

    return soften_backward


@program(outputs=3)
def cross_entropy(
    dtype: str,
    capacity: int,
    multiple: int,
    label_dtype: str,
    ignored: int,
    smoothing: float,
    reduction: str,
    loss_dtype: str,
) -> Any:
    """`norms` has each row's peak and the logarithm of its mass: their sum would lose digits.

    Unless the reduction is "none", `counted` is the number of labels that are not ignored.
    """
    bands, reduces = Bands(capacity, multiple), reduction != "none"
    count, width, rows = bands.count, bands.width, _MERGED_ROWS if bands.is_wide else bands.rows
    blocks = T.ceildiv(count, rows)

    @T.prim_func
    def surprise(
        logits: bands.matrix(dtype),
        labels: T.Tensor((count,), label_dtype),
        loss: T.Tensor((1 if reduces else count,), loss_dtype),
        norms: T.Tensor((count, 2)),
        counted: T.Tensor((1 if reduces else 0,)),
    ) -> None:
        def picked(row: Number) -> Number:
            return T.float32(logits[row, T.min(T.max(labels[row], 0), width - 1)])

        @T.macro
        def survey(first: Number, part: Number) -> list[Tile]:
            """Each row's peak and mass, and for smoothing the sum of how far each logit is below the label's."""
            held, (peak, mass, gaps, level) = bands.tile(), bands.per_row(4)
            _weigh(bands, logits, first, part, held, peak, mass)
            T.clear(gaps)
            if smoothing:
                for i in T.Parallel(bands.rows):
                    level[i] = _origin(picked(first + i))
                for turn in T.serial(bands.turns(part)):
                    chunk = part + turn * bands.parts
                    bands.fetch(first, chunk, HIDDEN, (logits, held))
                    start, stop = bands.holding(first, chunk)
                    for i, j in T.Parallel(bands.rows, bands.cols):
                        held[i, j] = T.if_then_else(start[i] <= j < stop[i], level[i] - held[i, j], 0)
                    T.reduce_sum(held, gaps, dim=1, clear=False)
            return [peak, mass, gaps]

        sums = T.alloc_global((2, blocks), "float32") if reduces else None
        if bands.is_wide:
            partials = T.alloc_global((count, FIELDS, bands.parts), "float32")
            with T.Kernel(bands.parts, bands.count, threads=bands.summing_threads) as (part, row):
                for field, found in enumerate(survey(row, part)):
                    partials[row, field, part] = found[0]
        with T.Kernel(blocks, threads=bands.threads) as block:
            first, own = block * rows, T.alloc_fragment((rows,), "float32")
            if bands.is_wide:
                peak, mass, gaps = [T.alloc_fragment((rows,), "float32") for _ in range(3)]
                _merge(partials, first, peak, mass)
                if smoothing:
                    _add_parts(partials, GAPS, first, gaps)
            else:
                peak, mass, gaps = survey(first, 0)
            counts = T.alloc_fragment((rows,), "float32")
            for i in T.Parallel(rows):
                row = first + i
                label, log_mass, level = labels[row], T.log(mass[i]), picked(row)
                is_counted = row < count and label != ignored
                is_known = not is_counted or 0 <= label < width
                T.device_assert(is_known, "cross_entropy: a target is neither a class nor ignore_index")
                gap = peak[i] - level
                if smoothing:
                    gap = (1 - smoothing) * gap + smoothing * (peak[i] - _origin(level) + gaps[i] / T.float32(width))
                own[i], counts[i] = T.if_then_else(is_counted, gap + log_mass, 0), T.if_then_else(is_counted, 1, 0)
                norms[row, 0], norms[row, 1] = peak[i], log_mass
            if reduces:
                for field, terms in enumerate([own, counts]):
                    total = T.alloc_fragment((1,), "float32")
                    T.reduce_sum(terms, total, dim=0)
                    sums[field, block] = total[0]
            else:
                T.copy(own, loss[first])
        if reduces:
            with T.Kernel(1, threads=THREADS):
                terms, totals = T.alloc_fragment((2, _SUMMED), "float32"), T.alloc_shared((2,), "float32")
                T.clear(terms)
                for turn in T.serial(T.ceildiv(blocks, _SUMMED)):
                    for field, j in T.Parallel(2, _SUMMED):
                        terms[field, j] += sums[field, turn * _SUMMED + j]
                T.reduce_sum(terms, totals, dim=1)
                loss[0], counted[0] = T.ieee_fdiv(totals[0], totals[1]) if reduction == "mean" else totals[0], totals[1]

    return surprise


@program(outputs=1)
def cross_entropy_backward(
    dtype: str,
    capacity: int,
    multiple: int,
    label_dtype: str,
    ignored: int,
    smoothing: float,
    reduction: str,
    loss_dtype: str,
) -> Any:
    bands, reduces = Bands(capacity, multiple), reduction != "none"
    count, width = bands.count, bands.width

    @T.prim_func
    def surprise_backward(
        gradient: T.Tensor((1 if reduces else count,), loss_dtype),
        logits: bands.matrix(dtype),
        labels: T.Tensor((count,), label_dtype),
        norms: T.Tensor((count, 2)),
        counted: T.Tensor((1 if reduces else 0,)),
        of_logits: bands.matrix(dtype),
    ) -> None:
        with T.Kernel(bands.chunks, bands.bands, threads=bands.threads) as (chunk, band):
            first, held, (arriving, peak, log_mass) = bands.first_row(band), bands.tile(dtype), bands.per_row(3)
            label = T.alloc_fragment((bands.rows,), "int32")  # -1 in a row that is ignored
            bands.fetch(first, chunk, 0, (logits, held))
            for i in T.Parallel(bands.rows):
                label[i] = T.if_then_else(labels[first + i] == ignored, -1, labels[first + i])
                arriving[i] = T.float32(gradient[0 if reduces else first + i]) / (
                    counted[0] if reduction == "mean" else 1
                )
                peak[i], log_mass[i] = norms[first + i, 0], norms[first + i, 1]

            def slope(i: Number, j: Number) -> Number:
                share = T.exp(held[i, j] - peak[i] - log_mass[i])
                due = T.if_then_else(j == bands.place(first + i, chunk, label[i]), 1 - smoothing, 0.0)
                excess = share - due - smoothing / T.float32(width) if smoothing else share - due
                return T.if_then_else(label[i] < 0, 0, excess * arriving[i])

            bands.store(of_logits, first, chunk, slope)

    return surprise_backward
