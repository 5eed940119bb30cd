"""Code that treats tiles element by element, done for a band of their rows only."""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.ir import Body, Buffer, Expr, Statement, Var, build, index, walk

Shape = tuple[int, ...]


def _tiles(step: Statement, shape: Shape) -> set[Buffer]:
    return {each for each in effects.touches(step) if each.scope in ("shared", "fragment") and each.extents == shape}


def _as_loop(step: Statement) -> Statement:
    return build.as_loop(step) if isinstance(step, ir.Copy) else step


def is_pointwise(body: Body, shape: Shape) -> bool:
    """Whether no element of a tile of this shape, and no write to a tensor, depends on another row of such a tile."""
    stored = [buffer for step in body for buffer in effects.writes(step) if buffer.scope == "global"]
    return len(stored) == len(set(stored)) and all(_is_pointwise(_as_loop(step), shape) for step in body)


def _is_pointwise(step: Statement, shape: Shape) -> bool:
    tiles = _tiles(step, shape)
    if not tiles:
        return all(buffer.scope != "global" for buffer in effects.writes(step))
    if not isinstance(step, ir.Parallel) or tuple(map(index.constant, step.extents)) != shape:
        return False
    read, written = walk.effects(*step.body)
    return all(region.start == step.vars for region in read + written if region.buffer in tiles) and all(
        region.buffer in tiles or region.buffer.scope == "global" for region in written
    )


def in_band(body: Body, shape: Shape, top: Expr, height: int) -> Body:
    """The pointwise body for `height` rows from `top` on. Its tiles become fragments of that height."""
    tiles = set().union(*(_tiles(step, shape) for step in body))
    bands = {tile: build.allocate(tile.name, tile.dtype, (height, *shape[1:]), "fragment", tile.span) for tile in tiles}

    def narrowed(loop: Statement) -> Statement:
        assert isinstance(loop, ir.Parallel)
        narrow = build.parallel((height, *shape[1:]), lambda point: _Band(loop, point, top, bands)(loop.body))
        return replace(narrow, span=loop.span)

    return tuple(narrowed(_as_loop(step)) if _tiles(step, shape) else step for step in body)


class _Band(walk.Rewriter):
    def __init__(self, loop: ir.Parallel, point: tuple[Var, ...], top: Expr, bands: dict[Buffer, Buffer]) -> None:
        super().__init__(dict(zip(loop.vars, (point[0] + top, *point[1:]), strict=True)))
        self._point, self._bands = point, bands

    def load(self, node: ir.Load) -> Expr:
        return build.load(self._bands[node.buffer], *self._point) if node.buffer in self._bands else super().load(node)

    def store(self, statement: ir.Store) -> Body:
        if statement.buffer not in self._bands:
            return super().store(statement)
        stored = build.store(self._bands[statement.buffer], self._point, self(statement.value))
        return (replace(stored, span=statement.span),)
