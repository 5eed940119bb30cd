"""Attention of new tokens over a paged cache."""

import math
from typing import Any

from smalti.errors import ArgumentError
from smalti.ops import arrays, autocast
from smalti.ops.arrays import FLOATS, INDICES, Array, checked, dense, mismatch, rowwise
from smalti.ops.eager import operation
from smalti.ops.gradients import without_gradient
from smalti.ops.programs import decoding
from smalti.ops.programs.form import LONGEST
from smalti.ops.sequences import WIDEST_HEAD, scale_of

_NAME = "decode_attention"
_FP8 = ("float8_e4m3fn", "float8_e5m2")
_WIDEST_LATENT_KEY, _WIDEST_LATENT_VALUE = 576, 512


@operation
def decode_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    page_table: Array,
    lengths: Array,
    *,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    key_scale: Array = None,
    value_scale: Array = None,
    value_width: int | None = None,
    return_lse: bool = False,
) -> Any:
    """The newest tokens of each sequence attend, causally, to the first lengths[item] tokens of its pages.

    `query` is [batch, heads, width] or [batch, tokens, heads, width], the caches [pages, page size, key heads, width],
    and `page_table` [batch, most pages]. What a query does not see may hold anything. With no `value_cache`, a value is
    the first `value_width` elements of its key, as in MLA. The scales multiply fp8 caches.
    """
    (query,) = autocast.narrowed(query)
    dtype = checked(_NAME, FLOATS, query=query)
    cache_dtype = checked(_NAME, (*FLOATS, *_FP8), key_cache=key_cache)
    if cache_dtype not in _FP8:
        query, key_cache, value_cache = autocast.narrowed(query, key_cache, value_cache)
        cache_dtype = checked(_NAME, FLOATS, query=query, key_cache=key_cache)
    checked(_NAME, (*FLOATS, *_FP8), "value_cache", key_cache=key_cache, value_cache=value_cache)
    checked(_NAME, INDICES, page_table=page_table)
    checked(_NAME, INDICES, lengths=lengths)
    value_width = _value_width(query, key_cache, value_cache, value_width)
    batch, (heads, width), (page, shared) = query.shape[0], query.shape[-2:], key_cache.shape[1:3]
    if page_table.ndim != 2 or page_table.shape[0] != batch or tuple(lengths.shape) != (batch,):
        wanted = f"page_table must be [{batch}, most pages] and lengths [{batch}]"
        raise mismatch(_NAME, wanted, page_table=page_table, lengths=lengths)
    if cache_dtype not in _FP8 and not (key_scale is None and value_scale is None):
        raise ArgumentError(f"{_NAME}: key_scale and value_scale are for fp8 caches, but key_cache is {cache_dtype}")
    value_scale = key_scale if value_cache is None and value_scale is None else value_scale
    scales = *_cache_scale("key_scale", key_scale, shared), *_cache_scale("value_scale", value_scale, shared)
    queries = query if query.ndim == 4 else query[:, None]
    form = decoding.Form(
        *(dtype, cache_dtype, arrays.chip(query), arrays.precision(query), heads // shared, queries.shape[1]),
        *(width, value_width, page, scale_of(scale, width), _window(window_size), value_cache is None),
        is_few=bool(batch <= decoding.FEW),
    )
    table, lengths = arrays.indices(page_table, query), arrays.indices(lengths, query)
    indexing = arrays.dtype_name(table.dtype), arrays.dtype_name(lengths.dtype)
    kernel = decoding.decode(form, *indexing, (scales[1] is not None, scales[3] is not None), bool(return_lse))
    caches = rowwise(key_cache), None if value_cache is None else rowwise(value_cache)
    out, log_sum = kernel(dense(queries), *caches, table, lengths, *scales)
    without_gradient(_NAME, out)
    out = out if query.ndim == 4 else out[:, 0]
    return (out, log_sum if query.ndim == 4 else log_sum[:, 0]) if return_lse else out


def _value_width(query: Array, key_cache: Array, value_cache: Array, given: int | None) -> int:
    named = {"query": query, "key_cache": key_cache, "value_cache": value_cache}
    values = key_cache if value_cache is None else value_cache
    if query.ndim not in (3, 4) or (key_cache.ndim, values.ndim) != (4, 4) or values.shape[:3] != key_cache.shape[:3]:
        wanted = "query must be [batch, (tokens,) heads, width], and both caches [pages, page size, key heads, width]"
        raise mismatch(_NAME, wanted, **named)
    if (value_cache is None) == (given is None):
        raise ArgumentError(f"{_NAME}: give either value_cache, or value_width if the values are a part of the keys")
    (heads, width), (_, page, shared, depth) = query.shape[-2:], key_cache.shape
    widest = _WIDEST_LATENT_KEY if value_cache is None else WIDEST_HEAD
    if width != depth or not (0 < width <= widest and page and shared and math.prod(query.shape[1:])) or heads % shared:
        wanted = (
            f"query and key_cache must have one width of at most {widest}, and the caches' heads must divide query's"
        )
        raise mismatch(_NAME, wanted, **named)
    found = values.shape[3] if given is None else arrays.whole(_NAME, "value_width", given)
    most = min(width, _WIDEST_LATENT_VALUE) if value_cache is None else WIDEST_HEAD
    if not 0 < found <= most:
        raise ArgumentError(f"{_NAME}: a value must be from 1 to {most} wide, not {found}")
    return int(found)


def _window(window_size: tuple[int, int]) -> int:
    before, after = [
        arrays.whole(_NAME, "each side of window_size", side) for side in arrays.pair(_NAME, "window_size", window_size)
    ]
    if before < -1 or after not in (-1, 0):
        raise ArgumentError(f"{_NAME}: window_size must be (before, 0), where -1 is no limit, not {window_size!r}")
    return min(before, LONGEST)


def _cache_scale(name: str, scale: Array, heads: int) -> tuple[float, Array]:
    """As a number, or else as an array with one for each head."""
    if scale is None or isinstance(scale, int | float):
        return 1.0 if scale is None else float(scale), None
    checked(_NAME, ("float32",), **{name: scale})
    if tuple(scale.shape) not in ((), (1,), (heads,)):
        raise mismatch(_NAME, f"{name} must be a number, or [{heads}]", **{name: scale})
    return 1.0, dense(arrays.library(scale).broadcast_to(scale, (heads,)))
