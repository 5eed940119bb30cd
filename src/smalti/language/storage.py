"""Storing a buffer in the order of its `T.Layout`, where that order can be seen.

The caller sees a global tensor's order, and whatever is given a buffer's address sees that buffer's. All other layouts
are left to the compiler. A view still sees the elements in row-major order, as in TileLang.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from smalti import ir
from smalti.ir import build, index, values, walk
from smalti.language.layouts import Layout
from smalti.language.tracer import fail


def honour_layouts(kernel: ir.Kernel, layouts: Mapping[ir.Buffer, Layout]) -> ir.Kernel:
    escaped = walk.escaped(kernel.body) if layouts else set()
    for buffer, layout in layouts.items():
        if buffer.scope == "global" or buffer.root in escaped:
            kernel = _Storage(buffer, layout).applied(kernel)
    return kernel


class _Storage(walk.Rewriter):
    """Moves every access to a buffer, or to another view of its memory, into a flat one."""

    def __init__(self, buffer: ir.Buffer, layout: Layout) -> None:
        super().__init__()
        self._buffer, self._root = buffer, buffer.root
        self._point, self._offset, self._size = layout.offsets(buffer)
        self._flats: dict[ir.Buffer, ir.Buffer] = {}
        shape = (index.lift(self._size),)
        if buffer.scope != "global":
            self._memory = dataclasses.replace(buffer, shape=shape, base=None)
        elif self._size > buffer.count or buffer.strides:
            fail(f"this layout does not fit in the tensor {buffer.name}", "Index the tensor as it lies.", layout.span)
        else:
            self._memory = self._root

    def applied(self, kernel: ir.Kernel) -> ir.Kernel:
        if self._offset is index.flatten(self._point, self._buffer.shape):
            return kernel
        body = self(kernel.body)
        safe_values = {self._flats[each]: value for each, value in kernel.safe_values.items() if each in self._flats}
        return dataclasses.replace(kernel, body=body, safe_values={**kernel.safe_values, **safe_values})

    def _moved(self, view: ir.Buffer, indices: Sequence[ir.Expr]) -> tuple[ir.Buffer, tuple[ir.Expr]]:
        if view not in self._flats:
            count = index.lift(self._size * self._buffer.dtype.bytes // view.dtype.bytes)
            is_memory = view.scope != "global" and view.dtype is self._memory.dtype
            base = None if view.address is not None else self._memory
            self._flats[view] = self._memory if is_memory else dataclasses.replace(view, shape=(count,), base=base)
        byte, width = index.flatten(indices, view.shape) * view.dtype.bytes, self._buffer.dtype.bytes
        element = indices if view is self._buffer else index.unflatten(byte // width, self._buffer.shape)
        offset = walk.substitute(self._offset, dict(zip(self._point, element, strict=True)))
        position = (offset * width + byte % width) // view.dtype.bytes
        if view.scope == "global":  # what is outside in any dimension stays outside
            position = values.select(values.all_of(map(values.within, indices, view.shape)), position, index.lift(-1))
        return self._flats[view], (position,)

    def load(self, node: ir.Load) -> ir.Expr:
        if node.buffer.root is not self._root:
            return super().load(node)
        return ir.Load(*self._moved(node.buffer, self(node.indices)))

    def address(self, node: ir.Address) -> ir.Expr:
        if node.buffer.root is not self._root:
            return super().address(node)
        return ir.Address(*self._moved(node.buffer, self(node.indices)), node.window)

    def statement(self, statement: ir.Statement) -> ir.Body:
        if isinstance(statement, ir.Store | ir.Atomic) and statement.buffer.root is self._root:
            (rewritten,) = super().statement(statement)
            buffer, indices = self._moved(statement.buffer, self(statement.indices))
            return (dataclasses.replace(rewritten, buffer=buffer, indices=indices),)  # type: ignore[call-arg]
        if not isinstance(statement, ir.TileOp) or isinstance(statement, ir.Parallel):
            return super().statement(statement)
        reads, writes = ([each for each in side if each.buffer.root is self._root] for side in statement.effects())
        if not reads and not writes:
            return super().statement(statement)
        if isinstance(statement, ir.Copy):
            is_group = statement.via == "tma" and statement.target.buffer.scope == "global"
            return (
                *self((build.as_loop(statement),)),
                *([ir.Commit("store", span=statement.span)] if is_group else []),
            )
        return walk.located(self._through_a_tile(statement, reads, writes), statement.span)

    def _through_a_tile(self, operation: ir.Statement, reads: list[ir.Region], writes: list[ir.Region]) -> ir.Body:
        """A gemm, a reduction or a scan works on a copy in the compiler's own layout."""
        if self._root.scope == "global":
            fail(f"{self._root.name} has a layout, so this cannot work on it", "Copy it to a tile.", operation.span)

        def copy(region: ir.Region, to_tile: bool) -> ir.Parallel:
            def step(point: tuple[ir.Var, ...]) -> ir.Body:
                in_tile = region.buffer, region.element(point)
                source, target = (self._moved(*in_tile), in_tile)[:: 1 if to_tile else -1]
                return (ir.Store(*target, ir.Load(*source)),)

            return build.parallel(region.shape, step)

        before, after = (copy(region, True) for region in reads), (copy(region, False) for region in writes)
        return (*before, *super().statement(operation), *after)
