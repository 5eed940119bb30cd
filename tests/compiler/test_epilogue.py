"""Results that leave one after the other share their staging buffer."""

import pytest
from compiler.lowered import GPU, HOPPER, on, simulated_sms
from conformance.data import assert_equal, integers, wide

import smalti.language as T
from smalti import ir
from smalti.compiler import pipeline
from smalti.ir import walk

PERSISTENT = {"smalti.persistence": True, "smalti.last_wave": False}


@on(HOPPER, GPU)
@pytest.mark.parametrize("cols", [64, 128])
def test_two_results_take_turns_in_the_same_boxes(target, cols):
    result = T.Tensor((640, cols), "float16")

    @T.prim_func
    def program(left: T.Tensor((640, 32), "float16"), right: T.Tensor((32, cols), "float16"), a: result, b: result):
        with T.Kernel(5, threads=256) as band:
            left_tile, right_tile = T.alloc_shared((128, 16), "float16"), T.alloc_shared((16, cols), "float16")
            total = T.alloc_fragment((128, cols), "float32")
            T.clear(total)
            for step in T.Pipelined(2, num_stages=2):
                T.copy(left[band * 128, step * 16], left_tile)
                T.copy(right[step * 16, 0], right_tile)
                T.gemm(left_tile, right_tile, total, policy=T.GemmWarpPolicy.FullRow)
            T.copy(total, a[band * 128, 0])
            for i, j in T.Parallel(128, cols):
                total[i, j] += 1
            T.copy(total, b[band * 128, 0])

    after = {}
    pipeline.lower(program, "sm_90a", PERSISTENT, after.__setitem__)
    first, second = (copy.staging_buffer for copy in walk.find(after["slice_epilogues"].body, ir.Copy)[2:])
    assert first is second is not None
    left, right = integers((640, 32), "float16", -2, 2), integers((32, cols), "float16", -2, 2, seed=1)
    with simulated_sms(2):
        a, b = target.run(program, left, right, pass_configs=PERSISTENT)
    assert_equal(a, wide(left) @ wide(right))
    assert_equal(b, wide(left) @ wide(right) + 1)
