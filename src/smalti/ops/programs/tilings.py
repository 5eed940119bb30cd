"""The tiles of a matrix product, and the model of waves and traffic by which each call chooses one.

A program holds a kernel for each tile, and the launcher works out the costs, so no size needs another compilation.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import smalti.language as T
from smalti.ops.programs.common import SM_COUNT, Number, cheapest


class Tiles(NamedTuple):
    """The `parts` blocks of a cluster share one tile's steps along k.

    Of a tile that `is_fitted`, each call uses only so many rows that its last wave is full.
    """

    m: int
    n: int
    k: int
    stages: int
    threads: int
    parts: int = 1
    is_fitted: bool = False


class Costs(NamedTuple):
    """In nanoseconds, fitted to timings on an H200. They only have to rank the tiles."""

    step: int
    tile: int  # beside its steps
    launch: int
    split: int  # of the last wave, for its partial sums and its fix-up; 0 if it is never split
    exposed: int  # the percentage of the work, or of the traffic if that is shorter, that the other does not hide
    lowest: int = 0  # the rows below which a fitted tile gets no quicker


_HOPPER = {
    Tiles(128, 256, 64, 4, 256): Costs(568, 1300, 2450, 11870, 31),
    Tiles(192, 192, 64, 4, 384): Costs(666, 1640, 1950, 11350, 33),
    Tiles(128, 128, 64, 6, 256): Costs(340, 950, 1260, 7270, 27),
    Tiles(64, 128, 64, 8, 128): Costs(206, 680, 1270, 8120, 34),
    Tiles(64, 64, 128, 6, 128): Costs(310, 700, 1280, 4280, 16),
    Tiles(64, 64, 128, 3, 128, 2): Costs(372, 60, 2410, 0, 60),
    Tiles(16, 64, 128, 5, 128): Costs(290, 250, 1240, 4760, 11),
    Tiles(16, 64, 256, 5, 128, 2): Costs(257, 140, 2390, 0, 49),
}
_HOPPER_FITTED = {
    Tiles(128, 256, 64, 4, 256): Costs(581, 1190, 2200, 11120, 28),
    Tiles(256, 128, 64, 4, 256, is_fitted=True): Costs(567, 2250, 1780, 0, 31, 160),
    Tiles(128, 128, 64, 6, 256, is_fitted=True): Costs(343, 1510, 1460, 6100, 24, 100),
    Tiles(128, 64, 64, 8, 128, is_fitted=True): Costs(208, 1110, 1070, 6230, 28, 116),
    Tiles(64, 128, 128, 4, 128): Costs(431, 650, 1800, 5960, 28),
    Tiles(64, 64, 128, 6, 128): Costs(310, 730, 1110, 5810, 5),
    Tiles(64, 64, 128, 3, 128, 2): Costs(352, 0, 2290, 0, 90),
    Tiles(16, 64, 128, 5, 128): Costs(282, 340, 590, 4630, 18),
    Tiles(16, 64, 256, 5, 128, 2): Costs(289, 90, 1800, 0, 51),
    Tiles(16, 64, 128, 5, 128, 4): Costs(240, 1220, 1040, 0, 25),
}
_HOPPER_FLOAT32 = {
    Tiles(128, 128, 32, 5, 256): Costs(2793, 2170, 3330, 3320, 42),
    Tiles(64, 64, 32, 3, 128): Costs(856, 420, 1770, 2200, 45),
}
_COSTS = {
    "hopper": _HOPPER,
    "blackwell": {tile: costs for tile, costs in _HOPPER.items() if tile.m != 192},  # too large for tensor memory
}
TILES = {
    **{chip: tuple(table) for chip, table in _COSTS.items()},
    "gpu": (Tiles(128, 128, 32, 3, 256), Tiles(16, 32, 128, 4, 128)),
    "cpu": (Tiles(132, 128, 192, 0, 128), Tiles(36, 64, 192, 0, 128), Tiles(12, 64, 192, 0, 128)),
}
FLOAT32_TILES = {
    **dict.fromkeys(_COSTS, tuple(_HOPPER_FLOAT32)),
    "gpu": (Tiles(64, 128, 32, 2, 256),),
    "cpu": TILES["cpu"],
}
DIRECT = Tiles(32, 64, 64, 2, 128)
"""For operands that TMA cannot load, in products too small to be worth a launch that pads them."""

_MOST_DIRECT_STEPS = 1500  # of all tiles
_ENOUGH_BLOCKS = 56
_PACKING_ROWS = 24  # a CPU could multiply so many more while it loads and packs the right operand
_SMS_FOR_CLUSTERS = 120  # a cluster cannot span two of the chip's GPCs
_ELEMENTS_IN_A_NANOSECOND = 2100  # from memory
_WGMMA_ROWS, _STRIP, _NEVER = 64, 16, 1 << 20
_MANY = 1 << 12  # tiles, with which the last wave no longer matters


def tiles_for(dtype: str, chip: str) -> tuple[Tiles, ...]:
    """The first suits large products."""
    return (FLOAT32_TILES if dtype == "float32" else TILES)[chip]


def choices(
    dtype: str, chip: str, sizes: tuple[Number, ...], splits: bool = True, fits: bool = False
) -> Iterator[tuple[Tiles, Number]]:
    """Each tile, with the condition under which it runs for a batch, m, n and k.

    The compiler `splits` last waves. A program `fits` tiles if it asks `bands` and `band` which rows a block has.
    """
    tiles, (batch, m, n, k) = tiles_for(dtype, chip), map(_wide, sizes)
    if chip in _COSTS:
        table = _HOPPER_FLOAT32 if dtype == "float32" else _HOPPER_FITTED if fits and chip == "hopper" else _COSTS[chip]
        durations = (_duration(tile, costs, (batch, m, n, k), splits) for tile, costs in table.items())
        tiles, best = tuple(table), cheapest(dict(enumerate(durations)))
    elif chip == "cpu":
        best = cheapest({at: _cpu_work(tile, m, n) for at, tile in enumerate(tiles)})
    else:  # the first if it is half filled, and gives enough blocks
        blocks = batch * T.ceildiv(m, tiles[0].m) * T.ceildiv(n, tiles[0].n)
        suits = T.And(2 * m > tiles[0].m, blocks >= _ENOUGH_BLOCKS)
        best = T.if_then_else(suits, 0, len(tiles) - 1)
    return ((tile, best == number) for number, tile in enumerate(tiles))


def is_ever_split(tile: Tiles) -> bool:
    return _HOPPER_FITTED[tile].split > 0 if tile.is_fitted else tile != DIRECT


def is_small(batch: Number, m: Number, n: Number, k: Number) -> Number:
    counts = (T.min(T.ceildiv(size, side), _MANY) for size, side in zip((batch, m, n, k), (1, *DIRECT), strict=False))
    return T.And(k <= 2 * DIRECT.k, math.prod(counts) <= _MOST_DIRECT_STEPS)


def bands(tile: Tiles, batch: Number, m: Number, n: Number) -> Number:
    """Among how many tiles the rows are shared. An even number lets pairs of blocks share the right operand."""
    least = T.ceildiv(m, tile.m)
    if not tile.is_fitted:
        return least
    last, across = T.max(m - 1, 0) // _STRIP, T.max(T.min(batch, _MANY) * T.min(T.ceildiv(n, tile.n), _MANY), 1)
    filling = T.ceildiv(T.min(least, _MANY) * T.min(across, _MANY), SM_COUNT) * SM_COUNT // across
    most = T.max(T.min(filling, 2 * (last + 1) // (tile.m // _STRIP)), T.max(least, 1))
    needed = last // (last // most + 1) + 1
    return T.min(T.ceildiv(needed, 2) * 2, most)


def band(tile: Tiles, m: Number, count: Number, number: Number) -> tuple[Number, Number]:
    """Where one of so many tiles starts, and its rows. Those with a strip more come last, where the matrix ends."""
    if not tile.is_fitted:
        return number * tile.m, tile.m
    last = T.max(m - 1, 0) // _STRIP
    tall = T.min(last // count + 1, tile.m // _STRIP)
    short = count * tall - last - 1  # how many
    start = number * tall - T.min(number, short)
    return T.max(start, 0) * _STRIP, T.min(tall - T.min(T.max(short - number, 0), 1), tall) * _STRIP


def _wide(size: Number) -> Number:
    return size if isinstance(size, int) else T.int64(size)


def _cpu_work(tile: Tiles, m: Number, n: Number) -> Number:
    return T.ceildiv(m, tile.m) * (tile.m + _PACKING_ROWS) * T.ceildiv(n, tile.n) * tile.n


def _duration(tile: Tiles, costs: Costs, sizes: tuple[Number, ...], splits: bool) -> Number:
    batch, m, n, k = sizes
    down = bands(tile, batch, m, n)
    count = batch * down * T.ceildiv(n, tile.n)
    each = T.ceildiv(k, tile.k * tile.parts) * costs.step + costs.tile
    if tile.is_fitted:
        each = each * T.max(T.ceildiv(m, T.max(down, 1) * _STRIP) * _STRIP, costs.lowest) // tile.m
    work = T.ceildiv(count, (SM_COUNT if tile.parts <= 2 else _SMS_FOR_CLUSTERS) // tile.parts) * each
    if splits and costs.split:
        parts = SM_COUNT // T.max(count % SM_COUNT, 1)
        work = T.min(work, count // SM_COUNT * each + each // parts + costs.split)
    traffic = batch * ((m + n) * k + m * n) // _ELEMENTS_IN_A_NANOSECOND
    duration = costs.launch + T.max(work, traffic) + T.min(work, traffic) * costs.exposed // 100
    return duration + (m // (2 * tile.m + 1) * _NEVER if tile.m < _WGMMA_ROWS else 0)  # each band reads all weights
