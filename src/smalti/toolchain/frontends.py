"""The C++ compilers: NVRTC, or nvcc where NVRTC is missing. Each gives PTX, or goes straight on to a cubin."""

import ctypes
import functools
import os
import re
from typing import Literal, Protocol, TypeAlias

from smalti.libraries import CATALOGUE, LibraryNotFound, load
from smalti.libraries.loader import override_variable
from smalti.libraries.versions import Version
from smalti.toolchain.calls import describe, fetch_bytes, fetch_text, string_array
from smalti.toolchain.flags import Flags
from smalti.toolchain.headers import cuda_include_folders, includes_anything
from smalti.toolchain.programs import BadOverride, Program, ToolFailed, installed, run
from smalti.toolchain.values import Options, ToolchainError, encoded

Output: TypeAlias = Literal["cubin", "ptx", "linkable ptx"]

_FILE_NAME = "kernel.cu"
_MANY_KERNELS = 6  # which are worth as many threads


class Frontend(Protocol):
    version: Version
    identity: str

    @property
    def capabilities(self) -> list[int]:
        """The chips that it knows, such as 86 for sm_86."""

    def compile(self, source: str, arch: str, flags: Flags, output: Output) -> tuple[bytes, str]:
        """The output and the log."""


def _common_flags(arch: str, flags: Flags, output: Output) -> list[str]:
    options = flags.options
    words = [f"-arch={arch if output == 'cubin' else arch.replace('sm_', 'compute_')}", *flags.compiler]
    words += [] if flags.values("--std=") else ["--std=c++17"]
    words += ["-G"] if options.debug_info else ["-lineinfo"] * options.line_info
    if output == "cubin":  # the compiler hands -g and -lineinfo on by itself
        words += (f"-Xptxas={flag}" for flag in options.ptxas_flags() if flag not in ("-g", "-lineinfo"))
    return words + ["-rdc=true"] * (output == "linkable ptx")


class Nvrtc:
    def __init__(self) -> None:
        self.library = load("nvrtc")
        self.version = self.library.version
        self.identity = describe("NVRTC", self.library)

    @functools.cached_property
    def capabilities(self) -> list[int]:
        count = ctypes.c_int()
        self.library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        self.library.nvrtcGetSupportedArchs(numbers)
        return list(numbers)

    def compile(self, source: str, arch: str, flags: Flags, output: Output) -> tuple[bytes, str]:
        words = [*_common_flags(arch, flags, output), "-default-device"]  # or a generic lambda counts as host code
        if self.version >= (12, 9):
            words.append("--no-cache")  # its own cache would start the driver, and a hit would have no log
            if source.count("__launch_bounds__") >= _MANY_KERNELS:
                words.append(f"--split-compile={_MANY_KERNELS}")
        if includes_anything(source) or flags.values("--pre-include="):
            words += (f"-I{folder}" for folder in cuda_include_folders(self.library.path, self.version[0]))
        library, program = self.library, ctypes.c_void_p()
        text = encoded(source, "CUDA source")
        status = library.nvrtcCreateProgram(ctypes.byref(program), text, _FILE_NAME.encode(), 0, None, None)
        try:
            status = status or library.nvrtcCompileProgram(program, len(words), string_array(words))
            log = fetch_text(library, "nvrtcGetProgramLog", program)
            if status:
                cause = library.function("nvrtcGetErrorString", ctypes.c_char_p)(status).decode()
                raise ToolFailed(f"{self.identity} could not compile for {arch}: {cause}", log)
            return fetch_bytes(library, "nvrtcGetCUBIN" if output == "cubin" else "nvrtcGetPTX", program), log
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))


class Nvcc:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.version = program.version
        self.identity = str(program)

    @functools.cached_property
    def capabilities(self) -> list[int]:
        listed = run([self.program.path, "--list-gpu-code"], Options().timeout)
        return [int(number) for number in re.findall(r"^sm_(\d+)$", listed, re.MULTILINE)]

    def compile(self, source: str, arch: str, flags: Flags, output: Output) -> tuple[bytes, str]:
        words = ["-cubin" if output == "cubin" else "-ptx", "--expt-relaxed-constexpr", "--extended-lambda"]
        # nvcc would cut a macro's value at each comma.
        words += (w.replace(",", r"\,") if w.startswith("-D") else w for w in _common_flags(arch, flags, output))
        files = {_FILE_NAME: encoded(source, "CUDA source")}
        return self.program.transform([*words, f"-I{os.getcwd()}"], files, flags.options.timeout)


def find_nvcc(notes: list[str]) -> Nvcc | None:
    return next(map(Nvcc, installed("nvcc", notes)), None)


@functools.cache
def find_frontend() -> Frontend:
    try:
        return Nvrtc()
    except LibraryNotFound as missing:
        notes = [f"NVRTC, {place}: {reason}" for place, reason in missing.tried]
        if os.environ.get(override_variable("nvrtc")):
            raise BadOverride(missing.problem, "\n".join(notes), missing.remedy) from missing
    if nvcc := find_nvcc(notes):
        return nvcc
    problem = "there is no CUDA compiler: neither NVRTC nor nvcc was found"
    raise ToolchainError(problem, "\n".join(notes), f"To get one: {CATALOGUE['nvrtc'].install}.")
