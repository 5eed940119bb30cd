"""Time contenders side by side, so that clock and power drift hit them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch

Call: TypeAlias = Callable[[int], object]
"""Runs a contender once, on the input set with that index."""

Lap: TypeAlias = Callable[[], float]
"""Runs a contender for a while, and gives the seconds that one call took."""

INPUT_SETS = 2
_GPU_LAP_SECONDS = 0.01
_CPU_LAP_SECONDS = 0.05
_MOST_CALLS = 400
_REST_SECONDS = 0.03


def race(laps: Mapping[str, Lap], rounds: int, announce: Callable[[str], object]) -> dict[str, float]:
    """Each contender's median seconds per call. The order turns from round to round."""
    names = list(laps)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds if names else 0):
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            announce(name)
            time.sleep(_REST_SECONDS)  # all start from the same power state, with no rival's threads still spinning
            times[name].append(laps[name]())
    return {name: statistics.median(values) for name, values in times.items()}


def gpu_lap(call: Call) -> Lap:
    """Record about 10 ms of calls, which rotate through the input sets, in a CUDA graph."""
    calls = _warm_up(call, _gpu_seconds, _GPU_LAP_SECONDS)
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()  # a backward pass stays on its forward pass's stream
    with torch.cuda.graph(graph, stream=None if stream == torch.cuda.default_stream() else stream):
        _repeat(call, calls)
    _gpu_seconds(graph.replay)
    return lambda: _gpu_seconds(graph.replay) / calls


def cpu_lap(call: Call) -> Lap:
    calls = _warm_up(call, _cpu_seconds, _CPU_LAP_SECONDS)
    return lambda: _cpu_seconds(lambda: _repeat(call, calls)) / calls


def _warm_up(call: Call, clock: Callable[[Callable[[], object]], float], seconds: float) -> int:
    """The number of calls that take about that long."""
    _repeat(call, INPUT_SETS)
    return max(INPUT_SETS, min(_MOST_CALLS, int(seconds / clock(lambda: call(0)))))


def _repeat(call: Call, calls: int) -> None:
    for index in range(calls):
        call(index % INPUT_SETS)


def _gpu_seconds(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def _cpu_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
