import math

import pytest
import torch
from torch.nn import functional

from smalti import ops


def norms(width):
    yield lambda x, w: ops.rms_norm(x, (width,), w, 1e-5), lambda x, w: functional.rms_norm(x, (width,), w, 1e-5), 1
    yield lambda x, w, b: ops.layer_norm(x, width, w, b), lambda x, w, b: functional.layer_norm(x, (width,), w, b), 2


@pytest.mark.simulated("sm_90a")
def test_norms(place):
    for ours, theirs, parameters in norms(576):
        for count in 0, 37:
            place.compare(ours, theirs, place.random(count, 576) + 1, *place.random(parameters, 576))


@pytest.mark.parametrize(("count", "width"), [(5000, 33), (64, 8192 + 77)])
def test_norms_of_many_rows_and_of_wide_ones(place, count, width):
    for ours, theirs, parameters in norms(width):
        values = place.random(count, width, dtype=torch.float32) + 3
        place.compare(ours, theirs, values, *place.random(parameters, width, dtype=torch.float32))


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 576), (torch.float32, 33)])
def test_a_row_of_equal_values_is_centred_exactly(place, dtype, width):
    values, (gain, bias) = place.random(37, 1, dtype=dtype) * 1e5, place.random(2, width, dtype=dtype)
    assert torch.equal(ops.layer_norm(values.expand(37, width), width, gain, bias), bias.expand(37, width))


@pytest.mark.simulated("sm_90a")
def test_a_residual_addition_with_its_norm(place):
    def stock(x, residual, gain):
        return functional.rms_norm(x + residual, (576,), gain, 1e-5), x + residual

    for count in 5, 520:
        inputs = *place.random(2, count, 576), place.random(576)
        place.compare(lambda *x: torch.cat(ops.add_rms_norm(*x, 1e-5)), lambda *x: torch.cat(stock(*x)), *inputs)


def test_a_norm_with_no_residual_passes_its_input_on(place):
    inputs = place.random(5, 576), place.random(576)
    place.compare(
        lambda x, gain: torch.cat(ops.add_rms_norm(x, None, gain, 1e-5)),
        lambda x, gain: torch.cat([functional.rms_norm(x, (576,), gain, 1e-5), x]),
        *inputs,
    )


def test_the_gradients_of_both_terms_accumulate_apart(place):
    terms = [place.random(2, 3, 576).requires_grad_() for _ in range(2)]
    for _ in range(2):
        ops.add_rms_norm(*terms, place.random(576), 1e-5)[1].sum().backward()
    assert all((each.grad == 2).all() for each in terms)


def test_a_norm_over_two_axes_with_no_weight(place):
    values = place.random(3, 8, 5, dtype=torch.float16).mT
    place.compare(lambda x: ops.layer_norm(x, (5, 8)), lambda x: functional.layer_norm(x, (5, 8)), values)


@pytest.mark.simulated("sm_90a")
def test_softmax(place):
    place.compare(ops.softmax, lambda x: x.softmax(-1), place.random(2, 5, 1000) * 4)


@pytest.mark.parametrize("width", [120, 121, 127])
def test_softmax_with_each_size_of_tile(place, width):
    """Rows of 121 have room to start at an aligned address, and those of 127 have none."""
    for count in 3, 2200, 17000:
        place.compare(ops.softmax, lambda x: x.softmax(-1), place.random(count, width) * 4)


@pytest.mark.parametrize(("shape", "dim"), [((7, 5, 3), 1), ((0, 3), 1), ((4, 1), -1), ((), 0), ((64, 20001), 1)])
def test_softmax_along_any_axis(place, shape, dim):
    values = place.random(*shape, dtype=torch.float32) * 4
    place.compare(lambda x: ops.softmax(x, dim=dim), lambda x: x.softmax(dim), values)


@pytest.mark.parametrize("width", [5, 20001])
def test_softmax_of_masked_rows_is_torchs(place, width):
    values = place.random(3, width, dtype=torch.float32)
    values[0], values[1, :-1], values[2, 1] = -math.inf, -math.inf, math.nan
    torch.testing.assert_close(ops.softmax(values), values.softmax(-1), equal_nan=True)


def compare_losses(place, logits, targets, **options):
    place.compare(
        lambda x: ops.cross_entropy(x, targets, **options),
        lambda x: functional.cross_entropy(
            x, targets, **{k: v.to(x) if k == "weight" else v for k, v in options.items()}
        ),
        logits,
    )


@pytest.mark.simulated("sm_90a")
def test_cross_entropy_over_a_vocabulary(place):
    compare_losses(place, place.random(4, 20000) * 3, place.numbers([19999, -100, 0, 8192], torch.int64))


@pytest.mark.parametrize(
    "options", [{"reduction": "none"}, {"reduction": "sum", "ignore_index": 2, "label_smoothing": 0.1}, {"weight": 1}]
)
def test_cross_entropy_options(place, options):
    options = {"weight": place.random(11, dtype=torch.float32).abs()} if "weight" in options else options
    targets = (torch.arange(70, device=place.device) % 11).reshape(10, 7)
    compare_losses(place, place.random(10, 11, 7, dtype=torch.float32), targets, **options)


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize(("shape", "dtype"), [((3, 7, 136), torch.bfloat16), ((9, 301), torch.float32)])
def test_swiglu(place, shape, dtype):
    gate, up = (place.random(*shape, dtype=dtype) * 4 for _ in range(2))
    place.compare(ops.swiglu, lambda gate, up: functional.silu(gate) * up, gate, up)
