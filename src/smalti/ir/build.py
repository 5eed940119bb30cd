"""Short ways to write common pieces of IR."""

from collections.abc import Callable, Iterable, Sequence

from smalti.errors import Span
from smalti.ir import index, values
from smalti.ir.dtypes import DType
from smalti.ir.expr import Buffer, Const, Expr, Index, Load, Scope, Var
from smalti.ir.statements import Body, For, If, LoopKind, Region, Statement, Store
from smalti.ir.tiles import Copy, Layout, Parallel

_INDEX_NAMES = "ijklmn"


def allocate(name: str, dtype: DType, shape: Sequence[Index], scope: Scope, span: Span | None = None) -> Buffer:
    return Buffer(name, dtype, tuple(map(index.lift, shape)), scope, span)


def load(buffer: Buffer, *indices: Index) -> Expr:
    return Load(buffer, tuple(map(index.lift, indices)))


def store(buffer: Buffer, indices: Sequence[Index], value: Index, asynchronous: bool = False) -> Store:
    return Store(buffer, tuple(map(index.lift, indices)), values.cast(index.lift(value), buffer.dtype), asynchronous)


def when(condition: Expr, body: Iterable[Statement], otherwise: Iterable[Statement] = ()) -> Body:
    body, otherwise = tuple(body), tuple(otherwise)
    if isinstance(condition, Const):
        return body if condition.value else otherwise
    return (If(condition, body, otherwise),) if body or otherwise else ()


def repeat(
    name: str,
    count: Index,
    step: Callable[[Expr], Iterable[Statement]],
    kind: LoopKind = "unrolled",
) -> Body:
    """A loop over range(count), or its only step."""
    if (known := index.constant(count)) is not None and known <= 1:
        return tuple(step(index.lift(0))) if known == 1 else ()
    var = Var.ranging(name, count)
    return (For(var, index.lift(0), index.lift(count), tuple(step(var)), kind),)


def parallel(
    shape: Sequence[Index], step: Callable[[tuple[Var, ...]], Iterable[Statement]], layout: Layout | None = None
) -> Parallel:
    names = [_INDEX_NAMES[dim % len(_INDEX_NAMES)] for dim in range(len(shape))]
    point = tuple(map(Var.ranging, names, shape))
    return Parallel(point, tuple(map(index.lift, shape)), tuple(step(point)), layout)


def fill(region: Region, value: Expr) -> Parallel:
    return parallel(region.shape, lambda point: [store(region.buffer, region.element(point), value)])


def copy(source: Buffer | Region, target: Buffer | Region) -> Copy:
    return Copy(*(side if isinstance(side, Region) else Region.whole(side) for side in (source, target)))  # type: ignore[arg-type]


def as_loop(copy: Copy) -> Parallel:
    """The parallel loop that means the same as a copy."""

    def step(point: tuple[Var, ...]) -> Body:
        value = load(copy.source.buffer, *copy.source.element(point))
        value = values.tf32(value) if copy.rounds else value
        moved = store(copy.target.buffer, copy.target.element(point), value, copy.via == "async")
        return (Store(moved.buffer, moved.indices, moved.value, moved.asynchronous, span=copy.span),)

    loop = parallel(copy.source.shape, step, copy.layout)
    return Parallel(loop.vars, loop.extents, loop.body, loop.layout, span=copy.span)


def combined(operation: str, old: Expr, value: Expr) -> Expr:
    """What an atomic makes of an element."""
    return values.cast(values.apply(operation, (values.cast(old, value.dtype), value), value.dtype), old.dtype)
