"""Matrix products. The operands are small whole numbers, so every result is exact."""

import numpy as np
import pytest
from conformance.data import assert_close, assert_equal, integers, normal, wide

import smalti.language as T

ALLOCATE = {"s": T.alloc_shared, "f": T.alloc_fragment}


def product(m, n, k, dtype="float16", total="float32", threads=128, scopes="ss", turned=(False, False), **keywords):
    left_shape, right_shape = (k, m) if turned[0] else (m, k), (n, k) if turned[1] else (k, n)

    @T.prim_func
    def multiply(
        left: T.Tensor(left_shape, dtype),
        right: T.Tensor(right_shape, dtype),
        start: T.Tensor((m, n), total),
        out: T.Tensor((m, n), total),
    ):
        with T.Kernel(1, threads=threads):
            left_tile, right_tile = ALLOCATE[scopes[0]](left_shape, dtype), ALLOCATE[scopes[1]](right_shape, dtype)
            held = T.alloc_fragment((m, n), total)
            T.copy(left, left_tile)
            T.copy(right, right_tile)
            T.copy(start, held)
            T.gemm(left_tile, right_tile, held, transpose_A=turned[0], transpose_B=turned[1], **keywords)
            T.copy(held, out)

    return multiply


def check(target, m, n, k, dtype="float16", total="float32", turned=(False, False), **keywords):
    left, right, start = integers((m, k), dtype, -4, 4), integers((k, n), dtype, -4, 4, 1), integers((m, n), total)
    stored = [side.T.copy() if turn else side for side, turn in zip((left, right), turned, strict=True)]
    out = target.run(product(m, n, k, dtype, total, turned=turned, **keywords), *stored, start)
    assert_equal(out, wide(left) @ wide(right) + wide(start))


@pytest.mark.parametrize("turned", [(False, False), (False, True), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize(("dtype", "total"), [("bfloat16", "float32"), ("float32", "float32"), ("int8", "int32")])
def test_transposed_operands(target, dtype, total, turned):
    check(target, 64, 32, 64, dtype, total, turned)


@pytest.mark.parametrize(("dtype", "total"), [("float16", "float16"), ("float64", "float64"), ("uint8", "int32")])
def test_other_dtypes(target, dtype, total):
    check(target, 64, 32, 32, dtype, total, (False, True))


@pytest.mark.needs("fp8")
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("turned", [(False, True), (False, False)], ids=str)
def test_8_bit_floats(target, dtype, turned):
    check(target, 64, 32, 64, dtype, turned=turned)


@pytest.mark.parametrize("scopes", ["fs", "sf", "ff"])
@pytest.mark.parametrize("turned", [(False, False), (True, True)], ids=str)
def test_operands_in_fragments(target, scopes, turned):
    check(target, 64, 48, 32, scopes=scopes, turned=turned)


@pytest.mark.parametrize("policy", ["Square", "FullRow", "FullCol"])
@pytest.mark.parametrize(("m", "n", "threads"), [(128, 128, 256), (64, 64, 256), (32, 64, 128)])
def test_policies(target, policy, m, n, threads):
    check(target, m, n, 32, threads=threads, policy=getattr(T.GemmWarpPolicy, policy))


@pytest.mark.parametrize(
    ("m", "n", "k", "threads"),
    [
        *[(16, 104, 32, 384), (8, 32, 16, 128), (32, 32, 32, 100), (64, 176, 48, 128)],
        *[(192, 24, 16, 384), (48, 40, 24, 96), (5, 7, 3, 32), (1, 64, 64, 128), (64, 1, 64, 128)],
    ],
)
def test_tiles_and_thread_counts_that_do_not_divide(target, m, n, k, threads):
    check(target, m, n, k, threads=threads)


def test_ieee_precision_keeps_all_of_float32(target):
    left, right = normal((64, 32)), normal((32, 32))
    out = target.run(product(64, 32, 32, "float32", precision="ieee"), left, right, np.zeros((64, 32), np.float32))
    assert_close(out, wide(left) @ wide(right), 16, floor=8)


@pytest.mark.parametrize("stages", [0, 3])
def test_two_products_into_one_accumulator_cleared_at_run_time(target, stages):
    @T.prim_func
    def both(
        left: T.Tensor((2, 64, 128), "float16"), right: T.Tensor((2, 128, 64), "float16"), out: T.Tensor((64, 64))
    ):
        with T.Kernel(1):
            lefts = [T.alloc_shared((64, 32), "float16") for _ in range(2)]
            rights = [T.alloc_shared((32, 64), "float16") for _ in range(2)]
            total = T.alloc_fragment((64, 64), "float32")
            for step in T.Pipelined(4, num_stages=stages):
                for which in (0, 1):
                    T.copy(left[which, 0, step * 32], lefts[which])
                    T.copy(right[which, step * 32, 0], rights[which])
                T.gemm(lefts[0], rights[0], total, clear_accum=step == 0)
                T.gemm(lefts[1], rights[1], total)
            T.copy(total, out)

    left, right = integers((2, 64, 128), "float16"), integers((2, 128, 64), "float16")
    assert_equal(target.run(both, left, right), (wide(left) @ wide(right)).sum(0))


@pytest.mark.parametrize(("row", "column"), [(0, 0), (64, 32), (8, 16), (3, 5)])
def test_slices_as_operands(target, row, column):
    @T.prim_func
    def sliced(left: T.Tensor((128, 64), "float16"), right: T.Tensor((2, 32, 64), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1):
            left_tile, right_tiles = T.alloc_shared((128, 64), "float16"), T.alloc_shared((2, 32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(left, left_tile)
            T.copy(right, right_tiles)
            T.clear(total)
            for stage in T.serial(2):
                T.gemm(left_tile[row : row + 64, column : column + 32], right_tiles[stage, :, :], total)
            T.copy(total, out)

    left, right = integers((128, 64), "float16"), integers((2, 32, 64), "float16")
    assert_equal(target.run(sliced, left, right), wide(left[row : row + 64, column : column + 32]) @ wide(right).sum(0))


def test_a_slice_as_the_accumulator(target):
    @T.prim_func
    def halves(left: T.Tensor((64, 32), "float16"), right: T.Tensor((32, 32), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1):
            left_tile, right_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(left, left_tile)
            T.copy(right, right_tile)
            T.fill(total, 1)
            T.gemm(left_tile, right_tile, total[:, 32:])
            T.copy(total, out)

    left, right = integers((64, 32), "float16"), integers((32, 32), "float16")
    assert_equal(target.run(halves, left, right), 1 + np.pad(wide(left) @ wide(right), ((0, 0), (32, 0))))


@pytest.mark.parametrize(("threads", "policy", "side"), [(128, "FullRow", 0), (256, "Square", 0), (128, "FullCol", 1)])
def test_a_product_feeds_the_next(target, threads, policy, side):
    @T.prim_func
    def cube(source: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=threads):
            tile, narrow = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(source, tile)
            T.gemm(tile, tile, total, clear_accum=True, policy=getattr(T.GemmWarpPolicy, policy))
            T.copy(total, narrow)
            T.gemm(tile if side else narrow, narrow if side else tile, total)
            T.copy(total, out)

    source = integers((64, 64), "float16", -2, 2)
    square = wide(source) @ wide(source)
    assert_equal(target.run(cube, source), square + square @ wide(source))


def test_packed_weights_are_unpacked_in_a_pipeline(target):
    @T.prim_func
    def unpack(left: T.Tensor((64, 192), "float16"), packed: T.Tensor((32, 96), "uint8"), out: T.Tensor((64, 32))):
        with T.Kernel(1):
            left_tile, packed_tile = T.alloc_shared((64, 64), "float16"), T.alloc_shared((32, 32), "uint8")
            weights, total = T.alloc_shared((32, 64), "float16"), T.alloc_fragment((64, 32), "float32")
            T.clear(total)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(left[0, step * 64], left_tile)
                T.copy(packed[0, step * 32], packed_tile)
                for i, j in T.Parallel(32, 64):
                    weights[i, j] = (packed_tile[i, j // 2] >> (j % 2 * 4)) & 15
                T.gemm(left_tile, weights, total, transpose_B=True)
            T.copy(total, out)

    left, packed = integers((64, 192), "float16"), integers((32, 96), "uint8", 0, 255)
    weights = np.stack([packed & 15, packed >> 4], -1).reshape(32, 192)
    assert_equal(target.run(unpack, left, packed), wide(left) @ wide(weights).T)


def test_split_sums_meet_by_atomics(target):
    @T.prim_func
    def split(left: T.Tensor((60, 128), "float16"), right: T.Tensor((128, 40), "float16"), out: T.Tensor((60, 40))):
        with T.Kernel(4) as part:
            left_tile, right_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 48), "float16")
            total = T.alloc_fragment((64, 48), "float32")
            T.copy(left[0, part * 32], left_tile)
            T.copy(right[part * 32, 0], right_tile)
            T.gemm(left_tile, right_tile, total, clear_accum=True)
            T.atomic_add(out[0, 0], total)

    left, right, out = integers((60, 128), "float16"), integers((128, 40), "float16"), np.ones((60, 40), np.float32)
    target.run(split, left, right, out)
    assert_equal(out, wide(left) @ wide(right) + 1)
