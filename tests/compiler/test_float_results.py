"""Float results that a lowering could change by more than the order of a sum."""

import numpy as np
import pytest
from compiler.lowered import AMPERE, GPU, GPU_MMA, HOPPER, INTERPRET, on

import smalti.language as T
from smalti.compiler import pipeline

each_target = on(HOPPER, AMPERE, GPU, GPU_MMA)


def running_sum(factor):
    @T.prim_func
    def program(source: T.Tensor((64, 128)), gains: T.Tensor(64), out: T.Tensor(64)):
        with T.Kernel(1, threads=128):
            part = T.alloc_fragment((64, 64), "float32")
            new, total, peak, old = (T.alloc_fragment(64, "float32") for _ in range(4))
            T.fill(total, 1)
            T.fill(peak, 0)
            for step in T.serial(2):
                T.copy(source[0, step * 64], part)
                T.copy(peak, old)
                T.reduce_max(part, peak, dim=1, clear=False)
                T.reduce_sum(part, new, dim=1)
                for i in T.Parallel(64):
                    total[i] = factor(total[i], gains[i], old[i], peak[i]) + new[i]
            T.copy(total, out)

    return program


FACTORS = {
    "loaded": (lambda total, gain, old, peak: total * T.exp(gain), False),
    "divisor": (lambda total, gain, old, peak: total / (gain - 200), False),
    "growing": (lambda total, gain, old, peak: total * T.exp(peak - old), False),
    "negative gain": (lambda total, gain, old, peak: total * T.exp((old - peak) * -1.0), False),
    "decay": (lambda total, gain, old, peak: total * T.exp((old - peak) * 2), True),
    "scaled decay": (lambda total, gain, old, peak: T.exp2(old * 2 - peak * 2) * total, True),
    "constant": (lambda total, gain, old, peak: total / 4, True),
}


@pytest.mark.parametrize(("factor", "is_late"), FACTORS.values(), ids=FACTORS)
def test_a_row_sum_stays_in_parts_only_under_finite_factors(factor, is_late):
    program, source, gains = running_sum(factor), np.full((64, 128), 200, "float32"), np.full(64, 200, "float32")
    notes = pipeline.lower(program, "sm_90a", {}).notes
    assert [note.kind for note in notes if note.topic == "late_reduction"] == ["applied" if is_late else "declined"]
    result = HOPPER.run(program, source, gains)
    assert np.isfinite(result).all() if is_late else np.isposinf(result).all()
    np.testing.assert_allclose(result, INTERPRET.run(program, source, gains), rtol=1e-6)


def product(form):
    square = T.Tensor((64, 64))

    @T.prim_func
    def program(a: square, b: square, out: square, seen: square):
        with T.Kernel(1, threads=128):
            left = (T.alloc_fragment if form == "registers" else T.alloc_shared)((64, 64), "float32")
            right, total = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for _ in T.Pipelined(2, num_stages=2 if form in ("pipelined", "plain b", "read too") else 0):
                if form == "computed":
                    for i, j in T.Parallel(64, 64):
                        left[i, j] = -(-a[i, j])  # noqa: B002
                else:
                    T.copy(a, left)
                T.copy(b, right)
                T.gemm(left, right, total, transpose_B=form != "plain b")
                T.copy(left if form == "read too" else a, seen)
            T.copy(total, out)

    return program


@each_target
@pytest.mark.parametrize("form", ["copied", "pipelined", "plain b", "computed", "registers", "read too"])
def test_float32_operands_are_rounded_to_tf32(target, form):
    """Against the identity, each result is twice an operand as the tensor cores saw it."""
    numbers = np.random.default_rng(0).standard_normal((64, 64)).astype("float32")
    numbers.view("uint32")[...] |= 1  # no ties
    mantissa, exponent = np.frexp(numbers.astype(float))
    nearest, identity = np.ldexp(np.round(mantissa * 2048) / 2048, exponent), np.eye(64, dtype="float32")
    out, seen = target.run(product(form), numbers, identity)
    np.testing.assert_array_equal(out, 2 * nearest)
    np.testing.assert_array_equal(seen, numbers)
    out, _ = target.run(product(form), identity, numbers)
    np.testing.assert_array_equal(out, 2 * (nearest if form == "plain b" else nearest.T))


@each_target
@pytest.mark.parametrize("form", ["copied", "pipelined"])
def test_rounding_to_tf32_keeps_infinity_and_nan(target, form):
    numbers = np.ones((64, 64), "float32")
    numbers.view("uint32")[:4, 0] = 0x7F800000, 0xFF800000, 0x7FFFFFFF, 0x7F800001
    out, _ = target.run(product(form), numbers, np.ones((64, 64), "float32"))
    np.testing.assert_array_equal(out[:5, 0], [np.inf, -np.inf, np.nan, np.nan, 128])
