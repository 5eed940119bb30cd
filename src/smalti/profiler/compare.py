"""Comparing results, be they torch tensors or NumPy arrays."""

import sys
from typing import Any

import numpy as np


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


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


def mismatch(
    actual: Any, expected: Any, rtol: float, atol: float, max_mismatched_ratio: float, equal_nan: bool = True
) -> str:
    """How the two differ beyond `atol + rtol * abs(expected)`, or "" if they do in no more elements than allowed.

    A NaN on one side is never let off: rounding does not make one, and it marks what was never written.
    """
    if np.shape(actual) != np.shape(expected):
        return f"the shapes differ: {tuple(np.shape(actual))} and {tuple(np.shape(expected))}"
    left, right = _alike(actual, expected)
    wide_left, wide_right = _widened(left), _widened(right)
    with np.errstate(all="ignore"):
        distance = abs(wide_left - wide_right)
        equal = left == right if left.dtype == right.dtype and "int" in str(left.dtype) else wide_left == wide_right
        # At distance 0 and unequal are large integers, which float64 cannot tell apart.
        limit = atol + rtol * abs(wide_right)
        close = equal | ((distance <= limit) & (distance < np.inf) & ((distance > 0) | (limit >= 1)))
    if equal_nan:
        close |= (wide_left != wide_left) & (wide_right != wide_right)
    wrong, total = int((~close).sum()), len(close)
    lost = int((((wide_left != wide_left) | (wide_right != wide_right)) & ~close).sum())
    if wrong <= int(total * max_mismatched_ratio) and not lost:
        return ""
    first = int((~close * 1).argmax())
    where = tuple(map(int, np.unravel_index(first, np.shape(actual))))
    return (
        f"{wrong} of {total} elements differ by more than atol={atol}, rtol={rtol}"
        f" ({max_mismatched_ratio:.2%} may); the first is at {where}: {left[first].item()}, not {right[first].item()}; "
        + (f"{lost} are NaN on one side" if lost else f"the largest difference is {float(distance[~close].max()):.6g}")
    )


def _alike(actual: Any, expected: Any) -> tuple[Any, Any]:
    """Flat, and of one library on one device."""
    if is_torch(actual) and is_torch(expected):
        return actual.detach().reshape(-1), expected.detach().to(actual.device).reshape(-1)
    return _as_numpy(actual).reshape(-1), _as_numpy(expected).reshape(-1)


def _as_numpy(value: Any) -> Any:
    if is_torch(value):
        return (value.double() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value.get() if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get") else value)


def _widened(value: Any) -> Any:
    if "complex" in str(value.dtype):
        return value
    return value.double() if is_torch(value) else value.astype(np.float64)
