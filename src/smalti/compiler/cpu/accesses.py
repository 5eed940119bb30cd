"""Rewrites that move elements to other buffers or other indices."""

from dataclasses import replace

from smalti import ir
from smalti.ir import index, walk

_Access = ir.Load | ir.Address | ir.Store | ir.Atomic
_Place = tuple[ir.Buffer, tuple[ir.Expr, ...]]


def privatise(body: ir.Body, kernel: ir.Kernel, varying: set[ir.Buffer]) -> ir.Body:
    """Give the varying local buffers a first dimension, which the thread index selects along."""
    return _Privatiser(kernel, varying)(body)


def flatten_tensors(body: ir.Body) -> ir.Body:
    """Reach global tensors through flat views, so that the sizes which their strides use appear in the code."""
    return _Flattener()(body)


class _Relocator(walk.Rewriter):
    def place(self, access: _Access) -> _Place:
        raise NotImplementedError

    def load(self, node: ir.Load) -> ir.Expr:
        return ir.Load(*self.place(node))

    def address(self, node: ir.Address) -> ir.Expr:
        return ir.Address(*self.place(node), node.window)

    def statement(self, statement: ir.Statement) -> ir.Body:
        if not isinstance(statement, ir.Store | ir.Atomic):
            return super().statement(statement)
        buffer, indices = self.place(statement)
        return (self._replace(statement, buffer=buffer, indices=indices),)


class _Privatiser(_Relocator):
    def __init__(self, kernel: ir.Kernel, varying: set[ir.Buffer]) -> None:
        super().__init__()
        self._kernel, self._varying = kernel, varying

    def buffer(self, buffer: ir.Buffer) -> ir.Buffer:
        if buffer.root in self._varying and buffer not in self.renamed:
            shape = index.lift(self._kernel.threads), *buffer.shape
            self.renamed[buffer] = replace(buffer, shape=shape, base=buffer.base and self.buffer(buffer.base))
        return super().buffer(buffer)

    def place(self, access: _Access) -> _Place:
        owner = [self._kernel.thread] if access.buffer.root in self._varying else []
        return self.buffer(access.buffer), (*owner, *self(access.indices))


class _Flattener(_Relocator):
    def __init__(self) -> None:
        super().__init__()
        self._views: dict[ir.Buffer, ir.Buffer] = {}

    def place(self, access: _Access) -> _Place:
        buffer, indices = access.buffer, self(access.indices)
        if buffer.scope != "global":
            return buffer, indices
        if buffer not in self._views:
            shape = (index.product(buffer.shape),)
            self._views[buffer] = replace(buffer, shape=shape, strides=None, base=buffer.root)
        return self._views[buffer], (index.dot(indices, buffer.steps),)
