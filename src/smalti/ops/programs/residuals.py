"""A large linear layer that adds a residual.

Loads from global memory in a product's epilogue would leave the tensor cores idle for as long as a separate addition
takes. Here the residual's tile goes to shared memory during the last steps, which are shorter to make room for it.
"""

import smalti.language as T
from smalti.ops.programs.common import SM_COUNT, Number, Tile, few_blocks

_M, _N, _K, _STAGES, _PANEL = 128, 256, 32, 5, 8
_LEAST_WAVES = 3  # since the last one is not split


def suits(m: Number, n: Number) -> Number:
    return few_blocks(m // _M, n // _N) >= _LEAST_WAVES * SM_COUNT


@T.macro
def multiply(left: Tile, weight: Tile, residual: Tile, out: Tile) -> None:
    """out = residual + left @ weight.mT, for stacks of matrices."""
    batch, m, n = out.shape
    with T.Kernel(T.ceildiv(m, _M), T.ceildiv(n, _N), batch, threads=256) as (band, col, item):
        left_tile, weight_tile = T.alloc_shared((_M, _K), out.dtype), T.alloc_shared((_N, _K), out.dtype)
        residual_tile, total = T.alloc_shared((_M, _N), out.dtype), T.alloc_fragment((_M, _N), "float32")
        T.use_swizzle(_PANEL)
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(left.shape[2], _K), num_stages=_STAGES):
            T.copy(left[item, band * _M, step * _K], left_tile)
            T.copy(weight[item, col * _N, step * _K], weight_tile)
            T.gemm(left_tile, weight_tile, total, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
        T.copy(residual[item, band * _M, col * _N], residual_tile)
        for i, j in T.Parallel(_M, _N):
            total[i, j] += residual_tile[i, j]
        T.copy(total, out[item, band * _M, col * _N])
