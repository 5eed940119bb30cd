"""Tiles of which only some rows reach a tensor: what is left out, and what must not be."""

import numpy as np
import pytest
from compiler.lowered import GPU, HOPPER, applied, on, simulated_sms
from conformance.data import assert_equal, integers, wide
from conformance.targets import blank

import smalti.language as T
from smalti import ir
from smalti.compiler import pipeline
from smalti.ir import walk

M, BANDS = T.dynamic("m"), T.dynamic("bands")


@T.macro
def product(left, right, top, edge, shape):
    left_tile, right_tile = (T.alloc_shared((side, 32), "float16") for side in shape)
    total = T.alloc_fragment(shape, "float32")
    T.clear(total)
    for step in T.Pipelined(left.shape[1] // 32, num_stages=2):
        T.copy(left[top, step * 32], left_tile)
        T.copy(right[edge, step * 32], right_tile)
        T.gemm(left_tile, right_tile, total, transpose_B=True)
    return total


def in_bands(tall, wide_, dtype):
    """The rows are shared among as many tiles as the caller has marks."""

    @T.prim_func
    def program(
        left: T.Tensor((M, 96), "float16"),
        right: T.Tensor((200, 96), "float16"),
        marks: T.Tensor((BANDS,), "int32"),
        out: T.Tensor((M, 200), dtype),
    ):
        height = T.min(T.ceildiv(M, 16 * T.max(BANDS, 1)), tall // 16) * 16
        with T.Kernel(BANDS, T.ceildiv(200, wide_), threads=2 * wide_) as (band, col):
            top, edge = band * height, col * wide_
            total = product(left, right, top, edge, (tall, wide_))
            T.copy(total[:height, :], out[top : top + height, edge : edge + wide_])

    return program


@on(HOPPER, GPU)
@pytest.mark.parametrize("tile, dtype, splits", [((96, 64), "float32", True), ((160, 128), "float16", False)])
def test_each_call_chooses_the_height_of_its_tiles(target, tile, dtype, splits):
    program = in_bands(*tile, dtype)
    switches = {"smalti.last_wave": splits, "smalti.multicast": True, "smalti.persistence": True}
    assert applied(program, switches=switches) >= {"trimming", "swapping", "epilogue", "multicast"}
    with simulated_sms(4):
        kernel = target.compile(program, switches)
    for m, bands in (1, 1), (tile[0], 1), (tile[0] + 40, 2), (190, 3), (40, 5):
        left, right = integers((m, 96), "float16", -2, 2), integers((200, 96), "float16", -2, 2, seed=1)
        target.call(kernel, left, right, np.zeros(bands, "int32"), out := blank((m, 200), dtype))
        assert_equal(out, wide(left) @ wide(right).T)


def ending_in(ending):
    @T.prim_func
    def program(
        left: T.Tensor((5, 64), "float16"), right: T.Tensor((64, 64), "float16"), out: T.Tensor((5, 64), "float32")
    ):
        with T.Kernel(1, threads=128):
            T.macro(ending)(product(left, right, 0, 0, (64, 64)), out)

    return program


def stored(total, out):
    T.copy(total, out[0, 0])


def staged_and_shifted(total, out):
    staged = T.alloc_shared((64, 64), "float32")
    for i, j in T.Parallel(64, 64):
        staged[i, j] = total[i, j] + 1
    for i, j in T.Parallel(32, 64):
        out[i, j] = staged[i + 3, j]


def stored_a_step_later(total, out):
    ring = T.alloc_shared((3 * 64, 64), "float32")
    for step in T.serial(1, 3):
        T.copy(total, ring[step * 64, 0])
        if step == 2:
            T.copy(ring[step * 64 - 64 : step * 64, :], out[0, 0])


def summed(total, out):
    sums = T.alloc_fragment((64,), "float32")
    T.reduce_sum(total, sums, dim=0)
    T.copy(sums, out[0, :])


def reversed_(total, out):
    for i, j in T.Parallel(64, 64):
        out[63 - i, j] = total[i, j] + 1


def transposed(total, out):
    for i, j in T.Parallel(64, 64):
        out[j, i] = total[i, j]


def as_indices(total, out):
    table = T.alloc_shared((256,), "float32")
    T.fill(table, 7)
    for i, j in T.Parallel(64, 64):
        out[i, j] = table[T.int32(T.abs(total[i, j]))]


ENDINGS = {  # with the rows of the left tile that matter, and what becomes of the product with its zeros
    stored: (5, lambda total: total[:5]),
    staged_and_shifted: (8, lambda total: total[3:8] + 1),
    stored_a_step_later: (5, lambda total: total[:5]),
    summed: (64, lambda total: total.sum(0, keepdims=True)),
    reversed_: (64, lambda total: np.ones((5, 64))),
    transposed: (64, lambda total: total.T[:5]),
    as_indices: (64, lambda total: np.full((5, 64), 7)),
}


@on(HOPPER, GPU)
@pytest.mark.parametrize("ending", ENDINGS)
def test_rows_past_a_tensors_end_are_loaded_only_if_their_zeros_matter(target, ending):
    program, (rows, expected) = ending_in(ending), ENDINGS[ending]
    loads = walk.find(pipeline.lower(program, "sm_90a", {}).program.kernels[0].body, ir.TensorLoad)
    assert {load.map.box[1].high for load in loads if load.map.tensor.name == "left"} == {rows}
    left, right = integers((5, 64), "float16", -1, 1), integers((64, 64), "float16", -1, 1, seed=1)
    target.call(target.compile(program), left, right, out := blank((5, 64), "float32"))
    answer = expected(np.pad(wide(left), ((0, 59), (0, 0))) @ wide(right).T)
    assert_equal(out[: len(answer)], answer)
