"""A group's place on one device: its collectives, its channels, their sticky status, and the way back from a fault.

When the hosts look, at the same place in their programs, they all find the same failed collective, and can meet in a
call of their own to start the transport anew. A failed transfer concerns its two ends, but through their alarms it also
fails whatever they take part in afterwards.
"""

import threading
import time
from collections.abc import Sequence

import torch

from smalti.distributed.calls import Attempt, Call, unfit_sizes
from smalti.distributed.control.messages import Roster
from smalti.distributed.errors import (
    CollectiveMismatch,
    CollectiveTimeout,
    DistributedError,
    Evicted,
    RankFailure,
    UsageError,
    name_ranks,
)
from smalti.distributed.gpu import layout, nccl
from smalti.distributed.gpu.channels import Channels
from smalti.distributed.gpu.faults import SINCE, Inherited, stale_graph
from smalti.distributed.gpu.kernels import Kernels
from smalti.distributed.gpu.queue import Queue
from smalti.distributed.gpu.streams import is_capturing, made_current
from smalti.distributed.gpu.transport import Fault, Place
from smalti.distributed.sequencer import Sequencer
from smalti.distributed.work import Work
from smalti.runtime.virtual import free_dropped_windows


class Port:
    """`seconds` is the group's timeout. `size` is that of a board's buffers."""

    def __init__(self, sequencer: Sequencer, device: torch.device, kernels: Kernels, size: int, seconds: float) -> None:
        if len(sequencer.ranks) > layout.MOST_RANKS:
            raise UsageError(f"a group takes GPU tensors only if it has room for at most {layout.MOST_RANKS} ranks")
        self.sequencer, self.device, self.seconds = sequencer, device, seconds
        self._refuse_capture()
        self._node = sequencer.node
        with torch.inference_mode(False):
            # This loads the kernels of torch's that connecting needs. Later, that could wait for a pending transfer.
            self._alarm = torch.zeros(1, dtype=torch.int64, device=device).bitwise_or_(0).add_(0)
            self._alarm.cpu()
        place = Place(self._node, device, kernels, self._alarm)
        self._queue = Queue(sequencer, place, size, self._inspect, self.check)
        self.channels = Channels(sequencer, place, size, self._inspect, self.check)
        self._roster: Roster | None = None
        self._error: DistributedError | Inherited | None = None
        self._lock = threading.RLock()

    @property
    def has_collectives(self) -> bool:
        return self._queue.transport is not None

    def submit(self, call: Call, seconds: float, asynchronous: bool) -> Work:
        self.sequencer.drain()  # calls on the host may change the roster
        with self._lock:
            if self.sequencer.roster is not self._roster or self.sequencer.dismissed:
                self.renew(seconds)
            return self._queue.submit(call, seconds, asynchronous)

    def check(self, agreed_only: bool = False) -> bool:
        """Raise the sticky error. With `agreed_only`, one that other ranks may lack is kept, and this returns True."""
        self.sequencer.drain()
        with self._lock, made_current(self.device):
            fault = self._inspect()
            if fault.status or fault.ranks:
                self.renew(self.seconds)
            stale = stale_graph(self.sequencer) if self._queue.has_replayed_stale_graph() else None
            causes = int(self._alarm.item())
            self.channels.review(bool(causes))
            self._free()
            unexplained = Inherited("a call", causes) if causes else None
            errors = [error for error in (self._error, stale, *self.channels.errors, unexplained) if error]
            if not errors or (agreed_only and not (self._error or stale)):
                return bool(errors)
            self._forget_errors()
            first = min(errors, key=lambda error: isinstance(error, Inherited))
            raise first.explain(self.sequencer) if isinstance(first, Inherited) else first

    def renew(self, seconds: float, afresh: bool = False) -> None:
        """Start the collectives among those who are left. All call this, and a fault stays until the next `check`."""
        self._refuse_capture()
        with self._lock, made_current(self.device):
            fault = self._look() if self.has_collectives and not afresh else Fault()
            self._require_active()
            if self._error is None and fault.status == layout.DIFFERENT:
                self._error = self._mismatch(fault, seconds)
            gone = self._queue.connect(seconds)
            self._error = self._error or self._explain(fault, gone, seconds)
            self._roster = self.sequencer.roster
            if self._error:
                self._queue.set_status(layout.HALTED)

    def follow(self, newcomers: Sequence[int] = ()) -> None:
        """After ranks were activated or deactivated. A newcomer has no past."""
        with self._lock, made_current(self.device):
            self._synchronize()
            self.channels.review(bool(self._alarm.item()))
            if self.sequencer.rank_of(self._node.me) in newcomers:
                self._forget_errors()

    def close(self) -> None:
        with self._lock, made_current(self.device):
            self._synchronize()
            self.channels.close()
            self._queue.close()
            self._free()

    def _inspect(self) -> Fault:
        """Wait for the device. Raises if this rank is out of the job."""
        self._synchronize()
        return self._look()

    def _look(self) -> Fault:
        """The same for the collectives alone, since a transfer may be waiting for what comes after them."""
        self._queue.synchronize()
        self._require_active()
        self._queue.forget_tensors()
        fault = self._queue.fault()
        if fault.status & layout.OUT:
            self._node.wait_for(lambda: False, time.monotonic() + self._node.rules.heartbeat_timeout)
            self._node.leave(Evicted(f"rank {self._node.me.rank} left: its GPU lost touch with the others'"), "stopped")
            self._node.check()
        return fault

    def _require_active(self) -> None:
        self._node.check()
        if self.sequencer.dismissed:
            rank = self.sequencer.rank_of(self._node.me)
            raise Evicted(f"rank {rank} was deactivated: call join_group to come back")

    def _refuse_capture(self) -> None:
        if is_capturing(self.device):
            raise UsageError("a group cannot connect its GPUs during a capture: make one call before it")

    def _synchronize(self) -> None:
        self.channels.drain()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _free(self) -> None:
        """Freeing waits for the device and spoils a capture, so it is kept for when neither can hurt."""
        nccl.free_aborted()
        free_dropped_windows()

    def _forget_errors(self) -> None:
        self._queue.set_status(0)
        self._error = None
        self.channels.errors.clear()
        self._alarm.copy_(torch.tensor([0], device="cpu"))

    def _mismatch(self, fault: Fault, seconds: float) -> DistributedError:
        """Making the failed call again on the host, without its data, shows both sides."""
        call = Call(fault.call, Attempt.barrier, [], tolerant=True)
        try:
            self.sequencer.submit(call, seconds, asynchronous=False).wait()
        except CollectiveMismatch as error:
            return error
        problem = unfit_sizes(*fault.unfit) if fault.unfit else "the ranks made different calls"
        return CollectiveMismatch(f"{problem}. {SINCE}")

    def _explain(self, fault: Fault, gone: list[int], seconds: float) -> DistributedError | Inherited | None:
        call, active = fault.call.decode(), name_ranks(self.sequencer.active_ranks())
        if fault.status & layout.LATE and (fault.ranks or not gone):
            late = name_ranks(fault.ranks) if fault.ranks else "a live rank, or the network"
            return CollectiveTimeout(f"{call} gave up on {late}, with a timeout of {seconds:g} s. {SINCE}")
        if fault.status >= layout.INHERITED and not (fault.ranks or gone):
            return Inherited(call, fault.status // layout.INHERITED)
        if fault.status:
            lost = {*fault.ranks, *gone}
            problem = f"{call} failed: lost {name_ranks(lost)}"
            return RankFailure(lost, f"{problem}. {SINCE}. The group goes on with {active}")
        if gone and self.sequencer.raises:
            problem = f"lost {name_ranks(gone)}, and no call on the GPU has changed anything since"
            return RankFailure(gone, f"{problem}. The group goes on with {active}")
        return None
