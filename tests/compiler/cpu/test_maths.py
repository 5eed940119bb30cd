"""The back end's own float32 functions and conversions, over the whole range of their inputs."""

import math

import ml_dtypes
import numpy as np
import pytest

import smalti
import smalti.language as T

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 88.72, 88.73, 127.99, 128.0, -103.9, -149.0, 1e-45]
FUNCTIONS = {  # the exact function, and the most units in the last place that docs/cpu.md allows
    "exp": (np.exp, 1.5),
    "exp2": (np.exp2, 1.5),
    "log": (np.log, 1.5),
    "log2": (np.log2, 2),
    "log10": (np.log10, 2.5),
    "sin": (np.sin, 1),
    "cos": (np.cos, 1),
    "tanh": (np.tanh, 2),
    "erf": (np.vectorize(math.erf), 2),
    "sigmoid": (lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))), 3),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 1.5),
}


def mapped(function, values, dtype, fast=False):
    size = len(values)

    @T.prim_func
    def each(source: T.Tensor((size,), values.dtype.name), out: T.Tensor((size,), dtype)):
        with T.Kernel(T.ceildiv(size, 1024)) as block:
            for i in T.Parallel(1024):
                out[block * 1024 + i] = function(source[block * 1024 + i])

    return smalti.compile(each, out_idx=1, target="cpu", pass_configs={"tl.enable_fast_math": fast})(values)


def floats():
    random = np.random.default_rng(0)
    everywhere = random.integers(0, 1 << 32, 100_000, np.uint32).view(np.float32)
    near = [random.uniform(-reach, reach, 50_000) for reach in (2, 10, 160)]
    return np.concatenate([everywhere, *near, np.arange(1000) * math.pi / 2, SPECIAL], dtype=np.float32)


def assert_within(result, exact, units):
    rounded = exact.astype(np.float32)
    special = ~np.isfinite(rounded) | (exact == 0)
    np.testing.assert_array_equal(result[special], rounded[special])
    assert (np.abs(result - exact) / np.spacing(np.abs(rounded)))[~special].max() <= units


@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_function_is_accurate_everywhere(name):
    exact, units = FUNCTIONS[name]
    values = floats()
    assert_within(mapped(getattr(T, name), values, "float32"), exact(values.astype(np.float64)), units)


@pytest.mark.parametrize("name", ["exp", "exp2"])
@np.errstate(all="ignore")
def test_fast_maths_only_flushes_the_tiniest_results(name):
    function, units = FUNCTIONS[name]
    values = floats()
    result, exact = mapped(getattr(T, name), values, "float32", fast=True), function(values.astype(np.float64))
    flushed = (result == 0) & (exact < 2.0**-125)
    assert_within(result[~flushed], exact[~flushed], units)
    assert flushed[values == -math.inf].all()


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@np.errstate(all="ignore")
def test_narrow_floats_widen_exactly_and_round_once(name):
    kind = np.dtype(getattr(ml_dtypes, name, name))
    every = np.arange(1 << 8 * kind.itemsize).astype(f"u{kind.itemsize}").view(kind)
    np.testing.assert_array_equal(mapped(T.float32, every, "float32"), every.astype(np.float32))

    ladder = np.unique(every.astype(np.float64))
    ladder = ladder[np.isfinite(ladder)]
    ties = (ladder[:-1] + ladder[1:]) / 2
    beside = np.concatenate([np.nextafter(ties, -math.inf), np.nextafter(ties, math.inf)])
    expected = np.concatenate([ladder[:-1], ladder[1:]])
    np.testing.assert_array_equal(mapped(lambda x: x, beside, name).astype(np.float64), expected)
    ties = ties.astype(np.float32)
    np.testing.assert_array_equal(mapped(lambda x: x, ties, name).astype(np.float64), ties.astype(kind).astype(float))


@pytest.mark.parametrize("name", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_floats_saturate_as_integers(name):
    """Into 8 bits they saturate at 32 and then wrap, as in TileLang."""
    limits = np.iinfo(name.replace("8", "32"))
    values = np.array([-1e30, -300.5, -1.9, -0.9, 0.9, 100.7, 300.5, 2.0**31, 2.0**32, 2.0**63, 1e30] * 9, np.float32)
    saturated = [min(max(int(value), limits.min), limits.max) for value in values]
    expected = np.array(saturated, limits.dtype).astype(name).tolist()
    assert mapped(lambda x: x, np.append(values, np.float32("nan")), name).tolist() == [*expected, 0]
