"""Vector types such as float32x4: a few numbers of one thread that are loaded, stored and computed on together.

The IR has none. A vector is a tuple of scalars, and a buffer of vectors is one of scalars whose last dimension is that
many times as long. Loads and stores go through a vectorized loop, so they are as wide as the alignment allows.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from smalti import ir
from smalti.ir import index, values
from smalti.language import buffers, dtypes, loops, scalars, tracer
from smalti.language.buffers import Slice, Tile, Variable
from smalti.language.scalars import Number, Value
from smalti.language.tracer import fail

_Function = TypeVar("_Function", bound=Callable[..., Any])


def is_vector(thing: object) -> bool:
    """A short run of a row counts too, unless it is a fragment's, which other threads may hold."""
    if not isinstance(thing, Slice):
        return isinstance(thing, Vector)
    *outer, last = thing.extents or (None,)
    is_run = scalars.is_int(last) and 1 < last <= dtypes.MOST_LANES and all(extent is None for extent in outer)
    return is_run and thing.tile.buffer.scope != "fragment"


def lanewise(function: _Function) -> _Function:
    """Let a function of numbers take vectors too."""

    @functools.wraps(function)
    def each_lane(*given: Any, **keywords: Any) -> Any:
        if not any(map(is_vector, given)):
            return function(*given, **keywords)
        spread = [lanes_of(each) if is_vector(each) else None for each in given]
        if len(counts := {len(lanes) for lanes in spread if lanes}) > 1:
            fail(f"these vectors have different lengths: {sorted(counts)}", "Give each the same number of lanes.")
        rows = [lanes or (each,) * max(counts) for lanes, each in zip(spread, given, strict=True)]
        return Vector([function(*operands, **keywords) for operands in zip(*rows, strict=True)])

    return cast(_Function, each_lane)


def _operators(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    function = lanewise(getattr(operator, name))
    return function, lambda self, other: function(other, self)


class Vector(scalars.Several):
    """`origin` is the slice that it was read from."""

    as_a_number = "Take one lane of the vector with T.extract_lane."

    def __init__(self, lanes: Sequence[Number], origin: Slice | None = None) -> None:
        self.lanes, self.origin = tuple(map(scalars.lift, lanes)), origin

    @property
    def dtype(self) -> dtypes.dtype:
        return self.lanes[0].dtype.with_lanes(len(self.lanes))

    def astype(self, dtype: Any) -> Vector:
        return make(dtypes.dtype(dtype), [self])

    def named(self, name: str) -> Vector:
        return Vector([scalars.bind(lane, name) for lane in self.lanes], self.origin)

    def __repr__(self) -> str:
        return f"a vector of {len(self.lanes)} lanes"

    def __bool__(self) -> bool:
        fail(f"{self} is no condition", self.as_a_number)

    def __getitem__(self, lane: Number) -> Value:
        return extract_lane(self, lane)

    def __setitem__(self, lane: Number, value: Number) -> None:
        fail("a lane of a vector cannot be assigned", "Build a new vector, or keep the lanes in T.alloc_local.")

    def __iter__(self) -> Any:
        return iter(self.lanes)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __and__, __rand__ = _operators("and_")
    __or__, __ror__ = _operators("or_")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("lshift")
    __rshift__, __rrshift__ = _operators("rshift")
    __lt__, __le__, __gt__, __ge__ = (_operators(name)[0] for name in ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _operators("eq")[0], _operators("ne")[0]
    __neg__, __abs__, __invert__ = (_operators(name)[0] for name in ("neg", "abs", "invert"))
    __hash__ = object.__hash__


def lanes_of(thing: Any) -> tuple[Value, ...]:
    """A number has one."""
    if isinstance(thing, Vector):
        return thing.lanes
    return _load(thing, thing.shape[-1]) if is_vector(thing) else (scalars.lift(thing),)


def _registers(part: Slice, count: int) -> Tile:
    return Tile(ir.build.allocate(f"{part.tile.name}_lanes", part.tile.buffer.dtype, [count], "local", tracer.here()))


def _load(part: Slice, count: int) -> tuple[Value, ...]:
    """The elements from the start of a part on."""
    tile, start = part.tile, part.box().start
    tile.touch()
    if tile.buffer.scope == "local":
        return tuple(Value(tile.loaded(buffers.along(start, lane))) for lane in range(count))
    held = _registers(part, count)
    loops.spread(held.buffer.shape, lambda at: held.stored(at, tile.loaded(buffers.along(start, *at))), alone=True)
    return tuple(held[lane] for lane in range(count))


def store(part: Slice, lanes: Sequence[Value]) -> None:
    """To the elements from the start of a part on."""
    tile, start, held = part.tile, part.box().start, _registers(part, len(lanes))
    tile.touch()
    for place, lane in enumerate(lanes):
        held[place] = lane if not tile.narrow else scalars.cast(lane, tile.dtype)
    loops.spread(held.buffer.shape, lambda at: tile.stored(buffers.along(start, *at), held.loaded(at)), alone=True)


def assign(part: Slice, vector: Vector) -> None:
    if [extent for extent in part.shape[:-1] if extent != 1] or part.shape[-1:] != (len(vector.lanes),):
        fail(f"{vector} does not fit {part}, of shape {part.shape}", "Give the slice's last dimension that length.")
    store(part, vector.lanes)


class _Element(Slice):
    """One vector of a buffer."""

    def load(self) -> Any:
        return Vector(_load(self, self.shape[-1]), self)


class Packed(Tile):
    """A buffer of vectors. Its parts are parts of the buffer of scalars."""

    def __init__(self, scalar: Tile, lanes: int) -> None:
        super().__init__(scalar.buffer)
        self._scalar, self._lanes, scalar.holds_vectors = scalar, lanes, True

    @property
    def memory(self) -> ir.Buffer:
        return self._scalar.memory

    @property
    def dtype(self) -> dtypes.dtype:
        return self._scalar.dtype.with_lanes(self._lanes)

    @property
    def extents(self) -> tuple[ir.Expr, ...]:
        return *self.buffer.shape[:-1], self.buffer.shape[-1] // self._lanes

    def whole(self) -> Slice:
        return self._scalar.whole()

    def part(self, key: Any) -> Slice:
        part = super().part(key)
        starts = (*part.starts[:-1], part.starts[-1] * self._lanes)
        extents = (*part.extents[:-1], part.shape[-1] * self._lanes)
        return (_Element if part.is_element else Slice)(self._scalar, starts, extents)

    def __getitem__(self, key: Any) -> Any:
        part = self.part(key)
        return part.load() if isinstance(part, _Element) else part


def of_scalars(buffer: ir.Buffer, lanes: int) -> ir.Buffer:
    """The buffer, whose shape counts vectors, with one that counts scalars."""
    *outer, last = buffer.shape or (index.lift(1),)
    if buffer.strides and index.constant(buffer.strides[-1]) != 1:
        fail("a tensor of vectors needs a contiguous last dimension", "Give it the stride 1.", buffer.span)
    strides = buffer.strides and (*[stride * lanes for stride in buffer.strides[:-1]], buffer.strides[-1])
    return dataclasses.replace(buffer, shape=(*outer, last * lanes), strides=strides)


class VectorVariable(Variable):
    """What T.alloc_var gives for a vector type."""

    def __init__(self, element: Slice) -> None:
        self.origin, self.is_claimed = element, False


def make(kind: dtypes.dtype, given: Sequence[Any]) -> Vector:
    """A vector from its lanes, from other vectors, or from one number for all lanes."""
    lanes = [lane for each in given for lane in (lanes_of(each) if is_vector(each) else (each,))]
    if len(lanes) != kind.lanes and (len(lanes) != 1 or kind.lanes == 1):
        fail(f"{kind} has {kind.lanes} lanes, not {len(lanes)}", "Give one number for each, or one for all.")
    return Vector([scalars.cast(lane, kind.scalar) for lane in lanes] * (kind.lanes // len(lanes)))


def reinterpret(given: Any, kind: dtypes.dtype) -> Any:
    """The same bits as a type of as many. The first lane has the lowest."""
    lanes, element = lanes_of(given), dtypes.element_type(kind.scalar)
    old, new = lanes[0].type.bits, element.bits
    if old * len(lanes) != new * kind.lanes:
        problem = f"this value has {old * len(lanes)} bits, and {kind} has {new * kind.lanes}"
        fail(problem, "Cast to an equal width first.")
    wide = f"uint{max(old, new, 32)}"
    words = [scalars.cast(_as(lane, f"uint{old}"), wide) for lane in lanes]
    if old < new:
        groups = (words[first : first + new // old] for first in range(0, len(words), new // old))
        words = [functools.reduce(operator.or_, (word << old * at for at, word in enumerate(each))) for each in groups]
    else:
        words = [word >> shift for word in words for shift in range(0, old, new)]
    result = [_as(scalars.cast(word, f"uint{new}"), element) for word in words]
    return Vector(result) if kind.lanes > 1 else result[0]


def _as(value: Value, kind: Any) -> Value:
    return Value(values.reinterpret(scalars.convert(value, value.type), dtypes.element_type(kind)))


def extract_lane(vector: Any, lane: Number) -> Value:
    if not is_vector(vector):
        fail(f"a vector is needed here, not {scalars.describe(vector)}", "Use the number as it is.")
    lanes, place = lanes_of(vector), scalars.static(lane, "a lane", least=0)
    if place >= len(lanes):
        fail(f"a vector of {len(lanes)} lanes has no lane {place}", "Lanes count from 0.")
    return lanes[place]


def Broadcast(value: Number, lanes: int) -> Vector:
    return Vector([value] * scalars.static(lanes, "a count of lanes", least=2))


def Ramp(base: Number, stride: Number, lanes: int) -> Vector:
    """base, base + stride, and so on. As an index it picks those elements."""
    return Vector([base + stride * lane for lane in range(scalars.static(lanes, "a count of lanes", least=2))])


def Shuffle(vectors: Sequence[Any], indices: Sequence[Number]) -> Any:
    """These lanes of the vectors, laid end to end."""
    joined = Vector([lane for vector in vectors for lane in lanes_of(vector)])
    lanes = [joined[place] for place in indices]
    return Vector(lanes) if len(lanes) > 1 else lanes[0]


def gather(tile: Tile, keys: Sequence[Any]) -> Vector:
    """`tile[keys]`, where some are vectors."""
    picked: Vector = lanewise(lambda *point: tile[point])(*keys)
    return Vector(picked.lanes, picked.lanes[0].origin if _is_run(keys) else None)


def scatter(tile: Tile, keys: Sequence[Any], value: Any) -> None:
    def put(item: Number, *point: Number) -> Number:
        tile[point] = item
        return item

    lanewise(put)(Vector(lanes_of(value)).named("item") if is_vector(value) else value, *keys)


def _is_run(keys: Sequence[Any]) -> bool:
    *outer, last = keys
    if not isinstance(last, Vector) or any(isinstance(key, Vector) for key in outer):
        return False
    return all(index.constant((lane - last.lanes[0]).expr) == place for place, lane in enumerate(last.lanes))


def _run_of(operand: Any, bits: int, name: str) -> tuple[Slice, dtypes.dtype]:
    """Where an access of so many bits starts, and its type in the buffer's own elements."""
    part = buffers.part_of(operand, f"the place of {name}")
    if part.tile.narrow or bits < part.dtype.bits:
        fail(f"{name} cannot move elements of {part.dtype}", "Use T.view to see them as uint8 or uint32.")
    return part, part.dtype.with_lanes(bits // part.dtype.bits)


def wide_load(bits: int) -> Callable[..., Any]:
    def function(src: Any, pred: Number = None) -> Any:
        """So many bits from an element on, as uint32 words. They are zero unless `pred` holds."""
        part, kind = _run_of(src, bits, f"a load of {bits} bits")
        held = _registers(part, kind.lanes)
        if pred is not None:
            held[:] = 0
        _when(pred, lambda: store(held.whole(), _load(part, kind.lanes)))
        return reinterpret(Vector(_load(held.whole(), kind.lanes)), dtypes.dtype("uint32").with_lanes(bits // 32))

    return function


def wide_store(bits: int) -> Callable[..., None]:
    def function(dst: Any, value: Any, pred: Number = None) -> None:
        """Write a value's bits from an element on, if `pred` holds."""
        part, kind = _run_of(dst, bits, f"a store of {bits} bits")
        _when(pred, lambda: store(part, lanes_of(reinterpret(value, kind))))

    return function


def _when(predicate: Number, action: Callable[[], None]) -> None:
    condition, trace = scalars.condition(True if predicate is None else predicate), tracer.current()
    trace.emit(*ir.build.when(condition, trace.collect(action, condition)[1]))
