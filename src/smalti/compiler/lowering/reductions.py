"""Reductions. Along the reduced dimension, register digits become a loop, lane digits become shuffles, and the
other thread digits an exchange in shared memory."""

import math
from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.resources import fragment_layout
from smalti.compiler.layout import FragmentLayout, SharedLayout, placed
from smalti.compiler.lowering.memory import Memory, ThreadGroup
from smalti.compiler.prepare.operands import combine
from smalti.compiler.prepare.private_sums import neutral
from smalti.ir import Body, Expr, Region, Statement, Var, build, values, walk
from smalti.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32


def exchange_between_warps(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Split each reduction that shuffles cannot finish. The parts are tile operations, so they get their barriers."""
    layouts = dict(kernel.layouts)

    def split(step: Statement) -> Body | None:
        if not isinstance(step, ir.Reduce):
            return None
        target, dim = step.target.buffer, step.dim
        layout = fragment_layout(kernel, step.source.buffer).reduced(dim, context.chip.warp)
        if layout.shape[dim] <= target.extents[dim]:
            return None
        parts = build.allocate(f"{target.name}_part", target.dtype, layout.shape, "fragment")
        tile = build.allocate(f"{target.name}_parts", target.dtype, layout.shape, "shared")
        layouts[parts], layouts[tile] = layout, SharedLayout(layout.shape, target.dtype.bytes)

        def gather(point: tuple[Var, ...]) -> Iterator[Statement]:
            def part(number: ir.Index) -> Expr:
                return build.load(tile, *point[:dim], number, *point[dim + 1 :])

            def take_in(number: Expr) -> Body:
                return (build.store(target, point, combine(step, build.load(target, *point), part(number + 1))),)

            yield build.store(target, point, part(0))
            yield from build.repeat("part", layout.shape[dim] - 1, take_in)

        return (
            replace(step, target=Region.whole(parts)),
            build.parallel(layout.shape, lambda point: [build.store(tile, point, build.load(parts, *point))], layout),
            build.parallel(target.extents, gather, fragment_layout(kernel, target)),
        )

    return replace(kernel, body=walk.transform(kernel.body, split), layouts=layouts)


def lower_reduce(reduction: ir.Reduce, group: ThreadGroup, memory: Memory) -> Body:
    source, target = reduction.source.buffer, reduction.target.buffer
    spread, result = memory.fragment(source), memory.fragment(target)
    values_in, results = memory.flat(source), memory.flat(target)
    if reduction.combiner in ("min", "max") and target.dtype in (FLOAT16, BFLOAT16):  # exact, so it is narrowed once
        results = memory.registers(f"{target.name}_wide", FLOAT32, result.register_count)
    dtype = results.dtype

    def take_in(slot: ir.Index, value: Expr) -> Statement:
        return build.store(results, (slot,), combine(reduction, build.load(results, slot), value))

    def own(register: Expr) -> Body:
        value = values.cast(values.cast(build.load(values_in, register), target.dtype), dtype)
        if reduction.absolute and dtype.kind in ("int", "float"):
            value = values.apply("abs", (value,), dtype)
        slot = result.register_of(spread.coordinates(0, register))
        return build.when(spread.holds(spread.coordinates(group.thread, register)), [take_in(slot, value)])

    def from_lanes(slot: Expr) -> Iterator[Statement]:
        for distance in _lane_distances(spread, reduction.dim, memory.chip.warp):
            other = Var("other", dtype)
            yield ir.Shuffle(other, "xor", build.load(results, slot), ir.index.lift(distance), memory.chip.warp)
            yield take_in(slot, other)

    is_extreme = reduction.combiner in ("min", "max") and not reduction.propagate_nan
    identity = (neutral if is_extreme else values.identity)(reduction.combiner, dtype)
    body = build.repeat("r", result.register_count, lambda slot: [build.store(results, (slot,), identity)])
    body += build.repeat("r", spread.register_count, own)
    if result != spread.reduced(reduction.dim, 1):
        body += build.repeat("r", result.register_count, from_lanes)
    if dtype is not target.dtype:
        body += build.repeat(
            "r",
            result.register_count,
            lambda slot: [build.store(memory.flat(target), (slot,), build.load(results, slot))],
        )
    warps = -(-spread.thread_count // memory.chip.warp)
    return build.when(values.less(group.thread, warps * memory.chip.warp), body)


def _lane_distances(layout: FragmentLayout, dim: int, warp: int) -> Iterator[int]:
    for place, digit in placed(layout.threads):
        if digit.dim == dim and warp % place == 0:
            lanes = math.gcd(digit.extent, warp // place)
            yield from (place << bit for bit in range(lanes.bit_length() - 1))
