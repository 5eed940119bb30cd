"""The inputs that candidates are checked and timed on."""

import contextlib
import hashlib
import importlib
import importlib.util
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from smalti.autotuner.settings import AutotuneError, Settings
from smalti.kernel.kernel import Kernel
from smalti.profiler.compare import Pair, dtype_name, raw_bytes, widened
from smalti.profiler.kernels import Profiler
from smalti.profiler.places import torch_module
from smalti.profiler.results import with_values
from smalti.profiler.supply import owned_copy, supply
from smalti.runtime.devices import Device
from smalti.runtime.dtypes import POINTER
from smalti.runtime.frameworks import is_torch
from smalti.runtime.plan import ScalarParameter, TensorParameter

_SHRINKING = {"float16": 2.0**-8, "bfloat16": 2.0**-20, "float32": 2.0**-20, "float64": 2.0**-20}
_CLOSE_CORRELATION = 0.99


class Inputs:
    """In order of preference: `captured`, those of `supply_prog`, the call's own (`passed`), and random ones."""

    def __init__(
        self,
        captured: Sequence[Any] | None,
        passed: Callable[[Kernel], Sequence[Any] | None],
        device: Device,
        settings: Settings,
    ) -> None:
        self._captured = captured
        self._passed = passed
        self._device = device
        self._settings = settings

    @property
    def are_supplied(self) -> bool:
        """Whether the user has chosen them for tuning."""
        return self._captured is not None or self._settings.supply_prog is not None

    def for_kernel(self, kernel: Kernel) -> list[Any]:
        settings, parameters = self._settings, Profiler(kernel).parameters()
        if (inputs := self._captured if self.are_supplied else self._passed(kernel)) is None:
            with _seeded(self._device):
                if settings.supply_prog:
                    inputs = settings.supply_prog(parameters)
                else:
                    inputs = [supply(parameter, settings.supply_type, self._device, {}) for parameter in parameters]
        if len(inputs) != len(parameters):
            names = ", ".join(parameter.name for parameter in parameters)
            raise AutotuneError(
                f"{kernel.name} takes {len(parameters)} inputs ({names}), and {len(inputs)} were supplied"
            )
        return [owned_copy(value, self._device) for value in inputs]

    def varied(self, kernel: Kernel, inputs: Sequence[Any]) -> list[Any] | None:
        """The inputs with random values in place of those that could hide a wrong result, or None if none could.

        A warm-up call on zeros makes every kernel look right. So does an output that already holds the answer.
        And a small update in place, such as an optimiser's step, is within the tolerance unless the tensor is smaller.
        """
        is_chosen = self.are_supplied or self._passed(kernel) is None
        generator, varied = np.random.default_rng(0), list(inputs)
        for index, (parameter, value) in enumerate(zip(kernel.plan.given, inputs, strict=True)):
            if isinstance(parameter, TensorParameter) and value is not None and _hides(parameter, value, is_chosen):
                shape, is_float = tuple(value.shape), "float" in dtype_name(value)
                # Positive floats suit a logarithm or a divisor, and integers below 2 an index.
                values = generator.uniform(0.125, 1, shape) if is_float else generator.integers(0, 2, shape)
                varied[index] = with_values(value, np.asarray(values))
            elif isinstance(parameter, TensorParameter) and parameter.written and parameter.read and value is not None:
                if factor := _SHRINKING.get(dtype_name(value)):
                    varied[index] = with_values(value, widened(value) * factor)
            elif not is_chosen and isinstance(value, int | float) and value == 0 and parameter.dtype != POINTER:
                varied[index] = type(value)(1)
        return _if_changed(varied, inputs)


def shrunk(inputs: Sequence[Any], outputs: Iterable[Any]) -> list[Any] | None:
    """With those scaled down that an output closely follows, so that the rest of `x + step` shows. None if none is."""
    smaller = list(inputs)
    for output in outputs:
        for index, value in enumerate(inputs):
            factor = hasattr(value, "__dlpack__") and _SHRINKING.get(dtype_name(value))
            if factor and tuple(value.shape) == tuple(output.shape) and _are_correlated(value, output):
                smaller[index] = with_values(value, widened(value) * factor)
    return _if_changed(smaller, inputs)


def with_other_scalars(kernel: Kernel, inputs: Sequence[Any]) -> list[Any] | None:
    """The winner serves any value of a scalar. An even count hides a wrong tail, and a factor of 1 a lost product."""
    others = list(inputs)
    for index, (parameter, value) in enumerate(zip(kernel.plan.given, inputs, strict=True)):
        if isinstance(parameter, ScalarParameter) and isinstance(value, int | float | np.integer | np.floating):
            if "float" in parameter.dtype and value == 1:
                others[index] = 0.75
            elif "int" in parameter.dtype and parameter.dtype != POINTER and 2 < value < 2**31 and value % 2 == 0:
                others[index] = value - 1
    return _if_changed(others, inputs)


def _if_changed(changed: list[Any], inputs: Sequence[Any]) -> list[Any] | None:
    return changed if any(new is not old for new, old in zip(changed, inputs, strict=True)) else None


def _are_correlated(one: Any, other: Any) -> bool:
    if 0 in one.shape or dtype_name(other) not in _SHRINKING:
        return False
    pair = Pair(one, other)
    with np.errstate(all="ignore"):
        left, right = pair.actual - pair.actual.mean(), pair.expected - pair.expected.mean()
        return bool(abs((left * right).sum()) > _CLOSE_CORRELATION * ((left**2).sum() * (right**2).sum()) ** 0.5)


def _hides(parameter: TensorParameter, value: Any, is_chosen: bool) -> bool:
    if "e2m1" in dtype_name(value) or 0 in value.shape:
        return False
    if parameter.written and not parameter.read:
        return not is_chosen
    flat = widened(value).reshape(-1)
    if not is_chosen and "float" in dtype_name(value) and (flat == flat[0]).all():
        return True
    return bool(((flat == 0) | (flat != flat)).all())


def signature_of(parameter: TensorParameter | ScalarParameter) -> tuple[object, ...]:
    """Parameters with equal signatures take the same tensor."""
    return tuple(getattr(parameter, fact, None) for fact in ("name", "dtype", "shape", "strides"))


def digest(values: Sequence[Any]) -> str:
    """A hash of tensors' contents, and of scalars."""
    hashed = hashlib.sha256()
    for value in values:
        if not hasattr(value, "__dlpack__"):
            hashed.update(repr(value).encode())
            continue
        data = raw_bytes(value)
        hashed.update(f"{value.dtype}{tuple(value.shape)}".encode())
        hashed.update(data.cpu().numpy() if is_torch(data) else data)
    return hashed.hexdigest()


@contextlib.contextmanager
def _seeded(device: Device) -> Iterator[None]:
    """Make the global random generators repeat themselves, so that another process can tell that it has the same
    inputs. Their states are restored afterwards.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(0)
        if importlib.util.find_spec("torch"):
            generators = [importlib.import_module("torch").default_generator]
            if device.platform != "cpu":
                (module := torch_module(device)).init()
                generators.append(module.default_generators[device.index])
            for generator in generators:
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(0)
        yield
