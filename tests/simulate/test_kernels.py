"""Faults in tile programs that only the lowered kernel shows, and faults under each of the schedule's grids."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalti
import smalti.language as T

GRIDS = {
    "as written": {"producer": False},
    "persistent": {"persistence": True, "multicast": False},
    "paired": {"persistence": False, "multicast": True},
    "persistent and paired": {"persistence": True, "multicast": True},
}


def simulated(program, **switches):
    settings = {f"smalti.{name}": on for name, on in switches.items()}
    return smalti.compile(program, target="simulate/sm_90a", pass_configs=settings)


def fault_of(kind, kernel, *arguments):
    with pytest.raises(smalti.KernelFault) as caught:
        kernel(*arguments)
    assert caught.value.kind == kind and "# here" in caught.value.span.text, caught.value
    return caught.value


def halves(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float16)


@T.prim_func
def marked_product(
    left: T.Tensor((256, 128), "float16"),
    right: T.Tensor((128, 192), "float16"),
    out: T.Tensor((256, 192), "float32"),
    slots: T.Tensor((3, 4), "int32"),
    marks: T.Tensor((12,), "int32"),
):
    with T.Kernel(3, 4, threads=128) as (col, row):
        lefts, rights = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
        total = T.alloc_fragment((64, 64), "float32")
        T.use_swizzle(2)
        T.clear(total)
        for step in T.Pipelined(4, num_stages=2):
            T.copy(left[row * 64, step * 32], lefts)
            T.copy(right[step * 32, col * 64], rights)
            T.gemm(lefts, rights, total)
        T.copy(total, out[row * 64, col * 64])
        if T.get_thread_binding() == 0:
            marks[slots[col, row]] = col * 4 + row  # here


def product_arguments():
    slots = np.arange(12, dtype=np.int32).reshape(3, 4)
    return halves(256, 128), halves(128, 192), np.zeros((256, 192), np.float32), slots, np.zeros(12, np.int32)


@pytest.mark.parametrize("grid", GRIDS)
def test_blocks_that_store_to_one_element_are_named_as_the_user_numbers_them(grid):
    kernel = simulated(marked_product, **GRIDS[grid])
    source = kernel.get_kernel_source()
    assert ("turn" in source, "cluster=(2" in source) == ("persistent" in grid, "paired" in grid)
    left, right, out, slots, marks = arguments = product_arguments()
    kernel(*arguments)
    assert_array_equal(out, left.astype(np.float32) @ right.astype(np.float32))
    assert_array_equal(marks, np.arange(12))
    for other in (0, 2), (1, 3), (2, 2), (1, 1), (0, 0):
        slots[:] = np.arange(12).reshape(3, 4)
        slots[other] = slots[1, 2]
        fault = fault_of("race", kernel, *arguments)
        earlier = other if fault.block == (1, 2) else (1, 2)
        assert fault.block in (other, (1, 2)) and fault.other_label.startswith(f"block {earlier}, thread 0")
        assert "between blocks" in fault.problem


def test_each_block_of_a_persistent_kernel_has_the_whole_step_limit(monkeypatch):
    monkeypatch.setenv("SMALTI_STEP_LIMIT", "16")
    left, right, out, *_ = arguments = product_arguments()
    simulated(marked_product, persistence=True)(*arguments)
    assert_array_equal(out, left.astype(np.float32) @ right.astype(np.float32))


@pytest.mark.parametrize("waits", [True, False])
def test_a_role_that_does_not_wait_for_its_tile(waits):
    @T.prim_func
    def relay(source: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=256):
            tile, full = T.alloc_shared((64, 64), "float16"), T.alloc_barrier(128)
            with T.ws(1):
                T.copy(source, tile)
                T.barrier_arrive(full)
            with T.ws(0):
                T.barrier_wait(full if waits else T.alloc_barrier(1), 0 if waits else 1)  # parity 1 passes at once
                T.copy(tile, out)  # here

    source, out = halves(64, 64), np.zeros((64, 64), np.float16)
    if waits:
        simulated(relay)(source, out)
        assert_array_equal(out, source)
    else:
        assert fault_of("race", simulated(relay), source, out).other.text == "T.copy(source, tile)"


def test_an_accumulator_that_is_stored_before_its_product_is_awaited():
    @T.prim_func
    def square(source: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(source, tile)
            T.clear(total)
            T.wgmma_gemm(tile, tile, total)
            T.copy(total, out)  # here

    fault = fault_of("in flight", simulated(square), halves(64, 64), np.zeros((64, 64), np.float32))
    assert "wgmma_gemm" in fault.other.text
