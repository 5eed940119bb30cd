"""Slices: the scalar code and the control flow that some statements need, without the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from smalti import ir
from smalti.ir import Body, Buffer, Statement, Var, walk


class Slicer:
    """`is_given` tells the buffers whose contents a slice may take for granted. By default, all but locals."""

    def __init__(self, body: Body, is_given: Callable[[Buffer], bool] = lambda root: root.scope != "local") -> None:
        self.parent: dict[Statement, Statement] = {}
        self._makers: dict[Var | Buffer, list[Statement]] = defaultdict(list)
        self._jumps: dict[Statement | None, list[Statement]] = defaultdict(list)
        for step in walk.statements(body):
            self.parent.update((inner, step) for part in walk.bodies(step) for inner in part)
            written = (region.buffer.root for region in step.effects().writes)
            made: list[Var | Buffer] = [*walk.bound(step), *(root for root in written if not is_given(root))]
            for name in made:
                self._makers[name].append(step)
            if isinstance(step, ir.Jump):
                loops = (each for each in self.ancestors(step) if isinstance(each, ir.For | ir.While))
                self._jumps[next(loops, None)].append(step)

    def ancestors(self, step: Statement) -> Iterator[Statement]:
        """What encloses a statement, from the inside out."""
        while step in self.parent:
            yield (step := self.parent[step])

    def needed(self, roots: Iterable[Statement]) -> set[Statement]:
        """The roots, what encloses them, the jumps out of that, and whatever makes a value that any of those uses."""
        found: set[Statement] = set()
        pending = list(roots)
        while pending:
            if (step := pending.pop()) not in found:
                found.add(step)
                names: list[Var | Buffer] = [*walk.uses(step), *loaded(step)]
                pending += [maker for name in names for maker in self._makers.get(name, ())]
                pending += [self.parent[step]] if step in self.parent else []
                pending += self._jumps.get(step, ())
        return found

    def variables(self, roots: Iterable[Statement]) -> frozenset[Var]:
        """All the variables that the roots depend on."""
        return frozenset().union(*map(walk.uses, self.needed(roots)))


def loaded(step: Statement) -> set[Buffer]:
    """The root buffers that a statement's own expressions read."""
    return {load.buffer.root for load in walk.loads(walk.expressions(step))}


def is_scalar(step: Statement) -> bool:
    """Whether any other thread could run it too, without its bodies, and nobody would notice."""
    if isinstance(step, ir.Store):
        return step.buffer.scope == "local"
    return isinstance(step, ir.Let | ir.If | ir.For | ir.While | ir.Jump)
