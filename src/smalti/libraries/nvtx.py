"""Named ranges on the timeline of Nsight Systems and other NVTX tools, when SMALTI_NVTX asks for them."""

import contextlib
import os
from collections.abc import Iterator

from smalti.libraries.loader import load


def nvtx_enabled() -> bool:
    return os.environ.get("SMALTI_NVTX", "").lower() not in ("", "0", "false", "no", "off")


@contextlib.contextmanager
def nvtx_range(label: str) -> Iterator[None]:
    """A range around the block. If ranges are asked for, a missing NVTX library is an error."""
    if not nvtx_enabled():
        yield
        return
    nvtx = load("nvtx")
    nvtx.nvtxRangePushA(label.encode(errors="replace"))
    try:
        yield
    finally:
        nvtx.nvtxRangePop()
