"""What each case should give, by NumPy alone, and the places where TileLang gives something else.

Only the dtypes come from TileLang's recording. docs/tilelang.md lists each of `FAULTS`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
from oracle.cases import BINARY, CHAINS, FLOATS, LANES, UNARY, Case, inputs

_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_COMPARISONS |= {"eq": np.equal, "ne": np.not_equal}
_LIKE_THE_FIRST = ("copysign", "atan2", "hypot")
_DIVISIONS = ("floordiv", "mod", "ceildiv", "truncdiv", "truncmod")
_APPROXIMATE = {
    **{
        name: getattr(np, name)
        for name in [
            "exp",
            "exp2",
            "log",
            "log2",
            "log10",
            "log1p",
            "sin",
            "cos",
            "tan",
            "sinh",
            "cosh",
            "tanh",
            "hypot",
        ]
    },
    **{name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "atan2")},
    "exp10": lambda a: 10**a,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "erf": np.vectorize(math.erf),
    "pow": np.power,
    "fast_rcp": np.reciprocal,
    "ieee_frsqrt": lambda a: 1 / np.sqrt(a),
}
_EXACT = {
    **_COMPARISONS,
    **{
        name: getattr(np, name)
        for name in ["add", "abs", "floor", "ceil", "trunc", "fmod", "copysign", "isnan", "isinf", "isfinite", "sqrt"]
    },
    **dict.fromkeys(("sub", "ieee_sub"), np.subtract),
    **dict.fromkeys(("mul", "ieee_mul"), np.multiply),
    **dict.fromkeys(("truediv", "ieee_fdiv"), np.divide),
    **dict.fromkeys(("round", "nearbyint"), lambda a: np.rint(a) if a.dtype.kind == "f" else a),
    "round_away": lambda a: (
        np.where(abs(a) % 1 == 0.5, a + a % 1 * np.sign(a), np.rint(a)) if a.dtype.kind == "f" else a
    ),
    "ieee_add": np.add,
    "ieee_frcp": np.reciprocal,
    "ieee_fsqrt": np.sqrt,
    "neg": np.negative,
    "invert": np.invert,
    "Not": np.logical_not,
    "and_": np.bitwise_and,
    "or_": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "min": np.fmin,
    "max": np.fmax,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "truncmod": np.fmod,
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b,
    "ceildiv": lambda a, b: a // b + (a % b != 0),
    "if_then_else": lambda a, b: np.where(np.arange(LANES) % 5 < 2, a, b),
    "clamp": lambda a: np.fmin(np.fmax(a, 1), 64),
}
_OF_BITS = {
    "popcount": lambda bits, width: bits.bit_count(),
    "clz": lambda bits, width: width - bits.bit_length(),
    "__ffs": lambda bits, width: (bits & -bits).bit_length(),
}
# `rounded` gives the result of an inner operation as the next one sees it, and `stored` as its dtype holds it.
_CHAINS = {
    "average": lambda a, b, rounded, stored: (a + b) >> 1,
    "there_and_back": lambda a, b, rounded, stored: (a << 4) >> 4,
    "pack": lambda a, b, rounded, stored: (a << 7) | b,
    "carries": lambda a, b, rounded, stored: rounded(a * b) < a,
    "larger_difference": lambda a, b, rounded, stored: np.fmax(rounded(a - b), b),
    "distance": lambda a, b, rounded, stored: abs(rounded(a - b)),
    "difference_as_float": lambda a, b, rounded, stored: rounded(a - b),
    "chosen_sum": lambda a, b, rounded, stored: np.where(a < b, stored(a + b), b),
    "recast_sum": lambda a, b, rounded, stored: stored(a + b),
    "clamp_between": lambda a, b, rounded, stored: np.fmin(np.fmax(a, 1), b),
    **dict.fromkeys(("fma", "ieee_fmaf"), lambda a, b, rounded, stored: a.astype(np.longdouble) * b + a),
}
_FORMATS = {name: ml_dtypes.finfo(name) for name in (*FLOATS, "float4_e2m1fn")}


def _is_float(array):
    return array.dtype.kind not in "biu"


def _rounded(numbers, dtype):
    """The nearest floats of a dtype, as float64. Those of 8 bits or fewer saturate."""
    facts, exact = _FORMATS[dtype], numbers.astype(np.longdouble)
    step = np.ldexp(np.longdouble(1), np.maximum(np.frexp(exact)[1] - 1, facts.minexp) - facts.nmant)
    nearest, largest = np.rint(exact / step) * step, float(facts.max)
    beyond = np.copysign(largest if facts.bits <= 8 else np.inf, exact)
    return np.where(abs(nearest) > largest, beyond, nearest).astype(np.float64)


def converted(numbers, dtype):
    """A cast. Floats come back as float64."""
    if dtype == "float8_e8m0fnu":
        fraction, exponent = np.frexp(abs(numbers.astype(np.longdouble)).clip(2.0**-127, 2.0**127))
        return np.where(np.isnan(fraction), np.nan, np.ldexp(1.0, exponent - (fraction == 0.5)))
    if "float" in dtype:
        return _rounded(numbers if _is_float(numbers) or dtype == "float64" else _rounded(numbers, "float32"), dtype)
    if _is_float(numbers) and dtype != "bool":
        word = np.iinfo(dtype if dtype.endswith("64") else "uint32" if dtype[0] == "u" else "int32")
        numbers = np.nan_to_num(numbers).astype(np.longdouble).clip(word.min, word.max).astype(word.dtype)
    return numbers.astype(dtype)


def _promoted(numbers):
    """As C computes with them."""
    return numbers.astype(np.int32) if not _is_float(numbers) and numbers.itemsize < 4 else numbers


class Expected(NamedTuple):
    case: Case
    dtype: str  # of the result, in TileLang
    common: str  # of the operands, once they are converted
    given: list[np.ndarray]  # the operands before that, floats as float64
    values: np.ndarray  # as int64 or float64
    is_defined: np.ndarray

    def mistakes(self, got):
        """The lanes in which a result is wrong."""
        wanted, form = self.values, self.case.form
        same = got == wanted
        if _is_float(wanted):
            if not {*form.split("_")} & {"min", "max", "clamp", "larger"}:  # these may give either zero
                same &= np.signbit(got) == np.signbit(wanted)
            if form in _APPROXIMATE:
                facts = _FORMATS[self.dtype]
                same |= abs(got - wanted) <= 4 * float(facts.eps) * abs(wanted) + float(facts.smallest_normal)
            same |= np.isnan(got) & np.isnan(wanted)
        return ~same & self.is_defined

    @property
    def loaded(self):
        """The dtypes of the operands that are no literals."""
        return {operand for operand in self.case.operands if isinstance(operand, str)}

    @property
    def has_literal(self):
        return not all(isinstance(operand, str) for operand in self.case.operands)


def _operands(case, given, common):
    """The operands as the operation takes them."""
    if case.form in _LIKE_THE_FIRST or (case.form == "pow" and isinstance(case.operands[1], int)):
        second = "float64" if common == "float64" or case.form == "hypot" else "float32"
        return [converted(given[0], common), converted(given[1], second)]
    pairs = zip(case.operands, given, strict=True)
    numbers = [
        converted(array, "float32") if type(each) is float and common != "float64" else array for each, array in pairs
    ]
    return [
        array if common in FLOATS and each == common else converted(array, common)
        for each, array in zip(case.operands, numbers, strict=True)
    ]


def _result(case, dtype, common, given):
    form = case.form
    if form.startswith("to_"):
        source = converted(given[0], "float32") if type(case.operands[0]) is float and dtype != "float64" else given[0]
        return source if case.operands[0] == dtype else converted(source, dtype)
    if form in _OF_BITS:
        width = max(given[0].itemsize * 8, 32 * (given[0].dtype == bool))
        return np.array([_OF_BITS[form](int(each) % (1 << width), width) for each in given[0]])
    if form == "pow" and dtype not in FLOATS:
        powers = np.array([pow(int(base), case.operands[1], 1 << 64) for base in given[0]], np.uint64)
        return powers.astype("int32" if dtype == "bool" else dtype)
    operands = _operands(case, given, common)
    if not (form in ("floordiv", "ceildiv", "Not") or (form == "invert" and dtype == "bool")):
        operands = list(map(_promoted, operands))
    if form in CHAINS:
        held = "int32" if common == "bool" and form != "recast_sum" else common
        rounded = (lambda numbers: converted(numbers, common)) if common in FLOATS else (lambda numbers: numbers)
        result = _CHAINS[form](*operands, rounded, lambda numbers: converted(numbers, held))
    else:
        result = (_EXACT | _APPROXIMATE)[form](*operands)
    if dtype not in FLOATS:
        return result
    keeps = form in ("neg", "abs", "if_then_else", "chosen_sum")  # a float8_e5m2 that is only moved may stay infinite
    return np.where(
        np.isinf(result) & keeps,
        result,
        converted(result, "float64" if case.form in BINARY and common == "float64" else dtype),
    )


def expected(case, dtypes):
    """`dtypes` has the result's dtype for each recorded case's name."""
    dtype = dtypes[str(case)]
    arguments = case.arguments(*inputs(*case.tensors))
    given = [
        np.full(LANES, each, np.int32 if type(each) is int and abs(each) < 2**31 else None)
        if np.isscalar(each)
        else each
        for each in arguments
    ]
    with np.errstate(all="ignore"):
        given = [array.astype(np.float64) if _is_float(array) else array for array in given]
        common = _common(case, dtype, given, dtypes)
        values = _result(case, dtype, common, given)
        is_defined = np.ones(LANES, bool)
        if case.form in _DIVISIONS and dtype not in FLOATS:
            is_defined = converted(given[1], common) != 0
        elif case.form.startswith(("to_int", "to_uint", "to_float4")) and _is_float(given[0]):
            is_defined = ~np.isnan(given[0])
        values = values.astype(np.float64 if "float" in dtype else np.int64)
    return Expected(case, dtype, common, given, values, is_defined)


def _common(case, dtype, given, dtypes):
    first = case.operands[0]
    if case.form in _COMPARISONS:
        return dtypes[str(case._replace(form="add"))]
    if case.form in CHAINS:
        return first
    if case.form in UNARY and dtype == "bool":
        return first if isinstance(first, str) else given[0].dtype.name
    keeps_dtype = case.form in UNARY or (case.form in _LIKE_THE_FIRST and isinstance(first, str))
    return "float64" if dtype == "float32" and "float64" in case.operands and not keeps_dtype else dtype


def _overflows(e):
    """Where signed arithmetic of 32 or 64 bits leaves its type, which C does not define."""
    inner = {"carries": "mul", "distance": "sub", "abs": "neg"}.get(e.case.form, e.case.form)
    inner = {"average": "add", "larger_difference": "sub", "difference_as_float": "sub"}.get(inner, inner)
    if inner not in ("add", "sub", "mul", "neg") or e.common in FLOATS:
        return False
    operands = [_promoted(converted(array, e.common)) for array in e.given]
    exact = _EXACT[inner](*[array.astype(object) for array in operands])
    return (operands[0].dtype.kind == "i") & (abs(exact) > np.iinfo(operands[0].dtype).max)


def _ceildiv_fails(e):
    top, bottom = (converted(array, e.common).astype(object) for array in e.given)
    limits = np.iinfo(e.common)
    return (bottom < 0) | (top + bottom > limits.max) | (top == limits.min) & (top < 0)


def _drops_digits(e):
    is_function = e.case.form.startswith(("ieee", "fmod", *_LIKE_THE_FIRST))
    return is_function and "float64" in e.loaded and (e.dtype != "float64" or e.has_literal)


def _has_negative_integer(e):
    return np.any([array < 0 for array in e.given if not _is_float(array)], axis=0)


def _is_8_bit_float(e):
    return any(dtype.startswith("float8") for dtype in e.loaded)


FAULTS: dict[str, Callable[[Expected], object]] = {
    "signed overflow": _overflows,
    "ceildiv": lambda e: e.case.form == "ceildiv" and _ceildiv_fails(e),
    "a huge shift": lambda e: e.case.form.endswith("shift") and converted(e.given[1], e.common).astype(np.uint64) > 64,
    "abs of unsigned": lambda e: e.case.form == "distance" and e.dtype in ("uint8", "uint16"),
    "an infinite float8_e5m2": lambda e: e.dtype == "float8_e5m2" and np.isinf(e.given).any(axis=0),
    "fast_rcp flushes": lambda e: e.case.form == "fast_rcp" and abs(e.given[0]) < 2.0**-126,
    "a cast that is dropped": lambda e: e.case.form == "recast_sum" and e.dtype not in FLOATS,
    "a lost conversion to unsigned": lambda e: e.dtype in ("uint32", "uint64") and _has_negative_integer(e),
    "hypot overflows": lambda e: e.case.form == "hypot" and e.values == np.finfo(np.float64).max,
    "a constant that is not rounded": lambda e: not e.loaded and "float" in e.dtype,
    "a constant's type": lambda e: str(e.case) in ("to_bool(0.1)", "clz(True)"),
    "zero as a literal": lambda e: (
        e.dtype in FLOATS
        and e.case.form in ("add", "sub", "mul", "truediv")
        and any(each == 0 for each in e.case.operands)
    ),
    "an integer to bfloat16": lambda e: e.common == "bfloat16" and bool(e.loaded - {*FLOATS}),
    "an integer to float4": lambda e: e.case.form == "to_float4_e2m1fn" and e.loaded == {"uint8"},
    "an 8-bit float to an integer": lambda e: (
        e.case.form.startswith(("to_bool", "to_int", "to_uint")) and _is_8_bit_float(e)
    ),
    "float64 rounds twice": lambda e: (
        e.case.form.startswith("to_") and e.loaded == {"float64"} and e.dtype in FLOATS[:4]
    ),
    "float64 as float32": _drops_digits,
    "NaN is not unequal": lambda e: (
        e.case.form == "ne" and e.common in ("float16", "bfloat16") and np.isnan(e.given).any(axis=0)
    ),
    "a long power": lambda e: e.case.form == "pow" and e.dtype in FLOATS and e.case.operands[1] == 300,
}
"""Where TileLang may differ from `expected`: for a case, in which lanes."""
