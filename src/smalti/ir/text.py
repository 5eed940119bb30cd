"""The IR as text: for people, and for cache keys. It shows every field, and is the same in every process."""

import dataclasses
from collections.abc import Iterator, Mapping

from smalti.ir import walk
from smalti.ir.dtypes import INT32
from smalti.ir.expr import Address, Atom, Buffer, Const, Expr, Load, Op, Sum, Var
from smalti.ir.program import Kernel, Program
from smalti.ir.statements import Body, If, Let, Region, Statement, Store

_INFIX = {"mul": "*", "floordiv": "//", "floormod": "%", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def show(node: object, lines: bool = False) -> str:
    """Any part of the IR as text; with `lines`, each statement also names its place in the user's source."""
    text = _Text(lines)
    if isinstance(node, Program):
        return "\n".join(text.program(node))
    if isinstance(node, Kernel):
        return "\n".join(text.kernel(node))
    if isinstance(node, Statement):
        node = (node,)
    if isinstance(node, tuple) and node and isinstance(node[0], Statement):
        return "\n".join(text.body(node, 0))
    return text.part(node)


class _Text:
    def __init__(self, lines: bool) -> None:
        self.lines = lines
        self.names: dict[Var | Buffer, str] = {}
        self.taken: dict[str, int] = {}

    def name(self, thing: Var | Buffer) -> str:
        if thing not in self.names:
            count = self.taken[thing.name] = self.taken.get(thing.name, 0) + 1
            self.names[thing] = thing.name if count == 1 else f"{thing.name}'{count}"
        return self.names[thing]

    def program(self, program: Program) -> Iterator[str]:
        yield f"program {program.name}({self.fields(program, 'name', 'kernels')})"
        for thing in (*program.sizes, *program.parameters, *program.workspaces):
            yield f"  {self.declare(thing)}"
        for kernel in program.kernels:
            yield from self.kernel(kernel)

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        known = set(self.names)
        yield f"kernel {kernel.name}({self.fields(kernel, 'name', 'body', 'tile_loops')}):"
        yield from (f"  {self.declare(buffer)}" for buffer in walk.buffers(kernel.body) if buffer not in known)
        yield from self.body(kernel.body, 1)

    def declare(self, thing: Var | Buffer) -> str:
        if isinstance(thing, Var):
            return f"{self.name(thing)}: {thing.dtype} in {thing.low}..{thing.high}"
        rest = self.fields(thing, "name", "dtype", "shape", "scope", "serial")
        return f"{self.name(thing)}: {thing.scope} {thing.dtype}{self.part(thing.shape)} {rest}".rstrip()

    def body(self, body: Body, depth: int) -> Iterator[str]:
        for statement in body:
            place = f"  # {statement.span}" if self.lines and statement.span else ""
            scheduled = ", ".join(f"{key}={value}" for key, value in statement.placement._asdict().items() if value)
            yield f"{'  ' * depth}{self.head(statement)}{scheduled and f'  [{scheduled}]'}{place}"
            for position, inner in enumerate(walk.bodies(statement)):
                if position and inner:
                    yield f"{'  ' * depth}else:"
                yield from self.body(inner, depth + 1)

    def head(self, statement: Statement) -> str:
        if isinstance(statement, Let):
            return f"{self.name(statement.var)} = {self.part(statement.value)}"
        if isinstance(statement, Store):
            sign = "<-" if statement.asynchronous else "="
            return f"{self.part(Load(statement.buffer, statement.indices))} {sign} {self.part(statement.value)}"
        if isinstance(statement, If):
            return f"if {self.part(statement.condition)}:"
        colon = ":" if walk.bodies(statement) else ""
        return f"{type(statement).__name__}({self.fields(statement, 'body')}){colon}"

    def fields(self, node: object, *hidden: str) -> str:
        assert dataclasses.is_dataclass(node)
        shown = []
        for field in dataclasses.fields(node):
            value = getattr(node, field.name)
            if field.name not in ("span", "placement", *hidden) and value != field.default and value != {}:
                shown.append(f"{field.name}={self.part(value)}")
        return ", ".join(shown)

    def part(self, node: object) -> str:
        if isinstance(node, Var | Buffer):
            return self.name(node)
        if isinstance(node, Expr):
            return self.expression(node)
        if isinstance(node, Region):
            sides = (
                self.part(start)
                if isinstance(extent, Const) and extent.value == 1
                else f"{self.part(start)} +: {self.part(extent)}"
                for start, extent in zip(node.start, node.extent, strict=True)
            )
            return f"{self.name(node.buffer)}[{', '.join(sides)}]"
        if isinstance(node, tuple):
            return f"({', '.join(map(self.part, node))})"
        if isinstance(node, Mapping):
            return f"{{{', '.join(f'{self.part(key)}: {self.part(value)}' for key, value in node.items())}}}"
        if dataclasses.is_dataclass(node) and type(node).__dataclass_params__.repr:  # type: ignore[union-attr]
            return f"{type(node).__name__}({self.fields(node)})"
        return repr(node)

    def tight(self, node: Expr) -> str:
        loose = isinstance(node, Sum) or (isinstance(node, Atom) and node.kind in _INFIX)
        return f"({self.part(node)})" if loose else self.part(node)

    def expression(self, node: Expr) -> str:
        if isinstance(node, Const):
            return str(node.value) if node.dtype is INT32 else f"{node.dtype}({node.value})"
        if isinstance(node, Sum):
            terms = [self.tight(term) + (f" * {weight}" if weight != 1 else "") for term, weight in node.terms]
            return " + ".join(terms + [str(node.offset)] * bool(node.offset)).replace("+ -", "- ")
        if isinstance(node, Atom) and node.kind in _INFIX:
            return f" {_INFIX[node.kind]} ".join(map(self.tight, node.operands))
        if isinstance(node, Op) and node.name in _COMPARISONS:
            return f"({f' {_COMPARISONS[node.name]} '.join(map(self.part, node.operands))})"
        operands = ", ".join(map(self.part, node.operands))
        if isinstance(node, Load | Address):
            prefix = "" if isinstance(node, Load) else "offset " if node.window else "&"
            return f"{prefix}{self.name(node.buffer)}[{operands}]"
        if isinstance(node, Op):
            names = {"cast": node.dtype.name, "reinterpret": f"bits_as_{node.dtype}"}
            return f"{names.get(node.name, node.name)}({operands})"
        assert isinstance(node, Atom)
        return f"{node.kind}({operands})"
