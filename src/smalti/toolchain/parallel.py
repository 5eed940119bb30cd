"""Running tools side by side."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_parallel(work: Callable[[Item], Result], items: Sequence[Item], workers: int | None = None) -> list[Result]:
    """Threads suffice: the tools are other processes, or libraries that run without the GIL."""
    if len(items) < 2:
        return [work(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(workers or usable_cores(), "smalti-compile") as pool:
        return list(pool.map(work, items))
