"""Operators, casts and scalar functions give what TileLang gave on a GPU, and what NumPy gives."""

import collections
import functools
import random

import numpy as np
import pytest
from conformance.targets import BY_NAME
from oracle import record, reference
from oracle.cases import BINARY, LANES, all_cases, inputs, program, widened

import smalti
import smalti.language as T
from smalti import ir
from smalti.ir import numeric
from smalti.language.scalars import Value, lift

RECORDED = functools.cache(record.load)


@functools.cache
def expectations():
    dtypes = {name: dtype for name, (dtype, _) in RECORDED().items()}
    return [reference.expected(case, dtypes) for case in all_cases() if str(case) in dtypes]


def is_refused(expected):
    """`/` on integers, which TileLang refuses only if both are signed."""
    return expected.case.form == "truediv" and "float" not in expected.dtype


def our_dtype(expected):
    """TileLang's, but for the differences that docs/tilelang.md lists."""
    arithmetic = ("add", "sub", "mul", "pow", "larger_difference", "chosen_sum")
    if expected.dtype == "bool" and expected.case.form in arithmetic and expected.case.operands[1] != 0:
        return "int32"
    if expected.case.form in BINARY and expected.dtype == "float32" and expected.common == "float64":
        return "float64"
    return {"float8_e8m0fnu": "float32", "float4_e2m1fn": "float8_e4m3fn"}.get(expected.dtype, expected.dtype)


def report(expected, got):
    """The first wrong lane, as text; or nothing."""
    lanes = np.flatnonzero(expected.mistakes(got))[:1]
    return [
        f"{expected.case} of {[each[i] for each in expected.given]}: {got[i]}, not {expected.values[i]}" for i in lanes
    ]


@np.errstate(all="ignore")
def test_tilelang_agrees_with_numpy_but_for_its_known_faults():
    unexplained, seen = [], set()
    for expected in expectations():
        got = RECORDED()[str(expected.case)][1]
        if not is_refused(expected) and (wrong := expected.mistakes(got)).any():
            faults = {name: wrong & np.asarray(where(expected), bool) for name, where in reference.FAULTS.items()}
            seen |= {name for name, lanes in faults.items() if lanes.any()}
            unexplained += report(expected._replace(is_defined=wrong & ~np.any([*faults.values()], axis=0)), got)
    assert not unexplained
    assert seen == set(reference.FAULTS)


@np.errstate(all="ignore")
def test_every_case_has_its_dtype_and_its_values(monkeypatch):
    """Through the front end and the interpreter's arithmetic, without the cost of kernels."""
    lane, wrong = ir.Var.ranging("lane", LANES), []
    monkeypatch.setattr(T, "get_thread_binding", lambda: Value(lane))
    for expected in expectations():
        (first, second), case = expected.case.tensors, expected.case
        operands = [ir.Var("operand", ir.dtypes.DTYPES[dtype]) for dtype in (first, second, first)]
        if is_refused(expected):
            with pytest.raises(smalti.CompileError, match="ambiguous"):
                case.apply(T, *map(Value, operands))
            continue
        result = case.apply(T, *map(Value, operands))
        if isinstance(result, Value) and result.dtype != our_dtype(expected):
            wrong.append(f"{case} is {result.dtype}, not {our_dtype(expected)}")
        known = dict(zip((*operands, lane), (*inputs(first, second), np.arange(LANES)), strict=True))
        wrong += report(expected, np.broadcast_to(numeric.evaluate(widened(T, lift(result)).expr, known), LANES))
    assert not wrong


def kernels(chosen, size=200):
    """The cases in groups that share their tensors."""
    groups = collections.defaultdict(list)
    for expected in chosen:
        if not is_refused(expected):
            groups[expected.case.tensors].append(expected)
    return [group[start : start + size] for group in groups.values() for start in range(0, len(group), size)]


@np.errstate(all="ignore")
def mistakes(target, group):
    cases = [expected.case for expected in group]
    whole, real = target.run(program(T, cases), *inputs(*cases[0].tensors))
    rows = (real[row] if "float" in expected.dtype else whole[row] for row, expected in enumerate(group))
    return [line for expected, got in zip(group, rows, strict=True) for line in report(expected, got)]


@pytest.mark.parametrize("target", ["interpret", "simulate/sm_90a", "cpu"])
@pytest.mark.parametrize("tensors", [("int8", "int8"), ("int64", "uint32"), ("float16", "float16"), ("float32",) * 2])
def test_each_form_in_a_kernel(target, tensors):
    by_form = collections.defaultdict(list)
    for expected in expectations():
        if expected.case.tensors == tensors:
            by_form[expected.case.form].append(expected)
    draw = random.Random(target)
    chosen = [next((each for each in found if not each.has_literal), draw.choice(found)) for found in by_form.values()]
    chosen += [draw.choice(found) for found in by_form.values() if len(found) > 1]
    assert not [line for group in kernels(chosen) for line in mistakes(BY_NAME[target], group)]


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(16))
def test_every_case_on_the_gpu(part):
    groups = kernels(expectations())[part::16]
    assert not [line for group in groups for line in mistakes(BY_NAME["cuda/sm_90a"], group)]
