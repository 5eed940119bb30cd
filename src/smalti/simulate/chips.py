"""The chips that can be simulated."""

from dataclasses import dataclass

from smalti import ir

DEFAULT_PROCESSORS = 2
"""So few that persistent loops turn and rings wrap even on small inputs."""

WINDOW = 1024
"""The address of a block's shared memory."""


@dataclass(frozen=True, slots=True)
class Chip:
    name: str
    warp: int  # lanes
    shared_bytes: int
    hopper: bool  # whether it has TMA, wgmma, stmatrix and clusters

    @property
    def warpgroup(self) -> int:
        return 4 * self.warp

    def has(self, statement: ir.Statement) -> bool:
        return self.hopper or not _needs_hopper(statement)


def _needs_hopper(statement: ir.Statement) -> bool:
    match statement:
        case ir.Wgmma() | ir.TensorLoad() | ir.TensorStore() | ir.PrefetchMap() | ir.Expect() | ir.SetRegisters():
            return True
        case ir.Commit() | ir.Wait():
            return statement.queue != "copy"
        case ir.Fence():
            return statement.kind in ("proxy", "gemm", "barriers")
        case ir.Barrier():
            return statement.among == "cluster"
        case ir.Arrive():
            return statement.block is not None
        case ir.MatrixMove():
            return statement.target.buffer.scope == "shared"
    return False


ARCHES = {chip.name: chip for chip in (Chip("sm_90a", 32, 227 << 10, True), Chip("sm_80", 32, 163 << 10, False))}
