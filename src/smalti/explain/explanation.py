"""Lowering a kernel once more, with every pass watched."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from smalti import ir
from smalti.compiler import pipeline
from smalti.compiler.analysis.context import Note
from smalti.compiler.targets import get_target
from smalti.errors import CompileError, PerformanceWarning
from smalti.explain.page import page
from smalti.explain.report import KernelReport, report
from smalti.explain.text import text
from smalti.ir import signature, walk
from smalti.kernel.kernel import Kernel, settled
from smalti.kernel.target import Target, parse_target
from smalti.toolchain import Assembly, ToolchainError


@dataclass(frozen=True, repr=False)
class Explanation:
    """`kernels` has a report for each launch. `problem` says why the source could not be compiled, if it could not."""

    name: str
    target: str
    kernels: list[KernelReport]
    problem: str = ""

    def __repr__(self) -> str:
        return text(f"{self.name} for {self.target}", self.kernels, self.problem)

    def html(self) -> str:
        """One page with pictures and the IR after each pass. It has no script, and fetches nothing."""
        return page(f"{self.name} for {self.target}", self.kernels, self.problem)


def explain(kernel: Kernel, target: object = None) -> Explanation:
    """For a GPU target: by default the kernel's own, or else CUDA. It needs no GPU."""
    chosen = _gpu_target(kernel, parse_target(target))
    histories: list[list[tuple[str, ir.Kernel]]] = []

    def watch(name: str, result: ir.Kernel) -> None:
        if name == "trace":
            histories.append([])
        histories[-1].append((name, result))

    lowered = pipeline.lower(kernel.program, chosen.arch, kernel.options.settings, watch)
    log = problem = ""
    with warnings.catch_warnings(action="ignore", category=PerformanceWarning):  # the report has them all
        try:
            log = kernel.build(chosen).log
        except ToolchainError as error:
            problem = str(error)
    usages, chip = Assembly(b"", log).functions, get_target(chosen.arch)
    reports = [
        report(passes, notes, usages.get(signature.symbol(passes[-1][1])), chip)
        for passes, notes in zip(histories, _shares(lowered.notes, [passes[0][1] for passes in histories]), strict=True)
    ]
    return Explanation(kernel.program.name, str(chosen), reports, problem)


def _shares(notes: Sequence[Note], kernels: Sequence[ir.Kernel]) -> list[list[Note]]:
    """Each kernel's notes. One that names no kernel goes to those that have its line, or else to all."""
    places = [{kernel.span, *(step.span for step in walk.statements(kernel.body))} for kernel in kernels]
    known = set().union(*places)
    return [
        [
            note
            for note in notes
            if (note.kernel == kernel.name if note.kernel else note.span in spans or note.span not in known)
        ]
        for kernel, spans in zip(kernels, places, strict=True)
    ]


def _gpu_target(kernel: Kernel, asked: Target | None) -> Target:
    target = settled(asked or kernel.target or Target("cuda"))
    if target.backend == "simulate" and target.arch.startswith("sm_"):
        return replace(target, backend="cuda")
    if target.arch:
        return target
    if asked:
        raise CompileError(f"{asked} has no schedule or layouts to explain", remedy='Name a GPU, as in "cuda/sm_90a".')
    return settled(Target("cuda"))
