"""Sums over the blocks of a cluster, through distributed shared memory."""

import functools
from dataclasses import replace

from smalti.ir import build, index, values, walk
from smalti.ir.expr import Buffer, Expr, Var
from smalti.ir.statements import Barrier, Body, Region

_PADDING = 8  # elements, which spread four rows of an accumulator over all the banks


def in_block(tile: Buffer, rank: int) -> Buffer:
    """A shared tile as the cluster's block of this rank has it."""
    return replace(tile, name=f"{tile.name}_{rank}", base=tile, block=rank)


def sent_to(body: Body) -> set[Buffer]:
    """The shared tiles that these statements write in other blocks."""
    written = (region.buffer for step in walk.statements(body) for region in step.effects().writes)
    return {buffer.root for buffer in written if buffer.block is not None}


def cluster_sum(tile: Buffer, target: Buffer, corner: tuple[Expr, ...], blocks: int) -> Body:
    """`target` gets the box at `corner` of the sum of all blocks' `tile`, which is added in the order of their ranks.

    The second barrier keeps each block's shared memory as it is until the others have read it.
    """
    *rows, columns = tile.extents
    shape = *rows, columns + _PADDING * (bool(rows) and columns % (2 * _PADDING) == 0)
    own = build.allocate(f"{tile.name}_partial", tile.dtype, shape, "shared", tile.span)
    peers = [in_block(own, rank) for rank in range(blocks)]

    def add(point: tuple[Var, ...]) -> Body:
        parts = (build.load(peer, *map(index.add, corner, point)) for peer in peers)
        return (build.store(target, point, functools.reduce(lambda *two: values.apply("add", two, tile.dtype), parts)),)

    sending = build.copy(tile, replace(Region.whole(own), extent=tile.shape))
    return sending, Barrier("cluster"), build.parallel(target.shape, add), Barrier("cluster")
