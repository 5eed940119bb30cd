"""Tensors past 2³¹ elements. The items at the two ends and across that limit are compared with torch."""

import pytest
import torch
from ops.checking import assert_right
from torch.nn import functional

from smalti import ops

pytestmark = pytest.mark.gpu


def cases(library):
    """Each operation on [items, 4, 128, 128], item by item."""
    torch.manual_seed(0)
    weight, (cos, sin) = torch.randn(128, 128, device="cuda").bfloat16(), torch.randn(2, 128, 128, device="cuda")
    is_ours = library is ops
    attention = ops.attention if is_ours else functional.scaled_dot_product_attention

    def loss(x):
        rows = x.reshape(-1, 16384)
        labels = torch.full(rows.shape[:1], 16001, device="cuda")
        return library.cross_entropy(rows, labels, reduction="none").reshape(-1, 4)

    def turn(x):
        return x * cos.to(x) + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin.to(x)

    return {
        "matmul": lambda x: (ops if is_ours else torch).matmul(x, weight.to(x)),
        "attention": lambda x: attention(x, x, x, is_causal=True, scale=0.01),
        "layer_norm": lambda x: library.layer_norm(x, (128,)),
        "softmax": lambda x: library.softmax(x, -1),
        "swiglu": lambda x: ops.swiglu(x, x) if is_ours else functional.silu(x) * x,
        "rotary": (lambda x: ops.rotary(x, cos, sin)) if is_ours else turn,
        "cross_entropy": loss,
    }


def both_passes(function, values, arriving):
    values = values.detach().requires_grad_()
    out = function(values)
    return out.detach(), *torch.autograd.grad(out, values, arriving.to(out) if out.ndim > 2 else torch.ones_like(out))


def test_past_two_to_the_thirty_one_elements():
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    values, some = torch.randn(32770, 4, 128, 128, device="cuda", dtype=torch.bfloat16), [0, 32767, 32768, 32769]
    for (name, ours), theirs in zip(cases(ops).items(), cases(functional).values(), strict=True):
        found = [each[some] for each in both_passes(ours, values, values)]
        bar, exact = (both_passes(theirs, each, values[some]) for each in (values[some], values[some].double()))
        for results in zip(found, bar, exact, strict=True):
            assert_right(*results, name)
    del values
    torch.cuda.empty_cache()
