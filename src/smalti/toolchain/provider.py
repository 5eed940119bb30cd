"""What every provider offers, and the checks that all real tools share."""

import re
from collections.abc import Callable, Iterable, Sequence

from smalti.libraries import nvtx_range
from smalti.libraries.versions import Version, dotted
from smalti.toolchain.parallel import map_in_parallel
from smalti.toolchain.programs import ToolFailed
from smalti.toolchain.symbols import check_link_inputs, origin
from smalti.toolchain.values import (
    Assembly,
    LinkInput,
    Options,
    Ptx,
    RelocatableModule,
    ToolchainError,
    checked_arch,
    checked_log,
)

DEFAULTS = Options()


class Provider:
    """Turns PTX into machine code. Every method may be called from many threads at once."""

    name: str
    supports_relocatable: bool = False
    supports_link: bool = False
    passed_over: tuple[str, ...] = ()  # what was not chosen, and why

    @property
    def identity(self) -> str:
        """The tools and their versions: all that could change the output, besides the arguments."""
        return self.name

    def compile(self, arch: str, ptx: Ptx | str, options: Options = DEFAULTS) -> Assembly:
        """Assemble a whole program."""
        raise self.lacks("compile")

    def compile_to_relocatable(self, arch: str, ptx: Ptx | str, options: Options = DEFAULTS) -> RelocatableModule:
        raise self.lacks("compile_to_relocatable")

    def compile_and_link(self, arch: str, inputs: Iterable[LinkInput], options: Options = DEFAULTS) -> Assembly:
        raise self.lacks("compile_and_link")

    def lacks(self, operation: str) -> ToolchainError:
        return ToolchainError(
            f"the {self.name} provider does not support {operation}",
            "\n".join(self.passed_over),
            'get_provider("auto") combines the tools that are installed; `smalti doctor` lists them.',
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.identity}>"


class ToolProvider(Provider):
    """A provider that runs a real tool. Subclasses give the tool's raw output, or raise ToolFailed."""

    version: Version
    fault: str = ""  # a reason to prefer any other provider
    upgrade: str  # how to get a newer version

    @property
    def linker_version(self) -> Version:
        return self.version

    def compile(self, arch: str, ptx: Ptx | str, options: Options = DEFAULTS) -> Assembly:
        return Assembly(*self._checked(lambda: self._compile(arch, as_ptx(ptx), options), arch, options))

    def compile_to_relocatable(self, arch: str, ptx: Ptx | str, options: Options = DEFAULTS) -> RelocatableModule:
        if not self.supports_relocatable:
            raise self.lacks("compile_to_relocatable")
        return RelocatableModule(*self._checked(lambda: self._relocatable(arch, as_ptx(ptx), options), arch, options))

    def compile_and_link(self, arch: str, inputs: Iterable[LinkInput], options: Options = DEFAULTS) -> Assembly:
        if not self.supports_link:
            raise self.lacks("compile_and_link")
        modules = list(inputs)
        check_link_inputs(modules)

        def link() -> tuple[bytes, str]:
            try:
                cubin, log = self._link(arch, modules, options)
            except ToolFailed as failure:
                self._check_origins(arch, modules, failure.log)
                raise
            return cubin, "".join(module.log for module in modules if isinstance(module, RelocatableModule)) + log

        return Assembly(*self._checked(link, arch, options))

    def _compile(self, arch: str, ptx: Ptx, options: Options) -> tuple[bytes, str]:
        return self._link(arch, [ptx], options)

    def _relocatable(self, arch: str, ptx: Ptx, options: Options) -> tuple[bytes, str]:
        raise self.lacks("compile_to_relocatable")

    def _link(self, arch: str, inputs: Sequence[LinkInput], options: Options) -> tuple[bytes, str]:
        raise self.lacks("compile_and_link")

    def _checked(self, work: Callable[[], tuple[bytes, str]], arch: str, options: Options) -> tuple[bytes, str]:
        checked_arch(arch)
        try:
            with nvtx_range(f"smalti: {self.name} {arch}"):
                cubin, log = work()
        except ToolFailed as failure:
            raise self._explained(failure, arch) from None
        if not cubin.startswith(b"\x7fELF"):
            raise ToolchainError(f"{self.identity} reported success, but made no cubin", log)
        return cubin, checked_log(log, options)

    def _check_origins(self, arch: str, modules: Sequence[LinkInput], log: str) -> None:
        """Refuse a cubin that is too new, or for another chip."""
        wanted = int(arch.removeprefix("sm_").rstrip("af"))
        for index, module in enumerate(modules):
            if isinstance(module, RelocatableModule):
                release, number = origin(module.cubin)
                if release > self.linker_version[:2]:
                    problem = f"input {index} was made by CUDA {dotted(release)}, too new for {self.identity}"
                    remedy = f"Make the module with an older compiler, or {self.upgrade}."
                    raise ToolchainError(f"version skew: {problem}", log, remedy)
                if number > wanted or number // 10 != wanted // 10:
                    raise ToolchainError(f"input {index} was made for sm_{number}, not {arch}", log)

    def _explained(self, failure: ToolFailed, arch: str) -> ToolFailed:
        log, tool = failure.log, self.identity
        if skew := re.search(r"Unsupported \.version ([\d.]+); current version is '([\d.]+)'", log):
            problem = f"version skew: the PTX is version {skew[1]}, and {tool} reads only up to {skew[2]}"
            return ToolFailed(problem, log, f"Make the PTX with an older compiler, or {self.upgrade}.")
        if missing := re.findall(r"(?:Undefined reference to|Unresolved extern function) '([^']+)'", log):
            names = ", ".join(f"'{name}'" for name in dict.fromkeys(missing))
            return ToolFailed(f"missing symbol {names}", log, 'Link a module that defines it (as extern "C" in C++).')
        return ToolFailed(f"could not build for {arch}: {failure.problem}", log, failure.remedy)


def as_ptx(ptx: Ptx | str) -> Ptx:
    if not isinstance(ptx, Ptx | str):
        raise ToolchainError(f"expected a Ptx or its text, not a {type(ptx).__name__}")
    return ptx if isinstance(ptx, Ptx) else Ptx(ptx)


def assemble_all(
    provider: Provider, arch: str, inputs: Iterable[LinkInput], options: Options, workers: int | None = None
) -> list[LinkInput]:
    """The inputs of a link, with the PTX among them made relocatable if the provider can."""

    def assemble(module: LinkInput) -> LinkInput:
        return provider.compile_to_relocatable(arch, module, options) if isinstance(module, Ptx) else module

    if not provider.supports_link:
        raise provider.lacks("compile_and_link")
    return map_in_parallel(assemble, list(inputs), workers) if provider.supports_relocatable else list(inputs)


def link_in_parallel(
    provider: Provider, arch: str, inputs: Iterable[LinkInput], options: Options = DEFAULTS, workers: int | None = None
) -> Assembly:
    """Assemble the PTX inputs side by side, on all cores unless `workers` says otherwise, then link once."""
    return provider.compile_and_link(arch, assemble_all(provider, arch, inputs, options, workers), options)
