"""The policy for TMA: a producer warp runs ahead of the user's threads, and loads their tiles into channels."""

from collections import defaultdict
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import boxes, effects, resources
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import Dependences
from smalti.compiler.schedule.assignment import Edits, in_role
from smalti.compiler.schedule.expander.roles import added_roles, consumer_part
from smalti.compiler.schedule.hand_offs import HandOffPlanner, HandOffs
from smalti.compiler.schedule.loads import PipelinedLoad, pipelined_loads
from smalti.compiler.schedule.masked_loads import BoxLoad, as_box_load
from smalti.compiler.targets import Chip, tensor_memory
from smalti.compiler.targets.tensor_cores import GROUP_THREADS
from smalti.ir import Statement, index, walk

_SEVERAL = 4  # blocks on an SM
PRODUCER = ir.AddedRole("producer", 1)


def add_producer(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    found = list(pipelined_loads(kernel)) if context.chip.tma else []
    if not found:
        return kernel
    plain, boxed = kernel, _box_loads(found, kernel)
    if boxed:
        copies: dict[Statement, ir.Body] = {each.loop: (each.copy,) for each in boxed.values()}
        kernel = replace(kernel, body=walk.transform(kernel.body, copies.get))
        found = list(pipelined_loads(kernel))
    planner, obstacle = HandOffPlanner(kernel, Dependences(kernel)), role_obstacle(kernel, context)
    plans = {load: obstacle or _tma_obstacle(load, kernel) or planner.plan(load) for load in found}
    is_pipelined = any(load.stages and not isinstance(plan, str) for load, plan in plans.items())
    unwise = "" if is_pipelined else "no pipelined loop has a load that TMA can do"
    waste = _waste([load for load, plan in plans.items() if not isinstance(plan, str)], kernel, context.chip)
    unwise = unwise or waste
    groups: dict[tuple[Statement, Statement], list[PipelinedLoad]] = defaultdict(list)
    hand_offs = HandOffs()
    for load, plan in plans.items():
        text = f"a producer warp loads {load.tile.name} by TMA, into {_stages(max(load.stages, 1))}"
        if context.chooses("producer", load.loaders[0].span, text, plan if isinstance(plan, str) else "", unwise):
            assert isinstance(plan, HandOffs)
            groups[load.body[load.first], load.body[load.last]].append(load)
            hand_offs = HandOffs(hand_offs.sent | plan.sent, hand_offs.gated | plan.gated)
    if not groups:
        return _with_two_stages(plain, context) if waste else plain
    edits = Edits()
    edits.instead.update((each.copy, each.loop) for each in boxed.values())
    for readers, group in groups.items():
        _add_channel(group, readers, edits)
        edits.before[readers[0]] += (step for load in group if load.tile in boxed for step in boxed[load.tile].patch)
    layouts = planner.insert(hand_offs, PRODUCER, edits)
    return replace(kernel, body=tuple(edits.applied(kernel.body)), layouts={**kernel.layouts, **layouts})


def _waste(loads: list[PipelinedLoad], kernel: ir.Kernel, chip: Chip) -> str:
    """A producer runs ahead of the loops, so their stages cannot share memory. Short loops need other blocks more."""
    sizes: dict[ir.For, int] = defaultdict(int)
    for load in loads:
        if isinstance(load.loop, ir.For) and load.stages > 1:
            sizes[load.loop] += resources.shared_layout(kernel, load.tile).bytes * load.stages
    are_short = all((loop.stop - loop.start).high <= 2 * loop.stages for loop in sizes)
    has_room = max(sizes.values(), default=0) * _SEVERAL <= chip.shared_per_sm
    has_blocks = index.product(kernel.grid).high >= _SEVERAL * chip.sm_count
    is_wasted = len(sizes) > 1 and are_short and has_room and has_blocks
    return "its short loops could not share their stages' memory" if is_wasted else ""


def _with_two_stages(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    def rule(loop: Statement) -> ir.Body | None:
        if not isinstance(loop, ir.For) or loop.stages <= 2 or (loop.stop - loop.start).high > 2 * loop.stages:
            return None
        context.fallback("stages", loop.span, "num_stages is 2 here: a short loop gains more from further blocks")
        return (replace(loop, stages=2),)

    return replace(kernel, body=walk.transform(kernel.body, rule))


def _box_loads(loads: list[PipelinedLoad], kernel: ir.Kernel) -> dict[ir.Buffer, BoxLoad]:
    loops = [load.loaders[0] for load in loads if len(load.loaders) == 1 and isinstance(load.loaders[0], ir.Parallel)]
    dependences = Dependences(kernel) if loops else None
    found = (as_box_load(loop, kernel, dependences) for loop in loops if dependences)
    return {each.copy.target.buffer: each for each in found if each}


def _stages(count: int) -> str:
    return f"{count} stages" if count > 1 else "one stage"


def _add_channel(group: list[PipelinedLoad], readers: tuple[Statement, Statement], edits: Edits) -> None:
    """The tiles that are needed over the same statements share a channel."""
    tiles, body = tuple(load.tile for load in group), group[0].body
    sources = tuple(dict.fromkeys(source for load in group for source in load.sources))
    name = "_".join(tile.name for tile in tiles)
    loaders = sorted((step for load in group for step in load.loaders), key=body.index)
    edits.add_channel(ir.Channel(name, tiles, group[0].stages or 1, "tma", PRODUCER, sources=sources), loaders, readers)
    edits.instead.update((step, in_role(step, PRODUCER)) for step in walk.statements(loaders))
    for copy in walk.find(body, ir.Copy):
        if copy.source.buffer in tiles:  # a TMA store would outlast the release
            edits.instead[copy] = replace(copy, via="threads")


def role_obstacle(kernel: ir.Kernel, context: Context, threads: int = GROUP_THREADS) -> str:
    """Why the block cannot have so many more threads."""
    steps, chip = list(walk.statements(kernel.body)), context.chip
    by_hand = filter(effects.is_role_synchronisation, steps)
    if not set(by_hand) <= _last_cluster_barriers(kernel.body):
        return "the kernel synchronises roles or clusters of its own"
    if any(isinstance(step, ir.Jump) and step.kind == "return" for step in steps):
        return "the kernel has a return"
    if kernel.prelude and any(isinstance(step, ir.Extern) for step in steps):
        return "the kernel calls C code, which may wait for all the block's threads"
    if kernel.threads % chip.warp or kernel.threads + threads > chip.block_threads:
        return f"a block of {kernel.threads} threads has no room for more"
    if resources.register_limit(kernel.threads + threads, 1, chip) < resources.launch_registers(kernel.body):
        return "more threads would leave too few registers for a wgmma"
    return ""


def _last_cluster_barriers(body: ir.Body) -> set[Statement]:
    """Those that follow all loads into shared memory. An added role has ended by then, and so counts as arrived."""
    found: set[Statement] = set()
    for step in reversed(body):
        copies = walk.find([step], ir.Copy)
        if any(copy.source.buffer.scope == "global" and copy.target.buffer.scope == "shared" for copy in copies):
            break
        found.update(barrier for barrier in walk.find([step], ir.Barrier) if barrier.scope == "cluster")
    return found


def resident_blocks(kernel: ir.Kernel, chip: Chip) -> int:
    """About how many blocks of a kernel with added roles will fit on an SM."""
    channels = {op.channel for op in walk.find(kernel.body, ir.ProducerCommit) if op.channel.producer}
    slots = [tile for each in channels for tile in each.buffers * each.stages]
    size = sum(resources.shared_layout(kernel, tile).bytes for tile in slots if tile.scope == "shared")
    if columns := sum(tensor_memory.columns_of(tile) for tile in slots if tile.scope == "tmem"):
        size = max(size, tensor_memory.shared_bytes_for(tensor_memory.allocated(columns), chip))
    needed = resources.registers(kernel, consumer_part(kernel.body))
    return resources.occupancy(kernel.threads, added_roles(kernel.body), needed, size, chip).blocks


def _tma_obstacle(load: PipelinedLoad, kernel: ir.Kernel) -> str:
    for step in load.fillers:
        if not isinstance(step, ir.Copy):
            return "it is filled element by element, with more than a box of one tensor that TMA could fetch"
        if step.via != "any":
            return "the copy has disable_tma=True"
        if isinstance(reason := boxes.of_copy(step, kernel), str):
            return reason
    return ""
