"""Changing who is active in a group, under the names that Mooncake gives these functions."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist

from smalti.distributed import rosters
from smalti.distributed.calls import Attempt, Call
from smalti.distributed.control.messages import Dismissed
from smalti.distributed.errors import CollectiveTimeout, UsageError, name_ranks
from smalti.distributed.group import AnyGroup, find_group
from smalti.distributed.handover import hand_over
from smalti.distributed.operands import label
from smalti.distributed.untraced import untraced


@dataclass(frozen=True)
class Change:
    """The outcome of a request, the same on all ranks that made it. It is true if it was applied."""

    status: Literal["applied", "rejected"]
    new_epoch: int
    dropped_ranks: tuple[int, ...] = ()
    reject_reason: str = ""

    def __bool__(self) -> bool:
        return self.status == "applied"


@untraced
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


@untraced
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
    wanted = rosters.checked_ranks(found, ranks)
    answer: list[bool] = []

    def run(attempt: Attempt) -> None:
        ready = rosters.agree_on_waiting(found, attempt, wanted)
        answer.extend(rank in ready or rank in attempt.ranks for rank in wanted)

    rosters.perform(found, Call(label(f"get_peer_state({wanted})"), run, [], tolerant=True))
    return answer


def activate_ranks(group: AnyGroup, ranks: Iterable[int]) -> Change:
    """Admit ranks that wait in `join_group`, all or none, and hand them the state. All active ranks call this."""
    found = find_group(group)
    sequencer, wanted = found.sequencer, sorted(set(rosters.checked_ranks(found, ranks)))
    rosters.require_active(found)
    found.check(agreed_only=True)
    admitted: list[int] = []
    absent: list[int] = []

    def run(attempt: Attempt) -> None:
        ready = rosters.agree_on_waiting(found, attempt, wanted)
        absent.extend(rank for rank in wanted if rank not in ready and rank not in attempt.ranks)
        if absent or not ready:
            return
        admitted.extend(ready)
        staying = [member for member in sequencer.roster.members if sequencer.rank_of(member) not in ready]
        rosters.welcome(found, rosters.advance(found, [*staying, *(member for member, _ in ready.values())]), ready)

    rosters.perform(found, Call(label(f"activate_ranks({wanted})"), run, [], tolerant=True))
    if absent:
        return Change("rejected", sequencer.roster.epoch, reject_reason=f"not in join_group: {name_ranks(absent)}")
    if admitted:
        rosters.connect_newcomers(found, admitted)
        hand_over(found, admitted)
    return Change("applied", sequencer.roster.epoch)


def deactivate_ranks(group: AnyGroup, ranks: Iterable[int]) -> Change:
    """Go on without these ranks, dead or alive, and accept their loss. All other ranks call this, and these may."""
    found = find_group(group)
    sequencer, node, wanted = found.sequencer, found.job.node, sorted(set(rosters.checked_ranks(found, ranks)))
    rosters.require_active(found)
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
            roster = rosters.advance(found, [member for member in before.members if member not in leaving])
            node.mesh.send(leaving, Dismissed(sequencer.name, roster.generation))

    rosters.perform(found, Call(label(f"deactivate_ranks({wanted})"), run, [], tolerant=True, without=dropped))
    accepted = sequencer.unaccepted & set(wanted)
    sequencer.unaccepted -= accepted
    if (leaving or accepted) and found.context:
        found.context.resume()
    return Change("applied", sequencer.roster.epoch, dropped)


def join_group(group: AnyGroup = None) -> None:
    """Wait until the active ranks activate this one, and load their state. If that fails, it leaves the job."""
    found = find_group(group)
    found.sequencer.drain()
    rosters.join(found, lambda newcomers: hand_over(found, newcomers))
