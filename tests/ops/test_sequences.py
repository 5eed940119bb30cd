import math
import sys

import pytest
import torch
from ops.checking import Place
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


@pytest.mark.gpu
@pytest.mark.parametrize("width", [96, 192])
def test_many_tiles_for_each_block_and_heads_that_are_cut(width):
    place = Place("cuda")
    for queries, keys in (250, 250), (150, 90), (3, 1100):
        inputs = tensors(place, queries, keys, width, batch=40, heads=(8, 2))
        place.compare(lambda *x: ops.attention(*x, enable_gqa=True), stock, *inputs)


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


@pytest.mark.simulated("sm_90a")
@pytest.mark.parametrize(("queries", "keys"), [(1, 100), (5, 1100)])
def test_few_queries(place, queries, keys):
    """Their heads are packed, and the longer keys are split."""
    inputs = tensors(place, queries, keys, batch=1, heads=(6, 2))
    place.compare(lambda *x: ops.attention(*x, enable_gqa=True), stock, *inputs, gradients=keys < 1000)


def test_few_queries_with_a_mask_that_hides_whole_parts(place):
    seen = place.random(1, 2, 3, 1100) > 0
    seen[0, :, 1] = seen[..., :600] = False
    inputs = tensors(place, 3, 1100, batch=1)
    masked(place, inputs, seen, attn_mask=seen)
    assert_isolated(place, inputs, [[1]], [range(590, 600)], attn_mask=seen)


def window(queries, keys, before, after):
    distance = torch.arange(queries)[:, None] - torch.arange(keys)
    return (distance <= before) & (distance >= -after)


def masked(place, inputs, seen, **options):
    seen = seen.to(place.device)
    place.compare(lambda *x: ops.attention(*x, enable_gqa=True, **options), lambda *x: stock(*x, seen), *inputs)


def test_a_sliding_window_that_leaves_late_queries_blind(place):
    masked(place, tensors(place, 600, 300, dtype=torch.float16), window(600, 300, 140, 3), window_size=(140, 3))


def both_passes(inputs, arriving, **options):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = ops.attention(*inputs, enable_gqa=True, **options)
    return out.detach(), *torch.autograd.grad(out, inputs, arriving)


def assert_isolated(place, inputs, queries, keys, **options):
    """NaN and infinities at these places of each item, in all inputs or in one, change no bit at any other place."""
    given = [*inputs, place.random(*inputs[0].shape, dtype=inputs[0].dtype)]
    expected = both_passes(given[:3], given[3], **options)
    sides = queries, keys, keys, queries
    for spoilt in range(4), [2], [3]:
        dirty = [tensor.clone() for tensor in given]
        for which in spoilt:
            for item, places in enumerate(sides[which]):
                dirty[which][item, :, places, 3:6] = place.numbers([math.nan, math.inf, -math.inf], dirty[0].dtype)
        found = both_passes(dirty[:3], dirty[3], **options)
        for ours, clean, side in zip(found, expected, (queries, *sides[:3]), strict=True):
            for item, places in enumerate(side):
                others = sorted(set(range(ours.shape[2])).difference(places))
                assert torch.equal(ours[item, :, others], clean[item, :, others])


def packed(place, lengths, sizes, before=10**6, after=10**6):
    seen = torch.zeros(len(lengths[0]), 1, *sizes, dtype=torch.bool)
    for item, (queries, keys) in enumerate(zip(*lengths, strict=True)):
        block = torch.block_diag(*(window(*pair, before, after) for pair in zip(queries, keys, strict=True)))
        seen[item, 0, : block.shape[0], : block.shape[1]] = block
    return seen


@pytest.mark.simulated("sm_90a")
def test_short_packed_sequences_with_nan_between(place):
    inputs, lengths = tensors(place, 40, 40, batch=1), place.numbers([[11, 3, 20]])
    options = {"is_causal": True, "query_lengths": lengths, "key_lengths": lengths}
    seen, kept = packed(place, [lengths.tolist()] * 2, (40, 40), after=0), [*range(11), *range(14, 34)]

    def spoilt(*inputs):
        poison = torch.full((40, 1), math.nan, dtype=inputs[0].dtype, device=place.device)
        poison[kept] = 0
        inputs = [torch.where(poison == 0, tensor, poison) for tensor in inputs]
        return ops.attention(*inputs, enable_gqa=True, **options)[:, :, kept]

    place.compare(spoilt, lambda *x: stock(*x, seen.to(place.device))[:, :, kept], *inputs)


def test_packed_sequences(place):
    lengths = [[130, 0, 1, 100], [5, 7, 9, 239]], [[130, 4, 1, 60], [0, 7, 200, 63]]
    given = {"query_lengths": place.numbers(lengths[0]), "key_lengths": place.numbers(lengths[1])}
    seen, inputs = packed(place, lengths, (260, 270), after=0), tensors(place, 260, 270)
    masked(place, inputs, seen, is_causal=True, **given)
    # The padding, and one sequence of each item.
    queries, keys = [[*range(130, 131), *range(231, 260)], range(12, 21)], [[134, *range(195, 270)], range(7, 207)]
    assert_isolated(place, inputs, queries, keys, is_causal=True, **given)


def test_padded_keys(place):
    seen = packed(place, ([[50], [50]], [[0], [131]]), (50, 200))
    inputs, options = tensors(place, 50, 200), {"key_lengths": place.numbers([0, 131], torch.int64)}
    masked(place, inputs, seen, **options)
    for side in 2**31 - 1, sys.maxsize:
        masked(place, inputs, seen, window_size=(side, side), **options)
    clean = both_passes(inputs, inputs[0], **options)
    for tensor in inputs[1:]:
        tensor[0], tensor[1, :, 131:] = math.inf, math.nan
    assert all(map(torch.equal, both_passes(inputs, inputs[0], **options), clean))


def test_a_value_that_is_seen_spoils_its_own_column_alone(place):
    inputs, options = tensors(place, 50, 200), {"key_lengths": place.numbers([200, 131], torch.int64)}
    inputs[2][:, :, 130, 7] = math.inf
    out = ops.attention(*inputs, enable_gqa=True, **options)
    assert (out[..., 7] == math.inf).all()
    assert out.isfinite().sum() == out.numel() - out[..., 7].numel()


def test_keys_after_the_last_causal_query_may_hold_anything(place):
    inputs = tensors(place, 70, 150)
    clean = both_passes(inputs, inputs[0], is_causal=True)
    inputs[1][:, :, 70:] = inputs[2][:, :, 70:] = math.nan
    assert all(map(torch.equal, both_passes(inputs, inputs[0], is_causal=True), clean))


def test_a_boolean_mask_with_a_fully_masked_row(place):
    seen = place.random(1, 1, 70, 140) > 0
    seen[0, 0, 5] = seen[..., 60:66] = False
    inputs = tensors(place, 70, 140)
    masked(place, inputs, seen, attn_mask=seen)
    assert_isolated(place, inputs, [[5]] * 2, [range(60, 66)] * 2, attn_mask=seen)


def test_an_additive_mask(place):
    bias = place.random(2, 1, 136)
    bias[0, 0, :130], bias[1, 0, 3] = -math.inf, torch.finfo(bias.dtype).min
    inputs = tensors(place, 70, 136)
    masked(place, inputs, bias, attn_mask=bias)
    bias = bias[:, None]  # for each item, where it was for each head
    clean = both_passes(inputs, inputs[0], attn_mask=bias)
    inputs[1][0, :, :130] = inputs[2][0, :, :130] = math.nan
    assert all(map(torch.equal, both_passes(inputs, inputs[0], attn_mask=bias), clean))


def plain(query, key, value, bias=0):
    """torch's own kernels are wrong for some of the cases below."""
    score = query.to(wide := torch.promote_types(query.dtype, torch.float32)) @ key.to(wide).mT / 8 + bias
    return score.softmax(-1).to(value.dtype) @ value


def test_rows_that_the_least_number_masks_wholly(place):
    least = torch.finfo(torch.bfloat16).min
    bias = torch.zeros(70, 136, dtype=torch.bfloat16, device=place.device)
    bias[:30], bias[20:30, 7], bias[30:, 100:], bias[69, 5] = least, least / 2, least, -least
    inputs = tensors(place, 70, 136)
    place.compare(lambda *x: ops.attention(*x, bias, enable_gqa=True), lambda *x: plain(*x, bias), *inputs)


@pytest.mark.parametrize("size", [2.0**7, 2.0**17, 2.0**50])
def test_huge_scores(place, size):
    """Whole numbers times a power of two make exact scores, and repeated keys make ties."""
    query, key, value = tensors(place, 200, 200)
    query, key = query.mul(2).round() * size, key.mul(2).round() * size
    key[:, :, 150:] = key[:, :, :50]
    bias = torch.full((200, 200), -math.inf, device=place.device).triu(1)
    place.compare(
        lambda *x: ops.attention(*x, is_causal=True, enable_gqa=True), lambda *x: plain(*x, bias), query, key, value
    )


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
