"""Writes tile operations as loops that a C compiler can vectorise. A gemm stays, with operands that suit cpu_gemm.h."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from smalti import ir
from smalti.compiler.cpu.fusion import fuse
from smalti.compiler.cpu.guards import inside
from smalti.compiler.cpu.in_place import can_stream
from smalti.ir import build, index, values, walk
from smalti.ir.dtypes import BFLOAT16, FLOAT32, INT32, INT64

_LANES = 32  # partial results of a reduction along a row: enough to keep several vector units busy


def expand(body: ir.Body) -> ir.Body:
    return walk.transform(fuse(walk.transform(body, _as_parallel_loops)), _as_serial_loops)


def _as_parallel_loops(statement: ir.Statement) -> Iterable[ir.Statement] | None:
    match statement:
        case ir.Copy():
            return _copy(statement)
        case ir.Gemm():
            return _gemm(statement)
        case ir.Reduce():
            return _reduce(statement)
        case ir.Scan():
            return _scan(statement)
    return None


def _as_serial_loops(statement: ir.Statement) -> ir.Body | None:
    """The variable that walks along rows most often goes innermost."""
    if not isinstance(statement, ir.Parallel):
        return None
    reads, writes = walk.effects(*statement.body)
    last_indices = [index.linear(region.start[-1])[0] for region in (*reads, *writes) if region.start]
    axes = sorted(
        zip(statement.vars, statement.extents, strict=True),
        key=lambda axis: sum(terms.get(axis[0]) == 1 for terms in last_indices),
    )
    ordered = walk.contains(statement.body, ir.Atomic, ir.Extern, ir.Print) or any(
        region.buffer.scope == "local" and region.buffer.root.shape for region in writes
    )
    body = statement.body
    for depth, (var, extent) in enumerate(reversed(axes)):
        body = (ir.For(var, index.lift(0), extent, body, "serial" if ordered or depth else "vector"),)
    return body if axes else (ir.For(ir.Var.ranging("once", 1), index.lift(0), index.lift(1), body),)


def _temporary(name: str, dtype: ir.DType, shape: Iterable[int]) -> ir.Region:
    return ir.Region.whole(build.allocate(name, dtype, tuple(shape), "fragment"))


def _move(source: ir.Region, target: ir.Region) -> ir.Statement:
    return build.as_loop(ir.Copy(source, target))


def _copy(copy: ir.Copy) -> ir.Body:
    if copy.source.buffer.root is not copy.target.buffer.root:
        return (_move(copy.source, copy.target),)
    held = _temporary("held", copy.source.buffer.dtype, copy.source.shape)
    return _move(copy.source, held), _move(held, copy.target)


def _working_dtype(dtype: ir.DType) -> ir.DType:
    return FLOAT32 if dtype.is_float and dtype.bits < 32 else dtype


def _gemm(gemm: ir.Gemm) -> Iterable[ir.Statement]:
    """Operands of another dtype, in global memory, or in the total's own memory go through temporaries."""
    dtype = _working_dtype(gemm.accumulator.buffer.dtype)
    dtype = dtype if dtype.is_float else INT64 if dtype.bits == 64 else INT32
    is_paired = gemm.a.buffer.dtype is gemm.b.buffer.dtype is BFLOAT16 and dtype is FLOAT32 and gemm.a.shape[1] % 2 == 0
    operand_dtype = BFLOAT16 if is_paired else dtype
    staged = _with_temporaries(gemm, dtype, operand_dtype)
    if can_stream(gemm) and gemm.a.buffer.dtype is operand_dtype:
        streamed = _with_temporaries(gemm, dtype, operand_dtype, streams=True)
        return build.when(inside(gemm.a.region), tuple(streamed), tuple(staged))
    return staged


def _with_temporaries(
    gemm: ir.Gemm, dtype: ir.DType, operand_dtype: ir.DType, streams: bool = False
) -> Iterator[ir.Statement]:
    total, operands = gemm.accumulator, [gemm.a] * streams
    for matrix in (gemm.a, gemm.b)[streams:]:
        if _is_ready(matrix, operand_dtype) and matrix.buffer.root is not total.buffer.root:
            operands.append(matrix)
        else:
            operands.append(_matrix_like(matrix, operand_dtype, transposed=matrix.dims[0] > matrix.dims[1]))
            yield _move_matrix(matrix, operands[-1])
    if _is_ready(total, dtype) and total.dims[1] == len(total.buffer.shape) - 1:
        yield replace(gemm, a=operands[0], b=operands[1])
        return
    sums = _matrix_like(total, dtype)
    yield from build.when(gemm.clear, (), [_move_matrix(total, sums)])
    yield replace(gemm, a=operands[0], b=operands[1], accumulator=sums)
    yield _move_matrix(sums, total)


def _is_ready(matrix: ir.Matrix, dtype: ir.DType) -> bool:
    return matrix.buffer.dtype is dtype and matrix.buffer.scope != "global"


def _matrix_like(matrix: ir.Matrix, dtype: ir.DType, transposed: bool = False) -> ir.Matrix:
    shape, dims = (matrix.shape[::-1], (1, 0)) if transposed else (matrix.shape, (0, 1))
    return ir.Matrix(_temporary(f"{matrix.buffer.name}_{dtype.name}", dtype, shape), dims)


def _move_matrix(source: ir.Matrix, target: ir.Matrix) -> ir.Statement:
    def step(point: tuple[ir.Var, ...]) -> ir.Body:
        return (build.store(target.buffer, target.element(*point), build.load(source.buffer, *source.element(*point))),)

    return build.parallel(source.shape, step)


def _combine(combiner: str, kept: ir.Expr, new: ir.Expr, propagate_nan: bool = False) -> ir.Expr:
    dtype = kept.dtype
    result = values.apply(combiner, (kept, new), dtype)
    if propagate_nan and dtype.is_float and combiner in ("min", "max"):
        unordered = values.any_of(values.apply("isnan", (side,), dtype) for side in (kept, new))
        return values.select(unordered, values.apply("add", (kept, new), dtype), result)
    return result


def _reduce(reduce: ir.Reduce) -> Iterator[ir.Statement]:
    """Reduce into a temporary, then merge that into the target."""
    source, target = reduce.source, reduce.target
    dtype, length = _working_dtype(target.buffer.dtype), source.extents[reduce.dim]
    others = tuple(dim for dim in source.dims if dim != reduce.dim)
    results = _temporary("reduced", dtype, target.shape)
    loses_nan = dtype.is_float and reduce.combiner in ("min", "max") and not reduce.propagate_nan
    identity = values.const(math.nan, dtype) if loses_nan else values.identity(reduce.combiner, dtype)
    combine = partial(_combine, reduce.combiner, propagate_nan=reduce.propagate_nan)

    def element(point: tuple[ir.Var, ...], position: ir.Expr) -> ir.Expr:
        value = build.load(source.buffer, *source.element((*point, position), (*others, reduce.dim)))
        value = values.cast(values.cast(value, target.buffer.dtype), dtype)
        return values.apply("abs", (value,), dtype) if reduce.absolute else value

    def update(point: tuple[ir.Var, ...], position: ir.Expr) -> ir.Body:
        kept = build.load(results.buffer, *point)
        return (build.store(results.buffer, point, combine(kept, element(point, position))),)

    def whole_row(point: tuple[ir.Var, ...]) -> Iterator[ir.Statement]:
        lanes = build.allocate("lanes", dtype, (_LANES,), "local")
        yield from _fold_row(lanes, length, identity, combine, partial(element, point))
        yield build.store(results.buffer, point, build.load(lanes, 0))

    def merge(point: tuple[ir.Var, ...]) -> ir.Body:
        value, place = build.load(results.buffer, *point), target.element(point)
        if not reduce.clear:
            value = combine(values.cast(build.load(target.buffer, *place), dtype), value)
        return (build.store(target.buffer, place, value),)

    if length >= _LANES and all(dim < reduce.dim for dim in others):
        yield build.parallel(target.shape, whole_row)
    else:
        yield build.fill(results, identity)
        yield from build.repeat(
            "position", length, lambda at: [build.parallel(target.shape, lambda point: update(point, at))], "serial"
        )
    yield build.parallel(target.shape, merge)


def _fold_row(
    lanes: ir.Buffer,
    length: int,
    identity: ir.Expr,
    combine: Callable[[ir.Expr, ir.Expr], ir.Expr],
    element: Callable[[ir.Expr], ir.Expr],
) -> Iterator[ir.Statement]:
    """Leave the result in lanes[0]."""

    def absorb(count: int, new: Callable[[ir.Expr], ir.Expr], kind: ir.LoopKind = "vector") -> ir.Body:
        def step(lane: ir.Expr) -> ir.Body:
            return (build.store(lanes, (lane,), combine(build.load(lanes, lane), new(lane))),)

        return build.repeat("lane", count, step, kind)

    def half_away(width: int, lane: ir.Expr) -> ir.Expr:
        return build.load(lanes, lane + width)

    runs, rest = divmod(length, _LANES)
    yield from build.repeat("lane", _LANES, lambda lane: [build.store(lanes, (lane,), identity)], "vector")
    yield from build.repeat(
        "run", runs, lambda run: absorb(_LANES, lambda lane: element(run * _LANES + lane)), "serial"
    )
    yield from absorb(rest, lambda lane: element(lane + runs * _LANES))
    for halvings in range(1, _LANES.bit_length()):
        width = _LANES >> halvings  # GCC would unroll so short a loop before it thinks of vectorising it
        yield from absorb(width, partial(half_away, width), "rolled" if width > 2 else "serial")


def _scan(scan: ir.Scan) -> Iterator[ir.Statement]:
    source, target = scan.source, scan.target
    dtype, length = _working_dtype(target.buffer.dtype), source.extents[scan.dim]
    if length == 1:
        yield from _copy(ir.Copy(source, target))
        return
    axis = source.dims.index(scan.dim)
    across = source.shape[:axis] + source.shape[axis + 1 :]
    running, results = _temporary("running", dtype, across), _temporary("scanned", dtype, source.shape)

    def advance(count: ir.Expr, first: bool) -> ir.Body:
        def step(point: tuple[ir.Var, ...]) -> ir.Body:
            offsets = (*point[:axis], length - 1 - count if scan.reverse else count, *point[axis:])
            new = values.cast(
                values.cast(build.load(source.buffer, *source.element(offsets)), target.buffer.dtype), dtype
            )
            kept = build.load(running.buffer, *point)
            updated = build.store(running.buffer, point, new if first else _combine(scan.combiner, kept, new))
            return updated, build.store(results.buffer, offsets, kept)

        return (build.parallel(across, step),)

    yield from advance(index.lift(0), True)
    yield from build.repeat("position", length - 1, lambda count: advance(count + 1, False), "serial")
    yield _move(results, target)
