"""A producer warp: it runs ahead of the user's threads, and loads their tiles by TMA."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import boxes, effects, resources
from smalti.compiler.analysis.context import Context
from smalti.compiler.schedule import slices
from smalti.compiler.schedule.loads import Supply, supplies
from smalti.compiler.schedule.rings import Fill, Release, Ring, Take, roles
from smalti.compiler.targets.tensor_cores import GROUP_THREADS
from smalti.ir import Body, Statement, Var, walk


def add_producer(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    found = list(supplies(kernel, kernel.body)) if context.chip.tma else []
    if not found:
        return kernel
    slicer, obstacle = slices.Slicer(kernel.body), _kernel_obstacle(kernel, context)
    reasons = (
        dict.fromkeys(found, obstacle) if obstacle else dict(zip(found, _obstacles(found, kernel, slicer), strict=True))
    )
    is_pipelined = any(supply.stages and not reason for supply, reason in reasons.items())
    unwise = "" if is_pipelined else "no pipelined loop has a load that TMA can do"
    chosen = [
        supply
        for supply, reason in reasons.items()
        if context.chooses("producer", supply.loaders[0].span, _describe(supply), reason, unwise)
    ]
    if not chosen:
        return kernel
    groups: dict[tuple[Statement, Statement], list[Supply]] = defaultdict(list)
    for supply in chosen:
        groups[supply.body[supply.first], supply.body[supply.last]].append(supply)
    rings = {Ring(tuple(each.tile for each in group), group[0].stages or 1): group for group in groups.values()}
    loaders = {step for supply in chosen for step in supply.loaders}
    workers = ir.Role(0, kernel.threads, kernel.thread, _workers(kernel.body, rings, loaders), span=kernel.span)
    feeding = _feeder(tuple(slices.only(kernel.body, slicer.needed(loaders))), rings)
    width = context.chip.warp
    feeder = ir.Role(kernel.threads, width, Var.ranging("member", width), feeding, feeds=True, span=kernel.span)
    return _with_roles(kernel, workers, feeder)


def _describe(supply: Supply) -> str:
    return f"a producer warp loads {supply.tile.name} by TMA, into a ring of {supply.stages or 1}"


def _with_roles(kernel: ir.Kernel, workers: ir.Role, feeder: ir.Role) -> ir.Kernel:
    threads = workers.count + feeder.count
    return replace(kernel, threads=threads, thread=Var.ranging("thread", threads), body=(workers, feeder))


def _kernel_obstacle(kernel: ir.Kernel, context: Context) -> str:
    if effects.is_hand_scheduled(kernel.body) or kernel.cluster != (1, 1, 1):
        return "the kernel synchronises by hand"
    if walk.contains(kernel.body, ir.Jump):
        return "the kernel has a break, a continue or a return"
    if kernel.prelude and walk.contains(kernel.body, ir.Extern):
        return "the kernel calls C code, which may wait for all the block's threads"
    if kernel.threads % context.chip.warp or kernel.threads + GROUP_THREADS > context.chip.block_threads:
        return f"a block of {kernel.threads} threads has no room for another warp"
    if resources.register_limit(kernel.threads + GROUP_THREADS, 1, context.chip) < resources.launch_registers(
        kernel.body
    ):
        return "another warp would leave too few registers for a wgmma"
    return ""


def _obstacles(found: list[Supply], kernel: ir.Kernel, slicer: slices.Slicer) -> Iterator[str]:
    escaped, unsettled = walk.escaped(kernel.body), effects.after_signals(kernel.body)

    def obstacle(loaders: tuple[Statement, ...]) -> str:
        for step in loaders:
            if not isinstance(step, ir.Copy) or step.via != "any":
                return "it is not a T.copy that may use TMA"
            if isinstance(reason := boxes.of_copy(step, kernel), str):
                return reason
        needed = slicer.needed(loaders)
        loaded = set().union(*map(slices.loaded, needed))
        on_chip = any(buffer.scope in ("shared", "fragment") for buffer in loaded)
        if on_chip or not all(map(slices.is_scalar, needed.difference(loaders))):
            return "its place depends on what the other threads compute"
        if any(buffer.scope == "global" for step in needed & unsettled for buffer in slices.loaded(step)):
            return "its place may be written by another device"
        if any(kernel.thread in walk.uses(step) for step in needed):
            return "it depends on the thread index"
        return "its place depends on memory whose address is taken" if loaded & escaped else ""

    return (obstacle(supply.loaders) for supply in found)


def _workers(body: Body, rings: dict[Ring, list[Supply]], loaders: set[Statement]) -> Body:
    takes: dict[Statement, list[Statement]] = defaultdict(list)
    releases: dict[Statement, list[Statement]] = defaultdict(list)
    for ring, (supply, *_) in rings.items():
        first, last = supply.body[supply.first], supply.body[supply.last]
        takes[first].append(Take(ring, span=first.span))
        releases[last].append(Release(ring, span=last.span))
    tiles = {tile for ring in rings for tile in ring.tiles}

    def visit(body: Body) -> Iterator[Statement]:
        for step in body:
            yield from takes.get(step, ())
            if isinstance(step, ir.Copy) and step.source.buffer in tiles:  # a TMA store would outlast the release
                yield replace(step, via="threads")
            elif step not in loaders:
                yield walk.with_bodies(step, visit)
            yield from releases.get(step, ())

    return tuple(visit(body))


def _feeder(body: Body, rings: dict[Ring, list[Supply]]) -> Body:
    """A ring is filled where its last copy stood. Each copy's place is still worked out where it stood itself."""
    ring_of = {step: ring for ring, group in rings.items() for supply in group for step in supply.loaders}
    started: dict[Ring, list[Statement]] = defaultdict(list)

    def gather(step: Statement) -> Body | None:
        if not isinstance(step, ir.Copy):
            return None
        places = {load: Var.holding("place", load) for load in walk.loads(step.source.start)}
        ring = ring_of[step]
        started[ring] += walk.substitute((step,), places)
        is_last = len(started[ring]) == sum(len(supply.loaders) for supply in rings[ring])
        return *(ir.Let(var, load) for load, var in places.items()), *[Fill(ring, tuple(started[ring]))] * is_last

    return walk.transform(body, gather)


def share_registers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Where the workers need more than an even share, the feeder becomes a warpgroup and hands them its own."""
    if not (both := roles(kernel)):
        return kernel
    workers, feeder = both
    needed, at_launch = resources.registers(kernel, workers.body), resources.launch_registers(workers.body)
    plan = resources.occupancy(workers.count, needed, kernel.shared_bytes, context.chip, at_launch)
    if plan.feeder_registers:
        workers = replace(workers, body=(ir.SetRegisters(plan.registers, True, span=kernel.span), *workers.body))
        body = (ir.SetRegisters(plan.feeder_registers, False, span=kernel.span), *feeder.body)
        feeder = replace(
            feeder, count=plan.feeder_threads, thread=Var.ranging("member", plan.feeder_threads), body=body
        )
    return replace(_with_roles(kernel, workers, feeder), blocks_per_processor=plan.blocks)
