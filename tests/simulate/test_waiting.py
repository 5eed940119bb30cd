"""Deadlocks, loops that never end, and threads that go their own ways."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from simulate.faults import fault_of, numbers
from simulate.thread_ir import (
    BLOCK,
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
    tensor,
    when,
)

from smalti import ArgumentError, CompileError, ir
from smalti.ir import dtypes, values

DATA, OUT = tensor("data", "int32", 128), tensor("out", "int32", 128)
READY = run_of(mbarriers("ready"))
FIRST_WARP = values.less(THREAD, 32)


def _made(arrivals):
    return only(0, ir.InitBarrier(READY, arrivals)), ir.Barrier()


def test_a_deadlock_tells_what_each_role_waits_for():
    producer = here(ir.Arrive(READY), ir.MbarrierWait(READY, lift(0)))  # here
    consumers = here(ir.Barrier(name=lift(3), threads=128))  # there
    fault = fault_of("deadlock", program([], _made(33), when(FIRST_WARP, producer, otherwise=consumers), threads=128))
    first, second = fault.problem.splitlines()[1:]
    assert f"threads 0-31, at {fault.span}" in first and "ready[0]: its phase 0 still needs 1 of 33 arrivals" in first
    assert f"threads 32-127, at {fault.other}" in second and "# there" in fault.other.text


def test_bytes_that_never_come():
    waited = here(ir.MbarrierWait(READY, lift(0)))  # here
    lowered = program([], _made(1), only(0, ir.ExpectTx(READY, lift(512)), ir.Arrive(READY)), waited)
    assert "512 bytes" in fault_of("deadlock", lowered).problem


def test_the_wrong_parity():
    def waiting(parity):
        return program([], _made(32), ir.Arrive(READY), here(ir.MbarrierWait(READY, lift(parity))))  # here

    run(waiting(0))
    assert "phase 1" in fault_of("deadlock", waiting(1)).problem


def test_half_a_warp_at_a_barrier():
    barrier = here(ir.Barrier())  # here
    lowered = program([], _made(1), when(values.less(THREAD, 16), barrier), ir.MbarrierWait(READY, lift(0)))
    assert "threads 0-15" in fault_of("deadlock", lowered).problem


def test_one_barrier_with_two_counts():
    wide = here(ir.Barrier(name=lift(1), threads=96))  # here
    lowered = program([], when(FIRST_WARP, ir.Barrier(name=lift(1), threads=64), otherwise=wide), threads=96)
    fault_of("deadlock", lowered)


def test_a_grid_barrier_that_one_block_skips():
    fault_of("deadlock", program([], when(values.less(BLOCK, 3), here(ir.Barrier("grid"))), blocks=4))  # here


def _polling(count):
    seen = ir.Var("seen", dtypes.INT32)
    poll = ir.Atomic("load", DATA, (lift(0),), lift(0), seen, "acquire")
    loop = here(ir.While(ir.TRUE, (poll, *when(values.equal(seen, count), ir.Jump("break")))))  # here
    return only(0, ir.Atomic("add", DATA, (lift(0),), lift(1)), loop), ir.Barrier(), put(OUT, BLOCK, 1)


def test_blocks_may_poll_for_blocks_that_have_not_begun():
    assert run(program([DATA, OUT], _polling(9), blocks=9), data=np.zeros(128, np.int32))["out"][:9].tolist() == [1] * 9


def test_polling_for_what_never_comes_is_a_deadlock():
    fault = fault_of("deadlock", program([DATA, OUT], _polling(10), blocks=9), data=np.zeros(128, np.int32))
    assert "a change in memory" in fault.problem


def test_a_long_loop_over_memory_is_no_deadlock():
    at = local("at", "int32", 1)
    chase = ir.While(values.less(0, get(DATA, get(at, 0))), put(at, 0, get(at, 0) + 1))
    lowered = program([DATA, OUT], put(at, 0, THREAD), chase, put(OUT, BLOCK * 32 + THREAD, get(at, 0)), blocks=4)
    assert_array_equal(run(lowered, data=np.arange(128, dtype=np.int32)[::-1].copy())["out"], 127)


@pytest.mark.parametrize(("given", "taken", "fits"), [(24, 240, True), (40, 232, True), (40, 240, False)])
def test_registers_must_be_given_up_before_they_are_taken(given, taken, fits):
    more = here(ir.SetRegisters(taken, True))  # here
    roles = when(values.less(THREAD, 256), more, otherwise=[ir.SetRegisters(given, False)])
    lowered = program([OUT], roles, only(255, put(OUT, 0, 1)), threads=384)
    if fits:
        assert run(lowered)["out"][0] == 1
    else:
        assert "240 registers" in fault_of("deadlock", lowered).problem


def _counting(stride):
    count = local("count", "int32", 1)
    inner = repeat(7, lambda _: put(count, 0, get(count, 0) + stride), "serial")
    loop = here(ir.While(values.less(get(count, 0), 70), inner))  # here
    earlier = repeat(50, lambda _: put(count, 0, 0), "serial")
    return program([OUT], earlier, loop, put(OUT, BLOCK * 32 + THREAD, get(count, 0)), blocks=4)


def test_the_step_limit_is_for_each_block_and_names_the_loop_that_does_not_end(monkeypatch):
    monkeypatch.setenv("SMALTI_STEP_LIMIT", "130")
    assert_array_equal(run(_counting(1))["out"], 70)
    monkeypatch.setenv("SMALTI_STEP_LIMIT", "200")
    fault = fault_of("steps", _counting(0))
    assert "200" in fault.problem and "SMALTI_STEP_LIMIT" in fault.remedy


@pytest.mark.parametrize("text", ["0", "-5", "many", "1e6"])
def test_a_step_limit_that_is_no_positive_number(monkeypatch, text):
    monkeypatch.setenv("SMALTI_STEP_LIMIT", text)
    with pytest.raises(ArgumentError, match="SMALTI_STEP_LIMIT"):
        run(_counting(1))


def test_lanes_leave_loops_at_their_own_steps():
    i, total, data = ir.Var("i", dtypes.INT32), local("total", "int32", 1), numbers(128)
    step = (
        *when(values.equal(get(DATA, i) % 3, THREAD % 3), ir.Jump("continue")),
        *when(values.equal(get(DATA, i), THREAD), ir.Jump("break")),
        *when(values.equal(get(DATA, i), THREAD - 1), ir.Jump("return")),
        *put(total, 0, get(total, 0) + get(DATA, i)),
    )
    body = put(total, 0, 0), ir.For(i, THREAD // 4, THREAD + 5, step), put(OUT, THREAD, get(total, 0))

    def alone(thread):
        kept = [value for value in data[thread // 4 : thread + 5] if value % 3 != thread % 3]
        return -77 if thread - 1 in kept else sum(kept)

    assert run(program([DATA, OUT], body, threads=100), data=data)["out"][:100].tolist() == list(map(alone, range(100)))


def test_a_variable_may_be_defined_again():
    name = ir.Var("name", dtypes.INT32)
    body = [
        (ir.Let(name, value), put(OUT, 32 * row + THREAD, name))
        for row, value in enumerate([lift(5), get(DATA, THREAD), THREAD * 2, BLOCK + 9])
    ]
    data = numbers(128)
    assert run(program([DATA, OUT], body), data=data)["out"].tolist() == [
        *[5] * 32,
        *data[:32],
        *range(0, 64, 2),
        *[9] * 32,
    ]


def test_an_assumption_is_checked():
    assumed = here(ir.Assert(values.less(THREAD + BLOCK, 33), "in range", assumed=True))  # here
    fault = fault_of("assertion", program([], assumed, blocks=3))
    assert (fault.block, fault.thread) == ((2,), 31) and "in range" in fault.problem


@pytest.mark.parametrize(
    ("arch", "fields", "body", "words"),
    [
        ("sm_80", {}, [ir.Commit("gemm")], "no instruction"),
        ("gfx942", {}, [ir.Barrier("grid")], "no instruction"),
        ("sm_80", {"cluster": (2, 1, 1)}, [], "clusters"),
        ("sm_90a", {"cluster": (4, 1, 1)}, [], "clusters"),
        ("sm_90a", {"shared_bytes": 228 << 10}, [], "shared memory"),
        ("sm_90a", {}, [ir.Extern("puts", ())], "puts"),
    ],
)
def test_what_the_chip_or_the_simulator_cannot_run_is_refused(arch, fields, body, words):
    with pytest.raises(CompileError, match=words):
        run(program([], body, blocks=2, **fields), arch)
