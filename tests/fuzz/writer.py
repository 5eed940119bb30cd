"""The text of a random program as it grows, and what is in scope at its end.

Every target must give exactly the same result, so all values are whole numbers. Those of a small tile are at most
`SMALL` in size: every signed dtype holds them, and their products and sums are exact in any order. A wide tile holds
such sums, or any bits if its dtype is an integer, and is made small again before it is multiplied.
"""

import contextlib
import math
from dataclasses import dataclass

SMALL = 4
SCOPES = ("fragment", "shared")
SMALL_DTYPES = {"float32": 4, "int32": 3, "float16": 4, "bfloat16": 3, "int8": 1, "int16": 1, "int64": 1, "float64": 1}
WIDE_DTYPES = {"float32": 5, "int32": 4, "uint8": 1, "uint16": 1, "uint32": 1, "int64": 1}
_EVEN = (64, 32, 64, 16, 128, 48, 96, 8)


def is_float(dtype):
    return "float" in dtype


def listed(parts):
    return ", ".join(map(str, parts))


@dataclass(eq=False)
class Tile:
    """An on-chip buffer, or the box of one at `starts`. A start with no extent drops its dimension."""

    name: str
    scope: str
    dtype: str
    wide: bool
    starts: tuple
    extents: tuple
    whole: bool = True

    @property
    def shape(self):
        return tuple(extent for extent in self.extents if extent)

    def __str__(self):
        return self.name if self.whole else box(self.name, self.starts, self.extents)

    def at(self, *point):
        offsets = iter(point)
        parts = zip(self.starts, self.extents, strict=True)
        return f"{self.name}[{listed(plus(start, next(offsets)) if extent else start for start, extent in parts)}]"


def plus(left, right):
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    return right if left == 0 else left if right == 0 else f"{left} + {right}"


def times(index, factor):
    return index if factor == 1 else f"{index} * {factor}"


def box(name, starts, extents):
    parts = zip(starts, extents, strict=True)
    return f"{name}[{listed(f'{start} : {plus(start, extent)}' if extent else start for start, extent in parts)}]"


@dataclass(frozen=True)
class Index:
    """A run-time integer in range(count) that all threads of the block agree on."""

    text: str
    count: int

    def __str__(self):
        return self.text


class Writer:
    """`can` is what the targets can do, in the words of the conformance suite."""

    def __init__(self, choices, can):
        self.choices, self.can = choices, can
        self.pick, self.between, self.chance = choices.pick, choices.between, choices.chance
        self.weighted = choices.weighted
        self.tidy = not self.chance(35)  # whether sizes suit the tensor cores and TMA
        self.threads = self.pick(
            (*(128, 256) * 4, 128, 384) if self.tidy else (32, 64, 128, 96, 100, 160, 33, 192, 384, 1)
        )
        self.sizes = [self.pick(_EVEN[:5] if self.tidy and not self.chance(30) else _EVEN) for _ in range(3)]
        if not self.tidy:
            most = 5 if self.threads == 1 else 24 if self.threads < 96 else 40  # a simulator's time goes by registers
            self.sizes = [self.between(1, most) if self.chance(70) else min(size, most + 8) for size in self.sizes]
        self.thread = "thread"
        self.blocks, self.steps, self.scalars = [], [], []  # of `Index`
        self.tiles, self.unread = [], []
        self.parameters, self.inputs, self.dynamic, self.values = [], [], [], {}
        self.head, self.lines, self.depth = [], [], 0
        self.names = 0
        self.elements = 0  # of all tiles
        self.results = []  # the outputs of small tiles, which a later kernel may load
        self.reuse = 10  # the percent of loads that take a tensor which is there already
        self.may_leave = self.fits_at_once = False  # whether blocks may have returned; whether they all run at once

    def next_kernel(self):
        self.inputs, self.reuse, self.elements, self.may_leave = self.results[:], 70, 0, False
        self.head, self.lines, self.tiles, self.unread = [], [], [], []

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def write(self, *lines):
        self.lines += ["    " * self.depth + line for line in lines]

    @contextlib.contextmanager
    def indented(self, header):
        self.write(header)
        self.depth += 1
        count = len(self.lines)
        yield
        if len(self.lines) == count:
            self.write("pass")
        self.depth -= 1

    @property
    def indices(self):
        return [*self.steps[::-1], *self.blocks, *self.scalars]

    @property
    def is_full(self):
        return self.elements > 20_000 or len(self.lines) > 45

    def shape(self, rank=None):
        rank = rank or self.weighted({2: 14, 1: 5, 3: 1})
        shape = [self.pick(self.sizes) for _ in range(min(rank, 2))]
        if math.prod(shape) > 4096:
            shape[self.between(0, 1)] //= 2
        return (self.between(2, 3), shape[0], min(shape[1], 24)) if rank == 3 else tuple(shape)

    def dtype(self, wide):
        if not wide and "fp8" in self.can and self.chance(4):
            return self.pick(("float8_e4m3fn", "float8_e5m2"))
        return self.weighted(WIDE_DTYPES if wide else SMALL_DTYPES)

    def scalar(self, count):
        """A new integer parameter."""
        name = self.name("n")
        self.parameters.append(f"{name}: T.int32")
        self.values[name] = self.between(0, count - 1)
        return Index(name, count)

    def tensor(self, stem, shape, dtype):
        """A new global tensor. Some have dynamic sizes, and some have gaps between their rows."""
        name, shape = self.name(stem), list(shape)
        if len(shape) == 2 and self.chance(4):
            strides = (1, shape[0]) if self.chance(25) else (shape[1] + self.pick((8, 16, 3)), 1)
            self.parameters.append(f"{name}: T.StridedTensor({tuple(shape)}, {strides}, T.{dtype})")
            return name
        if self.chance(6):
            dim, size = self.between(0, len(shape) - 1), self.name("size")
            self.dynamic.append(size)
            self.values[size], shape[dim] = shape[dim], size
        self.parameters.append(f"{name}: T.Tensor(({listed(shape)}{',' * (len(shape) == 1)}), T.{dtype})")
        return name

    def allocate(self, shape, dtype, scope, wide, sliced=8):
        """A new tile with no values, and the part of it that has `shape`: all of it, but for `sliced` percent."""
        name, starts, extents, full = self.name(scope[0]), [0] * len(shape), list(shape), list(shape)
        if self.chance(sliced):
            dim = self.between(0, len(shape))
            if dim == len(shape):
                starts, extents, full = [self.position(2), *starts], [None, *extents], [2, *full]
            else:
                spare = self.pick((8, 16, shape[dim], 1, 3))
                starts[dim] = times(self.position(2), spare)
                full[dim] += spare
        self.write(f"{name} = T.alloc_{scope}({tuple(full)}, T.{dtype})")
        if len(full) == 2 and self.chance(3):
            self.write(f"T.annotate_layout({{{name}: {self._layout(scope, *full)}}})")
        self.elements += math.prod(full)
        whole = Tile(name, scope, dtype, wide, (0,) * len(full), tuple(full))
        part = Tile(name, scope, dtype, wide, tuple(starts), tuple(extents), whole=False)
        return whole, whole if tuple(full) == tuple(shape) else part

    def _layout(self, scope, rows, columns):
        if scope == "shared":
            place = self.pick((f"i * {columns + 8} + j", f"i * {columns + 1} + j", f"j * {rows} + i"))
            return f"T.Layout({rows, columns}, lambda i, j: {place})"
        flat = self.pick((f"(i * {columns} + j)", f"(j * {rows} + i)"))
        place = f"({flat} % {self.threads}, {flat} // {self.threads})"
        return f"T.Fragment({rows, columns}, forward_fn=lambda i, j: {place})"

    def position(self, count):
        """A number in range(count), known at compile time or not."""
        if self.indices and count > 1 and self.chance(40):
            index = self.pick(self.indices)
            return index.text if index.count <= count else f"({index} % {count})"
        return self.between(0, min(count, 256) - 1)

    def wrote(self, tile):
        if all(tile.name != other.name for other in self.unread):
            self.unread.append(tile)

    def read(self, tile):
        """A tile that nothing reads after its last write becomes an output, and so do some others."""
        if not self.chance(25):
            self.unread = [other for other in self.unread if other.name != tile.name]
        return tile
