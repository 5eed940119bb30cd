"""Mixtures of experts."""

import math

from smalti.errors import ArgumentError
from smalti.ops import arrays, autocast, linear
from smalti.ops.arrays import FLOATS, INDICES, Array, checked, mismatch
from smalti.ops.gradients import without_gradient
from smalti.ops.linear import Matrix, Results
from smalti.ops.linear_tiles import rounded_count, tiles_for
from smalti.ops.programs import experts as programs
from smalti.ops.quantization import QuantizedWeight

_NAME = "mixture_of_experts"
_MOST_EXPERTS = 2048


def route(logits: Array, top_k: int, *, normalize: bool = True) -> tuple[Array, Array]:
    """As softmax(logits).topk(top_k): float32 weights and int32 experts. With `normalize`, the weights sum to 1."""
    dtype, top_k = checked("route", FLOATS, logits=logits), arrays.whole("route", "top_k", top_k)
    if not logits.ndim or not 0 < top_k <= logits.shape[-1] <= _MOST_EXPERTS:
        wanted = f"logits must be [..., experts], and 0 < top_k={top_k} <= experts <= {_MOST_EXPERTS}"
        raise mismatch("route", wanted, logits=logits)
    weights, experts = programs.route(dtype, logits.shape[-1], top_k, bool(normalize))(arrays.rows_of(logits))
    weights = without_gradient("route", weights)
    return weights.reshape((*logits.shape[:-1], top_k)), experts.reshape((*logits.shape[:-1], top_k))


def mixture_of_experts(
    input: Array,
    gate_up_weight: Array | QuantizedWeight,
    down_weight: Array | QuantizedWeight,
    weights: Array,
    experts: Array,
) -> Array:
    """The sum of each token's `experts`' SwiGLU MLPs, times their `weights`. A number that is no expert's adds nothing.

    `gate_up_weight` is [experts, 2 * width, k], with the gates first, and `down_weight` [experts, n, width]. `weights`
    and `experts` are [..., top_k].
    """
    input, gate_up_weight, down_weight = autocast.narrowed(input, gate_up_weight, down_weight)
    named = {"gate_up_weight": gate_up_weight, "down_weight": down_weight}
    checked(_NAME, FLOATS, input=input, **{name: each for name, each in named.items() if not _is_quantized(each)})
    checked(_NAME, FLOATS, weights=weights)
    checked(_NAME, INDICES, experts=experts)
    first, second = tuple(gate_up_weight.shape), tuple(down_weight.shape)
    if (
        len(second) != 3
        or not input.ndim
        or first != (second[0], 2 * second[2], input.shape[-1])
        or 0 in first + second
    ):
        wanted = "input must be [..., k], gate_up_weight [experts, 2 * width, k] and down_weight [experts, n, width]"
        raise mismatch(_NAME, wanted, input=input, **named)
    if first[0] > _MOST_EXPERTS or any(_is_quantized(each) and each.order is not None for each in named.values()):
        raise ArgumentError(f"{_NAME} takes at most {_MOST_EXPERTS} experts, whose columns are in their own order")
    if weights.shape != experts.shape or experts.shape[:-1] != input.shape[:-1] or not math.prod(experts.shape[-1:]):
        raise mismatch(_NAME, "weights and experts must be [..., top_k]", input=input, weights=weights, experts=experts)
    if arrays.dtype_name(experts.dtype) != "int32":
        experts = arrays.cast(experts.clip(-1, first[0]), "int32")
    routing = arrays.rows_of(arrays.cast(weights, "float32")), arrays.rows_of(experts)
    out = mix(arrays.rows_of(input), matrix_of(gate_up_weight), matrix_of(down_weight), first[0], *routing).values
    remedy = ". To train a model with experts, do not quantise it" if any(map(_is_quantized, named.values())) else ""
    return without_gradient(_NAME, out, remedy).reshape((*input.shape[:-1], second[1]))


def _is_quantized(weight: object) -> bool:
    return isinstance(weight, QuantizedWeight)


def matrix_of(weight: Array | QuantizedWeight, bias: Array = None) -> Matrix:
    return weight.matrix(bias) if isinstance(weight, QuantizedWeight) else Matrix(arrays.rows_of(weight), bias=bias)


def is_unsorted(tokens: int, choices: int, count: int) -> bool:
    """Whether so few tokens share an expert that each had best read its own."""
    return 4 * tokens * choices <= count or tokens == 1


def mix(
    rows: Array,
    gate_up: Matrix,
    down: Matrix,
    count: int,
    shares: Array,
    chosen: Array,
    *,
    residual: Array = None,
    gains: Array = None,
    squares: Array = None,
    epsilon: float = 0.0,
) -> Results:
    """With `count` experts. Only where `is_unsorted` may `squares` be given, and are `gains` used."""
    (tokens, k), choices, dtype = rows.shape, int(chosen.shape[1]), arrays.dtype_name(rows.dtype)
    width, n = int(gate_up.values.shape[0]) // (2 * count), int(down.values.shape[0]) // count
    first = linear.layer_of(rows, gate_up.form, (width, width))
    second = first._replace(form=down.form, sizes=(n,), k=width, is_constant=True)  # the kernel before is the first
    if is_unsorted(tokens, choices, count):
        first, second = (
            first._replace(routing="spread", choices=choices),
            second._replace(routing="summed", choices=choices),
        )
        given = {"table": chosen, "shares": shares, "squares": squares, "epsilon": epsilon}
        hidden = linear.multiply(rows, [gate_up], first, tiles_for(first, 1, choices), gated=True, **given)
        tile = tiles_for(second, 1)
        return linear.multiply(hidden.values, [down], second, tile, table=chosen, residual=residual, gains=gains)
    size = rounded_count(max(2 * tokens * choices // count, 8))
    first, second = first._replace(routing="bands"), second._replace(routing="bands")
    tiles = [tiles_for(each, size, count) for each in (first, second)]
    gathered, places, table = programs.sort(dtype, k, count, choices, tiles[0].tokens)(rows, chosen.reshape(-1))
    hidden = linear.multiply(gathered, [gate_up], first, tiles[0], gated=True, table=table)
    results = linear.multiply(hidden.values, [down], second, tiles[1], table=table).values
    return Results(programs.combine(dtype, n, choices, residual is not None)(results, places, shares, residual))
