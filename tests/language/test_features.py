"""What the front end builds out of simpler operations, and the eager style. tests/conformance has the rest."""

import functools

import ml_dtypes
import numpy as np
import pytest
from conformance.data import assert_equal, integers, normal

import smalti
import smalti.language as T


def mapping(function, given, result, count):
    @T.prim_func
    def program(A: T.Tensor(count, given), B: T.Tensor(count, result)):
        with T.Kernel(1, threads=count):
            thread = T.get_thread_binding()
            B[thread] = function(A[thread])

    return program


def test_ties_away_from_zero(target):
    a = np.array([0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 2.6, -1.2, 8388609, np.inf], np.float32)
    program = mapping(lambda x: T.round(x, "ties-away-from-zero"), "float32", "float32", len(a))
    assert_equal(target.run(program, a), [1, -1, 2, 3, -3, 0, 3, -1, 8388609, np.inf])


def test_exact_roots_under_fast_math(target):
    a = abs(normal(128))
    program = mapping(T.ieee_fsqrt, "float32", "float32", 128)
    assert_equal(target.run(program, a, pass_configs={"tl.enable_fast_math": True}), np.sqrt(a))


@pytest.mark.parametrize("dtype", ["int32", "uint8", "int64"])
def test_the_first_set_bit(target, dtype):
    bits = np.iinfo(dtype).bits
    a = np.array([0, 1, 12, 1 << bits - 1], np.uint64).astype(dtype)
    assert_equal(target.run(mapping(T.__ffs, dtype, "int32", 4), a), [0, 1, 3, bits])


@pytest.mark.needs("warps")
def test_matching_lanes(target):
    a = integers(64, low=-2, high=2)
    a[32:] = -7
    warps = a.reshape(2, 32)
    expected = ((warps[:, :, None] == warps[:, None]) @ (1 << np.arange(32))).ravel()
    assert_equal(target.run(mapping(T.match_any_sync, "int32", "uint32", 64), a), expected)
    assert_equal(target.run(mapping(T.match_all_sync, "int32", "uint32", 64), a), [0] * 32 + [2**32 - 1] * 32)


def test_counting_threads(target):
    a = integers(96)
    assert_equal(target.run(mapping(lambda x: T.syncthreads_count(x > 0), "int32", "int32", 96), a), (a > 0).sum())


def test_random_numbers_are_philox(target):
    """The first of Random123's known answers: a counter and a key of zeros."""

    @T.prim_func
    def program(B: T.Tensor(4, "uint32")):
        with T.Kernel(1, threads=1):
            T.rng_init(0, 0)
            for i in range(4):
                B[i] = T.rng_rand()

    assert_equal(target.run(program), [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8])


@pytest.mark.needs("fp8")
def test_four_bit_floats_round_and_pack(target):
    @T.prim_func
    def program(A: T.Tensor(64), packed: T.Tensor(32, "uint8"), B: T.Tensor(64)):
        with T.Kernel(1):
            tile = T.alloc_shared(64, "float4_e2m1fn")
            T.copy(A, tile)
            T.copy(tile, T.view(packed, 64, "float4_e2m1fn"))
        with T.Kernel(1):
            T.copy(T.view(packed, 64, "float4_e2m1fn"), B)

    a = np.arange(-32, 32, dtype=np.float32) / 4
    rounded = a.astype(ml_dtypes.float4_e2m1fn)
    packed, back = target.run(program, a)
    assert_equal(packed, rounded.view(np.uint8).reshape(32, 2) @ [1, 16])
    assert_equal(back, rounded)


def test_a_sparse_product(target):
    @T.prim_func
    def program(
        A: T.Tensor((16, 16), "half"),
        E: T.Tensor((16, 2), "int16"),
        B: T.Tensor((32, 16), "half"),
        C: T.Tensor((16, 16)),
    ):
        with T.Kernel(1, threads=32):
            total = T.alloc_fragment((16, 16), "float32")
            tiles = [T.alloc_shared(each.shape, each.dtype) for each in (A, E, B)]
            for tensor, tile in zip((A, E, B), tiles, strict=True):
                T.copy(tensor, tile)
            T.gemm_sp(*tiles, total, clear_accum=True)
            T.copy(total, C)

    a, b = integers((16, 16), "float16"), integers((32, 16), "float16")
    places = np.sort(normal((16, 8, 4)).argsort()[..., :2])
    dense = np.zeros((16, 8, 4))
    np.put_along_axis(dense, places, a.reshape(16, 8, 2), -1)
    codes = (places.reshape(16, 2, 8) @ 4 ** np.arange(8)).astype(np.int16)
    assert_equal(target.run(program, a, codes, b), dense.reshape(16, 32) @ b)


@pytest.mark.needs("warps")
@pytest.mark.parametrize("width", [8, 48])
def test_a_reduction_across_threads(target, width):
    @T.prim_func
    def program(A: T.Tensor((4, width), "int32"), B: T.Tensor((4, width), "int32")):
        with T.Kernel(1, threads=(width, 4)):
            x, y, total = T.get_thread_binding(0), T.get_thread_binding(1), T.alloc_local(1, "int32")
            with T.attr(T.comm_reducer(lambda p, q: p + q, [0]), "reduce_scope", 0):
                T.tvm_thread_allreduce(1, A[y, x], True, total[0], x)
            B[y, x] = total[0]

    a = integers((4, width))
    assert_equal(target.run(program, a), a.sum(1, keepdims=True))


@smalti.jit(target="interpret")
def shifted(A, Bias, by: T.int32, negate=False):
    rows, columns, stride = T.const("rows, columns, stride")
    A: T.StridedTensor((rows, columns), (stride, 1), "int32")
    Bias: T.Tensor(columns, "int32")
    B = T.empty((rows, columns), "int32")
    with T.Kernel(rows) as row:
        for j in T.Parallel(columns):
            B[row, j] = -A[row, j] + by if negate else A[row, j] + Bias[j] + by
    return B


def test_the_eager_style_reads_sizes_and_strides_from_its_arguments():
    a, bias = integers((6, 10)), integers(7)
    assert_equal(shifted(a[:, :7], bias, 3), a[:, :7] + bias + 3)
    assert_equal(shifted(a[:2], None, 5, negate=True), 5 - a[:2])
    assert shifted.compile(rows=6, columns=7, stride=10) is not None
    with pytest.raises(smalti.ArgumentError, match="Bias"):
        shifted(a, bias, 3)


@pytest.mark.parametrize("stored", ["int8", "uint8"])
@pytest.mark.parametrize("name", ["interpret", "simulate/sm_90a", "cpu"])
def test_a_packed_parameter_has_its_logical_shape(name, stored):
    @smalti.jit(target=name)
    def unpack(A, Scale):
        rows, columns, stride = T.const("rows, columns, stride")
        A: T.StridedTensor((rows, columns), (stride, 1), "float4_e2m1fn")
        Scale: T.Tensor(rows, "float8_e8m0fnu")
        B = T.empty(rows, columns)
        with T.Kernel(1):
            for i, j in T.Parallel(rows, columns):
                B[i, j] = A[i, j] * Scale[i]
        return B

    packed, scale = integers((3, 8), "uint8", 0, 255)[:, :5], np.array([0.5, 1, 8], ml_dtypes.float8_e8m0fnu)
    values = np.stack([packed & 15, packed >> 4], -1).reshape(3, 10).view(ml_dtypes.float4_e2m1fn)
    assert_equal(unpack(packed.view(stored), scale), values.astype(float) * scale.astype(float)[:, None])


@pytest.mark.needs("fp8")
def test_the_infinity_of_an_8_bit_float(target):
    @T.prim_func
    def program(B: T.Tensor(4, "float8_e5m2")):
        with T.Kernel(1):
            T.fill(B, T.infinity("float8_e5m2"))

    assert_equal(target.run(program), np.inf)


def test_a_buffers_name_can_be_reused_for_a_number_and_a_layout_can_be_partial(target):
    def place(i, width):
        return i // width, i % width

    @T.prim_func
    def program(scale: T.Tensor((2, 64), "int32"), B: T.Tensor((2, 64), "int32")):
        with T.Kernel(1, threads=32):
            row = T.alloc_fragment(64, "int32")
            T.annotate_layout({row: T.Fragment((64,), functools.partial(place, width=2))})
            for k in T.serial(2):
                T.copy(scale[k, :], row)
                for i in T.Parallel(64):
                    scale = row[i] * 2
                    B[k, i] = scale

    a = integers((2, 64))
    assert_equal(target.run(program, a), 2 * a)


def test_a_program_may_type_its_parameters_in_its_body():
    @T.prim_func
    def program(A):
        A: T.Tensor(8, "int32")
        B = T.empty(8, "int32")
        with T.Kernel(1):
            T.copy(A, B)
        return B

    assert_equal(smalti.compile(program, target="interpret")(integers(8)), integers(8))
