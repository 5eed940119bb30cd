"""A compiler and runtime for GPU tile programs.

Everything but the errors is imported on first use, so that `import smalti` stays light.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from smalti.compat import modules as _modules
from smalti.errors import ArgumentError, CompileError, KernelFault, PerformanceWarning, SmaltiError

if TYPE_CHECKING:
    from smalti.kernel.backends import register_postproc
    from smalti.kernel.jit import jit
    from smalti.kernel.kernel import Kernel, compile
    from smalti.kernel.kernel import Kernel as JITKernel
    from smalti.kernel.pass_configs import PassConfigKey
    from smalti.kernel.sources import lower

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
    "lower",
    "register_postproc",
]

_HOMES = {
    "DataType": "language:dtype",
    "Fragment": "language:Fragment",
    "Layout": "language:Layout",
    "Profiler": "profiler:Profiler",
    "TensorSupplyType": "profiler:TensorSupplyType",
    "cdiv": "compat.helpers:cdiv",
    "disable_cache": "compat.helpers:disable_cache",
    "enable_cache": "compat.helpers:enable_cache",
    "next_power_of_2": "compat.helpers:next_power_of_2",
    "par_compile": "compat.helpers:par_compile",
    "set_log_level": "compat.helpers:set_log_level",
    "JITKernel": "kernel.kernel:Kernel",
    "Kernel": "kernel.kernel:Kernel",
    "PassConfigKey": "kernel.pass_configs:PassConfigKey",
    "compile": "kernel.kernel:compile",
    "jit": "kernel.jit:jit",
    "lower": "kernel.sources:lower",
    "register_postproc": "kernel.backends:register_postproc",
}


def __getattr__(name: str) -> Any:
    """A public name, or a subpackage such as `smalti.language`."""
    if name in _HOMES:
        module, _, attribute = _HOMES[name].partition(":")
        return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{module}"), attribute))
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise _modules.no_such_name(__name__, name, [*__all__, *_HOMES])


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_modules.serve(__name__)
