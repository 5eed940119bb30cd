"""Which values may differ from one thread of a role to another."""

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.ir import Body, Buffer, Expr, Statement, Var, walk


class Uniformity:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._varying: set[Var | Buffer] = {kernel.thread, *walk.escaped(kernel.body)}
        parts, known = [kernel.body], -1
        if any(isinstance(step, ir.Role) and step.feeds for step in kernel.body):  # nothing runs outside these roles
            parts = [inner for role in kernel.body for inner in walk.bodies(role)]
            self._varying.update(var for role in kernel.body for var in walk.bound(role))
        while known != len(self._varying):
            known = len(self._varying)
            for part in parts:
                self._visit(part, diverged=False)

    def varies(self, *expressions: Expr) -> bool:
        if any(not self._varying.isdisjoint(expression.vars) for expression in expressions):
            return True
        return any(
            load.buffer.scope == "local" and load.buffer.root in self._varying for load in walk.loads(expressions)
        )

    def diverges(self, statement: Statement) -> bool:
        """Whether threads may take different ways through a branch, or different numbers of steps through a loop."""
        if self.varies(*walk.expressions(statement)):
            return True
        return isinstance(statement, ir.For | ir.While) and self._leaves_apart(statement.body, False)

    def _leaves_apart(self, body: Body, diverged: bool) -> bool:
        for statement in body:
            if isinstance(statement, ir.Jump) and diverged and statement.kind != "return":
                return True
            if isinstance(statement, ir.If):
                apart = diverged or self.varies(statement.condition)
                if self._leaves_apart(statement.body + statement.otherwise, apart):
                    return True
        return False

    def _visit(self, body: Body, diverged: bool) -> None:
        for statement in body:
            private = isinstance(statement, ir.Parallel | ir.Role | ir.Atomic | ir.Shuffle | ir.Vote | ir.Extern)
            apart = private or self.diverges(statement)
            if apart:
                self._varying.update(walk.bound(statement))
            if isinstance(statement, ir.Store) and (apart or diverged):
                self._varying.add(statement.buffer.root)
            for inner in walk.bodies(statement):
                self._visit(inner, diverged or apart)

    def scattered_fragments(self, body: Body, diverged: bool = False) -> set[Buffer]:
        """The fragments that per-thread code writes, and not in the same way in every thread."""
        result: set[Buffer] = set()
        for statement in body:
            if not isinstance(statement, ir.TileOp):
                apart = diverged or self.diverges(statement)
                if isinstance(statement, ir.Store) and apart:
                    result |= {buffer for buffer in effects.writes(statement) if buffer.scope == "fragment"}
                for inner in walk.bodies(statement):
                    result |= self.scattered_fragments(inner, apart)
        return result
