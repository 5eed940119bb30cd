"""Steps of a parallel loop that may touch the same element.

Updates become atomics. A step that is still seen to read what another one writes has no right value, and is refused.
"""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.steps import StepAccess, element_tables, meet, tells_the_step, written_buffers
from smalti.compiler.prepare.updates import with_atomics
from smalti.errors import CompileError
from smalti.ir import Body, Expr, Statement, Var, index, values, walk

_SAMPLE_SIZE = 4096  # dynamic sizes get its multiples. It is large, since offsets that keep the steps apart often are
_SAMPLE_STEPS = 2  # of each serial loop


def settle_collisions(kernel: ir.Kernel) -> ir.Kernel:
    def rule(loop: Statement) -> Body | None:
        return (with_atomics(loop),) if isinstance(loop, ir.Parallel) else None

    body = walk.transform(kernel.body, rule)
    if suspects := set(filter(_is_suspect, walk.find(body, ir.Parallel))):
        bounds = (each.vars for loop in suspects for each in loop.extents)
        sizes = frozenset().union(*bounds, *(buffer.vars for buffer in walk.buffers(suspects))) & walk.free_vars(body)
        samples: dict[Var, ir.Index] = {
            var: values.const(min(var.high, _SAMPLE_SIZE * (1 + number % 4)), var.dtype)
            for number, var in enumerate(sorted(sizes, key=lambda var: var.name))
        }
        for number in range(_SAMPLE_STEPS):
            _check_samples(body, samples | dict.fromkeys((kernel.thread, *kernel.blocks), 0), suspects, number)
    return kernel if body == kernel.body else replace(kernel, body=body)


def _is_suspect(loop: ir.Parallel) -> bool:
    return any(
        not all(each.writes for each in accesses)
        and (len({each.indices for each in accesses}) > 1 or not tells_the_step(accesses[0].indices, loop))
        for accesses in written_buffers(loop).values()
    )


def _check_samples(body: Body, known: dict[Var, ir.Index], suspects: set[ir.Parallel], number: int) -> None:
    """Follow this step of each serial loop, or its last, and refuse a parallel loop that collides there."""
    for step in body:
        if not walk.contains([step], ir.Parallel, ir.Let):
            continue
        if isinstance(step, ir.Parallel):
            for loop in walk.find(walk.substitute((step,), known), ir.Parallel) if step in suspects else ():
                _refuse_collisions(loop)
        elif isinstance(step, ir.Let):
            known[step.var] = value if not (value := walk.substitute(step.value, known)).loads else step.var
        elif isinstance(step, ir.If):
            for arm in _possible(step, walk.substitute(step.condition, known)):
                _check_samples(arm, known, suspects, number)
        elif isinstance(step, ir.For):
            start, stop = walk.substitute((step.start, step.stop), known)
            if values.less(start, stop) is not ir.FALSE:
                known[step.var] = start + (number if values.less(start + number, stop) is ir.TRUE else 0)
                _check_samples(step.body, known, suspects, number)
        else:
            _check_samples(walk.bodies(step)[0], known, suspects, number)


def _possible(branch: ir.If, condition: Expr) -> Iterator[Body]:
    yield from [branch.body] if condition is not ir.FALSE else []
    yield from [branch.otherwise] if condition is not ir.TRUE else []


def _refuse_collisions(loop: ir.Parallel) -> None:
    for root, accesses in written_buffers(loop).items():
        own: set[tuple[Expr, ...]] = set()  # a step that reads back what it stored expects the others to agree
        checked: list[StepAccess] = []
        for access in accesses:
            own.update([access.indices] if access.writes else [])
            if access.writes or access.indices not in own:
                inside = (each for each in access.bounds if each.vars <= set(loop.vars) and not each.loads)
                certain = (each for each in access.conditions if not _tests_element(each, access))
                checked.append(access._replace(conditions=(*certain, *inside)))
        found = list(zip(checked, element_tables(loop, checked, exactly=True) or (), strict=False))
        for reader, read in ((access, table) for access, table in found if not access.writes):
            writers = ((access, table) for access, table in found if access.writes and meet(table, read))
            if any(access.indices != reader.indices or _tells_steps_apart(access, loop) for access, _ in writers):
                raise CompileError(
                    f"a step of this T.Parallel reads an element of {root.name} that another step writes",
                    reader.statement.span,
                    "Write to another buffer, or read from a copy, or use a reduction, an atomic or T.serial.",
                )


def _tests_element(condition: Expr, access: StepAccess) -> bool:
    """Whether a store is chosen by what it replaces, as in a running maximum. Several steps may then make it."""
    store = access.statement
    return isinstance(store, ir.Store) and ir.Load(store.buffer, store.indices) in walk.loads([condition])


def _tells_steps_apart(access: StepAccess, loop: ir.Parallel) -> bool:
    """Whether steps that store to one element may store different values."""
    assert isinstance(access.statement, ir.Store)
    value, indices = access.statement.value, access.statement.indices
    for let in reversed(walk.find(loop.body, ir.Let)):
        value, indices = walk.substitute(value, {let.var: let.value}), walk.substitute(indices, {let.var: let.value})
    same = {each: Var.holding("position", each) for each in indices if index.constant(each) is None}
    return not walk.substitute(value, same).vars.isdisjoint(loop.vars)
