"""A commit's state, sharded anew over a mesh. The planner of torch's distributed checkpoints says what goes where."""

import itertools
import pickle
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import tensor as dtensors
from torch.distributed.checkpoint.metadata import TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.device_mesh import DeviceMesh

from smalti.distributed.elastic import check
from smalti.distributed.errors import UsageError
from smalti.distributed.group import Group
from smalti.distributed.sharded.census import Census
from smalti.distributed.sharded.commits import Commit
from smalti.distributed.sharded.moves import share_object, swap_buckets
from smalti.distributed.sharded.snapshot import Entry, Manifest, Sharding


class _Read(NamedTuple):
    """A part of an entry, and where it goes."""

    entry: Entry
    part: tuple[slice, ...]
    target: Tensor


_Bucket = tuple[int, int]  # the old rank whose snapshot it is in, and its number there
_Reads = dict[_Bucket, list[_Read]]


def restore(group: Group, mesh: DeviceMesh, census: Census, last: Commit | None, device: torch.device) -> Any:
    """This rank's state, in new tensors. Snapshots are on `device`."""
    snapshots = last.snapshots if last else {}
    served = {
        origin: each.manifest for origin, each in snapshots.items() if census.holders[origin][0] == group.own_rank
    }
    texts = {
        key: text for each in share_object(group, b"sharing manifests", served).values() for key, text in each.items()
    }
    manifests = [pickle.loads(texts[origin]) for origin in range(len(texts))]
    forerunner = _forerunner(census, group.own_rank)
    tensors, reads = _plan(manifests, forerunner, mesh)
    wanted = [(origin, index) for origin, index in reads if origin not in snapshots]
    for origin, index in reads.keys() - wanted:
        _copy(reads[origin, index], snapshots[origin].buckets[index])
    for moves in _rounds(share_object(group, b"asking for buckets", wanted), census):
        sends, arrivals = {}, {}
        for (sender, receiver), (origin, index) in moves.items():
            if sender == group.own_rank:
                sends[receiver] = snapshots[origin].buckets[index]
            if receiver == group.own_rank:
                arrivals[sender] = origin, index
        sizes = {sender: manifests[origin].bucket_sizes[index] for sender, (origin, index) in arrivals.items()}
        longest = max(manifests[origin].bucket_sizes[index] for origin, index in moves.values())
        for sender, bucket in swap_buckets(group, device, sends, sizes, longest).items():
            _copy(reads[arrivals[sender]], bucket)
    check()
    return manifests[forerunner].unpack(tensors)


def _forerunner(census: Census, place: int) -> int:
    """The old rank from which a new one takes all that is not sharded."""
    old, rank = census.old_ranks, census.ranks[place]
    if len(old) != len(census.ranks) and rank in old:
        return old.index(rank)
    return place % len(old)


def _plan(manifests: list[Manifest], forerunner: int, mesh: DeviceMesh) -> tuple[list[Tensor], _Reads]:
    """A tensor for each of the forerunner's entries, and what fills them."""
    sharded = [[entry for entry in manifest.entries if entry.sharding] for manifest in manifests]
    if len({tuple((entry.dtype, _sharding(entry).size) for entry in entries) for entries in sharded}) > 1:
        raise UsageError("the ranks' state dicts must have the same DTensors, in the same order")
    columns = zip(*sharded, strict=True)
    tensors: list[Tensor] = []
    reads: _Reads = defaultdict(list)
    for entry in manifests[forerunner].entries:
        if entry.sharding:
            size, placements = entry.sharding.size, entry.sharding.placements
            tensors.append(dtensors.empty(size, dtype=entry.dtype, device_mesh=mesh, placements=placements))
            for origin, read in _reads_of(tensors[-1], next(columns), forerunner):
                reads[origin, read.entry.bucket].append(read)
        else:
            tensors.append(torch.empty(entry.shape, dtype=entry.dtype, device=entry.device_type))
            reads[forerunner, entry.bucket].append(_Read(entry, (), tensors[-1]))
    return tensors, reads


def _reads_of(tensor: Any, entries: tuple[Entry, ...], forerunner: int) -> Iterator[tuple[int, _Read]]:
    """`entries` has each old rank's part of the DTensor."""
    is_replicated = all(placement.is_replicate() for placement in tensor.placements)
    origins = [forerunner] if is_replicated else [each for each, entry in enumerate(entries) if all(entry.shape)]
    chunks = [_sharding(entries[origin]).chunk for origin in origins]
    metadata = TensorStorageMetadata(TensorProperties(tensor.dtype), tensor.shape, chunks)
    for item in create_read_items_for_chunk_list("", metadata, tensor.__create_chunk_list__()):
        assert item.storage_index.index is not None
        origin = origins[item.storage_index.index]
        target = tensor.to_local()[_slices(item.dest_offsets, item.lengths)]
        yield origin, _Read(entries[origin], _slices(item.storage_offsets, item.lengths), target)


def _rounds(wishes: dict[int, list[_Bucket]], census: Census) -> Iterator[dict[tuple[int, int], _Bucket]]:
    """In each, at most one bucket goes from a sender to a receiver."""
    queues = defaultdict(list)
    for receiver, buckets in wishes.items():
        for bucket in buckets:
            queues[census.holders[bucket[0]][0], receiver].append(bucket)
    for row in itertools.zip_longest(*queues.values()):
        yield {ends: bucket for ends, bucket in zip(queues, row, strict=True) if bucket}


def _copy(reads: list[_Read], bucket: Tensor) -> None:
    for entry, part, target in reads:
        target.copy_(entry.within(bucket.view(entry.dtype))[part])


def _slices(offsets: torch.Size, lengths: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + length) for offset, length in zip(offsets, lengths, strict=True))


def _sharding(entry: Entry) -> Sharding:
    assert entry.sharding
    return entry.sharding
