"""Attention's forward pass."""

import functools
from typing import Any

import smalti.language as T
from smalti.kernel.jit import jit
from smalti.ops.programs import few_queries, isolation
from smalti.ops.programs.common import FAST_MATH, SM_COUNT, Number, Tile, few_blocks
from smalti.ops.programs.form import Form, Tiles, absorb, choose
from smalti.ops.programs.softmax import RunningSoftmax
from smalti.ops.programs.visibility import Sight

TILES = {
    "hopper": {128: Tiles(64, 64, 3, 128), 256: Tiles(128, 128, 2, 256), 512: Tiles(128, 80, 2, 256)},
    "blackwell": {128: Tiles(128, 128, 3, 256), 256: Tiles(128, 128, 2, 256), 512: Tiles(128, 64, 2, 256)},
    "gpu": {128: Tiles(128, 64, 2, 128), 256: Tiles(64, 64, 2, 128), 512: Tiles(64, 16, 2, 128)},
}
_SHORT_TILES, _WIDE_TILES = Tiles(64, 64, 2, 128), Tiles(64, 128, 2, 128)
_SHORT = 384  # keys


def _other_tiles(form: Form) -> tuple[Tiles, Number]:
    """A second choice of tiles on Hopper, and when it is the better one."""
    (batch, heads, queries), keys = form.sizes("query"), form.sizes("key")[2]
    is_causal = form.after >= 0
    if form.chip != "hopper" or form.dtype == "float32" or form.isolates or form.width > 128:
        return _SHORT_TILES, False
    if form.width <= 64:
        return _WIDE_TILES, not is_causal and keys > _SHORT
    is_one_wave = few_blocks(T.ceildiv(queries, 128), heads, batch) <= SM_COUNT
    return _SHORT_TILES, T.Or(is_one_wave, T.And(keys <= _SHORT, T.ceildiv(queries, _SHORT_TILES.rows) % 2 == 1))


@jit(out_idx=[-2, -1], pass_configs=FAST_MATH)
def attention(*constants: Any) -> Any:
    """`norms` has each query's base and norm: see `RunningSoftmax.finish`."""
    form = Form(*constants)
    dtype, width, (batch, heads, queries), keys = form.dtype, form.width, form.sizes("query"), form.sizes("key")[2]
    usual, (other, is_other) = choose(TILES, form.chip, dtype, width), _other_tiles(form)
    if (form.chip, dtype, form.precision) == ("blackwell", "float32", "tf32"):
        usual = usual._replace(rows=64, stages=2)  # the fewest rows that tcgen05 takes
    if form.isolates and (width > 128 or form.chip == "blackwell"):
        usual = usual._replace(cols=min(usual.cols, 64))  # spans and masks take registers

    @T.prim_func
    def attend(
        query: form.given("query"),
        key: form.given("key"),
        value: form.given("value"),
        mask: form.mask(),
        spans: form.spans("query"),
        out: form.made("out"),
        norms: form.per_query(2, made=True),
    ) -> None:
        @T.macro
        def work(tiles: Tiles, band: Number, head: Number, item: Number, careful: bool) -> list[Tile]:
            rows, cols, stages, _ = tiles
            query_tile, mixed = T.alloc_shared((rows, width), dtype), T.alloc_fragment((rows, width), "float32")
            first = form.first_query(band, rows)
            sight = Sight(spans if form.has_spans else None, item, first, rows, keys, form.before, form.after)
            start, steps = sight.tiles(cols)
            T.copy(query[item, head, first, 0], query_tile)
            T.clear(mixed)
            softmax = RunningSoftmax(rows, dtype, form.gain, fused=dtype != "float32" and not form.has_bias)
            for step in T.Pipelined(steps, num_stages=0 if careful else stages):
                edge = (start + step) * cols
                absorb(form, softmax, mixed, query_tile, (key, value, mask), sight, head, edge, cols, careful)

            base, norm = softmax.finish(mixed)
            if not careful:
                T.copy(base, norms[item, head, 0, first])
                T.copy(norm, norms[item, head, 1, first])
            isolation.store(mixed, out, (item, head, first, 0), careful)
            return [mixed]

        def launch(tiles: Tiles) -> None:
            switches = {"smalti.persistence": False} if form.has_spans else {}  # its loop would take the last registers
            if form.chip == "hopper":  # pairs of blocks would wait for each other at each short tile
                switches["smalti.multicast"] = False
            grid = T.ceildiv(queries, tiles.rows), heads, batch
            isolation.launch(functools.partial(work, tiles), grid, tiles.rows, tiles.threads, form.isolates, switches)

        runs_few = few_queries.suits(form, usual.rows)
        if runs_few:
            few_queries.attend(form, runs_few, (query, key, value, mask, spans if form.has_spans else None, out, norms))
        elif is_other:
            launch(other)
        else:
            launch(usual)

    return attend
