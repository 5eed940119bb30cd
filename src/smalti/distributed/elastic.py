"""Changing who is active in a group, under the names that Mooncake gives these functions."""

import itertools
import operator
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.distributed as dist

from smalti.distributed.calls import Attempt, Call
from smalti.distributed.control.messages import Dismissed, Member, Roster, Welcome
from smalti.distributed.errors import CollectiveTimeout, DistributedError, UsageError, name_ranks
from smalti.distributed.group import AnyGroup, Group, find_group
from smalti.distributed.handover import hand_over
from smalti.distributed.operands import label

_tickets = itertools.count(1)


@dataclass(frozen=True)
class Change:
    """The outcome of a request, the same on all ranks that made it. It is true if it was applied."""

    status: Literal["applied", "rejected"]
    new_epoch: int
    dropped_ranks: tuple[int, ...] = ()
    reject_reason: str = ""

    def __bool__(self) -> bool:
        return self.status == "applied"


def get_active_ranks(group: AnyGroup = None) -> torch.Tensor:
    """For each rank that the group can have, 1 if it is active and else 0, as of the last collective that finished."""
    sequencer = find_group(group).sequencer
    mask = torch.zeros(len(sequencer.ranks), dtype=torch.int32, device="cpu")
    mask[sequencer.active_ranks()] = 1
    if sequencer.dismissed:
        mask[sequencer.rank_of(sequencer.node.me)] = 0
    return mask


def get_current_epoch(group: AnyGroup = None) -> int:
    """How often the group's active ranks have changed, as of the last collective that finished."""
    return find_group(group).sequencer.roster.epoch


def get_addresses(group: AnyGroup = None) -> list[str]:
    """Where the live ranks of the group's job listen: seeds for a joiner, or an address for `smalti group status`."""
    view = find_group(group).job.node.view
    return [member.address for member in view.members] if view else []


def check(group: AnyGroup = None) -> None:
    """Wait for the group's calls on the GPU, and raise if one has failed. All active ranks call this.

    The default group answers for all groups.
    """
    found = find_group(group)
    if found.context:
        found.context.is_checked_by_program = True
    found.job.devices.check_all(found.context) if found is dist.group.WORLD else found.check()


def register_state(save: Callable[[], Any], load: Callable[[Any], object], group: AnyGroup = None) -> None:
    """When ranks are activated, one of the old ones calls `save`, and the new ones call `load` with its result.

    That may hold whatever `torch.load` reads with `weights_only=True`: tensors, numbers, strings and containers.
    """
    if not callable(save) or not callable(load):
        raise UsageError("register_state takes two functions: one that returns the state, and one that loads it")
    find_group(group).state = save, load


def get_peer_state(group: AnyGroup, ranks: Iterable[int]) -> list[bool]:
    """For each rank, whether it is alive and either active or waiting in `join_group`. All active ranks call this."""
    found = find_group(group)
    wanted = _checked(found, ranks)
    answer: list[bool] = []

    def run(attempt: Attempt) -> None:
        ready = _agree_on_waiting(found, attempt, wanted)
        answer.extend(rank in ready or rank in attempt.ranks for rank in wanted)

    _perform(found, Call(label(f"get_peer_state({wanted})"), run, [], tolerant=True))
    return answer


def activate_ranks(group: AnyGroup, ranks: Iterable[int]) -> Change:
    """Admit ranks that wait in `join_group`, all or none, and hand them the state. All active ranks call this."""
    found = find_group(group)
    sequencer, wanted = found.sequencer, sorted(set(_checked(found, ranks)))
    _require_active(found)
    found.check(agreed_only=True)
    admitted: list[int] = []
    absent: list[int] = []

    def run(attempt: Attempt) -> None:
        ready = _agree_on_waiting(found, attempt, wanted)
        absent.extend(rank for rank in wanted if rank not in ready and rank not in attempt.ranks)
        if absent or not ready:
            return
        admitted.extend(ready)
        newcomers = tuple(member for member, _ in ready.values())
        staying = [member for member in sequencer.roster.members if sequencer.rank_of(member) not in ready]
        roster = _advance(found, [*staying, *newcomers])
        for member, ticket in ready.values():  # every rank tells them, so it takes only one survivor
            found.job.node.mesh.send([member], Welcome(sequencer.name, ticket, roster, newcomers, attempt.sequence))

    _perform(found, Call(label(f"activate_ranks({wanted})"), run, [], tolerant=True))
    if absent:
        return Change("rejected", sequencer.roster.epoch, reject_reason=f"not in join_group: {name_ranks(absent)}")
    if admitted:
        _share_losses(found)
        _connect_gpus(found, admitted)
        hand_over(found, admitted)
    return Change("applied", sequencer.roster.epoch)


def deactivate_ranks(group: AnyGroup, ranks: Iterable[int]) -> Change:
    """Go on without these ranks, dead or alive, and accept their loss. All other ranks call this, and these may."""
    found = find_group(group)
    sequencer, node, wanted = found.sequencer, found.job.node, sorted(set(_checked(found, ranks)))
    _require_active(found)
    sequencer.drain()
    before = sequencer.roster
    leaving = [member for member in before.members if sequencer.rank_of(member) in wanted]
    dropped = tuple(sorted(map(sequencer.rank_of, leaving)))
    if len(leaving) == len(before.members):
        return Change("rejected", before.epoch, reject_reason="that would leave no active rank")
    if found.own_rank in wanted:
        if not node.wait_for(lambda: sequencer.dismissed, time.monotonic() + found.seconds):
            raise CollectiveTimeout(f"the other ranks did not call deactivate_ranks({wanted}) in {found.seconds:g} s")
        return Change("applied", before.epoch + 1, dropped)

    def run(attempt: Attempt) -> None:
        attempt.barrier()
        if leaving:
            roster = _advance(found, [member for member in before.members if member not in leaving])
            node.mesh.send(leaving, Dismissed(sequencer.name, roster.generation))

    _perform(found, Call(label(f"deactivate_ranks({wanted})"), run, [], tolerant=True, without=dropped))
    accepted = sequencer.unaccepted & set(wanted)
    sequencer.unaccepted -= accepted
    if (leaving or accepted) and found.context:
        found.context.resume()
    return Change("applied", sequencer.roster.epoch, dropped)


def join_group(group: AnyGroup = None) -> None:
    """Wait until the active ranks activate this one, and load their state. If that fails, it leaves the job."""
    found = find_group(group)
    job, sequencer = found.job, found.sequencer
    if sequencer.roster.generation >= 0 and not sequencer.dismissed:
        raise UsageError(f"rank {found.own_rank} is active already: only a joiner or a deactivated rank can join")
    sequencer.drain()
    key = sequencer.name, next(_tickets)
    try:
        job.announce(*key)
        if not job.node.wait_for(lambda: key in job.welcomes, time.monotonic() + found.seconds):
            raise CollectiveTimeout(f"nobody called activate_ranks for rank {found.own_rank} in {found.seconds:g} s")
        job.announce(sequencer.name, 0)
        welcome = job.welcomes.pop(key)
        sequencer.unaccepted = frozenset()
        _adopt(found, welcome.roster, welcome.sequence)
        newcomers = sorted(map(sequencer.rank_of, welcome.newcomers))
        _share_losses(found)
        _connect_gpus(found, newcomers)
        hand_over(found, newcomers)
    except BaseException as error:
        job.node.leave(
            DistributedError(f"rank {job.node.me.rank} left the job, as it failed to join: {error}"), "stopped"
        )
        raise


def _checked(group: Group, ranks: Iterable[int]) -> list[int]:
    try:
        numbers = list(map(operator.index, ranks))
    except TypeError:
        raise UsageError(f"ranks must be a list of whole numbers, not {ranks!r}") from None
    limit = len(group.sequencer.ranks)
    if wrong := [rank for rank in numbers if not 0 <= rank < limit]:
        raise UsageError(f"the group has room for ranks 0 to {limit - 1} (max_ranks), not for {name_ranks(wrong)}")
    return numbers


def _require_active(group: Group) -> None:
    if group.sequencer.roster.generation < 0:
        raise UsageError(f"rank {group.own_rank} is not active yet: call join_group first")


def _perform(group: Group, call: Call) -> None:
    group.sequencer.submit(call, group.seconds, asynchronous=False).wait()


def _share_losses(group: Group) -> None:
    """After an activation, the newcomers learn which losses are neither accepted nor made good."""
    sequencer, rows = group.sequencer, {}
    own = [rank in sequencer.unaccepted for rank in range(len(sequencer.ranks))]
    _perform(group, Call(b"sharing the losses", lambda attempt: rows.update(attempt.share(own)), [], tolerant=True))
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
    _perform(group, call)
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


def _agree_on_waiting(group: Group, attempt: Attempt, ranks: list[int]) -> dict[int, tuple[Member, int]]:
    """Those of `ranks` that all active ranks see waiting, with their tickets."""
    job, sequencer = group.job, group.sequencer
    with job.node.changed:
        seen = {
            sequencer.rank_of(member): (member, ticket)
            for (name, member), ticket in job.waiting.items()
            if name == sequencer.name and ticket and job.node.is_present(member)
        }
    marks = [hash((int(seen[rank][0].incarnation, 16), seen[rank][1])) | 1 if rank in seen else 0 for rank in ranks]
    rows = attempt.share(marks).values()
    agreed = [rank for index, rank in enumerate(ranks) if marks[index] and len({row[index] for row in rows}) == 1]
    return {rank: seen[rank] for rank in sorted(agreed) if rank not in attempt.ranks}


def _advance(group: Group, members: list[Member]) -> Roster:
    sequencer, old = group.sequencer, group.sequencer.roster
    size = max(old.size, 1 + max(map(sequencer.rank_of, members)))
    roster = replace(old, members=tuple(sorted(members)), size=size, epoch=old.epoch + 1, generation=old.generation + 1)
    _adopt(group, roster, sequencer.sequence)
    return roster


def _adopt(group: Group, roster: Roster, sequence: int) -> None:
    job, sequencer = group.job, group.sequencer
    with job.node.changed:
        for member in roster.members:
            if member not in sequencer.roster.members:
                job.waiting.pop((sequencer.name, member), None)
        job.enter(sequencer, roster, sequence)
    if group is dist.group.WORLD:  # torch notes the world's ranks once, at the start
        dist.distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(roster.size)}
