"""The few functions of `tvm.tirx` with which TileLang programs build expressions."""

from typing import Any

import smalti.language as T

__all__ = ["Cast", "Max", "Min", "PrimExpr", "Select", "all", "any", "const", "if_then_else", "reinterpret"]

Cast, Max, Min, PrimExpr, Select = T.Cast, T.max, T.min, T.PrimExpr, T.Select
all, any, if_then_else, reinterpret = T.all, T.any, T.if_then_else, T.reinterpret


def const(value: int | float, dtype: Any = None) -> Any:
    return T.cast(value, type(value) if dtype is None else dtype)
