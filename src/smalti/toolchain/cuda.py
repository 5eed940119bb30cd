"""CUDA C++ to a cubin, by the shortest route that does what was asked."""

import codecs
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from smalti.libraries import nvtx_range
from smalti.toolchain.choice import get_provider
from smalti.toolchain.flags import Flags, translate
from smalti.toolchain.frontends import Nvrtc, Output, find_frontend, find_nvcc
from smalti.toolchain.headers import header_digest, tilelang_include_folders, with_absolute_includes
from smalti.toolchain.parallel import map_in_parallel
from smalti.toolchain.programs import ToolFailed
from smalti.toolchain.provider import DEFAULTS, Provider, link_in_parallel
from smalti.toolchain.values import (
    Assembly,
    CudaSource,
    LinkInput,
    Options,
    Ptx,
    RelocatableModule,
    ToolchainError,
    checked_arch,
    checked_log,
)

Linked: TypeAlias = CudaSource | Ptx | RelocatableModule | str | os.PathLike[str]
"""Device code to link against. A string is the path of a .cu, .ptx or .cubin file."""

CompileFlags: TypeAlias = Iterable[str] | str | None

_LACKS_TILELANG = re.compile(r'(open source file "|fatal error: )(tl_templates|cutlass|cute)/')


def compile_cuda(
    source: str,
    arch: str,
    options: Options = DEFAULTS,
    flags: CompileFlags = (),
    link: Iterable[Linked] | Linked = (),
    provider: Provider | str | None = None,
) -> Assembly:
    """Compile a translation unit, with nvcc-style `flags`, and link it against `link`.

    With nothing to link and no provider named, here or in SMALTI_PROVIDER, the compiler runs its built-in ptxas:
    one call, and no versions to match. Linking makes ptxas ignore setmaxnreg, which the result's notes then say.
    """
    translated, modules = translate(flags, options), _read_all(link)
    chosen = _provider(provider, modules)
    if chosen is None:
        try:
            cubin, log = _run_frontend(source, arch, translated, "cubin")
            return Assembly(cubin, checked_log(log, options))
        except ToolFailed as failure:
            if "Unexpected non-ASCII character" not in failure.log:
                raise
        chosen = get_provider()  # inline PTX or a file's name has one, and only a provider can escape it
    logs: list[str] = []

    def lowered(module: CudaSource | LinkInput) -> LinkInput:
        if not isinstance(module, CudaSource):
            return module
        ptx, log = _run_frontend(module.text, arch, translated, "linkable ptx" if modules else "ptx")
        logs.append(log)
        return _as_ptx(ptx)

    inputs = map_in_parallel(lowered, [CudaSource(source), *modules])
    if not modules and isinstance(inputs[0], Ptx):
        result = chosen.compile(arch, inputs[0], translated.options)
    else:
        result = link_in_parallel(chosen, arch, inputs, translated.options)
    return replace(result, log="".join(logs) + result.log) if options.log else result


def compile_to_ptx(
    source: str, arch: str, options: Options = DEFAULTS, flags: CompileFlags = (), linkable: bool = False
) -> Ptx:
    """The PTX of a translation unit. `linkable` keeps device functions that nothing in it calls."""
    return _as_ptx(_run_frontend(source, arch, translate(flags, options), "linkable ptx" if linkable else "ptx")[0])


def identity(
    options: Options = DEFAULTS,
    flags: CompileFlags = (),
    link: Iterable[Linked] | Linked = (),
    provider: Provider | str | None = None,
) -> str:
    """A hash of all that decides compile_cuda's result, but for the source, its headers and the architecture."""
    translated, modules = translate(flags, options), _read_all(link)
    chosen = _provider(provider, modules)
    parts: list[object] = [find_frontend().identity, chosen and chosen.identity, translated]
    for module in modules:
        parts.append(module.cubin if isinstance(module, RelocatableModule) else module)
        parts.append(header_digest(module.text, translated.compiler) if isinstance(module, CudaSource) else "")
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _provider(provider: Provider | str | None, modules: list[CudaSource | LinkInput]) -> Provider | None:
    provider = provider or os.environ.get("SMALTI_PROVIDER") or ("auto" if modules else None)
    return get_provider(provider) if isinstance(provider, str) else provider


def _run_frontend(source: str, arch: str, flags: Flags, output: Output) -> tuple[bytes, str]:
    frontend = find_frontend()
    if folders := tilelang_include_folders(source, flags.compiler):  # those headers need the host's, and C++20
        standard = [] if flags.values("--std=") else ["--std=c++20"]
        flags = replace(flags, compiler=(*flags.compiler, *standard, *(f"-I{folder}" for folder in folders)))
        frontend = find_nvcc([]) or frontend
    with nvtx_range(f"smalti: compile for {checked_arch(arch)}"):
        try:
            return frontend.compile(source, arch, flags, output)
        except ToolFailed as failure:
            if not folders and _LACKS_TILELANG.search(failure.log):
                remedy = "Install TileLang for its headers, or set TL_TEMPLATE_PATH and TL_CUTLASS_PATH to them."
                raise ToolFailed(failure.problem, failure.log, remedy) from None
            if not isinstance(frontend, Nvrtc) or "open source file" not in failure.log:
                raise
            if nvcc := find_nvcc([]):  # NVRTC has no host headers, not even <stdint.h>
                return nvcc.compile(source, arch, flags, output)
            remedy = "For CUDA's headers: pip install nvidia-cuda-runtime nvidia-cuda-cccl. Host headers need nvcc."
            raise ToolFailed(failure.problem, failure.log, remedy) from None


def _as_ptx(data: bytes) -> Ptx:
    return Ptx(data.rstrip(b"\0").decode(errors="surrogateescape"))


def _read_all(link: Iterable[Linked] | Linked | None) -> list[CudaSource | LinkInput]:
    if isinstance(link, Iterable) and not isinstance(link, str | bytes):
        return [_read(item) for item in link]
    return [_read(link)] if link else []


def _read(item: object) -> CudaSource | LinkInput:
    if isinstance(item, CudaSource | Ptx | RelocatableModule):
        return item
    if isinstance(item, Assembly):
        return RelocatableModule(item.cubin)  # for the linker's checks to refuse, with their advice
    if not isinstance(item, str | os.PathLike) or (path := Path(item)).suffix not in (".cu", ".ptx", ".cubin"):
        raise ToolchainError(
            f"cannot link against {item!r:.80}",
            remedy="Pass CudaSource(text), Ptx(text), a RelocatableModule, or the path of a .cu, .ptx or .cubin file.",
        )
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ToolchainError(f"cannot read {path} to link against it: {error.strerror}") from None
    if path.suffix == ".cubin":
        return RelocatableModule(data)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    text = data.decode("utf-16", "replace") if is_utf16 else data.decode("utf-8-sig", "surrogateescape")
    return Ptx(text.rstrip("\0")) if path.suffix == ".ptx" else CudaSource(with_absolute_includes(text, path))
