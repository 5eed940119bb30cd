"""Programs that look as if a rewrite applied to them, and that it would break."""

import numpy as np
import pytest
from compiler.lowered import AMPERE, HOPPER
from conformance.data import assert_equal, integers, wide

import smalti
import smalti.language as T

TILE, TILES = T.Tensor((64, 32), "float16"), T.Tensor((3, 32, 32), "float16")
SUMS = T.Tensor((64, 32), "float32")
QUERY, KEYS = integers((64, 32), "float16", -1, 1), integers((3, 32, 32), "float16", -1, 1, seed=1)


@pytest.mark.parametrize("where", ["middle", "end"])
def test_rotation_around_an_inner_pipeline(where):
    @T.prim_func
    def chained(query: TILE, keys: TILES, extras: T.Tensor((3, 4, 64, 32), "float32"), out: SUMS):
        with T.Kernel(1, threads=128):
            query_tile, extra = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float32")
            key_tile, value_tile = (T.alloc_shared((32, 32), "float16") for _ in range(2))
            score, total, other = (T.alloc_fragment((64, 32), "float32") for _ in range(3))
            weight = T.alloc_fragment((64, 32), "float16")

            @T.macro
            def add_extras(step):
                for inner in T.Pipelined(4, num_stages=2):
                    T.copy(extras[step, inner, :, :], extra)
                    for i, j in T.Parallel(64, 32):
                        other[i, j] += extra[i, j]

            T.copy(query, query_tile)
            T.clear(total)
            T.clear(other)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(keys[step, :, :], key_tile)
                T.gemm(query_tile, key_tile, score, clear_accum=True)
                if where == "middle":
                    add_extras(step)
                T.copy(score, weight)
                T.copy(keys[step, :, :], value_tile)
                T.gemm(weight, value_tile, total)
                if where == "end":
                    add_extras(step)
            for i, j in T.Parallel(64, 32):
                out[i, j] = total[i, j] + other[i, j]

    extras = integers((3, 4, 64, 32), "float32", -3, 3)
    expected = sum(wide(QUERY) @ key @ key for key in wide(KEYS)) + extras.sum((0, 1))
    assert_equal(HOPPER.run(chained, QUERY, KEYS, extras), expected)


def test_turns_in_a_loop_that_one_warpgroup_runs():
    @T.prim_func
    def alone(query: TILE, keys: TILES, out: T.Tensor((3, 64, 32), "float32")):
        with T.Kernel(1, threads=256):
            query_tile, key_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            score, total = (T.alloc_fragment((64, 32), "float32") for _ in range(2))
            weight = T.alloc_fragment((64, 32), "float16")
            T.copy(query, query_tile)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(keys[step, :, :], key_tile)
                if T.get_thread_binding() >= 128:
                    T.clear(total)
                    for _ in T.serial(4):
                        T.gemm(query_tile, key_tile, score, clear_accum=True)
                        T.copy(score, weight)
                        T.gemm(weight, key_tile, total)
                    T.copy(total, out[step, :, :])

    assert_equal(HOPPER.run(alone, QUERY, KEYS), 4 * wide(QUERY) @ wide(KEYS) @ wide(KEYS))


def masked_sum(twice):
    @T.prim_func
    def program(source: T.Tensor((256, 64), "float32"), end: T.int32, out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                for i, j in T.Parallel(64, 64):
                    tile[i, j] = T.if_then_else(twice or step * 64 + i < end, source[step * 64 + i, j], 0)
                    if twice and step * 64 + i >= end:
                        tile[i, j] = 0
                for i, j in T.Parallel(64, 64):
                    total[i, j] += tile[j, i]
            T.copy(total, out)

    return program


@pytest.mark.parametrize("twice", [False, True])
def test_prefetch_of_a_masked_load(twice):
    source = integers((256, 64), "float32", -3, 3)
    expected = (source * (np.arange(256) < 150)[:, None]).reshape(4, 64, 64).sum(0).T
    assert_equal(AMPERE.run(masked_sum(twice), source, 150), expected)


def test_a_masked_load_stays_pipelined():
    assert "cp.async" in smalti.lower(masked_sum(False), target="cuda/sm_80").kernel_source


def test_a_tma_store_that_a_break_follows():
    @T.prim_func
    def doubling(source: SUMS, last: T.int32, out: T.Tensor((3, 64, 32), "float32"), rest: SUMS):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((64, 32), "float32")
            T.copy(source, tile)
            for step in T.serial(3):
                T.copy(tile, out[step, :, :])
                if step == last:
                    break
                for i, j in T.Parallel(64, 32):
                    tile[i, j] *= 2
            T.fill(tile, 1)
            T.copy(tile, rest)

    source = integers((64, 32), "float32", -3, 3)
    assert_equal(HOPPER.run(doubling, source, 1)[0][:2], np.stack([source, 2 * source]))


def test_tma_stores_of_nested_loops_that_meet():
    @T.prim_func
    def overwriting(source: T.Tensor((4, 16, 32), "float32"), out: T.Tensor((48, 32), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 32), "float32")
            for outer in T.serial(2):
                for inner in T.serial(2):
                    T.copy(source[outer * 2 + inner, :, :], tile)
                    T.copy(tile, out[(outer + inner) * 16, 0])

    source = integers((4, 16, 32), "float32", -9, 9)
    assert_equal(HOPPER.run(overwriting, source), source[[0, 2, 3]].reshape(48, 32))


def test_a_kept_operand_for_which_shared_memory_has_no_room():
    @T.prim_func
    def crowded(query: TILE, keys: TILES, out: SUMS, spare: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=128):
            ballast, key_tile = T.alloc_shared((224 * 256,), "float32"), T.alloc_shared((32, 32), "float16")
            held, total = T.alloc_fragment((64, 32), "float16"), T.alloc_fragment((64, 32), "float32")
            T.fill(ballast[:8], 1)
            T.copy(query, held)
            T.clear(total)
            for step in T.serial(3):
                T.copy(keys[step, :, :], key_tile)
                T.gemm(held, key_tile, total)
            T.copy(total, out)
            T.copy(ballast[:1], spare)

    assert "held_fresh" in smalti.lower(crowded, target="cuda/sm_90a").kernel_source
    assert_equal(HOPPER.run(crowded, QUERY, KEYS)[0], wide(QUERY) @ wide(KEYS).sum(0))
