"""One kernel gives the same bits, whichever framework calls it."""

import attention
import jax
import matmul
import ml_dtypes
import numpy as np
import pytest
import torch
from layers import on_each_device


def exact_attention(query, key, value):
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def case(name, device):
    """A kernel, the shapes of its inputs, and its answer."""
    length = 1000 if device == "cuda" else 40
    tiles = () if device == "cuda" else (16, 16)
    if name == "matmul":
        return matmul.matmul(length, 520, 136, *tiles), [(length, 136), (136, 520)], torch.matmul
    if name == "split matmul":  # its lowering adds workspaces
        sizes = (128, 4096, 4096) if device == "cuda" else (16, 32, 64)
        return matmul.matmul(*sizes, *tiles), [sizes[::2], sizes[:0:-1]], torch.matmul
    return attention.attention(2, 3, length, 64, True, *tiles), [(2, 3, length, 64)] * 3, exact_attention


@on_each_device
@pytest.mark.parametrize("name", ["matmul", "split matmul", "attention"])
def test_torch_jax_and_cupy_or_numpy(device, name):
    kernel, shapes, answer = case(name, device)
    random, arrays = np.random.default_rng(0), pytest.importorskip("cupy") if device == "cuda" else np
    inputs = [random.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in shapes]
    tensors = [torch.from_numpy(each.view("int16")).view(torch.bfloat16).to(device) for each in inputs]

    first = kernel(*tensors)
    torch.testing.assert_close(first.double(), answer(*(each.double() for each in tensors)), rtol=1e-2, atol=1e-2)
    others = [
        torch.compile(lambda *given: kernel(*given), fullgraph=True, backend="aot_eager")(*tensors).view(torch.int16),
        jax.jit(kernel)(*jax.device_put(inputs, jax.devices(device)[0])).view("int16"),
        kernel(*map(arrays.asarray, inputs)).view("int16"),
    ]
    assert [other.tolist() == first.view(torch.int16).tolist() for other in others] == [True] * 3
