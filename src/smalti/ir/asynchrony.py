"""The statements that order asynchronous work. Both levels use them."""

from typing import Literal, TypeAlias

from smalti.ir.expr import Expr
from smalti.ir.statements import Effects, Region, Statement, statement

Queue: TypeAlias = Literal["copy", "gemm", "store"]
"""A thread's cp.async groups, a warpgroup's wgmma groups, or a thread's TMA store groups."""


@statement
class Commit(Statement):
    """Close the queue's open group, even an empty one."""

    queue: Queue


@statement
class Wait(Statement):
    """Wait until at most `pending` of the queue's latest groups are unfinished. A store need only have been read.

    In tile IR the compiler notes in `reads` and `writes` what the awaited work touches.
    """

    queue: Queue
    pending: int = 0
    reads: tuple[Region, ...] = ()
    writes: tuple[Region, ...] = ()
    landed: bool = False  # whether a store must also have reached its tensor

    def effects(self) -> Effects:
        return Effects(self.reads, self.writes)


@statement
class Fence(Statement):
    """Order this thread's earlier accesses before later ones of another kind.

    - "proxy": its writes to shared memory, before TMA's and wgmma's accesses.
    - "gemm": its accesses to registers, before wgmma's (wgmma.fence).
    - "barriers": its mbarrier initialisations, before their use across the cluster.
    - "block", "device", "system": its memory accesses, as those threads see them.
    """

    kind: Literal["proxy", "gemm", "barriers", "block", "device", "system"]


@statement
class Arrive(Statement):
    """Each thread that gets here arrives once at an mbarrier: its own block's, or that of `block` in the cluster.

    With `after_copies` the arrival happens when the thread's cp.async copies have landed.
    """

    barrier: Region
    block: Expr | None = None
    after_copies: bool = False


@statement
class Expect(Statement):
    """Each thread that gets here adds to the bytes that the mbarrier's current phase waits for."""

    barrier: Region
    bytes: Expr


@statement
class Await(Statement):
    """Wait until the mbarrier's phase of this parity is over. On a fresh barrier, parity 1 passes."""

    barrier: Region
    parity: Expr


@statement
class Pin(Statement):
    """Keep the C++ compiler from moving uses of these registers across this point. It does nothing at run time."""

    registers: Region


@statement
class SetRegisters(Statement):
    """Change this warpgroup's registers per thread (setmaxnreg)."""

    count: int
    increase: bool
