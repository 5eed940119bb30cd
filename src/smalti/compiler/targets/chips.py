"""Each chip's limits and instructions."""

from dataclasses import dataclass, replace

from smalti.errors import CompileError
from smalti.ir.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT16, FLOAT32, INT8, UINT8, DType

KIB = 1024


@dataclass(frozen=True, slots=True)
class Chip:
    name: str
    shared_limit: int  # bytes for one block
    shared_per_sm: int  # bytes for all resident blocks, each of which also reserves `shared_reserved`
    shared_reserved: int = KIB
    warp: int = 32
    block_threads: int = 1024
    sm_threads: int = 2048
    sm_registers: int = 65536
    thread_registers: int = 255
    sm_count: int = 132  # of a typical card: it guides choices, and never results
    named_barriers: int = 16
    mma: frozenset[DType] = frozenset()  # the operand types of mma.sync
    mfma: bool = False  # whether AMD's MFMA stands in for mma.sync
    wgmma: bool = False
    async_copy: bool = False  # cp.async
    load_matrix: bool = False
    store_matrix: bool = False
    mbarriers: bool = False
    tma: bool = False
    clusters: bool = False
    set_registers: bool = False
    vector_atomics: bool = False


_AMPERE = Chip(
    "sm_80",
    163 * KIB,
    164 * KIB,
    sm_count=108,
    mma=frozenset((FLOAT16, BFLOAT16, FLOAT32, INT8, UINT8)),
    async_copy=True,
    load_matrix=True,
    mbarriers=True,
)
_SMALL_AMPERE = replace(
    _AMPERE, name="sm_86", shared_limit=99 * KIB, shared_per_sm=100 * KIB, sm_threads=1536, sm_count=84
)
_ADA = replace(_SMALL_AMPERE, name="sm_89", mma=_AMPERE.mma | {FLOAT8_E4M3, FLOAT8_E5M2}, sm_count=128)
_HOPPER = replace(
    _AMPERE,
    name="sm_90",
    shared_limit=227 * KIB,
    shared_per_sm=228 * KIB,
    sm_count=132,
    mma=_ADA.mma,
    store_matrix=True,
    clusters=True,
    vector_atomics=True,
)

_PLAIN = Chip("", 64 * KIB, 64 * KIB, shared_reserved=0, named_barriers=0)
_CDNA = replace(
    _PLAIN,
    warp=64,
    sm_registers=131072,
    thread_registers=512,
    mma=frozenset((FLOAT16, BFLOAT16, FLOAT32, INT8)),  # gfx942's 8-bit floats have another bias than ours
    mfma=True,
)

CHIPS = {
    chip.name: chip
    for chip in (
        _AMPERE,
        _SMALL_AMPERE,
        _ADA,
        _HOPPER,
        replace(_HOPPER, name="sm_90a", wgmma=True, tma=True, set_registers=True),
        replace(_HOPPER, name="sm_100", sm_count=148),
        replace(_HOPPER, name="sm_103", sm_count=148),
        replace(_ADA, name="sm_120", store_matrix=True, vector_atomics=True, sm_count=170),
        replace(_CDNA, name="gfx90a", sm_count=104),
        replace(_CDNA, name="gfx942", sm_count=304),
        replace(_PLAIN, name="xcore1000", warp=64, sm_count=104),
        replace(_PLAIN, name="mp_31", shared_limit=192 * KIB, shared_per_sm=192 * KIB, sm_count=60),
        # Its warps have 128 lanes, but shuffles reach 32, so nothing is asked of more lanes than that.
        replace(_PLAIN, name="mp_21", shared_limit=28 * KIB, shared_per_sm=28 * KIB, sm_count=32),
    )
}


def get_target(arch: str) -> Chip:
    """The chip of this name. An architecture-specific spelling such as sm_100a means its family's."""
    if chip := CHIPS.get(arch) or CHIPS.get(arch.rstrip("af")):
        return chip
    raise CompileError(f"smalti does not know the architecture {arch!r}", remedy=f"Use one of {', '.join(CHIPS)}.")
