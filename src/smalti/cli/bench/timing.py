"""Time contenders side by side, so that clock and power drift hit them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from smalti.profiler.timers import Work, captured, gpu_time, wall_times

Call: TypeAlias = Callable[[int], object]
"""Runs a contender once, on the input set with that index."""

Measurement: TypeAlias = Callable[[], float]
"""Runs a contender for a while, and gives the seconds that one call took."""

INPUT_SETS = 2
_GPU_SECONDS = 0.01
_CPU_SECONDS = 0.05
_MOST_CALLS = 400
_REST_SECONDS = 0.03


def race(measurements: Mapping[str, Measurement], rounds: int, announce: Callable[[str], object]) -> dict[str, float]:
    """Each contender's median seconds per call. The order turns from round to round."""
    names = list(measurements)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds if names else 0):
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            announce(name)
            time.sleep(
                _REST_SECONDS
            )  # all start from the same power state, with no other contender's threads still spinning
            times[name].append(measurements[name]())
    return {name: statistics.median(values) for name, values in times.items()}


def gpu_lap(call: Call) -> Measurement:
    """Record about 10 ms of calls, which rotate through the input sets, in a CUDA graph."""
    calls = _warm_up(call, gpu_time, _GPU_SECONDS)
    replay = captured(partial(call, index % INPUT_SETS) for index in range(calls))
    gpu_time(replay)  # the first replay uploads the graph
    return lambda: gpu_time(replay) / 1e3 / calls


def cpu_lap(call: Call) -> Measurement:
    calls = _warm_up(call, _cpu_time, _CPU_SECONDS)
    return lambda: _cpu_time(partial(_repeat, call, calls)) / 1e3 / calls


def _warm_up(call: Call, milliseconds: Callable[[Work], float], seconds: float) -> int:
    """The number of calls that take about that many seconds."""
    _repeat(call, INPUT_SETS)
    return max(INPUT_SETS, min(_MOST_CALLS, int(seconds * 1e3 / milliseconds(partial(call, 0)))))


def _repeat(call: Call, calls: int) -> None:
    for index in range(calls):
        call(index % INPUT_SETS)


def _cpu_time(work: Work) -> float:
    return wall_times(work, 1)[0]
