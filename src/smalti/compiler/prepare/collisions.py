"""Steps of a parallel loop that may touch the same element.

An update such as `B[f(i)] += x` becomes an atomic, unless the steps are proved to have elements of their own. So a
histogram is right, and a scatter by a permutation still is. A step that is seen to read what another one writes has no
right value, and is refused.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from smalti import ir
from smalti.compiler.analysis.steps import StepAccess, are_apart, element_tables, meet, written_buffers
from smalti.errors import CompileError
from smalti.ir import Body, Expr, Statement, Var, index, values, walk

_SAMPLE_SIZE = 4096  # stands for a dynamic size. It is large, since offsets that keep the steps apart often are
_COMBINERS = ("min", "max", "and", "or", "xor")


def settle_collisions(kernel: ir.Kernel) -> ir.Kernel:
    def rule(loop: Statement) -> Body | None:
        return (_with_atomics(loop),) if isinstance(loop, ir.Parallel) else None

    body = walk.transform(kernel.body, rule)
    sizes = (var for var in walk.free_vars(body) if var.dtype.is_integer)
    samples: dict[Var, ir.Index] = {var: values.const(min(var.high, _SAMPLE_SIZE), var.dtype) for var in sizes}
    if any(
        len({each.indices for each in one}) > 1
        for loop in walk.find(body, ir.Parallel)
        for one in written_buffers(loop).values()
    ):
        _check_samples(body, samples | dict.fromkeys((kernel.thread, *kernel.blocks), 0))
    return kernel if body == kernel.body else replace(kernel, body=body)


def _with_atomics(loop: ir.Parallel) -> ir.Parallel:
    lets = walk.find(loop.body, ir.Let)
    atomics: dict[Statement, ir.Atomic] = {}
    for buffer, accesses in written_buffers(loop).items():
        if buffer.dtype.kind != "bool" and not all(each.writes for each in accesses) and not are_apart(loop, accesses):
            stores = (each.statement for each in accesses if each.writes and isinstance(each.statement, ir.Store))
            atomics.update((store, atomic) for store in stores if (atomic := _as_atomic(store, lets, loop)))
    if not atomics:
        return loop
    body = walk.transform(loop.body, lambda step: (atomics[step],) if step in atomics else None)
    for let in reversed(lets):  # a read that only the update needed would now race with the others
        if let.var not in set().union(*map(walk.uses, walk.statements(body))):
            body = walk.transform(body, lambda step: () if step is let else None)  # noqa: B023
    return replace(loop, body=body)


def _as_atomic(store: ir.Store, lets: list[ir.Let], loop: ir.Parallel) -> ir.Atomic | None:
    """A store that combines the element's old value with one that does not depend on the buffer."""
    old, named = ir.Load(store.buffer, store.indices), dict[Expr, Expr]()
    others = [step for step in walk.find(loop.body, ir.Store) if step.buffer is store.buffer and step is not store]
    for let in lets if not others else ():  # with other stores, a name may hold an older value than the element's
        if old in walk.loads([value := walk.substitute(let.value, named)]):
            named[let.var] = value
    found = _operand(walk.substitute(store.value, named), old)
    if found is None or any(load.buffer.root is store.buffer.root for load in walk.loads([found[1]])):
        return None
    operation: Any = found[0]
    return ir.Atomic(operation, store.buffer, store.indices, values.cast(found[1], old.dtype), span=store.span)


def _operand(value: Expr, old: ir.Load) -> tuple[str, Expr] | None:
    """The operation and the x for which the value is operation(old, x)."""
    if value is old:
        return "add", values.const(0, old.dtype)
    if isinstance(value, ir.Sum):
        return ("add", value - old) if index.linear(value)[0].get(old) == 1 else None
    name = value.kind if isinstance(value, ir.Atom) else value.name if isinstance(value, ir.Op) else ""
    if name == "cast":
        is_lossless = value.dtype.is_float == old.dtype.is_float == value.operands[0].dtype.is_float
        is_lossless = is_lossless and value.dtype.bits >= old.dtype.bits
        return _operand(value.operands[0], old) if is_lossless else None
    for mine, other in ((0, 1), (1, 0)) if name in ("add", "sub", *_COMBINERS) else ():
        own, operand = value.operands[mine], value.operands[other]
        if name in _COMBINERS and (own is old or (own.operands == (old,) and value.dtype is old.dtype)):
            return name, operand
        if (
            name not in _COMBINERS
            and (name, mine) != ("sub", 1)
            and (inner := _operand(own, old))
            and inner[0] == "add"
        ):
            is_first = isinstance(inner[1], ir.Const) and inner[1].value == 0
            if is_first:
                return "add", values.apply("neg", (operand,), value.dtype) if name == "sub" else operand
            return "add", values.apply(name, (inner[1], operand), value.dtype)
    return None


def _check_samples(body: Body, known: dict[Var, ir.Index]) -> None:
    """Follow the first step of each serial loop, and refuse a parallel loop that collides there."""
    for step in body:
        if not walk.contains([step], ir.Parallel, ir.Let):
            continue
        if isinstance(step, ir.Parallel):
            if any(len({each.indices for each in accesses}) > 1 for accesses in written_buffers(step).values()):
                for loop in walk.find(walk.substitute((step,), known), ir.Parallel):
                    _refuse_collisions(loop)
        elif isinstance(step, ir.Let):
            known[step.var] = value if not (value := walk.substitute(step.value, known)).loads else step.var
        elif isinstance(step, ir.If):
            condition = walk.substitute(step.condition, known)
            for arm in _possible(step, condition):
                _check_samples(arm, known)
        elif isinstance(step, ir.For):
            start, stop = walk.substitute((step.start, step.stop), known)
            known[step.var] = start
            _check_samples(step.body if values.less(start, stop) is not ir.FALSE else (), known)
        else:
            _check_samples(walk.bodies(step)[0], known)


def _possible(branch: ir.If, condition: Expr) -> Iterator[Body]:
    yield from [branch.body] if condition is not ir.FALSE else []
    yield from [branch.otherwise] if condition is not ir.TRUE else []


def _refuse_collisions(loop: ir.Parallel) -> None:
    for buffer, accesses in written_buffers(loop).items():
        own: set[tuple[Expr, ...]] = set()  # a step that reads back what it stored expects the others to agree
        checked: list[StepAccess] = []
        for access in accesses:
            own.update([access.indices] if access.writes else [])
            if access.writes or access.indices not in own:
                inside = map(values.within, access.indices, buffer.shape)
                known = (each for each in inside if each.vars <= set(loop.vars) and not each.loads)
                checked.append(access._replace(conditions=(*access.conditions, *known)))
        found = list(zip(checked, element_tables(loop, checked, exactly=True) or (), strict=False))
        for reader, read in ((access, table) for access, table in found if not access.writes):
            if any(access.writes and access.indices != reader.indices and meet(table, read) for access, table in found):
                raise CompileError(
                    f"a step of this T.Parallel reads an element of {buffer.name} that another step writes",
                    reader.statement.span,
                    "Write to another buffer, or read from a copy, or loop with T.serial.",
                )
