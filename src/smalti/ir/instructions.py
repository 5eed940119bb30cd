"""The instructions that only thread IR has. A region here is a run of elements in a buffer of one dimension."""

from dataclasses import dataclass

from smalti.ir.dtypes import DType
from smalti.ir.expr import TRUE, Buffer, Expr, Var
from smalti.ir.statements import Effects, Region, Statement, statement


@statement
class Move(Statement):
    """One vector access: target = source, of one dtype. Both runs are aligned to their size, at most 16 bytes."""

    source: Region
    target: Region

    def effects(self) -> Effects:
        return Effects((self.source,), (self.target,))


@statement
class AsyncMove(Move):
    """cp.async of 4, 8 or 16 bytes from global to shared memory. Unless `valid`, it reads nothing and writes zeros."""

    valid: Expr = TRUE


@statement
class AtomicAddMove(Move):
    """target += source, from registers to global memory, atomically for each element (red.add with a vector)."""

    def effects(self) -> Effects:
        return Effects((self.source, self.target), (self.target,))


@statement
class MatrixMove(Move):
    """ldmatrix or stmatrix. The local run is 1, 2 or 4 registers; the shared run is this lane's row of 16 bytes."""

    transposed: bool = False


@statement
class Mma(Statement):
    """mma.sync.m16n8kK.row.col on runs of registers, where K is 32 bytes of operand. float32 operands mean TF32.

    A block-scaled one has the `scales` of a and of b: words with a byte for each `scale_block` elements along k. Lane
    4g + t gives those of row g + 8 (t % 2), and of column g. Operands of uint8 then hold two float4 codes each.
    """

    a: Region
    b: Region
    accumulator: Region
    scales: tuple[Expr, ...] = ()
    scale_block: int = 32

    def effects(self) -> Effects:
        return Effects((self.a, self.b, self.accumulator), (self.accumulator,))


@dataclass(frozen=True, slots=True)
class Descriptor:
    """A wgmma operand in shared memory: the two 32-bit halves of its matrix descriptor."""

    low: Expr
    high: int
    buffer: Buffer  # what it points into, which gives the dtype
    transposed: bool = False  # whether m or n, rather than k, is contiguous


@statement
class Wgmma(Statement):
    """wgmma.mma_async.m64nNkK, where N is twice the length of `accumulator` and K is 32 bytes of operand."""

    a: Descriptor | Region
    b: Descriptor
    accumulator: Region
    accumulate: Expr

    def effects(self) -> Effects:
        a = self.a if isinstance(self.a, Region) else Region.whole(self.a.buffer)
        return Effects((a, Region.whole(self.b.buffer), self.accumulator), (self.accumulator,))


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A global tensor as TMA sees it, innermost dimension first. Each distinct one is an argument of the kernel."""

    tensor: Buffer
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]  # in bytes, for all dimensions but the innermost
    box: tuple[Expr, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes
    rounds: bool = False  # whether float32 is rounded to TF32 as it is loaded
    pads: bool = False  # whether each 8 bytes, which hold 4-bit codes, take 16 of shared memory
    piece: int = 16  # the bytes that the swizzle keeps together: 32 too, if it has 128


@statement
class TensorLoad(Statement):
    """cp.async.bulk.tensor of one box into `tile`, with zeros outside the tensor; its bytes complete on `barrier`.

    `blocks` is a mask of the cluster's blocks that all get the box and the signal, or 0 for this block alone.
    If it is `paired`, the signal goes to the first block of a pair.
    """

    map: TensorMap
    corner: tuple[Expr, ...]
    tile: Region
    barrier: Region
    blocks: int = 0
    paired: bool = False

    def effects(self) -> Effects:
        return Effects((Region.whole(self.map.tensor),), (self.tile,))


@statement
class TensorStore(Statement):
    """cp.async.bulk.tensor of one box from `tile`, clipped to the tensor. It joins the open "store" group."""

    map: TensorMap
    corner: tuple[Expr, ...]
    tile: Region

    def effects(self) -> Effects:
        return Effects((self.tile,), (Region.whole(self.map.tensor),))


@statement
class Elect(Statement):
    """result = whether this is the lane that its whole warp elects. ptxas then knows that only one goes on."""

    result: Var


@statement
class PrefetchMap(Statement):
    """Fetch a tensor map into the cache ahead of its first use. It has no other effect."""

    map: TensorMap


CACHE_LINE = 128  # bytes


@statement
class Discard(Statement):
    """An aligned cache line of a workspace is dead, so L2 need not write it back. Both levels use it."""

    line: Region

    def effects(self) -> Effects:
        return Effects(writes=(self.line,))


@statement
class InitBarrier(Statement):
    barrier: Region
    arrivals: int
