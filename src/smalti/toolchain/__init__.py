"""CUDA C++ and PTX to binaries, through whichever tools are installed, and the cache that keeps the results."""

from smalti.toolchain.cache import DiskCache, cached, package_digest
from smalti.toolchain.choice import get_provider
from smalti.toolchain.cuda import compile_cuda, compile_to_ptx, identity
from smalti.toolchain.headers import header_digest
from smalti.toolchain.provider import Provider, link_in_parallel
from smalti.toolchain.values import Assembly, CudaSource, Options, Ptx, RelocatableModule, ToolchainError, Usage
from smalti.toolchain.wrappers import CachingProvider, CompositeProvider, DeferredRelocationProvider

__all__ = [
    "Assembly",
    "CachingProvider",
    "CompositeProvider",
    "CudaSource",
    "DeferredRelocationProvider",
    "DiskCache",
    "Options",
    "Provider",
    "Ptx",
    "RelocatableModule",
    "ToolchainError",
    "Usage",
    "cached",
    "compile_cuda",
    "compile_to_ptx",
    "get_provider",
    "header_digest",
    "identity",
    "link_in_parallel",
    "package_digest",
]
