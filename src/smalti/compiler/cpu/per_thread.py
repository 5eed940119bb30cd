"""Which values a CPU must keep for each thread of a block, and which statements it must run for each.

That is more than what `Uniformity` finds to vary: a variable that differs anywhere has a copy for each thread
everywhere, and so does all that is computed from it.
"""

from collections.abc import Iterable

from smalti import ir
from smalti.ir import walk


class PerThread:
    """All that is not listed is the same in every thread, and so is kept once and computed once."""

    def __init__(self, thread: ir.Var, body: ir.Body) -> None:
        self.vars = {thread}
        self.locals = _shared_with_parallel(body) | {root for root in walk.escaped(body) if root.scope == "local"}
        self.branches: set[ir.Statement] = set()  # the branches and loops in which threads may part
        self._returns: set[ir.Statement] = set()  # those that only some threads reach
        size = -1
        while size < (size := len(self.vars) + len(self.locals) + len(self.branches) + len(self._returns)):
            self._visit(body, False, ())

    def varies(self, expressions: Iterable[ir.Expr]) -> bool:
        expressions = list(expressions)
        return any(not self.vars.isdisjoint(each.vars) for each in expressions) or any(
            load.buffer.root in self.locals for load in walk.loads(expressions)
        )

    def is_per_thread(self, statement: ir.Statement) -> bool:
        """Whether, if all threads reach the statement, each must run it for itself."""
        if isinstance(statement, ir.Atomic | ir.Print | ir.Extern) or statement in self.branches:
            return True
        touched = (region.buffer.root for regions in statement.effects() for region in regions)
        return (
            not self.locals.isdisjoint(touched)
            or not self.vars.isdisjoint(walk.uses(statement))
            or self.varies(walk.expressions(statement))
        )

    def ends_some_threads(self, statement: ir.Statement) -> bool:
        return bool(self._returns) and not self._returns.isdisjoint(walk.statements([statement]))

    def _visit(self, body: ir.Body, parted: bool, loops: tuple[ir.Statement, ...]) -> None:
        for statement in body:
            parted = parted or self.ends_some_threads(statement)
            if isinstance(statement, ir.TileOp):
                continue
            apart = parted or self.is_per_thread(statement)
            if apart:
                self.vars.update(walk.bound(statement))
                self.locals.update(r.buffer.root for r in statement.effects().writes if r.buffer.scope == "local")
            if apart and isinstance(statement, ir.Jump):
                if statement.kind == "return":
                    self._returns.add(statement)
                else:
                    self.branches.update(loops[-1:])
            for inner in walk.bodies(statement):
                if apart:
                    self.branches.add(statement)
                self._visit(inner, apart, loops if isinstance(statement, ir.If) else (*loops, statement))


def _shared_with_parallel(body: ir.Body) -> set[ir.Buffer]:
    """The local buffers that a parallel loop writes and that other code reads without being such a writer."""
    written: set[ir.Buffer] = set()
    read: set[ir.Buffer] = set()

    def visit(statements: ir.Body) -> None:
        for statement in statements:
            is_loop = isinstance(statement, ir.Parallel)
            effects = walk.effects(statement) if is_loop else walk.own_effects(statement)
            reads, writes = ({r.buffer.root for r in regions if r.buffer.scope == "local"} for regions in effects)
            written.update(writes if is_loop else ())
            read.update(reads - writes if is_loop else reads)
            for inner in () if is_loop else walk.bodies(statement):
                visit(inner)

    visit(body)
    return written & read
