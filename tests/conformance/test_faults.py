"""Mistakes that show only at run time. Each fault must name the line marked `# here`, and a race `# there` too."""

import numpy as np
import pytest
from conformance.data import assert_equal, integers

import smalti
import smalti.language as T

pytestmark = pytest.mark.needs("checks")

ALLOCATE = {"shared": T.alloc_shared, "fragment": T.alloc_fragment, "local": T.alloc_local}


def fault_of(target, kind, program, *arguments):
    with pytest.raises(smalti.KernelFault) as caught:
        target.run(program, *arguments)
    fault = caught.value
    assert fault.kind == kind, fault
    assert fault.span.file == __file__ and f"test_faults.py:{fault.span.line}" in str(fault)
    assert "# here" in fault.span.text, fault
    assert fault.block is not None
    return fault


@pytest.mark.parametrize("scope", ALLOCATE)
@pytest.mark.parametrize("at", [8, -1])
def test_an_index_out_of_range(target, scope, at):
    @T.prim_func
    def peek(where: T.int32, out: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            tile, neighbour = ALLOCATE[scope]((8,), "float32"), ALLOCATE[scope]((8,), "float32")
            T.clear(tile)
            T.clear(neighbour)
            out[T.get_thread_binding()] = tile[where] + neighbour[0]  # here

    assert_equal(target.run(peek, 7), 0)
    assert "tile" in fault_of(target, "bounds", peek, at).problem


def test_a_column_out_of_range_that_stays_inside_the_buffer(target):
    @T.prim_func
    def poke(where: T.int32, out: T.Tensor((4, 8))):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((4, 8), "float32")
            T.clear(tile)
            tile[1, where] = 1  # here
            T.copy(tile, out)

    fault_of(target, "bounds", poke, 9)


@pytest.mark.parametrize("scope", ["shared", "fragment"])
def test_a_slice_out_of_range(target, scope):
    @T.prim_func
    def window(first: T.int32, out: T.Tensor((8, 32))):
        with T.Kernel(1):
            tile = ALLOCATE[scope]((16, 32), "float32")
            T.clear(tile)
            T.copy(tile[first : first + 8, :], out)  # here

    assert_equal(target.run(window, 8), 0)
    fault_of(target, "bounds", window, 9)


def test_an_accumulator_that_was_never_cleared(target):
    @T.prim_func
    def square(source: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64))):
        with T.Kernel(1):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(source, tile)
            T.gemm(tile, tile, total)
            T.copy(total, out)  # here

    fault_of(target, "unwritten", square, integers((64, 64), "float16"))


@pytest.mark.parametrize("scope", ["shared", "fragment"])
def test_a_sum_over_one_unwritten_element(target, scope):
    @T.prim_func
    def total(values: T.Tensor((63,), "int32"), out: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            tile, sums = ALLOCATE[scope]((64,), "int32"), T.alloc_fragment((1,), "int32")
            for i in T.Parallel(64):
                if i < 63:
                    tile[i] = values[i]
            T.reduce_sum(tile, sums, dim=0)
            T.copy(sums, out)  # here

    fault_of(target, "unwritten", total, integers((63,)))


def test_blocks_that_write_different_values_to_one_element(target):
    @T.prim_func
    def overlap(step: T.int32, out: T.Tensor((40,), "int32")):
        with T.Kernel(2, threads=32) as block:
            if block == 0:
                for i in T.Parallel(20):
                    out[i] = 7  # here or # there
            else:
                for i in T.Parallel(21):
                    out[19 + i] = 7 + step  # here or # there

    assert_equal(target.run(overlap, 0), 7)
    fault = fault_of(target, "race", overlap, 1)
    assert "# there" in fault.other.text and fault.other.line != fault.span.line


def test_blocks_that_add_without_atomics(target):
    @T.prim_func
    def count(total: T.Tensor((1,), "int32")):
        with T.Kernel(3, threads=32):
            if T.get_thread_binding() == 0:
                total[0] += 1  # here

    assert fault_of(target, "race", count, np.zeros(1, np.int32)).thread == 0


def test_steps_of_a_parallel_loop_that_collide(target):
    @T.prim_func
    def scatter(bins: T.Tensor((64,), "int32"), out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((64,), "int32")
            T.clear(tile)
            for i in T.Parallel(64):
                tile[bins[i]] = i  # here
            T.copy(tile, out)

    bins = np.arange(64, dtype=np.int32)
    assert_equal(target.run(scatter, bins), bins)
    bins[50] = 3
    fault_of(target, "race", scatter, bins)


def test_a_failed_assertion(target):
    @T.prim_func
    def insist(values: T.Tensor((2, 32), "int32")):
        with T.Kernel(2, threads=32) as block:
            assert values[block, T.get_thread_binding()] == 0, "must be zero"  # here

    values = np.zeros((2, 32), np.int32)
    values[1, 9] = 1
    fault = fault_of(target, "assertion", insist, values)
    assert (fault.block[0], fault.thread) == (1, 9) and "must be zero" in str(fault)


def test_a_loop_that_never_ends(target, monkeypatch):
    @T.prim_func
    def spin(step: T.int32, out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32):
            value = T.alloc_var("int32")
            while value < 20:  # here
                for _ in T.serial(step + 3):
                    value += step
            out[0] = value

    monkeypatch.setenv("SMALTI_STEP_LIMIT", "500")
    assert_equal(target.run(spin, 1), 20)
    assert "SMALTI_STEP_LIMIT" in str(fault_of(target, "steps", spin, 0))


@pytest.mark.needs("hopper")
def test_a_barrier_that_too_few_arrive_at(target):
    @T.prim_func
    def stuck(out: T.Tensor((1,))):
        with T.Kernel(1, threads=128):
            ready = T.alloc_barrier(129)
            T.barrier_arrive(ready)
            T.barrier_wait(ready, 0)  # here
            out[0] = 1

    fault_of(target, "deadlock", stuck)
