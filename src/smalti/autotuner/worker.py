"""A child process that runs compiled kernels, for the tuner and for `smalti bench`.

A fault on a GPU corrupts the whole context, one on the CPU ends the process, and nothing else stops a kernel that
hangs. The child is a fresh interpreter that never imports the user's script.
"""

import contextlib
import functools
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, TypeVar

from smalti.errors import SmaltiError

Result = TypeVar("Result")

_CHILD = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from smalti.autotuner.worker import serve; serve()"
_SECONDS_TO_START = 600


class _Announcement(NamedTuple):
    step: str
    timeout: float


class TrialFailed(SmaltiError):
    """The call raised, crashed or hung. The worker can be used again. `step` is the last that it announced."""

    def __init__(self, problem: str, step: str = "", has_hung: bool = False) -> None:
        super().__init__(problem)
        self.step, self.has_hung = step, has_hung


class WorkerUnusable(SmaltiError):
    """The child cannot even start, which is no kernel's fault."""


class Worker:
    """`prepare` runs once in each child, outside any call's time limit. A child that fails a call is replaced."""

    def __init__(self, prepare: Callable[[], object]) -> None:
        self._prepare = prepare
        self._process: subprocess.Popen[bytes] | None = None
        self._ready = False

    def start(self) -> "subprocess.Popen[bytes]":
        """Calling this early lets the child start up while the caller does something else."""
        if self._process is None:
            command = [sys.executable, "-P", "-c", _CHILD, json.dumps(sys.path)]
            self._process, self._ready = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE), False
            self._send(self._process, self._prepare)
        return self._process

    def call(self, work: Callable[[], Result], timeout: float) -> Result:
        process = self.start()
        if not self._ready:
            try:
                self._receive(process, _SECONDS_TO_START)
            except TrialFailed as failure:
                raise WorkerUnusable(f"the process that runs kernels did not start: {failure}") from None
            self._ready = True
        self._send(process, work)
        result: Result = self._receive(process, timeout)
        return result

    def close(self, grace: float = 0) -> None:
        """The child has `grace` seconds to end by itself, which is when a sanitizer or a profiler reports."""
        if process := self._process:
            self._process = None
            assert process.stdin
            with contextlib.suppress(OSError), process, contextlib.ExitStack() as stack:
                stack.callback(process.kill)
                if grace:
                    process.stdin.close()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(grace)

    def _send(self, process: "subprocess.Popen[bytes]", work: Callable[[], object]) -> None:
        assert process.stdin
        message = pickle.dumps(pickle.dumps(work))  # twice, so that the child's reading thread imports nothing
        with contextlib.suppress(OSError):  # a dead child shows when its answer is due
            process.stdin.write(message)
            process.stdin.flush()

    def _receive(self, process: "subprocess.Popen[bytes]", timeout: float) -> Any:
        message = _Announcement("", timeout)
        while isinstance(message, _Announcement):
            message = self._next_message(process, *message)
        return message

    def _next_message(self, process: "subprocess.Popen[bytes]", step: str, timeout: float) -> Any:
        assert process.stdout
        late = threading.Event()

        def stop() -> None:
            late.set()
            process.kill()

        (alarm := threading.Timer(timeout, stop)).start()
        try:
            problem, result = pickle.load(process.stdout)
        except (EOFError, pickle.UnpicklingError):
            problem, result = f"it crashed its process (status {process.wait()})", None
        finally:
            alarm.cancel()
            alarm.join()
        if problem or late.is_set():
            self.close()
            raise TrialFailed(f"it did not finish in {timeout:g} s" if late.is_set() else problem, step, late.is_set())
        return result


def announce(step: str, timeout: float) -> None:
    """In the child: name the step to blame if the call fails from here on, and give it a time limit of its own."""
    _answer(pickle.dumps(("", _Announcement(step, timeout))))


@functools.cache
def _answers() -> BinaryIO:
    return os.fdopen(os.dup(1), "wb")


def _answer(message: bytes) -> None:
    _answers().write(message)
    _answers().flush()


def serve() -> None:
    _answers()
    os.dup2(2, 1)  # kernels may print
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        """End with the parent, even in the middle of a kernel that hangs."""
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            answer = pickle.dumps(("", pickle.loads(requests.get())()))
        except Exception as error:
            answer = pickle.dumps((describe(error), None))
        _answer(answer)


def describe(error: BaseException) -> str:
    return ": ".join(filter(None, (type(error).__name__, str(error).strip().partition("\n")[0])))
