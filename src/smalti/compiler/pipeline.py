"""From tile IR to thread IR: the passes, in order."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from smalti import ir
from smalti.compiler.analysis.context import Context, Note
from smalti.compiler.lowering.allocation import SharedMemoryError, allocate
from smalti.compiler.lowering.barriers import insert_barriers
from smalti.compiler.lowering.bounds import assume_bounds
from smalti.compiler.lowering.reductions import exchange_between_warps
from smalti.compiler.lowering.threads import lower_to_threads
from smalti.compiler.lowering.transfers import choose_transfers
from smalti.compiler.prepare.fragments import place_fragments, remove_views
from smalti.compiler.prepare.jumps import remove_jumps
from smalti.compiler.prepare.kept import protect_operands
from smalti.compiler.prepare.layouts import assign_layouts
from smalti.compiler.prepare.operands import simplify_operations
from smalti.compiler.prepare.ranges import split_live_ranges
from smalti.compiler.prepare.roles import find_roles
from smalti.compiler.prepare.tf32 import round_operands
from smalti.compiler.prepare.variants import specialise
from smalti.compiler.schedule.carrying import carry_in_registers
from smalti.compiler.schedule.epilogue import slice_epilogues
from smalti.compiler.schedule.grid import arrange_blocks
from smalti.compiler.schedule.interleaving import interleave_copies
from smalti.compiler.schedule.prefetch import prefetch
from smalti.compiler.schedule.producer import add_producer, share_registers
from smalti.compiler.schedule.rings import open_rings
from smalti.compiler.schedule.rotation import rotate
from smalti.compiler.schedule.splitting import split_steps
from smalti.compiler.schedule.sums import reduce_late
from smalti.compiler.schedule.turns import take_turns
from smalti.compiler.schedule.waits import defer_waits, sink_waits
from smalti.compiler.schedule.waves import split_last_wave
from smalti.compiler.targets import Chip, get_target
from smalti.errors import CompileError, Span
from smalti.schedule import SWITCHES

Pass = Callable[[ir.Kernel, Context], ir.Kernel]
Watch = Callable[[str, ir.Kernel], None]

PASSES: tuple[Pass, ...] = (
    remove_jumps,
    find_roles,
    split_live_ranges,
    protect_operands,
    place_fragments,
    simplify_operations,
    remove_views,
    carry_in_registers,
    assign_layouts,
    round_operands,
    reduce_late,
    split_steps,
    slice_epilogues,
    add_producer,
    prefetch,
    rotate,
    defer_waits,
    sink_waits,
    arrange_blocks,
    take_turns,
    open_rings,
    choose_transfers,
    exchange_between_warps,
    assume_bounds,
    allocate,
    share_registers,
    insert_barriers,
    lower_to_threads,
    interleave_copies,
)

FEATURES = {
    "wgmma": "use wgmma where the chip has it, rather than mma.sync",
    "tma": "use TMA where the chip has it",
    "tensor_cores": "run gemms on the tensor cores",
    "registers": "reach fragments in registers, rather than through shared memory",
    "alignment": "compile a second kernel for dynamic sizes that allow wide accesses",
    "reuse": "let shared buffers with separate lifetimes have the same memory",
    "barriers": "add the barriers that shared memory needs",
    "guards": "guard accesses that may be outside a tensor",
}
"""What is on unless `pass_configs={"smalti.NAME": False}`."""

_DISABLING = {
    "tl.disable_wgmma": "wgmma",
    "tl.disable_warp_specialized": "producer",
    "tl.disable_tma_lower": "producer",
    "tl.disable_shared_memory_reuse": "reuse",
}
_THRIFT = ("persistence", "epilogue", "producer", "operands")
"""The rewrites to do without, one more each time, while shared memory does not suffice."""


@dataclass(frozen=True, slots=True)
class Lowered:
    program: ir.Program
    notes: tuple[Note, ...]

    @property
    def warnings(self) -> tuple[tuple[str, Span | None], ...]:
        return tuple(dict.fromkeys((note.text, note.span) for note in self.notes if note.kind == "cliff"))


def lower(program: ir.Program, arch: str, settings: Mapping[str, object], watch: Watch | None = None) -> Lowered:
    """`settings` are the `pass_configs`. `watch` is given each pass's name, and the kernel after it."""
    switches = read_switches(settings)
    context = Context(_chip(arch, switches), switches)
    fast_math = bool(settings.get("tl.enable_fast_math"))
    kernels: list[ir.Kernel] = []
    workspaces = program.workspaces
    for number, kernel in enumerate(program.kernels):
        launches, added = split_last_wave(kernel, context, f"$sums{number}_")
        workspaces += added
        variants = (variant for launch in launches for variant in specialise(launch, context))
        kernels += (replace(_lower_kernel(variant, context, watch), fast_math=fast_math) for variant in variants)
    lowered = replace(program, kernels=tuple(kernels), workspaces=workspaces)
    return Lowered(lowered, tuple(dict.fromkeys(context.notes)))


def _lower_kernel(kernel: ir.Kernel, context: Context, watch: Watch | None) -> ir.Kernel:
    for count in range(len(_THRIFT) + 1):
        attempt = Context(context.chip, context.switches, spared=frozenset(_THRIFT[:count]))
        results = [("trace", kernel)]
        try:
            for step in PASSES:
                results.append((step.__name__, step(results[-1][1], attempt)))
            break
        except SharedMemoryError:
            if count == len(_THRIFT) or not (context.chip.tma or context.chip.wgmma):
                raise
    context.notes.extend(replace(note, kernel=kernel.name) for note in attempt.notes)
    if watch:
        for name, result in results:
            watch(name, result)
    return results[-1][1]


def read_switches(settings: Mapping[str, object]) -> dict[str, bool]:
    """What `pass_configs` forces on or off, by name. Raises for a "smalti." key or value that is wrong."""
    switches = {name: False for key, name in _DISABLING.items() if settings.get(key)}
    for key, value in settings.items():
        prefix, _, name = key.partition(".")
        if prefix != "smalti":
            continue
        if name not in SWITCHES and name not in FEATURES:
            (close,) = difflib.get_close_matches(name, [*SWITCHES, *FEATURES], 1, 0)
            raise CompileError(f"{key!r} is not a key of pass_configs", remedy=f"Did you mean 'smalti.{close}'?")
        if not isinstance(value, bool | None):
            raise CompileError(f"{key!r} cannot be {value!r}", remedy="Use True, False, or None for the default.")
        if value is not None:
            switches[name] = value
    return switches


def _chip(arch: str, switches: Mapping[str, bool]) -> Chip:
    chip = get_target(arch)
    return replace(chip, wgmma=chip.wgmma and switches.get("wgmma", True), tma=chip.tma and switches.get("tma", True))
