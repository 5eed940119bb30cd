"""The array libraries whose tensors kernels take. None is imported until one of its tensors is seen."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

import numpy as np

from smalti.errors import SmaltiError
from smalti.runtime import _native, dtypes
from smalti.runtime.devices import Device
from smalti.runtime.frameworks.arrays import array_kind
from smalti.runtime.frameworks.kinds import Allocate, Framework, Kind, Route
from smalti.runtime.frameworks.origins import is_jax, is_torch, packages_of
from smalti.runtime.views import Layout, View

__all__ = [
    "Allocate",
    "Framework",
    "Kind",
    "Route",
    "empty_tensor",
    "is_jax",
    "is_torch",
    "kind_of",
    "kind_of_value",
    "layout_of",
    "reaches_gpus",
    "register_kind",
]

_INTEGRATIONS = {"torch": "pytorch", "jax": "xla", "jaxlib": "xla"}
_registered: dict[type, Kind] = {}


def register_kind(type_: type, kind: Kind) -> None:
    """Call this before any value of the type is passed."""
    _registered[type_] = kind


@functools.cache
def kind_of(type_: type) -> Kind:
    for base, package in zip(type_.__mro__, packages_of(type_), strict=True):
        if base in _registered:
            return _registered[base]
        if integration := _INTEGRATIONS.get(package):
            kind: Kind = importlib.import_module(f"{__name__}.{integration}").kind_of(type_)
            return kind
    return array_kind(type_)


_native.set_classifier(kind_of)


def kind_of_value(value: object) -> Kind:
    type_: type = type(value)
    return kind_of(type_)


def layout_of(value: Any) -> Any:
    """A tensor's `Layout`, whether it is real or traced. Any other value is returned as it is."""
    kind = kind_of_value(value)
    if kind.route == Route.NO_TENSOR:
        return value
    if (layout := kind.framework.layout(value)) is not None:
        return layout
    view = View(*_native.describe_tensor(value)[0])
    if len(view.shape) != view.rank:
        raise BufferError(f"it has {view.rank} dimensions, which is too many")
    return Layout(view.shape, view.strides, dtypes.name_of(view.dtype))


def reaches_gpus() -> bool:
    return _gpu_framework() is not None


def empty_tensor(device: Device) -> object:
    """What a call with no tensors follows: torch's if torch is in use, else NumPy's, or on a GPU CuPy's."""
    name = "torch" if "torch" in sys.modules else "numpy" if device.platform == "cpu" else _gpu_framework()
    if name is None:
        raise SmaltiError(f"a call with no tensors needs PyTorch or CuPy to run on {device}")
    module = importlib.import_module(name)
    return module.empty(0, device=str(device)) if name == "torch" else module.empty(0, np.uint8)


def _gpu_framework() -> str | None:
    return next((name for name in ("torch", "cupy") if importlib.util.find_spec(name)), None)
