"""The frames and constructors of TVM's script language, and the less common names of TileLang's."""

import numpy as np
import pytest
from conformance.data import assert_equal, integers

import smalti
import smalti.language as T
from smalti.compat.layouts import make_gemm_fragment_8x8


def test_kernels_are_made_of_thread_bindings(target):
    @T.prim_func
    def program(x: T.Tensor((3, 2, 32), "int32"), y: T.Tensor((3, 2, 32), "int32"), z: T.Tensor(192, "int32")):
        for row in T.thread_binding(3, thread="blockIdx.y"):
            with T.launch_thread("blockIdx.x", 2) as column:
                tile = T.alloc_shared(32, "int32")
                for lane in T.thread_binding(0, 32, thread="threadIdx.x"):
                    tile[lane] = x[row, column, lane] + row
                    y[row, column, lane] = tile[31 - lane]
        block = T.launch_thread("blockIdx.x", 3)
        thread = T.launch_thread("threadIdx.x", 64)
        with T.sblock("flatten"):
            T.reads(y[block, 0:2, 0:32])
            z[block * 64 + T.launch_thread("threadIdx.x", 64)] = y[2 - block, thread // 32, thread % 32]

    x = integers((3, 2, 32), "int32")
    y, z = target.run(program, x)
    expected = (x + np.arange(3, dtype=np.int32)[:, None, None])[..., ::-1]
    assert_equal(y, expected)
    assert_equal(z, expected[::-1].ravel())


def test_a_kernel_under_the_binding_of_a_block_is_refused():
    def kernel_in_a_block(x: T.Tensor(4, "int32")):
        with T.launch_thread("blockIdx.x", 4) as block, T.Kernel(2):
            x[block] = 1

    with pytest.raises(smalti.CompileError, match="under the binding"):
        T.prim_func(kernel_in_a_block)


def test_constructors_and_bindings_mean_what_the_operators_do():
    @T.prim_func
    def program(x: T.Tensor(8, "int32"), out: T.Tensor((8, 4), "int32")):
        with T.Kernel(1, threads=1):
            for i in T.serial(8):
                before, tripled = T.bind(T.BufferLoad(x, [i])), T.int32()
                T.let(tripled, T.Mul(before, T.IntImm("int32", 3)))
                T.buffer_store(out, T.Div(before, 2), [i, 0])
                out[i, 1], out[i, 2], out[i, 3] = T.Mod(before, 4), T.Sub(tripled, 1), 0
                if T.LT(before, 0):
                    T.continue_loop()
                out[i, 3] = T.Max(before, 2)

    x = np.int32([-7, -4, -1, 0, 1, 2, 5, 9])
    expected = np.stack([np.trunc(x / 2), np.fmod(x, 4), 3 * x - 1, np.where(x < 0, 0, np.maximum(x, 2))], axis=1)
    assert_equal(smalti.compile(program, out_idx=1, target="interpret")(x), expected.astype(np.int32))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_inverse_hyperbolic_functions_and_the_symmetric_clamp(dtype):
    sizes = [0, 1e-30, 1e-4, 0.3, 0.999, 1, 1.001, 2.5, 6e4, 2e9, 3e38, np.inf, np.nan]
    with np.errstate(all="ignore"):
        x = np.array([*sizes, *np.negative(sizes)]).astype(dtype)
        wide = x.astype(np.longdouble)
        expected = np.stack([np.arcsinh(wide), np.arccosh(wide), np.arctanh(wide), np.clip(wide, -2, 2)]).astype(dtype)

    @T.prim_func
    def program(x: T.Tensor(26, dtype), out: T.Tensor((4, 26), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(26):
                out[0, i], out[1, i], out[2, i] = T.asinh(x[i]), T.acosh(x[i]), T.atanh(x[i])
                out[3, i] = T.clamp_symmetric(x[i], 2)

    found = smalti.compile(program, out_idx=1, target="simulate")(x)
    np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps)


def test_a_cluster_knows_its_place():
    @T.prim_func
    def program(out: T.Tensor((2, 6), "int32")):
        with T.Kernel(6, 2, threads=32, cluster_dims=(2, 1), name="places") as (bx, by):
            across, down = T.get_cluster_ids()
            out[by, bx] = (down * T.get_cluster_extent(0) + across) * T.get_cluster_size()

    kernel = smalti.compile(program, out_idx=0, target="simulate")
    assert_equal(kernel(), np.arange(12, dtype=np.int32).reshape(2, 6) // 2 * 2)
    assert [launch.function for launch in kernel.build().plan.launches] == ["places_kernel"]


def test_a_view_has_strides(target):
    @T.prim_func
    def program(x: T.Tensor((4, 8), "int32"), out: T.Tensor((8, 4), "int32")):
        with T.Kernel(1, threads=32):
            turned, written = T.view(x, (8, 4), strides=(1, 8)), T.view(out, (4, 8), strides=(1, 4))
            for i, j in T.Parallel(8, 4):
                written[j, i] = turned[i, j] + 1

    x = integers((4, 8), "int32")
    assert_equal(target.run(program, x), x.T + 1)
    assert smalti.compile(program, target="interpret").inputs[1].written


def test_a_repeated_layout_gives_each_step_its_thread():
    layout = make_gemm_fragment_8x8().repeat([2, 3]).repeat([2, 2], repeat_on_thread=True, lower_dim_first=False)
    assert layout.replicate(2).get_thread_size() == 256

    @T.prim_func
    def program(out: T.Tensor((32, 48), "int32")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(32, 48, loop_layout=layout):
                out[i, j] = T.get_thread_binding()

    i, j = np.indices((32, 48), np.int32)
    expected = j // 24 * 64 + i // 16 * 32 + i % 8 * 4 + j % 8 // 2
    assert_equal(smalti.compile(program, out_idx=0, target="simulate")(), expected)


def test_a_kernel_describes_itself(tmp_path):
    @T.prim_func
    def program(out: T.Tensor((2, 4), "float16"), x: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=32):
            T.fill(out, T.abs(x[0]) + 1)

    kernel = smalti.compile(program, out_idx=0, target="interpret")
    assert [(each.dtype, each.shape) for each in kernel.params] == [("float16", (2, 4)), ("int32", (4,))]
    assert kernel.run_once().min() >= 1
    kernel.export_sources(tmp_path / "new" / "kernel.txt")
    assert (tmp_path / "new" / "kernel.txt").read_text() == kernel.get_kernel_source()
    assert "x[0]" in kernel.prim_func.script()
    kernel.print_source_code(file=tmp_path / "again.txt")
    assert (tmp_path / "again.txt").read_text() == kernel.get_kernel_source()
    assert smalti.jit(integers).func is integers
