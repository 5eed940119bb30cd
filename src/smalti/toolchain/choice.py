"""Providers by name, and the choice that "auto" makes."""

import functools
import os
import warnings
from collections.abc import Callable

from smalti.libraries import LibraryNotFound
from smalti.libraries.loader import override_variable
from smalti.libraries.versions import Version, dotted
from smalti.toolchain.driver import DriverProvider
from smalti.toolchain.frontends import find_frontend
from smalti.toolchain.nvjitlink import NvJitLinkProvider
from smalti.toolchain.programs import BadOverride
from smalti.toolchain.provider import Provider, ToolProvider
from smalti.toolchain.ptxas import PtxasProvider, miscompiles
from smalti.toolchain.values import ToolchainError
from smalti.toolchain.wrappers import CompositeProvider, DeferredRelocationProvider

# In order of preference. Only ptxas assembles whole programs, and only there is setmaxnreg honoured.
TOOLS: dict[str, Callable[[], ToolProvider]] = {
    "ptxas": lambda: PtxasProvider(_producer_version()),
    "nvjitlink": NvJitLinkProvider,
    "driver": DriverProvider,
}


@functools.cache
def get_provider(name: str = "auto") -> Provider:
    """The provider "ptxas", "nvjitlink" or "driver"; or for "auto", the first that are fit for each operation."""
    return _compose() if name == "auto" else _tool(name)


def _tool(name: str) -> ToolProvider:
    if name not in TOOLS:
        raise ToolchainError(f"there is no provider named {name!r}", remedy=f"Choose from auto, {', '.join(TOOLS)}.")
    try:
        return TOOLS[name]()
    except LibraryNotFound as missing:
        kind = BadOverride if os.environ.get(override_variable(missing.library)) else ToolchainError
        tried = "\n".join(f"{place}: {reason}" for place, reason in missing.tried)
        raise kind(missing.problem, tried, missing.remedy) from missing


def _producer_version() -> Version:
    try:
        return find_frontend().version[:2]
    except BadOverride:
        raise
    except ToolchainError:
        return ()


def _compose() -> Provider:
    chosen: list[ToolProvider] = []
    faulty: list[ToolProvider] = []
    notes: list[str] = []
    for name in TOOLS:
        if any(provider.supports_link for provider in chosen):
            notes.append(f"{name}: not needed beside {' and '.join(provider.name for provider in chosen)}")
            continue
        try:
            provider = _tool(name)
        except BadOverride:
            raise
        except ToolchainError as error:
            details = error.log.splitlines() if name == "ptxas" else []  # a library's places are too many to list
            notes += (f"{name}: {note}" for note in (*details, f"{error.problem}. {error.remedy}".strip()))
            continue
        notes += (f"{name}: {note}" for note in provider.passed_over)
        if fault := provider.fault or _skew(provider, max([_producer_version(), *(one.version for one in chosen)])):
            notes.append(f"{name}: {fault}")
            faulty.append(provider)
        else:
            chosen.append(provider)
    if not chosen and faulty:  # PTX that users bring may well be old enough for it
        chosen.append(max(faulty, key=lambda provider: provider.version))
        notes.append(f"{chosen[0].name}: used all the same, since nothing better is installed")
        if miscompiles((*chosen[0].version, 99)):  # a library does not report its patch level
            warnings.warn(f"{chosen[0].identity} may miscompile for Hopper: {chosen[0].upgrade}", stacklevel=3)
    if not chosen:
        raise ToolchainError(
            "nothing here can assemble PTX", "\n".join(notes), "To fix it: pip install 'smalti[cuda]'."
        )
    if not chosen[0].supports_relocatable:
        return CompositeProvider([DeferredRelocationProvider(chosen[0])], notes)
    return CompositeProvider(chosen, notes)


def _skew(provider: ToolProvider, input_version: Version) -> str:
    if provider.version[:2] >= input_version[:2]:
        return ""
    return f"{provider.identity} is older than the CUDA {dotted(input_version[:2])} tools that make its input"
