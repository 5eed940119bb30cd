"""Matrix products, plain and gated."""

import math
from collections.abc import Callable
from typing import Any

import smalti.language as T
from smalti.ops.programs import dots, residuals
from smalti.ops.programs.common import BY_ROWS, Number, Tile, held, program, size
from smalti.ops.programs.pointwise import ACTIVATIONS
from smalti.ops.programs.tilings import DIRECT, Tiles, choices, grid, is_ever_split, is_small, place

PANEL = 8
_RUN, _LINE = 8, 64  # elements: those of one access, and those of which a padded row is a multiple
_COPIED = 32, _LINE  # rows and columns of one block


def stored(rows: Number, cols: Number, flipped: bool) -> tuple[Number, Number]:
    return (cols, rows) if flipped else (rows, cols)


def send(total: Tile, corner: Any, dtype: str, multiple: int) -> None:
    """If rows are no `multiple` of a run, neighbouring threads store neighbouring elements, which share sectors."""
    staged, threads = T.alloc_shared(total.shape, dtype), T.get_thread_extent()
    cols = math.gcd(total.shape[1], threads)
    dealt = T.Fragment(total.shape, forward_thread_fn=lambda i, j: i % (threads // cols) * cols + j % cols)
    T.copy(total, staged)
    T.copy(staged, corner, loop_layout=dealt if multiple < _RUN else None)


@T.macro
def _aligned(matrices: list[Tile], are_ragged: list[bool]) -> list[Tile]:
    """Stacks of matrices whose rows start at multiples of 16 bytes, as TMA needs. One launch pads all that do not."""
    results, copies, blocks, batch = list(matrices), [], 0, matrices[0].shape[0]
    for number, matrix in enumerate(matrices):
        if are_ragged[number]:
            _, rows, cols = matrix.shape
            bands, lines = T.ceildiv(rows, _COPIED[0]), T.ceildiv(cols, _LINE)
            padded = T.alloc_global((batch, rows, lines * _LINE), matrix.dtype)
            copies.append((matrix, padded, blocks, bands * lines, T.max(lines, 1)))
            results[number], blocks = padded, blocks + bands * lines
    if copies:
        with T.Kernel(blocks, batch, threads=_COPIED[0] * _LINE // _RUN) as (block, item):
            T.pdl_trigger()
            for matrix, padded, first, count, lines in copies:
                if first <= block < first + count:
                    own = held(block - first, 1 << 31)
                    top, edge = held(own // lines, 1 << 26) * _COPIED[0], held(own % lines, 1 << 25) * _LINE
                    for i, j in T.Parallel(*_COPIED):
                        padded[item, top + i, edge + j] = matrix[item, top + i, edge + j]
    return results


@T.macro
def _summed(tile: Tiles, part: Number, k: Number, add: Callable[[Number, Tile], None]) -> tuple[Tile, Number]:
    """What `add` sums over the places along k: the block's own rows of it, and how far down the tile they start."""
    total, steps = T.alloc_fragment((tile.m, tile.n), "float32"), T.ceildiv(k, tile.k * tile.parts)
    T.clear(total)
    for step in T.Pipelined(steps, num_stages=tile.stages):
        add((part * steps + step) * tile.k, total)
    if tile.parts == 1:
        T.use_swizzle(PANEL)
        own = total
    else:
        own = T.alloc_fragment((tile.m // tile.parts, tile.n), "float32")
        T.cluster_sum(total, own)
    return own, part * own.shape[0]


def _launch(tile: Tiles, m: Number, n: Number, batch: Number) -> Any:
    down, across = grid(tile, batch, m, n)
    return T.Kernel(down * tile.parts, across, batch, threads=tile.threads, cluster_dims=tile.parts)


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
    sum_dtype: str | None = None,
) -> Any:
    """With `sum_dtype`, the result has that, and so has an `addend` that is added to it."""
    batch, (m, n, k) = size("batch"), map(size, "mnk", multiples)
    along_rows = multiples[0 if flip_left else 2], multiples[2 if flip_right else 1]
    are_ragged = [chip != "cpu" and each < _RUN for each in along_rows]
    direct = DIRECT[flip_right and not flip_left]
    fits = "" if flip_left or sum_dtype or multiples[1] < _RUN else "mn" if flip_right else "m"
    result = T.Tensor((batch, m, n), sum_dtype or dtype)
    is_linear = chip == "hopper" and flip_right and not flip_left and min(multiples[1:]) == _RUN
    only_adds = is_linear and sum_dtype == dtype != "float32" and not (biased or activation)

    def finished(value: Number, bias: Tile, addend: Tile, *at: Number) -> Number:
        value = value + bias[at[2]] if biased else value
        value = ACTIVATIONS[activation](value)[0] if activation else value
        return value + addend[at] if sum_dtype else value

    @T.macro
    def multiply(tile: Tiles, left: Tile, right: Tile, bias: Tile, addend: Tile, out: Tile) -> None:
        with _launch(tile, m, n, batch) as (block, col, item):
            left_tile = T.alloc_shared(stored(tile.m, tile.k, flip_left), dtype)
            right_tile = T.alloc_shared(stored(tile.k, tile.n, flip_right), dtype)
            counts = grid(tile, batch, m, n)
            top, rows = place(tile, "m", m, counts[0], block // tile.parts)
            edge, cols = place(tile, "n", n, counts[1], col)
            if tile.fitted == "n":
                T.annotate_pass_configs({"smalti.multicast": False})
            if not is_ever_split(tile):
                T.annotate_pass_configs({"smalti.last_wave": False})
            if dtype == "float32" and precision == "ieee" and chip in ("hopper", "blackwell"):
                T.annotate_pass_configs({"smalti.last_wave": True})  # its steps are slow enough for any split

            def add(depth: Number, total: Tile) -> None:
                T.copy(left[item, *stored(top, depth, flip_left)], left_tile)
                T.copy(right[item, *stored(depth, edge, flip_right)], right_tile)
                T.gemm(left_tile, right_tile, total, flip_left, flip_right, precision=precision)

            total, down = _summed(tile, block % tile.parts, k, add)
            if biased or activation or sum_dtype:
                for i, j in T.Parallel(*total.shape):
                    total[i, j] = finished(total[i, j], bias, addend, item, top + down + i, edge + j)
            if tile.parts == 1 and tile not in DIRECT:
                send(total, out[item, top : top + rows, edge : edge + cols], out.dtype, multiples[1])
            else:
                T.copy(total, out[item, top + down, edge])

    @T.prim_func
    def matmul(
        left: T.Tensor((batch, *stored(m, k, flip_left)), dtype),
        right: T.Tensor((batch, *stored(k, n, flip_right)), dtype),
        bias: T.Tensor((n,), dtype),
        addend: result,
        out: result,
    ) -> None:
        if chip == "cpu" and flip_right and not flip_left and m <= dots.FEW_ROWS:
            with T.Kernel(T.ceildiv(n, dots.COLUMNS), batch) as (block, item):
                for col in T.serial(block * dots.COLUMNS, T.min((block + 1) * dots.COLUMNS, n)):
                    for row in T.serial(m):
                        value = dots.dot(left, (item, row), right, (item, col))
                        out[item, row, col] = finished(value, bias, addend, item, row, col)
        elif only_adds and residuals.suits(m, n):
            residuals.multiply(left, right, addend, out)
        elif any(are_ragged) and is_small(direct, batch, m, n, k):
            multiply(direct, left, right, bias, addend, out)
        else:
            operands = _aligned([left, right], are_ragged)
            for tile, runs in choices(dtype, chip, (batch, m, n, k), fits=fits):
                if runs:
                    multiply(tile, *operands, bias, addend, out)

    return matmul


@program(outputs=3)
def gated_product(dtype: str, chip: str, precision: str, multiples: tuple[int, int], keeps: bool) -> Any:
    """silu(left @ gates.T) * (left @ ups.T). Half of a tile's columns come from each. It `keeps` both for training."""
    m, (n, k) = size("m"), map(size, "nk", multiples)
    weights, kept = T.Tensor((n, k), dtype), T.Tensor((m if keeps else 0, n), dtype)

    @T.macro
    def multiply(tile: Tiles, left: Tile, gates: Tile, ups: Tile, out: Tile, gate: Tile, up: Tile) -> None:
        half = tile.n // 2
        with _launch(tile, m, 2 * n, 1) as (block, col, _):
            left_tile, right_tile = T.alloc_shared((tile.m, tile.k), dtype), T.alloc_shared((tile.n, tile.k), dtype)
            top = block // tile.parts * tile.m

            def add(depth: Number, total: Tile) -> None:
                T.copy(left[top, depth], left_tile)
                T.copy(gates[col * half, depth], right_tile[:half, :])
                T.copy(ups[col * half, depth], right_tile[half:, :])
                T.gemm(left_tile, right_tile, total, False, True, BY_ROWS, precision=precision)

            total, down = _summed(tile, block % tile.parts, k, add)
            for tensor in [gate, up, out] if keeps else [out]:
                result = T.alloc_fragment((total.shape[0], half), dtype)
                for i, j in T.Parallel(*result.shape):
                    level, factor = total[i, j], total[i, half + j]
                    mixed = ACTIVATIONS["silu"](level)[0] * factor
                    result[i, j] = level if tensor is gate else factor if tensor is up else mixed
                T.copy(result, tensor[top + down, col * half])

    @T.prim_func
    def gated_matmul(
        left: T.Tensor((m, k), dtype), gates: weights, ups: weights, out: T.Tensor((m, n), dtype), gate: kept, up: kept
    ) -> None:
        if chip == "cpu" and not keeps and m <= dots.FEW_ROWS:
            with T.Kernel(T.ceildiv(n, dots.COLUMNS)) as block:
                for col in T.serial(block * dots.COLUMNS, T.min((block + 1) * dots.COLUMNS, n)):
                    for row in T.serial(m):
                        level, factor = [dots.dot(left, (row,), each, (col,)) for each in (gates, ups)]
                        out[row, col] = ACTIVATIONS["silu"](level)[0] * factor
        else:
            for tile, runs in choices(dtype, chip, (1, m, 2 * n, k), splits=False):
                if runs:
                    multiply(tile, left, gates, ups, out, gate, up)

    return gated_matmul
