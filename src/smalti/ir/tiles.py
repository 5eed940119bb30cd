"""The operations of tile IR, which all threads of the enclosing role run together."""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from smalti.ir.expr import FALSE, Buffer, Expr, Var
from smalti.ir.order import Order
from smalti.ir.statements import Body, Effects, Region, Statement, statement

Combiner: TypeAlias = Literal["add", "mul", "min", "max", "and", "or", "xor"]


class Layout(Protocol):
    """Where a tile's elements lie. The `layout` package has the kinds; it never changes a result."""

    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True, slots=True, eq=False)
class ThreadMap:
    """A layout as the user gave it: which thread holds each element's replica, and in which register."""

    shape: tuple[int, ...]
    indices: tuple[Var, ...]
    replica: Var
    thread: Expr
    register: Expr | None = None


@statement
class TileOp(Statement):
    pass


@statement
class Parallel(TileOp):
    """Run the body once for each point of a box, on any thread and in any order.

    The body holds no tile operation. Local buffers in it are those of whichever thread runs the step.
    """

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]  # with no loads; they may be dynamic
    body: Body
    layout: Layout | None = None


@statement
class Copy(TileOp):
    """target = source, cast. The two have the same static `Region.shape`, and global sides are guarded.

    `via` is how the user or the schedule asks for it to be done:
    - "any" and "threads" (never TMA) are complete when the statement is.
    - "async" is complete after a `Commit` and a `WaitGroup` for "copy".
    - "tma" into shared memory adds its bytes to what `barrier` expects, and neither arrives nor waits. With
      `multicast` blocks, every block of the cluster runs the same copy, and each fetches a share for all.
    - "tma" into global memory is committed at once, and has read its source after a `WaitGroup` for "store". From a
      fragment it goes through `staging_buffer`, a shared buffer of which each warp has its own part.

    A load's rows from `height` on matter to nothing, so it need not fetch them; the launcher can work that out. Nor
    does what lies past the tensor's end, along the tile's dimensions in `clipped`. A store through a staging buffer
    leaves out its rows from `height` on, which is a multiple of 16.
    """

    source: Region
    target: Region
    via: Literal["any", "threads", "async", "tma"] = "any"
    barrier: Region | None = None
    multicast: int = 1
    staging_buffer: Buffer | None = None
    rounds: bool = False  # whether float32 is rounded to TF32 on the way
    pads: bool = False  # whether TMA makes padded codes of packed ones
    paired: bool = False  # whether both blocks of a pair load as much, and the first one's mbarrier expects all of it
    height: Expr | None = None
    clipped: tuple[int, ...] = ()
    layout: Layout | None = None

    def effects(self) -> Effects:
        staging_buffer = (Region.whole(self.staging_buffer),) if self.staging_buffer else ()
        return Effects((self.source,), (self.target, *staging_buffer))

    def ordering(self) -> Order:
        if self.via == "tma":
            return Order(proxy="async", completion="wait group" if self.target.buffer.scope == "global" else "mbarrier")
        return Order(completion="wait group" if self.via == "async" else "at once")


@dataclass(frozen=True, slots=True)
class Matrix:
    """A region read as a matrix: its rows run along one dimension, its columns along another, and the rest are 1."""

    region: Region
    dims: tuple[int, int]
    rounds: bool = False  # whether it must still be rounded to TF32 as it is read

    @property
    def buffer(self) -> Buffer:
        return self.region.buffer

    @property
    def shape(self) -> tuple[int, int]:
        return self.region.extents[self.dims[0]], self.region.extents[self.dims[1]]

    def element(self, row: Expr | int, column: Expr | int) -> tuple[Expr, ...]:
        return self.region.element((row, column), self.dims)


@statement
class Gemm(TileOp):
    """accumulator += a @ b, or accumulator = a @ b if `clear`. The shapes are (m, k), (k, n) and (m, n).

    A transposed operand has its `dims` swapped. float32 may run as TF32 unless `ieee`. Unless it must `wait`, the
    product is one committed group, and owns its operands until a `WaitGroup` for "gemm" covers it.
    """

    a: Matrix
    b: Matrix
    accumulator: Matrix
    clear: Expr = FALSE
    policy: Literal["square", "rows", "columns"] = "square"
    ieee: bool = False
    wait: bool = True
    layout: Layout | None = None  # which instruction runs it, and which warp has which part
    blocks: int = 1  # with 2, it multiplies for both blocks of a pair, and the b of each has half of the columns
    height: Expr | None = None  # the accumulator's buffer has only so many rows that matter; the launcher can tell

    def effects(self) -> Effects:
        kept = () if self.clear.low else (self.accumulator.region,)
        return Effects((self.a.region, self.b.region, *kept), (self.accumulator.region,))

    def ordering(self) -> Order:
        is_async = getattr(self.layout, "instruction", "") == "wgmma" or self.accumulator.buffer.scope == "tmem"
        return Order(proxy="async" if is_async else "generic", completion="at once" if self.wait else "wait group")


@statement
class TmemLoad(TileOp):
    """target = source, cast, or target + source if it `adds`: from tensor memory to a whole fragment."""

    source: Region
    target: Matrix
    adds: Expr
    layout: Layout | None  # the gemm's

    def effects(self) -> Effects:
        kept = (self.target.region,) if self.adds.high else ()
        return Effects((self.source, *kept), (self.target.region,))


@statement
class Reduce(TileOp):
    """Combine the source along its dimension `dim`, in the target's dtype, and unless `clear` with the target too.

    The target's `Region.shape` is the source's without that dimension. Elements are cast, then made `absolute`.
    After layout inference a target may keep several partial results along `dim`: its layout says which.
    """

    source: Region
    target: Region
    combiner: Combiner
    dim: int
    clear: bool = True
    absolute: bool = False
    propagate_nan: bool = False

    def effects(self) -> Effects:
        return Effects((self.source,) if self.clear else (self.source, self.target), (self.target,))


@statement
class Scan(TileOp):
    """Inclusive running results along the source's dimension `dim`, in the target's dtype. The shapes are equal.

    Once `scan_between_warps` has run, it starts anew in each segment that one warp holds.
    """

    source: Region
    target: Region
    combiner: Combiner
    dim: int
    reverse: bool = False

    def effects(self) -> Effects:
        return Effects((self.source,), (self.target,))


@statement
class Role(Statement):
    """The body is run by `count` threads of the enclosing role from `first` on, which `thread` numbers from 0.

    The front end never makes these: they come from branches on the thread index, and from the schedule.
    One that `is_added` runs beside the user's threads from the start, and meets them only through channels.
    """

    first: int
    count: int
    thread: Var
    body: Body
    is_added: bool = False
