"""Runs a Python function on NumPy views of a checked call's tensors, wherever those are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from smalti.runtime import dtypes
from smalti.runtime.devices import Device
from smalti.runtime.formulas import stored_shape, stored_strides
from smalti.runtime.plan import TensorParameter
from smalti.runtime.table import Table
from smalti.runtime.views import Layout, host_array

Run: TypeAlias = Callable[[dict[str, Any]], object]

_ALIGNMENT = 256
_HELD_AS = {"float8_e8m0fnu": "uint8"}  # programs decode these themselves


@dataclass(frozen=True, slots=True)
class _Tensor:
    name: str
    address: int
    layout: Layout
    written: bool
    zeroed: bool = False

    @property
    def size(self) -> int:
        """The bytes from the first element to the end of the last."""
        shape, strides, dtype = self.layout
        last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        return 0 if 0 in shape else (last + 1) * dtypes.item_bytes(dtype)


def run_on_views(run: Run, table: Table, slots: Sequence[int], device: Device, stream: int, owner: object) -> None:
    values: dict[str, Any] = {size.name: slots[table.slot(size.name)] for size in table.plan.sizes}
    tensors = []
    for index, parameter in enumerate(table.parameters):
        if isinstance(parameter, TensorParameter):
            shape = tuple(slots[table.slot(extent)] for extent in stored_shape(parameter))
            strides = tuple(slots[table.slot(stride)] for stride in stored_strides(parameter))
            values[parameter.name] = None
            if slots[index] or parameter.read or parameter.written:
                layout = Layout(shape, strides, _HELD_AS.get(parameter.dtype, parameter.dtype))
                tensors.append(_Tensor(parameter.name, slots[index], layout, parameter.written, parameter.zeroed))
        elif index in table.pointer_bytes and (size := slots[table.pointer_bytes[index]]) >= 0:
            tensors.append(_Tensor(parameter.name, slots[index], Layout((size,), (1,), "uint8"), True))
        else:
            values[parameter.name] = dtypes.scalar_value(parameter.dtype, slots[index])
    if device.platform == "cpu":
        _run(run, values, tensors, [tensor.address for tensor in tensors], owner)
        return
    with device.driver.using(device.index):
        _run_on_copies(run, values, tensors, device, stream)


def _run(run: Run, values: dict[str, Any], tensors: Sequence[_Tensor], addresses: Sequence[int], owner: object) -> None:
    for tensor, address in zip(tensors, addresses, strict=True):
        values[tensor.name] = view = host_array(address, tensor.layout, tensor.written, owner)
        if tensor.zeroed:
            view[...] = 0
    run(values)


def _run_on_copies(run: Run, values: dict[str, Any], tensors: Sequence[_Tensor], device: Device, stream: int) -> None:
    """Tensors that overlap on the device share one copy, so that they overlap in the same way on the host."""
    spans: list[list[int]] = []
    for tensor in sorted(tensors, key=lambda tensor: tensor.address):
        if not spans or tensor.address > spans[-1][1]:
            spans.append([tensor.address, tensor.address])
        spans[-1][1] = max(spans[-1][1], tensor.address + tensor.size)
    copies = [np.empty(end - start + _ALIGNMENT, np.uint8) for start, end in spans]
    bases = [
        copy.ctypes.data + (start - copy.ctypes.data) % _ALIGNMENT
        for copy, (start, _) in zip(copies, spans, strict=True)
    ]
    for base, (start, end) in zip(bases, spans, strict=True):
        if end > start:
            device.driver.copy("to_host", base, start, end - start, stream)
    addresses = [
        next(
            base + tensor.address - start
            for base, (start, end) in zip(bases, spans, strict=True)
            if start <= tensor.address <= end
        )
        for tensor in tensors
    ]
    _run(run, values, tensors, addresses, copies)
    for tensor, address in zip(tensors, addresses, strict=True):
        if tensor.written and tensor.size:
            device.driver.copy("to_device", tensor.address, address, tensor.size, stream)
