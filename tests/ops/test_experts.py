import pytest
import torch
from ops.checking import assert_right

import smalti
from smalti import ops


def mixture(rows, gate_up, down, weights, experts):
    out = torch.zeros(len(rows), down.shape[1], dtype=rows.dtype, device=rows.device)
    for expert in range(len(down)):
        tokens, choices = torch.where(experts == expert)
        gate, up = (rows[tokens] @ gate_up[expert].T).chunk(2, 1)
        out.index_add_(0, tokens, torch.nn.functional.silu(gate) * up @ down[expert].T * weights[tokens, choices, None])
    return out


@pytest.mark.parametrize("normalize", [False, True])
def test_routing(place, normalize):
    logits = place.random(2, 9, 12)
    logits[0, 0] = 1
    chances, order = logits.double().softmax(2).sort(stable=True, descending=True)
    weights, experts = ops.route(logits, 3, normalize=normalize)
    assert torch.equal(experts, order[..., :3].int())
    torch.testing.assert_close(
        weights, (chances / (chances[..., :3].sum(2, True) if normalize else 1))[..., :3].float()
    )
    logits[1, 0, 5] = torch.nan
    assert ops.route(logits, 3, normalize=normalize)[0][1, 0].isnan().all()


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize(("tokens", "format"), [(1, None), (21, None), (1, "mxfp4"), (21, "int4")])
def test_experts_with_uneven_loads_and_choices_of_none(place, tokens, format):
    rows, weights = place.random(tokens, 256), place.random(tokens, 2)
    experts = place.numbers([[(3 * token) % 7 - 1 if token else 1, 2] for token in range(tokens)], torch.int64)
    given = matrices = place.random(5, 80, 256) / 16, place.random(5, 24, 40)
    if format:
        given = [ops.quantize(each, format) for each in matrices]
        matrices = [ops.dequantize(each) for each in given]
    inputs = rows, *matrices, weights
    exact = mixture(*(each.double() for each in inputs), experts)
    assert_right(ops.mixture_of_experts(rows, *given, weights, experts), mixture(*inputs, experts), exact)


@pytest.mark.parametrize("tokens", [1, 21])
def test_padding_that_has_no_expert_may_hold_nan(place, tokens):
    rows, weights = place.random(tokens, 256) * torch.nan, place.random(tokens, 2) * torch.nan
    matrices, experts = (place.random(5, 80, 256), place.random(5, 24, 40)), place.numbers([[-1, 2**30]] * tokens)
    assert not ops.mixture_of_experts(rows, *matrices, weights, experts).any()


def test_a_backward_pass_is_refused_by_name(place):
    rows, experts = place.random(21, 256).requires_grad_(), place.numbers([[0, 1]] * 21)
    given = [ops.quantize(each) for each in (place.random(5, 80, 256), place.random(5, 24, 40))]
    out = ops.mixture_of_experts(rows, *given, place.random(21, 2), experts)
    with pytest.raises(smalti.SmaltiError, match=r"mixture_of_experts has no gradient.*do not quantise"):
        out.sum().backward()
