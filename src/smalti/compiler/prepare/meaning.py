"""What is settled about a traced program before any target sees it, so that all targets agree."""

from collections.abc import Mapping
from dataclasses import replace

from smalti import ir
from smalti.compiler.prepare.bare_barriers import join_bare_barriers
from smalti.compiler.prepare.checks import check
from smalti.compiler.prepare.collisions import settle_collisions
from smalti.compiler.prepare.unguarded import run_past_rows


def settle_meaning(program: ir.Program, settings: Mapping[str, object]) -> ir.Program:
    """Raises for a program that has no meaning. `settings` are the `pass_configs`."""
    check(program)
    kernels = tuple(map(settle_collisions, program.kernels))
    if settings.get("tl.disable_thread_storage_sync"):
        kernels = tuple(map(join_bare_barriers, kernels))
    if settings.get("tl.disable_safe_memory_legalize"):
        kernels = tuple(map(run_past_rows, kernels))
    return program if kernels == program.kernels else replace(program, kernels=kernels)
