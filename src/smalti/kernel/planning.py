"""The launch plan of a program: its signature from tile IR, and its launches from thread IR."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.boxes import COORDINATES
from smalti.errors import CompileError, Span
from smalti.ir import signature, walk
from smalti.kernel.aliasing import safe_aliases
from smalti.runtime import plan
from smalti.runtime.dtypes import POINTER
from smalti.runtime.formulas import combine, is_needed, sources
from smalti.runtime.plan import Formula, Operator, Plan

_TMA_ALIGNMENT = 16
_DIRECT: dict[str, Operator] = {
    "add": "+",
    "mul": "*",
    "floordiv": "//",
    "floormod": "%",
    "min": "min",
    "max": "max",
    "lt": "<",
    "eq": "==",
}


class _NotOnHost(Exception):
    """An expression that a formula cannot say."""


def signature_of(program: ir.Program, aliases: Iterable[tuple[str, str]] = ()) -> Plan:
    """A plan with no launches. `aliases` are the pairs of tensors that the author says may be the same."""
    pairs = sorted({*safe_aliases(program), *_declared(program, aliases)})
    read, written = _touched(program)

    def describe(parameter: ir.Buffer | ir.Var) -> plan.TensorParameter | plan.ScalarParameter:
        if isinstance(parameter, ir.Var):
            return plan.ScalarParameter(
                parameter.name, POINTER if parameter in program.pointers else parameter.dtype.name
            )
        others = tuple(other for name, other in pairs if name == parameter.name)
        allocated = parameter in program.outputs or parameter in program.workspaces
        return replace(
            _tensor(program, parameter),
            read=parameter in read,
            written=allocated or parameter in written,
            may_alias=others,
        )

    result = Plan(
        program.name,
        tuple(map(describe, (*program.parameters, *program.workspaces))),
        tuple(plan.Size(size.name, size.high) for size in program.sizes),
        results=tuple(output.name for output in program.outputs),
        requirements=tuple(_assumptions(program)),
    )
    _check_sizes(program, result)
    for kernel in program.kernels:
        _grid(program, kernel)
    return result


def with_launches(base: Plan, lowered: ir.Program) -> Plan:
    """`base` is the signature of the program before lowering, which may have added workspaces."""
    known = {parameter.name for parameter in base.parameters}
    added = [_tensor(lowered, workspace) for workspace in lowered.workspaces if workspace.name not in known]
    alignments = _alignments(lowered)
    parameters = tuple(
        replace(parameter, alignment=alignments.get(parameter.name, 1))
        if isinstance(parameter, plan.TensorParameter)
        else parameter
        for parameter in (*base.parameters, *added)
    )
    launches: tuple[plan.Launch, ...] = ()
    for kernel in lowered.kernels:
        launches += (_launch(lowered, kernel, launches),)
    requirements = (*base.requirements, *dict.fromkeys(_map_limits(lowered)))
    return replace(base, parameters=parameters, launches=launches, requirements=requirements)


def _map_limits(program: ir.Program) -> Iterator[plan.Requirement]:
    arguments = (each for kernel in program.kernels for each in signature.arguments(program, kernel))
    for given in (each for each in arguments if isinstance(each, ir.TensorMap)):
        for extent in given.shape:
            if extent.high >= COORDINATES:
                yield plan.Requirement(
                    ("<", formula(extent, program, "a tensor map", program.span), COORDINATES),
                    f"TMA cannot reach {given.tensor.name!r}, which has a dimension of 2**31 or more: "
                    "compile with pass_configs={'smalti.tma': False}",
                )


def formula(node: ir.Expr, program: ir.Program, what: str, span: Span | None) -> Formula:
    try:
        return _formula(node, program)
    except _NotOnHost as error:
        remedy = "Use only integer arithmetic on constants, dynamic sizes and integer parameters."
        raise CompileError(
            f"{what} must be known before the launch, but uses {error}", span or program.span, remedy
        ) from None


@functools.lru_cache(1 << 10)  # the share of a split loop names the same sizes many times
def _formula(node: ir.Expr, program: ir.Program) -> Formula:
    if not node.dtype.is_float:
        if isinstance(node, ir.Const):
            return int(node.value)
        if (
            isinstance(node, ir.Var)
            and node in (*program.sizes, *program.parameters, ir.SM_COUNT)
            and node not in program.pointers
        ):
            return node.name
        if isinstance(node, ir.Sum):
            terms: list[Formula] = [_scaled(_formula(term, program), weight) for term, weight in node.terms]
            return combine("+", terms[1:] + [node.offset] * bool(node.offset), terms[0])
        if isinstance(node, ir.Atom | ir.Op):
            name = walk.operation_of(node)
            if (
                result := _operation(name, [_formula(operand, program) for operand in node.operands], node)
            ) is not None:
                return result
    raise _NotOnHost(ir.show(node))


def _scaled(term: Formula, weight: int) -> Formula:
    return term if weight == 1 else ("*", term, weight)


def _sign(term: Formula) -> Formula:
    return "+", 1, _scaled(("<", term, 0), -2)


def _operation(name: str, operands: Sequence[Formula], node: ir.Expr) -> "Formula | None":
    is_condition = node.dtype is ir.dtypes.BOOL
    match name, operands:
        case _, [left, right] if name in _DIRECT:
            return _DIRECT[name], left, right
        case "and" | "or", [left, right] if is_condition:
            return "and" if name == "and" else "or", left, right
        case "sub", [left, right]:
            return "+", left, _scaled(right, -1)
        case "le", [left, right]:
            return "==", ("<", right, left), 0
        case "ne", [left, right]:
            return "==", ("==", left, right), 0
        case "truncdiv" | "truncmod", [left, right]:
            sign, other = _sign(left), _sign(right)
            sizes: tuple[Formula, Formula] = ("*", left, sign), ("*", right, other)
            return ("*", sign, ("%", *sizes)) if name == "truncmod" else ("*", ("*", sign, other), ("//", *sizes))
        case "select", [condition, chosen, otherwise]:
            return "+", ("*", condition, chosen), ("*", ("==", condition, 0), otherwise)
        case "not", [value] if is_condition:
            return "==", value, 0
        case "neg", [value]:
            return _scaled(value, -1)
        case "abs", [value]:
            return "max", value, _scaled(value, -1)
        case "cast", [value]:
            return ("or", value, 0) if is_condition else value
    return None


def _tensor(program: ir.Program, buffer: ir.Buffer) -> plan.TensorParameter:
    def formulas(nodes: Iterable[ir.Expr]) -> tuple[Formula, ...]:
        return tuple(formula(node, program, f"the layout of {buffer.name!r}", buffer.span) for node in nodes)

    dtype, shape, steps = buffer.declared or (buffer.dtype.name, buffer.shape, buffer.strides)
    tensor = plan.TensorParameter(buffer.name, dtype, formulas(shape), None if steps is None else formulas(steps))
    if buffer in program.workspaces:
        return replace(tensor, origin="workspace", zeroed=buffer.zeroed)
    return replace(tensor, origin="output") if buffer in program.outputs else tensor


def _touched(program: ir.Program) -> tuple[set[ir.Buffer], set[ir.Buffer]]:
    """The tensors that are read, and those that are written. One whose address is taken may be both."""
    body = [statement for kernel in program.kernels for statement in kernel.body]
    escaped = walk.escaped(body)
    reads, writes = walk.effects(*body)
    return escaped | {region.buffer.root for region in reads}, escaped | {region.buffer.root for region in writes}


def _declared(program: ir.Program, aliases: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    tensors = [parameter.name for parameter in program.parameters if isinstance(parameter, ir.Buffer)]
    for pair in aliases:
        for name in pair:
            if name not in tensors:
                raise CompileError(
                    f"may_alias names {name!r}, which is not a tensor parameter",
                    program.span,
                    f"Choose among {', '.join(tensors)}.",
                )
        yield pair


def _assumptions(program: ir.Program) -> Iterator[plan.Requirement]:
    """What a kernel assumes or asserts of the sizes alone, ahead of any branch, is checked before the launch."""
    for kernel in program.kernels:
        idle = combine("or", (("<", extent, 1) for extent in _grid(program, kernel)), 0)
        if kernel.when is not ir.TRUE:
            idle = "or", idle, ("==", formula(kernel.when, program, "a launch's condition", kernel.span), 0)
        for statement in kernel.body:
            if walk.contains([statement], ir.Jump):
                break
            if isinstance(statement, ir.Assert) and statement.assumed:
                try:
                    condition = _formula(statement.condition, program)
                except _NotOnHost:
                    continue
                yield plan.Requirement(
                    ("or", idle, condition), f"the kernel assumes {ir.show(statement.condition)}, which is false here"
                )


def _check_sizes(program: ir.Program, result: Plan) -> None:
    shown = {source.size for source in sources(result)} | {parameter.name for parameter in result.parameters}
    for size in result.sizes:
        if size.name not in shown:
            users = [
                p
                for p in program.parameters
                if isinstance(p, ir.Buffer) and any(var.name == size.name for var in p.vars)
            ]
            remedy = (
                f"Make {size.name} an extent or a stride of a tensor that the caller passes, or a parameter of its own."
            )
            raise CompileError(
                f"no argument gives the dynamic size {size.name!r}", (users and users[0].span) or program.span, remedy
            )


def _grid(program: ir.Program, kernel: ir.Kernel) -> tuple[Formula, Formula, Formula]:
    x, y, z, *_ = (*(formula(extent, program, "the grid", kernel.span) for extent in kernel.grid), 1, 1, 1)
    return x, y, z


def _overlaps(kernel: ir.Kernel, earlier: Sequence[plan.Launch]) -> Formula:
    """That a tensor is not being written follows from the program only behind one of the program's own launches."""
    if kernel.overlaps and not set(kernel.early) <= set(kernel.constants):
        return combine("or", map(is_needed, earlier), 0)
    return int(kernel.overlaps)


def _launch(program: ir.Program, kernel: ir.Kernel, earlier: Sequence[plan.Launch]) -> plan.Launch:
    def formulas(nodes: Iterable[ir.Expr]) -> tuple[Formula, ...]:
        return tuple(formula(node, program, "a tensor map", kernel.span) for node in nodes)

    def argument(given: signature.Argument) -> plan.Argument:
        if isinstance(given, ir.TensorMap):
            name, dtype = given.tensor.root.name, "tfloat32" if given.rounds else given.dtype.name
            shape, box = given.shape, given.box
            if given.pads:  # such a map counts in codes
                dtype, shape, box = plan.PADDED_CODES, (shape[0] * 2, *shape[1:]), (box[0] * 2, *box[1:])
            return plan.TensorMap(
                name, dtype, formulas(shape), formulas(given.strides), formulas(box), given.swizzle, given.piece
            )
        if isinstance(given, ir.Buffer) or given in program.parameters:
            return plan.Passed(given.name)
        return plan.Computed(
            formula(kernel.computed.get(given, given), program, given.name, kernel.span), given.dtype.name
        )

    return plan.Launch(
        signature.symbol(kernel),
        tuple(map(argument, signature.arguments(program, kernel))),
        _grid(program, kernel),
        (kernel.threads, 1, 1),
        kernel.shared_bytes,
        kernel.cluster,
        any(barrier.scope == "grid" for barrier in walk.find(kernel.body, ir.Barrier)),
        formula(kernel.when, program, "a launch's condition", kernel.span),
        _overlaps(kernel, earlier),
        tuple(tensor.name for tensor in kernel.early),
        walk.contains(kernel.body, ir.LaunchDependents),
    )


def _alignments(program: ir.Program) -> dict[str, int]:
    """The widest access to each tensor, in bytes."""
    widths: list[tuple[ir.Buffer, int]] = []
    for kernel in program.kernels:
        widths += [(buffer, buffer.dtype.bytes) for buffer in walk.buffers(kernel.body)]
        for statement in walk.statements(kernel.body):
            if isinstance(statement, ir.Move):
                sides = (side for side in (statement.source, statement.target) if side.buffer.scope == "global")
                widths += [(side.buffer, side.extents[-1] * side.buffer.dtype.bytes) for side in sides]
            elif isinstance(statement, ir.TensorLoad | ir.TensorStore):
                widths.append((statement.map.tensor, _TMA_ALIGNMENT << statement.map.pads))
            elif isinstance(statement, ir.Extern):
                widths += [(each.tensor, _TMA_ALIGNMENT) for each in statement.maps]
    tensors = (*program.parameters, *program.workspaces)
    return {
        buffer.root.name: width for buffer, width in sorted(widths, key=lambda pair: pair[1]) if buffer.root in tensors
    }
