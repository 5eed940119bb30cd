"""What to say of a name that the language does not have, or of a use that Python itself refuses."""

import inspect
import re
import sys
import traceback
from collections.abc import Iterable

from smalti.errors import CompileError, Span
from smalti.language import tracer

_LEFT_OUT = {
    r"\w*gemm_sp\w*": "Use T.gemm_sp.",
    r"ptx_(mma|wgmma|tcgen05|ldmatrix)\w*|mma_\w+|\w+_tcgen05_\w+": "The compiler picks instructions. Use T.gemm.",
    r"env_thread|axis|init|decl_buffer|While|Let|LetStmt|call_intrin": "It is TVM's own. Write it as plain Python.",
    r"\w+TileScheduler": "Use T.Persistent or T.PersistentTileScheduler.",
}
_ELSEWHERE = {
    "dot matmul mm mma": "T.gemm(A, B, C), which adds A @ B to C",
    "load store memcpy": "T.copy, or indexing",
    "where": "T.if_then_else",
    "zeros ones full zeros_like": "T.alloc_fragment and then T.fill",
    "arange range static_range": "T.Parallel or T.serial",
    "program_id block_idx blockIdx": "T.get_block_binding, or `with T.Kernel(...) as block`",
    "num_programs gridDim": "T.get_block_extent",
    "thread_idx threadIdx thread_id": "T.get_thread_binding",
    "maximum": "T.max",
    "minimum": "T.min",
    "amax": "T.reduce_max",
    "amin": "T.reduce_min",
    "sum mean": "T.reduce_sum",
    "clip": "T.clamp",
    "trans permute": "T.transpose",
    "barrier sync syncthreads __syncthreads debug_barrier": "T.sync_threads",
    "to astype convert": "T.cast",
    "bitcast": "T.reinterpret",
    "inf INF": "T.infinity(dtype)",
    "relu": "T.max(x, 0)",
    "jit": "smalti.jit",
    "rand random": "T.rng_rand_float",
    "printf device_print": "T.print",
    "fp16 f16": "T.float16",
    "bf16": "T.bfloat16",
    "fp32 f32": "T.float32",
}
"""What users of Triton, CUDA and NumPy try."""


class MissingName(CompileError, AttributeError):
    """A name that smalti does not have. `hasattr` says False."""


def error(name: str, known: Iterable[str]) -> AttributeError:
    if name.startswith("__") and name.endswith("__"):
        return AttributeError(name)
    reason = next((reason for pattern, reason in _LEFT_OUT.items() if re.fullmatch(pattern, name)), "")
    meant = next((f"Did you mean {ours}?" for names, ours in _ELSEWHERE.items() if name in names.split()), "")
    remedy = reason or meant or tracer.nearest(name, known, "T.") or "docs/language.md lists what it has."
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
