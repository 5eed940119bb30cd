"""Attention's forward pass with a running softmax, and what the backward pass and decoding share with it."""

from typing import Any, NamedTuple

import smalti.language as T
from smalti.kernel.jit import jit
from smalti.ops.programs.common import (
    BY_ROWS,
    FAST_MATH,
    LOG2_E,
    Number,
    Tile,
    by_heads,
    power_of_two,
    rowwise,
    size,
    strided,
)
from smalti.ops.programs.exponentials import origin
from smalti.ops.programs.visibility import Sight

PADDING = 16  # of the length of tensors that have one number for each query, so that TMA can load them
LONGEST = 1 << 30  # so that places in a sequence, and their sums, fit 32 bits
PANEL = 8  # heads whose longest bands start first, and whose keys share the L2 cache
_LEAST_BIAS = -1e38  # it stays finite in base 2


class Tiles(NamedTuple):
    """A block holds `rows` of one sequence, and steps through `cols` of the other at a time."""

    rows: int
    cols: int
    stages: int
    threads: int


TILES = {
    "hopper": {128: Tiles(64, 64, 3, 128), 256: Tiles(128, 128, 2, 256), 512: Tiles(128, 80, 2, 256)},
    "gpu": {128: Tiles(128, 64, 2, 128), 256: Tiles(64, 64, 2, 128), 512: Tiles(64, 16, 2, 128)},
}


def choose(table: dict[str, dict[int, Tiles]], chip: str, dtype: str, width: int) -> Tiles:
    """The tables go by the bytes of a head."""
    if chip == "cpu":
        return Tiles(64, 128, 0, 128)
    if dtype == "float32":
        return Tiles(64, 32, 2, 128) if width <= 64 else Tiles(32 if width <= 128 else 16, 16, 1, 128)
    return table[chip][max(128, 2 * width)]


def tile_width(width: int) -> int:
    return max(16, power_of_two(width))


class Form(NamedTuple):
    """All that is fixed at compile time. `group` query heads share a key head."""

    dtype: str
    chip: str
    precision: str
    group: int
    key_width: int
    value_width: int
    heads_inside: bool
    scale: float
    before: int
    after: int
    has_spans: bool
    mask_dtype: str | None

    @property
    def width(self) -> int:
        return tile_width(max(self.key_width, self.value_width))

    @property
    def gain(self) -> float:
        """What turns a score, once `adjust` has seen it, into an exponent of 2."""
        return 1.0 if self.mask_dtype or self.scale <= 0 else self.scale * LOG2_E

    def shape(self, name: str) -> tuple[Number, ...]:
        """That of "query", "key", "value" or "out"."""
        batch, heads, queries, keys = T.dynamic("batch, heads, queries, keys")
        width = self.key_width if name in ("query", "key") else self.value_width
        return (batch, heads, keys, width) if name in ("key", "value") else (batch, heads * self.group, queries, width)

    def sizes(self, name: str) -> tuple[Number, ...]:
        """The batch, the heads and the length of "query" or "key"."""
        batch, heads, length, _ = self.shape(name)
        return batch, heads, T.min(length, LONGEST)

    def given(self, name: str, like: str = "") -> Any:
        return rowwise(name, self.shape(like or name), self.dtype)

    def made(self, like: str) -> Any:
        return by_heads(self.shape(like), self.dtype, self.heads_inside)

    def mask(self) -> Any:
        shape = T.dynamic("mask_items, mask_heads, mask_rows, mask_cols") if self.mask_dtype else (1, 1, 1, 1)
        return strided("mask", shape, self.mask_dtype) if self.mask_dtype else T.Tensor(shape, "bool")

    def spans(self, like: str) -> Any:
        return T.Tensor((*self.shape(like)[::2], 2), "int32")

    def per_query(self, made: bool = False) -> Any:
        batch, heads, queries, _ = self.shape("query")
        return T.Tensor((batch, heads, T.ceildiv(queries, PADDING) * PADDING if made else size("padded", PADDING)))

    def gemm(self, left: Any, right: Any, total: Tile, fresh: bool = False) -> None:
        """total = left @ right.T if `fresh`, and otherwise total += left @ right."""
        T.gemm(left, right, total, transpose_B=fresh, clear_accum=fresh, policy=BY_ROWS, precision=self.precision)


@T.macro
def adjust(form: Form, score: Tile, sight: Sight, edge: Number, mask: Tile, head: Number, flipped: bool) -> None:
    """Apply the masks to the scores of the columns from `edge` on. If `flipped`, the rows are keys."""
    rows, cols = score.shape
    hidden = -T.infinity("float32")
    if form.mask_dtype or form.scale <= 0:
        for i, j in T.Parallel(rows, cols):
            score[i, j] *= form.scale * LOG2_E
            if form.mask_dtype:
                place = sight.item, head, *((edge + j, sight.first + i) if flipped else (sight.first + i, edge + j))
                entry = mask[tuple(T.min(at, extent - 1) for at, extent in zip(place, mask.shape, strict=True))]
                if form.mask_dtype == "bool":
                    score[i, j] = T.if_then_else(entry, score[i, j], hidden)
                else:
                    bias = T.float32(entry)
                    score[i, j] += T.if_then_else(T.isfinite(bias), T.max(bias, _LEAST_BIAS), bias) * LOG2_E
    common_start, common_end = sight.common()
    if edge < common_start or edge + cols > common_end:
        for i, j in T.Parallel(rows, cols):
            start, end = sight.span(i)
            score[i, j] = T.if_then_else(start <= edge + j < end, score[i, j], hidden)


@T.macro
def soften(score: Tile, gain: float, weight: Tile, mixed: Tile, peak: Tile, mass: Tile) -> None:
    """Turn a tile of scores into weights, and bring what has been summed so far to their scale."""
    rows, cols = score.shape
    old_peak, shift, decay, new_mass = [T.alloc_fragment((rows,), "float32") for _ in range(4)]
    T.copy(peak, old_peak)
    T.reduce_max(score, peak, dim=1, clear=False)
    for i in T.Parallel(rows):
        shift[i] = origin(peak[i]) * gain
        decay[i] = T.exp2((old_peak[i] - origin(peak[i])) * gain)
    for i, j in T.Parallel(rows, cols):
        score[i, j] = T.exp2(score[i, j] * gain - shift[i])
    T.reduce_sum(score, new_mass, dim=1)
    for i in T.Parallel(rows):
        mass[i] = mass[i] * decay[i] + new_mass[i]
    T.copy(score, weight)
    for i, j in T.Parallel(*mixed.shape):
        mixed[i, j] *= decay[i]


@jit(out_idx=[-2, -1], pass_configs=FAST_MATH)
def attention(*constants: Any) -> Any:
    """`norms` has the base-2 logarithm of each query's sum of exponentials."""
    form = Form(*constants)
    dtype, width, (batch, heads, queries), keys = form.dtype, form.width, form.sizes("query"), form.sizes("key")[2]
    rows, cols, stages, threads = choose(TILES, form.chip, dtype, width)

    @T.prim_func
    def attend(
        query: form.given("query"),
        key: form.given("key"),
        value: form.given("value"),
        mask: form.mask(),
        spans: form.spans("query"),
        out: form.made("out"),
        norms: form.per_query(made=True),
    ) -> None:
        with T.Kernel(T.ceildiv(queries, rows), heads, batch, threads=threads) as (band, head, item):
            query_tile = T.alloc_shared((rows, width), dtype)
            key_tile, value_tile = T.alloc_shared((cols, width), dtype), T.alloc_shared((cols, width), dtype)
            score, weight = T.alloc_fragment((rows, cols), "float32"), T.alloc_fragment((rows, cols), dtype)
            mixed = T.alloc_fragment((rows, width), "float32")
            peak, mass = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "float32")

            first = band * rows
            T.use_swizzle(PANEL)
            sight = Sight(spans if form.has_spans else None, item, first, rows, keys, form.before, form.after)
            start, steps = sight.tiles(cols)
            T.copy(query[item, head, first, 0], query_tile)
            T.clear(mixed)
            T.clear(mass)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(steps, num_stages=stages):
                edge = (start + step) * cols
                T.copy(key[item, head // form.group, edge, 0], key_tile)
                form.gemm(query_tile, key_tile, score, fresh=True)
                adjust(form, score, sight, edge, mask, head, flipped=False)
                soften(score, form.gain, weight, mixed, peak, mass)
                T.copy(value[item, head // form.group, edge, 0], value_tile)
                form.gemm(weight, value_tile, mixed)

            for i in T.Parallel(rows):
                mass[i] = T.if_then_else(mass[i] == 0, 1, mass[i])
                norms[item, head, first + i] = origin(peak[i]) * form.gain + T.log2(mass[i])
            for i, j in T.Parallel(rows, width):
                mixed[i, j] /= mass[i]
            T.copy(mixed, out[item, head, first, 0])

    return attend
