"""Making a step's state safe: each rank keeps its own snapshot, and copies of some other ranks'.

The last commit stays whole until the next has been agreed on, so a rank may die at any moment. That is why a rank needs
its own snapshot too: the optimiser has changed the live state by then.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from smalti.distributed.elastic import check
from smalti.distributed.group import Group
from smalti.distributed.sharded.moves import swap_buckets, swap_objects
from smalti.distributed.sharded.snapshot import Capture, Snapshot


@dataclass
class Commit:
    """`ranks` has the job's rank for each of the mesh's. `snapshots` are by the mesh's rank that they came from."""

    step: int
    ranks: tuple[int, ...]
    snapshots: dict[int, Snapshot]

    @property
    def size(self) -> int:
        return sum(len(bucket) for snapshot in self.snapshots.values() for bucket in snapshot.buckets)


def place_copies(hosts: Sequence[str], copies: int) -> list[list[int]]:
    """For each rank, those that keep a copy of its snapshot: on as many hosts as can be, and then evenly."""
    size, load = len(hosts), Counter[int]()
    keepers: list[list[int]] = [[] for _ in hosts]
    for _ in range(min(copies, size - 1)):
        for rank, chosen in enumerate(keepers):
            used = Counter(hosts[each] for each in (rank, *chosen))
            ring = [(rank + distance) % size for distance in range(1, size)]
            keeper = min(
                (each for each in ring if each not in chosen), key=lambda each: (used[hosts[each]], load[each])
            )
            chosen.append(keeper)
            load[keeper] += 1
    return keepers


class Committer:
    """For the ranks of one mesh, whose `group` it is. Snapshots are kept on `device`."""

    def __init__(self, group: Group, ranks: Sequence[int], copies: int, device: torch.device) -> None:
        self._group, self._ranks, self._device = group, tuple(ranks), device
        hosts = {member.rank: member.host for member in group.job.world.roster.members}
        self._keepers = place_copies([hosts[rank] for rank in ranks], copies)[group.own_rank]

    def commit(self, step: int, capture: Capture, last: Commit | None, has_news: bool) -> tuple[Commit, bool]:
        """The new commit, and whether all ranks have news. If this raises, it does on all, and `last` is untouched."""
        group = self._group
        check()
        offer = {rank: (rank in self._keepers, capture.bucket_sizes) for rank in range(group.size())}
        offers = swap_objects(group, f"committing step {step}".encode(), offer)
        kept: dict[int, list[Tensor]] = {rank: [] for rank, (is_keeper, _) in offers.items() if is_keeper}
        for index in range(max(len(sizes) for _, sizes in offers.values()) if self._keepers else 0):
            has_bucket = index < len(capture.bucket_sizes)
            sends = dict.fromkeys(self._keepers, capture.pack(index, self._device)) if has_bucket else {}
            receives = {rank: offers[rank][1][index] for rank in kept if index < len(offers[rank][1])}
            longest = max(sizes[index] for _, sizes in offers.values() if index < len(sizes))
            for rank, bucket in swap_buckets(group, self._device, sends, receives, longest).items():
                kept[rank].append(bucket)
        manifest = capture.manifest()  # while a GPU moves the buckets
        check()
        ending = {rank: (manifest if rank in self._keepers else b"", has_news) for rank in range(group.size())}
        endings = swap_objects(group, f"finishing step {step}".encode(), ending)
        snapshots = {rank: Snapshot(endings[rank][0], buckets) for rank, buckets in kept.items()}
        snapshots[group.own_rank] = Snapshot(manifest, self._own_buckets(capture, last))
        return Commit(step, self._ranks, snapshots), all(news for _, news in endings.values())

    def _own_buckets(self, capture: Capture, last: Commit | None) -> list[Tensor]:
        """They are packed again, in place of the last ones, since keeping what was sent would take that much more."""
        old = last.snapshots.get(self._group.own_rank) if last else None
        spares = dict(enumerate(old.buckets if old else ()))
        if last:
            last.snapshots.clear()
        return [capture.pack(index, self._device, spares.get(index)) for index in range(len(capture.bucket_sizes))]
