"""Which shared tiles can be loaded ahead of their use."""

from collections.abc import Iterator
from dataclasses import dataclass

from smalti import ir
from smalti.compiler.analysis import effects, gemms
from smalti.ir import Body, Buffer, Statement, walk


@dataclass(frozen=True, slots=True, eq=False)
class Supply:
    """A tile that some statements of one body fill from global memory, and that only later ones of that body read.

    `first` and `last` are the positions of its readers there. `stages` is that of the loop whose step the body is
    part of, or None outside loops.
    """

    tile: Buffer
    loaders: tuple[Statement, ...]
    body: Body
    first: int
    last: int
    stages: int | None


def supplies(kernel: ir.Kernel, body: Body) -> Iterator[Supply]:
    users, writers = effects.users(body), effects.users(body, only_writing=True)
    plain, changed = gemms.plain_buffers(kernel.body), effects.writes(*kernel.body) | walk.escaped(kernel.body)
    unsettled = effects.after_signals(kernel.body)

    def is_loader(step: Statement, tile: Buffer) -> bool:
        sources = effects.reads(step)
        if isinstance(step, ir.Copy) and step.source.buffer.scope == "global":  # mutable scalars may say where it is
            sources = {each for each in sources if each.scope != "local"}
        if step in unsettled or not all(each.scope == "global" and each not in changed for each in sources):
            return False
        if isinstance(step, ir.Copy):
            return step.via in ("any", "threads") and all(isinstance(at, ir.Const) for at in step.target.start)
        is_whole = isinstance(step, ir.Parallel) and effects.writes(step) == {tile} == effects.overwritten(step)
        return is_whole and bool(effects.reads(step)) and not effects.is_ordered((step,))

    def visit(body: Body, stages: int | None) -> Iterator[Supply]:
        places = {inner: position for position, step in enumerate(body) for inner, _ in effects.steps((step,))}
        written = (
            region.buffer for step in body if isinstance(step, ir.TileOp) for region in walk.effects(step).writes
        )
        for tile in dict.fromkeys(each for each in written if each.scope == "shared" and each.root not in plain):
            loaders = tuple(writers[tile])
            readers = [places.get(step, -1) for step in users[tile] if step not in loaders]
            if readers and all(
                step in body and places[step] < min(readers) and is_loader(step, tile) for step in loaders
            ):
                if _are_apart(loaders):
                    yield Supply(tile, loaders, body, min(readers), max(readers), stages)
        for step in body:
            for inner in () if isinstance(step, ir.Parallel) else walk.bodies(step):
                yield from visit(inner, getattr(step, "stages", 0) if isinstance(step, ir.For | ir.While) else stages)

    return visit(body, None)


def _are_apart(loaders: tuple[Statement, ...]) -> bool:
    targets = [walk.effects(step).writes[0] for step in loaders]
    return not any(effects.may_overlap(a, b) for position, a in enumerate(targets) for b in targets[:position])
