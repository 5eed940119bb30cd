"""The state's way from an old rank to the new ones, as the first call that they make together."""

import io
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from smalti.distributed.calls import NOTHING, Attempt, Call
from smalti.distributed.data.scratch import new_bytes
from smalti.distributed.errors import DistributedError
from smalti.distributed.group import Group


class _Handover:
    """The donor is the lowest old rank of each attempt, so if it dies the next one takes over."""

    def __init__(self, group: Group, newcomers: Sequence[int]) -> None:
        self.group, self.newcomers = group, newcomers
        self.data: Tensor | None = None
        self.checksum = 0
        self.problem = ""  # why a newcomer got nothing
        self.error: Exception | None = None  # what the donor's `save` raised

    def run(self, attempt: Attempt) -> None:
        rank = self.group.own_rank
        donor = next((each for each in attempt.ranks if each not in self.newcomers), None)
        wishes = attempt.share([self.group.state is not None])
        takers = [each for each in attempt.ranks if each in self.newcomers and wishes[each][0]]
        if donor is None:
            self.problem = "all ranks that had the state are gone"
            return
        if not any(wishes[each][0] for each in attempt.ranks):
            return
        if rank == donor and takers and self.data is None:
            self._save()
        size, checksum = attempt.share([0 if self.data is None else self.data.nbytes, self.checksum])[donor]
        if not size or rank not in (donor, *takers):
            self.problem = (
                f"rank {donor} has no state to give" if rank in takers else "it has not called register_state"
            )
            attempt.transport.exchange(attempt, *[[NOTHING] * len(attempt.ranks)] * 2)
        elif rank == donor and self.data is not None:
            sources = [self.data if each in takers else NOTHING for each in attempt.ranks]
            attempt.transport.exchange(attempt, sources, attempt.only(donor, NOTHING))
        else:
            received = new_bytes(size)
            attempt.transport.exchange(attempt, attempt.only(donor, NOTHING), attempt.only(donor, received))
            self.data = received
            self.problem = "" if zlib.crc32(received.numpy().data) == checksum else "the state arrived damaged"

    def _save(self) -> None:
        if self.group.state is None:
            return
        buffer = io.BytesIO()
        try:
            torch.save(self.group.state[0](), buffer)
        except Exception as error:
            self.error = error
        else:
            self.data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
            self.checksum = zlib.crc32(buffer.getbuffer())


def hand_over(group: Group, newcomers: Sequence[int]) -> None:
    """Raises on a newcomer that did not get the state, and on a donor whose `save` raised."""
    handover = _Handover(group, newcomers)
    call = Call(b"the handover of state after activate_ranks", handover.run, [], tolerant=True)
    group.sequencer.submit(call, group.seconds, asynchronous=False).wait()
    if handover.error:
        raise handover.error
    if group.own_rank not in newcomers:
        return
    if handover.problem:
        raise DistributedError(f"rank {group.own_rank} did not get the job's state: {handover.problem}")
    if group.state and handover.data is not None:
        group.state[1](torch.load(io.BytesIO(handover.data.numpy().data), map_location="cpu", weights_only=True))
