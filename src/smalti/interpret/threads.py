"""The statements that each thread runs for itself, other than control flow and barriers."""

import numpy as np

from smalti import ir
from smalti.interpret.lanes import Lanes, both
from smalti.interpret.memory import Array, Key, Marked, Tile, bits, join
from smalti.ir import checking, numeric

_WARP = 32


def let(lanes: Lanes, statement: ir.Let) -> Marked:
    return lanes.evaluate(statement.value)


def store(lanes: Lanes, statement: ir.Store) -> None:
    lanes.store(statement.buffer, statement.indices, *lanes.evaluate(statement.value))


def atomic(lanes: Lanes, statement: ir.Atomic) -> Marked:
    buffer = statement.buffer
    tile, key, mask = lanes.targets(buffer, statement.indices)
    numbers = lanes.numbers(mask)
    result, doubt = np.zeros(lanes.shape, tile.data.dtype), np.zeros(lanes.shape, np.uint16)
    if buffer.scope == "global":
        lanes.launch.signalled.add(lanes.block.number)
        lanes.block.listened |= statement.result is not None
    if not numbers.size:
        return result, None
    before, before_marks = tile.read(key)
    doubt.flat[numbers] = 0 if before_marks is None else before_marks
    if statement.operation == "load":
        result.flat[numbers] = before
        return result, None if before_marks is None else doubt
    value, marks = lanes.evaluate(statement.value)
    marks = None if marks is None else lanes.chosen(marks, mask)
    replaces = statement.operation in ("exchange", "store")
    marks = marks if replaces else join(marks, before_marks)
    lanes.require_result(tile, key, marks, numbers)
    value = lanes.chosen(numeric.cast(value, statement.value.dtype), mask)
    if statement.result is None and statement.operation in numeric.COMBINERS:
        numeric.COMBINERS[statement.operation].at(tile.data, key, value)
    else:
        expected = value if statement.expected is None else lanes.definite(statement.expected, "the expected value")
        if statement.expected is not None:
            expected = lanes.chosen(numeric.cast(expected, buffer.dtype), mask)
        result.flat[numbers] = _in_turn(statement.operation, tile, key, value, expected)
    if replaces:
        tile.mark(key, marks)
    elif marks is not None:
        tile.mark(tuple(part[marks != 0] for part in key), marks[marks != 0])
    changed = bits(before) != bits(tile.data[key])
    lanes.block.changed |= bool(changed.any())
    if lanes.is_watched(buffer):
        lanes.note(tile, tile.cells(key), numbers, changed, atomic=True)
    return result, None if before_marks is None else doubt


def _in_turn(operation: str, tile: Tile, key: Key, values: Array, expected: Array) -> Array:
    """Do each lane's update after the one before, and give what each saw."""
    seen = np.empty_like(values)
    for lane, element in enumerate(zip(*key, strict=True)):
        seen[lane] = tile.data[element]
        if operation in numeric.COMBINERS:
            tile.data[element] = numeric.COMBINERS[operation](seen[lane], values[lane])
        elif operation != "cas" or bits(seen)[lane] == bits(expected)[lane]:
            tile.data[element] = values[lane]
    return seen


def _taking_part(lanes: Lanes, members: ir.Expr | None) -> Array:
    named = None
    if members is not None:
        named = numeric.exact(lanes.definite(members, "this mask")) >> lanes.thread % _WARP & 1 == 1
    return np.broadcast_to(both(both(lanes.mask, named), np.True_), lanes.shape)


def shuffle(lanes: Lanes, statement: ir.Shuffle) -> Marked:
    value, marks = lanes.evaluate(statement.value)
    amount, width = numeric.exact(lanes.definite(statement.lane, "this lane")) % _WARP, statement.width
    own = lanes.thread
    first = own - own % width
    if statement.kind == "index":
        source = first + amount % width
    else:
        source = {"xor": own ^ amount, "up": own - amount, "down": own + amount}[statement.kind]
        source = np.where(source >= first if statement.kind == "up" else source < first + width, source, own)
    present = (source < own.size) & _taking_part(lanes, statement.mask)[source % own.size]
    if statement.mask is None and (stranded := lanes.numbers(both(lanes.mask, ~present & (source < own.size)))).size:
        remedy = "Let all lanes of the warp run the same steps, or pass the mask of those that do."
        lanes.fail("instruction", "this reads a lane that does not reach it", stranded[0], remedy=remedy)
    source = np.where(present, source, own)  # the value of a lane that takes no part is undefined
    return lanes.chosen(value, None)[source], None if marks is None else lanes.chosen(marks, None)[source]


def vote(lanes: Lanes, statement: ir.Vote) -> Marked:
    condition, marks = lanes.evaluate(statement.condition)
    present, starts = _taking_part(lanes, statement.mask), np.arange(0, lanes.thread.size, _WARP)

    def over_warp(combine: np.ufunc, each: Array) -> Array:
        return np.asarray(combine.reduceat(each, starts)[lanes.thread // _WARP])

    ballot = over_warp(np.add, (present & (condition ^ (statement.kind == "all"))) * (1 << lanes.thread % _WARP))
    result = {"any": ballot != 0, "all": ballot == 0, "ballot": ballot.astype(np.uint32)}[statement.kind]
    return result, None if marks is None else over_warp(np.maximum, marks * present)


def check(lanes: Lanes, statement: ir.Assert) -> None:
    failing = lanes.numbers(both(lanes.mask, np.logical_not(lanes.definite(statement.condition, "this condition"))))
    if failing.size:
        problem = "an assumption does not hold" if statement.assumed else "an assertion failed"
        lanes.fail("assertion", f"{problem}: {statement.message}" if statement.message else problem, failing[0])


def show(lanes: Lanes, statement: ir.Print) -> None:
    columns = [
        [part] * lanes.count
        if isinstance(part, str)
        else [checking.printed(value, part.dtype) for value in lanes.chosen(lanes.evaluate(part)[0], lanes.mask)]
        for part in statement.parts
    ]
    for parts in zip(*columns, strict=True):
        print("".join(parts))


def spoil(lanes: Lanes, body: ir.Body, marks: Array) -> None:
    """For lanes whose branch depends on unwritten memory: so does all that the body might write.

    That lets padding take any branch, so long as it stays out of the results.
    """
    mask = lanes.mask
    for statement in body:
        if isinstance(statement, ir.Let):
            lanes.values[statement.var] = lanes.evaluate(statement.value)
        elif isinstance(statement, ir.Store):
            lanes.store(statement.buffer, statement.indices, np.zeros(()), marks)
        elif isinstance(statement, ir.If):
            condition, doubt = lanes.evaluate(statement.condition)
            for side, taken in (statement.body, condition), (statement.otherwise, np.logical_not(condition)):
                lanes.mask = np.broadcast_to(mask & (taken if doubt is None else taken | (doubt != 0)), lanes.shape)
                if lanes.mask.any():
                    spoil(lanes, side, marks)
            lanes.mask = mask
        else:
            lanes.require_written("this branch", marks, mask)
