"""Weights that are widened in registers, arithmetic on pairs of 16-bit floats, and 4-bit elements as whole bytes."""

import numpy as np
import pytest
from compiler.lowered import AMPERE, GPU, GPU_MMA, HOPPER, applied, on
from conformance.data import any_bits, assert_equal, integers, wide
from conformance.targets import as_dtype, blank

import smalti.language as T
from smalti import ir
from smalti.compiler import pipeline
from smalti.ir import walk

FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
VALUES = {"uint4": np.arange(16), "int4": (np.arange(16) ^ 8) - 8, "float4_e2m1fn": FLOAT4}


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4 & 15], -1).reshape(len(packed), -1)


def quantised_product(narrow, dtype, m, turned, scope, n=64, k=128, step=64):
    """`turned` says whether the weights lie as (n, k)."""
    shape, tile = ((n, k), (n, step)) if turned else ((k, n), (step, n))

    @T.prim_func
    def multiply(
        a: T.Tensor((m, k), dtype), w: T.Tensor(shape, narrow), scale: T.Tensor((n, 2), dtype), out: T.Tensor((m, n))
    ):
        with T.Kernel(1, threads=128):
            left, codes = T.alloc_shared((m, step), dtype), T.alloc_shared(tile, narrow)
            right, total = getattr(T, f"alloc_{scope}")(tile, dtype), T.alloc_fragment((m, n), "float32")
            T.clear(total)
            for part in T.Pipelined(k // step, num_stages=2):
                T.copy(a[0, part * step], left)
                T.copy(w[0, part * step] if turned else w[part * step, 0], codes)
                for i, j in T.Parallel(*tile):
                    right[i, j] = T.float32(codes[i, j]) * scale[i if turned else j, part]
                T.gemm(left, right, total, transpose_B=turned)
            T.copy(total, out)

    return multiply


@on(HOPPER, AMPERE, GPU, GPU_MMA)
@pytest.mark.parametrize(
    ("narrow", "dtype", "m", "turned", "scope"),
    [
        ("uint4", "bfloat16", 16, True, "shared"),
        ("int4", "float16", 8, False, "shared"),
        ("float4_e2m1fn", "bfloat16", 24, True, "fragment"),
    ],
)
def test_widened_weights_are_multiplied_from_registers(target, narrow, dtype, m, turned, scope):
    program = quantised_product(narrow, dtype, m, turned, scope)
    a, scale = integers((m, 128), dtype, -4, 4), integers((64, 2), dtype, -3, 3)
    packed = any_bits((64, 64) if turned else (128, 32), "int8" if narrow == "int4" else "uint8")
    weights = VALUES[narrow][nibbles(packed)]
    expected = wide(a) @ ((weights if turned else weights.T) * wide(scale).repeat(64, 1)).T
    out = blank((m, 64))
    target.call(target.compile(program), a, packed, scale, out)
    assert_equal(out, expected)
    if target is HOPPER:
        assert applied(program) >= {"forwarding", "swapping", "register_operands", "pairing"}


def _float4(code):
    size = T.if_then_else(code & 7 < 4, T.float32(code & 7) / 2, T.float32((2 + (code & 1)) << (code >> 1 & 1)))
    return T.if_then_else(code > 7, -size, size)


FORMULAS = {  # of a word, the step's number and two 16-bit floats
    "nibbles of a byte": lambda word, j, x, y: (T.float32(word >> j % 8 * 4 & 15) - 8.0) * x,
    "nibbles of two halves": lambda word, j, x, y: (T.float32(word >> j % 2 * 16 + j // 2 % 4 * 4 & 15) * -2 + 5) * x,
    "a zero point": lambda word, j, x, y: (T.float32(word >> j % 2 * 2 & 3) - T.float32(word >> 28 & 15)) * x,
    "signed bytes": lambda word, j, x, y: T.float32(T.int8(word >> j % 4 * 8 & 255)) * x,
    "bytes": lambda word, j, x, y: T.float32(word >> j % 4 * 8 & 255) - x,
    "small floats": lambda word, j, x, y: _float4(word >> j % 8 * 4 & 15) * x,
    "two roundings": lambda word, j, x, y: x * y - y,
    "halves of a word": lambda word, j, x, y: T.reinterpret(T.uint16(word >> j % 2 * 16), x.dtype) + y,
}
UNPAIRED = {
    "a mask of bits": lambda word, j, x, y: T.if_then_else(word >> j % 8 & 1 != 0, 0.0, -np.inf) + x,
    "one rounding": lambda word, j, x, y: T.ieee_mul(T.float32(x), T.float32(y)) - y,
    "an inexact factor": lambda word, j, x, y: T.float32(x) * 0.1,
    "a wide integer": lambda word, j, x, y: T.float32(word >> j % 2 * 16 & 0xFFF) * x,
}


@on(HOPPER, GPU)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_pairs_have_the_bits_that_single_elements_have(target, dtype, size=2048):
    formulas = [*FORMULAS.values(), *UNPAIRED.values()]

    @T.prim_func
    def compute(
        words: T.Tensor((size // 8,), "int32"), x: T.Tensor((2, size), dtype), out: T.Tensor((12, size), dtype)
    ):
        with T.Kernel(1, threads=128):
            for row, formula in enumerate(formulas):
                for j in T.Parallel(size):
                    out[row, j] = formula(words[j // 8], j, x[0, j], x[1, j])

    words, x = any_bits((size // 8,), "int32"), any_bits((2, size), "uint16").view(as_dtype(dtype))
    paired, single = (target.run(compute, words, x, pass_configs={"smalti.pairing": each}) for each in (True, False))
    with np.errstate(invalid="ignore"):
        assert_equal(paired, single)
        assert_equal(
            np.signbit(wide(paired)) | np.isnan(wide(paired)), np.signbit(wide(single)) | np.isnan(wide(single))
        )
    (kernel,) = pipeline.lower(compute, "sm_90a", {}).program.kernels
    assert sum(loop.var.name == "pair" for loop in walk.find(kernel.body, ir.For)) == len(FORMULAS)


@on(HOPPER, GPU)
@pytest.mark.parametrize("start", [0, 1])
def test_a_thread_that_has_both_halves_of_a_byte_stores_it_plainly(target, start):
    @T.prim_func
    def narrow(x: T.Tensor((8, 128), "int32"), out: T.Tensor((8, 130), "uint4")):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(8, 128):
                out[i, j + start] = x[i, j]

    x, out = integers((8, 128), "int32", 0, 15), any_bits((8, 65), "uint8")
    expected = nibbles(out)
    expected[:, start : start + 128] = x
    target.call(target.compile(narrow), x, out)
    assert_equal(nibbles(out), expected)
    (kernel,) = pipeline.lower(narrow, "sm_90a", {}).program.kernels
    assert walk.contains(kernel.body, ir.Atomic) == bool(start)


@on(HOPPER, GPU)
def test_steps_are_paired_so_that_a_thread_has_both_halves(target):
    @T.prim_func
    def narrow(x: T.Tensor((3, 64, 8), "int32"), rows: T.Tensor(2, "int32"), out: T.Tensor((3, 64), "uint4")):
        with T.Kernel(1, threads=64):
            tile, top = T.alloc_fragment((64, 8), "int32"), T.alloc_fragment(64, "int32")
            T.copy(x[0, :, :], tile)
            T.reduce_max(tile, top)
            for j in T.Parallel(64):
                out[0, j] = top[j]
            for j in T.Parallel(32):
                out[rows[0], 2 * j + 1], out[rows[0], 2 * j] = x[1, 2 * j + 1, 0], x[1, 2 * j, 0]
            if T.get_thread_binding() == 0:
                for j in T.serial(64):
                    if rows[1] > 0:
                        out[rows[1], j] = x[2, j, 0]

    x, out = integers((3, 64, 8), "int32", 0, 15), any_bits((3, 32), "uint8")
    target.call(target.compile(narrow), x, np.array([2, 1], np.int32), out)
    assert_equal(nibbles(out), np.stack([x[0].max(1), x[2, :, 0], x[1, :, 0]]))
    assert not walk.contains(pipeline.lower(narrow, "sm_90a", {}).program.kernels[0].body, ir.Atomic)
