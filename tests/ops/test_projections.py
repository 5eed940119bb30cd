import pytest
import torch
from ops.checking import Place

from smalti import ops


def compare(place, count, k, widths, dtype=torch.bfloat16):
    inputs = place.random(count, k, dtype=dtype), *(place.random(n, k, dtype=dtype) / 8 for n in widths)
    place.compare(lambda *x: torch.cat(ops.qkv_matmul(*x), 1), lambda x, *weights: x @ torch.cat(weights).T, *inputs)


@pytest.mark.simulated("sm_90a")
def test_three_layers_whose_widths_end_within_a_step(place):
    compare(place, 35, 72, (136, 8, 40))


def test_an_unused_result_and_a_frozen_weight(place):
    x, weights = place.random(2, 3, 8).requires_grad_(), [place.random(8, 8) for _ in range(3)]
    weights[2].requires_grad_()
    ops.qkv_matmul(x, *weights)[1].sum().backward()
    torch.testing.assert_close(x.grad, weights[1].sum(0).expand(2, 3, 8))
    assert weights[0].grad is None and not weights[2].grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("ragged", [0, 3])
def test_each_size_of_tile(ragged):
    for count, k in (1, 8200), (7, 520), (100, 264), (100, 2056), (500, 2040), (1000, 4088), (2100, 2056):
        compare(Place("cuda"), count, k + ragged, (1096 + ragged, 264, 200))
