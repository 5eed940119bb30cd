"""Keeps Inductor from moving a read of a tensor past an operator that writes it.

Inductor computes `out + 1` where it is used, not where it is written. It does so at once when `out` is about to be
overwritten, but it learns that of a custom operator only after it has placed the operator, which is too late.
"""

import functools
from typing import Any

from torch._inductor import lowering
from torch._inductor.virtualized import V


@functools.cache
def order_reads_before_writes(overload: Any) -> None:
    """Give an operator Inductor's usual lowering, after all that still has to read the tensors that it writes."""
    lowering.make_fallback(overload, warn=False)  # type: ignore[no-untyped-call]
    fallback, parameters = lowering.lowerings[overload], overload._schema.arguments

    def lower(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip((parameter.name for parameter in parameters), arguments, strict=False)) | keywords
        for parameter in parameters:
            if parameter.is_write and (tensor := given.get(parameter.name)) is not None:
                tensor.realize()
                V.graph.mark_buffer_mutated(tensor.get_name())
        return fallback(*arguments, **keywords)

    lowering.lowerings[overload] = lower
