"""The five example programs on the chips that the conformance suite leaves out, with tiles that fit them."""

import numpy as np
import pytest
from attention import attention
from backends import host
from backends.suite import Sampled
from conformance.data import assert_close, assert_equal, integers, normal, wide
from conformance.test_examples import FAST_MATH, rms_norm_of, softmax_of
from matmul import matmul
from rowwise import add, rms_norm, softmax

import smalti
from smalti.toolchain.hip import find_clang

CHIPS = ("hip/gfx90a", "hip/gfx942", "maca/xcore1000", "musa/mp_21", "musa/mp_31")
TARGETS = [
    *(Sampled(f"simulate/{name.partition('/')[2]}", "") for name in CHIPS),
    *(Sampled(f"simulate/sm_{number}", "") for number in (86, 89, 100, 103, 120)),
    *(host.OnHost(name, "", variant="host") for name in ("hip/gfx942", "maca/xcore1000", "musa/mp_21")),
]
PRODUCT = matmul.__wrapped__(70, 40, 40, 64, 32, 16, 2, 256)
ATTENTION = attention.__wrapped__(1, 1, 40, 16, True, 32, 16, 2, 128)
ROWS = rms_norm.__wrapped__(3, 1000, 2), softmax.__wrapped__(3, 1000, 2)


class TestExamples:
    def test_matmul(self, target):
        left, right = integers((70, 40), "bfloat16", -1, 1), integers((40, 40), "bfloat16", -1, 1)
        assert_equal(target.run(PRODUCT, left, right), wide(left) @ wide(right))

    def test_attention(self, target):
        query, key, value = (normal((1, 1, 40, 16), "bfloat16", seed) for seed in range(3))
        out = wide(target.run(ATTENTION, query, key, value, pass_configs=FAST_MATH))
        scores = wide(query) @ wide(key).swapaxes(2, 3) / np.sqrt(16)
        weights = softmax_of(np.where(np.tri(40, dtype=bool), scores, -np.inf))
        spread = np.sqrt(weights**2 @ wide(value) ** 2)  # each weight is rounded to bfloat16
        assert (np.abs(out - weights @ wide(value)) <= 2**-8 * (np.abs(out) + 3 * spread)).all()

    def test_rowwise(self, target):
        values, gain = normal((3, 1000), "bfloat16"), normal((1000,), "bfloat16")
        assert_equal(target.run(add.__wrapped__(1000), values[0], gain), values[0] + gain)
        assert_close(target.run(ROWS[0], values, gain), rms_norm_of(values, gain), 1.1)
        assert_close(target.run(ROWS[1], values, pass_configs=FAST_MATH), softmax_of(wide(values)), 1.1)


@pytest.mark.filterwarnings("ignore::smalti.PerformanceWarning")
@pytest.mark.parametrize("name", CHIPS[2:])
def test_clang_parses_the_source_as_device_code(name, tmp_path):
    if not (clang := find_clang()):
        pytest.skip("needs Clang")
    mode = "-x", "cuda", "--cuda-device-only", "-nocudainc", "-nocudalib", "--cuda-path=/nowhere", "-fsyntax-only"
    for program in PRODUCT, ATTENTION, *ROWS, add.__wrapped__(1000):
        source = smalti.lower(program, target=name, pass_configs=FAST_MATH)
        (tmp_path / "kernel.cu").write_text(source.kernel_source)
        host.run(clang.path, *mode, *host.shim_flags(source.target), tmp_path / "kernel.cu")
