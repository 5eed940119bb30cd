import math

import pytest
import torch
from ops.checking import assert_right
from torch.nn import functional

from smalti import ops


def stock(query, key, value, seen=None, **options):
    """Rows that see nothing give zeros, which not all of torch's kernels do."""
    if seen is None or seen.dtype != torch.bool:
        mask = seen if seen is None else seen.to(query.dtype)
        return functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)
    blind = ~seen.any(-1, keepdim=True)
    return functional.scaled_dot_product_attention(query, key, value, seen | blind, enable_gqa=True, **options) * ~blind


def tensors(place, queries, keys, width=64, dtype=torch.bfloat16, batch=2, heads=(2, 1)):
    """With heads inside tokens, as projections give them."""
    sizes = (queries, heads[0]), (keys, heads[1]), (keys, heads[1])
    return [place.random(batch, *size, width, dtype=dtype).transpose(1, 2) for size in sizes]


def causal(place, inputs):
    place.compare(
        lambda *inputs: ops.attention(*inputs, is_causal=True, enable_gqa=True),
        lambda *inputs: stock(*inputs, is_causal=True),
        *inputs,
    )


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize("width", [64, 128, 256])
def test_causal_grouped_attention(place, width):
    causal(place, tensors(place, 200, 200, width, batch=1))


@pytest.mark.simulated("sm_86")
def test_causal_attention_with_more_keys_than_queries(place):
    causal(place, tensors(place, 70, 150, batch=1))


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 300), (300, 1), (129, 257), (640, 640)])
def test_any_lengths(place, queries, keys):
    causal(place, tensors(place, queries, keys))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (0, 0)])
def test_no_queries_or_no_keys(place, queries, keys):
    inputs = [tensor.requires_grad_() for tensor in tensors(place, queries, keys)]
    out = ops.attention(*inputs, is_causal=True, enable_gqa=True)
    assert out.shape == inputs[0].shape
    assert not any(each.any() for each in (out, *torch.autograd.grad(out.sum(), inputs)))


def test_odd_widths_and_a_negative_scale_in_float32(place):
    inputs = [place.random(3, *sides, dtype=torch.float32) for sides in ((70, 20), (90, 20), (90, 9))]
    place.compare(
        lambda *inputs: ops.attention(*inputs, scale=-0.3), lambda *inputs: stock(*inputs, scale=-0.3), *inputs
    )


def window(queries, keys, before, after):
    distance = torch.arange(queries)[:, None] - torch.arange(keys)
    return (distance <= before) & (distance >= -after)


def masked(place, inputs, seen, **options):
    seen = seen.to(place.device)
    place.compare(lambda *x: ops.attention(*x, enable_gqa=True, **options), lambda *x: stock(*x, seen), *inputs)


def test_a_sliding_window_that_leaves_late_queries_blind(place):
    masked(place, tensors(place, 600, 300, dtype=torch.float16), window(600, 300, 140, 3), window_size=(140, 3))


def packed(place, lengths, sizes, before=10**6, after=10**6):
    seen = torch.zeros(len(lengths[0]), 1, *sizes, dtype=torch.bool)
    for item, (queries, keys) in enumerate(zip(*lengths, strict=True)):
        block = torch.block_diag(*(window(*pair, before, after) for pair in zip(queries, keys, strict=True)))
        seen[item, 0, : block.shape[0], : block.shape[1]] = block
    return seen


@pytest.mark.simulated("sm_90a")
def test_packed_sequences(place):
    lengths = [[130, 0, 1, 100], [5, 7, 9, 239]], [[130, 4, 1, 60], [0, 7, 200, 63]]
    given = {"query_lengths": place.numbers(lengths[0]), "key_lengths": place.numbers(lengths[1])}
    seen = packed(place, lengths, (260, 270), after=0)
    masked(place, tensors(place, 260, 270, heads=(1, 1)), seen, is_causal=True, **given)


def test_padded_keys(place):
    seen = packed(place, ([[50], [50]], [[0], [131]]), (50, 200))
    masked(place, tensors(place, 50, 200), seen, key_lengths=place.numbers([0, 131], torch.int64))


@pytest.mark.simulated("sm_90a")
def test_a_boolean_mask_with_a_fully_masked_row(place):
    seen = place.random(1, 1, 70, 140) > 0
    seen[0, 0, 5] = False
    masked(place, tensors(place, 70, 140), seen, attn_mask=seen)


def test_an_additive_mask(place):
    bias = place.random(2, 1, 136)
    bias[0, 0, :130], bias[1, 0, 3] = -math.inf, torch.finfo(bias.dtype).min
    masked(place, tensors(place, 70, 136), bias, attn_mask=bias)


def decode(place, page, width, group, lengths, dtype=torch.bfloat16):
    """Pages are in any order, and all that a sequence does not own is NaN."""
    most, batch = -(-max(lengths) // page) + 1, len(lengths)
    query = place.random(batch, 2 * group, width, dtype=dtype)
    table = torch.randperm(batch * most, generator=place.generator).reshape(batch, most).to(place.device)
    caches = torch.full((2, batch * most, page, 2, width), math.nan, dtype=dtype, device=place.device)
    bar, exact = torch.zeros_like(query), torch.zeros_like(query, dtype=torch.float64)
    for item, length in enumerate(lengths):
        places, past = torch.arange(length, device=place.device), place.random(2, length, 2, width, dtype=dtype)
        caches[:, table[item, places // page], places % page] = past
        for out in (bar, exact) if length else ():
            inputs = query[None, item, :, None], *past[:, None].transpose(2, 3)
            out[item] = stock(*(tensor.to(out.dtype) for tensor in inputs))[0, :, 0]
    assert_right(ops.decode_attention(query, *caches, table, place.numbers(lengths)), bar, exact)


@pytest.mark.simulated("sm_90a")
def test_decode_attention(place):
    decode(place, 16, 128, 4, [0, 1, 64, 600])


@pytest.mark.parametrize(("page", "width", "group"), [(256, 64, 1), (3, 40, 70)])
def test_decode_attention_with_any_pages_and_groups(place, page, width, group):
    decode(place, page, width, group, [1300, 7], torch.float32 if page == 3 else torch.float16)


def turn(values, cos, sin, interleaved):
    a, b = (values[..., ::2], values[..., 1::2]) if interleaved else values.chunk(2, -1)
    partner = torch.stack([-b, a], -1).flatten(-2) if interleaved else torch.cat([-b, a], -1)
    return values * cos.to(values) + partner * sin.to(values)


@pytest.mark.simulated("sm_90a")
def test_rotary_as_transformers_has_it(place):
    values, (cos, sin) = place.random(2, 21, 3, 64).transpose(1, 2), place.random(2, 2, 21, 64)
    place.compare(lambda x: ops.rotary(x, cos, sin), lambda x: turn(x, cos[:, None], sin[:, None], False), values)


def test_interleaved_rotary_with_one_angle_a_pair(place):
    values, (cos, sin) = place.random(2, 3, 21, 10, dtype=torch.float32), place.random(2, 21, 5, dtype=torch.float32)
    tables = [table.repeat_interleave(2, -1) for table in (cos, sin)]
    place.compare(lambda x: ops.rotary(x, cos, sin, interleaved=True), lambda x: turn(x, *tables, True), values)
