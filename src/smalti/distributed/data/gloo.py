"""Gloo as the engine between hosts: one Gloo group for each lease.

Gloo cannot be interrupted, so a thread waits for it in the caller's place, and is left behind when the lease closes.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from smalti.distributed.control.addresses import split_address
from smalti.distributed.control.messages import Member
from smalti.distributed.control.node import Expired, Interrupted, Lease
from smalti.distributed.data.scratch import new_bytes

CONNECT_SECONDS = 5.0  # from the moment when all ranks are there
_DATA, _TRAILER, _NEVER_SENT = range(3)  # tags
_ONE_PACKET = 1024


class _Store(Store):
    """As much of a store as Gloo needs to connect, over the control links."""

    def __init__(self, lease: Lease, others: Sequence[Member]) -> None:
        super().__init__()
        self._lease, self._others = lease, others
        self._own: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._own[key] = bytes(value)
        self._lease.post(self._others, f"gloo/{key}", self._own[key])

    def get(self, key: str) -> bytes:
        return self._own[key] if key in self._own else self._lease.collect(f"gloo/{key}", None)

    def wait(self, keys: list[str], *_: Any) -> None:
        for key in keys:
            self.get(key)


class GlooEngine:
    def __init__(self, lease: Lease, members: Sequence[Member], deadline: float) -> None:
        me = lease.node.me
        others = [member for member in members if member != me]
        # Gloo's own time limit must not run while a rank is merely late.
        lease.post(others, f"here/{me.rank}")
        for member in others:
            lease.collect(f"here/{member.rank}", deadline)
        self._store = _Store(lease, others)
        self._index, self._size = members.index(me), len(members)
        self._group: Any = None
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Interrupted | None] = SimpleQueue()
        self._trailer = new_bytes(1).zero_()
        lease.node.start_thread("gloo", self._serve)
        lease.on_close(partial(self._close, lease))
        self._await(partial(self._connect, split_address(me.address)[0]), deadline)

    def transfer(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], deadline: float) -> None:
        group, first, last = self._group, [], []
        if group is None:
            raise Interrupted
        try:
            for peer, tensor in receives.items():
                if tensor.nbytes:
                    last.append(group.recv([tensor], peer, _DATA))
                # A broken connection does not wake the wait for a message that has partly arrived. It does wake the
                # wait for the next one.
                if tensor.nbytes > _ONE_PACKET:
                    first.append(group.recv([self._trailer], peer, _TRAILER))
            for peer, tensor in sends.items():
                if tensor.nbytes:
                    last.append(group.send([tensor], peer, _DATA))
                if tensor.nbytes > _ONE_PACKET:
                    last.append(group.send([self._trailer], peer, _TRAILER))
        except RuntimeError as error:
            raise Interrupted(f"Gloo failed: {error}") from None
        if last:
            self._await(partial(_wait_for_all, first + last, deadline), deadline)

    def _await(self, job: Callable[[], None], deadline: float) -> None:
        self._jobs.put(job)
        try:
            outcome = self._outcomes.get(timeout=min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
        except Empty:
            raise Expired from None
        if outcome:
            raise Interrupted(*outcome.args)

    def _connect(self, host: str) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host, lazy_init=False)]
        options._timeout = timedelta(seconds=CONNECT_SECONDS)
        options._threads = 1
        self._group = gloo(self._store, self._index, self._size, options)

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                job()
                self._outcomes.put(None)
            except Exception as error:
                self._outcomes.put(Interrupted(f"Gloo failed: {error}" if str(error) else ""))
            del job
        self._hang_up()
        self._group = None

    def _close(self, lease: Lease) -> None:
        self._outcomes.put(Interrupted())
        self._jobs.put(None)
        lease.node.start_thread("reaper", self._hang_up)

    def _hang_up(self) -> None:
        """Gloo closes all its connections when a wait times out, and offers no other way to do that."""
        if group := self._group:
            for peer in set(range(self._size)) - {self._index}:
                with suppress(RuntimeError):
                    group.recv([self._trailer], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))


def _wait_for_all(works: list[dist.Work], deadline: float) -> None:
    for work in works:
        work.wait(timedelta(seconds=min(max(deadline - time.monotonic(), 0) + 1, 1e9)))
