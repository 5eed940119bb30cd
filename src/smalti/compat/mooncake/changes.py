"""Activating and deactivating ranks at the request of any one."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from smalti.compat.mooncake.group import MooncakeGroup
from smalti.compat.mooncake.job import CHANGE
from smalti.distributed import rosters
from smalti.distributed.calls import Attempt, Call
from smalti.distributed.control.messages import Member, Seating, Summons
from smalti.distributed.errors import name_ranks
from smalti.distributed.tensors import mask_of, ranks_in

ADMISSION_SECONDS = 20.0
_PAUSE_SECONDS = 0.005
_LOCK_SECONDS = 0.05


def propose(group: MooncakeGroup, arrivals: Sequence[int] = (), departures: Sequence[int] = ()) -> str:
    """Gives the reason if the change is rejected. One that cannot be made yet is tried again, for a while."""
    sequencer, node = group.sequencer, group.job.node
    deadline = time.monotonic() + min(ADMISSION_SECONDS, group.seconds)
    sequencer.drain()
    if group.context:
        group.context.wait_for_collectives()
    while True:
        with sequencer.changing():
            node.check()
            coming = [rank for rank in arrivals if rank not in group.present_ranks()]
            going = [rank for rank in departures if rank in group.enrolled_ranks()]
            if not (coming or going):
                return ""
            if sequencer.dismissed or sequencer.roster.generation < 0:
                return f"rank {group.own_rank} is not active itself"
            if not set(group.present_ranks()) - set(going):
                return "that would leave no active rank"
            if absent := set(coming) - rosters.waiting_ranks(group).keys():
                obstacle = f"not in join_group: {name_ranks(absent)}"
            else:
                others = [member for member in sequencer.roster.members if member != node.me]
                node.mesh.send(others, Summons(sequencer.name, sequencer.sequence))
                if not (obstacle := take_part(group, None, coming, going)):
                    return ""
        if time.monotonic() > deadline:
            return obstacle
        time.sleep(_PAUSE_SECONDS)


def take_part(
    group: MooncakeGroup, overtaken: Call | None, arrivals: Sequence[int] = (), departures: Sequence[int] = ()
) -> str:
    """Make one change with all other ranks, out of all their wishes. Gives what has stood in the way of this rank's."""
    sequencer = group.sequencer
    rows: dict[int, list[int]] = {}
    ready: dict[int, tuple[Member, int]] = {}
    with sequencer.changing(), _holding_device(group, overtaken) as is_idle:

        def run(attempt: Attempt) -> None:
            rows.clear()
            ready.clear()
            rows.update(attempt.share([is_idle, mask_of(arrivals), mask_of(departures)]))
            ready.update(rosters.agree_on_waiting(group, attempt, list(range(len(sequencer.ranks)))))

        rosters.perform(group, Call(CHANGE, run, [], tolerant=True))
        sequencer.last_change = sequencer.sequence
        if busy := [rank for rank, row in rows.items() if not row[0]]:
            return f"{name_ranks(busy)} has queued calls on the GPU that the others have not made"
        wishes = [set(ranks_in(row[1])) for row in rows.values()]
        coming = {rank: ready[rank] for wish in wishes if wish <= ready.keys() for rank in wish}
        going = {rank for row in rows.values() for rank in ranks_in(row[2])} - coming.keys()
        if not rows.keys() - going:
            return "that would leave no active rank"
        _apply(group, list(rows), dict(sorted(coming.items())), going)
        return "" if set(arrivals) <= coming.keys() else f"not all ranks see {name_ranks(arrivals)} in join_group"


@contextlib.contextmanager
def _holding_device(group: MooncakeGroup, overtaken: Call | None) -> Iterator[bool]:
    """Gives whether the GPU's calls are at rest, and keeps them so. A queued call cannot take in another rank."""
    if not (context := group.context):
        yield True
    elif not context.lock.acquire(timeout=_LOCK_SECONDS):
        yield False
    else:
        try:
            is_reconnecting = overtaken and overtaken.drops and context.has_collectives
            yield context.is_idle() and not is_reconnecting
        finally:
            context.lock.release()


def _apply(group: MooncakeGroup, present: list[int], coming: rosters.Waiters, going: set[int]) -> None:
    sequencer, members = group.sequencer, group.sequencer.members_by_rank()
    if group.own_rank in going:
        sequencer.dismiss(sequencer.roster.generation)
    elif coming or going & members.keys():
        lost = members.keys() - set(present)
        kept = lost if sequencer.keeps_lost_ranks else set()
        sequencer.unaccepted = (sequencer.unaccepted | kept) - going
        newcomers = [member for member, _ in coming.values()]
        staying = [members[rank] for rank in present if rank not in going]
        roster = rosters.advance(group, [*staying, *newcomers], epochs=1 + bool(lost))
        if coming:
            group.job.node.mesh.send(newcomers, Seating(sequencer.name, tuple(sequencer.ranks)))
            rosters.welcome(group, roster, coming)
            rosters.connect_newcomers(group, list(coming))
        elif group.context:
            group.context.resume()
    else:
        sequencer.unaccepted -= going
    group.update_mask()


def join(group: MooncakeGroup) -> None:
    sequencer = group.sequencer
    sequencer.drain()
    with sequencer.changing():
        rosters.join(group, lambda _: group.update_mask())
        sequencer.last_change = sequencer.sequence
