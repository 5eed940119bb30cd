"""One group's calls on one device: their order on streams, their sticky status, and the way back from a fault.

The ranks' devices agree on the first call that fails, and skip all later ones. So when the hosts look, at the same
place in their programs, they all find the same, and can meet in a call of their own to start the transport anew.
"""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from smalti.distributed.calls import Attempt, Call
from smalti.distributed.control.messages import Member, Roster
from smalti.distributed.errors import (
    CollectiveMismatch,
    CollectiveTimeout,
    DistributedError,
    Evicted,
    RankFailure,
    StaleGraph,
    UsageError,
    name_ranks,
)
from smalti.distributed.gpu import programs
from smalti.distributed.gpu.board import Board
from smalti.distributed.gpu.kernels import Kernels
from smalti.distributed.gpu.transport import Fault, QueuedAttempt, Transport, digest_of, mask_of, ranks_in
from smalti.distributed.gpu.wire import Wire
from smalti.distributed.sequencer import Sequencer
from smalti.distributed.work import Work

_TICKETS = programs.TICKETS // 2  # for plain calls, and as many for captured ones
_REMEMBERED_LABELS = 4096
_SINCE = "That call and all later ones on the GPU changed nothing"


class Queue:
    """`size` is that of a board's buffers. A queue that only uses `run_and_wait` need not wait for the whole device."""

    def __init__(
        self, sequencer: Sequencer, device: torch.device, kernels: Kernels, size: int, own_stream_only: bool = False
    ) -> None:
        if len(sequencer.ranks) > programs.MOST_RANKS:
            raise UsageError(f"a group takes GPU tensors only if it has room for at most {programs.MOST_RANKS} ranks")
        self.sequencer, self.device = sequencer, device
        self.streams: Any = torch.get_device_module(device)
        self.stream = self.streams.Stream(device, priority=-1) if device.type == "cuda" else self.streams.Stream()
        self.issued = [0, 0]  # plain calls, and captured ones
        self._kernels, self._size, self._own_stream_only = kernels, size, own_stream_only
        self._node, self._rank = sequencer.node, sequencer.rank_of(sequencer.node.me)
        self._transport: Transport | None = None
        self._retired: list[Transport] = []  # which captured graphs may still use
        self._roster: Roster | None = None
        self._ranks: tuple[int, ...] = ()
        self._error: DistributedError | None = None
        self._labels: dict[int, bytes] = {}
        self._last: tuple[Any, bool] | None = None  # the stream of the last call, and whether it was being captured
        self._in_flight: deque[tuple[Any, Call]] = deque()  # keeps tensors from being freed under another stream
        self._lock = threading.RLock()

    def submit(self, call: Call, seconds: float, asynchronous: bool) -> Work:
        self.sequencer.drain()  # calls on the host may change the roster
        with self._lock, self._current():
            capturing = self._is_capturing()
            if self.sequencer.roster is not self._roster or self.sequencer.dismissed:
                self.renew(seconds)
            stream = self._order(asynchronous, capturing)
            number = self.issued[capturing] = self.issued[capturing] + 1
            transport, ticket = self._transport, capturing * _TICKETS + number % _TICKETS
            assert transport
            transport.is_captured |= capturing
            attempt = QueuedAttempt(transport, self._ranks, ticket, call.label, partial(self._share, seconds))
            attempt.alone, attempt.strict = self.sequencer.roster.generation < 0, self.sequencer.raises
            attempt.needs = 0 if attempt.alone or not call.needs else mask_of(call.needs)
            with self.streams.stream(stream) if asynchronous else nullcontext():
                if transport.seconds != seconds:
                    transport.set_timeout(seconds)
                call.run(attempt)
                attempt.commit()
            self._remember(attempt.label)
            work = QueuedWork(self, call, transport, (capturing, number), seconds)
            if asynchronous:
                work.event = self.streams.Event()
                work.event.record(stream)
                if not capturing:
                    self._in_flight.append((work.event, call))
            while not capturing and self._in_flight and self._in_flight[0][0].query():
                self._in_flight.popleft()
            return work

    def check(self, seconds: float) -> None:
        with self._lock, self._current():
            fault = self.inspect()
            if fault.status or fault.ranks:
                self.renew(seconds)
            if stale := [each for each in self._retired if each.read()[programs.SKIPPED]]:
                for each in stale:
                    each.write({programs.SKIPPED: 0})
                self._error = self._error or StaleGraph(
                    "a graph was replayed that was captured before the group's connections were renewed, as they are "
                    f"in each epoch (now {self.sequencer.roster.epoch}). Its calls changed nothing: capture it again"
                )
            error, self._error = self._error, None
            if error and self._transport:
                self._transport.write({programs.STATUS: 0})
                raise error

    def inspect(self) -> Fault:
        """Wait for the device. Raises if this rank is out of the job."""
        self._synchronize()
        self._node.check()
        fault = self._transport.fault() if self._transport else Fault(0, [], 0)
        if self.sequencer.dismissed:
            raise Evicted(f"rank {self._rank} was deactivated: call join_group to come back")
        if fault.status & programs.OUT:
            self._node.wait_for(lambda: False, time.monotonic() + self._node.rules.heartbeat_timeout)
            self._node.leave(Evicted(f"rank {self._node.me.rank} left: its GPU lost touch with the others'"), "stopped")
            self._node.check()
        return fault

    def renew(self, seconds: float, afresh: bool = False) -> None:
        """Start the transport among those who are left. All call this, and a fault stays until the next `check`."""
        if self._is_capturing():
            raise UsageError("a group cannot connect its GPUs during a capture: make one call before it")
        with self._lock, self._current(), torch.inference_mode(False):
            if afresh:
                self._synchronize()
                self._error = None
            fault = Fault(0, [], 0) if afresh else self.inspect()
            if self._error is None and fault.status == programs.DIFFERENT:
                self._error = self._mismatch(fault.digest, seconds)
            gone = self.sequencer.settle(b"connecting the GPUs", self._start, seconds)
            self._error = self._error or self._explain(fault, gone, seconds)
            self._roster = roster = self.sequencer.roster
            self._ranks = (self._rank,) if roster.generation < 0 else tuple(range(roster.size))
            assert self._transport
            self._transport.set_timeout(seconds)
            self._transport.write({programs.STATUS: programs.HALTED if self._error else 0, programs.CULPRITS: 0})

    def close(self) -> None:
        with self._lock, self._current():
            self._synchronize()
            self._switch(None)
            self._roster = None

    # Starting a transport

    def _start(self, attempt: Attempt) -> None:
        """This may run on the sequencer's thread."""
        sequencer = self.sequencer
        members: dict[int, Member] = {sequencer.rank_of(member): member for member in sequencer.roster.members}
        members = {rank: members[rank] for rank in attempt.ranks}
        place = self._node, self.device, self._kernels
        with self._current(), self.streams.stream(self.stream):
            sizes = {row[0] for row in attempt.share([self._size]).values()}
            if len(sizes) > 1:
                raise UsageError(f"the ranks must have one gpu_staging_bytes, not {sorted(sizes)}")
            if len({member.host for member in members.values()}) > 1:
                self._switch(Wire(*place))
            elif not isinstance(self._transport, Board):
                self._switch(Board(*place, len(sequencer.ranks), self._rank, self._size))
            assert self._transport
            self._transport.start(attempt, members, self._rank)

    def _switch(self, transport: Transport | None) -> None:
        old, self._transport = self._transport, transport
        with self._node.changed:
            self._node.tenants = [each for each in (*self._node.tenants, transport) if each and each is not old]
        if old:
            old.close()
            self._retired.extend([old] * old.is_captured)

    # Errors

    def _remember(self, text: bytes) -> None:
        if (digest := digest_of(text)) not in self._labels:
            if len(self._labels) == _REMEMBERED_LABELS:
                del self._labels[next(iter(self._labels))]
            self._labels[digest] = text

    def _mismatch(self, digest: int, seconds: float) -> DistributedError:
        """Making the failed call again on the host, without its data, shows both sides."""
        try:
            self._share(seconds, self._labels.get(digest, b"an earlier call"), [0])
        except CollectiveMismatch as error:
            return error
        return CollectiveMismatch(f"the ranks made different calls. {_SINCE}")

    def _explain(self, fault: Fault, gone: list[int], seconds: float) -> DistributedError | None:
        call = self._labels.get(fault.digest, b"a call").decode()
        if fault.status & programs.LATE and (fault.ranks or not gone):
            late = name_ranks(fault.ranks) if fault.ranks else "a live rank, or the network"
            return CollectiveTimeout(f"{call} gave up on {late}, with a timeout of {seconds:g} s. {_SINCE}")
        active = name_ranks(self.sequencer.active_ranks())
        if fault.status:
            lost = {*fault.ranks, *gone}
            return RankFailure(
                lost, f"{call} failed: lost {name_ranks(lost)}. {_SINCE}. The group goes on with {active}"
            )
        if gone and self.sequencer.raises:
            problem = f"lost {name_ranks(gone)}, and no call on the GPU has changed anything since"
            return RankFailure(gone, f"{problem}. The group goes on with {active}")
        return None

    def _share(self, seconds: float, text: bytes, numbers: Sequence[int]) -> dict[int, list[int]]:
        tables: list[dict[int, list[int]]] = []
        call = Call(text, lambda attempt: tables.append(attempt.share(numbers)), [], tolerant=True)
        self.sequencer.submit(call, seconds, asynchronous=False).wait()
        return tables[-1]

    # Streams

    def _current(self) -> AbstractContextManager[object]:
        is_current = self.device.type == "cpu" or torch.cuda.current_device() == self.device.index
        return nullcontext() if is_current else torch.cuda.device(self.device)

    def _is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _order(self, asynchronous: bool, capturing: bool) -> Any:
        """The stream for a call, which now waits for the caller's work and for the call before."""
        stream = self.streams.current_stream(self.device)
        if asynchronous:
            self.stream.wait_stream(stream)
            stream = self.stream
        if self._last and self._last[0] != stream and self._last[1] == capturing:
            with self.streams.stream(self._last[0]):
                is_comparable = self._is_capturing() == capturing  # else it belongs to a capture that is over
            if is_comparable:
                stream.wait_stream(self._last[0])
        self._last = stream, capturing
        return stream

    def _synchronize(self) -> None:
        if self.device.type == "cuda":
            self.stream.synchronize() if self._own_stream_only else torch.cuda.synchronize(self.device)
        self._in_flight.clear()

    def run_and_wait(self, call: Call, seconds: float, ready: Any) -> None:
        """On the queue's own stream, after the event `ready`."""
        with self._current(), self.streams.stream(self.stream):
            if ready:
                ready.wait(self.stream)
            self.submit(call, seconds, asynchronous=False)
            self.check(seconds)


class QueuedWork(Work):
    """Waiting for it only makes the current stream wait."""

    event: Any = None

    def __init__(self, queue: Queue, call: Call, transport: Transport, number: tuple[bool, int], seconds: float):
        super().__init__(call.outputs, ())
        self._queue, self._call, self._transport, self._number, self._seconds = queue, call, transport, number, seconds

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.event:
            self.event.wait(self._queue.streams.current_stream(self._queue.device))
        return True

    def is_completed(self) -> bool:
        return not self.event or bool(self.event.query())

    def get_future(self) -> Any:
        queue = self._queue
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future(
            devices=[queue.device] if queue.device.type == "cuda" else None
        )
        with queue.streams.stream(queue.stream) if self.event else nullcontext():
            future.set_result(self.outputs)
        return future

    def contributors(self) -> list[int]:
        queue, (captured, number) = self._queue, self._number
        if queue.issued[captured] - number >= _TICKETS:
            raise UsageError(f"a GPU remembers the contributors of its last {_TICKETS} calls only")
        queue.inspect()
        if mask := int(self._transport.words[programs.HISTORY + captured * _TICKETS + number % _TICKETS]):
            return ranks_in(mask)
        queue.check(self._seconds)
        raise DistributedError(f"{self._call.label.decode()} changed nothing, for the reason that was raised earlier")
