"""The five example programs, unchanged, against float64."""

import numpy as np
import pytest
from attention import attention
from conformance.data import assert_close, assert_equal, integers, normal, wide
from conformance.targets import blank
from matmul import matmul
from rowwise import add, rms_norm, softmax

import smalti.language as T

FAST_MATH = {"tl.enable_fast_math": True}


def softmax_of(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms_norm_of(values, gain):
    return wide(values) / np.sqrt((wide(values) ** 2).mean(1, keepdims=True) + 1e-6) * wide(gain)


@pytest.mark.parametrize(("m", "n", "k"), [(256, 256, 256), (1, 1, 1), (127, 255, 33), (136, 264, 200), (700, 520, 64)])
def test_matmul(target, m, n, k):
    left, right = normal((m, k), "bfloat16"), normal((k, n), "bfloat16", seed=1)
    assert_close(target.run(matmul.__wrapped__(m, n, k), left, right), wide(left) @ wide(right), floor=0.01)


@pytest.mark.parametrize(
    ("tile_m", "tile_n", "tile_k", "stages", "threads", "dtype"),
    [
        (64, 64, 32, 2, 128, "float16"),
        (128, 96, 64, 4, 128, "float16"),
        (192, 48, 16, 1, 384, "bfloat16"),
        (64, 128, 32, 3, 256, "float32"),
        (32, 32, 32, 0, 64, "float16"),
    ],
)
def test_matmul_with_other_tiles(target, tile_m, tile_n, tile_k, stages, threads, dtype):
    left, right = integers((200, 168), dtype, -1, 1), integers((168, 136), dtype, -1, 1)
    program = matmul.__wrapped__(200, 136, 168, tile_m, tile_n, tile_k, stages, threads, dtype)
    assert_equal(target.run(program, left, right), wide(left) @ wide(right))


def test_matmul_with_dynamic_sizes(target):
    kernel = target.compile(matmul.__wrapped__(*T.dynamic("m, n, k"), 64, 64, 32, threads=128))
    for m, n, k in (128, 64, 96), (65, 72, 40), (3, 5, 7), (0, 8, 8), (8, 0, 8), (8, 8, 0):
        left, right = integers((m, k), "bfloat16", -1, 1), integers((k, n), "bfloat16", -1, 1, seed=1)
        out = blank((m, n), "bfloat16")
        target.call(kernel, left, right, out)
        assert_equal(out, wide(left) @ wide(right))


@pytest.mark.parametrize(
    ("heads", "length", "width", "causal"),
    [(1, 256, 128, False), (1, 300, 128, True), (2, 200, 64, False), (1, 520, 64, True), (1, 1, 64, True)],
)
def test_attention(target, heads, length, width, causal):
    query, key, value = (normal((1, heads, length, width), "bfloat16", seed) for seed in range(3))
    out = target.run(attention.__wrapped__(1, heads, length, width, causal), query, key, value, pass_configs=FAST_MATH)
    scores = wide(query) @ wide(key).swapaxes(2, 3) / np.sqrt(width)
    weights = softmax_of(np.where(np.tri(length, dtype=bool) | (not causal), scores, -np.inf))
    # The weights are rounded to bfloat16, so each term carries an error of its own.
    spread = np.sqrt(weights**2 @ wide(value) ** 2)
    assert (np.abs(wide(out) - weights @ wide(value)) <= 2**-8 * (np.abs(wide(out)) + 3 * spread)).all()


@pytest.mark.parametrize("size", [4096, 5001, 1])
def test_add(target, size):
    left, right = normal((size,), "bfloat16"), normal((size,), "bfloat16", seed=1)
    assert_equal(target.run(add.__wrapped__(size), left, right), left + right)


@pytest.mark.parametrize(("count", "width", "rows"), [(2, 8192, 1), (5, 1000, 2), (3, 33, 4)])
def test_rms_norm(target, count, width, rows):
    values, gain = normal((count, width), "bfloat16"), normal((width,), "bfloat16")
    assert_close(target.run(rms_norm.__wrapped__(count, width, rows), values, gain), rms_norm_of(values, gain), 1.1)


@pytest.mark.parametrize(("count", "width", "rows"), [(2, 8192, 1), (5, 1000, 2), (3, 33, 4)])
def test_softmax(target, count, width, rows):
    values = normal((count, width), "bfloat16")
    out = target.run(softmax.__wrapped__(count, width, rows), values, pass_configs=FAST_MATH)
    assert_close(out, softmax_of(wide(values)), 1.1)


def test_rowwise_programs_with_a_dynamic_count(target):
    count = T.dynamic("count")
    adding = target.compile(add.__wrapped__(count, dtype="float32"))
    norming = target.compile(rms_norm.__wrapped__(count, 200, 2, dtype="float32"))
    weighing = target.compile(softmax.__wrapped__(count, 200, 2, dtype="float32"))
    for rows in 13, 1, 0:
        values, gain, out = normal((rows, 200)), normal((200,)), blank((rows, 200))
        target.call(adding, values.ravel(), values.ravel() * 2, out.reshape(-1))
        assert_equal(out, values + values * 2)
        target.call(norming, values, gain, out)
        assert_close(out, rms_norm_of(values, gain), 16)
        target.call(weighing, values, out)
        assert_close(out, softmax_of(wide(values)), 32)
