"""Code that each thread runs for itself."""

import ctypes

import numpy as np
import pytest
from conformance.data import assert_equal, integers, normal
from conformance.targets import blank

import smalti.language as T


def test_barriers_are_automatic(target):
    @T.prim_func
    def spread(out: T.Tensor((512,), "int32")):
        with T.Kernel(1, threads=512):
            slots, thread = T.alloc_shared((32,), "int32"), T.get_thread_binding()
            if thread < 32:
                slots[thread] = thread
            out[thread] = slots[thread % 32]

    assert_equal(target.run(spread), np.arange(512) % 32)


def test_barriers_inside_divergent_code(target):
    @T.prim_func
    def reverse(values: T.Tensor((48,), "int32"), out: T.Tensor((48,), "int32")):
        with T.Kernel(1, threads=64):
            slots, thread = T.alloc_shared((48,), "int32"), T.get_thread_binding()
            if thread < 48:
                slots[thread] = values[thread]
                out[thread] = slots[47 - thread]

    values = integers((48,), low=-999, high=999)
    assert_equal(target.run(reverse, values), values[::-1])


@pytest.mark.parametrize("explicit", [False, True])
def test_a_tree_sum_in_shared_memory(target, explicit):
    @T.prim_func
    def total(values: T.Tensor((2, 128), "int32"), out: T.Tensor((2,), "int32")):
        with T.Kernel(2) as block:
            slots, thread = T.alloc_shared((128,), "int32"), T.get_thread_binding()
            slots[thread] = values[block, thread]
            for level in T.serial(7):
                if explicit:
                    T.sync_threads()
                if thread < 64 >> level:
                    slots[thread] += slots[thread + (64 >> level)]
            if thread == 0:
                out[block] = slots[0]

    values = integers((2, 128))
    assert_equal(target.run(total, values), values.sum(1))


def test_a_rotation_reads_before_it_writes(target):
    @T.prim_func
    def rotate(values: T.Tensor((96,), "int32"), out: T.Tensor((96,), "int32")):
        with T.Kernel(1, threads=96):
            slots, thread = T.alloc_shared((96,), "int32"), T.get_thread_binding()
            T.copy(values, slots)
            for _ in T.serial(3):
                following = slots[(thread + 1) % 96]
                slots[thread] = following
            T.copy(slots, out)

    values = integers((96,), low=-999, high=999)
    assert_equal(target.run(rotate, values), np.roll(values, -3))


def test_divergent_loops_breaks_and_returns(target):
    @T.prim_func
    def wander(starts: T.Tensor((70,), "int32"), out: T.Tensor((3, 70), "int32")):
        with T.Kernel(1, threads=70):
            thread = T.get_thread_binding()
            value, steps, total = T.alloc_var("int32", starts[thread]), T.alloc_var("int32"), T.alloc_var("int32")
            while value != 1:
                value = value // 2 if value % 2 == 0 else 3 * value + 1
                steps += 1
            out[0, thread] = steps
            for i in T.serial(thread, -1, -2):
                if i % 3 == 0:
                    continue
                if total > 100:
                    break
                total += i
            out[1, thread] = total
            if thread % 4 == 1:
                T.thread_return()
            out[2, thread] = 1

    def collatz(value):
        return 0 if value == 1 else 1 + collatz(3 * value + 1 if value % 2 else value // 2)

    def capped(thread):
        sums = np.cumsum([0, *(i for i in range(thread, -1, -2) if i % 3)])
        return next(iter(sums[sums > 100]), sums[-1])

    starts, threads = integers((70,), low=1, high=12), np.arange(70)
    expected = [
        list(map(collatz, starts)),
        list(map(capped, threads)),
        np.where(threads % 4 == 1, blank((), "int32"), 1),
    ]
    assert_equal(target.run(wander, starts), expected)


def test_bindings_keep_the_value_they_had(target):
    @T.prim_func
    def swap(values: T.Tensor((2, 32), "int32"), out: T.Tensor((3, 32), "int32")):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            old = values[0, thread]
            values[0, thread], values[1, thread] = values[1, thread], values[0, thread]
            a, b = T.alloc_var("int32", 0), T.alloc_var("int32", 1)
            for _ in range(thread % 11):
                a, b = b, a + b
            out[0, thread], out[1, thread], out[2, thread] = old, values[0, thread], a

    values = integers((2, 32))
    first, second = values.copy()
    fibonacci = np.array([0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55])
    assert_equal(target.run(swap, values), [first, second, fibonacci[np.arange(32) % 11]])
    assert_equal(values, [second, first])


def test_conditions_are_lazy(target):
    @T.prim_func
    def guarded(values: T.Tensor((10,), "int32"), out: T.Tensor((3, 32), "int32")):
        with T.Kernel(1, threads=32):
            slots, thread = T.alloc_shared((10,), "int32"), T.get_thread_binding()
            T.copy(values, slots)
            out[0, thread] = thread < 10 and slots[thread] > 0
            out[1, thread] = not 3 <= thread < 13 or slots[thread - 3] > 0
            out[2, thread] = T.if_then_else(thread < 10, slots[thread], -1)

    values = integers((10,))
    expected = np.pad(values > 0, (0, 22)), np.pad(values > 0, (3, 19), constant_values=1), [*values, *[-1] * 22]
    assert_equal(target.run(guarded, values), expected)


def test_local_arrays_and_vector_moves(target):
    @T.prim_func
    def flip(values: T.Tensor((500,), "float16"), out: T.Tensor((500,), "float16"), same: T.Tensor((500,), "float16")):
        with T.Kernel(1, threads=64):
            held, first = T.alloc_local((8,), "float16"), T.get_thread_binding() * 8
            for i in T.vectorized(8):
                held[i] = values[first + i]
            for i in T.unroll(8):
                out[first + i] = held[i ^ 3]
            same[first : first + 4] = values[first : first + 4]
            T.copy(values[first + 4 : first + 8], held[:4])
            T.copy(held[:4], same[first + 4 : first + 8])

    values = normal((500,), "float16")
    out, same = target.run(flip, values)
    assert_equal(out, values[np.arange(500) ^ 3])
    assert_equal(same, values)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_steps_may_use_the_same_elements_of_a_local_array(target, is_loaded):
    @T.prim_func
    def double(values: T.Tensor((512,), "int32"), out: T.Tensor((512,), "int32")):
        with T.Kernel(1, threads=64):
            held = T.alloc_local(2, "int32")
            for i in T.Parallel(512):
                held[(values[i] if is_loaded else i) % 2] = values[i]
                out[i] = 2 * held[(values[i] if is_loaded else i) % 2]

    values = integers((512,))
    assert_equal(target.run(double, values), 2 * values)


def test_a_loop_over_variables_names_each_in_turn(target):
    @T.prim_func
    def program(out: T.Tensor((3,), "int32")):
        with T.Kernel(1, threads=1):
            numbers = [T.alloc_var("int32", first) for first in (1, 2, 3)]
            for _ in (0, 1):
                for number in numbers:
                    number *= 10
            for number in (7, 8):
                out[0] = number
            for index, number in enumerate(numbers):
                out[index] = number

    assert_equal(target.run(program), [100, 200, 300])


def test_a_variable_gathers_its_threads_steps(target):
    @T.prim_func
    def total(values: T.Tensor((300,), "int32"), out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=64):
            mine = T.alloc_var("int32")
            for i in T.Parallel(300):
                mine += values[i]
            T.atomic_add(out[0], mine)

    values, out = integers((300,)), np.zeros(1, np.int32)
    target.run(total, values, out)
    assert_equal(out, values.sum())


def test_indices_of_threads_and_blocks(target):
    @T.prim_func
    def number(out: T.Tensor((2, 3, 2, 4, 16), "int32")):
        with T.Kernel(2, 3, 2, threads=(16, 4)) as (x, y, _):
            across, down, z = T.get_thread_binding(0), T.get_thread_binding(1), T.get_block_binding(2)
            for i, j in T.grid(1, 1):
                out[z, y, x, down + i, across + j] = ((z * 3 + y) * 2 + x) * 64 + down * 16 + across

    assert_equal(target.run(number).ravel(), np.arange(768))


@pytest.mark.needs("warps")
@pytest.mark.parametrize("dtype", ["int32", "float16", "float32", "int64"])
def test_shuffles_and_votes(target, dtype):
    @T.prim_func
    def exchange(values: T.Tensor((64,), dtype), out: T.Tensor((8, 64), dtype)):
        with T.Kernel(1, threads=64):
            thread = T.get_warp_idx() * 32 + T.get_lane_idx()
            mine = values[thread]
            out[0, thread] = T.shfl_sync(mine, 5)
            out[1, thread] = T.shfl_sync(mine, thread + 1, width=8)
            out[2, thread] = T.shfl_xor(mine, 3)
            out[3, thread] = T.shfl_down(mine, 2)
            out[4, thread] = T.shfl_down(mine, 3, width=16)
            T.sync_warp()
            out[5, thread] = T.warp_reduce_sum(mine)
            out[6, thread] = T.warp_reduce_max(mine)
            out[7, thread] = T.any_sync(thread == 40) != 0

    values, own = integers((64,), dtype, -50, 50), np.arange(64)
    sources = [own // 32 * 32 + 5, own // 8 * 8 + (own + 1) % 8, own ^ 3]
    sources += [np.where(own % 32 < 30, own + 2, own), np.where(own % 16 < 13, own + 3, own)]
    warps = values.reshape(2, 32)
    expected = [*values[sources], warps.sum(1).repeat(32), warps.max(1).repeat(32), own >= 32]
    assert_equal(target.run(exchange, values), expected)


def test_dp4a(target):
    @T.prim_func
    def dots(left: T.Tensor((32, 4), "int8"), right: T.Tensor((32, 4), "int8"), out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            a, b, total = T.alloc_local((4,), "int8"), T.alloc_local((4,), "int8"), T.alloc_local((1,), "int32")
            thread = T.get_thread_binding()
            for i in T.vectorized(4):
                a[i], b[i] = left[thread, i], right[thread, i]
            total[0] = 7
            T.dp4a(a[0], b[0], total[0])
            out[thread] = total[0]

    left, right = integers((32, 4), "int8", -128, 127), integers((32, 4), "int8", -128, 127, seed=1)
    assert_equal(target.run(dots, left, right), (left.astype(int) * right).sum(1) + 7)


def test_print(target, capfd):
    @T.prim_func
    def speak(values: T.Tensor((2,))):
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment((2,), "float32")
            T.copy(values, tile)
            T.print(tile, msg="100% held")
            if T.get_thread_binding() == 3:
                T.print(T.int32(values[1]) * 1000, msg="scaled")

    target.run(speak, np.array([1.625, -42], np.float32))
    ctypes.CDLL(None).fflush(None)
    lines = capfd.readouterr().out.splitlines()
    assert sorted(line.split()[-1] for line in lines if "100% held" in line) == ["-42", "1.625"]
    assert [line.split()[-1] for line in lines if "scaled" in line] == ["-42000"]


@pytest.mark.needs("cuda")
def test_calls_of_c_functions(target):
    @T.prim_func
    def triple(values: T.Tensor((32,), "int32"), out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32, prelude="__device__ int thrice(int *at) { return 3 * *at; }"):
            thread = T.get_thread_binding()
            out[thread] = T.call_extern("int32", "thrice", T.address_of(values[thread]))

    values = integers((32,))
    assert_equal(target.run(triple, values), values * 3)


SCALING = """extern "C" __global__ void __launch_bounds__(32) scale(const int* given, int* out, int size) {
  const int at = (blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  if (at < size) out[at] = given[at] * 3 + threadIdx.y;
}"""


@pytest.mark.needs("cuda")
@pytest.mark.parametrize("threads", [(32, 1), (8, 4)])
def test_a_kernel_that_is_written_in_cuda(target, threads):
    size = T.dynamic("size")

    @T.prim_func
    def scaled(given: T.Tensor((size,), "int32"), out: T.Tensor((size,), "int32")):
        T.CUDASourceCodeKernel(T.ceildiv(size, 32), threads=threads, source_code_or_path=SCALING, entry_name="scale")

    given = integers((70,))
    out = np.zeros_like(given)
    target.run(scaled, given, out)
    assert_equal(out, given * 3 + np.arange(70) % 32 // threads[0])
