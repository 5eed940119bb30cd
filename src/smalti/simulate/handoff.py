"""Ordering through atomics and fences, which is all that there is between clusters, and between ranks.

A releasing atomic leaves a message at its address, and an acquiring one picks it up. A relaxed atomic does the same
with a fence before it, or after it. A message maps clusters, by their number, to their clocks. It maps a rank to a
clock of one column: the time of a launch or a grid barrier, until which all that the rank did is over.

A message reaches another rank only if the atomics and fences on both sides are for the whole system.
"""

from typing import Literal, TypeAlias

import numpy as np

from smalti.simulate.clocks import Clocks
from smalti.simulate.lanes import Array

Message: TypeAlias = dict[int, Array]
MemoryScope: TypeAlias = Literal["block", "device", "system"]

_VERSIONS = 4


def join(left: Message, right: Message) -> Message:
    if not left or not right or left is right:
        return left or right
    joined = left | right
    for number in left.keys() & right.keys():
        if left[number] is not right[number]:
            joined[number] = np.maximum(left[number], right[number])
    return joined


class Handoff:
    """One cluster's side. In messages its number stands for what all may rely on, and ~number for what only it may."""

    def __init__(self, number: int, clocks: Clocks, past: Message) -> None:
        self.number, self.clocks = number, clocks
        self._fenced: dict[MemoryScope, Message] = {"device": {}, "system": {}}
        # For each thread, what its relaxed atomics have read since its last fence of that scope.
        self._seen: dict[MemoryScope, dict[int, Message]] = {"device": {}, "system": {}}
        self.start_from(past)

    def start_from(self, past: Message) -> None:
        """Every thread knows this, which covers all that any of them has heard."""
        self._heard = {number: [(0, clock)] for number, clock in past.items()}  # of others: when, and their clock

    def heard(self) -> Message:
        """All that any thread knows of other clusters and ranks."""
        return {number: versions[-1][1] for number, versions in self._heard.items()}

    def message(self, threads: Array, releasing: bool, scope: MemoryScope) -> Message:
        """What an atomic write by these threads tells."""
        if not (releasing or self._fenced[scope]):
            return {}
        clock = self.clocks.release(threads)
        if releasing:
            message = {self.number: clock, ~self.number: clock}
        else:
            message = {number: np.minimum(fenced, clock) for number, fenced in self._fenced[scope].items()}
        if self.number in message:
            news = message[self.number][self.clocks.columns.news]
            for number, versions in self._heard.items():
                if known := [heard for when, heard in versions if when <= news]:
                    message[number] = known[-1]
        return message

    def receive(self, threads: Array, message: Message, acquiring: bool, scope: MemoryScope) -> None:
        if acquiring:
            self._learn(threads, message)
            return
        seen = self._seen[scope]
        for thread in threads.tolist():
            seen[thread] = join(seen.get(thread, {}), message)

    def fence(self, threads: Array, scope: MemoryScope) -> None:
        scopes: tuple[MemoryScope, ...] = ("device", "system") if scope == "system" else ("device",)
        for seen in map(self._seen.__getitem__, scopes):
            for thread in seen.keys() & set(threads.tolist()):
                local = {number: clock for number, clock in seen[thread].items() if number == ~self.number}
                self._learn(np.array([thread]), local if scope == "block" else seen.pop(thread))
        clock = self.clocks.release(threads)
        told = {~self.number: clock} | ({} if scope == "block" else {self.number: clock})
        for each in scopes:
            self._fenced[each] = join(self._fenced[each], told)

    def _learn(self, threads: Array, message: Message) -> None:
        clock = message[~self.number].copy() if ~self.number in message else self.clocks.blank()
        for number, heard in message.items():
            if number >= 0 and number != self.number:
                now = clock[self.clocks.columns.news] = self.clocks.time.now
                versions = self._heard.setdefault(number, [])
                if not versions or (versions[-1][1] is not heard and (heard > versions[-1][1]).any()):
                    versions.append((now, np.maximum(heard, versions[-1][1]) if versions else heard))
                if len(versions) > _VERSIONS:
                    versions[:2] = [(versions[0][0], versions[1][1])]
        self.clocks.time.tick()
        self.clocks.acquire(threads, clock)

    def knows(self, number: int, columns: Array, times: Array, news: Array) -> Array:
        """Whether each access of another cluster, or of a rank, is known to a thread that has the news until a time."""
        known = np.zeros(len(columns), bool)
        for when, heard in self._heard.get(number, ()):
            known |= (when <= news) & (times <= heard[columns])
        return known
