"""The boxes in which an accumulator leaves through a staging buffer."""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import boxes
from smalti.compiler.layout import FragmentLayout, SharedLayout
from smalti.compiler.targets import Tiling
from smalti.compiler.targets.tensor_cores import ROWS
from smalti.compiler.targets.tensor_memory import warp_splits
from smalti.ir import Region, index


def warp_tiling(layout: FragmentLayout) -> Tiling | None:
    """The tiling whose accumulator has this layout, if there is one with no padding."""
    if len(layout.shape) != 2:
        return None
    warps = layout.thread_count // 32
    shape = layout.shape[0], layout.shape[1]
    tilings = *(Tiling(shape, down, warps // down) for down in range(1, warps + 1)), *warp_splits(shape, warps)
    return next((each for each in tilings if not each.is_padded and each.total() == layout), None)


def turned_tiling(layout: FragmentLayout) -> Tiling | None:
    """That of the transpose, if each warp has all the rows of some columns."""
    tiling = warp_tiling(layout.mapped(layout.shape[::-1], (1, 0))) if len(layout.shape) == 2 else None
    return tiling if tiling and tiling.warps_n == 1 and tiling.instruction != "tcgen05" else None


def staged_boxes(copy: ir.Copy, staging_buffer: ir.Buffer, layout: SharedLayout) -> boxes.Boxes | str:
    """One box of a copy from a fragment: 16 rows of a panel of its staging buffer."""
    box, one = (index.lift(ROWS), index.lift(layout.panel)), index.lift(1)
    sides = dict(zip(copy.target.dims, box, strict=True))
    tensor = replace(copy.target, extent=tuple(sides.get(dim, one) for dim in range(len(copy.target.start))))
    tile = replace(Region.whole(staging_buffer), extent=(one,) * (len(staging_buffer.shape) - 2) + box)
    return boxes.cut(tensor, tile, layout)
