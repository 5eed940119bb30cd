"""The steps by which a group's active ranks change. All active ranks take each at the same point of their calls."""

import itertools
import operator
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch.distributed as dist

from smalti.distributed.calls import Attempt, Call
from smalti.distributed.control.messages import Member, Roster, Welcome
from smalti.distributed.errors import CollectiveTimeout, DistributedError, UsageError, name_ranks
from smalti.distributed.group import Group

Waiters = Mapping[int, tuple[Member, int]]  # by rank, with their tickets
_tickets = itertools.count(1)


def checked_ranks(group: Group, ranks: Iterable[int]) -> list[int]:
    try:
        numbers = list(map(operator.index, ranks))
    except TypeError:
        raise UsageError(f"ranks must be a list of whole numbers, not {ranks!r}") from None
    limit = len(group.sequencer.ranks)
    if wrong := [rank for rank in numbers if not 0 <= rank < limit]:
        raise UsageError(f"the group has room for ranks 0 to {limit - 1} (max_ranks), not for {name_ranks(wrong)}")
    return numbers


def require_active(group: Group) -> None:
    if group.sequencer.roster.generation < 0:
        raise UsageError(f"rank {group.own_rank} is not active yet: call join_group first")


def perform(group: Group, call: Call) -> None:
    group.sequencer.submit(call, group.seconds, asynchronous=False).wait()


def _share_losses(group: Group) -> None:
    """After an activation, the newcomers learn which losses are neither accepted nor made good."""
    sequencer, rows = group.sequencer, {}
    own = [rank in sequencer.unaccepted for rank in range(len(sequencer.ranks))]
    perform(group, Call(b"sharing the losses", lambda attempt: rows.update(attempt.share(own)), [], tolerant=True))
    lost = {rank for row in rows.values() for rank, is_lost in enumerate(row) if is_lost}
    sequencer.unaccepted = frozenset(lost - set(sequencer.active_ranks()))


def _connect_gpus(group: Group, newcomers: list[int]) -> None:
    """At once if the old ranks use GPUs, since the next thing that they do may be to replay a graph."""
    rank, context, sequencer = group.own_rank, group.context, group.sequencer
    sequencer.admissions.update(dict.fromkeys(newcomers, sequencer.roster.generation))

    def channels_of(other: int) -> list[tuple[int, int]]:
        return [ends for each in newcomers for ends in ((other, each), (each, other))]

    lasting = context.channels.lasting() if context and rank not in newcomers else []
    uses_gpu = bool(context and context.has_collectives and rank not in newcomers)
    own = [uses_gpu, *(ends in lasting for ends in channels_of(rank))]
    rows: dict[int, list[int]] = {}
    call = Call(b"asking who uses a GPU", lambda attempt: rows.update(attempt.share(own)), [], tolerant=True)
    perform(group, call)
    wanted = [
        ends
        for other, row in rows.items()
        for ends, lasts in zip(channels_of(other), row[1:], strict=True)
        if lasts and rank in ends
    ]
    has_collectives = any(row[0] for row in rows.values())
    if context or wanted or has_collectives:
        context = context or group.context_on(group.job.devices.current())
        context.follow(newcomers)
        context.channels.admit(newcomers, wanted, group.seconds)
        if has_collectives:
            context.renew(group.seconds, afresh=rank in newcomers)


def waiting_ranks(group: Group) -> Waiters:
    """Those that this rank sees waiting in `join_group`."""
    job, sequencer = group.job, group.sequencer
    with job.node.changed:
        return {
            sequencer.rank_of(member): (member, ticket)
            for (name, member), ticket in job.waiting.items()
            if name == sequencer.name and ticket and job.node.is_present(member) and member.rank in sequencer.ranks
        }


def agree_on_waiting(group: Group, attempt: Attempt, ranks: list[int]) -> Waiters:
    """Those of `ranks` that all active ranks see waiting, with their tickets."""
    seen = waiting_ranks(group)
    marks = [hash((int(seen[rank][0].incarnation, 16), seen[rank][1])) | 1 if rank in seen else 0 for rank in ranks]
    rows = attempt.share(marks).values()
    agreed = [rank for index, rank in enumerate(ranks) if marks[index] and len({row[index] for row in rows}) == 1]
    return {rank: seen[rank] for rank in sorted(agreed) if rank not in attempt.ranks}


def advance(group: Group, members: list[Member], epochs: int = 1) -> Roster:
    sequencer, old = group.sequencer, group.sequencer.roster
    size = max(old.size, 1 + max(map(sequencer.rank_of, members)))
    roster = replace(
        old, members=tuple(sorted(members)), size=size, epoch=old.epoch + epochs, generation=old.generation + 1
    )
    adopt(group, roster, sequencer.sequence)
    return roster


def adopt(group: Group, roster: Roster, sequence: int) -> None:
    job, sequencer = group.job, group.sequencer
    with job.node.changed:
        for member in roster.members:
            if member not in sequencer.roster.members:
                job.waiting.pop((sequencer.name, member), None)
        job.enter(sequencer, roster, sequence)
    known = dist.distributed_c10d._world.pg_group_ranks.get(group)  # torch notes a group's ranks once, at the start
    if known is not None and getattr(dist.group.WORLD, "job", None) is job:
        known.update({each: rank for rank, each in enumerate(sequencer.ranks[: roster.size]) if each >= 0})


def welcome(group: Group, roster: Roster, ready: Waiters) -> None:
    """Every rank tells the newcomers, so it takes only one survivor."""
    sequencer, newcomers = group.sequencer, tuple(member for member, _ in ready.values())
    for member, ticket in ready.values():
        group.job.node.mesh.send([member], Welcome(sequencer.name, ticket, roster, newcomers, sequencer.sequence))


def connect_newcomers(group: Group, newcomers: list[int]) -> None:
    """The first calls that old and new ranks make together."""
    _share_losses(group)
    _connect_gpus(group, newcomers)


def join(group: Group, settle_in: Callable[[list[int]], None]) -> None:
    """Wait for a welcome, and call `settle_in` with all newcomers. If any of that fails, this rank leaves the job."""
    job, sequencer = group.job, group.sequencer
    if sequencer.roster.generation >= 0 and not sequencer.dismissed:
        raise UsageError(f"rank {group.own_rank} is active already: only a joiner or a deactivated rank can join")
    key = sequencer.name, next(_tickets)
    try:
        job.announce(*key)
        if not job.node.wait_for(lambda: key in job.welcomes, time.monotonic() + group.seconds):
            raise CollectiveTimeout(f"nobody called activate_ranks for rank {group.own_rank} in {group.seconds:g} s")
        job.announce(sequencer.name, 0)
        welcomed = job.welcomes.pop(key)
        sequencer.unaccepted = frozenset()
        adopt(group, welcomed.roster, welcomed.sequence)
        newcomers = sorted(map(sequencer.rank_of, welcomed.newcomers))
        connect_newcomers(group, newcomers)
        settle_in(newcomers)
    except BaseException as error:
        reason = f"rank {job.node.me.rank} left the job, as it failed to join: {error}"
        job.node.leave(DistributedError(reason), "stopped")
        raise
