"""What to say of a name that the language does not have."""

import re
from collections.abc import Iterable

from smalti.errors import CompileError
from smalti.language import tracer

_LEFT_OUT = {
    r"tcgen05_\w+|\w+_tmem|clc_\w+|\w+_blockscaled": "It is for Blackwell's own instructions. Use T.gemm.",
    r"\w*gemm_sp\w*": "Use T.gemm_sp.",
    r"ptx_(mma|wgmma|ldmatrix)\w*|mma_\w+": "The compiler picks the tensor core instructions. Use T.gemm.",
    r"launch_thread|env_thread": "It is TVM's own. Use T.Kernel(threads=...) and T.get_thread_binding().",
    r"WS[A-Z]\w*|ws_op|annotate_ws_schedule": "The compiler makes the schedule. Use T.Pipelined, or T.ws by hand.",
    r"\w+TileScheduler": "Use T.Persistent.",
    r"(u?int|b?float)\d\w*x\d+": "There are no vector types. Use a T.vectorized loop.",
}


class MissingName(CompileError, AttributeError):
    """A name that smalti does not have. `hasattr` says False."""


def error(name: str, known: Iterable[str]) -> AttributeError:
    if name.startswith("__") and name.endswith("__"):
        return AttributeError(name)
    reason = next((reason for pattern, reason in _LEFT_OUT.items() if re.fullmatch(pattern, name)), "")
    remedy = reason or tracer.nearest(name, known, "T.") or "docs/language.md lists what it has."
    return MissingName(f"smalti's language has no T.{name}", tracer.here(), remedy)
