"""Parallel and pipelined loops, and control flow around tile operations."""

from __future__ import annotations

import numpy as np
import pytest
from conformance.data import assert_close, assert_equal, integers, normal, wide
from conformance.targets import blank

import smalti.language as T


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
@pytest.mark.parametrize("known", [False, True])
def test_a_pipeline_gives_what_the_serial_loop_gives(target, stages, known):
    def program(count):
        @T.prim_func
        def fold(rows: T.Tensor((6, 8, 32), "int32"), steps: T.int32, out: T.Tensor((8, 32), "int32")):
            with T.Kernel(1):
                tile, total = T.alloc_shared((8, 32), "int32"), T.alloc_fragment((8, 32), "int32")
                weight = T.alloc_var("int32", 1)
                T.fill(total, 1)
                for step in T.Pipelined(count if known else steps, num_stages=stages):
                    T.copy(rows[step, :, :], tile)
                    for i, j in T.Parallel(8, 32):
                        total[i, j] = total[i, j] * 3 + tile[7 - i, j] * weight
                    weight += 2
                T.copy(total, out)

        return target.compile(fold)

    rows, kernel = integers((6, 8, 32)), None
    for steps in sorted({0, 1, stages, stages + 1}):
        kernel, out, expected = program(steps) if known or not kernel else kernel, blank((8, 32), "int32"), 1
        target.call(kernel, rows, steps, out)
        for step in range(steps):
            expected = expected * 3 + rows[step, ::-1] * (1 + 2 * step)
        assert_equal(out, expected)


@pytest.mark.parametrize("stages", [2, 3])
def test_a_pipeline_that_reads_the_previous_step(target, stages):
    @T.prim_func
    def differences(rows: T.Tensor((5, 128)), out: T.Tensor((6, 128))):
        with T.Kernel(1):
            tile, before = T.alloc_shared((128,), "float32"), T.alloc_fragment((128,), "float32")
            T.clear(tile)
            for step in T.Pipelined(5, num_stages=stages):
                T.copy(tile, before)
                T.copy(rows[step, :], tile)
                for i in T.Parallel(128):
                    out[step, i] = tile[i] - before[i]
            T.copy(tile, out[5, :])

    rows = integers((5, 128), "float32")
    assert_equal(target.run(differences, rows), [*np.diff(rows, axis=0, prepend=0), rows[4]])


def test_a_pipeline_that_loads_what_it_stored(target):
    @T.prim_func
    def chain(rows: T.Tensor((6, 128))):
        with T.Kernel(1):
            tile = T.alloc_shared((128,), "float32")
            for step in T.Pipelined(5, num_stages=3):
                T.copy(rows[step, :], tile)
                for i in T.Parallel(128):
                    rows[step + 1, i] = tile[127 - i] + 1

    rows = integers((6, 128), "float32")
    expected = [rows[0, :: (-1) ** step] + step for step in range(6)]
    target.run(chain, rows)
    assert_equal(rows, expected)


def test_a_pipeline_whose_addresses_depend_on_its_results(target):
    @T.prim_func
    def chase(table: T.Tensor((9, 64), "int32"), out: T.Tensor((6, 64), "int32")):
        with T.Kernel(1):
            tile, row = T.alloc_shared((64,), "int32"), T.alloc_var("int32")
            for step in T.Pipelined(6, num_stages=2):
                T.copy(table[row, :], tile)
                row = tile[5]
                T.copy(tile, out[step, :])

    table, rows = integers((9, 64), low=0), [0]
    for _ in range(5):
        rows.append(table[rows[-1], 5])
    assert_equal(target.run(chase, table), table[rows])


def test_a_pipeline_that_skips_steps_and_leaves_early(target):
    @T.prim_func
    def sparse(rows: T.Tensor((9, 64, 32), "float16"), flags: T.Tensor((2, 9), "int32"), out: T.Tensor((2, 64, 64))):
        with T.Kernel(2) as block:
            tile, total = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(9, num_stages=2):
                if flags[block, step] < 0:
                    break
                if flags[block, step] > 0:
                    T.copy(rows[step, :, :], tile)
                    T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, out[block, :, :])

    rows = integers((9, 64, 32), "float16")
    flags = np.array([[1, 0, 0, 1, 1, 1, 0, 1, 0], [0, 1, 1, -1, 1, 1, 1, 1, 1]], np.int32)
    squares = wide(rows) @ wide(rows).swapaxes(1, 2)
    assert_equal(target.run(sparse, rows, flags), [squares[flags[0] > 0].sum(0), squares[1:3].sum(0)])


@pytest.mark.parametrize("blocks", [1, 4])
def test_a_persistent_loop_around_a_pipeline(target, blocks):
    @T.prim_func
    def tiles(left: T.Tensor((192, 96), "float16"), right: T.Tensor((96, 96), "float16"), out: T.Tensor((192, 96))):
        with T.Kernel(blocks) as block:
            left_tile, right_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            total = T.alloc_fragment((64, 32), "float32")
            for row, col in T.Persistent([3, 3], blocks, block, group_size=2):
                T.clear(total)
                for step in T.Pipelined(3, num_stages=2):
                    T.copy(left[row * 64, step * 32], left_tile)
                    T.copy(right[step * 32, col * 32], right_tile)
                    T.gemm(left_tile, right_tile, total)
                T.copy(total, out[row * 64, col * 32])

    left, right = integers((192, 96), "float16"), integers((96, 96), "float16")
    assert_equal(target.run(tiles, left, right), wide(left) @ wide(right))


@pytest.mark.parametrize("size", [32, 12])
def test_a_fragment_and_its_transpose(target, size):
    @T.prim_func
    def symmetric(source: T.Tensor((size, size)), out: T.Tensor((size, size))):
        with T.Kernel(1):
            held, both = T.alloc_fragment((size, size), "float32"), T.alloc_fragment((size, size), "float32")
            T.copy(source, held)
            for i, j in T.Parallel(size, size):
                both[i, j] = held[i, j] + held[j, i]
            T.copy(both, out)

    source = normal((size, size))
    assert_equal(target.run(symmetric, source), source + source.T)


@pytest.mark.parametrize("size", [8, 600])
def test_fragments_indexed_at_run_time(target, size):
    @T.prim_func
    def shuffle(source: T.Tensor((size,)), order: T.Tensor((size,), "int32"), at: T.int32, out: T.Tensor((3, size))):
        with T.Kernel(1):
            held, moved = T.alloc_fragment((size,), "float32"), T.alloc_fragment((size,), "float32")
            T.copy(source, held)
            for i in T.Parallel(size):
                out[0, i] = held[order[i]] + held[at]
                moved[order[i]] = held[i]
            T.copy(moved, out[1, :])
            held[at] = held[0]
            T.copy(held, out[2, :])

    source, order = normal((size,)), np.argsort(normal((size,), seed=1)).astype(np.int32)
    expected = [source[order] + source[5], source[np.argsort(order)], np.where(np.arange(size) == 5, source[0], source)]
    assert_equal(target.run(shuffle, source, order, 5), expected)


def test_a_row_norm_with_a_weight(target):
    width = 1536  # used only in annotations, which this module postpones

    @T.prim_func
    def norm(values: T.Tensor((2, width)), weight: T.Tensor((width,)), out: T.Tensor((2, width))):
        with T.Kernel(1, threads=256):
            held, squares = T.alloc_fragment((2, 1536), "float32"), T.alloc_fragment((2, 1536), "float32")
            gain, energy = T.alloc_fragment((1536,), "float32"), T.alloc_fragment((2,), "float32")
            T.copy(values, held)
            T.copy(weight, gain)
            for i, j in T.Parallel(2, 1536):
                squares[i, j] = held[i, j] * held[i, j]
            T.reduce_sum(squares, energy)
            for i in T.Parallel(2):
                energy[i] = T.rsqrt(energy[i] / 1536)
            for i, j in T.Parallel(2, 1536):
                out[i, j] = held[i, j] * energy[i] * gain[j]

    values, weight = normal((2, 1536)), normal((1536,))
    expected = wide(values) / np.sqrt((wide(values) ** 2).mean(1, keepdims=True)) * weight
    assert_close(target.run(norm, values, weight), expected, 16)


def test_scales_of_groups_and_strided_indices(target):
    @T.prim_func
    def scale(values: T.Tensor((16, 128)), scales: T.Tensor((16, 4)), out: T.Tensor((16, 64))):
        with T.Kernel(1):
            held, gains = T.alloc_fragment((16, 128), "float32"), T.alloc_fragment((16, 4), "float32")
            T.copy(values, held)
            T.copy(scales, gains)
            for i, j in T.Parallel(16, 128):
                held[i, j] *= gains[i, j // 32]
            for i, j in T.Parallel(16, 64):
                out[i, j] = held[i, 2 * j] - held[i, 2 * j + 1] + held[i, j + 64]

    values, scales = integers((16, 128), "float32"), integers((16, 4), "float32")
    held = values * scales.repeat(32, 1)
    assert_equal(target.run(scale, values, scales), held[:, ::2] - held[:, 1::2] + held[:, 64:])


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment], ids=["shared", "fragment"])
def test_serial_loops_and_variables_inside_a_parallel_loop(target, allocate):
    @T.prim_func
    def argmax(values: T.Tensor((40, 12), "int32"), lengths: T.Tensor((40,), "int32"), out: T.Tensor((40,), "int32")):
        with T.Kernel(1, threads=32):
            tile = allocate((40, 12), "int32")
            T.copy(values, tile)
            for i in T.Parallel(40):
                best = T.alloc_var("int32", 0)
                for j in T.serial(1, lengths[i]):
                    if tile[i, j] > tile[i, best]:
                        best = j
                out[i] = best

    values, lengths = integers((40, 12)), integers((40,), low=1, high=12)
    assert_equal(
        target.run(argmax, values, lengths), [row[:n].argmax() for row, n in zip(values, lengths, strict=True)]
    )


def test_a_parallel_loop_of_run_time_extent(target):
    count = T.dynamic("count")

    @T.prim_func
    def number(out: T.Tensor((count, 3), "int32")):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(count, 3):
                out[i, j] = i * 3 + j

    kernel = target.compile(number)
    for rows in 0, 5, 100:
        out = blank((rows, 3), "int32")
        target.call(kernel, out)
        assert_equal(out.ravel(), np.arange(rows * 3))


def test_tile_operations_in_a_while_loop(target):
    @T.prim_func
    def halve(values: T.Tensor((2, 96), "int32"), out: T.Tensor((2, 96), "int32")):
        with T.Kernel(2, threads=64) as block:
            held, peak = T.alloc_fragment((96,), "int32"), T.alloc_fragment((1,), "int32")
            T.copy(values[block, :], held)
            T.reduce_max(held, peak, dim=0)
            while peak[0] > 9:
                for i in T.Parallel(96):
                    held[i] = held[i] // 2
                T.reduce_max(held, peak, dim=0)
            T.copy(held, out[block, :])

    values = np.stack([np.arange(96), np.arange(96) * 8]).astype(np.int32)
    assert_equal(target.run(halve, values), [values[0] // 16, values[1] // 128])


def test_macros_inline_with_buffers_and_references(target):
    @T.macro
    def add_sums(tile, total: T.Ref):
        sums = T.alloc_fragment((1,), "int32")
        T.reduce_sum(tile, sums, dim=0)
        total += sums[0]
        return sums

    @T.prim_func
    def sums(values: T.Tensor((2, 50), "int32"), out: T.Tensor((3,), "int32")):
        with T.Kernel(1):
            tile, total = T.alloc_fragment((50,), "int32"), T.alloc_var("int32")
            for row in (0, 1):
                T.copy(values[row, :], tile)
                T.copy(add_sums(tile, total), out[row])
            out[2] = total

    values = integers((2, 50))
    assert_equal(target.run(sums, values), [*values.sum(1), values.sum()])


def test_padding_may_hold_unwritten_values(target):
    @T.prim_func
    def positive(values: T.Tensor((5, 16)), out: T.Tensor((5,))):
        with T.Kernel(1, threads=32):
            tile, sums = T.alloc_shared((8, 16), "float32"), T.alloc_fragment((8,), "float32")
            T.copy(values, tile[:5, :])
            for i, j in T.Parallel(8, 16):
                tile[i, j] = T.if_then_else(tile[i, j] < 0, 0, tile[i, j] * 2)
            T.reduce_sum(tile, sums, dim=1)
            T.copy(sums, out[0])

    values = integers((5, 16), "float32")
    assert_equal(target.run(positive, values), 2 * values.clip(0).sum(1))


def test_the_diagonal_of_a_product_is_read_and_replaced_in_one_loop(target):
    @T.prim_func
    def diagonal(source: T.Tensor((64, 64), "float16"), old: T.Tensor((64,)), new: T.Tensor((64, 64))):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            square, held = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(source, tile)
            T.gemm(tile, tile, square, clear_accum=True)
            for i in T.Parallel(64):
                held[i] = square[i, i]
                square[i, i] = 7
            T.copy(held, old)
            T.copy(square, new)

    source = integers((64, 64), "float16")
    old, new = target.run(diagonal, source)
    square = source.astype(float) @ source.astype(float)
    assert_equal(old, square.diagonal())
    assert_equal(new, np.where(np.eye(64), 7, square))
