"""Running the passes, and going back to give something up when shared memory does not suffice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from smalti import ir
from smalti.compiler.analysis import gemms
from smalti.compiler.analysis.context import Context, Note
from smalti.compiler.lowering.allocation import SharedMemoryError
from smalti.compiler.prepare.unstaging import hold_operands, hold_tiles
from smalti.compiler.schedule.loads import limit_stages
from smalti.compiler.schedule.spilling import spill_tiles, spillable_tiles
from smalti.compiler.targets import CHIPS
from smalti.ir import walk

Pass = Callable[[ir.Kernel, Context], ir.Kernel]

_FALLBACKS = ("next_tile", "transform", "tile_counter", "persistence", "epilogue", "tcgen05", "producer", "operands")
"""What to do without, one more each time, while shared memory does not suffice. After those, a stage goes."""

_LAST_RESORTS = (hold_tiles, hold_operands)
"""The passes to turn on, one more each time, when one stage is too many. Each starts again with all the stages."""

_MOST = max(chip.shared_limit for chip in CHIPS.values())
"""A program for a larger chip runs, however slowly. One that fits no chip is a mistake."""


@dataclass(frozen=True, slots=True)
class Result:
    """The kernel after the pass of this name, and what that pass chose."""

    name: str
    kernel: ir.Kernel
    notes: tuple[Note, ...] = ()


def run_until_it_fits(passes: Sequence[tuple[str, Pass]], kernel: ir.Kernel, context: Context) -> list[Result]:
    results, refusal = [Result("trace", kernel)], None
    while len(results) <= len(passes):
        (name, step), own = passes[len(results) - 1], replace(context, notes=[])
        try:
            results.append(Result(name, step(results[-1].kernel, own), tuple(own.notes)))
        except SharedMemoryError as error:
            if refusal is None or not (_resorts(context) or context.spilled_tiles):
                refusal = error  # the last that speaks of the tiles as they were written
            smaller = _with_less_shared_memory(context, results) or _with_fewer_tiles(context, results)
            smaller = smaller or _without_descriptors(context, results)
            if smaller is None and refusal.needed <= _MOST:
                smaller = _with_a_tile_spilled(context, results)
            if smaller is None:
                raise refusal from None
            context, results = smaller
    return results


def _with_less_shared_memory(context: Context, results: list[Result]) -> tuple[Context, list[Result]] | None:
    """The next thing to try, and the results that still hold: those before the first pass that it changes."""
    topics = [{note.topic for note in result.notes if note.kind != "declined"} for result in results]
    position = [result.name for result in results].index(limit_stages.__name__)
    stages = max((loop.stages for loop in walk.find(results[position].kernel.body, ir.For)), default=0)
    for fallback in _FALLBACKS:
        users = [position for position, used in enumerate(topics) if fallback in used]
        if users and fallback == "tcgen05" and stages > 2:  # it is worth more than a third stage
            break
        if users and fallback not in context.dropped:
            return replace(context, dropped=context.dropped | {fallback}), results[: users[0]]
    if stages < 2 or not any(used & {"prefetch", "tcgen05"} for used in topics):
        return None
    dropped = context.dropped & {"operands"} | _resorts(context)
    return replace(context, dropped=dropped, most_stages=stages - 1), results[:position]


def _with_fewer_tiles(context: Context, results: list[Result]) -> tuple[Context, list[Result]] | None:
    for step in _LAST_RESORTS:
        position = [result.name for result in results].index(step.__name__)
        resorting = replace(context, dropped=_resorts(context) | {step.__name__}, most_stages=None)
        before = results[position - 1].kernel
        if step.__name__ not in context.dropped and step(before, replace(resorting, notes=[])) is not before:
            return resorting, results[:position]
    return None


def _without_descriptors(context: Context, results: list[Result]) -> tuple[Context, list[Result]] | None:
    """Operands that are laid out for tcgen05 stay in shared memory even on mma.sync, so start again without it."""
    kernel = results[0].kernel
    is_explicit = any(buffer.scope == "tmem" for buffer in walk.buffers(kernel.body))
    steps = walk.statements(results[-1].kernel.body) if context.chip.tcgen05 else ()
    if is_explicit or not any(map(gemms.suits_tcgen05, steps)):
        return None
    note = Note("fallback", "gemm", "the gemms run on mma.sync: shared memory does not suffice", kernel.span)
    chip, dropped = replace(context.chip, tcgen05=frozenset()), context.dropped & {"cluster_split"}
    return replace(context, chip=chip, dropped=dropped, most_stages=None), [replace(results[0], notes=(note,))]


def _with_a_tile_spilled(context: Context, results: list[Result]) -> tuple[Context, list[Result]] | None:
    position = [result.name for result in results].index(spill_tiles.__name__)
    if context.spilled_tiles >= len(spillable_tiles(results[position - 1].kernel)):
        return None
    return replace(context, spilled_tiles=context.spilled_tiles + 1), results[:position]


def _resorts(context: Context) -> frozenset[str]:
    return context.dropped & {step.__name__ for step in _LAST_RESORTS}
