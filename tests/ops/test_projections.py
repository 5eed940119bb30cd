import pytest
import torch
from ops.checking import Place

import smalti
import smalti.language as T
from smalti import ops
from smalti.ops.programs import residuals


def compare(place, count, k, widths, dtype=torch.bfloat16):
    inputs = place.random(count, k, dtype=dtype), *(place.random(n, k, dtype=dtype) / 8 for n in widths)
    place.compare(lambda *x: torch.cat(ops.qkv_matmul(*x), 1), lambda x, *weights: x @ torch.cat(weights).T, *inputs)


@pytest.mark.simulated("sm_90a")
def test_three_layers_whose_widths_end_within_a_step(place):
    compare(place, 35, 72, (136, 8, 40))


def test_three_layers_whose_rows_are_not_aligned(place):
    compare(place, 5, 72, (7, 8, 40))


def compare_sum(place, count, n, k):
    inputs = place.random(1, count, n), place.random(1, count, k), place.random(n, k) / 8
    place.compare(ops.add_matmul, lambda residual, x, weight: residual + x @ weight.T, *inputs)


def test_a_layer_that_adds_a_residual(place):
    compare_sum(place, 35, 40, 72)


@pytest.mark.gpu
def test_a_residual_that_goes_through_shared_memory():
    compare_sum(Place("cuda"), 7000, 2088, 200)


def test_the_kernel_for_large_residuals_in_the_simulator():
    @smalti.jit(out_idx=-1, target="simulate/sm_90a")
    def kernel():
        rows, layer, result = (T.Tensor((1, *shape), "bfloat16") for shape in ((136, 72), (40, 72), (136, 40)))

        @T.prim_func
        def program(x: rows, weight: layer, residual: result, out: result):
            residuals.multiply(x, weight, residual, out)

        return program

    place = Place("cpu")
    inputs = place.random(1, 136, 72), place.random(1, 40, 72), place.random(1, 136, 40)
    place.compare(kernel(), lambda x, weight, residual: residual + x @ weight.mT, *inputs, gradients=False)


def test_an_unused_result_and_a_frozen_weight(place):
    x, weights = place.random(2, 3, 8).requires_grad_(), [place.random(8, 8) for _ in range(3)]
    weights[2].requires_grad_()
    ops.qkv_matmul(x, *weights)[1].sum().backward()
    torch.testing.assert_close(x.grad, weights[1].sum(0).expand(2, 3, 8))
    assert weights[0].grad is None and not weights[2].grad.any()


@pytest.mark.gpu
def test_each_size_of_tile():
    for count, k in (1, 8200), (7, 520), (100, 264), (100, 2056), (500, 2040), (1000, 4088), (2100, 2056):
        compare(Place("cuda"), count, k, (1096, 264, 200))
