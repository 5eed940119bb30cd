"""Keeps a forked child able to compile, though it has only the thread that forked.

A lock that another thread held at the fork would stay held in the child for ever. Ours are made anew there. Those of
the import system and of the vendors' compilers are out of reach, so a fork first waits for other threads' compiles.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator

_SECONDS_TO_WAIT = 10  # a compile may be waiting for the thread that forks

_locks: weakref.WeakSet["Lock"] = weakref.WeakSet()
_compiling: list[int] = []  # a thread's identifier for each compile that it is in


class Lock:
    """A reentrant lock, which is free in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # in a child, it was taken before the fork
            self._lock.release()


_gate = Lock()  # a thread that is about to fork holds it, so that no new compile starts


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Around work that another thread's fork should wait for."""
    thread = threading.get_ident()
    with contextlib.nullcontext() if thread in _compiling else _gate:
        _compiling.append(thread)
    try:
        yield
    finally:
        _compiling.remove(thread)


def _wait_for_compiles() -> None:
    _gate.__enter__()
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    while _compiling and threading.get_ident() not in _compiling and time.monotonic() < deadline:
        time.sleep(0.002)


def _forget_other_threads() -> None:
    _compiling[:] = [thread for thread in _compiling if thread == threading.get_ident()]
    for lock in _locks:
        lock._lock = threading.RLock()


os.register_at_fork(before=_wait_for_compiles, after_in_parent=_gate.__exit__, after_in_child=_forget_other_threads)
