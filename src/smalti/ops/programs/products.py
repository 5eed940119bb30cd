"""Matrix products: plain, gated, with scales, and by groups of rows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import smalti.language as T
from smalti.ops.programs.common import BY_ROWS, SM_COUNT, Number, Tile, program, size
from smalti.ops.programs.pointwise import ACTIVATIONS

BLOCK = 128
"""The elements along k that one scale of an fp8 matrix covers."""

SCALE_PADDING = 4


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    threads: int


TILES = {
    "hopper": (
        Tiles(128, 256, 64, 3, 256),
        Tiles(128, 64, 128, 4, 128),
        Tiles(64, 64, 128, 6, 128),
        Tiles(16, 32, 256, 4, 128),
    ),
    "gpu": (Tiles(128, 128, 32, 3, 256), Tiles(16, 32, 128, 4, 128)),
    "cpu": (Tiles(96, 128, 128, 0, 128), Tiles(18, 64, 128, 0, 128)),
}
"""From the largest down. A call runs the first that it half fills and that gives it enough blocks.

All are in one program, so no size needs another compilation.
"""

FLOAT32_TILES = {"hopper": (Tiles(128, 128, 32, 3, 256),), "gpu": (Tiles(64, 128, 32, 2, 256),), "cpu": TILES["cpu"]}
SCALED_TILES = {
    "hopper": (Tiles(192, 128, BLOCK, 4, 384), Tiles(128, 256, BLOCK, 3, 256)),
    "gpu": (Tiles(64, 128, BLOCK, 2, 256),),
    "cpu": (Tiles(64, 128, BLOCK, 0, 128),),
}
ENOUGH_BLOCKS, PANEL = 56, 8


def _tiles(dtype: str, chip: str) -> tuple[Tiles, ...]:
    return (FLOAT32_TILES if dtype == "float32" else TILES)[chip]


def _grids(dtype: str, chip: str, m: Number, n: Number, batch: Number) -> Iterator[tuple[Tiles, tuple[Number, ...]]]:
    """Each tile with its grid, which is empty for all but one of them."""
    tiles, enough, is_left = _tiles(dtype, chip), 1 if chip == "cpu" else ENOUGH_BLOCKS, 1
    for tile in tiles:
        rows, cols = T.ceildiv(m, tile.m), T.ceildiv(n, tile.n)
        blocks = T.min(rows, enough) * T.min(cols, enough) * T.min(batch, enough)
        suits = 1 if tile is tiles[-1] else T.min(T.min(blocks // enough, m // (tile.m // 2 + 1)), 1)
        yield tile, (rows, cols, batch * is_left * suits)
        is_left *= 1 - suits


def _quickest(tiles: tuple[Tiles, ...], m: Number, n: Number) -> list[tuple[Tiles, Number]]:
    """Each of one or two tiles, with 1 if it is to run. The first is a little quicker, unless it leaves more idle."""
    if len(tiles) == 1:
        return [(tiles[0], 1)]
    waves = [T.ceildiv(T.min(T.ceildiv(m, tile.m) * T.ceildiv(n, tile.n), 1 << 30), SM_COUNT) for tile in tiles]
    first, second = (count * tile.m * tile.n for count, tile in zip(waves, tiles, strict=True))
    is_first = T.min(T.max(second + second // 32 - first, 0), 1)
    return [(tiles[0], is_first), (tiles[1], 1 - is_first)]


def _stored(rows: Number, cols: Number, flipped: bool) -> tuple[Number, Number]:
    return (cols, rows) if flipped else (rows, cols)


def _send(total: Tile, corner: Any, dtype: str) -> None:
    staged = T.alloc_shared(total.shape, dtype)
    T.copy(total, staged)
    T.copy(staged, corner)


@program(outputs=1)
def product(
    dtype: str,
    chip: str,
    precision: str,
    multiples: tuple[int, int, int],
    flip_left: bool,
    flip_right: bool,
    biased: bool,
    activation: str | None,
) -> Any:
    batch, (m, n, k) = size("batch"), map(size, "mnk", multiples)
    grids = list(_grids(dtype, chip, m, n, batch))

    @T.prim_func
    def matmul(
        left: T.Tensor((batch, *_stored(m, k, flip_left)), dtype),
        right: T.Tensor((batch, *_stored(k, n, flip_right)), dtype),
        bias: T.Tensor((n,), dtype),
        out: T.Tensor((batch, m, n), dtype),
    ) -> None:
        for tile, grid in grids:
            with T.Kernel(*grid, threads=tile.threads) as (row, col, item):
                left_tile = T.alloc_shared(_stored(tile.m, tile.k, flip_left), dtype)
                right_tile = T.alloc_shared(_stored(tile.k, tile.n, flip_right), dtype)
                total = T.alloc_fragment((tile.m, tile.n), "float32")
                T.use_swizzle(PANEL)
                T.clear(total)
                for step in T.Pipelined(T.ceildiv(k, tile.k), num_stages=tile.stages):
                    T.copy(left[item, *_stored(row * tile.m, step * tile.k, flip_left)], left_tile)
                    T.copy(right[item, *_stored(step * tile.k, col * tile.n, flip_right)], right_tile)
                    T.gemm(left_tile, right_tile, total, flip_left, flip_right, precision=precision)
                if biased:
                    for i, j in T.Parallel(tile.m, tile.n):
                        total[i, j] += bias[col * tile.n + j]
                if activation:
                    for i, j in T.Parallel(tile.m, tile.n):
                        total[i, j] = ACTIVATIONS[activation](total[i, j])[0]
                _send(total, out[item, row * tile.m, col * tile.n], dtype)

    return matmul


@program(outputs=3)
def gated_product(dtype: str, chip: str, precision: str, multiples: tuple[int, int], keeps: bool) -> Any:
    """silu(left @ gates.T) * (left @ ups.T). Half of a tile's columns come from each. It `keeps` both for training."""
    m, (n, k) = size("m"), map(size, "nk", multiples)
    grids = list(_grids(dtype, chip, m, 2 * n, 1))
    weights, kept = T.Tensor((n, k), dtype), T.Tensor((m if keeps else 0, n), dtype)

    @T.prim_func
    def gated_matmul(
        left: T.Tensor((m, k), dtype), gates: weights, ups: weights, out: T.Tensor((m, n), dtype), gate: kept, up: kept
    ) -> None:
        for tile, grid in grids:
            half = tile.n // 2
            with T.Kernel(*grid, threads=tile.threads) as (row, col, _):
                left_tile, right_tile = T.alloc_shared((tile.m, tile.k), dtype), T.alloc_shared((tile.n, tile.k), dtype)
                total = T.alloc_fragment((tile.m, tile.n), "float32")
                T.use_swizzle(PANEL)
                T.clear(total)
                for step in T.Pipelined(T.ceildiv(k, tile.k), num_stages=tile.stages):
                    T.copy(left[row * tile.m, step * tile.k], left_tile)
                    T.copy(gates[col * half, step * tile.k], right_tile[:half, :])
                    T.copy(ups[col * half, step * tile.k], right_tile[half:, :])
                    T.gemm(left_tile, right_tile, total, False, True, BY_ROWS, precision=precision)
                for tensor in [gate, up, out] if keeps else [out]:
                    result = T.alloc_fragment((tile.m, half), dtype)
                    for i, j in T.Parallel(tile.m, half):
                        level, factor = total[i, j], total[i, half + j]
                        mixed = ACTIVATIONS["silu"](level)[0] * factor
                        result[i, j] = level if tensor is gate else factor if tensor is up else mixed
                    T.copy(result, tensor[row * tile.m, col * half])

    return gated_matmul


class _Scales:
    """The scales of an operand with `extent` rows, of which one covers 1 or BLOCK, and a block's tile of them.

    They lie as cuBLAS wants them, [steps, rows] or [blocks of rows, steps], padded so that TMA can load them.
    """

    def __init__(self, extent: Number, steps: Number, cover: int) -> None:
        self._is_fine = cover == 1
        outer, inner = (steps, extent) if self._is_fine else (T.ceildiv(extent, BLOCK), steps)
        self.shape = outer, T.ceildiv(inner, SCALE_PADDING) * SCALE_PADDING

    def fetch(self, scales: Tile, band: Number, side: int, step: Number) -> Callable[[Number], Number]:
        """Start loading, and give what reads a row's scale."""
        first = band * side
        if self._is_fine:
            line = T.alloc_shared((side,), "float32")
            T.copy(scales[step, first], line)
            return lambda row: line[row]
        patch = T.alloc_shared((side // BLOCK + 1, SCALE_PADDING), "float32")
        T.copy(scales[first // BLOCK, step // SCALE_PADDING * SCALE_PADDING], patch)
        return lambda row: patch[(first % BLOCK + row) // BLOCK, step % SCALE_PADDING]


@program(outputs=1)
def scaled_product(
    dtype: str, chip: str, formats: tuple[str, str], multiples: tuple[int, int], covers: tuple[int, int], is_deep: bool
) -> Any:
    """Each block along k is summed on its own, then scaled and added in float32, one strip of columns at a time.

    A scale `covers` so many rows, and so many columns. Unless `is_deep` it covers all of k, and is applied at the end.
    """
    m, (n, k) = size("m"), map(size, "nk", multiples)
    depth = T.ceildiv(k, BLOCK) if is_deep else 1
    of_rows, of_cols = _Scales(m, depth, covers[0]), _Scales(n, depth, covers[1])

    @T.macro
    def multiply(
        tile: Tiles, runs: Number, left: Tile, right: Tile, left_scales: Tile, right_scales: Tile, out: Tile
    ) -> None:
        strips = list(range(0, tile.n, BLOCK))
        with T.Kernel(T.ceildiv(m, tile.m), T.ceildiv(n, tile.n), runs, threads=tile.threads) as (row, col, _):
            left_tile = T.alloc_shared((tile.m, BLOCK), formats[0])
            right_tiles = [T.alloc_shared((BLOCK, BLOCK), formats[1]) for _ in strips]
            part, *totals = [T.alloc_fragment((tile.m, BLOCK), "float32") for _ in range(1 + len(strips))]
            factors = [T.alloc_fragment((tile.m,), "float32") for _ in strips]

            def fetch_scales(step: Number) -> tuple[Any, Any]:
                return of_rows.fetch(left_scales, row, tile.m, step), of_cols.fetch(right_scales, col, tile.n, step)

            T.use_swizzle(PANEL)
            for total in totals:
                T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, BLOCK), num_stages=tile.stages):
                T.copy(left[row * tile.m, step * BLOCK], left_tile)
                for strip, right_tile in zip(strips, right_tiles, strict=True):
                    T.copy(right[col * tile.n + strip, step * BLOCK], right_tile)
                if is_deep:
                    row_scale, col_scale = fetch_scales(step)
                for strip, right_tile, factor, total in zip(strips, right_tiles, factors, totals, strict=True):
                    T.gemm(left_tile, right_tile, part, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                    if is_deep and not strip:  # while the first product runs
                        for i in T.Parallel(tile.m):
                            for edge, each in zip(strips, factors, strict=True):
                                each[i] = row_scale(i) * (col_scale(edge) if covers[1] == BLOCK else 1)
                    for i, j in T.Parallel(tile.m, BLOCK):
                        weight = factor[i] * (1 if covers[1] == BLOCK else col_scale(strip + j)) if is_deep else 1
                        total[i, j] += part[i, j] * weight
            if not is_deep:
                row_scale, col_scale = fetch_scales(0)
                for i, j in T.Parallel(tile.m, BLOCK):
                    for strip, total in zip(strips, totals, strict=True):
                        total[i, j] *= row_scale(i) * col_scale(strip + j)
            for strip, total in zip(strips, totals, strict=True):
                T.copy(total, out[row * tile.m, col * tile.n + strip])

    @T.prim_func
    def scaled_matmul(
        left: T.Tensor((m, k), formats[0]),
        right: T.Tensor((n, k), formats[1]),
        left_scales: T.Tensor(of_rows.shape),
        right_scales: T.Tensor(of_cols.shape),
        out: T.Tensor((m, n), dtype),
    ) -> None:
        for tile, runs in _quickest(SCALED_TILES[chip], m, n):
            multiply(tile, runs, left, right, left_scales, right_scales, out)

    return scaled_matmul


@program(outputs=1)
def grouped_product(
    dtype: str, chip: str, precision: str, multiples: tuple[int, int], flipped: bool, end_dtype: str
) -> Any:
    """Each group starts a new band of rows. The rows past the last group make one more, which has nothing to add."""
    m, groups, (n, k), tile = size("m"), size("groups"), map(size, "nk", multiples), _tiles(dtype, chip)[0]
    bands = T.ceildiv(m, tile.m) + groups

    @T.prim_func
    def grouped_matmul(
        left: T.Tensor((m, k), dtype),
        right: T.Tensor((groups, *_stored(k, n, flipped)), dtype),
        ends: T.Tensor((groups,), end_dtype),
        out: T.Tensor((m, n), dtype),
    ) -> None:
        places = T.alloc_global((bands, 3), "int32")  # each band's group, first row and end
        with T.Kernel(T.ceildiv(bands, 128), threads=128) as block:
            band = block * 128 + T.get_thread_binding()
            start: Number = T.alloc_var("int32")
            passed: Number = T.alloc_var("int32")
            for field in T.serial(3):
                places[band, field] = groups if field == 0 else 0
            for each in T.serial(groups + 1):
                end = T.if_then_else(each < groups, ends[each], m)
                T.device_assert(start <= end <= m, "grouped_matmul: offs must rise from 0 to at most the rows of mat_a")
                if band >= passed and start + (band - passed) * tile.m < end:
                    places[band, 0], places[band, 1], places[band, 2] = each, start + (band - passed) * tile.m, end
                passed += T.ceildiv(end - start, tile.m)
                start = end

        with T.Kernel(bands, T.ceildiv(n, tile.n), threads=tile.threads) as (band, col):
            left_tile = T.alloc_shared((tile.m, tile.k), dtype)
            right_tile = T.alloc_shared(_stored(tile.k, tile.n, flipped), dtype)
            total = T.alloc_fragment((tile.m, tile.n), "float32")
            group, first, end = places[band, 0], places[band, 1], places[band, 2]
            T.use_swizzle(PANEL)
            T.clear(total)
            for step in T.Pipelined(T.if_then_else(group < groups, T.ceildiv(k, tile.k), 0), num_stages=tile.stages):
                T.copy(left[first, step * tile.k], left_tile)
                T.copy(right[group, *_stored(step * tile.k, col * tile.n, flipped)], right_tile)
                T.gemm(left_tile, right_tile, total, False, flipped, precision=precision)
            for i, j in T.Parallel(tile.m, tile.n):
                if first + i < end:
                    out[first + i, col * tile.n + j] = total[i, j]

    return grouped_matmul
