"""A group's sends and receives on one device: which channel each takes, and in what order a batch goes."""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from smalti.distributed.errors import CollectiveMismatch, DistributedError, RankFailure, UsageError, name_ranks
from smalti.distributed.gpu import layout
from smalti.distributed.gpu.channel import Channel, QueuedTransfer
from smalti.distributed.gpu.faults import SINCE, Inherited, raise_failure
from smalti.distributed.gpu.queue import Queue
from smalti.distributed.gpu.streams import current_stream, is_capturing, made_current, mark
from smalti.distributed.gpu.transport import Place, raise_alarm
from smalti.distributed.sequencer import Sequencer
from smalti.distributed.transfers import pair_up

Ends = tuple[int, int]  # a sender and a receiver
_CHANNEL_BYTES = 4 << 20  # each pair of ranks that sends has buffers of its own
_BATCH_CODE, _FRAMES = inspect.unwrap(dist.batch_isend_irecv).__code__, 8


def _batch_in_progress() -> FrameType | None:
    """Torch tells only its built-in groups where `batch_isend_irecv` begins and ends, so this looks for that call."""
    frame = inspect.currentframe()
    for _ in range(_FRAMES):
        if frame is None or frame.f_code is _BATCH_CODE:
            return frame
        frame = frame.f_back
    return None


class _Batch(threading.local):
    def __init__(self) -> None:
        self.frame: FrameType | None = None
        self.held: list[QueuedTransfer] = []
        self.size = 0


class Channels:
    """`errors` holds what has failed, until the port raises it."""

    def __init__(
        self, group: Sequencer, place: Place, size: int, wait: Callable[[], object], check: Callable[[], object]
    ) -> None:
        self.errors: list[DistributedError | Inherited] = []
        self._group, self._place, self._rank = group, place, group.rank_of(place.node.me)
        self._new_queue = partial(Queue, place=place, size=min(size, _CHANNEL_BYTES), wait=wait, check=check)
        self._check = check
        self._channels: dict[Ends, Channel] = {}
        self._unmatched: deque[tuple[QueuedTransfer, Any]] = deque()  # to or from this rank itself, with their events
        self._batch = _Batch()
        self._lock = threading.RLock()

    def add(self, tensor: Tensor, peer: int, sends: bool, tag: int, seconds: float, is_held: bool) -> QueuedTransfer:
        """One that is part of a batch is held until the last has come, or with `is_held` until `release`."""
        self._place.node.check()
        ends = (self._rank, peer) if sends else (peer, self._rank)
        transfer = QueuedTransfer(tensor, ends, sends, tag, seconds, self._check)
        frame, batch = None if is_held else _batch_in_progress(), self._batch
        if batch.frame is not frame:  # what is held then belongs to a batch that an error has cut short
            batch.frame, batch.held = frame, []
            batch.size = sum(op.tensor.device == tensor.device for op in frame.f_locals["p2p_op_list"]) if frame else 0
        batch.held.append(transfer)
        if not is_held and len(batch.held) >= batch.size:
            self.release()
        return transfer

    def drop_batch(self) -> None:
        self._batch.frame, self._batch.held, self._batch.size = None, [], 0

    def release(self) -> None:
        """All ranks order a batch by its ends, so it gets through even where a GPU runs its streams one by one."""
        ordered = sorted(
            (each for each in self._batch.held if not each.is_withdrawn), key=lambda transfer: transfer.ends
        )
        self.drop_batch()
        with self._lock, made_current(self._place.device):
            active, others = set(self._group.active_ranks()), []
            for transfer in ordered:
                if absent := set(transfer.ends) - active:
                    self._refuse(transfer, absent)
                elif transfer.ends[0] != transfer.ends[1]:
                    others.append(transfer)
            for transfer in others:
                known = self._channels.get(transfer.ends)
                if is_capturing(self._place.device) and not (known and known.is_connected):
                    raise UsageError(f"{transfer.text} can be captured only after one like it outside the capture")
                self._channel(transfer.ends).connect(transfer.seconds)
            for transfer in ordered:
                if transfer.ends[0] == transfer.ends[1]:
                    self._loop_back(transfer)
            for before, transfer in zip([None, *others], others, strict=False):
                self._channels[transfer.ends].post(transfer, before)

    def drain(self) -> None:
        """Wait until every transfer is on a stream."""
        for channel in list(self._channels.values()):
            channel.drain()

    # With the device idle

    def review(self, is_alarmed: bool) -> None:
        """Note what has failed, and give up the channels to ranks that are gone."""
        with self._lock:
            present = [member for member in self._group.roster.members if self._place.node.is_present(member)]
            for ends, channel in list(self._channels.items()):
                if error := channel.review(self._group, is_alarmed):
                    self.errors.append(error)
                if any(member not in present for member in channel.members):
                    self._give_up(ends)

    def lasting(self) -> list[Ends]:
        """The channels that a graph expects to reach a rank's replacement."""
        return [ends for ends, channel in self._channels.items() if channel.follows_replacements]

    def admit(self, newcomers: Sequence[int], lasting: Iterable[Ends], seconds: float) -> None:
        """Both ends of a newcomer's channels begin anew. Those that last are connected at once."""
        with self._lock:
            for ends in [ends for ends in self._channels if set(ends) & set(newcomers)]:
                self._give_up(ends)
                if ends in self._channels and set(ends) <= set(self._group.active_ranks()):
                    self._channels[ends].move_to(self._pair(ends))
            for ends in lasting:
                self._channel(ends).connect(seconds)
            self.drain()

    def close(self) -> None:
        with self._lock:
            while self._channels:
                self._channels.popitem()[1].close()

    def _give_up(self, ends: Ends) -> None:
        """A graph may still point into a captured one."""
        if self._channels[ends].is_captured:
            self._channels[ends].halt(layout.LOST)
        else:
            self._channels.pop(ends).close()

    def _channel(self, ends: Ends) -> Channel:
        if ends not in self._channels:
            peer = sum(ends) - self._rank
            self._channels[ends] = Channel(peer, self._new_queue(self._pair(ends)), self._place.alarm)
        return self._channels[ends]

    def _pair(self, ends: Ends) -> Sequencer:
        group, members = self._group, self._group.members_by_rank()
        since = max(group.admissions.get(rank, 0) for rank in ends)
        return pair_up(group.node, f"{group.name} since {since}: ", members[ends[0]], members[ends[1]])

    def _refuse(self, transfer: QueuedTransfer, absent: set[int]) -> None:
        """It fails as on the device, so that the rest of its batch fails at the other ends too."""
        device, problem = self._place.device, f"{transfer.text} failed: {name_ranks(absent)} is not active"
        if is_capturing(device):
            raise RankFailure(absent, problem)
        self.errors.append(RankFailure(absent, f"{problem}. {SINCE}"))
        raise_alarm(self._place.alarm, layout.LOST)
        stream = current_stream(device)
        transfer.place(stream, mark(device, stream), partial(raise_failure, transfer.text))

    def _loop_back(self, transfer: QueuedTransfer) -> None:
        """The second end to be called makes the copy, on the current stream."""
        device, alarm = self._place.device, self._place.alarm
        stream = current_stream(device)
        while self._unmatched and self._unmatched[0][0].is_withdrawn:
            self._unmatched.popleft()
        if not self._unmatched or self._unmatched[0][0].sends == transfer.sends:
            self._unmatched.append((transfer, mark(device, stream)))
            return
        other, ready = self._unmatched.popleft()
        ready.wait(stream)
        if other.tensor.is_cuda:
            other.tensor.record_stream(stream)
        source, target = (each.tensor for each in ((transfer, other) if transfer.sends else (other, transfer)))
        if other.text != transfer.text:
            self.errors.append(CollectiveMismatch(f"{other.text} was met by {transfer.text}. {SINCE}"))
            raise_alarm(alarm, layout.DIFFERENT)
        with torch.inference_mode():
            is_sound = alarm[0] == 0
            if other.text == transfer.text:
                target.copy_(torch.where(is_sound, source.reshape(target.shape), target))
        event = mark(device, stream)

        def confirm() -> None:
            if not is_sound:
                raise_failure(transfer.text)

        for each in other, transfer:
            each.place(stream, event, confirm)
