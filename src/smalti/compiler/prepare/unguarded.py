"""TileLang's TL_DISABLE_SAFE_MEMORY_ACCESS, under which an index past the end of a row reaches into the next one.

Such an element is addressed through a flat view, so only the ends of the whole tensor are guarded. Tile operations keep
their guards in each dimension, as they do in TileLang.
"""

from dataclasses import replace

from smalti import ir
from smalti.ir import index, values, walk


def run_past_rows(kernel: ir.Kernel) -> ir.Kernel:
    flattener = _Flattener(kernel)
    body = flattener(kernel.body)
    safe_values = {
        flat: kernel.safe_values[each] for each, flat in flattener.flats.items() if each in kernel.safe_values
    }
    return replace(kernel, body=body, safe_values={**kernel.safe_values, **safe_values}) if flattener.flats else kernel


class _Flattener(walk.Rewriter):
    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__()
        self._tile_loops = kernel.tile_loops
        self.flats: dict[ir.Buffer, ir.Buffer] = {}

    def _moved(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> tuple[ir.Buffer, tuple[ir.Expr, ...]]:
        stays_in_rows = values.all_of(map(values.within, indices[1:], buffer.shape[1:])) is ir.TRUE
        if buffer.scope != "global" or buffer.strides or stays_in_rows:
            return buffer, indices
        if buffer not in self.flats:
            base = None if buffer.address is not None else buffer.root
            self.flats[buffer] = replace(buffer, shape=(index.product(buffer.shape),), base=base)
        return self.flats[buffer], (index.flatten(indices, buffer.shape),)

    def load(self, node: ir.Load) -> ir.Expr:
        return ir.Load(*self._moved(self.buffer(node.buffer), self(node.indices)))

    def statement(self, statement: ir.Statement) -> ir.Body:
        if statement.span in self._tile_loops and not isinstance(statement, ir.Let):
            return (statement,)
        rewritten = super().statement(statement)
        if isinstance(statement, ir.Store | ir.Atomic) and isinstance(access := rewritten[0], ir.Store | ir.Atomic):
            buffer, indices = self._moved(access.buffer, access.indices)
            return (replace(access, buffer=buffer, indices=indices),)
        return rewritten
