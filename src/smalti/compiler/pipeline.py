"""From tile IR to thread IR: the passes, in order."""

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from smalti import ir
from smalti.compiler.analysis.context import Context, Note, Retreat
from smalti.compiler.fitting import Pass, run_until_it_fits
from smalti.compiler.lowering.allocation import SharedMemoryError, allocate
from smalti.compiler.lowering.assumptions import trust_assumptions
from smalti.compiler.lowering.barriers import insert_barriers
from smalti.compiler.lowering.batching import batch_loads
from smalti.compiler.lowering.bounds import assume_bounds
from smalti.compiler.lowering.convergence import converge_loops
from smalti.compiler.lowering.interleaving import interleave_copies
from smalti.compiler.lowering.launcher_values import compute_in_launcher
from smalti.compiler.lowering.pairs import pair_halves
from smalti.compiler.lowering.reductions import exchange_between_warps
from smalti.compiler.lowering.registers import share_registers
from smalti.compiler.lowering.scans import scan_between_warps
from smalti.compiler.lowering.tensor_memory import fence_tensor_memory, free_tensor_memory
from smalti.compiler.lowering.threads import lower_to_threads
from smalti.compiler.lowering.transfers import choose_transfers
from smalti.compiler.lowering.unrolling import unroll_for_vectors
from smalti.compiler.prepare.bare_barriers import drop_barrier_names
from smalti.compiler.prepare.blackwell import tile_blackwell_operations
from smalti.compiler.prepare.factors import keep_factors
from smalti.compiler.prepare.forwarding import forward_tiles
from smalti.compiler.prepare.fragments import place_fragments
from smalti.compiler.prepare.jumps import remove_jumps
from smalti.compiler.prepare.kept import protect_operands
from smalti.compiler.prepare.layouts import assign_layouts
from smalti.compiler.prepare.operands import simplify_operations
from smalti.compiler.prepare.private_sums import add_privately, fold_sums
from smalti.compiler.prepare.ranges import split_live_ranges
from smalti.compiler.prepare.register_operands import operands_to_registers
from smalti.compiler.prepare.roles import find_roles
from smalti.compiler.prepare.row_updates import reduce_row_updates
from smalti.compiler.prepare.tf32 import round_operands
from smalti.compiler.prepare.thinning import thin_blocks
from smalti.compiler.prepare.transposes import stage_transposes
from smalti.compiler.prepare.uniform_control import make_control_uniform
from smalti.compiler.prepare.unstaging import bypass_tiles, hold_operands, hold_tiles
from smalti.compiler.prepare.variants import specialise
from smalti.compiler.prepare.views import remove_views, reshape_operands
from smalti.compiler.prepare.whole_bytes import store_whole_bytes
from smalti.compiler.retreats import retreated
from smalti.compiler.schedule.deferred_wait import defer_waits
from smalti.compiler.schedule.dependent_launch import overlap_launch, with_early_tensors
from smalti.compiler.schedule.epilogue import slice_epilogues
from smalti.compiler.schedule.expander.loops import expand_loops
from smalti.compiler.schedule.expander.mbarriers import lower_channels
from smalti.compiler.schedule.expander.roles import split_roles
from smalti.compiler.schedule.head_start import start_first_loads
from smalti.compiler.schedule.late_reduction import reduce_late
from smalti.compiler.schedule.loads import limit_stages
from smalti.compiler.schedule.next_tile import load_next_tile
from smalti.compiler.schedule.prefetch import prefetch
from smalti.compiler.schedule.producer import add_producer
from smalti.compiler.schedule.products import add_products_role
from smalti.compiler.schedule.rotation import rotate
from smalti.compiler.schedule.small_loads import prefetch_small_loads
from smalti.compiler.schedule.spilling import spill_tiles
from smalti.compiler.schedule.splitting import split_steps
from smalti.compiler.schedule.sunk_waits import sink_waits
from smalti.compiler.schedule.tiles.cluster_split import split_in_clusters
from smalti.compiler.schedule.tiles.scheduler import schedule_tiles
from smalti.compiler.schedule.tiles.split_k import SplitLoop, make_splittable
from smalti.compiler.schedule.transform import add_transform_role
from smalti.compiler.schedule.trimming import trim_tiles
from smalti.compiler.schedule.turns import take_turns
from smalti.compiler.targets import Chip, get_target
from smalti.errors import CompileError, Span
from smalti.schedule import SHARED_LIMIT, SWITCHES

Watch = Callable[[str, ir.Kernel], None]

PASSES: tuple[Pass, ...] = (
    # prepare
    remove_jumps,
    find_roles,
    make_control_uniform,
    drop_barrier_names,
    reshape_operands,
    store_whole_bytes,
    keep_factors,
    reduce_row_updates,
    tile_blackwell_operations,
    split_live_ranges,
    bypass_tiles,
    stage_transposes,
    thin_blocks,
    hold_tiles,
    hold_operands,
    forward_tiles,
    operands_to_registers,
    protect_operands,
    place_fragments,
    simplify_operations,
    remove_views,
    add_privately,
    assign_layouts,
    fold_sums,
    round_operands,
    # schedule: rewrites of single statements, then the policies, the expander, and what orders its gemms
    reduce_late,
    split_steps,
    limit_stages,
    slice_epilogues,
    add_producer,
    add_transform_role,
    add_products_role,
    prefetch,
    prefetch_small_loads,
    rotate,
    defer_waits,
    schedule_tiles,
    load_next_tile,
    split_roles,
    start_first_loads,
    expand_loops,
    sink_waits,
    take_turns,
    lower_channels,
    spill_tiles,
    overlap_launch,
    # lowering
    free_tensor_memory,
    choose_transfers,
    exchange_between_warps,
    scan_between_warps,
    converge_loops,
    assume_bounds,
    allocate,
    share_registers,
    insert_barriers,
    fence_tensor_memory,
    lower_to_threads,
    trust_assumptions,
    pair_halves,
    interleave_copies,
    batch_loads,
    unroll_for_vectors,
    compute_in_launcher,
)

FEATURES = {
    "wgmma": "use wgmma where the chip has it, rather than mma.sync",
    "tma": "use TMA where the chip has it",
    "explicit": "use Blackwell's own instructions for its explicit operations, and for block scales",
    "tensor_cores": "run gemms on the tensor cores",
    "registers": "reach fragments in registers, rather than through shared memory",
    "replicas": "let several threads each hold many elements of a fragment, rather than read them in shared memory",
    "flat_products": "unroll all the steps of a deep gemm on mma.sync, and of any on tcgen05",
    "staging": "keep shared tiles out of registers, where they fit",
    "shared_memory": "keep shared tiles out of global memory, where they fit",
    "alignment": "compile a second kernel for dynamic sizes that allow wide accesses",
    "reuse": "let shared buffers with separate lifetimes have the same memory",
    "barriers": "add the barriers that shared memory needs",
    "round_tf32": "round float32 operands to the nearest TF32, where the tensor cores would cut them",
    "guards": "guard accesses that may be outside a tensor",
}
"""What is on unless `pass_configs={"smalti.NAME": False}`."""

_DISABLING = {
    "tl.disable_wgmma": "wgmma",
    "tl.disable_warp_specialized": "producer",
    "tl.disable_tma_lower": "producer",
    "tl.disable_shared_memory_reuse": "reuse",
}


@dataclass(frozen=True, slots=True)
class Lowered:
    program: ir.Program
    notes: tuple[Note, ...]

    @property
    def warnings(self) -> tuple[tuple[str, Span | None], ...]:
        return tuple(dict.fromkeys((note.text, note.span) for note in self.notes if note.kind == "cliff"))


def lower(
    program: ir.Program,
    arch: str,
    settings: Mapping[str, object],
    watch: Watch | None = None,
    retreats: Sequence[Retreat] = (),
) -> Lowered:
    """`settings` are the `pass_configs`. `watch` is given each pass's name, and the kernel after it."""
    switches = read_switches(settings)
    limit, fast_math = settings.get(SHARED_LIMIT), bool(settings.get("tl.enable_fast_math"))
    notes: list[Note] = []
    kernels: list[ir.Kernel] = []
    for number, kernel in enumerate(with_early_tensors(program)):
        own = read_switches(kernel.switches) | switches
        context = Context(_chip(arch, own, limit), own, notes, f"${number}_", retreats=tuple(retreats))
        kernels += (replace(launch, fast_math=fast_math) for launch in _launches(kernel, context, watch))
    workspaces = (*program.workspaces, *(each for kernel in kernels for each in kernel.workspaces))
    return Lowered(replace(program, kernels=tuple(kernels), workspaces=workspaces), tuple(dict.fromkeys(notes)))


def _launches(kernel: ir.Kernel, context: Context, watch: Watch | None) -> Iterator[ir.Kernel]:
    """Only the first variant, which is the fast one, is worth the time that a split loop takes to compile."""
    for number, variant in enumerate(specialise(kernel, context)):
        lowered = _lower_variant(trim_tiles(variant, context), number, context, watch)
        yield replace(lowered, fix_up=None)
        if lowered.fix_up:
            yield _lower_kernel(lowered.fix_up, context, None, watch)


def _lower_variant(kernel: ir.Kernel, number: int, context: Context, watch: Watch | None) -> ir.Kernel:
    """A cluster adds its partial sums in shared memory, so it is given up if nothing else makes room for them."""
    noted, clustered = len(context.notes), kernel if number else split_in_clusters(kernel, context)
    variant, split = (kernel, None) if number else make_splittable(clustered, context)
    try:
        return _lower_kernel(variant, replace(context, prefix=f"{context.prefix}{number}_"), split, watch)
    except SharedMemoryError:
        if clustered is kernel:
            raise
    del context.notes[noted:]
    return _lower_variant(kernel, number, replace(context, dropped=context.dropped | {"cluster_split"}), watch)


def _lower_kernel(kernel: ir.Kernel, context: Context, split: SplitLoop | None, watch: Watch | None) -> ir.Kernel:
    def apply(step: Pass, before: ir.Kernel, own: Context) -> ir.Kernel:
        return schedule_tiles(before, own, split) if step is schedule_tiles else step(before, own)

    results = run_until_it_fits(
        [(step.__name__, partial(apply, step)) for step in PASSES], kernel, retreated(context, kernel)
    )
    context.notes.extend(replace(note, kernel=kernel.name) for result in results for note in result.notes)
    if watch:
        for result in results:
            watch(result.name, result.kernel)
    return results[-1].kernel


def read_switches(settings: Mapping[str, object]) -> dict[str, bool]:
    """What `pass_configs` forces on or off, by name. Raises for a "smalti." key or value that is wrong."""
    switches = {name: False for key, name in _DISABLING.items() if settings.get(key)}
    for key, value in settings.items():
        prefix, _, name = key.partition(".")
        if prefix != "smalti" or key == SHARED_LIMIT:
            continue
        if name not in SWITCHES and name not in FEATURES:
            (close,) = difflib.get_close_matches(name, [*SWITCHES, *FEATURES], 1, 0)
            raise CompileError(f"{key!r} is not a key of pass_configs", remedy=f"Did you mean 'smalti.{close}'?")
        if not isinstance(value, bool | None):
            raise CompileError(f"{key!r} cannot be {value!r}", remedy="Use True, False, or None for the default.")
        if value is not None:
            switches[name] = value
    limit = settings.get(SHARED_LIMIT)
    if limit is not None and (type(limit) is not int or limit < 0):
        raise CompileError(f"{SHARED_LIMIT!r} cannot be {limit!r}", remedy="Give a number of bytes.")
    return switches


def _chip(arch: str, switches: Mapping[str, bool], shared_limit: object) -> Chip:
    chip = get_target(arch).with_shared_limit(shared_limit) if isinstance(shared_limit, int) else get_target(arch)
    chip = chip if switches.get("tcgen05", True) else replace(chip, tcgen05=frozenset())
    chip = chip if switches.get("explicit", True) else replace(chip, block_scales="")
    return replace(chip, wgmma=chip.wgmma and switches.get("wgmma", True), tma=chip.tma and switches.get("tma", True))
