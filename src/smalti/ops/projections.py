"""Linear layers with what surrounds them in a transformer. The gradient of an input that they share is one product."""

from collections.abc import Sequence

from smalti.ops import arrays, autocast
from smalti.ops.arrays import FLOATS, Array, checked, dense, mismatch, multiple
from smalti.ops.eager import operation
from smalti.ops.gradients import Arrays, Differentiable, Settings
from smalti.ops.products import multiply
from smalti.ops.programs import products
from smalti.ops.programs.summed_products import MOST_TERMS, MULTIPLE, summed_products
from smalti.ops.rows import gated_backward


@operation
def gated_matmul(input: Array, gate_weight: Array, up_weight: Array) -> Array:
    """swiglu(input @ gate_weight.T, input @ up_weight.T), in one kernel."""
    input, gate_weight, up_weight = autocast.narrowed(input, gate_weight, up_weight)
    named = {"input": input, "gate_weight": gate_weight, "up_weight": up_weight}
    checked("gated_matmul", FLOATS, **named)
    shape = tuple(gate_weight.shape)
    if len(shape) != 2 or tuple(up_weight.shape) != shape or tuple(input.shape[-1:]) != shape[1:]:
        raise mismatch("gated_matmul", "input must be [..., k], and both weights [n, k]", **named)
    out = _GATED_MATMUL((), arrays.rows_of(input), dense(gate_weight), dense(up_weight))
    return out.reshape((*input.shape[:-1], shape[0]))


@operation
def qkv_matmul(input: Array, query_weight: Array, key_weight: Array, value_weight: Array) -> tuple[Array, ...]:
    """input @ weight.T, for each of the three weights."""
    input, query_weight, key_weight, value_weight = autocast.narrowed(input, query_weight, key_weight, value_weight)
    weights = {"query_weight": query_weight, "key_weight": key_weight, "value_weight": value_weight}
    checked("qkv_matmul", FLOATS, input=input, **weights)
    if any(each.ndim != 2 or tuple(input.shape[-1:]) != tuple(each.shape[1:]) for each in weights.values()):
        raise mismatch("qkv_matmul", "input must be [..., k], and each weight [n, k]", input=input, **weights)
    results = _QKV_MATMUL((), arrays.rows_of(input), *[dense(each) for each in weights.values()])
    return tuple([each.reshape((*input.shape[:-1], each.shape[1])) for each in results])


@operation
def add_matmul(residual: Array, input: Array, weight: Array) -> Array:
    """residual + input @ weight.T, in one kernel. Autocast changes no dtype here."""
    named = {"residual": residual, "input": input, "weight": weight}
    checked("add_matmul", FLOATS, **named)
    fits = weight.ndim == 2 and tuple(input.shape[-1:]) == tuple(weight.shape[1:])
    if not (fits and tuple(residual.shape) == (*input.shape[:-1], weight.shape[0])):
        raise mismatch("add_matmul", "residual, input and weight must be [..., n], [..., k] and [n, k]", **named)
    return _ADD_MATMUL((), dense(residual), arrays.rows_of(input), dense(weight))


def _form(rows: Array) -> Settings:
    return arrays.dtype_name(rows.dtype), arrays.chip(rows, "blackwell"), arrays.precision(rows)


def _pulled(needed: Sequence[bool], gradients: Arrays, rows: Array, weights: Arrays) -> Arrays:
    """The gradients of the rows and of each weight, from those of each rows @ weight.T."""
    of_rows, absent = None, [None] * (MOST_TERMS - len(weights))
    if needed[0] and all(multiple(size) == MULTIPLE for each in weights for size in each.shape):
        of_rows = summed_products(*_form(rows), len(weights))(*gradients, *absent, *weights, *absent)
    elif needed[0]:  # only a single product pads its operands
        terms = zip(gradients, weights, strict=True)
        of_rows = sum(multiply(gradient[None], False, weight[None], False)[0] for gradient, weight in terms)
    pairs = zip(gradients, needed[1:], strict=True)
    return of_rows, *[multiply(each[None], True, rows[None], False)[0] if need else None for each, need in pairs]


def _gated_forward(settings: Settings, training: bool, rows: Array, gates: Array, ups: Array) -> Arrays:
    multiples = multiple(gates.shape[0]), multiple(gates.shape[1])
    out, gate, up = products.gated_product(*_form(rows), multiples, training)(rows, gates, ups)
    return out, gate, up


def _gated_backward(settings: Settings, needed: Sequence[bool], gradient: Array, *kept: Array) -> Arrays:
    rows, gates, ups, gate, up = kept
    return _pulled(needed, gated_backward("silu", gradient, gate, up), rows, (gates, ups))


def _qkv_forward(settings: Settings, training: bool, rows: Array, *weights: Array) -> Arrays:
    return [multiply(rows[None], False, each[None], True)[0] for each in weights]


def _qkv_backward(settings: Settings, needed: Sequence[bool], *given: Array) -> Arrays:
    return _pulled(needed, [dense(each) for each in given[:3]], given[3], given[4:])


def _add_forward(settings: Settings, training: bool, residual: Array, rows: Array, weight: Array) -> Arrays:
    out = multiply(rows[None], False, weight[None], True, addend=arrays.rows_of(residual)[None])
    return (out.reshape(residual.shape),)


def _add_backward(settings: Settings, needed: Sequence[bool], gradient: Array, rows: Array, weight: Array) -> Arrays:
    arriving = arrays.rows_of(gradient)[None]
    of_rows = multiply(arriving, False, weight[None], False)[0] if needed[1] else None
    return gradient, of_rows, multiply(arriving, True, rows[None], False)[0] if needed[2] else None


_ADD_MATMUL = Differentiable("add_matmul", _add_forward, lambda given, made: given[1:], _add_backward)
_GATED_MATMUL = Differentiable("gated_matmul", _gated_forward, lambda given, made: (*given, *made[1:]), _gated_backward)
_QKV_MATMUL = Differentiable("qkv_matmul", _qkv_forward, lambda given, made: given, _qkv_backward, outputs=3)
