"""The gemms of `tilelang.language`, which cut float32 off to TF32 as TileLang's do.

Programs count on that: some add half a unit to an operand beforehand, so that cutting rounds it.
"""

import functools
from collections.abc import Callable
from typing import Any

import smalti.language as T
from smalti.ir.dtypes import FLOAT32
from smalti.language import buffers, tracer


def _cutting(product: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(product)
    def cutting(A: Any, *arguments: Any, **keywords: Any) -> None:
        product(A, *arguments, **keywords)
        if buffers.part_of(A, "A").tile.buffer.dtype is FLOAT32:
            tracer.current().options.setdefault("pass_configs", {}).setdefault("smalti.round_tf32", False)

    return cutting


gemm = gemm_v1 = gemm_v2 = _cutting(T.gemm)
wgmma_gemm = _cutting(T.wgmma_gemm)
