"""The array libraries whose tensors kernels take. None is imported until one of its tensors is seen."""

import functools
import importlib
import importlib.util
import operator
import sys
from typing import Any

import numpy as np

from smalti.errors import SmaltiError
from smalti.runtime import _native, dtypes
from smalti.runtime.devices import Device
from smalti.runtime.frameworks.arrays import array_kind
from smalti.runtime.frameworks.kinds import Allocate, Framework, Kind, Route
from smalti.runtime.views import Layout, View

__all__ = [
    "Allocate",
    "Framework",
    "Kind",
    "Route",
    "constant_of",
    "empty_tensor",
    "kind_of",
    "layout_of",
    "reaches_gpus",
]

_INTEGRATIONS = {"torch": "pytorch", "jax": "xla", "jaxlib": "xla"}


@functools.cache
def kind_of(type_: type) -> Kind:
    for base in type_.__mro__:
        if integration := _INTEGRATIONS.get(str(base.__module__).partition(".")[0]):
            kind: Kind = importlib.import_module(f"{__name__}.{integration}").kind_of(type_)
            return kind
    return array_kind(type_)


_native.set_classifier(kind_of)


def layout_of(value: Any) -> Any:
    """A tensor's `Layout`, whether it is real or traced. Any other value is returned as it is."""
    type_: type = type(value)
    kind = kind_of(type_)
    if kind.route == Route.NO_TENSOR:
        return value
    if (layout := kind.framework.layout(value)) is not None:
        return layout
    view = View(*_native.describe_tensor(value)[0])
    return Layout(view.shape, view.strides, dtypes.name_of(view.dtype))


def constant_of(value: Any) -> Any:
    """A compile-time argument with its symbolic numbers made plain, which makes torch.compile specialise on them."""
    type_: type = type(value)
    if isinstance(value, tuple | list):
        items = [constant_of(item) for item in value]
        return value if all(map(operator.is_, items, value)) else items if isinstance(value, list) else tuple(items)
    return value.node.pytype(value) if kind_of(type_)[:2] == (Route.NO_TENSOR, True) else value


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
