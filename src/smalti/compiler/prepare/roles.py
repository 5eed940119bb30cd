"""Roles: which threads run each tile operation, and so which threads hold each fragment."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from smalti import ir
from smalti.compiler.analysis import effects, tables
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.uniformity import Uniformity
from smalti.errors import CompileError
from smalti.ir import Body, Buffer, Expr, Statement, Var, build, values, walk

Mask = NDArray[np.bool_]


def find_roles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Turn branches that pick whole warps, or one thread, into roles."""
    kernel = _without_idle_shuffles(kernel, context.chip.warp)
    if not any(walk.bodies(step) and kernel.thread in walk.uses(step) for step, _ in effects.steps(kernel.body)):
        return kernel
    finder = _Finder(context.chip.warp, Uniformity(kernel))
    return _house_fragments(replace(kernel, body=tuple(finder.body(kernel.body, kernel.thread))), context)


def _without_idle_shuffles(kernel: ir.Kernel, warp: int) -> ir.Kernel:
    """Programs pass a warp's number through a shuffle, which changes nothing, and then branch on it."""

    def is_idle(value: Expr) -> bool:
        if not tables.follows_from(value, kernel.thread):
            return False
        table = tables.evaluate(value, {kernel.thread: (threads := np.arange(kernel.threads))})
        return bool((table == table[threads // warp * warp]).all())

    idle = [each for each in walk.find(kernel.body, ir.Shuffle) if is_idle(each.value)]
    if not idle:
        return kernel
    rewriter = walk.Rewriter({each.result: each.value for each in idle})
    for let in walk.find(kernel.body, ir.Let):
        if (value := rewriter(let.value)) is not let.value and value.vars == {kernel.thread} and not value.loads:
            rewriter.known[let.var] = value
    return replace(kernel, body=rewriter(walk.transform(kernel.body, lambda step: () if step in idle else None)))


class _Finder:
    def __init__(self, warp: int, uniformity: Uniformity) -> None:
        self._warp, self._uniformity = warp, uniformity

    def body(self, body: Body, thread: Var) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, ir.Parallel) or _parts_the_threads(statement, thread):
                yield statement
            elif isinstance(statement, ir.If) and _is_cooperative(statement):
                yield from self._branch(statement, thread, np.ones(thread.high + 1, bool), ir.TRUE)
            else:
                yield self._within(statement, thread)

    def _within(self, statement: Statement, thread: Var) -> Statement:
        """A role promises that all threads get as far as it, which divergent per-thread code does not."""
        is_computed = any(thread in each.vars and not each.loads for each in walk.expressions(statement))
        if walk.bodies(statement) and is_computed and walk.contains([statement], ir.TileOp):
            raise CompileError(
                "which threads reach the tile operation in here is known only at run time",
                statement.span,
                "Compare the thread index with constants alone, or move the operation out.",
            )
        if walk.bodies(statement) and (self._uniformity.diverges(statement) or thread in walk.uses(statement)):
            if not walk.contains([statement], ir.TileOp, ir.Barrier) and not effects.is_hand_scheduled((statement,)):
                return statement
        return walk.with_bodies(statement, lambda inner: self.body(inner, thread))

    def _varies(self, condition: Expr, thread: Var) -> bool:
        return thread in condition.vars or self._uniformity.varies(condition)

    def _branch(self, branch: ir.If, thread: Var, mask: Mask, before: Expr) -> Iterator[Statement]:
        """`mask` and `before` both say which threads the earlier branches of an if-elif chain left over."""
        parts = values.conjuncts(branch.condition)
        fixed = [part for part in parts if tables.follows_from(part, thread)]
        rest = values.all_of(part for part in parts if part not in fixed)
        if fixed and rest is not ir.TRUE and branch.otherwise and not self._varies(rest, thread):
            branch = replace(branch, condition=rest, body=(replace(branch, condition=values.all_of(fixed)),))
            fixed = []
        if not fixed or (rest is not ir.TRUE and branch.otherwise):
            if before is ir.TRUE:
                yield self._within(branch, thread)
            else:
                yield from self._under(mask, before, (branch,), thread, branch)
            return
        picks = values.all_of(fixed)
        chosen = np.asarray(tables.evaluate(picks, {thread: np.arange(len(mask))}), bool)
        body = walk.located(build.when(rest, branch.body), branch.span)
        yield from self._under(mask & chosen, values.all_of((before, picks)), body, thread, branch)
        mask, before = mask & ~chosen, values.all_of((before, values.negate(picks)))
        if len(branch.otherwise) == 1 and isinstance(branch.otherwise[0], ir.If):
            yield from self._branch(branch.otherwise[0], thread, mask, before)
        else:
            yield from self._under(mask, before, branch.otherwise, thread, branch)

    def _under(self, mask: Mask, condition: Expr, body: Body, thread: Var, branch: ir.If) -> Iterator[Statement]:
        members = np.flatnonzero(mask)
        if not body or not len(members):
            return
        first, count = int(members[0]), len(members)
        is_aligned = first % self._warp == 0 and count % self._warp == 0
        if count == len(mask):
            yield from self.body(body, thread)
        elif members[-1] - first < count and (is_aligned or count == 1):
            member = Var.ranging("member", count)
            inner = self.body(walk.substitute(body, {thread: member + first}), member)
            yield ir.Role(first, count, member, tuple(inner), span=branch.span)
        else:  # these threads cannot have a barrier to themselves, so all will take part in any tile operation
            yield ir.If(condition, body, span=branch.span)


def _parts_the_threads(step: Statement, thread: Var) -> bool:
    """Whether some threads jump out of a branch that picks them. Only roles that synchronise by hand may end apart."""
    if not isinstance(step, ir.If) or not effects.jumps_out((step,)) or effects.is_hand_scheduled((step,)):
        return False
    return any(tables.follows_from(part, thread) for part in values.conjuncts(step.condition))


def _is_cooperative(branch: ir.If) -> bool:
    """Whether anything in it involves other threads."""
    inside = branch.body + branch.otherwise
    shares = any(buffer.scope in ("shared", "fragment") for buffer in effects.touches(*inside))
    return shares or walk.contains(inside, ir.TileOp, ir.Barrier) or effects.is_hand_scheduled(inside)


def _placed(body: Body, threads: range) -> Iterator[tuple[Statement, range]]:
    for statement in body:
        yield statement, threads
        if not isinstance(statement, ir.Parallel):
            inner = threads[statement.first :][: statement.count] if isinstance(statement, ir.Role) else threads
            for part in walk.bodies(statement):
                yield from _placed(part, inner)


def _fragments(statement: Statement) -> list[Buffer]:
    read, written = effects.step_effects(statement)
    return list(dict.fromkeys(region.buffer.root for region in read + written if region.buffer.scope == "fragment"))


def _house_fragments(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """A fragment lives in the narrowest role that uses it, and wider roles leave their tile operations on it to that.

    One that several roles need lives in shared memory.
    """
    uses = [(step, threads, _fragments(step)) for step, threads in _placed(kernel.body, range(kernel.threads))]
    homes: dict[Buffer, range] = {}
    while True:
        before = dict(homes)
        for step, threads, fragments in uses:
            home = min((threads, *(homes.get(each, threads) for each in fragments)), key=len)
            for fragment in fragments if isinstance(step, ir.TileOp) else ():
                homes[fragment] = min(homes.get(fragment, home), home, key=len)
        if homes == before:
            break
    homeless: dict[Buffer, Buffer] = {}
    narrowed: dict[Statement, tuple[int, int]] = {}
    for step, threads, fragments in uses:
        inside = [homes[each] for each in fragments if each in homes and set(homes[each]) <= set(threads)]
        home = min(inside, key=len) if inside and isinstance(step, ir.TileOp) else threads
        if home != threads:
            narrowed[step] = home.start - threads.start, len(home)
        for fragment in fragments:
            is_read = not isinstance(step, ir.TileOp) and not (
                isinstance(step, ir.Store) and step.buffer.root is fragment
            )
            reads_a_replica = is_read and set(home) <= set(homes.get(fragment, home))
            if homes.setdefault(fragment, home) != home and not reads_a_replica and fragment not in homeless:
                context.fallback("layout", step.span, f"{fragment.name} is in shared memory: several roles use it")
                homeless[fragment] = replace(fragment, scope="shared")

    def narrow(step: Statement) -> Body | None:
        if step not in narrowed:
            return None
        return (ir.Role(*narrowed[step], Var.ranging("member", narrowed[step][1]), (step,)),)

    return replace(kernel, body=walk.rename(walk.transform(kernel.body, narrow), homeless))
