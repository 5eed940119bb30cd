"""Calls among some ranks on one device: their order on streams, and the transport that carries them.

The ranks' devices agree on the first call that fails, and skip all later ones. What happens then is up to the owner.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from smalti.distributed.calls import Attempt, Call
from smalti.distributed.errors import UsageError
from smalti.distributed.gpu import layout
from smalti.distributed.gpu.board import Board
from smalti.distributed.gpu.faults import raise_failure
from smalti.distributed.gpu.graphs import capture_id
from smalti.distributed.gpu.kernels import EDITION
from smalti.distributed.gpu.streams import (
    OnStream,
    current_stream,
    is_capturing,
    made_current,
    mark,
    new_event,
    return_stream,
    take_stream,
)
from smalti.distributed.gpu.transport import Fault, Place, QueuedAttempt, Transport, digest_of, mask_of, ranks_in
from smalti.distributed.gpu.wire import Wire
from smalti.distributed.sequencer import Sequencer
from smalti.distributed.work import Work

_TICKETS = layout.TICKETS // 2  # for plain calls, and as many for captured ones
_REMEMBERED_LABELS = 4096


class Queue:
    """`size` is that of a board's buffers. `wait` waits for the device, and `check` raises what has failed."""

    def __init__(
        self, sequencer: Sequencer, place: Place, size: int, wait: Callable[[], object], check: Callable[[], object]
    ) -> None:
        self.sequencer, self.device, self.wait, self.check = sequencer, place.device, wait, check
        self.stream = take_stream(place.device)
        self._baton = new_event(place.device)
        self._done = new_event(place.device, for_graphs=True)  # after the last call or replay
        self._done.record(self.stream)
        self._captured = new_event(place.device)  # after the last call of a capture
        self._capture: int | None = None
        self.issued = [0, 0]  # plain calls, and captured ones
        self.transport: Transport | None = None
        self._place, self._size, self._rank = place, size, sequencer.rank_of(place.node.me)
        self._retired: list[Transport] = []  # which captured graphs may still use
        self._ranks: tuple[int, ...] = ()
        self._labels: dict[int, bytes] = {}
        self._last: Any = None  # the stream of the last call
        self._in_flight: deque[tuple[Any, Call]] = deque()  # keeps tensors from being freed under another stream
        self._lock = threading.RLock()

    def submit(self, call: Call, seconds: float, asynchronous: bool) -> "QueuedWork":
        with self._lock, made_current(self.device):
            capturing, transport = is_capturing(self.device), self.transport
            assert transport
            stream = current_stream(self.device)
            if asynchronous:
                self._baton.record(stream)
                self._baton.wait(stream := self.stream)
            number = self.issued[capturing] = self.issued[capturing] + 1
            ticket = capturing * _TICKETS + number % _TICKETS
            transport.is_captured |= capturing
            with OnStream(self.device, stream) if asynchronous else nullcontext():
                if transport.seconds != seconds:
                    transport.set_timeout(seconds)
                self._await_turn(stream, capturing)
                try:
                    if self._run(call, transport, ticket, may_repeat=True):
                        self._run_again(call, transport, ticket)
                finally:
                    self._done.record(stream)
                    if capturing:
                        self._captured.record(stream)
            work = QueuedWork(self, call, transport, (capturing, number))
            if asynchronous:
                work.event = mark(self.device, stream)
                if not capturing:
                    self._in_flight.append((work.event, call))
            while not capturing and self._in_flight and self._in_flight[0][0].query():
                self._in_flight.popleft()
            return work

    def _run(self, call: Call, transport: Transport, ticket: int, may_repeat: bool) -> bool:
        """Gives whether the device may want a second pass."""
        attempt = QueuedAttempt(transport, self._ranks, ticket, call.label)
        attempt.alone, attempt.strict = self.sequencer.roster.generation < 0, self.sequencer.raises
        attempt.needs = 0 if attempt.alone or not call.needs else mask_of(call.needs)
        attempt.may_repeat = may_repeat
        try:
            call.run(attempt)
            attempt.commit()
        except BaseException:
            if attempt.may_start_again:
                transport.kernels["turn"](transport.words, 0)
            if attempt.steps or not may_repeat:
                transport.break_off()
            raise
        self._remember(attempt.label)
        return attempt.may_start_again

    def _run_again(self, call: Call, transport: Transport, ticket: int) -> None:
        transport.kernels["turn"](transport.words, 1)
        try:
            self._run(call, transport, ticket, may_repeat=False)
        finally:
            transport.kernels["turn"](transport.words, 0)

    def _await_turn(self, stream: Any, capturing: bool) -> None:
        """The host never sees a replay, so once there are graphs it cannot know where the last call was."""
        if capturing:
            capture, self._capture = self._capture, capture_id(stream.cuda_stream)
            (self._captured if capture == self._capture else self._done).wait(stream)
        elif stream is not self._last or self.issued[True]:
            self._done.wait(stream)
        self._last = stream

    def _remember(self, text: bytes) -> None:
        if (digest := digest_of(text)) not in self._labels:
            if len(self._labels) == _REMEMBERED_LABELS:
                del self._labels[next(iter(self._labels))]
            self._labels[digest] = text

    def synchronize(self) -> None:
        self._done.synchronize()

    # With none of its calls in flight

    def forget_tensors(self) -> None:
        self._in_flight.clear()

    def fault(self) -> Fault:
        found = self.transport.fault(self.transport.read()) if self.transport else Fault()
        return found._replace(call=self._labels.get(found.digest, found.call))

    def set_status(self, status: int, skipped: int = 0) -> None:
        if self.transport:
            notes = dict.fromkeys((layout.CULPRITS, layout.UNFIT + 2, layout.UNFIT + 3), 0)
            self.transport.write(notes | {layout.STATUS: status, layout.SKIPPED: skipped})

    def has_replayed_stale_graph(self) -> bool:
        """Since this was last asked."""
        stale = [each for each in self._retired if each.read()[layout.SKIPPED]]
        for each in stale:
            each.write({layout.SKIPPED: 0})
        return bool(stale)

    def connect(self, seconds: float) -> list[int]:
        """Start the transport among those who are left, who all call this. Gives the ranks that were found gone."""
        gone = self.sequencer.settle(b"connecting the GPUs", self._start, seconds)
        roster = self.sequencer.roster
        self._ranks = (self._rank,) if roster.generation < 0 else tuple(range(roster.size))
        assert self.transport
        with made_current(self.device), OnStream(self.device, self.stream), torch.inference_mode(False):
            self.transport.set_timeout(seconds)
            self.set_status(0)
        return gone

    def disconnect(self) -> None:
        self._switch(None)

    def close(self) -> None:
        self.disconnect()
        self.forget_tensors()
        return_stream(self.device, self.stream)

    def _start(self, attempt: Attempt) -> None:
        """This may run on the sequencer's thread."""
        sequencer, members = self.sequencer, self.sequencer.members_by_rank()
        members = {rank: members[rank] for rank in attempt.ranks}
        with made_current(self.device), OnStream(self.device, self.stream), torch.inference_mode(False):
            sizes, editions = map(set, zip(*attempt.share([self._size, int(EDITION, 16)]).values(), strict=True))
            if len(editions) > 1:
                raise UsageError("the ranks have versions of smalti whose GPU kernels differ")
            if len(sizes) > 1:
                raise UsageError(f"the ranks must have one gpu_staging_bytes, not {sorted(sizes)}")
            if len({member.host for member in members.values()}) > 1:
                self._switch(Wire(self._place))
            elif not isinstance(self.transport, Board):
                self._switch(Board(self._place, len(sequencer.ranks), self._rank, self._size))
            assert self.transport
            self.transport.start(attempt, members, self._rank)

    def _switch(self, transport: Transport | None) -> None:
        old, self.transport, node = self.transport, transport, self._place.node
        with node.changed:
            node.tenants = [each for each in (*node.tenants, transport) if each and each is not old]
        if old:
            old.close()
            self._retired.extend([old] * old.is_captured)


class StreamWork(Work):
    """Waiting for it only makes the current stream wait for its `event`. With none, that is in order already."""

    event: Any = None

    def __init__(self, outputs: list[Tensor], device: torch.device) -> None:
        super().__init__(outputs, ())
        self._device = device

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.event:
            self.event.wait(current_stream(self._device))
        return True

    def is_completed(self) -> bool:
        return not self.event or bool(self.event.query())

    def future_on(self, stream: Any) -> Any:
        """A future that is ready after what is now on a stream, or with None on the current one."""
        device = self._device
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future(
            devices=[device] if device.type == "cuda" else None
        )
        with torch.get_device_module(device).stream(stream):
            future.set_result(self.outputs)
        return future


class QueuedWork(StreamWork):
    def __init__(self, queue: Queue, call: Call, transport: Transport, number: tuple[bool, int]) -> None:
        super().__init__(call.outputs, queue.device)
        self._queue, self._call, self._transport, self._number = queue, call, transport, number

    def get_future(self) -> Any:
        return self.future_on(self._queue.stream if self.event else None)

    def contributors(self) -> list[int]:
        queue, (captured, number) = self._queue, self._number
        if queue.issued[captured] - number >= _TICKETS:
            raise UsageError(f"a GPU remembers the contributors of its last {_TICKETS} calls only")
        queue.wait()
        if not (mask := int(self._transport.words[layout.HISTORY + captured * _TICKETS + number % _TICKETS])):
            queue.check()
            raise_failure(self._call.label.decode())
        return ranks_in(mask)
