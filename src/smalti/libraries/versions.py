"""The few ways in which vendor libraries report their version.

Every result is read from a zeroed 64-bit cell, which suits an int and a size_t alike on little-endian machines.
"""

import ctypes
import re
from collections.abc import Callable
from typing import Any, TypeAlias

Version: TypeAlias = tuple[int, ...]
Reader: TypeAlias = Callable[[Any], Version]
"""Calls a library's version function. The answer is empty if the function fails."""


def dotted(version: Version) -> str:
    return ".".join(map(str, version)) or "unknown"


def first_version_in(text: str) -> Version:
    found = re.search(r"\d+(\.\d+)*", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def _unpack(number: int, weights: tuple[int, ...]) -> Version:
    digits = []
    for weight in weights:
        digit, number = divmod(number, weight)
        digits.append(digit)
    return tuple(digits)


def parts(count: int) -> Reader:
    """f(&major, &minor, ...)"""

    def read(function: Any) -> Version:
        cells = [ctypes.c_int64() for _ in range(count)]
        function(*map(ctypes.byref, cells))
        return tuple(cell.value for cell in cells) if any(cells) else ()

    return read


def packed(*weights: int) -> Reader:
    """f(&number), where the number is a weighted sum of the version's parts."""
    return lambda function: next((_unpack(number, weights) for number in parts(1)(function)), ())


def returned(*weights: int) -> Reader:
    """number = f()"""
    return lambda function: _unpack(function(), weights)


def properties(function: Any) -> Version:
    """f(which, &part), with 0, 1 and 2 for the major, minor and patch numbers."""
    cells = [ctypes.c_int64() for _ in range(3)]
    failed = any(function(which, ctypes.byref(cell)) for which, cell in enumerate(cells))
    return () if failed else tuple(cell.value for cell in cells)


def text(function: Any) -> Version:
    """f(buffer, size)"""
    buffer = ctypes.create_string_buffer(256)
    function(buffer, ctypes.c_size_t(len(buffer) - 1))
    return first_version_in(buffer.value.decode(errors="replace").rpartition("Version")[2])
