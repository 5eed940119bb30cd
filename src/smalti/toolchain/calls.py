"""Calling conventions that the vendors' compiler libraries share."""

import ctypes
import hashlib
import os
from collections.abc import Sequence
from typing import Any

from smalti.libraries import Library
from smalti.libraries.versions import dotted


def string_array(strings: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(strings))(*map(os.fsencode, strings))


def fetch_bytes(library: Library, getter: str, handle: Any) -> bytes:
    """Call GETTERSize, then GETTER. The result is empty if there is nothing to get."""
    size = ctypes.c_size_t()
    if getattr(library, f"{getter}Size")(handle, ctypes.byref(size)):
        return b""
    buffer = ctypes.create_string_buffer(size.value + 1)  # nvJitLink's log sizes leave out the NUL
    getattr(library, getter)(handle, buffer)
    return buffer.raw[: size.value]


def fetch_text(library: Library, getter: str, handle: Any) -> str:
    return fetch_bytes(library, getter, handle).partition(b"\0")[0].decode(errors="replace")


def describe(title: str, library: Library) -> str:
    """The version and a hash of the build, since these libraries do not tell their patch level."""
    try:
        with open(library.path, "rb") as file:
            start = file.read(1 << 16) + str(os.fstat(file.fileno()).st_size).encode()
    except OSError:  # uninstalled while this process runs: share no cache entry with another
        start = os.urandom(16)
    return f"{title} {dotted(library.version)} (build {hashlib.sha256(start).hexdigest()[:8]})"
