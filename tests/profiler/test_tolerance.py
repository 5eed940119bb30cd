"""The tolerance accepts the rounding errors of real computations, and nothing else, at any size of result."""

import numpy as np
import pytest
import torch

import smalti
import smalti.language as T
from smalti.profiler.tolerance import Tolerance


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def attention(dtype):
    query, key, value = normal(3, 2, 512, 32).bfloat16().to(dtype)
    scores = (query @ key.mT / 32**0.5).masked_fill(torch.ones(512, 512).triu(1).bool(), -torch.inf)
    return (scores.softmax(-1) @ value).bfloat16()


def split_sums(dtype):
    left, right = normal(2, 4, 64, 256).bfloat16().to(dtype)
    return sum(left @ right.mT).bfloat16()


def softmax(dtype):
    return (5 * normal(32, 2048)).half().to(dtype).softmax(-1).half()


def gelu(dtype):
    values = (4 * normal(4096)).to(dtype)
    return (values / 2 * (1 + torch.erf(values / 2**0.5))).float()


@pytest.mark.parametrize("given", [{}, {"atol": 1e-2}])
@pytest.mark.parametrize(
    ("compute", "dtype"), [(attention, torch.bfloat16), (softmax, torch.half), (gelu, torch.float32)]
)
def test_rounding_errors_pass(compute, dtype, given):
    actual, expected = compute(dtype), compute(torch.float64)
    assert not Tolerance(**given).mismatch(actual, expected)
    assert not Tolerance(**given, by_line=True).mismatch(actual, expected)


def test_rounding_errors_of_large_results_pass():
    assert not Tolerance().mismatch(split_sums(torch.bfloat16), split_sums(torch.float64))


@pytest.mark.parametrize("kind", [torch.clone, torch.Tensor.numpy])
@pytest.mark.parametrize("scale", [1e-25, 1e-3, 1, 1e6])
def test_wrong_results_fail_at_any_size(scale, kind):
    def fails(expected, spoil):
        spoil(actual := expected.clone())
        return Tolerance().mismatch(kind(actual * scale), kind(expected * scale))

    values = normal(256, 64)
    assert not fails(values, lambda actual: actual.mul_(1.005))
    assert fails(values, torch.zero_) and fails(values, lambda actual: actual.mul_(1.05))
    assert fails(values, lambda actual: actual[-1].zero_())
    assert fails(values * torch.logspace(0, -8, 256)[:, None], lambda actual: actual[200:].zero_())
    assert fails(values * torch.logspace(0, -8, 64), lambda actual: actual[:, 50:].zero_())
    assert fails(values.index_fill(1, torch.tensor(0), 1e6), lambda actual: actual[:, 1:].zero_())


def test_a_masks_fill_value_loosens_nothing():
    scores, masked = normal(64, 64), torch.ones(64, 64).triu(1).bool()
    assert Tolerance().mismatch((1.1 * scores).masked_fill(masked, -1e30), scores.masked_fill(masked, -1e30))


def test_integers_are_exact_but_for_a_few_that_are_one_off():
    indices = np.arange(1000, 2000)
    assert not Tolerance().mismatch(indices + (indices == 1500), indices)
    assert Tolerance().mismatch(indices + 1, indices) and Tolerance().mismatch(indices * (indices != 1500), indices)


def test_given_tolerances_hold_unless_they_would_accept_zeros():
    ones = np.ones(100)
    assert Tolerance(atol=0.01).mismatch(ones / 100, ones / 60)
    assert not Tolerance(atol=0.5).mismatch(ones + 0.4, ones) and Tolerance(atol=0.5).mismatch(0 * ones, ones / 10)
    assert not Tolerance(max_mismatched_ratio=0.01).mismatch(np.append(ones[1:], 99), ones)
    assert not Tolerance().mismatch(ones / 1000, 0 * ones)


@smalti.jit(out_idx=[-1], target="interpret")
def scaled_residual(factor, length=32):
    @T.prim_func
    def residual(values: T.Tensor((32,)), out: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(length):
                out[i] = values[i] * factor + (values[i] / 7 * 7 - values[i]) * (factor == 0)

    return residual


def test_the_profiler_tells_small_results_from_rounding_noise():
    inputs = [normal(32).numpy()]
    scaled_residual(0).get_profiler().assert_allclose(lambda values: (values + 10) - 10 - values, inputs)
    scaled_residual(1e-6).get_profiler().assert_allclose(lambda values: values * 1e-6, inputs)
    with pytest.raises(AssertionError, match="differs from its reference"):
        scaled_residual(0).get_profiler().assert_allclose(lambda values: values * 1e-6, inputs)


def test_the_profiler_poisons_outputs():
    with pytest.raises(AssertionError, match="1 are NaN on one side"):
        scaled_residual(2, 31).get_profiler().assert_allclose(lambda values: values * 2, max_mismatched_ratio=0.5)
