"""Doing without the views of tiles, which would keep them in row-major order."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.context import Context
from smalti.compiler.layout.shared import PERIOD
from smalti.ir import Body, Buffer, Expr, Region, Statement, build, index, values, walk

_MOST_BANDS = 32


def remove_views(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Index a fragment itself wherever a view of it was indexed."""
    homes = {each: each.root for each in walk.buffers(kernel.body) if each.scope == "fragment" and each.base}
    return replace(kernel, body=_Unviewer(homes)(kernel.body)) if homes else kernel


def reshape_operands(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Give a shared tile the one shape in which gemms read it, if only loops and plain copies use its other shapes."""
    operands: dict[Buffer, list[Buffer]] = defaultdict(list)
    for gemm in walk.find(kernel.body, ir.Gemm):
        for side in gemm.a.buffer, gemm.b.buffer:
            operands[side.root].append(side)
    for root in dict.fromkeys(each.base for each in walk.buffers(kernel.body) if each.scope == "shared"):
        if not root or root not in operands or root in walk.escaped(kernel.body) or root in kernel.layouts:
            continue
        names = [each for each in walk.buffers(kernel.body) if each.root is root]
        is_moved = any(x.source.buffer.root is root is x.target.buffer.root for x in walk.find(kernel.body, ir.Copy))
        is_alike = all((each.dtype, each.count, each.block) == (root.dtype, root.count, None) for each in names)
        if is_alike and not is_moved:  # as a loop, a move within the tile would no longer read before it writes
            home = replace(root, shape=operands[root][0].shape)
            renamed = walk.rename(kernel.body, {each: home for each in names if each.shape == home.shape})
            others = [each for each in walk.buffers(renamed) if each.root in (root, home) and each is not home]
            body = _Unviewer(dict.fromkeys(others, home))(renamed)
            if not set(others) & set(walk.buffers(body)):
                kernel = replace(kernel, body=body)
    return kernel


class _Unviewer(walk.Rewriter):
    """Sends loads, stores and plain copies to each buffer's home, which has the same elements in row-major order."""

    def __init__(self, homes: Mapping[Buffer, Buffer]) -> None:
        super().__init__()
        self._homes = homes

    def _element(self, view: Buffer, indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return index.unflatten(index.flatten(self(indices), view.shape), self._homes[view].shape)

    def load(self, node: ir.Load) -> Expr:
        if node.buffer not in self._homes:
            return super().load(node)
        home = self._homes[node.buffer]
        return values.reinterpret(ir.Load(home, self._element(node.buffer, node.indices)), node.dtype)

    def statement(self, statement: Statement) -> Body:
        if isinstance(statement, ir.Copy) and self._homes.keys() & {statement.source.buffer, statement.target.buffer}:
            scopes = statement.source.buffer.scope, statement.target.buffer.scope
            is_plain = statement.via in ("any", "threads")
            if is_plain and scopes == ("global", "shared") and statement.target.is_whole and not statement.layout:
                return _load(replace(statement, source=self(statement.source)), self._homes[statement.target.buffer])
            if is_plain or "fragment" in scopes:
                statement = build.as_loop(statement)
        if not isinstance(statement, ir.Store) or statement.buffer not in self._homes:
            return super().statement(statement)
        home = self._homes[statement.buffer]
        value = values.reinterpret(values.cast(self(statement.value), statement.buffer.dtype), home.dtype)
        indices = self._element(statement.buffer, statement.indices)
        return (replace(statement, buffer=home, indices=indices, value=value),)


def _load(copy: ir.Copy, home: Buffer) -> Body:
    """Fill the home whole, so that this can be pipelined. TMA can load a stack of matrices as bands of its rows."""
    source, shape = copy.source, copy.source.shape
    is_stack = len(shape) > 1 and home.extents[1:] == shape[-1:]
    if is_stack and shape[-2] % PERIOD == 0 and math.prod(shape[:-2]) <= _MOST_BANDS:
        rows, columns = map(index.lift, shape[-2:])
        extent = tuple(side if dim in source.dims[-2:] else index.lift(1) for dim, side in enumerate(source.extent))
        starts = (source.element((*outer, 0, 0)) for outer in itertools.product(*map(range, shape[:-2])))
        return tuple(
            replace(
                copy,
                source=Region(source.buffer, start, extent),
                target=Region(home, (band * rows, index.lift(0)), (rows, columns)),
            )
            for band, start in enumerate(starts)
        )

    def step(point: tuple[ir.Var, ...]) -> Body:
        element = source.element(index.unflatten(index.flatten(point, home.shape), shape))
        return (build.store(home, point, build.load(source.buffer, *element)),)

    return walk.located([build.parallel(home.extents, step)], copy.span)
