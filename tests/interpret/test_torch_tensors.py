"""The five examples on torch's CPU tensors: no further from float64 than twice torch's own bfloat16 result."""

import pytest
import torch
from attention import attention
from matmul import matmul
from rowwise import add, rms_norm, softmax
from torch.nn import functional

CASES = {
    "matmul": (lambda: matmul(127, 255, 33), torch.matmul, [(127, 33), (33, 255)]),
    "attention": (
        lambda: attention(1, 2, 200, 64, True),
        lambda *given: functional.scaled_dot_product_attention(*given, is_causal=True),
        [(1, 2, 200, 64)] * 3,
    ),
    "add": (lambda: add(5001), torch.add, [(5001,)] * 2),
    "rms_norm": (
        lambda: rms_norm(5, 1000),
        lambda x, gain: functional.rms_norm(x, (1000,), gain, 1e-6),
        [(5, 1000), (1000,)],
    ),
    "softmax": (lambda: softmax(5, 1000), lambda x: x.softmax(1), [(5, 1000)]),
}


@pytest.mark.parametrize("name", CASES)
def test_an_example_is_as_accurate_as_torch(name, monkeypatch):
    monkeypatch.setenv("SMALTI_TARGET", "interpret")
    make, reference, shapes = CASES[name]
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]
    exact, result = reference(*(each.double() for each in inputs)), make()(*inputs)
    assert result.dtype == torch.bfloat16
    assert (result - exact).abs().max() <= 2 * (reference(*inputs) - exact).abs().max()
