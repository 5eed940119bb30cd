"""Copies, fills, views and the bounds of global tensors."""

import itertools
import mmap

import numpy as np
import pytest
from conformance.data import any_bits, assert_equal, integers, normal
from conformance.targets import blank

import smalti
import smalti.language as T

ALLOCATE = {"shared": T.alloc_shared, "fragment": T.alloc_fragment}
SCOPES = list(ALLOCATE)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(SCOPES, SCOPES)))
@pytest.mark.parametrize(("shape", "tile"), [((100, 136), (32, 64)), ((13, 35), (5, 12))])
def test_copies_between_scopes_cast(target, first, second, shape, tile):
    @T.prim_func
    def relay(source: T.Tensor(shape, "float16"), out: T.Tensor(shape, "float32")):
        with T.Kernel(T.ceildiv(shape[0], tile[0]), T.ceildiv(shape[1], tile[1])) as (row, col):
            near, far = ALLOCATE[first](tile, "float16"), ALLOCATE[second](tile, "float32")
            T.copy(source[row * tile[0], col * tile[1]], near)
            T.copy(near, far)
            T.copy(far, out[row * tile[0], col * tile[1]])

    source = normal(shape, "float16")
    assert_equal(target.run(relay, source), source)


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize(("corner", "safe"), [(0, -99), (0, 0), (-3, 0), (-4, 7), (70, 1)])
def test_the_border_gets_the_safe_value(target, scope, corner, safe):
    @T.prim_func
    def pad(source: T.Tensor((60, 60), "int32"), at: T.int32, out: T.Tensor((64, 64), "int32")):
        with T.Kernel(1):
            tile = ALLOCATE[scope]((64, 64), "int32")
            if safe:
                T.annotate_safe_value({source: safe})
            T.copy(source[at, at] if corner else source[0, 0], tile)
            T.copy(tile, out)

    source = integers((60, 60))
    padded = np.pad(source, 80, constant_values=safe)
    assert_equal(target.run(pad, source, corner), padded[80 + corner :, 80 + corner :][:64, :64])


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_views_and_packed_tensors_have_safe_values(target, dtype):
    count = 64 // T.dtype(dtype).bits

    @T.prim_func
    def pad(source: T.Tensor((2, count // 2), dtype), out: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=32):
            T.annotate_safe_value({source: -2})
            flat, tile = T.reshape(source, (count,)), T.alloc_shared(32, "int32")
            for row, part in enumerate((flat[0], flat[0:3], source[1, 0], T.view(source, 4, "int16")[0])):
                T.copy(part, tile)
                T.copy(tile, out[row, :])

    source = integers((2, 4), "int8")
    flat = source.ravel() if dtype == "int8" else np.stack([source << 4 >> 4, source >> 4], -1).ravel()
    rows = (flat, -2), (flat[:3], -2), (flat[count // 2 :], -2), (source.ravel().view(np.int16), 0)
    wanted = [np.pad(row, (0, 32 - len(row)), constant_values=safe) for row, safe in rows]
    assert_equal(target.run(pad, source), np.array(wanted, np.int32))


@pytest.mark.parametrize(("size", "dtype"), [(1000, "float16"), (999, "float16"), (1001, "int8"), (515, "float64")])
@pytest.mark.parametrize("stages", [0, 2])
def test_partial_tiles_are_relayed(target, size, dtype, stages):
    @T.prim_func
    def relay(source: T.Tensor((size,), dtype), out: T.Tensor((size,), dtype)):
        with T.Kernel(1):
            tile = T.alloc_shared((256,), dtype)
            for step in T.Pipelined(T.ceildiv(size, 256), num_stages=stages):
                T.copy(source[step * 256], tile)
                T.copy(tile, out[step * 256])

    source = integers((size,), dtype, -100, 100)
    assert_equal(target.run(relay, source), source)


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("first", [0, 8, 3])
def test_copies_and_fills_of_slices(target, scope, first):
    @T.prim_func
    def relay(source: T.Tensor((16, 64), "float16"), out: T.Tensor((16, 64), "float16"), whole: T.Tensor((16, 72))):
        with T.Kernel(1):
            tile = ALLOCATE[scope]((16, 72), "float16")
            T.fill(tile, 5)
            T.copy(source, tile[:, first : first + 64])
            T.copy(tile[:, first : first + 64], out)
            T.clear(tile[2:5, 10:])
            T.copy(tile, whole)

    source, expected = normal((16, 64), "float16"), np.full((16, 72), 5.0)
    expected[:, first : first + 64] = source
    expected[2:5, 10:] = 0
    out, whole = target.run(relay, source)
    assert_equal(out, source)
    assert_equal(whole, expected)


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("known", [True, False])
def test_a_slice_shorter_than_the_tile_moves_its_own_length(target, scope, known):
    @T.prim_func
    def relay(source: T.Tensor((100,)), given: T.int32, seen: T.Tensor((64,)), out: T.Tensor((100,))):
        with T.Kernel(1):
            length = 37 if known else given
            tile = ALLOCATE[scope]((64,), "float32")
            T.copy(source[0:length], tile)
            T.copy(tile, seen)
            T.copy(tile, out[0:length])

    source = normal((100,))
    seen, out = target.run(relay, source, 37)
    assert_equal(seen, np.pad(source[:37], (0, 27)))
    assert_equal(out, np.concatenate([source[:37], blank((63,))]))


def test_slices_skip_middle_axes_and_corners_align_to_the_last(target):
    @T.prim_func
    def swap(source: T.Tensor((2, 40, 3, 64), "bfloat16"), out: T.Tensor((2, 3, 40, 64), "bfloat16")):
        with T.Kernel(2, 3, 2) as (band, head, item):
            tile = T.alloc_shared((32, 64), "bfloat16")
            T.copy(source[item, band * 32 : band * 32 + 32, head, :], tile)
            T.copy(tile, out[item, head, band * 32, 0])

    source = normal((2, 40, 3, 64), "bfloat16")
    assert_equal(target.run(swap, source), source.swapaxes(1, 2))


def test_copies_between_global_tensors(target):
    @T.prim_func
    def move(source: T.Tensor((9, 50)), out: T.Tensor((9, 50)), column: T.Tensor((9,)), one: T.Tensor((1,))):
        with T.Kernel(1):
            T.copy(source, out)
            T.copy(source[:, 7], column)
            T.copy(source[3, 4], one[0])

    source = normal((9, 50))
    for actual, expected in zip(target.run(move, source), (source, source[:, 7], source[3, 4]), strict=True):
        assert_equal(actual, expected)


def test_element_accesses_outside_a_tensor_are_guarded_in_each_dimension(target):
    @T.prim_func
    def gather(
        source: T.Tensor((6, 10)), picks: T.Tensor((40,), "int32"), out: T.Tensor((3, 40)), put: T.Tensor((2, 10))
    ):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(40):
                out[0, i] = source[2, picks[i]]
                out[1, i] = source[1, i - 1]
                out[2, i] = source[-1, -2]
                put[0, picks[i]] = 1

    source, picks = normal((6, 10)), np.arange(40, dtype=np.int32) * 2 - 20
    out, put = target.run(gather, source, picks)
    assert_equal(out[0], np.pad(source[2], (20, 50))[picks + 20])
    assert_equal(out[1], np.pad(source[1], (1, 29)))
    assert_equal(out[2], source[-1, -2])
    assert_equal(put, np.where([[1, 0] * 5, [0] * 10], 1, blank((2, 10))))


def test_rows_gathered_by_loaded_indices_in_a_pipeline(target):
    @T.prim_func
    def gather(pages: T.Tensor((7, 16, 64), "float16"), order: T.Tensor((5,), "int32"), out: T.Tensor((80, 64))):
        with T.Kernel(1):
            tile = T.alloc_shared((16, 64), "float16")
            for step in T.Pipelined(5, num_stages=2):
                page = order[step]
                T.copy(pages[page, :, :], tile)
                T.copy(tile, out[step * 16, 0])

    pages, order = normal((7, 16, 64), "float16"), np.array([6, 0, 9, 3, 3], np.int32)
    assert_equal(target.run(gather, pages, order), np.pad(pages, ((0, 3), (0, 0), (0, 0)))[order].reshape(80, 64))


def test_addresses_beyond_32_bits(target):
    size = 70000

    @T.prim_func
    def peek(source: T.Tensor((size, size), "int8"), out: T.Tensor((2, 16), "int8")):
        with T.Kernel(1, threads=32):
            T.copy(source[size - 2, size - 16 : size], out[0, :])
            for i in T.Parallel(16):
                out[1, i] = source[size - 1, size - 1]

    import torch

    if target.device == "cpu":  # untouched pages of a mapping cost nothing
        source = torch.frombuffer(mmap.mmap(-1, size * size), dtype=torch.int8).view(size, size)
    else:
        source = torch.empty((size, size), dtype=torch.int8, device=target.device)
    out = torch.zeros((2, 16), dtype=torch.int8, device=target.device)
    source[-2, -16:], source[-1, -1] = torch.arange(16), 42
    target.compile(peek)(source, out)
    assert out.tolist() == [list(range(16)), [42] * 16]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("strides", [(96, 1), (1, 24), (130, 2)])
def test_strided_tensors(target, strides, dynamic):
    declared = T.dynamic("down, across") if dynamic else strides

    @T.prim_func
    def pack(source: T.StridedTensor((20, 48), declared, "float32"), out: T.Tensor((20, 48))):
        with T.Kernel(2) as band:
            tile = T.alloc_shared((16, 48), "float32")
            T.copy(source[band * 16, 0], tile)
            T.copy(tile, out[band * 16, 0])

    source = np.lib.stride_tricks.as_strided(normal((3000,)), (20, 48), [4 * stride for stride in strides])
    assert_equal(target.run(pack, source), source)


@pytest.mark.parametrize("scope", SCOPES)
def test_reshapes_and_views_share_memory(target, scope):
    @T.prim_func
    def look(
        source: T.Tensor((8, 64), "int32"), flat: T.Tensor((32, 16), "int32"), halves: T.Tensor((8, 128), "int16")
    ):
        with T.Kernel(1):
            tile = ALLOCATE[scope]((8, 64), "int32")
            T.copy(source, tile)
            other = T.reshape(tile, (32, 16))
            for i, j in T.Parallel(32, 16):
                other[i, j] = other[i, j] + i
            T.copy(other, flat)
            T.copy(T.view(tile, (8, 128), "int16"), halves)

    source = any_bits((8, 64), "int32")
    expected = source.reshape(32, 16) + np.arange(32, dtype=np.int32)[:, None]
    flat, halves = target.run(look, source)
    assert_equal(flat, expected)
    assert_equal(halves, expected.view(np.int16).reshape(8, 128))


def test_kernels_run_in_order_and_share_a_workspace(target):
    @T.prim_func
    def reverse(source: T.Tensor((256,), "int32"), out: T.Tensor((256,), "int32")):
        between = T.alloc_global((256,), "int32")
        with T.Kernel(4, threads=64) as block:
            for i in T.Parallel(64):
                between[block * 64 + i] = source[block * 64 + i] + 1
        with T.Kernel(2, threads=32) as block:
            for i in T.Parallel(128):
                out[block * 128 + i] = between[255 - block * 128 - i]

    source = integers((256,))
    assert_equal(target.run(reverse, source), source[::-1] + 1)


def test_a_branch_on_sizes_chooses_which_kernels_run(target):
    count = T.dynamic("count")

    @T.prim_func
    def tally(out: T.Tensor((count,), "int32"), extra: T.int32):
        @T.macro
        def add(amount):
            with T.Kernel(1, threads=32):
                T.annotate_pass_configs({"smalti.persistence": False})
                T.atomic_add(out[T.get_thread_binding()], amount)

        if count < 4:
            add(1)
        elif count % 2:
            add(10)
            if extra > count:
                add(100)
        else:
            add(1000)

    kernel = target.compile(tally)
    for size, extra, total in (3, 9, 1), (5, 0, 10), (5, 9, 110), (6, 9, 1000):
        out = np.zeros(size, np.int32)
        target.call(kernel, out, extra)
        assert_equal(out, np.full(size, total))


def test_tensors_made_from_pointers(target):
    @T.prim_func
    def double(source: T.ptr, count: T.int32, out: T.ptr):
        with T.Kernel(T.ceildiv(count, 32), threads=32) as block:
            values, results = T.make_tensor(source, (count,), "float32"), T.make_tensor(out, (count,), "float32")
            for i in T.Parallel(32):
                results[block * 32 + i] = values[block * 32 + i] * 2

    source, out = normal((70,)), blank((70,))
    target.run(double, source, 70, out)
    assert_equal(out, source * 2)


@pytest.mark.needs("checks")
def test_a_table_of_pointers_to_tensors_that_are_no_arguments(target):
    @T.prim_func
    def double(table: T.Tensor((2, 3), "int64")):
        with T.Kernel(3, threads=64) as block:
            source, out = (T.make_tensor(table[side, block], (1500,), "float32") for side in (0, 1))
            for i in T.Parallel(1536):
                out[i] = source[i] * 2

    sources, outs = [normal((1500,), seed=seed) for seed in range(3)], [blank((1500,)) for _ in range(3)]
    table = np.array([[array.ctypes.data for array in side] for side in (sources, outs)])
    target.run(double, table)
    assert_equal(np.stack(outs), np.stack(sources) * 2)
    table[0, 1] = 64
    with pytest.raises(smalti.KernelFault, match="CPU memory"):
        target.run(double, table)


def test_layout_hints_leave_results_alone(target):
    @T.prim_func
    def turn(source: T.Tensor((96, 160), "float16"), out: T.Tensor((160, 96), "float16")):
        with T.Kernel(5, 3) as (col, row):
            swizzled, padded = T.alloc_shared((32, 32), "float16"), T.alloc_shared((32, 32), "float16")
            held = T.alloc_fragment((32, 32), "float16")
            T.use_swizzle(2)
            T.annotate_layout(
                {
                    swizzled: smalti.layout.make_swizzled_layout(swizzled),
                    padded: T.Layout((32, 32), lambda i, j: i * 33 + j),
                    held: T.Fragment((32, 32), forward_fn=lambda i, j: (j * 4 + i % 4, i // 4)),
                }
            )
            T.copy(source[row * 32, col * 32], swizzled)
            T.copy(swizzled, held)
            for i, j in T.Parallel(32, 32):
                padded[j, i] = held[i, j]
            T.copy(padded, out[col * 32, row * 32])

    source = normal((96, 160), "float16")
    assert_equal(target.run(turn, source), source.T)


def test_im2col(target):
    @T.prim_func
    def patches(image: T.Tensor((2, 7, 6, 16), "float16"), out: T.Tensor((24, 144), "float16")):
        with T.Kernel(2, 9) as (row, col):
            tile = T.alloc_shared((16, 16), "float16")
            T.im2col(image, tile, row, col, 3, 2, 1, 1)
            T.copy(tile, out[row * 16, col * 16])

    image = normal((2, 7, 6, 16), "float16")
    padded = np.pad(image, ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    assert_equal(target.run(patches, image), windows.transpose(0, 1, 2, 4, 5, 3).reshape(24, 144))


@pytest.mark.parametrize("scope", [*ALLOCATE, "global"])
def test_a_copy_onto_itself_reads_before_it_writes(target, scope):
    @T.prim_func
    def shift(values: T.Tensor((32, 64))):
        with T.Kernel(1):
            tile = values if scope == "global" else ALLOCATE[scope]((32, 64), "float32")
            if scope != "global":
                T.copy(values, tile)
            T.copy(tile[0:31, 0:56], tile[1:32, 8:64])
            if scope != "global":
                T.copy(tile, values)

    values = normal((32, 64))
    expected = values.copy()
    expected[1:, 8:] = values[:-1, :-8]
    target.run(shift, values)
    assert_equal(values, expected)


def test_a_safe_value_in_a_block_holds_only_there(target):
    @T.prim_func
    def padded(given: T.Tensor((5, 6), "int32"), out: T.Tensor((3, 8, 8), "int32")):
        with T.Kernel(1, threads=32):
            tiles = T.alloc_shared((3, 8, 8), "int32")
            with T.sblock("outer"):
                T.annotate_safe_value({given: -1})
                with T.sblock("inner"):
                    T.annotate_safe_value({given: -99})
                    T.copy(given[0, 0], tiles[0, :, :])
                for i, j in T.Parallel(8, 8):
                    tiles[1, i, j] = given[i, j]
            T.copy(given[0, 0], tiles[2, :, :])
            T.copy(tiles, out)

    given = integers((5, 6), "int32", 1, 50)
    expected = [np.pad(given, ((0, 3), (0, 2)), constant_values=value) for value in (-99, -1, 0)]
    assert_equal(target.run(padded, given), np.stack(expected))


@pytest.mark.parametrize("way", ["xor", "divided", "array", "indexed", "shifted", "updated"])
def test_a_slice_may_follow_from_the_thread_in_any_way(target, way):
    @T.prim_func
    def program(zero: T.Tensor(1, "int32"), out: T.Tensor((4, 160), "int32")):
        with T.Kernel(1, threads=128):
            thread, kept = T.get_thread_binding(), T.alloc_local(1, "int32")
            kept[0] = thread // 32
            updated = T.alloc_var("int32", zero[0] + thread // 32 - 1)
            updated += 1
            rows = {
                "updated": updated,
                "xor": thread // 32 ^ zero[0],
                "divided": thread // (zero[0] + 32),
                "array": kept[0],
                "indexed": kept[zero[0]],
                "shifted": (thread + zero[0]) >> 5,
            }
            T.fill(out[rows[way], :], 7)

    assert_equal(target.run(program, np.zeros(1, "int32")), np.full((4, 160), 7))


def test_threads_that_name_their_own_slices_copy_and_fill_them_whole(target):
    @T.prim_func
    def program(source: T.Tensor((8, 96), "int32"), order: T.Tensor(4, "int32"), out: T.Tensor((9, 96), "int32")):
        with T.Kernel(1, threads=128):
            tile, warp, thread = T.alloc_shared((9, 96), "int32"), T.get_warp_idx(), T.get_thread_binding()
            T.copy(source[order[warp], :], tile[warp, :])
            row = T.alloc_var("int32", 4 + warp)
            T.fill(tile[row, :], warp)
            if thread < 24:
                T.copy(source[7, thread * 4 : thread * 4 + 4], tile[8, thread * 4 : thread * 4 + 4])
            T.copy(tile, out)

    source, order = integers((8, 96), "int32"), np.array([5, 0, 6, 2], np.int32)
    assert_equal(target.run(program, source, order), np.vstack([source[order], np.indices((4, 96))[0], source[7]]))
