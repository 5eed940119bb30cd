"""The functions of torch that answer from the state of the process or the thread, and how to tell that it changed."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from smalti.kernel.guards.steps import Steps

_WITHOUT_ARGUMENTS = (
    *("get_default_dtype", "get_default_device", "get_float32_matmul_precision", "get_num_threads"),
    *("is_grad_enabled", "is_inference_mode_enabled", "are_deterministic_algorithms_enabled"),
    *("get_autocast_gpu_dtype", "get_autocast_cpu_dtype", "is_autocast_cpu_enabled"),
    *("is_initialized", "get_rank", "get_world_size", "initial_seed"),
)
_OF_A_DEVICE_TYPE = ("is_autocast_enabled", "get_autocast_dtype")
_OF_THE_CURRENT_GPU = ("get_device_properties", "get_device_capability", "get_device_name", "is_bf16_supported")


def guard_default_dtype(steps: Steps) -> None:
    """Any of torch's functions may answer from it, as `finfo()` and `result_type` do."""
    if dtype := steps.call(operator.call, steps.constant(sys.modules["torch"].get_default_dtype)):
        steps.same(dtype)


def probe_of(function: Any) -> Callable[[Any], object] | None:
    """A function of `function` whose result changes whenever its answers may. None if they never do."""
    module, name = str(function.__module__), function.__name__
    if module.partition(".")[0] != "torch":
        return None
    if module == "torch.cuda" and name in (*_OF_THE_CURRENT_GPU, "current_device"):
        return _current_model if name in _OF_THE_CURRENT_GPU else _current_gpu
    return _answer if name in _WITHOUT_ARGUMENTS else _answers if name in _OF_A_DEVICE_TYPE else None


def _answer(function: Callable[[], object]) -> object:
    return function()


def _answers(function: Callable[[str], object]) -> object:
    return function("cpu"), function("cuda")


def _current_gpu(_: object) -> int | None:
    """It must not start CUDA, since the trace may never reach the call."""
    cuda = sys.modules["torch"].cuda
    return cuda.current_device() if cuda.is_initialized() else None


def _current_model(function: object) -> str:
    """Not the index, so that GPUs of one model share a trace."""
    return "" if (index := _current_gpu(function)) is None else _model(index)


@functools.cache
def _model(index: int) -> str:
    return str(sys.modules["torch"].cuda.get_device_name(index))
