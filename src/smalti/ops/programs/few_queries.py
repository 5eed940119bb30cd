"""Attention's forward pass for a few queries and many keys, as in generation.

The query heads that share a key head are packed into the rows of one tile, so their keys are read once. Where that
leaves SMs idle, the keys are split into parts, and a second kernel merges those.
"""

import math
from typing import Any

import smalti.language as T
from smalti.ops.programs import isolation
from smalti.ops.programs.common import SM_COUNT, Number, Tile, cheapest, few_blocks, if_used
from smalti.ops.programs.form import PADDING, Form, Tiles, absorb, choose
from smalti.ops.programs.softmax import LEAST, RunningSoftmax
from smalti.ops.programs.visibility import Sight

TILES = {
    "hopper": {128: Tiles(64, 64, 4, 128), 256: Tiles(64, 64, 2, 128), 512: Tiles(64, 64, 3, 128)},
    "blackwell": {128: Tiles(64, 64, 4, 128), 256: Tiles(64, 64, 2, 256), 512: Tiles(64, 32, 2, 128)},
    "gpu": {128: Tiles(64, 64, 2, 128), 256: Tiles(64, 32, 2, 128), 512: Tiles(64, 16, 2, 128)},
}
CPU_TILES = Tiles(6, 128, 0, 128)
_FEW, _FEW_ON_A_CPU, _LONG = 32, 6, 512
_CPU_BLOCKS, _MOST_PARTS, _SHORTEST_PART, _FEW_PARTS = 4, 32, 128, (1, 2, 3, 4, 6)
_LONE_STEP, _FULL_STEP, _START, _MERGE = 95, 206, 100, 250  # in 10 ns: a step alone, and with memory at its limit


def suits(form: Form, rows: int) -> Number:
    """Whether to take this way, and not that of a block for each head's band of `rows` queries."""
    (batch, heads, queries), keys = form.sizes("query"), form.sizes("key")[2]
    if form.chip == "cpu":
        return queries <= _FEW_ON_A_CPU
    blocks = few_blocks(T.ceildiv(queries, rows), heads, batch)
    return T.Or(queries <= _FEW, T.And(2 * blocks <= SM_COUNT, T.max(queries, _LONG // 4) <= keys // 4))


def _parts(form: Form, bands: Number, cols: int) -> Number:
    """As many as run at once. If there are enough blocks without, as many as best fill their last wave."""
    batch, heads, keys = form.sizes("key")
    blocks = T.max(few_blocks(bands, heads, batch), 1)
    if form.chip == "cpu":
        return T.max(T.min(_CPU_BLOCKS // blocks, keys // _LONG), 1)
    resident, steps = SM_COUNT * (1 if form.width > 128 else 2), T.min(T.ceildiv(keys, cols), 1 << 8)

    def duration(parts: int) -> Number:
        waves = T.ceildiv(blocks * parts, resident)
        step = waves * _LONE_STEP + blocks * parts * (_FULL_STEP - _LONE_STEP) // resident
        return T.ceildiv(steps, parts) * step + waves * _START + _MERGE * (parts > 1)

    at_once = T.min(T.min(resident // blocks, keys // _SHORTEST_PART), _MOST_PARTS)
    in_waves = cheapest({parts: duration(parts) for parts in _FEW_PARTS}) * T.min(2 * blocks // (resident + 1), 1)
    return T.max(T.max(at_once, in_waves), 1)


@T.macro
def attend(form: Form, runs: Number, tensors: tuple[Tile, ...]) -> None:
    """Row r of a key head is the query r // group of the head r % group."""
    query, key, value, mask, spans, out, norms = tensors
    dtype, width, group, (batch, heads, keys) = form.dtype, form.width, form.group, form.sizes("key")
    rows, cols, stages, threads = CPU_TILES if form.chip == "cpu" else choose(TILES, form.chip, dtype, width)
    queries = T.min(form.sizes("query")[2], 1 << 16)  # or this way would not suit
    count, bands = queries * group, T.ceildiv(queries * group, rows)
    parts = _parts(form, bands, cols)
    is_split = T.min(parts - 1, 1) * T.int32(runs)
    sums = T.alloc_global((*if_used(is_split, batch * heads, parts, count), width), "float32")
    weights = T.alloc_global((batch * is_split, heads, count, 2, parts), "float32")  # each part's peak and mass

    @T.macro
    def finish(softmax: RunningSoftmax, mixed: Tile, first: Number, head: Number, item: Number, careful: bool) -> None:
        base, norm = softmax.finish(mixed)
        staged, strip = T.alloc_shared(mixed.shape, dtype), math.gcd(mixed.shape[0], 8)
        T.copy(mixed, staged)
        for turn in T.serial(T.ceildiv(T.min(count - first, mixed.shape[0]), strip)):
            for i, j in T.Parallel(strip, width):
                row, element = first + turn * strip + i, staged[turn * strip + i, j]
                if not (careful and T.isnan(T.float32(element))):
                    out[item, head * group + row % group, row // group, j] = element
        if not careful:
            for i in T.Parallel(mixed.shape[0]):
                for field, numbers in enumerate([base, norm]):
                    if first + i < count:
                        norms[item, head * group + (first + i) % group, field, (first + i) // group] = numbers[i]
            if first == 0:
                for member, field, spare in T.Parallel(group, 2, PADDING):
                    norms[item, head * group + member, field, queries + spare] = 0

    @T.macro
    def work(block: Number, head: Number, item: Number, careful: bool) -> list[Tile]:
        query_tile, mixed = T.alloc_shared((rows, width), dtype), T.alloc_fragment((rows, width), "float32")
        first, part = block % T.max(bands, 1) * rows, block // T.max(bands, 1)
        sight = Sight(spans, item, first, rows, keys, form.before, form.after, group)
        start, steps = sight.tiles(cols)
        share = T.ceildiv(steps, parts)
        for i, j in T.Parallel(rows, width):
            query_tile[i, j] = query[item, head * group + (first + i) % group, (first + i) // group, j]
        T.clear(mixed)
        softmax = RunningSoftmax(rows, dtype, form.gain, fused=False)
        for step in T.Pipelined(T.min(share, steps - part * share), num_stages=0 if careful else stages):
            edge = (start + part * share + step) * cols
            absorb(form, softmax, mixed, query_tile, (key, value, mask), sight, head * group, edge, cols, careful)
        if parts == 1:
            finish(softmax, mixed, first, head, item, careful)
        else:
            isolation.store(mixed, sums, (item * heads + head, part, first, 0), careful)
            if not careful:
                for i in T.Parallel(rows):
                    for field, numbers in enumerate([softmax.peak, softmax.mass]):
                        weights[item, head, first + i, field, part] = numbers[i]
        return [mixed]

    switches: dict[str, Any] = {"smalti.persistence": False, "smalti.multicast": False}
    isolation.launch(work, (bands * parts, heads, batch), rows, threads, form.isolates, switches)
    if parts > 1:
        with T.Kernel(count, heads, batch, threads=128) as (row, head, item):
            T.pdl_trigger()
            softmax = RunningSoftmax(1, dtype, form.gain, fused=False)
            peaks, masses = [T.alloc_fragment((1, _MOST_PARTS), "float32") for _ in range(2)]
            terms, mixed = T.alloc_fragment((1, _MOST_PARTS, width), "float32"), T.alloc_fragment((1, width), "float32")
            for i, part, j in T.Parallel(*terms.shape):
                terms[i, part, j] = sums[item * heads + head, part, row, j]
            for i, part in T.Parallel(1, _MOST_PARTS):
                peaks[i, part] = T.if_then_else(part < parts, weights[item, head, row, 0, part], LEAST)
                masses[i, part] = weights[item, head, row, 1, part]
            T.reduce_max(peaks, softmax.peak, dim=1)
            decay = T.alloc_shared((_MOST_PARTS,), "float32")
            for i, part in T.Parallel(1, _MOST_PARTS):
                factor = T.exp2((peaks[i, part] - softmax.peak[i]) * form.gain)
                decay[part], masses[i, part] = factor, masses[i, part] * factor
            T.reduce_sum(masses, softmax.mass, dim=1)
            for i, part, j in T.Parallel(*terms.shape):
                terms[i, part, j] *= decay[part]
            T.reduce_sum(terms, mixed, dim=1)
            finish(softmax, mixed, row, head, item, False)
