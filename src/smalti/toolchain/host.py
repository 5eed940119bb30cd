"""C to a shared library for this machine, through the system's compiler."""

import _ctypes
import ctypes
import functools
import os
import platform
import shlex
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from smalti.toolchain.flags import translate
from smalti.toolchain.headers import header_digest
from smalti.toolchain.programs import run
from smalti.toolchain.values import Options, ToolchainError

_NAMES = ("cc", "gcc", "clang")
_SECONDS = 600
_FLAGS = "-std=gnu11 -O3 -w -fPIC -fno-strict-aliasing -fno-math-errno -fno-trapping-math -ffp-contract=fast"
_FOR_MACHINE = {"x86_64": "-march=native -mprefer-vector-width=512", "aarch64": "-mcpu=native"}
_FOR_GCC = "-fno-tree-loop-distribute-patterns"  # its memcpy is slower than a vector loop on a tile's short rows
_INSTALL = "Install GCC or Clang, or name one in SMALTI_CC."


class NoHostCompiler(ToolchainError):
    """This machine cannot build C and load it."""


@dataclass(frozen=True, slots=True)
class HostCompiler:
    """`macros` are those that it predefines. They tell its version, and what it takes this processor to have."""

    command: tuple[str, ...]
    macros: str

    def identity(self, source: str, flags: Sequence[str] = ()) -> str:
        """All that decides the result of `build`, but for the source's own text."""
        headers = header_digest(source, [*flags, *self.command[1:]])
        return f"{shlex.join([*self.command, *_for_preprocessor(flags)])}\n{self.macros}\n{headers}"

    def build(self, source: str, flags: Sequence[str] = ()) -> bytes:
        """Of nvcc's `flags`, those for the preprocessor apply. Headers are also looked for in the current folder."""
        try:
            with tempfile.TemporaryDirectory(prefix="smalti-") as folder:
                Path(folder, "kernel.c").write_text(source, encoding="utf-8")
                strict = "-Wl,-undefined,error" if "__APPLE__" in self.macros else "-Wl,--no-undefined"
                command = [*self.command, *_for_preprocessor(flags), "-iquote", os.getcwd()]
                run([*command, "-shared", strict, "kernel.c", "-o", "kernel.so", "-lm"], _SECONDS, folder)
                return Path(folder, "kernel.so").read_bytes()
        except OSError as error:
            raise _no_folder(error) from None


def _for_preprocessor(flags: Sequence[str]) -> list[str]:
    translated = translate(flags, Options())
    forced = [word for name in translated.values("--pre-include=") for word in ("-include", name)]
    return [
        *(flag for flag in translated.compiler if flag.startswith(("-D", "-U", "-I", "-iquote", "-imacros"))),
        *forced,
    ]


def host_compiler() -> HostCompiler:
    """SMALTI_CC is a command, whose own flags override ours. Without it, the first compiler on PATH that works."""
    if setting := os.environ.get("SMALTI_CC", "").strip():
        try:
            return _examine(*([setting] if os.path.isfile(setting) else shlex.split(setting)))
        except (ToolchainError, ValueError) as error:
            raise ToolchainError(f"SMALTI_CC is {setting!r}, but {error}", remedy="Correct it or unset it.") from None
    problem = "there is no C compiler on PATH"
    for path in filter(None, map(shutil.which, _NAMES)):
        try:
            return _examine(path)
        except ToolchainError as error:
            problem = error.problem
    raise NoHostCompiler(problem, remedy=_INSTALL)


@functools.cache
def _examine(program: str, *own_flags: str) -> HostCompiler:
    path = os.path.abspath(shutil.which(program) or program)
    flags = [*_FLAGS.split(), *_FOR_MACHINE.get(platform.machine(), "").split()]
    macros = run([path, *flags, *own_flags, "-dM", "-E", "-x", "c", os.devnull], _SECONDS)
    if "__GNUC__" not in macros:
        raise ToolchainError(f"{path} is neither GCC nor Clang", macros)
    if "__clang__" not in macros:
        flags.append(_FOR_GCC)
    return HostCompiler((path, *flags, *own_flags), "\n".join(sorted(macros.splitlines())))


def load_library(binary: bytes) -> ctypes.CDLL:
    """The library stays loaded while the result is alive, and leaves no file behind."""
    try:
        with tempfile.NamedTemporaryFile(prefix="smalti-", suffix=".so") as file:
            file.write(binary)
            file.flush()
            library = ctypes.CDLL(file.name)
    except OSError as error:
        raise _no_folder(error) from None
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def _no_folder(error: OSError) -> NoHostCompiler:
    remedy = "Set TMPDIR to a folder that has free space and is not mounted noexec."
    return NoHostCompiler(f"a compiled kernel cannot be written or loaded: {error}", remedy=remedy)
