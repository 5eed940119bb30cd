"""What the programs share: their decorator, and the types of their tensors."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import smalti.language as T
from smalti.compiler.targets import CHIPS
from smalti.kernel.jit import jit
from smalti.kernel.pass_configs import PassConfigKey
from smalti.ops.arrays import multiple

Tile: TypeAlias = Any
Number: TypeAlias = Any
"""A Python number, or one that is known only when the kernel runs."""

SM_COUNT = CHIPS["sm_90a"].sm_count  # grids are sized for Hopper
BY_ROWS = T.GemmWarpPolicy.FullRow
LOG2_E = math.log2(math.e)
EXACT = {"smalti.alignment": False}  # each program is told what its rows are multiples of, and needs no second kernel
FAST_MATH = EXACT | {PassConfigKey.TL_ENABLE_FAST_MATH: True}


def program(outputs: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`smalti.jit` for a function whose first argument is a dtype. Fast math is exact enough for all but float32."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        exact = jit(function, out_idx=list(range(-outputs, 0)), pass_configs=EXACT)
        fast = exact.with_options(pass_configs=FAST_MATH)

        @functools.wraps(function)
        def chosen(dtype: str, *constants: object) -> Any:
            return (exact if dtype == "float32" else fast)(dtype, *constants)

        return chosen

    return decorate


def size(name: str, multiple_of: int = 1, dtype: str = "int32") -> Number:
    return T.dynamic(name, dtype) * multiple_of


def strided(name: str, shape: Sequence[Number], dtype: str) -> Any:
    """The type of a tensor with any strides."""
    return T.StridedTensor(shape, [size(f"{name}_stride{axis}", 1, "int64") for axis in range(len(shape))], dtype)


def rowwise(name: str, shape: Sequence[Number], dtype: str) -> Any:
    """The type of what `arrays.rowwise` gives."""
    strides = [size(f"{name}_stride{axis}", multiple(shape[-1], dtype), "int64") for axis in range(len(shape) - 1)]
    return T.StridedTensor(shape, (*strides, 1), dtype)


def by_heads(shape: Sequence[Number], dtype: str, heads_inside: bool) -> Any:
    """The type of a [batch, heads, length, width] result. With `heads_inside`, a token's heads lie together."""
    _, heads, length, width = shape
    inner = (width, heads * width) if heads_inside else (length * width, width)
    return T.StridedTensor(shape, (heads * length * width, *inner, 1), dtype)


def variable(start: Number = 0) -> Number:
    """An integer of each thread's own."""
    return T.alloc_var("int32", start)


@T.macro
def held(index: Number, extent: Number) -> Number:
    """An index within `extent` that is worked out once, in 32 bits, and not again in each address."""
    kept = T.alloc_var("int32", index)
    within = T.max(T.min(kept, extent - 1), 0)
    return within  # noqa: RET504 (the assignment is what reads the variable)


def if_used(is_used: Number, *extents: Number) -> list[Number]:
    """A workspace's extents if `is_used` is 1, and else ones. For TMA an empty one would cost a memset at each call."""
    return [T.max(extent * is_used, 1) for extent in extents]


def few_blocks(*grid: Number) -> Number:
    """The size of a grid, as far as it could leave SMs idle. It is worked out in 32 bits."""
    return functools.reduce(lambda count, extent: T.min(count * T.min(extent, 1 << 12), 1 << 12), grid, 1)


def cheapest(costs: Mapping[int, Number]) -> Number:
    """The key with the least cost, or of several the least. Keys are small and costs whole, and neither is negative."""
    base = power_of_two(max(costs) + 1)
    return functools.reduce(T.min, [cost * base + key for key, cost in costs.items()]) % base


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
