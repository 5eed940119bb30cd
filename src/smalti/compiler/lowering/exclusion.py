"""Where a role's threads keep out of each other's way by themselves, so that a barrier is needless or would hang."""

import numpy as np

from smalti import ir
from smalti.compiler.analysis import effects, tables
from smalti.ir import Body, Buffer, Statement, Var, values, walk


def is_for_one_thread(step: Statement, thread: Var) -> bool:
    """Whether it is a branch that only one thread can enter."""
    if not isinstance(step, ir.If) or step.otherwise or walk.contains(step.body, ir.TileOp, ir.Role, ir.Barrier):
        return False
    parts = [part for part in values.conjuncts(step.condition) if part.vars == {thread} and tables.is_tabular(part)]
    threads = {thread: np.arange(thread.high + 1)}
    return bool(parts) and np.count_nonzero(tables.evaluate(values.all_of(parts), threads)) == 1


def polled(step: Statement) -> set[Buffer]:
    """The buffers whose atomics a `while` loop in it waits on."""
    atomics = (atomic for loop in walk.find([step], ir.While) for atomic in walk.find(loop.body, ir.Atomic))
    return {atomic.buffer.root for atomic in atomics if atomic.result}


def critical_section(body: Body, start: int) -> Body:
    """The statements from a loop that spins for a lock to the one that frees it, if one starts here."""
    loop = body[start]
    taking = (each for each in walk.find([loop], ir.Atomic) if each.operation in ("cas", "exchange") and each.result)
    locks = {atomic.buffer.root for atomic in taking} if isinstance(loop, ir.While) else set()
    ends = (at for at in range(start + 1, len(body)) if locks & effects.writes(body[at])) if locks else iter(())
    section = body[start : next(ends, start - 1) + 1]
    return () if walk.contains(section, ir.TileOp, ir.Role, ir.Barrier) else section


def has_critical_section(step: Statement) -> bool:
    bodies = (body for inner in walk.statements([step]) for body in walk.bodies(inner))
    return any(critical_section(body, start) for body in bodies for start in range(len(body)))
