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

    Of a tile that is `fitted` along m or n, each call uses only so much that its last wave is full.
    """

    m: int
    n: int
    k: int
    stages: int
    threads: int
    parts: int = 1
    fitted: str = ""


class Costs(NamedTuple):
    """In nanoseconds, fitted to timings on an H200. They only have to rank the tiles."""

    step: int
    tile: int  # beside its steps
    launch: int
    split: int  # of the last wave, for its partial sums and its fix-up; 0 if it is never split
    exposed: int  # the percentage of the work, or of the traffic if that is shorter, that the other does not hide
    lowest: int = 0  # the side below which a fitted tile gets no quicker


_HOPPER = {
    Tiles(128, 256, 64, 4, 256): Costs(561, 1340, 2170, 9460, 31),
    Tiles(192, 192, 64, 4, 384): Costs(664, 1780, 1660, 10070, 27),
    Tiles(128, 128, 64, 6, 256): Costs(346, 880, 1230, 6950, 26),
    Tiles(64, 128, 64, 8, 128): Costs(198, 790, 990, 5010, 41),
    Tiles(64, 64, 128, 6, 128): Costs(322, 680, 1060, 4580, 11),
    Tiles(64, 64, 128, 3, 128, 2): Costs(406, 30, 2150, 0, 60),
    Tiles(16, 64, 128, 5, 128): Costs(262, 650, 1270, 4490, 14),
    Tiles(16, 64, 128, 5, 128, 2): Costs(246, 190, 1560, 0, 33),
}
_HOPPER_FITTED = {
    Tiles(128, 256, 64, 4, 256): Costs(605, 1370, 1950, 11440, 29),
    Tiles(192, 192, 64, 4, 384): Costs(716, 1650, 1690, 12420, 19),
    Tiles(256, 128, 64, 4, 256, fitted="m"): Costs(592, 2390, 1580, 0, 32, 164),
    Tiles(128, 128, 64, 6, 256, fitted="m"): Costs(358, 1400, 1570, 6540, 27, 92),
    Tiles(128, 64, 64, 8, 128, fitted="m"): Costs(210, 1100, 1110, 6450, 30, 117),
    Tiles(64, 128, 128, 4, 128): Costs(457, 750, 1910, 5910, 21),
    Tiles(64, 64, 128, 6, 128): Costs(307, 700, 790, 4400, 16),
    Tiles(64, 64, 128, 3, 128, 2): Costs(350, 50, 1910, 0, 76),
    Tiles(16, 64, 256, 5, 128, fitted="n"): Costs(298, 10, 2490, 0, 0, 47),
    Tiles(16, 64, 128, 5, 128, 2): Costs(224, 50, 1920, 0, 34),
    Tiles(16, 64, 128, 5, 128, 4): Costs(202, 50, 2590, 0, 38),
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
DIRECT = Tiles(32, 64, 64, 2, 128), Tiles(32, 32, 64, 2, 128)
"""For operands that TMA cannot load, in products too small to be worth a launch that pads them.

The first would spill if the rows of both ran along k.
"""

_MOST_DIRECT_STEPS = 1500  # of all tiles
_ENOUGH_BLOCKS = 56
_PACKING_ROWS = 24  # a CPU could multiply so many more while it loads and packs the right operand
_SMS_FOR_CLUSTERS = 120  # a cluster cannot span two of the chip's GPCs
_ELEMENTS_IN_A_NANOSECOND = 2100  # from memory
_WGMMA_ROWS, _NEVER = 64, 1 << 30
_STRIPS = {"m": 16, "n": 8}  # of which a fitted tile has a whole number
_MANY = 1 << 12  # tiles, with which the last wave no longer matters


def tiles_for(dtype: str, chip: str) -> tuple[Tiles, ...]:
    """The first suits large products."""
    return (FLOAT32_TILES if dtype == "float32" else TILES)[chip]


def choices(
    dtype: str, chip: str, sizes: tuple[Number, ...], splits: bool = True, fits: str = ""
) -> Iterator[tuple[Tiles, Number]]:
    """Each tile, with the condition under which it runs for a batch, m, n and k.

    The compiler `splits` last waves. A program that takes its `grid` and `place` from here `fits` tiles along "m",
    and along "n" too if the right operand's rows lie along k.
    """
    tiles, (batch, m, n, k) = tiles_for(dtype, chip), map(_wide, sizes)
    if chip in _COSTS:
        table = _HOPPER_FLOAT32 if dtype == "float32" else _HOPPER_FITTED if fits and chip == "hopper" else _COSTS[chip]
        table = {tile: costs for tile, costs in table.items() if tile.fitted in fits}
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
    """Whether its last wave may be shared out, which takes a second kernel to compile."""
    return _HOPPER_FITTED[tile].split > 0 if tile.fitted else tile not in DIRECT


def is_small(tile: Tiles, batch: Number, m: Number, n: Number, k: Number) -> Number:
    """Whether a `DIRECT` tile is quicker than padding."""
    counts = (T.min(T.ceildiv(size, side), _MANY) for size, side in zip((batch, m, n, k), (1, *tile), strict=False))
    return T.And(k <= 2 * tile.k, math.prod(counts) <= _MOST_DIRECT_STEPS)


def grid(tile: Tiles, batch: Number, m: Number, n: Number) -> tuple[Number, Number]:
    """How many tiles there are down and across. An even number down lets pairs of blocks share the right operand."""
    down, across = T.ceildiv(m, tile.m), T.ceildiv(n, tile.n)
    if tile.fitted == "m":
        half_filled = T.ceildiv(m, _STRIPS["m"]) * 2 // (tile.m // _STRIPS["m"])
        most, last = _filling(down, batch, across, half_filled), _last(m, "m")
        needed = last // (last // most + 1) + 1  # the fewest that are no taller than so many would be
        return T.min(T.ceildiv(needed, 2) * 2, most), across
    return down, _filling(across, batch, down, _last(n, "n") + 1) if tile.fitted else across


def _filling(least: Number, batch: Number, others: Number, most: Number) -> Number:
    """As many tiles along an axis as take no more waves than the `least`."""
    others = T.max(T.min(batch, _MANY) * T.min(others, _MANY), 1)
    waves = T.ceildiv(T.min(least, _MANY) * T.min(others, _MANY), SM_COUNT)
    return T.max(T.min(waves * SM_COUNT // others, most), T.max(least, 1))


def _last(size: Number, axis: str) -> Number:
    """The number of the last strip."""
    return T.max(size - 1, 0) // _STRIPS[axis]


def place(tile: Tiles, axis: str, size: Number, count: Number, number: Number) -> tuple[Number, Number]:
    """Where one of so many tiles starts along an axis, and its side. The longer come last, where the matrix ends."""
    side, strip, last = getattr(tile, axis), _STRIPS[axis], _last(size, axis)
    if tile.fitted != axis:
        return number * side, side
    long = T.min(last // count + 1, side // strip)
    short = count * long - last - 1  # how many have a strip less
    start, is_short = number * long - T.min(number, short), T.min(T.max(short - number, 0), 1)
    return T.max(start, 0) * strip, T.min(long - is_short, long) * strip


def _wide(size: Number) -> Number:
    return size if isinstance(size, int) else T.int64(size)


def _cpu_work(tile: Tiles, m: Number, n: Number) -> Number:
    return T.ceildiv(m, tile.m) * (tile.m + _PACKING_ROWS) * T.ceildiv(n, tile.n) * tile.n


def _duration(tile: Tiles, costs: Costs, sizes: tuple[Number, ...], splits: bool) -> Number:
    batch, m, n, k = sizes
    down, across = grid(tile, batch, m, n)
    count, each = batch * down * across, T.ceildiv(k, tile.k * tile.parts) * costs.step + costs.tile
    if axis := tile.fitted:
        size, tiles = (m, down) if axis == "m" else (n, across)
        each = each * T.max((_last(size, axis) // tiles + 1) * _STRIPS[axis], costs.lowest) // getattr(tile, axis)
    work = T.ceildiv(count, (SM_COUNT if tile.parts <= 2 else _SMS_FOR_CLUSTERS) // tile.parts) * each
    if splits and costs.split:
        parts = SM_COUNT // T.max(count % SM_COUNT, 1)
        work = T.min(work, count // SM_COUNT * each + each // parts + costs.split)
    traffic = batch * ((m + n) * k + m * n) // _ELEMENTS_IN_A_NANOSECOND
    duration = costs.launch + T.max(work, traffic) + T.min(work, traffic) * costs.exposed // 100
    if tile.fitted == "n":
        return duration + T.min(T.max(batch * m - tile.m, 0), 1) * _NEVER
    return duration + (m // (_WGMMA_ROWS + 1) * _NEVER if tile.m < _WGMMA_ROWS else 0)  # each band reads all weights
