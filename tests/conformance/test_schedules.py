"""Programs that the scheduling rewrites change most, with those rewrites forced."""

import numpy as np
import pytest
from conformance.data import assert_close, assert_equal, integers, normal, wide
from conformance.targets import blank
from matmul import matmul
from variations import gated_matmul, grouped_matmul, window_attention

import smalti
import smalti.language as T

LAST_WAVE = {"smalti.last_wave": True}
TIED = {"smalti.persistence": True, "smalti.multicast": True}


@pytest.mark.parametrize(("m", "n", "k"), [(100, 72, 328), (16 * 17 - 3, 16 * 8, 64)], ids=["all split", "some whole"])
def test_a_split_last_wave(target, m, n, k):
    left, right = integers((m, k), "float16", -2, 2), integers((k, n), "float16", -2, 2, seed=1)
    program = matmul.__wrapped__(m, n, k, 16, 16, 32, 2, 32, "float16")
    assert_equal(target.run(program, left, right, pass_configs=LAST_WAVE), wide(left) @ wide(right))


def test_a_split_last_wave_adds_what_the_sum_starts_from_once(target):
    @T.prim_func
    def biased(
        left: T.Tensor((2, 64, 160), "float16"),
        right: T.Tensor((160, 128), "float16"),
        bias: T.Tensor((128,), "float32"),
        out: T.Tensor((2, 64, 128), "float32"),
    ):
        with T.Kernel(2, 1, 2, threads=128) as (col, _, item):
            left_tile, right_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total, shift = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(bias[col * 64], shift)
            for i, j in T.Parallel(64, 64):
                total[i, j] = shift[j] + i
            for step in T.Pipelined(1, 5, num_stages=2):
                T.copy(left[item, 0, step * 32], left_tile)
                T.copy(right[step * 32, col * 64], right_tile)
                T.gemm(left_tile, right_tile, total)
            for i, j in T.Parallel(64, 64):
                out[item, i, col * 64 + j] = T.max(total[i, j], 0)

    left, right = integers((2, 64, 160), "float16", -3, 3), integers((160, 128), "float16", -3, 3, seed=1)
    bias = integers((128,), "float32", -50, 0)
    expected = np.maximum(wide(left)[..., 32:] @ wide(right)[32:] + bias + np.arange(64)[:, None], 0)
    assert_equal(target.run(biased, left, right, bias, pass_configs=LAST_WAVE), expected)


@pytest.mark.parametrize("switches", [TIED, LAST_WAVE], ids=["persistent", "split"])
def test_gated_matmul(target, switches):
    values, gate, up = (normal((rows, 192), "bfloat16", seed=seed) for seed, rows in enumerate((200, 136, 136)))
    opening = wide(values) @ wide(gate).T
    expected = opening / (1 + np.exp(-opening)) * (wide(values) @ wide(up).T)
    program = gated_matmul.__wrapped__(200, 136, 192)
    assert_close(target.run(program, values, gate, up, pass_configs=switches), expected, floor=0.01)


def test_grouped_matmul(target):
    left, right = integers((380, 136), "bfloat16", -1, 1), integers((3, 136, 264), "bfloat16", -1, 1, seed=1)
    group_of = np.array([2, 0, 2], np.int32)
    expected = np.einsum("mk,mkn->mn", wide(left), wide(right)[group_of.repeat(128)[:380]])
    program = grouped_matmul.__wrapped__(380, 264, 136, 3)
    assert_equal(target.run(program, left, right, group_of, pass_configs=TIED), expected)


def test_window_attention(target):
    query, key, value = (normal((1, 420, 1, 64), "bfloat16", seed=seed) for seed in range(3))
    distance = np.arange(420)[:, None] - np.arange(420)
    scores = wide(query)[0, :, 0] @ wide(key)[0, :, 0].T / 8 - distance / 64
    weights = np.where((distance >= 0) & (distance < 270), np.exp(scores), 0)
    expected = weights / weights.sum(1, keepdims=True) @ wide(value)[0, :, 0]
    out = target.run(window_attention.__wrapped__(1, 420, 1, 64, 270), query, key, value, np.float32([1 / 64]))
    assert np.linalg.norm(wide(out)[0, :, 0] - expected) < 2**-8 * np.linalg.norm(expected)


def test_operands_that_stay_in_registers_from_step_to_step(target):
    """ptxas 13.0 gives the registers of `second` to `product` if all three are left there."""

    @T.prim_func
    def chained(
        left: T.Tensor((2, 64, 64), "float16"),
        right: T.Tensor((4, 64, 64), "float16"),
        out: T.Tensor((64, 64), "float32"),
    ):
        with T.Kernel(1, threads=128):
            first, second, product = (T.alloc_fragment((64, 64), "float16") for _ in range(3))
            one, other, total = (T.alloc_fragment((64, 64), "float32") for _ in range(3))
            tile = T.alloc_shared((64, 64), "float16")
            T.copy(left[0, :, :], first)
            T.copy(left[1, :, :], second)
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(right[step, :, :], tile)
                T.gemm(first, tile, one, clear_accum=True)
                T.gemm(second, tile, other, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    product[i, j] = one[i, j] * other[i, j]
                T.gemm(product, tile, total)
            T.copy(total, out)

    left, right = integers((2, 64, 64), "float16", -1, 1), integers((4, 64, 64), "float16", -1, 1, seed=1)
    first, second = wide(left)
    assert_equal(target.run(chained, left, right), sum((first @ tile) * (second @ tile) @ tile for tile in wide(right)))


@pytest.mark.needs("checks")
def test_an_overrun_is_found_only_where_its_load_is_reached(target):
    @T.prim_func
    def pick(places: T.Tensor((64,), "int32"), out: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((4, 8), "float32")
            T.fill(tile, 1)
            for i in T.Parallel(64):
                out[i] = T.if_then_else(places[i] < 10, tile[1, places[i]], 0)

    places = np.int32([3, 12] * 32)
    assert_equal(target.run(pick, places), np.float32([1, 0] * 32))
    places[5] = 9
    with pytest.raises(smalti.KernelFault, match="tile"):
        target.run(pick, places)


@pytest.mark.parametrize("k", [0, 24, 200])
def test_loads_interleaved_with_mma(target, k):
    switches = {"smalti.interleaving": True, "smalti.wgmma": False, "smalti.tma": False}
    kernel = target.compile(matmul.__wrapped__(72, 64, T.dynamic("k") * 8, 64, 64, 32, 3, 128, "float16"), switches)
    left, right = integers((72, k), "float16", -2, 2), integers((k, 64), "float16", -2, 2, seed=1)
    target.call(kernel, left, right, out := blank((72, 64), "float16"))
    assert_equal(out, wide(left) @ wide(right))
