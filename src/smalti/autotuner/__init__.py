"""Pick a kernel's compile-time arguments and schedule switches by measuring. See docs/tuning.md."""

from smalti.autotuner.interface import AutoTuner, AutotuneResult, autotune, get_autotune_inputs, set_autotune_inputs
from smalti.autotuner.settings import AutotuneError, AutotuneWarning

__all__ = [
    "AutoTuner",
    "AutotuneError",
    "AutotuneResult",
    "AutotuneWarning",
    "autotune",
    "get_autotune_inputs",
    "set_autotune_inputs",
]
