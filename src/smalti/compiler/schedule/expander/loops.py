"""Writing the prologue, the steady state and the drain of a loop whose statements have stages.

At time t, a statement of stage s runs for step t - s. The steady state has the times of the loop's own steps, so what
runs ahead starts in a prologue, and what lags, by one step at the most, ends in a drain:

    stage -2    0 1 | 2 3 4 . . |
    stage  0        | 0 1 2 3 4 |
    stage  1        | . 0 1 2 3 | 4

Channels of the user's threads to themselves are lowered here, since their slots follow from the step.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.context import Context
from smalti.compiler.schedule.assignment import is_staged
from smalti.compiler.schedule.expander.slots import InSlot, with_slots
from smalti.ir import Body, Buffer, Expr, Region, Statement, Var, build, index, values, walk


def expand_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    channels = [op.channel for op in walk.find(kernel.body, ir.ProducerCommit) if op.channel.transport == "cp.async"]
    kernel, slotted = with_slots(kernel, channels)

    def rule(loop: Statement) -> Body | None:
        return expanded(loop, slotted) if isinstance(loop, ir.For) and is_staged(loop) else None

    return replace(kernel, body=walk.transform(kernel.body, rule))


def expanded(loop: ir.For, slotted: Mapping[Buffer, Buffer]) -> Body:
    """`slotted` has, for each tile of a cp.async channel, the buffer of its slots."""
    return tuple(_Expansion(loop, slotted).whole())


def _is_counted(step: Statement) -> bool:
    """Whether it commits or awaits a group. These are counted, so they run even for a step that does not exist."""
    is_group = isinstance(step, ir.ProducerCommit | ir.ConsumerWait) and step.channel.transport == "cp.async"
    return is_group or (isinstance(step, ir.WaitGroup) and step.placement.stage > 0)


class _Expansion:
    def __init__(self, loop: ir.For, slotted: Mapping[Buffer, Buffer]) -> None:
        assert all(step.placement.position or step.placement.role for step in loop.body), "a statement has no turn"
        self._loop = loop
        self._steps = sorted(loop.body, key=lambda step: step.placement.position)
        self._stages = sorted({0, *(step.placement.stage for step in loop.body)})
        commits = (step for step in loop.body if isinstance(step, ir.ProducerCommit))
        self._group = next((step.channel for step in commits if step.channel.transport == "cp.async"), None)
        self._slotted = {tile: slotted[tile] for tile in self._group.buffers} if self._group else {}

    def whole(self) -> Iterator[Statement]:
        loop, lagging = self._loop, [step for step in self._steps if step.placement.stage > 0]
        steady = [*self._prologue(), *self._steady_state(peeled=walk.contains(lagging, ir.Gemm))]
        drain = self._instances(lagging, loop.stop, is_drain=True)
        yield from build.when(values.less(loop.start, loop.stop), (*steady, *drain)) if lagging else steady
        if self._group and any(step.placement.speculative for step in self._steps):
            yield self._wait_for_copies(self._group, 0)

    def _prologue(self) -> Iterator[Statement]:
        ahead = [stage for stage in self._stages if stage <= 0]
        for first, end in itertools.pairwise(ahead):
            steps = [step for step in self._steps if step.placement.stage <= first]
            start = self._loop.start + first
            yield from build.repeat("stage", end - first, lambda at: self._at(start + at, steps))  # noqa: B023

    def _steady_state(self, peeled: bool) -> Iterator[Statement]:
        """ptxas serialises gemms under a branch, so where one lags, the first step is peeled off instead."""
        loop = replace(self._loop, stages=0)
        if peeled:
            yield from self._at(loop.start, [step for step in self._steps if step.placement.stage <= 0], is_steady=True)
            loop = replace(loop, var=Var.ranging(loop.var.name, loop.stop, loop.start + 1), start=loop.start + 1)
        yield replace(loop, body=tuple(self._at(loop.var, self._steps, is_steady=True)))

    def _at(self, time: Expr, steps: list[Statement], is_steady: bool = False) -> Iterator[Statement]:
        """Those of the statements whose step exists at this time."""
        loop = self._loop
        for (stage, is_counted), group in itertools.groupby(
            steps, lambda step: (step.placement.stage, _is_counted(step))
        ):
            run, step = list(group), time - stage
            if is_counted or not stage:
                yield from self._instances(run, time)
            elif is_steady and run[0].placement.speculative:
                yield from self._instances(run, time, index.minimum(step, loop.stop - 1))
            else:
                exists = values.less(step, loop.stop) if stage < 0 else values.at_most(loop.start, step)
                yield from build.when(exists, self._instances(run, time, step if stage < 0 else None))

    def _instances(self, run: list[Statement], time: Expr, named: Expr | None = None, is_drain: bool = False) -> Body:
        """Statements of one stage. A `named` step is one that lies in the loop's range, though no interval shows it."""
        body = tuple(
            new if new.placement is ir.statements.UNPLACED else replace(new, placement=ir.statements.UNPLACED)
            for step in run
            for new in self._lowered(step, is_drain)
        )
        if not body:
            return ()
        loop, step = self._loop, time - run[0].placement.stage
        if named is not None:
            var = Var.ranging(loop.var.name, loop.stop, loop.start)
            body = ir.Let(var, values.cast(named, var.dtype), span=loop.span), *walk.substitute(body, {loop.var: var})
        elif step is not loop.var:
            body = walk.substitute(body, {loop.var: step})
        return InSlot(self._slotted, (step - loop.start) % self._group.stages)(body) if self._group else body

    def _lowered(self, step: Statement, is_drain: bool) -> Body:
        lags = step.placement.stage > 0 and not is_drain
        if isinstance(step, ir.WaitGroup) and lags:
            running = sum(isinstance(each, ir.Gemm) and not each.wait for each in self._steps)
            tiles = tuple(region for region in step.reads if region.buffer.scope == "shared")
            return (replace(step, pending=running, reads=tiles, writes=()),)  # the accumulators stay in flight
        if not isinstance(step, ir.ChannelOp):
            return (step,)
        if step.channel.transport in ("tma", "threads", "tcgen05"):
            is_overtaken = isinstance(step, ir.ConsumerRelease) and lags and self._wait_stage(step.channel) == 0
            return (replace(step, lag=1) if is_overtaken and isinstance(step, ir.ConsumerRelease) else step,)
        if not _is_counted(step):
            return ()
        if isinstance(step, ir.ProducerCommit):
            return (ir.Commit("copy", span=step.span),)
        before = self._steps[: self._steps.index(step)]
        is_started = any(isinstance(each, ir.ProducerCommit) and each.channel is step.channel for each in before)
        return (self._wait_for_copies(step.channel, step.channel.stages - 2 + is_started),)

    def _wait_stage(self, channel: ir.Channel) -> int:
        waits = (step for step in self._steps if isinstance(step, ir.ConsumerWait) and step.channel is channel)
        return next(waits).placement.stage

    def _wait_for_copies(self, channel: ir.Channel, pending: int) -> ir.WaitGroup:
        reads, writes = (tuple(map(Region.whole, side)) for side in (channel.sources, self._slotted.values()))
        return ir.WaitGroup("copy", pending, reads, writes, span=self._loop.span)
