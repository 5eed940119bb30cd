"""Makes every access that is not proved to be in range safe.

Outside a global tensor, a load gives the safe value and a store is dropped. Outside any other buffer, an access stops
the kernel: here it would otherwise reach the rest of the process.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from smalti import ir
from smalti.ir import build, index, values, walk


def guard(body: ir.Body, safe_values: Mapping[ir.Buffer, ir.Expr]) -> ir.Body:
    return walk.transform(body, lambda statement: _Guards(safe_values, statement.span).guard(statement))


def trap_message(buffer: ir.Buffer) -> str | None:
    """A trap is a buffer with no memory. Loading from it stops the kernel, with its name as the message."""
    return buffer.name if buffer.scope == "barrier" else None


class _Guards(walk.Rewriter):
    def __init__(self, safe_values: Mapping[ir.Buffer, ir.Expr], span: ir.Span | None) -> None:
        super().__init__()
        self._safe_values, self._span = safe_values, span

    def load(self, node: ir.Load) -> ir.Expr:
        buffer, indices = node.buffer, self(node.indices)
        if buffer.scope == "global":
            outside = values.cast(self._safe_values.get(buffer, index.lift(0)), buffer.dtype)
        else:
            outside = build.load(build.allocate(_out_of_range(buffer), buffer.dtype, (), "barrier", self._span))
        return values.select(inside(ir.Region.at(buffer, *indices)), ir.Load(buffer, indices), outside)

    def guard(self, statement: ir.Statement) -> Iterable[ir.Statement]:
        """Its bodies are guarded already."""
        match statement:
            case ir.If() | ir.While():
                return [replace(statement, condition=self(statement.condition))]
            case ir.For():
                return [replace(statement, start=self(statement.start), stop=self(statement.stop))]
        (statement,) = self((statement,))
        if isinstance(statement, ir.Gemm):
            matrices = statement.a, statement.b, statement.accumulator
            return [*(check for matrix in matrices for check in _required(matrix.region)), statement]
        return _guard_write(statement) if isinstance(statement, ir.Store | ir.Atomic) else [statement]


def _guard_write(statement: ir.Store | ir.Atomic) -> Iterator[ir.Statement]:
    region = ir.Region.at(statement.buffer, *statement.indices)
    is_inside = inside(region)
    if statement.buffer.scope != "global":
        yield from (*_required(region), statement)
    elif isinstance(statement, ir.Store) or statement.result is None or is_inside is ir.TRUE:
        yield from build.when(is_inside, [statement])
    else:
        result = statement.result
        old, seen = build.allocate(result.name, result.dtype, (), "local"), ir.Var(result.name, result.dtype)
        found = replace(statement, result=seen), build.store(old, (), seen)
        yield from build.when(is_inside, found, [build.store(old, (), values.const(0, old.dtype))])
        yield ir.Let(result, build.load(old))


def _required(region: ir.Region) -> ir.Body:
    return build.when(inside(region), (), [ir.Assert(ir.FALSE, _out_of_range(region.buffer))])


def inside(region: ir.Region) -> ir.Expr:
    sides = zip(region.start, region.extent, region.buffer.shape, strict=True)
    return values.all_of(values.within(start, size - extent + 1) for start, extent, size in sides)


def _out_of_range(buffer: ir.Buffer) -> str:
    return f"an index of {buffer.name} is out of range"
