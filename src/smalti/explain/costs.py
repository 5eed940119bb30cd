"""Where a kernel's time goes, estimated from its thread IR, and what part of it a change of the source would save.

Each instruction takes cycles of one unit of an SM, at Hopper's rates. The units work side by side, so the busiest sets
the pace, and waits that other blocks cannot hide come on top. That is good to a factor of two or so: enough to rank
lines, and to tell when one mistake outweighs all the rest.
"""

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from smalti import ir
from smalti.compiler.analysis.context import Note
from smalti.compiler.pipeline import Lowered
from smalti.compiler.targets import Chip
from smalti.errors import Span
from smalti.explain.banks import turns
from smalti.explain.occupancy import occupancy
from smalti.explain.sampling import WARP, Flow, Run, Touch, Unknown
from smalti.ir import Buffer, Expr, index, values, walk

Unit = Literal["memory", "loads and stores", "tensor cores", "arithmetic", "waiting"]

_SAMPLES = 4
_CYCLES_PER_MICROSECOND = 1750
_WORTH_A_WARNING = 10  # microseconds
_DRAM, _L2 = 20, 48  # bytes for each SM in a cycle
_LINE, _SECTOR = 128, 32  # bytes
_SCHEDULERS = 4
_WGMMA, _MMA = 8192, 5000  # multiply-adds in a cycle, times the bytes of an operand
_LOAD_LATENCY, _BARRIER_LATENCY, _LATENCY = 600, 30, 4  # cycles
_INSTRUCTIONS = {
    **dict.fromkeys(values.MATH, 12),
    **dict.fromkeys(("exp2", "rsqrt", "log2", "exp", "div", "ieee_div", "sqrt"), 8),
    **dict.fromkeys(("fma", "copysign", "floor", "ceil", "trunc", "round"), 1),
    **dict.fromkeys(("reinterpret", "neg", "abs", "not"), 0),
}
_DIVISIONS = ("floordiv", "floormod", "truncdiv", "truncmod")


@dataclass(frozen=True, slots=True)
class Cost:
    """Cycles of one unit for one block. With its `remedy`, `needed` of them would be left."""

    span: Span | None
    unit: Unit
    what: str
    cycles: float
    needed: float
    remedy: str = ""

    def __str__(self) -> str:
        return (self.what if self.what == self.unit else f"{self.unit}: {self.what}") + f". {self.remedy}" * bool(
            self.remedy
        )


@dataclass(frozen=True, slots=True)
class Estimate:
    """`costs` has the largest first. An SM holds `resident` of the `blocks` at once."""

    costs: list[Cost]
    blocks: int
    resident: int
    chip: Chip

    def pace(self, mended: Iterable[Cost] = ()) -> float:
        """The cycles of an SM that one block takes."""
        busy: Counter[str] = Counter()
        for cost in self.costs:
            busy[cost.unit] += cost.cycles  # type: ignore[assignment]
        for cost in mended:
            busy[cost.unit] -= cost.cycles - cost.needed  # type: ignore[assignment]
        return max(1, busy.pop("waiting", 0) + max(busy.values(), default=0))

    @property
    def microseconds(self) -> float:
        return self.pace() * math.ceil(self.blocks / self.chip.sm_count) / _CYCLES_PER_MICROSECOND

    def warnings(self, span: Span | None) -> Iterator[tuple[str, Span | None]]:
        """For each mistake without which the kernel would take half the time. `span` is the kernel's."""
        if self.microseconds < _WORTH_A_WARNING:
            return
        for remedy in dict.fromkeys(cost.remedy for cost in self.costs if cost.remedy):
            alike = [cost for cost in self.costs if cost.remedy == remedy]
            if (factor := self.pace() / self.pace(alike)) >= 2:
                worst = max(alike, key=lambda cost: cost.cycles - cost.needed)
                yield f"{worst.what}, which may make this kernel {factor:.0f} times as slow. {remedy}", worst.span
        if self.blocks * 8 <= self.chip.sm_count and self.microseconds >= 4 * _WORTH_A_WARNING:
            blocks = f"{self.blocks} block{'s' * (self.blocks > 1)}"
            remedy = "Use smaller tiles, or share its longest loop among more blocks."
            yield f"this kernel has only {blocks} for about {self.chip.sm_count} SMs. {remedy}", span


def estimate(kernel: ir.Kernel, chip: Chip, notes: Sequence[Note], registers: int = 0) -> Estimate:
    """For a kernel in thread IR. Each dynamic size counts as 4096."""
    run = Run(kernel, _SAMPLES, chip.sm_count)
    blocks = math.prod(run.grid)
    fitting = occupancy(chip, kernel.threads, registers, kernel.shared_bytes).blocks
    resident = max(1, min(fitting, math.ceil(blocks / chip.sm_count)))
    meter = _Meter(kernel, run, notes, resident)
    for step, flow in run.visits():
        if flow.likely[1:].any():
            meter.add(step, flow)
    return Estimate(sorted(meter.costs(blocks), key=lambda cost: -cost.cycles), blocks, resident, chip)


def warnings(lowered: Lowered, chip: Chip) -> list[tuple[str, Span | None]]:
    """About the launches that the usual call makes. A warning of the compiler's own names the cause better."""
    if lowered.warnings or chip.warp != WARP:
        return []
    usual = (kernel for kernel in lowered.program.kernels if Run(kernel, 1, chip.sm_count).is_launched)
    long = (kernel for kernel in usual if not _may_be_brief(kernel, lowered, chip))
    return [each for kernel in long for each in estimate(kernel, chip, lowered.notes).warnings(kernel.span)]


def _may_be_brief(kernel: ir.Kernel, lowered: Lowered, chip: Chip) -> bool:
    """Whoever gives a few blocks work of a size that is not known may well know that it is small."""
    is_open = not walk.free_vars(kernel.body).isdisjoint((*lowered.program.sizes, *lowered.program.parameters))
    return index.product(kernel.grid).high < chip.sm_count and (is_open or walk.contains(kernel.body, ir.While))


def _warps(flow: Flow) -> float:
    """How many times a warp gets there. The first sample is left out, since it is that of the edges."""
    return flow.times * float(flow.likely[1:].reshape(-1, WARP).any(axis=1).sum()) / (_SAMPLES - 1)


def _lanes(flow: Flow) -> float:
    return flow.times * float(flow.likely[1:].sum()) / (_SAMPLES - 1)


def _distinct(numbers: Any, active: Any) -> float:
    """The sum over warps of how many different numbers their lanes have."""
    ordered = np.sort(np.where(active, numbers, -1)[1:].reshape(-1, WARP))
    return float(((np.diff(ordered, prepend=-1) != 0) & (ordered >= 0)).sum()) / (_SAMPLES - 1)


class _Meter:
    def __init__(self, kernel: ir.Kernel, run: Run, notes: Sequence[Note], resident: int) -> None:
        self._run, self._resident = run, resident
        self._detours = {note.span: note.text for note in notes if note.kind == "fallback" and note.topic == "layout"}
        self._products = {step.span for step in walk.find(kernel.body, ir.Mma)}
        self._costs: dict[tuple[Span | None, Unit, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._traffic: dict[Buffer, dict[tuple[Span | None, bool], float]] = defaultdict(lambda: defaultdict(float))
        self._counted: set[Expr] = set()
        self._depths: dict[ir.Var, int] = {}  # how many of the loops around it a variable changes with
        self._unrolled: set[ir.Var] = set()  # those that are constants once loops are unrolled
        self._loading: dict[ir.Statement, tuple[Flow, str]] = {}  # by loop: a load that the step waits for
        self._meeting: set[ir.Statement] = set()  # the loops whose steps have a barrier

    def _charge(self, flow: Flow, unit: Unit, what: str, cycles: float, needed: float = -1, remedy: str = "") -> None:
        if not remedy and unit in ("arithmetic", "loads and stores") and flow.loops:
            if (busy := _lanes(flow) / (_warps(flow) * WARP or 1)) <= 1 / 8:
                what, needed = "only a few lanes of a warp work here", cycles * busy
                remedy = "Spread the work over the threads, with T.Parallel or a reduction."
        span = flow.span and Span(flow.span.file, flow.span.line)
        totals = self._costs[span, unit, what, remedy]
        totals[0] += cycles
        totals[1] += needed if remedy else cycles

    def costs(self, blocks: int) -> Iterator[Cost]:
        for loop, (flow, name) in self._loading.items():
            if loop in self._meeting and not walk.contains([loop], ir.AsyncMove):
                what = f"each step waits for its load of {name}"
                remedy = "Load tiles with T.copy in a T.Pipelined loop of two stages or more."
                self._charge(flow, "waiting", what, flow.times * _LOAD_LATENCY / self._resident, 0, remedy)
        for tensor, moved in self._traffic.items():
            size = math.inf
            with contextlib.suppress(Unknown):
                size = math.prod(map(self._run.number, tensor.shape)) * tensor.dtype.bytes or size
            fresh = min(1, size / max(1, blocks * sum(moved.values())))  # the rest is found in the L2 cache
            for (span, writes), count in moved.items():
                cycles = count * (fresh / _DRAM + (1 - fresh) / _L2)
                yield Cost(span, "memory", f"{'writing' if writes else 'reading'} {tensor.name}", cycles, cycles)
        for (span, unit, what, remedy), (cycles, needed) in self._costs.items():
            yield Cost(span, unit, what, cycles, needed, remedy)

    def add(self, step: ir.Statement, flow: Flow) -> None:
        warps = _warps(flow)
        self._note_variables(step, flow)
        self._arithmetic(step, flow, warps)
        for touch in self._run.touches(step, flow):
            if touch.buffer.scope == "global":
                self._global(step, touch)
            elif touch.buffer.scope == "shared":
                self._shared(step, touch)
            elif touch.buffer.count > 1 and (touch.start.loads or not touch.start.vars <= self._unrolled):
                what = f"{touch.buffer.root.name} is indexed at run time, so it is in memory rather than in registers"
                remedy = "Index it only with constants and the counters of T.unroll loops."
                self._charge(flow, "loads and stores", what, 2 * _warps(touch.flow), 0, remedy)
        match step:
            case ir.Wgmma():
                size = step.b.buffer.dtype.bytes
                products = step.accumulator.extents[0] * WARP * (32 // size)
                self._charge(flow, "tensor cores", "the product", warps * products * size / _WGMMA)
            case ir.Mma():
                self._charge(flow, "tensor cores", "the product", warps * 16 * 8 * 32 / _MMA)
            case ir.TensorLoad() | ir.TensorStore():
                size = math.prod(side.high for side in step.map.box) * step.map.dtype.bytes
                self._traffic[step.map.tensor.root][flow.span, isinstance(step, ir.TensorStore)] += warps * size
            case ir.Shuffle() | ir.Vote():
                self._charge(flow, "loads and stores", "passing values between lanes", warps)
            case ir.Barrier(scope="block" | "cluster" | "grid"):
                self._charge(flow, "waiting", "barriers", flow.times * _BARRIER_LATENCY / self._resident)
                self._meeting.update(loop for loop, _ in flow.loops)

    def _note_variables(self, step: ir.Statement, flow: Flow) -> None:
        if isinstance(step, ir.For):
            is_short = isinstance(step.stop - step.start, ir.Const) and (step.stop - step.start).high <= 32
            if step.kind in ("unrolled", "vector") or (is_short and step.kind == "serial"):
                self._unrolled.update([step.var] if step.start.vars <= self._unrolled else [])
            self._depths[step.var] = len(flow.loops) + 1
        elif isinstance(step, ir.Let) and not step.value.loads:
            self._depths[step.var] = self._depth(step.value)
            self._unrolled.update([step.var] if step.value.vars <= self._unrolled else [])
        else:
            self._depths |= dict.fromkeys(walk.bound(step), len(flow.loops))

    def _depth(self, node: Expr) -> int:
        """Sums of indices move out of unrolled loops too, since their counters become offsets."""
        moving = node.vars - self._unrolled if isinstance(node, ir.Sum) or node.vars <= self._unrolled else node.vars
        return max((self._depths.get(var, 0) for var in moving), default=0)

    def _arithmetic(self, step: ir.Statement, flow: Flow, warps: float) -> None:
        """What does not change from step to step is counted outside the loop."""
        plain = divisions = 0.0
        pending = walk.expressions(step)
        seen: set[Expr] = set()
        for node in pending:
            known = seen if node.loads else self._counted
            if node in known or not node.operands:
                continue
            known.add(node)
            pending += node.operands
            if isinstance(node, ir.Load | ir.Address) or not (node.loads or node.vars - self._unrolled):
                continue
            depth = len(flow.loops) if node.loads else self._depth(node)
            share = flow.loops[depth][1] / (flow.times or 1) if depth < len(flow.loops) else 1
            name, width = walk.operation_of(node), 1 + (node.dtype.bits == 64)
            is_users = flow.loops and flow.span != self._run.span  # the rest only take a block's number apart
            if name in _DIVISIONS and not isinstance(node.operands[1], ir.Const) and is_users:
                divisions += share * 20 * width**2
            else:
                plain += share * _INSTRUCTIONS.get(name, 1) * width
        if not plain + divisions:
            return
        pace = max(warps / _SCHEDULERS, flow.times * _LATENCY / 2 / self._resident)  # a lone warp waits for itself
        self._charge(flow, "arithmetic", "arithmetic", plain * pace)
        if divisions:
            remedy = "Make the divisor a compile-time number, or give each index a loop or a side of the grid."
            self._charge(flow, "arithmetic", "this divides integers by a run-time value", divisions * pace, 0, remedy)

    def _global(self, step: ir.Statement, touch: Touch) -> None:
        flow, tensor = touch.flow, touch.buffer.root
        warps, lanes = _warps(flow), _lanes(flow)
        if not warps:
            return
        used, lines, sectors = lanes * touch.bytes, 0.0, lanes * _SECTOR
        with contextlib.suppress(Unknown):
            addresses = self._run.value(touch.start) * touch.buffer.dtype.bytes
            used, lines, sectors = (flow.times * _distinct(addresses // n, flow.likely) for n in (1, _LINE, _SECTOR))
            used, sectors = used * touch.bytes, sectors * _SECTOR
        least, doing = max(warps, used / _LINE), "write" if touch.writes else "read"
        self._traffic[tensor][flow.span, touch.writes] += used
        if isinstance(step, ir.Atomic) and touch.writes and lines and used * 4 <= lanes * touch.bytes:
            remedy = "Reduce within the block first, and have one thread add the result."
            self._charge(flow, "memory", f"many lanes update one element of {tensor.name}", lanes * 2, warps, remedy)
        elif lines >= 4 * least:
            what = f"neighbouring threads {doing} elements of {tensor.name} that lie far apart"
            remedy = "Let the last index of T.Parallel run along a row. To transpose, T.copy a tile to shared memory."
            self._charge(flow, "loads and stores", what, lines, least, remedy)
            if touch.writes:
                self._charge(flow, "memory", what, (sectors - used) / _L2, 0, remedy)
        else:
            self._charge(flow, "loads and stores", f"{doing}s of {tensor.name}", max(lines, least))
        rolled = [at for at, (loop, _) in enumerate(flow.loops) if loop.kind in ("serial", "rolled")]
        if rolled and not touch.writes and not isinstance(step, ir.AsyncMove):
            begun = [*(times for _, times in flow.loops), flow.times]
            self._loading.setdefault(
                flow.loops[rolled[-1]][0], (flow._replace(times=begun[rolled[-1] + 1]), tensor.name)
            )

    def _shared(self, step: ir.Statement, touch: Touch) -> None:
        flow, name = touch.flow, touch.buffer.root.name
        taken = least = _warps(flow) * max(1, touch.bytes // 4)
        is_atomic = isinstance(step, ir.Atomic)
        with contextlib.suppress(Unknown):
            addresses = self._run.value(touch.start) * touch.buffer.dtype.bytes
            groups = turns(addresses[1:], flow.likely[1:], touch.bytes, merges=not is_atomic)
            taken, least = (flow.times * float(each.sum()) / (_SAMPLES - 1) for each in (groups, groups > 0))
        detour = self._detours.get(step.span) or self._detours.get(touch.buffer.root.span)
        if detour and flow.loops and detour.split()[0] in name:
            remedy = "Index a fragment in one way in all its loops, or read the tile that it was copied from."
            self._charge(flow, "loads and stores", detour, taken, 0, remedy)
        elif touch.bytes == 1 and step.span in self._products:
            what = f"this gemm reads {name} a byte at a time, since its rows do not run along k"
            remedy = "Store 8-bit operands as [m, k] and [n, k], and pass transpose_B=True."
            self._charge(flow, "loads and stores", what, taken, least / 4, remedy)
        elif taken >= 2 * least and is_atomic:
            remedy = "Use a reduction or T.alloc_reducer."
            self._charge(flow, "loads and stores", f"many lanes update one element of {name}", taken, least, remedy)
        elif taken >= 2 * least > 0:
            what = f"{'writing' if touch.writes else 'reading'} {name} has bank conflicts"
            remedy = "Let neighbouring threads take neighbouring elements, or pad the rows by one element."
            self._charge(flow, "loads and stores", what, taken, least, remedy)
        else:
            self._charge(flow, "loads and stores", f"{'writes' if touch.writes else 'reads'} of {name}", taken)


def ranked(found: Estimate, most: int) -> list[tuple[int, Cost]]:
    """The largest costs, each with the percentage of the time for which it keeps its unit busy."""
    shares = ((round(100 * cost.cycles / found.pace()), cost) for cost in found.costs)
    return list(itertools.islice(itertools.takewhile(lambda pair: pair[0] >= 3, shares), most))
