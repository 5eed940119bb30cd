"""Negative indices, partial warps, layouts that can be seen, and the hints that change a result."""

import numpy as np
import pytest
from conformance.data import any_bits, assert_equal, integers
from conformance.targets import BY_NAME

import smalti
import smalti.language as T
from smalti.layout import make_swizzled_layout

INTERPRET = BY_NAME["interpret"]


def previous(position):
    return position - 1


@pytest.mark.parametrize("n", [1, 2])
def test_an_index_means_the_same_at_every_size(n):
    @T.prim_func
    def lag(A: T.Tensor(n, "int32"), Out: T.Tensor((n, 10), "int32"), Sums: T.Tensor(n, "int32")):
        with T.Kernel(n, threads=1) as b:
            tile, start = T.alloc_shared(1, "int32"), b * 1
            before, lagged = start - 1, start
            lagged -= 1
            Out[b, 0], Out[b, 1], Out[b, 2] = A[b - 1], A[before], A[T.ceildiv(previous(start) << 1, 2)]
            Out[b, 3], Out[b, 4], Out[b, 5] = A[-1 + b], A[lagged], A[T.min(b, 5) + T.int32(-1)]
            for column, source in enumerate((A[b - 1], A[b - 1 : b], A[b - 2 : b][1:])):
                T.copy(source, tile)
                Out[b, 6 + column] = tile[0]
            Out[b, 9] = A[n - 2] if b == n - 1 else 0
            T.atomic_add(Sums[b - 1], 1)

    a, out, sums = np.arange(1, n + 1, dtype=np.int32), np.full((n, 10), -1, np.int32), np.zeros(n, np.int32)
    INTERPRET.run(lag, a, out, sums)
    assert_equal(out, np.arange(n)[:, None])
    assert_equal(sums, np.arange(n) < n - 1)


@pytest.mark.parametrize("n", [1, 3])
def test_an_index_that_is_written_as_a_negative_counts_from_the_end(n):
    @T.prim_func
    def ends(A: T.Tensor(4, "int32"), Out: T.Tensor((n, 8), "int32")):
        with T.Kernel(n, threads=1) as i:
            last, back = -1, -1 - i
            Out[i, 0], Out[i, 1], Out[i, 2], Out[i, 3] = A[back], A[-(i + 1)], A[~i], A[last - i]
            Out[i, 4], Out[i, 5], Out[i, 6] = A[last - 1], A[-3:][0], A[1:-1][-1]
            for j in range(-2, 0):
                Out[i, 7] = A[j]

    a = np.int32([5, 6, 7, 8])
    assert_equal(INTERPRET.run(ends, a), [[*[a[-1 - i]] * 4, 7, 6, 7, 8] for i in range(n)])


@pytest.mark.parametrize("n", [1, 2])
def test_a_zero_does_not_change_how_an_index_is_written(n):
    @T.prim_func
    def zeros(A: T.Tensor(4, "int32"), Ends: T.Tensor((n, 4), "int32"), Lags: T.Tensor((n, 5), "int32")):
        with T.Kernel(n, threads=1) as b:
            row, back = b * 1, -b
            Ends[b, 0], Ends[b, 1] = A[-row - 1], A[back - 1]
            Lags[b, 0], Lags[b, 1] = A[T.max(-1, row - 1)], A[previous(row % 4)]
            Lags[b, 2] = A[b - 1 if b > 0 else -1]
            for k in tuple(range(n)):
                Ends[k, 2], Ends[k, 3] = A[-k - 1], A[-1 * k - 1]
                Lags[k, 3], Lags[k, 4] = A[-1 + k], A[np.int64(k) - 1]

    ends, lags = INTERPRET.run(zeros, np.int32([1, 2, 3, 4]))
    assert_equal(ends, 4 - np.arange(n)[:, None])
    assert_equal(lags, np.arange(n)[:, None])


@pytest.mark.parametrize("k", [0, 1, 3])
def test_a_run_time_negative_counts_from_the_end(target, k):
    @T.prim_func
    def ends(A: T.Tensor(4, "int32"), back: T.int32, Out: T.Tensor(3, "int32")):
        with T.Kernel(1, threads=32):
            Out[0], Out[1], Out[2] = A[-1 - back], A[-back], A[-back:][0]

    a = np.int32([5, 6, 7, 8])
    assert_equal(target.run(ends, a, k), [a[-1 - k], a[-k], a[-k:][0]])


@pytest.mark.needs("warps")
@pytest.mark.parametrize(("threads", "how"), [(53, "all"), (64, "first"), (64, "data"), (53, "data"), (64, "return")])
def test_a_partial_warp_works_among_the_lanes_that_are_there(target, threads, how):
    @T.macro
    def together(t, x, out):
        results = [T.warp_reduce_sum(x), T.warp_reduce_max(-x), T.shfl_down(x, 3), T.shfl_xor(x, 1)]
        results += [T.all_sync(x > 0), T.ballot_sync(x > 9), T.match_any_sync(T.cast(x & 1, "uint8"))]
        for row, result in enumerate(results):
            out[row, t] = result

    @T.prim_func
    def warps(values: T.Tensor(threads, "int32"), out: T.Tensor((7, threads), "int64")):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            x = values[t]
            if how == "return" and x % 3 == 0:
                T.thread_return()
            if t >= 43 if how == "first" else how == "data" and x % 3 == 0:
                pass
            else:
                together(t, x, out)

    x, lanes = integers((threads,), low=1, high=20), np.arange(threads)
    out, expected = np.zeros((2, 7, threads), np.int64)
    there = {"all": lanes >= 0, "first": lanes < 43}.get(how, x % 3 != 0)
    for t in lanes[there]:
        warp = lanes[there & (lanes // 32 == t // 32)]
        moved = [x[source if source in warp else t] for source in (t + 3, t ^ 1)]
        votes = [sum(1 << int(lane) % 32 for lane in warp[met]) for met in (x[warp] > 9, x[warp] % 2 == x[t] % 2)]
        expected[:, t] = x[warp].sum(), -x[warp].min(), *moved, 1, *votes
    target.run(warps, x, out)
    assert_equal(out, expected)


@pytest.mark.needs("warps")
def test_lanes_that_a_loop_parts_reduce_among_themselves(target):
    @T.prim_func
    def loops(A: T.Tensor(52, "int32"), Out: T.Tensor((6, 32), "int32")):
        with T.Kernel(1, threads=32):
            t, later, steps = T.get_thread_binding(), T.alloc_var("int32"), T.alloc_var("int32")
            for k in range(t, 52, 32):
                Out[0, t] = T.warp_reduce_sum(A[k])
            for _ in range(2):
                if later:
                    Out[1, t] = T.warp_reduce_sum(A[t])
                later = t < 9
            for _ in range(2):
                if t < 5:
                    break
                steps += 1
            if steps == 0:
                Out[2, t] = T.warp_reduce_sum(A[t])
            for k in range(2):
                if t < 3 * k:
                    continue
                Out[4, t] = T.warp_reduce_sum(A[t])
            for _ in range(2):
                Out[5, t] = T.warp_reduce_sum(A[t])
                if t >= 11:
                    break
            for _ in range(2):
                Out[3, t] = T.warp_reduce_sum(A[t])
                if t >= 7:
                    T.thread_return()

    a, out, t = integers((52,), low=1, high=20), np.zeros((6, 32), np.int32), np.arange(32)
    target.run(loops, a, out)
    assert_equal(out[0], np.where(t < 20, a[32:].sum(), a[:32].sum()))
    assert_equal(out[1:3], [(t < count) * a[:count].sum() for count in (9, 5)])
    assert_equal(out[[3, 5]], [np.where(t < count, a[:count].sum(), a[:32].sum()) for count in (7, 11)])
    assert_equal(out[4], np.where(t < 3, a[:32].sum(), a[3:32].sum()))


def test_whole_warps_pay_nothing_for_a_branch():
    @T.prim_func
    def rows(A: T.Tensor((4, 32), "int32"), B: T.Tensor(4, "int32")):
        with T.Kernel(1):
            row, lane = T.get_warp_idx(), T.get_lane_idx()
            if T.get_thread_binding() < 96 and A[row, 0] > 0 and T.warp_reduce_max(A[row, lane]) > 1:
                B[row] = T.warp_reduce_sum(A[row, lane])

    assert not smalti.ir.walk.contains(rows.kernels[0].body, smalti.ir.Vote)


@pytest.mark.needs("warps")
def test_lanes_that_a_while_parts_reduce_among_themselves(target):
    @T.prim_func
    def tail(A: T.Tensor(48, "int32")):
        with T.Kernel(1, threads=32):
            i = T.alloc_var("int32", T.get_thread_binding())
            while i < 48:
                A[i] = T.warp_reduce_sum(A[i])
                i += 32

    target.run(tail, a := np.ones(48, np.int32))
    assert_equal(a, np.repeat([32, 16], [32, 16]))


_DUMP = "static {}void dump(int* to, int* from, int count) {{ for (int i = 0; i < count; i++) to[i] = from[i]; }}"
ROWS, COLUMNS = np.indices((16, 32))
LAYOUTS = {
    "transposed": (lambda tile: T.Layout((16, 32), lambda i, j: (j, i)), COLUMNS * 16 + ROWS),
    "padded": (lambda tile: lambda i, j: i * 33 + j, ROWS * 33 + COLUMNS),
    "swizzled": (make_swizzled_layout, ROWS * 32 + (COLUMNS // 4 ^ ROWS % 8) * 4 + COLUMNS % 4),
}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda/sm_90a", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_c_code_sees_a_shared_tile_in_its_layout(where, name):
    make, offsets = LAYOUTS[name]
    size, prelude = int(offsets.max()) + 1, _DUMP.format("" if where == "cpu" else "__device__ ")

    @T.prim_func
    def dumped(A: T.Tensor((16, 32), "int32"), Raw: T.Tensor(size + 1, "int32"), Seen: T.Tensor((2, 512), "int32")):
        with T.Kernel(1, threads=32, prelude=prelude):
            tile = T.alloc_shared((16, 32), "int32")
            T.annotate_layout({tile: make(tile)})
            T.copy(A, tile)
            T.cumsum(tile, dim=1)
            flat, halves = T.reshape(tile, 512), T.view(tile, 1024, "int16")
            T.sync_threads()
            if T.get_thread_binding() == 0:
                T.call_extern("void", "dump", T.address_of(Raw[0]), T.access_ptr(tile, "r"), size)
                T.call_extern("void", "dump", T.address_of(Raw[size]), T.address_of(tile[3, 5]), 1)
            for i in T.Parallel(512):
                Seen[0, i], Seen[1, i] = flat[i], halves[2 * i + 1]

    a = any_bits((16, 32), "int32")
    raw, seen = BY_NAME[where].run(dumped, a)
    sums = a.cumsum(1, np.int32)
    assert_equal(raw[offsets], sums)
    assert_equal(seen, [sums.ravel(), sums.ravel() >> 16])
    assert raw[size] == sums[3, 5]


def test_a_global_tensor_lies_in_its_layout(target):
    @T.prim_func
    def transposed(A: T.Tensor((6, 8), "int32"), B: T.Tensor((8, 8), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 8), "int32")
            T.annotate_layout({A: T.Layout((6, 8), lambda i, j: (j, i))})
            T.annotate_safe_value({A: -1})
            T.copy(A[0, 0], tile)
            T.copy(tile, B)

    a = any_bits((6, 8), "int32")
    assert_equal(target.run(transposed, a), np.vstack((a.reshape(8, 6).T, np.full((2, 8), -1))))


def test_annotations_stand_for_keywords():
    @T.prim_func
    def largest(A: T.Tensor(8), B: T.Tensor(1)):
        with T.Kernel(1, threads=32):
            tile, top = T.alloc_fragment(8, "float32"), T.alloc_fragment(1, "float32")
            T.copy(A, tile)
            T.reduce_max(tile, top, annotations={"nan_propagate": True})
            T.copy(top, B)

    assert np.isnan(INTERPRET.run(largest, np.float32([1, np.nan, *range(6)]))).all()


def test_without_safe_access_an_index_runs_into_the_next_row(target):
    @T.prim_func
    def flat(A: T.Tensor((4, 6), "int32"), B: T.Tensor((4, 6), "int32"), C: T.Tensor((2, 8), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(24):
                B[0, i] = A[0, i + 1]
            own = T.alloc_local((2, 8), "int32")
            T.copy(A[0, 0], own)
            T.copy(own, C)

    a = any_bits((4, 6), "int32")
    shifted, copied = target.run(flat, a, pass_configs={smalti.PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: True})
    assert_equal(shifted.ravel(), [*a.ravel()[1:], 0])
    assert_equal(copied, np.pad(a[:2], ((0, 0), (0, 2))))


def test_tensors_that_are_not_restrict_may_be_one():
    @T.prim_func
    def chain(A: T.Tensor(8, "int32"), B: T.Tensor(8, "int32")):
        T.annotate_restrict_buffers(A, B)
        with T.Kernel(1, threads=1):
            for i in range(7):
                B[i + 1] = A[i] + 1

    a = np.zeros(8, np.int32)
    smalti.compile(chain, target="cpu")(a, a)
    assert_equal(a, np.arange(8))


@pytest.mark.needs("hopper")
def test_each_leader_scope_starts_a_copy_of_its_own(target):
    @T.prim_func
    def gather(A: T.Tensor((8, 64), "int32"), Rows: T.Tensor(4, "int32"), B: T.Tensor((4, 64), "int32")):
        with T.Kernel(1, threads=256):
            tile, arrived = T.alloc_shared((4, 64), "int32"), T.alloc_barrier([32] * 4)
            with T.ws(1):
                warp = T.get_warp_idx() - 4
                T.tma_copy(A[Rows[warp], :], tile[warp, :], barrier=arrived[warp], leader_scope_threads=32)
                T.barrier_arrive(arrived[warp])
                T.barrier_wait(arrived[warp], 0)
                for column in T.serial(T.get_lane_idx(), 64, 32):
                    B[warp, column] = tile[warp, column]

    a, rows = any_bits((8, 64), "int32"), np.int32([5, 0, 7, 2])
    assert_equal(target.run(gather, a, rows), a[rows])
