"""The transport of ranks on several hosts: shared memory within each host, and an engine between them.

A step has four parts. The ranks compare their tags. They move the data into scratch memory. Each tells all others
that it now holds its result. A rank that has heard that from all writes its targets. If the view ends first, the next
view says whether all survivors hold the result: then they all write it, and otherwise none does.

Each rank has a delegate on every other host, so that data that a whole host needs crosses the network once.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from smalti.distributed._native import combine
from smalti.distributed.control.messages import Member
from smalti.distributed.control.node import Interrupted, Lease
from smalti.distributed.data.scratch import Scratch, carve, new_bytes, round_up
from smalti.distributed.data.shared import COPY, failure, open_segment, spans
from smalti.distributed.data.transport import LABEL_BYTES, CallTag, Differ, Reduction

_HEADER = struct.Struct(f"Q{LABEL_BYTES + 1}p")
_ONE_STEP_BYTES = 16 << 10


class Engine(Protocol):
    def transfer(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], deadline: float) -> None:
        """Move bytes to and from members on other hosts, by index. Raise `Interrupted` as soon as the lease closes."""


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _copy(target: Tensor, source: Tensor) -> None:
    if target.nbytes:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)


def _split(whole: Tensor, count: int) -> list[Tensor]:
    width = round_up(-(-whole.nbytes // count))
    return [whole[index * width : (index + 1) * width] for index in range(count)]


def _delegate(host: list[int], index: int) -> int:
    return index if index in host else host[index % len(host)]


class NetworkTransport:
    def __init__(self, lease: Lease, members: Sequence[Member], engine: Engine, deadline: float) -> None:
        hosts: dict[str, list[int]] = {}
        for index, member in enumerate(members):
            hosts.setdefault(member.host, []).append(index)
        self._lease, self._engine, self._deadline = lease, engine, deadline
        self._me, self._size = members.index(lease.node.me), len(members)
        self._local = hosts[lease.node.me.host]
        self._hosts = list(hosts.values())
        self._remote = [index for index in range(self._size) if index not in self._local]
        self._delegates = [_delegate(host, self._me) for host in self._hosts if host is not self._local]
        self._served_by = {
            neighbour: [index for index in range(self._size) if _delegate(self._local, index) == neighbour]
            for neighbour in self._local
        }
        neighbours = [members[index] for index in self._local]
        self._segment = open_segment(lease, neighbours, deadline) if len(neighbours) > 1 else None

    def gather(self, tag: CallTag, source: Tensor, targets: Sequence[Tensor]) -> None:
        sizes = [source.nbytes if index == self._me else target.nbytes for index, target in enumerate(targets)]
        self._step(tag, targets, lambda scratch: self._share(_bytes_of(source), sizes, scratch))

    def exchange(self, tag: CallTag, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        sizes = [target.nbytes for target in targets]
        self._step(tag, targets, lambda scratch: self._swap(list(map(_bytes_of, sources)), sizes, scratch))

    def reduce_scatter(self, tag: CallTag, sources: Sequence[Tensor], target: Tensor, reduction: Reduction) -> None:
        def compute(scratch: Scratch) -> list[Tensor]:
            terms = self._swap(list(map(_bytes_of, sources)), [target.nbytes] * self._size, scratch)
            return [self._reduce(terms, terms[self._remote[0]], reduction)]

        self._step(tag, [target], compute)

    def all_reduce(self, tag: CallTag, source: Tensor, target: Tensor, reduction: Reduction) -> None:
        if self._size == 2 or source.nbytes <= _ONE_STEP_BYTES:  # splitting the work would save no traffic, or no time
            sizes = [source.nbytes] * self._size
            with self._deciding(tag, lambda scratch: self._share(_bytes_of(source), sizes, scratch)) as terms:
                self._reduce(terms, _bytes_of(target), reduction)
            return
        targets = _split(_bytes_of(target), self._size)
        sizes = [part.nbytes for part in targets]

        def compute(scratch: Scratch) -> list[Tensor]:
            if reduction.regroupable:
                own = self._reduce_by_host(_bytes_of(source), reduction, scratch)
            else:
                terms = self._swap(_split(_bytes_of(source), self._size), [sizes[self._me]] * self._size, scratch)
                own = self._reduce(terms, terms[self._remote[0]], reduction)
            return self._share(own, sizes, scratch)

        self._step(tag, targets, compute)

    def _step(self, tag: CallTag, targets: Sequence[Tensor], compute: Callable[[Scratch], list[Tensor]]) -> None:
        with self._deciding(tag, compute) as results:
            # A rank's piece for itself may still lie in its source, which the other pieces may overwrite.
            for index in sorted(range(len(targets)), key=lambda index: index != self._me):
                _copy(targets[index], results[index])

    @contextmanager
    def _deciding(self, tag: CallTag, compute: Callable[[Scratch], list[Tensor]]) -> Iterator[list[Tensor]]:
        """Gives what `compute` made, once the step stands for all."""
        self._deadline = tag.deadline
        with Scratch() as scratch:
            tags = self._compare(tag, scratch)
            agreed = len(set(tags)) == 1
            results = compute(scratch) if agreed else []
            self._decide(scratch)
            if not agreed:
                raise Differ(tags)
            yield results

    def _compare(self, tag: CallTag, scratch: Scratch) -> list[tuple[int, bytes]]:
        own = torch.frombuffer(bytearray(_HEADER.pack(tag.sequence, tag.label)), dtype=torch.uint8)
        headers = self._share(own, [_HEADER.size] * self._size, scratch)
        return [_HEADER.unpack(ctypes.string_at(header.data_ptr(), _HEADER.size)) for header in headers]

    def _decide(self, scratch: Scratch) -> None:
        self._lease.hold()
        try:
            self._share(new_bytes(1).zero_(), [1] * self._size, scratch)
        except Interrupted:
            if not self._lease.all_held():
                raise

    def _reduce(self, terms: list[Tensor], target: Tensor, reduction: Reduction) -> Tensor:
        addresses = [term.data_ptr() for term in terms]
        combine(target.data_ptr(), addresses, target.nbytes, reduction.kernel, self._size if reduction.average else 1)
        return target

    def _reduce_by_host(self, source: Tensor, reduction: Reduction, scratch: Scratch) -> Tensor:
        """This rank's part of the result, from one partial result for each host."""
        if self._segment:
            partial = scratch.take(source.nbytes)
            addresses = source.data_ptr(), partial.data_ptr()
            if status := self._segment.all_reduce(
                0, b"", self._deadline, *addresses, source.nbytes, 0, reduction.kernel, 1
            ):
                raise failure(status)
            source = partial
        parts = _split(source, self._size)
        sends = {index: parts[index] for index in self._served_by[self._me] if index != self._me}
        incoming = scratch.take_each([parts[self._me].nbytes] * len(self._delegates))
        self._engine.transfer(sends, dict(zip(self._delegates, incoming, strict=True)), self._deadline)
        return self._reduce([parts[self._me], *incoming], incoming[0], reduction)

    def _share(self, source: Tensor, sizes: list[int], scratch: Scratch) -> list[Tensor]:
        """Everyone's source."""
        if not self._segment:
            pieces = scratch.take_each([0 if index == self._me else size for index, size in enumerate(sizes)])
            pieces[self._me] = source
            receives = {index: pieces[index] for index in self._remote}
            self._engine.transfer(dict.fromkeys(self._delegates, source), receives, self._deadline)
            return pieces
        served = list(self._served_by.values())
        bundles = scratch.take_each([sum(round_up(sizes[index]) for index in indices) for indices in served])
        found: dict[int, Tensor] = {}
        for bundle, indices in zip(bundles, served, strict=True):
            found.update(zip(indices, carve(bundle, [sizes[index] for index in indices]), strict=True))
        _copy(found[self._me], source)
        receives = {index: found[index] for index in self._served_by[self._me] if index != self._me}
        self._engine.transfer(dict.fromkeys(self._delegates, source), receives, self._deadline)
        self._move_locally([bundles[self._local.index(self._me)]], bundles)
        return [found[index] for index in range(self._size)]

    def _swap(self, sources: list[Tensor], sizes: list[int], scratch: Scratch) -> list[Tensor]:
        """Everyone's source for this rank."""
        pieces = scratch.take_each([0 if index == self._me else size for index, size in enumerate(sizes)])
        pieces[self._me] = sources[self._me]
        sends, receives = ({index: tensors[index] for index in self._remote} for tensors in (sources, pieces))
        self._engine.transfer(sends, receives, self._deadline)
        outgoing = [sources[index][:0] if index == self._me else sources[index] for index in self._local]
        self._move_locally(outgoing, [pieces[index] for index in self._local])
        return pieces

    def _move_locally(self, sources: list[Tensor], pieces: list[Tensor]) -> None:
        """Fill the pieces of the other ranks of this host."""
        if self._segment:
            targets = spans(pieces)
            targets[self._local.index(self._me)] = 0, 0
            if status := self._segment.move(0, b"", self._deadline, spans(sources), targets, 0, COPY, 1):
                raise failure(status)
