"""Ordering through atomics and fences, which is all that there is between clusters.

A releasing atomic leaves a message at its address, and an acquiring one picks it up. A relaxed atomic does the same
with a fence before it, or after it. A message maps clusters, by their number, to their clocks.
"""

from typing import TypeAlias

import numpy as np

from smalti.simulate.clocks import Clocks
from smalti.simulate.lanes import Array

Message: TypeAlias = dict[int, Array]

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

    def __init__(self, number: int, clocks: Clocks) -> None:
        self.number, self.clocks = number, clocks
        self._fenced: Message = {}
        self._seen: dict[int, Message] = {}  # by thread: what its relaxed atomics have read since its last fence
        self._heard: dict[int, list[tuple[int, Array]]] = {}  # of other clusters: when, and their clock

    def message(self, threads: Array, releasing: bool) -> Message:
        """What an atomic write by these threads tells."""
        if not (releasing or self._fenced):
            return {}
        clock = self.clocks.release(threads)
        if releasing:
            message = {self.number: clock, ~self.number: clock}
        else:
            message = {number: np.minimum(fenced, clock) for number, fenced in self._fenced.items()}
        if self.number in message:
            news = message[self.number][self.clocks.columns.news]
            for number, versions in self._heard.items():
                if known := [heard for when, heard in versions if when <= news]:
                    message[number] = known[-1]
        return message

    def receive(self, threads: Array, message: Message, acquiring: bool) -> None:
        if acquiring:
            self._learn(threads, message)
            return
        for thread in threads.tolist():
            self._seen[thread] = join(self._seen.get(thread, {}), message)

    def fence(self, threads: Array, block_only: bool) -> None:
        for thread in self._seen.keys() & set(threads.tolist()):
            message = self._seen[thread] if block_only else self._seen.pop(thread)
            local = {number: clock for number, clock in message.items() if number == ~self.number}
            self._learn(np.array([thread]), local if block_only else message)
        clock = self.clocks.release(threads)
        self._fenced = join(self._fenced, {~self.number: clock} | ({} if block_only else {self.number: clock}))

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
        """Whether each access of another cluster is known to a thread that has heard the news until a time."""
        known = np.zeros(len(columns), bool)
        for when, heard in self._heard.get(number, ()):
            known |= (when <= news) & (times <= heard[columns])
        return known
