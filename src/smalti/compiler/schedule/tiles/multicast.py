"""Multicast: two blocks that are neighbours in the grid each fetch half of the tiles that both need."""

import math
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import boxes, effects
from smalti.compiler.analysis.dependence import Dependences
from smalti.compiler.schedule.producer import PRODUCER
from smalti.compiler.schedule.slices import Slicer
from smalti.compiler.schedule.tiles.order import PAIR, TileOrder
from smalti.ir import Body, Expr, Index, Statement, Var, build, index, values, walk

_FEW, _LONG = 8, 1 << 10  # tiles along an axis


class CommonLoads:
    """The producer's copies in loops, and the axis along which blocks have the most bytes of them in common."""

    def __init__(self, kernel: ir.Kernel, slicer: Slicer, dependences: Dependences) -> None:
        self._kernel, self._slicer, self._dependences = kernel, slicer, dependences
        copies = walk.find(walk.find(kernel.body, ir.For), ir.Copy)
        produced = (copy for copy in copies if (role := copy.placement.role) and role.threads == 1)
        self.variables: dict[ir.Copy, frozenset[Var]] = {copy: slicer.variables([copy]) for copy in produced}
        halved = [copy for copy in self.variables if not isinstance(boxes.of_copy(copy, kernel, PAIR), str)]
        along = [[copy for copy in halved if block not in self.variables[copy]] for block in kernel.blocks]
        self.axis = max(range(len(along)), key=lambda axis: self._saved(axis, along[axis]))
        self.copies = along[self.axis] if self._saved(self.axis, along[self.axis]) else []
        can_turn = self.copies and self.axis < 2 <= len(along) and self._saved(1 - self.axis, along[1 - self.axis])
        self._across = along[1 - self.axis] if can_turn else []  # what pairs along the other axis would share

    def turned(self) -> Expr:
        """1 for the launches whose pairs had better lie along the other of the first two axes, and else 0.

        L2 is slow to deliver what only a few blocks read, so pairs share the tensor with fewer readers. But the
        odd tiles of a short axis come last, and in a later wave would fetch all of it from memory again.
        """
        if not self._across:
            return index.lift(0)
        extents = [index.maximum(index.minimum(extent, _LONG), 1) for extent in self._kernel.grid]
        own, other = extents[self.axis], extents[1 - self.axis]
        has_waves = _exceeds(index.product(extents), ir.SM_COUNT)
        own_is_odd, other_is_odd = (
            each % PAIR * _exceeds(each, 1) * _exceeds(2 * _FEW, each) * has_waves for each in (own, other)
        )
        loads = _bytes(self._across) * own * own, _bytes(self.copies) * other * other  # each tensor over its readers
        is_larger = _exceeds(*loads) * _exceeds(_FEW + 1, other)
        avoids_odd = own_is_odd * index.maximum(1 - other_is_odd, _exceeds(other, own))
        return index.maximum((1 - other_is_odd) * is_larger, avoids_odd)

    def _saved(self, axis: int, copies: list[ir.Copy]) -> float:
        extent = self._kernel.grid[axis]
        if extent.high < PAIR or not (index.is_multiple(extent, PAIR) or self._can_pad(copies)):
            return 0
        size = sum(copy.target.buffer.dtype.bytes * math.prod(copy.target.extents) for copy in copies)
        return size * (extent.high // PAIR * PAIR / extent.high if isinstance(extent, ir.Const) else 1)

    def _can_pad(self, copies: list[ir.Copy]) -> bool:
        """Whether any two blocks load in step, and a spare one does no harm until the last of these loads is used."""
        controls = [parent for copy in copies for parent in self._slicer.ancestors(copy)]
        if not self._slicer.variables(controls).isdisjoint(self._kernel.blocks):
            return False
        loading = self._kernel.body[: _end_of_loads(self._kernel.body, copies)]
        tensors = (buffer for buffer in effects.touches(*loading) if buffer.scope == "global")
        is_silent = not any(step.ordering().is_visible for step in walk.statements(loading))
        return is_silent and not any(map(self._dependences.is_written, tensors))

    @property
    def go_both_ways(self) -> bool:
        """Whether blocks share some loads along the first axis, and others along the second."""
        patterns = {tuple(block in used for block in self._kernel.blocks[:2]) for used in self.variables.values()}
        return {(True, False), (False, True)} <= patterns

    def obstacle(self) -> str:
        if not self.copies:
            return "no two blocks are known to load the same tiles in step"
        if self._dependences.blocks_may_wait:
            return "blocks may wait for each other"
        commits = walk.find(self._kernel.body, ir.ProducerCommit)
        if any(PRODUCER in commit.channel.consumers for commit in commits):
            return "the producer depends on the user's threads"
        return ""

    def shared(self, body: Body, order: TileOrder, tile: Expr) -> Body:
        """The body for a block of a pair."""
        turns = dict.fromkeys(self.copies, 1 - order.turned)
        turns |= {copy: turns.get(copy, 0) + order.turned for copy in self._across}
        end = _end_of_loads(body, [copy for copy, is_shared in turns.items() if is_shared.high])
        rest = build.when(order.is_real(tile), body[end:])

        def rule(step: Statement) -> Body | None:
            if not (isinstance(step, ir.Copy) and step in turns):
                return None
            is_shared = values.all_of((values.less(0, turns[step]), order.has_neighbour(tile)))
            (choice,) = build.when(is_shared, [replace(step, multicast=PAIR)], [step])
            return (replace(choice, placement=step.placement),)

        return *walk.transform(body[:end], rule), *rest


def _bytes(copies: list[ir.Copy]) -> Expr:
    rows = (copy.target.extent[0] if copy.height is None else copy.height for copy in copies)
    widths = (copy.target.buffer.dtype.bytes * math.prod(copy.target.extents[1:]) for copy in copies)
    return index.weighted(zip(rows, widths, strict=True))


def _exceeds(first: Index, second: Index) -> Expr:
    """1 or 0."""
    return index.minimum(index.maximum(index.add(first, second, -1), 0), 1)


def _end_of_loads(body: Body, copies: list[ir.Copy]) -> int:
    """The position after the copies, and after the channels that are in use by then."""
    end = max((at + 1 for at, step in enumerate(body) if set(walk.statements([step])).intersection(copies)), default=0)
    for at, step in enumerate(body):
        if isinstance(step, ir.ConsumerRelease) and any(
            op.channel is step.channel for op in walk.find(body[:end], ir.ChannelOp)
        ):
            end = max(end, at + 1)
    return end
