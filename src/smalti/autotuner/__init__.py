"""Pick a kernel's compile-time arguments and schedule switches by measuring. See docs/tuning.md."""

import importlib
from typing import TYPE_CHECKING, Any

from smalti.autotuner.interface import AutotuneResult, autotune, get_autotune_inputs, set_autotune_inputs
from smalti.autotuner.settings import AutotuneError, AutotuneWarning

if TYPE_CHECKING:
    from smalti.compat.autotuner import AutoTuner

__all__ = [
    "AutoTuner",
    "AutotuneError",
    "AutotuneResult",
    "AutotuneWarning",
    "autotune",
    "get_autotune_inputs",
    "set_autotune_inputs",
]


def __getattr__(name: str) -> Any:
    if name == "AutoTuner":
        return importlib.import_module("smalti.compat.autotuner").AutoTuner
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
