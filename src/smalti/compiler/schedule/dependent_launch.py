"""Programmatic dependent launch: a kernel starts while the one before it still runs, and waits for that one itself.

    ... set-up, and loads of tensors that the launch before does not write ...
    DependencyWait       before a thread's first other access to global memory
    LaunchDependents     the next launch may start, if this kernel is one of those that start early themselves

The trigger never comes before the wait, and no block ends without having waited. So at most two launches are in flight,
and a tensor may be read early if the one launch before does not write it.
"""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import Dependences, is_ordered
from smalti.compiler.schedule.early_loads import load_early
from smalti.ir import Body, Buffer, Statement, values, walk


def with_early_tensors(program: ir.Program) -> Iterator[ir.Kernel]:
    """The kernels, each with what it may read early: its constants, and behind another all that none has written.

    One that may be the first to run, as in the second arm of a branch, could then not start early at all.
    """
    written: set[Buffer] = set()
    for number, kernel in enumerate(program.kernels):
        written |= effects.writes(*kernel.body) | walk.escaped(kernel.body)
        read = (each for each in walk.buffers(kernel.body) if each in program.parameters)
        conditions = set(values.conjuncts(kernel.when))
        follows = any(conditions.issuperset(values.conjuncts(other.when)) for other in program.kernels[:number])
        early = [each for each in read if (follows or each in kernel.constants) and not each.symmetric]
        changed = {each for each in early for other in written if each is other or kernel.may_alias(each, other)}
        yield replace(kernel, early=tuple(each for each in early if each not in changed))


def overlap_launch(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    if context.chip.dependent_launch:
        dependences, text = Dependences(kernel), "it starts while the kernel before it is still running"
        is_cooperative = any(barrier.scope == "grid" for barrier in walk.find(kernel.body, ir.Barrier))
        illegal = "all its blocks must start together" if is_cooperative else ""
        unwise = "" if kernel.overlaps else _drawback(kernel, dependences)
        if context.chooses("dependent_launch", kernel.span, text, illegal, unwise):
            touched = set() if dependences.hears_from_outside else effects.touches(*kernel.body)
            kernel = replace(kernel, early=tuple(each for each in kernel.early if each in touched), overlaps=True)
            return _with_waits(load_early(kernel, context))
    body = walk.transform(kernel.body, lambda step: () if isinstance(step, ir.LaunchDependents) else None)
    return replace(kernel, body=body, overlaps=False, early=())


def _drawback(kernel: ir.Kernel, dependences: Dependences) -> str:
    if dependences.blocks_may_wait:
        return "it may wait for other kernels, from which the next launch would take the SMs"
    if any(each.address is not None for each in effects.writes(*kernel.body)):
        return "it writes through a pointer, perhaps to the next kernel's constants"
    for step, _ in effects.steps(kernel.body):
        if isinstance(step, ir.For | ir.While) and not (is_ordered(step) or walk.contains([step], ir.Gemm, ir.Reduce)):
            is_short = isinstance(step, ir.For) and step.kind in ("unrolled", "vector")
            loaded = [each for each in effects.reads(step) if each.scope == "global" and each not in kernel.early]
            stores = any(each.scope == "global" for each in effects.writes(step))
            if stores and not is_short and not all(map(dependences.is_written, loaded)):
                return "a loop's loads could no longer pass its stores"
    return ""


def _triggers(kernel: ir.Kernel) -> bool:
    """Whether the next launch is likely to have use for an early start. Else it starts when all blocks have ended."""
    return (
        bool(kernel.constants)
        or effects.has_added_roles(kernel.body)
        or walk.contains(kernel.body, ir.LaunchDependents)
    )


def _first_beside(step: Statement, before: list[Statement]) -> int:
    """Where the roles begin that may run side by side with this one. Nothing may come between them."""
    first = len(before)
    while first and isinstance(step, ir.Role) and isinstance(before[first - 1], ir.Role):
        first -= 1
    return first if effects.meets_others(tuple(before[first:])) else len(before)


def _with_waits(kernel: ir.Kernel) -> ir.Kernel:
    has_roles = effects.has_added_roles(kernel.body)

    def must_wait(step: Statement) -> bool:
        read, written = walk.effects(step)
        touched = [each.buffer for each in read if each.buffer.root not in kernel.early] + [x.buffer for x in written]
        returns = any(jump.kind == "return" for jump in walk.find([step], ir.Jump))
        is_visible = any(each.ordering().is_visible for each in walk.statements([step]))
        return returns or is_visible or any(buffer.scope == "global" for buffer in touched)

    def is_entered(step: Statement, is_added: bool) -> bool:
        """A producer works out where its tile is before it waits. To wait again in later turns costs nothing."""
        return (
            bool(kernel.early or is_added)
            if isinstance(step, ir.If)
            else is_added and getattr(step, "kind", "") == "blocks"
        )

    def placed(body: Body, ends: bool, is_added: bool = False) -> Body:
        """For threads that may not have waited. If the body `ends` the block's first thread, that must wait."""
        result: list[Statement] = []
        for position, step in enumerate(body):
            if isinstance(step, ir.Role) and (has_roles or kernel.early):
                result.append(
                    replace(
                        step, body=placed(step.body, ends and has_roles and not position, is_added or step.is_added)
                    )
                )
            elif not must_wait(step):
                result += walk.transform([step], lambda each: () if isinstance(each, ir.LaunchDependents) else None)
            elif is_entered(step, is_added) and not must_wait(walk.with_bodies(step, lambda _: ())):
                result.append(walk.with_bodies(step, lambda inner: placed(inner, False, is_added)))
            else:
                first = _first_beside(step, result)
                return (*result[:first], ir.DependencyWait(span=step.span), *result[first:], *body[position:])
        is_missing = ends and not (has_roles and body is kernel.body)
        return (*result, *([ir.DependencyWait(span=kernel.span)] if is_missing else ()))

    body = placed(kernel.body, True)
    if not walk.contains(body, ir.LaunchDependents) and _triggers(kernel):
        body = walk.transform(
            body, lambda step: (step, ir.LaunchDependents()) if isinstance(step, ir.DependencyWait) else None
        )
    return replace(kernel, body=body)
