"""The parameter types and the small steps that the kernels share."""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-incomplete-defs
# mypy: disable-error-code="valid-type,index,attr-defined,operator"
from typing import Any

import smalti.language as T
from smalti import ir
from smalti.distributed.gpu.layout import (
    BUFFERS,
    CAUSES,
    INHERITED,
    PAGE_WORDS,
    WORDS,
    Host,
    Word,
)
from smalti.language import buffers, scalars, tracer

Words = T.Tensor((WORDS,), "int64")
Page = T.Tensor((PAGE_WORDS,), "int64")
Alarm = T.Tensor((1,), "int64")


def system(operation: Any, operand: Any, value: Any = 0, expected: Any = None, fenced: bool = False) -> Any:
    """An atomic that orders this thread's accesses for all devices and the host."""
    cell = buffers.element_of(operand, "an atomic")
    buffer = cell.tile.buffer
    found, new = ir.Var("seen", buffer.dtype), scalars.convert(value, buffer.dtype)
    old = None if expected is None else scalars.convert(expected, buffer.dtype)
    result = None if operation == "store" else found
    order: Any = "seq_cst" if fenced else {"load": "acquire", "store": "release"}.get(operation, "acq_rel")
    tracer.emit(ir.Atomic(operation, buffer, cell.indices, new, result, order, old, "system"))
    return scalars.Value(found)


def bit(rank: Any) -> Any:
    return T.cast(1, "int64") << T.cast(rank, "int64")


def has(mask: Any, rank: Any) -> Any:
    return (mask & bit(rank)) != 0


def needed(words: Any, needs: Any, adapts: Any) -> Any:
    """The ranks without which a call fails."""
    return needs | T.if_then_else(adapts != 0, 0, words[Word.UNACCEPTED])


def buffer_at(words: Any, shift: int, count: Any = BUFFERS) -> Any:
    """Which buffer belongs to the round that lies `shift` after the last one."""
    return T.cast((words[Word.ROUND] + (count + shift)) % count, "int32")


@T.macro
def record(words, page, alarm, notice, ticket, contributors):
    """Tell the host how a call stands. Only the first failure gets into the device's alarm, and the group's notice."""
    status = words[Word.STATUS]
    if status == 0:
        page[Host.HISTORY + ticket] = contributors
    elif status > 0:
        causes = (status | status // INHERITED) & CAUSES
        page[Host.HISTORY + ticket] = 0
        if system("load", notice[0]) == 0:
            system("store", notice[0], causes)
        system("cas", alarm[0], causes, 0)
