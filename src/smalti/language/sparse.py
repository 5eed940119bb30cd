"""Products whose left matrix keeps two of every four elements. It is expanded, and multiplied as a dense one."""

from typing import Any

from smalti import ir
from smalti.ir import index, values
from smalti.language import dtypes, loops, memory, operations, scalars
from smalti.language.operations import GemmWarpPolicy
from smalti.language.scalars import Number, Value
from smalti.language.tracer import fail

_CODE_BITS = 4  # of one group: two positions of two bits each, the first one low


def _group(bits: int) -> int:
    """How many dense elements one code describes. A 32-bit element counts as two of 16 bits."""
    return 2 if bits == 32 else 4


GROUP_CONFIG = {
    kind: (_group(kind.bits) // 2, _group(kind.bits))
    for kind in map(dtypes.dtype, ("float32", "float16", "bfloat16", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"))
}
"""For each dtype, how many elements are kept of how many."""


def get_e_factor(a_dtype: Any, meta_dtype: Any) -> int:
    """How many dense elements one element of metadata describes."""
    return _group(dtypes.dtype(a_dtype).bits) * dtypes.dtype(meta_dtype).bits // _CODE_BITS


def gemm_sp(
    A_sparse: Any,
    E: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: Number = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: Any = None,
) -> None:
    """T.gemm, with A given by its kept elements and, in E, their positions."""
    kept, codes = operations.matrix(A_sparse, "A_sparse", transpose_A), operations.matrix(E, "E", transpose_E)
    kind, (rows, half) = kept.buffer.dtype, kept.shape
    group, covered = _group(kind.bits), get_e_factor(kind, codes.buffer.dtype)
    if not codes.buffer.dtype.is_integer or (codes.shape[0], codes.shape[1] * covered) != (rows, 2 * half):
        fail(
            f"E, of {codes.buffer.dtype} and shape {codes.shape}, does not describe A_sparse of shape {kept.shape}",
            f"Give integers, with {_CODE_BITS} bits for every {group} dense elements of a row.",
        )
    dense = memory.alloc_shared((rows, 2 * half), kind)
    dense.take_name(f"{kept.buffer.name}_dense")

    def step(point: tuple[ir.Expr, ...]) -> ir.Body:
        row, column = point
        word = scalars.cast(Value(ir.Load(codes.buffer, codes.element(row, column // covered))), "int64")
        code = scalars.cast(word >> Value(column % covered // group * _CODE_BITS) & 15, "int32")
        value = values.const(0, kind)
        for slot in range(group // 2):
            is_here = (code >> 2 * slot & 3) == Value(column % group * (4 // group))
            element = ir.Load(kept.buffer, kept.element(row, column // group * (group // 2) + slot))
            value = values.select(is_here.expr, element, value)
        return dense.stored(point, value)

    loops.spread((index.lift(rows), index.lift(2 * half)), step, alone=False)
    operations.gemm(dense, B, C, False, transpose_B, policy, clear_accum)
