"""Each way to order two accesses is enough, and without it the simulator names both."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from simulate.faults import fault_of, numbers
from simulate.thread_ir import (
    BLOCK,
    LANE,
    THREAD,
    get,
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
    tensor,
    view,
    when,
)

from smalti import ir
from smalti.ir import dtypes, index, values

DATA, OUT, TILE = tensor("data", "int32", 128), tensor("out", "int32", 128), shared("tile", "int32", 128)
FLAG = tensor("flag", "int32", 1)
READY = run_of(mbarriers("ready"))
VALUES = numbers(128)

# How each orders, and the largest XOR of two thread numbers that it covers.
ORDERS = {
    "nothing": ((), 0),
    "fence": (ir.Fence("block"), 0),
    "warp": (ir.Barrier("warp"), 31),
    "named": (ir.Barrier(name=1 + THREAD // 64, threads=64), 63),
    "block": (ir.Barrier(), 127),
    "mbarrier": ((ir.Arrive(READY), ir.MbarrierWait(READY, lift(0))), 127),
}


@pytest.mark.parametrize("distance", [0, 1, 32, 64])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("hazard", ["write, read", "read, write", "write, write"])
@pytest.mark.parametrize("cells", [TILE, DATA], ids=["shared", "global"])
def test_two_accesses(cells, hazard, order, distance):
    other, (between, reach) = index.xor(THREAD, lift(distance)), ORDERS[order]
    earlier = put(cells, THREAD, 1000) if hazard[0] == "w" else put(OUT, THREAD, get(cells, THREAD))  # there
    later = put(cells, other, 2000) if hazard[-1] == "e" else put(OUT, THREAD, get(cells, other))  # here
    start = put(cells, THREAD, THREAD), only(0, ir.InitBarrier(READY, 128)), ir.Barrier()
    lowered = program([DATA, OUT], start, earlier, between, later, threads=128)
    if distance <= reach:
        expected = {"write, read": 1000, "read, write": np.arange(128), "write, write": -77}[hazard]
        assert_array_equal(run(lowered)["out"], expected)
    else:
        fault = fault_of("race", lowered)
        assert cells.name in fault.problem and f"thread {fault.thread ^ distance} " in fault.other_label


def test_lanes_that_store_to_one_element_must_agree():
    def scatter(value):
        return program([OUT], put(TILE, THREAD // 2, value), ir.Barrier(), put(OUT, THREAD, get(TILE, 3)))  # here there

    assert_array_equal(run(scatter(THREAD // 2))["out"][:32], 3)
    fault_of("race", scatter(THREAD))


def test_neighbouring_bytes_do_not_race():
    tile = shared("tile", "uint8", 128)
    body = put(tile, THREAD, THREAD), ir.Barrier(), put(OUT, THREAD, get(view(tile, "int32"), LANE))
    assert_array_equal(run(program([OUT], body, threads=128))["out"][:32], np.arange(128, dtype="u1").view("i4"))


def test_a_wide_read_races_with_a_narrow_write():
    tile = shared("tile", "uint8", 128)
    written = put(tile, THREAD, THREAD)  # there
    read = put(OUT, THREAD, get(view(tile, "int32"), LANE))  # here
    fault_of("race", program([OUT], written, read, threads=128))


@pytest.mark.parametrize("straggler", range(4))
def test_a_write_must_follow_every_warp_that_read(straggler):
    held = local("held", "int32", 1)
    lowered = program(
        [OUT],
        only(0, put(TILE, 0, 1)),
        ir.Barrier(),
        put(held, 0, get(TILE, 0)),  # there
        when(
            values.negate(values.equal(THREAD // 32, straggler)),
            ir.Barrier(name=lift(1), threads=128),
            only(128, put(TILE, 0, 2)),  # here
        ),
        threads=160,
    )
    assert int(fault_of("race", lowered).other_label.split("thread ")[1].split()[0]) // 32 == straggler


@pytest.mark.parametrize("syncs", [False, True])
def test_one_lane_speaks_for_its_warp_only_after_a_warp_barrier(syncs):
    lowered = program(
        [DATA, OUT],
        only(0, ir.InitBarrier(READY, 1)),
        ir.Barrier(),
        when(
            values.less(THREAD, 32),
            put(TILE, LANE, get(DATA, LANE)),  # there
            [ir.Barrier("warp")] * syncs,
            only(0, ir.Arrive(READY)),
            otherwise=[ir.MbarrierWait(READY, lift(0)), put(OUT, LANE, get(TILE, LANE))],  # here
        ),
        threads=64,
    )
    if syncs:
        assert_array_equal(run(lowered, data=VALUES)["out"][:32], VALUES[:32])
    else:
        assert fault_of("race", lowered, data=VALUES).thread == 33


def test_arriving_without_waiting_teaches_nothing():
    lowered = program(
        [OUT],
        put(TILE, THREAD, THREAD),  # there
        when(
            values.less(THREAD, 32),
            ir.Barrier(name=lift(1), threads=64),
            otherwise=[ir.Barrier(name=lift(1), threads=64, wait=False)],
        ),
        put(OUT, THREAD, get(TILE, 63 - THREAD)),  # here
        threads=64,
    )
    assert fault_of("race", lowered).thread == 32


def test_a_race_from_one_step_of_a_loop_to_the_next():
    def step(i, closes):
        written = put(TILE, THREAD, THREAD + i)  # here
        return written, ir.Barrier(), put(OUT, THREAD, get(TILE, 63 - THREAD)), [ir.Barrier()] * closes  # there

    assert run(program([OUT], repeat(3, lambda i: step(i, True), "serial"), threads=64))["out"][0] == 65
    fault_of("race", program([OUT], repeat(3, lambda i: step(i, False), "serial"), threads=64))


def test_buffers_that_share_bytes_race():
    late = shared("late", "int32", 128)
    early = put(TILE, THREAD, 1), ir.Barrier(), put(OUT, THREAD, get(TILE, 31 - THREAD))  # there
    reused = put(late, THREAD, 1)  # here
    fault_of("race", program([OUT], early, reused, offsets={TILE: 0, late: 0}))


@pytest.mark.parametrize("cells", [TILE, DATA], ids=["shared", "global"])
def test_atomics_race_only_with_plain_accesses(cells):
    start = only(0, put(cells, 0, 0)), ir.Barrier()
    add = here(ir.Atomic("add", cells, (lift(0),), lift(1)))  # there
    read = put(OUT, THREAD, get(cells, 0))  # here
    assert_array_equal(run(program([DATA, OUT], start, add, add, ir.Barrier(), read, threads=128))["out"], 256)
    fault_of("race", program([DATA, OUT], start, add, read, threads=128))


@pytest.mark.parametrize("last", [1, 2, 256, 300])
@pytest.mark.parametrize("hazard", ["write, read", "read, write", "write, write"])
def test_a_race_between_blocks_however_far_apart(hazard, last):
    earlier = put(DATA, 0, 1000) if hazard[0] == "w" else put(OUT, 0, get(DATA, 0))  # there
    later = put(DATA, 0, 2000) if hazard[-1] == "e" else put(OUT, 1, get(DATA, 0))  # here
    body = when(values.equal(BLOCK, 0), earlier), when(values.equal(BLOCK, last), later)
    fault = fault_of("race", program([DATA, OUT], body, threads=1, blocks=last + 1))
    assert fault.block == (last,) and "between blocks" in fault.problem and "block (0)" in fault.other_label


def test_a_block_that_overwrites_what_it_and_an_earlier_one_read():
    read = put(OUT, BLOCK, get(DATA, 0))  # there
    written = when(values.equal(BLOCK, 4), ir.Barrier(), only(0, put(DATA, 0, 5)))  # here
    fault_of("race", program([DATA, OUT], read, read, written, blocks=5))


def test_blocks_may_write_one_value_and_read_it_back():
    body = put(DATA, THREAD, THREAD), put(OUT, BLOCK * 32 + THREAD, get(DATA, THREAD))
    assert_array_equal(run(program([DATA, OUT], body, blocks=4))["out"], np.arange(128) % 32)


def test_a_later_kernel_sees_all_that_an_earlier_one_wrote():
    at = BLOCK * 32 + THREAD
    parts = [program([], body, blocks=4) for body in (put(DATA, at, at), put(OUT, at, get(DATA, 127 - at)))]
    both = ir.Program("both", (DATA, OUT), parts[0].kernels + parts[1].kernels)
    assert_array_equal(run(both)["out"], np.arange(128)[::-1])


def _until(flag, wanted, order):
    seen = ir.Var("seen", dtypes.INT32)
    poll = ir.Atomic("load", flag, (lift(0),), lift(0), seen, order)
    return here(ir.While(ir.TRUE, (poll, *when(values.equal(seen, wanted), ir.Jump("break")))))


def _signal(order):
    return ir.Atomic("add", FLAG, (lift(0),), lift(1), order=order)


SENDS = {
    "release": (ir.Barrier(), only(0, _signal("release"))),
    "fence": (ir.Barrier(), only(0, ir.Fence("device"), _signal("relaxed"))),
    "fences before the barrier": (ir.Fence("device"), ir.Barrier(), only(0, _signal("relaxed"))),
    "not relaxed": (ir.Barrier(), only(0, _signal("relaxed"))),
    "not a block's fence": (ir.Barrier(), only(0, ir.Fence("block"), _signal("relaxed"))),
    "not without the barrier": (only(0, _signal("release")),),
    "not a late fence": (ir.Barrier(), only(0, _signal("relaxed"), ir.Fence("device"))),
}
RECEIVES = {
    "acquire": (only(0, _until(FLAG, 1, "acquire")), ir.Barrier()),
    "fence": (only(0, _until(FLAG, 1, "relaxed"), ir.Fence("device")), ir.Barrier()),
    "every thread": (_until(FLAG, 1, "acquire"),),
    "not relaxed": (only(0, _until(FLAG, 1, "relaxed")), ir.Barrier()),
    "not without the barrier": (
        only(0, _until(FLAG, 1, "acquire")),
        ir.Shuffle(ir.Var("_", THREAD.dtype), "xor", THREAD, lift(1)),
    ),
}


@pytest.mark.parametrize("sender", [0, 5])
@pytest.mark.parametrize("receive", RECEIVES)
@pytest.mark.parametrize("send", SENDS)
def test_handing_data_to_another_block(send, receive, sender):
    sent = put(DATA, THREAD, THREAD), SENDS[send]  # there
    received = RECEIVES[receive], put(OUT, THREAD, get(DATA, 31 - THREAD))  # here
    body = when(values.equal(BLOCK, sender), sent), when(values.equal(BLOCK, 5 - sender), received)
    lowered, flag = program([DATA, OUT, FLAG], body, blocks=6), np.zeros(1, np.int32)
    if send.startswith("not") or receive.startswith("not"):
        fault_of("race", lowered, flag=flag)
    else:
        assert_array_equal(run(lowered, flag=flag)["out"][:32], np.arange(32)[::-1])


@pytest.mark.parametrize("sender", [0, 1])
def test_the_block_that_acquired_a_flag_may_clear_it(sender):
    receiving = when(values.equal(BLOCK, 1 - sender), _until(FLAG, 1, "acquire"), put(FLAG, 0, 0))
    lowered = program([FLAG], when(values.equal(BLOCK, sender), _signal("release")), receiving, threads=1, blocks=2)
    assert run(lowered, flag=np.zeros(1, np.int32))["flag"][0] == 0


def test_blocks_that_take_turns_see_all_earlier_turns():
    """Each hears only from the one before it."""
    step = (
        only(0, _until(FLAG, BLOCK, "acquire")),
        ir.Barrier(),
        when(values.less(THREAD, BLOCK), put(OUT, THREAD, get(OUT, THREAD) + get(DATA, BLOCK - 1 - THREAD))),
        only(3, put(DATA, BLOCK, BLOCK + 1)),
        ir.Barrier(),
        only(0, ir.Atomic("store", FLAG, (lift(0),), BLOCK + 1, order="release")),
    )
    arrays = run(program([DATA, OUT, FLAG], step, blocks=12), flag=np.zeros(1, "i4"), out=np.zeros(128, "i4"))
    assert_array_equal(arrays["out"][:12], [sum(range(12 - thread)) for thread in range(12)])


def test_the_last_block_to_finish_may_read_all_parts_and_reset_the_counter():
    ticket = ir.Var("ticket", dtypes.INT32)
    lowered = program(
        [DATA, OUT, FLAG],
        put(DATA, BLOCK, BLOCK),
        ir.Fence("device"),
        ir.Atomic("add", FLAG, (lift(0),), lift(1), ticket),
        when(values.equal(ticket, 19), ir.Fence("device"), repeat(20, lambda i: put(OUT, i, get(DATA, i)), "serial")),
        when(values.equal(ticket, 19), put(FLAG, 0, 0)),
        threads=1,
        blocks=20,
    )
    assert_array_equal(run(lowered, flag=np.zeros(1, np.int32))["out"][:20], np.arange(20))


@pytest.mark.parametrize("lock", [shared("lock", "int32", 1), FLAG], ids=["shared", "global"])
def test_threads_of_one_warp_take_a_lock_in_turn(lock):
    old, zero = ir.Var("old", dtypes.INT32), (lift(0),)
    attempt = ir.Atomic("cas", lock, zero, lift(1), old, "acquire", lift(0))
    lowered = program(
        [OUT, FLAG],
        only(0, put(lock, 0, 0), put(OUT, 0, 0)),
        ir.Barrier(),
        ir.While(ir.TRUE, (attempt, *when(values.equal(old, 0), ir.Jump("break")))),
        put(OUT, 0, get(OUT, 0) + THREAD),
        ir.Atomic("store", lock, zero, lift(0), order="release"),
        threads=40,
    )
    assert run(lowered)["out"][0] == sum(range(40))


def test_a_cluster_barrier_orders_only_its_own_blocks():
    def exchange(distance):
        written = put(DATA, BLOCK * 32 + THREAD, BLOCK)  # here or there
        read = put(OUT, BLOCK * 32 + THREAD, get(DATA, index.xor(BLOCK, lift(distance)) * 32 + THREAD))  # here or there
        return program([DATA, OUT], written, ir.Barrier("cluster"), read, blocks=4, cluster=(2, 1, 1))

    assert_array_equal(run(exchange(1))["out"][::32], [1, 0, 3, 2])
    assert "between blocks" in fault_of("race", exchange(2)).problem
