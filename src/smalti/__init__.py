"""A compiler and runtime for GPU tile programs.

Everything but the errors is imported on first use, so that `import smalti` stays light.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from smalti.errors import ArgumentError, CompileError, KernelFault, PerformanceWarning, SmaltiError

if TYPE_CHECKING:
    from smalti.kernel.jit import jit
    from smalti.kernel.kernel import Kernel, compile
    from smalti.kernel.kernel import Kernel as JITKernel
    from smalti.kernel.pass_configs import PassConfigKey

__all__ = [
    "ArgumentError",
    "CompileError",
    "JITKernel",
    "Kernel",
    "KernelFault",
    "PassConfigKey",
    "PerformanceWarning",
    "SmaltiError",
    "compile",
    "jit",
]

_HOMES = {
    "JITKernel": "kernel.kernel:Kernel",
    "Kernel": "kernel.kernel:Kernel",
    "PassConfigKey": "kernel.pass_configs:PassConfigKey",
    "compile": "kernel.kernel:compile",
    "jit": "kernel.jit:jit",
}


def __getattr__(name: str) -> Any:
    """A public name, or a subpackage such as `smalti.language`."""
    if name in _HOMES:
        module, _, attribute = _HOMES[name].partition(":")
        return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{module}"), attribute))
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
