"""Matrix products."""

import math
from collections.abc import Sequence

from smalti.errors import ArgumentError
from smalti.ops import arrays, autocast
from smalti.ops.arrays import FLOATS, Array, checked, dense, mismatch, multiple
from smalti.ops.eager import operation
from smalti.ops.gradients import Arrays, Differentiable, Settings
from smalti.ops.programs import pointwise, products
from smalti.ops.rows import gated, gated_backward


@operation
def matmul(
    input: Array,
    other: Array,
    *,
    bias: Array = None,
    activation: str | None = None,
    transpose_input: bool = False,
    transpose_other: bool = False,
) -> Array:
    """activation(input @ other + bias), broadcast as by torch.matmul. The flags swap an operand's last two axes."""
    input, other, bias = autocast.narrowed(input, other, bias)
    checked("matmul", FLOATS, "bias", input=input, other=other, bias=bias)
    if activation is not None and activation not in pointwise.ACTIVATIONS:
        raise ArgumentError(f"matmul: activation is one of {', '.join(pointwise.ACTIVATIONS)}, not {activation!r}")
    if not (input.ndim and other.ndim):
        raise mismatch("matmul", "both operands need an axis", input=input, other=other)
    left, flip_left = as_stored(input, transpose_input) if input.ndim > 1 else (input[None, :], False)
    right, flip_right = as_stored(other, transpose_other) if other.ndim > 1 else (other[None, :], True)
    (m, k), (depth, n) = sides(left, flip_left), sides(right, flip_right)
    if k != depth:
        raise mismatch("matmul", "the inner sizes must be equal", input=input, other=other)
    if bias is not None and tuple(bias.shape) != (n,):
        raise mismatch("matmul", f"bias must be [{n}]", bias=bias)
    batch = _common_batch(left, right)
    if right.ndim == 2 and not flip_left:
        left, right = left.reshape(1, math.prod(batch) * m, k), right[None]
    else:
        left, right = _stacked(left, batch), _stacked(right, batch)
    out = _MATMUL((flip_left, flip_right, activation), dense(left), dense(right), dense(bias))
    return out.reshape((*batch, *[m][: input.ndim - 1], *[n][: other.ndim - 1]))


def as_stored(matrix: Array, flipped: bool) -> tuple[Array, bool]:
    """The matrix as it lies in memory, and whether the operand is its transpose."""
    if min(matrix.shape[-2:]) > 1 and arrays.is_swapped(matrix, -2, -1):
        return matrix.mT, not flipped
    return matrix, bool(flipped)


def sides(matrix: Array, flipped: bool) -> tuple[int, int]:
    rows, cols = matrix.shape[-2:]
    return (cols, rows) if flipped else (rows, cols)


def _common_batch(left: Array, right: Array) -> tuple[int, ...]:
    rank = max(left.ndim, right.ndim)
    ours, theirs = [(1,) * (rank - side.ndim) + tuple(side.shape[:-2]) for side in (left, right)]
    if any(a != b and a != 1 and b != 1 for a, b in zip(ours, theirs, strict=True)):
        raise mismatch("matmul", "the batch axes must broadcast", input=left, other=right)
    return tuple([b if a == 1 else a for a, b in zip(ours, theirs, strict=True)])


def _stacked(matrix: Array, batch: tuple[int, ...]) -> Array:
    spread = arrays.library(matrix).broadcast_to(matrix, (*batch, *matrix.shape[-2:]))
    return spread.reshape(math.prod(batch), *matrix.shape[-2:])


def multiply(
    left: Array,
    flip_left: bool,
    right: Array,
    flip_right: bool,
    bias: Array = None,
    activation: str | None = None,
    addend: Array = None,
) -> Array:
    """Of dense stacks of matrices. The result has the dtype of any addend.

    Only the sizes that run along rows matter to the choice of program, and a count of tokens is never one.
    """
    (m, k), n = sides(left, flip_left), sides(right, flip_right)[1]
    multiples = multiple(m) if flip_left else 1, multiple(n), multiple(k) if flip_right or not flip_left else 1
    form = arrays.dtype_name(left.dtype), arrays.chip(left, "blackwell"), arrays.precision(left), multiples
    ending = bias is not None, activation, None if addend is None else arrays.dtype_name(addend.dtype)
    return products.product(*form, flip_left, flip_right, *ending)(left, right, bias, addend)


def _forward(settings: Settings, training: bool, left: Array, right: Array, bias: Array) -> Arrays:
    flip_left, flip_right, activation = settings
    if training and activation:
        summed = multiply(left, flip_left, right, flip_right, bias)
        return gated(activation, summed, None), summed
    return (multiply(left, flip_left, right, flip_right, bias, activation),)


def _backward(
    settings: Settings, needed: Sequence[bool], gradient: Array, left: Array, right: Array, summed: Array = None
) -> Arrays:
    flip_left, flip_right, activation = settings
    gradient = dense(gradient)
    if activation:
        gradient = gated_backward(activation, gradient, summed, None)[0]
    of_left = of_right = of_bias = None
    if needed[0] and flip_left:
        of_left = multiply(right, flip_right, gradient, True)
    elif needed[0]:
        of_left = multiply(gradient, False, right, not flip_right)
    if needed[1] and flip_right:
        of_right = multiply(gradient, True, left, flip_left)
    elif needed[1]:
        of_right = multiply(left, not flip_left, gradient, False)
    if needed[2]:
        of_bias = gradient.sum((0, 1))
    return of_left, of_right, of_bias


_MATMUL = Differentiable("matmul", _forward, lambda given, made: (*given[:2], *made[1:]), _backward)
