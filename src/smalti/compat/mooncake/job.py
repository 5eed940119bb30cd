"""A job and a sequencer in which a change of the roster can come between any two calls.

The rank that wants a change sends a summons, and makes the change its next call. An idle rank follows the summons on a
thread. One that is already in another call finds that the calls differ, takes part in the change, and calls again.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from smalti.distributed.calls import Call
from smalti.distributed.control.messages import Member, Roster, Seating, Summons
from smalti.distributed.control.node import Node
from smalti.distributed.errors import DistributedError
from smalti.distributed.job import Job
from smalti.distributed.sequencer import Sequencer
from smalti.distributed.work import Work

CHANGE = b"changing the active ranks"


class _Overtaken(DistributedError):
    """Another rank has put a change before this call."""


class OpenSequencer(Sequencer):
    """`ranks` has a negative number in each place that no rank has taken yet."""

    ranks: list[int]

    def __init__(self, node: Node, name: str, ranks: Sequence[int], roster: Roster, on_failure: str) -> None:
        super().__init__(node, name, list(ranks), roster, on_failure)
        self.keeps_lost_ranks = False  # as active ones, in `unaccepted`, until they are deactivated
        self.last_change = 0  # the number of that call
        self.take_part: Callable[[Call | None], object] = lambda _: None  # in a change, which has overtaken this call
        self.on_new_roster: Callable[[], object] = lambda: None
        self._order = threading.RLock()
        self._changer: int | None = None  # the thread

    def seat(self, ranks: Sequence[int]) -> None:
        for place, rank in enumerate(ranks[: len(self.ranks)]):
            if self.ranks[place] < 0 <= rank and rank not in self.ranks:
                self.ranks[place] = rank

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """The calls that this thread makes meanwhile come before all that are waiting."""
        with self._order:
            before, self._changer = self._changer, threading.get_ident()
            try:
                yield
            finally:
                self._changer = before

    def submit(self, call: Call, seconds: float, asynchronous: bool) -> Work:
        if self._changer == threading.get_ident():
            return Work(call.outputs, self.run(call, seconds))
        return super().submit(call, seconds, asynchronous)

    def drain(self) -> None:
        if self._changer != threading.get_ident():
            super().drain()

    def refuses(self, call: Call) -> bool:
        return False

    def run(self, call: Call, seconds: float) -> tuple[int, ...]:
        with self._order:
            while True:
                try:
                    return super().run(call, seconds)
                except _Overtaken:
                    self.sequence -= 1
                    self.take_part(call)

    def compare(self, tags: dict[int, tuple[int, bytes]]) -> None:
        if (self.sequence, CHANGE) not in tags.values():
            super().compare(tags)
        elif tags[self.rank_of(self.node.me)][1] != CHANGE:
            raise _Overtaken

    def drop_all_but(self, ranks: tuple[int, ...]) -> list[int]:
        if self.keeps_lost_ranks:
            self.unaccepted |= set(self.active_ranks()) - set(ranks)
        gone = super().drop_all_but(ranks)
        self.on_new_roster()
        return gone


class OpenJob(Job):
    sequencer_type = OpenSequencer

    def __init__(self, *arguments: Any) -> None:
        self._seatings: dict[str, list[Sequence[int]]] = {}  # of groups that this rank has not made yet
        self._summonses: dict[str, int] = {}
        self._groups: dict[str, OpenSequencer] = {}  # those that can take part in a change
        super().__init__(*arguments)

    def open(self, sequencer: OpenSequencer) -> None:
        """Its group is ready for changes, of which one may have been asked for already."""
        with self.node.changed:
            self._groups[sequencer.name] = sequencer
            for ranks in self._seatings.pop(sequencer.name, ()):
                sequencer.seat(ranks)
            if sequencer.name in self._summonses:
                self._wake(sequencer, self._summonses.pop(sequencer.name))

    def forget(self, sequencer: Sequencer) -> None:
        with self.node.changed:
            self._groups.pop(sequencer.name, None)

    def announce(self, group: str, ticket: int) -> None:
        with self.node.changed:
            if ticket and group in self._groups:
                self.node.mesh.send(list(self.node.mesh.links), Seating(group, tuple(self._groups[group].ranks)))
            super().announce(group, ticket)

    def attach(self, node: Node) -> None:
        super().attach(node)
        node.handlers.update({Seating: self._on_seating, Summons: self._on_summons})

    def _on_seating(self, _: Member, message: Seating) -> None:
        with self.node.changed:
            if message.group in self._groups:
                self._groups[message.group].seat(message.ranks)
            else:
                self._seatings.setdefault(message.group, []).append(message.ranks)

    def _on_summons(self, _: Member, message: Summons) -> None:
        with self.node.changed:
            if message.group in self._groups:
                self._wake(self._groups[message.group], message.sequence)
            else:
                self._summonses[message.group] = message.sequence

    def _wake(self, sequencer: OpenSequencer, after: int) -> None:
        def follow() -> None:
            with contextlib.suppress(DistributedError), sequencer.changing():  # this rank's next call raises it too
                is_active = sequencer.roster.generation >= 0 and not sequencer.dismissed
                if is_active and sequencer.last_change <= after and sequencer.name in self._groups:
                    sequencer.take_part(None)

        self.node.start_thread("change", follow)
