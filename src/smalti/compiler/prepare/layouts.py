"""Choosing every layout, and resolving conflicts by going through shared memory."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects, gemms
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.inference import infer_layouts
from smalti.compiler.analysis.resources import MOST_HELD
from smalti.compiler.analysis.sites import from_user
from smalti.compiler.layout import FragmentLayout
from smalti.compiler.prepare.exchanges import with_exchanges
from smalti.compiler.prepare.operands import through_shared
from smalti.compiler.targets import Tiling
from smalti.compiler.targets.tensor_memory import TmemTiling
from smalti.ir import Body, Buffer, Statement, walk

_REPEATED_BYTES = 512  # in each thread, of an operand that several warps hold


def assign_layouts(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    fixed = {buffer: each for buffer, each in kernel.layouts.items() if isinstance(each, FragmentLayout)}
    kernel = replace(kernel, body=_tile_gemms(kernel, fixed, context))
    for step, threads in effects.steps(kernel.body, kernel.threads) if kernel.layouts else ():
        for buffer in effects.touches(step) - fixed.keys() if isinstance(step, ir.TileOp) else ():
            given = kernel.layouts.get(buffer)
            if isinstance(given, ir.ThreadMap) and buffer.scope == "fragment" and given.shape == buffer.extents:
                if layout := from_user(given, threads):
                    fixed[buffer] = layout
    solution = infer_layouts(kernel, fixed, context)
    for buffer, layout in solution.layouts.items():
        if layout.register_count > MOST_HELD:
            text = f"each thread has {layout.register_count} elements of {buffer.name}, which no registers hold."
            context.fallback("layout", buffer.span, f"{text} Use a smaller tile, and loop over the tiles.", cliff=True)
    body = with_exchanges(kernel, solution, context)
    shared = gemms.shared_layouts(body)
    shared |= {
        tile: replace(shared[tile], swizzle=0) for tile in _taken_by_rows(body, kernel, context) if tile in shared
    }
    return replace(kernel, body=body, layouts={**solution.layouts, **shared})


def _taken_by_rows(body: Body, kernel: ir.Kernel, context: Context) -> Iterator[Buffer]:
    """The shared tiles of per-thread code in which a warp always stays within a row. A swizzle would only cost."""
    lane = ir.Var.ranging("lane", context.chip.warp)
    in_a_warp = {kernel.thread: ir.Var.ranging("warp", kernel.threads) * context.chip.warp + lane}
    counters = {loop.var for loop in walk.find(body, ir.For) if loop.start.vars == set() and not loop.start.loads}

    def is_one_row(region: ir.Region) -> bool:
        rows = walk.substitute(region.start[:-1], in_a_warp)
        return not any(at.loads or at.vars - {*counters, *in_a_warp[kernel.thread].vars - {lane}} for at in rows)

    for tile, steps in effects.users(body).items():
        if tile.scope == "shared" and not any(isinstance(step, ir.TileOp) for step in steps):
            regions = (each for step in steps for side in walk.own_effects(step) for each in side)
            if all(is_one_row(each) for each in regions if each.buffer.root is tile):
                yield tile


def _tile_gemms(kernel: ir.Kernel, fixed: dict[Buffer, FragmentLayout], context: Context) -> Body:
    """Fix the layouts of accumulators, then of operands in registers where they are still free or agree."""
    chains: dict[Buffer, list[ir.Gemm]] = defaultdict(list)
    threads: dict[Buffer, int] = {}
    for step, count in effects.steps(kernel.body, kernel.threads):
        if isinstance(step, ir.Gemm):
            chains[step.accumulator.buffer].append(step)
            threads[step.accumulator.buffer] = count
    by_rows = walk.contains(kernel.body, ir.Reduce) or any(
        gemm.a.buffer.scope == "fragment" for chain in chains.values() for gemm in chain
    )
    plain = gemms.plain_buffers(kernel.body) | gemms.exact_tiles(kernel.body)
    tilings: dict[Statement, Tiling] = {}
    fixed.update(_blackwell_layouts(kernel.body))
    both_ways = gemms.read_both_ways(kernel.body) if context.chip.tcgen05 else set()
    for total, chain in chains.items():
        unreadable = plain | both_ways & gemms.transposed_words(*chain)
        chosen = gemms.choose_tiling(chain, threads[total], by_rows, unreadable, context.chip)
        if context.chip.tcgen05 and (reason := gemms.tcgen05_obstacle(chain, threads[total], unreadable, context.chip)):
            for gemm in chain:
                context.fallback("gemm", gemm.span, f"this gemm runs on mma.sync: {reason}")
        tilings.update(zip(chain, chosen, strict=True))
        fixed[total] = chosen[0].total().mapped(total.extents, chain[0].accumulator.dims)

    def tile(gemm: Statement) -> Iterator[Statement]:
        assert isinstance(gemm, ir.Gemm)
        tiling, left = tilings[gemm], gemm.a
        if context.chip.wgmma and tiling.instruction != "wgmma":
            context.fallback("gemm", gemm.span, "this gemm runs on mma.sync: its shapes or operands do not suit wgmma")
        if left.buffer.scope == "fragment" and tiling.instruction == "tcgen05":
            move, left = through_shared(left, 1)
            yield move
        elif left.buffer.scope == "fragment":
            wanted = tiling.left(left.buffer.dtype, left.shape[1])
            is_large = wanted.register_count * left.buffer.dtype.bytes > _REPEATED_BYTES
            is_apart = tiling.warps_n > 1 and (is_large or left.buffer in gemms.made_from_products(kernel.body))
            if is_apart or fixed.setdefault(left.buffer, wanted) != wanted:
                context.fallback("layout", gemm.span, f"{left.buffer.name} goes through shared memory for this gemm")
                move, left = through_shared(left, 1)
                yield move
        yield replace(gemm, a=left, layout=tiling)

    return walk.transform(kernel.body, lambda step: tuple(tile(step)) if step in tilings else None)


def _blackwell_layouts(body: Body) -> Iterator[tuple[Buffer, FragmentLayout]]:
    for step in walk.statements(body):
        if isinstance(step, ir.BlackwellGemm) and not step.is_issued:
            yield step.accumulator.buffer, gemms.tiling_of(step).total()
        elif isinstance(step, ir.TmemLoad | ir.TmemStore):
            assert isinstance(step.layout, TmemTiling)
            held = (step.target if isinstance(step, ir.TmemLoad) else step.source).buffer
            yield held, step.layout.held(held.dtype)
