"""Small kernels with no target, so that they follow their tensors, and the data to try them on."""

import numpy as np
import pytest

import smalti
import smalti.language as T

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def integers(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


@smalti.jit
def axpy(x, y, scale: T.float32):
    n = T.dynamic("n")
    x: T.Tensor((n,), "float32")
    y: T.Tensor((n,), "float32")
    out = T.empty((n,), "float32")
    with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
        for i in T.Parallel(128):
            out[block * 128 + i] = scale * x[block * 128 + i] + y[block * 128 + i]
    return out


@smalti.jit(out_idx=[-1])
def accumulate(gain=1):
    """total += gain * x, and the result is total as it was."""
    n = T.dynamic("n")

    @T.prim_func
    def add_to(x: T.Tensor((n,), "float32"), total: T.Tensor((n,), "float32"), old: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 128), threads=128) as block:
            for i in T.Parallel(128):
                old[block * 128 + i] = total[block * 128 + i]
                total[block * 128 + i] += gain * x[block * 128 + i]

    return add_to


@smalti.jit
def product(left, right, turn_left=False, turn_right=False):
    """A matrix product in float32, of any sizes, with either side transposed."""
    m, n, k = T.dynamic("m"), T.dynamic("n"), T.dynamic("k")
    left: T.Tensor((k, m) if turn_left else (m, k), "float32")
    right: T.Tensor((n, k) if turn_right else (k, n), "float32")
    out = T.empty((m, n), "float32")
    with T.Kernel(T.ceildiv(m, 8), T.ceildiv(n, 16), threads=128) as (row, col):
        total = T.alloc_fragment((8, 16), "float32")
        T.clear(total)
        for step in T.serial(k):
            for i, j in T.Parallel(8, 16):
                first = left[step, row * 8 + i] if turn_left else left[row * 8 + i, step]
                second = right[col * 16 + j, step] if turn_right else right[step, col * 16 + j]
                total[i, j] += first * second
        T.copy(total, out[row * 8, col * 16])
    return out


def product_backward(inputs, outputs, gradients):
    (left, right), (gradient,) = inputs, gradients
    return product(gradient, right, turn_right=True), product(left, gradient, turn_left=True)


dense = product.with_backward(product_backward)
