"""Matrix products: plain, gated, with scales, and by groups of rows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import smalti.language as T
from smalti.ops.programs.common import Number, Tile, program, size, strided
from smalti.ops.programs.pointwise import ACTIVATIONS

BLOCK = 128
"""The elements along k that one scale of an fp8 matrix covers."""


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    threads: int


TILES = {
    "hopper": (Tiles(128, 256, 64, 4, 256), Tiles(64, 128, 64, 6, 128), Tiles(64, 32, 128, 4, 128)),
    "gpu": (Tiles(128, 128, 32, 3, 256), Tiles(32, 32, 128, 3, 128)),
    "cpu": (Tiles(96, 128, 128, 0, 128),),
}
"""From the largest down. A call runs the first that gives it enough blocks, so no size needs another compilation."""

FLOAT32_TILES = {"hopper": (Tiles(128, 128, 32, 3, 256),), "gpu": (Tiles(64, 128, 32, 2, 256),), "cpu": TILES["cpu"]}
SCALED_TILES = {
    "hopper": Tiles(128, 256, BLOCK, 4, 256),
    "gpu": Tiles(64, 128, BLOCK, 2, 256),
    "cpu": Tiles(48, 128, BLOCK, 0, 128),
}
ENOUGH_BLOCKS, PANEL = 56, 8
BY_ROWS = T.GemmWarpPolicy.FullRow


def _tiles(dtype: str, chip: str) -> tuple[Tiles, ...]:
    return (FLOAT32_TILES if dtype == "float32" else TILES)[chip]


def _grids(tiles: Sequence[Tiles], m: Number, n: Number, batch: Number) -> Iterator[tuple[Tiles, tuple[Number, ...]]]:
    """Each tile with its grid, which is empty for all but one of them."""
    is_left = 1
    for tile in tiles:
        rows, cols = T.ceildiv(m, tile.m), T.ceildiv(n, tile.n)
        blocks = T.min(rows, ENOUGH_BLOCKS) * T.min(cols, ENOUGH_BLOCKS) * T.min(batch, ENOUGH_BLOCKS)
        suits = 1 if tile is tiles[-1] else T.min(blocks // ENOUGH_BLOCKS, 1)
        yield tile, (rows, cols, batch * is_left * suits)
        is_left *= 1 - suits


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
    grids = list(_grids(_tiles(dtype, chip), m, n, batch))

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
    grids = list(_grids(_tiles(dtype, chip), m, 2 * n, 1))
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


@program(outputs=1)
def scaled_product(
    dtype: str, chip: str, formats: tuple[str, str], multiples: tuple[int, int], covers: tuple[int, int], is_deep: bool
) -> Any:
    """Each block along k is summed on its own, then scaled and added in float32, one strip of columns at a time.

    A scale `covers` so many rows, and so many columns. Unless `is_deep` it covers all of k, and is applied at the end.
    """
    m, (n, k), tile = size("m"), map(size, "nk", multiples), SCALED_TILES[chip]
    depth = T.ceildiv(k, BLOCK) if is_deep else 1
    strips = list(range(0, tile.n, BLOCK))
    is_fetched = is_deep and covers[1] == BLOCK

    @T.prim_func
    def scaled_matmul(
        left: T.Tensor((m, k), formats[0]),
        right: T.Tensor((n, k), formats[1]),
        left_scales: strided("left_scales", (T.ceildiv(m, covers[0]), depth), "float32"),
        right_scales: strided("right_scales", (depth, T.ceildiv(n, covers[1])), "float32"),
        out: T.Tensor((m, n), dtype),
    ) -> None:
        with T.Kernel(T.ceildiv(m, tile.m), T.ceildiv(n, tile.n), threads=tile.threads) as (row, col):
            left_tile = T.alloc_shared((tile.m, BLOCK), formats[0])
            right_tiles = [T.alloc_shared((BLOCK, BLOCK), formats[1]) for _ in strips]
            part, *totals = [T.alloc_fragment((tile.m, BLOCK), "float32") for _ in range(1 + len(strips))]
            row_scale, strip_scale = T.alloc_fragment((tile.m,), "float32"), T.alloc_local((len(strips),), "float32")
            factors = [T.alloc_fragment((tile.m,), "float32") for _ in strips]

            @T.macro
            def fetch(step: Number) -> None:
                """A step ahead, so that no product waits for them."""
                for i in T.Parallel(tile.m):
                    row_scale[i] = left_scales[(row * tile.m + i) // covers[0], step]
                for at, strip in enumerate(strips):
                    strip_scale[at] = right_scales[step, (col * tile.n + strip) // BLOCK] if is_fetched else 1

            def col_scale(step: Number, j: Number) -> Number:
                return right_scales[step, (col * tile.n + j) // covers[1]]

            T.use_swizzle(PANEL)
            for total in totals:
                T.clear(total)
            fetch(0)
            for step in T.Pipelined(T.ceildiv(k, BLOCK), num_stages=tile.stages):
                T.copy(left[row * tile.m, step * BLOCK], left_tile)
                for strip, right_tile in zip(strips, right_tiles, strict=True):
                    T.copy(right[col * tile.n + strip, step * BLOCK], right_tile)
                if is_deep:
                    for at, factor in enumerate(factors):
                        for i in T.Parallel(tile.m):
                            factor[i] = row_scale[i] * strip_scale[at]
                    fetch(step + 1)
                for strip, right_tile, factor, total in zip(strips, right_tiles, factors, totals, strict=True):
                    T.gemm(left_tile, right_tile, part, False, True, BY_ROWS, True)
                    for i, j in T.Parallel(tile.m, BLOCK):
                        weight = factor[i] * (1 if is_fetched else col_scale(step, strip + j)) if is_deep else 1
                        total[i, j] += part[i, j] * weight
            for strip, total in zip(strips, totals, strict=True):
                if not is_deep:
                    for i, j in T.Parallel(tile.m, BLOCK):
                        total[i, j] *= row_scale[i] * col_scale(0, strip + j)
                T.copy(total, out[row * tile.m, col * tile.n + strip])

    return scaled_matmul


@program(outputs=1)
def grouped_product(dtype: str, chip: str, precision: str, multiples: tuple[int, int], flipped: bool) -> Any:
    """Each group starts a new band of rows. The rows past the last group make one more, which has nothing to add."""
    m, groups, (n, k), tile = size("m"), size("groups"), map(size, "nk", multiples), _tiles(dtype, chip)[0]
    bands = T.ceildiv(m, tile.m) + groups

    @T.prim_func
    def grouped_matmul(
        left: T.Tensor((m, k), dtype),
        right: T.Tensor((groups, *_stored(k, n, flipped)), dtype),
        ends: T.Tensor((groups,), "int32"),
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
