"""Compilers that descend from Clang and run as programs: Moore Threads' mcc, MetaX's mxcc, and Clang itself."""

import functools
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from smalti.libraries import nvtx_range, places
from smalti.libraries.catalogue import METAX, MOORE_THREADS, Vendor
from smalti.libraries.loader import override_variable
from smalti.libraries.versions import first_version_in
from smalti.toolchain.compilers import Compiled, Request
from smalti.toolchain.flags import translate
from smalti.toolchain.headers import header_digest
from smalti.toolchain.programs import Program, run
from smalti.toolchain.values import Options, ToolchainError, encoded

_COMMON = ("-std=c++17", "-O3", "-fno-strict-aliasing")  # views and vector moves access memory through other types
_ONLY_NVCC = ("--ftz=", "--fmad=", "--prec-", "--diag-suppress=", "--use_fast_math", "-use_fast_math")


def clang_flags(request: Request) -> list[str]:
    """The user's flags, which are written for nvcc, after our own."""
    if request.link:
        raise ToolchainError(f"device code cannot be linked for {request.arch}", remedy="Put it in the prelude.")
    given = (flag for flag in translate(request.flags, Options()).compiler if not flag.startswith(_ONLY_NVCC))
    return [*_COMMON, *(flag.replace("--pre-include=", "--include=", 1) for flag in given)]


@dataclass(frozen=True, slots=True)
class Clang:
    """`flags(arch)` select device-only compilation. The source file ends in `suffix`."""

    program: Program
    suffix: str
    flags: Callable[[str], Sequence[str]]

    def identity(self, request: Request) -> str:
        parts = self.program.path, banner(self.program.path), self.flags(request.arch), clang_flags(request)
        return repr(parts) + header_digest(request.source, request.flags)

    def compile(self, request: Request) -> Compiled:
        flags = [*self.flags(request.arch), *clang_flags(request)]
        files = {f"kernel{self.suffix}": encoded(request.source, "source")}
        with nvtx_range(f"smalti: {self.program.name}"):
            binary, log = self.program.transform(flags, files, Options().timeout)
        if not binary:
            raise ToolchainError(f"{self.program.path} reported success, but wrote no binary", log)
        return Compiled(binary, log)


@functools.cache
def banner(path: str) -> str:
    return run([path, "--version"], Options().timeout)


def find_program(name: str, folders: Iterable[Path], spellings: Sequence[str] = (), oldest: int = 0) -> Program | None:
    """SMALTI_<NAME>_PATH and nothing else, if it is set. Otherwise the first in these folders or on PATH."""
    variable = override_variable(name)
    if override := os.environ.get(variable):
        path = Path(override).expanduser().absolute()
        try:
            return _examine(name, str(path / name if path.is_dir() else path))
        except ToolchainError as error:
            raise ToolchainError(f"{variable} is {override}, but {error.problem}", error.log) from None
    folders = [*folders, *places.listed_in("PATH")]
    paths = (shutil.which(folder.absolute() / each) for folder in folders for each in (name, *spellings))
    programs = (_examine(name, str(path)) for path in paths if path)
    return next((program for program in programs if not oldest or program.version >= (oldest,)), None)


def _examine(name: str, path: str) -> Program:
    return Program(name, path, first_version_in(banner(path).partition("version")[2]))


def kit_folders(vendor: Vendor, *inside: str) -> list[Path]:
    return [root / folder for root in places.vendor_roots(vendor) for folder in inside]


def find_mcc() -> Clang:
    if not (program := find_program("mcc", kit_folders(MOORE_THREADS, "bin"))):
        problem = "the target musa needs mcc, which is not under MUSA_HOME or /usr/local/musa, or on PATH"
        raise ToolchainError(problem, remedy="Install Moore Threads' MUSA SDK, and set MUSA_HOME to its folder.")
    return Clang(program, ".mu", lambda arch: ["-x", "musa", "-mtgpu", f"--cuda-gpu-arch={arch}", "--cuda-device-only"])


def find_mxcc() -> Clang:
    folders = kit_folders(METAX, "mxgpu_llvm/bin", "bin")
    if not (program := find_program("mxcc", folders)):
        problem = "the target maca needs mxcc, which is not under MACA_ROOT or /opt/maca, or on PATH"
        raise ToolchainError(problem, remedy="Install MetaX's MACA SDK, and set MACA_ROOT to its folder.")
    kit = Path(program.path).parent.parent
    root = kit.parent if kit.name == "mxgpu_llvm" else kit
    return Clang(
        program, ".maca", lambda arch: ["-x", "maca", f"-offload-arch={arch}", "-device-obj", f"--maca-path={root}"]
    )
