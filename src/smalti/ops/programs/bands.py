"""How blocks share out the rows of a matrix whose width is dynamic, and reach them 16 bytes at a time."""

from collections.abc import Callable
from typing import Any

import smalti.language as T
from smalti.ops.programs.common import SM_COUNT, Number, Tile, size

NARROWEST, WIDEST, RUN = 128, 8192, 8
THREADS = 256
MOST_PARTS, ENOUGH_BLOCKS = 32, 32 * SM_COUNT
_LEAST_THREADS, _MOST_THREADS = 128, 512
_SMALL, _LARGE = SM_COUNT << 11, SM_COUNT << 14  # elements
_FEW_ROWS = 48  # of wide ones


def capacity_for(width: int) -> int:
    """A power of two that holds a row, or more than WIDEST."""
    capacity = NARROWEST
    while capacity < width and capacity <= WIDEST:
        capacity *= 2
    return capacity


def _in_vectors(tile: Tile) -> Any:
    vector, threads = 16 // tile.dtype.bytes, T.get_thread_extent()
    return T.Fragment(tile.shape, forward_thread_fn=lambda i, j: j // vector % threads)


class Bands:
    """A tile has `rows` whole rows, or one of the `chunks` of a wide row. The chunks are dealt out to `parts` blocks.

    A wide row whose width is no multiple of RUN starts, in its tile, at the last aligned address before its first
    element. In narrow rows, or a few, the two ends would cost more than that saves.

        memory   | a0 a1 a2 a3 | a4 a5 b0 b1 | b2 b3 b4 b5 |      here with runs of 4
        row a      a0 a1 a2 a3   a4 a5 .  .
        row b      .  .  b0 b1   b2 b3 b4 b5
    """

    def __init__(self, capacity: int, multiple: int, own: int = 2 * RUN, skews: bool = True) -> None:
        """A thread holds its `own` number of elements, unless the rows are wide."""
        self.count, self.width, self._multiple = size("count"), size("width", multiple), multiple
        self.is_wide, self.cols = capacity > WIDEST, min(capacity, WIDEST)
        self._is_ragged = skews and multiple < RUN and self.is_wide
        self.rows = max(1, _LEAST_THREADS * own // capacity)
        self.threads = THREADS if self.is_wide else min(self.rows * self.cols // own, _MOST_THREADS)
        self.summing_threads = THREADS if self._is_ragged else _LEAST_THREADS  # for one wide input
        self.bands = T.ceildiv(self.count, self.rows)
        self.chunks: Number = 1
        self.parts: Number = 1
        if self.is_wide:
            self.chunks = T.max(T.ceildiv(self.width + (RUN - 1) * self._is_ragged, WIDEST), 1)
            self.parts = T.min(T.min(self.chunks, MOST_PARTS), ENOUGH_BLOCKS // T.max(self.count, 1) + 1)

    def ways(self, tensors: int) -> list[tuple["Bands", Number]]:
        """Bands for so many inputs, each with when to take it. In a small matrix latency counts, and else the work."""
        if self.is_wide:
            is_small = self._is_ragged and self.count <= _FEW_ROWS
            return [(Bands(2 * WIDEST, self._multiple, skews=False), is_small), (self, T.Not(is_small))]
        is_small = self.count <= _SMALL // self.cols
        is_large = tensors == 1 and self._multiple == RUN and self.count > _LARGE // self.cols
        small, large = (Bands(self.cols, self._multiple, own) for own in (RUN, 4 * RUN))
        return [(small, is_small), (self, T.Not(T.Or(is_small, is_large))), (large, is_large)]

    def matrix(self, dtype: str) -> Any:
        return T.Tensor((self.count, self.width), dtype)

    def tile(self, dtype: str = "float32") -> Tile:
        return T.alloc_fragment((self.rows, self.cols), dtype)

    def per_row(self, count: int) -> list[Tile]:
        return [T.alloc_fragment((self.rows,), "float32") for _ in range(count)]

    def turns(self, part: Number) -> Number:
        """How many chunks a part has. They are `part`, `part + parts`, and so on."""
        return T.ceildiv(self.chunks - part, self.parts) if self.is_wide else 1

    def first_row(self, band: Number) -> Number:
        """Wide rows go backwards in their second kernel, since what was read last is still in the cache."""
        return self.count - 1 - band if self.is_wide else band * self.rows

    def place(self, row: Number, chunk: Number, column: Number) -> Number:
        """Where a column of the matrix is in a tile, or the nearest place outside it."""
        return T.min(T.max(column + self._skew(row) - chunk * self.cols, -1), self.cols)

    @T.macro
    def holding(self, first: Number, chunk: Number) -> tuple[Tile, Tile]:
        """Where each row of a tile starts to hold the matrix's elements, and where it stops."""
        start, stop = T.alloc_fragment((self.rows,), "int32"), T.alloc_fragment((self.rows,), "int32")
        for i in T.Parallel(self.rows):
            start[i], stop[i] = self.place(first + i, chunk, 0), self.place(first + i, chunk, self.width)
        return start, stop

    def _skew(self, row: Number) -> Number:
        return row % RUN * (self.width % RUN) % RUN if self._is_ragged else 0

    def _start(self, row: Number, chunk: Number) -> Number:
        return T.int64(row) * self.width // RUN * RUN + chunk * self.cols

    @T.macro
    def fetch(self, first: Number, chunk: Number, outside: Number, *pairs: tuple[Tile, Tile]) -> None:
        """Fill the tile of each pair from its matrix. All the loads are started before any is used."""
        if not self._is_ragged:
            for matrix, held in pairs:
                T.annotate_safe_value({matrix: T.cast(outside, matrix.dtype)})
                T.copy(matrix[first, chunk * self.cols], held)
        else:
            whole, loaded = self.count * self.width // RUN * RUN, [self.tile(matrix.dtype) for matrix, _ in pairs]
            for (matrix, _), runs in zip(pairs, loaded, strict=True):
                flat = T.reshape(matrix, (whole,))
                T.annotate_layout({runs: _in_vectors(runs)})  # the rare way below would have them dealt out singly
                for i, j in T.Parallel(self.rows, self.cols):  # the runs past a row's end repeat its last
                    last = T.max(self.place(first + i, chunk, self.width) - 1, 0) // RUN
                    runs[i, j] = flat[self._start(first + i, chunk) + T.min(j // RUN, last) * RUN + j % RUN]
            start, stop = self.holding(first, chunk)
            for (_, held), runs in zip(pairs, loaded, strict=True):
                T.copy(runs, held)
            if not 0 < chunk < (self.width - RUN) // self.cols:
                for matrix, held in pairs:
                    if self._start(first + self.rows - 1, chunk) + self.cols > whole:  # the tensor ends within a run
                        for i, j in T.Parallel(self.rows, self.cols):
                            held[i, j] = matrix[first + i, chunk * self.cols + j - self._skew(first + i)]
                    for i, j in T.Parallel(self.rows, self.cols):
                        held[i, j] = T.if_then_else(start[i] <= j < stop[i], held[i, j], outside)

    @T.macro
    def store(self, matrix: Tile, first: Number, chunk: Number, value: Callable[[Number, Number], Number]) -> None:
        if not self._is_ragged:
            for i, j in T.Parallel(self.rows, self.cols):
                matrix[first + i, chunk * self.cols + j] = value(i, j)
        else:
            flat, results = T.reshape(matrix, (self.count * self.width,)), self.tile(matrix.dtype)
            start, stop = self.holding(first, chunk)
            for i, j in T.Parallel(self.rows, self.cols):
                results[i, j] = value(i, j)
            for i, j in T.Parallel(self.rows, self.cols):
                if start[i] <= j < stop[i]:
                    flat[self._start(first + i, chunk) + j] = results[i, j]
