"""The GPU's own record of when each kernel, copy and memset began and ended: no launch gaps, no event overhead."""

import contextlib
import ctypes
import struct
import threading
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from smalti.libraries import load
from smalti.profiler.timers import FLUSH_WORD, ProfilerError, Work, synchronize

MEMCPY, MEMSET, CONCURRENT_KERNEL = 1, 2, 10  # CUpti_ActivityKind

RECORD = struct.Struct("<II8xQQ")
"""How all three kinds of record begin: the kind, a memset's value, and the two timestamps."""

_BUFFER_BYTES = 4 << 20
_FORCED = 1


class Activity(NamedTuple):
    kind: int
    value: int
    start: int
    end: int


_buffers: dict[int, Any] = {}
_activities: list[Activity] = []
_lock = threading.Lock()


@ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_size_t)] * 3)  # type: ignore[untyped-decorator]
def _buffer_requested(address: Any, size: Any, most_records: Any) -> None:
    buffer = (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()
    _buffers[ctypes.addressof(buffer)] = buffer
    address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint32, *[ctypes.c_size_t] * 3)  # type: ignore[untyped-decorator]
def _buffer_completed(context: int, stream: int, address: int, size: int, used: int) -> None:
    record, next_record = ctypes.c_void_p(), load("cupti").cuptiActivityGetNextRecord
    while not next_record(ctypes.c_void_p(address), ctypes.c_size_t(used), ctypes.byref(record)):
        if ctypes.c_uint32.from_address(record.value or 0).value in (MEMCPY, MEMSET, CONCURRENT_KERNEL):
            _activities.append(Activity(*RECORD.unpack(ctypes.string_at(record, RECORD.size))))
    _buffers.pop(address, None)


def _cupti(name: str, *arguments: Any) -> None:
    cupti = load("cupti")
    if status := getattr(cupti, name)(*arguments):
        text = ctypes.c_char_p()
        cupti.cuptiGetResultString(status, ctypes.byref(text))
        cause = (text.value or b"").decode()
        raise ProfilerError(f'{name} failed with {cause}. If another profiler is attached, use backend="event".')


def _clocks() -> tuple[int, int]:
    stamp = ctypes.c_uint64()
    _cupti("cuptiGetTimestamp", ctypes.byref(stamp))
    return stamp.value, time.perf_counter_ns()


def cupti_times(work: Work, count: int, setup: Work | None, flush: Work) -> list[float]:
    """The summed durations of what each run put on the GPU. Runs are delimited by flushes, so `setup` gets its own."""
    steps = [setup, work] if setup else [work]
    with _lock:
        synchronize()
        _cupti("cuptiActivityRegisterCallbacks", _buffer_requested, _buffer_completed)
        _activities.clear()
        with contextlib.ExitStack() as stack:
            stack.callback(load("cupti").cuptiActivityFlushAll, _FORCED)
            for kind in (MEMCPY, MEMSET, CONCURRENT_KERNEL):
                _cupti("cuptiActivityEnable", kind)
                stack.callback(load("cupti").cuptiActivityDisable, kind)
            first_tick, first_nanosecond = _clocks()
            for step in steps * count:
                flush()
                step()
            synchronize()
            last_tick, last_nanosecond = _clocks()
        runs = split_into_runs(_activities)[len(steps) - 1 :: len(steps)]
    if len(runs) != count:
        raise ProfilerError(f'CUPTI saw {len(runs)} of {count} runs. If another profiler is attached, use "event".')
    # Once torch.profiler has run, CUPTI counts the processor's ticks instead of nanoseconds.
    milliseconds_per_tick = (last_nanosecond - first_nanosecond) / (last_tick - first_tick) / 1e6
    return [ticks * milliseconds_per_tick for ticks in runs]


def split_into_runs(activities: Iterable[Activity]) -> list[int]:
    """The busy time after each flush."""
    runs: list[int] = []
    for activity in sorted(activities, key=lambda activity: activity.start):
        if activity.kind == MEMSET and activity.value == FLUSH_WORD:
            runs.append(0)
        elif runs:
            runs[-1] += activity.end - activity.start
    return runs
