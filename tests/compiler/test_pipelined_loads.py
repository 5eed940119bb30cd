"""Loads in pipelined loops that are not plain copies: masked boxes, scales and indices."""

import numpy as np
import pytest
from compiler.lowered import AMPERE, GPU, GPU_MMA, HOPPER, applied, fitted, on, simulated_sms
from conformance.data import assert_equal, integers, wide

import smalti
import smalti.language as T
from smalti import ir
from smalti.compiler import pipeline
from smalti.ir import walk

ROWS, ENDS = 200, np.array([0, 70, 70, 75, 203], np.int32)


@T.prim_func
def grouped(
    left: T.Tensor((ROWS, 64), "float16"),
    right: T.Tensor((ROWS, 32), "float16"),
    ends: T.Tensor((5,), "int32"),
    out: T.Tensor((4, 64, 32)),
):
    with T.Kernel(4) as group:
        left_tile, right_tile = T.alloc_shared((32, 64), "float16"), T.alloc_shared((32, 32), "float16")
        total, start, end = T.alloc_fragment((64, 32), "float32"), ends[group], ends[group + 1]
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(end - start, 32), num_stages=3):
            first = start + step * 32
            T.copy(left[first : T.min(first + 32, end), :], left_tile)
            for i, j in T.Parallel(32, 32):
                right_tile[i, j] = T.if_then_else(first + i < end, right[first + i, j], 1)
            T.gemm(left_tile, right_tile, total, transpose_A=True)
        T.copy(total, out[group, :, :])


@on(HOPPER, GPU)
@pytest.mark.parametrize("persists", [False, True])
def test_nothing_past_a_bound_reaches_the_sum(target, persists):
    left, right = integers((ROWS, 64), "float16", -2, 2), integers((ROWS, 32), "float16", -2, 2, seed=1)
    left[72], right[73] = np.nan, np.inf
    with simulated_sms(2):
        out = target.run(grouped, left, right, ENDS, pass_configs={"smalti.persistence": persists})
    for group in 0, 1, 3:
        rows = slice(*ENDS[group : group + 2])
        assert_equal(out[group], wide(left[rows]).T @ wide(right[rows]))
    assert applied(grouped) >= {"producer", "deferred_wait"} and "prefetch" not in applied(grouped)


@T.prim_func
def scaled(
    steps: T.int32,
    left: T.Tensor((90, 160), "float16"),
    weights: T.Tensor((7, 32, 32), "int8"),
    order: T.Tensor((64,), "int32"),
    pages: T.Tensor((5,), "int32"),
    group_scales: T.Tensor((32, 10), "float16"),
    row_scales: T.Tensor((64, 5)),
    out: T.Tensor((64, 32)),
):
    with T.Kernel(1):
        left_tile, narrow = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 32), "int8")
        widened = T.alloc_shared((32, 32), "float16")
        total, part = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
        T.clear(total)
        for step in T.Pipelined(steps, num_stages=3):
            page = pages[step]
            for i, j in T.Parallel(64, 32):
                left_tile[i, j] = left[order[i], step * 32 + j]
            T.copy(weights[page, :, :], narrow)
            for i, j in T.Parallel(32, 32):
                widened[i, j] = narrow[i, j] * group_scales[i, step * 2 + j // 16]
            T.gemm(left_tile, widened, part, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 32):
                total[i, j] += part[i, j] * row_scales[i, step] + page
        T.copy(total, out)


@on(HOPPER, AMPERE, GPU, GPU_MMA)
@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("transform", [False, True])
def test_scales_and_indices_belong_to_their_own_step(target, steps, transform):
    left, weights = integers((90, 160), "float16", -2, 2), integers((7, 32, 32), "int8", -3, 3)
    order, pages = integers((64,), "int32", 0, 89), integers((5,), "int32", 0, 6)
    by_group, by_row = integers((32, 10), "float16", -2, 2), integers((64, 5), "float32", -2, 2)
    settings = {"smalti.transform": transform}
    out = target.run(scaled, steps, left, weights, order, pages, by_group, by_row, pass_configs=settings)
    expected = np.zeros((64, 32))
    for step, page in enumerate(pages[:steps]):
        widened = weights[page] * wide(by_group[:, step * 2 : step * 2 + 2]).repeat(16, 1)
        expected += wide(left[order, step * 32 : step * 32 + 32]) @ widened.T * by_row[:, step, None] + page
    assert_equal(out, expected)
    assert "small_loads" in applied(scaled, switches=settings)


@on(HOPPER, AMPERE, GPU)
def test_tiles_of_gemms_that_the_user_awaits_are_pipelined_and_so_are_copied_scales(target):
    @T.prim_func
    def product(
        a: T.Tensor((64, 320), "float16"),
        b: T.Tensor((320, 32), "float16"),
        scales: T.Tensor((6, 64)),
        out: T.Tensor((64, 32)),
    ):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 32), "float16")
            first, second, total = (T.alloc_fragment((64, 32), "float32") for _ in range(3))
            scale, skipped = T.alloc_fragment(64, "float32"), T.alloc_var("int32", 1)
            T.clear(total)
            for step in T.Pipelined(5, num_stages=2):
                T.copy(a[0, step * 64], left)
                T.copy(b[step * 64, 0], right)
                T.copy(scales[step + skipped, :], scale)
                T.wgmma_gemm(left, right, first, clear_accum=True)
                T.wgmma_gemm(left, right, second, clear_accum=True)
                T.wait_wgmma(1)
                for i, j in T.Parallel(64, 32):
                    total[i, j] += first[i, j] * scale[i]
                T.wait_wgmma(0)
                for i, j in T.Parallel(64, 32):
                    total[i, j] += second[i, j]
            T.copy(total, out)

    a, b, scales = integers((64, 320), "float16"), integers((320, 32), "float16"), integers((6, 64), "float32")
    assert_equal(target.run(product, a, b, scales), wide(a) * (scales[1:].T.repeat(64, 1) + 1) @ wide(b))
    assert applied(product) >= {"producer", "small_loads"}
    assert_equal(
        target.run(product, a, b, scales, pass_configs={"smalti.producer": False}), target.run(product, a, b, scales)
    )


@on(HOPPER, AMPERE, GPU)
def test_a_tile_of_fewer_words_than_threads_is_loaded_ahead(target):
    @T.prim_func
    def zero_points(points: T.Tensor((30, 24), "uint8"), out: T.Tensor((32, 4), "int32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((32, 4), "uint8"), T.alloc_fragment((32, 4), "int32")
            T.clear(total)
            for step in T.Pipelined(6, num_stages=3):
                T.copy(points[0, step * 4], tile)
                for i, j in T.Parallel(32, 4):
                    total[i, j] += tile[31 - i, j] * (step + 1)
            T.copy(total, out)

    points = integers((30, 24), "uint8", 0, 255)
    expected = (np.pad(points, ((0, 2), (0, 0))).reshape(32, 6, 4) * np.arange(1, 7)[:, None]).sum(1)
    assert_equal(target.run(zero_points, points), expected[::-1])
    body = pipeline.lower(zero_points, "sm_90a", {}).program.kernels[0].body
    assert walk.contains(body, ir.AsyncMove)
    assert not [store for store in walk.find(body, ir.Store) if store.buffer.scope == "shared"]


@on(HOPPER, GPU)
def test_a_deferred_wait_may_follow_a_gemm_on_slices_of_one_tile(target):
    @T.prim_func
    def product(x: T.Tensor((64, 256), "float16"), w: T.Tensor((256, 64), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1):
            rows, weights = T.alloc_shared((64, 256), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(x, rows)
            T.clear(total)
            for step in T.Pipelined(4, num_stages=3):
                T.copy(w[step * 64, 0], weights)
                T.gemm(rows[:, step * 64 : step * 64 + 64], weights, total)
            T.copy(total, out)

    x, w = integers((64, 256), "float16", -2, 2), integers((256, 64), "float16", -2, 2, seed=1)
    assert_equal(target.run(product, x, w), wide(x) @ wide(w))
    assert "deferred_wait" in applied(product)


def patches(stack, is_flat):
    """The left operand is loaded in one shape and multiplied in another. `is_flat` says which is the view."""
    height, width, depth = stack

    @T.prim_func
    def program(
        image: T.Tensor((13, 21, depth), "float16"), taps: T.Tensor((4, depth, 32), "float16"), out: T.Tensor((64, 32))
    ):
        with T.Kernel(1):
            tile = T.alloc_shared((64, depth) if is_flat else stack, "float16")
            right, total = T.alloc_shared((depth, 32), "float16"), T.alloc_fragment((64, 32), "float32")
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(image[step * 2 - 1, step * 3 - 1, 0], T.reshape(tile, stack))
                T.copy(taps[step, :, :], right)
                T.gemm(T.reshape(tile, (64, depth)), right, total)
                for i, j in T.Parallel(64, 32):
                    total[i, j] += T.reshape(tile, (height, width * depth))[j % height, i]
            T.copy(total, out)

    return program


@on(HOPPER, AMPERE, GPU)
@pytest.mark.parametrize("stack, is_flat", [((4, 16, 128), False), ((8, 8, 32), True), ((16, 4, 64), False)])
def test_a_reshaped_operand_is_pipelined_and_read_by_wgmma(target, stack, is_flat):
    program, (height, width, depth) = patches(stack, is_flat), stack
    image, taps = integers((13, 21, depth), "float16", -2, 2), integers((4, depth, 32), "float16", -2, 2, seed=1)
    padded = np.pad(wide(image), ((1, 16), (1, 16), (0, 0)))
    tiles = np.stack([padded[step * 2 :, step * 3 :][:height, :width] for step in range(4)])
    added = tiles.reshape(4, height, -1).sum(0)[np.arange(32) % height, :64].T
    assert_equal(target.run(program, image, taps), (tiles.reshape(4, 64, depth) @ wide(taps)).sum(0) + added)
    assert applied(program) >= {"sunk_waits", "producer" if width % 8 == 0 else "prefetch"}


@on(HOPPER, GPU)
@pytest.mark.parametrize("is_placed_by_bounds", [False, True])
def test_a_producer_starts_its_first_load_before_it_reads_a_loops_bounds(target, is_placed_by_bounds):
    @T.prim_func
    def scores(
        query: T.Tensor((128, 64), "float16"),
        keys: T.Tensor((256, 64), "float16"),
        bounds: T.Tensor(2, "int32"),
        out: T.Tensor((64, 64)),
    ):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total, steps = T.alloc_fragment((64, 64), "float32"), T.alloc_var("int32", init=0)
            for which in T.serial(2):
                steps = T.max(steps, bounds[which])
            T.copy(query[steps % 2 * 64 if is_placed_by_bounds else 64, 0], left)
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(keys[step * 64, 0], right)
                T.gemm(left, right, total, transpose_B=True)
            T.copy(total, out)

    query, keys = integers((128, 64), "float16", -4, 4), integers((256, 64), "float16", -4, 4)
    expected = wide(query[64:]) @ wide(keys[:192]).reshape(3, 64, 64).sum(0).T
    assert_equal(target.run(scores, query, keys, np.array([3, 2], "int32")), expected)
    source = smalti.lower(scores, target="cuda/sm_90a").kernel_source
    assert (source.rindex("bounds[which") < source.index("&query_map, 0")) == is_placed_by_bounds


@on(HOPPER, GPU)
def test_a_move_within_a_reshaped_operand_reads_before_it_writes(target):
    @T.prim_func
    def program(given: T.Tensor((16, 64), "float16"), out: T.Tensor((32, 32))):
        with T.Kernel(1, threads=32):
            tile, total = T.alloc_shared((16, 64), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(given, tile)
            T.copy(tile[:12, :], tile[4:, :])
            T.gemm(T.reshape(tile, (32, 32)), T.reshape(tile, (32, 32)), total, clear_accum=True)
            T.copy(total, out)

    given = integers((16, 64), "float16", -2, 2)
    moved = wide(np.vstack([given[:4], given[:12]])).reshape(32, 32)
    assert_equal(target.run(program, given), moved @ moved)


@on(AMPERE, GPU_MMA)
@pytest.mark.parametrize(("stages", "steps"), [(2, 1), (2, 5), (3, 2), (3, 7)])
def test_with_no_gemm_all_the_stages_are_in_flight_during_the_wait(target, stages, steps):
    @T.prim_func
    def turned_sum(x: T.Tensor((steps, 32, 32), "int32"), out: T.Tensor((32, 32), "int32")):
        with T.Kernel(1, threads=64):
            tile, total = T.alloc_shared((32, 32), "int32"), T.alloc_fragment((32, 32), "int32")
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(x[step, :, :], tile)
                for i, j in T.Parallel(32, 32):
                    total[i, j] += tile[j, i]
            T.copy(total, out)

    x = integers((steps, 32, 32), "int32", -100, 100)
    assert_equal(target.run(turned_sum, x), x.sum(0).T)
    waits = walk.find(pipeline.lower(turned_sum, "sm_80", {}).program.kernels[0].body, ir.WaitGroup)
    assert [wait.pending for wait in waits] == [stages - 1]


@pytest.mark.parametrize(("steps", "blocks", "has_producer"), [(2, 4096, False), (16, 4096, True), (2, 8, True)])
def test_many_blocks_with_several_short_loops_do_without_a_producer(steps, blocks, has_producer):
    @T.prim_func
    def twice(x: T.Tensor((2, blocks, 64, 64 * steps), "float16"), out: T.Tensor((blocks, 64, 64))):
        with T.Kernel(blocks, threads=128) as block:
            total = T.alloc_fragment((64, 64), "float32")
            first, second = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            T.clear(total)
            for which, tile in enumerate((first, second)):
                for step in T.Pipelined(steps, num_stages=3):
                    T.copy(x[which, block, 0, step * 64], tile)
                    T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, out[block, :, :])

    assert ("producer" in applied(twice)) == has_producer
    assert has_producer or fitted(twice, "sm_90a") == 2 * 64 * 64 * 2
