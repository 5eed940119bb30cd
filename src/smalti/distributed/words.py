"""What a kernel knows of its group: four words on its device, which a `T.Group` parameter takes."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from smalti.distributed.errors import CollectiveTimeout, UsageError, name_ranks
from smalti.distributed.group import AnyGroup, find_group
from smalti.distributed.job import Job
from smalti.runtime.devices import CPU, Device

AnyDevice = torch.device | Device | str | None  # None is torch's default device

MOST_RANKS = 64
_RANK, _ACTIVE, _LATE, _PATIENCE = range(4)  # as in language/peers.py
_DEFAULT_SECONDS = 10.0


@dataclass
class _Words:
    tensor: Tensor
    ranks: Sequence[int]  # in the job, of each of the group's
    written: dict[int, int] = field(default_factory=dict)


@dataclass
class _Waits:
    """A job's words, by group and device. They outlive their group, since a check must still see what they hold."""

    words: dict[tuple[str, Device], _Words] = field(default_factory=dict)
    seconds: float = _DEFAULT_SECONDS


_waits: weakref.WeakKeyDictionary[Job, _Waits] = weakref.WeakKeyDictionary()


def device_of(device: AnyDevice) -> Device:
    if isinstance(device, Device):
        return device
    place = torch.get_default_device() if device is None else torch.device(device)
    if place.type not in ("cpu", "cuda"):
        raise UsageError(f"peers' memory is on the CPU or on a GPU, not on {place}")
    if place.type == "cpu":
        return CPU
    return Device("cuda", torch.cuda.current_device() if place.index is None else place.index)


def group_state(group: AnyGroup = None, device: AnyDevice = None, timeout: float | None = None) -> Tensor:
    """The group's words on a device, brought up to date on the current stream.

    It is always the same tensor, so a captured graph sees the ranks that were active at the latest call of this.
    `timeout` sets the seconds after which waits give up, roughly, for this and later calls on any group.
    """
    found, place = find_group(group), device_of(device)
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if found.getSize() > MOST_RANKS:
        raise UsageError(f"a kernel's group has at most {MOST_RANKS} ranks, not {found.getSize()}")
    waits, sequencer = _waits.setdefault(found.job, _Waits()), found.sequencer
    waits.seconds = timeout or waits.seconds
    if (key := (sequencer.name, place)) not in waits.words:
        with torch.inference_mode(False):
            waits.words[key] = _Words(torch.tensor([0] * 4, device=str(place)), sequencer.ranks)
    words, mask = waits.words[key], sum(1 << rank for rank in sequencer.active_ranks())
    patience = math.ceil(waits.seconds * 1e6)
    wanted = {_RANK: found.own_rank, _ACTIVE: mask - (mask >> 63 << 64), _PATIENCE: patience}
    for at, value in wanted.items() - words.written.items():
        words.tensor[at].copy_(torch.tensor(value, device="cpu"))
        words.written[at] = value
    return words.tensor


def check_waits() -> None:
    """Wait for this rank's kernels, and raise if a wait in any group has given up since the last check."""
    late = set()
    for waits in list(_waits.values()):
        for (_, place), words in list(waits.words.items()):
            if place != CPU:
                torch.cuda.synchronize(place.index)
            if mask := int(words.tensor[_LATE]):
                late |= {rank for at, rank in enumerate(words.ranks[:MOST_RANKS]) if mask >> at & 1}
                words.tensor[_LATE].copy_(torch.tensor(0, device="cpu"))
    if late:
        problem = f"a kernel gave up waiting for {name_ranks(late)}"
        raise CollectiveTimeout(f"{problem}, so results since the last check are partial")
