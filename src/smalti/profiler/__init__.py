"""Timing any function, and checking and timing a kernel on inputs made for it."""

from smalti.profiler.bench import do_bench
from smalti.profiler.kernels import Profiler
from smalti.profiler.supply import TensorSupplyType
from smalti.profiler.timers import ProfilerError

__all__ = ["Profiler", "ProfilerError", "TensorSupplyType", "do_bench"]
