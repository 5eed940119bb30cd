"""Bringing tile operations to the few forms that the lowering knows, with temporaries where they differ.

Afterwards a parallel loop has static extents, a gemm runs on the tensor cores and adds to a whole fragment, a
reduction goes from one whole fragment to a fresh one, and a scan works in place on a whole fragment.
"""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects, gemms
from smalti.compiler.analysis.context import Context
from smalti.compiler.prepare.multiply_adds import multiply_adds
from smalti.compiler.targets import tensor_cores
from smalti.ir import Body, Buffer, DType, Expr, Matrix, Region, Statement, Var, build, index, values, walk
from smalti.ir.dtypes import FLOAT32, INT32

_STATIC_STEPS = 8  # for each thread: a dynamic extent known to be below this is just masked


def simplify_operations(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    def visit(body: Body, threads: int) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, ir.TileOp):
                yield from walk.located(_simplified(statement, threads, context), statement.span)
            else:
                count = statement.count if isinstance(statement, ir.Role) else threads
                yield walk.with_bodies(statement, lambda inner: visit(inner, count))  # noqa: B023

    return replace(kernel, body=tuple(visit(kernel.body, kernel.threads)))


def _simplified(operation: ir.TileOp, threads: int, context: Context) -> Iterator[Statement]:
    if isinstance(operation, ir.Parallel):
        yield from _static_loop(operation, threads)
    elif any(0 in region.extents for region in operation.effects().writes):
        return
    elif isinstance(operation, ir.Gemm):
        yield from _gemm(operation, threads, context)
    elif isinstance(operation, ir.Reduce):
        yield from _reduce(operation)
    elif isinstance(operation, ir.Scan):
        yield from _scan(operation)
    elif isinstance(operation, ir.Copy) and _shifts(operation):
        source = operation.source
        held = build.allocate(f"{source.buffer.name}_held", source.buffer.dtype, source.shape, "fragment")
        yield from (build.copy(source, held), build.copy(held, operation.target))
    else:
        yield operation


def _shifts(copy: ir.Copy) -> bool:
    """Whether it may write elements that it also reads, in other places."""
    return copy.source != copy.target and effects.may_overlap(copy.source, copy.target)


def _static_loop(loop: ir.Parallel, threads: int) -> Body:
    """Go over each dynamic extent in masked chunks."""
    if any(extent.high <= 0 for extent in loop.extents):
        return ()
    if all(isinstance(extent, ir.Const) for extent in loop.extents):
        return (loop,)
    chunks: list[int] = []
    outer: list[Var | None] = []
    room = threads * _STATIC_STEPS
    for extent in reversed(loop.extents):
        chunk = extent.high if isinstance(extent, ir.Const) else min(extent.high, room)
        chunks.insert(0, chunk)
        outer.insert(0, Var.ranging("chunk", index.ceildiv(extent, chunk)) if chunk < extent.high else None)
        room = max(1, room // chunk)

    def step(point: tuple[Var, ...]) -> Body:
        place = [at + (number * chunk if number else 0) for at, number, chunk in zip(point, outer, chunks, strict=True)]
        inside = values.all_of(map(values.less, place, loop.extents))
        return build.when(inside, walk.substitute(loop.body, dict(zip(loop.vars, place, strict=True))))

    result: Statement = build.parallel(chunks, step)
    for number, extent, chunk in reversed(list(zip(outer, loop.extents, chunks, strict=True))):
        if number:
            result = ir.For(number, index.lift(0), index.ceildiv(extent, chunk), (result,))
    return (result,)


def whole_matrix(buffer: Buffer, transposed: bool = False) -> Matrix:
    return Matrix(Region.whole(buffer), (1, 0) if transposed else (0, 1))


def is_whole_fragment(matrix: Matrix) -> bool:
    """It may be transposed."""
    buffer = matrix.buffer
    return buffer.scope == "fragment" and not buffer.base and len(buffer.shape) == 2 and matrix.region.is_whole


def copy_matrix(source: Matrix, target: Matrix) -> ir.Parallel:
    order = slice(None, None, 1 if source.dims[0] < source.dims[1] else -1)

    def step(point: tuple[Var, ...]) -> Body:
        value = build.load(source.buffer, *source.element(*point[order]))
        return (build.store(target.buffer, target.element(*point[order]), value),)

    return build.parallel(list(source.shape)[order], step)


def through_shared(operand: Matrix, k: int) -> tuple[Statement, Matrix]:
    """Copy a gemm's operand, whose dimension `k` is summed over, to a shared tile that wgmma can read."""
    transposed = operand.dims[0] > operand.dims[1] if operand.buffer.dtype.bits == 16 else k == 0
    shape = operand.shape[::-1] if transposed else operand.shape
    tile = whole_matrix(
        build.allocate(f"{operand.buffer.name}_tile", operand.buffer.dtype, shape, "shared"), transposed
    )
    return copy_matrix(operand, tile), tile


def _gemm(gemm: ir.Gemm, threads: int, context: Context) -> Iterator[Statement]:
    obstacle = gemms.obstacle(gemm, threads, context.chip)
    if not context.is_on("tensor_cores") or not gemm.a.shape[1]:
        obstacle = "the tensor cores are switched off" if gemm.a.shape[1] else "it is empty"
    operand, depth = gemm.a.buffer.dtype, tensor_cores.depth(gemm.a.buffer.dtype)
    stays = is_whole_fragment(gemm.a) and gemm.a.dims == (0, 1) and gemm.a.shape[1] % depth == 0 and not obstacle
    if gemm.a.buffer.scope != "shared" and not (stays and gemm.a.buffer is not gemm.accumulator.buffer.root):
        move, tile = through_shared(gemm.a, 1)
        gemm = replace(gemm, a=tile)
        yield move
    if gemm.b.buffer.scope != "shared":
        move, tile = through_shared(gemm.b, 0)
        gemm = replace(gemm, b=tile)
        yield move
    total, dtype = gemm.accumulator, _accumulator(gemm, operand, bool(obstacle), context.chip.mfma)
    if not is_whole_fragment(total) or total.buffer.dtype is not dtype:
        held = whole_matrix(build.allocate(f"{total.buffer.name}_sum", dtype, total.shape, "fragment"))
        gemm = replace(gemm, accumulator=held, wait=True)
        yield from build.when(values.negate(gemm.clear), [copy_matrix(total, held)])
    if obstacle:
        context.fallback("gemm", gemm.span, f"this gemm runs as multiply-add loops: {obstacle}", cliff=not gemm.ieee)
        yield from multiply_adds(gemm, threads)
        yield from [ir.Commit("gemm")] * (not gemm.wait)
    else:
        yield gemm
    if gemm.accumulator is not total:
        yield copy_matrix(gemm.accumulator, total)


def _accumulator(gemm: ir.Gemm, operand: DType, is_scalar: bool, mfma: bool) -> DType:
    dtype = gemm.accumulator.buffer.dtype
    if is_scalar:
        return dtype if dtype.bits >= 32 else FLOAT32 if dtype.is_float else INT32
    allowed = tensor_cores.accumulator_types(operand, mfma)
    return dtype if dtype in allowed else allowed[0]


def combine(reduction: ir.Reduce, left: Expr, right: Expr) -> Expr:
    dtype = left.dtype
    result = combined(reduction.combiner, left, right, dtype)
    if reduction.propagate_nan and dtype.is_float and reduction.combiner in ("min", "max"):
        for side in left, right:
            result = values.select(values.apply("isnan", (side,), dtype), side, result)
    return result


def combined(combiner: str, left: Expr, right: Expr, dtype: DType) -> Expr:
    if dtype.kind == "bool":
        combiner = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(combiner, combiner)
    return values.apply(combiner, (left, right), dtype)


def _reduce(reduction: ir.Reduce) -> Iterator[Statement]:
    source, target, dim = reduction.source, reduction.target, reduction.dim
    if source.buffer.scope != "fragment" or source.buffer.base or not source.is_whole:
        source = Region.whole(
            build.allocate(f"{source.buffer.name}_held", source.buffer.dtype, source.extents, "fragment")
        )
        if 0 not in source.extents:
            yield build.copy(reduction.source, source)
    shape = (*source.extents[:dim], 1, *source.extents[dim + 1 :])
    result = Region.whole(build.allocate(f"{target.buffer.name}_new", target.buffer.dtype, shape, "fragment"))
    if 0 in source.extents:
        yield build.fill(result, values.identity(reduction.combiner, result.buffer.dtype))
    else:
        yield replace(reduction, source=source, target=result, clear=True)

    def deliver(point: tuple[Var, ...]) -> Body:
        value = build.load(result.buffer, *result.element(point))
        if not reduction.clear:
            value = combine(reduction, build.load(target.buffer, *target.element(point)), value)
        return (build.store(target.buffer, target.element(point), value),)

    yield build.parallel(result.shape, deliver)


def _scan(scan: ir.Scan) -> Iterator[Statement]:
    target = scan.target.buffer
    running = Region.whole(build.allocate(f"{target.name}_running", target.dtype, scan.source.extents, "fragment"))
    yield build.copy(scan.source, running)
    yield replace(scan, source=running, target=running)
    yield build.copy(running, scan.target)
