"""Random inputs, and comparison with a reference."""

import zlib

import ml_dtypes
import numpy as np
from conformance.targets import as_dtype


def _generator(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def integers(shape, dtype="int32", low=-8, high=8, seed=0):
    """Whole numbers in any dtype. Sums and products of small ones are exact, whatever their order."""
    dtype = as_dtype(dtype)
    low = max(low, 0) if dtype.kind in "ub" else low
    return _generator(shape, seed).integers(low, high, shape, endpoint=True).astype(dtype)


def any_bits(shape, dtype, seed=0):
    """Integers over the whole range of their dtype."""
    limits = np.iinfo(dtype)
    return _generator(shape, seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def normal(shape, dtype="float32", seed=0):
    return _generator(shape, seed).standard_normal(shape).astype(as_dtype(dtype))


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_equal(actual, expected):
    """Exactly, as numbers."""
    actual, expected = (
        each if each.dtype.kind in "biu" else wide(each) for each in map(np.asarray, (actual, expected))
    )
    np.testing.assert_array_equal(actual, np.broadcast_to(expected, actual.shape))


def assert_close(actual, expected, roundings=2, floor=0.0):
    """Within so many roundings of `actual`'s dtype, of each value or of `floor` if that is larger."""
    error = roundings * float(ml_dtypes.finfo(actual.dtype).eps) / 2
    np.testing.assert_allclose(wide(actual), expected, rtol=error, atol=error * floor)
