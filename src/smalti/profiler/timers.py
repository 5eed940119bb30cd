"""Clocks: each runs a function some number of times and gives the milliseconds of each run."""

import contextlib
import ctypes
import importlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from smalti.errors import SmaltiError
from smalti.libraries.driver import get_driver

Work: TypeAlias = Callable[[], object]

FLUSH_WORD = 0x5EA1F1A5
"""What the flush writes. It tells the flush from the user's own memsets in a trace."""

_GRAPH_REPLAYS = 10


class ProfilerError(SmaltiError, ValueError):
    """A measurement cannot be made as asked."""


def wall_times(work: Work, count: int, setup: Work | None = None, wait: Work = lambda: None) -> list[float]:
    """By the host's clock. `wait` returns once the device is idle."""
    times = []
    for _ in range(count):
        if setup:
            setup()
        wait()
        start = time.perf_counter()
        work()
        wait()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def _driver(name: str, *arguments: Any) -> None:
    get_driver("cuda").call(name, *arguments)


def _torch_in_use() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


@contextlib.contextmanager
def on_device(index: int | None) -> Iterator[None]:
    """Make a GPU current: this one, else torch's, else the thread's, else the first."""
    with contextlib.ExitStack() as stack:
        driver = get_driver("cuda")
        if torch := _torch_in_use():
            index = torch.cuda.current_device() if index is None else index
            stack.enter_context(torch.cuda.device(index))
        stack.enter_context(driver.using_any() if index is None else driver.using(index))
        yield


def synchronize() -> None:
    _driver("synchronize_context")


def _stream() -> ctypes.c_void_p:
    torch = _torch_in_use()
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if torch else 0)


@contextlib.contextmanager
def cache_flusher(size: int) -> Iterator[Work]:
    """A function that pushes everything out of L2 by writing this many bytes."""
    words, address = max(1, size // 4), ctypes.c_void_p()
    _driver("allocate", ctypes.byref(address), ctypes.c_size_t(4 * words))
    try:
        yield lambda: _driver("fill_words", address, FLUSH_WORD, ctypes.c_size_t(words), _stream())
    finally:
        get_driver("cuda").release("free", address)


def event_times(work: Work, count: int, setup: Work | None, flush: Work) -> list[float]:
    """The time between two events around each run, on the current stream."""
    stream, pairs = _stream(), [(ctypes.c_void_p(), ctypes.c_void_p()) for _ in range(count)]
    events = [event for pair in pairs for event in pair]
    try:
        for event in events:
            _driver("create_event", ctypes.byref(event), 0)
        for start, end in pairs:
            if setup:
                setup()
            flush()
            _driver("record_event", start, stream)
            work()
            _driver("record_event", end, stream)
        synchronize()
        return [_elapsed(start, end) for start, end in pairs]
    finally:
        for event in filter(None, events):
            get_driver("cuda").release("destroy_event", event)


def gpu_time(work: Work) -> float:
    """The milliseconds of one run that starts on an idle GPU, with L2 left as it is."""
    with on_device(None):
        synchronize()
        return event_times(work, 1, None, lambda: None)[0]


def _elapsed(start: ctypes.c_void_p, end: ctypes.c_void_p) -> float:
    milliseconds = ctypes.c_float()
    _driver("elapsed_time", ctypes.byref(milliseconds), start, end)
    return milliseconds.value


def graph_times(work: Work, count: int, setup: Work | None, flush: Work) -> list[float]:
    """The mean run in each of a few replays of a CUDA graph. L2 is flushed before a replay, not inside it."""
    if not _torch_in_use():  # only its own capture lets torch allocate
        raise ProfilerError('the "cudagraph" backend times PyTorch code on a GPU; use "event" or "cupti" otherwise')
    count, replays = (1, count) if setup else (count, _GRAPH_REPLAYS)  # inside the graph, `setup` would be timed
    replay = captured([work] * count)
    return [total / count for total in event_times(replay, 1 + replays, setup, flush)[1:]]


def captured(steps: Iterable[Work]) -> Work:
    """A function that replays these steps as one CUDA graph. It needs PyTorch."""
    cuda = importlib.import_module("torch.cuda")
    graph, stream = cuda.CUDAGraph(), cuda.current_stream()  # a backward pass stays on its forward pass's stream
    with cuda.graph(graph, stream=None if stream == cuda.default_stream() else stream):
        for step in steps:
            step()
    replay: Work = graph.replay
    return replay
