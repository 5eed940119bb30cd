"""The threads that run the blocks of kernels built for the CPU."""

import math
import operator
import os
import warnings
from pathlib import Path

from smalti.errors import ArgumentError
from smalti.threads import _native

__all__ = ["get_num_threads", "set_num_threads"]

_MOST = 1024


def get_num_threads() -> int:
    """The most threads that one call of a CPU kernel runs on, counting the caller's."""
    return _native.get_limit()


def set_num_threads(count: int) -> None:
    """Set that number for the whole process."""
    if not (hasattr(count, "__index__") and 1 <= operator.index(count) <= _MOST):
        raise ArgumentError(f"the number of threads is a whole number from 1 to {_MOST}, not {count!r}")
    _native.set_limit(operator.index(count))


def _default_count() -> int:
    for variable in ("SMALTI_NUM_THREADS", "OMP_NUM_THREADS"):
        setting = os.environ.get(variable, "").partition(",")[0].strip()
        if setting.isdecimal() and int(setting):
            return int(setting)
        if setting:
            warnings.warn(f"{variable} is ignored: {setting!r} is not a positive whole number", stacklevel=1)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, _container_quota() or allowed)


def _container_quota() -> int | None:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # the quota is "max" if there is none
        return None


set_num_threads(min(_default_count(), _MOST))
