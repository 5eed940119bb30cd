"""Running a program's kernels, block by block."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from smalti import ir
from smalti.interpret.code import signals_peers
from smalti.interpret.lanes import Lanes
from smalti.interpret.machine import Machine
from smalti.interpret.state import Block, Call, Launch
from smalti.ir import clusters, numeric, walk


def run(program: ir.Program, values: Mapping[str, Any]) -> None:
    """Run traced tile IR. `values` has, by name, an array for each tensor and a number for each scalar and size.

    Raises `KernelFault` for the first fault. The arrays then hold whatever was written until that point.
    """
    with np.errstate(all="ignore"):
        program = replace(program, kernels=tuple(_with_one_name(kernel, values) for kernel in program.kernels))
        call = Call(program, values)
        sizes = {var: value for var, (value, _) in call.scalars.items()}
        for kernel in map(_with_meetings, program.kernels):
            grid = tuple(max(0, int(numeric.evaluate(extent, sizes))) for extent in kernel.grid)
            call.scalars |= {var: (numeric.evaluate(value, sizes), None) for var, value in kernel.computed.items()}
            if numeric.evaluate(kernel.when, sizes):
                _run_blocks(Launch(call, kernel, grid))


def _with_one_name(kernel: ir.Kernel, values: Mapping[str, Any]) -> ir.Kernel:
    """A tensor that was passed for several parameters goes by one name, so that its races are seen."""
    first: dict[Hashable, ir.Buffer] = {}
    renamed = {}
    given = (each for each in kernel.aliased if values.get(each.name) is not None)
    for tensor in sorted(given, key=lambda each: not values[each.name].flags.writeable):
        key = values[tensor.name].ctypes.data, tensor.dtype, kernel.safe_values.get(tensor)
        if first.setdefault(key, tensor) is not tensor:
            renamed[tensor] = first[key]
    return replace(kernel, body=walk.rename(kernel.body, renamed)) if renamed else kernel


def _with_meetings(kernel: ir.Kernel) -> ir.Kernel:
    """Blocks that signal or send to each other start together, and none ends before the others."""
    first, last = (ir.Barrier("cluster", span=kernel.span) for _ in range(2))
    meets = signals_peers(kernel) or clusters.sent_to(kernel.body)
    return replace(kernel, body=(first, *kernel.body, last)) if meets else kernel


def _start(launch: Launch, number: int) -> tuple[Machine, Iterator[bool]]:
    kernel, block, thread = launch.kernel, Block(launch, number), np.arange(launch.kernel.threads)
    indices = {kernel.thread: thread, **dict(zip(kernel.blocks, block.position, strict=True))}
    values = launch.call.scalars | {var: (value, None) for var, value in indices.items()}
    machine = Machine(Lanes(block, values, thread), launch.code)
    return machine, machine.run()


def _run_blocks(launch: Launch) -> None:
    """Each block runs until it ends or must wait for another. Those that wait then take turns."""
    running: Iterator[tuple[Machine, Iterator[bool]]] = (_start(launch, number) for number in range(launch.blocks))
    while True:
        waiting, moved = [], False
        for machine, turns in running:
            outcome = next(turns, None)
            moved |= outcome is not False
            if outcome is not None:
                waiting.append((machine, turns))
        if not waiting:
            return
        if not moved:
            waiting[0][0].deadlock()
        running = iter(waiting)
