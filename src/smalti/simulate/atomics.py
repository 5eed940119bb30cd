"""Atomic operations. Lanes that meet at one element take their turns in order."""

from collections.abc import Iterator

import numpy as np

from smalti import ir
from smalti.ir import numeric
from smalti.simulate.convergence import ConvergentGroup, Step
from smalti.simulate.expressions import Expressions, normal
from smalti.simulate.handoff import MemoryScope, join
from smalti.simulate.lanes import Array
from smalti.simulate.mbarriers import by_value
from smalti.simulate.memory import Memory
from smalti.simulate.moves import require, run_of
from smalti.simulate.places import InMemory
from smalti.simulate.races import Actor


def _turns(elements: Array) -> Iterator[Array]:
    """The positions of each element's first lane, then of its second, and so on."""
    order = np.argsort(elements, kind="stable")
    ordered = elements[order]
    turn = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    return (order[turn == number] for number in range(turn.max() + 1))


def _apply(statement: ir.Atomic, cells: Array, elements: Array, values: Array, expected: Array) -> Array:
    """Update the cells, and give what each lane found."""
    operation, found = statement.operation, cells[elements]
    if operation == "load":
        return found
    if operation in numeric.COMBINERS and statement.result is None:
        numeric.COMBINERS[operation].at(cells, elements, values)
        return found
    for lanes in _turns(elements):
        found[lanes] = old = cells[elements[lanes]]
        if operation == "cas":
            bits = f"u{old.itemsize}"
            new = np.where(old.view(bits) == expected[lanes].view(bits), values[lanes], old)
        else:
            new = numeric.COMBINERS[operation](old, values[lanes]) if operation in numeric.COMBINERS else values[lanes]
        cells[elements[lanes]] = new
    return found


def _account(
    place: InMemory,
    group: ConvergentGroup,
    memory: Memory,
    offsets: Array,
    width: int,
    operation: str,
    given: Array | None,
    scope: MemoryScope = "device",
) -> Array | None:
    """Check for races, and follow the poison of the operands. Gives that of what each lane finds."""
    if memory.shadow:
        cells = memory.shadow.cells(offsets, width)
        memory.shadow.update(Actor(group, place.name), cells, operation != "load", scope == "system")
    rows = offsets // width
    marks = place.named(group, memory.poison(rows, width, place.holder))
    found = None if marks is None else marks.max(axis=1)
    if operation == "load":
        return found
    kept = [poison for poison in (given, None if operation in ("store", "exchange") else found) if poison is not None]
    memory.mark(rows, width, place.holder, None)
    if kept:
        poison = np.maximum.reduce(kept)
        if place.buffer.scope == "global":
            raise group.refuse_poison(poison, f"the result of this atomic operation on {place.name}")
        memory.mark(rows[poison != 0], width, place.holder, poison[poison != 0, None])
    return found


def _audiences(statement: ir.Atomic, group: ConvergentGroup, memory: Memory) -> dict[MemoryScope, int | None]:
    own: dict[MemoryScope, int | None] = {"device": group.block.launch.rank.number}
    return {**own, "system": None} if statement.scope == "system" and memory.is_common else own


def _receive(statement: ir.Atomic, group: ConvergentGroup, memory: Memory, offsets: Array) -> None:
    block, acquires = group.block, statement.order in ("acquire", "acq_rel", "seq_cst")
    for part, offset in by_value(group, offsets):
        for scope, rank in _audiences(statement, group, memory).items():
            if message := memory.messages.get((offset, rank)):
                block.cluster.handoff.receive(part.lanes.ids + block.first, message, acquires, scope)


def _send(statement: ir.Atomic, group: ConvergentGroup, memory: Memory, offsets: Array) -> None:
    """A release covers its own access too, so this comes after that is noted."""
    block, releases = group.block, statement.order in ("release", "acq_rel", "seq_cst")
    for part, offset in by_value(group, offsets):
        for scope, rank in _audiences(statement, group, memory).items():
            found = memory.messages.get((offset, rank), {})
            told = block.cluster.handoff.message(part.lanes.ids + block.first, releases, scope)
            if told or found:
                memory.messages[offset, rank] = told if statement.operation == "store" else join(found, told)


def atomic(statement: ir.Atomic, expressions: Expressions) -> Iterator[Step]:
    place, index = expressions.place(statement.buffer), expressions.element(statement.indices)
    assert isinstance(place, InMemory), "registers have no atomics"
    operation, dtype, result = statement.operation, statement.value.dtype, statement.result
    operand = expressions.tracked(statement.value)
    comparand = expressions.clean(statement.expected or ir.index.lift(0), "this comparison")
    orders = expressions.launch.orders_by_atomics
    if result:
        expressions.define(result, True)

    def step(group: ConvergentGroup) -> None:
        lanes = group.lanes
        value, given = operand(group)
        values, expected = (lanes.each(numeric.cast(each, dtype)) for each in (value, comparand(group)))
        found, poison = np.empty(lanes.count, place.dtype), np.zeros(lanes.count, np.uint8)
        for part, rows, memory, offsets in place.locate(group, index(group), 1, operation != "load"):
            passes_messages = orders or memory.is_common
            if passes_messages and operation != "store":
                _receive(statement, part, memory, offsets)
            if memory.shadow and result and operation != "load":
                memory.shadow.follow_updates(memory.shadow.cells(offsets, place.size))
            stains = None if given is None else given[rows]
            marks = _account(place, part, memory, offsets, place.size, operation, stains, statement.scope)
            if passes_messages and operation != "load":
                _send(statement, part, memory, offsets)
            poison[rows] = 0 if marks is None else marks
            cells = memory.raw.view(place.dtype)
            found[rows] = _apply(statement, cells, offsets // place.size, values[rows], expected[rows])
        if result:
            group.bind(result, normal(found, result.dtype), poison if poison.any() else None)

    yield step


def add_move(statement: ir.AtomicAddMove, expressions: Expressions) -> Iterator[Step]:
    source, source_start, count = run_of(statement.source, expressions)
    target, target_start, _ = run_of(statement.target, expressions)
    width = count * source.size
    require(width in (2, 4, 8, 16) and statement.target.buffer.scope == "global", statement, "red cannot do this")
    assert isinstance(target, InMemory)

    def step(group: ConvergentGroup) -> None:
        raw, marks = source.read(group, source_start(group), count)
        if marks is not None:
            raise group.refuse_poison(marks, f"what is added to {target.name}")
        for part, rows, memory, offsets in target.locate(group, target_start(group), count, True):
            _account(target, part, memory, offsets, width, "add", None)
            elements = offsets[:, None] // target.size + np.arange(count)
            np.add.at(memory.raw.view(target.dtype), elements, raw[rows].view(target.dtype))

    yield step
