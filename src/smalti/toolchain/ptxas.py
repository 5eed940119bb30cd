"""The toolkit's own programs: ptxas assembles, nvlink links. A crash or a hang in them cannot take the caller along."""

from collections.abc import Sequence

from smalti.libraries.versions import Version, dotted
from smalti.toolchain.parallel import map_in_parallel
from smalti.toolchain.programs import Program, installed
from smalti.toolchain.provider import ToolProvider
from smalti.toolchain.values import LinkInput, Options, Ptx, ToolchainError

_FIRST_SOUND_RELEASE = (12, 6, 85)  # CUDA 12.6.3; see openxla/xla pull request 19927


def miscompiles(release: Version) -> bool:
    return (12, 0) <= release < _FIRST_SOUND_RELEASE


def fault_of(ptxas: Program, producer: Version) -> str:
    """Why this copy should not assemble PTX from a compiler of the producer's version, if there is a reason."""
    if miscompiles(ptxas.version):
        return f"{ptxas} is known to miscompile for Hopper and later"
    if ptxas.version[:2] < producer[:2]:
        return f"{ptxas} is older than the CUDA {dotted(producer[:2])} compiler that makes the PTX"
    return ""


class PtxasProvider(ToolProvider):
    """The first ptxas without a fault, else the newest, with an nvlink that is no older."""

    name = "ptxas"
    supports_relocatable = True
    upgrade = "install a newer ptxas and nvlink (pip install -U nvidia-cuda-nvcc), or name one in SMALTI_PTXAS_PATH"

    def __init__(self, producer: Version = ()) -> None:
        notes: list[str] = []
        self.ptxas = _find_ptxas(producer, notes)
        self.nvlink = _find_nvlink(self.ptxas, notes)
        self.fault = fault_of(self.ptxas, producer)
        self.version = self.ptxas.version
        self.supports_link = self.nvlink is not None
        self.passed_over = tuple(notes)

    @property
    def identity(self) -> str:
        return " with ".join(str(program) for program in (self.ptxas, self.nvlink) if program)

    @property
    def linker_version(self) -> Version:
        return (self.nvlink or self.ptxas).version

    def _compile(self, arch: str, ptx: Ptx, options: Options) -> tuple[bytes, str]:
        return self._assemble(arch, ptx, options)

    def _relocatable(self, arch: str, ptx: Ptx, options: Options) -> tuple[bytes, str]:
        return self._assemble(arch, ptx, options, "-c")

    def _assemble(self, arch: str, ptx: Ptx, options: Options, *mode: str) -> tuple[bytes, str]:
        flags = [f"-arch={arch}", *mode, *options.ptxas_flags()]
        return self.ptxas.transform(flags, {"input.ptx": ptx.as_ascii()}, options.timeout)

    def _link(self, arch: str, inputs: Sequence[LinkInput], options: Options) -> tuple[bytes, str]:
        def assemble(module: LinkInput) -> tuple[bytes, str]:
            return self._relocatable(arch, module, options) if isinstance(module, Ptx) else (module.cubin, "")

        assert self.nvlink
        cubins, logs = zip(*map_in_parallel(assemble, inputs), strict=True)
        flags = [f"-arch={arch}", "-v", *(["-g"] if options.debug_info else [])]
        files = {f"input{index}.cubin": cubin for index, cubin in enumerate(cubins)}
        cubin, log = self.nvlink.transform(flags, files, options.timeout)
        return cubin, "".join(logs) + log


def _find_ptxas(producer: Version, notes: list[str]) -> Program:
    faulty: list[Program] = []
    for ptxas in installed("ptxas", notes):
        if not (fault := fault_of(ptxas, producer)):
            return ptxas
        notes.append(fault)
        faulty.append(ptxas)
    if not faulty:
        raise ToolchainError("there is no working ptxas", "\n".join(notes), "To get it: pip install nvidia-cuda-nvcc.")
    newest = max(faulty, key=lambda ptxas: ptxas.version)
    notes.remove(fault_of(newest, producer))
    return newest


def _find_nvlink(ptxas: Program, notes: list[str]) -> Program | None:
    for nvlink in installed("nvlink", notes, beside=ptxas):
        if nvlink.version[:2] >= ptxas.version[:2]:
            return nvlink
        notes.append(f"{nvlink} is older than {ptxas}, and cannot link its output")
    return None
