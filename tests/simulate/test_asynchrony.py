"""cp.async, mbarriers, TMA and wgmma own their memory and registers from their issue until a wait covers them."""

import pytest
from numpy.testing import assert_array_equal
from simulate.faults import fault_of, numbers
from simulate.thread_ir import (
    BLOCK,
    THREAD,
    descriptor,
    get,
    give,
    here,
    lift,
    local,
    mbarriers,
    only,
    program,
    put,
    repeat,
    run,
    run_of,
    shared,
    spread,
    tensor,
    tensor_map,
    when,
    whole,
)

from smalti import ir
from smalti.ir import values

DATA, OUT, TILE = tensor("data", "int32", 128), tensor("out", "int32", 128), shared("tile", "int32", 128)
FULL = run_of(mbarriers("full"))
VALUES = numbers(128)


def _copy(row):
    return here(ir.AsyncMove(run_of(DATA, 32 * row + THREAD), run_of(TILE, 32 * row + THREAD)))  # there


@pytest.mark.parametrize("row", range(4))
@pytest.mark.parametrize("pending", range(4))
def test_a_wait_covers_all_but_the_latest_groups(pending, row):
    """The last copy is in no group."""
    groups = [(_copy(each), ir.Commit("copy")) for each in range(3)], _copy(3), ir.WaitGroup("copy", pending)
    lowered = program([DATA, OUT], groups, put(OUT, THREAD, get(TILE, 32 * row + THREAD)))  # here
    if row < 3 - pending:
        assert_array_equal(run(lowered, data=VALUES)["out"][:32], VALUES[32 * row :][:32])
    else:
        assert "asynchronous copy" in fault_of("race", lowered, data=VALUES).other_label


@pytest.mark.parametrize("between", [[ir.WaitGroup("copy")], [ir.Barrier()], [ir.Barrier(), ir.WaitGroup("copy")]])
def test_another_threads_copy_needs_its_wait_and_then_a_barrier(between):
    read = put(OUT, THREAD, get(TILE, 31 - THREAD))  # here
    fault_of("race", program([DATA, OUT], _copy(0), ir.Commit("copy"), between, read), data=VALUES)


def test_the_source_of_a_copy_is_in_use_too():
    fault_of("race", program([DATA], _copy(0), ir.Commit("copy"), put(DATA, THREAD, 0)), data=VALUES)  # here


def test_an_mbarrier_must_be_initialised_first():
    arrival = here(ir.Arrive(FULL))  # here
    fault_of("race", program([], arrival))
    fault_of("race", program([], only(0, here(ir.InitBarrier(FULL, 32))), arrival))  # there


def test_an_mbarrier_whose_bytes_were_reused():
    body = only(0, ir.InitBarrier(FULL, 32)), ir.Barrier(), put(TILE, THREAD, 1), ir.Barrier()
    lowered = program([], body, here(ir.Arrive(FULL)), offsets={FULL.buffer: 0, TILE: 0})  # here
    assert "overwritten" in fault_of("race", lowered).problem


def _loaded(*after, fence="barriers", start=0, corner=0):
    load = ir.TensorLoad(tensor_map(DATA, (128,), (64,)), (lift(corner),), run_of(TILE, start, 64), FULL)
    made = only(0, ir.InitBarrier(FULL, 1), [ir.Fence(fence)] if fence else []), ir.Barrier()
    issued = only(0, ir.ExpectTx(FULL, lift(256)), here(load), ir.Arrive(FULL))  # here or there
    return program([DATA, OUT], made, issued, after)


AWAIT = ir.MbarrierWait(FULL, lift(0))


@pytest.mark.parametrize("between", [[], [ir.Barrier()], [only(0, AWAIT)]])
def test_a_tma_load_must_be_awaited(between):
    read = put(OUT, THREAD, get(TILE, THREAD))  # here
    assert_array_equal(run(_loaded(AWAIT, read), data=VALUES)["out"][:32], VALUES[:32])
    assert "TMA load" in fault_of("race", _loaded(between, read, AWAIT), data=VALUES).other_label


def test_a_block_must_outlive_its_tma_loads():
    assert "may end" in fault_of("in flight", _loaded()).problem


def test_tma_needs_a_fence_after_an_mbarrier_is_made():
    run(_loaded(AWAIT, fence="proxy"))
    fault_of("fence", _loaded(AWAIT, fence=None))


def test_what_tma_needs_aligned():
    fault_of("alignment", _loaded(AWAIT, start=16))
    fault_of("alignment", _loaded(AWAIT, corner=2))
    fault_of("alignment", _loaded(AWAIT), data=numbers(132)[1:129])


def test_tma_stays_inside_the_tile_and_the_tensor():
    fault_of("bounds", _loaded(AWAIT, start=96))
    fault_of("bounds", _loaded(AWAIT), data=numbers(60))


def _stored(before, *after, corner=0):
    store = here(ir.TensorStore(tensor_map(OUT, (128,), (32,)), (lift(corner),), run_of(TILE, 0, 32)))  # here or there
    filled = put(TILE, THREAD, get(DATA, THREAD))  # there
    return program([DATA, OUT], filled, before, only(0, store, ir.Commit("store")), after)


FENCED, DRAINED = (ir.Fence("proxy"), ir.Barrier()), ir.WaitGroup("store")


@pytest.mark.parametrize(
    ("before", "kind"),
    [
        (FENCED, None),
        ((ir.Fence("proxy"), ir.Barrier("warp")), None),
        ((ir.Barrier(), only(0, ir.Fence("proxy"))), None),
        ((ir.Barrier(),), "fence"),
        ((only(0, ir.Fence("proxy")), ir.Barrier()), "fence"),
        ((ir.Fence("proxy"),), "race"),
    ],
)
def test_a_tma_store_needs_a_proxy_fence_and_a_barrier(before, kind):
    if kind:
        assert "# there" in fault_of(kind, _stored(before, DRAINED), data=VALUES).other.text
    else:
        assert_array_equal(run(_stored(before, DRAINED), data=VALUES)["out"][:32], VALUES[:32])


def test_a_tile_is_in_use_until_its_store_has_read_it():
    reused = put(TILE, THREAD, 0)  # here
    run(_stored(FENCED, DRAINED, ir.Barrier(), reused))
    fault_of("race", _stored(FENCED, ir.Barrier(), reused, DRAINED))
    fault_of("race", _stored(FENCED, DRAINED, reused))
    fault_of("in flight", _stored(FENCED))


def test_a_stores_wait_does_not_say_that_the_bytes_have_landed():
    fault_of("race", _stored(FENCED, DRAINED, ir.Barrier(), put(DATA, THREAD, get(OUT, THREAD))))  # here


def test_a_tma_store_cannot_start_before_the_tensor():
    fault_of("bounds", _stored(FENCED, DRAINED, corner=-4))


def test_a_tma_store_that_ends_in_mid_piece_overruns_its_tensor():
    store = here(ir.TensorStore(tensor_map(OUT, (30,), (32,)), (lift(0),), run_of(TILE, 0, 32)))  # here
    stored = program([OUT], put(TILE, THREAD, 1), FENCED, only(0, store, ir.Commit("store"), DRAINED))
    fault_of("bounds", stored, out=numbers(30))


def test_a_tma_store_of_unwritten_bytes_matters_only_inside_the_tensor():
    def stored(corner):
        store = here(ir.TensorStore(tensor_map(OUT, (128,), (64,)), (lift(corner),), run_of(TILE, 0, 64)))  # here
        return program([OUT], put(TILE, THREAD, 1), FENCED, only(0, store, ir.Commit("store"), DRAINED))

    assert run(stored(96))["out"][96:].tolist() == [1] * 32
    fault_of("unwritten", stored(92))


def test_a_block_must_outlive_its_peers_arrivals():
    def signalling(*after):
        made = only(0, ir.InitBarrier(FULL, 1), ir.Fence("barriers")), ir.Barrier("cluster")
        arrival = only(0, here(ir.Arrive(FULL, 1 - BLOCK % 2)))  # here
        return program([], made, arrival, after, blocks=2, cluster=(2, 1, 1))

    run(signalling(AWAIT))
    run(signalling(ir.Barrier("cluster")))
    fault_of("in flight", signalling())


ONES, SUMS = tensor("ones", "float16", 1024), tensor("sums", "float32", 512)
OPERAND = shared("operand", "float16", 1024)
TOTAL, HELD = local("total", "float32", 4), local("held", "float16", 8)
COMMIT, WAIT, REGISTER_FENCE = ir.Commit("gemm"), ir.WaitGroup("gemm"), ir.Fence("gemm")


def _product(*after, before=(*FENCED, REGISTER_FENCE), threads=128):
    product = here(ir.Wgmma(whole(HELD), descriptor(OPERAND, 0, 32, 16, 256), whole(TOTAL), ir.TRUE))  # here or there
    filled = spread(ONES, OPERAND, threads)  # there
    cleared = repeat(8, lambda i: put(HELD, i, 2)), repeat(4, lambda i: put(TOTAL, i, 1))
    return program([ONES, SUMS], filled, cleared, before, product, after, threads=threads)


def test_a_product_that_is_awaited():
    assert_array_equal(run(_product(COMMIT, WAIT, give(TOTAL, SUMS)))["sums"], 1 + 16 * 2 * -77)


@pytest.mark.parametrize("between", [[], [COMMIT], [WAIT], [COMMIT, ir.WaitGroup("gemm", 1)], [COMMIT, ir.Barrier()]])
@pytest.mark.parametrize("use", ["read total", "write total", "write operand"])
def test_registers_in_flight(use, between):
    access = give(TOTAL, SUMS) if use == "read total" else put(HELD if "operand" in use else TOTAL, 3, 0)  # here
    assert "there" in fault_of("in flight", _product(between, access, COMMIT, WAIT)).other.text


def test_an_operand_in_registers_may_be_read_in_flight():
    assert run(_product(COMMIT, put(SUMS, THREAD, get(HELD, 0)), WAIT))["sums"][0] == 2


def test_a_shared_operand_in_flight():
    overwritten = put(OPERAND, THREAD, 0)  # here
    run(_product(COMMIT, WAIT, overwritten))
    assert "wgmma" in fault_of("race", _product(COMMIT, ir.Barrier(), overwritten, WAIT)).other_label


def test_one_warpgroups_wait_does_not_cover_anothers_product():
    overwritten = only(0, put(OPERAND, 0, 0))  # here
    run(_product(COMMIT, WAIT, ir.Barrier(), overwritten, threads=256))
    assert "warpgroup 1" in fault_of("race", _product(COMMIT, WAIT, overwritten, threads=256)).other_label


def test_a_product_needs_both_fences():
    assert "proxy" in fault_of("fence", _product(COMMIT, WAIT, before=(ir.Barrier(), REGISTER_FENCE))).problem
    assert "wgmma fence" in fault_of("fence", _product(COMMIT, WAIT, before=FENCED)).problem
    late = *FENCED, REGISTER_FENCE, put(TOTAL, 0, 5)
    assert "total" in fault_of("fence", _product(COMMIT, WAIT, before=late)).problem


def test_a_product_needs_its_whole_warpgroup():
    gone = when(values.less(THREAD, 32), ir.Jump("return"))
    fault_of("instruction", _product(COMMIT, WAIT, before=(*FENCED, REGISTER_FENCE, gone)))
