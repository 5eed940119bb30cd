"""Sorting along an axis of a tile, and finding its greatest or least elements.

Each element becomes an unsigned *key* that sorts as the element should, with its position in the low bits. So no two
keys are equal, and equal elements keep their order. A few winners are found by as many reductions of the keys. More of
them take a bitonic sort in shared memory, in which each step holds a group of keys in registers for several stages.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from smalti import ir
from smalti.ir import build, index, values
from smalti.ir.dtypes import BOOL, FLOAT16, INT32, UINT8, UINT32, UINT64
from smalti.language import arithmetic, buffers, copies, loops, operations, scalars, tracer
from smalti.language.buffers import show_shape
from smalti.language.copies import Point
from smalti.language.scalars import Value, cast, select
from smalti.language.tracer import fail

Key = tuple[Value, ...]
"""Its words, the most significant first. Only elements of 64 bits need two."""

_BITS_IN_REGISTERS = 4  # a step of the sort holds 2**4 keys, or fewer if threads would idle
_ROW_OF_BANKS = 128  # bytes


class _Axis:
    """A tile as rows along one of its dimensions. A point is a row's indices, with a position in it among them."""

    def __init__(self, operand: Any, dim: int, name: str) -> None:
        part = buffers.part_of(operand, f"the source of {name}")
        if part.tile.buffer.scope == "local":
            fail(f"{name} cannot work on a local buffer", "Use T.alloc_fragment or T.alloc_shared.")
        if dim is None or isinstance(dim, tuple | list):
            fail(f"{name} works along one dimension, not dim={dim}", "Join the dimensions first, with T.reshape.")
        region, axis = operations.tile_region(part, name), operations.axis_of(part, dim)
        self.name, self.side = name, copies.Side(part.tile, region, tuple(sorted({*region.dims, axis})))
        self.dim, self.length = self.side.dims.index(axis), region.extents[axis]
        self.dtype = region.buffer.dtype
        self.rows = self.row_of(self.side.extents)

    def row_of(self, point: Point) -> Point:
        return point[: self.dim] + point[self.dim + 1 :]

    def point(self, row: Point, position: ir.Index) -> Point:
        return *row[: self.dim], index.lift(position), *row[self.dim :]

    def element(self, point: Point) -> Value:
        return Value(self.side.tile.loaded(self.side.at(point)))

    def temporary(self, name: str, kind: ir.DType, shape: Sequence[ir.Index], scope: Any = "fragment") -> ir.Buffer:
        return build.allocate(f"{self.side.buffer.name}_{name}", kind, shape or [1], scope, tracer.here())

    def reduced(self, source: ir.Region, name: str, combiner: Any, kind: ir.DType) -> Callable[[Point], Value]:
        """Each row's result, by any point in that row. A NaN wins."""
        result = self.temporary(name, kind, self.rows)
        dim = self.side.dims[self.dim] if source is self.side.region else self.dim
        tracer.emit(ir.Reduce(source, ir.Region.whole(result), combiner, dim, propagate_nan=kind.is_float))
        return lambda point: Value(ir.Load(result, self.row_of(point) or (index.lift(0),)))

    def writer(
        self, operand: Any, what: str, count: int | None = None
    ) -> tuple[int, Callable[[Point, Value], ir.Body]]:
        """How many results for each row an output holds, and how to store one."""
        part = buffers.part_of(operand, f"{what} of {self.name}")
        side = copies.Side.squeezed(part.tile, operations.tile_region(part, self.name))
        count = count or max(1, index.static(index.product(side.extents)) // index.static(index.product(self.rows)))
        wanted = self.rows if count == 1 else self.point(self.rows, count)
        if side.extents != wanted or count > self.length or side.buffer.scope == "local":
            fail(
                f"{self.name} of shape {show_shape(self.side.extents)} along its dimension {self.dim} cannot give "
                f"{what} in {side.buffer.name}, a {side.buffer.scope} buffer of shape {show_shape(side.extents)}",
                "Give it the source's shape, with that dimension cut to the number of results for each row.",
            )
        if what == "the indices" and not (
            side.buffer.dtype.is_integer and side.buffer.dtype.limits[1] >= self.length - 1
        ):
            fail(f"{side.buffer.dtype} cannot hold an index below {self.length}", 'Use "int32" for the indices.')
        return count, lambda at, value: part.tile.stored(side.at(self.row_of(at) if count == 1 else at), value.expr)


def _each(shape: Point, step: Callable[[Point], Any]) -> None:
    loops.spread(shape, step, alone=False)


def _named(body: list[ir.Statement], name: str, value: Value) -> Value:
    expr = scalars.convert(value, value.type)
    body.append(ir.Let(var := ir.Var.holding(name, expr), expr))
    return Value(var)


def _position_of(combiner: str, name: str, buffer: Any, out: Any, dim: int, found: Any) -> None:
    axis = _Axis(buffer, dim, name)
    outputs = {"the indices": out, "the values": found}
    writers = [axis.writer(operand, what, 1)[1] for what, operand in outputs.items() if operand is not None]
    kind = _computing_type(axis.dtype)
    best = axis.reduced(axis.side.region, "best", combiner, kind)
    places = axis.temporary("places", INT32, axis.side.extents)

    def mark(point: Point) -> ir.Body:
        item = cast(axis.element(point), kind)
        wins = (item == best(point)) | (item != item) if kind.is_float else item == best(point)
        return (build.store(places, point, select(wins, Value(point[axis.dim]), axis.length).expr),)

    _each(axis.side.extents, mark)
    first = axis.reduced(ir.Region.whole(places), "first", "min", INT32)

    def finish(row: Point) -> Iterator[ir.Statement]:
        point = axis.point(row, 0)
        for write, result in zip(writers, (first, best), strict=False):
            yield from write(point, result(point))

    _each(axis.rows, finish)


def argmax(buffer: Any, out: Any, dim: int = -1, values: Any = None) -> None:
    """The position of the first greatest element along `dim`, and in `values` that element. A NaN wins."""
    _position_of("max", "T.argmax", buffer, out, dim, values)


def argmin(buffer: Any, out: Any, dim: int = -1, values: Any = None) -> None:
    """The position of the first least element along `dim`, and in `values` that element. A NaN wins."""
    _position_of("min", "T.argmin", buffer, out, dim, values)


def _computing_type(kind: ir.DType) -> ir.DType:
    return UINT8 if kind is BOOL else FLOAT16 if kind.is_float and kind.bits == 8 else kind


class _Code:
    """Turns elements into keys and back. The least key is that of the element that comes first.

    Below a float's position is a bit for its sign if it is zero, since the two zeros are equal.
    """

    def __init__(self, axis: _Axis, descending: bool, has_positions: bool) -> None:
        self._kind, self._descending = _computing_type(axis.dtype), descending
        self._keeps_zero = int(has_positions and self._kind.is_float)
        self._low_bits = (axis.length - 1).bit_length() + self._keeps_zero if has_positions else 0
        bits = self._kind.bits
        self._work, self._sign, self._ones = UINT64 if bits == 64 else UINT32, 1 << bits - 1, (1 << bits) - 1
        total = bits + self._low_bits
        self.words = (UINT32,) if total <= 32 else (UINT64,) if total <= 64 else (UINT64, UINT32)
        self.last: Key = tuple(Value(values.const(-1, word)) for word in self.words)

    def _number(self, number: int) -> Value:
        return Value(values.const(number, self._work))

    def encode(self, body: list[ir.Statement], element: Value, position: ir.Expr) -> Key:
        item, sign, ones = (
            _named(body, "item", cast(element, self._kind)),
            self._number(self._sign),
            self._number(self._ones),
        )
        rank = bits = _named(body, "bits", cast(arithmetic.reinterpret(item, f"uint{self._kind.bits}"), self._work))
        low = cast(Value(position), UINT32)
        if self._kind.is_float:
            is_below = bits > sign if self._keeps_zero else bits >= sign
            rank = select(item != item, ones, select(is_below, bits ^ ones, bits | sign))
            low = low << 1 | cast(bits == sign, UINT32)
        elif self._kind.kind == "int":
            rank = bits ^ sign
        rank = rank ^ ones if self._descending else rank
        if len(self.words) == 2:
            return rank, low
        return (cast(rank, self.words[0]) << self._low_bits | low if self._low_bits else rank,)

    def position(self, key: Key) -> Value:
        return cast(key[-1] & (1 << self._low_bits) - 1, INT32) >> self._keeps_zero

    def element(self, key: Key) -> Value:
        sign, ones = self._number(self._sign), self._number(self._ones)
        rank = cast(key[0] if len(key) == 2 else key[0] >> self._low_bits, self._work)
        bits = rank = rank ^ ones if self._descending else rank
        if self._kind.is_float:
            bits = select(rank >= sign, rank ^ sign, rank ^ ones)
            bits = select(key[-1] & 1 != 0, sign, bits) if self._keeps_zero else bits
        elif self._kind.kind == "int":
            bits = rank ^ sign
        element: Value = arithmetic.reinterpret(cast(bits, f"uint{self._kind.bits}"), self._kind)
        return element


def _by_reductions(axis: _Axis, code: _Code, count: int) -> Callable[[Point], Key]:
    word, shape = code.words[0], axis.side.extents
    keys, chosen = axis.temporary("keys", word, shape), axis.temporary("chosen", word, [*axis.rows, count], "shared")

    def encode(point: Point) -> ir.Body:
        body: list[ir.Statement] = []
        (key,) = code.encode(body, axis.element(point), point[axis.dim])
        return *body, build.store(keys, point, key.expr)

    _each(shape, encode)
    for step in loops.serial(count).trace():
        turn, least = step.named("turn").expr, axis.reduced(ir.Region.whole(keys), "least", "min", word)

        def note(row: Point, turn: ir.Expr = turn, least: Any = least) -> ir.Body:
            return (build.store(chosen, (*row, turn), least(axis.point(row, 0)).expr),)

        def remove(point: Point, least: Any = least) -> ir.Body:
            key = Value(ir.Load(keys, point))
            return (build.store(keys, point, select(key == least(point), code.last[0], key).expr),)

        _each(axis.rows, note)
        _each(shape, remove)
    return lambda point: (Value(ir.Load(chosen, (*axis.row_of(point), point[axis.dim]))),)


def _stages(bits: int) -> list[tuple[int, int]]:
    """A bitonic sort of 2**bits keys. In each stage, keys meet whose positions differ in one bit, and are put in
    descending order if another is set."""
    return [(bit, merged) for merged in range(1, bits + 1) for bit in reversed(range(merged))]


def _passes(bits: int, width: int) -> Iterator[tuple[list[int], list[tuple[int, int]]]]:
    """The stages in runs that touch no more than `width` bits of the position, each with that many bits."""
    stages = _stages(bits)
    while stages:
        count = max(n for n in range(len(stages) + 1) if len({bit for bit, _ in stages[:n]}) <= width)
        touched = dict.fromkeys((*(bit for bit, _ in stages[:count]), *range(bits)))
        yield sorted(list(touched)[:width]), stages[:count]
        del stages[:count]


def _by_sorting(axis: _Axis, code: _Code) -> Callable[[Point], Key]:
    bits = (axis.length - 1).bit_length()
    size, rows = 1 << bits, index.static(index.product(axis.rows))
    for_each_thread = rows * size // (tracer.launch().thread.high + 1)
    width = min(bits, _BITS_IN_REGISTERS, max(2, for_each_thread.bit_length() - 1))
    run = _ROW_OF_BANKS // code.words[0].bytes  # a spare key after each run keeps strided steps in different banks
    memory = [axis.temporary("keys", word, [math.ceil(rows * size * (run + 1) / run)], "shared") for word in code.words]

    def place(row: ir.Expr, position: ir.Expr) -> tuple[ir.Expr]:
        return ((flat := row * size + position) + flat // run,)

    def at(point: Point) -> tuple[ir.Expr]:
        return place(index.flatten(axis.row_of(point), axis.rows), point[axis.dim])

    def load(where: Point) -> Key:
        return tuple(Value(ir.Load(words, where)) for words in memory)

    def store(where: Point, key: Key) -> Iterator[ir.Statement]:
        return (build.store(words, where, word.expr) for words, word in zip(memory, key, strict=True))

    def encode(point: Point) -> ir.Body:
        body: list[ir.Statement] = []
        key = code.encode(body, axis.element(point), point[axis.dim])
        return *body, *store(at(point), key)

    def pad(point: Point) -> Iterator[ir.Statement]:
        return store(place(point[0], point[1] + axis.length), code.last)

    def exchange(held: list[int], stages: list[tuple[int, int]], point: Point) -> list[ir.Statement]:
        body: list[ir.Statement] = []
        first = point[1]
        for bit in held:  # make room for it
            first = first // (1 << bit) * (2 << bit) + first % (1 << bit)
        offsets = [sum(each) for each in itertools.product(*[(0, 1 << bit) for bit in held])]
        keys = {each: tuple(_named(body, "key", w) for w in load(place(point[0], first + each))) for each in offsets}
        for (bit, merged), low in itertools.product(stages, offsets):
            if not low >> bit & 1:
                descends = values.equal((first + low) // (1 << merged) % 2, 1)
                keys[low], keys[low | 1 << bit] = _ordered(body, keys[low], keys[low | 1 << bit], descends)
        return [*body, *(line for each in offsets for line in store(place(point[0], first + each), keys[each]))]

    _each(axis.side.extents, encode)
    _each((index.lift(rows), index.lift(size - axis.length)), pad)
    for held, stages in _passes(bits, width):
        _each((index.lift(rows), index.lift(size >> width)), functools.partial(exchange, held, stages))
    return lambda point: load(at(point))


def _ordered(body: list[ir.Statement], first: Key, second: Key, descends: ir.Expr) -> tuple[Key, Key]:
    is_after = first[0] > second[0]
    if len(first) == 2:
        is_after |= (first[0] == second[0]) & (first[1] > second[1])
    swaps = _named(body, "swaps", is_after if descends is ir.FALSE else is_after != Value(descends))
    pairs = list(zip(first, second, strict=True))
    return (
        tuple(_named(body, "key", select(swaps, other, own)) for own, other in pairs),
        tuple(_named(body, "key", select(swaps, other, own)) for other, own in pairs),
    )


def _first(axis: _Axis, count: int | None, found: Any, indices: Any, descending: bool) -> None:
    """Write the first elements of each row in its order, or their positions, or both."""
    write_value = write_index = None
    if found is not None:
        count, write_value = axis.writer(found, "the values", count)
    if indices is not None:
        count, write_index = axis.writer(indices, "the indices", count)
    if count is None:
        fail(f"{axis.name} has nowhere to put its results", "Pass a buffer for the values, the indices or both.")
    is_few = count * 4 <= (axis.length - 1).bit_length() ** 2 and axis.dtype.bits < 64
    code = _Code(axis, descending, has_positions=is_few or indices is not None)
    key_at = _by_reductions(axis, code, count) if is_few else _by_sorting(axis, code)

    def decode(point: Point) -> ir.Body:
        body: list[ir.Statement] = []
        key = tuple(_named(body, "key", word) for word in key_at(point))
        body += write_value(point, code.element(key)) if write_value else ()
        body += write_index(point, code.position(key)) if write_index else ()
        return tuple(body)

    _each(axis.point(axis.rows, count), decode)


def topk(src: Any, values: Any, indices: Any = None, dim: int = -1, largest: bool = True, k: int | None = None) -> None:
    """The k greatest or least elements along `dim` in order, and their positions. The outputs' shapes give k."""
    _first(_Axis(src, dim, "T.topk"), None if k is None else scalars.static(k, "k", least=1), values, indices, largest)


def sort(src: Any, dst: Any = None, indices: Any = None, dim: int = -1, descending: bool = False) -> None:
    """A stable sort along `dim`, in place without `dst`. NaN is the greatest. `indices` gets the old positions."""
    axis = _Axis(src, dim, "T.sort")
    _first(axis, axis.length, src if dst is None else dst, indices, descending)


def argsort(src: Any, indices: Any, dim: int = -1, descending: bool = False) -> None:
    """The positions along `dim` in the order of T.sort."""
    axis = _Axis(src, dim, "T.argsort")
    _first(axis, axis.length, None, indices, descending)
