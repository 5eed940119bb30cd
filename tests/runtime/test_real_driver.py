"""The launcher on a real GPU, with kernels written by hand so that no part of the compiler is involved."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from layers import integers
from numpy.testing import assert_array_equal
from plans import axpy_plan, given, in_python, output, plan_of, written

from smalti import ArgumentError, toolchain
from smalti.runtime.code import DeviceCode
from smalti.runtime.devices import Device
from smalti.runtime.launcher import Launcher
from smalti.runtime.plan import SM_COUNT, Computed, Launch, Passed, TensorMap, TensorParameter

SOURCE = r"""
extern "C" __global__ void axpy(const float *x, const float *y, float *out, float scale, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = scale * x[i] + y[i];
}

extern "C" __global__ void reverse(const float *x, float *out, int n) {
    extern __shared__ float held[];
    for (int i = threadIdx.x; i < n; i += blockDim.x) held[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = held[n - 1 - i];
}

extern "C" __global__ void meet(int *counter, int *out) {
    atomicAdd(counter, 1);
    while (atomicAdd(counter, 0) < gridDim.x) {}
    out[blockIdx.x] = atomicAdd(counter, 0);
}

#if __CUDA_ARCH__ >= 900
extern "C" __global__ void ranks(int *out) {
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(out[blockIdx.x]));
}

struct __align__(64) Map { unsigned long long words[16]; };

extern "C" __global__ void relay(const __grid_constant__ Map source, const __grid_constant__ Map target) {
    __shared__ __align__(1024) unsigned short tile[8 * 64];
    __shared__ unsigned long long arrival;
    unsigned at = __cvta_generic_to_shared(tile), barrier = __cvta_generic_to_shared(&arrival);
    int x = blockIdx.x * 64, y = blockIdx.y * 8;
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
                 "mbarrier.arrive.expect_tx.shared.b64 _, [%0], 1024;" :: "r"(barrier) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" :: "r"(at), "l"(&source), "r"(x), "r"(y), "r"(barrier) : "memory");
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], 0; @!done bra again; }"
                 :: "r"(barrier) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                 :: "l"(&target), "r"(x), "r"(y), "r"(at) : "memory");
}
#endif
"""


@functools.cache
def binary(arch):
    return toolchain.compile_cuda(SOURCE, arch).cubin


def on_gpu(plan):
    return Launcher(plan, lambda device: DeviceCode(plan, binary(device.arch)), platform="cuda")


def relay():
    """Copies a matrix to the corner of a larger one, through TMA. What lies outside the source arrives as zeros."""
    maps = (
        TensorMap("source", "float16", ("n", "m"), (("*", "n", 2),), (64, 8), 128),
        TensorMap("target", "float16", (256, 32), (512,), (64, 8), 128),
    )
    parameters = given("source", ("m", "n"), "float16"), output("target", (32, 256), "float16")
    return on_gpu(plan_of(*parameters, sizes=("m", "n"), launches=(Launch("relay", maps, (4, 4, 1), (1, 1, 1)),)))


def meeting():
    """Each block waits for all the others, on a counter that must start at zero."""
    counter = TensorParameter("counter", "int32", (1,), origin="workspace", zeroed=True)
    launch = Launch("meet", (Passed("counter"), Passed("out")), (64, 1, 1), (1, 1, 1), cooperative=True)
    spare = TensorParameter("spare", "int32", (SM_COUNT,), origin="workspace")
    return on_gpu(plan_of(given("x"), output("out", (64,), "int32"), counter, spare, launches=(launch,)))


def in_corner(source):
    return np.pad(source, ((0, 32 - source.shape[0]), (0, 256 - source.shape[1])))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def hopper():
    if Device("cuda").capability < (9, 0):
        pytest.skip("needs TMA and clusters")


def test_the_kernels_compile():
    assert set(toolchain.compile_cuda(SOURCE, "sm_90a", toolchain.Options(log=True)).functions) >= {"axpy", "relay"}


@pytest.mark.gpu
@pytest.mark.parametrize("length", [0, 1, 100_003])
def test_a_plain_launch(torch, length):
    x, y = integers(2, length)
    out = on_gpu(axpy_plan())(torch.tensor(x).cuda(), torch.tensor(y).cuda(), 3)
    assert out.is_cuda
    assert_array_equal(out.cpu(), 3 * x + y)


@pytest.mark.gpu
def test_tensor_maps_follow_their_tensors(torch, hopper):
    kernel = relay()
    for seed, shape in enumerate([(32, 256), (5, 72), (5, 72), (1, 3), (0, 64), (7, 0)] * 12):
        source = integers(*shape, dtype="float16", seed=seed)
        assert_array_equal(kernel(torch.tensor(source).cuda()).cpu(), in_corner(source))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 8, 16])
def test_clusters(torch, hopper, size):
    launch = Launch("ranks", (Passed("out"),), (32, 1, 1), (1, 1, 1), cluster=(size, 1, 1))
    out = on_gpu(plan_of(output("out", (32,), "int32"), sizes=(), launches=(launch,)))()
    assert_array_equal(out.cpu(), np.arange(32) % size)


@pytest.mark.gpu
def test_large_shared_memory(torch):
    x = integers(24_000)
    launch = Launch("reverse", (Passed("x"), Passed("out"), Computed("n", "int32")), (1, 1, 1), (256, 1, 1), x.nbytes)
    out = on_gpu(plan_of(given("x"), output("out"), launches=(launch,)))(torch.tensor(x).cuda())
    assert_array_equal(out.cpu(), x[::-1])


@pytest.mark.gpu
def test_a_cooperative_launch_with_a_zeroed_workspace(torch):
    kernel, x = meeting(), torch.ones(1).cuda()
    for _ in range(3):
        assert_array_equal(kernel(x).cpu(), 64)


@pytest.mark.gpu
def test_threads_on_side_streams_stay_in_order_with_slow_work(torch):
    kernel = on_gpu(axpy_plan())

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(1000, device="cuda")
            torch.cuda._sleep(20_000_000)
            x += number
            total = x
            for _ in range(50):
                total = kernel(x, total, 2)
            return total.cpu()

    with ThreadPoolExecutor(4) as pool:
        for number, total in enumerate(pool.map(work, range(8))):
            assert_array_equal(total, 101 * number)


@pytest.mark.gpu
def test_a_thread_that_has_no_context(torch):
    kernel, (x, out) = on_gpu(axpy_plan(written("out"))), torch.ones(2, 128).cuda()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel, x, x, 2, out).result()
    assert_array_equal(out.cpu(), 3)


@pytest.mark.gpu
def test_first_calls_can_be_captured_in_a_graph(torch, hopper):
    axpy, copy, meet = on_gpu(axpy_plan()), relay(), meeting()
    x, source = torch.zeros(300).cuda(), torch.zeros(9, 64).half().cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = axpy(x, x, 2), copy(source), meet(x)
    for seed in (1, 2):
        vector, matrix = integers(300, seed=seed), integers(9, 64, dtype="float16", seed=seed)
        x.copy_(torch.tensor(vector)), source.copy_(torch.tensor(matrix))
        graph.replay()
        for out, expected in zip(outputs, (3 * vector, in_corner(matrix), 64), strict=True):
            assert_array_equal(out.cpu(), expected)


@pytest.mark.gpu
def test_host_memory_is_refused_even_if_pinned(torch):
    x = torch.ones(8)
    with pytest.raises(ArgumentError, match="'y' is on cpu, but 'x' is on cuda:0"):
        on_gpu(axpy_plan())(x.cuda(), x.pin_memory(), 1)


@pytest.mark.gpu
def test_python_code_runs_on_copies(torch):
    kernel = in_python(lambda x, out, n: np.negative(x, out=out), given("x"), output("out"))
    assert_array_equal(kernel(torch.arange(9.0).cuda()).cpu(), -np.arange(9))


@pytest.mark.gpu
def test_cupy_on_its_own_stream(hopper):
    cupy, source = pytest.importorskip("cupy"), integers(5, 72, dtype="float16")
    axpy, copy = on_gpu(axpy_plan()), relay()
    with cupy.cuda.Stream(non_blocking=True):
        slow = cupy.ones((4096, 4096), "float32")
        x = (slow @ slow)[0]
        out = axpy(x, x, 2)
        assert isinstance(out, cupy.ndarray)
        assert_array_equal(out.get(), 3 * 4096)
        assert_array_equal(copy(cupy.asarray(source)).get(), in_corner(source))


@pytest.mark.gpu
@pytest.mark.parametrize("command_buffers", ["", "FUSION,CUSTOM_CALL"])
def test_jax_with_and_without_command_buffers(hopper, command_buffers):
    import jax

    axpy, copy, meet = on_gpu(axpy_plan()), relay(), meeting()
    options = {"xla_gpu_enable_command_buffer": command_buffers, "xla_gpu_graph_min_graph_size": 1}

    @functools.partial(jax.jit, compiler_options=options)
    def step(x, source):
        return axpy(x + 1, axpy(x, x, 2), 4), copy(-source), meet(x)

    kept = []  # so that each call has other addresses
    for seed in range(4):
        x, source = integers(300, seed=seed), integers(9, 64, dtype="float16", seed=seed)
        kept.append(step(x, source))
        for out, expected in zip(kept[-1], (7 * x + 4, in_corner(-source), 64), strict=True):
            assert_array_equal(out, expected)


@pytest.mark.gpu
def test_jax_with_a_scalar_that_the_gpu_computed():
    import jax

    x = integers(300)
    assert_array_equal(jax.jit(lambda x: on_gpu(axpy_plan())(x, x, x.max()))(x), x.max() * x + x)
