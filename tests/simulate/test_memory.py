"""Bounds, alignment and unwritten memory."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from simulate.faults import fault_of, numbers
from simulate.thread_ir import (
    THREAD,
    get,
    give,
    here,
    lift,
    local,
    program,
    put,
    repeat,
    run,
    run_of,
    shared,
    spread,
    take,
    tensor,
    view,
    when,
    whole,
)

from smalti import ir, simulate
from smalti.ir import dtypes, values

DATA, OUT = tensor("data", "int32", 32), tensor("out", "int32", 32)
SHIFT = ir.Var("shift", dtypes.INT32)
ALLOCATE = {"shared": shared, "local": local}


@pytest.mark.parametrize(("shift", "thread"), [(1, 31), (-1, 0), (2**31 - 1, 0)])
@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("scope", ["global", "shared", "local"])
def test_an_access_outside_a_buffer(scope, writes, shift, thread):
    held = DATA if scope == "global" else ALLOCATE[scope]("held", "int32", 32)
    access = put(held, THREAD + SHIFT, 5) if writes else put(OUT, THREAD, get(held, THREAD + SHIFT))  # here
    lowered = program([DATA, OUT, SHIFT], put(held, THREAD, 5), ir.Barrier(), access, put(OUT, THREAD, 5))
    assert_array_equal(run(lowered, shift=0)["out"], 5)
    fault = fault_of("bounds", lowered, shift=shift)
    assert (fault.block, fault.thread) == ((0,), thread) and held.name in fault.problem


def test_a_stray_store_changes_nothing_beyond_the_tensor():
    whole_array = np.zeros(96, np.int32)
    fault_of("bounds", program([OUT], put(OUT, THREAD + 1, 1)), out=whole_array[32:64])  # here
    assert not whole_array.any()


def test_the_gap_between_rows_is_outside_a_tensor():
    rows = np.arange(48, dtype=np.int32).reshape(4, 12)[:, :8]
    lowered = program([DATA, OUT, SHIFT], put(OUT, THREAD, get(DATA, THREAD // 8 * 12 + THREAD % 8 + SHIFT)))  # here
    assert_array_equal(run(lowered, data=rows, shift=0)["out"], rows.ravel())
    assert fault_of("bounds", lowered, data=rows, shift=1).thread == 7


def test_a_pointer_must_reach_real_memory():
    address = ir.Var("address", dtypes.UINT64)
    pointed = ir.Buffer("pointed", dtypes.INT32, (lift(32),), "global", address=address)
    lowered, data = program([DATA, OUT, address], put(OUT, THREAD, get(pointed, THREAD))), numbers(32)  # here
    assert_array_equal(run(lowered, data=data, address=data.ctypes.data)["out"], data)
    assert fault_of("bounds", lowered, data=data, address=8).thread == 0


def test_a_read_only_array_is_never_written():
    out = np.zeros(32, np.int32)
    out.flags.writeable = False
    assert "read-only" in fault_of("bounds", program([OUT], put(OUT, THREAD, 1)), out=out).problem  # here


@pytest.mark.parametrize("scope", ["global", "shared"])
@pytest.mark.parametrize("count", [2, 4])
def test_a_misaligned_vector(scope, count):
    wide = (tensor if scope == "global" else shared)("wide", "int32", 256)
    held = local("held", "int32", count)
    move = here(ir.Move(whole(held), run_of(wide, THREAD * 4 + SHIFT, count)))  # here
    lowered = program([wide, SHIFT][scope == "shared" :], repeat(count, lambda i: put(held, i, THREAD)), move)
    run(lowered, shift=count)
    assert f"{4 * count} bytes" in fault_of("alignment", lowered, shift=count // 2).problem


def test_alignment_is_that_of_the_address():
    data, held = tensor("data", "int32", 128), local("held", "int32", 4)
    lowered = program([data], here(ir.Move(run_of(data, THREAD * 4, 4), whole(held))))  # here
    fault_of("alignment", lowered, data=numbers(132)[1:129])


def _uses(value):
    loop = ir.For(ir.Var("i", dtypes.INT32), lift(0), ir.Var.holding("count", value), ())
    return {
        "store": put(OUT, THREAD, values.apply("mul", [value, lift(3)], dtypes.INT32)),  # here
        "address": put(OUT, THREAD, get(DATA, value % 32)),  # here
        "branch": when(values.less(value, 0), put(OUT, THREAD, 1)),  # here
        "bound": here(ir.Let(loop.stop, value), loop),  # here
        "atomic": here(ir.Atomic("add", OUT, (THREAD,), value)),  # here
    }


@pytest.mark.parametrize("use", _uses(THREAD))
@pytest.mark.parametrize("scope", ALLOCATE)
def test_unwritten_memory_that_matters(scope, use):
    held, name = ALLOCATE[scope]("held", "int32", 32), ir.Var("name", dtypes.INT32)
    lowered = program(
        [DATA, OUT, SHIFT],
        when(values.less(THREAD, SHIFT), put(held, THREAD, THREAD)),
        here(ir.Let(name, get(held, THREAD))),  # the read
        _uses(name)[use],
    )
    run(lowered, shift=32)
    fault = fault_of("unwritten", lowered, shift=20)
    assert fault.thread == 20 and "held" in fault.problem and "# the read" in fault.other.text


def test_poison_that_reaches_nothing_is_fine():
    tile, held = shared("tile", "int32", 32), local("held", "int32", 1)
    lowered = program(
        [DATA, OUT],
        when(values.less(THREAD, 20), put(tile, THREAD, get(DATA, THREAD))),
        put(held, 0, get(tile, THREAD) + 1),
        put(OUT, THREAD, values.select(values.less(THREAD, 20), get(held, 0), lift(-1))),
    )
    data = numbers(32)
    assert_array_equal(run(lowered, data=data)["out"], [*data[:20] + 1, *[-1] * 12])


def test_poison_travels_through_shared_memory_and_shuffles():
    tile, held, moved = shared("tile", "int32", 32), local("held", "int32", 1), ir.Var("moved", dtypes.INT32)
    lowered = program(
        [OUT],
        when(values.negate(values.equal(THREAD, 3)), put(held, 0, 1)),
        put(tile, 31 - THREAD, get(held, 0)),  # the read
        ir.Barrier(),
        ir.Shuffle(moved, "xor", get(tile, THREAD), lift(1)),
        put(OUT, THREAD, moved),  # here
    )
    fault = fault_of("unwritten", lowered)
    assert fault.thread == 29 and "# the read" in fault.other.text


def test_half_of_a_word_is_not_enough():
    tile = shared("tile", "int16", 64)
    read = put(OUT, THREAD, get(view(tile, "int32"), THREAD))  # here
    fault_of("unwritten", program([OUT], put(tile, 2 * THREAD, 1), read))


def test_a_buffer_does_not_inherit_the_bytes_of_an_earlier_one():
    early, late = shared("early", "int32", 32), shared("late", "int32", 32)
    body = put(early, THREAD, 1), ir.Barrier(), put(OUT, THREAD, get(late, THREAD))  # here
    assert "late" in fault_of("unwritten", program([OUT], body, offsets={early: 0, late: 0})).problem


def test_an_output_is_unwritten_until_some_kernel_writes_it():
    first = program([OUT], put(OUT, THREAD, THREAD), outputs=[OUT])
    second = program([OUT], put(OUT, THREAD, get(OUT, THREAD) + 1), outputs=[OUT])  # here
    fault_of("unwritten", second)
    both, out = ir.Program("both", (OUT,), first.kernels + second.kernels, outputs=(OUT,)), np.empty(32, np.int32)
    simulate.run(both, {"out": out})
    assert_array_equal(out, np.arange(32) + 1)


def test_a_shuffle_from_a_lane_that_takes_no_part():
    moved = ir.Var("moved", dtypes.INT32)
    shuffle = ir.Shuffle(moved, "down", THREAD, lift(4), 32, values.const(0xFFFF, dtypes.UINT32))
    lowered = program([OUT], when(values.less(THREAD, 16), shuffle, put(OUT, THREAD, moved)))  # here
    assert fault_of("unwritten", lowered).thread == 12


def test_a_padding_row_of_a_product_poisons_only_its_own_results():
    left, right, out = tensor("left", "float16", 256), tensor("right", "float16", 128), tensor("out", "float32", 128)
    a, b, total = local("a", "float16", 8), local("b", "float16", 4), local("total", "float32", 4)
    lowered = program(
        [left, right, out, SHIFT],
        when(values.less(THREAD, 28), take(left, a)),  # rows 7 and 15 stay unwritten
        take(right, b),
        repeat(4, lambda i: put(total, i, 0)),
        ir.Mma(whole(a), whole(b), whole(total)),
        when(values.less(THREAD, SHIFT), give(total, out)),  # here
    )
    ones = {"left": np.ones(256, np.float16), "right": np.ones(128, np.float16)}
    assert_array_equal(run(lowered, shift=28, **ones)["out"][:112], 16)
    assert fault_of("unwritten", lowered, shift=29, **ones).thread == 28


def test_print_shows_poison_and_does_not_fault(capsys):
    tile = shared("tile", "float32", 2)
    show = ir.Print(("tile[", THREAD, "] = ", get(tile, THREAD)))
    run(program([], when(values.equal(THREAD, 0), put(tile, 0, values.const(1.5, dtypes.FLOAT32))), show, threads=2))
    assert capsys.readouterr().out == "tile[0] = 1.5\ntile[1] = unwritten\n"


def test_two_parameters_may_be_one_array():
    data = numbers(32)
    expected = data[::-1].copy()
    tile = shared("tile", "int32", 32)
    staged = spread(DATA, tile, 32), ir.Barrier(), put(OUT, THREAD, get(tile, 31 - THREAD))
    assert_array_equal(run(program([DATA, OUT], staged), data=data, out=data)["out"], expected)
    direct = program([DATA, OUT], put(OUT, THREAD, get(DATA, 31 - THREAD)))  # here and there
    fault_of("race", direct, data=data, out=data)
