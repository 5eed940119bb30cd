"""One rank's state dicts, as a manifest for the host and as buckets of bytes that hold the tensors."""

import io
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from smalti.distributed.errors import UsageError
from smalti.distributed.operands import densified

_ALIGNMENT = 16
_BATCHED_TYPES = torch.float32, torch.bfloat16, torch.float16  # torch's batched copy lacks some of the others
_INLINE_BYTES = 16 << 10  # plain tensors on the CPU up to this size, such as an optimiser's counts, are in the manifest


class Sharding(NamedTuple):
    """A DTensor's whole size and placements, and the part that one rank has."""

    size: torch.Size
    placements: tuple[Placement, ...]
    chunk: ChunkStorageMetadata


class Entry(NamedTuple):
    """A tensor, or a DTensor's local one, and where its bytes are."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    device_type: str
    sharding: Sharding | None
    bucket: int
    start: int

    def within(self, bucket: Tensor) -> Tensor:
        """`bucket` is viewed as this entry's dtype."""
        return bucket.as_strided(self.shape, _dense_strides(self.shape), self.start // self.dtype.itemsize)


class Manifest(NamedTuple):
    """`structure` is the pickled state, in which each tensor is a number in `entries`, or else small and spelt out."""

    structure: bytes
    entries: list[Entry]
    bucket_sizes: list[int]

    def unpack(self, tensors: Sequence[Tensor]) -> Any:
        """The state, given a tensor for each entry."""
        return _Unpickler(self.structure, tensors).load()


@dataclass
class Snapshot:
    """Only a restore reads the manifest, so it stays pickled."""

    manifest: bytes
    buckets: list[Tensor]


class Capture:
    """A live state that is about to become a snapshot. `shardings` is a cache that lasts as long as the mesh.

    A tensor of more than `bucket_bytes` has a bucket to itself.
    """

    def __init__(self, state: object, mesh: DeviceMesh, shardings: dict[object, Sharding], bucket_bytes: int) -> None:
        self._mesh, self._shardings, self._bucket_bytes = mesh, shardings, bucket_bytes
        self._entries: list[Entry] = []
        self._contents: list[list[tuple[Entry, Tensor]]] = []  # by bucket
        self._packed: dict[object, Entry] = {}
        self.bucket_sizes: list[int] = []
        _Pickler(structure := io.BytesIO(), self._stand_in).dump(state)
        self._structure = structure.getvalue()

    def manifest(self) -> bytes:
        return pickle.dumps(Manifest(self._structure, self._entries, self.bucket_sizes))

    def pack(self, index: int, device: torch.device, spare: Tensor | None = None) -> Tensor:
        """One bucket, in `spare` if that fits."""
        size = self.bucket_sizes[index]
        bucket = spare if spare is not None and len(spare) == size else new_bucket(size, device)
        for dtype in {entry.dtype for entry, _ in self._contents[index]}:
            typed = bucket.view(dtype)
            contents = [(entry, each) for entry, each in self._contents[index] if entry.dtype == dtype and each.numel()]
            _copy_all([entry.within(typed) for entry, _ in contents], [tensor for _, tensor in contents])
        return bucket

    def _stand_in(self, tensor: Tensor) -> object:
        if isinstance(tensor, DTensor):
            return self._add(tensor._local_tensor, self._sharding_of(tensor))
        if tensor.layout is not torch.strided or tensor.is_meta:
            raise UsageError(f"the state has a tensor that is not dense or has no memory: {tensor!r}")
        if tensor.is_cpu and 0 < tensor.nbytes <= _INLINE_BYTES:
            return tensor.dtype, tuple(tensor.shape), densified(tensor).view(-1).view(torch.uint8).numpy().tobytes()
        return self._add(tensor, None)

    def _sharding_of(self, tensor: DTensor) -> Sharding:
        if (sharding := self._shardings.get(tensor._spec)) is None:
            if tensor.device_mesh != self._mesh:
                raise UsageError(
                    f"a protected state must be sharded over the mesh that `build` is given, {self._mesh}, "
                    f"and not over {tensor.device_mesh}"
                )
            if any(placement.is_partial() for placement in tensor.placements):
                raise UsageError(
                    f"the state has a DTensor of shape {list(tensor.shape)} that holds partial sums, which cannot be "
                    "sharded anew: keep tensor.redistribute(placements=[Replicate()]) instead"
                )
            (chunk,) = tensor.__create_chunk_list__()  # type: ignore[no-untyped-call]
            sharding = self._shardings[tensor._spec] = Sharding(tensor.shape, tuple(tensor.placements), chunk)
        return sharding

    def _add(self, tensor: Tensor, sharding: Sharding | None) -> int:
        """Tied weights are packed once."""
        dtype, shape = tensor.dtype, tuple(tensor.shape)
        identity = tensor.data_ptr() or id(tensor), dtype, shape, tensor.stride(), id(sharding)
        if (entry := self._packed.get(identity)) is None:
            size = -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
            if not self.bucket_sizes or 0 < self.bucket_sizes[-1] > self._bucket_bytes - size:
                self.bucket_sizes.append(0)
                self._contents.append([])
            place = len(self.bucket_sizes) - 1, self.bucket_sizes[-1]
            entry = self._packed[identity] = Entry(dtype, shape, tensor.device.type, sharding, *place)
            self._contents[-1].append((entry, tensor))
            self.bucket_sizes[-1] += size
        self._entries.append(entry)
        return len(self._entries) - 1


@torch.no_grad()
def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Of one dtype. A launch for each would take a GPU's host longer than the copies take."""
    if targets and targets[0].dtype in _BATCHED_TYPES:
        torch._foreach_copy_(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


@lru_cache(maxsize=1024)
def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def new_bucket(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, stand_in: Callable[[Tensor], object]) -> None:
        super().__init__(file)
        self._stand_in = stand_in

    def persistent_id(self, value: object) -> object:
        return self._stand_in(value) if isinstance(value, Tensor) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, structure: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(structure))
        self._tensors = tensors

    def persistent_load(self, stand_in: Any) -> Tensor:
        if isinstance(stand_in, int):
            return self._tensors[stand_in]
        dtype, shape, data = stand_in
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).view(dtype).view(shape).clone()
