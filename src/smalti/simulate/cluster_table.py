"""The clusters that have begun, on any rank. An epoch has room for only the low bits of its cluster's number."""

from dataclasses import dataclass

import numpy as np

from smalti.errors import Span
from smalti.simulate.clocks import Columns
from smalti.simulate.lanes import Array
from smalti.simulate.logical_blocks import Assignment, logical_block

CLUSTER_BITS = 8
TAGS = 1 << CLUSTER_BITS


@dataclass(frozen=True, slots=True)
class Legend:
    """What it takes to read the epochs of a launch, even after its end."""

    rank: int
    grid: list[int]
    cluster: tuple[int, int, int]
    columns: Columns
    spans: list[Span | None]

    def block_index(self, position: int, member: int) -> tuple[int, ...]:
        """Where a block of the launch's cluster at this position lies in the grid."""
        index = []
        for extent, size in zip(self.grid, self.cluster, strict=False):
            (position, outer), (member, inner) = divmod(position, extent // size), divmod(member, size)
            index.append(outer * size + inner)
        return tuple(index)


@dataclass(frozen=True, slots=True)
class Origin:
    """A cluster: its launch, its position in that, and the user's blocks that it has run."""

    legend: Legend
    position: int
    history: list[Assignment]

    def block(self, column: int, time: int) -> tuple[int, ...]:
        """The user's block for which an agent worked at a time."""
        columns = self.legend.columns
        thread = None if columns.owner[column] < 0 else int(columns.owner[column])
        member, _ = columns.describe(column)
        return logical_block(self.history, time, thread) or self.legend.block_index(self.position, member or 0)


class ClusterTable:
    """Numbers clusters so that those that run at once differ in their low bits, their tag, while there are tags left.

    The numbers below `ranks` stand for the ranks themselves.
    """

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.origins: dict[int, Origin] = {}
        self._running: dict[int, int] = {}  # by tag
        self._rows = np.zeros((3, 2 * TAGS), np.int64)  # for each number: when it was given, to whom, and on what rank
        self._count = ranks

    def enter(self, origin: Origin, time: int) -> int:
        while self._count % TAGS in self._running and len(self._running) < TAGS:
            self._give(time, self._running[self._count % TAGS])
        number = self._running[self._count % TAGS] = self._count
        self.origins[number] = origin
        self._give(time, number)
        return number

    def _give(self, time: int, holder: int) -> None:
        if self._count == self._rows.shape[1]:
            self._rows = np.concatenate((self._rows, np.zeros_like(self._rows)), axis=1)
        self._rows[:, self._count] = time, holder, self.origins[holder].legend.rank
        self._count += 1

    def leave(self, number: int) -> None:
        if self._running.get(number % TAGS) == number:
            del self._running[number % TAGS]

    def identify(self, times: Array, tags: Array) -> tuple[Array, Array]:
        """The numbers and the ranks of the clusters that had these tags at these times."""
        latest = np.searchsorted(self._rows[0, : self._count], times, "right") - 1
        _, numbers, ranks = self._rows[:, latest - (latest - tags) % TAGS]
        return numbers, ranks
