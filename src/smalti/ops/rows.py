"""Operations on each row, or on each element, of a tensor."""

import math
from collections.abc import Sequence

from smalti.errors import ArgumentError
from smalti.ops import arrays, autocast
from smalti.ops.arrays import FLOATS, INDICES, Array, checked, dense, dtype_name, float_name, mismatch, multiple
from smalti.ops.eager import operation
from smalti.ops.gradients import Arrays, Differentiable, Settings
from smalti.ops.programs import bands, exponentials, norms, pointwise

_FLOAT32_EPSILON = 2.0**-23


@operation
def rms_norm(
    input: Array, normalized_shape: Sequence[int] | int, weight: Array = None, eps: float | None = None
) -> Array:
    """As torch.nn.functional.rms_norm."""
    return _norm("rms_norm", input, normalized_shape, weight, None, _FLOAT32_EPSILON if eps is None else eps)


@operation
def add_rms_norm(input: Array, residual: Array, weight: Array = None, eps: float | None = None) -> tuple[Array, Array]:
    """The RMS norm of input + residual over the last axis, and that sum. Autocast changes no dtype here.

    If `residual` is None the sum is input, and the kernel of the backward pass adds the gradient that reaches it.
    """
    checked("add_rms_norm", FLOATS, "residual", input=input, residual=residual)
    if not input.ndim or (residual is not None and tuple(input.shape) != tuple(residual.shape)):
        raise mismatch("add_rms_norm", "input and residual must have one shape", input=input, residual=residual)
    epsilon = _FLOAT32_EPSILON if eps is None else eps
    settings, gain, _ = _norm_arguments("add_rms_norm", input, input.shape[-1], weight, None, epsilon)
    out, summed = _ADD_NORM(settings, dense(input), dense(residual), gain)
    return out, summed


@operation
def layer_norm(
    input: Array, normalized_shape: Sequence[int] | int, weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> Array:
    """As torch.nn.functional.layer_norm."""
    return _norm("layer_norm", input, normalized_shape, weight, bias, eps)


def _norm(name: str, values: Array, shape: Sequence[int] | int, gain: Array, bias: Array, epsilon: float) -> Array:
    values, gain, bias = autocast.widened(name, values, gain, bias)
    settings, gain, bias = _norm_arguments(name, values, shape, gain, bias, epsilon)
    split = values.ndim - (1 if isinstance(shape, int) else len(shape))
    rows = dense(values.reshape(math.prod(values.shape[:split]), math.prod(values.shape[split:])))
    return _NORM(settings, rows, gain, bias).reshape(values.shape)


def _norm_arguments(
    name: str, values: Array, shape: Sequence[int] | int, gain: Array, bias: Array, epsilon: float
) -> tuple[Settings, Array, Array]:
    dtype = checked(name, FLOATS, input=values)
    present = {role: array for role, array in (("weight", gain), ("bias", bias)) if array is not None}
    gain_dtype = checked(name, FLOATS, **present) if present else dtype
    if not isinstance(shape, int | tuple | list):
        raise ArgumentError(f"{name}: normalized_shape is a size or a tuple of sizes, not {type(shape).__name__}")
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if tuple(values.shape[-len(shape) :]) != shape or any(tuple(each.shape) != shape for each in present.values()):
        wanted = f"input must end in, and weight and bias must be, {list(shape)}"
        raise mismatch(name, wanted, input=values, **present)
    width, epsilon = math.prod(shape), arrays.real(name, "eps", epsilon)
    has = gain is not None, bias is not None, name == "add_rms_norm"
    settings = dtype, arrays.chip(values), width, name == "layer_norm", gain_dtype, *has, epsilon
    gain, bias = [None if each is None else dense(each.reshape(width)) for each in (gain, bias)]
    return settings, gain, bias


def _norm_forward(settings: Settings, training: bool, values: Array, gain: Array, bias: Array) -> Arrays:
    out, _, moments = norms.norm(*settings)(values, None, gain, bias)
    return out, moments


def _norm_backward(settings: Settings, needed: Sequence[bool], gradient: Array, *kept: Array) -> Arrays:
    of_values, of_gain, of_bias = norms.norm_backward(*settings[:-1])(dense(gradient), None, *kept)
    return of_values, of_gain if needed[1] else None, of_bias if needed[2] else None


def _add_norm_forward(settings: Settings, training: bool, values: Array, residual: Array, gain: Array) -> Arrays:
    kernel = norms.norm(*settings[:-2], residual is not None, settings[-1])
    out, summed, moments = kernel(arrays.rows_of(values), arrays.rows_of(residual), gain, None)
    return out.reshape(values.shape), values if residual is None else summed.reshape(values.shape), moments


def _add_norm_backward(
    settings: Settings, needed: Sequence[bool], gradient: Array, passing: Array, summed: Array, *kept: Array
) -> Arrays:
    """Both terms get the very same tensor. Autograd would keep two views of one as two `.grad`s that share memory."""
    kernel = norms.norm_backward(*settings[:-1])
    of_values, of_gain, _ = kernel(arrays.rows_of(gradient), arrays.rows_of(passing), arrays.rows_of(summed), *kept)
    of_values = of_values.reshape(summed.shape)
    return of_values, of_values if needed[1] else None, of_gain if needed[2] else None


_NORM = Differentiable("norm", _norm_forward, lambda given, made: (*given[:2], made[1]), _norm_backward)
_ADD_NORM = Differentiable(
    "add_rms_norm",
    _add_norm_forward,
    lambda given, made: (made[1], given[2], made[2]),
    _add_norm_backward,
    outputs=2,
)


@operation
def softmax(input: Array, dim: int = -1, dtype: object = None) -> Array:
    """As torch.softmax."""
    checked("softmax", FLOATS, input=input)
    if dtype is None:
        (input,) = autocast.widened("softmax.int", input)
    else:
        input = arrays.cast(input, float_name("softmax", "dtype", dtype))
    rank, dim = max(input.ndim, 1), arrays.whole("softmax", "dim", dim)
    if not -rank <= dim < rank:
        raise mismatch("softmax", f"dim={dim} must be an axis of input", input=input)
    last = input if dim % rank == rank - 1 else input.swapaxes(dim, -1)
    rows = last.reshape(math.prod(last.shape[:-1]), math.prod(last.shape[-1:]))
    out = _SOFTMAX((), dense(rows)).reshape(last.shape)
    return out if last is input else dense(out.swapaxes(dim, -1))


def _row_form(rows: Array) -> Settings:
    """Rows of any width share a kernel if they fit the same tile."""
    return dtype_name(rows.dtype), bands.capacity_for(rows.shape[1]), multiple(rows.shape[1])


def _softmax_forward(settings: Settings, training: bool, values: Array) -> Arrays:
    return (exponentials.softmax(*_row_form(values))(values),)


def _softmax_backward(settings: Settings, needed: Sequence[bool], gradient: Array, out: Array) -> Arrays:
    return (exponentials.softmax_backward(*_row_form(out))(dense(gradient), out),)


_SOFTMAX = Differentiable("softmax", _softmax_forward, lambda given, made: made, _softmax_backward)


@operation
def cross_entropy(
    input: Array,
    target: Array,
    weight: Array = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: object = None,
) -> Array:
    """As torch.nn.functional.cross_entropy with class numbers.

    Unless `dtype` is given, the loss has input's, or under torch.autocast float32.
    """
    own = checked("cross_entropy", FLOATS, input=input)
    if weight is not None:
        checked("cross_entropy", FLOATS, weight=weight)
    dtype = float_name("cross_entropy", "dtype", dtype or ("float32" if autocast.is_on(input) else own))
    label_dtype, target = checked_labels("cross_entropy", target, ignore_index, reduction)
    label_smoothing = arrays.real("cross_entropy", "label_smoothing", label_smoothing)
    if not 0 <= label_smoothing <= 1 or (label_smoothing and weight is not None):
        raise ArgumentError(
            f"cross_entropy: label_smoothing is from 0 to 1, and 0 with a weight, not {label_smoothing}"
        )
    library = arrays.library(input)
    logits = library.moveaxis(input, 1, -1) if input.ndim > 2 else input
    fits = input.ndim and tuple(logits.shape[:-1]) == tuple(target.shape)
    if not fits or (weight is not None and tuple(weight.shape) != tuple(logits.shape[-1:])):
        wanted = "input, target and weight must be [count, classes, ...], [count, ...] and [classes]"
        raise mismatch("cross_entropy", wanted, input=input, target=target, weight=weight)
    labels, settings = dense(target.reshape(-1)), (label_dtype, ignore_index, label_smoothing)
    rows = dense(logits.reshape(labels.shape[0], logits.shape[-1]))
    if weight is None:
        loss = _CROSS_ENTROPY((*settings, reduction, dtype), rows, labels)
        return loss.reshape(target.shape if reduction == "none" else ())
    counted = labels != ignore_index
    shares = library.where(counted, arrays.cast(weight[library.where(counted, labels, 0)], "float32"), 0)
    losses = _CROSS_ENTROPY((*settings, "none", "float32"), rows, labels) * shares
    loss = losses.reshape(target.shape) if reduction == "none" else losses.sum()
    return arrays.cast(loss / shares.sum() if reduction == "mean" else loss, dtype)


def checked_labels(name: str, target: Array, ignore_index: int, reduction: str) -> tuple[str, Array]:
    """The dtype in which kernels take the class numbers, and those in it."""
    label_dtype = checked(name, (*INDICES, "uint8"), target=target)
    ignore_index = arrays.whole(name, "ignore_index", ignore_index)
    if label_dtype == "uint8":  # which would wrap ignore_index round, and index `weight` as a mask
        label_dtype, target = "int32", arrays.cast(target, "int32")
    if label_dtype == "int32" and not -(2**31) <= ignore_index < 2**31:
        raise ArgumentError(f"{name}: target is int32, which cannot hold an ignore_index of {ignore_index}")
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f'{name}: reduction is "mean", "sum" or "none", not {reduction!r}')
    return label_dtype, target


def _entropy_forward(settings: Settings, training: bool, logits: Array, labels: Array) -> Arrays:
    loss, norms, counted = exponentials.cross_entropy(*_row_form(logits), *settings)(logits, labels)
    return loss, norms, counted


def _entropy_backward(settings: Settings, needed: Sequence[bool], gradient: Array, *kept: Array) -> Arrays:
    return exponentials.cross_entropy_backward(*_row_form(kept[0]), *settings)(dense(gradient), *kept), None


_CROSS_ENTROPY = Differentiable(
    "cross_entropy", _entropy_forward, lambda given, made: (*given, *made[1:]), _entropy_backward
)


@operation
def swiglu(gate: Array, up: Array) -> Array:
    """silu(gate) * up."""
    gate, up = autocast.promoted(gate, up)
    checked("swiglu", FLOATS, gate=gate, up=up)
    if tuple(gate.shape) != tuple(up.shape):
        raise mismatch("swiglu", "gate and up must have one shape", gate=gate, up=up)
    return _SWIGLU((), dense(gate), dense(up))


def _gated_form(activation: str, gate: Array, up: Array) -> Settings:
    return dtype_name(gate.dtype), multiple(math.prod(gate.shape[-1:])), activation, up is not None


def _flat(array: Array) -> Array:
    return None if array is None else array.reshape(-1)


def gated(activation: str, gate: Array, up: Array) -> Array:
    """activation(gate), times `up` unless that is None."""
    return pointwise.gated(*_gated_form(activation, gate, up))(_flat(gate), _flat(up)).reshape(gate.shape)


def gated_backward(activation: str, gradient: Array, gate: Array, up: Array) -> tuple[Array, Array]:
    kernel = pointwise.gated_backward(*_gated_form(activation, gate, up))
    of_gate, of_up = kernel(_flat(dense(gradient)), _flat(gate), _flat(up))
    return of_gate.reshape(gate.shape), None if up is None else of_up.reshape(up.shape)


_SWIGLU = Differentiable(
    "swiglu",
    lambda settings, training, gate, up: (gated("silu", gate, up),),
    lambda given, made: given,
    lambda settings, needed, gradient, gate, up: gated_backward("silu", gradient, gate, up),
)
