"""The order in which each role loads, waits, multiplies and computes, read from scheduled tile IR."""

from dataclasses import dataclass, field
from typing import Literal

from smalti import ir
from smalti.compiler.analysis import gemms
from smalti.ir import walk

Kind = Literal["load", "store", "gemm", "wait", "signal", "work", "loop"]

_ORDERING = (ir.Gemm, ir.WaitGroup, ir.MbarrierWait, ir.Arrive, ir.Barrier, ir.Role)
_QUEUES = {"copy": "cp.async group", "gemm": "gemm", "store": "TMA store"}


@dataclass(eq=False)
class Event:
    """A loop lasts to the event at `until`, and so does a gemm that runs on in the background."""

    kind: Kind
    text: str
    depth: int
    lines: list[int]
    until: int | None = None


@dataclass
class Timeline:
    role: str
    events: list[Event] = field(default_factory=list)


def timelines(kernel: ir.Kernel) -> list[Timeline]:
    """One for each set of threads that does anything."""
    readers: dict[tuple[int, int], _Reader] = {}
    _read(kernel.body, (0, kernel.threads), (), readers)
    return [reader.timeline for reader in readers.values()]


def _read(
    body: ir.Body, threads: tuple[int, int], loops: tuple[ir.Statement, ...], readers: dict[tuple[int, int], "_Reader"]
) -> None:
    for step in body:
        if isinstance(step, ir.Role):
            _read(step.body, (threads[0] + step.first, step.count), loops, readers)
        elif isinstance(step, ir.If) or (isinstance(step, ir.For | ir.While) and _is_staged(step)):
            for inner in walk.bodies(step):
                _read(inner, threads, loops if isinstance(step, ir.If) else (*loops, step), readers)
        elif event := _event(step):
            readers.setdefault(threads, _Reader(*threads)).add(step, *event, loops)


def _is_staged(loop: ir.Statement) -> bool:
    return any(isinstance(step, _ORDERING) or _transfer(step) for step in walk.statements([loop]))


def _transfer(step: ir.Statement) -> tuple[Kind, str] | None:
    if not isinstance(step, ir.Copy):
        return None
    means = {"tma": " by TMA", "async": " by cp.async"}.get(step.via, "")
    if step.target.buffer.scope == "global":
        return "store", f"store {step.target.buffer.name}{means}"
    return ("load", f"load {step.target.buffer.name}{means}") if step.source.buffer.scope == "global" else None


def _event(step: ir.Statement) -> tuple[Kind, str] | None:
    match step:
        case ir.Gemm():
            return "gemm", f"{step.accumulator.buffer.name} ← {step.a.buffer.name} @ {step.b.buffer.name}"
        case ir.WaitGroup(pending=0):
            return "wait", f"wait for every {_QUEUES[step.queue]}"
        case ir.WaitGroup():
            return "wait", f"wait for all but {step.pending} {_QUEUES[step.queue]}{'s' * (step.pending > 1)}"
        case ir.MbarrierWait():
            return "wait", f"wait for {step.barrier.buffer.name}"
        case ir.Arrive():
            return "signal", f"arrive at {step.barrier.buffer.name}"
        case ir.Barrier(scope="warp"):
            return None
        case ir.Barrier():
            barrier = "a named barrier" if step.name is not None else f"the {step.scope}'s barrier"
            return ("wait", f"wait at {barrier}") if step.wait else ("signal", f"arrive at {barrier}")
    changes = any(region.buffer.scope != "local" for region in walk.effects(step).writes)
    return _transfer(step) or (("work", "compute") if changes else None)


class _Reader:
    def __init__(self, first: int, count: int) -> None:
        self.timeline = Timeline(f"threads {first} to {first + count - 1}" if count > 1 else f"thread {first}")
        self._loops: dict[tuple[ir.Statement, ...], Event] = {}
        self._running: list[Event] = []

    def add(self, step: ir.Statement, kind: Kind, text: str, loops: tuple[ir.Statement, ...]) -> None:
        events = self.timeline.events
        for depth, loop in enumerate(loops):
            if loops[: depth + 1] not in self._loops:
                events.append(Event("loop", _heading(loop), depth, _lines(loop)))
                self._loops[loops[: depth + 1]] = events[-1]
        if kind == "work" and events and (events[-1].kind, events[-1].depth) == (kind, len(loops)):
            events[-1].lines += _lines(step)
        else:
            events.append(Event(kind, text, len(loops), _lines(step)))
        for event in (*self._running, *(self._loops[loops[: depth + 1]] for depth in range(len(loops)))):
            event.until = len(events) - 1
        if isinstance(step, ir.Gemm) and not step.wait and gemms.is_wgmma(step):
            self._running.append(events[-1])
        elif isinstance(step, ir.WaitGroup) and step.queue == "gemm":
            del self._running[: max(0, len(self._running) - step.pending)]


def _heading(loop: ir.Statement) -> str:
    if not isinstance(loop, ir.For):
        return "while"
    return (
        "for each tile of this block" if loop.kind == "blocks" else f"for {loop.var} from {loop.start} to {loop.stop}"
    )


def _lines(step: ir.Statement) -> list[int]:
    return [step.span.line] if step.span else []
