"""Keeping CUDA graphs that hold NCCL's operations safe after their communicator has failed.

A graph hands each operation to NCCL's network thread from a host node. That thread ends at the first error, and once
its queue is full such a node spins for ever, and the GPU with it. So the nodes are wrapped, to do nothing by then.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p

import numpy as np

from smalti.distributed._native import RELEASE_GUARD, RUN_GUARDED
from smalti.libraries.driver import get_driver
from smalti.libraries.vendors import VENDORS

_HOST_NODE, _NO_DESTRUCTOR_SYNC, _MOVE = 3, 1, 1  # as in cuda.h


class _Guard(ctypes.Structure):
    """As in native/graphs.c."""

    _fields_ = (
        *((name, c_int64) for name in ("releases", "is_ended", "is_queuing")),
        *((name, c_void_p) for name in ("communicator", "ask")),
    )


class Guard:
    """Watches over the graphs of one communicator. `ask` is the address of ncclCommGetAsyncError."""

    def __init__(self, communicator: int, ask: int) -> None:
        self.shared = _Guard(communicator=communicator, ask=ask)
        self._holds = 0
        self._nodes: list[ctypes.Array[c_void_p]] = []

    @property
    def has_graphs(self) -> bool:
        return bool(self.shared.releases < self._holds)

    @contextlib.contextmanager
    def capturing(self, stream: int) -> Iterator[None]:
        """Around NCCL's calls on a stream that is being captured."""
        driver, graph = get_driver("cuda"), c_void_p()
        driver.call("capture_info", c_void_p(stream), byref(c_int()), None, byref(graph), None, None)
        guard = byref(self.shared)
        hold = driver.ask("create_user_object", c_void_p(), guard, c_void_p(RELEASE_GUARD), 1, _NO_DESTRUCTOR_SYNC)
        if not self._holds:  # a graph may outlive the interpreter
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.shared))
        driver.call("retain_user_object", graph, c_void_p(hold), 1, _MOVE)
        self._holds += 1
        before = _nodes_of(graph)
        yield
        for node in map(c_void_p, np.setdiff1d(_nodes_of(graph), before, assume_unique=True).tolist()):
            kind = c_int()
            driver.call("node_type", node, byref(kind))
            if kind.value == _HOST_NODE:
                self._nodes.append(wrapped := (c_void_p * 3)(0, 0, ctypes.addressof(self.shared)))
                driver.call("get_host_node", node, wrapped)
                driver.call("set_host_node", node, (c_void_p * 2)(RUN_GUARDED, ctypes.addressof(wrapped)))


def capture_id(stream: int) -> int:
    number = c_int64()
    get_driver("cuda").call("capture_info", c_void_p(stream), byref(c_int()), byref(number), None, None, None)
    return number.value


def _nodes_of(graph: c_void_p) -> np.ndarray:
    driver, count = get_driver("cuda"), c_size_t()
    driver.call("graph_nodes", graph, None, byref(count))
    nodes = np.zeros(count.value, np.uint64)
    if count.value:
        driver.call("graph_nodes", graph, c_void_p(nodes.ctypes.data), byref(count))
    return nodes


def record(stream: int, calls: Callable[[], None]) -> Callable[[], None]:
    """Capture a graph that will never run, and give the function that destroys it."""
    driver, graph = get_driver("cuda"), c_void_p()
    driver.call("begin_capture", c_void_p(stream), VENDORS["cuda"].constants["relaxed_capture"])
    try:
        calls()
    finally:
        driver.call("end_capture", c_void_p(stream), byref(graph))
    return lambda: driver.call("destroy_graph", graph)
