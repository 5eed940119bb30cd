"""Linear layers whose time is that of reading their weights, which may be packed, and what can be fused with them.

The weights are the tall operand of the gemm, and the tokens its narrow side. A tile of 64 rows would leave a small
layer with too few blocks, so rows are folded: with 4 folds a matrix [n, k] is read as [4n, k / 4], and the tokens
likewise. Of the 4 x 4 products of a row with a token, the four on the diagonal count. The rest cost only idle time.

A norm takes no kernel. The layer before it multiplies its results by the gains, and each block sums their squares. The
layer after it divides its products by the root mean square.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import smalti.language as T
from smalti.kernel.jit import jit
from smalti.ops.programs import dots, formats
from smalti.ops.programs.common import BY_ROWS, EXACT, Number, Tile, power_of_two, size
from smalti.ops.programs.formats import SPAN, Format
from smalti.ops.programs.pointwise import ACTIVATIONS

MOST_MATRICES = 3
BAND_FIELDS = EXPERT, FIRST, COUNT = range(3)
"""A band is at most a tile of consecutive tokens that have one expert."""

_PANEL, _FEWEST_FOR_PANELS = 8, 64
_FEW_ELEMENTS = 2048  # that a block may hold in registers beside its sums
_LARGEST_INBOX = 16 << 10
_LANES = 32  # of each sum that is taken without a gemm


class Layer(NamedTuple):
    """Matrices of `sizes` rows by `k`, with one input. Their results lie side by side.

    With a `routing`, one tensor holds the matrices of all experts, and a table says which of them a token has:

    - "bands": the table is of bands.
    - "spread": the table has `choices` experts for each token. Each gives a row, which is multiplied by its share.
    - "summed": likewise, but there is a row of input for each choice, and their results are summed.

    `is_constant` promises that the kernel before writes neither the weights, the gains nor the table.
    """

    dtype: str
    chip: str
    precision: str
    form: Format | None
    sizes: tuple[int, ...]
    k: int
    is_constant: bool = False
    routing: str = ""
    choices: int = 1


class Fusion(NamedTuple):
    """What is done with the products, in this order.

    - `squares`: so many partial sums of squares come with each token. With `epsilon` they finish a norm.
    - `biased`: the matrices have biases.
    - `gated`: the results of two matrices become silu(first) * second.
    - `adds`: the residual is added.
    - `gains`: a norm begins. The results times the gains, and the sums of their squares, are results too.
    """

    squares: int = 0
    epsilon: float = 0.0
    biased: bool = False
    gated: bool = False
    adds: bool = False
    gains: bool = False


class Tiles(NamedTuple):
    """A block has `height` folded rows and so many `tokens`, and takes `depth` columns at a step.

    A cluster of `splits` blocks shares the steps. `by_warps` chooses mma.sync, which is quicker than wgmma for few
    tokens. If it `holds_scales`, a block loads all of its own at once.

    With few tokens there are far fewer sums than weights. So if it is `late`, a span's scale multiplies its sums. And
    `by_warps`, where the tensor cores have time to spare, a second gemm takes the codes' offset out of them.
    """

    height: int
    tokens: int
    folds: int
    depth: int
    stages: int
    threads: int = 128
    splits: int = 1
    by_warps: bool = False
    holds_scales: bool = True
    late: bool = False

    @property
    def kept(self) -> int:
        """The tokens that a block finishes. If they are few, the first of a cluster finishes all."""
        return self.tokens // self.splits if self.tokens >= max(8, self.splits) else self.tokens

    @property
    def inbox_bytes(self) -> int:
        """Few sums are sent to the block that finishes them, which takes memory of its own but one barrier less."""
        size = self.splits * self.kept * self.height // self.folds * 4
        return size if self.splits > 1 and size <= _LARGEST_INBOX else 0


class _Span(NamedTuple):
    """The packed codes of a step from the column `start` on, and what widens them."""

    start: Number
    words: Tile
    factors: Tile
    offsets: Tile


def _edges(sizes: Any) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


class _Block:
    """The work of one block. A tile's rows come from one matrix, or half from each of a gated pair."""

    def __init__(self, layer: Layer, fusion: Fusion, tile: Tiles) -> None:
        self.layer, self.fusion, self.tile = layer, fusion, tile
        self.sides = 2 if fusion.gated else 1
        self.rows = tile.height // tile.folds // self.sides
        self.starts = _edges(layer.sizes[:1] if fusion.gated else layer.sizes)
        self.firsts = _edges(-(-(end - start) // self.rows) for start, end in itertools.pairwise(self.starts))
        self.width = tile.tokens * tile.folds if layer.chip == "cpu" else max(8, tile.tokens * tile.folds)
        self.has_lanes = layer.chip == "cpu" and tile.tokens <= dots.FEW_ROWS and layer.form is not None
        self.length = layer.k // tile.folds
        self.steps = -(-self.length // (tile.depth * tile.splits))

    def pick(self, block: Number, values: list[Any]) -> Number:
        """The value that belongs to this block's matrix."""
        chosen = values[0]
        for first, value in zip(self.firsts[1:-1], values[1:], strict=False):
            chosen = T.if_then_else(block < first, chosen, value)
        return chosen

    @T.macro
    def _fetch_one(self, tensors: list[Tile], block: Number, folds: int, column: Number, target: Tile, at: int) -> None:
        if at < len(self.firsts) - 2 and block >= self.firsts[at + 1]:
            self._fetch_one(tensors, block, folds, column, target, at + 1)
        else:
            T.copy(_folded(tensors[at], folds)[(block - self.firsts[at]) * self.rows * folds, column], target)

    @T.macro
    def fetch(self, tensors: list[Tile], place: tuple[Number, Number], folds: int, column: Number, tile: Tile) -> None:
        """The rows of this block and expert: of the weights, or of their scales or zero points."""
        (block, expert), sizes, height = place, self.layer.sizes, self.rows * folds
        if self.layer.routing or self.fusion.gated:
            for side in list(range(self.sides)):
                skipped = expert * sum(sizes) + side * sizes[0] if self.layer.routing else 0
                source = _folded(tensors[0 if self.layer.routing else side], folds)
                T.copy(source[skipped * folds + block * height, column], tile[side * height : (side + 1) * height, :])
        else:
            self._fetch_one(tensors, block, folds, column, tile, 0)

    @T.macro
    def by_groups(self, tensors: list[Tile], place: tuple[Number, Number]) -> Callable[[Number, Number], Number]:
        """A function from a row of this block and a group to its scale, or its zero point."""
        (block, expert), sizes, count = place, self.layer.sizes, tensors[0].shape[1]
        if self.tile.holds_scales:
            held = T.alloc_shared((self.rows * self.sides, count), tensors[0].dtype)
            self.fetch(tensors, place, 1, 0, held)
            return lambda row, group: held[row, T.min(group, count - 1)]

        def read(row: Number, group: Number) -> Number:
            side, within = row // self.rows, (block - self.pick(block, self.firsts)) * self.rows + row % self.rows
            if self.layer.routing:
                return tensors[0][expert * sum(sizes) + side * sizes[0] + within, group]
            found = [each[within, group] for each in tensors[: len(sizes)]]
            return T.if_then_else(side == 0, *found) if self.fusion.gated else self.pick(block, found)

        return read

    def scales_of(self, scales: list[Tile], zeros: list[Tile], place: tuple[Number, Number]) -> Any:
        form = self.layer.form
        return form and (self.by_groups(scales, place), self.by_groups(zeros, place) if form.has_zeros else None)

    @T.macro
    def _read_span(self, word_tile: Tile, scales: Any, step: Number, start: Number) -> _Span:
        form, dtype, tile = self.layer.form, self.layer.dtype, self.tile
        assert form
        (scale_at, zero_at), run = scales, math.gcd(form.group, SPAN, self.length * (tile.folds - 1))
        words = T.alloc_fragment((tile.height, SPAN // form.codes_in_word), "int32")
        factors, offsets = [T.alloc_fragment((tile.height, SPAN // run), dtype) for _ in range(2)]
        T.copy(word_tile[0, start // form.codes_in_word], words)
        for i, j in T.Parallel(*factors.shape):
            at = i // tile.folds, (i % tile.folds * self.length + step * tile.depth + start + j * run) // form.group
            factors[i, j] = formats.factor_of(form, scale_at(*at), dtype)
            offsets[i, j] = formats.offset_of(zero_at(*at) if form.has_zeros else formats.MIDDLE, dtype)
        return _Span(start, words, factors, offsets)

    @T.macro
    def _add_span(self, span: _Span, token_tile: Tile, total: Tile) -> Callable[[], None]:
        """Widen a span and start its products. Gives what adds them to the total, if that is left to do."""
        form, dtype, tile, (start, words, factors, offsets) = self.layer.form, self.layer.dtype, self.tile, span
        assert form
        operand, run = T.alloc_fragment((tile.height, SPAN), dtype), SPAN // factors.shape[1]
        part, excess = [T.alloc_fragment(total.shape, "float32") for _ in range(2)]
        scales_late = tile.late and run == SPAN
        offsets_late = scales_late and tile.by_warps and form.name == "int4" and self.width <= 8
        for i, j in T.Parallel(*operand.shape):
            value = formats.widened(form, words, i, j, None if offsets_late else offsets[i, j // run], dtype)
            operand[i, j] = value if scales_late else value * factors[i, j // run]
        self._add(operand, token_tile, start, part if scales_late else total, scales_late)
        if offsets_late:
            level = T.alloc_fragment(operand.shape, dtype)
            for i, j in T.Parallel(*level.shape):
                level[i, j] = offsets[i, 0]
            self._add(level, token_tile, start, excess, True)

        @T.macro
        def finish() -> None:
            if scales_late:
                for i, j in T.Parallel(*total.shape):
                    product = part[i, j] - excess[i, j] if offsets_late else part[i, j]
                    total[i, j] += product * T.float32(factors[i, 0])

        return finish

    @T.macro
    def _add_spans(self, word_tile: Tile, scales: Any, step: Number, token_tile: Tile, total: Tile) -> None:
        tile = self.tile
        if tile.by_warps:  # as one statement, both tiles are awaited once and released once
            for at in T.unroll(tile.depth // SPAN):
                self._add_span(self._read_span(word_tile, scales, step, at * SPAN), token_tile, total)()
        elif tile.late and tile.threads == 128:  # a lone warpgroup widens while its gemm runs
            spans = [self._read_span(word_tile, scales, step, start) for start in range(0, tile.depth, SPAN)]
            finishes = []
            for span in spans:
                finishes.append(self._add_span(span, token_tile, total))
                if len(finishes) > 1:
                    finishes[-2]()
            finishes[-1]()
        else:
            for start in list(range(0, tile.depth, SPAN)):
                self._add_span(self._read_span(word_tile, scales, step, start), token_tile, total)()

    @T.macro
    def _add(self, operand: Tile, token_tile: Tile, start: Number, total: Tile, clears: bool = False) -> None:
        """The products with the tokens' columns from `start` on."""
        depth, layer = operand.shape[1], self.layer
        if layer.chip != "cpu":
            columns = token_tile[:, start : start + depth]
            T.gemm(operand, columns, total, False, True, BY_ROWS, clear_accum=clears, precision=layer.precision)
        elif not self.has_lanes:
            T.gemm(operand, token_tile[:, start : start + depth], total, False, True)
        else:
            for run in T.serial(depth // _LANES):
                for i, j, lane in T.Parallel(*total.shape):
                    at = run * _LANES + lane
                    total[i, j, lane] += T.float32(operand[i, at]) * T.float32(token_tile[j, start + at])

    def multiply(self, tokens: Tile, weights: list[Tile], scales: Any, runs: Number, run_at: Any, total: Tile) -> None:
        """Add so many runs along k. `run_at` gives each one's first token, and its block and expert."""
        if self.layer.chip == "cpu" and not self.layer.form:
            self._add_matrices(tokens, weights, runs, run_at, total)
        else:
            self._add_tiles(tokens, weights, scales, runs, run_at, total)

    @T.macro
    def _add_matrices(self, tokens: Tile, weights: list[Tile], runs: Number, run_at: Any, total: Tile) -> None:
        """A CPU takes one matrix after another, and streams its rows straight from memory."""
        sizes, is_routed, is_gated = self.layer.sizes, bool(self.layer.routing), self.fusion.gated
        for run in T.serial(runs):
            first, (block, expert) = run_at(run)
            top = (block - self.pick(block, self.firsts)) * self.rows
            for at in list(range(len(sizes))):
                matrix, skipped = (weights[0], expert * sum(sizes) + sum(sizes[:at])) if is_routed else (weights[at], 0)
                if is_gated or self.firsts[at] <= block < self.firsts[at + 1]:
                    self._add_rows(tokens, first, matrix, skipped + top, total, at * self.rows * is_gated)

    @T.macro
    def _add_rows(self, tokens: Tile, first: Number, matrix: Tile, top: Number, total: Tile, place: int) -> None:
        depth = self.tile.depth
        if self.width == 1:
            for row in T.serial(self.rows):
                for j in T.serial(T.min(self.width, tokens.shape[0] - first)):
                    total[place + row, j] += dots.dot(tokens, (first + j,), matrix, (top + row,))
        else:
            weight_tile, token_tile = [T.alloc_shared((each, depth), matrix.dtype) for each in (self.rows, self.width)]
            for step in T.serial(self.steps):
                T.copy(tokens[first, step * depth], token_tile)
                T.copy(matrix[top, step * depth], weight_tile)
                T.gemm(weight_tile, token_tile, total[place : place + self.rows, :], False, True)

    @T.macro
    def _add_tiles(
        self, tokens: Tile, weights: list[Tile], scales: Any, runs: Number, run_at: Any, total: Tile
    ) -> None:
        layer, tile = self.layer, self.tile
        packing = layer.form.codes_in_word if layer.form else 1
        weight_tile = T.alloc_shared((tile.height, tile.depth // packing), "int32" if layer.form else layer.dtype)
        token_tile = T.alloc_shared((self.width, tile.depth), layer.dtype)
        for turn in T.Pipelined(runs * self.steps, num_stages=tile.stages):
            first, place = run_at(turn // self.steps)
            step = turn % self.steps + T.get_block_binding(0) % tile.splits * self.steps
            self.fetch(weights, place, tile.folds, step * (tile.depth // packing), weight_tile)
            T.copy(_folded(tokens, tile.folds)[first * tile.folds, step * tile.depth], token_tile)
            if layer.form:
                self._add_spans(weight_tile, scales, step, token_tile, total)
            else:
                self._add(weight_tile, token_tile, 0, total)

    @T.macro
    def shrinks(self, squares: Tile, first: Number) -> Tile:
        """What finishes each token's norm."""
        count, parts = self.tile.kept, self.fusion.squares
        run = min(power_of_two(parts), max(_FEW_ELEMENTS // count, 16))
        partial, summed = T.alloc_fragment((count, run), "float32"), T.alloc_fragment((count,), "float32")
        shrink = T.alloc_shared((count,), "float32")
        for i, j in T.Parallel(count, run):
            partial[i, j] = sum(squares[first + i, start + j] for start in range(0, parts, run))
        T.reduce_sum(partial, summed, dim=1)
        for i in T.Parallel(count):
            shrink[i] = T.rsqrt(summed[i] / self.layer.k + self.fusion.epsilon)
        return shrink

    @T.macro
    def gathered(self, total: Tile, split: Number) -> Callable[[Number, Number], Number]:
        """A function from a token that this block finishes and a row to their whole product."""
        tile, kept, folds, own = self.tile, self.tile.kept, self.tile.folds, total
        if tile.splits > 1 and not tile.inbox_bytes:
            own = total if kept == tile.tokens else T.alloc_fragment((tile.height, kept * folds), "float32")
            T.cluster_sum(total, own)
        staged = T.alloc_shared(own.shape[::-1], "float32")
        for i, j in T.Parallel(*own.shape):
            staged[j, i] = own[i, j]

        def unfolded(token: Number, row: Number) -> Number:
            return sum(staged[token * folds + fold, row * folds + fold] for fold in range(folds))

        if tile.inbox_bytes:
            part = T.alloc_fragment((tile.tokens, tile.height // folds), "float32")
            inbox = T.alloc_shared((tile.splits, kept, tile.height // folds), "float32")
            for token, row in T.Parallel(*part.shape):
                part[token, row] = unfolded(token, row)
            for rank in list(range(tile.tokens // kept)):
                T.copy_cluster(part[rank * kept : (rank + 1) * kept, :], inbox[split, :, :], dst_block=rank)
            T.cluster_sync()
            return lambda token, row: sum(inbox[rank, token, row] for rank in range(tile.splits))
        return unfolded


def _folded(matrix: Tile, folds: int) -> Tile:
    return matrix if folds == 1 else T.reshape(matrix, (matrix.shape[0] * folds, matrix.shape[1] // folds))


@jit(out_idx=[-3, -2, -1], pass_configs=EXACT)
def linear(layer: Layer, fusion: Fusion, tile: Tiles) -> Any:
    work, m, dtype, form, routing = _Block(layer, fusion, tile), size("m"), layer.dtype, layer.form, layer.routing
    n, blocks, rows, kept = work.starts[-1], work.firsts[-1], work.rows, tile.kept
    cluster = tile.splits if tile.splits > 1 else None
    experts = size("experts")
    heights = [experts * sum(layer.sizes)] if routing else list(layer.sizes)
    heights += [0] * (MOST_MATRICES - len(heights))
    weights_of, scales_of, zeros_of = zip(*(formats.types(form, each, layer.k, dtype) for each in heights), strict=True)
    m_in, m_out = (m * layer.choices if routing == name else m for name in ("summed", "spread"))
    bands = size("bands") if routing == "bands" else T.ceildiv(m_out, tile.tokens)
    table_shape = (bands, len(BAND_FIELDS)) if routing == "bands" else (m, layer.choices)

    @T.prim_func
    def linear(
        tokens: T.Tensor((m_in, layer.k), dtype),
        weights0: weights_of[0],
        scales0: scales_of[0],
        zeros0: zeros_of[0],
        bias0: T.Tensor((heights[0],), dtype),
        weights1: weights_of[1],
        scales1: scales_of[1],
        zeros1: zeros_of[1],
        bias1: T.Tensor((heights[1],), dtype),
        weights2: weights_of[2],
        scales2: scales_of[2],
        zeros2: zeros_of[2],
        bias2: T.Tensor((heights[2],), dtype),
        squares: T.Tensor((m, fusion.squares), "float32"),
        residual: T.Tensor((m, n), dtype),
        gains: T.Tensor((n,), dtype),
        table: T.Tensor(table_shape, "int32"),
        shares: T.Tensor((m, layer.choices), "float32"),
        out: T.Tensor((m_out, n), dtype),
        scaled: T.Tensor((m if fusion.gains else 0, n), dtype),
        new_squares: T.Tensor((m if fusion.gains else 0, blocks), "float32"),
    ) -> None:
        weights, scales, zeros = [weights0, weights1, weights2], [scales0, scales1, scales2], [zeros0, zeros1, zeros2]
        biases = [bias0, bias1, bias2]
        if tile.tokens <= 64 and not routing:  # the blocks are sized to run at once
            T.annotate_pass_configs({"smalti.persistence": False})
        if tile.by_warps:
            T.annotate_pass_configs({"smalti.wgmma": False})
        with T.Kernel(bands * tile.splits, blocks, threads=tile.threads, cluster_dims=cluster) as (across, block):
            band, split = across // tile.splits, across % tile.splits
            if tile.tokens >= _FEWEST_FOR_PANELS and not cluster:
                T.use_swizzle(_PANEL)
            if layer.is_constant:
                T.annotate_constant(*weights, *scales, *zeros, gains, table)
            total = T.alloc_fragment((tile.height, work.width), "float32")
            results = T.alloc_fragment((kept, rows), "float32")
            source = target = band * tile.tokens
            count, expert, runs = m_out - target, 0, 1
            if routing == "bands":
                expert, source, count = table[band, EXPERT], table[band, FIRST], table[band, COUNT]
                target, runs = source, T.min(count, 1)
            elif routing == "spread":
                source = band // layer.choices
                expert, share = table[source, band % layer.choices], shares[source, band % layer.choices]
            skipped = split * kept if kept < tile.tokens else 0  # or else the first block finishes them all
            target, count = (
                target + skipped,
                count - skipped if kept < tile.tokens else T.if_then_else(split == 0, count, 0),
            )
            within = (block - work.pick(block, work.firsts)) * rows
            column, end = work.pick(block, work.starts) + within, work.pick(block, work.starts[1:])

            # What the end needs is asked for first, so that it comes while the weights do.
            scale_tiles = work.scales_of(scales, zeros, (block, expert)) if routing != "summed" else None
            if fusion.gains:
                gain_tile = T.alloc_fragment((rows,), dtype)
                T.copy(gains[column], gain_tile)
            if fusion.biased:
                bias_tile = T.alloc_fragment((work.sides, rows), "float32")
                for side, row in T.Parallel(work.sides, rows):
                    found = [bias[within + row] for bias in biases[: len(layer.sizes)]]
                    bias_tile[side, row] = (
                        T.if_then_else(side == 0, *found) if fusion.gated else work.pick(block, found)
                    )
            is_held = fusion.adds and kept * rows <= _FEW_ELEMENTS
            if is_held:
                held = T.alloc_fragment((kept, rows), dtype)
                T.copy(residual[target, column], held)
            if fusion.squares:
                shrink = work.shrinks(squares, source + skipped)

            sums = T.alloc_fragment((*total.shape, _LANES), "float32") if work.has_lanes else total
            T.clear(sums)

            def chosen(choice: Number) -> tuple[Number, Any]:
                return band * layer.choices + choice, (block, table[band, choice])

            if routing != "summed":
                work.multiply(tokens, weights, scale_tiles, runs, lambda _: (source, (block, expert)), sums)
            elif form:
                for choice in T.serial(layer.choices):
                    run = chosen(choice)
                    work.multiply(
                        tokens, weights, work.scales_of(scales, zeros, run[1]), 1, lambda _, run=run: run, sums
                    )
            else:
                work.multiply(tokens, weights, None, layer.choices, chosen, sums)
            if work.has_lanes:
                T.reduce_sum(sums, total, dim=2)
            product_at = work.gathered(total, split)

            def product(token: Number, row: Number, side: int) -> Number:
                value = product_at(token, side * rows + row)
                value = value * shrink[token] if fusion.squares else value
                return value + bias_tile[side, row] if fusion.biased else value

            for token, row in T.Parallel(kept, rows):
                value = product(token, row, 0)
                if fusion.gated:
                    value = ACTIVATIONS["silu"](value)[0] * product(token, row, 1)
                if routing == "spread":
                    value = T.if_then_else(0 <= expert < experts, value * share, 0)
                if fusion.adds:
                    value = value + (held[token, row] if is_held else residual[target + token, column + row])
                rounded = T.cast(value, dtype)
                if token < count and column + row < end:
                    out[target + token, column + row] = rounded
                    if fusion.gains:
                        scaled[target + token, column + row] = T.float32(rounded) * gain_tile[row]
                if fusion.gains:
                    results[token, row] = T.if_then_else(column + row < end, T.float32(rounded) * rounded, 0)
            if fusion.gains:
                summed = T.alloc_fragment((kept,), "float32")
                T.reduce_sum(results, summed, dim=1)
                for token in T.Parallel(kept):
                    if token < count:
                        new_squares[target + token, block] = summed[token]

    return linear
