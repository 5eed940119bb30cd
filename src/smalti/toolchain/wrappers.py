"""Providers made of other providers."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from smalti.toolchain.programs import ToolFailed
from smalti.toolchain.provider import DEFAULTS, Provider, as_ptx, assemble_all
from smalti.toolchain.values import Assembly, LinkInput, Options, Ptx, RelocatableModule, ToolchainError, encoded

Result = TypeVar("Result")

_DEFERRED = b"smalti: deferred PTX\0"


class CompositeProvider(Provider):
    """The first member compiles, and each other operation goes to the first that has it. Failures are not retried."""

    def __init__(self, providers: Sequence[Provider], passed_over: Iterable[str] = ()) -> None:
        if not providers:
            raise ToolchainError("a composite provider needs at least one member")
        self.providers = tuple(providers)
        self.passed_over = tuple(passed_over)
        self.name = "+".join(provider.name for provider in providers)
        self._assembler = next((provider for provider in providers if provider.supports_relocatable), None)
        self._linker = next((provider for provider in providers if provider.supports_link), None)
        self.supports_relocatable = self._assembler is not None
        self.supports_link = self._linker is not None

    @property
    def identity(self) -> str:
        return ", then ".join(provider.identity for provider in self.providers)

    def compile(self, arch: str, ptx: Ptx | str, options: Options = DEFAULTS) -> Assembly:
        return self.providers[0].compile(arch, ptx, options)

    def compile_to_relocatable(self, arch: str, ptx: Ptx | str, options: Options = DEFAULTS) -> RelocatableModule:
        if not self._assembler:
            raise self.lacks("compile_to_relocatable")
        return self._assembler.compile_to_relocatable(arch, ptx, options)

    def compile_and_link(self, arch: str, inputs: Iterable[LinkInput], options: Options = DEFAULTS) -> Assembly:
        if not self._linker:
            raise self.lacks("compile_and_link")
        return self._linker.compile_and_link(arch, inputs, options)


class _Wrapper(Provider):
    def __init__(self, kind: str, delegate: Provider) -> None:
        self.delegate = delegate
        self.name = f"{kind}({delegate.name})"
        self.supports_relocatable = delegate.supports_relocatable
        self.supports_link = delegate.supports_link
        self.passed_over = delegate.passed_over

    @property
    def identity(self) -> str:
        return self.delegate.identity


class DeferredRelocationProvider(_Wrapper):
    """Emulates separate compilation on a linker: its modules hold PTX, assembled with the link's options."""

    def __init__(self, delegate: Provider) -> None:
        if not delegate.supports_link:
            raise delegate.lacks("compile_and_link")
        if delegate.supports_relocatable:
            raise ToolchainError(f"the {delegate.name} provider makes real relocatable modules, so it needs no wrapper")
        super().__init__("deferred", delegate)
        self.supports_relocatable = True

    def compile(self, arch: str, ptx: Ptx | str, options: Options = DEFAULTS) -> Assembly:
        return self.delegate.compile(arch, ptx, options)

    def compile_to_relocatable(self, arch: str, ptx: Ptx | str, options: Options = DEFAULTS) -> RelocatableModule:
        return RelocatableModule(_DEFERRED + encoded(as_ptx(ptx).text, "PTX"))

    def compile_and_link(self, arch: str, inputs: Iterable[LinkInput], options: Options = DEFAULTS) -> Assembly:
        def restored(module: LinkInput) -> LinkInput:
            if isinstance(module, RelocatableModule) and module.cubin.startswith(_DEFERRED):
                return Ptx(module.cubin.removeprefix(_DEFERRED).decode(errors="surrogateescape"))
            return module

        return self.delegate.compile_and_link(arch, [restored(module) for module in inputs], options)


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.outcome: Any = None


class CachingProvider(_Wrapper):
    """Remembers the latest `capacity` results in memory. A thread that repeats a request in flight waits for it.

    A tool's refusal is remembered too, but not a crash or a hang. Links are not remembered; their PTX inputs are.
    """

    def __init__(self, delegate: Provider, capacity: int = 1024) -> None:
        super().__init__("caching", delegate)
        self._capacity = capacity
        self._slots: OrderedDict[object, _Slot] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, arch: str, ptx: Ptx | str, options: Options = DEFAULTS) -> Assembly:
        return self._once(self.delegate.compile, arch, as_ptx(ptx), options)

    def compile_to_relocatable(self, arch: str, ptx: Ptx | str, options: Options = DEFAULTS) -> RelocatableModule:
        return self._once(self.delegate.compile_to_relocatable, arch, as_ptx(ptx), options)

    def compile_and_link(self, arch: str, inputs: Iterable[LinkInput], options: Options = DEFAULTS) -> Assembly:
        return self.delegate.compile_and_link(arch, assemble_all(self, arch, inputs, options), options)

    def _once(self, operation: Callable[[str, Ptx, Options], Result], arch: str, ptx: Ptx, options: Options) -> Result:
        key = operation, arch, ptx, options
        with self._lock:
            slot = self._slots.setdefault(key, _Slot())
            self._slots.move_to_end(key)
            if len(self._slots) > self._capacity:
                self._slots.popitem(last=False)
        with slot.lock:
            if slot.outcome is None:
                try:
                    slot.outcome = operation(arch, ptx, options)
                except ToolFailed as failure:
                    slot.outcome = failure
        if isinstance(slot.outcome, ToolFailed):
            raise ToolFailed(*slot.outcome.args)
        result: Result = slot.outcome
        return result
