"""The back ends by name, and what each makes of a program. Each imports its part of the compiler when it builds."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from smalti import ir
from smalti.errors import CompileError, PerformanceWarning
from smalti.kernel.options import Options
from smalti.kernel.planning import with_launches
from smalti.kernel.target import Target
from smalti.libraries import nvtx_range
from smalti.runtime.code import Code, DeviceCode, PythonCode
from smalti.runtime.plan import Plan


@dataclass(frozen=True)
class Job:
    """A program in tile IR with its signature, and a target whose architecture is settled."""

    program: ir.Program
    signature: Plan
    target: Target
    options: Options


@dataclass(frozen=True)
class Build:
    """A program built for one target. A checking target's source is its IR, and it has no binary."""

    target: Target
    code: Code = field(repr=False)
    source: str = field(repr=False)
    binary: bytes = field(default=b"", repr=False)
    log: str = field(default="", repr=False)

    @property
    def plan(self) -> Plan:
        return self.code.plan


@dataclass(frozen=True)
class Backend:
    """`platform` is where its tensors must be, or None for anywhere. `default_arch` serves where there is no device."""

    build: Callable[[Job], Build]
    platform: str | None = None
    default_arch: str = ""


def lower(job: Job) -> tuple[ir.Program, Plan]:
    """The program in thread IR, and the plan that launches it."""
    from smalti.kernel import pipeline

    with nvtx_range(f"smalti: lower {job.program.name}"):
        lowered = pipeline.lower(job.program, job.target.arch, job.options.settings)
    return lowered.program, with_launches(job.signature, lowered.program)


def _interpret(job: Job) -> Build:
    from smalti.interpret import run

    return Build(job.target, PythonCode(job.signature, functools.partial(run, job.program)), ir.show(job.program))


def _simulate(job: Job) -> Build:
    from smalti.simulate import run

    program, plan = lower(job)
    return Build(job.target, PythonCode(plan, lambda values: run(program, values, job.target.arch)), ir.show(program))


def _cuda(job: Job) -> Build:
    from smalti import toolchain
    from smalti.runtime.bundle_plan import plan_from_json, plan_to_json

    flags, link = job.options.flags, job.options.link

    def build() -> dict[str, bytes]:
        from smalti.emit.cuda import print_program

        program, plan = lower(job)
        source = print_program(program, job.target.arch)
        assembly = toolchain.compile_cuda(source, job.target.arch, flags=flags, link=link)
        texts = {
            "source": source,
            "plan": plan_to_json(plan),
            "log": assembly.log,
            "headers": toolchain.header_digest(source, flags),
        }
        return {"binary": assembly.cubin, **{name: text.encode() for name, text in texts.items()}}

    def is_fresh(parts: Mapping[str, bytes]) -> bool:
        return parts["headers"].decode() == toolchain.header_digest(parts["source"].decode(), flags)

    key = [ir.show(job.program, lines=True), repr(job.signature), str(job.target), repr(job.options.settings)]
    parts = toolchain.cached(
        [*key, toolchain.package_digest(), toolchain.identity(flags=flags, link=link)], build, is_fresh
    )
    binary, log = parts["binary"], parts["log"].decode()
    for function, usage in toolchain.Assembly(binary, log).functions.items():
        if usage.spill_bytes:
            message = f"{function} spills {usage.spill_bytes} bytes of registers. Use smaller tiles or more threads."
            span = job.program.span
            warnings.warn_explicit(
                message, PerformanceWarning, span.file if span else job.program.name, span.line if span else 0
            )
    return Build(job.target, DeviceCode(plan_from_json(parts["plan"]), binary), parts["source"].decode(), binary, log)


BACKENDS = {
    "cuda": Backend(_cuda, "cuda", "sm_90a"),
    "interpret": Backend(_interpret),
    "simulate": Backend(_simulate, None, "sm_90a"),
}

FOLLOWING = {"cuda": "cuda", "cpu": "interpret"}
"""The back end for each platform's tensors, when a kernel has no target."""


def find_backend(name: str) -> Backend:
    if name not in BACKENDS:
        raise CompileError(
            f"smalti has no target named {name!r}", remedy=f"Choose among {', '.join(sorted(BACKENDS))}."
        )
    return BACKENDS[name]
