"""The probes of `smalti doctor`. They run in a child process, since vendor code may crash."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from smalti import libraries, toolchain
from smalti.errors import SmaltiError
from smalti.libraries.loader import override_variable
from smalti.libraries.versions import dotted
from smalti.toolchain import clangs, cutedsl, hip, host, programs
from smalti.toolchain.frontends import find_frontend

Answer: TypeAlias = dict[str, Any]
"""Its "status" is "ok", "missing", "unsupported" or "broken". Unless it is "ok", "error" says why."""

_MARK = "smalti-doctor-answer "
_CHILD = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from smalti.cli.probes import serve; serve()"


def ask(questions: Sequence[str], timeout: float) -> dict[str, Answer]:
    """A question is "library NAME", "provider NAME", "backend NAME", "compiler" or "devices"."""
    answers: dict[str, Answer] = {}
    while pending := [question for question in questions if question not in answers]:
        try:
            said = programs.run([sys.executable, "-P", "-c", _CHILD, json.dumps(sys.path), *pending], timeout)
            fate = "exited"
        except toolchain.ToolchainError as error:
            said, fate = error.log, error.problem.removeprefix(sys.executable).strip()
        before = len(answers)
        for line in said.splitlines():
            with contextlib.suppress(ValueError):
                answers.update(json.loads(line.removeprefix(_MARK)) if line.startswith(_MARK) else {})
        if len(answers) == before:  # blame only what fails in a process of its own
            problem = f"the process that tried it {fate}"
            answers[pending[0]] = {"status": "broken", "error": problem, "log": said.strip()[-2000:]}
    return answers


def serve() -> None:
    for question in sys.argv[2:]:
        kind, _, name = question.partition(" ")
        try:
            answer = {"status": "ok"} | _PROBES[kind](name)
        except libraries.LibraryNotFound as error:
            status = (
                "broken" if os.environ.get(override_variable(name)) else "missing" if error.tried else "unsupported"
            )
            tried = [{"place": place, "reason": reason} for place, reason in error.tried]
            answer = {"status": status, "error": error.problem, "remedy": error.remedy, "tried": tried}
        except toolchain.ToolchainError as error:
            status = "broken" if isinstance(error, programs.BadOverride | programs.ToolFailed) else "missing"
            answer = {"status": status, "error": error.problem, "remedy": error.remedy, "log": error.log}
        except SmaltiError as error:
            answer = {"status": "broken", "error": str(error)}
        print(f"\n{_MARK}{json.dumps({question: answer})}", flush=True)


def _library(name: str) -> Answer:
    library = libraries.load(name)
    return {"path": library.path, "version": library.version}


def _provider(name: str) -> Answer:
    provider = toolchain.get_provider(name)
    return {
        "name": provider.name,
        "identity": provider.identity,
        "version": getattr(provider, "version", ()),
        "fault": getattr(provider, "fault", ""),
        "remedy": getattr(provider, "upgrade", ""),
        "supports_relocatable": provider.supports_relocatable,
        "supports_link": provider.supports_link,
        "passed_over": provider.passed_over,
    }


def _compiler(_: str) -> Answer:
    toolchain.compile_cuda('extern "C" __global__ void probe(float* x) { *x = 1; }', "sm_80")
    return {"identity": find_frontend().identity, "version": find_frontend().version}


def _hip_compiler() -> object:
    found = hip.find_compiler()
    if isinstance(found, hip.Hiprtc):
        return f"hiprtc {dotted(found.library.version)} ({found.library.path})"
    return hip.find_clang()


OTHER_COMPILERS: dict[str, Callable[[], object]] = {
    "cpu": lambda: host.host_compiler().command[0],
    "cutedsl": lambda: f"nvidia-cutlass-dsl {cutedsl.CuteCompiler().version}",
    "hip": _hip_compiler,
    "musa": lambda: clangs.find_mcc().program,
    "maca": lambda: clangs.find_mxcc().program,
}


def _backend(name: str) -> Answer:
    return {"identity": str(OTHER_COMPILERS[name]())}


def _devices(_: str) -> Answer:
    from smalti.runtime.devices import devices

    facts = ("index", "name", "arch", "capability", "sm_count")
    return {"devices": [{fact: getattr(device, fact) for fact in facts} for device in devices()]}


_PROBES = {"library": _library, "provider": _provider, "backend": _backend, "compiler": _compiler, "devices": _devices}
