"""Helpers for users' tests of kernels, under TileLang's names. The `requires_` decorators need pytest."""

import importlib
import importlib.util
import operator
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from smalti.compat import device
from smalti.profiler.compare import mismatch
from smalti.runtime.devices import devices

__all__ = [
    "assert_close",
    "main",
    "requires_cdna",
    "requires_cuda",
    "requires_cuda_compute_version",
    "requires_cuda_compute_version_eq",
    "requires_cuda_compute_version_ge",
    "requires_cuda_compute_version_gt",
    "requires_cuda_compute_version_le",
    "requires_cuda_compute_version_lt",
    "requires_cuda_or_cdna",
    "requires_gfx950",
    "requires_gpu",
    "requires_llvm",
    "requires_metal",
    "requires_package",
    "requires_rocm",
    "set_random_seed",
    "torch_assert_close",
]


def assert_close(
    actual: Any,
    expected: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0,
    equal_nan: bool = True,
) -> None:
    """Compare torch, NumPy, JAX or CuPy arrays by value. A share of the elements may be let off."""
    if how := mismatch(actual, expected, rtol, atol, max_mismatched_ratio, equal_nan):
        raise AssertionError(how)


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> bool:
    """`assert_close` with TileLang's defaults, which also compares the tensors' attributes."""
    wanted = {"device": check_device, "dtype": check_dtype, "layout": check_layout, "stride": check_stride}
    for name in filter(wanted.get, wanted):
        left, right = (t.stride() if name == "stride" else getattr(t, name, None) for t in (tensor_a, tensor_b))
        if left != right:
            raise AssertionError(f"the {name} of {base_name} is {left}, and that of {ref_name} is {right}")
    if how := mismatch(tensor_a, tensor_b, rtol, atol, max_mismatched_ratio, equal_nan):
        raise AssertionError(f"{base_name} differs from {ref_name}: {how}")
    if verbose:
        print(mismatch(tensor_a, tensor_b, rtol, atol, 0, equal_nan) or "all elements are close")
    return True


def set_random_seed(seed: int = 42) -> None:
    """Seed Python, NumPy and, if it is installed, torch."""
    random.seed(seed)
    np.random.seed(seed)
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch").manual_seed(seed)


def main() -> NoReturn:
    """Run pytest on the file that calls this."""
    sys.exit(importlib.import_module("pytest").main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


class _Requirement:
    """A decorator that skips a test unless the condition holds."""

    def __init__(self, holds: Callable[[], object], needs: str) -> None:
        self._holds, self._needs = holds, needs

    def marks(self) -> list[Any]:
        """For `pytest.param` and `pytestmark`."""
        return [importlib.import_module("pytest").mark.skipif(not self._holds(), reason=f"needs {self._needs}")]

    def __call__(self, test: Any = None) -> Any:
        return self if test is None else self.marks()[0](test)


def _is_amd(name: str) -> bool:
    chip = device.simulated_chip()
    return any(arch.startswith(name) for arch in ([chip.name] if chip else [gpu.arch for gpu in devices("hip")]))


requires_cuda = _Requirement(device.check_cuda_availability, "an NVIDIA GPU")
requires_rocm = _Requirement(device.check_hip_availability, "an AMD GPU")
requires_cdna = _Requirement(partial(_is_amd, "gfx9"), "an AMD Instinct GPU")
requires_gfx950 = _Requirement(partial(_is_amd, "gfx950"), "a gfx950 GPU")
requires_cuda_or_cdna = _Requirement(lambda: device.check_cuda_availability() or _is_amd("gfx9"), "a GPU")
requires_gpu = _Requirement(lambda: device.check_cuda_availability() or device.check_hip_availability(), "a GPU")
requires_llvm = _Requirement(bool, "TVM's LLVM back end")
requires_metal = _Requirement(bool, "an Apple GPU")


def requires_package(*names: str) -> _Requirement:
    roots = [name.partition(".")[0] for name in names]
    return _Requirement(lambda: all(map(importlib.util.find_spec, roots)), " and ".join(names))


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> _Requirement:
    """Skip unless the first GPU's compute capability compares so: "ge", "gt", "le", "lt" or "eq"."""
    if mode not in ("ge", "gt", "le", "lt", "eq"):
        raise ValueError(f"mode must be ge, gt, le, lt or eq, not {mode!r}")

    def holds() -> bool:
        capability = device.parse_compute_version(device.get_target_compute_version())
        return device.check_cuda_availability() and getattr(operator, mode)(capability, (major_version, minor_version))

    return _Requirement(holds, f"an NVIDIA GPU of compute capability {mode} {major_version}.{minor_version}")


requires_cuda_compute_version_eq = partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_ge = partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = partial(requires_cuda_compute_version, mode="lt")
