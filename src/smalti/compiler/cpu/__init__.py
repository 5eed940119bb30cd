"""Lowering tile IR for the host, whose printer is `emit.c`.

A block becomes one call of a function, with its tiles in a thread's scratch memory and its threads as loops. The C
compiler vectorises the loops, so the passes here work to leave it plain ones.
"""

from dataclasses import replace

from smalti import ir
from smalti.compiler.cpu import accesses, guards, in_place, lockstep, loops, prefetch, support, tiles
from smalti.compiler.cpu.support import Unsupported

__all__ = ["Unsupported", "lower"]


def lower(program: ir.Program, fast_math: bool = False) -> ir.Program:
    """The program as the printer takes it: scalar statements and gemms, for one thread a block."""
    return replace(program, kernels=tuple(_lower_kernel(kernel, fast_math) for kernel in program.kernels))


def _lower_kernel(kernel: ir.Kernel, fast_math: bool) -> ir.Kernel:
    kernel = loops.inline_indices(kernel)
    body = support.simplify(kernel.body)
    body = lockstep.serialise(kernel, body)
    body = prefetch.expect_tiles(kernel, body)
    body = in_place.drop_copies(body)
    body = tiles.expand(body)
    body = prefetch.overlap(kernel, body)
    body = guards.guard(body, kernel.safe_values)
    body = loops.drop_unread(body)
    body = loops.split(body, kernel)
    body = accesses.flatten_tensors(body)
    return replace(kernel, body=body, threads=1, cluster=(1, 1, 1), fast_math=fast_math)
