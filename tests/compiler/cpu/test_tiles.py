"""The shapes at which the gemm's patches, the reductions' lanes and the split loops have their edges."""

import platform

import numpy as np
import pytest

import smalti
import smalti.language as T
from smalti.examples.rowwise import softmax
from smalti.runtime.refusals import KernelError
from smalti.toolchain.host import host_compiler

random = np.random.default_rng(0)


def product(m, n, k, dtype, total_dtype, flip_left=False, flip_right=False):
    """Whole numbers, so that every order of summing gives the same."""
    left_shape, right_shape = (k, m) if flip_left else (m, k), (n, k) if flip_right else (k, n)

    @T.prim_func
    def multiply(
        left: T.Tensor(left_shape, dtype), right: T.Tensor(right_shape, dtype), out: T.Tensor((m, n), "int64")
    ):
        with T.Kernel(1):
            left_tile, right_tile = T.alloc_shared(left_shape, dtype), T.alloc_shared(right_shape, dtype)
            total = T.alloc_fragment((m, n), total_dtype)
            T.copy(left, left_tile)
            T.copy(right, right_tile)
            T.fill(total, 99)
            for step in T.serial(2):
                T.gemm(left_tile, right_tile, total, flip_left, flip_right, clear_accum=step == 0)
            T.copy(total, out)

    left, right = (random.integers(-3, 4, shape) for shape in (left_shape, right_shape))
    out = smalti.compile(multiply, out_idx=2, target="cpu")(left.astype(dtype), right.astype(dtype))
    np.testing.assert_array_equal(out, 2 * (left.T if flip_left else left) @ (right.T if flip_right else right))


@pytest.mark.parametrize(
    "case",
    [
        (1, 1, 1, "float32", "float32"),
        (13, 83, 300, "float32", "float32", False, True),
        (7, 5, 513, "float32", "float32", True, False),
        (11, 37, 19, "float64", "float64", True, True),
        (5, 48, 35, "int32", "int64", False, True),
        (5, 3, 256, "int32", "int64", False, True),
        (8, 19, 33, "int8", "int32"),
        (9, 24, 20, "float16", "float16", False, True),
        (13, 83, 262, "bfloat16", "float32", False, True),
        (27, 9, 34, "bfloat16", "float32", True, False),
        (3, 5, 7, "bfloat16", "float32"),
    ],
)
def test_gemm_covers_every_edge(case):
    product(*case)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's vector widths")
@pytest.mark.parametrize("arch", ["x86-64", "haswell", "skylake-avx512"])
def test_gemm_at_each_vector_width(arch, monkeypatch):
    compiler = host_compiler()
    if {"haswell": "__AVX2__", "skylake-avx512": "__AVX512VL__"}.get(arch, "__SSE2__") not in compiler.macros:
        pytest.skip(f"this processor cannot run code for {arch}")
    monkeypatch.setenv("SMALTI_CC", f"{compiler.command[0]} -march={arch}")
    product(13, 83, 300, "float32", "float32", False, True)
    product(7, 5, 6, "bfloat16", "float32", True, True)
    product(9, 3, 256, "bfloat16", "float32", False, True)


@pytest.mark.parametrize(("n", "dtype"), [(3, "bfloat16"), (7, "float32"), (20, "bfloat16")])
def test_a_narrow_gemm_reads_its_tensor_in_place_but_for_the_edges(n, dtype):
    @T.prim_func
    def multiply(left: T.Tensor((20, 600), dtype), right: T.Tensor((n, 600), dtype), out: T.Tensor((26, n))):
        with T.Kernel(2) as block:
            left_tile, right_tile = T.alloc_shared((13, 256), dtype), T.alloc_shared((n, 256), dtype)
            total = T.alloc_fragment((13, n), "float32")
            for step in T.serial(3):
                T.copy(right[0, step * 256], right_tile)
                T.copy(left[block * 13, step * 256], left_tile)
                T.gemm(left_tile, right_tile, total, transpose_B=True, clear_accum=step == 0)
            T.copy(total, out[block * 13, 0])

    kernel = smalti.compile(multiply, out_idx=2, target="cpu")
    left, right = (random.integers(-3, 4, (rows, 600)) for rows in (26, n))
    found = kernel(left.astype(dtype)[:20], right.astype(dtype))
    np.testing.assert_array_equal(found, np.pad(left[:20] @ right.T, ((0, 6), (0, 0))))
    assert "{(void*)&left[" in kernel.build().source


def test_gemms_of_slices_prefetch_past_the_last_tile():
    """One slice starts in the middle of a word, and the other's rows do in turn."""

    @T.prim_func
    def multiply(left: T.Tensor((20, 24), "bfloat16"), right: T.Tensor((5, 24), "bfloat16"), out: T.Tensor((20, 5))):
        with T.Kernel(2) as block:
            left_tile, right_tile = T.alloc_shared((13, 10), "bfloat16"), T.alloc_shared((5, 9), "bfloat16")
            total = T.alloc_fragment((13, 5), "float32")
            for step in T.Pipelined(3, num_stages=2):
                T.copy(left[block * 13, step * 8 - 1], left_tile)
                T.copy(right[0, step * 8], right_tile)
                T.gemm(left_tile[:, 1:9], right_tile[:, :8], total, transpose_B=True, clear_accum=step == 0)
            T.copy(total, out[block * 13, 0])

    kernel = smalti.compile(multiply, out_idx=2, target="cpu")
    left, right = (random.integers(-3, 4, (rows, 24)) for rows in (20, 5))
    np.testing.assert_array_equal(kernel(left.astype("bfloat16"), right.astype("bfloat16")), left @ right.T)
    assert kernel.build().source.count("SM_EXPECT((") == 2


@pytest.mark.parametrize("shape", [(3, 31), (3, 32), (2, 77), (40, 3)])
@pytest.mark.parametrize("dim", [0, 1])
def test_reductions_see_every_element_and_let_nan_lose(shape, dim):
    kept = (shape[1 - dim],)

    @T.prim_func
    def fold(source: T.Tensor(shape), sums: T.Tensor(kept), peaks: T.Tensor(kept)):
        with T.Kernel(1):
            tile, result = T.alloc_fragment(shape, "float32"), T.alloc_fragment(kept, "float32")
            T.copy(source, tile)
            T.reduce_max(tile, result, dim=dim)
            T.copy(result, peaks)
            T.reduce_sum(tile, result, dim=dim)
            T.copy(result, sums)

    source = random.integers(-99, -1, shape).astype(np.float32)
    source[0, :] = np.nan if dim else source[0, :]
    source[1, 1] = np.nan
    sums, peaks = smalti.compile(fold, out_idx=[1, 2], target="cpu")(source)
    np.testing.assert_array_equal(sums, source.sum(dim))
    np.testing.assert_array_equal(peaks, np.fmax.reduce(source, dim))


@pytest.mark.parametrize("stride", [1, -1, 3, -2])
def test_guards_hold_wherever_a_window_lies(stride):
    size = T.dynamic("size")

    @T.prim_func
    def window(source: T.Tensor((size,), "int32"), start: T.int32, out: T.Tensor((20,), "int32")):
        with T.Kernel(1):
            T.annotate_safe_value({source: -1})
            for i in T.Parallel(20):
                out[i] = source[start + stride * i]

    kernel = smalti.compile(window, out_idx=2, target="cpu")
    for length in 0, 1, 7, 70:
        source = np.arange(100, 100 + length, dtype=np.int32)
        for start in (*range(-65, 115), -(1 << 31), (1 << 31) - 1):
            places = [start + stride * i for i in range(20)]
            assert kernel(source, start).tolist() == [100 + at if 0 <= at < length else -1 for at in places]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_huge_indices_do_not_wrap_into_range(dtype):
    size = T.dynamic("size")

    @T.prim_func
    def gather(source: T.Tensor((size,), "int32"), places: T.Tensor((3,), dtype), out: T.Tensor((3,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(3):
                out[i] = source[places[i]]

    places = np.array([2, np.iinfo(dtype).max, np.iinfo(dtype).max - 1], dtype)
    padded = np.arange(1, 20, dtype=np.int32)
    assert smalti.compile(gather, out_idx=2, target="cpu")(padded[8:12], places).tolist() == [11, 0, 0]


@pytest.mark.parametrize("writing", [False, True])
def test_an_index_outside_a_tile_stops_the_kernel_with_its_line(writing):
    @T.prim_func
    def poke(at: T.int32, out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            tile = T.alloc_shared((8,), "int32")
            T.fill(tile, 5)
            if writing:
                tile[at] = 6
            out[0] = tile[3 if writing else at]

    kernel = smalti.compile(poke, out_idx=1, target="cpu")
    line = poke.span.line + (6 if writing else 7) - poke.span.text.startswith("def")
    for at in -1, 8, 1 << 30:
        with pytest.raises(KernelError, match=f"test_tiles.py:{line}: an index of tile is out of range"):
            kernel(at)
    assert kernel(3).tolist() == [6 if writing else 5]


@pytest.mark.parametrize(("width", "dtype"), [(256, "float32"), (1088, "float16")])
def test_prefetching_past_the_last_row_changes_nothing(width, dtype):
    kernel, values = softmax(3, width, dtype=dtype), random.standard_normal((3, width)).astype(dtype)
    powers = np.exp(values.astype(np.float64))
    np.testing.assert_allclose(kernel(values), powers / powers.sum(1, keepdims=True), rtol=2e-3, atol=1e-7)
    assert "prefetch" in kernel.build("cpu").source
