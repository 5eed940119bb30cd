import math

import pytest
import torch

import smalti
from smalti import ops

DRAWS = 500


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """By sorting, in float64. Tokens that tie at a cut all stay."""
    logits = logits.double() / temperature
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -math.inf)
    chances = logits.softmax(0)
    falling = chances.sort(descending=True).values
    last = falling[(falling.cumsum(0) < top_p).sum().clamp(max=len(falling) - 1)]
    chances = chances * (chances >= last) * (chances >= min_p * chances.max())
    return chances / chances.sum()


OPTIONS = [
    {"temperature": 0.7},
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 700, "temperature": 5.0},
    {"top_p": 0.9},
    {"top_p": 0.0},
    {"top_k": 50, "top_p": 0.8, "temperature": 1.5},
    {"min_p": 0.05},
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.gpu)])
def test_each_token_gets_its_exact_share_of_the_unit_interval(place, dtype):
    logits = place.random(150_001 if place.device == "cuda" else 2500, dtype=dtype) * 3 - 4
    logits[::7] = -math.inf
    logits[40:50] = logits.topk(10).values  # which the largest logit of their piece hides
    uniform = torch.linspace(0, 1 - 2**-24, DRAWS, device=place.device)
    for options in OPTIONS:
        chances = distribution(logits, **options)
        drawn = ops.sample(logits.expand(DRAWS, -1), uniform, **options)
        ends = chances.cumsum(0)[drawn]
        assert (chances[drawn] > 0).all(), options
        assert ((ends - chances[drawn] - 1e-5 <= uniform) & (uniform <= ends + 1e-5)).all(), options


@pytest.mark.simulated("sm_90a")
def test_the_first_of_the_likeliest_and_a_draw_from_few(place):
    logits = place.random(2, 2500)
    logits[0, [1100, 1101, 2400]], logits[1, 5] = 9, math.nan
    assert ops.sample(logits, temperature=0).tolist() == [1100, logits[1].nan_to_num().argmax()]
    assert ops.sample(logits[:1], place.numbers([0.5], torch.float32), top_k=9, top_p=0.9).tolist() == [1101]


@pytest.mark.parametrize(("rest", "one", "cause"), [(0, math.nan, "is NaN"), (-math.inf, -math.inf, "are -inf")])
def test_a_row_with_no_distribution_is_an_error(rest, one, cause):
    logits = torch.full((2500,), rest, dtype=torch.bfloat16)
    logits[1700] = one
    with pytest.raises(smalti.SmaltiError, match=cause):
        ops.sample(logits)
