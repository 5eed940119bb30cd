"""Tensors as the launcher saw them, and NumPy arrays over their memory."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smalti.runtime import dtypes

_SEARCH_LIMIT = 100_000


class View(NamedTuple):
    """`device` and `dtype` are keys, and strides count elements."""

    address: int
    device: int
    dtype: int
    rank: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Layout(NamedTuple):
    """What a kernel's signature says about a tensor. While a framework traces, the numbers may be symbolic."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: str


def dense_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


class _Memory:
    def __init__(self, interface: dict[str, object], owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def host_array(address: int, layout: Layout, writable: bool, owner: object = None) -> NDArray[Any]:
    """An array over memory that `owner` keeps alive."""
    dtype = dtypes.numpy_dtype(layout.dtype)
    if 0 in layout.shape:
        return np.empty(layout.shape, dtype)
    return _raw_array(address, layout.shape, layout.strides, dtype.itemsize, writable, owner).view(dtype)


def _raw_array(
    address: int, shape: Sequence[int], strides: Sequence[int], width: int, writable: bool = False, owner: object = None
) -> NDArray[Any]:
    steps = tuple(stride * width for stride in strides)
    interface = {"version": 3, "data": (address, not writable), "shape": shape, "strides": steps}
    return np.asarray(_Memory({**interface, "typestr": f"|V{width}"}, owner))


def share_elements(left: View, right: View) -> bool:
    """Whether two views touch one byte. No memory is read. If that is too hard to tell, they are taken to."""
    base = min(left.address, right.address) - 1
    return _share(left._replace(address=left.address - base), right._replace(address=right.address - base))


@functools.lru_cache(maxsize=1024)
def _share(left: View, right: View) -> bool:
    first, second = (
        _raw_array(view.address, view.shape, view.strides, dtypes.key_bytes(view.dtype)) for view in (left, right)
    )
    try:
        return bool(np.shares_memory(first, second, max_work=_SEARCH_LIMIT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
