"""What a kernel knows of its group: four words on its device, which a `T.Group` parameter takes."""

import math
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from smalti.distributed.elastic import AnyGroup
from smalti.distributed.errors import CollectiveTimeout, UsageError, name_ranks
from smalti.distributed.group import Group, find_group
from smalti.runtime.devices import CPU, Device

AnyDevice = torch.device | Device | str | None  # None is torch's default device

MOST_RANKS = 64
_RANK, _ACTIVE, _LATE, _PATIENCE = range(4)  # as in language/peers.py
_DEFAULT_SECONDS = 10.0
_POLLS_A_SECOND = 1e6  # the back ends share no clock, so a wait counts its polls


@dataclass
class _Words:
    tensor: Tensor
    written: dict[int, int]


_words: weakref.WeakKeyDictionary[Group, dict[Device, _Words]] = weakref.WeakKeyDictionary()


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
    `timeout` sets the seconds after which waits give up from now on, roughly.
    """
    found, place = find_group(group), device_of(device)
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if found.getSize() > MOST_RANKS:
        raise UsageError(f"a kernel's group has at most {MOST_RANKS} ranks, not {found.getSize()}")
    known = _words.setdefault(found, {})
    if place not in known:
        with torch.inference_mode(False):
            known[place] = _Words(torch.tensor([0] * 4, device=str(place)), {})
        timeout = timeout or _DEFAULT_SECONDS
    words, mask = known[place], sum(1 << rank for rank in found.sequencer.active_ranks())
    wanted = {_RANK: found.own_rank, _ACTIVE: mask - (mask >> 63 << 64)}
    if timeout:
        wanted[_PATIENCE] = math.ceil(timeout * _POLLS_A_SECOND)
    for at, value in wanted.items() - words.written.items():
        words.tensor[at].copy_(torch.tensor(value, device="cpu"))
        words.written[at] = value
    return words.tensor


def check_waits(group: AnyGroup = None) -> None:
    """Wait for this rank's kernels, and raise if any of their waits has given up since the last check."""
    late = 0
    for place, words in _words.get(find_group(group), {}).items():
        if place != CPU:
            torch.cuda.synchronize(place.index)
        if found := int(words.tensor[_LATE]):
            late |= found
            words.tensor[_LATE].copy_(torch.tensor(0, device="cpu"))
    if late:
        ranks = name_ranks(rank for rank in range(MOST_RANKS) if late >> rank & 1)
        raise CollectiveTimeout(f"a kernel gave up waiting for {ranks}, so results since the last check are partial")
