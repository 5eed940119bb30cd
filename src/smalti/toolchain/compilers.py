"""The interface of a GPU back end's compiler, and its implementation for CUDA."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from smalti.toolchain import cuda
from smalti.toolchain.headers import header_digest


@dataclass(frozen=True, slots=True)
class Request:
    """`functions` are the kernels that the source defines. `flags` and `link` are as `compile_cuda` takes them."""

    source: str
    arch: str
    functions: Sequence[str] = ()
    flags: Sequence[str] = ()
    link: Any = ()


@dataclass(frozen=True, slots=True)
class Compiled:
    """What the driver loads. `symbols` has the functions that the compiler renamed, and `spills` are in bytes."""

    binary: bytes = field(repr=False)
    log: str = ""
    symbols: dict[str, str] = field(default_factory=dict)
    spills: dict[str, int] = field(default_factory=dict)


class Compiler(Protocol):
    def identity(self, request: Request) -> str:
        """All that decides the result, but for the source's own text and the architecture."""

    def compile(self, request: Request) -> Compiled: ...


class CudaCompiler:
    def identity(self, request: Request) -> str:
        return cuda.identity(flags=request.flags, link=request.link) + header_digest(request.source, request.flags)

    def compile(self, request: Request) -> Compiled:
        assembly = cuda.compile_cuda(request.source, request.arch, flags=request.flags, link=request.link)
        spills = {name: usage.spill_bytes for name, usage in assembly.functions.items()}
        return Compiled(assembly.cubin, assembly.log, spills=spills)
