"""Several ranks at once, in thread IR. Row r of `inbox` and element r of `flags` are rank r's."""

import functools
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from simulate.faults import numbers
from simulate.thread_ir import BLOCK, THREAD, get, here, lift, only, program, put, tensor, view, when

import smalti
import smalti.language as T
from smalti import ArgumentError, KernelFault, ir, simulate
from smalti.ir import dtypes, values

RANKS = 4
RANK = ir.Var.ranging("rank", RANKS)
NEXT = (RANK + 1) % RANKS
DATA, OUT = tensor("data", "int32", 32), tensor("out", "int32", 32)
INBOX, FLAGS = tensor("inbox", "int32", RANKS * 32), tensor("flags", "int32", RANKS)


def kernel(*body, **fields):
    return program([RANK, DATA, INBOX, FLAGS, OUT], body, **fields)


def signal(peer, order="release", scope="system"):
    return here(ir.Atomic("add", FLAGS, (lift(peer),), lift(1), order=order, scope=scope))


def wait(count=1, order="acquire", scope="system"):
    seen = ir.Var("seen", dtypes.INT32)
    poll = ir.Atomic("load", FLAGS, (RANK,), lift(0), seen, order, scope=scope)
    return here(ir.While(ir.TRUE, (poll, *when(values.at_most(count, seen), ir.Jump("break")))))


def tell(peer):
    return ir.Barrier(), only(0, signal(peer))


def hear(count=1):
    return only(0, wait(count)), ir.Barrier()


def on(rank, *body):
    return when(values.equal(RANK, rank), *body)


SEND = put(INBOX, NEXT * 32 + THREAD, get(DATA, THREAD))
RECEIVE = put(OUT, THREAD, get(INBOX, RANK * 32 + 31 - THREAD))


@pytest.fixture
def given():
    common = {"inbox": np.full(RANKS * 32, -77, np.int32), "flags": np.zeros(RANKS, np.int32)}
    rows = numbers(RANKS * 32).reshape(RANKS, 32)
    return [common | {"rank": rank, "data": rows[rank], "out": np.zeros(32, np.int32)} for rank in range(RANKS)]


def in_turn(given, *kernels):
    """Each rank calls all these kernels."""

    def host(own):
        for each in kernels:
            simulate.run(each, own)

    simulate.run_together([functools.partial(host, own) for own in given], [given[0]["inbox"], given[0]["flags"]])


def race(run, *arguments):
    with pytest.raises(KernelFault, match="a race between ranks") as caught:
        run(*arguments)
    assert f"rank {caught.value.rank}, block" in str(caught.value)
    assert caught.value.other_label.startswith("rank ")
    assert not caught.value.other_label.startswith(f"rank {caught.value.rank},")
    return caught.value


def assert_passed_round(given):
    assert_array_equal([own["out"] for own in given], np.roll([own["data"][::-1] for own in given], 1, axis=0))


SENDS = {
    "release": tell(NEXT),
    "fence": (ir.Barrier(), only(0, ir.Fence("system"), signal(NEXT, "relaxed"))),
    "not relaxed": (ir.Barrier(), only(0, signal(NEXT, "relaxed"))),
    "not a device's release": (ir.Barrier(), only(0, signal(NEXT, scope="device"))),
    "not a device's fence": (ir.Barrier(), only(0, ir.Fence("device"), signal(NEXT, "relaxed"))),
    "not without the barrier": only(0, signal(NEXT)),
}
RECEIVES = {
    "acquire": hear(),
    "fence": (only(0, wait(order="relaxed"), ir.Fence("system")), ir.Barrier()),
    "not relaxed": (only(0, wait(order="relaxed")), ir.Barrier()),
    "not a device's acquire": (only(0, wait(scope="device")), ir.Barrier()),
    "not a device's fence": (only(0, wait(order="relaxed"), ir.Fence("device")), ir.Barrier()),
    "not at all": (),
}


@pytest.mark.parametrize("receive", RECEIVES)
@pytest.mark.parametrize("send", SENDS)
def test_passing_a_row_round_a_ring(given, send, receive):
    ring = kernel(SEND, SENDS[send], RECEIVES[receive], RECEIVE)
    if send.startswith("not") or receive.startswith("not"):
        race(simulate.run_ranks, ring, given)
    else:
        simulate.run_ranks(ring, given)
        assert_passed_round(given)


def test_order_carries_from_one_kernel_to_the_next(given):
    in_turn(given, kernel(SEND), kernel(tell(NEXT), threads=64), kernel(hear(), threads=1), kernel(RECEIVE))
    assert_passed_round(given)


def test_a_race_with_a_kernel_that_has_ended_names_both_lines(given):
    fault = race(in_turn, given, kernel(SEND), kernel(RECEIVE))
    assert {fault.span.text[:4], fault.other.text[:4]} == {"SEND", "RECE"}


def test_a_signal_does_not_cover_the_senders_next_kernel(given):
    race(in_turn, given, kernel(tell(NEXT)), kernel(SEND), kernel(hear(), RECEIVE))


@pytest.mark.parametrize("acknowledges", [True, False])
def test_an_inbox_is_filled_again_only_after_it_was_read(given, acknowledges):
    again = put(INBOX, NEXT * 32 + THREAD, -get(DATA, THREAD))
    first = kernel(on(0, SEND, tell(1)), on(1, hear(), RECEIVE, tell(0) if acknowledges else ()))
    steps = given, first, kernel(on(0, hear() if acknowledges else (), again))
    if acknowledges:
        in_turn(*steps)
        assert_array_equal(given[1]["out"], given[0]["data"][::-1])
    else:
        race(in_turn, *steps)


@pytest.mark.parametrize("silent", [1, 2, 3])
def test_a_write_must_follow_every_rank_that_read(given, silent):
    read = put(OUT, THREAD, get(INBOX, THREAD))
    others = when(values.less(0, RANK), read, when(values.negate(values.equal(RANK, silent)), tell(0)))
    fault = race(simulate.run_ranks, kernel(others, on(0, hear(2), put(INBOX, THREAD, THREAD))), given)
    assert fault.rank == 0 and fault.other_label.startswith(f"rank {silent}, block (0), thread")


def test_order_passes_through_a_third_rank_and_a_grid_barrier(given):
    relay = when(values.equal(BLOCK, 0), hear()), ir.Barrier("grid"), when(values.equal(BLOCK, 2), tell(2))
    write = when(values.equal(BLOCK, 1), put(INBOX, 64 + THREAD, get(DATA, THREAD)), tell(1))
    simulate.run_ranks(kernel(on(0, write), on(1, relay), on(2, hear(), RECEIVE), blocks=3), given)
    assert_array_equal(given[2]["out"], given[0]["data"][::-1])


@pytest.mark.parametrize("signals", [True, False])
def test_a_block_that_waits_while_hundreds_of_another_ranks_come_and_go(given, signals):
    def host(rank):
        if rank == 0:
            simulate.run(kernel(hear(), SEND, tell(1) if signals else ()), given[0])
        else:
            simulate.run(kernel(when(values.equal(BLOCK, 599), tell(0)), blocks=600), given[1])
            simulate.run(kernel(hear() if signals else (), RECEIVE), given[1])

    arguments = [lambda: host(0), lambda: host(1)], [given[0]["inbox"], given[0]["flags"]]
    if signals:
        simulate.run_together(*arguments)
        assert_array_equal(given[1]["out"], given[0]["data"][::-1])
    else:
        assert "block (0)" in race(simulate.run_together, *arguments).other_label


def test_a_later_kernel_with_narrower_accesses(given):
    fill = kernel(on(0, put(INBOX, THREAD, 0), tell(1)), on(1, hear()))
    mark = put(view(INBOX, "int8"), THREAD * 4 + RANK, RANK + 1)
    in_turn(given, fill, kernel(when(values.less(RANK, 2), mark)))
    assert_array_equal(given[0]["inbox"][:32], 0x0201)
    given[0]["flags"][:] = 0
    assert race(in_turn, given, fill, kernel(on(2, mark))).other_label.startswith("rank 0")


def test_a_deadlock_names_every_rank(given):
    with pytest.raises(KernelFault) as caught:
        simulate.run_ranks(kernel(hear(), tell(NEXT)), given)
    assert caught.value.kind == "deadlock" and "ir.While" in caught.value.span.text
    assert all(f"rank {rank}, block (0), thread 0, at" in str(caught.value) for rank in range(RANKS))


def test_waiting_for_a_rank_that_does_not_run(given):
    with pytest.raises(KernelFault, match="rank 2 has no kernel left to run") as caught:
        simulate.run_ranks(kernel(tell(NEXT), hear()), [*given[:2], None, given[3]])
    assert (caught.value.kind, caught.value.rank) == ("deadlock", 3)


@smalti.jit(out_idx=[-1], target="simulate/sm_90a")
def keep_and_double():
    @T.prim_func
    def kept(row: T.Tensor((64,), "int32"), slot: T.Tensor((64,), "int32"), doubled: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                slot[i] = row[i]
                doubled[i] = 2 * row[i]

    return kept


def test_host_code_calls_ordinary_kernels_and_gets_their_results():
    rows, slots = numbers(128).reshape(2, 64), np.zeros((2, 64), np.int32)
    hosts = [lambda: keep_and_double()(rows[0], slots[1]).sum(), None, lambda: keep_and_double()(rows[1], slots[0])[3]]
    assert simulate.run_together(hosts, [slots]) == [2 * rows[0].sum(), None, 2 * rows[1, 3]]
    assert_array_equal(slots, rows[::-1])


def test_a_fault_stops_every_rank_even_if_it_is_caught():
    slot, caught, before = np.zeros(64, np.int32), [], threading.active_count()

    def host(rank):
        try:
            keep_and_double()(numbers(64) + rank, slot)
        except KernelFault as fault:
            caught.append((rank, fault))

    fault = race(simulate.run_together, [functools.partial(host, rank) for rank in range(3)], [slot])
    assert caught == [(fault.rank, fault)] and "slot[i] = row[i]" in fault.span.text
    assert threading.active_count() == before


def test_an_error_in_host_code_comes_out_as_it_is(given):
    before = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        simulate.run_together([lambda: simulate.run(kernel(hear()), given[0]), lambda: 1 / 0])
    assert threading.active_count() == before


def test_what_the_ranks_share_must_be_declared():
    slot = np.zeros(64, np.int32)
    hosts = [lambda: keep_and_double()(numbers(64), slot)] * 2
    with pytest.raises(ArgumentError, match="slot of rank 1 overlaps slot of rank 0"):
        simulate.run_together(hosts)
    with pytest.raises(ArgumentError, match="slot lies only partly"):
        simulate.run_together(hosts, [slot[:8]])
    with pytest.raises(ArgumentError, match="takes NumPy arrays, not a list"):
        simulate.run_together(hosts, [[1]])
    with pytest.raises(ArgumentError, match="1 to 64 ranks, not 0"):
        simulate.run_together([])
