"""Choosing tiles for the linear layers of `programs.linear`. The times are an H200's."""

from functools import cache

from smalti.ops.programs.common import SM_COUNT
from smalti.ops.programs.dots import FEW_ROWS
from smalti.ops.programs.formats import SPAN
from smalti.ops.programs.linear import Layer, Tiles
from smalti.runtime import dtypes
from smalti.runtime.operators import dynamo_is_tracing

_COUNTS, _MANY = (1, 4, 8, 16, 32, 64, 128, 256, 512), 4096
_FEW = 16  # tokens
_RING_BYTES = {"hopper": 100 << 10, "gpu": 88 << 10}  # on Hopper, the other half of an SM is for the next kernel
_WHOLE_SM, _MOST_HELD = 224 << 10, 16 << 10
_HALF_AN_SM, _IN_FLIGHT, _LONG_STREAM = 110 << 10, 64 << 10, 200 << 10  # bytes of a ring, of its weights, of a block's
_ENOUGH_BLOCKS, _MANY_SPANS = 96, 16
_SMS_FOR_CLUSTERS = 118  # of more than two blocks, which cannot use the SMs that a GPC has left over
_NANOSECONDS_TO_SUM = {1: 0, 2: 500, 4: 1100}  # by the blocks of a cluster
_STREAMED, _STREAMED_BY_AN_SM, _LOADED_BY_AN_SM = 4400, 50, 90  # bytes in a nanosecond: from memory, and with L2's too
_MULTIPLIED_BY_AN_SM = 3700  # in a nanosecond
_CPU_TOKEN_ELEMENTS = 16384  # that stay in the first-level cache
_NANOSECONDS = {32: (25, 2500), 64: (30, 3000), 128: (46, 5500), 256: (75, 8000)}
"""By a tile's tokens: for an SM to multiply by 1024 weights, and to begin and end a block."""

_BYTES_IN_A_NANOSECOND = 110  # from L2 to one SM


def rounded_count(tokens: int) -> int:
    """One of a few, so that few kernels are compiled. Only comparisons, on which torch.compile can guard."""
    for count in _COUNTS:
        if tokens <= count:
            return count
    return _MANY


def tiles_for(layer: Layer, count: int, bands: int = 1) -> Tiles:
    """For about so many `bands` of a `rounded_count` of tokens. With a routing, the count alone settles a tile's."""
    return (_tiles if dynamo_is_tracing() else _known_tiles)(layer, count, bands)


def _tiles(layer: Layer, count: int, bands: int) -> Tiles:
    rows = sum(layer.sizes) * bands
    if layer.chip == "cpu":
        return _for_cpu(layer, count)
    if layer.chip != "hopper" or layer.dtype == "float32":
        return _streaming(layer, min(count, 64), rows, 16)
    tallest = 256 if count < _FEW else 192
    if count <= 64 and not (layer.form or layer.routing) and rows <= SM_COUNT * tallest:
        return _balanced(layer, count, tallest)
    if count <= _FEW:
        return _widening(layer, count, rows) if layer.form else _streaming(layer, count, rows, 128)
    sizes = [min(count, 128)] if layer.routing else [size for size in _NANOSECONDS if count // 4 <= size <= count]
    widest = 128 if layer.form and layer.form.name == "fp8" else 256  # or there is no room for three stages
    options = [
        (height, min(tokens, widest), splits)
        for tokens in sizes or [widest]
        for height in ((128, 64) if tokens <= 128 else (128,))
        for splits in ((1,) if layer.routing or layer.k < 8 * SPAN or tokens > 128 else (1, 2))
    ]
    costs = [_nanoseconds(layer, rows, count, *option) for option in options]
    height, tokens, splits = options[costs.index(min(costs))]
    depth = (SPAN if layer.form else 64) * (2 if height == 64 and tokens <= 64 else 1)
    return _with_ring(layer, Tiles(height, tokens, 1, depth, 0, 2 * height, splits), _WHOLE_SM, 4)


_known_tiles = cache(_tiles)


def _for_cpu(layer: Layer, count: int) -> Tiles:
    if not layer.form and count < _FEW:  # long runs stream best
        steps = -(-layer.k * count // _CPU_TOKEN_ELEMENTS)
        return Tiles(32, count, 1, layer.k if layer.k % (32 * steps) else layer.k // steps, 0)
    is_narrow, unit = count <= FEW_ROWS, SPAN if layer.form else 64
    steps = -(-layer.k // (1024 if is_narrow else 256))
    height = 8 if is_narrow else 96 if count < (128 if layer.form else 32) else 192
    return Tiles(height, min(count, 128 if layer.form else 64), 1, -(-layer.k // (steps * unit)) * unit, 0)


def _nanoseconds(layer: Layer, rows: int, count: int, height: int, tokens: int, splits: int) -> float:
    blocks, (arithmetic, fixed) = -(-rows // height) * -(-count // tokens) * splits, _NANOSECONDS[tokens]
    if layer.form and height == 64:  # a lone warpgroup widens and multiplies in turn
        arithmetic += 12
    moving = 1024 * (_weight_bytes(layer) + 2 * tokens / height) / _BYTES_IN_A_NANOSECOND
    return -(-blocks // SM_COUNT) * (fixed + height * layer.k / splits / 1024 * max(arithmetic, moving))


def _balanced(layer: Layer, count: int, tallest: int) -> Tiles:
    """One SM streams little more than its share of memory's speed, so each should have a block, and only one.

    mma.sync allows the heights between wgmma's.
    """
    options = [
        Tiles(height, tokens, folds, SPAN, 0, 2 * height, splits, by_warps=height % 64 > 0)
        for tokens in ((64, 32) if count == 64 else (count,))
        for folds in (1, 2, 4, 8)
        for height in range(32, tallest + 1, 16)
        for splits in _NANOSECONDS_TO_SUM
        if tokens * folds <= (16 if height % 64 else 128) and (folds == 1 or layer.k % (16 * folds) == 0)
    ]
    tile = min(options, key=lambda each: _streaming_nanoseconds(layer, count, each))
    half, steps = _with_ring(layer, tile, _HALF_AN_SM, 8), layer.k // (tile.folds * tile.splits * SPAN)
    step_bytes = 2 * tile.height * SPAN
    if steps * step_bytes < _LONG_STREAM and half.stages >= min(steps, max(3, _IN_FLIGHT / step_bytes)):
        return half
    depth = SPAN if 3 * _stage_bytes(layer, tile) + tile.inbox_bytes <= _WHOLE_SM else SPAN // 2
    return _with_ring(layer, tile._replace(depth=depth), _WHOLE_SM, 10)


def _streaming_nanoseconds(layer: Layer, count: int, tile: Tiles) -> float:
    sides = 2 if len(layer.sizes) == 2 else 1  # a gated pair
    rows, width = tile.height // tile.folds // sides, tile.tokens * tile.folds
    blocks = sum(-(-size // rows) for size in layer.sizes) * tile.splits * (count // tile.tokens) // sides
    length = -(-layer.k // (tile.folds * tile.splits * tile.depth)) * tile.depth
    waves = -(-blocks // (SM_COUNT if tile.splits <= 2 else _SMS_FOR_CLUSTERS))
    weights, tokens = 2 * waves * length * tile.height, 2 * waves * length * max(width, 8)  # the bytes of one SM
    streaming = weights / min(_STREAMED_BY_AN_SM, tile.height * 1.1)  # or as fast as its few warps multiply
    own = max(streaming, (weights + tokens) / _LOADED_BY_AN_SM, weights / 2 * width / _MULTIPLIED_BY_AN_SM)
    whole = 2 * sum(layer.sizes) * layer.k / _STREAMED
    fixed = _NANOSECONDS_TO_SUM[tile.splits] + 1000 * (waves - 1) + tile.height * (2 + width / 32) + 50 * tile.by_warps
    return max(own, whole) + 0.15 * own + tokens / 1000 + fixed  # the small terms settle ties


def _streaming(layer: Layer, tokens: int, rows: int, widest: int) -> Tiles:
    """Memory is the limit, and one block on each SM can reach it."""
    element, folds = dtypes.numpy_dtype(layer.dtype).itemsize, 1
    while rows * folds < 64 * _ENOUGH_BLOCKS and tokens * folds < widest and _can_fold(layer, 2 * folds):
        folds *= 2
    tile, room = Tiles(64, tokens, folds, SPAN if layer.form else 128 // element, 0), _room(layer, rows * folds // 64)
    room *= 2 if widest > 16 and tokens * folds >= 64 else 1
    if 6 * _stage_bytes(layer, tile) <= room and layer.k // folds % (2 * tile.depth) == 0:
        tile = tile._replace(depth=2 * tile.depth)
    return _with_ring(layer, tile, room, 8, 3)


def _widening(layer: Layer, tokens: int, rows: int) -> Tiles:
    """Instructions are the limit, so each SM needs two blocks. Folds are free until the gemm is 8 wide."""
    enough, folds, splits = 2 * _ENOUGH_BLOCKS, 1, 1
    while rows * folds <= 128 * enough and tokens * folds < 8 and _can_fold(layer, 2 * folds):
        folds *= 2
    by_warps = tokens * folds <= 8 and rows * folds >= 64 * enough
    if rows * folds < 64 * enough and not layer.routing and layer.k // folds >= 8 * SPAN:
        splits = 2
    while tokens * folds < 32 and _can_fold(layer, 2 * folds):
        is_long = layer.k // (2 * folds * splits) >= _MANY_SPANS * SPAN
        if rows * folds * splits > 64 * (SM_COUNT if is_long else _ENOUGH_BLOCKS):
            break
        folds *= 2
    if splits == 2 and rows * folds * splits <= 64 * _SMS_FOR_CLUSTERS and layer.k // folds >= 2 * _MANY_SPANS * SPAN:
        splits = 4
    spans, width, stacked = layer.k // (folds * splits * SPAN), tokens * folds, rows * folds * splits
    is_wide = width > 16 and stacked >= 64 * enough and spans >= _MANY_SPANS  # the tokens would be most of the loads
    height = 128 if is_wide or rows * folds >= 128 * enough else 64
    if width == 16 and height == 128 and not layer.routing:
        height = next((each for each in (128, 160, 192) if stacked <= each * 2 * SM_COUNT), height)
    on_an_sm = -(-stacked // (height * SM_COUNT))
    by_warps = by_warps or (width <= 16 and on_an_sm == 2 and not layer.routing)
    threads = max(height, 128) if by_warps else 2 * height
    tile = Tiles(height, tokens, folds, SPAN, 0, threads, splits, by_warps, late=True)
    if _weight_bytes(layer) >= 1 or spans < 2:
        depth, stages = SPAN, 3
    elif height == 128 and on_an_sm == 2 and spans <= 4 and not layer.routing:
        depth, stages = SPAN, 4
    elif height == 128 and on_an_sm == 2 and folds == 1 and spans >= _MANY_SPANS and spans % 4 == 0:
        depth, stages = 4 * SPAN, 2
    else:
        depth, stages = 2 * SPAN, 4 if on_an_sm == 1 and width <= 16 else 3
    return _with_ring(layer, tile._replace(depth=depth), _RING_BYTES["hopper"] // 2, stages, stages)


def _can_fold(layer: Layer, folds: int) -> bool:
    return folds <= 8 and layer.k % (folds * (SPAN if layer.form else 64)) == 0


def _room(layer: Layer, blocks: int) -> int:
    return _RING_BYTES[layer.chip] // min(max(-(-blocks // SM_COUNT), 1), 4)


def _weight_bytes(layer: Layer) -> float:
    return 4 / layer.form.codes_in_word if layer.form else dtypes.numpy_dtype(layer.dtype).itemsize


def _stage_bytes(layer: Layer, tile: Tiles) -> int:
    token_bytes = max(8, tile.tokens * tile.folds) * dtypes.numpy_dtype(layer.dtype).itemsize
    return int(tile.depth * (tile.height * _weight_bytes(layer) + token_bytes))


def _with_ring(layer: Layer, tile: Tiles, room: int, most: int, least: int = 2) -> Tiles:
    """With as many stages as have room and work, and with its scales in shared memory if they are few."""
    is_whole, room = room == _WHOLE_SM, room - tile.inbox_bytes
    steps = -(-layer.k // (tile.folds * tile.splits * tile.depth)) * (layer.choices if layer.routing == "summed" else 1)
    stages = min(max(room // _stage_bytes(layer, tile), least), max(steps, 2), most)
    if not layer.form:
        return tile._replace(stages=stages)
    group_bytes = dtypes.numpy_dtype(layer.form.scale_dtype).itemsize + layer.form.has_zeros
    held = tile.height // tile.folds * -(-layer.k // layer.form.group) * group_bytes
    spare = room - stages * _stage_bytes(layer, tile)
    return tile._replace(stages=stages, holds_scales=held <= (spare if is_whole else max(spare, _MOST_HELD)))
