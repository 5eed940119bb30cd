"""A loop makes the global loads of several steps before it uses the first, where ptxas would not.

ptxas moves no load out of a branch. Nor does it move one past a store, in a kernel that overlaps the launch before:
that launch may still be writing the tensor when this one starts, so it cannot be declared `__restrict__`. The same goes
for a tensor that the loop updates in place.

    for k:  if places[k] >= 0: total += x[places[k]]

becomes a loop that loads all the places, one that loads the rows of `x` under the same conditions, and one that adds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from smalti import ir
from smalti.compiler.analysis import effects, resources
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import Dependences, is_ordered
from smalti.compiler.lowering.bounds import load_conditions
from smalti.compiler.targets import Chip
from smalti.ir import Body, Buffer, Expr, Region, Statement, Var, build, index, values, walk

_MOST_BYTES = 128  # in flight for each thread
_MOST_STEPS = 9
_ROOMY, _FEW_THREADS = 3, 256  # times as many of both, in a block of so few threads that has an SM to itself
_RAGGED_STEPS = 4  # in a batch of a loop whose length has no suitable factor
_REGISTER = 4  # bytes


def batch_loads(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    dependences = Dependences(kernel)
    room = _ROOMY if _has_registers_to_spare(kernel, context.chip) else 1

    def is_held_back(loop: ir.For) -> bool:
        stored = {each for each in effects.writes(loop) if each.scope == "global"}
        is_stored = bool(stored if kernel.overlaps else stored & effects.reads(loop))
        return (is_stored and isinstance(loop.stop - loop.start, ir.Const)) or _uses_loads_in_a_branch(loop)

    def batched(step: Statement, is_rest: bool = False) -> Body:
        if (
            isinstance(step, ir.For)
            and step.kind != "rolled"
            and _reads_tensors((step,))
            and (is_rest or is_held_back(step))
        ):
            if not is_ordered(step) and not walk.contains(step.body, ir.Jump, ir.DependencyWait):
                changed = effects.writes(step) | walk.escaped(kernel.body)
                splitter = partial(_Splitter, step, changed, partial(_may_lead, step, kernel, dependences))
                if found := _in_batches(step, splitter, partial(batched, is_rest=True), room):
                    if context.chooses("batching", step.span, "the loads of several steps start together"):
                        return walk.located(found, step.span)
        return (walk.with_bodies(step, visit),)

    def visit(body: Body) -> Body:
        return body if any(map(resources.starves, body)) else tuple(new for step in body for new in batched(step))

    return replace(kernel, body=visit(kernel.body))


def _has_registers_to_spare(kernel: ir.Kernel, chip: Chip) -> bool:
    """A small block that has an SM to itself has, unless they hold accumulators."""
    is_alone = index.product(kernel.grid).high <= chip.sm_count and kernel.threads <= _FEW_THREADS
    return (
        is_alone
        and kernel.blocks_per_processor == 1
        and not walk.contains(kernel.body, ir.Mma, ir.Wgmma, ir.TmemMma, ir.SetRegisters)
    )


def _may_lead(loop: ir.For, kernel: ir.Kernel, dependences: Dependences, part: Region) -> bool:
    """Whether elements may be loaded before the earlier steps of a loop with no barrier have run."""
    root = part.buffer.root
    if not dependences.is_written(root):
        return True
    if dependences.blocks_may_wait:
        return False
    stored = [x for x in walk.effects(loop).writes if x.buffer.root is root or kernel.may_alias(root, x.buffer.root)]
    return not stored or (all(each == part for each in stored) and _is_updated_once(loop, part))


def _is_updated_once(loop: ir.For, part: Region) -> bool:
    """Whether each step has elements of its own, and reads them only until it has stored them."""
    root, (start,), (length,) = part.buffer.root, part.start, part.extents
    stride = index.linear(start)[0].get(loop.var, 0)
    rest = start - loop.var * stride
    if abs(stride) < length or rest.loads or not rest.vars.isdisjoint(walk.defined([loop])):
        return False
    steps = list(walk.statements(loop.body))
    store = next(step for step in steps if part in walk.own_effects(step).writes)
    repeated = walk.statements(step for step in steps if isinstance(step, ir.For | ir.While))
    is_read_again = root in effects.reads(*steps[steps.index(store) + 1 :])
    return not (is_read_again or store in repeated or walk.contains(loop.body, ir.Atomic))


def _reads_tensors(body: Body) -> bool:
    return any(each.scope == "global" for each in effects.reads(*body))


def _uses_loads_in_a_branch(loop: ir.For) -> bool:
    """A guard, whose branch only moves elements, counts only if it waits for a load itself."""
    branches = [each for each in walk.find(loop.body, ir.If) if _reads_tensors(each.body)]
    named = {let.var for let in walk.find(loop.body, ir.Let) if _reads_tensors((let,))}
    tests = (replace(each, body=(), otherwise=()) for each in branches if loop.kind == "serial")
    if any(_reads_tensors((test,)) or not test.condition.vars.isdisjoint(named) for test in tests):
        return True
    assigned = (step for each in branches for step in walk.statements(each.body) if isinstance(step, ir.Store | ir.Let))
    return any(step.value.loads and walk.operation_of(step.value) not in ("", "select") for step in assigned)


def _in_batches(
    loop: ir.For, splitter: Callable[[int], "_Splitter"], again: Callable[[Statement], Body], room: int
) -> Body:
    """What is left of each batch is tried `again`, for the loads that depend on those of the first round."""
    steps, size = loop.stop - loop.start, splitter(1).bytes
    most = min(_MOST_STEPS * room, steps.high, _MOST_BYTES * room // size) if size else 0
    count = max((n for n in range(2, most + 1) if index.is_multiple(steps, n)), default=min(most, _RAGGED_STEPS))
    if count < 2:
        return ()
    parts = splitter(count)

    def batch(number: Expr) -> Iterator[Statement]:
        for body in parts.loading, parts.rest:
            at = Var.ranging(loop.var.name, count)
            body = walk.substitute(body, {loop.var: loop.start + number * count + at, parts.step: at})
            inside = values.less(number * count + at, steps)
            part = ir.For(at, index.lift(0), index.lift(count), build.when(inside, body), "unrolled", span=loop.span)
            yield from again(part) if body is not parts.loading and effects.reads(part) & parts.runs else (part,)

    return build.repeat("batch", index.ceildiv(steps, count), batch, loop.kind)


class _Splitter:
    """A loop's body as what is `loading` into `runs` of registers, and the `rest`, for a `step` of a batch."""

    def __init__(self, loop: ir.For, changed: set[Buffer], may_lead: Callable[[Region], bool], count: int) -> None:
        self._changed, self._may_lead = changed, may_lead
        self.step, self.runs, self.bytes = Var.ranging("step", count), set[Buffer](), 0
        # The variables that are known before the batch, each with the counters that it follows.
        self._known: dict[Var, frozenset[Var]] = dict.fromkeys(walk.free_vars([loop]), frozenset())
        self._known[loop.var] = frozenset([self.step])
        self.loading, self.rest = self._split(loop.body)

    def _is_early(self, *parts: Expr) -> bool:
        loaded = (load.buffer.root for load in walk.loads(parts))
        is_held = all(each.scope == "local" and each not in self._changed for each in loaded)
        return is_held and all(part.vars <= self._known.keys() for part in parts)

    def _counters(self, value: Expr) -> frozenset[Var]:
        return frozenset().union(*(self._known[var] for var in value.vars))

    def _place(self, first: ir.Load, length: int) -> Region | None:
        """The registers for the elements from this one on, if they can be loaded before the batch."""
        tensor = first.buffer
        if tensor.scope != "global" or not self._may_lead(Region.at(tensor, *first.indices, count=length)):
            return None
        if not self._is_early(*first.indices) or not first.vars <= self._known.keys():
            return None
        counters = sorted(self._counters(first), key=lambda var: var.rank)
        counts = [var.high - var.low + 1 for var in counters]
        run = build.allocate(f"{tensor.name}_ahead", tensor.dtype, (length * math.prod(counts),), "local")
        self.runs.add(run)
        self.bytes += max(length * tensor.dtype.bytes, _REGISTER) * math.prod(counts)
        return Region.at(run, index.flatten([var - var.low for var in counters], counts) * length, count=length)

    def _split(self, body: Body) -> tuple[Body, Body]:
        loading, rest = list[Statement](), list[Statement]()
        for step in body:
            early, late = self._split_step(step)
            loading += walk.located(early, step.span)
            rest += walk.located(late, step.span)
        return tuple(loading) if _reads_tensors(tuple(loading)) else (), tuple(rest)

    def _split_step(self, step: Statement) -> tuple[Body, Body]:
        if isinstance(step, ir.Let) and self._is_early(step.value):
            self._known[step.var] = self._counters(step.value)
            return (step,), (step,)
        if isinstance(step, ir.If) and self._is_early(step.condition):
            return self._split_branch(step)
        if isinstance(step, ir.For) and step.kind != "rolled" and _has_constant_bounds(step):
            self._known[step.var] = frozenset([step.var])
            early, late = self._split(step.body)
            first, second = (replace(step, body=each, kind="unrolled") for each in (early, late))
            return ((first,), (second,)) if early else ((), (step,))
        is_load = type(step) is ir.Move and step.target.buffer.scope == "local"
        if is_load and isinstance(step, ir.Move) and not any(each.scope == "global" for each in _index_reads(step)):
            return self._split_move(step)
        if not is_load and not isinstance(step, ir.Let | ir.Store | ir.If):
            return (), (step,)
        loading, held = list[Statement](), dict[Expr, Expr]()
        for load, condition in load_conditions(walk.expressions(step)).items():
            if self._is_early(condition) and (place := self._place(load, 1)):
                loading += build.when(condition, [build.store(place.buffer, place.start, load)])
                held[load] = ir.Load(place.buffer, place.start)
        if isinstance(step, ir.If):
            return tuple(loading), (replace(step, condition=walk.substitute(step.condition, held)),)
        return tuple(loading), walk.substitute((step,), held) if held else (step,)

    def _split_branch(self, branch: ir.If) -> tuple[Body, Body]:
        """The other side is mostly for a tensor's edges, and stays. A guard's safe value goes with its load."""
        early, late = self._split(branch.body)
        if early and (value := _safe_value(branch)) and isinstance(move := early[0], ir.Move):
            if self._counters(branch.condition) <= move.target.start[0].vars:
                return build.when(branch.condition, early, _filled(move.target, lambda _: value)), late
        return build.when(branch.condition, early), (replace(branch, body=late),)

    def _split_move(self, move: ir.Move) -> tuple[Body, Body]:
        if not (place := self._place(ir.Load(move.source.buffer, move.source.start), move.source.extents[0])):
            return (), (move,)
        handing = _filled(move.target, lambda lane: build.load(place.buffer, place.start[0] + lane))
        return (replace(move, target=place),), handing


def _index_reads(move: ir.Move) -> list[Buffer]:
    return [load.buffer for load in walk.loads(move.source.start)]


def _filled(run: Region, value: Callable[[Expr], Expr]) -> Body:
    return build.repeat("v", run.extent[0], lambda lane: [build.store(run.buffer, (run.start[0] + lane,), value(lane))])


def _has_constant_bounds(loop: ir.For) -> bool:
    return isinstance(loop.start, ir.Const) and isinstance(loop.stop, ir.Const) and loop.start.low < loop.stop.low


def _safe_value(branch: ir.If) -> Expr | None:
    """The constant that a vector gets where the branch does not load it, if that is all that the branch does."""
    match branch.body, branch.otherwise:
        case [ir.Move(target=run)], [ir.For(body=[ir.Store(value=ir.Const()) as store]) as loop]:
            is_whole = index.constant(loop.start) == 0 and loop.stop is run.extent[0]
            if is_whole and store.buffer is run.buffer and store.indices[0] - loop.var is run.start[0]:
                return store.value
    return None
