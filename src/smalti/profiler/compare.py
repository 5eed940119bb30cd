"""Comparing results, be they torch tensors or NumPy arrays."""

import sys
from typing import Any

import ml_dtypes
import numpy as np

from smalti.runtime.frameworks import is_torch


def as_list(results: Any) -> list[Any]:
    """What a function returned, be it nothing, one tensor or several."""
    return [] if results is None else list(results) if isinstance(results, list | tuple) else [results]


def clone(value: Any) -> Any:
    """A copy with the same strides, of a tensor that can be written. Anything else is returned as it is."""
    if is_torch(value):
        if any(stride == 0 and extent > 1 for extent, stride in zip(value.shape, value.stride(), strict=True)):
            return value
        return value.new_empty_strided(value.shape, value.stride()).copy_(value.detach())
    if isinstance(value, np.ndarray) and value.flags.writeable:
        if value.flags.c_contiguous or min(value.strides) <= 0:
            return value.copy()
        copy = strided_array(value.shape, value.strides, value.dtype)
        copy[...] = value
        return copy
    return value


def strided_array(shape: tuple[int, ...], byte_strides: tuple[int, ...], dtype: Any) -> Any:
    span = sum(max(0, extent - 1) * stride for extent, stride in zip(shape, byte_strides, strict=True))
    return np.ndarray(shape, dtype, np.zeros(span + np.dtype(dtype).itemsize, np.uint8), strides=byte_strides)


def library_of(value: Any) -> Any:
    """torch or numpy, for the functions that both have under one name."""
    return sys.modules["torch"] if is_torch(value) else np


def dtype_name(value: Any) -> str:
    return str(value.dtype).removeprefix("torch.")


def float_facts(dtype: str) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def raw_bytes(value: Any) -> Any:
    """The elements' bytes in row-major order, in the tensor's own library."""
    if is_torch(value):
        torch = library_of(value)
        return value.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
    return np.ascontiguousarray(_as_numpy(value)).reshape(-1).view(np.uint8)


def identical(left: Any, right: Any) -> bool:
    """Whether they hold the same bits."""
    if left.shape != right.shape or left.dtype != right.dtype:
        return False
    return bool((raw_bytes(left) == raw_bytes(right)).all())


def mismatch(
    actual: Any, expected: Any, rtol: float, atol: float, max_mismatched_ratio: float, equal_nan: bool = True
) -> str:
    """How the two differ beyond `atol + rtol * abs(expected)`, or "" if they do in no more elements than allowed."""
    if how := shape_mismatch(actual, expected):
        return how
    pair = Pair(actual, expected)
    with np.errstate(all="ignore"):
        limit = atol + rtol * abs(pair.expected)
    return pair.mismatch(limit, f"atol={atol}, rtol={rtol}", max_mismatched_ratio, equal_nan)


def shape_mismatch(actual: Any, expected: Any) -> str:
    left, right = tuple(np.shape(actual)), tuple(np.shape(expected))
    return "" if left == right else f"the shapes differ: {left} and {right}"


class Pair:
    """Two tensors of one shape. `actual` and `expected` are flat, in double precision, and on one device."""

    def __init__(self, actual: Any, expected: Any) -> None:
        self.shape = tuple(np.shape(actual))
        if is_torch(actual) and is_torch(expected):
            actual, expected = actual.detach(), expected.detach().to(actual.device)
        else:
            actual, expected = _as_numpy(actual), _as_numpy(expected)
        self._left, self._right = actual.reshape(-1), expected.reshape(-1)
        self.actual, self.expected = widened(self._left), widened(self._right)

    def mismatch(self, limit: Any, limit_text: str, max_mismatched_ratio: float, equal_nan: bool = True) -> str:
        """How they differ by more than each element's `limit`, or "" if they do in no more elements than allowed.

        A NaN on one side is never allowed: rounding does not make one, and it marks what was never written.
        """
        left, right, actual, expected = self._left, self._right, self.actual, self.expected
        with np.errstate(all="ignore"):
            distance = abs(actual - expected)
            equal = left == right if left.dtype == right.dtype and "int" in str(left.dtype) else actual == expected
            # Large integers can differ at distance 0, since float64 cannot tell them apart.
            close = equal | ((distance <= limit) & (distance < np.inf) & ((distance > 0) | (limit >= 1)))
        if equal_nan:
            close |= (actual != actual) & (expected != expected)
        wrong, total = int((~close).sum()), len(close)
        lost = int((((actual != actual) | (expected != expected)) & ~close).sum())
        if wrong <= int(total * max_mismatched_ratio) and not lost:
            return ""
        first = int((~close * 1).argmax())
        where = tuple(map(int, np.unravel_index(first, self.shape)))
        worst = f"the largest difference is {float(distance[~close].max()):.6g}"
        return (
            f"{wrong} of {total} elements differ by more than {limit_text} ({max_mismatched_ratio:.2%} may);"
            f" the first is at {where}: {left[first].item()}, not {right[first].item()}; "
            + (f"{lost} are NaN on one side" if lost else worst)
        )


def _as_numpy(value: Any) -> Any:
    if is_torch(value):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value.get() if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get") else value)


def widened(value: Any) -> Any:
    if "complex" in str(value.dtype):
        return value
    return value.double() if is_torch(value) else value.astype(np.float64)
