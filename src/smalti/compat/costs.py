"""TileLang's `Analyzer`: the work in a program's products, and the bytes that its copies move to and from tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from smalti import ir
from smalti.errors import CompileError

__all__ = ["AnalysisResult", "Analyzer"]


@dataclass(frozen=True)
class AnalysisResult:
    total_flops: int
    total_global_bytes: int


class Analyzer:
    @staticmethod
    def analysis(fn: ir.Program, device: Any = None) -> AnalysisResult:
        """Count over all blocks and steps. Both sides of a branch count, and a loop takes its longest course."""
        flops = moved = 0
        for kernel in fn.kernels:
            for statement, times in _runs(kernel.body, math.prod(_most(size, kernel.span) for size in kernel.grid)):
                if isinstance(statement, ir.Gemm):
                    flops += times * 2 * math.prod(statement.accumulator.shape) * statement.a.shape[1]
                elif isinstance(statement, ir.Copy):
                    sides = (side for side in (statement.source, statement.target) if side.buffer.scope == "global")
                    moved += times * sum(math.prod(side.shape) * side.buffer.dtype.bytes for side in sides)
        return AnalysisResult(flops, moved)


def _runs(body: ir.Body, times: int) -> Iterator[tuple[ir.Statement, int]]:
    for statement in body:
        yield statement, times
        if isinstance(statement, ir.For | ir.If) and ir.walk.contains([statement], ir.Gemm, ir.Copy):
            steps = _most(statement.stop - statement.start, statement.span) if isinstance(statement, ir.For) else 1
            for inner in ir.walk.bodies(statement):
                yield from _runs(inner, times * steps)
        elif isinstance(statement, ir.While) and ir.walk.contains([statement], ir.Gemm, ir.Copy):
            _most(None, statement.span)


def _most(count: ir.Expr | None, span: ir.Span | None) -> int:
    if count is None or any(var.high >= ir.dtypes.INT32.limits[1] - 1 for var in count.vars):
        raise CompileError("how often this runs is known only at run time", span, "Analyse it with fixed sizes.")
    return max(count.high, 0)
