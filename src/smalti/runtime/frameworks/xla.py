"""JAX: a kernel or a handler is a custom call to one of the handlers in native/xla.c.

JAX's arrays never change, so a call returns its results and then the new value of each argument that is written.
"""

import enum
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from smalti.errors import ArgumentError, SmaltiError
from smalti.runtime import _native, dtypes, refusals
from smalti.runtime.devices import CPU, Device
from smalti.runtime.frameworks import jax_gradients, kind_of_value
from smalti.runtime.frameworks.kinds import Framework, Kind, Route
from smalti.runtime.launcher import Launcher
from smalti.runtime.operators import Input, Operator, as_returned, pin, pinned
from smalti.runtime.signatures import Binding
from smalti.runtime.views import Layout, dense_strides


class _Place(enum.IntEnum):  # as in native/xla.c
    ABSENT = 0
    OPERAND = 1
    RESULT = 2
    CONSTANT = 3
    FETCHED = 4


@dataclass(frozen=True)
class _Form:
    """What is fixed about a traced call: where each argument is, and the bits of those that are constant.

    It is also the call's `Rule`, whose inputs are the operands.
    """

    operator: Operator
    places: tuple[tuple[_Place, int], ...]
    platform: str

    def spread(self, operands: Sequence[Any]) -> list[Any]:
        """The call's arguments, with `operands` for those that are not constant."""
        arguments = []
        for given, (place, which) in zip(self.operator.inputs, self.places, strict=True):
            if place == _Place.CONSTANT:
                arguments.append(dtypes.scalar_value(str(given.scalar), which))
            else:
                arguments.append(None if place == _Place.ABSENT else operands[which])
        return arguments

    @property
    def written(self) -> list[int]:
        """The positions among the operands of those that are written."""
        pairs = zip(self.operator.inputs, self.places, strict=True)
        return [which for given, (place, which) in pairs if given.written and place == _Place.OPERAND]

    @property
    def output_count(self) -> int:
        return self.operator.result_count + len(self.written)

    def forward(self, inputs: Sequence[Any], needed: Sequence[bool]) -> tuple[Any, ...]:
        """A call that is being differentiated goes by its rule again, for a derivative of the next order."""
        return jax_gradients.apply(self, *inputs) if any(needed) else _custom_call(self, *inputs)

    def kept(self, inputs: Sequence[Any], made: Sequence[Any]) -> tuple[Any, ...]:
        return (*(None if at in self.written else operand for at, operand in enumerate(inputs)), *made)

    def backward(self, kept: Sequence[Any], gradients: Sequence[Any], needed: Sequence[bool]) -> tuple[Any, ...]:
        found = self.operator.gradients(self.spread(kept), kept[len(needed) :], gradients)
        return tuple(
            gradient
            for gradient, (place, _) in zip(found, self.places, strict=True)
            if place in (_Place.OPERAND, _Place.FETCHED)
        )


@dataclass(frozen=True)
class _ShapedCall:
    """A handler's call, with the layouts that XLA's buffers then have."""

    operator: Any
    places: tuple[tuple[_Place, int], ...]
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]
    written: tuple[int, ...]

    def identity(self) -> str:
        return f"{self.operator.identity()} {self.operands} {self.results}"


class _Jax(Framework):
    def layout(self, tensor: Any) -> Layout:
        return Layout(tuple(tensor.shape), dense_strides(tensor.shape), _dtype_name(tensor.dtype))

    def call(self, operator: Operator, arguments: tuple[Any, ...]) -> Any:
        operands: list[Any] = []
        places = tuple(
            _place(operator, given, argument, operands)
            for given, argument in zip(operator.inputs, arguments, strict=True)
        )
        return as_returned(_call(_Form(operator, places, _platform(operator, arguments)), *operands))


JAX = _Jax()


def kind_of(type_: type) -> Kind:
    is_array = issubclass(type_, jax.Array | jax.core.Tracer) or hasattr(type_, "aval")
    return Kind(Route.TRACED, True, JAX) if is_array else Kind(Route.NO_TENSOR)


def _dtype_name(dtype: Any) -> str:
    return dtypes.numpy_name(dtype) if isinstance(dtype, np.dtype) else str(dtype)


def _place(operator: Operator, given: Input, argument: Any, operands: list[Any]) -> tuple[_Place, int]:
    label, kind = f"{operator.name}: {given.name!r}", kind_of_value(argument)
    if kind.route == Route.NO_TENSOR:
        if given.scalar:
            return _Place.CONSTANT, dtypes.scalar_bits(given.scalar, argument, label)
        if argument is not None:
            raise refusals.not_a_tensor(label, argument)
        return _Place.ABSENT, 0
    if kind.framework is not JAX and not isinstance(argument, np.ndarray):
        raise ArgumentError(
            f"{label} is a {type(argument).__name__} among JAX's arrays. Convert it with jax.dlpack.from_dlpack"
        )
    if given.scalar in (None, dtypes.POINTER):
        if (
            jax.dtypes.canonicalize_dtype(argument.dtype, allow_extended_dtype=True) != argument.dtype
            and kind.framework is not JAX
        ):
            raise ArgumentError(
                f"{label} has dtype {argument.dtype}, which JAX would narrow. Convert it, or enable jax_enable_x64"
            )
        operands.append(argument)
        return _Place.OPERAND, len(operands) - 1
    dtype = dtypes.numpy_dtype(str(given.scalar))
    if argument.shape or (
        dtype.kind in "iub" and not jnp.issubdtype(argument.dtype, jnp.integer) and argument.dtype != bool
    ):
        raise ArgumentError(
            f"{label} must be one {given.scalar}, not an array of {argument.dtype} and shape {argument.shape}"
        )
    operands.append(_as_scalar(argument, dtype))
    return _Place.FETCHED, len(operands) - 1


def _as_scalar(value: Any, dtype: np.dtype[Any]) -> Any:
    if jax.dtypes.canonicalize_dtype(dtype) == dtype:
        return jnp.asarray(value).astype(dtype)
    with jax.enable_x64(True):
        return jnp.asarray(value).astype(dtype)


def _platform(operator: Operator, arguments: Sequence[Any]) -> str:
    """Where the call will most likely run. If it then runs elsewhere, the handler has it built for there."""
    placed = [
        argument
        for argument in arguments
        if isinstance(argument, jax.Array) and not isinstance(argument, jax.core.Tracer)
    ]
    default = jax.default_device.value or jax.default_backend()
    name = next(iter(placed[0].devices())).platform if placed else getattr(default, "platform", default)
    own: str | None = getattr(operator, "platform", None)
    return "cpu" if name == "cpu" and (placed or own != "cuda") else own or "cuda"


_call = jax.jit(jax_gradients.apply, static_argnums=0, inline=True)


def _custom_call(form: _Form, *operands: Any) -> tuple[Any, ...]:
    operator, written = form.operator, form.written
    layouts = [JAX.layout(operand) for operand in operands]
    arguments = [
        None if place == _Place.FETCHED else argument
        for argument, (place, _) in zip(form.spread(layouts), form.places, strict=True)
    ]
    results = [*operator.infer(arguments), *(layouts[which] for which in written)]
    for shape, strides, _ in results:
        if any(
            extent > 1 and stride != dense
            for extent, stride, dense in zip(shape, strides, dense_strides(shape), strict=True)
        ):
            raise ArgumentError(f"{operator.name} has an output with strides {strides}, but JAX's arrays are row-major")
    count = len(results)
    if isinstance(operator, Launcher):
        fetches = any(place == _Place.FETCHED for place, _ in form.places)
        target, workspaces = (
            "smalti_waiting_kernel" if fetches else "smalti_kernel",
            _prepare(operator, form.platform, arguments),
        )
        places = [
            (_Place.RESULT, operator.result_count + written.index(which))
            if place == _Place.OPERAND and which in written
            else (place, which)
            for place, which in form.places
        ]
        places += [
            (_Place.RESULT, at) for at in (*range(operator.result_count), *range(count, count + len(workspaces)))
        ]
        numbers = [pin(operator), *(number for place in places for number in place)]
        results += workspaces
    else:
        target = "smalti_handler"
        numbers = [pin(_ShapedCall(operator, form.places, tuple(layouts), tuple(results), tuple(written)))]
    aliases = {which: operator.result_count + at for at, which in enumerate(written)}
    types = [_result_type(layout, operands) for layout in results]
    call = jax.ffi.ffi_call(
        target, types, vmap_method="sequential", input_output_aliases=aliases, has_side_effect=not count
    )
    return tuple(call(*operands, call=np.array(numbers, np.int64))[:count])


def _result_type(layout: Layout, operands: Sequence[Any]) -> jax.ShapeDtypeStruct:
    dtype = dtypes.numpy_dtype(layout.dtype)
    like = jax.typeof(operands[0]) if operands else None
    if like is None or not like.manual_axis_type.varying:
        return jax.ShapeDtypeStruct(layout.shape, dtype)  # type: ignore[no-untyped-call]
    sharding = jax.NamedSharding(like.sharding.mesh, jax.P())  # type: ignore[no-untyped-call]
    return jax.ShapeDtypeStruct(layout.shape, dtype, sharding=sharding, manual_axis_type=like.manual_axis_type)  # type: ignore[no-untyped-call]


def _prepare(launcher: Launcher, platform: str, arguments: Sequence[Any]) -> list[Layout]:
    """Build and load the kernel now, so that its errors are raised here. Gives the workspaces that XLA must supply."""
    if platform == "cpu":
        _Hooks.publish(pin(launcher), CPU.key)
        return []
    if jax.default_backend() == "cpu":
        raise ArgumentError(f"{launcher.name} was compiled for {platform}, and JAX has no GPU")
    devices = [Device(platform, device.local_hardware_id) for device in jax.local_devices(backend="gpu")]
    for device in devices:
        _Hooks.publish(pin(launcher), device.key)
    plan = launcher.code(devices[0]).plan
    binding = Binding(plan, arguments, sm_count=devices[0].sm_count)
    return [binding.layout(workspace) for workspace in plan.allocated[launcher.result_count :]]


class _Hooks:
    """What native/xla.c calls."""

    @staticmethod
    def publish(key: int, device: int) -> None:
        _native.xla_publish(key, device, pinned(key).executable(Device.from_key(device)))

    @staticmethod
    def execute(
        key: int, device: int, stream: int, frame: int, operands: Sequence[int], results: Sequence[int]
    ) -> None:
        call: _ShapedCall = pinned(key)
        count = call.operator.result_count
        moved = {which: results[count + at] for at, which in enumerate(call.written)}
        inputs = [
            (moved.get(which, operands[which]), call.operands[which]) if place == _Place.OPERAND else None
            for place, which in call.places
        ]
        call.operator.run_in_xla(
            Device.from_key(device), stream, frame, inputs, list(zip(results, call.results, strict=True))[:count]
        )

    @staticmethod
    def explain(error: BaseException) -> bytes:
        lines = (
            traceback.format_exception_only(error)
            if isinstance(error, SmaltiError)
            else traceback.format_exception(error)
        )
        return "".join(lines).strip().replace("\0", " ").encode(errors="replace")


for _target, _platform_name, _capsule in _native.xla_handlers(_Hooks):
    jax.ffi.register_ffi_target(_target, _capsule, platform=_platform_name)
