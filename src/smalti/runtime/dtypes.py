"""Dtypes by name, as DLPack and NumPy know them."""

import functools
import operator
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np

from smalti.errors import ArgumentError, SmaltiError

POINTER = "pointer"
PACKED = "float4_e2m1fn"
"""Two to a byte, along the last axis. Its tensors may also be passed as bytes."""

_WIDTHS = (8, 16, 32, 64)
_EIGHT_BIT_FLOATS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")


def _key(code: int, bits: int, lanes: int = 1) -> int:
    return code | bits << 8 | lanes << 16


KEYS = {
    **{f"int{bits}": _key(0, bits) for bits in _WIDTHS},
    **{f"uint{bits}": _key(1, bits) for bits in _WIDTHS},
    **{f"float{bits}": _key(2, bits) for bits in _WIDTHS[1:]},
    **{f"complex{bits}": _key(5, bits) for bits in (32, 64, 128)},
    **{f"float8_{kind}": _key(code, 8) for code, kind in enumerate(_EIGHT_BIT_FLOATS, start=7)},
    "bfloat16": _key(4, 16),
    "bool": _key(6, 8),
    PACKED: _key(17, 4, 2),
}
"""DLPack's code, bits and lanes, in one number."""

_NAMES = {key: name for name, key in KEYS.items()}


def key_of(dtype: str) -> int:
    if dtype not in KEYS:
        raise SmaltiError(f"no tensor has the dtype {dtype!r}")
    return KEYS[dtype]


def read_name(dtype: Any) -> str:
    """The name of a dtype that is given as a string, or as NumPy, JAX or PyTorch has it."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.").removesuffix("_x2")
    key_of(name)
    return name


def name_of(key: int) -> str:
    return _NAMES.get(key) or f"DLPack's type {key & 0xFF} of {key >> 8 & 0xFF} bits"


def key_bytes(key: int) -> int:
    return ((key >> 8 & 0xFF) * (key >> 16 & 0xFFFF) + 7) // 8


def item_bytes(dtype: str) -> int:
    return 8 if dtype == POINTER else key_bytes(key_of(dtype))


def accepts(expected: str, given: str) -> bool:
    return given == expected or (expected == PACKED and given in ("uint8", "int8"))


@functools.cache
def numpy_dtype(dtype: str) -> np.dtype[Any]:
    if dtype.startswith(("bfloat", "float8")):
        import ml_dtypes

        found: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype))
        return found
    return np.dtype({PACKED: "uint8", POINTER: "uint64"}.get(dtype, dtype))


def numpy_name(dtype: np.dtype[Any]) -> str:
    """NumPy's own 4-bit floats take a byte each, so they are not what kernels mean by that name."""
    return f"unpacked {PACKED}" if dtype.name == PACKED else str(dtype)


class NumpyKeys(dict[np.dtype[Any], int]):
    """The key of each NumPy dtype. One that no kernel takes gets a made-up key, by which errors can name it."""

    def __missing__(self, dtype: np.dtype[Any]) -> int:
        name = numpy_name(dtype)
        self[dtype] = key = KEYS.get(name) or _key(0xFF, 8) | len(_NAMES) << 32
        _NAMES[key] = name
        return key


def integer_range(dtype: str) -> tuple[int, int] | None:
    """The lowest and highest values, or None for a float."""
    if dtype == "bool":
        return 0, 1
    if numpy_dtype(dtype).kind not in "iu":
        return None
    limits = np.iinfo(numpy_dtype(dtype))
    return limits.min, limits.max


def scalar_bits(dtype: str, value: object, label: str) -> int:
    """A scalar argument as the launcher holds it: in the low bytes of a signed 64-bit integer."""
    if limits := integer_range(dtype):
        if isinstance(value, np.bool_) or (value is None and dtype == POINTER):
            value = bool(value)
        if not isinstance(value, SupportsIndex):
            raise ArgumentError(
                f"{label} must be {'a tensor or an address' if dtype == POINTER else 'an integer'}, not {value!r:.60}"
            )
        number = operator.index(value)
        if not limits[0] <= number <= limits[1]:
            raise ArgumentError(
                f"{label} is {number if number.bit_length() < 200 else 'huge'}, which does not fit {dtype}"
            )
        return number - (number >> 63 << 64) if number > 0 else number
    try:
        if not isinstance(value, SupportsFloat) or isinstance(value, np.complexfloating):
            raise TypeError
        with np.errstate(over="ignore"):
            rounded = np.float64(float(value)).astype(numpy_dtype(dtype))
    except (TypeError, OverflowError):
        raise ArgumentError(f"{label} must be a real number that fits {dtype}, not a {type(value).__name__}") from None
    return int.from_bytes(rounded.tobytes().ljust(8, b"\0"), "little", signed=True)


def scalar_value(dtype: str, bits: int) -> Any:
    """The inverse of `scalar_bits`, as a Python number."""
    return np.frombuffer(bits.to_bytes(8, "little", signed=True), numpy_dtype(dtype), 1)[0].item()
