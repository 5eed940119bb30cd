"""Programs that say for themselves who does what, and when to wait."""

import numpy as np
import pytest
from conformance.data import assert_equal, integers, normal, wide

import smalti
import smalti.language as T


def operands(steps):
    return integers((128, 64 * steps), "float16", -4, 4), integers((64 * steps, 64), "float16", -4, 4)


@pytest.mark.needs("hopper")
@pytest.mark.parametrize(("steps", "consumers"), [(1, 1), (5, 1), (5, 2)])
def test_a_producer_feeds_consumers_through_a_ring(target, steps, consumers):
    depth = 64 * steps

    @T.prim_func
    def ring(
        left: T.Tensor((128, depth), "float16"), right: T.Tensor((depth, 64), "float16"), out: T.Tensor((128, 64))
    ):
        with T.Kernel(1, threads=128 * (consumers + 1)):
            lefts, rights = T.alloc_shared((2, 128, 64), "float16"), T.alloc_shared((2, 64, 64), "float16")
            total = T.alloc_fragment((128, 64), "float32")
            full, empty = T.alloc_barrier([128, 128]), T.alloc_barrier([128 * consumers] * 2)
            with T.ws(*range(consumers)):
                T.clear(total)
                for step in T.serial(steps):
                    T.barrier_wait(full[step % 2], step // 2 % 2)
                    T.wgmma_gemm(lefts[step % 2, :, :], rights[step % 2, :, :], total)
                    T.wait_wgmma(0)
                    T.barrier_arrive(empty[step % 2])
                T.copy(total, out)
            with T.ws(consumers):
                for step in T.serial(steps):
                    T.barrier_wait(empty[step % 2], (step // 2 + 1) % 2)
                    T.tma_copy(left[0, step * 64], lefts[step % 2, :, :], barrier=full[step % 2])
                    T.tma_copy(right[step * 64, 0], rights[step % 2, :, :], barrier=full[step % 2])
                    T.barrier_arrive(full[step % 2])

    left, right = operands(steps)
    assert_equal(target.run(ring, left, right), wide(left) @ wide(right))


@pytest.mark.needs("hopper")
def test_roles_inside_a_loop_with_plain_operations(target):
    @T.prim_func
    def turns(left: T.Tensor((128, 256), "float16"), right: T.Tensor((256, 64), "float16"), out: T.Tensor((128, 64))):
        with T.Kernel(1, threads=256):
            left_tile, right_tile = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((128, 64), "float32")
            ready, used = T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(0):
                T.clear(total)
            for step in T.serial(4):
                with T.ws(1):
                    T.barrier_wait(used, (step + 1) % 2)
                    T.tma_copy(left[0, step * 64], left_tile, barrier=ready)
                    T.tma_copy(right[step * 64, 0], right_tile, barrier=ready)
                    T.barrier_arrive(ready)
                with T.ws(0):
                    T.barrier_wait(ready, step % 2)
                    T.gemm(left_tile, right_tile, total)
                    T.barrier_arrive(used)
            with T.ws(0):
                T.copy(total, out)

    left, right = operands(4)
    assert_equal(target.run(turns, left, right), wide(left) @ wide(right))


@pytest.mark.needs("hopper")
def test_tma_in_and_out(target):
    @T.prim_func
    def double(values: T.Tensor((100, 64), "float16"), out: T.Tensor((100, 64), "float16")):
        with T.Kernel(2) as band:
            tile, arrived = T.alloc_shared((64, 64), "float16"), T.alloc_barrier(128)
            T.tma_copy(values[band * 64, 0], tile, barrier=arrived)
            T.barrier_arrive(arrived)
            T.barrier_wait(arrived, 0)
            for i, j in T.Parallel(64, 64):
                tile[i, j] += tile[i, j]
            T.fence_proxy_async()
            T.sync_threads()
            T.tma_copy(tile, out[band * 64, 0])
            T.tma_store_wait()

    values = normal((100, 64), "float16")
    assert_equal(target.run(double, values), values * 2)


@pytest.mark.needs("hopper")
def test_registers_move_between_roles(target):
    @T.prim_func
    def hand_over(values: T.Tensor((256,)), out: T.Tensor((256,))):
        with T.Kernel(1, threads=384):
            tile, ready = T.alloc_shared((256,), "float32"), T.alloc_barrier(128)
            if T.get_thread_binding() < 128:
                T.dec_max_nreg(24)
                T.copy(values, tile, disable_tma=True)
                T.barrier_arrive(ready)
            else:
                T.inc_max_nreg(240)
                T.barrier_wait(ready, 0)
                for i in T.Parallel(256):
                    out[i] = tile[255 - i]

    values = normal((256,))
    assert_equal(target.run(hand_over, values), values[::-1])


@pytest.mark.needs("async")
def test_double_buffering_with_cp_async(target):
    @T.prim_func
    def total(rows: T.Tensor((5, 8, 64)), out: T.Tensor((8, 64))):
        with T.Kernel(1):
            tiles, sums = T.alloc_shared((2, 8, 64), "float32"), T.alloc_fragment((8, 64), "float32")
            T.clear(sums)
            T.async_copy(rows[0, :, :], tiles[0, :, :])
            for step in T.serial(5):
                T.ptx_wait_group(0)
                T.sync_threads()
                if step < 4:
                    T.async_copy(rows[step + 1, :, :], tiles[(step + 1) % 2, :, :])
                for i, j in T.Parallel(8, 64):
                    sums[i, j] += tiles[step % 2, 7 - i, j]
            T.copy(sums, out)

    rows = integers((5, 8, 64), "float32")
    assert_equal(target.run(total, rows), rows.sum(0)[::-1])


@pytest.mark.needs("async")
def test_cp_async_by_pointers(target):
    @T.prim_func
    def gather(rows: T.Tensor((64, 8), "float16"), out: T.Tensor((64, 8), "float16")):
        with T.Kernel(1, threads=64):
            tile, thread = T.alloc_shared((64, 8), "float16"), T.get_thread_binding()
            T.ptx_cp_async(T.access_ptr(tile[thread, 0], "w", 8), T.access_ptr(rows[63 - thread, 0], "r", 8), 8)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            T.copy(tile, out)

    rows = normal((64, 8), "float16")
    assert_equal(target.run(gather, rows), rows[::-1])


def test_groups_of_threads_run_their_own_tile_operations(target):
    @T.prim_func
    def halves(values: T.Tensor((2, 8, 96)), out: T.Tensor((2, 8))):
        with T.Kernel(1, threads=256):
            for group in (0, 1):
                with T.ws(group):
                    tile, small = T.alloc_fragment((8, 96), "float32"), T.alloc_fragment((8,), "float32")
                    T.copy(values[group, :, :], tile)
                    (T.reduce_max if group else T.reduce_sum)(tile, small, dim=1)
                    T.copy(small, out[group, :])

    values = integers((2, 8, 96), "float32", -99, 99)
    assert_equal(target.run(halves, values), [values[0].sum(1), values[1].max(1)])


@pytest.mark.needs("waits")
def test_named_barriers_pass_a_buffer_back_and_forth(target):
    @T.prim_func
    def relay(rows: T.Tensor((3, 128)), out: T.Tensor((3, 128))):
        with T.Kernel(1, threads=256):
            slots, thread = T.alloc_shared((128,), "float32"), T.get_thread_binding()
            if thread < 128:
                for step in T.serial(3):
                    T.sync_threads(1, 256)
                    out[step, thread] = slots[127 - thread]
                    T.named_barrier_arrive(2, 256)
            else:
                for step in T.serial(3):
                    slots[thread - 128] = rows[step, thread - 128]
                    T.named_barrier_arrive(1, 256)
                    T.sync_threads(2, 256)

    rows = normal((3, 128))
    assert_equal(target.run(relay, rows), rows[:, ::-1])


@pytest.mark.needs("waits")
def test_blocks_meet_at_the_grids_barrier(target):
    @T.prim_func
    def rotate(between: T.Tensor((3, 32), "int32"), out: T.Tensor((3, 32), "int32")):
        with T.Kernel(3, threads=32) as block:
            for i in T.Parallel(32):
                between[block, i] = block * 32 + i
            T.sync_grid()
            T.copy(between[(block + 1) % 3, :], out[block, :])

    assert_equal(target.run(rotate)[1], np.roll(np.arange(96).reshape(3, 32), -1, 0))


def test_the_last_block_to_finish_sums_the_parts(target):
    @T.prim_func
    def total(values: T.Tensor((4,), "int32"), state: T.Tensor((6,), "int32")):
        with T.Kernel(4, threads=32) as block:
            if T.get_thread_binding() == 0:
                state[block] = values[block] * 2
                if T.atomic_add(state[4], 1, memory_order="acq_rel", return_prev=True) == 3:
                    state[5] = state[0] + state[1] + state[2] + state[3]

    values, state = integers((4,)), np.zeros(6, np.int32)
    target.run(total, values, state)
    assert_equal(state[5], 2 * values.sum())


@pytest.mark.needs("hopper")
@pytest.mark.parametrize(("columns", "signal"), [(64, "mbarrier"), (31, "mbarrier"), (64, "barrier")])
def test_each_block_of_a_cluster_sends_a_tile_to_the_next(target, columns, signal):
    @T.prim_func
    def ring(given: T.Tensor((8, 16, columns)), out: T.Tensor((8, 16, columns))):
        with T.Kernel(8, threads=256, cluster_dims=4) as block:
            own, received = T.alloc_shared((16, 64), "float32"), T.alloc_shared((16, 64), "float32")
            full, after = T.alloc_cluster_barrier([1]), (block + 1) % 4
            T.cluster_sync()
            with T.ws(1):
                T.copy(given[block, :, :], own[:, :columns])
                arrival = full[0] if signal == "mbarrier" else None
                T.copy_cluster(own[:, :columns], received[:, :columns], dst_block=after, remote_barrier=arrival)
            if signal == "mbarrier":
                T.mbarrier_wait_parity(full[0], 0)
            else:
                T.cluster_sync()
            T.copy(received[:, :columns], out[block, :, :])

    given = normal((8, 16, columns), "float32")
    assert_equal(target.run(ring, given), np.roll(given.reshape(2, 4, 16, columns), 1, axis=1).reshape(given.shape))


@pytest.mark.needs("hopper")
def test_a_block_may_be_sent_a_tile_before_it_has_started_or_while_it_uses_others(target):
    @T.prim_func
    def swap(given: T.Tensor((2, 32, 32), "int32"), out: T.Tensor((2, 32, 32), "int32")):
        with T.Kernel(2, threads=64, cluster_dims=2) as block:
            first, received = T.alloc_shared((32, 32), "int32"), T.alloc_shared((32, 32), "int32")
            turned = T.alloc_fragment((32, 32), "int32")
            T.copy(given[block, :, :], first)
            T.transpose(first, turned)
            T.copy_cluster(turned, received, dst_block=1 - block)
            T.cluster_sync()
            T.copy(received, out[block, :, :])

    given = integers((2, 32, 32), "int32")
    assert_equal(target.run(swap, given), given[::-1].transpose(0, 2, 1))


@pytest.mark.needs("hopper")
def test_rows_that_would_suit_ldmatrix_and_stmatrix_still_reach_the_other_block(target):
    @T.prim_func
    def swap(given: T.Tensor((2, 32)), out: T.Tensor((2, 2, 32))):
        with T.Kernel(2, threads=128, cluster_dims=2) as block:
            own, received = T.alloc_fragment((32,), "float32"), T.alloc_shared((32,), "float32")
            T.copy(given[block, :], own)
            T.copy_cluster(own, received, dst_block=1 - block)
            T.cluster_sum(own)
            T.copy(received, out[0, block, :])
            T.copy(own, out[1, block, :])

    given = normal((2, 32), "float32")
    assert_equal(target.run(swap, given), np.stack([given[::-1], given + given[::-1]]))
    assert smalti.lower(swap, target="cuda/sm_90a").kernel_source.count("*)sm_peer(") == 4


@pytest.mark.needs("hopper")
def test_the_blocks_of_a_mask_get_what_the_first_of_them_loads(target):
    @T.prim_func
    def shared_load(given: T.Tensor((8 * 16, 64), "float16"), out: T.Tensor((8 * 16, 64), "float16")):
        with T.Kernel(8, threads=128, cluster_dims=4) as block:
            tile = T.alloc_shared((16, 64), "float16")
            T.copy_cluster(given[block * 16, 0], tile, cluster_mask=0b1010)
            T.copy(tile, out[block * 16, 0])

    given = normal((8 * 16, 64), "float16")
    assert_equal(target.run(shared_load, given), given.reshape(8, 16, 64)[[0, 1, 2, 1, 4, 5, 6, 5]].reshape(-1, 64))
