"""The policy for loads that no producer does: the user's threads start them in an earlier step.

With cp.async, a tile gets a slot for each stage, and is loaded `stages - 1` steps ahead. Without, or where the load
converts its elements or another role multiplies them, the tile is loaded one step ahead into registers, and shared
memory holds it only once:

    for step:                           next = source[first step]
        tile = source[step]             for step:
        ... read tile ...                   tile = next
                                            next = source[min(step + 1, last step)]
                                            ... read tile ...

The hardware waits for a load only where its register is used, which is a whole step later. The last step loads its own
tile again: behind a branch, loads could not be counted, and each wait would be for all of them.
"""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import Dependences
from smalti.compiler.layout import FragmentLayout
from smalti.compiler.schedule.assignment import is_staged, own_steps, staged, through, violated_edge
from smalti.compiler.schedule.loads import PipelinedLoad, pipelined_loads
from smalti.ir import Body, Region, Statement, build, walk

_LONG = 16  # steps
_SHARE = 4  # one in so many of a thread's registers may hold prefetched tiles


def prefetch(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    found = [load for load in pipelined_loads(kernel) if load.stages > 1 and load.loop and load.body is load.loop.body]
    if not found:
        return kernel
    policy = _Policy(kernel, context)

    def visit(body: Body) -> Iterator[Statement]:
        for step in body:
            inner, loads = walk.with_bodies(step, visit), [load for load in found if load.loop is step]
            yield policy.pipelined(inner, loads) if loads and isinstance(inner, ir.For) else inner

    body = tuple(visit(kernel.body))
    return replace(kernel, body=body, layouts=policy.layouts)


class _Policy:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self._context, self._dependences = context, Dependences(kernel)
        self.layouts = dict(kernel.layouts)

    def pipelined(self, loop: ir.For, loads: list[PipelinedLoad]) -> ir.For:
        chip = self._context.chip
        issued = effects.reads(*(gemm for gemm in walk.find(loop.body, ir.Gemm) if gemm.placement.role))
        by_copies = chip.async_copy and not all(map(_converts, loads)) and issued.isdisjoint(x.tile for x in loads)
        ahead, room = loop.stages - 1 if by_copies else 1, chip.thread_registers * 4 // _SHARE
        room //= 2 if issued else 1  # the added roles take their share, and the addresses more
        chosen: list[PipelinedLoad] = []
        for load in loads:
            illegal = self._obstacle(loop, load, ahead, by_copies)
            size = 0 if by_copies else _thread_bytes(load, is_ragged=load.tile in issued)
            text = f"{load.tile.name} is loaded " + (
                f"{ahead} steps ahead" if by_copies else "a step ahead, into registers"
            )
            unwise = "it would take too many registers" if size > room else ""
            if self._context.chooses("prefetch", load.loaders[0].span, text, illegal, unwise):
                chosen.append(load)
                room -= size
        if not chosen:
            return loop
        return self._by_async_copies(loop, chosen) if by_copies else self._through_registers(loop, chosen)

    def _obstacle(self, loop: ir.For, load: PipelinedLoad, ahead: int, by_copies: bool) -> str:
        if by_copies and any(is_staged(step) or isinstance(step, ir.Commit) for step in walk.statements(loop.body)):
            return "the loop has a pipeline of its own"
        if not by_copies and not all(isinstance(step, ir.Copy) for step in load.loaders):
            return "a loop fills it, rather than T.copy"
        rest = [(step, 0) for step in own_steps(loop) if step not in load.loaders]
        trial = staged(loop, [*((step, -ahead) for step in load.loaders), *rest])
        return str(violated_edge(trial, self._dependences, {load.tile: ahead + 1}) or "")

    def _by_async_copies(self, loop: ir.For, loads: list[PipelinedLoad]) -> ir.For:
        """One channel, whose loads are gathered at the top of the step, after the scalars that they need.

        With no gemm to hide them behind, they start before the wait. That takes a second barrier, and keeps one more
        stage in flight.
        """
        tiles = tuple(load.tile for load in loads)
        sources = tuple(dict.fromkeys(source for load in loads for source in load.sources))
        channel = ir.Channel("_".join(tile.name for tile in tiles), tiles, loop.stages, "cp.async", sources=sources)
        loaders = [step for load in loads for step in load.loaders]
        rest = [step for step in loop.body if step not in loaders]
        acquire, *filling, commit, wait, release = through(channel, map(_asynchronous, loaders), (), loop.span)
        ahead = [(step, 1 - loop.stages) for step in (acquire, *filling, commit)]
        opening = ((wait, 0), *ahead) if walk.contains(loop.body, ir.Gemm) else (*ahead, (wait, 0))
        plan = [*opening, *((step, 0) for step in (*rest, release) if step.placement.role is None)]
        body = staged(
            replace(loop, body=(*rest, acquire, *filling, commit, wait, release)), plan, self._is_long(loop)
        ).body
        early = [step for step in body if step.placement.stage] + [body[-2]]  # with the wait
        return replace(loop, body=(*early, *(step for step in body if step not in early)))

    def _is_long(self, loop: ir.For) -> bool:
        """Whether to clear the way for `interleaving`, which needs no branch: ptxas schedules nothing across one."""
        is_long = loop.stages > 2 and (loop.stop - loop.start).high >= _LONG
        return walk.contains(loop.body, ir.Gemm) and self._context.is_on("interleaving", is_long)

    def _through_registers(self, loop: ir.For, loads: list[PipelinedLoad]) -> ir.For:
        """A channel for each copy. Neighbours empty their registers together, and then fill them together."""
        loaders = {step for load in loads for step in load.loaders}
        body: list[Statement] = []
        plan: list[tuple[Statement, int]] = []
        filling: list[tuple[Statement, int]] = []
        for step in loop.body:
            if step in loaders and isinstance(step, ir.Copy):
                body += (parts := self._in_two(step))
                plan += ((each, 0) for each in parts[3:])
                filling += ((each, -1) for each in parts[:3])
            else:
                body.append(step)
                if step.placement.role is None:
                    plan, filling = [*plan, *filling, (step, 0)], []
        return staged(replace(loop, body=tuple(body)), plan, speculative=True)

    def _in_two(self, copy: ir.Copy) -> Body:
        """The same threads do both halves of the copy. The second converts, so that the first waits for nothing."""
        held = build.allocate(
            f"{copy.target.buffer.name}_next", copy.source.buffer.dtype, copy.target.shape, "fragment"
        )
        assert copy.layout
        self.layouts[held], whole = copy.layout, Region.whole(held)
        channel = ir.Channel(held.name, (held,), 1, "registers")
        fetch, deliver = replace(copy, target=whole, via="threads", rounds=False), replace(copy, source=whole)
        return through(channel, [fetch], [deliver], copy.span)


def _converts(load: PipelinedLoad) -> bool:
    return all(
        isinstance(step, ir.Copy) and (step.rounds or step.source.buffer.dtype is not load.tile.dtype)
        for step in load.fillers
    )


def _thread_bytes(load: PipelinedLoad, is_ragged: bool) -> int:
    """Of rows that are too ragged for TMA, each element comes into a register of its own."""
    copies = walk.find(load.loaders, ir.Copy)
    laid_out = ((copy.layout, 4 if is_ragged else copy.source.buffer.dtype.bytes) for copy in copies)
    return sum(layout.register_count * size for layout, size in laid_out if isinstance(layout, FragmentLayout))


def _asynchronous(step: Statement) -> Statement:
    """A loop with a second store stays as it is, since the first might land on top of it."""
    if isinstance(step, ir.Copy):
        return replace(step, via="async")
    if isinstance(step, ir.If):
        return walk.with_bodies(step, lambda arm: map(_asynchronous, arm))
    if not isinstance(step, ir.Parallel) or len(walk.find(step.body, ir.Store)) > 1:
        return step
    body = (replace(each, asynchronous=True) if isinstance(each, ir.Store) else each for each in step.body)
    return replace(step, body=tuple(body))
