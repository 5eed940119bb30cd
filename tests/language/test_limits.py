"""Runaway programs are refused with their line, and work grows with a program's length."""

import itertools
import sys

import numpy as np
import pytest

import smalti
import smalti.language as T


@T.macro
def forever(B):
    forever(B)


@T.macro
def doubling(B, depth=40):
    if depth:
        doubling(B, depth - 1)
        doubling(B, depth - 1)


@T.macro
def storing(B):
    for i in itertools.count():
        B[0] = i


@T.macro
def idling(B):
    i = 0
    while i >= 0:
        i += 1


@T.macro
def nesting(B):
    for _ in T.serial(2):
        if B[0] > 0:
            nesting(B)


@pytest.mark.parametrize("runaway", [forever, doubling, storing, idling, nesting], ids=lambda macro: macro.__name__)
def test_a_runaway_is_refused(runaway):
    with pytest.raises(smalti.CompileError, match=r"limit of \d+.*\n.*test_limits\.py:\d+") as caught:

        @T.prim_func
        def program(B: T.Tensor(1)):
            with T.Kernel(1):
                runaway(B)

    assert len(str(caught.value).splitlines()) < 20


def chain(length):
    @T.prim_func
    def program(A: T.Tensor(128, "int32"), B: T.Tensor(128, "int32")):
        with T.Kernel(1):
            tile, row = T.alloc_shared(128, "int32"), T.alloc_fragment(128, "int32")
            T.copy(A, row)
            for step in tuple(range(length)):
                T.copy(row, tile)
                for i in T.Parallel(128):
                    row[i] = tile[127 - i] + step
            T.copy(row, B)

    return program


def calls_to_compile(length):
    """Calls of functions stand for time, as they do not depend on the machine's load."""
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        smalti.compile(chain(length), target="simulate/sm_90a")
    finally:
        sys.setprofile(None)
    return next(calls)


def test_ten_times_the_statements_take_about_ten_times_the_work():
    calls_to_compile(1)
    assert calls_to_compile(100) < 14 * calls_to_compile(10)


def test_a_very_long_expression():
    @T.prim_func
    def program(A: T.Tensor(3000), B: T.Tensor(1)):
        with T.Kernel(1, threads=1):
            B[0] = sum(A[i] for i in range(3000))

    assert smalti.compile(program, 1, target="simulate/sm_90a")(np.arange(3000, dtype=np.float32))[0] == 4498500
