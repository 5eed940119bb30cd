"""A sum of products in one accumulator. It is the gradient of an input that several linear layers share."""

import itertools
from typing import Any

import smalti.language as T
from smalti.ops.programs.common import Number, Tile, program, size
from smalti.ops.programs.products import _launch, _summed, send
from smalti.ops.programs.tilings import Tiles, choices

MOST_TERMS, MULTIPLE = 3, 8


@T.macro
def _load(tile: Tile, boxes: list[Tile], ends: list[Number], depth: Number) -> None:
    """The first of the boxes whose term ends after `depth`, or else the last."""
    if len(boxes) == 1 or depth < ends[0]:
        T.copy(boxes[0], tile)
    else:
        _load(tile, boxes[1:], ends[1:], depth)


@program(outputs=1)
def summed_products(dtype: str, chip: str, precision: str, count: int) -> Any:
    """left_0 @ right_0 + left_1 @ right_1, and the third if `count` is 3. All sizes but m are multiples of MULTIPLE."""
    m, n = size("m"), size("n", MULTIPLE)
    depths = [size(f"k{term}", MULTIPLE) for term in range(MOST_TERMS)]

    @T.macro
    def multiply(tile: Tiles, lefts: list[Tile], rights: list[Tile], out: Tile) -> None:
        with _launch(tile, m, n, 1) as (block, col, _):
            left_tile, right_tile = T.alloc_shared((tile.m, tile.k), dtype), T.alloc_shared((tile.k, tile.n), dtype)
            top, edge = block // tile.parts * tile.m, col * tile.n
            ends = list(itertools.accumulate(T.ceildiv(k, tile.k) * tile.k for k in depths[:count]))

            def add(depth: Number, total: Tile) -> None:
                own = [depth - start for start in (0, *ends[:-1])]
                _load(left_tile, [left[top, at] for left, at in zip(lefts, own, strict=False)], ends, depth)
                _load(right_tile, [right[at, edge] for right, at in zip(rights, own, strict=False)], ends, depth)
                T.gemm(left_tile, right_tile, total, precision=precision)

            total, down = _summed(tile, block % tile.parts, ends[-1], add)
            if tile.parts == 1:
                send(total, out[top, edge], dtype, MULTIPLE)
            else:
                T.copy(total, out[top + down, edge])

    @T.prim_func
    def summed_matmul(
        left_0: T.Tensor((m, depths[0]), dtype),
        left_1: T.Tensor((m, depths[1]), dtype),
        left_2: T.Tensor((m, depths[2]), dtype),
        right_0: T.Tensor((depths[0], n), dtype),
        right_1: T.Tensor((depths[1], n), dtype),
        right_2: T.Tensor((depths[2], n), dtype),
        out: T.Tensor((m, n), dtype),
    ) -> None:
        for tile, runs in choices(dtype, chip, (1, m, n, sum(depths[:count]))):
            if runs:
                multiply(tile, [left_0, left_1, left_2], [right_0, right_1, right_2], out)

    return summed_matmul
