"""What the blocks of a cluster do together."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from smalti import ir
from smalti.ir import clusters, index
from smalti.language import buffers, copies, hints, hopper, launches, operations, scalars, tracer
from smalti.language.branches import Branch
from smalti.language.buffers import Slice, show_shape
from smalti.language.scalars import Number, Value
from smalti.language.tracer import fail


def cluster_sum(buffer: Any, out: Any = None) -> None:
    """Add a tile over the cluster's blocks, in the order of their ranks.

    Each block gets the whole sum, in `out` or else in place. If `out` is shorter along one dimension, by the number of
    blocks, each gets only its own part of it.
    """
    out, blocks = buffer if out is None else out, math.prod(tracer.launch().cluster)
    source, target = _whole(buffer), _whole(out)
    ratios = [whole / part for whole, part in zip(source.extents, target.extents, strict=False) if whole != part]
    if len(source.shape) != len(target.shape) or ratios not in ([], [blocks]):
        fail(
            f"T.cluster_sum of shape {show_shape(source.shape)} over {blocks} blocks does not give "
            f"shape {show_shape(target.shape)} of {target.name}",
            "The target has the same shape, or one dimension divided by the number of blocks.",
        )
    if blocks == 1:
        copies.copy(buffer, out)
        return
    rank = launches.block_rank_in_cluster().expr
    corner = tuple(
        index.lift(0) if whole == part else rank * part
        for whole, part in zip(source.extents, target.extents, strict=True)
    )
    for statement in clusters.cluster_sum(source, target, corner, blocks):
        tracer.emit(statement)


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Number = None,
    cluster_mask: int | None = None,
    remote_barrier: Any = None,
    eviction_policy: str | None = None,
    coalesced_width: int | None = None,
    annotations: Any = None,
    loop_layout: Any = None,
) -> None:
    """Copy into the shared tile of the block `dst_block`, and then arrive once at that block's `remote_barrier`.

    With `cluster_mask` instead, the blocks that it names all get what the first of them would load from a tensor.
    """
    operations.require_all_threads("T.copy_cluster")
    source, target = (buffers.part_of(side, "a side of T.copy_cluster") for side in (src, dst))
    dst_block = hints.keyword(annotations, "dst_block", dst_block)
    cluster_mask = hints.keyword(annotations, "cluster_mask", cluster_mask)
    if target.tile.buffer.scope != "shared" or (dst_block is None) == (cluster_mask is None):
        fail("T.copy_cluster fills a shared tile, given either dst_block or cluster_mask", "Otherwise use T.copy.")
    if target.tile.buffer.base or target.tile.narrow or source.tile.buffer.scope == "local":
        fail("T.copy_cluster takes no local buffer, and fills no view and no narrow type", "Use plain tiles.")
    if cluster_mask is not None:
        _share(source, target, scalars.static(cluster_mask, "cluster_mask", least=1))
        return
    rank, blocks = scalars.without_loads(scalars.as_index(dst_block)), math.prod(tracer.launch().cluster)
    if rank.high < 0 or rank.low >= blocks:
        fail(f"a cluster of {blocks} blocks has no block {rank}", "Check dst_block and cluster_dims.")
    for number in range(max(0, rank.low), min(blocks - 1, rank.high) + 1):
        _when(Value(rank) == number, partial(_send, source, target, number, loop_layout))
    if (barrier := hints.keyword(annotations, "barrier", remote_barrier)) is not None:
        arrival = ir.Arrive(hopper.barrier_of(barrier), rank)
        tracer.emit(ir.Fence("device"), ir.Barrier())  # an arrival by itself orders nothing beyond the block
        tracer.emit(ir.build.parallel((index.lift(1),), lambda _: (arrival,)))


def _when(condition: Value, action: Callable[[], object]) -> None:
    branch = Branch(condition)
    branch.then()
    action()
    branch.end()


def _send(source: Slice, target: Slice, rank: int, layout: Any = None) -> None:
    peer = clusters.in_block(target.tile.buffer, rank)

    def write(at: copies.Point, value: ir.Expr) -> ir.Body:
        return (ir.build.store(peer, at, ir.values.cast(value, peer.dtype)),)

    source.tile.touch(True)
    copies.each_pair(*copies.pair(source, target), write, alone=False, layout=layout)


def _share(source: Slice, target: Slice, mask: int) -> None:
    """The first block of the mask loads for the others in it. Those outside it load for themselves."""
    blocks, own = math.prod(tracer.launch().cluster), launches.block_rank_in_cluster()
    if source.tile.buffer.scope != "global" or mask >> blocks:
        fail("cluster_mask is for a load from a tensor, with one bit for each block", "Check it and cluster_dims.")
    first, *others = (rank for rank in range(blocks) if mask >> rank & 1)
    filled = copies.pair(source, target)[1].region
    loaded = Slice(target.tile, tuple(map(Value, filled.start)), tuple(map(scalars.from_index, filled.extent)))
    _when((own == first) | (mask >> own & 1 == 0), partial(copies.move, source, target, "threads"))
    tracer.emit(ir.Barrier("cluster"))
    for rank in others:
        _when(own == first, partial(_send, loaded, loaded, rank))
    tracer.emit(ir.Barrier("cluster"))


def _whole(operand: Any) -> ir.Buffer:
    region = operations.tile_region(buffers.part_of(operand, "an argument of T.cluster_sum"), "T.cluster_sum")
    if region.buffer.scope not in ("fragment", "shared") or not region.is_whole or not region.start:
        fail(f"T.cluster_sum cannot take {ir.show(region)}", "Give it a whole fragment, or a whole shared tile.")
    return region.buffer
