"""Kernels that start before the one before them has ended."""

import dataclasses

import numpy as np
import pytest
from compiler.lowered import AMPERE, CPU, GPU, HOPPER, INTERPRET, applied, on, simulated_sms
from numpy.testing import assert_array_equal
from simulate.examples import random_arguments

import smalti
import smalti.language as T
from smalti import KernelFault, ir, simulate
from smalti.compiler import pipeline
from smalti.ir import walk

ROWS, WIDTH = 64, 128
Values, Weights = T.Tensor((ROWS, WIDTH), "float16"), T.Tensor((WIDTH, WIDTH), "float16")


@T.macro
def linear(values, weights, out, depth, is_constant):
    with T.Kernel(WIDTH // 32) as block:
        if is_constant:
            T.annotate_constant(weights)
        left, right = T.alloc_shared((ROWS, 32), "float16"), T.alloc_shared((32, 32), "float16")
        total = T.alloc_fragment((ROWS, 32), "float32")
        T.clear(total)
        for step in T.Pipelined(depth // 32, num_stages=3):
            T.copy(values[0, step * 32], left)
            T.copy(weights[block * 32, step * 32], right)
            T.gemm(left, right, total, transpose_B=True)
        T.copy(total, out[0, block * 32])


def two_layers(is_constant=False):
    @T.prim_func
    def program(depth: T.int32, values: Values, first: Weights, second: Weights, middle: Values, out: Values):
        linear(values, first, middle, depth, is_constant)
        linear(middle, second, out, depth, False)

    return program


def small_numbers(*shape):
    return np.random.default_rng(sum(shape)).integers(-1, 2, shape).astype(np.float16)


@on(INTERPRET, CPU, AMPERE, HOPPER, GPU)
@pytest.mark.parametrize("depth", [0, 64, 128])
@pytest.mark.parametrize("persists", [False, True])
def test_early_loads_of_fewer_or_more_steps_than_stages(target, depth, persists):
    values, (first, second) = small_numbers(ROWS, WIDTH), small_numbers(2, WIDTH, WIDTH)
    with simulated_sms(2):
        _, out = target.run(
            two_layers(True), depth, values, first, second, pass_configs={"smalti.persistence": persists}
        )
    middle = values[:, :depth].astype(int) @ first[:, :depth].T
    assert_array_equal(out, middle[:, :depth] @ second[:, :depth].T)


def lowered(program):
    return pipeline.lower(program, "sm_90a", {"smalti.last_wave": False}).program


def early_tensors(program):
    return [[each.name for each in kernel.early] for kernel in lowered(program).kernels]


def test_only_what_nothing_in_flight_writes_is_read_early():
    assert early_tensors(two_layers()) == [[], ["second"]]
    assert early_tensors(two_layers(True)) == [["first"], ["second"]]
    assert "early_loads" in applied(two_layers())
    assert "dependent_launch" not in applied(two_layers(), "sm_80")


def test_a_kernel_that_may_run_first_reads_nothing_early_and_so_can_start_early():
    size = T.dynamic("size")

    @T.prim_func
    def program(values: T.Tensor((size,)), first: T.Tensor((1,)), second: T.Tensor((1,))):
        for condition, out in (size < 8, first), (size >= 8, first), (size >= 8, second):
            if condition:
                with T.Kernel(1):
                    out[0] = values[0]

    assert [[tensor.name for tensor in kernel.early] for kernel in lowered(program).kernels] == [[], [], ["values"]]


def test_what_is_read_only_above_pdl_sync_is_constant():
    @T.prim_func
    def program(gains: Values, both: Values, values: Values, out: Values):
        with T.Kernel(1):
            held = T.alloc_fragment((ROWS, WIDTH), "float16")
            for i, j in T.Parallel(ROWS, WIDTH):
                held[i, j] = gains[i, j] + both[i, j]
            T.pdl_trigger()
            T.pdl_sync()
            for i, j in T.Parallel(ROWS, WIDTH):
                out[i, j] = held[i, j] * values[i, j] + both[i, j]

    gains, both, values = small_numbers(3, ROWS, WIDTH)
    assert early_tensors(program) == [["gains"]]
    assert_array_equal(HOPPER.run(program, gains, both, values), (gains + both) * values + both)


def test_a_constant_that_the_kernel_writes_is_refused():
    with pytest.raises(smalti.CompileError, match="out is annotated as constant"):

        @T.prim_func
        def program(out: Values):
            with T.Kernel(1):
                T.annotate_constant(out)
                T.clear(out)


def sunk(body, wait):
    """The wait moves down, past the next statement that touches a tensor."""
    body = tuple(walk.with_bodies(step, lambda inner: sunk(inner, wait)) for step in body)
    if wait not in body:
        return body
    rest = [step for step in body[body.index(wait) + 1 :] if not isinstance(step, ir.LaunchDependents)]
    end = next(at for at, step in enumerate(rest) if any(each.scope == "global" for each in walk.buffers([step]))) + 1
    return *body[: body.index(wait)], *rest[:end], wait, *rest[end:]


def test_the_simulator_reports_each_wait_that_comes_late():
    program = lowered(two_layers(True))
    arguments = {"depth": WIDTH, **random_arguments(dataclasses.replace(program, parameters=program.parameters[1:]))}
    simulate.run(program, arguments, "sm_90a")
    waits = [wait for kernel in program.kernels for wait in walk.find(kernel.body, ir.DependencyWait)]
    assert len(waits) == 4  # each kernel's producer and consumers
    for wait in waits:
        kernels = tuple(dataclasses.replace(kernel, body=sunk(kernel.body, wait)) for kernel in program.kernels)
        with pytest.raises(KernelFault, match="race between launches"):
            simulate.run(dataclasses.replace(program, kernels=kernels), arguments, "sm_90a")


@on(HOPPER, GPU)
@pytest.mark.parametrize("size", [4096, 4001])
def test_loads_that_start_before_earlier_stores(target, size):
    vector = T.Tensor((size,), "float16")

    @T.prim_func
    def program(left: vector, right: vector, out: vector):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(4096):
                out[i] = left[i] - right[i]

    left, right = small_numbers(2, size)
    assert_array_equal(target.run(program, left, right), left - right)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "cutedsl"])
def test_a_slow_writer_is_waited_for_even_if_its_tensor_is_called_constant(backend):
    torch = pytest.importorskip("torch")
    pytest.importorskip("cutlass" if backend == "cutedsl" else "torch")

    @T.prim_func
    def write_late(value: T.int32, out: T.Tensor((128,), "int32")):
        with T.Kernel(1):
            noise = T.alloc_var("int32", out[0])
            for _ in T.serial(20000):
                noise = noise * 3 + 1
            for i in T.Parallel(128):
                out[i] = T.if_then_else(noise == 12345, -value, value)

    def reader(is_constant):
        @T.prim_func
        def read(source: T.Tensor((128,), "int32"), out: T.Tensor((128,), "int32")):
            with T.Kernel(1):
                if is_constant:
                    T.annotate_constant(source)
                held = T.alloc_fragment(128, "int32")
                T.copy(source, held)
                T.copy(held, out)

        return read

    writer, *readers = (smalti.compile(each, target=backend) for each in (write_late, reader(False), reader(True)))
    passed, seen = torch.zeros(128, dtype=torch.int32).cuda(), torch.zeros(20, 128, dtype=torch.int32).cuda()

    def chain():
        for step, row in enumerate(seen):
            writer(step, passed)
            readers[step % 2](passed, row)

    chain()
    assert seen.T.tolist() == [list(range(20))] * 128
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain()
    seen.zero_()
    graph.replay()
    assert seen.T.tolist() == [list(range(20))] * 128


@on(HOPPER, GPU)
def test_the_wait_does_not_come_between_roles_that_run_side_by_side(target):
    @T.prim_func
    def program(out: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=64):
            tile, full, empty = T.alloc_shared((32,), "int32"), T.alloc_barrier(32), T.alloc_barrier(32)
            if T.get_thread_binding() < 32:
                for step in T.serial(2):
                    T.mbarrier_wait_parity(empty, 1 - step)
                    T.fill(tile, step + 5)
                    T.mbarrier_arrive(full)
            else:
                for step in T.serial(2):
                    T.mbarrier_wait_parity(full, step)
                    T.copy(tile, out[step, :])
                    T.mbarrier_arrive(empty)

    assert_array_equal(target.run(program), [[5] * 32, [6] * 32])
    assert "dependent_launch" in applied(program, "sm_90a")
