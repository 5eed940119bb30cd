"""Giving each role of a schedule a body of its own."""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.context import Context
from smalti.compiler.schedule.slices import Slicer
from smalti.ir import Body, Statement, Var, walk


def added_roles(body: Body) -> list[ir.AddedRole]:
    """In the order of their threads: the largest first, so that warpgroups stay aligned."""
    roles = dict.fromkeys(step.placement.role for step in walk.statements(body))
    return sorted(filter(None, roles), key=lambda role: -role.threads)


def consumer_part(body: Body) -> Body:
    """What is left for the user's threads."""
    return walk.transform(body, lambda step: () if step.placement.role else None)


def split_roles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """An added role runs its own statements, within copies of the scalar code and the control flow that they need."""
    if not (added := added_roles(kernel.body)):
        return kernel
    slicer = Slicer(kernel.body)
    naming = [let for let in walk.find(kernel.body, ir.Let) if let.var in kernel.places]  # for the simulator's faults
    roles, first = [ir.Role(0, kernel.threads, kernel.thread, consumer_part(kernel.body))], kernel.threads
    for role in added:
        own = [step for step in walk.statements(kernel.body) if step.placement.role is role]
        body = tuple(_only(kernel.body, slicer.needed([*walk.statements(own), *naming])))
        count = max(role.threads, context.chip.warp)
        member = Var.ranging("member", role.threads)
        body = walk.substitute(body, {kernel.thread: member if role.threads > 1 else 0})
        if role.threads == 1:
            body, member = (ir.Role(0, 1, member, body),), Var.ranging("member", count)
        roles.append(ir.Role(first, count, member, body, is_added=True))
        first += count
    return replace(kernel, threads=first, thread=Var.ranging("thread", first), body=walk.located(roles, kernel.span))


def _only(body: Body, kept: set[Statement]) -> Iterator[Statement]:
    """The stages are those of the user's threads, so they are dropped."""
    for step in body:
        if step in kept:
            inner = walk.with_bodies(step, lambda part: _only(part, kept))
            yield replace(inner, placement=ir.Placement(step.placement.role)) if step.placement.position else inner
