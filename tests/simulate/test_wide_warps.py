"""Chips whose warps have more than 32 lanes. No card has confirmed these models."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from simulate.faults import fault_of, numbers
from simulate.thread_ir import THREAD, get, give, lift, local, program, put, run, shared, take, tensor, whole

from smalti import ir
from smalti.ir import dtypes, numeric, values

DATA, OUT = tensor("data", "int32", 128), tensor("out", "int32", 128)


@pytest.mark.parametrize("width", [8, 32, 64])
def test_a_shuffle_stays_within_its_width(width):
    moved, data = ir.Var("moved", dtypes.INT32), numbers(128)
    shuffle = ir.Shuffle(moved, "index", get(DATA, THREAD), lift(63), width)
    out = run(program([DATA, OUT], shuffle, put(OUT, THREAD, moved), threads=128), "gfx942", data=data)["out"]
    assert_array_equal(out, data[width - 1 :: width].repeat(width))


def test_a_ballot_has_32_lanes_on_every_chip():
    bits = ir.Var("bits", dtypes.UINT32)
    lowered = program([OUT], ir.Vote(bits, "ballot", values.less(THREAD, 35)), put(OUT, THREAD, bits), threads=128)
    assert run(lowered, "mp_21")["out"][::32].tolist() == [-1, 7, 0, 0]


def test_a_warp_barrier_orders_the_chips_own_warp():
    tile = shared("tile", "int32", 64)
    written = put(tile, THREAD, THREAD)  # there
    lowered = program([OUT], written, ir.Barrier("warp"), put(OUT, THREAD, get(tile, 63 - THREAD)), threads=64)  # here
    assert run(lowered, "gfx942")["out"][0] == 63
    fault_of("race", lowered, "sm_80")


@pytest.mark.parametrize(
    ("name", "sums"), [*[(each, "float32") for each in ("float16", "bfloat16", "float32")], ("int8", "int32")]
)
def test_mfma_follows_amds_layout(name, sums):
    """Lane l has A[l % 16, k], B[k, l % 16] and D[4 * (l // 16) + r, l % 16]; A is `right` and B is `left`."""
    dtype = dtypes.DTYPES[name]
    count, lane, random = 8 // dtype.bytes, np.arange(64)[:, None], np.random.default_rng(0)
    a, b, c = (random.integers(-9, 10, shape) for shape in ((16, 4 * count), (4 * count, 16), (16, 16)))
    a = a * (1 + 2**-12) if name == "float32" else a  # which TF32 would lose
    k, rows = lane // 16 * count + np.arange(count), lane // 16 * 4 + np.arange(4)
    given = {"left": (b[k, lane % 16], name), "right": (a[lane % 16, k], name), "out": (c[rows, lane % 16], sums)}
    tensors = [tensor(side, kind, held.size) for side, (held, kind) in given.items()]
    registers = [local(f"held_{each.name}", each.dtype.name, each.count // 64) for each in tensors]
    body = list(map(take, tensors, registers)), ir.Mma(*map(whole, registers)), give(registers[2], tensors[2])
    arrays = {each.name: given[each.name][0].ravel().astype(numeric.numpy_dtype(each.dtype)) for each in tensors}
    out = run(program(tensors, body, threads=64), "gfx942", **arrays)["out"]
    assert_array_equal(out.reshape(64, 4), (a @ b + c)[rows, lane % 16])
