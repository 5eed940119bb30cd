"""The launcher works out what depends only on the sizes: a chain of divisions would hold up each block's first load."""

from dataclasses import replace
from typing import Any

from smalti import ir
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.needed import is_for_launcher
from smalti.ir import Buffer, Expr, Var, walk

_CHEAP = 4  # nodes


def compute_in_launcher(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Of thread IR."""
    if not kernel.computed and not walk.contains(kernel.body, ir.TensorLoad):
        return kernel
    naming = _Naming({*walk.defined(kernel.body), *kernel.blocks, kernel.thread})
    body = naming(kernel.body)
    added = {var: walk.substitute(value, kernel.computed) for var, value in naming.values.items()}
    return replace(kernel, body=body, computed={**kernel.computed, **added})


class _Naming(walk.Rewriter):
    def __init__(self, varying: set[Var]) -> None:
        super().__init__()
        self._varying = varying
        self.values: dict[Var, Expr] = {}

    def _any(self, node: Any) -> Any:
        return node if isinstance(node, Buffer | ir.TensorMap) else super()._any(node)

    def buffer(self, buffer: Buffer) -> Buffer:
        return buffer

    def expression(self, node: Expr) -> Expr:
        if node not in self.known and isinstance(node, ir.Sum | ir.Atom) and node.size > _CHEAP:
            if is_for_launcher(node, self._varying):
                self.known[node] = var = Var.holding("given", node)
                self.values[var] = node
        return super().expression(node)
