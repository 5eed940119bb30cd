"""A persistent block loads the next tile's first operand while it still reads this tile's."""

import pytest
from compiler.lowered import GPU, HOPPER, applied, on, simulated_sms
from conformance.data import assert_equal, integers, wide
from conformance.targets import blank

import smalti.language as T

PERSISTENT = {"smalti.persistence": True, "smalti.multicast": False, "smalti.last_wave": False}
BANDS, STEPS = T.dynamic("bands, steps")


@T.prim_func
def summed_products(
    left: T.Tensor((BANDS * 64, 64), "float16"),
    right: T.Tensor((STEPS * 64, 16), "float16"),
    out: T.Tensor((BANDS * 64, 16), "float32"),
):
    with T.Kernel(BANDS, threads=128) as band:
        left_tile, right_tile = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 16), "float16")
        total = T.alloc_fragment((64, 16), "float32")
        T.copy(left[band * 64, 0], left_tile)
        T.clear(total)
        for step in T.Pipelined(STEPS, num_stages=2):
            T.copy(right[step * 64, 0], right_tile)
            T.gemm(left_tile, right_tile, total)
        T.copy(total, out[band * 64, 0])


@on(HOPPER, GPU)
@pytest.mark.parametrize("by_counter", [False, True])
def test_each_tile_gets_its_own_operand(target, by_counter):
    switches = PERSISTENT | {"smalti.tile_counter": by_counter}
    assert "next_tile" in applied(summed_products, switches=switches)
    with simulated_sms(2):
        kernel = target.compile(summed_products, switches)
    for bands, steps in (7 if target is HOPPER else 700, 3), (5, 0), (1, 1):
        left, right = integers((bands * 64, 64), "float16", -2, 2), integers((steps * 64, 16), "float16", -2, 2, seed=1)
        target.call(kernel, left, right, out := blank((bands * 64, 16), "float32"))
        assert_equal(out, wide(left) @ wide(right).reshape(steps, 64, 16).sum(0))


def test_the_second_slot_is_the_first_thing_to_go():
    used = applied(summed_products, switches=PERSISTENT | {"smalti.shared_limit": 20 << 10})
    assert used >= {"persistence", "producer", "epilogue"} and "next_tile" not in used
