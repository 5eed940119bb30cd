"""A CuTe DSL module to a cubin, through NVIDIA's nvidia-cutlass-dsl. It needs no GPU."""

import importlib.metadata
import importlib.util
import os
import re
import shlex
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import Any

from smalti.libraries import nvtx_range
from smalti.libraries.versions import first_version_in
from smalti.toolchain.compilers import Compiled, Request
from smalti.toolchain.flags import translate
from smalti.toolchain.programs import ToolFailed
from smalti.toolchain.values import Options, ToolchainError, checked_arch

_PACKAGE = "nvidia-cutlass-dsl"
_OLDEST = (4, 9)
_INSTALL = "To get it: pip install 'smalti[cute]'."
_MODULE = "smalti_kernels"
_lock = threading.Lock()  # the DSL keeps what it is tracing in global state


class CuteCompiler:
    def __init__(self) -> None:
        try:
            self.version = importlib.metadata.version(_PACKAGE)
        except importlib.metadata.PackageNotFoundError:
            raise ToolchainError(f"the target cutedsl needs {_PACKAGE}, which is not installed", "", _INSTALL) from None
        if first_version_in(self.version) < _OLDEST:
            problem = f"the target cutedsl needs {_PACKAGE} 4.9 or later, and {self.version} is installed"
            raise ToolchainError(problem, "", _INSTALL)

    def identity(self, request: Request) -> str:
        settings = sorted(item for item in os.environ.items() if item[0].startswith("CUTE_DSL_"))
        return repr((self.version, _options(request), settings))

    def compile(self, request: Request) -> Compiled:
        options = _options(request)
        with _lock, tempfile.TemporaryDirectory(prefix="smalti-") as folder, nvtx_range("smalti: compile CuTe DSL"):
            path = Path(folder, f"{_MODULE}.py")  # the DSL reads a function's source from its file
            path.write_text(request.source, encoding="utf-8")
            hook = sys.excepthook
            try:
                result = _compile(path, shlex.join([*options, "--keep-cubin", f"--dump-dir={folder}"]))
            except Exception as error:
                frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
                log = "".join(f"line {frame.lineno}: {frame.line}\n" for frame in frames)
                problem = f"{_PACKAGE} {self.version} could not compile for {request.arch}"
                raise ToolFailed(problem, f"{log}{type(error).__name__}: {error}") from error
            finally:
                sys.excepthook = hook  # the DSL replaces it
            cubin = result.__cubin__
            binary = cubin if isinstance(cubin, bytes) else Path(cubin).read_bytes()
        return Compiled(binary, symbols={name: _symbol(name, list(result.kernel_info)) for name in request.functions})


def _options(request: Request) -> list[str]:
    """Of nvcc's flags, those for ptxas and line information apply. The code generator handles fast math."""
    if request.link:
        raise ToolchainError("the target cutedsl cannot link device code", remedy='Use the target "cuda".')
    options = translate(request.flags, Options()).options
    words = [f"--gpu-arch={checked_arch(request.arch)}", *["--generate-line-info"] * options.line_info]
    return words + [f"--ptxas-options={' '.join(options.extra_flags)}"] * bool(options.extra_flags)


def _compile(path: Path, options: str) -> Any:
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    assert spec and spec.loader
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        return module.cute.compile(module.launch, module.Int64(0), options=options)
    finally:
        del sys.modules[_MODULE]


def _symbol(function: str, symbols: list[str]) -> str:
    """The DSL wraps a kernel's name in a prefix, its parameters' types and a number."""
    found = [symbol for symbol in symbols if re.match(rf"kernel_cutlass_{function}_(?!kernel_)", symbol)]
    if len(found) != 1:
        raise ToolchainError(f"{function} does not match exactly one of the compiled kernels: {', '.join(symbols)}")
    return found[0]
