"""What the checking targets, `interpret` and `simulate`, agree on besides arithmetic."""

import ctypes
import os

from smalti.errors import ArgumentError
from smalti.ir.dtypes import DType
from smalti.ir.numeric import Value

_STEP_LIMIT = 1_000_000


def step_limit() -> int:
    """How many loop steps a block may take before it counts as never ending."""
    text = os.environ.get("SMALTI_STEP_LIMIT", "").strip() or str(_STEP_LIMIT)
    if not (text.isdecimal() and int(text)):
        raise ArgumentError(f"SMALTI_STEP_LIMIT must be a positive whole number, not {text!r}")
    return int(text)


def printed(value: Value, dtype: DType) -> str:
    """One value as `Print` shows it on every target."""
    return f"{float(value):g}" if dtype.is_float else str(int(value))


def is_readable(address: int) -> bool:
    """A system call reports a bad address, where reading it here would end the process."""
    source, sink = os.pipe()
    try:
        return bool(address and os.write(sink, (ctypes.c_char * 1).from_address(address)))
    except OSError:
        return False
    finally:
        os.close(source)
        os.close(sink)
