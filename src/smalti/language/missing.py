"""What to say of a name that the language does not have, or of a use that Python itself refuses."""

import inspect
import re
import sys
import traceback
from collections.abc import Iterable

from smalti.errors import CompileError, Span
from smalti.language import tracer

_NO_VECTORS = "There are no vector types. Use a T.vectorized loop."
_LEFT_OUT = {
    r"tcgen05_\w+|\w+_tmem|clc_\w+|\w+_blockscaled": "It is for Blackwell's own instructions. Use T.gemm.",
    r"\w*gemm_sp\w*": "Use T.gemm_sp.",
    r"ptx_(mma|wgmma|ldmatrix)\w*|mma_\w+": "The compiler picks the tensor core instructions. Use T.gemm.",
    r"launch_thread|env_thread": "It is TVM's own. Use T.Kernel(threads=...) and T.get_thread_binding().",
    r"WS[A-Z]\w*|ws_op|annotate_ws_schedule": "The compiler makes the schedule. Use T.Pipelined, or T.ws by hand.",
    r"\w+TileScheduler": "Use T.Persistent.",
    r"cluster_(arrive|wait)\w*": "Use T.cluster_sync, or an mbarrier.",
    r"(ld|st)[gs]\d+": "The compiler picks the width of each access. Assign a slice, as in `B[i:i+4] = A[i:i+4]`.",
    r"(u?int|b?float)\d\w*x\d+|Ramp|Broadcast|Shuffle|(add|sub|mul|fma|max|min|abs)2": _NO_VECTORS,
}


class MissingName(CompileError, AttributeError):
    """A name that smalti does not have. `hasattr` says False."""


def error(name: str, known: Iterable[str]) -> AttributeError:
    if name.startswith("__") and name.endswith("__"):
        return AttributeError(name)
    reason = next((reason for pattern, reason in _LEFT_OUT.items() if re.fullmatch(pattern, name)), "")
    remedy = reason or tracer.nearest(name, known, "T.") or "docs/language.md lists what it has."
    return MissingName(f"smalti's language has no T.{name}", tracer.here(), remedy)


def explained(error: Exception, trace: tracer.Trace) -> CompileError | None:
    """The error for a call that does not fit one of the language's signatures, or for too few or many loop names."""
    span = None
    for frame in traceback.extract_tb(error.__traceback__):
        if not tracer.is_own(frame.filename):
            end = frame.end_colno if frame.end_lineno == frame.lineno else 1 << 10
            span = Span(frame.filename, frame.lineno or 0, frame.colno or 0, end or 0, span)
    opened = trace.block.span
    if "values to unpack" in str(error) and span and opened and (span.file, span.line) == (opened.file, opened.line):
        return CompileError(f"the names do not match the indices: {error}", span, "Give one name for each extent.")
    call = re.match(r"([\w.<>]+)\(\) (.*)", str(error))
    if not (call and isinstance(error, TypeError)):
        return None
    for name, function in vars(sys.modules["smalti.language"]).items():
        if getattr(function, "__qualname__", None) == call[1].removesuffix(".__init__") and span and name in span.text:
            given = inspect.signature(function.__init__ if isinstance(function, type) else function).parameters  # type: ignore[misc]
            listed = ", ".join(str(each).partition(":")[0] for each in given.values() if each.name != "self")
            return CompileError(f"T.{name} {call[2]}", span, f"It is T.{name}({listed}).")
    return None
