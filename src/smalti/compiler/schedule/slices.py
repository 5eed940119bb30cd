"""Slices: the scalar code and the control flow that some statements need, without the rest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from smalti import ir
from smalti.ir import Body, Buffer, Expr, Statement, Var, values, walk


class Slicer:
    def __init__(self, body: Body) -> None:
        self._parent: dict[Statement, Statement] = {}
        self._makers: dict[Var | Buffer, list[Statement]] = defaultdict(list)
        for step in walk.statements(body):
            self._parent.update((inner, step) for part in walk.bodies(step) for inner in part)
            made: tuple[Var | Buffer, ...] = (*walk.bound(step), *(each.buffer.root for each in step.effects().writes))
            for name in made:
                self._makers[name].append(step)

    def needed(self, roots: Iterable[Statement]) -> set[Statement]:
        """The roots, what encloses them, and whatever makes a variable or an element that any of those uses."""
        found: set[Statement] = set()
        pending = list(roots)
        while pending:
            if (step := pending.pop()) not in found:
                found.add(step)
                names: list[Var | Buffer] = [*walk.uses(step), *loaded(step)]
                pending += [maker for name in names for maker in self._makers.get(name, ())]
                pending += [self._parent[step]] if step in self._parent else []
        return found


def needed_in(body: Body, roots: Body) -> set[Statement]:
    """The statements of the body itself that the roots, or anything inside them, need."""
    return Slicer(body).needed(walk.statements(roots)).intersection(body)


def loaded(step: Statement) -> set[Buffer]:
    """The root buffers that a statement's own expressions read."""
    return {load.buffer.root for load in walk.loads(walk.expressions(step))}


def is_scalar(step: Statement) -> bool:
    """Whether any other thread could run it too, without its bodies, and nobody would notice."""
    if isinstance(step, ir.Store):
        return step.buffer.scope == "local"
    return isinstance(step, ir.Let | ir.If | ir.For | ir.While)


def only(body: Body, kept: set[Statement]) -> Iterator[Statement]:
    for step in body:
        if step in kept:
            yield step if isinstance(step, ir.TileOp) else walk.with_bodies(step, lambda inner: only(inner, kept))


def for_step(loop: ir.For, part: Body, position: Expr) -> Body:
    """A slice of a loop's body as the step at `position` would run it, with variables of its own."""
    step = Var.ranging(loop.var.name, loop.stop, loop.start)
    fresh = {let.var: Var.holding(let.var.name, let.var) for let in part if isinstance(let, ir.Let)}
    renamed = tuple(replace(each, var=fresh[each.var]) if isinstance(each, ir.Let) else each for each in part)
    return ir.Let(step, values.cast(position, step.dtype)), *walk.substitute(renamed, {**fresh, loop.var: step})
