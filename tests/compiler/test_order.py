"""Acquires, releases and barriers: what they hold back, and what they do not."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from compiler.lowered import AMPERE, GPU, GPU_MMA, HOPPER, applied, on
from conformance.data import assert_equal, integers, wide
from conformance.targets import blank

import smalti
import smalti.language as T
from smalti import ir, simulate
from smalti.compiler import pipeline
from smalti.ir import walk

HALVES, SUMS = T.Tensor((64, 128), "float16"), T.Tensor((64, 64), "float32")
LEFT, RIGHT = integers((64, 128), "float16", -2, 2), integers((64, 128), "float16", -2, 2, seed=1)
PRODUCT = wide(LEFT) @ wide(RIGHT).T


@T.macro
def multiply(left, right, total):
    left_tile, right_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
    T.clear(total)
    for step in T.Pipelined(4, num_stages=2):
        T.copy(left[0, step * 32], left_tile)
        T.copy(right[0, step * 32], right_tile)
        T.gemm(left_tile, right_tile, total, transpose_B=True)


@T.macro
def acquire(flag, count):
    seen = T.alloc_var("int32")
    while seen < count:
        seen = T.atomic_load(flag, "acquire")


def without(program, kind):
    """A program in thread IR, with its fences of one kind deleted."""
    lowered = pipeline.lower(program, "sm_90a", {}).program

    def rule(step):
        return () if isinstance(step, ir.Fence) and step.kind == kind else None

    return replace(
        lowered, kernels=tuple(replace(each, body=walk.transform(each.body, rule)) for each in lowered.kernels)
    )


def aligned(array):
    spare = np.zeros(array.nbytes + 16, np.uint8)
    result = spare[-spare.ctypes.data % 16 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


@T.prim_func
def handed_over(left: HALVES, right: HALVES, passed: HALVES, flag: T.Tensor(1, "int32"), out: SUMS):
    with T.Kernel(2, threads=128) as block:
        total = T.alloc_fragment((64, 64), "float32")
        if block == 0:
            T.copy(left, passed)
            T.atomic_add(flag[0], 1, memory_order="release")
        else:
            acquire(flag[0], 128)
            multiply(passed, right, total)
            T.copy(total, out)


@on(HOPPER, AMPERE, GPU, GPU_MMA)
def test_loads_stay_behind_an_acquire_and_are_still_pipelined(target):
    assert "producer" in applied(handed_over) and "prefetch" in applied(handed_over, "sm_80")
    assert_equal(target.run(handed_over, LEFT, RIGHT, np.zeros_like(LEFT), np.zeros(1, "int32")), PRODUCT)


def test_the_simulator_misses_no_proxy_fence_for_global_memory():
    arrays = {"left": LEFT, "right": RIGHT, "passed": LEFT * 0, "flag": np.zeros(1, "int32"), "out": blank((64, 64))}
    with pytest.raises(smalti.KernelFault, match="no proxy fence lies between a write to passed"):
        simulate.run(without(handed_over, "global_proxy"), {name: aligned(each) for name, each in arrays.items()})


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "gfx942"])
def test_no_load_of_a_tensor_is_started_before_the_acquire_of_its_step(arch):
    """Another kernel may write the tensor, so it does not help that this one only reads it."""

    @T.prim_func
    def streamed(source: HALVES, ready: T.Tensor(4, "int32"), out: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 32), "float32")
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                acquire(ready[step], 1)
                T.copy(source[0, step * 32], tile)
                for i, j in T.Parallel(64, 32):
                    total[i, j] += tile[i, j]
            T.copy(total, out)

    assert not applied(streamed, arch) & {"producer", "prefetch"}


@on(HOPPER, AMPERE, GPU, GPU_MMA)
def test_products_on_both_sides_of_a_grid_barrier_stay_pipelined(target):
    @T.prim_func
    def twice(left: HALVES, right: HALVES, middle: HALVES, out: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(2, threads=128) as block:
            first, second = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            multiply(left, right, first)
            T.copy(first, middle[0, block * 64])
            T.sync_grid()
            multiply(middle, right, second)
            T.copy(second, out[block, :, :])

    notes = pipeline.lower(twice, "sm_90a", {}).notes
    assert [note.kind for note in notes if note.topic == "producer"] == ["applied"] * 4
    _, out = target.run(twice, LEFT, RIGHT)
    assert_equal(out, np.stack([np.tile(PRODUCT, 2) @ wide(RIGHT).T] * 2))


def by_counter(form):
    @T.prim_func
    def program(
        left: T.Tensor((5, 64, 128), "float16"),
        right: HALVES,
        counter: T.Tensor(1, "int32"),
        out: T.Tensor((5, 64, 64)),
    ):
        with T.Kernel(2, threads=128):
            drawn, total = T.alloc_shared(1, "int32"), T.alloc_fragment((64, 64), "float32")
            left_tile, right_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            tile = T.alloc_var("int32")

            @T.macro
            def draw():
                if T.get_thread_binding() == 0:
                    drawn[0] = T.atomic_add(counter[0], 1)
                T.sync_threads()

            @T.macro
            def work(item):
                T.clear(total)
                for step in T.Pipelined(4, num_stages=2):
                    T.copy(left[item, 0, step * 32], left_tile)
                    T.copy(right[0, step * 32], right_tile)
                    T.gemm(left_tile, right_tile, total, transpose_B=True)
                T.copy(total, out[item, :, :])

            if form == "break":
                for _ in T.serial(6):
                    draw()
                    item = drawn[0]
                    if item >= 5:
                        break
                    work(item)
            elif form == "variable":
                draw()
                tile = drawn[0]
                while tile < 5:
                    work(tile)
                    draw()
                    tile = drawn[0]
            else:
                draw()
                while drawn[0] < 5:
                    work(drawn[0])
                    draw()

    return program


@on(HOPPER, GPU)
@pytest.mark.parametrize("form", ["break", "variable", "condition"])
def test_a_matmul_that_takes_its_tiles_from_a_counter_keeps_its_pipeline(target, form):
    program, left = by_counter(form), integers((5, 64, 128), "float16", -2, 2)
    assert "producer" in applied(program)
    assert_equal(target.run(program, left, RIGHT, np.zeros(1, "int32")), wide(left) @ wide(RIGHT).T)


@on(HOPPER, GPU)
def test_a_release_stays_behind_the_store_that_it_publishes(target):
    tiles = T.Tensor((256, 64), "float16")

    @T.prim_func
    def chain(
        q: T.Tensor((64, 64), "float16"),
        k: tiles,
        ready: T.Tensor(4, "int32"),
        states: T.Tensor((4, 64, 64)),
        out: SUMS,
    ):
        with T.Kernel(2, threads=128) as block:
            query, key, value = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            score, mixed = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            weight = T.alloc_fragment((64, 64), "float16")
            if block == 0:
                T.copy(q, query)
                T.clear(mixed)
                for step in T.Pipelined(4, num_stages=2):
                    T.copy(k[step * 64, 0], key)
                    T.copy(k[step * 64, 0], value)
                    T.gemm(query, key, score, transpose_B=True, clear_accum=True)
                    T.copy(score, weight)
                    T.copy(mixed, states[step, :, :])
                    T.atomic_add(ready[step], 1, memory_order="release")
                    T.gemm(weight, value, mixed)
            else:
                acquire(ready[3], 128)
                T.copy(states[3, :, :], out)

    q, k = integers((64, 64), "float16", -1, 1), integers((256, 64), "float16", -1, 1, seed=1)
    assert "rotation" not in applied(chain, switches={"smalti.rotation": True})
    assert_equal(target.run(chain, q, k, np.zeros(4, "int32"))[1], wide(q) @ wide(k[:192]).T @ wide(k[:192]))


def test_blocks_that_wait_for_earlier_ones_keep_their_order():
    def program(waits):
        @T.prim_func
        def causal(q: T.Tensor((16, 16), "float16"), flags: T.Tensor(300, "int32"), out: T.Tensor((300, 16, 16))):
            with T.Kernel(150, 2, threads=32) as (x, y):
                tile, total = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
                T.use_swizzle(4)
                T.clear(total)
                T.copy(q, tile)
                for _ in T.serial(x // 100 + 1):
                    T.gemm(tile, tile, total)
                if waits and x + y > 0:
                    acquire(flags[y * 150 + x - 1], 32)
                T.copy(total, out[y * 150 + x, :, :])
                T.atomic_add(flags[y * 150 + x], 1, memory_order="release")

        return pipeline.lower(causal, "sm_80", {}).program.kernels[0]

    assert len(program(waits=True).grid) == 2 and len(program(waits=False).grid) == 1


@T.prim_func
def summed(source: HALVES, out: T.Tensor((64, 32), "float32")):
    with T.Kernel(1, threads=128):
        tile, total = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 32), "float32")
        T.clear(total)
        for step in T.Pipelined(4, num_stages=2):
            T.copy(source[0, step * 32], tile)
            for i, j in T.Parallel(64, 32):
                total[i, j] += tile[i, j]
        T.copy(total, out)


def test_a_stage_that_threads_have_read_goes_back_to_tma_behind_a_proxy_fence():
    assert_equal(HOPPER.run(summed, LEFT), wide(LEFT).reshape(64, 4, 32).sum(1))
    with pytest.raises(smalti.KernelFault, match="no proxy fence lies between a read of tile"):
        simulate.run(without(summed, "proxy"), {"source": aligned(LEFT), "out": aligned(np.zeros((64, 32), "float32"))})


@T.prim_func
def sent(
    source: SUMS,
    inbox: T.Symmetric(2, (64, 64), "float32"),
    flags: T.Symmetric(2, (4,), "int32"),
    group: T.Group,
    out: SUMS,
):
    with T.Kernel(1, threads=128):
        tile, got, full = T.alloc_shared((64, 64), "float32"), T.alloc_shared((64, 64), "float32"), T.alloc_barrier(128)
        rank = T.rank(group)
        T.copy(source, tile)
        T.tma_copy(tile, inbox[1 - rank, :, :])
        T.signal(flags[1 - rank, 0], 1)
        T.wait_signal(flags[rank, 0], 1, group, 1 - rank)
        T.tma_copy(inbox[rank, :, :], got, barrier=full)
        T.barrier_arrive(full)
        T.barrier_wait(full, 0)
        T.copy(got, out)


def test_a_signal_covers_a_tma_store_and_a_tma_load_of_what_it_announced():
    kernel = smalti.compile(sent, out_idx=-1, target="simulate/sm_90a")
    inbox, flags = aligned(np.zeros((2, 64, 64), "float32")), aligned(np.zeros((2, 4), "int32"))
    sources = [aligned(integers((64, 64), "float32", -9, 9, seed=rank)) for rank in range(2)]
    calls = [functools.partial(kernel, sources[rank], inbox, flags, np.array([rank, 3, 0, 0])) for rank in range(2)]
    assert_equal(np.stack(simulate.run_together(calls, shared=[inbox, flags])), np.stack(sources[::-1]))


@on(HOPPER, GPU)
def test_a_tma_store_has_landed_before_the_block_reads_it_back(target):
    @T.prim_func
    def through_memory(source: SUMS, middle: SUMS, out: SUMS):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 64), "float32")
            T.copy(source, tile)
            T.tma_copy(tile, middle)
            for i, j in T.Parallel(64, 64):
                out[i, j] = middle[j, i]

    source = integers((64, 64), "float32", -9, 9)
    assert_equal(target.run(through_memory, source)[1], source.T)


@on(HOPPER, AMPERE, GPU)
@pytest.mark.parametrize(("distance", "is_ahead"), [(1, False), (2, False), (3, True)])
def test_a_load_runs_ahead_only_of_the_steps_that_do_not_write_it(target, distance, is_ahead):
    @T.prim_func
    def recurrence(rows: T.Tensor((10, 128), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared(128, "int32")
            for step in T.Pipelined(10 - distance, num_stages=3):
                T.copy(rows[step, :], tile)
                for i in T.Parallel(128):
                    rows[step + distance, i] = tile[127 - i] + 1

    rows = integers((10, 128), "int32", -9, 9)
    expected = rows.copy()
    for step in range(10 - distance):
        expected[step + distance] = expected[step, ::-1] + 1
    assert ("prefetch" in applied(recurrence, "sm_80")) == is_ahead
    target.run(recurrence, rows)
    assert_equal(rows, expected)
