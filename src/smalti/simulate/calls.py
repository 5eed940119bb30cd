"""The ways into the simulator: one call, one call on each of several ranks, or each rank's own host code."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import numpy as np

from smalti import ir
from smalti.errors import ArgumentError, KernelFault
from smalti.simulate.chips import DEFAULT_SM_COUNT
from smalti.simulate.lanes import Array
from smalti.simulate.memory import arrays_of, extents
from smalti.simulate.world import Call, World

_Result = TypeVar("_Result")


def run(program: ir.Program, values: Mapping[str, Any], arch: str = "sm_90a", sm_count: int = DEFAULT_SM_COUNT) -> None:
    """Run a program of thread IR in place. Raises `KernelFault` for the first fault.

    `values` maps the names of parameters, workspaces and sizes to NumPy arrays and numbers. Outputs and workspaces
    count as unwritten.
    """
    call, thread = Call(program, values, arch, sm_count), threading.current_thread()
    if isinstance(thread, _Host):
        thread.submit(call)
    else:
        World(1).run([[call]])


def run_ranks(
    program: ir.Program,
    values: Sequence[Mapping[str, Any] | None],
    arch: str = "sm_90a",
    sm_count: int = DEFAULT_SM_COUNT,
) -> None:
    """As `run`, on several ranks at once. They share the arrays that overlap. A rank with no values runs nothing."""
    given = [extents(arrays_of(program, its).values()) for its in values if its is not None]
    everything = extents(array for own in given for extent in own for array in extent.arrays)
    common = [extent for extent in everything if sum(any(map(extent.overlaps, own)) for own in given) > 1]
    World(len(values), common).run([[] if its is None else [Call(program, its, arch, sm_count)] for its in values])


def run_together(hosts: Sequence[Callable[[], _Result] | None], shared: Iterable[Array] = ()) -> list[_Result | None]:
    """Call one function for each rank, and give their results. The simulated kernels that they call run side by side.

    `shared` are the arrays that more than one rank reaches. A rank whose function is None runs nothing.
    """
    shared = [shared] if isinstance(shared, np.ndarray) else list(shared)
    for array in shared:
        if not isinstance(array, np.ndarray):
            raise ArgumentError(f"`shared` takes NumPy arrays, not a {type(array).__name__}")
    world, threads = World(len(hosts), extents(shared)), [host and _Host(host) for host in hosts]
    fault = None
    try:
        world.run([thread.calls() if thread else () for thread in threads])
    except KernelFault as found:
        fault = found
        raise
    finally:
        for rank, thread in enumerate(threads):
            if thread:
                thread.stop(fault if fault and (fault.rank or 0) == rank else _Stopped())
    return [thread.result if thread else None for thread in threads]


class _Stopped(BaseException):
    """Unwinds a rank's host code after another rank has failed."""


class _Host(threading.Thread, Generic[_Result]):
    """One rank's host code. It runs only while the simulator waits for it, so every run is the same."""

    def __init__(self, function: Callable[[], _Result]) -> None:
        super().__init__(daemon=True)
        self.result: _Result | None = None
        self._function, self._variables = function, contextvars.copy_context()
        self._requests: SimpleQueue[Call | BaseException | None] = SimpleQueue()
        self._replies: SimpleQueue[BaseException | None] = SimpleQueue()
        self._is_waiting = self._is_abandoned = False

    def run(self) -> None:
        try:
            self.result = self._variables.run(self._function)
        except BaseException as error:
            self._requests.put(error)
        else:
            self._requests.put(None)

    def submit(self, call: Call) -> None:
        """Wait until the simulator has run a call."""
        if self._is_abandoned:
            raise _Stopped
        self._requests.put(call)
        if error := self._replies.get():
            raise error

    def calls(self) -> Iterator[Call]:
        """The simulator's side: asking for the next call ends the one before."""
        self.start()
        while isinstance(request := self._requests.get(), Call):
            self._is_waiting = True
            yield request
            self._is_waiting = False
            self._replies.put(None)
        if request:
            raise request

    def stop(self, error: BaseException) -> None:
        """Make the call that it waits for, if any, raise an error."""
        self._is_abandoned = True
        self._replies.put(error)
        if self._is_waiting:
            self.join()
