"""A store to some bits of an element, such as one of a 4-bit number, is an atomic `and` and then an atomic `or`."""

from collections.abc import Iterator

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.ir import Body, Statement, values, walk


def with_partial_stores(body: Body) -> Iterator[Statement | tuple[ir.Atomic, ir.Atomic]]:
    """The statements, with the two of each such store as one item."""
    position = 0
    while position < len(body):
        pair = [each for each in body[position : position + 2] if isinstance(each, ir.Atomic)]
        kinds = [(each.operation, each.order, each.result, each.scope) for each in pair]
        if kinds == [(name, "relaxed", None, "device") for name in ("and", "or")]:
            if (pair[0].buffer, pair[0].indices) == (pair[1].buffer, pair[1].indices):
                yield pair[0], pair[1]
                position += 2
                continue
        yield body[position]
        position += 1


def as_one_store(clear: ir.Atomic, first: ir.Atomic, other: ir.Atomic, second: ir.Atomic) -> ir.Store | None:
    """Two such stores in a row, if they set all the bits of one element."""
    is_whole = (
        isinstance(clear.value, ir.Const)
        and isinstance(other.value, ir.Const)
        and not clear.value.low & other.value.low
    )
    loaded = {load.buffer.root for load in walk.loads([first.value, second.value, *first.indices])}
    if not is_whole or first.indices != second.indices or first.buffer.root in loaded:
        return None
    dtype = first.buffer.dtype
    value = values.apply("or", (values.apply("and", (first.value, other.value), dtype), second.value), dtype)
    return ir.Store(first.buffer, first.indices, value, span=first.span)


def read_and_partly_stored(loop: ir.Parallel) -> list[tuple[ir.Atomic, ir.Atomic]]:
    """The loop's stores to a part of a byte that it may also load."""
    bodies = (body for step in walk.statements([loop]) for body in walk.bodies(step))
    pairs = (each for body in bodies for each in with_partial_stores(body) if isinstance(each, tuple))
    return [pair for pair in pairs if pair[0].buffer.dtype.bits == 8 and _is_loaded(pair[0], loop)]


def _is_loaded(store: ir.Atomic, loop: ir.Parallel) -> bool:
    loaded = (ir.Region.at(load.buffer, *load.indices) for load in effects.loads(*loop.body))
    return any(effects.may_overlap(each, store.effects().writes[0]) for each in loaded)
