"""Float constants, rounded to their dtype."""

import math
import struct

from smalti.ir import dtypes
from smalti.ir.dtypes import DType

# The bits of the fraction, and the code of the largest finite value.
_FORMATS = {
    dtypes.FLOAT32: (23, 0x7F7FFFFF),
    dtypes.BFLOAT16: (7, 0x7F7F),
    dtypes.FLOAT16: (10, 0x7BFF),
    dtypes.FLOAT8_E5M2: (2, 0x7B),
    dtypes.FLOAT8_E4M3: (3, 0x7E),
}


def _least_exponent(dtype: DType) -> int:
    return 2 - (1 << dtype.bits - 2 - _FORMATS[dtype][0])


def encode(value: float, dtype: DType) -> int:
    """The bits of the nearest value, with ties to even. The 8-bit floats saturate."""
    if dtype is dtypes.FLOAT64:
        return int.from_bytes(struct.pack("<d", value), "little")
    fraction, largest = _FORMATS[dtype]
    sign = 1 << dtype.bits - 1
    if math.isnan(value):
        return sign - 1
    size = min(abs(value), 1e300)
    exponent = max(math.frexp(size)[1] - 1 if size else -1000, _least_exponent(dtype))
    code = round(math.ldexp(size, fraction - exponent)) + (exponent - _least_exponent(dtype) << fraction)
    return min(code, largest + (dtype.bits > 8)) | (sign if math.copysign(1, value) < 0 else 0)


def rounded(value: float, dtype: DType) -> float:
    if dtype is dtypes.FLOAT64 or math.isnan(value):
        return value
    fraction, largest = _FORMATS[dtype]
    code = encode(abs(value), dtype)
    steps = max((code >> fraction) - 1, 0)
    size = math.ldexp(code - (steps << fraction), steps + _least_exponent(dtype) - fraction)
    return math.copysign(math.inf if code > largest else size, value)


def shortest(value: float) -> str:
    """The fewest decimal digits that give back a finite float32."""
    candidates = (float(f"{value:.{digits}e}") for digits in range(9))
    return repr(next(each for each in candidates if rounded(each, dtypes.FLOAT32) == value))
