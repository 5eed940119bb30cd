"""Every operator, cast and scalar function, on every pair of dtypes and with literals, and the values to try them on.

A form takes the language's module, so that the same text runs under TileLang and under smalti.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
FLOATS = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64")
DTYPES = ("bool", *INTEGERS, *FLOATS)
LITERALS = (True, 0, 3, -3, 16, 300, 2**31, 2**32 + 1, 0.1, -2.5)
EDGES = 12
LANES = EDGES * EDGES
_AROUND = ((1, 0), (1, -1), (-1, -1))  # a sign for a power of two, and a step from it

Operand = str | bool | int | float  # a dtype stands for loaded data


def _call(name: str) -> Callable[..., Any]:
    return lambda T, *operands: getattr(T, name)(*operands)


def _operator(name: str) -> Callable[..., Any]:
    return lambda T, *operands: getattr(operator, name)(*operands)


_OPERATORS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]
_OF_TWO = [
    "min",
    "max",
    "pow",
    "ceildiv",
    "truncdiv",
    "truncmod",
    "fmod",
    "copysign",
    "atan2",
    "hypot",
    "ieee_add",
    "ieee_sub",
    "ieee_mul",
    "ieee_fdiv",
]
_OF_ONE = [
    "abs",
    "exp",
    "exp2",
    "exp10",
    "log",
    "log2",
    "log10",
    "log1p",
    "sqrt",
    "rsqrt",
    "sigmoid",
    "erf",
    "floor",
    "ceil",
    "trunc",
    "round",
    "nearbyint",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "isnan",
    "isinf",
    "isfinite",
    "popcount",
    "clz",
    "__ffs",
    "Not",
    "fast_rcp",
    "ieee_frcp",
    "ieee_fsqrt",
    "ieee_frsqrt",
]

UNARY: dict[str, Callable[..., Any]] = {
    **{name: _operator(name) for name in ("neg", "invert")},
    **{name: _call(name) for name in _OF_ONE},
    "round_away": lambda T, a: T.round(a, "ties-away-from-zero"),
    "clamp": lambda T, a: T.clamp(a, 1, 64),
    **{
        f"to_{dtype}": lambda T, a, dtype=dtype: T.cast(a, dtype)
        for dtype in (*DTYPES, "float8_e8m0fnu", "float4_e2m1fn")
    },
}
BINARY: dict[str, Callable[..., Any]] = {
    **{name: _operator(name) for name in _OPERATORS},
    **{name: _call(name) for name in _OF_TWO},
    "if_then_else": lambda T, a, b: T.if_then_else(T.get_thread_binding() % 5 < 2, a, b),
}
# On two values of one dtype. Most show whether a result wraps or rounds before the next operation takes it.
CHAINS: dict[str, Callable[..., Any]] = {
    "average": lambda T, a, b: (a + b) >> 1,
    "there_and_back": lambda T, a, b: (a << 4) >> 4,
    "pack": lambda T, a, b: (a << 7) | b,
    "carries": lambda T, a, b: a * b < a,
    "larger_difference": lambda T, a, b: T.max(a - b, b),
    "distance": lambda T, a, b: T.abs(a - b),
    "difference_as_float": lambda T, a, b: T.cast(a - b, "float32"),
    "chosen_sum": lambda T, a, b: T.if_then_else(a < b, a + b, b),
    "recast_sum": lambda T, a, b: T.cast(a + b, a.dtype),
    "clamp_between": lambda T, a, b: T.clamp(T.cast(1, a.dtype), a, b),
    "fma": lambda T, a, b: T.fma(a, b, a),
    "ieee_fmaf": lambda T, a, b: T.ieee_fmaf(a, b, a),
}
FORMS = UNARY | BINARY | CHAINS


class Case(NamedTuple):
    form: str
    operands: tuple[Operand, ...]

    def __str__(self) -> str:
        return f"{self.form}({', '.join(map(str, self.operands))})"

    @property
    def tensors(self) -> tuple[str, str]:
        """The dtypes of the left and the right tensor of the kernel that holds this case."""
        dtypes = [operand for operand in self.operands if isinstance(operand, str)] or ["int32"]
        return dtypes[0], dtypes[-1]

    def arguments(self, left: Any, right: Any, single: Any) -> list[Any]:
        """The operands, given what stands for each of `inputs`."""
        loaded = (single,) if len(self.operands) == 1 else (left, right)
        return [data if isinstance(each, str) else each for each, data in zip(self.operands, loaded, strict=True)]

    def apply(self, T: Any, left: Any, right: Any, single: Any) -> Any:
        result = FORMS[self.form](T, *self.arguments(left, right, single))
        return result.asobject() if hasattr(result, "asobject") else result  # TileLang's `==` is built on demand


def all_cases() -> Iterator[Case]:
    for form, operand in itertools.product(UNARY, (*DTYPES, *LITERALS)):
        if isinstance(operand, str) or form not in ("neg", "invert"):
            yield Case(form, (operand,))
    for form, pair in itertools.product(BINARY, itertools.product((*DTYPES, *LITERALS), repeat=2)):
        if any(isinstance(operand, str) for operand in pair) or (form not in _OPERATORS and {*pair} <= {16, -3, 0.1}):
            yield Case(form, pair)
    for form, dtype in itertools.product(CHAINS, DTYPES):
        yield Case(form, (dtype, dtype))


def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def _scattered(count: int) -> np.ndarray:
    """Patterns of 64 bits that look random, and are the same under every NumPy."""
    return np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def _edges(name: str) -> np.ndarray:
    dtype = numpy_dtype(name)
    if name == "bool":
        return np.arange(EDGES) % 2 == 1
    if name in FLOATS:
        facts = ml_dtypes.finfo(dtype)
        beyond = -facts.max if name == "float8_e4m3fn" else np.inf
        numbers = [0.0, -0.0, 1, -1, 0.1, 2.5, -3.5, 200.7, facts.max, facts.smallest_subnormal, beyond, np.nan]
        return np.array(numbers, np.float64).astype(dtype)
    limits = np.iinfo(dtype)
    others = [-1, -3, limits.min] if limits.min else [3, limits.max - 1, limits.max // 2 + 1]
    pattern = int(_scattered(1).astype(dtype)[0])
    return np.array([0, 1, 2, 5, limits.bits - 1, limits.bits, 100, limits.max, pattern, *others], dtype)


def _spread(name: str) -> np.ndarray:
    """The edges, then ties, the bounds of other dtypes, and values of every size."""
    dtype, bits = numpy_dtype(name), _scattered(LANES)
    if name in FLOATS:
        ties = [-np.inf, 0.25, 0.5, -0.5, 0.75, 1.25, 1.5, -1.5, 1.75, 3, 3.5, 5, 1 + 2**-8, 1 + 2**-11, 1 + 2**-24]
        ties += [1 + 2**-4 + 2**-30, 1 + 2**-8 + 2**-30, 1 + 2**-11 + 2**-30, 464, 465, 61440, 65520, 2**-127, 2**-126]
        bounds = [sign * 2.0**power + step for power in (7, 8, 15, 16, 31, 32, 63, 64) for sign, step in _AROUND]
        sizes = (bits >> np.uint64(40)).astype(np.int64) / 2**23 - 1
        rest = np.array([*ties, *bounds, *sizes * 2.0 ** (np.arange(LANES) % 12 - 3)])
    else:
        shifted = bits.view(np.int64) >> np.arange(LANES) % 64
        rest = np.array([2**8 + 1, 2**11 + 1, 2**24 + 1, 2**24 + 2**16 + 1, 2**53 + 1, *shifted])
    with np.errstate(all="ignore"):
        if name in FLOATS and dtype.itemsize < 4:  # versions of ml_dtypes differ in how they round a float64
            rest = rest.astype(np.float32)
        return np.concatenate((_edges(name), (rest % 3 == 0 if name == "bool" else rest).astype(dtype)))[:LANES]


@functools.cache
def inputs(left: str, right: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every pair of edge values, as the left and the right operands; and the operands of the forms that take one."""
    return np.repeat(_edges(left), EDGES), np.tile(_edges(right), EDGES), _spread(left)


def widened(T: Any, value: Any) -> Any:
    """A result as int64, or as float64 by way of float32 if it is narrower."""
    dtype = str(getattr(value, "dtype", "int32"))  # a function of Python ints may give one
    if "float" not in dtype:
        return T.cast(value, "int64")
    return value if dtype == "float64" else T.cast(T.cast(value, "float32"), "float64")


def program(T: Any, cases: Sequence[Case]) -> Any:
    """A kernel with a row of `whole` or of `real` for each case. The cases share their tensors' dtypes."""
    (first, second), shape = cases[0].tensors, (len(cases), LANES)
    rows = list(enumerate(cases))

    @T.prim_func
    def table(
        left: T.Tensor((LANES,), first),
        right: T.Tensor((LANES,), second),
        single: T.Tensor((LANES,), first),
        whole: T.Tensor(shape, "int64"),
        real: T.Tensor(shape, "float64"),
    ):
        with T.Kernel(1, threads=LANES):
            lane = T.get_thread_binding()
            for row, case in rows:
                # In a list it stays unnamed. TileLang narrows a named int64 to int32 by bounds that may be wrong.
                results = [widened(T, case.apply(T, left[lane], right[lane], single[lane]))]
                if results[0].dtype == "int64":
                    whole[row, lane] = results[0]
                else:
                    real[row, lane] = results[0]

    return table
