"""Holding some of the user's shared tiles in registers: those that values only pass through, and more where shared
memory is too small even for one stage."""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects, gemms
from smalti.compiler.analysis.context import Context
from smalti.ir import Buffer, Statement, walk

_THREAD_BYTES = 512  # of one tile: half of the registers


def bypass_tiles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """A tile that one statement writes and the next uses needs no barriers then, which would hold later loads back.

    The tensor cores' layouts, and the user's, may not suit global memory. Their tiles stay, as do a pipeline's.
    """
    has_layouts = kernel.layouts or walk.contains(kernel.body, ir.Gemm, ir.BlackwellGemm, ir.Role)
    if has_layouts or effects.is_hand_scheduled(kernel.body):
        return kernel
    users, pipelines = effects.users(kernel.body), (each for each in walk.find(kernel.body, ir.For) if each.stages > 1)
    steps = (step for loop in pipelines for step in loop.body if any(x.scope == "global" for x in effects.reads(step)))
    ahead = effects.writes(*steps)
    bodies = [kernel.body, *(body for step, _ in effects.steps(kernel.body) for body in walk.bodies(step))]

    def is_passed_through(tile: Buffer) -> bool:
        writer, *readers = users[tile]
        if len(readers) != 1 or tile not in effects.overwritten(writer) or tile in effects.writes(*readers):
            return False
        body = next(each for each in bodies if writer in each)
        between = body[body.index(writer) : body.index(readers[0]) + 1] if readers[0] in body else ()
        is_soon = bool(between) and all(isinstance(step, ir.Copy | ir.Parallel | ir.Let) for step in between)
        is_outside = any(each.scope == "global" for each in effects.touches(*users[tile]))
        return is_soon and is_outside and all(_suits(tile, step) for step in users[tile])

    moved = {
        tile: replace(tile, scope="fragment")
        for tile in movable_tiles(kernel)
        if tile not in ahead and tile.count * tile.dtype.bytes <= kernel.threads * _THREAD_BYTES
        if is_passed_through(tile) and context.chooses("bypass", tile.span, f"{tile.name} is in registers")
    }
    return replace(kernel, body=walk.rename(kernel.body, moved)) if moved else kernel


def hold_tiles(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """A tile that is only copied, and used element by element, becomes a fragment."""
    is_needed = hold_tiles.__name__ in context.dropped or not context.is_on("staging")
    return _as_fragments(kernel, context, operands=False) if is_needed else kernel


def hold_operands(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """So does one that the tensor cores also take as their left operand."""
    is_needed = hold_operands.__name__ in context.dropped or not context.is_on("staging")
    return _as_fragments(kernel, context, operands=True) if is_needed else kernel


def movable_tiles(kernel: ir.Kernel) -> list[Buffer]:
    """The shared tiles that have no view, no address and no asynchronous use."""
    buffers, steps = walk.buffers(kernel.body), walk.statements(kernel.body)
    in_flight = [step for step in steps if step.ordering().completion != "at once"]
    taken = {buffer.base for buffer in buffers} | walk.escaped(kernel.body) | effects.touches(*in_flight)
    return [buffer for buffer in buffers if buffer.scope == "shared" and not buffer.base and buffer not in taken]


def _regions(tile: Buffer, step: Statement) -> list[ir.Region]:
    return [region for side in effects.step_effects(step) for region in side if region.buffer is tile]


def _suits(tile: Buffer, step: Statement) -> bool:
    """Whether a step other than a gemm takes the tile whole, or each element in its own step of a parallel loop."""
    if isinstance(step, ir.Parallel):
        own = [var for var in step.vars if var.high]
        return all([each.start[dim] for dim in ir.Region.whole(tile).dims] == own for each in _regions(tile, step))
    is_movable = isinstance(step, ir.TileOp) and not isinstance(step, ir.BlackwellGemm)
    return is_movable and all(region.is_whole for region in _regions(tile, step))


def _as_fragments(kernel: ir.Kernel, context: Context, operands: bool) -> ir.Kernel:
    def suits(tile: Buffer, step: Statement) -> bool:
        if not isinstance(step, ir.Gemm):
            return _suits(tile, step)
        is_left = step.a == ir.Matrix(ir.Region.whole(tile), (0, 1)) and len(_regions(tile, step)) == 1
        return operands and is_left and not gemms.obstacle(step, kernel.threads, context.chip)

    users = effects.users(kernel.body)
    in_roles = effects.touches(*walk.find(kernel.body, ir.Role))
    if operands and (in_roles or effects.is_hand_scheduled(kernel.body)):
        return kernel
    small = (tile for tile in movable_tiles(kernel) if tile.count * tile.dtype.bytes <= kernel.threads * _THREAD_BYTES)
    moved = {
        tile: replace(tile, scope="fragment")
        for tile in small
        if tile not in in_roles and all(suits(tile, s) for s in users[tile])
    }
    for tile in moved:
        context.fallback("staging", tile.span, f"{tile.name} is in registers: shared memory does not suffice")
    layouts = {buffer: layout for buffer, layout in kernel.layouts.items() if buffer not in moved}
    return replace(kernel, body=walk.rename(kernel.body, moved), layouts=layouts) if moved else kernel
