"""NumPy, CuPy, and any other library that speaks DLPack."""

import ctypes
import importlib
from typing import Any

import numpy as np

from smalti.libraries.driver import get_driver
from smalti.runtime import _native, dtypes
from smalti.runtime.devices import Device, current_device
from smalti.runtime.frameworks.kinds import Allocate, Framework, Kind, Route
from smalti.runtime.frameworks.origins import packages_of
from smalti.runtime.views import View, dense_strides

_DLPACK_VERSION = (1, 1)
_NO_SYNCHRONIZATION = -1
_DEFAULT_STREAM = 1
_BORROW = 5  # the place of dltensor_from_py_object_no_sync in the exchange API, in words


class _NumPy(Framework):
    def allocator(self, dtype: str, device: Device, strided: bool, example: Any) -> Allocate:
        return _array_allocator(np, dtype, strided)


class _CuPy(Framework):
    def stream(self, device: int) -> int:
        return int(importlib.import_module("cupy").cuda.get_current_stream(device).ptr)

    def allocator(self, dtype: str, device: Device, strided: bool, example: Any) -> Allocate:
        cupy = importlib.import_module("cupy")
        allocate, current = _array_allocator(cupy, dtype, strided), cupy.cuda.runtime.getDevice

        def allocate_there(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
            if current() == device.index:
                return allocate(shape, strides)
            with cupy.cuda.Device(device.index):
                return allocate(shape, strides)

        return allocate_there


def _array_allocator(module: Any, dtype: str, strided: bool) -> Allocate:
    element, empty = dtypes.numpy_dtype(dtype), module.empty

    def allocate_strided(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        memory = empty(0 if 0 in shape else last + 1, f"u{element.itemsize}")
        return module.lib.stride_tricks.as_strided(memory, shape, [step * element.itemsize for step in strides]).view(
            element
        )

    return allocate_strided if strided else lambda shape, _: empty(shape, element)


NUMPY, CUPY = _NumPy(), _CuPy()
_NUMPY_KEYS = dtypes.NumpyKeys()


def array_kind(type_: type) -> Kind:
    if issubclass(type_, np.ndarray):
        return Kind(Route.ARRAY_STRUCT, framework=NUMPY, reader=_NUMPY_KEYS)
    if not hasattr(type_, "__dlpack__") or issubclass(type_, np.generic):
        has_interface = hasattr(type_, "__cuda_array_interface__")
        return Kind(Route.DLPACK, reader=_export_cuda_array) if has_interface else Kind(Route.NO_TENSOR)
    is_cupy = "cupy" in packages_of(type_)
    return dlpack_kind(type_, CUPY, _export_in_place) if is_cupy else dlpack_kind(type_, Framework(), _export)


def dlpack_kind(type_: type, framework: Framework, export: object) -> Kind:
    """The exchange API if the type has one that can lend a tensor, and else `export`."""
    capsule = getattr(type_, "__dlpack_c_exchange_api__", None)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    try:
        address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    except ValueError:
        return Kind(Route.DLPACK, framework=framework, reader=export)
    usable = (
        ctypes.c_uint32.from_address(address).value == 1 and ctypes.c_void_p.from_address(address + 8 * _BORROW).value
    )
    return Kind(Route.EXCHANGE if usable else Route.DLPACK, framework=framework, reader=capsule if usable else export)


def _export_in_place(tensor: Any) -> object:
    """The kernel runs on the tensor's own current stream, so nothing need wait."""
    return tensor.__dlpack__(stream=_NO_SYNCHRONIZATION, max_version=_DLPACK_VERSION)


def _export(tensor: Any) -> object:
    """With no stream named, the producer makes the default stream wait for the data."""
    try:
        return tensor.__dlpack__(max_version=_DLPACK_VERSION)
    except TypeError:
        return tensor.__dlpack__()


def _export_cuda_array(array: Any) -> object:
    """An array that only has the CUDA array interface. If that names a stream, the host waits for it."""
    interface, driver = array.__cuda_array_interface__, get_driver("cuda")
    (address, read_only), shape, dtype = interface["data"], tuple(interface["shape"]), np.dtype(interface["typestr"])
    steps = interface.get("strides") or ()
    if any(extent > 1 and step % dtype.itemsize for extent, step in zip(shape, steps, strict=False)):
        raise BufferError("its strides are not whole elements")
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    strides = tuple(step // dtype.itemsize for step in steps) or dense_strides(shape)
    device = Device("cuda", driver.device_of(address)) if address else current_device("cuda")
    if interface.get("stream") not in (None, _DEFAULT_STREAM):
        with driver.using(device.index):
            driver.synchronize(interface["stream"])
    return _native.export_tensor(
        View(address, device.key, _NUMPY_KEYS[dtype], len(shape), shape, strides), read_only, array
    )
