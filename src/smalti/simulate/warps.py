"""What the lanes of a warp do together: shuffles and votes."""

from collections.abc import Iterator

import numpy as np

from smalti import ir
from smalti.errors import CompileError
from smalti.ir import numeric
from smalti.simulate.chips import LANES
from smalti.simulate.convergence import ConvergentGroup, Step
from smalti.simulate.expressions import Evaluator, Expressions, normal
from smalti.simulate.lanes import Array
from smalti.simulate.places import first


def by_group(flags: Array, size: int) -> Array:
    """A value for each thread of the block, with a row for each warp or warpgroup."""
    return np.concatenate((flags, np.zeros(-len(flags) % size, flags.dtype))).reshape(-1, size)


def _named(group: ConvergentGroup, mask: Evaluator | None, size: int) -> Array:
    """For each lane of the group, which lanes of its warp its mask names."""
    bits = group.lanes.each(-1 if mask is None else mask(group))
    return (bits[:, None] >> np.arange(size) % LANES & 1).astype(bool)


def together(size: int, name: str, mask: Evaluator | None = None) -> Step:
    """A step that waits for the other threads of the warp or warpgroup, or those in `mask`, unless they have ended."""

    def step(group: ConvergentGroup) -> None:
        lanes = group.lanes
        if mask is None and lanes.fills(size):
            return
        named = _named(group, mask, size)
        if not (own := named[np.arange(lanes.count), lanes.ids % size]).all():
            raise group.fault("instruction", f"the mask of this {name} leaves out a lane that runs it", first(~own))
        missing = by_group(group.block.alive & ~lanes.mask, size)[lanes.ids // size] & named
        group.hold(missing.any(axis=1), f"the rest of its {size} threads to reach this {name}")

    return step


def all_together(size: int, name: str) -> Step:
    """As `together`, for an instruction that needs every one of the threads."""
    wait = together(size, name)

    def step(group: ConvergentGroup) -> None:
        if group.lanes.count % size or not group.lanes.fills(size):
            wait(group)
            if not group.waits_for and group.lanes.count != size * len(group.lanes.groups(size)):
                raise group.fault("instruction", f"this {name} needs all of {size} threads, but some are missing")

    return step


def shuffle(statement: ir.Shuffle, expressions: Expressions) -> Iterator[Step]:
    warp, width, dtype = max(LANES, statement.width), statement.width, statement.result.dtype
    if warp > expressions.launch.chip.warp:
        raise CompileError(f"{expressions.launch.chip.name} cannot shuffle among {width} lanes", statement.span)
    evaluate, operand = expressions.tracked(statement.value), expressions.tracked(statement.lane)
    mask = None if statement.mask is None else expressions.index(statement.mask, "this mask")
    expressions.define(statement.result, True)

    def step(group: ConvergentGroup) -> None:
        lanes = group.lanes
        (value, poison), (amount, amount_poison) = evaluate(group), operand(group)
        lane = lanes.ids % warp
        source = _source_lane(statement.kind, lane, numeric.exact(amount) & warp - 1, width)
        thread = np.minimum(lanes.ids - lane + source, len(lanes.mask) - 1)
        absent = ~lanes.mask[thread] | (thread % warp != source)
        if mask:
            absent |= mask(group) >> source % LANES & 1 == 0
        if poison is not None:
            poison = lanes.widen(poison)[thread]
        if absent.any():
            tag = group.block.launch.code.tag("a lane that is not in the shuffle", group.site)
            poison = np.where(absent, np.uint8(tag), np.uint8(0) if poison is None else poison)
        if amount_poison is not None:
            poison = amount_poison if poison is None else np.maximum(poison, amount_poison)
        group.bind(statement.result, normal(lanes.widen(lanes.each(value))[thread], dtype), poison)

    yield together(warp, "shuffle", mask)
    yield step


def _source_lane(kind: str, lane: Array, amount: numeric.Value, width: int) -> Array:
    start = lane & -width
    if kind == "index":
        return start | amount & width - 1  # type: ignore[no-any-return]
    if kind == "up":
        return np.where(lane - amount >= start, lane - amount, lane)
    source = lane + amount if kind == "down" else lane ^ amount
    return np.where(source < start + width, source, lane)


def elect(statement: ir.Elect, expressions: Expressions) -> Iterator[Step]:
    expressions.define(statement.result, False)
    yield lambda group: group.bind(statement.result, group.lanes.ids % LANES == 0, None)


def vote(statement: ir.Vote, expressions: Expressions) -> Iterator[Step]:
    warp, evaluate = LANES, expressions.tracked(statement.condition)
    mask = None if statement.mask is None else expressions.index(statement.mask, "this mask")
    expressions.define(statement.result, True)

    def step(group: ConvergentGroup) -> None:
        lanes = group.lanes

        def seen(values: Array) -> Array:
            return by_group(lanes.widen(values), warp)[lanes.ids // warp] * _named(group, mask, warp)

        holds, poison = evaluate(group)
        holds = lanes.each(holds)
        if statement.kind == "ballot":
            result = (seen(holds).astype(np.uint64) << np.arange(warp, dtype=np.uint64)).sum(axis=1)
        else:
            result = seen(holds).any(axis=1) if statement.kind == "any" else ~seen(~holds).any(axis=1)
        poison = None if poison is None else seen(poison).max(axis=1)
        group.bind(statement.result, normal(result, statement.result.dtype), poison)

    yield together(warp, "vote", mask)
    yield step


def set_registers(statement: ir.SetRegisters, expressions: Expressions) -> Iterator[Step]:
    if statement.count % 8 or not 24 <= statement.count <= 256:
        raise CompileError(f"a warpgroup cannot have {statement.count} registers for each thread", statement.span)
    chip, count = expressions.launch.chip, statement.count
    if "setmaxnreg" not in chip.features:
        return
    size = LANES if "tcgen05" in chip.features else chip.warpgroup  # sm_100's kernels do it in each warp's own branch

    def step(group: ConvergentGroup) -> None:
        """A warpgroup that asks for more waits until others of its block have given up as many."""
        held, waiting = group.block.registers.counts, np.zeros(len(group.block.alive), bool)
        for threads in group.lanes.groups(size):
            warp, warps = int(threads[0]) // LANES, size // LANES
            if count < held[warp] if statement.increase else count > held[warp]:
                problem = f"this {'raises' if statement.increase else 'lowers'} {held[warp]} registers to {count}"
                raise group.fault("instruction", problem)
            if sum(held) + (count - held[warp]) * warps > expressions.launch.registers * len(held):
                waiting[threads] = True
            else:
                held[warp : warp + warps] = [count] * warps
                group.block.wake()
        group.hold(waiting[group.lanes.select], f"{count} registers for each thread; the warps hold {held}")

    yield all_together(size, "change of registers")
    yield step
