"""Stopping in a debugger at a line of the kernel, in a frame whose variables are the kernel's, as NumPy arrays."""

import ast
import bdb
import sys
from pathlib import Path
from typing import Any

from smalti.errors import ArgumentError, Span
from smalti.interpret.lanes import Lanes
from smalti.ir import walk


def is_wanted(lanes: Lanes) -> bool:
    return bool(lanes.launch.stop_at) or _is_in_debugger()


def _is_in_debugger() -> bool:
    return isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb)


def visit(lanes: Lanes, span: Span) -> None:
    """Run an empty statement that seems to stand at the span, where SMALTI_BREAK or a breakpoint of pdb stops."""
    source = "pass"
    if _is_named(lanes.launch.stop_at, span):
        source = "breakpoint()\npass"
    elif not _is_in_debugger():
        return
    module = ast.parse(source)
    for statement in module.body:
        # Before 3.13, pdb stops only when a new line begins.
        early = isinstance(statement, ast.Expr) and sys.version_info < (3, 13)
        ast.increment_lineno(statement, span.line - statement.lineno - early)
    code = compile(module, span.file, "exec").replace(co_name=lanes.launch.kernel.name)
    exec(code, {"__name__": lanes.launch.kernel.name}, _variables(lanes))


def _is_named(places: str, span: Span) -> bool:
    for place in filter(None, places.split(",")):
        file, _, line = place.strip().rpartition(":")
        if not (file and line.isdecimal()):
            raise ArgumentError(f"SMALTI_BREAK must look like kernels.py:21, not {place!r}")
        parts = Path(file).parts
        if int(line) == span.line and Path(span.file).absolute().parts[-len(parts) :] == parts:
            return True
    return False


def _variables(lanes: Lanes) -> dict[str, Any]:
    buffers = [buffer for buffer in walk.buffers(lanes.launch.kernel.body) if buffer.scope != "barrier"]
    known = [buffer for buffer in buffers if all(var in lanes.values for var in buffer.root.vars | buffer.vars)]
    scalars = {str(getattr(var, "name", var)): value for var, (value, _) in lanes.values.items()}
    return scalars | {buffer.name: lanes.tile(buffer).data for buffer in known}
