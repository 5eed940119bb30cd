"""Programs that other tile compilers get wrong, with their right results. Those to refuse are in test_errors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalti
import smalti.language as T


def whole(shape, dtype="float32", seed=0):
    """Small whole numbers, whose sums and products are exact in every dtype used here."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def test_padding(target):
    @T.prim_func
    def pad(A: T.Tensor((60, 60), "int32"), B: T.Tensor((64, 64), "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "int32")
            T.annotate_safe_value({A: -99})
            T.copy(A[0, 0], tile)
            T.copy(tile, B)

    a = whole((60, 60), "int32")
    assert_array_equal(target.run(pad, a), np.pad(a, (0, 4), constant_values=-99))


def test_partial_tiles(target):
    @T.prim_func
    def relay(A: T.Tensor(1000, "float16"), B: T.Tensor(1000, "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared(256, "float16")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[k * 256], tile)
                T.copy(tile, B[k * 256])

    a = np.arange(1000, dtype=np.float16)
    assert_array_equal(target.run(relay, a), a)


def test_slices_of_on_chip_buffers(target):
    @T.prim_func
    def relay(A: T.Tensor((16, 64), "float16"), B: T.Tensor((16, 64), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 72), "float16")
            T.copy(A, tile[:, :64])
            T.copy(tile[:, :64], B)

    a = np.arange(1024, dtype=np.float16).reshape(16, 64)
    assert_array_equal(target.run(relay, a), a)


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_pipelining_keeps_the_meaning(target, stages):
    @T.prim_func
    def horner(A: T.Tensor((5, 128)), steps: T.int32, B: T.Tensor(128)):
        with T.Kernel(1):
            row, total = T.alloc_shared(128, "float32"), T.alloc_fragment(128, "float32")
            T.clear(total)
            for k in T.Pipelined(steps, num_stages=stages):
                T.copy(A[k, :], row)
                for i in T.Parallel(128):
                    total[i] = total[i] * 2 + row[i]
            T.copy(total, B)

    a, kernel = whole((5, 128)), target.compile(horner)
    for steps in 0, 1, stages, stages + 1:
        target.call(kernel, a, steps, out := np.full(128, np.nan, np.float32))
        assert_array_equal(out, 2.0 ** np.arange(steps)[::-1] @ a[:steps])


def test_automatic_barriers(target):
    @T.prim_func
    def spread(B: T.Tensor(512, "int32")):
        with T.Kernel(1, threads=512):
            slots, thread = T.alloc_shared(32, "int32"), T.get_thread_binding()
            if thread < 32:
                slots[thread] = thread
            B[thread] = slots[thread % 32]

    assert_array_equal(target.run(spread), np.arange(512) % 32)


def test_barriers_near_divergent_code(target):
    @T.prim_func
    def mirror(B: T.Tensor(48, "int32")):
        with T.Kernel(1, threads=64):
            slots, thread = T.alloc_shared(48, "int32"), T.get_thread_binding()
            if thread < 48:
                slots[thread] = thread
                B[thread] = slots[47 - thread]

    assert_array_equal(target.run(mirror), np.arange(48)[::-1])


@pytest.mark.parametrize(("reduce", "expected"), [(T.reduce_absmax, 128), (T.reduce_abssum, 8256)])
def test_reductions_of_unsigned_numbers(target, reduce, expected):
    @T.prim_func
    def program(A: T.Tensor(128, "uint32"), B: T.Tensor(1, "uint32")):
        with T.Kernel(1):
            row, result = T.alloc_fragment(128, "uint32"), T.alloc_fragment(1, "uint32")
            T.copy(A, row)
            reduce(row, result)
            T.copy(result, B)

    assert target.run(program, np.arange(1, 129, dtype=np.uint32)) == expected


def test_the_old_value_counts_once(target):
    @T.prim_func
    def program(B: T.Tensor(1)):
        with T.Kernel(1):
            ones, total = T.alloc_shared(1024, "float32"), T.alloc_shared(1, "float32")
            T.fill(ones, 1)
            T.fill(total, 1024)
            T.reduce_sum(ones, total, clear=False)
            T.copy(total, B)

    assert target.run(program) == 2048


def test_replicas_count_once(target):
    @T.prim_func
    def gemv(A: T.Tensor((8, 96)), x: T.Tensor(96), y: T.Tensor(8)):
        with T.Kernel(1, threads=128):
            total = T.alloc_reducer(8, "float32", replication="all")
            T.clear(total)
            for k in T.serial(2):
                for i, j in T.Parallel(8, 48):
                    total[i] += A[i, k * 48 + j] * x[k * 48 + j]
            T.finalize_reducer(total)
            T.copy(total, y)

    a, x = whole((8, 96)), whole(96, seed=1)
    assert_array_equal(target.run(gemv, a, x), a @ x)


@pytest.mark.parametrize(("m", "threads"), [(16, 384), (8, 128), (16, 100)])
def test_two_products_on_tiles_that_do_not_divide(target, m, threads):
    @T.prim_func
    def products(A: T.Tensor((4, m, 16), "float16"), B: T.Tensor((4, 16, 104), "float16"), C: T.Tensor((m, 104))):
        with T.Kernel(1, threads=threads):
            total = T.alloc_fragment((m, 104), "float32")
            T.clear(total)
            for k in T.Pipelined(2, num_stages=2):
                for half in 0, 1:
                    left, right = T.alloc_shared((m, 16), "float16"), T.alloc_shared((16, 104), "float16")
                    T.copy(A[2 * k + half, :, :], left)
                    T.copy(B[2 * k + half, :, :], right)
                    T.gemm(left, right, total)
            T.copy(total, C)

    a, b = whole((4, m, 16), "float16"), whole((4, 16, 104), "float16", 1)
    assert_array_equal(target.run(products, a, b), (a.astype(float) @ b).sum(0))


@pytest.mark.parametrize("name", ["interpret", "simulate/sm_90a"])
def test_addresses_beyond_32_bits(name, tmp_path):
    @T.prim_func
    def last(A: T.Tensor((70000, 70000), "int8"), B: T.Tensor(1, "int8")):
        with T.Kernel(1, threads=1):
            B[0] = A[69999, 69999]

    a = np.memmap(tmp_path / "sparse", np.int8, "w+", shape=(70000, 70000))
    a[-1, -1] = 42
    assert smalti.compile(last, out_idx=1, target=name)(a)[0] == 42


def test_atomics_from_every_thread(target):
    @T.prim_func
    def count(B: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=128):
            T.atomic_add(B, 1)

    target.run(count, total := np.zeros(1, np.int32))
    assert total == 128


def test_and_and_or_give_one_of_their_operands(target):
    @T.prim_func
    def choose(A: T.Tensor(4, "int32"), B: T.Tensor((3, 4), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                B[0, i], B[1, i], B[2, i] = A[i] or 7, A[i] and i + 5, i > 1 and A[i] or -1  # noqa: RUF021

    assert target.run(choose, np.array([0, 2, 0, -3], np.int32)).tolist() == [
        [7, 2, 7, -3],
        [0, 6, 0, 8],
        [-1] * 3 + [-3],
    ]


def test_booleans_as_numbers(target):
    @T.prim_func
    def scan(A: T.Tensor(4, "bool"), B: T.Tensor(4, "int32")):
        with T.Kernel(1):
            flags, sums = T.alloc_fragment(4, "bool"), T.alloc_fragment(4, "int32")
            T.copy(A, flags)
            T.cumsum(flags, sums)
            T.copy(sums, B)

    assert_array_equal(target.run(scan, np.ones(4, bool)), [1, 2, 3, 4])


def test_layout_conflicts(target):
    @T.prim_func
    def mix(A: T.Tensor((32, 32)), order: T.Tensor(32, "int32"), row: T.int32, B: T.Tensor((32, 32))):
        with T.Kernel(1):
            f = T.alloc_fragment((32, 32), "float32")
            T.copy(A, f)
            for i, j in T.Parallel(32, 32):
                B[i, j] = f[i, j] + f[j, i] * 8 + f[row, j] * 64 + f[i, order[j]] * 512

    a, order = whole((32, 32)), np.random.default_rng(0).permutation(32).astype(np.int32)
    assert_array_equal(target.run(mix, a, order, 5), a + a.T * 8 + a[5] * 64 + a[:, order] * 512)


def test_a_row_norm_with_a_weight(target):
    @T.prim_func
    def norm(A: T.Tensor((2, 1536)), W: T.Tensor(1536), B: T.Tensor((2, 1536))):
        with T.Kernel(1, threads=256):
            rows, squares = T.alloc_fragment((2, 1536), "float32"), T.alloc_fragment((2, 1536), "float32")
            weight, sums = T.alloc_fragment(1536, "float32"), T.alloc_fragment(2, "float32")
            T.copy(A, rows)
            T.copy(W, weight)
            for i, j in T.Parallel(2, 1536):
                squares[i, j] = rows[i, j] * rows[i, j]
            T.reduce_sum(squares, sums)
            for i, j in T.Parallel(2, 1536):
                B[i, j] = rows[i, j] * T.rsqrt(sums[i] / 1536) * weight[j]

    a, w = whole((2, 1536)), whole(1536, seed=1)
    expected = a / np.sqrt((a.astype(float) ** 2).mean(1, keepdims=True)) * w
    np.testing.assert_allclose(target.run(norm, a, w), expected, rtol=2e-6)


@pytest.mark.parametrize("length", [0, 1, 37, 64])
def test_a_slice_shorter_than_the_tile(target, length):
    @T.prim_func
    def short(A: T.Tensor(128), n: T.int32, back: T.Tensor(128), seen: T.Tensor(64)):
        with T.Kernel(1):
            tile = T.alloc_shared(64, "float32")
            T.copy(A[0:n], tile)
            T.copy(tile, seen)
            T.copy(tile, back[0:n])

    a, back = np.arange(1, 129, dtype=np.float32), np.full(128, -1, np.float32)
    assert_array_equal(target.run(short, a, length, back), np.where(np.arange(64) < length, a[:64], 0))
    assert_array_equal(back, np.where(np.arange(128) < length, a, -1))


def test_postponed_annotations(load):
    make = load(
        "from __future__ import annotations\nimport smalti.language as T\n"
        "def make(size, dtype):\n @T.prim_func\n def ones(B: T.Tensor((size,), dtype)):\n"
        "  with T.Kernel(1):\n   T.fill(B, 1)\n return ones\n"
    )["make"]
    assert smalti.compile(make(5, "int8"), out_idx=0, target="interpret")().tolist() == [1] * 5


@pytest.mark.needs("checks")
@pytest.mark.parametrize("kind", ["bounds", "unwritten", "race"])
def test_faults_that_only_a_run_can_show(target, kind):
    @T.prim_func
    def faulty(n: T.int32, B: T.Tensor(4)):
        with T.Kernel(2 if kind == "race" else 1, threads=1) as bx:
            slots = T.alloc_shared(4, "float32")
            slots[n if kind == "bounds" else 0] = bx
            B[0] = slots[1 if kind == "unwritten" else 0]

    with pytest.raises(smalti.KernelFault, match=r"test_pitfalls\.py:\d+") as caught:
        target.run(faulty, 4)
    assert caught.value.kind == kind


def test_a_dictionary_does_not_give_its_default_for_a_run_time_key():
    def program(table):
        @T.prim_func
        def looked_up(out: T.Tensor(2, "int32")):
            with T.Kernel(2, threads=1) as block:
                out[block] = {"base": 3}.get("base") + table.get(block, 7)

        return looked_up

    assert smalti.compile(program({}), out_idx=0, target="interpret")().tolist() == [10, 10]
    with pytest.raises(smalti.CompileError, match="cannot look it up"):
        program({1: 5})
