"""Placing shared buffers. Two share memory if they never hold anything at the same time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.liveness import Liveness
from smalti.compiler.analysis.resources import shared_layout
from smalti.compiler.analysis.uniformity import Uniformity
from smalti.compiler.targets.chips import KIB
from smalti.compiler.targets.tensor_memory import shared_bytes_for
from smalti.errors import CompileError
from smalti.ir import Buffer, clusters, walk

_MBARRIER_BYTES = 8
_TINY_BYTES = 256


class SharedMemoryError(CompileError):
    """The kernel needs more shared memory than the chip has."""

    needed = 0  # bytes


def allocate(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    buffers = [each for each in walk.buffers(kernel.body) if each.scope in ("shared", "barrier") and not each.base]
    sizes = {buffer: size_of(kernel, buffer) for buffer in buffers}
    neighbours = _interference(kernel, set(buffers), context)
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(buffers, key=lambda buffer: -sizes[buffer]):
        alignment = _MBARRIER_BYTES if buffer.scope == "barrier" else shared_layout(kernel, buffer).alignment
        offset = 0
        for start, end in sorted(
            (offsets[each], offsets[each] + sizes[each]) for each in neighbours[buffer] & offsets.keys()
        ):
            if offset + sizes[buffer] > start:
                offset = max(offset, -(-end // alignment) * alignment)
        offsets[buffer] = offset
    total = max((offsets[buffer] + sizes[buffer] for buffer in buffers), default=0)
    if total > context.chip.shared_limit:
        raise _too_large(kernel, total, list(offsets), context)
    for free in walk.find(kernel.body, ir.TmemFree):
        total = max(total, shared_bytes_for(free.columns, context.chip))
    return replace(kernel, offsets=offsets, shared_bytes=total)


def size_of(kernel: ir.Kernel, buffer: Buffer) -> int:
    return buffer.count * _MBARRIER_BYTES if buffer.scope == "barrier" else shared_layout(kernel, buffer).bytes


def _interference(kernel: ir.Kernel, buffers: set[Buffer], context: Context) -> dict[Buffer, set[Buffer]]:
    """Lifetimes follow the order of statements, so buffers that are used out of that order keep their own memory."""
    added = [role for role in walk.find(kernel.body, ir.Role) if role.is_added]
    body = tuple(step for step in kernel.body if step not in added)
    if not context.is_on("reuse") or (
        not added and effects.is_hand_scheduled(body) and walk.contains(body, ir.MbarrierWait, ir.Role)
    ):
        return dict.fromkeys(buffers, buffers)
    produced = effects.writes(*added) & buffers
    unwritten = buffers - effects.writes(*body)
    pinned = walk.escaped(body) & buffers | {buffer for buffer in buffers if buffer.scope == "barrier"}
    pinned |= clusters.sent_to(body)  # a peer may write them at any time
    pinned |= _tiny(kernel, buffers, context)
    pinned |= (
        effects.reads(*added) | produced - effects.reads(*body)
    ) & buffers  # the user's threads do not see their ends
    neighbours = defaultdict(lambda: set(pinned), dict.fromkeys(pinned, buffers))
    groups = {frozenset(produced), *(live & buffers for live in Liveness(body).occupied(produced | unwritten))}
    for group in (*groups, *_without_barriers(kernel, buffers)):
        for buffer in group - pinned:
            neighbours[buffer] |= group
    return neighbours


def _tiny(kernel: ir.Kernel, buffers: set[Buffer], context: Context) -> set[Buffer]:
    """Those for which shared memory would save less than the barrier between two uses costs, if there is room."""
    sizes = {buffer: size_of(kernel, buffer) for buffer in buffers}
    has_room = sum(sizes.values()) <= context.chip.shared_limit // 8
    return {buffer for buffer, size in sizes.items() if has_room and size <= _TINY_BYTES}


def _without_barriers(kernel: ir.Kernel, buffers: set[Buffer]) -> Iterator[frozenset[Buffer]]:
    """The buffers of each branch or loop in which no barrier could part one's use of memory from another's."""
    steps = (step for step, _ in effects.steps(kernel.body) if isinstance(step, ir.If | ir.For | ir.While))
    groups = {
        step: frozenset(effects.touches(step) & buffers) for step in steps if not walk.contains([step], ir.TileOp)
    }
    crowded = {step: group for step, group in groups.items() if len(group) > 1}
    uniformity = Uniformity(kernel) if crowded else None
    for step, group in crowded.items():
        if getattr(step, "kind", "") == "vector" or (uniformity and uniformity.diverges(step)):
            yield group


def _too_large(kernel: ir.Kernel, total: int, buffers: list[Buffer], context: Context) -> CompileError:
    def describe(buffer: Buffer) -> str:
        layout = shared_layout(kernel, buffer)
        if layout.staged and layout.shape[0] > 1:
            return f"{buffer.name} takes {layout.bytes / layout.shape[0] / KIB:g} KiB x {layout.shape[0]} stages"
        return f"{buffer.name} takes {layout.bytes / KIB:g} KiB"

    tiles = [buffer for buffer in buffers if buffer.scope == "shared"]
    staged = any(shared_layout(kernel, tile).staged and tile.extents[0] > 1 for tile in tiles)
    error = SharedMemoryError(
        f"this kernel needs {total / KIB:.4g} KiB of shared memory, "
        f"and {context.chip.name} has {context.chip.shared_limit // KIB}",
        tiles[0].span or kernel.span,
        "Use a smaller num_stages, or smaller tiles." if staged else "Use smaller tiles.",
        label="; ".join(describe(tile) for tile in tiles if tile is tiles[0] or size_of(kernel, tile) > _TINY_BYTES),
    )
    error.needed = total
    return error
