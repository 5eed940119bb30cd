"""What layouts and lowering make of plain loops: the results are right, and the costly instructions are not there."""

import numpy as np
import pytest
from compiler.lowered import CPU, GPU, HOPPER, INTERPRET, applied, on
from conformance.data import assert_equal, integers, wide
from conformance.targets import blank

import smalti
import smalti.language as T
from smalti import ir
from smalti.compiler import pipeline
from smalti.ir import walk


def lowered(program):
    return pipeline.lower(program, "sm_90a", {}).program.kernels


def in_loops(program, kind):
    """The statements of a kind in the serial loops of the thread IR."""
    loops = [loop for loop in walk.find(lowered(program)[0].body, ir.For) if loop.var.name == "step"]
    assert loops
    return walk.find(loops, kind)


def single_accesses(program):
    """The elements of memory that are read or written one at a time."""
    steps = (step for step in walk.statements(lowered(program)[0].body) if not isinstance(step, ir.Move))
    regions = (region for step in steps for side in walk.own_effects(step) for region in side)
    return [region for region in regions if region.buffer.scope != "local" and region.extents == (1,)]


@on(HOPPER, GPU)
def test_a_reducer_adds_privately_until_it_is_finalised(target):
    @T.prim_func
    def gram(x: T.Tensor((3, 1024)), out: T.Tensor((3, 3))):
        with T.Kernel(1, threads=64):
            total = T.alloc_reducer((3, 3), "float32")
            T.fill(total, 1)
            for step in T.serial(4):
                for p in T.serial(3):
                    for q in T.serial(3):
                        for j in T.Parallel(256):
                            total[p, q] += x[p, step * 256 + j] * x[q, step * 256 + j]
            T.finalize_reducer(total)
            T.copy(total, out)

    x = integers((3, 1024), "float32")
    assert_equal(target.run(gram, x), x @ x.T + 1)
    assert not in_loops(gram, ir.Shuffle) + in_loops(gram, ir.Barrier)


@on(HOPPER, GPU)
def test_a_total_that_the_loop_looks_at_is_complete_in_each_step(target):
    @T.prim_func
    def running(x: T.Tensor((4, 8, 64)), out: T.Tensor((4, 8))):
        with T.Kernel(1, threads=64):
            tile, total = T.alloc_fragment((8, 64), "float32"), T.alloc_fragment(8, "float32")
            T.clear(total)
            for step in T.serial(4):
                T.copy(x[step, 0, 0], tile)
                T.reduce_sum(tile, total, clear=False)
                T.copy(total, out[step, :])

    x = integers((4, 8, 64), "float32")
    assert_equal(target.run(running, x), x.sum(2).cumsum(0))


@on(HOPPER, GPU)
@pytest.mark.parametrize("start", [0, 2])
def test_fragments_too_large_for_registers_are_never_held(target, start):
    @T.prim_func
    def dots(x: T.Tensor((2, 16, 256)), out: T.Tensor((16,))):
        with T.Kernel(1, threads=32):
            tile, parts, total = (T.alloc_fragment(shape, "float32") for shape in ((16, 256), (16, 256), 16))
            T.fill(parts, start)
            for step in T.serial(2):
                T.copy(x[step, 0, 0], tile)
                for i, j in T.Parallel(16, 256):
                    parts[i, j] += tile[i, j] * tile[i, j]
            T.reduce_sum(parts, total)
            T.copy(total, out)

    x = integers((2, 16, 256), "float32")
    assert_equal(target.run(dots, x), (x * x).sum((0, 2)) + 256 * start)
    largest = max(each.count for each in walk.buffers(lowered(dots)[0].body) if each.scope == "local")
    assert "forwarding" in applied(dots) and (largest == 128 if start else largest <= 16)


@on(HOPPER, GPU)
def test_a_fragment_is_laid_out_for_the_loop_that_runs_most(target):
    @T.prim_func
    def strips(x: T.Tensor((16, 64)), out: T.Tensor((16, 4))):
        with T.Kernel(1, threads=64):
            tile, sums = T.alloc_fragment((16, 64), "float32"), T.alloc_fragment((16, 4), "float32")
            T.clear(sums)
            T.copy(x, tile)
            for step in T.serial(16):
                for i, j in T.Parallel(16, 4):
                    sums[i, j] += tile[i, step * 4 + j]
            T.copy(sums, out)

    x = integers((16, 64), "float32")
    assert_equal(target.run(strips, x), x.reshape(16, 16, 4).sum(1))
    assert lowered(strips)[0].shared_bytes == 0


@on(HOPPER, GPU)
def test_only_a_chosen_row_goes_through_shared_memory(target):
    @T.prim_func
    def eliminate(x: T.Tensor((32, 32), "int32"), pivots: T.Tensor((3,), "int32"), out: T.Tensor((32, 32), "int32")):
        with T.Kernel(1, threads=64):
            tile, other = T.alloc_fragment((32, 32), "int32"), T.alloc_fragment((32, 32), "int32")
            T.copy(x, tile)
            for step in T.serial(3):
                pivot = pivots[step]
                for i, j in T.Parallel(32, 32):
                    other[i, j] = tile[i, j] - tile[pivot, i]
                T.copy(other, tile)
                for j in T.Parallel(32):
                    tile[pivot, j] += j
            T.copy(tile, out)

    x, pivots = integers((32, 32)), np.array([5, 31, 0], np.int32)
    expected = x.copy()
    for pivot in pivots:
        expected -= expected[pivot][:, None].copy()
        expected[pivot] += np.arange(32, dtype=np.int32)
    assert_equal(target.run(eliminate, x, pivots), expected)
    assert lowered(eliminate)[0].shared_bytes <= 256


@on(HOPPER, GPU)
@pytest.mark.parametrize(("way", "dtype"), [("direct", "int8"), ("shared", "float16"), ("fragment", "bfloat16")])
def test_a_transpose_moves_vectors_however_it_is_written(target, way, dtype):
    @T.prim_func
    def transpose(x: T.Tensor((64, 128), dtype), out: T.Tensor((128, 64), dtype)):
        with T.Kernel(1, threads=128):
            tile = x if way == "direct" else getattr(T, f"alloc_{way}")((64, 128), dtype)
            if way != "direct":
                T.copy(x, tile)
            for i, j in T.Parallel(64, 128):
                out[j, i] = tile[i, j]

    x = integers((64, 128), dtype, -100, 100)
    assert_equal(target.run(transpose, x), x.T)
    assert not single_accesses(transpose)


@on(HOPPER, GPU)
def test_the_vectors_of_a_fragment_divide_it(target):
    @T.prim_func
    def double(x: T.Tensor((1280,), "float16"), out: T.Tensor((1280,), "float16")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment(1280, "float32")
            T.clear(tile)
            for j in T.Parallel(1280):
                tile[j] += x[j]
            T.copy(tile, out)

    x = integers((1280,), "float16")
    assert_equal(target.run(double, x), x)
    assert not walk.contains(lowered(double)[0].body, ir.If)
    assert {move.source.extents for move in walk.find(lowered(double)[0].body, ir.Move)} == {(4,)}


@on(HOPPER, GPU)
def test_what_is_assumed_needs_no_guard_and_is_still_checked(target):
    rows, columns = T.dynamic("rows, columns")

    @T.prim_func
    def gather(x: T.Tensor((rows, columns)), order: T.Tensor((rows,), "int32"), out: T.Tensor((rows, columns))):
        with T.Kernel(T.ceildiv(columns, 128), rows, threads=32) as (part, row):
            T.assume(columns % 128 == 0)
            source = order[row]
            T.assume(0 <= source < rows)
            for j in T.Parallel(128):
                out[row, part * 128 + j] = x[source, part * 128 + j]

    x, order, kernel = integers((3, 256), "float32"), np.array([2, 0, 2], np.int32), target.compile(gather)
    target.call(kernel, x, order, out := blank((3, 256)))
    assert_equal(out, wide(x)[order])
    (only,) = lowered(gather)
    assert not walk.contains(only.body, ir.If)
    with pytest.raises(smalti.SmaltiError, match="assumes"):
        target.call(kernel, x[:, :100].copy(), order, blank((3, 100)))


@on(HOPPER, GPU)
@pytest.mark.parametrize("stride", [256, 254])
def test_an_offset_in_a_variable_keeps_its_factors(target, stride):
    @T.prim_func
    def strided(x: T.Tensor(1024), skips: T.Tensor(3, "int32"), out: T.Tensor((3, 256))):
        with T.Kernel(1, threads=64):
            offset = T.alloc_var("int32", 0)
            for step in T.serial(3):
                T.copy(x[offset], out[step, :])
                offset = offset + T.min(skips[step], 1) * stride

    x, skips = integers(1024, "float32"), np.array([1, 0, 5], "int32")
    assert_equal(target.run(strided, x, skips), np.stack([x[at : at + 256] for at in (0, stride, stride)]))
    loads = [move.source for move in in_loops(strided, ir.Move) if move.source.buffer.name == "x"]
    assert {each.extents for each in loads} == {(4,) if stride == 256 else (2,)}


@on(HOPPER, GPU)
@pytest.mark.parametrize("is_private", [True, False])
def test_steps_that_share_an_element_update_it_in_its_holders_register_if_they_can(target, is_private):
    @T.prim_func
    def peaks(x: T.Tensor((16, 128)), out: T.Tensor(64)):
        with T.Kernel(1, threads=64):
            tile, peak = T.alloc_fragment((16, 128), "float32"), T.alloc_fragment(64, "float32")
            layouts = {
                tile: T.Fragment((16, 128), forward_fn=lambda i, j: (i % 2 * 32 + j // 4, i // 2 * 4 + j % 4)),
                peak: T.Fragment((64,), forward_fn=lambda i: (i if is_private else i % 2 * 32 + i // 2, 0)),
            }
            T.annotate_layout(layouts)
            T.copy(x, tile)
            T.fill(peak, -1)
            for i, j in T.Parallel(16, 128):
                peak[i % 2 * 32 + j // 4] = T.max(peak[i % 2 * 32 + j // 4], tile[i, j])
            T.copy(peak, out)

    x = integers((16, 128), "float32", -100, 100)
    assert_equal(target.run(peaks, x), x.reshape(8, 64, 4).max((0, 2), initial=-1))
    assert not (is_private and walk.contains(lowered(peaks)[0].body, ir.Atomic))


@on(HOPPER, GPU)
def test_a_long_vector_that_all_threads_walk_along_is_read_in_shared_memory(target):
    @T.prim_func
    def product(x: T.Tensor(300), w: T.Tensor((300, 64)), out: T.Tensor(64)):
        with T.Kernel(1, threads=64):
            held, total = T.alloc_fragment(300, "float32"), T.alloc_fragment(64, "float32")
            T.copy(x, held)
            T.clear(total)
            for step in T.serial(300):
                for j in T.Parallel(64):
                    total[j] += held[step] * w[step, j]
            T.copy(total, out)

    x, w = integers(300, "float32"), integers((300, 64), "float32")
    assert_equal(target.run(product, x, w), x @ w)
    assert max(each.count for each in walk.buffers(lowered(product)[0].body) if each.scope == "local") < 32


@on(HOPPER, GPU)
def test_a_remainder_that_is_written_with_a_quotient_needs_no_guard_and_no_barrier(target):
    @T.prim_func
    def halves(x: T.Tensor((8, 16)), out: T.Tensor((8, 16))):
        with T.Kernel(1, threads=32):
            column = T.get_thread_binding() // 2
            half = T.get_thread_binding() - column * 2
            for step in T.serial(4):
                out[half * 4 + step, column] = x[half * 4 + step, column]

    x = integers((8, 16), "float32")
    assert_equal(target.run(halves, x), x)
    assert not walk.contains(lowered(halves)[0].body, ir.Barrier, ir.If)


@on(HOPPER, GPU)
def test_operands_in_fragments_are_not_sent_through_shared_memory_in_each_step(target):
    @T.prim_func
    def product(a: T.Tensor((16, 96), "float16"), b: T.Tensor((32, 32), "float16"), out: T.Tensor((16, 32))):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_fragment((16, 32), "float16"), T.alloc_fragment((32, 32), "float16")
            total = T.alloc_fragment((16, 32), "float32")
            T.copy(b, right)
            T.clear(total)
            for step in T.serial(3):
                T.copy(a[0, step * 32], left)
                T.gemm(left, right, total)
            T.copy(total, out)

    a, b = integers((16, 96), "float16"), integers((32, 32), "float16")
    assert_equal(target.run(product, a, b), wide(a) @ np.tile(wide(b), (3, 1)))
    assert not in_loops(product, ir.Barrier)


@on(INTERPRET, CPU, HOPPER, GPU)
def test_steps_that_update_one_element_of_a_fragment_make_a_reduction(target):
    @T.prim_func
    def sums(x: T.Tensor((2, 6, 4, 20)), out: T.Tensor((2, 4, 6)), peak: T.Tensor(1)):
        with T.Kernel(1, threads=64):
            total, top = T.alloc_fragment((2, 4, 6), "float32"), T.alloc_fragment(1, "float32")
            T.fill(total, 1)
            T.fill(top, -100)
            for step in T.serial(2):
                for i, j, k in T.Parallel(6, 4, 20):
                    total[step, j, i] = total[step, j, i] + x[step, i, j, k] * 2
                    if k != 3:
                        top[0] = T.max(top[0], x[step, i, j, k])
            T.copy(total, out)
            T.copy(top, peak)

    x = integers((2, 6, 4, 20), "float32")
    x[..., 3] += 50
    out, peak = blank((2, 4, 6)), blank((1,))
    target.call(target.compile(sums), x, out, peak)
    assert_equal(out, 1 + 2 * x.sum(3).transpose(0, 2, 1))
    assert peak[0] == np.delete(x, 3, 3).max()
    assert not walk.contains(lowered(sums)[0].body, ir.Atomic)


def test_a_step_that_looks_at_such_a_total_is_refused():
    @T.prim_func
    def running(x: T.Tensor((8, 8)), out: T.Tensor((8, 8))):
        with T.Kernel(1):
            total = T.alloc_fragment(8, "float32")
            T.clear(total)
            for i, j in T.Parallel(8, 8):
                total[i] += x[i, j]
                out[i, j] = total[i]

    with pytest.raises(smalti.CompileError, match="write the same element of total"):
        smalti.compile(running)


@on(HOPPER, GPU)
@pytest.mark.parametrize("along_rows", [True, False])
def test_a_tile_of_narrow_panels_is_swizzled_only_if_that_spreads_its_reads(target, along_rows):
    kept, summed = (24, 32) if along_rows else (32, 24)

    @T.prim_func
    def sums(x: T.Tensor((128, 24)), out: T.Tensor(kept)):
        with T.Kernel(1, threads=32):
            tile, total = T.alloc_shared((32, 24), "float32"), T.alloc_fragment(kept, "float32")
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(x[step * 32, 0], tile)
                for j in T.Parallel(kept):
                    for k in T.serial(summed):
                        total[j] += tile[k, j] if along_rows else tile[j, k]
            T.copy(total, out)

    x, seen = integers((128, 24), "float32"), {}
    assert_equal(target.run(sums, x), x.reshape(4, 32, 24).sum((0, 2 - along_rows)))
    pipeline.lower(sums, "sm_90a", {}, seen.__setitem__)
    (layout,) = (each for buffer, each in seen["assign_layouts"].layouts.items() if buffer.name == "tile")
    assert layout.swizzle == (0 if along_rows else 32)


@on(HOPPER, GPU)
@pytest.mark.parametrize("start", ["loaded once", "moving", "another"])
def test_threads_that_walk_from_a_loaded_start_need_no_barrier_unless_it_changes(target, start):
    @T.prim_func
    def walk_from(starts: T.Tensor(3, "int32"), out: T.Tensor(300, "int32")):
        with T.Kernel(1, threads=64):
            first, thread = starts[0], T.get_thread_binding()
            for step in T.serial(3):
                origin = starts[step] if start == "moving" else first
                for n in T.serial(T.ceildiv(200 - origin - thread, 64)):
                    out[origin + n * 64 + thread] += step + 1
            last = starts[1] if start == "another" else first
            out[last + thread] *= 2

    starts, out, expected = np.int32([3, 40, 77]), np.ones(300, np.int32), np.ones(300, np.int32)
    for step in range(3):
        expected[starts[step if start == "moving" else 0] : 200] += step + 1
    expected[starts[int(start == "another")] :][:64] *= 2
    target.run(walk_from, starts, out)
    assert_equal(out, expected)
    assert bool(walk.find(lowered(walk_from)[0].body, ir.Barrier)) == (start != "loaded once")
    assert bool(in_loops(walk_from, ir.Barrier)) == (start == "moving")


@on(HOPPER, GPU)
@pytest.mark.parametrize("scope", ["shared", "global"])
@pytest.mark.parametrize("place", ["by bin", "past a start", "halved", "whatever the bin"])
def test_a_compaction_has_no_barrier_in_its_loop_unless_its_places_may_meet(target, scope, place):
    @T.prim_func
    def compact(x: T.Tensor(200, "int32"), counts: T.Tensor(2, "int32"), out: T.Tensor((2, 210), "int32")):
        with T.Kernel(1, threads=64):
            count = T.alloc_shared(2, "int32") if scope == "shared" else counts
            starts, slot = T.alloc_shared(1, "int32"), T.alloc_local(1, "int32")
            if scope == "shared":
                T.clear(count)
            starts[0] = 5
            start = starts[0]
            for step in T.serial(T.get_thread_binding(), 200, 64):
                value = x[step]
                if value >= 0:
                    kind = value % 2 if "bin" in place else 0
                    slot[0] = start + T.atomic_add(count[kind], 1, return_prev=True)
                    if place in ("by bin", "past a start"):
                        out[kind, slot[0]] = value
                    else:
                        out[0, slot[0] // 2 if place == "halved" else slot[0]] = 1

    is_apart = place in ("by bin", "past a start")
    loops = walk.find(lowered(compact)[0].body, ir.While) + walk.find(lowered(compact)[0].body, ir.For)
    assert walk.contains(loops, ir.Barrier) != is_apart
    x, out = integers(200, "int32", -50, 50), np.full((2, 210), -1, np.int32)
    target.run(compact, x, np.zeros(2, np.int32), out)
    for kind, row in enumerate(out) if is_apart else ():
        kept = x[(x >= 0) & (x % 2 * (place == "by bin") == kind)]
        assert_equal(np.sort(row[5 : 5 + len(kept)]), np.sort(kept))
        assert (row >= 0).sum() == len(kept)


@on(HOPPER, GPU)
@pytest.mark.parametrize("is_held", [False, True])
def test_tickets_from_before_and_after_a_reset_keep_their_order(target, is_held):
    @T.prim_func
    def twice(out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            count = T.alloc_shared(1, "int32")
            count[0] = 0
            first = T.atomic_add(count[0], 1, return_prev=True)
            if not is_held:
                out[first] = 1
            count[0] = 0
            second = T.atomic_add(count[0], 1, return_prev=True)
            if is_held:
                out[first] = 1
            out[second] = 2

    assert_equal(target.run(twice), np.full(64, 2, np.int32))
    steps = walk.statements(lowered(twice)[0].body)
    order = [x for x in steps if isinstance(x, ir.Barrier) or (isinstance(x, ir.Store) and x.buffer.scope == "global")]
    stores = [position for position, step in enumerate(order) if isinstance(step, ir.Store)]
    assert stores[1] > stores[0] + 1


def test_neighbouring_lanes_read_neighbouring_elements_of_rows_that_may_not_be_aligned():
    width, found = T.dynamic("width"), {}

    @T.prim_func
    def row_sums(x: T.Tensor((8, width), "bfloat16"), out: T.Tensor((8,))):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_fragment((8, 256), "float32"), T.alloc_fragment(8, "float32")
            T.copy(x[0, 0], tile)
            T.reduce_sum(tile, total, dim=1)
            T.copy(total, out)

    pipeline.lower(row_sums, "sm_90a", {"smalti.alignment": False}, found.__setitem__)
    (layout,) = (layout for tile, layout in found["assign_layouts"].layouts.items() if tile.name == "tile")
    assert layout.thread_of((np.zeros(64, int), np.arange(64))).tolist() == [*range(32)] * 2


@on(HOPPER, GPU)
@pytest.mark.parametrize("is_turned", [False, True])
def test_tiles_that_values_only_pass_through_are_bypassed(target, is_turned):
    @T.prim_func
    def centre(x: T.Tensor((40, 64), "float16"), out: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            staged, held = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            top = T.alloc_fragment(64, "float32")
            T.copy(x[0, 0], staged)
            for i, j in T.Parallel(64, 64):
                held[i, j] = staged[j, i] if is_turned else staged[i, j]
            T.reduce_max(held, top, dim=1)
            for i, j in T.Parallel(64, 64):
                staged[i, j] = held[i, j] - top[i]
            T.copy(staged, out)

    x = integers((40, 64), "float16", -100, 100)
    padded = np.pad(x, ((0, 24), (0, 0))).T if is_turned else np.pad(x, ((0, 24), (0, 0)))
    assert_equal(target.run(centre, x), padded - padded.max(1, keepdims=True))
    assert lowered(centre)[0].shared_bytes // 8192 == is_turned


@on(HOPPER, GPU)
@pytest.mark.parametrize("has_barrier", [False, True])
def test_a_kernel_that_only_streams_gets_fewer_threads(target, has_barrier):
    size = T.dynamic("size")

    @T.prim_func
    def double(x: T.Tensor((size,), "float16"), out: T.Tensor((size,), "float16")):
        with T.Kernel(T.ceildiv(size, 1024), threads=256) as block:
            for i in T.Parallel(1024):
                out[block * 1024 + i] = x[block * 1024 + i] * 2
            if has_barrier:
                T.sync_threads()

    x, out = integers((2504,), "float16", -100, 100), blank((2504,), "float16")
    target.run(double, x, out)
    assert_equal(out, x * 2)
    assert lowered(double)[0].threads == (256 if has_barrier else 64)


@on(HOPPER, GPU)
@pytest.mark.parametrize("back", [0, 1])
def test_updates_in_place_load_ahead_unless_a_step_reads_an_earlier_ones_result(target, back):
    @T.prim_func
    def accumulate(x: T.Tensor((9, 256), "int32"), total: T.Tensor((9, 256), "int32")):
        with T.Kernel(1, threads=128):
            for step in T.serial(1, 9):
                for j in T.Parallel(256):
                    total[step, j] = total[step - back, j] + x[step, j]

    x, total = integers((9, 256), "int32", -100, 100), integers((9, 256), "int32", -50, 50)
    expected = np.vstack([total[:1], np.cumsum(x[1:], 0) + total[0] if back else x[1:] + total[1:]])
    target.run(accumulate, x, total)
    assert_equal(total, expected)
    assert ("total_ahead" in {buffer.name for buffer in walk.buffers(lowered(accumulate)[0].body)}) == (not back)


@on(HOPPER, GPU)
def test_one_thread_stores_an_element_that_all_hold_from_its_own_register(target):
    @T.prim_func
    def scale(x: T.Tensor((32,)), first: T.Tensor((1,)), out: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            factor = T.alloc_fragment(1, "float32")
            factor[0] = x[0] + 1
            if T.get_thread_binding() == 0:
                first[0] = factor[0]
            for i in T.Parallel(32):
                out[i] = x[i] * factor[0]

    x = integers((32,), "float32", -100, 100)
    first, out = target.run(scale, x)
    assert_equal(first, x[:1] + 1)
    assert_equal(out, x * (x[0] + 1))
    assert lowered(scale)[0].shared_bytes == 0


@on(INTERPRET, HOPPER, GPU)
@pytest.mark.parametrize("size", [3, 9])
def test_a_tiny_reducer_at_a_computed_index_needs_no_atomics(target, size):
    @T.prim_func
    def classes(x: T.Tensor((32, 24)), out: T.Tensor((size,))):
        with T.Kernel(1, threads=128):
            total = T.alloc_reducer(size, "float32")
            T.clear(total)
            for i, j in T.Parallel(32, 24):
                total[T.min(size - 1, j // 2)] += x[i, j]
            T.finalize_reducer(total)
            T.copy(total, out)

    x = integers((32, 24), "float32", -100, 100)
    assert_equal(target.run(classes, x), np.bincount(np.minimum(size - 1, np.arange(24) // 2), x.sum(0)))
    assert walk.contains(lowered(classes)[0].body, ir.Atomic) == (size > 4)


@on(HOPPER, GPU)
@pytest.mark.parametrize("moves", [False, True])
def test_the_first_lanes_of_warps_need_no_barrier_between_their_own_rows(target, moves):
    @T.prim_func
    def number(out: T.Tensor((4, 8), "int32")):
        with T.Kernel(1, threads=128):
            warp, lane = T.get_thread_binding() // 32, T.get_thread_binding() % 32
            for step in T.serial(8):
                if lane == 0:
                    out[warp, step] = step
                if lane == int(moves):
                    out[warp, step] += warp

    assert_equal(target.run(number), np.arange(8) + np.arange(4)[:, None])
    assert bool(in_loops(number, ir.Barrier)) == moves


@on(HOPPER, GPU)
def test_steps_that_hand_a_value_on_still_move_vectors(target):
    @T.prim_func
    def running(x: T.Tensor((32, 8), "int16"), out: T.Tensor((32, 8), "int16")):
        with T.Kernel(1, threads=32):
            count = T.alloc_var("int16", init=0)
            for i, j in T.Parallel(32, 8):
                count += 1
                out[i, j] = T.if_then_else(count > 0, x[i, j] * 2, 0)

    x = integers((32, 8), "int16", -100, 100)
    assert_equal(target.run(running, x), x * 2)
    assert not single_accesses(running)


@on(HOPPER, GPU)
def test_the_three_stores_of_a_step_stay_together(target):
    @T.prim_func
    def spread(x: T.Tensor((512,), "int32"), out: T.Tensor((512 * 3,), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(512):
                for part in T.serial(3):
                    out[i * 3 + part] = x[i] + part

    x = integers((512,), "int32", -100, 100)
    assert_equal(target.run(spread, x), (x[:, None] + np.arange(3)).ravel())
    assert {fence.kind for fence in walk.find(lowered(spread)[0].body, ir.Fence)} == {"code"}
