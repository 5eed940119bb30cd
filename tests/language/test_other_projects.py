"""Forms that other projects' TileLang programs use."""

import numpy as np
import pytest
from conformance.data import assert_equal, integers

import smalti
import smalti.language as T


def interpreted(program, *arguments):
    return smalti.compile(program, out_idx=-1, target="interpret")(*arguments)


def reusing(condition, swapped):
    """One side of a branch reads a name, and the other gives it a value of its own."""

    @T.prim_func
    def program(x: T.Tensor(4, "int32"), out: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=1):
            base = x[0]
            for i in T.serial(4):
                if swapped:
                    if not condition(i, x):
                        base = x[i]
                        out[i] = base * 10
                    else:
                        out[i] = base
                elif condition(i, x):
                    out[i] = base
                else:
                    base = x[i]
                    out[i] = base * 10

    return program


@pytest.mark.parametrize("swapped", [False, True])
def test_a_name_is_reused_where_no_later_step_can_read_it(swapped):
    x = np.int32([1, 2, 3, 4])
    assert interpreted(reusing(lambda i, x: i < 2, swapped), x).tolist() == [1, 1, 30, 40]
    assert interpreted(reusing(lambda i, x: i == 0, swapped), x).tolist() == [1, 20, 30, 40]
    for condition in (lambda i, x: i > 1, lambda i, x: i % 2 == 0, lambda i, x: x[i] > 0):
        with pytest.raises(smalti.CompileError, match="cannot carry a value"):
            reusing(condition, swapped)


def test_else_sees_the_names_from_before_the_branch():
    def make(is_used_after):
        @T.prim_func
        def program(x: T.Tensor(1, "int32"), out: T.Tensor(1, "int32")):
            with T.Kernel(1, threads=1):
                size = 3
                if x[0] > 0:
                    size = 5
                    out[0] = size
                else:
                    out[0] = size + (lambda: size)()
                if is_used_after:
                    out[0] = size

        return program

    assert [interpreted(make(False), np.int32([x]))[0] for x in (1, 0)] == [5, 6]
    with pytest.raises(smalti.CompileError, match="inside a run-time branch that has ended"):
        make(True)


@pytest.mark.parametrize(("length", "first"), [(1, 0), (3, 7)])
def test_a_slice_of_run_time_length_fits_a_tile_of_one(length, first):
    n = T.dynamic("n")

    @T.prim_func
    def head(x: T.Tensor(n, "int32"), out: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_fragment(1, "int32")
            T.copy(x[: n - 1], tile)
            T.copy(tile, out)
            assert not hasattr(tile, "region") and [side.extent for side in x[2:5].region] == [3]

    assert interpreted(head, np.arange(7, 7 + length, dtype=np.int32))[0] == first


def test_tvms_pointers():
    @T.prim_func
    def copy(x: T.Tensor((8, 16)), out: T.Tensor((8, 16))):
        with T.Kernel(1, threads=32):
            tile, first = T.alloc_shared((8, 16), "float32"), T.get_thread_binding() * 4
            target = T.tvm_access_ptr(T.type_annotation("float32"), tile.data, first, 4, 2)
            T.ptx_cp_async(target, x.access_ptr("r", offset=first), 4)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.copy(tile, out)

    assert_equal(interpreted(copy, x := integers((8, 16), "float32")), x)


@pytest.mark.parametrize("column_major", [False, True])
def test_a_tile_scheduler_goes_through_bands(column_major):
    @T.prim_func
    def number(out: T.Tensor((3, 5), "int32")):
        with T.Kernel(4, threads=1) as block:
            tiles = T.PersistentTileScheduler(3, 5, swizzle_size=2, column_major=column_major)
            tiles.init(block)
            while tiles.valid():
                out[tiles.m_idx, tiles.n_idx] = tiles.current_iter * 4 + block
                tiles.next_tile()

    order = sorted(np.ndindex(3, 5), key=lambda at: (at[1] // 2, *at) if column_major else (at[0] // 2, *at[::-1]))
    out = interpreted(number)
    assert [out[at] for at in order] == list(range(15))


def test_the_lanes_that_are_active_and_the_nth_of_them():
    @T.prim_func
    def find(out: T.Tensor((5, 32), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            T.clear(out)
            if t % 3 == 1:
                T.sync_warp(mask := T.activemask())
                for offset in range(-2, 3):
                    out[offset + 2, t] = T.__fns(mask, t + t % 2 - 1, offset)

    lanes, out = range(1, 32, 3), interpreted(find)
    for t in lanes:
        base = t + t % 2 - 1
        below, above = [-1, -1, *(n for n in lanes if n <= base)], [*(n for n in lanes if n >= base), -1, -1]
        assert out[:, t].tolist() == [*below[-2:], base if base in lanes else -1, *above[:2]]


LOAD_A_BOX = r"""
TL_DEVICE void load_box(const CUtensorMap& map, uint64_t* barrier, void* tile, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
               :: "r"((uint32_t)__cvta_generic_to_shared(tile)), "l"(&map),
                  "r"((uint32_t)__cvta_generic_to_shared(barrier)), "r"(x), "r"(y) : "memory");
}
"""


@T.prim_func
def load_by_hand(x: T.Tensor((32, 64)), out: T.Tensor((8, 16))):
    with T.Kernel(1, threads=32, prelude=LOAD_A_BOX):
        tile, full = T.alloc_shared((8, 16), "float32"), T.alloc_barrier(1)
        if T.get_thread_binding() == 0:
            described = T.create_tma_descriptor(7, 2, x.data, 64, 32, 4, 256, 16, 8, 1, 1, 0, 0, 2, 0)
            T.mbarrier_arrive_expect_tx(full, 8 * 16 * 4)
            T.call_extern("void", "load_box", described, full[0], tile, 16, 4)
        T.barrier_wait(full, 0)
        T.copy(tile, out)


def test_only_chips_with_tma_take_a_descriptor():
    assert smalti.compile(load_by_hand, target="cuda/sm_90a").binary
    with pytest.raises(smalti.CompileError):
        smalti.compile(load_by_hand, target="cuda/sm_80")


@pytest.mark.gpu
def test_c_code_loads_by_a_descriptor():
    import torch

    x = torch.randn(32, 64, device="cuda")
    assert torch.equal(smalti.compile(load_by_hand, out_idx=-1)(x), x[4:12, 16:32])


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("dot", "T.gemm"), ("where", "T.if_then_else"), ("reduce_mx", "T.reduce_max"), ("shared", "T.alloc_shared"),
     ("quux", "docs/language.md")],
)  # fmt: skip
def test_suggestions(name, remedy):
    with pytest.raises(smalti.CompileError, match=remedy):
        getattr(T, name)


@pytest.mark.parametrize("scope", ["shared", "local.fragment"])
def test_a_gemm_takes_a_view_as_its_left_operand(scope):
    @T.prim_func
    def program(x: T.Tensor((2, 32, 16), "float16"), w: T.Tensor((16, 8), "float16"), out: T.Tensor((64, 8))):
        with T.Kernel(1):
            patches, weights = T.alloc_shared((2, 32, 16), "float16", scope), T.alloc_shared((16, 8), "float16")
            total = T.alloc_fragment((64, 8), "float32")
            T.copy(x, patches)
            T.copy(w, weights)
            T.gemm(T.reshape(patches, (64, 16)), weights, total, clear_accum=True)
            T.copy(total, out)

    x, w = integers((2, 32, 16), "float16"), integers((16, 8), "float16", seed=1)
    assert_equal(smalti.compile(program, out_idx=-1, target="simulate")(x, w), x.reshape(64, 16).astype(float) @ w)
