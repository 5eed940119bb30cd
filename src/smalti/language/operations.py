"""The tile operations that compute: products, reductions and scans."""

import enum
from collections.abc import Sequence
from typing import Any

from smalti import ir
from smalti.ir import index, values
from smalti.ir.tiles import Combiner
from smalti.language import buffers, copies, hints, loops, memory, scalars, tracer
from smalti.language.buffers import Slice, show_shape
from smalti.language.scalars import Number
from smalti.language.tracer import fail

Dims = int | Sequence[int] | None
"""One dimension, several, or with None all."""


class GemmWarpPolicy(enum.IntEnum):
    """How a product's warps are split: evenly, along its rows, or along its columns."""

    Square = 0
    FullRow = 1
    FullCol = 2

    @classmethod
    def from_warp_partition(cls, m_warp: int, n_warp: int) -> "GemmWarpPolicy":
        return cls.Square if (m_warp == 1) == (n_warp == 1) else cls.FullRow if n_warp == 1 else cls.FullCol


_POLICIES = {GemmWarpPolicy.Square: "square", GemmWarpPolicy.FullRow: "rows", GemmWarpPolicy.FullCol: "columns"}
_REDUCTIONS = {
    "sum": "add",
    "abssum": "add",
    "max": "max",
    "absmax": "max",
    "min": "min",
    "bitand": "and",
    "bitor": "or",
    "bitxor": "xor",
    "prod": "mul",
}


def require_all_threads(operation: str) -> None:
    if tracer.current().parallel:
        fail(f"{operation} is run by all threads together, so it cannot be inside T.Parallel", "Use T.serial there.")


def tile_region(part: Slice, operation: str) -> ir.Region:
    """The static region that a tile operation works on."""
    require_all_threads(operation)
    region = part.box()
    if not all(isinstance(extent, ir.Const) and extent.value > 0 for extent in region.extent):
        fail(
            f"{operation} needs a shape that is known at compile time and not empty, "
            f"and {region.buffer.name} has {show_shape(region.extent)}",
            "Use a whole tile, and mask the elements that should not count.",
        )
    if part.tile.memory is not region.buffer:
        fail(f"{operation} cannot work on {part.dtype} in global memory", "Copy it to a shared buffer or a fragment.")
    if region.buffer.scope != "local":
        copies.require_shared(region)
    part.tile.touch(together=True)
    return region


def matrix(operand: Any, name: str, transposed: bool) -> ir.Matrix:
    part = buffers.part_of(operand, f"{name} of T.gemm")
    if part.is_element:  # the corner of the last two dimensions
        sizes = zip(part.tile.shape[-2:], part.starts[-2:], strict=True)
        part = Slice(part.tile, part.starts, (*part.extents[:-2], *[size - start for size, start in sizes]))
    region = tile_region(part, "T.gemm")
    sliced = [dim for dim, extent in enumerate(part.extents) if extent is not None]
    spare = [dim for dim in (*sliced[::-1], *range(len(region.start))[::-1]) if dim not in region.dims]
    dims = sorted([*region.dims, *dict.fromkeys(spare)][: max(2, len(region.dims))])
    if len(dims) != 2 or region.buffer.scope == "local":
        fail(
            f"{name} of T.gemm must be a matrix that the block shares, "
            f"and {region.buffer.name} is a {region.buffer.scope} buffer of shape {region.extents}",
            "Pass a shared buffer or a fragment, sliced to two dimensions.",
        )
    return ir.Matrix(region, (dims[1], dims[0]) if transposed else (dims[0], dims[1]))


def matrices(
    operands: tuple[Any, Any, Any], transposed: tuple[bool, bool], blocks: int = 1
) -> tuple[ir.Matrix, ir.Matrix, ir.Matrix]:
    """A product's A, B and C. Where several `blocks` multiply as one, each has a part of B's columns."""
    left, right, total = map(matrix, operands, "ABC", (*transposed, False))
    (m, k), (depth, n) = left.shape, right.shape
    if k != depth or total.shape != (m, n * blocks):
        fail(
            f"T.gemm cannot multiply shape {left.shape} of {left.buffer.name} by shape {right.shape} of "
            f"{right.buffer.name} into shape {total.shape} of {total.buffer.name}",
            f"After transpose_A and transpose_B, the shapes must be (M, K), (K, N{' / 2' * (blocks > 1)}) and (M, N).",
        )
    first, second, sums = left.buffer.dtype, right.buffer.dtype, total.buffer.dtype
    if first is not second and not (first.bits == second.bits == 8 and first.is_float == second.is_float):
        fail(
            f"T.gemm needs one dtype for A and B, but {left.buffer.name} is {first} and {right.buffer.name} {second}",
            "Copy one of them into a buffer of the other's dtype.",
        )
    if first.is_float and not sums.is_float:
        fail(f"T.gemm cannot add products of {first} into {sums}", "Make the accumulator float32.")
    return left, right, total


def product(
    operands: tuple[Any, Any, Any],
    transposed: tuple[bool, bool],
    policy: Any,
    clear: Number,
    ieee: bool,
    wait: bool,
    mbar: Any = None,
) -> None:
    sides, cleared = matrices(operands, transposed), scalars.without_loads(scalars.condition(clear))
    split = tracer.choose("policy", policy, _POLICIES)
    if mbar is None and all(side.buffer.scope != "tmem" for side in sides):
        tracer.emit(ir.Gemm(*sides, cleared, split, ieee, wait, span=tracer.here()))
        return
    if ieee and sides[0].buffer.dtype.bits == 32:
        fail("tcgen05 multiplies float32 as TF32", 'Use a fragment for C with precision="ieee".')
    from smalti.language.blackwell import gemm_into_tmem

    gemm_into_tmem(sides, cleared, mbar, wait)


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Number = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    *,
    mbar: Any = None,
    precision: str = "tf32",
    annotations: Any = None,
) -> None:
    """C += A @ B, or C = A @ B if `clear_accum`. float32 may run as TF32 unless `precision` is "ieee"."""
    ieee = tracer.choose("precision", precision, {"tf32": False, "ieee": True})
    product((A, B, C), (transpose_A, transpose_B), policy, clear_accum, ieee, wg_wait != -1, mbar)


def axis_of(part: Slice, dim: int) -> int:
    """The buffer's dimension that `dim` means. An index takes its dimension away, unless `dim` needs it."""
    dim = scalars.static(dim, "dim")
    dims = list(range(len(part.extents)))
    if not -len(dims) <= dim < len(dims):
        fail(f"dim={dim} is out of range for the {len(dims)} dimensions of {part.tile.name}", "Check dim.")
    sliced = [each for each in dims if part.extents[each] is not None]
    axis = sliced[dim] if part.extents[dim] is None and -len(sliced) <= dim < len(sliced) else dims[dim]
    if part.tile.holds_vectors and axis == dims[-1]:
        fail(f"this would mix the lanes of the vectors in {part.tile.name}", "Give the lanes a dimension of their own.")
    return axis


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: Dims = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Any = None,
) -> None:
    """Combine the elements along `dim` in out's dtype; unless `clear`, with out's old value too."""
    name = f"T.reduce_{reduce_type}"
    combiner: Combiner = tracer.choose("reduction", reduce_type, _REDUCTIONS)
    parts = buffers.part_of(buffer, f"the source of {name}"), buffers.part_of(out, f"the target of {name}")
    alone = [part.tile.buffer.scope == "local" for part in parts]
    nan_propagate = bool(hints.keyword(annotations, "nan_propagate", nan_propagate))
    if dim is None or isinstance(dim, Sequence):
        # Threads lie along the last dimensions, so the others go first, while they leave more of the work private.
        first, *later = _axes(parts[0], dim, name)
        if not later:
            return reduce(buffer, out, reduce_type, first, clear, nan_propagate=nan_propagate)
        shape = [1 if axis == first else extent for axis, extent in enumerate(parts[0].shape)]
        partial = memory.on_chip(shape, parts[1].tile.buffer.dtype, "local" if alone[0] else "fragment")
        partial.take_name(f"{parts[0].tile.name}_partial")
        reduce(buffer, partial, reduce_type, first, nan_propagate=nan_propagate)
        return reduce(partial, out, reduce_type, later, clear, nan_propagate=nan_propagate)
    source, target = (part.box() if alone[0] else tile_region(part, name) for part in parts)
    axis = axis_of(parts[0], dim)
    kept = copies.Side.squeezed(parts[0].tile, ir.Region(source.buffer, source.start, _with_one(source.extent, axis)))
    results = copies.Side.squeezed(parts[1].tile, target)
    if kept.extents != results.extents:
        fail(
            f"{name} of shape {show_shape(source.extent)} along dim {dim} does not give "
            f"shape {show_shape(target.extent)} of {target.buffer.name}",
            "The target has the source's shape, without that dimension.",
        )
    if reduce_type.startswith("bit") and target.buffer.dtype.is_float:
        fail(f"{name} takes integers, not {target.buffer.dtype}", "Use an integer buffer.")
    if alone[0] != alone[1]:
        fail(f"{name} cannot mix a local buffer with one that the block shares", "Use T.alloc_fragment for both.")
    operation = ir.Reduce(source, target, combiner, axis, bool(clear), reduce_type.startswith("abs"), nan_propagate)
    if alone[0]:
        _reduce_alone(operation, kept, results)
    else:
        tracer.emit(operation)
    return _round(results, alone[0])


def _round(results: copies.Side, alone: bool = False) -> None:
    """An operation works in the wider type that holds a narrow one, such as int4."""
    if results.tile.narrow:
        copies.each_pair(results, results, results.tile.stored, alone)


def _axes(part: Slice, dims: Sequence[int] | None, name: str) -> list[int]:
    """The buffer's dimensions that these mean. Those that were given one index do not count, unless all must."""
    sliced = [dim for dim, extent in enumerate(part.extents) if extent is not None]
    if dims is None:
        return sliced or [0]
    given = [scalars.static(dim, "dim") for dim in dims]
    axes = [sliced[dim] if -len(sliced) <= dim < len(sliced) else axis_of(part, dim) for dim in given]
    if not axes or len(set(axes)) < len(axes):
        fail(f"{name} cannot combine along the dimensions {given}", "Name at least one, and none twice.")
    return sorted(axes)


def _with_one(extents: tuple[ir.Expr, ...], axis: int) -> tuple[ir.Expr, ...]:
    return (*extents[:axis], index.lift(1), *extents[axis + 1 :])


def _reduce_alone(operation: ir.Reduce, kept: copies.Side, target: copies.Side) -> None:
    source, kind = operation.source, target.buffer.dtype

    def row(point: copies.Point) -> ir.Body:
        place = target.at(point)
        total = ir.Load(target.buffer, place)

        def step(position: ir.Expr) -> ir.Body:
            indices = source.element((*point, position), (*kept.dims, operation.dim))
            item = scalars.cast(scalars.Value(ir.Load(source.buffer, indices)), kind)
            value = (abs(item) if operation.absolute else item).expr
            combined = values.apply(operation.combiner, (total, value), kind)
            if operation.propagate_nan and kind.is_float:
                either = values.any_of(values.apply("isnan", [side], kind) for side in (total, value))
                combined = values.select(either, values.const(float("nan"), kind), combined)
            return (ir.Store(target.buffer, place, combined),)

        first = [ir.Store(target.buffer, place, values.identity(operation.combiner, kind))] * operation.clear
        return (*first, *ir.build.repeat("k", source.extent[operation.dim], step))

    loops.spread(target.extents, row, alone=True)


def _reduction(kind: str) -> Any:
    def operation(
        buffer: Any,
        out: Any,
        dim: Dims = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: Any = None,
    ) -> None:
        reduce(buffer, out, kind, dim, clear, batch, nan_propagate, annotations)

    operation.__name__ = operation.__qualname__ = f"reduce_{kind}"
    operation.__doc__ = reduce.__doc__
    return operation


reduce_sum, reduce_abssum, reduce_prod = map(_reduction, ("sum", "abssum", "prod"))
reduce_max, reduce_absmax, reduce_min = map(_reduction, ("max", "absmax", "min"))
reduce_bitand, reduce_bitor, reduce_bitxor = map(_reduction, ("bitand", "bitor", "bitxor"))


def _scan(name: str, combiner: Combiner, src: Any, dst: Any, dim: int, reverse: bool) -> None:
    part = buffers.part_of(src, f"the source of {name}")
    source = tile_region(part, name)
    results = part if dst is None else buffers.part_of(dst, f"the target of {name}")
    target = source if dst is None else tile_region(results, name)
    if source.shape != target.shape or "local" in (source.buffer.scope, target.buffer.scope):
        fail(
            f"{name} cannot go from {source.buffer.scope} {source.extents} to {target.buffer.scope} {target.extents}",
            "Use shared buffers or fragments of one shape.",
        )
    tracer.emit(ir.Scan(source, target, combiner, axis_of(part, dim), bool(reverse)))
    _round(copies.Side.squeezed(results.tile, target))


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """Inclusive running sums along `dim`; in place without `dst`."""
    _scan("T.cumsum", "add", src, dst, dim, reverse)


def cummax(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """Inclusive running maxima along `dim`; in place without `dst`."""
    _scan("T.cummax", "max", src, dst, dim, reverse)


def cummin(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    _scan("T.cummin", "min", src, dst, dim, reverse)


def cumprod(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    _scan("T.cumprod", "mul", src, dst, dim, reverse)
