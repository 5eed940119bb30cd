"""What the policies share: placing statements and channels, and the one test of whether a loop's stages hold."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

from smalti import ir
from smalti.compiler.analysis.dependence import Dependences, Edge, Slots
from smalti.ir import Body, Expr, Statement, Var, walk

Kind = TypeVar("Kind", bound=Statement)


def in_role(step: Kind, role: ir.AddedRole | None) -> Kind:
    return replace(step, placement=ir.Placement(role))


def own_steps(loop: ir.For) -> Body:
    """The statements of a loop's body that the user's threads run."""
    return tuple(step for step in loop.body if step.placement.role is None)


def is_staged(step: Statement) -> bool:
    return isinstance(step, ir.For) and any(inner.placement.stage for inner in step.body)


class Edits:
    """Changes to a body, each told by a statement that is in it at any depth."""

    def __init__(self) -> None:
        self.before: dict[Statement, list[Statement]] = defaultdict(list)
        self.after: dict[Statement, list[Statement]] = defaultdict(list)
        self.instead: dict[Statement, Statement] = {}  # the bodies of the new one are edited in turn

    def add_channel(self, channel: ir.Channel, writers: Sequence[Statement], readers: Sequence[Statement]) -> None:
        """Around writers and readers that stand in this order in one body. A consumer is any role with a reader."""
        self.before[writers[0]].append(in_role(ir.ProducerAcquire(channel, span=writers[0].span), channel.producer))
        self.after[writers[-1]].append(in_role(ir.ProducerCommit(channel, span=writers[-1].span), channel.producer))
        for role in channel.consumers:
            self.before[readers[0]].append(in_role(ir.ConsumerWait(channel, span=readers[0].span), role))
            self.after[readers[-1]].append(in_role(ir.ConsumerRelease(channel, span=readers[-1].span), role))

    def applied(self, body: Body) -> Iterator[Statement]:
        for step in body:
            yield from self.before.get(step, ())
            yield walk.with_bodies(self.instead.get(step, step), self.applied)
            yield from self.after.get(step, ())


def through(
    channel: ir.Channel, writers: Iterable[Statement], readers: Iterable[Statement], span: ir.Span | None
) -> Body:
    """Statements that use a channel straight after they fill it."""
    body = (
        in_role(ir.ProducerAcquire(channel), channel.producer),
        *(in_role(step, channel.producer) for step in writers),
        in_role(ir.ProducerCommit(channel), channel.producer),
        *(in_role(ir.ConsumerWait(channel), role) for role in channel.consumers),
        *readers,
        *(in_role(ir.ConsumerRelease(channel), role) for role in channel.consumers),
    )
    return walk.located(body, span)


def staged(loop: ir.For, plan: Sequence[tuple[Statement, int]], speculative: bool = False) -> ir.For:
    """The loop with its own steps in these stages, to run in this order.

    Each run of statements outside stage 0 gets copies of the scalars that it needs, so that no scalar crosses stages.
    """
    lets = {step.var: step for step in loop.body if isinstance(step, ir.Let)}
    placed: dict[Statement, list[Statement]] = {step: [] for step, _ in plan}
    position = 0
    for stage, run in groupby(plan, lambda item: item[1]):
        steps = [step for step, _ in run]
        copied = _needed_scalars(steps, lets) if stage else []
        fresh: dict[Var, Expr] = {let.var: Var.holding(let.var.name, let.var) for let in copied}
        for step in (*copied, *steps):
            (new,) = walk.substitute((step,), fresh) if fresh else (step,)
            if isinstance(new, ir.Let) and new.var in fresh:
                new = replace(new, var=fresh[new.var])  # type: ignore[arg-type]
            position += 1
            placed[step].append(replace(new, placement=ir.Placement(None, stage, position, speculative and stage < 0)))
    return replace(loop, body=tuple(new for step in loop.body for new in placed.get(step, [step])))


def _needed_scalars(steps: list[Statement], lets: dict[Var, ir.Let]) -> list[ir.Let]:
    needed = walk.free_vars(steps)
    for var, let in reversed(lets.items()):
        needed |= walk.uses(let) if var in needed else set()
    return [let for var, let in lets.items() if var in needed and let not in steps]


def violated_edge(loop: ir.For, dependences: Dependences, slots: Slots | None = None) -> Edge | None:
    """A dependence that the stages and positions of a loop's own steps would break.

    `slots` are those of channels that are not in the loop yet.
    """
    channels = {step.channel for step in walk.find(loop.body, ir.ChannelOp)}
    slots = {**{buffer: channel.stages for channel in channels for buffer in channel.buffers}, **(slots or {})}
    steps = own_steps(loop)
    for i, source in enumerate(steps):
        for j, sink in enumerate(steps):
            first, second = source.placement, sink.placement
            needed = first.stage - second.stage + (second.position < first.position)  # the least distance that holds
            least = int(j <= i)
            if needed > least and not _is_queued_behind(source, sink):
                edge = dependences.edge(source, sink, loop, least, slots)
                if edge and edge.distance < needed:
                    return edge
            if i < j and first.stage != second.stage and not walk.bodies(source):
                if scalars := walk.free_vars([sink]).intersection(walk.bound(source)):
                    return Edge(source, sink, 0, f"it uses {scalars.pop().name}, which cannot be worked out again")
    return None


def _is_queued_behind(wait: Statement, gemm: Statement) -> bool:
    """Gemms on one accumulator follow each other in the hardware's queue, so they need not follow the wait."""
    is_pair = isinstance(wait, ir.WaitGroup) and wait.queue == "gemm" and isinstance(gemm, ir.Gemm) and not gemm.wait
    return is_pair and gemm.effects().writes[0] in wait.effects().writes and not _has_register_operand(gemm)


def _has_register_operand(gemm: Statement) -> bool:
    return isinstance(gemm, ir.Gemm) and gemm.a.buffer.scope == "fragment"
