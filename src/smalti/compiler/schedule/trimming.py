"""Trimming: TMA loads only the rows of a tile that matter, and a wgmma multiplies only those.

TMA takes several times as long for a row outside its tensor as for one inside, so a few rows in a tall tile would be
slower than a full one. And a program can fit its tiles to the SMs at each call, by storing only some rows of each.
"""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.needed import Needs
from smalti.compiler.layout.shared import LONGEST_SIDE
from smalti.compiler.targets.tensor_cores import ROWS
from smalti.ir import Body, Statement, index, walk


def trim_tiles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Of a traced kernel."""
    if not walk.contains(kernel.body, ir.Gemm):
        return kernel
    needs = Needs(kernel, context)

    def rule(step: Statement) -> Body | None:
        if isinstance(step, ir.Copy) and _loads_matrix(step):
            tile = step.target.buffer
            height, text = needs.along(tile, 0).extent, f"only the rows of {tile.name} that matter are loaded"
            clipped = tuple(dim for dim in (0, 1) if _may_end_early(step, dim, needs))
            if (clipped or height is not tile.shape[0]) and context.chooses("trimming", step.span, text):
                return (replace(step, height=None if height is tile.shape[0] else height, clipped=clipped),)
        if isinstance(step, ir.Gemm) and context.chip.wgmma and step.accumulator.region.is_whole:
            height, is_masked = needs.along(step.accumulator.buffer, step.accumulator.dims[0])
            is_chosen = is_masked and index.is_multiple(height, ROWS) and height.low < height.high
            if is_chosen and context.chooses("trimming", step.span, "only the rows that matter are multiplied"):
                return (replace(step, height=height),)
        return None

    return replace(kernel, body=walk.transform(kernel.body, rule))


def _may_end_early(copy: ir.Copy, dim: int, needs: Needs) -> bool:
    """Whether the tensor may end in its last tile along this dimension, where the zeros then matter to nothing."""
    tile, along = copy.target.buffer, copy.source.dims[dim]
    start, size, side = copy.source.start[along], copy.source.buffer.shape[along], tile.extents[dim]
    is_ragged = index.is_multiple(start, side) and not index.is_multiple(size, side) and start.low >= 0
    return is_ragged and needs.in_block(tile, dim) is size - start


def _loads_matrix(copy: ir.Copy) -> bool:
    """One that the user awaits by hand, or shares with other blocks, stays as it is."""
    tile = copy.target.buffer
    if (copy.source.buffer.scope, tile.scope, copy.via) != ("global", "shared", "any") or not copy.target.is_whole:
        return False
    return len(tile.shape) == len(copy.target.dims) == 2 and tile.extents[0] <= LONGEST_SIDE
