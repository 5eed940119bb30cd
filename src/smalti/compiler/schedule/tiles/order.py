"""The order of the tiles: from a tile's number to its index along each axis of the user's grid."""

from collections.abc import Iterator
from dataclasses import dataclass

from smalti import ir
from smalti.compiler.schedule.slices import Slicer
from smalti.ir import Expr, Statement, Var, index, values, walk

MOST_BLOCKS = (1 << 31) - 2
PAIR = 2
_NEVER = index.lift(0)
_TYPICAL_SIZE = 4096  # stands for a dynamic size in guesses


@dataclass(frozen=True, slots=True)
class TileOrder:
    """With a `paired` axis, tiles 2n and 2n + 1 are neighbours along it.

    If its length is odd, the tiles of its last line come at the end, in pairs that are no such neighbours. If the
    number of all tiles is odd too, the last pair is filled up with a tile that is not `real`.

        0  2  4      a grid of 3 x 3, paired along its second axis
        1  3  5
        6  7  8  (9)

    In a launch that is `turned`, the first two axes change places.
    """

    grid: tuple[Expr, ...]
    panel: tuple[int, str] | None = None
    backwards: tuple[int, ...] = ()  # the axes along which the last tiles go first
    paired: int | None = None
    turned: Expr = _NEVER  # 0 or 1

    @property
    def _extents(self) -> list[Expr]:
        if self.turned.high == 0:
            return list(self.grid)
        first, second = map(_narrow, self.grid[:2])
        sides = (first, second), (second, first)
        return [*(_narrow(own + (other - own) * self.turned) for own, other in sides), *self.grid[2:]]

    @property
    def cluster(self) -> int:
        return 1 if self.paired is None else PAIR

    @property
    def tiles(self) -> Expr:
        return index.product(index.maximum(extent, 0) for extent in self.grid)

    @property
    def units(self) -> Expr:
        """How many clusters' worth of tiles there are."""
        return index.ceildiv(index.minimum(self.tiles, MOST_BLOCKS), self.cluster)

    def is_real(self, tile: Expr) -> Expr:
        return ir.TRUE if index.is_multiple(self.tiles, self.cluster) else values.less(tile, self.tiles)

    def has_neighbour(self, tile: Expr) -> Expr:
        """Whether the other tile of its pair differs from it only along the paired axis."""
        assert self.paired is not None
        return (
            ir.TRUE if index.is_multiple(self._extents[self.paired], PAIR) else values.less(tile, self._in_full_pairs())
        )

    def _others(self) -> list[Expr]:
        return [_narrow(extent) for axis, extent in enumerate(self._extents) if axis != self.paired]

    def _in_full_pairs(self) -> Expr:
        assert self.paired is not None
        return index.minimum(self._extents[self.paired] // PAIR * PAIR * index.product(self._others()), MOST_BLOCKS)

    def naming(self, blocks: tuple[Var, ...], tile: Expr) -> Iterator[Statement]:
        """Bind the user's block indices to those of a tile."""
        indices = self._indices(tile)
        if self.turned.high:
            first, second = (Var.holding(name, at) for name, at in zip(("first", "second"), indices, strict=False))
            yield from map(ir.Let, (first, second), indices)
            sides = (second, first), (first, second)
            indices[:2] = (values.select(values.less(0, self.turned), *each) for each in sides)
        for axis, (block, at) in enumerate(zip(blocks, indices, strict=True)):
            yield ir.Let(block, values.cast(self.grid[axis] - 1 - at if axis in self.backwards else at, block.dtype))

    def _indices(self, tile: Expr) -> list[Expr]:
        grid = [_narrow(extent // PAIR if axis == self.paired else extent) for axis, extent in enumerate(self._extents)]
        found = _in_panels(tile // self.cluster, grid, self.panel)
        if self.paired is None:
            return found
        found[self.paired] = found[self.paired] * PAIR + tile % PAIR
        others = self._others()
        number = index.minimum(index.maximum(tile - self._in_full_pairs(), 0), _narrow(index.product(others)) - 1)
        last_line = _in_panels(number, others, None) if others else []
        last_line.insert(self.paired, self._extents[self.paired] - 1)
        return [values.select(self.has_neighbour(tile), *choices) for choices in zip(found, last_line, strict=True)]


def _narrow(count: Expr) -> Expr:
    """A count of blocks in 32 bits, in which it fits if the kernel runs at all. Division is slow in 64."""
    return index.minimum(index.maximum(count, 1), MOST_BLOCKS)


def _in_panels(number: Expr, grid: list[Expr], panel: tuple[int, str] | None) -> list[Expr]:
    """In a panel, blocks go down its few rows first, so that they share in L2."""
    if not panel or len(grid) < 2:
        return [number % grid[0], *_in_panels(number // grid[0], grid[1:], None)] if grid[1:] else [number]
    size, order = max(1, panel[0]), slice(None, None, 1 if panel[1] == "row" else -1)
    across, down = grid[:2][order]
    plane, strip = _narrow(across * down), _narrow(across * size)
    layer, number = (number // plane, number % plane) if len(grid) > 2 else (None, number)
    top, within = index.minimum(number // strip * size, MOST_BLOCKS), number % strip
    height = index.lift(size) if index.is_multiple(down, size) else index.maximum(index.minimum(size, down - top), 1)
    return [*[within // height, top + within % height][order], *([] if layer is None else [layer])]


def uneven_axes(kernel: ir.Kernel, slicer: Slicer) -> dict[int, bool]:
    """The axes along which blocks differ in how much they multiply, and for each whether later ones may do more."""
    controls = [step for step in walk.statements(kernel.body) if walk.bodies(step) and walk.contains([step], ir.Gemm)]
    used = slicer.variables(controls)

    def grows(axis: int) -> bool:
        steps = [loop.stop - loop.start for loop in controls if isinstance(loop, ir.For)]
        first, last = (walk.substitute(tuple(steps), {kernel.blocks[axis]: at}) for at in (0, kernel.grid[axis] - 1))
        free = walk.free_vars(kernel.body) - set(kernel.blocks)
        sizes = {var: min(var.high, max(var.low, _TYPICAL_SIZE)) for var in free | kernel.grid[axis].vars}
        return not all(map(index.proves_ordered, *walk.substitute((last, first), sizes)))

    return {axis: grows(axis) for axis, block in enumerate(kernel.blocks) if block in used}
