"""The frames of TVM's script language: kernels that are made of thread bindings, blocks, and explicit bindings."""

import contextlib
from collections.abc import Iterator
from typing import Any

from smalti import ir
from smalti.language import buffers, launches, scalars, tracer
from smalti.language.scalars import Number, Value
from smalti.language.tracer import fail

_AXES = {f"{kind}Idx.{letter}": (kind, dim) for kind in ("block", "thread") for dim, letter in enumerate("xyz")}


class _Binding(Value):
    """A block's or a thread's index. It is also a loop of which each runs its own step, and a `with` block."""

    def __init__(self, index: ir.Expr, opened: contextlib.ExitStack | None = None) -> None:
        super().__init__(index)
        self._opened = opened or contextlib.ExitStack()

    def __enter__(self) -> Value:
        return Value(self.expr)

    def __exit__(self, *error: Any) -> None:
        self._opened.__exit__(*error)

    def __iter__(self) -> Iterator[Value]:
        yield Value(self.expr)
        self._opened.close()


def launch_thread(thread: str, extent: Number) -> Value:
    """An index along the grid or the block. Outside T.Kernel, those of blocks and then threadIdx.x start a kernel."""
    (kind, dim), trace = tracer.choose("thread", thread, _AXES), tracer.current()
    if trace.launch:
        is_block = kind == "block"
        whole = launches.get_block_extent(dim) if is_block else launches.get_thread_extent(dim)
        if scalars.as_index(extent) != scalars.as_index(whole):
            fail(f"{thread} has the extent {whole}, not {extent}", "Set the extents in T.Kernel(..., threads=).")
        return _Binding((launches.get_block_binding if is_block else launches.get_thread_binding)(dim).expr)
    opened = trace.frames.enter_context(contextlib.ExitStack())  # a bare call holds until the function ends
    if kind == "block":
        if dim in trace.bound_blocks:
            fail(f"{thread} is bound twice", "Bind it once.")
        size = scalars.as_index(extent, "a grid's extent")
        trace.bound_blocks[dim] = size, launches.block_index(dim, size)
        opened.callback(trace.bound_blocks.pop, dim)
        return _Binding(trace.bound_blocks[dim][1], opened)
    if dim:
        fail(f"{thread} cannot start a kernel", "Use `with T.Kernel(..., threads=(x, y, z))`.")
    sizes = {axis: scalars.from_index(size) for axis, (size, _) in trace.bound_blocks.items()}
    grid = [sizes.get(axis, 1) for axis in range(max(sizes, default=0) + 1)]
    opened.enter_context(launches.Kernel(*grid, threads=extent))
    return _Binding(tracer.launch().thread, opened)


def thread_binding(start: Number, stop: Number = None, thread: str = "", *, annotations: Any = None) -> Value:
    """`T.launch_thread`, with a range."""
    if stop is not None and scalars.static(start, "the start of a thread binding"):
        fail(f"{thread} runs from 0, not from {start}", "Add the offset to the index.")
    return launch_thread(thread, start if stop is None else stop)


@contextlib.contextmanager
def sblock(name: str = "", no_realize: bool = False) -> Iterator[None]:
    """A named group of statements. A safe value that is given in it holds only there."""
    trace = tracer.current()
    outer, padded, statements = {**trace.safe_values}, trace.padded, trace.block.statements
    start, trace.padded = len(statements), set()
    yield
    tensors = [each for each in ir.walk.buffers(statements[start:]) if each.scope == "global"]
    inner = {tensor: trace.safe_value(tensor) for tensor in tensors}
    trace.safe_values = outer
    if own := {tensor: value for tensor, value in inner.items() if value is not trace.safe_value(tensor)}:
        statements[start:] = _Padder(own)(tuple(statements[start:]))
        trace.tick()
    trace.padded = padded | trace.padded - own.keys()


class _Padder(ir.walk.Rewriter):
    """Spells out what the loads outside some tensors give."""

    def __init__(self, safe_values: dict[ir.Buffer, ir.Expr]) -> None:
        super().__init__()
        self._safe_values = safe_values

    def load(self, node: ir.Load) -> ir.Expr:
        if node.buffer not in self._safe_values:
            return super().load(node)
        indices = self(node.indices)
        inside = ir.values.all_of(map(ir.values.within, indices, node.buffer.shape))
        return ir.values.select(inside, ir.Load(node.buffer, indices), self._safe_values[node.buffer])

    def statement(self, statement: ir.Statement) -> ir.Body:
        if isinstance(statement, ir.Copy) and statement.source.buffer in self._safe_values:
            if statement.via in ("tma", "async"):
                fail("an asynchronous copy fills with zeros, not a safe value", "Use T.copy.", statement.span)
            statement = ir.build.as_loop(statement)
        for region in statement.effects().reads if isinstance(statement, ir.TileOp) else ():
            if region.buffer in self._safe_values:
                problem = f"this operation cannot use the safe value that a T.sblock gives {region.buffer.name}"
                fail(problem, "Copy the tile to shared memory or a fragment first.", statement.span)
        return super().statement(statement)


def bind(value: Number, type_annotation: Any = None, *, var: Any = None) -> Value:
    """The value as it is now. `var`, from a call such as `T.int32()`, then stands for it."""
    if var is None:
        return scalars.bind(scalars.lift(value), "bound")
    element = buffers.element_of(var, "the variable of T.bind")
    element.store(value)
    return element.load()


def let(v: Any, value: Number) -> Value:
    return bind(value, var=v)
