"""Finding races between agents that nothing orders: the blocks of a grid, or the steps of a parallel loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from smalti.interpret.memory import Array

# An entry packs, from the top: the agent's number plus one, the statement's number, and two flags.
_AGENT = 24
_SITE = 2
_ATOMIC = 2
_QUIET = 1  # no reader could tell whether this write had happened
_TOP = np.iinfo(np.int64).max


class Clash(NamedTuple):
    position: int  # among the cells of the later access
    agent: int  # this and the rest describe the earlier one
    site: int
    wrote: bool


class Ledger:
    """For each cell of a memory, its last writer, and the first and last of the agents that read it.

    Writing the value that a cell holds already is no race. `ordered` tells which earlier agents cannot race with the
    present one.
    """

    def __init__(self, cells: int) -> None:
        self.size = cells
        self.writers = np.zeros(cells, np.int64)
        self.readers: tuple[Array, Array] | None = None

    def read(self, cells: Array, agents: Any, site: int, ordered: Callable[[Array], Any]) -> Clash | None:
        writers = self.writers[cells]
        if clash := _clash(writers, writers & _QUIET == 0, agents, ordered, wrote=True):
            return clash
        last, first = self.readers = self.readers or (np.zeros(self.size, np.int64), np.zeros(self.size, np.int64))
        entries = _entry(agents, site)
        np.maximum.at(last, cells, entries)
        np.maximum.at(first, cells, _TOP - entries)
        return None

    def write(
        self, cells: Array, agents: Any, site: int, ordered: Callable[[Array], Any], changed: Array, atomic: bool
    ) -> Clash | None:
        writers = self.writers[cells]
        if clash := _clash(writers, changed & (writers & _ATOMIC == 0) if atomic else changed, agents, ordered, True):
            return clash
        if self.readers:
            last, first = self.readers[0][cells], self.readers[1][cells]
            for readers in last, np.where(first, _TOP - first, 0):
                if clash := _clash(readers, changed, agents, ordered, wrote=False):
                    return clash
        entries = _entry(agents, site) + (_ATOMIC if atomic else 0) + ~changed * _QUIET
        self.writers[cells] = entries
        if np.ndim(agents) and not atomic:  # each of several equal writers may read its own value back
            self.writers[cells[self.writers[cells] != entries]] |= _QUIET
        return None


def _entry(agents: Any, site: int) -> Any:
    return (agents + 1 << _AGENT) + (site << _SITE)


def _clash(entries: Array, matters: Array, agents: Any, ordered: Callable[[Array], Any], wrote: bool) -> Clash | None:
    if not entries.any():
        return None
    others = (entries >> _AGENT) - 1
    positions = np.flatnonzero(matters & (others >= 0) & (others != agents))
    positions = positions[~np.broadcast_to(ordered(others[positions]), positions.shape)]
    if not positions.size:
        return None
    first = int(positions[0])
    return Clash(first, int(others[first]), int(entries[first]) % (1 << _AGENT) >> _SITE, wrote)
