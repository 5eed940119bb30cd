"""Programs that work on each element, or each pair of them, alone."""

import math
from typing import Any

import smalti.language as T
from smalti.ops.programs.common import Number, by_heads, program, rowwise, size

CHUNK, THREADS = 2048, 256


def _relu(x: Number) -> tuple[Number, Number]:
    return T.if_then_else(x < 0, 0.0, x), T.if_then_else(x <= 0, 0.0, 1.0)


def _silu(x: Number) -> tuple[Number, Number]:
    share = T.sigmoid(x)
    return x * share, share * (1 + x * (1 - share))


def _gelu(x: Number) -> tuple[Number, Number]:
    share = 0.5 + 0.5 * T.erf(x * math.sqrt(0.5))
    return x * share, share + x * T.exp(-0.5 * x * x) * math.sqrt(0.5 / math.pi)


def _gelu_tanh(x: Number) -> tuple[Number, Number]:
    """(1 + tanh(y)) / 2 is sigmoid(2 y)."""
    linear, cubic = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)
    share = T.sigmoid(x * (linear + cubic * x * x))
    return x * share, share + x * share * (1 - share) * (linear + 3 * cubic * x * x)


ACTIVATIONS = {"relu": _relu, "silu": _silu, "gelu": _gelu, "gelu_tanh": _gelu_tanh}
"""Each gives its value and its slope."""


def _chunk(dtype: str) -> int:
    """Sixteen bytes for each thread."""
    return CHUNK // 2 if dtype == "float32" else CHUNK


@program(outputs=1)
def gated(dtype: str, multiple: int, activation: str, has_up: bool) -> Any:
    count, chunk = size("count", multiple, "int64"), _chunk(dtype)
    flat = T.Tensor((count,), dtype)

    @T.prim_func
    def activate(gate: flat, up: flat, out: flat) -> None:
        with T.Kernel(T.ceildiv(count, chunk), threads=THREADS) as block:
            for i in T.Parallel(chunk):
                at = block * chunk + i
                out[at] = ACTIVATIONS[activation](T.float32(gate[at]))[0] * (up[at] if has_up else 1)

    return activate


@program(outputs=2)
def gated_backward(dtype: str, multiple: int, activation: str, has_up: bool) -> Any:
    count, chunk = size("count", multiple, "int64"), _chunk(dtype)
    flat = T.Tensor((count,), dtype)

    @T.prim_func
    def activate_backward(
        gradient: flat, gate: flat, up: flat, of_gate: flat, of_up: T.Tensor((count if has_up else 0,), dtype)
    ) -> None:
        with T.Kernel(T.ceildiv(count, chunk), threads=THREADS) as block:
            for i in T.Parallel(chunk):
                at = block * chunk + i
                arriving, level = T.float32(gradient[at]), T.float32(gate[at])
                value, slope = ACTIVATIONS[activation](level)
                of_gate[at] = arriving * slope * (up[at] if has_up else 1)
                if has_up:
                    of_up[at] = arriving * value

    return activate_backward


@program(outputs=1)
def rotary(
    dtype: str, table_dtype: str, heads: int, width: int, angles: int, interleaved: bool, heads_inside: bool, back: bool
) -> Any:
    """With `back`, the transpose of the rotation, which is its gradient."""
    batch, length, tables = T.dynamic("batch, length, tables")
    shape, table, half = (batch, heads, length, width), T.Tensor((tables, length, angles), table_dtype), width // 2
    tokens = max(1, CHUNK // max(1, heads * half))

    @T.prim_func
    def rotate(
        values: rowwise("values", shape, dtype), cos: table, sin: table, out: by_heads(shape, dtype, heads_inside)
    ) -> None:
        with T.Kernel(T.ceildiv(length, tokens), batch, threads=THREADS) as (band, item):
            for i, head, pair in T.Parallel(tokens, heads, half):
                token, which = band * tokens + i, T.min(item, tables - 1)
                a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + half)
                angle_a, angle_b = (a, b) if angles == width else (pair, pair)
                x, y = T.float32(values[item, head, token, a]), T.float32(values[item, head, token, b])
                cos_a, cos_b = T.float32(cos[which, token, angle_a]), T.float32(cos[which, token, angle_b])
                sin_a, sin_b = T.float32(sin[which, token, angle_a]), T.float32(sin[which, token, angle_b])
                out[item, head, token, a] = x * cos_a + y * (sin_b if back else -sin_a)
                out[item, head, token, b] = y * cos_b + x * (-sin_a if back else sin_b)

    return rotate
