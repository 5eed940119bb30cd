"""Sharing an SM's registers among the roles of a block."""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects, resources
from smalti.compiler.analysis.context import Context
from smalti.compiler.targets import Chip
from smalti.ir import Var, index, walk

_AMPLE = 64  # registers


def share_registers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Where the consumers need more than an even share, the added warps become a warpgroup and hand them its own."""
    if not effects.has_added_roles(kernel.body):
        return replace(kernel, blocks_per_processor=kernel.blocks_per_processor or _few_blocks(kernel, context.chip))
    consumers, *added = (role for role in kernel.body if isinstance(role, ir.Role))
    needed = max(resources.registers(kernel, role.body) for role in (consumers, *added))
    needed = needed if context.is_on("estimates") else context.chip.thread_registers
    roles = [ir.AddedRole(resources.ISSUER if walk.contains(role.body, ir.Gemm) else "", role.count) for role in added]
    at_launch = resources.launch_registers(consumers.body)
    plan = resources.occupancy(consumers.count, roles, needed, kernel.shared_bytes, context.chip, at_launch)
    if not plan.producer_registers:
        return replace(kernel, blocks_per_processor=plan.blocks)
    threads = consumers.count + plan.added_threads
    consumers = replace(consumers, body=(ir.SetRegisters(plan.registers, True), *consumers.body))
    lanes = (
        replace(lane, first=role.first - consumers.count)
        for role in added
        for lane in role.body
        if isinstance(lane, ir.Role)
    )
    body: ir.Body = (ir.SetRegisters(plan.producer_registers, False), *lanes)
    producer = replace(added[0], count=plan.added_threads, thread=Var.ranging("member", plan.added_threads), body=body)
    body = tuple(
        walk.with_bodies(role, lambda inner: walk.located(inner, kernel.span)) for role in (consumers, producer)
    )
    return replace(
        kernel, threads=threads, thread=Var.ranging("thread", threads), body=body, blocks_per_processor=plan.blocks
    )


def _few_blocks(kernel: ir.Kernel, chip: Chip) -> int:
    """The blocks for each SM, if too few to compete for registers. Told so, ptxas starts more loads at once.

    Where a few more would all fit with ample registers, it is told 1, which frees it as much and forces no spill.
    """
    blocks = -(-index.product(kernel.grid).high // chip.sm_count)
    limit = resources.register_limit(kernel.threads, max(blocks, 1), chip)
    if limit == resources.register_limit(kernel.threads, 1, chip):
        return blocks
    return int(limit >= _AMPLE and not walk.contains(kernel.body, ir.Gemm) and _streams_in_a_loop(kernel))


def _streams_in_a_loop(kernel: ir.Kernel) -> bool:
    copies = (copy for loop in walk.find(kernel.body, ir.For) for copy in walk.find(loop.body, ir.Copy))
    return any((copy.source.buffer.scope, copy.target.buffer.scope) == ("global", "fragment") for copy in copies)
