"""Which of the user's blocks each thread is working for.

The schedule may renumber the grid, pair its blocks, or have one block run many of them in turn. Faults still name the
user's block. And the barriers that join such blocks are no part of the user's program, so they excuse no race in it.
"""

from typing import NamedTuple

import numpy as np

from smalti.simulate.clocks import Columns
from smalti.simulate.lanes import Array


class Assignment(NamedTuple):
    """From this time on, these threads of the cluster work for this block."""

    time: int
    threads: Array
    block: tuple[int, ...]


def logical_block(history: list[Assignment], time: int, thread: int | None) -> tuple[int, ...] | None:
    """The block that a thread worked for at a time, or with no thread the one that began last."""
    earlier = (each for each in reversed(history) if each.time <= time)
    return next((each.block for each in earlier if thread is None or thread in each.threads), None)


class LogicalBlocks:
    """One cluster's. Its roles go through the same blocks in the same order, each at its own pace."""

    def __init__(self, columns: Columns) -> None:
        self.history: list[Assignment] = []
        self._columns = columns
        self._turn, self._since = np.zeros((2, columns.count), np.int64)

    def enter(self, assignment: Assignment) -> None:
        self.history.append(assignment)
        self._turn[assignment.threads] += 1
        self._since[assignment.threads] = assignment.time

    def apart(self, threads: Array, columns: Array, times: Array) -> Array:
        """Whether each earlier access was surely made for another block than the one that a thread now works for."""
        others, size = self._columns.owner[columns], self._columns.threads
        latest = self._turn[others] - (times < self._since[others])
        apart: Array = (others >= 0) & ((others // size != threads // size) | (latest < self._turn[threads]))
        return apart
