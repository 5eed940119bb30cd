"""The chips that can be simulated."""

from dataclasses import dataclass

from smalti import ir

DEFAULT_SM_COUNT = 2
"""So few that persistent loops turn and rings wrap even on small inputs."""

WINDOW = 1024
"""The address of a block's shared memory."""

LANES = 32
"""The warp that votes, masks and warp barriers mean on every chip, however wide its own are."""

_REGISTERS = 1 << 16  # of an SM


@dataclass(frozen=True, slots=True)
class Chip:
    name: str
    warp: int  # lanes
    shared_bytes: int
    features: frozenset[str]

    @property
    def warpgroup(self) -> int:
        return 4 * self.warp

    def registers(self, threads: int) -> int:
        """The most that each may start with, if so many threads share an SM."""
        return min(256, _REGISTERS // (-(-threads // self.warpgroup) * self.warpgroup) // 8 * 8)

    def has(self, statement: ir.Statement) -> bool:
        needed = _feature(statement, "mfma" in self.features)
        return needed is None or needed in self.features


def _feature(statement: ir.Statement, mfma: bool) -> str | None:
    """Fences and changes of registers need none: where a chip lacks them, there is nothing for them to do."""
    match statement:
        case ir.Wgmma() | ir.Commit("gemm") | ir.WaitGroup("gemm"):
            return "wgmma"
        case (
            ir.TensorLoad()
            | ir.TensorStore()
            | ir.PrefetchMap()
            | ir.ExpectTx()
            | ir.Commit("store")
            | ir.WaitGroup("store")
        ):
            return "tma"
        case ir.Barrier("cluster") | ir.Arrive(block=ir.Expr()):
            return "clusters"
        case ir.Barrier("grid") | ir.Barrier(name=ir.Expr()) | ir.InitBarrier() | ir.Arrive() | ir.MbarrierWait():
            return "barriers"
        case ir.MatrixMove():
            return "stmatrix" if statement.target.buffer.scope == "shared" else "ldmatrix"
        case ir.Mma() if not mfma:
            dtype = statement.a.buffer.dtype
            return f"mma-fp{dtype.bits}" if dtype.is_float and dtype.bits in (8, 64) else "mma"
    return None


_AMPERE = "barriers ldmatrix mma"
_HOPPER = f"{_AMPERE} mma-fp8 mma-fp64 stmatrix clusters tma"

ARCHES = {
    name: Chip(name, warp, kib << 10, frozenset(features.split()))
    for name, warp, kib, features in (
        ("sm_90a", 32, 227, f"{_HOPPER} wgmma"),
        ("sm_80", 32, 163, _AMPERE),
        ("sm_86", 32, 99, _AMPERE),
        ("sm_89", 32, 99, f"{_AMPERE} mma-fp8"),
        ("sm_100", 32, 227, _HOPPER),
        ("sm_103", 32, 227, _HOPPER),
        ("sm_120", 32, 99, _HOPPER),
        ("gfx90a", 64, 64, "mfma"),
        ("gfx942", 64, 64, "mfma"),
        ("xcore1000", 64, 64, ""),
        ("mp_31", 32, 192, ""),
        ("mp_21", 128, 28, ""),
    )
}
