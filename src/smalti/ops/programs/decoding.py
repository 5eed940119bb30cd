"""Attention of new tokens over a paged cache.

The keys are the tall side of each tile, and the few queries that share a key head its narrow side.

The work is counted in units: one to begin a sequence, and one for each tile of its keys. Each worker takes an equal run
of units, whichever sequences they belong to:

    units     | a a a a a a a | a a a b b c c | c c d d d e e |
    worker            0               1               2

It finishes the sequences that it has whole. Of the others it leaves a part, and a second kernel merges those.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import smalti.language as T
from smalti.kernel.jit import jit
from smalti.ops.programs.common import (
    BY_ROWS,
    FAST_MATH,
    SM_COUNT,
    Number,
    Tile,
    few_blocks,
    power_of_two,
    rowwise,
    variable,
)
from smalti.ops.programs.form import LONGEST, tile_width
from smalti.ops.programs.softmax import HIDDEN, LEAST, apply_sign, gain_of

_RING_BYTES, _WIDEST_FOR_A_GROUP, _SHORTEST_PIECE = 65536, 256, 8
_BLOCKS, _CPU_BLOCKS, _LEAST_SHARE = 256, 64, 3
_SHORT = 576 * 256  # elements of keys and values, which one block reads sooner than a second kernel would start
_MERGE_THREADS, _MERGED_AT_ONCE = 128, 4096
_BAD_PAGE, _BAD_LENGTH = 1, 2
FEW = 8  # sequences


class Form(NamedTuple):
    """`group` query heads share a key head, and each has so many `tokens`. A query sees `window` keys before its own.

    If `is_latent`, a value is the start of its key. A cache that `is_trusted` is finite even where it is unused, and
    its table and lengths are right. If it `is_short`, each sequence has one block for each key head. `is_roomy` says
    that those are so few that each may have an SM. With a batch that `is_few`, each thread shares out the work for
    itself, which is quicker than to exchange sums, and the second kernel has fewer blocks.
    """

    dtype: str
    cache_dtype: str
    chip: str
    precision: str
    group: int
    tokens: int
    width: int
    value_width: int
    page: int
    scale: float
    window: int = -1
    is_latent: bool = False
    is_trusted: bool = False
    is_short: bool = False
    is_roomy: bool = False
    is_few: bool = False


class Cache(NamedTuple):
    keys: Tile
    values: Tile
    table: Tile
    lengths: Tile


class Sums(NamedTuple):
    """For each query, the largest score so far. Relative to that, sums of weights, and of weighted values."""

    peak: Tile
    masses: Tile
    mixed: Tile


class Ends(NamedTuple):
    """Where queries come from and results go.

    `begin(item, head, skipped, is_first, query_tile, sums)` fills the tile of queries. In a sequence's first piece,
    it may start the sums with a key that is not in the cache. The scales are functions of the key head.
    """

    begin: Callable[..., None]
    out: Tile
    log_sum: Tile = None
    key_scale: Callable[[Number], Number] = lambda head: 1
    value_scale: Callable[[Number], Number] = lambda head: 1
    constants: tuple[Tile, ...] = ()


def _bounded(value: Number, most: Number = LONGEST) -> Number:
    """Worked out once, and with a range that spares the accesses their guards."""
    return T.clamp(variable(value), 0, most)


def _share(units: Number, batch: Number, workers: Number) -> Number:
    least = T.if_then_else(units > _LEAST_SHARE * batch, _LEAST_SHARE - 1, _LEAST_SHARE)  # to keep the short whole
    return _bounded(T.max((T.uint32(units) + T.uint32(workers - 1)) // T.uint32(workers), least))


@T.macro
def _assert_no(faults: Tile) -> None:
    for i in T.Parallel(*faults.shape):
        T.device_assert(faults[i] < _BAD_LENGTH, "decode_attention: a length is negative, or too long")
        T.device_assert(faults[i] != _BAD_PAGE, "decode_attention: a page in use is outside the cache")


class Attention:
    """The kernels. `unseen` of a sequence's newest tokens are not in the cache yet."""

    def __init__(self, form: Form, unseen: int = 0) -> None:
        self.form, self._gain, self._unseen = form, gain_of(form.scale), unseen
        self.width, self.value_width = (
            tile_width(each) if each <= _WIDEST_FOR_A_GROUP else -(-each // 64) * 64
            for each in (form.width, form.value_width)
        )
        is_hopper, is_wide = form.chip == "hopper", self.width > _WIDEST_FOR_A_GROUP
        self.queries = form.group * form.tokens
        most = 32 if is_hopper and form.dtype != "float32" else 16
        self.rows = min(self.queries, 64) if form.chip == "cpu" else min(max(power_of_two(self.queries), 8), most)
        self._bands, self._threads = -(-self.queries // self.rows), 256 if is_wide and self.rows > 16 else 128
        loaded = self.width + (0 if form.is_latent else self.value_width)
        ring = _RING_BYTES * (2 if is_hopper and (is_wide or form.is_roomy) else 1)
        widest = 32 if form.chip == "cpu" else 256
        self._cols = min(widest, 1 << max(ring // (2 * loaded * T.dtype(form.dtype).bytes), 16).bit_length() - 1)
        self._stages = max(2, min(4, ring // (self._cols * loaded * T.dtype(form.cache_dtype).bytes)))
        self._blocks = _CPU_BLOCKS if form.chip == "cpu" else _BLOCKS // 2 if is_wide else _BLOCKS

    def _length(self, cache: Cache, item: Number) -> Number:
        capacity = T.min(cache.table.shape[1] * self.form.page, LONGEST)
        return _bounded(T.clamp(cache.lengths[item], 0, capacity))

    def _oldest(self, length: Number, token: Number = 0) -> Number:
        """The first key that this query sees."""
        place = length + self._unseen - self.form.tokens + token
        return 0 if self.form.window < 0 else T.max(place - self.form.window, 0)

    def _units(self, length: Number) -> Number:
        return 1 + (length + self._cols - 1) // self._cols - self._oldest(length) // self._cols

    @T.macro
    def _share_out(self, cache: Cache, worker: Number, workers: Number, threads: int) -> Tile:
        """A worker's first item, the units of it before its own, its share, the item after its last, and the parts."""
        batch, is_alone = cache.lengths.shape[0], self.form.is_few
        run, thread = (batch, 0) if is_alone else (T.ceildiv(batch, threads), T.get_thread_binding())
        found = (T.alloc_local if is_alone else T.alloc_shared)((5,), "int32")
        own, begin, total = [variable() for _ in range(3)]
        for item in T.serial(thread * run, T.min((thread + 1) * run, batch)):
            own += self._units(self._length(cache, item))
        T.clear(found)
        if is_alone:
            total = own
        else:
            sums = T.alloc_shared((threads,), "int32")
            sums[thread] = own
            for other in T.serial(T.min(batch, threads)):
                begin += sums[other] if other < thread else 0
                total += sums[other]
        share = _share(total, batch, workers)
        low = _bounded(worker * share)
        high = T.min(low + share, total)
        if low < total and low < begin + own and begin < high:
            for item in T.serial(thread * run, T.min((thread + 1) * run, batch)):
                end = begin + self._units(self._length(cache, item))
                if begin <= low < end:
                    found[0], found[1], found[2] = item, low - begin, share
                if begin < high <= end:
                    found[3] = item + 1
                    if low <= begin and high < end:
                        found[4] = (T.uint32(end - low) + T.uint32(share - 1)) // T.uint32(T.max(share, 1))
                begin = end
        return found

    @T.macro
    def _fetch(self, cache: Cache, source: Tile, place: tuple[Number, ...], tile: Tile) -> None:
        (item, head, edge, _, length), page = place, self.form.page
        piece = math.gcd(page, self._cols)
        if piece >= _SHORTEST_PIECE:
            for at in list(range(0, self._cols, piece)):
                number, slot = T.int32(cache.table[item, (edge + at) // page]), (edge + at) % page
                number = T.if_then_else(edge + at < length, number, -1) if at else number  # which loads nothing
                T.copy(source[number, slot : slot + piece, head, 0 : tile.shape[1]], tile[at : at + piece, :])
        else:
            for i, j in T.Parallel(*tile.shape):
                tile[i, j] = source[T.int32(cache.table[item, (edge + i) // page]), (edge + i) % page, head, j]

    @T.macro
    def _absorb(self, cache: Cache, place: Any, skipped: Number, query_tile: Tile, sums: Sums, scale: Number) -> None:
        form, rows, cols, (peak, masses, mixed) = self.form, self.rows, self._cols, sums
        (edge, oldest, length), precision = place[2:], form.precision
        score, weight = T.alloc_fragment((cols, rows), "float32"), T.alloc_shared((rows, cols), form.dtype)
        decay = T.alloc_fragment((rows,), "float32")
        keys = stored = T.alloc_shared((cols, self.width), form.cache_dtype)
        self._fetch(cache, cache.keys, place, stored)
        if form.cache_dtype != form.dtype:
            keys = T.alloc_fragment(stored.shape, form.dtype)
            T.copy(stored, keys)
        T.gemm(keys, query_tile, score, False, True, BY_ROWS, clear_accum=True, precision=precision)
        apply_sign(score, form.scale)
        for j, i in T.Parallel(cols, rows):
            token = (skipped + i) // form.group if form.tokens > 1 else 0
            is_seen = self._oldest(length, token) <= edge + j < length - (form.tokens - 1 - token)
            score[j, i] = T.if_then_else(is_seen, score[j, i] * scale, HIDDEN)
        T.copy(peak, decay)
        T.reduce_max(score, peak, dim=0, clear=False)
        for i in T.Parallel(rows):
            decay[i] = T.exp2((decay[i] - peak[i]) * self._gain)
        for j, i in T.Parallel(cols, rows):
            score[j, i] = T.exp2((score[j, i] - peak[i]) * self._gain)
            masses[j, i], weight[i, j] = masses[j, i] * decay[i] + score[j, i], score[j, i]
        for j, i in T.Parallel(*mixed.shape):
            mixed[j, i] *= decay[i]
        if not form.is_latent:
            stored = T.alloc_shared((cols, self.value_width), form.cache_dtype)
            self._fetch(cache, cache.values, place, stored)
        # No weight of 0 would make 0 of a NaN, so what lies outside the sequence is cleared.
        if form.cache_dtype == form.dtype and (form.is_trusted or oldest <= edge <= length - cols):
            T.gemm(stored[:, : self.value_width], weight, mixed, True, True, BY_ROWS, precision=precision)
        else:
            values = T.alloc_shared((cols, self.value_width), form.dtype)
            for j, i in T.Parallel(*values.shape):
                value = T.cast(stored[j, i], form.dtype)
                values[j, i] = T.if_then_else(oldest <= edge + j < length, value, 0)
            T.gemm(values, weight, mixed, True, True, BY_ROWS, precision=precision)

    @T.macro
    def _piece(self, cache: Cache, ends: Ends, where: tuple[Number, ...], length: Number, units: Any) -> Any:
        """A sequence's units, from the first of `units` to before the second. Gives the peak, the mass and the sum."""
        (item, head, skipped), (start, stop), rows, oldest = where, units, self.rows, self._oldest(length)
        query_tile = T.alloc_shared((rows, self.width), self.form.dtype)
        shapes = (rows,), (self._cols, rows), (self.value_width, rows), (rows,)
        peak, masses, mixed, mass = [T.alloc_fragment(shape, "float32") for shape in shapes]
        T.fill(peak, LEAST)
        T.clear(masses)
        T.clear(mixed)
        sums, scale, skips = Sums(peak, masses, mixed), ends.key_scale(head), oldest // self._cols - 1
        first, last = (_bounded(skips + each, LONGEST // self._cols) for each in (T.max(start, 1), stop))
        ends.begin(item, head, skipped, start == 0, query_tile, sums)
        for step in T.Pipelined(first, last, num_stages=self._stages):
            self._absorb(cache, (item, head, step * self._cols, oldest, length), skipped, query_tile, sums, scale)
        T.reduce_sum(masses, mass, dim=0)
        return peak, mass, mixed

    @T.macro
    def _finish(self, ends: Ends, where: tuple[Number, ...], peak: Tile, mass: Tile, mixed: Tile) -> None:
        (item, head, skipped), group = where, self.form.group
        factor = T.alloc_fragment(mass.shape, "float32")

        def place(row: Number) -> tuple[Number, ...]:
            return item, (skipped + row) // group, head * group + (skipped + row) % group

        for i in T.Parallel(*mass.shape):
            factor[i] = T.if_then_else(mass[i] == 0, 0, ends.value_scale(head) / mass[i])
            if ends.log_sum is not None:
                log_sum = peak[i] * abs(self.form.scale) + T.log(mass[i])
                ends.log_sum[place(i)] = T.if_then_else(mass[i] == 0, HIDDEN, log_sum)
        for j, i in T.Parallel(*mixed.shape):
            ends.out[*place(i), j] = mixed[j, i] * factor[i]

    def _where(self, item: Number, block: Number) -> tuple[Number, ...]:
        return item, block // self._bands, block % self._bands * self.rows

    def attend(self, cache: Cache, ends: Ends) -> None:
        (self._attend_whole if self.form.is_short else self._attend_shared)(cache, ends)

    @T.macro
    def _attend_whole(self, cache: Cache, ends: Ends) -> None:
        blocks, batch = cache.keys.shape[2] * self._bands, cache.lengths.shape[0]
        with T.Kernel(blocks, batch, threads=self._threads) as (block, item):
            T.annotate_constant(*ends.constants)
            if self.form.is_roomy:
                T.annotate_pass_configs({"smalti.persistence": False})
            where, length = self._where(item, block), self._length(cache, item)
            units, faults = (0, self._units(length)), T.alloc_fragment((self._threads,), "int32")
            if not self.form.is_trusted:
                T.annotate_pass_configs({"smalti.wgmma": False})  # which an assertion would serialise
                T.clear(faults)
                self._check(cache, faults, item, length, units)
            self._finish(ends, where, *self._piece(cache, ends, where, length, units))
            if not self.form.is_trusted:
                _assert_no(faults)

    @T.macro
    def _check(self, cache: Cache, faults: Tile, item: Number, length: Number, units: Any, part: Any = (0, 1)) -> None:
        """The pages of these units. `part` is this block's number among those that share the job, and their count."""
        (threads,), oldest, page = faults.shape, self._oldest(length), self.form.page
        first, last = (_bounded((oldest // self._cols + each - 1) * self._cols) for each in units)
        first, last = T.max(first, oldest) // page, (T.min(last, length) + page - 1) // page
        for turn in T.serial(T.max((last - first + threads * part[1] - 1) // (threads * part[1]), 1)):
            for i in T.Parallel(threads):
                index = first + (turn * part[1] + part[0]) * threads + i
                is_bad = index < last and not 0 <= cache.table[item, index] < cache.keys.shape[0]
                faults[i] |= T.if_then_else(length != cache.lengths[item], _BAD_LENGTH, _BAD_PAGE if is_bad else 0)

    @T.macro
    def _each_piece(self, cache: Cache, found: Tile, visit: Callable[[Number, Number, Any], None]) -> None:
        """Show `visit` each item of a worker's share, its length, and the worker's units of it."""
        batch = cache.lengths.shape[0]
        first, after = _bounded(found[0], batch), _bounded(found[3], batch)
        start, left = variable(found[1]), variable(found[2])
        for item in T.serial(first, after):
            length = self._length(cache, item)
            units = _bounded(start), _bounded(T.min(start + left, self._units(length)))
            visit(item, length, units)
            start, left = 0, left - (units[1] - units[0])

    @T.macro
    def _attend_shared(self, cache: Cache, ends: Ends) -> None:
        heads, batch = cache.keys.shape[2], cache.lengths.shape[0]
        workers = T.max(self._blocks // T.max(heads * self._bands, 1), 1)
        shape = workers, 2, heads, self.queries  # the part of a sequence that another began, and of one that it began
        parts, weights = T.alloc_global((*shape, self.value_width), "float32"), T.alloc_global((*shape, 2), "float32")
        with T.Kernel(heads * self._bands, workers, threads=self._threads) as (block, worker):
            T.annotate_constant(*ends.constants)

            @T.macro
            def attend(item: Number, length: Number, units: Any) -> None:
                where = self._where(item, block)
                peak, mass, mixed = self._piece(cache, ends, where, length, units)
                if units[0] == 0 and units[1] == self._units(length):
                    self._finish(ends, where, peak, mass, mixed)
                else:
                    at, skipped = (worker, _bounded(units[0] == 0, 1), where[1]), where[2]
                    for j, i in T.Parallel(*mixed.shape):
                        parts[*at, skipped + i, j] = mixed[j, i]
                    for i in T.Parallel(self.rows):
                        weights[*at, skipped + i, 0], weights[*at, skipped + i, 1] = peak[i], mass[i]

            self._each_piece(cache, self._share_out(cache, worker, workers, self._threads), attend)

        # It shares out again and checks the table while the first runs, whose gemms an assertion would serialise.
        owners = batch if self.form.is_few else workers
        with T.Kernel(self.queries, heads, owners, threads=_MERGE_THREADS) as (row, head, owner):
            T.pdl_trigger()
            faults = T.alloc_fragment((_MERGE_THREADS,), "int32")
            T.clear(faults)
            find = self._parts_of_item if self.form.is_few else self._parts_of_worker
            item, worker, count = find(cache, owner, workers, faults, (head * self.queries + row, heads * self.queries))
            if count > 1:
                self._finish(ends, (item, head, row), *self._merged(parts, weights, (worker, head, row), count))
            if not self.form.is_trusted:
                _assert_no(faults)

    @T.macro
    def _parts_of_item(self, cache: Cache, item: Number, workers: Number, faults: Tile, part: Any) -> Any:
        """The item, the worker that began it, and how many have a part of it."""
        batch, length, begin, total = cache.lengths.shape[0], self._length(cache, item), variable(), variable()
        for other in T.serial(batch):
            units = self._units(self._length(cache, other))
            begin, total = begin + (units if other < item else 0), total + units
        share = T.uint32(T.max(_share(total, batch, workers), 1))
        first, last = (_bounded(T.uint32(each) // share) for each in (begin, begin + self._units(length) - 1))
        if not self.form.is_trusted:
            self._check(cache, faults, item, length, (0, self._units(length)), part)
        return item, first, _bounded(last - first + 1)

    @T.macro
    def _parts_of_worker(self, cache: Cache, worker: Number, workers: Number, faults: Tile, part: Any) -> Any:
        """The same for the sequence that this worker began but did not finish, if there is one."""
        found = self._share_out(cache, worker, workers, _MERGE_THREADS)

        @T.macro
        def check(item: Number, length: Number, units: Any) -> None:
            if item % part[1] == part[0]:
                self._check(cache, faults, item, length, units)

        if not self.form.is_trusted:
            self._each_piece(cache, found, check)
        return _bounded(found[3] - 1, cache.lengths.shape[0] - 1), worker, _bounded(found[4])

    @T.macro
    def _merged(self, parts: Tile, weights: Tile, where: tuple[Number, ...], count: Number) -> Any:
        (worker, head, row), width = where, self.value_width
        run = min(32 if self.form.is_few else 16, max(1 << (_MERGED_AT_ONCE // width).bit_length() - 1, 16))
        peak, mass, old, added = [T.alloc_fragment((1,), "float32") for _ in range(4)]
        mixed, summed = [T.alloc_fragment((width, 1), "float32") for _ in range(2)]
        peaks, masses = [T.alloc_fragment((run, 1), "float32") for _ in range(2)]
        tile = T.alloc_fragment((run, width, 1), "float32")
        T.fill(peak, LEAST)
        T.clear(mass)
        T.clear(mixed)
        for turn in T.serial((count + run - 1) // run):

            def place(part: Number, first: Number = turn * run) -> tuple[Number, ...]:
                return worker + T.min(first + part, count - 1), 1 - T.min(first + part, 1), head, row

            for i, j in T.Parallel(run, width):
                tile[i, j, 0] = parts[*place(i), j]
            for i in T.Parallel(run):
                peaks[i, 0], masses[i, 0] = weights[*place(i), 0], weights[*place(i), 1]
            T.copy(peak, old)
            T.reduce_max(peaks, peak, dim=0, clear=False)
            for i in T.Parallel(run):
                peaks[i, 0] = T.if_then_else(turn * run + i < count, T.exp2((peaks[i, 0] - peak[0]) * self._gain), 0)
                masses[i, 0] *= peaks[i, 0]
            for i, j in T.Parallel(run, width):
                tile[i, j, 0] *= peaks[i, 0]
            T.reduce_sum(masses, added, dim=0)
            T.reduce_sum(tile, summed, dim=0)
            decay = T.exp2((old[0] - peak[0]) * self._gain)
            for i in T.Parallel(1):
                mass[i] = mass[i] * decay + added[i]
            for j in T.Parallel(width):
                mixed[j, 0] = mixed[j, 0] * decay + summed[j, 0]
        return peak, mass, mixed


@jit(out_idx=[-2, -1], pass_configs=FAST_MATH)
def decode(form: Form, table_dtype: str, length_dtype: str, has_scales: tuple[bool, bool], has_log_sum: bool) -> Any:
    """Each cache's scale is a number, or an array with one for each head if it `has_scales`."""
    batch, heads, pages, most = T.dynamic("batch, heads, pages, most")
    page, group, blocks = form.page, form.group, few_blocks(batch, heads)
    short = _SHORT // (form.width + (0 if form.is_latent else form.value_width))
    rows = batch, form.tokens, heads * group

    @T.prim_func
    def attend_to_pages(
        query: T.Tensor((*rows, form.width), form.dtype),
        keys: rowwise("keys", (pages, page, heads, form.width), form.cache_dtype),
        values: rowwise("values", (pages, page, heads, form.value_width), form.cache_dtype),
        table: T.Tensor((batch, most), table_dtype),
        lengths: T.Tensor((batch,), length_dtype),
        key_factor: T.float32,
        key_scales: T.Tensor((heads,), "float32"),
        value_factor: T.float32,
        value_scales: T.Tensor((heads,), "float32"),
        out: T.Tensor((*rows, form.value_width), form.dtype),
        log_sum: T.Tensor(rows if has_log_sum else (0,), "float32"),
    ) -> None:
        @T.macro
        def begin(item: Number, head: Number, skipped: Number, is_first: Number, tile: Tile, sums: Sums) -> None:
            for i, j in T.Parallel(*tile.shape):
                tile[i, j] = query[item, (skipped + i) // group, head * group + (skipped + i) % group, j]

        def scale(factor: Number, scales: Tile, is_given: bool) -> Callable[[Number], Number]:
            return lambda head: 1 if form.cache_dtype == form.dtype else scales[head] if is_given else factor

        of_keys, of_values = map(scale, (key_factor, value_factor), (key_scales, value_scales), has_scales)
        ends = Ends(begin, out, log_sum if has_log_sum else None, of_keys, of_values)
        cache = Cache(keys, values, table, lengths)
        if form.chip == "cpu" or most > T.if_then_else(blocks < SM_COUNT // 3, short // page, 2 * short // page):
            Attention(form).attend(cache, ends)
        elif blocks > SM_COUNT:
            Attention(form._replace(is_short=True)).attend(cache, ends)
        else:
            Attention(form._replace(is_short=True, is_roomy=True)).attend(cache, ends)

    return attend_to_pages
