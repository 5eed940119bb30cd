"""Atomic updates, of one element by each thread or of a region by all together."""

from collections.abc import Callable
from typing import Any

from smalti import ir
from smalti.ir import index, values
from smalti.ir.statements import MemoryOrder
from smalti.language import buffers, copies, hints, loops, memory, scalars, tracer, vectors
from smalti.language.buffers import Slice, Tile
from smalti.language.scalars import Number, Value
from smalti.language.tracer import fail

_NUMBERED_ORDERS = ("relaxed", "consume", "acquire", "release", "acq_rel", "seq_cst")
_ORDERS: dict[str | None, str] = {None: "relaxed", "consume": "acquire"}
_ORDERS |= {name: name for name in _NUMBERED_ORDERS if name != "consume"}


def _target(dst: Any, name: str) -> Slice:
    part = buffers.part_of(dst, f"the target of T.atomic_{name}")
    buffer = part.tile.buffer
    if buffer.scope not in ("global", "shared") or part.tile.narrow:
        fail(
            f"T.atomic_{name} cannot update {buffer.name}, a {buffer.scope} buffer of {part.dtype}",
            "Use a shared or global buffer of 8 bits or more; for a fragment, use T.alloc_reducer.",
        )
    if name in ("and", "or", "xor") and buffer.dtype.is_float:
        fail(f"T.atomic_{name} takes integers, not {buffer.dtype}", "Use an integer buffer.")
    return part


def _order(memory_order: str | None, *barred: MemoryOrder) -> MemoryOrder:
    allowed = {name: order for name, order in _ORDERS.items() if order not in barred}
    order: MemoryOrder = tracer.choose("memory order", memory_order, allowed)
    return order


def _on_element(name: Any, part: Slice, value: Number, order: MemoryOrder, expected: Number = None) -> Value:
    buffer = part.tile.buffer
    result = ir.Var("previous", buffer.dtype)
    compared = None if expected is None else scalars.convert(expected, buffer.dtype)
    tracer.emit(ir.Atomic(name, buffer, part.indices, scalars.convert(value, buffer.dtype), result, order, compared))
    tracer.launch().spare.add(result)
    return Value(result)


def _update(name: Any) -> Callable[..., Any]:
    def function(
        dst: Any,
        value: Any,
        memory_order: str | None = None,
        return_prev: bool = False,
        use_tma: bool = False,
        annotations: Any = None,
    ) -> Value | None:
        if (number := hints.keyword(annotations, "memory_order", None)) is not None:
            memory_order = tracer.choose("memory order", number, dict(enumerate(_NUMBERED_ORDERS)))
        target, order = _target(dst, name), _order(memory_order)
        buffer = target.tile.buffer
        is_one = all(index.constant(scalars.as_index(extent)) == 1 for extent in target.shape)
        if is_one and not isinstance(value, Tile | Slice):
            return _on_element(name, target, value, order)
        if return_prev:
            fail("an atomic on a region cannot return what it held", "Update single elements in a T.Parallel loop.")

        def step(at: copies.Point, item: ir.Expr) -> ir.Body:
            return (ir.Atomic(name, buffer, at, values.cast(item, buffer.dtype), order=order),)

        if isinstance(value, Tile | Slice) or (isinstance(value, Value) and value.origin and value.origin.starts):
            source = buffers.part_of(value, f"the value of T.atomic_{name}")
            alone = source.tile.buffer.scope == "local"
            source.tile.touch(together=not alone)
            left, right = copies.pair(source, target, name)
            if not alone:
                copies.require_shared(left.region, right.region)
            copies.each_pair(left, right, step, alone)
        else:
            copies.require_shared(target.box())
            copies.each_element(target, value, step, alone=False)
        return None

    function.__name__ = function.__qualname__ = f"atomic_{name}"
    function.__doc__ = "Update an element and give what it held, or update regions that are matched as T.copy's are."
    return function


atomic_add, atomic_max, atomic_min, atomic_and, atomic_or, atomic_xor = map(
    _update, ("add", "max", "min", "and", "or", "xor")
)


def _add_run(count: int, dst: Any, value: Any, return_prev: bool) -> Any:
    target = _target(dst, "add")
    if isinstance(value, vectors.Vector) and not value.origin:
        value = memory.alloc_var(target.dtype.with_lanes(count), value).origin
    source = buffers.part_of(value, f"the value of T.atomic_addx{count}")
    buffer, into, out_of = target.tile.buffer, target.box().start, source.box().start
    source.tile.touch()
    if return_prev:
        items = [Value(source.tile.loaded(buffers.along(out_of, lane))) for lane in range(count)]
        places = [target.tile.part(tuple(map(Value, buffers.along(into, lane)))) for lane in range(count)]
        return vectors.Vector([_on_element("add", *each, "relaxed") for each in zip(places, items, strict=True)])

    def step(point: copies.Point) -> ir.Body:
        item = values.cast(source.tile.loaded(buffers.along(out_of, *point)), buffer.dtype)
        return (ir.Atomic("add", buffer, buffers.along(into, *point), item),)

    loops.spread((index.lift(count),), step, alone=True)
    return None


def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Add the two elements that start at `value` to the two that start at `dst`."""
    return _add_run(2, dst, value, return_prev)


def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> Any:
    """Add the four elements that start at `value` to the four that start at `dst`."""
    return _add_run(4, dst, value, return_prev)


def _one(operand: Any, name: str) -> Slice:
    return buffers.element_of(_target(operand, name), f"the target of T.atomic_{name}")


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Value:
    element = _one(src, "load")
    result = ir.Var("loaded", element.tile.buffer.dtype)
    unused = values.const(0, result.dtype)
    order = _order(memory_order, "release", "acq_rel")
    tracer.emit(ir.Atomic("load", element.tile.buffer, element.indices, unused, result, order))
    return Value(result)


def atomic_store(dst: Any, src: Number, memory_order: str = "seq_cst") -> None:
    _on_element("store", _one(dst, "store"), src, _order(memory_order, "acquire", "acq_rel"))


def atomic_exchange(dst: Any, value: Number, memory_order: str | None = None) -> Value:
    """Store the value, and give what the element held."""
    return _on_element("exchange", _one(dst, "exchange"), value, _order(memory_order))


def atomic_cas(dst: Any, expected: Number, value: Number, memory_order: str | None = None) -> Value:
    """Store the value if the element equals `expected`, and give what it held."""
    return _on_element("cas", _one(dst, "cas"), value, _order(memory_order), expected)
